//! Connecting, by one path after another.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::vec;

use laneway_plugin_api::{Code, Error, Result};
use rustix::io::Errno;

use crate::net::{Path, failure};
use crate::sys::Socket;

pub struct Attempt {
    untried: vec::IntoIter<Path>,
    timeout: Duration,
    /// When the path under way is given up.
    pub deadline: Instant,
    /// Why the paths so far have failed.
    failures: Option<Error>,
}

impl Attempt {
    pub fn new(paths: Vec<Path>, timeout: Duration) -> Attempt {
        Attempt { untried: paths.into_iter(), timeout, deadline: Instant::now(), failures: None }
    }

    /// Starts on the next path, or fails with what went wrong on each.
    pub fn start_next(&mut self) -> Result<(Socket, SocketAddr)> {
        while let Some(path) = self.untried.next() {
            self.deadline = Instant::now() + self.timeout;
            match start(path) {
                Ok(socket) => return Ok((socket, path.to)),
                Err(error) => self.note(error),
            }
        }
        Err(self.failures.take().unwrap_or_else(|| Code::Unreachable.because("the peer has no address")))
    }

    /// Whether the path under way has worked, or `None` while that is open.
    pub fn outcome(&mut self, socket: &Socket, to: SocketAddr) -> Option<bool> {
        // The socket is asked first: a connection that was accepted never times out, however late the poll.
        let error = match socket.is_connected() {
            Ok(true) => return Some(true),
            Ok(false) if Instant::now() < self.deadline => return None,
            Ok(false) => Code::Unreachable.because(format!(
                "{to} did not answer within {:?}; check for a firewall, or raise tcp.connect_timeout",
                self.timeout
            )),
            Err(cause) => failure(Code::Unreachable, format_args!("connect to {to}"), cause),
        };
        self.note(error);
        Some(false)
    }

    fn note(&mut self, error: Error) {
        self.failures = Some(match self.failures.take() {
            Some(earlier) => error.code().because(format!("{earlier}; {error}")),
            None => error,
        });
    }
}

fn start(Path { to, from }: Path) -> Result<Socket> {
    let failed = |cause| failure(Code::Unreachable, format_args!("connect to {to}"), cause);
    let socket = Socket::new(to).map_err(failed)?;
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
