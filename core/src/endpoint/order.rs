//! Flush and fence, across lanes, and the window that bounds what a peer has to serve at once.
//!
//! A flush ends once the peer has answered it on the control lane, which shows that all before it there is in place, and
//! once every earlier remote access that takes another way has completed.
//!
//! The initiator counts each access that leaves something at the target, until a flush has shown it to be over. It starts
//! such flushes by itself, and holds its queue while the window is full.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use super::{Endpoint, Endpoints, Operation, RELAYS};
use crate::event::{Event, Interceptor};
use crate::key::{EndpointId, EndpointKey, LinkKey, RequestKey};
use crate::limits::bound;
use crate::message::cost_of;
use crate::request::{NEXT_FLUSH, Started, State};
use crate::transport::{Owner, Packet};
use crate::wire::{Control, Fault, Violation};
use crate::{Error, Result};

pub(crate) const WINDOW: u64 = 8 << 20;
/// The most flushes that a peer may have waiting for an answer.
const MOST_FLUSHES: usize = (2 * WINDOW / cost_of(0)) as usize;

/// What an access to this many remote pieces takes of the window.
pub(crate) fn cost_of_pieces(count: usize) -> u64 {
    cost_of(count * size_of::<(u64, u64)>())
}

/// The remote accesses between two flushes, and the flush that has closed it, if any.
#[derive(Default)]
struct Epoch {
    outstanding: usize,
    /// The first failure.
    error: Option<Error>,
    /// Their share of the window.
    cost: u64,
    request: Option<RequestKey>,
    awaits_answer: bool,
    /// How many accesses came before its end.
    covers: u64,
}

#[derive(Default)]
struct Epochs {
    /// The first one's number.
    first: u64,
    closed: VecDeque<Epoch>,
    open: Epoch,
}

impl Epochs {
    /// Counts an access into the open epoch, and returns that epoch's number.
    fn enter(&mut self) -> u64 {
        self.open.outstanding += 1;
        self.first + self.closed.len() as u64
    }

    fn get(&mut self, number: u64) -> Option<&mut Epoch> {
        Some(self.closed.get_mut(number.checked_sub(self.first)? as usize).unwrap_or(&mut self.open))
    }

    fn close(&mut self) {
        self.closed.push_back(std::mem::take(&mut self.open));
    }

    /// Takes the first, if it waits for nothing.
    fn pop(&mut self) -> Option<Epoch> {
        self.closed.front().filter(|epoch| epoch.outstanding == 0 && !epoch.awaits_answer)?;
        self.first += 1;
        self.closed.pop_front()
    }
}

/// One endpoint's order. Remote accesses that are not through a mapping are numbered from one.
#[derive(Default)]
pub(super) struct Order {
    pub fences_queued: usize,
    /// The sequence number of the last access before a fence.
    fenced: u64,
    /// That of the last access known to be in place.
    confirmed: u64,
    /// That of the last access issued.
    pub issued: u64,
    /// That of the last access which a later one could overtake.
    unordered: u64,
    /// The links on which an adapter has taken puts since the last flush. The peer's answer does not cover those.
    unflushed: Vec<LinkKey>,
    /// The peer's worker has been given accesses since it was last asked to flush.
    has_served: bool,
    /// How many messages had been sent by then.
    flushed_messages: u64,
    epochs: Epochs,
    /// How much of the window is in use.
    window: u64,
    /// The first failure that a flush of the user's has yet to report.
    pub error: Option<Error>,
    /// As the target: the peer's flushes, which wait for earlier puts that are still being copied into place.
    peers: Option<Box<Epochs>>,
}

impl Order {
    pub fn is_idle(&self) -> bool {
        self.epochs.closed.is_empty() && self.epochs.open.outstanding == 0
    }

    /// The first failure that no flush has reported, and that none under way covers.
    pub fn take_error(&mut self) -> Option<Error> {
        self.error.take().or(self.epochs.open.error.take())
    }

