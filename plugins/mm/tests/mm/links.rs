//! Set-up, death, forks and namespaces.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use laneway_plugin_api::{Armed, Code, Head, Operation};
use laneway_sandbox::{Line, alone, become_root_of_a_namespace};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{PATIENCE, Side, discover, fork, is_long, isolated, link_mappings, linked, pattern, span};

/// Connects to a port's socket without greeting it.
fn stranger(side: &Side) -> UnixStream {
    let name = u64::from_le_bytes(side.port.address()[17..25].try_into().unwrap());
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(format!("laneway-{name:016x}")).unwrap()).unwrap()
}

#[test]
fn frames_outlive_a_sender_that_was_never_accepted() {
    let mut side = Side::new();
    let address = side.port.address().to_vec();
    isolated(|| {
        let mut own = Side::new();
        own.connect(&address);
        (0..500).for_each(|index| own.send(0, Head(index, 0), &pattern(index, 200)));
    });
    side.until(|side| !side.down.is_empty());
    assert!(side.frames.iter().map(|frame| frame.2.clone()).eq((0..500).map(|index| pattern(index, 200))));
}

#[test]
fn a_killed_peer_is_noticed_although_its_child_holds_the_socket() {
    let (mut side, mut child) = linked(|side, line| {
        side.send(0, Head(1, 2), b"last");
        let _holder = fork(|_| drop(line.hear()));
        line.say(b"forked");
        std::thread::sleep(PATIENCE);
    });
    child.line.hear();
    child.kill();
    let killed = Instant::now();
    side.until(|side| !side.down.is_empty());
    assert!(killed.elapsed() < PATIENCE / 3);
    assert_eq!(side.receive().1, b"last");
    child.line.say(b"leave");
}

#[test]
fn a_forked_child_does_no_harm_by_closing_and_dropping() {
    let directory = tempfile::tempdir().unwrap();
    let (mut near, mut far) = (Side::new(), Some(Side::listening_in(directory.path().to_str().unwrap())));
    near.connect(far.as_ref().unwrap().port.address());
    far.as_mut().unwrap().accept();
    near.send(0, Head(1, 0), b"kept");
    isolated(|| {
        let mut copy = far.take().unwrap();
        copy.port.close(0, true);
        copy.until(|side| !side.down.is_empty());
    });
    let mut far = far.unwrap();
    assert_eq!(far.receive().1, b"kept");
    near.connect(far.port.address());
    far.until(|side| side.up.len() == 2);
    assert!(near.down.is_empty() && far.down.is_empty());
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    drop(far);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_closed_port_ends_its_queued_links_although_a_child_holds_its_listener() {
    let (mut near, far) = (Side::new(), Side::new());
    near.connect(far.port.address());
    let _holder = fork(|line| drop(line.hear()));
    let address = far.port.address().to_vec();
    drop(far);
    near.until(|side| !side.down.is_empty());
    assert_eq!(near.port.connect(&address).unwrap_err().code(), Code::Unreachable);
}

#[test]
fn a_full_backlog_is_retried() {
    let (mut near, mut far) = (Side::new(), Side::new());
    let backlog: usize = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap().trim().parse().unwrap();
    (0..=backlog).for_each(|_| drop(stranger(&far)));
    let link = near.port.connect(far.port.address()).unwrap();
    assert_eq!(near.poll(true), 0);
    assert!(matches!(near.port.arm(), Ok(Armed::Asleep(Some(_)))));
    far.poll(true);
    near.until(|side| side.up == [link]);
    far.accept();
}

#[test]
fn strangers_are_dropped_and_hold_up_nobody() {
    let (mut near, mut far) = (Side::new(), Side::new());
    let mut strangers: Vec<_> = (0..100).map(|_| stranger(&far)).collect();
    strangers[99].write_all(&[7; 24]).unwrap();
    let mut guessed = far.port.address().to_vec();
    *guessed.last_mut().unwrap() ^= 1;
    let refused = near.connect(&guessed);
    near.connect(far.port.address());
    far.accept();
    near.until(|side| side.down.contains_key(&refused));
    for index in [0, 30, 99] {
        strangers[index].set_read_timeout(Some(PATIENCE)).unwrap();
        let ended = strangers[index].read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
    }
    assert_eq!(far.up.len(), 1);
}

#[test]
fn a_lack_of_descriptors_at_any_step_refuses_links_and_passes() {
    alone(|| {
        let mut server = fork(|line| {
            let mut side = Side::new();
            setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..getrlimit(Resource::Nofile) }).unwrap();
            let mut hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
            line.say(side.port.address());
            for _ in 0..4 {
                line.hear();
                side.poll(true);
                side.fall_asleep(is_long);
                line.say(b"served");
                hoard.pop();
            }
            assert_eq!((side.receive().1, side.up.len()), (b"let in".to_vec(), 1));
        });
        let (address, mut near) = (server.line.hear(), Side::new());
        let mut serve = || {
            server.line.say(b"serve");
            server.line.hear();
        };
        for _ in 0..3 {
            // More than one poll accepts.
            (0..70).for_each(|_| _ = near.connect(&address));
            serve();
            near.until(|side| side.down.len() == 70);
            for (_, why) in near.down.drain() {
                assert!(
                    ["refused", "out of descriptors", "ulimit -n"].iter().all(|it| why.text().contains(it)),
                    "{why}"
                );
            }
            near.up.clear();
        }
        let link = near.connect(&address);
        near.send(link, Head(0, 0), b"let in");
        serve();
        server.join();
    });
}

