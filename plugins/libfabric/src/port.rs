//! One worker's links on a device.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use laneway_local::Doorbell;
use laneway_local::system::failed;
use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{
    self as plugin, Armed, Code, Events, Head, Key, Level, LinkId, Piece, Posted, Registration, Result, Token, log,
};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use crate::engine::{Engine, Reader};
use crate::link::Phase;
use crate::mailbox::{Mailbox, News};
use crate::slots::Slot;
use crate::thread::Shared;
use crate::wire::{Address, Window};

/// How long a port that closes tries to tell its peers.
const PARTING: Duration = Duration::from_millis(50);

pub struct Port {
    shared: Arc<Shared>,
    mailbox: usize,
    reports: Reports,
    /// The slots of the last poll's frames.
    lent: Vec<Slot>,
    /// What `reserve` lends.
    room: Option<Slot>,
    max_frame: usize,
    address: Address,
    address_bytes: Vec<u8>,
    /// It watches the doorbell, and from the first sleep on the provider too, which makes that slower.
    descriptor: OwnedFd,
    watches_provider: bool,
    keepalive: Duration,
    process: u32,
}

/// What the worker has been told from its mailbox.
#[derive(Default)]
struct Reports {
    /// The engine's index of each link, until it is down.
    ids: Slab<Option<usize>>,
    /// The links that were last reported down, and the frames that were last reported.
    retired: Vec<LinkId>,
    frames: Vec<Box<[u8]>>,
}

impl Reports {
    fn report(&mut self, engine: &mut Engine, mailbox: usize, events: &mut Events<'_>) {
        self.frames.clear();
        self.retired.drain(..).for_each(|id| _ = self.ids.remove(id as usize));
        while events.room() > 0
            && let Some((index, news)) = engine.mailboxes[mailbox].news.pop_front()
        {
            let link = &mut engine.links[index];
            match news {
                News::Frame(head, data) => {
                    link.consume(data.len());
                    if !link.is_closed {
                        // SAFETY: the data is kept, unchanged, until a later poll.
                        unsafe { events.frame(link.id, head, Bytes::new(&data), 0) };
                        self.frames.push(data);
                    }
                }
                News::Up => events.link_up(link.id),
                News::Accepted => {
                    link.id = self.ids.insert(Some(index)) as LinkId;
                    events.accepted(link.id, 0, "");
                }
                News::Completion(token, result) => events.completion(token, result),
                News::Room => {}
                News::Down(why) => {
                    events.link_down(link.id, &why);
                    (self.ids[link.id as usize], link.mailbox) = (None, None);
                    self.retired.push(link.id);
                }
            }
            engine.settle(index);
        }
    }
}

impl Port {
    pub fn open(shared: Arc<Shared>, keepalive: Duration, process: u32) -> Result<Port> {
        let no_descriptor = |errno| failed("make a descriptor to sleep on", errno);
        let (doorbell, descriptor) = (Doorbell::new()?, epoll::create(CreateFlags::CLOEXEC).map_err(no_descriptor)?);
        epoll::add(&descriptor, &doorbell, EventData::new_u64(0), EventFlags::IN).map_err(no_descriptor)?;
        let mut engine = shared.lock();
        engine.address.port += 1;
        let (address, max_frame) = (engine.address.clone(), engine.endpoint.offer.max_frame());
        let (news, reports, lent, room, watches_provider) = Default::default();
        let mailbox = engine.mailboxes.insert(Mailbox { news, is_armed: false, doorbell, serial: address.port });
        drop(engine);
        let address_bytes = address.to_bytes();
        Ok(Port {
            shared,
            mailbox,
            reports,
            lent,
            room,
            max_frame,
            address,
            address_bytes,
            descriptor,
            watches_provider,
            keepalive,
            process,
        })
    }

    /// The engine's index of a link that takes work.
    #[inline]
    fn open_link(&self, engine: &Engine, id: LinkId) -> Result<usize> {
        let index = self.reports.ids.get(id as usize).copied().flatten();
        let open = index.filter(|&index| engine.links[index].phase == Phase::Open);
        open.ok_or_else(|| Code::LinkDown.because("the link has ended"))
    }

    /// A slot for a frame, unless the link is busy.
    #[inline]
    fn slot(engine: &mut Engine, index: usize) -> Option<Slot> {
        engine.links[index].admits_frame().then(|| engine.slots.take(&mut engine.endpoint)).flatten()
    }

    /// # Safety
    /// The piece's local memory stays valid until the operation ends.
    unsafe fn access(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token, right: u32) -> Result<Posted> {
        let [piece] = pieces else { return Err(Code::Invalid.because("a put or a get takes one piece")) };
        let is_put = right == Registration::WRITE;
        let mut engine = self.shared.lock();
        let index = self.open_link(&engine, link)?;
        let remote = Window::open(key, if is_put { piece.destination } else { piece.source }, piece.length, right)?;
        // SAFETY: the caller vouches for the memory.
        unsafe { engine.access(index, piece, remote, is_put, token) }
    }
}