    /// A link other than the control lane has ended, and no flush can vouch for its puts any more.
    pub fn lose_puts(&mut self, link: LinkKey, error: &Error) {
        if self.unflushed.extract_if(.., |it| *it == link).count() > 0 {
            self.epochs.open.error.get_or_insert(error.clone());
        }
    }

    /// The user's flushes that are under way, each with whether it waits for the peer's answer.
    pub fn flushes(&self) -> impl Iterator<Item = (RequestKey, bool)> {
        self.epochs.closed.iter().filter_map(|epoch| Some((epoch.request?, epoch.awaits_answer)))
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmed == self.issued
    }
}

/// A flush of every endpoint.
pub(super) struct WorkerFlush {
    members: usize,
    /// Each stays its endpoint's to report until this flush has done so, since the user may cancel it.
    errors: Vec<(EndpointKey, Error)>,
}

impl Endpoint {
    /// Whether a mapped region may be accessed at once.
    #[inline]
    pub fn is_unfenced(&self) -> bool {
        self.order.fences_queued == 0 && self.order.fenced <= self.order.confirmed && !self.has_failed()
    }
}

impl Endpoints {
    pub fn flush_messages_locally(&mut self) {
        self.flushes_messages_locally = true;
    }

    /// Whether the user's flush would wait for the peer's answer.
    pub(super) fn flush_needs_peer(&self, endpoint: &Endpoint) -> bool {
        let has_sent = endpoint.order.flushed_messages != endpoint.messages_sent();
        endpoint.order.has_served || (has_sent && !self.flushes_messages_locally)
    }

    fn has_output(&self, endpoint: &Endpoint) -> bool {
        self.flushes_messages_locally && self.transport.get(endpoint.control).is_some_and(|link| link.has_output())
    }

    fn needs_flush(&self, endpoint: &Endpoint) -> bool {
        let order = &endpoint.order;
        (!endpoint.closing.has_sent_close && (self.flush_needs_peer(endpoint) || self.has_output(endpoint)))
            || endpoint.has_queue()
            || !order.is_idle()
            || !order.unflushed.is_empty()
            || order.error.is_some()
            || order.epochs.open.error.is_some()
    }

    /// Counts an access that the peer's worker serves. One that its answer to a flush does not vouch for has a
    /// `request` to wait for.
    pub fn note_access(&mut self, key: EndpointKey, request: Option<RequestKey>, is_ordered: bool) {
        self.all[key].order.has_served = true;
        self.count_access(key, request, is_ordered);
    }

    /// The same for one that this side carries out, unless it has been counted.
    pub fn note_own_access(&mut self, key: EndpointKey, request: RequestKey) {
        if self.requests.flush_of(request).is_none() {
            self.count_access(key, Some(request), false);
        }
    }

    /// Has the flush that waits for a request wait for another too.
    pub fn share_flush(&mut self, request: RequestKey, other: RequestKey) {
        if let Some((key, number)) = self.requests.get(request).and_then(|slot| slot.flush())
            && let Some(epoch) = self.all.get_mut(key).and_then(|endpoint| endpoint.order.epochs.get(number))
        {
            epoch.outstanding += 1;
            self.requests.hold_up_flush(other, key, || number);
        }
    }

    pub fn count_access(&mut self, key: EndpointKey, request: Option<RequestKey>, is_ordered: bool) {
        let order = &mut self.all[key].order;
        order.issued += 1;
        if !is_ordered {
            order.unordered = order.issued;
        }
        self.requests.hold_up_flush(request.unwrap_or_default(), key, || order.epochs.enter());
    }

    /// Counts the bytes of an access that an adapter carries out on a link.
    pub fn note_adapter_bytes(&mut self, key: EndpointKey, link: LinkKey, is_put: bool, bytes: usize) {
        let unflushed = &mut self.all[key].order.unflushed;
        if is_put && !unflushed.contains(&link) {
            unflushed.push(link);
        }
        self.count_piece(key, self.transport[link].lane().filter(|_| bytes > 0), !is_put, bytes);
    }

