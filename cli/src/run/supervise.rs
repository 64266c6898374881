//! Running a child that gets each signal once, as it would in this process's place.

use std::io;
use std::mem::zeroed;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use libc::c_int;
use rustix::process::{Pid, Signal, getpgid, getpgrp, set_parent_process_death_signal};

use crate::system;

/// What a launcher, a scheduler or a terminal sends to end or to notify a job.
const PASSED_ON: [c_int; 6] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

/// Runs a child that ends with this process, and passes on the signals that have not reached it anyway.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    // SAFETY: the structures are valid when zeroed, and outlive the calls. The child makes only system calls before its
    // exec, and its id is its own until it is reaped.
    unsafe {
        let (mut signals, mut usual, mut info) = (zeroed(), zeroed(), zeroed::<libc::siginfo_t>());
        PASSED_ON.iter().chain(&[libc::SIGCHLD]).for_each(|&signal| _ = libc::sigaddset(&mut signals, signal));
        libc::sigprocmask(libc::SIG_BLOCK, &signals, &mut usual);
        // Were this signal ignored, the child's end and its status would be lost.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let prepare = move || {
            libc::sigprocmask(libc::SIG_SETMASK, &usual, std::ptr::null_mut());
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        let mut child = command.pre_exec(prepare).spawn()?;
        let mut group = Group { probe: Probe::start(), signals: 0 };
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            let signal = libc::sigwaitinfo(&signals, &mut info);
            if PASSED_ON.contains(&signal) {
                // With no probe, only a terminal's are taken to be for the whole group.
                let was_for_group = group.take(signal).unwrap_or(info.si_code == libc::SI_KERNEL);
                if !was_for_group || getpgid(Some(Pid::from_child(&child))) != Ok(getpgrp()) {
                    libc::kill(child.id() as libc::pid_t, signal);
                }
            }
        }
    }
}

/// The signals that the whole process group has had.
///
/// Nothing in a signal says whether it was sent to a group. The child cannot have a group of its own either, since
/// it would lose the terminal. So a third process in the group shows it.
struct Group {
    probe: Option<Probe>,
    /// Those that earlier probes had, and that are yet to be taken.
    signals: u64,
}

impl Group {
    /// Whether the group has had this signal since it was last taken.
    fn take(&mut self, signal: c_int) -> Option<bool> {
        // A probe keeps its signals, so another takes its place. The two overlap, so that none is missed.
        self.signals |= std::mem::replace(&mut self.probe, Probe::start())?.pending()?;
        let bit = 1 << (signal - 1);
        let has_had = self.signals & bit != 0;
        self.signals &= !bit;
        Some(has_had)
    }
}

/// An idle process, which has inherited the blocked signals. It ends with its standard input.
///
/// It is not this command, or a signal for every process of that name would seem to be the group's.
struct Probe(Child);

impl Probe {
    fn start() -> Option<Probe> {
        let mut cat = Command::new("/bin/cat");
        cat.env_clear().stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok().map(Probe)
    }

    fn pending(&self) -> Option<u64> {
        u64::from_str_radix(&system::field(format!("/proc/{}/status", self.0.id()), "ShdPnd")?, 16).ok()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
