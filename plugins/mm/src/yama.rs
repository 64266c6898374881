//! Letting the other processes of this one's job copy its memory, where Yama allows that only to its ancestors.
//!
//! A process can name one other, which may then trace it, as may all that one's descendants. It names the nearest
//! ancestor that it shares with all its peers so far, unless that one starts other jobs too.

use std::sync::{Mutex, PoisonError};
use std::{fs, iter, process};

use rustix::process::{PTracer, Pid, set_ptracer};

/// No real chain of ancestors is longer. One that is read as processes exit could be endless.
const DEEPEST: usize = 256;

fn fact(pid: u32, name: &str) -> Option<String> {
    fs::read_to_string(format!("/proc/{pid}/{name}")).ok()
}

/// A process and its ancestors, short of the first process of all.
fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |&pid: &u32| fact(pid, "stat")?.rsplit(") ").next()?.split(' ').nth(1)?.parse().ok();
    iter::successors(Some(pid), parent).take_while(|&pid| pid > 1).take(DEEPEST)
}

/// Whether an ancestor in the first control group belongs to the job of a process in the second. A launcher is in the
/// job's own group, or in one beside it as under Slurm. The daemons that start whole sessions are elsewhere.
fn is_of_job(ancestor: &str, own: &str) -> bool {
    let (above, name) = ancestor.rsplit_once('/').unwrap_or_default();
    ancestor == own || (name != "init.scope" && own.strip_prefix(above).is_some_and(|rest| rest.starts_with('/')))
}

fn control_group(pid: u32) -> String {
    fact(pid, "cgroup").and_then(|all| Some(all.lines().last()?.splitn(3, ':').last()?.into())).unwrap_or_default()
}

/// Whether Yama is in the mode in which naming a process helps.
pub fn is_relational() -> bool {
    fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() == "1")
}

/// Lets `peer` trace this process, if the two are of one job.
pub fn allow(peer: u32) {
    /// The process that has named an ancestor, since a forked child inherits none, and how many generations up that is.
    static NAMED: Mutex<Option<(u32, usize)>> = Mutex::new(None);
    let (own, theirs) = (process::id(), lineage(peer).collect::<Vec<_>>());
    let Some((height, ancestor)) = lineage(own).enumerate().find(|(_, pid)| theirs.contains(pid)) else { return };
    let mut named = NAMED.lock().unwrap_or_else(PoisonError::into_inner);
    if peer != own
        && named.is_none_or(|(by, before)| by != own || before < height)
        && is_of_job(&control_group(ancestor), &control_group(own))
        && Pid::from_raw(ancestor as i32).is_some_and(|pid| set_ptracer(PTracer::ProcessID(pid)).is_ok())
    {
        *named = Some((own, height));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launchers_are_of_the_job_and_daemons_are_not() {
        let (login, desktop) = ("/user.slice/user-1.slice/session-3.scope", "/user.slice/user-1.slice/user@1.service");
        for (ancestor, own, expected) in [
            ("/", "/", true),
            (login, login, true),
            ("/slurm/job_7/step_0/slurm", "/slurm/job_7/step_0/user/task_3", true),
            ("/system.slice/ssh.service", login, false),
            (&format!("{desktop}/init.scope"), &format!("{desktop}/app.slice/terminal.scope"), false),
        ] {
            assert_eq!(is_of_job(ancestor, own), expected, "{ancestor} for {own}");
        }
    }
}
