//! Reading packets from a link's frames, and landing their payloads.

use laneway_plugin_api::abi::Event as Frame;
use laneway_plugin_api::{self as plugin, Operation, Posted, Span};

use super::{Called, Purpose, Transport};
use crate::Error;
use crate::event::Event;
use crate::key::{CallKey, EndpointKey, FetchPieceKey, LinkKey, RequestKey};
use crate::memory::{Data, copy};
use crate::message::Arrival;
use crate::request::State;
use crate::wire::{self, Bytes, Header, Kind, Violation};

const TOO_LONG: Violation = Violation("a frame is longer than its packet");

/// Where a link is within a packet.
#[derive(Default)]
pub(super) enum Inflow {
    #[default]
    Idle,
    Prefix(Box<(Header, Bytes)>),
    Payload(Box<Landing>),
}

/// A packet whose prefix has come.
pub(crate) struct Received {
    pub header: Header,
    pub prefix: Bytes,
    /// As much of the payload as came with that. It is readable until the port's next poll.
    pub payload: Span,
    /// The rest comes as a bulk body.
    is_bulk: bool,
}

/// What a payload is for.
pub(crate) enum Target {
    Nothing,
    /// A message, which lands in the buffer of a request, or else is held whole first.
    Message(Box<Arrival>, Option<RequestKey>),
    Piece(FetchPieceKey),
}

pub(super) struct Landing {
    target: Target,
    /// A plain buffer with room for `length` bytes at `offset`, unless the payload is dropped.
    sink: Data,
    offset: usize,
    length: usize,
    landed: usize,
    /// The call that places a bulk body, and a bounce buffer if the sink has too many spans.
    placing: Option<(CallKey, Vec<u8>)>,
}

impl Transport {
    /// A frame has been acted on. If that has left a link between two messages, the next need not be [read](Transport::read).
    pub fn end_frame(&mut self, key: LinkKey) {
        self.answering = LinkKey::default();
        if let Some(link) = self.links.get(key) {
            let is_between = link.is_inbound && matches!(link.inflow, Inflow::Idle);
            self.ports.set_receiver(link, if is_between { link.endpoint } else { EndpointKey::default() });
        }
    }

    /// Takes any frame, and returns its packet if that has just got its prefix. Any payload must then be
    /// [landed](Transport::land). What is sent on the link until the [frame's end](Transport::end_frame) answers its peer.
    ///
    /// # Safety
    /// The frame's data must be readable. It is only ever copied, since a peer may be changing it.
    pub unsafe fn read(&mut self, key: LinkKey, frame: &Frame) -> Result<Option<Received>, Violation> {
        let (header, unplaced) = (Header::from_head(frame.head), frame.value);
        let data = Span { address: frame.data.data.cast_mut(), length: frame.data.length };
        let Some(link) = self.links.get_mut(key).filter(|link| link.is_open()) else { return Ok(None) };
        let is_idle = matches!(link.inflow, Inflow::Idle);
        self.answering = key;
        if is_idle == (header.kind == Kind::MORE) || (unplaced > 0 && !is_idle) {
            return Err(Violation("a frame is out of place"));
        }
        let (header, mut prefix) = match &mut link.inflow {
            Inflow::Idle => (header, Bytes::new()),
            Inflow::Prefix(partial) => (partial.0, std::mem::take(&mut partial.1)),
            Inflow::Payload(it) if it.placing.is_some() => return Err(Violation("a frame came within a bulk body")),
            Inflow::Payload(it) if data.length > it.length - it.landed => return Err(TOO_LONG),
            Inflow::Payload(landing) => {
                // SAFETY: the caller vouches for the data.
                unsafe { landing.take(data) };
                self.go_on_landing(key, false);
                return Ok(None);
            }
        };
        if header.prefix > if link.is_ready() { wire::MAX_PREFIX } else { wire::MAX_HANDSHAKE } {
            return Err(Violation("a prefix is too long"));
        }
        let (had, more) = (prefix.len(), data.length.min(header.prefix - prefix.len()));
        prefix.reserve(more);
        // SAFETY: the room was just reserved, and the caller vouches for the data.
        unsafe {
            copy(data.address, prefix.as_mut_ptr().add(had), more);
            prefix.set_len(had + more);
        }
        if prefix.len() < header.prefix {
            link.inflow = Inflow::Prefix(Box::new((header, prefix)));
            return if unplaced == 0 { Ok(None) } else { Err(Violation("a bulk body came before its prefix")) };
        }
        link.inflow = Inflow::Idle;
        let payload = Span { address: data.address.wrapping_add(more), length: data.length - more };
        if ![0, header.payload.checked_sub(payload.length).ok_or(TOO_LONG)? as u64].contains(&unplaced) {
            return Err(Violation("a bulk body is not as long as its packet"));
        }
        Ok(Some(Received { header, prefix, payload, is_bulk: unplaced > 0 }))
    }

    /// Lands a packet's payload at an offset of `place`, or with no place holds or drops it. An event tells of the end.
    ///
    /// # Safety
    /// The packet must be the link's latest. The place must be plain, have room, and stay valid for its target.
    pub unsafe fn land(&mut self, key: LinkKey, packet: &Received, mut target: Target, place: Option<(Data, usize)>) {
        let (sink, offset) = match &mut target {
            Target::Message(arrival, None) => (self.store.make_room(arrival), 0),
            _ => place.unwrap_or((Data::EMPTY, 0)),
        };
        if let Target::Message(_, Some(request)) = target {
            self.requests.set_state(request, State::Landing(key));
        }
        let mut landing = Landing { target, sink, offset, length: packet.header.payload, landed: 0, placing: None };
        // SAFETY: the packet's frame is still readable, and no longer than its payload.
        unsafe { landing.take(packet.payload) };
        if landing.landed == landing.length {
            return self.report_landed(landing.target);
        }
        self.links[key].inflow = Inflow::Payload(Box::new(landing));
        self.go_on_landing(key, packet.is_bulk);
    }

