//! What a port's poll reports: frames, completions and the ends of links.

use laneway_plugin_api::abi::Event as PortEvent;
use laneway_plugin_api::{self as plugin, Code, Span};

use super::{Batch, Core};
use crate::endpoint::RELAYS;
use crate::key::{CallKey, EndpointKey, LinkKey, RequestKey, key_of};
use crate::memory::Data;
use crate::message::{Body, Envelope, Incoming, span_of};
use crate::request::Tags;
use crate::transport::{Purpose, Received, Target};
use crate::wire::{self, AtomicRequest, Control, Header, Kind, Rts, Violation};
use crate::{Result, am, cold, rma};

impl Core {
    /// # Safety
    /// The port's last poll must have filled the batch, and answered `count`.
    #[inline(always)]
    pub(super) unsafe fn on_polled(&mut self, port: usize, batch: &Batch, count: i32) {
        let Some(events) = batch.get(..count as u32 as usize) else { return self.on_port_failure(port, count) };
        // SAFETY: the poll has filled them, and their data stays readable until the port's next poll.
        unsafe {
            let mut events = &*(std::ptr::from_ref(events) as *const [PortEvent]);
            while let [first, rest @ ..] = events {
                if rest.first().is_some_and(|next| next.link == first.link) {
                    events = self.on_frames::<true>(port, first, rest);
                } else {
                    self.on_frames::<false>(port, first, &[]);
                    events = rest;
                }
                if self.events.is_due() {
                    cold();
                    self.dispatch_events();
                }
            }
        }
        self.finish_call();
    }

