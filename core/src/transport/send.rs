//! Writing packets to a link, in order: as frames, or as a bulk body.

use laneway_plugin_api::abi::MIN_FRAME;
use laneway_plugin_api::{self as plugin, Class, Code, Operation, Posted, Span};

use super::{Called, Link, Phase, Purpose, Transport};
use crate::Result;
use crate::event::Event;
use crate::key::{CallKey, EndpointKey, FetchPieceKey, LinkKey, RequestKey, SendPieceKey};
use crate::memory::{Data, copy};
use crate::wire::{self, Bytes, Header, Kind};

/// The most answers that a peer may leave unread on a link, and how many more for each of this worker's own requests.
/// The windows keep one that follows the protocol well below this, however long it does not poll.
const MOST_ANSWERS: usize = 1 << 18;
const ANSWERS_PER_REQUEST: usize = 32;

/// Who waits for a packet to leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    Nobody,
    Request(RequestKey),
    Piece(SendPieceKey),
    /// It asks for this piece, and may be taken back.
    Rtr(FetchPieceKey),
    /// A close, which ends once all up to this packet no longer depends on this process.
    Close(RequestKey, LinkKey),
}

pub(crate) struct Packet {
    header: Header,
    prefix: Bytes,
    /// The payload's unsent part starts at `offset` of this plain buffer.
    data: Data,
    offset: usize,
    /// Bytes of prefix and payload that have gone.
    sent: usize,
    /// The memory behind `data`, if it is the packet's own.
    kept: Vec<u8>,
    pub(super) owner: Owner,
    as_bulk: bool,
    may_hold: bool,
    /// A packet from the peer has caused it.
    is_answer: bool,
}

impl Packet {
    pub fn new(kind: Kind, word: u64, prefix: Bytes) -> Packet {
        let header = Header { kind, prefix: prefix.len(), payload: 0, word };
        let (owner, (offset, sent, kept, as_bulk, may_hold, is_answer)) = (Owner::Nobody, Default::default());
        Packet { header, prefix, data: Data::EMPTY, offset, sent, kept, owner, as_bulk, may_hold, is_answer }
    }

    pub fn control(control: &wire::Control) -> Packet {
        Packet::new(Kind::CONTROL, 0, wire::encode(control))
    }

    pub fn owned_by(self, owner: Owner) -> Packet {
        Packet { owner, ..self }
    }

    /// Lets the plugin hold it back, to batch it with more.
    pub fn held_if(self, may_hold: bool) -> Packet {
        Packet { may_hold, ..self }
    }

    /// It says nothing. Its owner learns when all before it has left.
    pub fn marker(owner: Owner) -> Packet {
        Packet::new(Kind::MATCHED, 0, Bytes::new()).owned_by(owner)
    }

    /// Adds a range of a host buffer as the payload. A packed one is packed now.
    pub fn carrying(mut self, data: Data, offset: usize, length: usize) -> Result<Packet> {
        (self.header.payload, self.data, self.offset) = (length, data, offset);
        if data.is_packed() {
            self.keep_payload()?;
        }
        Ok(self)
    }

    /// Adds a copy of a host buffer as the payload.
    pub fn carrying_copy(mut self, data: Data) -> Result<Packet> {
        (self.header.payload, self.data) = (data.length, data);
        self.keep_payload().map(|()| self)
    }

    pub fn set_prefix(&mut self, prefix: Bytes) {
        (self.header.prefix, self.prefix) = (prefix.len(), prefix);
    }

    pub fn bulk_if(self, as_bulk: bool) -> Packet {
        Packet { as_bulk, ..self }
    }

    fn payload_left(&self) -> usize {
        self.header.payload - self.sent.saturating_sub(self.header.prefix)
    }

    /// Copies what is left of the payload, so that the owner's buffer is free.
    fn keep_payload(&mut self) -> Result<()> {
        self.kept = self.data.to_vec(self.offset, self.payload_left())?;
        // SAFETY: the vector's bytes stay put, and live as long as the packet or the bulk send that takes them over.
        (self.data, self.offset) = (unsafe { Data::host(self.kept.as_ptr(), self.kept.len()) }, 0);
        Ok(())
    }

