//! A worker's core. It owns the modules, and routes to each the frames, completions and events that are its business.
//!
//! It runs no user code but pack and unpack, and no call on it blocks.

use std::mem::MaybeUninit;
use std::rc::Rc;

use laneway_plugin_api::abi::Event as PortEvent;
use laneway_plugin_api::{self as plugin, Code, Span};

use crate::clock::{self, NEVER, Time};
use crate::device::{Devices, Work};
use crate::endpoint::{Endpoints, Operation, RELAYS};
use crate::event::{Event, Events, Interceptor, Timer};
use crate::inspect::{Census, Inspector};
use crate::key::{CallKey, EndpointKey, LinkKey, RequestKey, key_of};
use crate::memory::Data;
use crate::message::{Body, Envelope, Incoming, span_of};
use crate::request::{Requests, Started, State, Tags};
use crate::rndv::Transfers;
use crate::stream::Streams;
use crate::tag::Matcher;
use crate::transport::{Owner, Ports, Purpose, Received, Round, Target, Transport};
use crate::wire::{self, Control, Header, Kind, Rts, Violation};
use crate::wireup::{Wireup, Wiring};
use crate::{Context, Error, Result, am, cold, rma};

/// The most events that one poll of a port reports.
const BATCH: usize = 32;

type Batch = [MaybeUninit<PortEvent>; BATCH];

pub(crate) struct Core {
    /// It holds the endpoints, and they the transport.
    pub transfers: Transfers,
    pub tags: Matcher,
    pub streams: Streams,
    pub batches: rma::Batches,
    target: rma::Target,
    relays: rma::Relays,
    devices: Devices,
    wireup: Wireup,
    pub inspector: Inspector,
    pub requests: Rc<Requests>,
    events: Rc<Events>,
    context: Context,
}

impl Core {
    pub fn new(context: Context) -> Result<Core> {
        let events = Rc::<Events>::default();
        let requests = Rc::new(Requests::new(crate::secret()? as u32, events.clone()));
        let (transfers, now) = (Transfers::new(&context, requests.clone(), events.clone())?, clock::now());
        let mut core = Core {
            inspector: Inspector::new(transfers.endpoints.contact().worker, now),
            transfers,
            tags: Matcher::default(),
            streams: Streams::default(),
            batches: rma::Batches::new(context.clone()),
            target: rma::Target::new(context.clone()),
            relays: rma::Relays::default(),
            devices: Devices::new(context.clone(), requests.clone(), events.clone()),
            wireup: Wireup::new(context.clone(), requests.clone(), events.clone())?,
            requests,
            events,
            context,
        };
        core.tick(now);
        Ok(core)
    }

    #[inline]
    pub fn endpoints(&mut self) -> &mut Endpoints {
        &mut self.transfers.endpoints
    }

    #[inline]
    fn transport(&mut self) -> &mut Transport {
        &mut self.transfers.endpoints.transport
    }

    #[inline]
    pub fn ports(&mut self) -> &mut Ports {
        &mut self.transport().ports
    }

    /// The endpoints, once the accesses that were held have gone ahead of what is about to be posted.
    #[inline]
    pub fn after_burst(&mut self) -> &mut Endpoints {
        if self.batches.release(&mut self.transfers) {
            self.settle();
        }
        self.endpoints()
    }