#[test]
fn closed_links_leave_nothing_behind() {
    isolated(|| {
        let (mut near, mut far) = (Side::new(), Side::new());
        let held = || (std::fs::read_dir("/proc/self/fd").unwrap().count(), link_mappings().len());
        let before = held();
        for _ in 0..300 {
            let link = near.connect(far.port.address());
            near.port.close(link, true);
            near.until(|side| side.down.remove(&link).is_some());
            far.until(|side| side.down.drain().count() == 1);
            near.up.clear();
        }
        near.poll(false);
        far.poll(false);
        assert_eq!(held(), before);
    });
}

#[test]
fn a_hopeless_address_is_refused_with_the_reason() {
    let mut side = Side::new();
    let address = side.port.address().to_vec();
    for (byte, reason) in [(0, "version 0 and this side 2"), (1, "another host"), (9, "LANEWAY_MM_DIRECTORY")] {
        let mut other = address.clone();
        other[byte] ^= 2;
        let error = side.port.reaches(&other).unwrap_err();
        assert!(error.text().contains(reason), "{error}");
    }
    assert!((0..address.len()).all(|length| side.port.connect(&address[..length]).is_err()));
}

#[test]
fn settings_are_checked_and_obeyed() {
    let offers = |on| discover("", on).unwrap().capabilities.iter().any(|one| one.operation == Operation::OFFER);
    assert!(offers(true) && !offers(false));
    for (directory, problem) in [("here", "absolute"), ("/no/such", "does not exist"), (&"/x".repeat(50), "longer")] {
        assert!(discover(directory, true).err().unwrap().text().contains(problem));
    }
}

#[test]
#[ignore = "needs namespaces"]
fn peers_in_namespaces_of_their_own_meet_in_a_directory() {
    let directory = tempfile::tempdir().unwrap();
    let confined = |body: &dyn Fn(Side, &mut Line)| {
        fork(|line| {
            become_root_of_a_namespace(libc::CLONE_NEWPID | libc::CLONE_NEWNET);
            isolated(|| body(Side::listening_in(directory.path().to_str().unwrap()), line));
        })
    };
    let mut receiver = confined(&|mut side, line| {
        line.say(side.port.address());
        let (ticket, mut into) = (side.receive_ticket(), vec![0; 1 << 20]);
        side.fetch(&ticket, &[span(&mut into)], 1).unwrap();
        assert_eq!(side.outcome(1).unwrap_err().code(), Code::RefusedClasses);
        assert_eq!(side.receive().1, pattern(1, 30_000));
        side.until(|side| !side.down.is_empty());
    });
    let address = receiver.line.hear();
    assert_eq!(Side::new().port.reaches(&address).unwrap_err().code(), Code::Unreachable);
    let sender = confined(&|mut side, _| {
        side.connect(&address);
        let mut from = pattern(1, 1 << 20);
        side.send_offer(&[span(&mut from)], 1);
        assert_eq!(side.outcome(1).unwrap_err().code(), Code::RefusedClasses);
        side.send(0, Head(0, 0), &pattern(1, 30_000));
    });
    sender.join();
    receiver.join();
}

#[test]
#[ignore = "needs namespaces"]
fn another_user_is_refused() {
    let side = Side::new();
    isolated(|| {
        // SAFETY: this changes only the user of this child.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        let error = Side::new().port.connect(side.port.address()).unwrap_err();
        assert!(error.text().contains("another user"), "{error}");
    });
    assert!(side.wakes_within(Duration::ZERO));
    assert_eq!({ side }.poll(true), 0);
}
