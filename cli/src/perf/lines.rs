//! What two processes of the command say to each other on a socket: one JSON value a line, after a greeting.

use std::io::{BufRead, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const LONGEST_LINE: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
pub enum Line {
    Say(Value),
    Failed(String),
    Goodbye,
}

impl Line {
    pub fn write(&self, mut socket: impl Write) -> Result<()> {
        Ok(socket.write_all((serde_json::to_string(self)? + "\n").as_bytes())?)
    }

    /// Waits for the next line from `command` at the other side.
    pub fn read(socket: impl BufRead, command: &str) -> Result<Line> {
        let mut line = Vec::new();
        if Read::take(socket, LONGEST_LINE).read_until(b'\n', &mut line).context("lost the other process")? == 0 {
            bail!("lost the other process: it ended before the run did");
        }
        serde_json::from_slice(&line).map_err(|_| anyhow!("the other side is not `laneway {command}`"))
    }
}

/// Starts the command again, with the other end of the returned socket as its standard input.
pub fn start(arguments: impl IntoIterator<Item = String>) -> Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair().context("cannot make a socket pair")?;
    let child = Command::new(crate::system::own_file()?)
        .args(arguments)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()
        .context("cannot start the second process")?;
    Ok((child, ours))
}

pub fn greeting(command: &str) -> String {
    format!("laneway {command} {}", env!("CARGO_PKG_VERSION"))
}

/// Judges what the other side said first, if it said anything within `limit`.
pub fn check_greeting(command: &str, heard: Option<Value>, limit: Duration) -> Result<()> {
    let ours = greeting(command);
    match heard {
        Some(theirs) if theirs == ours => Ok(()),
        Some(theirs) => bail!("the other side is {theirs}, and this is {ours}; run one command and version on both"),
        None => bail!("the other side did not greet within {limit:?}; is it `laneway {command}`?"),
    }
}
