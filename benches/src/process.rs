//! Child processes that cannot outlive their deadline, or this process.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, PidfdFlags, Signal, getgid, getuid, pidfd_open, set_parent_process_death_signal};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// A child that is killed when this is dropped.
pub struct Running {
    child: Child,
    name: String,
    output: File,
    errors: File,
}

impl Running {
    pub fn start(command: &mut Command) -> Result<Running> {
        let name = command.get_program().to_string_lossy().into_owned();
        // Files, since nobody is there to drain a pipe while both cores measure.
        let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        Ok(Running { child, name, output, errors })
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    /// Sleeps until it succeeds, and returns its output.
    pub fn finish(mut self, limit: Duration) -> Result<String> {
        if !self.has_ended()? {
            let (process, timeout) =
                (pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?, limit.try_into()?);
            let ready =
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&timeout)))?;
            ensure!(ready > 0, "{} did not end within {limit:?}", self.name);
        }
        let (status, output, errors) = (self.child.wait()?, read(&self.output)?, read(&self.errors)?);
        let said = if errors.trim().is_empty() { &output } else { &errors };
        ensure!(status.success(), "{} ended with {status}: {}", self.name, said.trim());
        Ok(output)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn read(mut file: &File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

pub fn output(command: &mut Command, limit: Duration) -> Result<String> {
    Running::start(command)?.finish(limit)
}

/// Moves this process, which must have one thread, to a network namespace with only loopback.
pub fn leave_network() -> Result<()> {
    // SAFETY: no flag below unshares the table of descriptors.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    // Only root may do without a user namespace, which some systems forbid.
    if unshare(UnshareFlags::NEWNET).is_err() {
        let (user, group) = (getuid().as_raw(), getgid().as_raw());
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        std::fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }

    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: zeros are a valid request, and the call reads no more than that.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as _));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    ensure!(status == 0, "cannot bring loopback up: {}", std::io::Error::last_os_error());
    Ok(())
}
