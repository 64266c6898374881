//! The guest's two devices, and their cables.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use laneway::{Error, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{DEADLINE, worker};

use crate::processes::Changes;
use crate::rig::{Pair, error};

pub const RXE0: Changes = &[("transports", "rc_verbs"), ("devices", "rxe0,lo")];
pub const RXE1: Changes = &[("transports", "rc_verbs"), ("devices", "rxe1,lo")];
/// For tests that wait out the keepalive. The others keep the default, since an emulator can stall for long.
pub const WARY: Changes = &[("rc_verbs.keepalive", "3s")];
/// Longer than a link with that keepalive takes to give a silent peer up.
pub const BEYOND_KEEPALIVE: Duration = Duration::from_secs(5);

/// A test's turn in the guest.
pub struct Guest {
    _turn: MutexGuard<'static, ()>,
}

impl Guest {
    /// Fails anywhere else, where these tests must not touch the network.
    pub fn enter() -> Guest {
        static TURN: Mutex<()> = Mutex::new(());
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        assert_eq!(host.trim(), "soft-roce", "this is not the guest; use tests/rdma/run");
        Guest { _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    /// A sender on rxe0 and a receiver on rxe1.
    pub fn pair(&self, changes: Changes) -> Pair {
        let [sender, receiver] = self.workers(changes);
        Pair::join(sender, Some(receiver))
    }

    pub fn workers(&self, changes: Changes) -> [Worker; 2] {
        [RXE0, RXE1].map(|side| worker(&[side, changes].concat()))
    }

    /// Pulls the cable of rxe0 or rxe1, until the result is dropped.
    pub fn pull(&self, device: u8) -> Pulled {
        run("ip", &["link", "set", &format!("port{device}"), "down"]);
        Pulled(device)
    }
}

pub struct Pulled(u8);

impl Drop for Pulled {
    fn drop(&mut self) {
        run("ip", &["link", "set", &format!("port{}", self.0), "up"]);
        let is_back = || {
            let read = |file: String| std::fs::read_to_string(file).unwrap();
            read(format!("/sys/class/infiniband/rxe{}/ports/1/state", self.0)).contains("ACTIVE")
                && read(format!("/sys/class/net/port{}/brport/state", self.0)).trim() == "3"
        };
        let start = Instant::now();
        while !is_back() && start.elapsed() < DEADLINE {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Why one worker cannot connect to another.
#[track_caller]
pub fn refusal(from: &Worker, to: &Worker) -> String {
    match from.connect(&to.address()).map(|endpoint| error(finish!([from, to], endpoint.connected()))) {
        Ok(Error::Unreachable(why)) | Err(Error::Unreachable(why)) => why.to_string(),
        other => panic!("{other:?}"),
    }
}

/// Runs a program that must succeed, and returns its output.
#[track_caller]
pub fn run(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    assert!(output.status.success(), "{program} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
