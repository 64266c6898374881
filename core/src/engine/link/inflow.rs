//! Reading packets from a link's frames, and landing their payloads.

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::{self as plugin, Operation, Posted, Span};

use super::Phase;
use crate::Error;
use crate::engine::operations::{Arrival, Goal};
use crate::engine::ports::{Called, Purpose};
use crate::engine::{CallKey, EndpointKey, Engine, FetchPieceKey, LinkKey};
use crate::memory::{Data, copy};
use crate::wire::{self, Bytes, Header, Kind, Violation};

/// Where a link is within a packet.
#[derive(Default)]
pub(super) enum Inflow {
    #[default]
    Idle,
    Prefix(Box<(Header, Bytes)>),
    Payload(Box<Landing>),
}

/// What a payload is for.
pub(in crate::engine) enum Target {
    /// Nothing: it is dropped.
    Void,
    /// A message, which lands straight where it is wanted.
    Direct(Arrival, Goal),
    /// A message, which is held whole first. The vector has its header, and room for the rest.
    Held(Arrival, Vec<u8>),
    Piece(FetchPieceKey),
}

pub(super) struct Landing {
    target: Target,
    /// A plain buffer with room for `length` bytes at `offset`, unless the target is void.
    sink: Data,
    offset: usize,
    length: usize,
    landed: usize,
    /// The rest comes as a bulk body: the call that places it, and a stand-in if the sink has too many spans.
    placing: Option<(CallKey, Vec<u8>)>,
}

/// Splits off the first `length` bytes.
fn split(data: Span, length: usize) -> (Span, Span) {
    let length = length.min(data.length);
    (Span { length, ..data }, Span { address: data.address.wrapping_add(length), length: data.length - length })
}

/// # Safety
/// `data` must be readable.
#[inline(always)]
pub(in crate::engine) unsafe fn append(bytes: &mut Bytes, data: Span) {
    bytes.reserve(data.length);
    // SAFETY: the room was just reserved, and is then filled.
    unsafe {
        copy(data.address, bytes.as_mut_ptr().add(bytes.len()), data.length);
        bytes.set_len(bytes.len() + data.length);
    }
}

impl Engine {
    /// The connection whose messages arrive on this link, unless that is within a packet.
    #[inline(always)]
    pub(in crate::engine) fn between_messages(&self, key: LinkKey) -> Option<EndpointKey> {
        self.links
            .get(key)
            .filter(|link| link.is_inbound && matches!(link.inflow, Inflow::Idle))
            .map(|link| link.connection)
    }

    /// # Safety
    /// The frame's data must be readable. It is only ever copied, since a peer may be changing it.
    pub(in crate::engine) unsafe fn on_frame(&mut self, key: LinkKey, frame: &Event) {
        let queued = self.links.get(key).map_or(0, |link| link.queue.len());
        // SAFETY: the caller vouches for the data.
        if let Err(violation) = unsafe { self.read_frame(key, frame) }.and_then(|()| self.count_answers(key, queued)) {
            self.punish(key, violation);
        }
    }

    #[cold]
    fn punish(&mut self, key: LinkKey, Violation(what): Violation) {
        self.break_link(key, &format!("the peer broke the protocol: {what}"));
    }

    unsafe fn read_frame(&mut self, key: LinkKey, frame: &Event) -> Result<(), Violation> {
        let (header, unplaced) = (Header::from_head(frame.head), frame.value);
        let data = Span { address: frame.data.data.cast_mut(), length: frame.data.length };
        let Some(link) = self.links.get_mut(key).filter(|link| link.is_open()) else { return Ok(()) };
        let is_idle = matches!(link.inflow, Inflow::Idle);
        if is_idle == (header.kind == Kind::MORE) || (unplaced > 0 && !is_idle) {
            return Err(Violation("a frame is out of place"));
        }
        let (header, mut prefix) = match &mut link.inflow {
            Inflow::Idle => (header, Bytes::new()),
            Inflow::Prefix(partial) => (partial.0, std::mem::take(&mut partial.1)),
            Inflow::Payload(landing) if landing.placing.is_some() => {
                return Err(Violation("a frame came within a bulk body"));
            }
            Inflow::Payload(landing) => {
                // SAFETY: the caller vouches for the data.
                if unsafe { landing.take(data) }? {
                    self.end_landing(key);
                }
                return Ok(());
            }
        };
        if header.prefix > if link.phase == Phase::Ready { wire::MAX_PREFIX } else { wire::MAX_HANDSHAKE } {
            return Err(Violation("a prefix is too long"));
        }
        let (more_prefix, payload) = split(data, header.prefix - prefix.len());
        // SAFETY: the caller vouches for the data.
        unsafe { append(&mut prefix, more_prefix) };
        if prefix.len() < header.prefix {
            link.inflow = Inflow::Prefix(Box::new((header, prefix)));
            return if unplaced == 0 { Ok(()) } else { Err(Violation("a bulk body came before its prefix")) };
        }
        link.inflow = Inflow::Idle;
        let left = header.payload.checked_sub(payload.length).ok_or(Violation("a frame is longer than its packet"))?;
        if unplaced != 0 && unplaced != left as u64 {
            return Err(Violation("a bulk body is not as long as its packet"));
        }

        let Some((target, sink, offset)) = self.read_packet(key, header, prefix)? else { return Ok(()) };
        let mut landing = Landing { target, sink, offset, length: header.payload, landed: 0, placing: None };
        // SAFETY: the caller vouches for the data.
        if unsafe { landing.take(payload) }? {
            self.landed(landing);
        } else {
            self.links[key].inflow = Inflow::Payload(Box::new(landing));
            if unplaced > 0 {
                self.place(key);
            }
        }
        Ok(())
    }

