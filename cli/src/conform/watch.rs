//! Putting a question to a child process, and seeing how that ends.

use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::{Answer, Mark, Options, Question};

/// Allows for a busy machine, beyond `--timeout`.
const SLACK: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: usize = 1 << 20;

pub enum End {
    Answered(Answer),
    Died(ExitStatus),
    /// It gave no sign of life for so long.
    Silent(Duration),
}

impl End {
    pub fn mark(self) -> (Mark, String) {
        match self {
            End::Answered(Answer::Case(mark, why)) => (mark, why),
            End::Answered(Answer::Refused(why)) => (Mark::Failed, why),
            End::Answered(Answer::Survey(_)) => (Mark::Failed, "the answer is to another question".into()),
            End::Silent(time) => (Mark::Hung, format!("a call did not return within {time:?}; no call may block")),
            End::Died(status) => (Mark::Crashed, death(status)),
        }
    }
}

fn death(status: ExitStatus) -> String {
    let is_bad_access = [Signal::SEGV, Signal::BUS].iter().any(|signal| status.signal() == Some(signal.as_raw()));
    match status.code() {
        Some(code) => format!("the process exited with status {code}; a plugin must answer an error instead"),
        None if is_bad_access => format!("the process died of a bad memory access ({status})"),
        None => format!("the process died ({status})"),
    }
}

/// Runs a child, whose standard input is its line to this process. Whatever the plugin prints goes to standard error.
pub fn ask(options: &Options, question: &Question) -> Result<End> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = Command::new(crate::system::own_file()?)
        .args(["conform", "--question", &serde_json::to_string(question)?])
        .arg(format!("--timeout={}us", options.timeout.as_micros().max(1)))
        .args(options.device.iter().map(|device| format!("--device={device}")))
        .arg("--")
        .arg(&options.plugin)
        .stdin(OwnedFd::from(theirs))
        .stdout(io::stderr())
        .spawn()
        .context("cannot start a process for the plugin")?;
    let end = watch(&mut child, ours, options.timeout.saturating_add(SLACK));
    // A process that is stuck in a driver cannot die, so it is not waited for.
    let _ = child.kill().and_then(|()| child.try_wait());
    Ok(end?)
}

/// Reads pulses, which are white space, and then the answer. It counts only if the child goes on to exit in order.
fn watch(child: &mut Child, mut line: UnixStream, limit: Duration) -> io::Result<End> {
    const GLANCE: Duration = Duration::from_millis(50);
    line.set_read_timeout(Some(GLANCE))?;
    let (mut said, mut heard, mut exit) = (Vec::new(), Instant::now(), None);
    while heard.elapsed() < limit {
        let mut bytes = [0; 4096];
        let length = match line.read(&mut bytes) {
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => 0,
            read => read?,
        };
        if length > 0 && said.len() < LONGEST_ANSWER {
            said.extend(if said.is_empty() { bytes[..length].trim_ascii_start() } else { &bytes[..length] });
            heard = Instant::now();
        } else if let Some(status) = exit {
            let answer = serde_json::from_slice(&said).ok().filter(|_| ExitStatus::success(&status));
            return Ok(answer.map_or(End::Died(status), End::Answered));
        } else {
            // One more read follows the exit, for what it said last.
            std::thread::sleep(Duration::from_millis(1));
            exit = child.try_wait()?;
        }
    }
    Ok(End::Silent(limit))
}