    /// Writes the next bytes into `room`, which is no longer than what is left.
    ///
    /// # Safety
    /// `room` must be writable.
    unsafe fn write(&mut self, room: Span) {
        let prefix = self.prefix.get(self.sent..).unwrap_or_default();
        let lead = prefix.len().min(room.length);
        // SAFETY: the two parts fill the room, and the second is no longer than the rest of the payload.
        unsafe {
            copy(prefix.as_ptr(), room.address, lead);
            self.data.read(self.offset, Span { address: room.address.add(lead), length: room.length - lead });
        }
        self.advance(room.length);
    }

    /// The next `length` bytes, if they all lie in the prefix, or all in a flat payload.
    fn next_run(&self, length: usize) -> Option<&[u8]> {
        match self.prefix.get(self.sent..) {
            Some(prefix) if prefix.len() >= length => Some(&prefix[..length]),
            Some([_, ..]) => None,
            // SAFETY: the bytes lie within the payload, which stays valid as long as the packet has it.
            _ => self.data.flat().map(|first| unsafe { std::slice::from_raw_parts(first.add(self.offset), length) }),
        }
    }

    fn advance(&mut self, length: usize) {
        self.offset += length.saturating_sub(self.prefix.len().saturating_sub(self.sent));
        self.sent += length;
    }
}

/// A frame that a plugin holds, or a bulk send that it has yet to finish.
pub(super) struct Leaving {
    pub owner: Owner,
    bulk: Option<(CallKey, Vec<u8>)>,
}

impl Link {
    fn take_packet(&mut self, at: usize) -> Option<Packet> {
        self.queue.remove(at).inspect(|packet| self.answers -= u32::from(packet.is_answer))
    }
}

impl Transport {
    /// Drops an owner's packet if it is among a link's newest and none of it has left, and says whether it did.
    pub fn unqueue(&mut self, key: LinkKey, owner: Owner) -> bool {
        const NEWEST: usize = 64;
        let Some(link) = self.links.get_mut(key) else { return false };
        let mut newest = link.queue.iter().enumerate().rev().take(NEWEST);
        let found = newest.find(|(_, packet)| packet.owner == owner && packet.sent == 0).map(|(at, _)| at);
        found.and_then(|at| link.take_packet(at)).is_some()
    }

    /// The kind and word of a request's message, if that is among the next to be written to a link.
    pub fn sending(&self, key: LinkKey, request: RequestKey) -> Option<(Kind, u64)> {
        let packet = self.links.get(key)?.queue.iter().take(64).find(|it| it.owner == Owner::Request(request))?;
        packet.header.kind.is_message().then_some((packet.header.kind, packet.header.word))
    }

    /// Queues a packet, to be written before the current call on the worker returns.
    pub fn send(&mut self, key: LinkKey, packet: Packet) {
        let Some(link) = self.links.get_mut(key) else {
            return self.release_owner(packet.owner, Err(crate::Error::Closed));
        };
        let is_answer = key == self.answering;
        link.answers += u32::from(is_answer);
        link.queue.push_back(Packet { is_answer, ..packet });
        if is_answer && link.answers as usize > MOST_ANSWERS + ANSWERS_PER_REQUEST * self.requests.peak() {
            self.abort(key, "the peer broke the protocol: it goes on asking, and does not read the answers");
        }
        self.wake(key);
    }

    /// Sends a packet that has no payload and no owner: at once if it can, and else behind the link's others.
    #[inline]
    pub fn send_prefix(&mut self, key: LinkKey, kind: Kind, word: u64, prefix: &[u8], may_hold: bool) {
        let head = Header { kind, prefix: prefix.len(), payload: 0, word }.to_head();
        let link = self.links.get(key).filter(|link| link.is_clear() && prefix.len() <= self.ports[link.port].frame);
        match link.map(|link| self.ports.used(link.port).send(link.id, head, prefix, may_hold)) {
            Some(Posted::Done) => {}
            Some(Posted::Pending) => self.note_held(key, Owner::Nobody),
            Some(Posted::Busy) | None => self.send(key, Packet::new(kind, word, prefix.into()).held_if(may_hold)),
        }
    }

