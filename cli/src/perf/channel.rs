//! The socket between the two processes. It carries orders, never data, and tells each when the other has gone.

use std::fs::File;
use std::io::BufReader;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::lines::{self, Line};
use crate::output;

const COMMAND: &str = "perf";
const GREETING_LIMIT: Duration = Duration::from_secs(10);

/// One end of the socket. Any error ends the process on the spot: a thread may be spinning on memory that a dead peer
/// will never write, and unwinding would free buffers that requests still use.
pub struct Channel {
    exit: Arc<Exit>,
    heard: Mutex<mpsc::Receiver<Value>>,
}

/// What ending the process takes.
struct Exit {
    socket: File,
    /// Locked by whichever thread ends the process.
    child: Mutex<Option<Child>>,
    /// A child leaves the printing to its parent.
    is_silent: bool,
}

impl Channel {
    /// Starts the second process, with these `devices` and further flags of `laneway perf`.
    pub fn to_child(devices: &str, flags: impl IntoIterator<Item = String>) -> Result<Channel> {
        let arguments = ["perf".into(), format!("--follow={devices}")].into_iter();
        let (child, ours) = lines::start(arguments.chain(flags))?;
        Channel::new(ours.into(), Some(child), false)
    }

    /// The second process's end.
    pub fn to_parent() -> Result<Channel> {
        // The socket's closing ends a running child; this ends a stopped one too.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        Channel::new(std::io::stdin().as_fd().try_clone_to_owned()?, None, true)
    }

    pub fn over_network(socket: TcpStream) -> Result<Channel> {
        Channel::new(socket.into(), None, false)
    }

    fn new(socket: OwnedFd, child: Option<Child>, is_silent: bool) -> Result<Channel> {
        let exit = Arc::new(Exit { socket: socket.into(), child: Mutex::new(child), is_silent });
        let (tell, heard) = mpsc::sync_channel(16);
        let watcher = exit.clone();
        std::thread::Builder::new().spawn(move || watcher.watch(&tell).unwrap_or_else(|error| watcher.fail(&error)))?;
        Ok(Channel { exit, heard: Mutex::new(heard) })
    }

    /// Greets the other side, runs `talk`, and waits for the child to end.
    pub fn conduct<T>(&self, talk: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = self.or_fail(self.greet().and_then(|()| talk()));
        // The other side may have said its own goodbye and left already.
        let _ = self.exit.write(&Line::Goodbye);
        let child = self.exit.child.lock().unwrap_or_else(PoisonError::into_inner).take();
        match child.map(|mut child| child.wait()).transpose()? {
            Some(status) if !status.success() => bail!("the second process ended with {status}"),
            _ => Ok(outcome),
        }
    }

    fn greet(&self) -> Result<()> {
        self.say(&lines::greeting(COMMAND))?;
        let heard = self.heard.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(GREETING_LIMIT);
        lines::check_greeting(COMMAND, heard.ok(), GREETING_LIMIT)
    }

    pub fn say(&self, what: &impl Serialize) -> Result<()> {
        self.exit.write(&Line::Say(serde_json::to_value(what)?)).context("lost the other process")
    }

    pub fn hear<T: DeserializeOwned>(&self) -> Result<T> {
        let heard = self.heard.lock().unwrap_or_else(PoisonError::into_inner).recv();
        serde_json::from_value(heard.context("the other side left early")?).context("the other side is out of step")
    }

    /// Ends both processes if `outcome` is an error.
    pub fn or_fail<T>(&self, outcome: Result<T>) -> T {
        outcome.unwrap_or_else(|error| {
            if matches!(error.downcast_ref(), Some(laneway::Error::PeerLost(_))) {
                // The watcher is probably about to learn why, which is the better message.
                std::thread::sleep(Duration::from_millis(100));
            }
            self.exit.fail(&error)
        })
    }
}

impl Exit {
    fn write(&self, line: &Line) -> Result<()> {
        line.write(&self.socket)
    }

    /// Passes on what the other side says, until its goodbye.
    fn watch(&self, tell: &mpsc::SyncSender<Value>) -> Result<()> {
        let mut socket = BufReader::new(&self.socket);
        loop {
            match Line::read(&mut socket, COMMAND)? {
                Line::Say(what) => drop(tell.send(what)),
                Line::Failed(why) => bail!("the other process failed: {why}"),
                Line::Goodbye => return Ok(()),
            }
        }
    }

    fn fail(&self, error: &Error) -> ! {
        let mut child = self.child.lock().unwrap_or_else(PoisonError::into_inner);
        let status = if self.is_silent { 1 } else { output::report(error) };
        let _ = match child.as_mut() {
            Some(child) => child.kill().and_then(|()| child.wait()).map(drop).map_err(Error::from),
            None => self.write(&Line::Failed(format!("{error:#}"))),
        };
        std::process::exit(status.into())
    }
}