    /// Acts on a packet's prefix, and says where its payload goes if it can have one.
    fn read_packet(
        &mut self,
        key: LinkKey,
        header: Header,
        prefix: Bytes,
    ) -> Result<Option<(Target, Data, usize)>, Violation> {
        let link = &self.links[key];
        let (phase, connection) = (link.phase, link.connection);
        match header.kind {
            kind if kind.is_message() && link.is_inbound => return self.on_message(key, connection, header, prefix),
            Kind::PIECE if phase == Phase::Ready => return self.on_piece(key, header, &prefix).map(Some),
            _ if header.payload > 0 => return Err(Violation("a payload is out of place")),
            Kind::CONTROL if phase == Phase::Ready => self.on_control(key, wire::decode(&prefix)?.0)?,
            Kind::MATCHED if link.is_inbound || (phase == Phase::Ready && prefix.is_empty()) => {
                self.on_matched(connection, &prefix)
            }
            Kind::EARLY if phase == Phase::Ready => self.on_early(connection, header.word, &prefix)?,
            Kind::HELLO if phase == Phase::Stranger => self.on_hello(key, header.word, &prefix),
            Kind::WELCOME if phase == Phase::Greeting => self.on_welcome(key, header.word, &prefix),
            Kind::REJECT if phase == Phase::Greeting => self.on_reject(key, &prefix),
            Kind::REJECT if phase == Phase::Proving => self.on_refusal_of_proof(key, &prefix),
            Kind::PROOF if matches!(phase, Phase::Stranger | Phase::Proving) => {
                self.on_proof(key, header.word, &prefix)
            }
            _ => return Err(Violation("a packet is out of place")),
        }
        Ok(None)
    }

    /// Has the plugin put the rest of a bulk body where the link's landing says.
    fn place(&mut self, key: LinkKey) {
        let link = &mut self.links[key];
        let Inflow::Payload(landing) = &mut link.inflow else { return };
        if matches!(landing.target, Target::Void) {
            // What is not placed is dropped.
            link.inflow = Inflow::Idle;
            return;
        }
        let left = landing.length - landing.landed;
        let (mut into, mut stand_in) = (landing.sink.spans(landing.offset + landing.landed, left), Vec::new());
        if into.len() > self.ports[link.port].model.on_host(Operation::BULK).map_or(1, |it| it.max_list as usize) {
            stand_in = vec![0; left];
            into = smallvec::smallvec![Span { address: stand_in.as_mut_ptr(), length: left }];
        }
        let place = |plugin: &mut plugin::host::Port, token| {
            // SAFETY: the target keeps the sink valid, and the landing the stand-in, until the call ends.
            unsafe { plugin.place(link.id, &into, token) }.map(|()| Posted::Pending)
        };
        match self.ports.call(link.port, key, Purpose::Place, place) {
            Ok(Called::Pending(call)) => landing.placing = Some((call, stand_in)),
            Ok(Called::Done | Called::Busy) => {}
            Err(cause) => self.link_failed(key, &cause),
        }
    }

    pub(in crate::engine) fn on_placed(&mut self, key: LinkKey, result: plugin::Result<()>) {
        let Some(Inflow::Payload(landing)) = self.links.get_mut(key).map(|link| &mut link.inflow) else { return };
        match result {
            Ok(()) => {
                landing.stop_placing(u64::MAX);
                self.end_landing(key);
            }
            Err(cause) => self.link_failed(key, &cause),
        }
    }