    /// Has the worker look at a link's queue, and then at its endpoint's, before the current call returns.
    pub fn wake(&mut self, key: LinkKey) {
        if let Some(link) = self.links.get_mut(key).filter(|link| !link.is_unsent && !link.is_blocked) {
            link.is_unsent = true;
            self.unsent.push(key);
            self.events.set_due(true);
        }
    }

    /// Writes to a link that was woken, and returns its endpoint.
    pub fn write_next(&mut self) -> Option<EndpointKey> {
        let key = self.unsent.pop()?;
        let Some(link) = self.links.get_mut(key) else { return Some(EndpointKey::default()) };
        link.is_unsent = false;
        let endpoint = link.endpoint;
        self.write(key);
        Some(endpoint)
    }

    /// Tries the blocked links again, and returns how many frames went.
    pub fn retry_blocked(&mut self) -> usize {
        let mut frames = 0;
        for _ in 0..self.blocked.len() {
            let key = self.blocked.pop_front().unwrap_or_default();
            let Some(link) = self.links.get_mut(key) else { continue };
            link.is_blocked = false;
            frames += self.write(key);
            self.wake(key);
        }
        frames
    }

    /// Writes a link's queue until it is empty or the link is busy, and returns how many frames went.
    pub fn write(&mut self, key: LinkKey) -> usize {
        let mut frames = 0;
        while let Some(link) = self.links.get_mut(key) {
            if link.is_blocked || link.is_mute || matches!(link.phase, Phase::Opening | Phase::Closing | Phase::Broken)
            {
                break;
            }
            let Some(packet) = link.queue.front() else {
                if link.phase == Phase::Draining && link.leaving.is_empty() {
                    self.close(key);
                }
                break;
            };
            match if packet.as_bulk { self.write_bulk(key) } else { self.write_frame(key) } {
                Ok(true) => frames += 1,
                Ok(false) => {
                    self.links[key].is_blocked = true;
                    self.blocked.push_back(key);
                    self.events.set_due(true);
                }
                Err(cause) => self.fail(key, &cause),
            }
        }
        frames
    }

    /// Writes the next frame of the first packet, unless the link is busy.
    fn write_frame(&mut self, key: LinkKey) -> plugin::Result<bool> {
        let link = &mut self.links[key];
        let others_follow = link.queue.len() > 1;
        let packet = &mut link.queue[0];
        let (length, port) = (packet.header.prefix + packet.header.payload, &self.ports[link.port]);
        let left = length - packet.sent;
        // Short frames let the receiver start early, but each has a fixed cost. The best length grows as the packet's root.
        let grown = || port.frame.saturating_mul(length).isqrt().min(port.max_frame);
        let wanted = if left <= port.frame { left } else { left.min(grown()) };
        let plugin = self.ports.used(link.port);
        let head = if packet.sent == 0 { packet.header } else { Header::MORE }.to_head();
        let may_hold = packet.may_hold || others_follow;
        // Bytes that lie in one run are left to the plugin, which knows best how to copy them.
        let mut posted = packet
            .next_run(wanted)
            .map_or(Posted::Busy, |bytes| plugin.send(link.id, head, bytes, may_hold || wanted < left));
        if posted == Posted::Busy {
            let Some(room) = plugin.reserve(link.id, wanted)? else { return Ok(false) };
            // SAFETY: the room was just reserved, is no longer than `wanted`, and is filled before it is committed.
            posted = unsafe {
                packet.write(room);
                plugin.commit(link.id, head, room.length, may_hold || room.length < left)?
            };
        } else {
            packet.advance(wanted);
        }
        let is_last = packet.sent == length;
        let owner =
            if is_last { link.take_packet(0).map_or(Owner::Nobody, |packet| packet.owner) } else { Owner::Nobody };
        match posted {
            Posted::Done => self.release_owner(owner, Ok(())),
            Posted::Pending => link.leaving.push_back(Leaving { owner, bulk: None }),
            Posted::Busy => {
                link.leaving.push_back(Leaving { owner, bulk: None });
                return Err(Code::Failed.because("its plugin refused a frame for which it had reserved room"));
            }
        }
        Ok(true)
    }