    pub fn wireup(&mut self) -> Wiring<'_> {
        self.wireup.on(&mut self.transfers.endpoints)
    }

    #[inline]
    pub fn devices(&mut self) -> (&mut Devices, &mut Transport) {
        (&mut self.devices, &mut self.transfers.endpoints.transport)
    }

    /// Takes one step. It returns nothing if it was short and idle, and otherwise says whether anything happened.
    #[inline(always)]
    pub fn step(&mut self) -> Option<bool> {
        let (mut at, mut moved) = (0, false);
        while let Some(hot) = self.ports().hot().get_mut(at) {
            let mut batch = [const { MaybeUninit::uninit() }; BATCH];
            // SAFETY: the worker has its ports alone, and one that is shut is not hot. The poll gives both arguments.
            unsafe {
                let count = hot.poller.poll(&mut batch, false);
                if count != 0 {
                    let port = hot.port;
                    (hot.has_moved, moved) = (true, true);
                    self.on_polled(port, &batch, count);
                }
            }
            at += 1;
        }
        if self.ports().is_slow_step(moved) { Some(self.slow_step(moved)) } else { moved.then_some(true) }
    }

    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.step().unwrap_or(false)
    }

    /// The part of a step that reads the clock, or retries what was held up.
    #[inline(never)]
    fn slow_step(&mut self, moved: bool) -> bool {
        let (round, was_held) = (self.ports().round(), self.batches.release(&mut self.transfers));
        self.finish_call();
        let mut moved = moved | was_held | matches!(round, Round::One(port) if self.poll_thoroughly(port));
        if let Round::Full = round {
            moved |= self.full_poll();
        } else if !self.is_stalled() {
            return moved;
        }
        moved | (self.catch_up(moved, matches!(round, Round::Full), false) > 0)
    }

    #[cold]
    fn full_poll(&mut self) -> bool {
        self.ports().wake_up();
        let mut moved = (0..self.ports().iter().len()).fold(false, |moved, port| moved | self.poll_thoroughly(port));
        let now = clock::now();
        while let Some(request) = self.requests.take_expired(now) {
            self.cancel(request, Error::TimedOut);
            self.dispatch_events();
            moved = true;
        }
        while let Some(timer) = self.events.take_expired(now) {
            match timer {
                Timer::Wireup(key) => self.wireup().advance(key),
                Timer::Link(link) => self.wireup().on_silence(link),
                Timer::Rail(link) => self.transfers.on_rail_timer(link),
                // Catching up takes the step.
                Timer::Close(_) => {}
            }
            self.dispatch_events();
            moved = true;
        }
        self.context.0.sweep(now);
        self.requests.expire_reservations(now);
        self.endpoints().narrow_windows();
        self.endpoints().unblock_senders();
        self.ports().reschedule(now);
        self.tick(now);
        moved
    }

    /// Sets the time with which what waits is stamped, and answers a tool that has asked.
    fn tick(&mut self, now: Time) {
        self.tags.now = now;
        self.requests.now.set(now);
        if self.inspector.tick(now) {
            self.publish(false);
        }
    }

    #[cold]
    fn publish(&mut self, is_closed: bool) {
        let mut census =
            Census { carriers: self.batches.carriers().map(|it| (it, None)).collect(), ..Census::default() };
        self.tags.list_waits(&mut census);
        self.streams.list_waits(&self.transfers, &mut census);
        self.transfers.list_waits(&mut census);
        self.transfers.endpoints.list_waits(&mut census);
        self.batches.list_waits(&self.requests, &mut census);
        self.inspector.publish(&self.transfers.endpoints, census, is_closed);
    }

    /// Leaves a last snapshot for `laneway run --report`.
    pub fn report_end(&mut self) {
        if self.inspector.is_reporting() {
            self.publish(true);
        }
    }

    fn is_stalled(&self) -> bool {
        let endpoints = &self.transfers.endpoints;
        self.batches.is_stalled()
            || self.transfers.is_stalled()
            || self.devices.is_stalled()
            || endpoints.transport.is_stalled()
            || endpoints.has_closing()
    }

    /// Retries what was held up, and returns how much of it moved. A close can go on only after some `news`, or in a full poll.
    fn catch_up(&mut self, news: bool, is_full: bool, thorough: bool) -> usize {
        let mut moved = self.transfers.retry_stalled(thorough) + self.batches.retry_stalled(&mut self.transfers);
        self.dispatch_events();
        moved += self.transport().retry_blocked() + self.transport().retry_accesses();
        moved += self.devices.retry(&mut self.transfers.endpoints.transport);
        self.settle();
        if (news || is_full || moved > 0) && self.endpoints().has_closing() {
            moved += self.endpoints().advance_closing(is_full);
            self.settle();
        }
        moved
    }

    /// Prepares to sleep, and says whether the worker may.
    pub fn arm(&mut self) -> Result<bool> {
        let was_held = usize::from(self.batches.release(&mut self.transfers));
        let moved = was_held + self.endpoints().unblock_senders() + self.catch_up(true, true, true);
        let now = clock::now();
        self.tick(now);
        let deadline = self.requests.next_deadline(now).map_or(NEVER, |(time, _)| time);
        let until = self.events.next_timer().map_or(deadline, |(time, _)| time.min(deadline));
        self.ports().arm((moved == 0).then_some(until))
    }

    /// Does what the current call on the worker has left to do. Every call ends with this.
    #[inline(always)]
    pub fn finish_call(&mut self) {
        if self.events.is_due() {
            cold();
            self.settle();
        }
    }

    #[inline(never)]
    fn settle(&mut self) {
        loop {
            self.dispatch_events();
            self.endpoints().send_acks();
            if let Some(key) = self.transport().write_next() {
                self.dispatch_events();
                self.run_queue(key, false);
            } else if !self.endpoints().advance_new_close() {
                break;
            }
        }
        self.events.set_due(false);
        if self.is_stalled() {
            self.ports().hurry();
        }
    }

    /// Starts an endpoint's operations in order, until one has to wait.
    fn run_queue(&mut self, key: EndpointKey, is_posting: bool) {
        let is_connecting = self.endpoints().get(key).is_some_and(|endpoint| endpoint.is_connecting());
        let mut is_gathering = false;
        loop {
            if is_connecting {
                self.wireup().send_early(key);
            }
            let waiting = self.endpoints().get(key).map_or(0, |endpoint| endpoint.queued());
            let Some((request, operation)) = self.endpoints().next_operation(key) else {
                // A flush or a fence may have stood before messages that can go early.
                if is_connecting && self.endpoints().get(key).is_some_and(|it| it.queued() < waiting) {
                    continue;
                }
                break;
            };
            // A program that is posting may post more; in a step of progress, only the queue can.
            let may_hold = is_posting || self.transfers.endpoints[key].has_queue();
            let left = match operation {
                Operation::Message(message) => {
                    self.transfers.start(key, request, message, may_hold).map(Operation::Message)
                }
                Operation::Access(mut it) => {
                    let has_started =
                        rma::start((&mut self.transfers, &mut self.batches), key, request, &mut it, may_hold);
                    // What follows may be a flush or a fence.
                    is_gathering = self.transfers.endpoints[key].has_access_next() && has_started;
                    if !is_gathering {
                        self.batches.send_held(&mut self.transfers);
                    }
                    (!has_started).then_some(Operation::Access(it))
                }
                Operation::Batch(batch) if self.batches.start(&mut self.transfers, batch, may_hold) => None,
                other => Some(other),
            };
            if let Some(operation) = left {
                self.endpoints().put_back(key, request, operation);
                break;
            }
        }
        if is_gathering {
            self.batches.send_held(&mut self.transfers);
        }
        self.endpoints().allow_short_sends(key);
    }

    #[inline(never)]
    fn poll_thoroughly(&mut self, port: usize) -> bool {
        let mut batch = [const { MaybeUninit::uninit() }; BATCH];
        // SAFETY: the worker has its ports alone, and one that is shut has no poller but an idle one.
        let count = unsafe { self.ports()[port].plugin.poller().poll(&mut batch, true) };
        if count != 0 {
            self.ports().used(port);
            // SAFETY: the poll has just given both.
            unsafe { self.on_polled(port, &batch, count) };
        }
        count != 0
    }

    /// # Safety
    /// The port's last poll must have filled the batch, and answered `count`.
    #[inline(always)]
    unsafe fn on_polled(&mut self, port: usize, batch: &Batch, count: i32) {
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
    fn on_any_message(&mut self, message: Incoming) {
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
                _ => (self.on_port_event(port, event), rest).1,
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
            Control::Answer { id, result } => {
                endpoints.on_answer(key, RequestKey(id), Some(result.map_err(Into::into)))
            }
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
            Control::Atomic { id, region, secret, request } => {
                if let Some(region) = self.target.on_atomic(endpoints, (key, id), (region, secret), &request) {
                    let contact = endpoints.contact().clone();
                    let own = self.wireup().connect(&contact, RELAYS);
                    self.relays.start(&mut self.transfers, (key, id), own, region, request);
                }
            }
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
        links.into_iter().for_each(|(link, _)| self.on_link_down(link, &cause));
        calls.into_iter().for_each(|call| self.on_completion(port, call, Err(cause.clone())));
        self.finish_call();
    }

    #[inline(never)]
    fn dispatch_events(&mut self) {
        self.endpoints().grant_if_low();
        while let Some(event) = self.events.pop() {
            self.on_event(event);
        }
    }

    #[inline(never)]
    fn on_event(&mut self, event: Event) {
        let Core { transfers, tags, streams, target, requests, .. } = self;
        let endpoints = &mut transfers.endpoints;
        match event {
            Event::Finished(Interceptor::Stream(key), request, result) => {
                streams.on_moved(transfers, key, request, result)
            }
            Event::Finished(Interceptor::Batch(batch), _, result) => self.batches.on_sent(transfers, batch, result),
            Event::Finished(Interceptor::Staged, step, result) => {
                requests.finish(step, Ok(()));
                self.batches.on_staged(transfers, &mut self.devices, result);
            }
            Event::Finished(Interceptor::Target, request, result) => {
                target.on_finished(transfers, tags, request, result)
            }
            Event::Finished(Interceptor::Relay, request, result) => self.relays.on_finished(transfers, request, result),
            Event::Finished(Interceptor::Flush(key, flush), request, result) => {
                requests.finish(request, Ok(()));
                endpoints.on_member_flushed(flush, key, result);
            }
            Event::AccessEnded(key, flush) => endpoints.on_access_ended(key, flush),
            Event::Unobserved { endpoint, flush, is_access, error } => {
                endpoints.record_error(endpoint, flush, is_access, error)
            }
            Event::Cancel(request, why) => self.cancel(request, why),
            Event::WorkEnded(request, result) => match (requests.state(request), result) {
                (State::Parked, result) => transfers.unpark(request, result),
                (_, Err(error)) => self.cancel(request, error),
                (State::Queued(key), _) => self.run_queue(key, false),
                (State::Reading(key), _) => streams.advance(transfers, key),
                _ => {}
            },
            Event::Landed(arrival, None) => self.on_any_message(Incoming::held(arrival)),
            Event::Landed(arrival, Some(request)) => {
                transfers.acknowledge(&arrival.envelope);
                transfers.store.give(arrival);
                requests.finish(request, Ok(()));
            }
            Event::PieceLanded(piece) => transfers.piece_has_crossed(piece),
            Event::PieceSent(piece) => transfers.end_send_piece(piece),
            Event::AccessRefused(key, request, access) => rma::on_refused(transfers, key, request, &access),
            Event::Withdrawn(key, send, set, error) => tags.on_withdrawn(transfers, set, (key, send), &error),
            Event::Queued(key) => {
                self.batches.send_held(transfers);
                self.run_queue(key, true);
            }
            Event::Resumed(key) => self.run_queue(key, false),
            Event::LanesChanged(key) => transfers.reschedule_fetches(key),
            Event::SendsGivenUp(key, error) => transfers.withdraw_sends(key, &error),
            Event::Released(key) => self.end_input(key, &Error::Closed, true),
            Event::PeerClosed(key) if endpoints.get(key).is_some_and(|endpoint| !endpoint.has_failed()) => {
                if endpoints[key].is_private {
                    transfers.withdraw_sends(key, &Error::PeerClosed);
                }
                self.end_input(key, &Error::PeerClosed, false);
                self.endpoints().answer_close(key);
            }
            Event::Reconnect(key) => {
                transfers.fail(key, &Error::PeerClosed);
                self.wireup().restart(key);
            }
            Event::Failed { endpoint: key, error, was_idle } if endpoints.get(key).is_some() => {
                let is_abandoned = endpoints[key].is_abandoned();
                transfers.fail(key, &error);
                self.end_input(key, &error, is_abandoned);
                self.wireup().on_failed(key);
                self.endpoints().finish_failing(key, error, was_idle);
            }
            Event::Removed(key) => {
                self.discard_stream(key);
                self.wireup().forget(key);
                self.endpoints().free(key);
            }
            Event::StreamEnded(key) if endpoints.get(key).is_some_and(|it| it.has_failed() && !it.is_wanted()) => {
                endpoints.remove(key)
            }
            Event::PeerClosed(_) | Event::Failed { .. } | Event::StreamEnded(_) => {}
        }
    }

    /// Ends the receives and reads that wait for an endpoint's peer.
    fn end_input(&mut self, key: EndpointKey, error: &Error, discards_stream: bool) {
        let Some(id) = self.endpoints().get(key).map(|endpoint| endpoint.id) else { return };
        self.tags.fail_receives(&self.transfers, id, error);
        if discards_stream { self.discard_stream(key) } else { self.streams.advance(&mut self.transfers, key) }
    }

    fn discard_stream(&mut self, key: EndpointKey) {
        self.streams.discard(&mut self.transfers, key).into_iter().for_each(|read| self.cancel(read, Error::Closed));
    }

    /// Posts an operation on a buffer of any class, which may have to wait for the caller's work on a device.
    ///
    /// Such an operation is posted with its class left unknown, and keeps its place in every order meanwhile. Each
    /// module asks for the real buffer before it would touch it, and stands still until the work has ended.
    #[inline]
    pub fn post_on(
        &mut self,
        data: Data,
        work: Option<Work>,
        post: impl FnOnce(&mut Core, Data) -> Started,
    ) -> Started {
        let (data, allocation) = match self.devices.classify(&mut self.transfers.endpoints.transport, data) {
            Ok(found) => found,
            Err(error) => return self.requests.refuse(error),
        };
        let started = post(self, if work.is_some() { data.of_unknown_class() } else { data });
        if let (Some(work), Started::Pending(request)) = (work, started) {
            self.devices.release_after(&mut self.transfers.endpoints.transport, request.key(), work, data);
        }
        self.devices.note_posted(started, data, allocation);
        started
    }

    /// Cancels a request with the error `why`, or with [`Error::Abandoned`] if it may still take effect.
    ///
    /// Its buffer comes back as soon as nothing can touch it, which rarely needs the peer.
    pub fn cancel(&mut self, request: RequestKey, why: Error) {
        self.cancel_step(request, why.clone());
        self.requests.keep_cancel(request, why);
    }

    fn cancel_step(&mut self, request: RequestKey, why: Error) {
        let Core { transfers, tags, streams, devices, requests, .. } = self;
        let endpoints = &mut transfers.endpoints;
        match requests.state(request) {
            State::Detached => requests.finish(request, Err(why)),
            State::Posted(set) => {
                requests.get(request).into_iter().for_each(|it| tags.cancel(transfers, it.op(), set, why.clone()))
            }
            State::Queued(key) => endpoints.end_queued(key, request, Err(why)),
            State::SentEarly(key) => endpoints.end_queued(key, request, Err(Error::Abandoned)),
            State::Leaving(link) if endpoints.transport.take_back(link, Owner::Request(request)) => {
                requests.finish(request, Err(Error::Abandoned))
            }
            State::Landing(link) if endpoints.transport.stop_landing(link) => {
                requests.finish_receive(request, Err(why))
            }
            State::Unanswered(key) => endpoints.cancel_unanswered(key, request, why),
            State::Sending(send) => transfers.withdraw(send, why),
            State::Fetching(fetch) => transfers.cancel_fetch(fetch, why),
            State::Parked => transfers.cancel_parked(request, why),
            State::Reading(key) => streams.cancel(transfers, key, request, why),
            State::Batched(batch, member) => {
                if let Some(whole) = self.batches.cancel(transfers, batch, member as usize, why) {
                    self.cancel(whole, Error::Cancelled);
                }
            }
            State::Working(job) => devices.cancel(job, why),
            State::Done | State::Committed | State::Watching | State::Leaving(_) | State::Landing(_) => {}
        }
    }

    /// Whether any operation that this side began, or has matched, is still under way.
    pub fn has_work(&self) -> bool {
        self.transfers.endpoints.has_work() || !self.batches.is_empty() || self.devices.has_work()
    }

    /// Gives up every request, and closes every link so that what was reported as sent still arrives.
    pub fn leave(&mut self) {
        if let Some((count, Envelope { word, length, source, .. })) = self.tags.unreceived() {
            let peer = self.transfers.endpoints.peer_name(source.key);
            let oldest = format!("the oldest has the tag {word:#x} and {length} bytes, and is from {peer}");
            log!(warn, "a worker closes with messages that it has not received, {count} in all; {oldest}");
        }
        self.wireup().close_listeners();
        self.settle();
        self.endpoints().leave();
        self.dispatch_events();
        for request in self.requests.select(|_| true) {
            self.cancel(request, Error::Closed);
            self.dispatch_events();
        }
        self.end_links(Transport::close);
    }

    pub fn end_links(&mut self, end: impl Fn(&mut Transport, LinkKey)) {
        let links: Vec<_> = self.transport().links().map(|(link, _)| link).collect();
        links.into_iter().for_each(|link| end(self.transport(), link));
    }

    /// Whether every link has ended, and every buffer is back.
    pub fn is_quiet(&self) -> bool {
        self.transfers.endpoints.transport.links().next().is_none()
            && self.transfers.is_empty()
            && self.batches.is_empty()
            && !self.devices.hold_memory()
    }
}
