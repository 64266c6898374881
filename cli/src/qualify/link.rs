//! One side's sockets to the other side and to its own child, as one queue of events.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

use super::child::Task;
use super::host::Host;
use super::report::Findings;
use crate::perf::lines::{self, Line};

const COMMAND: &str = "qualify";
const WRITE_LIMIT: Duration = Duration::from_secs(10);
/// A process that is stuck in a driver cannot die, and is left behind after this.
const EXIT_LIMIT: Duration = Duration::from_secs(5);

/// What the two sides say to each other.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Welcome(Box<Welcome>),
    /// Start `perf`'s follower on this plugin.
    Start(String),
    /// From one side's child, for the other's.
    Relay(Line),
    /// The follower has ended by itself, and how, unless that was in order.
    Ended(Option<String>),
    /// Kill the follower, if there is one.
    Stop,
    Stopped,
    Leave {
        has_passed: bool,
    },
}

/// The serving side's first message.
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub host: Host,
    /// Those that it can serve.
    pub plugins: Vec<String>,
    /// What it found by itself.
    pub findings: Findings,
}

pub enum Event {
    Peer(Message),
    Child(Line),
    /// The child has ended by itself, and how, unless that was in order.
    ChildEnded(Option<String>),
}

/// Where a line came from. Children are numbered, since the last one's lines may still be in the queue.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Peer,
    Child(u64),
}

type Heard = (Source, Result<Line>);

pub struct Link {
    peer: Option<File>,
    child: Option<(Child, File)>,
    children: u64,
    tell: SyncSender<Heard>,
    heard: Receiver<Heard>,
    /// No wait goes beyond this.
    end: Instant,
}

impl Link {
    /// A link to children only.
    pub fn alone(end: Instant) -> Link {
        let (tell, heard) = mpsc::sync_channel(16);
        Link { peer: None, child: None, children: 0, tell, heard, end }
    }

    /// Greets the other side, which has `timeout` to do the same.
    pub fn open(socket: impl Into<OwnedFd>, timeout: Duration, end: Instant) -> Result<Link> {
        let mut link = Link::alone(end);
        link.peer = Some(link.watch(socket.into(), Source::Peer)?);
        link.write(&lines::greeting(COMMAND))?;
        let heard = link.heard.recv_timeout(timeout).ok().map(|(_, line)| line).transpose()?;
        let heard = heard.and_then(|line| if let Line::Say(greeting) = line { Some(greeting) } else { None });
        lines::check_greeting(COMMAND, heard, timeout).map(|()| link)
    }

    fn watch(&self, socket: OwnedFd, source: Source) -> Result<File> {
        set_socket_timeout(&socket, Timeout::Send, Some(WRITE_LIMIT))?;
        let (mut reader, tell) = (BufReader::new(File::from(socket.try_clone()?)), self.tell.clone());
        std::thread::Builder::new().spawn(move || {
            loop {
                let line = Line::read(&mut reader, COMMAND);
                let is_last = line.is_err();
                if tell.send((source, line)).is_err() || is_last {
                    return;
                }
            }
        })?;
        Ok(socket.into())
    }

    pub fn say(&self, message: &Message) -> Result<()> {
        self.write(message)
    }

    fn write(&self, what: &impl Serialize) -> Result<()> {
        let peer = self.peer.as_ref().context("there is no other side")?;
        Line::Say(serde_json::to_value(what)?).write(peer).context("lost the other process")
    }

    /// Starts a child, in place of any other.
    pub fn start(&mut self, task: &Task) -> Result<()> {
        self.kill();
        let (child, socket) = lines::start([COMMAND.into(), format!("--task={}", serde_json::to_string(task)?)])?;
        self.children += 1;
        self.child = Some((child, self.watch(socket.into(), Source::Child(self.children))?));
        Ok(())
    }

    /// A child that does not take the line has ended or hangs, and either shows by itself.
    pub fn tell_child(&self, line: &Line) {
        if let Some((_, socket)) = &self.child {
            let _ = line.write(socket);
        }
    }

    pub fn kill(&mut self) {
        if let Some((mut child, _)) = self.child.take() {
            let _ = child.kill();
            reap(&mut child);
        }
    }

    /// The next event, or nothing if `deadline` comes first. After an error the other side is of no more use.
    pub fn next(&mut self, deadline: Option<Instant>) -> Result<Option<Event>> {
        loop {
            let (now, until) = (Instant::now(), deadline.map_or(self.end, |it| it.min(self.end)));
            if now >= self.end {
                bail!("the run has reached its --limit");
            } else if now >= until {
                return Ok(None);
            }
            let Ok((source, line)) = self.heard.recv_timeout(until - now) else { continue };
            if source == Source::Peer {
                let message = if let Line::Say(what) = line? { serde_json::from_value(what).ok() } else { None };
                return Ok(Some(Event::Peer(message.context("the other side is out of step")?)));
            }
            if let Some((child, _)) = self.child.as_mut().filter(|_| source == Source::Child(self.children)) {
                return Ok(Some(line.map_or_else(|_| Event::ChildEnded(reap(child)), Event::Child)));
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.kill();
        // The thread that reads it has a descriptor of its own, which would keep it open.
        if let Some(peer) = &self.peer {
            let _ = shutdown(peer.as_fd(), Shutdown::Both);
        }
    }
}

/// Waits for a child's end, and says how that came, unless it was in order.
fn reap(child: &mut Child) -> Option<String> {
    let start = Instant::now();
    while start.elapsed() < EXIT_LIMIT {
        if let Ok(Some(status)) = child.try_wait() {
            return (!status.success()).then(|| format!("died ({status})"));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Some(format!("fell silent, and did not exit within {EXIT_LIMIT:?}"))
}
