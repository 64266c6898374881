//! The protocol's data path over any driver: the buffers of a queue pair, and its restart after a failure.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use laneway_plugin_api::{Code, Level, Result, log};

use super::address::Route;
use super::protocol::{DataPath, WINDOW};
use super::sys::GRH;
use super::{Driver, QueuePair};
use crate::pool::Pool;
use crate::sys::{IBV_WC_SUCCESS, ibv_sge};
use crate::{Receive, Site};

/// Room for the longest datagram whatever the port's MTU, since one that does not fit may stop the queue pair.
const BUFFER: usize = 4096 + 64;
/// How many buffers a port starts with, and adds at a time.
const RECEIVE_CHUNK: usize = 32;
const SEND_CHUNK: usize = 8;

pub(super) struct Buffers<D: Driver> {
    // The queue pair is dropped before the buffers and routes that it uses.
    driver: D,
    receives: Pool,
    sends: Pool,
    /// The buffer and the route of each send that has not completed, oldest first.
    sending: VecDeque<(u32, Arc<Route<D>>)>,
    /// The buffer and the length of each datagram that was taken from the completion queue.
    arrived: VecDeque<(u32, usize)>,
    address: Vec<u8>,
    health: Health,
    /// The queue for receives will make an event, or has made one that is still in the channel.
    is_armed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Sound,
    /// A request has failed, which stops the queue pair until it is restarted.
    Stopped,
    /// Every datagram is lost, so the links end by their keepalive.
    Broken,
}

impl<D: Driver> Buffers<D> {
    /// # Safety
    /// `D` drives the site.
    pub unsafe fn open(site: &Arc<Site>) -> Result<Buffers<D>> {
        let receives = Pool::new(&site.adapter, BUFFER, RECEIVE_CHUNK, QueuePair::RECEIVE_DEPTH)?;
        let sends = Pool::new(&site.adapter, BUFFER, SEND_CHUNK, QueuePair::SEND_DEPTH)?;
        // SAFETY: the caller vouches for the site.
        let driver = unsafe { D::open(site) }?;
        let (address, sending, arrived) = (driver.pair().address.to_bytes(), VecDeque::new(), VecDeque::new());
        let mut buffers =
            Buffers { driver, receives, sends, sending, arrived, address, health: Health::Sound, is_armed: false };
        buffers.begin().map(|()| buffers)
    }

    /// Provides receive buffers for that many links, as far as it can.
    pub fn provide_for(&mut self, links: usize) {
        let wanted = (RECEIVE_CHUNK + links * WINDOW as usize).min(QueuePair::RECEIVE_DEPTH);
        while self.receives.len() < wanted && self.receives.grow() {}
    }

    /// Whether [`DataPath::receive`] has a datagram.
    pub fn has_input(&mut self) -> bool {
        if self.arrived.is_empty() && self.works() {
            self.refill();
            self.driver.poll_received(|received| match received.status {
                IBV_WC_SUCCESS => self.arrived.push_back((received.buffer, received.length as usize)),
                _ => self.health = Health::Stopped,
            });
        }
        // No event would tell a sleeper to restart the queue pair, so that is done now.
        self.works() && !self.arrived.is_empty()
    }

    /// What turns readable after [`Buffers::arm`]. It never changes.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.driver.pair().channel.as_fd()
    }

    /// Silences the descriptor until the next datagram arrives. False means that the adapter has gone, and that the
    /// descriptor must not be waited on again.
    pub fn arm(&mut self) -> bool {
        let outcome = self.driver.pair().channel.take_event().and_then(|queue| {
            let had_event = queue.is_some();
            if had_event || !self.is_armed { self.driver.request_event(had_event) } else { Ok(()) }
        });
        self.is_armed = outcome.is_ok();
        self.is_armed
    }

    /// Whether a datagram that was sent has yet to leave.
    pub fn is_sending(&mut self) -> bool {
        if self.health == Health::Sound {
            self.retire_sends();
        }
        self.health == Health::Sound && !self.sending.is_empty()
    }

    /// Posts the receive buffers that are free.
    fn refill(&mut self) {
        while let Some(buffer) = self.receives.free.pop() {
            // SAFETY: the pool is no deeper than the queue, and the buffer is not touched until its completion or a reset.
            if unsafe { self.driver.post_receive(Receive { buffer, local: self.receives.entry(buffer) }) }.is_err() {
                self.health = Health::Stopped;
            }
        }
    }

    fn retire_sends(&mut self) {
        self.driver.poll_sent(|status| {
            self.sends.free.extend(self.sending.pop_front().map(|(buffer, _)| buffer));
            if status != IBV_WC_SUCCESS {
                self.health = Health::Stopped;
            }
        });
    }

    /// Whether the queue pair works. One that has stopped is restarted, which keeps its number and only loses datagrams.
    fn works(&mut self) -> bool {
        if self.health == Health::Stopped
            && let Err(why) = self.restart()
        {
            log(Level::WARN, &format!("the datagram queue pair has failed: {why}; see the kernel's log"));
            self.health = Health::Broken;
        }
        self.health == Health::Sound
    }

    #[cold]
    fn restart(&mut self) -> Result<()> {
        self.driver.pair().reset()?;
        while self.driver.poll_sent(drop) || self.driver.poll_received(drop) {}
        self.driver.rewind();
        self.sends.free.extend(self.sending.drain(..).map(|(buffer, _)| buffer));
        self.arrived.clear();
        self.receives.free = (0..self.receives.len() as u32).collect();
        self.driver.pair().start()?;
        self.begin()
    }

    fn begin(&mut self) -> Result<()> {
        self.health = Health::Sound;
        self.refill();
        (self.health == Health::Sound).then_some(()).ok_or_else(|| Code::Failed.because("it takes no receive buffers"))
    }
}

impl<D: Driver> DataPath for Buffers<D> {
    type Route = Arc<Route<D>>;

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn route(&mut self, address: &[u8]) -> Result<Option<(Self::Route, usize)>> {
        // SAFETY: `open` was promised that `D` drives the site.
        unsafe { Route::new(&self.driver.pair().site, address) }
    }

    fn send(&mut self, to: &Self::Route, header: &[u8], body: &[u8]) -> bool {
        if self.health == Health::Sound && self.sends.free.is_empty() {
            self.retire_sends();
        }
        if !self.works() {
            return true;
        }
        let Some(buffer) = self.sends.take() else { return false };
        let length = header.len() + body.len();
        let local = ibv_sge { length: length as u32, ..self.sends.entry(buffer) };
        // SAFETY: the buffer was free.
        let bytes = &mut unsafe { self.sends.bytes(buffer) }[..length];
        bytes[..header.len()].copy_from_slice(header);
        bytes[header.len()..].copy_from_slice(body);
        // SAFETY: the pool is no deeper than the queue. The buffer and the route are kept until the completion or a reset.
        if unsafe { self.driver.post_send(&to.target, bytes, local) }.is_err() {
            self.health = Health::Stopped;
        }
        self.sending.push_back((buffer, to.clone()));
        true
    }

    fn receive(&mut self) -> Option<&[u8]> {
        let (buffer, length) = self.has_input().then(|| self.arrived.pop_front())??;
        self.receives.free.push(buffer);
        // SAFETY: the buffer's receive has completed, and only a later call posts it again.
        Some(unsafe { self.receives.bytes(buffer) }.get(GRH..length).unwrap_or_default())
    }
}