    pub fn on_access_ended(&mut self, key: EndpointKey, flush: u64) {
        if let Some(epoch) = self.all.get_mut(key).and_then(|endpoint| endpoint.order.epochs.get(flush)) {
            epoch.outstanding -= 1;
            self.end_flushes(key);
        }
    }

    /// Has this flush, or else the next, report a failure that no request will.
    pub fn record_error(&mut self, key: EndpointKey, flush: Option<u64>, is_access: bool, error: Error) {
        let Some(endpoint) = self.all.get_mut(key) else { return };
        let is_loss =
            matches!(error, Error::PeerClosed | Error::PeerLost(_) | Error::Unreachable(_) | Error::Rejected(_));
        // A message may yet arrive, and the endpoint tells of its own end. Only an access leaves memory wrong.
        let is_harmless = !is_access && (error == Error::Abandoned || (is_loss && endpoint.end_of_output().is_some()));
        // The user asked for the first two.
        if !matches!(error, Error::Cancelled | Error::Closed) && !is_harmless {
            let epoch = flush.and_then(|number| endpoint.order.epochs.get(number));
            epoch.map_or(&mut endpoint.order.error, |epoch| &mut epoch.error).get_or_insert(error);
        }
    }

    /// Has the next flush to start report an access that has failed as it started. Those under way do not cover it.
    pub fn record_denial(&mut self, key: EndpointKey, error: Error) {
        self.record_error(key, Some(NEXT_FLUSH), true, error);
    }

    /// Counts an access that is about to start, or says that it has to wait.
    pub fn enter_window(&mut self, key: EndpointKey, cost: u64) -> bool {
        if cost > 0 && self.all[key].order.epochs.open.cost >= bound(WINDOW) / 4 {
            self.start_flush(key, None);
        }
        let order = &mut self.all[key].order;
        let has_room = cost == 0 || order.window < bound(WINDOW);
        if has_room {
            order.epochs.open.cost += cost;
            order.window += cost;
        }
        has_room
    }

    pub fn flush(&mut self, id: EndpointId) -> Started {
        fence(Ordering::SeqCst);
        if self.find(id).is_ok_and(|endpoint| !endpoint.has_failed() && !self.needs_flush(endpoint)) {
            return Started::Done(0);
        }
        self.post(id, 0, Operation::Flush)
    }

    pub fn flush_all(&mut self) -> Started {
        fence(Ordering::SeqCst);
        let request = self.requests.start(State::Detached, 0);
        let is_member = |it: &Endpoint| self.needs_flush(it) && !it.is_given_up() && it.channel() != RELAYS;
        let members = self.all.iter().filter(|(_, it)| is_member(it)).map(|(key, _)| key);
        let members: Vec<_> = members.collect();
        self.flushes.insert(request.key(), WorkerFlush { members: members.len() + 1, errors: Vec::new() });
        for key in members {
            let (member, endpoint) =
                (self.requests.start_internal(Some(Interceptor::Flush(key, request.key()))), &mut self.all[key]);
            if let Some(error) = endpoint.end_of_output() {
                // A peer that has gone counts against one flush, and only if a put or an atomic may be lost.
                let order = &mut endpoint.order;
                let result = order.take_error().or((!order.is_confirmed()).then_some(error)).map_or(Ok(()), Err);
                (order.confirmed, order.has_served) = (order.issued, false);
                order.flushed_messages = endpoint.outbound.sent.messages.get();
                self.requests.finish(member, result);
            } else {
                self.requests.set_state(member, State::Queued(key));
                self.enqueue(key, member, Operation::Flush);
            }
        }
        self.on_member_flushed(request.key(), EndpointKey::default(), Ok(()));
        Started::Pending(request)
    }