    fn end_landing(&mut self, key: LinkKey) {
        if let Inflow::Payload(landing) = std::mem::take(&mut self.links[key].inflow) {
            self.landed(*landing);
        }
    }

    fn landed(&mut self, landing: Landing) {
        match landing.target {
            Target::Void => {}
            Target::Direct(arrival, goal) => {
                self.acknowledge(&arrival);
                self.reach(arrival.source.key, goal, landing.length, Ok(()));
            }
            Target::Held(mut arrival, mut bytes) => {
                // SAFETY: the payload has filled the room after the header.
                unsafe { bytes.set_len(bytes.len() + landing.length) };
                arrival.bytes = Bytes::from_vec(bytes);
                self.arrive(arrival);
            }
            Target::Piece(piece) => self.piece_has_crossed(piece),
        }
    }

    /// The link has ended in the middle of a packet.
    pub(super) fn abandon_inflow(&mut self, inflow: Inflow, error: &Error) {
        let Inflow::Payload(landing) = inflow else { return };
        match landing.target {
            Target::Direct(arrival, goal) => self.reach(arrival.source.key, goal, 0, Err(error.clone())),
            Target::Held(arrival, _) => self.room.release(arrival.charge),
            // The transfer asks for the piece again.
            Target::Void | Target::Piece(_) => {}
        }
    }

    /// Stops a link from writing to its landing's sink. Says whether the rest is a bulk body, unless it is too late.
    fn suspend_landing(&mut self, key: LinkKey) -> Option<(&mut Landing, bool)> {
        let link = self.links.get_mut(key)?;
        let Inflow::Payload(landing) = &mut link.inflow else { return None };
        let Some(&(call, _)) = landing.placing.as_ref() else { return Some((landing, false)) };
        landing.stop_placing(self.ports.recall(call, link.id)?);
        Some((landing, true))
    }

    /// Drops the rest of a piece that is landing. False means that it is too late.
    pub(in crate::engine) fn void_landing(&mut self, key: LinkKey) -> bool {
        let Some((landing, is_bulk)) = self.suspend_landing(key) else { return false };
        landing.target = Target::Void;
        if is_bulk {
            self.place(key);
        }
        true
    }

    /// Frees the buffer that an eager message is landing in. Its sender is done, so the message is held for another.
    pub(in crate::engine) fn cancel_landing(&mut self, key: LinkKey, why: Error) {
        let Some((landing, is_bulk)) = self.suspend_landing(key) else { return };
        let (mut arrival, goal) = match std::mem::replace(&mut landing.target, Target::Void) {
            Target::Direct(arrival, goal) => (arrival, goal),
            other => return landing.target = other,
        };
        let so_far = (landing.sink, landing.offset, landing.landed);
        let connection = arrival.source.key;
        let (bytes, sink) = self.hold(&mut arrival);
        if let Inflow::Payload(landing) = &mut self.links[key].inflow {
            // SAFETY: the old sink is still the request's, and the new one has room for the whole payload.
            unsafe { so_far.0.read(so_far.1, sink.spans(0, so_far.2)[0]) };
            (landing.target, landing.sink, landing.offset) = (Target::Held(arrival, bytes), sink, 0);
            if landing.landed == landing.length {
                self.end_landing(key);
            } else if is_bulk {
                self.place(key);
            }
        }
        self.reach(connection, goal, 0, Err(why));
    }
}

impl Landing {
    /// Takes a frame's bytes, and says whether they were the last.
    ///
    /// # Safety
    /// `data` must be readable.
    unsafe fn take(&mut self, data: Span) -> Result<bool, Violation> {
        if data.length > self.length - self.landed {
            return Err(Violation("a frame is longer than its packet"));
        }
        if !matches!(self.target, Target::Void) {
            // SAFETY: the sink has room for the whole payload, and the caller vouches for the data.
            unsafe { self.sink.write(self.offset + self.landed, data) };
        }
        self.landed += data.length;
        Ok(self.landed == self.length)
    }

    /// Counts up to `moved` bytes that a placement wrote.
    fn stop_placing(&mut self, moved: u64) {
        let moved = moved.min((self.length - self.landed) as u64) as usize;
        if let Some((_, mut stand_in)) = self.placing.take().filter(|(_, stand_in)| !stand_in.is_empty()) {
            // SAFETY: the stand-in is as long as the rest of the payload, for which the sink has room.
            unsafe {
                self.sink.write(self.offset + self.landed, Span { address: stand_in.as_mut_ptr(), length: moved })
            };
        }
        self.landed += moved;
    }
}
