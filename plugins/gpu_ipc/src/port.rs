//! One worker's links and direct accesses.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use laneway_gpu::{Driver, Retired};
use laneway_local::link::Sockets;
use laneway_plugin_api::{
    Armed, Class, Code, Combination, Events, Head, Key, LinkId, Operand, Piece, Port, Posted, Result, Span,
    SpareDescriptor, Token, Transport,
};

use crate::direct::{Accesses, Attachments};
use crate::link::Link;
use crate::links::{Links, PROTOCOL};
use crate::message::MAX_FRAME;
use crate::remote::RECHECK;

pub struct IpcPort {
    sockets: Sockets,
    links: Links,
    room: Vec<u8>,
    accesses: Accesses,
}

impl IpcPort {
    pub fn open(driver: Driver, attachments: Arc<Attachments>, spare: Arc<SpareDescriptor>) -> Result<IpcPort> {
        let (sockets, accesses) = (Sockets::open(&PROTOCOL, None, spare)?, Accesses::new(driver, attachments));
        Ok(IpcPort { sockets, links: Links::new(driver), room: Vec::new(), accesses })
    }

    fn open_link(&mut self, id: LinkId) -> Result<&mut Link> {
        self.links.get_open(id)?.ok_or_else(|| Code::Invalid.because("the link is not up yet"))
    }
}

impl Port for IpcPort {
    fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        self.accesses.poll(events, thorough);
        self.links.begin_poll();
        if thorough {
            self.sockets.poll(&mut self.links, Instant::now());
            Retired::close_idle();
        }
        self.links.poll(events, thorough);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.as_fd())
    }

    fn arm(&mut self) -> Armed {
        let Armed::Asleep(accesses) = self.accesses.arm() else { return Armed::Busy };
        let sockets = self.sockets.deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()));
        self.links.arm([accesses, sockets, Retired::any().then_some(RECHECK)].into_iter().flatten().min())
    }
}

impl Transport for IpcPort {
    fn address(&self) -> &[u8] {
        self.sockets.address()
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        self.sockets.reaches(address)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.links.connect(&mut self.sockets, address)
    }

    fn close(&mut self, link: LinkId, graceful: bool) {
        self.sockets.cancel(link);
        self.links.close(link, graceful);
    }

    fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        let has_room = self.links.get_open(link)?.is_some_and(|link| link.has_room());
        self.room.resize(wanted.min(MAX_FRAME), 0);
        Ok(has_room.then_some(&mut self.room))
    }

    fn commit(&mut self, link: LinkId, head: Head, length: usize, _: bool) -> Result<Posted> {
        let data = self.room.get(..length).ok_or_else(|| Code::Invalid.because("the frame is longer than its room"))?;
        let data = data.to_vec();
        Ok(self.open_link(link)?.send(head, data))
    }

    unsafe fn offer(&mut self, link: LinkId, from: &[Span], _: &Class, token: Token) -> Result<Option<Key>> {
        let Some(link) = self.links.get_open(link)? else { return Ok(None) };
        Ok(link.offer(from, token)?.and_then(|ticket| Key::new(&ticket)))
    }

    unsafe fn fetch(&mut self, link: LinkId, ticket: &Key, into: &[Span], _: &Class, token: Token) -> Result<Posted> {
        let ticket = ticket.as_bytes().try_into().map_err(|_| Code::Invalid.because("the ticket is damaged"))?;
        self.open_link(link)?.fetch(ticket, into, token).map(|()| Posted::Pending)
    }

    fn recall(&mut self, link: LinkId, token: Token) -> Option<u64> {
        self.links.find(link)?.recall(token);
        None
    }

    unsafe fn access(&mut self, pieces: &[Piece], local: &Class, is_put: bool, token: Token) -> Result<Posted> {
        // SAFETY: the caller vouches for the attachments and the memory.
        unsafe { self.accesses.post(pieces, local, is_put, token) }
    }

    unsafe fn combine(
        &mut self,
        work: &Combination,
        operands: &[Operand],
        local: &Class,
        token: Token,
    ) -> Result<Posted> {
        // SAFETY: the caller vouches for the attachments.
        unsafe { self.accesses.combine(work, operands, local, token) }
    }
}

impl Drop for IpcPort {
    fn drop(&mut self) {
        // A forked child shares the sockets and the segments with their owner, and must leave them be.
        if self.sockets.is_inherited() {
            self.accesses.forget();
        } else {
            self.links.abandon();
        }
    }
}