    pub fn on_member_flushed(&mut self, request: RequestKey, key: EndpointKey, result: Result<()>) {
        let Some(flush) = self.flushes.get_mut(&request) else { return };
        if let Err(error) = result {
            // One that is still open has kept it.
            let ended = self.all.get_mut(key).filter(|endpoint| endpoint.end_of_output().is_some());
            ended.map(|endpoint| endpoint.order.error.get_or_insert_with(|| error.clone()));
            flush.errors.push((key, error));
        }
        flush.members -= 1;
        if flush.members == 0
            && let Some(WorkerFlush { errors, .. }) = self.flushes.remove(&request)
            && !self.requests.is_done(request)
        {
            for (key, error) in &errors {
                self.all.get_mut(*key).and_then(|it| it.order.error.take_if(|own| own == error));
            }
            self.requests.finish(request, errors.into_iter().next().map_or(Ok(()), |(_, error)| Err(error)));
        }
    }

    pub fn fence(&mut self, id: EndpointId) -> Result<()> {
        fence(Ordering::SeqCst);
        self.error(id).map_or(Ok(()), Err)?;
        if self.all[id.key].has_queue() || !self.all[id.key].order.is_confirmed() {
            self.enqueue(id.key, RequestKey::NONE, Operation::Fence);
        }
        Ok(())
    }

    /// Says whether what follows a fence may start. If all before it went in order, only mapped accesses have to wait.
    pub(super) fn pass_fence(&mut self, key: EndpointKey) -> bool {
        let passes = self.confirm_up_to(key, self.all[key].order.unordered);
        // What follows would tell the peer of puts that were lost with their rail.
        if let (true, Some(Error::PeerLost(cause))) = (passes, &self.all[key].order.error) {
            self.transport.abort(self.all[key].control, &format!("accesses before a fence may be lost: {cause}"));
            return false;
        }
        if passes {
            fence(Ordering::SeqCst);
            let order = &mut self.all[key].order;
            (order.fenced, order.fences_queued) = (order.issued, order.fences_queued - 1);
        }
        passes
    }

    /// Says whether an access that the target's worker takes no part in would keep the fences before it.
    pub fn may_bypass_target(&mut self, key: EndpointKey) -> bool {
        self.confirm_up_to(key, self.all[key].order.fenced)
    }

    /// Says whether this access is known to be in place, and makes sure that it will be.
    fn confirm_up_to(&mut self, key: EndpointKey, access: u64) -> bool {
        let order = &self.all[key].order;
        if access > order.epochs.closed.back().map_or(order.confirmed, |epoch| epoch.covers) {
            self.start_flush(key, None);
        }
        access <= self.all[key].order.confirmed
    }

    pub(super) fn start_flush(&mut self, key: EndpointKey, request: Option<RequestKey>) {
        fence(Ordering::SeqCst);
        self.requests.set_state(request.unwrap_or_default(), State::Detached);
        let endpoint = &self.all[key];
        let awaits_answer = if request.is_some() { self.flush_needs_peer(endpoint) } else { endpoint.order.has_served };
        let (sent, awaits_output) = (endpoint.messages_sent(), request.is_some() && self.has_output(endpoint));
        let Endpoint { order, control, .. } = &mut self.all[key];
        if awaits_output && !awaits_answer {
            let marker = self.requests.start_internal(None);
            self.requests.hold_up_flush(marker, key, || order.epochs.enter());
            self.requests.set_state(marker, State::Leaving(*control));
            self.transport.send(*control, Packet::marker(Owner::Request(marker)));
        }
        while let Some(link) = order.unflushed.pop() {
            let puts = self.requests.start_internal(None);
            self.requests.hold_up_flush(puts, key, || order.epochs.enter());
            self.transport.flush_accesses(link, puts);
        }
        if awaits_answer {
            (order.flushed_messages, order.has_served) = (sent, false);
        } else if request.is_some() {
            // The failure of an operation just before it is still among the events, so its end goes behind them.
            self.events.push(Event::AccessEnded(key, order.epochs.enter()));
        }
        let epoch = &mut order.epochs.open;
        (epoch.request, epoch.awaits_answer, epoch.covers) = (request, awaits_answer, order.issued);
        order.epochs.close();
        if awaits_answer { self.send_control(key, &Control::Flush) } else { self.end_flushes(key) }
    }

