//! The other ranks, as children with this process's own arguments.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

/// Tells a child its rank, and where to join.
const PLACE: &str = "_LANEWAY_PERF_RANK";

/// The address and the rank, if this process is such a child.
pub fn own_place() -> Option<(String, usize)> {
    let place = std::env::var(PLACE).ok()?;
    let (rank, address) = place.split_once('@')?;
    Some((address.into(), rank.parse().ok()?))
}

/// They are killed when this is dropped, or this process dies.
pub struct Children(Vec<Child>);

impl Children {
    pub fn start(address: SocketAddr, size: usize) -> Result<Children> {
        let mut children = Children(Vec::new());
        for rank in 1..size {
            let mut command = Command::new(crate::system::own_file()?);
            command.args(std::env::args_os().skip(1)).env(PLACE, format!("{rank}@{address}")).stdin(Stdio::null());
            // SAFETY: the closure makes one system call, which is safe between fork and exec.
            unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
            children.0.push(command.spawn().with_context(|| format!("cannot start rank {rank}"))?);
        }
        Ok(children)
    }

    pub fn finish(mut self) -> Result<()> {
        (1..).zip(&mut self.0).try_for_each(|(rank, child)| {
            let status = child.wait()?;
            ensure!(status.success(), "rank {rank} ended with {status}");
            Ok(())
        })
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        // All are killed before any is awaited, so that few live to report another's death.
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}
