//! How the transport's links come about and end, through the plugin ABI.

use std::fs::{self, File};
use std::time::Instant;

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::Port;
use laneway_plugin_api::{Armed, Code, Error};
use laneway_sandbox::Child;
use laneway_testing::pair::DEADLINE;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::engine::{ipc_entry, open, poll};
use laneway_cuda_rig::job::Rank;

on_stand_in!(1:
    a_full_backlog_is_retried,
    a_lack_of_descriptors_refuses_links_with_the_reason,
    a_closed_port_ends_its_queued_links_although_a_child_holds_its_listener,
    a_peer_that_died_before_it_was_accepted_is_noticed,
);

#[track_caller]
pub fn await_event(port: &mut Port, kind: u16) -> Event {
    let start = Instant::now();
    loop {
        assert!(start.elapsed() < DEADLINE, "no event of kind {kind} has come");
        if let Some(event) = poll(port).into_iter().find(|event| event.kind == kind) {
            return event;
        }
    }
}

#[track_caller]
fn await_end(port: &mut Port) -> Error {
    // SAFETY: the port has not been polled since.
    unsafe { await_event(port, Event::LINK_DOWN).error() }
}

fn fill_backlog(port: &Port) {
    let name = u64::from_le_bytes(port.address()[17..25].try_into().unwrap());
    let name = SocketAddrUnix::new_abstract_name(format!("laneway-{name:016x}").as_bytes()).unwrap();
    let backlog: usize = fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap().trim().parse().unwrap();
    for _ in 0..=backlog {
        net::connect(net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap(), &name).unwrap();
    }
}

fn a_full_backlog_is_retried(_: &Rank) {
    let (mut near, mut far) = (open(ipc_entry()), open(ipc_entry()));
    fill_backlog(&far);
    let [closed, kept] = [(); 2].map(|()| near.connect(far.address()).unwrap());
    assert!(poll(&mut near).is_empty());
    assert_eq!(near.reserve(kept, 8), Ok(None));
    assert!(matches!(near.arm(), Ok(Armed::Asleep(Some(_)))));
    near.close(closed, true);
    assert_eq!(near.arm(), Ok(Armed::Busy));
    assert_eq!(await_event(&mut near, Event::LINK_DOWN).link, closed);
    poll(&mut far);
    assert_eq!(await_event(&mut near, Event::LINK_UP).link, kept);
    await_event(&mut far, Event::ACCEPTED);
}

fn a_lack_of_descriptors_refuses_links_with_the_reason(_: &Rank) {
    let (mut near, mut far) = (open(ipc_entry()), open(ipc_entry()));
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) }).unwrap();
    // A link takes one for its socket, one for its segment, and one for its peer.
    for left in 0..3 {
        near.connect(far.address()).unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.truncate(hoard.len() - left);
        assert!(poll(&mut far).is_empty());
        let why = await_end(&mut near);
        assert!(why.code() == Code::Exhausted && why.text().contains("ulimit -n"), "{why}");
    }
    near.connect(far.address()).unwrap();
    await_event(&mut far, Event::ACCEPTED);
}

fn a_closed_port_ends_its_queued_links_although_a_child_holds_its_listener(_: &Rank) {
    let (mut near, far) = (open(ipc_entry()), open(ipc_entry()));
    let address = far.address().to_vec();
    near.connect(&address).unwrap();
    let _holder = Child::fork(|line| drop(line.hear()));
    drop(far);
    assert_eq!(near.connect(&address).unwrap_err().code(), Code::Unreachable);
    assert_eq!(await_end(&mut near).code(), Code::LinkDown);
}

fn a_peer_that_died_before_it_was_accepted_is_noticed(_: &Rank) {
    let mut far = open(ipc_entry());
    // The peer's child holds its socket until this pipe ends.
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut writer = Some(writer);
    let peer = Child::fork(|_| {
        drop(writer.take());
        let mut near = open(ipc_entry());
        near.connect(far.address()).unwrap();
        let holder = Child::fork(|_| drop(std::io::copy(&mut reader, &mut std::io::sink())));
        std::mem::forget((near, holder));
    });
    peer.join();
    assert_eq!(await_end(&mut far).code(), Code::LinkDown);
}
