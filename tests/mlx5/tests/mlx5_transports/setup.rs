//! Workers on the stand-in's devices.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use laneway::{Endpoint, Worker};
use laneway_testing::finish;
use laneway_testing::pair::worker;
use mlx5_stand_in::{Control, Device, INFINIBAND, Packet};

use crate::rig::Pair;

pub const RC: &str = "rc_mlx5";
pub const DC: &str = "dc_mlx5";
pub const VERBS: &str = "rc_verbs";
pub const NEAR: Device = INFINIBAND[0];
pub const FAR: Device = INFINIBAND[1];

pub type Changes<'a> = &'a [(&'a str, &'a str)];

/// Runs the calling test in a process of its own, on the made-up machine of this name.
pub fn on_machine(name: &str, test: impl FnOnce()) {
    laneway_testing::sandbox::alone(|| {
        // SAFETY: the process has no other test, and the harness's thread only waits.
        unsafe { std::env::set_var("LANEWAY_TEST_MACHINE", name) };
        test();
    });
}

/// A worker that uses these transports on one device. Its set-up messages go by tcp on loopback.
pub fn worker_on(device: Device, transports: &str, changes: Changes) -> Worker {
    let devices = format!("lo,{}", device.name());
    worker(&[&[("transports", transports), ("devices", &devices)], changes].concat())
}

pub fn pair_on(devices: [Device; 2], transport: &str, changes: Changes) -> Pair {
    println!("with {transport} on {devices:?} and {changes:?}");
    let [sender, receiver] = devices.map(|device| worker_on(device, transport, changes));
    Pair::join(sender, Some(receiver))
}

/// Workers of one context on the far device.
pub fn crowd(count: usize, transports: &str) -> Vec<Worker> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take one structure. Each worker has a few descriptors.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
    }
    let first = worker_on(FAR, transports, &[]);
    let mut crowd: Vec<_> = (1..count).map(|_| first.context().worker().unwrap()).collect();
    crowd.push(first);
    crowd
}

/// An endpoint whose link is up at both ends.
pub fn meet<'w>(ours: &'w Worker, peer: &Worker) -> Endpoint<'w> {
    const GREETING: u64 = u64::MAX;
    let endpoint = ours.connect(&peer.address()).unwrap();
    endpoint.send(GREETING, ()).detach();
    finish!([ours, peer], peer.receive(GREETING, ())).unwrap();
    endpoint
}

/// Sleeps on an armed worker's descriptor.
pub fn is_woken_within(worker: &Worker, milliseconds: i32) -> bool {
    let fd = worker.descriptor().unwrap().as_raw_fd();
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, milliseconds) == 1 }
}

/// Starts to record the packets that leave the near device.
pub fn record(control: &Control) -> Arc<Mutex<Vec<Packet>>> {
    let packets = Arc::new(Mutex::new(Vec::new()));
    let kept = packets.clone();
    control.watch(move |packet| {
        kept.lock().unwrap().extend((packet.from == NEAR).then_some(*packet));
        None
    });
    packets
}