impl plugin::Port for Port {
    #[inline]
    fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        let engine = &mut *self.shared.lock();
        while let Some(slot) = self.lent.pop() {
            engine.slots.give(slot);
        }
        if engine.mailboxes[self.mailbox].news.is_empty() {
            engine.progress_for(Some(Reader { mailbox: self.mailbox, events, lent: &mut self.lent }));
        }
        if thorough {
            self.shared.was_polled.store(true, Relaxed);
            engine.mailboxes[self.mailbox].is_armed = false;
            engine.keep_alive(Instant::now());
        }
        if thorough || !engine.mailboxes[self.mailbox].news.is_empty() {
            self.reports.report(engine, self.mailbox, events);
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptor.as_fd())
    }

    fn arm(&mut self) -> Armed {
        let mut engine = self.shared.lock();
        if let Some(provider) = engine.endpoint.descriptor().filter(|_| !self.watches_provider) {
            if epoll::add(&self.descriptor, provider, EventData::new_u64(0), EventFlags::IN).is_err() {
                return Armed::Busy;
            }
            self.watches_provider = true;
        }
        let has_work = !engine.mailboxes[self.mailbox].news.is_empty() || engine.progress();
        let nap = if has_work { None } else { engine.nap(Instant::now()) };
        let mailbox = &mut engine.mailboxes[self.mailbox];
        mailbox.doorbell.silence();
        mailbox.is_armed = nap.is_some() && mailbox.news.is_empty();
        if mailbox.is_armed { Armed::Asleep(nap) } else { Armed::Busy }
    }
}

impl plugin::Transport for Port {
    fn address(&self) -> &[u8] {
        &self.address_bytes
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        self.address.parse_peer(address).map(drop)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        let mut engine = self.shared.lock();
        let index = engine.add_link(self.address.parse_peer(address)?, None, Some(self.mailbox))?;
        let id = self.reports.ids.insert(Some(index)) as LinkId;
        engine.links[index].id = id;
        engine.settle(index);
        Ok(id)
    }

    fn close(&mut self, link: LinkId, graceful: bool) {
        if let Some(&Some(index)) = self.reports.ids.get(link as usize).filter(|_| self.process == process::id()) {
            let mut engine = self.shared.lock();
            engine.links[index].close(graceful);
            engine.settle(index);
        }
    }

    #[inline]
    fn send(&mut self, link: LinkId, head: Head, data: &[u8], _: bool) -> Result<Posted> {
        let engine = &mut *self.shared.lock();
        let index = self.open_link(engine, link)?;
        let Some(mut slot) = (data.len() <= self.max_frame).then(|| Port::slot(engine, index)).flatten() else {
            return Ok(Posted::Busy);
        };
        slot.resize(data.len()).copy_from_slice(data);
        engine.send_frame(index, head, slot);
        Ok(Posted::Done)
    }

    fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        let engine = &mut *self.shared.lock();
        let index = self.open_link(engine, link)?;
        self.room.take().into_iter().for_each(|unused| engine.slots.give(unused));
        self.room = Port::slot(engine, index);
        Ok(self.room.as_mut().map(|slot| slot.resize(wanted.min(self.max_frame))))
    }

    fn commit(&mut self, link: LinkId, head: Head, length: usize, _: bool) -> Result<Posted> {
        let mut engine = self.shared.lock();
        let index = self.open_link(&engine, link)?;
        let slot = self.room.take_if(|slot| length <= slot.data().len());
        let mut slot = slot.ok_or_else(|| Code::Invalid.because("the frame is longer than its reserved room"))?;
        slot.resize(length);
        engine.send_frame(index, head, slot);
        Ok(Posted::Done)
    }

    unsafe fn put(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        // SAFETY: the host vouches for the source.
        unsafe { Port::access(self, link, pieces, key, token, Registration::WRITE) }
    }

    unsafe fn get(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        // SAFETY: the host vouches for the destination.
        unsafe { Port::access(self, link, pieces, key, token, Registration::READ) }
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Posted> {
        let mut engine = self.shared.lock();
        let index = self.open_link(&engine, link)?;
        if !engine.links[index].admits_pending() {
            return Ok(Posted::Busy);
        }
        let waits = engine.links[index].flush(token);
        engine.settle(index);
        Ok(if waits { Posted::Pending } else { Posted::Done })
    }
}

impl Drop for Port {
    /// A provider cannot take back a put or a get, so this waits for those under way.
    fn drop(&mut self) {
        if self.process != process::id() {
            return;
        }
        let (mut engine, start) = (self.shared.lock(), Instant::now());
        engine.mailboxes.remove(self.mailbox);
        self.lent.drain(..).chain(self.room.take()).for_each(|slot| engine.slots.give(slot));
        let mut names = Vec::new();
        for index in engine.indices(|link| link.mailbox == Some(self.mailbox)) {
            let link = &mut engine.links[index];
            link.mailbox = None;
            link.close(false);
            names.push(link.name);
            engine.settle(index);
        }
        loop {
            names.retain(|&name| engine.find(name).is_some());
            let is_lent = names.iter().any(|&name| engine.links[name as u32 as usize].has_accesses());
            if !is_lent && (names.is_empty() || start.elapsed() > PARTING) {
                return;
            } else if start.elapsed() > 2 * self.keepalive {
                return log(Level::WARN, "libfabric still holds puts or gets to a peer that is stopped or cut off");
            }
            engine.progress();
            engine.keep_alive(Instant::now());
            drop(engine);
            std::thread::sleep(Duration::from_micros(50));
            engine = self.shared.lock();
        }
    }
}
