//! Connecting, by one path after another.
//!
//! A path has the first part of its time to connect, and the rest to answer a probe. If it answers that, the peer is
//! alive with a full backlog, and the path's time starts again.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use laneway_local::system::failure;
use laneway_plugin_api::{Code, Error, Result};
use rustix::io::Errno;

use crate::net::Path;
use crate::sys::Socket;

/// The kernel repeats a request ever less often, so beyond this it would be slow to find room in a backlog.
const LONGEST_TRY: Duration = Duration::from_secs(5);

pub struct Attempt {
    /// The path under way, and then those that are untried.
    paths: VecDeque<Path>,
    is_probing: bool,
    timeout: Duration,
    /// When the socket under way is given up.
    pub deadline: Instant,
    /// Why the paths so far have failed.
    failures: Option<Error>,
}

/// What has become of the socket under way.
pub enum Outcome {
    Waiting,
    Connected,
    /// It is of no more use, and [`Attempt::start_next`] is due.
    Spent,
}

impl Attempt {
    pub fn new(paths: Vec<Path>, timeout: Duration) -> Attempt {
        Attempt { paths: paths.into(), is_probing: false, timeout, deadline: Instant::now(), failures: None }
    }

    /// Starts the next socket, or fails with what went wrong on each path.
    pub fn start_next(&mut self) -> Result<(Socket, SocketAddr)> {
        let to_connect = LONGEST_TRY.min(self.timeout / 2);
        while let Some(&path) = self.paths.front() {
            self.deadline = Instant::now() + if self.is_probing { self.timeout - to_connect } else { to_connect };
            match start(path, self.is_probing) {
                Ok(socket) => return Ok((socket, path.to)),
                Err(error) => self.give_up_path(error),
            }
        }
        Err(self.failures.take().unwrap_or_else(|| Code::Unreachable.because("the peer has no address")))
    }

    pub fn outcome(&mut self, socket: &Socket, to: SocketAddr) -> Outcome {
        // The socket is asked first: a connection that was accepted never times out, however late the poll.
        match (socket.is_connected(), self.is_probing) {
            (Ok(true), false) => return Outcome::Connected,
            (Ok(true), true) => self.is_probing = false,
            (Ok(false), _) if Instant::now() < self.deadline => return Outcome::Waiting,
            (Ok(false) | Err(Errno::TIMEDOUT), false) => self.is_probing = true,
            (Ok(false), true) => self.give_up_path(Code::Unreachable.because(format!(
                "{to} did not answer within {:?}; check for a firewall, or raise tcp.connect_timeout",
                self.timeout
            ))),
            (Err(cause), _) => self.give_up_path(failure(Code::Unreachable, format_args!("connect to {to}"), cause)),
        }
        socket.abort();
        Outcome::Spent
    }

    fn give_up_path(&mut self, error: Error) {
        self.paths.pop_front();
        self.is_probing = false;
        self.failures = Some(match self.failures.take() {
            Some(earlier) => error.code().because(format!("{earlier}; {error}")),
            None => error,
        });
    }
}

fn start(Path { to, from }: Path, is_probe: bool) -> Result<Socket> {
    let failed = |cause| failure(Code::Unreachable, format_args!("connect to {to}"), cause);
    let socket = Socket::new(to).map_err(failed)?;
    if is_probe {
        socket.mark_as_probe();
    }
    if let Some(from) = from {
        socket.bind(from).map_err(|cause| cannot_bind(from, cause))?;
    }
    socket.connect(to).map_err(|cause| match (cause, from) {
        (Errno::ADDRNOTAVAIL | Errno::ADDRINUSE, Some(from)) if from.port() != 0 => cannot_bind(from, Errno::ADDRINUSE),
        (Errno::ADDRNOTAVAIL | Errno::ADDRINUSE, _) => Code::Unreachable.because(format!(
            "cannot connect to {to}: {cause}; the interface has lost its address, or local ports have run out: widen \
             net.ipv4.ip_local_port_range"
        )),
        _ => failed(cause),
    })?;
    // The kernel lets a socket bind a broadcast or multicast address, and then connects from another.
    let is_replaced = |from: &SocketAddr| socket.local_address().is_ok_and(|local| local.ip() != from.ip());
    match from.filter(|from| !from.ip().to_canonical().is_unspecified() && is_replaced(from)) {
        Some(from) => Err(cannot_bind(from, Errno::ADDRNOTAVAIL)),
        None => Ok(socket),
    }
}

fn cannot_bind(from: SocketAddr, cause: Errno) -> Error {
    let why = match cause {
        Errno::ADDRNOTAVAIL => "it is not an address of this host; use one that `ip address` lists",
        Errno::ADDRINUSE => "it is in use; choose another port, or 0 for any",
        _ => return failure(Code::Invalid, format_args!("connect from {from}"), cause),
    };
    Code::Invalid.because(format!("cannot connect from {from}: {why}"))
}
