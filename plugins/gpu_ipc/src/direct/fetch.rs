//! Mapping granted memory by the handles that its owner's exporter sends.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_gpu::{Foreign, Gpu, Import, Sharing};
use laneway_local::link::{Address, check_user};
use laneway_local::system::failed;
use laneway_plugin_api::{Code, Result};

use crate::links::PROTOCOL;
use crate::message::Message;
use crate::remote::Remote;

/// An exporter that is silent for this long is taken to be stopped.
const PATIENCE: Duration = Duration::from_secs(2);
/// Each takes the driver about 0.1 ms.
const CHUNKS_PER_STEP: usize = 16;

pub struct Fetch {
    socket: OwnedFd,
    gpu: &'static Gpu,
    remote: Arc<Remote>,
    /// The chunks so far.
    range: Option<Import>,
    pub heard_at: Instant,
}

impl Fetch {
    pub fn start(exporter: &Address, remote: Arc<Remote>, gpu: &'static Gpu) -> Result<Fetch> {
        Address::new(&PROTOCOL)?.way_to(exporter, None)?;
        let socket =
            exporter.connect(None)?.ok_or_else(|| Code::RefusedBuffer.because("the memory's owner is busy"))?;
        check_user(socket.as_fd())?;
        Message::Ask(exporter.secret)
            .send(&socket)
            .map_err(|errno| failed("ask the memory's owner for its handles", errno))?;
        Ok(Fetch { socket, gpu, remote, range: None, heard_at: Instant::now() })
    }

    /// Says whether the memory is mapped.
    pub fn advance(&mut self) -> Result<bool> {
        for _ in 0..CHUNKS_PER_STEP {
            let (part, handle) = match Message::receive(&self.socket) {
                Ok(Some(Message::Share(part, Some(handle)))) => (part, handle),
                Ok(Some(_)) => return Err(Code::Exhausted.because("out of descriptors; raise `ulimit -n`")),
                Ok(None) if self.heard_at.elapsed() < PATIENCE => break,
                Ok(None) => return Err(Code::RefusedBuffer.because("the memory's owner is stopped, or has exited")),
                Err(_) => return Err(Code::RefusedBuffer.because("the memory's owner cannot export it, or has exited")),
            };
            let (foreign, whole) = (Foreign::new(self.gpu, &handle)?, self.remote.identity);
            if foreign.sharing() != Sharing::Virtual && part == whole {
                return self.remote.open(self.gpu, &foreign).map(|_| true);
            }
            let mut range = self.range.take().map_or_else(|| Import::reserve(self.gpu, whole.length), Ok)?;
            if part.base != whole.base.wrapping_add(range.length()) {
                return Err(Code::Invalid.because("the peer's chunks are out of order"));
            }
            range.append(&foreign, part.length)?;
            if range.length() == whole.length {
                self.remote.insert(range);
                return Ok(true);
            }
            (self.range, self.heard_at) = (Some(range), Instant::now());
        }
        Ok(false)
    }
}