    /// Hands the first packet over as a bulk send, or marks it to go as frames if it does not suit.
    fn write_bulk(&mut self, key: LinkKey) -> plugin::Result<bool> {
        let link = &mut self.links[key];
        let packet = &mut link.queue[0];
        let body = packet.data.spans(packet.offset, packet.header.payload);
        let suits = self.ports[link.port].model.fitting(Operation::BULK, Class::HOST, Class::HOST, &body).is_some();
        if !suits || packet.prefix.len() > MIN_FRAME || packet.header.payload == 0 {
            packet.as_bulk = false;
            return self.write_frame(key);
        }
        // SAFETY: the owner keeps the body valid until it is released, which waits for the call to end.
        let send = |plugin: &mut plugin::host::Port, token| unsafe {
            plugin.send_bulk(link.id, packet.header.to_head(), &packet.prefix, &body, token)
        };
        let call = match self.ports.call(link.port, key, Purpose::Bulk, send) {
            Ok(Called::Busy) => return Ok(false),
            Ok(Called::Done) => None,
            Ok(Called::Pending(call)) => Some(call),
            Err(cause) if matches!(cause.code(), Code::LinkDown | Code::Failed) => return Err(cause),
            Err(_) => {
                packet.as_bulk = false;
                return self.write_frame(key);
            }
        };
        let (owner, kept) = (packet.owner, std::mem::take(&mut packet.kept));
        link.take_packet(0);
        match call {
            Some(call) => link.leaving.push_back(Leaving { owner, bulk: Some((call, kept)) }),
            None => self.release_owner(owner, Ok(())),
        }
        Ok(true)
    }

    /// Notes a frame that went straight to the plugin, and that the plugin holds.
    pub fn note_held(&mut self, key: LinkKey, owner: Owner) {
        if let Some(link) = self.links.get_mut(key) {
            self.ports.used(link.port);
            link.leaving.push_back(Leaving { owner, bulk: None });
        }
    }

    pub fn on_sent(&mut self, key: LinkKey, frames: u64) {
        for _ in 0..frames {
            if !self.has_left(key, |leaving| leaving.bulk.is_none()) {
                break;
            }
        }
    }

    pub fn on_bulk_sent(&mut self, key: LinkKey, call: CallKey, result: plugin::Result<()>) {
        match result {
            Ok(()) => drop(self.has_left(key, |leaving| leaving.bulk.as_ref().is_some_and(|bulk| bulk.0 == call))),
            // The link cannot go on with half a body, and its end releases the owner.
            Err(cause) => self.fail(key, &cause),
        }
    }

    fn has_left(&mut self, key: LinkKey, which: impl Fn(&Leaving) -> bool) -> bool {
        let Some(link) = self.links.get_mut(key) else { return false };
        let Some(leaving) = link.leaving.iter().position(which).and_then(|at| link.leaving.remove(at)) else {
            return false;
        };
        if link.phase == Phase::Draining || !link.is_inbound && !link.is_bulk {
            self.wake(key);
        }
        self.release_owner(leaving.owner, Ok(()));
        true
    }

    pub(super) fn release_owner(&mut self, owner: Owner, result: Result<()>) {
        match owner {
            Owner::Nobody | Owner::Rtr(_) => {}
            Owner::Close(request, link) if result.is_ok() => self.confirm_delivery(link, request),
            Owner::Request(request) | Owner::Close(request, _) => self.requests.finish(request, result),
            Owner::Piece(piece) => self.events.push(Event::PieceSent(piece)),
        }
    }

    /// Frees an owner's buffer from a packet that must still go out whole. False means that the owner has to wait.
    pub fn take_back(&mut self, key: LinkKey, owner: Owner) -> bool {
        let Some(link) = self.links.get_mut(key) else { return true };
        if let Some(at) = link.queue.iter().position(|packet| packet.owner == owner) {
            let packet = &mut link.queue[at];
            if packet.header.kind == Kind::PIECE && packet.sent == 0 {
                return link.take_packet(at).is_some();
            }
            let is_free = packet.keep_payload().is_ok();
            packet.owner = if is_free { Owner::Nobody } else { owner };
            return is_free;
        }
        let Some(leaving) = link.leaving.iter_mut().find(|leaving| leaving.owner == owner) else { return true };
        if leaving.bulk.as_ref().is_some_and(|&(call, _)| self.ports.recall(call, link.id).is_none()) {
            return false;
        }
        *leaving = Leaving { owner: Owner::Nobody, bulk: None };
        true
    }
}