    pub fn on_flushed(&mut self, key: EndpointKey, error: Option<Error>) -> Result<(), Violation> {
        let asked = self.all[key].order.epochs.closed.iter_mut().find(|epoch| epoch.awaits_answer);
        let epoch = asked.ok_or(Violation("a flush was answered that was never asked"))?;
        (epoch.error, epoch.awaits_answer) = (epoch.error.take().or(error), false);
        self.end_flushes(key);
        Ok(())
    }

    fn end_flushes(&mut self, key: EndpointKey) {
        let Some(Endpoint { order, control, .. }) = self.all.get_mut(key).filter(|it| !it.has_failed()) else { return };
        while let Some(epoch) = order.epochs.pop() {
            (order.error, order.confirmed) = (order.error.take().or(epoch.error), epoch.covers);
            order.window -= epoch.cost;
            if let Some(request) = epoch.request.filter(|&request| !self.requests.is_done(request)) {
                // A flush of the whole worker may yet be cancelled, so the flushes behind its part must fail too.
                let error =
                    if self.requests.is_intercepted(request) { order.error.clone() } else { order.error.take() };
                self.requests.finish(request, error.map_or(Ok(()), Err));
            }
            match self.transport.get(*control) {
                Some(_) => self.transport.wake(*control),
                None => self.events.push(Event::Resumed(key)),
            }
        }
    }

    /// The user is giving up what these flushes wait for, so its end must not count as their success.
    pub(super) fn give_up_flushes(&mut self, key: EndpointKey) {
        for request in self.all[key].order.epochs.closed.iter_mut().filter_map(|epoch| epoch.request.take()) {
            self.requests.finish(request, Err(Error::Closed));
        }
    }

    pub(super) fn fail_flushes(&mut self, key: EndpointKey, error: &Error) {
        let order = &mut self.all[key].order;
        // Requests that end later find their epochs gone.
        let after = Epochs { first: order.epochs.enter() + 1, ..Epochs::default() };
        let Epochs { closed, open, .. } = std::mem::replace(&mut order.epochs, after);
        order.window = 0;
        for epoch in closed.into_iter().chain([open]) {
            match epoch.request.filter(|&request| !self.requests.is_done(request)) {
                Some(request) => self.requests.finish(request, Err(error.clone())),
                None => order.error = order.error.take().or(epoch.error),
            }
        }
    }

    pub fn on_flush(&mut self, key: EndpointKey) -> Result<(), Violation> {
        let epochs = self.all[key].order.peers.get_or_insert_default();
        if epochs.closed.len() >= MOST_FLUSHES {
            return Err(Violation("too many flushes are under way at once"));
        }
        epochs.close();
        self.on_served(key, None, Ok(()));
        Ok(())
    }

    /// A peer's put is still to be copied into place, so its next flush must wait. Returns that one's number.
    pub fn delay_peers_flush(&mut self, key: EndpointKey) -> Option<u64> {
        Some(self.all.get_mut(key)?.order.peers.get_or_insert_default().enter())
    }

    /// A peer's access that has no answer of its own has ended. The flush that it delayed, or else the next, reports that.
    pub fn on_served(&mut self, key: EndpointKey, delayed: Option<u64>, result: Result<()>) {
        let Some(endpoint) = self.all.get_mut(key) else { return };
        let epochs = endpoint.order.peers.get_or_insert_default();
        if let Some(epoch) = epochs.get(delayed.unwrap_or(NEXT_FLUSH)) {
            epoch.outstanding -= usize::from(delayed.is_some());
            epoch.error = epoch.error.take().or(result.err());
        }
        while let Some(epoch) = epochs.pop() {
            let answer = Control::Flushed(epoch.error.as_ref().map(Fault::from));
            self.transport.send(endpoint.control, Packet::control(&answer));
        }
    }
}