    /// Ends a link's landing if it is whole, and otherwise has the plugin place the rest if that `is_bulk`.
    fn go_on_landing(&mut self, key: LinkKey, is_bulk: bool) {
        let link = &mut self.links[key];
        let Inflow::Payload(landing) = &mut link.inflow else { return };
        let left = landing.length - landing.landed;
        // What is not placed is dropped.
        if left == 0 || (is_bulk && matches!(landing.target, Target::Nothing)) {
            let target = std::mem::replace(&mut landing.target, Target::Nothing);
            link.inflow = Inflow::Idle;
            return self.report_landed(target);
        }
        if !is_bulk {
            return;
        }
        let (mut into, mut bounce) = (landing.sink.spans(landing.offset + landing.landed, left), Vec::new());
        if into.len() > self.ports[link.port].model.on_host(Operation::BULK).map_or(1, |it| it.max_list as usize) {
            bounce = vec![0; left];
            into = smallvec::smallvec![Span { address: bounce.as_mut_ptr(), length: left }];
        }
        let place = |plugin: &mut plugin::host::Port, token| {
            // SAFETY: the target keeps the sink valid, and the landing the bounce buffer, until the call ends.
            unsafe { plugin.place(link.id, &into, token) }.map(|()| Posted::Pending)
        };
        match self.ports.call(link.port, key, Purpose::Place, place) {
            Ok(Called::Pending(call)) => landing.placing = Some((call, bounce)),
            Ok(Called::Done | Called::Busy) => {}
            Err(cause) => self.fail(key, &cause),
        }
    }

    fn report_landed(&mut self, target: Target) {
        match target {
            Target::Nothing => {}
            Target::Message(mut arrival, request) => {
                match request {
                    Some(request) => self.requests.set_state(request, State::Committed),
                    // SAFETY: the payload has filled the room that `land` made.
                    None => unsafe { arrival.set_filled() },
                }
                self.events.push(Event::Landed(arrival, request));
            }
            Target::Piece(piece) => self.events.push(Event::PieceLanded(piece)),
        }
    }

    pub fn on_placed(&mut self, key: LinkKey, result: plugin::Result<()>) {
        match (self.links.get_mut(key).map(|link| &mut link.inflow), result) {
            (Some(Inflow::Payload(landing)), Ok(())) => {
                landing.stop_placing(u64::MAX);
                self.go_on_landing(key, true);
            }
            (Some(Inflow::Payload(_)), Err(cause)) => self.fail(key, &cause),
            _ => {}
        }
    }

    /// The link has ended in the middle of a packet. A piece is asked for again by its transfer.
    pub(super) fn abandon_inflow(&mut self, inflow: Inflow, error: &Error) {
        if let Inflow::Payload(landing) = inflow
            && let Target::Message(arrival, request) = landing.target
        {
            self.store.give(arrival);
            self.requests.finish_receive(request.unwrap_or_default(), Err(error.clone()));
        }
    }

    /// How much has come of a payload that is landing. A plugin tells that only as its placement is recalled, so this is slow.
    pub fn landed(&mut self, key: LinkKey) -> Option<usize> {
        let link = self.links.get_mut(key)?;
        let Inflow::Payload(landing) = &mut link.inflow else { return None };
        let Some(&(call, _)) = landing.placing.as_ref() else { return Some(landing.landed) };
        landing.stop_placing(self.ports.recall(call, link.id)?);
        let landed = landing.landed;
        self.go_on_landing(key, true);
        Some(landed)
    }

    /// Frees the buffer that a payload is landing in, unless it is too late, and says whether it did.
    ///
    /// The rest of a piece is dropped. A message's sender is done, so that is held for another receive.
    pub fn stop_landing(&mut self, key: LinkKey) -> bool {
        let Some(link) = self.links.get_mut(key) else { return false };
        let Inflow::Payload(landing) = &mut link.inflow else { return false };
        let call = landing.placing.as_ref().map(|&(call, _)| call);
        let Some(moved) = call.map_or(Some(0), |call| self.ports.recall(call, link.id)) else { return false };
        landing.stop_placing(moved);
        match &mut landing.target {
            Target::Message(arrival, request) => {
                let room = self.store.make_room(arrival);
                // SAFETY: the old sink is still the request's, and the new one has room for the whole payload.
                unsafe { landing.sink.read(landing.offset, room.spans(0, landing.landed)[0]) };
                (*request, landing.sink, landing.offset) = (None, room, 0);
            }
            other => *other = Target::Nothing,
        }
        self.go_on_landing(key, call.is_some());
        true
    }
}

impl Landing {
    /// # Safety
    /// `data` must be readable, and no longer than the rest of the payload.
    unsafe fn take(&mut self, data: Span) {
        if !matches!(self.target, Target::Nothing) {
            // SAFETY: the sink has room for the whole payload, and the caller vouches for the data.
            unsafe { self.sink.write(self.offset + self.landed, data) };
        }
        self.landed += data.length;
    }

    /// Counts up to `moved` bytes that a placement wrote.
    fn stop_placing(&mut self, moved: u64) {
        let moved = moved.min((self.length - self.landed) as u64) as usize;
        match self.placing.take().filter(|(_, bounce)| !bounce.is_empty()) {
            // SAFETY: the bounce buffer is as long as the rest of the payload.
            Some((_, mut bounce)) => unsafe { self.take(Span { address: bounce.as_mut_ptr(), length: moved }) },
            None => self.landed += moved,
        }
    }
}
