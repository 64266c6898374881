//! One worker's links and direct accesses.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use laneway_gpu::{Driver, Retired};
use laneway_plugin_api::{
    Armed, Class, Code, Combination, Events, Head, Key, LinkId, Operand, Piece, Port, Posted, Result, Span, Token,
    Transport,
};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Pid, getpid};
use slab::Slab;

use crate::acceptor::{ACCEPTOR, Acceptor};
use crate::direct::{Accesses, Attachments};
use crate::link::Link;
use crate::message::MAX_FRAME;
use crate::remote::RECHECK;
use crate::socket::{Address, failed};

/// The pause before accepting again, when that has failed for lack of descriptors.
const ACCEPTOR_RETRY: Duration = Duration::from_millis(10);

pub struct IpcPort {
    driver: Driver,
    address: Address,
    address_bytes: Vec<u8>,
    epoll: OwnedFd,
    acceptor: Acceptor,
    /// A link that has been reported down keeps its number until the next poll.
    links: Slab<Option<Box<Link>>>,
    /// The data of the last poll's frames.
    lent: Vec<Vec<u8>>,
    room: Vec<u8>,
    accesses: Accesses,
    owner: Pid,
}

impl IpcPort {
    pub fn open(driver: Driver, attachments: Arc<Attachments>) -> Result<IpcPort> {
        let (address, epoll) = (Address::new()?, epoll::create(CreateFlags::CLOEXEC).map_err(failed("make an epoll"))?);
        let (address_bytes, acceptor) = (address.to_bytes(), Acceptor::open(&address, &epoll)?);
        let (links, lent, room) = Default::default();
        let (accesses, owner) = (Accesses::new(driver, attachments), getpid());
        Ok(IpcPort { driver, address, address_bytes, epoll, acceptor, links, lent, room, accesses, owner })
    }

    fn add(&mut self, link: Link) -> Result<LinkId> {
        let data = EventData::new_u64(self.links.vacant_key() as u64);
        for file in link.process.iter().chain([&link.socket]) {
            epoll::add(&self.epoll, file, data, EventFlags::IN).map_err(failed("watch a peer"))?;
        }
        Ok(self.links.insert(Some(Box::new(link))) as LinkId)
    }

    fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id as usize)?.as_deref_mut()
    }

    fn open_link(&mut self, id: LinkId) -> Result<&mut Link> {
        self.link(id).filter(|link| link.is_open()).ok_or_else(|| Code::LinkDown.because("the link has ended"))
    }

    /// Finds the descriptors that are readable, and takes new links.
    fn check_descriptors(&mut self, events: &mut Events<'_>) {
        let mut room = [const { MaybeUninit::uninit() }; 64];
        let ready = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()));
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            match { event.data }.u64() {
                ACCEPTOR => self.acceptor.is_due = true,
                id => self.link(id as LinkId).into_iter().for_each(Link::wake),
            }
        }
        while self.acceptor.is_due
            && events.room() > 0
            && let Some(accepted) = self.acceptor.admit(&self.epoll)
        {
            // A connection that cannot be taken sees its socket end.
            if let Ok(id) = Link::accept(self.driver, accepted).and_then(|link| self.add(link)) {
                events.accepted(id, 0, "this host");
            }
        }
    }
}

/// Ends a quiet link's descriptors, even if a forked child holds copies of them.
fn retire(epoll: &OwnedFd, link: &Link) {
    link.process.iter().chain([&link.socket]).for_each(|file| _ = epoll::delete(epoll, file));
    let _ = shutdown(&link.socket, Shutdown::Both);
}

impl Port for IpcPort {
    fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        self.accesses.poll(events, thorough);
        self.lent.clear();
        self.links.retain(|_, link| link.is_some());
        if thorough {
            self.check_descriptors(events);
            Retired::close_idle();
        }
        for (id, entry) in &mut self.links {
            if let Some(down) = entry.take_if(|link| link.poll(id as LinkId, events, &mut self.lent, thorough)) {
                retire(&self.epoll, &down);
            }
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn arm(&mut self) -> Armed {
        let Armed::Asleep(wait) = self.accesses.arm() else { return Armed::Busy };
        let mut soonest = self.acceptor.is_due.then_some(ACCEPTOR_RETRY).into_iter().chain(wait).min();
        soonest = soonest.into_iter().chain(Retired::any().then_some(RECHECK)).min();
        for link in self.links.iter_mut().filter_map(|(_, link)| link.as_mut()) {
            let Armed::Asleep(wait) = link.arm() else { return Armed::Busy };
            soonest = soonest.into_iter().chain(wait).min();
        }
        Armed::Asleep(soonest)
    }
}

impl Transport for IpcPort {
    fn address(&self) -> &[u8] {
        &self.address_bytes
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        self.address.neighbour(address).map(drop)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.add(Link::connect(self.driver, &self.address.neighbour(address)?)?)
    }

    fn close(&mut self, link: LinkId, graceful: bool) {
        if let Some(link) = self.link(link) {
            link.close(graceful);
        }
    }

    fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        let has_room = self.open_link(link)?.has_room();
        self.room.resize(wanted.min(MAX_FRAME), 0);
        Ok(has_room.then_some(&mut self.room))
    }

    fn commit(&mut self, link: LinkId, head: Head, length: usize, _: bool) -> Result<Posted> {
        let data = self.room.get(..length).ok_or_else(|| Code::Invalid.because("the frame is longer than its room"))?;
        let data = data.to_vec();
        Ok(self.open_link(link)?.send(head, data))
    }

    unsafe fn offer(&mut self, link: LinkId, from: &[Span], _: &Class, token: Token) -> Result<Option<Key>> {
        Ok(self.open_link(link)?.offer(from, token)?.and_then(|ticket| Key::new(&ticket)))
    }

    unsafe fn fetch(&mut self, link: LinkId, ticket: &Key, into: &[Span], _: &Class, token: Token) -> Result<Posted> {
        let ticket = ticket.as_bytes().try_into().map_err(|_| Code::Invalid.because("the ticket is damaged"))?;
        self.open_link(link)?.fetch(ticket, into, token).map(|()| Posted::Pending)
    }

    fn recall(&mut self, link: LinkId, token: Token) -> Option<u64> {
        self.link(link)?.recall(token);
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
        if getpid() == self.owner {
            for mut link in self.links.drain().flatten() {
                link.abandon();
                retire(&self.epoll, &link);
            }
        } else {
            self.accesses.forget();
        }
    }
}