    /// Takes an event that seems to be a whole eager message of this kind. In a `BURST` it also takes the next ones
    /// that differ only in their word and data. It returns the rest.
    ///
    /// Each kind has a copy of this, in which the choice of its protocol costs nothing.
    ///
    /// # Safety
    /// The port must have just reported them.
    #[inline(never)]
    unsafe fn on_whole<'a, const KIND: u8, const BURST: bool>(
        &mut self,
        port: usize,
        mut event: &'a PortEvent,
        mut rest: &'a [PortEvent],
    ) -> &'a [PortEvent] {
        let (kind, length, sent) = (Kind(KIND), event.data.length, Header::from_head(event.head));
        let prefix = if matches!(kind, Kind::TAGGED | Kind::STREAM) { 0 } else { sent.prefix.min(length) };
        let header = Header { kind, prefix, payload: length - prefix, word: 0 };
        let (head, link) = (header.to_head().0, event.link);
        let is_alike = |it: &PortEvent| {
            (it.head.0 ^ head) | (it.data.length ^ length) as u64 | it.value == 0
                && it.kind == PortEvent::FRAME
                && it.link == link
        };
        // SAFETY: the caller vouches for the port and the data. A link's receiver exists until an event is dispatched.
        unsafe {
            if is_alike(event)
                && let Some(key) = self.ports().receiver(port, link)
            {
                loop {
                    let own = Span { address: event.data.data.cast_mut(), length: prefix };
                    let payload = Span { address: own.address.wrapping_add(prefix), length: header.payload };
                    let Ok(message) = self.admit(key, Header { word: event.head.1, ..header }, own, payload) else {
                        break;
                    };
                    self.on_message(message);
                    match rest {
                        [next, later @ ..] if BURST && is_alike(next) && !self.events.is_due() => {
                            (event, rest) = (next, later)
                        }
                        _ => return rest,
                    }
                }
            }
        }
        cold();
        self.on_port_event(port, event);
        rest
    }

    /// Takes the credit of an eager message.
    ///
    /// # Safety
    /// The endpoint must exist. Both spans must be readable while the result lives, and the payload whole or empty.
    #[inline(always)]
    unsafe fn admit(
        &mut self,
        key: EndpointKey,
        header: Header,
        mut prefix: Span,
        payload: Span,
    ) -> Result<Incoming, Violation> {
        if header.kind == Kind::SYNCHRONOUS && std::mem::take(&mut prefix.length) != size_of::<u64>() {
            return Err(Violation("a synchronous message has no id"));
        }
        // SAFETY: the caller vouches for the endpoint.
        let source = *unsafe { self.endpoints().admit(key, header, header.kind.needs_credit()) }?;
        let mut envelope = Envelope::eager(source, header.kind, header.word, header.payload);
        if header.kind == Kind::SYNCHRONOUS {
            // SAFETY: the prefix is readable, and as long as an id.
            let id = u64::from_le_bytes(unsafe { prefix.address.cast::<[u8; 8]>().read() });
            (envelope.kind, envelope.body) = (Kind::TAGGED, Body::Synchronous(id));
        }
        // SAFETY: the caller vouches for the spans.
        Ok(unsafe { Incoming::new(envelope, prefix, payload) })
    }

    /// Gives a message to its protocol, however it has come.
    #[inline(always)]
    fn on_message(&mut self, message: Incoming) {
        let Core { transfers, tags, streams, target, .. } = self;
        match message.envelope.kind {
            Kind::TAGGED => tags.on_message(transfers, Tags::Caller, message),
            Kind::ACTIVE => am::on_message(transfers, message),
            Kind::LIBRARY => tags.on_message(transfers, Tags::Library, message),
            Kind::STREAM => streams.on_message(transfers, message),
            Kind::PUT => target.on_put(transfers, tags, message),
            _ => rma::on_reply(transfers, message),
        }
    }

    #[inline(never)]
    pub(super) fn on_any_message(&mut self, message: Incoming) {
        self.on_message(message);
    }

    /// The request, buffer and offset in which a message of several frames can land, to spare it a copy.
    fn place(&mut self, message: &Incoming) -> Option<(RequestKey, Data, usize)> {
        let (Core { transfers, tags, streams, target, .. }, envelope) = (self, &message.envelope);
        match envelope.kind {
            Kind::TAGGED => tags.place(transfers, Tags::Caller, envelope),
            Kind::LIBRARY => tags.place(transfers, Tags::Library, envelope),
            Kind::STREAM => streams.place(transfers, envelope.source.key, envelope.length),
            Kind::PUT => target.place(transfers, tags, message),
            Kind::REPLY => rma::place_reply(transfers, envelope),
            _ => None,
        }
    }

    #[cold]
    fn on_violation(&mut self, link: LinkKey, Violation(what): Violation) {
        self.transport().abort(link, &format!("the peer broke the protocol: {what}"));
    }

    /// # Safety
    /// The port must have just reported the event.
    #[inline(always)]
    unsafe fn on_frames<'a, const BURST: bool>(
        &mut self,
        port: usize,
        event: &'a PortEvent,
        rest: &'a [PortEvent],
    ) -> &'a [PortEvent] {
        // SAFETY: the caller vouches for it.
        unsafe {
            match Header::from_head(event.head).kind {
                Kind::TAGGED => self.on_whole::<{ Kind::TAGGED.0 }, BURST>(port, event, rest),
                Kind::ACTIVE => self.on_whole::<{ Kind::ACTIVE.0 }, BURST>(port, event, rest),
                Kind::STREAM => self.on_whole::<{ Kind::STREAM.0 }, BURST>(port, event, rest),
                Kind::LIBRARY => self.on_whole::<{ Kind::LIBRARY.0 }, BURST>(port, event, rest),
                Kind::SYNCHRONOUS => self.on_whole::<{ Kind::SYNCHRONOUS.0 }, BURST>(port, event, rest),
                _ => {
                    self.on_port_event(port, event);
                    rest
                }
            }
        }
    }

    #[inline(never)]
    fn on_port_event(&mut self, port: usize, event: &PortEvent) {
        let link = self.ports().link(port, event.link);
        // SAFETY: an event's data lasts until the port's next poll, and neither of these outlives this call.
        let (data, error) = (|| unsafe { event.data.as_slice() }, || unsafe { event.error() });
        match event.kind {
            PortEvent::FRAME => {
                // SAFETY: as above.
                let read = unsafe { self.transport().read(link, event) };
                if let Err(violation) =
                    read.and_then(|packet| packet.map_or(Ok(()), |packet| self.on_packet(link, &packet)))
                {
                    self.on_violation(link, violation);
                }
                // What the frame's events send answers its peer too.
                if self.events.is_due() {
                    self.dispatch_events();
                }
                self.transport().end_frame(link);
            }
            PortEvent::SENT => self.transport().on_sent(link, event.value),
            PortEvent::COMPLETION => self.on_completion(
                port,
                key_of(event.head.0),
                if event.status == 0 { Ok(event.value) } else { Err(error()) },
            ),
            PortEvent::LINK_UP => self.wireup().on_link_up(link),
            PortEvent::ACCEPTED => {
                // A plugin that reuses a number without reporting its end has ended that link all the same.
                self.on_link_down(link, &Code::Failed.because("its plugin reused its number"));
                self.wireup().on_accepted(port, event.link, event.head.0, data());
            }
            PortEvent::LINK_DOWN => self.on_link_down(link, &error()),
            PortEvent::SETUP => self.wireup().relay_setup(link, data()),
            _ => {}
        }
    }

    fn on_packet(&mut self, link: LinkKey, packet: &Received) -> Result<(), Violation> {
        let (it, Received { header, prefix, .. }) = (&self.transfers.endpoints.transport[link], packet);
        let (key, is_ready) = (it.endpoint, it.is_ready());
        let is_inbound = it.is_inbound && self.transfers.endpoints.get(key).is_some();
        let has_rts = header.kind.has(Kind::RTS);
        match header.kind {
            kind if kind.is_message() && is_inbound && !has_rts => return self.on_eager(link, key, packet),
            Kind::PIECE if is_ready => {
                let (target, place) = self.transfers.on_piece(link, *header, prefix)?;
                // SAFETY: the piece keeps its place valid until it has landed, or has stopped the landing.
                unsafe { self.transport().land(link, packet, target, place) };
            }
            _ if header.payload > 0 => return Err(Violation("a payload is out of place")),
            kind if kind.is_message() && is_inbound => {
                let (rts, own) = Rts::read(prefix)?;
                let charged = Header { prefix: own.len(), ..*header };
                // SAFETY: an inbound link's endpoint exists.
                let source = *unsafe { self.endpoints().admit(key, charged, kind.needs_credit()) }?;
                self.transfers.on_rts(key, kind.base(), &rts)?;
                let envelope = Envelope {
                    source,
                    word: header.word,
                    length: rts.length,
                    body: Body::Rendezvous(rts.send),
                    kind: kind.base(),
                };
                // SAFETY: the prefix outlives the message, whose payload is not here.
                self.on_any_message(unsafe { Incoming::new(envelope, span_of(own), span_of(&[])) });
            }
            Kind::CONTROL if is_ready => self.on_control(link, key, is_inbound, wire::decode(prefix)?.0)?,
            Kind::ATOMIC if is_inbound => self.on_atomic(key, header.word, prefix)?,
            Kind::OLD_VALUE if is_inbound => {
                let old = u64::from_le_bytes(*prefix.first_chunk().ok_or(Violation("a prefix is cut short"))?);
                self.endpoints().on_answer(key, RequestKey(header.word), Some(Ok(old)));
            }
            Kind::MATCHED if is_inbound || (is_ready && prefix.is_empty()) => self.endpoints().on_matched(key, prefix),
            Kind::EARLY if is_ready => {
                if let Some((envelope, own, payload)) = self.wireup().on_early(key, header.word, prefix)? {
                    // SAFETY: the prefix outlives the message.
                    self.on_any_message(unsafe { Incoming::new(envelope, span_of(own), span_of(payload)) });
                }
            }
            _ => self.wireup().on_handshake(link, header, prefix)?,
        }
        Ok(())
    }

    /// Takes an eager message whose payload may go on in further frames.
    fn on_eager(&mut self, link: LinkKey, key: EndpointKey, packet: &Received) -> Result<(), Violation> {
        let is_whole = packet.payload.length == packet.header.payload;
        let payload = if is_whole { packet.payload } else { span_of(&[]) };
        // SAFETY: the packet outlives the message.
        let message = unsafe { self.admit(key, packet.header, span_of(&packet.prefix), payload) }?;
        if is_whole {
            self.on_any_message(message);
        } else {
            let place = self.place(&message);
            let target = Target::Message(message.hold(&self.transfers.store, 0), place.map(|(request, ..)| request));
            // SAFETY: the request keeps its buffer valid until it ends, which a landing holds up.
            unsafe { self.transport().land(link, packet, target, place.map(|(_, sink, offset)| (sink, offset))) };
        }
        Ok(())
    }

    fn on_control(
        &mut self,
        link: LinkKey,
        key: EndpointKey,
        is_inbound: bool,
        control: Control,
    ) -> Result<(), Violation> {
        let transfers = &mut self.transfers;
        let endpoints = &mut transfers.endpoints;
        endpoints.touch(key);
        match control {
            _ if endpoints.get(key).is_none() => {}
            Control::Start => self.wireup().on_start(key, link)?,
            Control::Setup(setup) => self.wireup().on_setup(key, setup)?,
            Control::TookEarly(place) => self.wireup().on_early_taken(key, place),
            _ if !is_inbound => return Err(Violation("a control packet is not on the control lane")),
            Control::Close => endpoints.on_close(key),
            Control::Stay => endpoints.on_answer_to_close(key, true)?,
            Control::Bye => endpoints.on_answer_to_close(key, false)?,
            Control::Reopen => endpoints.on_reopen(key),
            Control::Leave => endpoints.on_leave(key),
            Control::AwaitIdle(number) => endpoints.on_await_idle(key, number),
            Control::Idle(number) => endpoints.on_idle(key, number),
            Control::Need { whole, header } => endpoints.on_need(key, whole, header)?,
            Control::Grant { credit, full, behind, more_follows } => {
                endpoints.on_grant(key, credit, full, behind, more_follows)
            }
            Control::Reclaim(keep) => endpoints.on_reclaim(key, keep),
            Control::Return(credit) => endpoints.on_return(key, credit)?,
            Control::Disabled { inbound, hop, reason } => endpoints.on_disabled(key, inbound, hop, &reason),
            Control::Failed { id, fault } => endpoints.on_answer(key, RequestKey(id), Some(Err(fault.into()))),
            Control::Flush => endpoints.on_flush(key)?,
            Control::Flushed(fault) => endpoints.on_flushed(key, fault.map(Into::into))?,
            Control::Rtr(rtr) => transfers.on_rtr(key, rtr)?,
            Control::Ready { send, piece, locator } => transfers.on_ready(key, send, key_of(piece), &locator),
            Control::Pushed { piece } => transfers.on_pushed(key, key_of(piece)),
            Control::Taken { send, piece } => transfers.on_taken(key, key_of(send), piece),
            Control::Refuse { piece, staging, scope, reason } => {
                transfers.on_refuse(key, key_of(piece), staging, scope, &reason)
            }
            Control::Missing { link } => transfers.on_missing(key, link),
            Control::Sent { link, has_sent } => transfers.on_sent(key, link, has_sent),
            Control::Ats { send, fault } => transfers.on_ats(key, key_of(send), fault),
            Control::Fetched(sends) => sends.iter().for_each(|&send| transfers.on_fetched(key, key_of(send))),
            Control::Withdraw { send, fault } => transfers.on_withdraw(key, send, fault.into()),
            Control::Get { id, region, access } => self.target.on_get(transfers, key, id, region, &access),
        }
        Ok(())
    }

    fn on_atomic(&mut self, key: EndpointKey, id: u64, prefix: &[u8]) -> Result<(), Violation> {
        let ((name, atomic), asker) = (AtomicRequest::read(prefix)?, (key, (id != 0).then_some(id)));
        if let Some(region) = self.target.on_atomic(&mut self.transfers.endpoints, asker, name, &atomic) {
            let contact = self.endpoints().contact().clone();
            let own = self.wireup().connect(&contact, RELAYS);
            self.relays.start(&mut self.transfers, asker, own, region, atomic);
        }
        Ok(())
    }

    fn on_completion(&mut self, port: usize, call: CallKey, result: plugin::Result<u64>) {
        let Some((link, purpose)) = self.ports().end_call(port, call) else { return };
        let (value, result) = (*result.as_ref().unwrap_or(&0), result.map(drop));
        match purpose {
            Purpose::Bulk => self.transport().on_bulk_sent(link, call, result),
            Purpose::Place => self.transport().on_placed(link, result),
            Purpose::Access(access) => self.transport().on_access_call(access, result.map(|()| value)),
            Purpose::Batch(batch) => self.batches.on_call(&mut self.transfers, batch, result),
            Purpose::EarlyOffer(send) => self.transfers.end_early_offer(send, result.is_ok()),
            Purpose::EarlyFetch(fetch) => self.transfers.on_early_fetch_call(fetch, result),
            Purpose::Send(piece) => self.transfers.on_send_call(piece, result),
            Purpose::Fetch(piece) => self.transfers.on_fetch_call(piece, result),
            Purpose::Job(job) => self.devices.on_call(&mut self.transfers.endpoints.transport, job, result),
        }
    }

    fn on_link_down(&mut self, link: LinkKey, cause: &plugin::Error) {
        let Some(lost) = self.transport().remove(link, cause) else { return };
        let (key, error) = (lost.link.endpoint, self.endpoints().on_link_down(&lost));
        self.wireup().on_link_down(&lost);
        // If that has failed the endpoint, its transfers must learn so before they look for another route.
        self.dispatch_events();
        self.transport().release(link, lost.link, &error);
        self.transfers.on_link_down(link, key, &lost.calls);
        self.dispatch_events();
    }

    /// Gives up a port whose plugin has failed, with all that was on it.
    #[cold]
    fn on_port_failure(&mut self, port: usize, status: plugin::abi::Status) {
        let failed = &self.ports()[port];
        let (cause, links) = (failed.plugin.poll_error(status), failed.links.clone());
        log!(error, "going on without {}/{}: {cause}", failed.model.plugin, failed.model.name);
        let calls = self.ports().shut(port);
        for (link, _) in links {
            self.on_link_down(link, &cause);
        }
        for call in calls {
            self.on_completion(port, call, Err(cause.clone()));
        }
        self.finish_call();
    }
}
