//! Flush and fence, across lanes.
//!
//! A flush is a barrier. It ends once the peer has answered a probe on the control lane, which shows that all before
//! the probe is in place, and once every earlier one-sided operation that takes another way has completed.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use super::Goal;
use super::window::MOST_FLUSHES;
use crate::engine::connection::Operation;
use crate::engine::{EndpointId, EndpointKey, Engine, RequestKey, Started};
use crate::request::State;
use crate::wire::{Control, Fault, Violation};
use crate::{Error, Result};

/// The one-sided operations between two flushes: how many are still under way, and the first that failed.
#[derive(Default)]
struct Epoch {
    outstanding: usize,
    fault: Option<Error>,
    /// Their share of the window.
    cost: u64,
}

/// Epochs in order. Each but the last was closed by a flush, which is a `T`.
struct Epochs<T> {
    /// The first one's number.
    first: u64,
    closed: VecDeque<(Epoch, T)>,
    open: Epoch,
}

impl<T> Default for Epochs<T> {
    fn default() -> Self {
        Epochs { first: 0, closed: VecDeque::new(), open: Epoch::default() }
    }
}

impl<T> Epochs<T> {
    /// Counts an operation into the open epoch, and returns that epoch's number.
    fn enter(&mut self) -> u64 {
        self.open.outstanding += 1;
        self.first + self.closed.len() as u64
    }

    fn get(&mut self, number: u64) -> Option<&mut Epoch> {
        let at = number.checked_sub(self.first)?;
        Some(self.closed.get_mut(at as usize).map_or(&mut self.open, |(epoch, _)| epoch))
    }

    fn close(&mut self, flush: T) {
        self.closed.push_back((std::mem::take(&mut self.open), flush));
    }

    /// Takes the first epoch, if nothing in it is under way and its flush `is_ready`.
    fn pop(&mut self, is_ready: impl Fn(&T) -> bool) -> Option<(Epoch, T)> {
        self.closed.front().filter(|(epoch, flush)| epoch.outstanding == 0 && is_ready(flush))?;
        self.first += 1;
        self.closed.pop_front()
    }
}

struct Barrier {
    request: Option<RequestKey>,
    is_answered: bool,
    /// How many one-sided operations came before it.
    covers: u64,
}

/// One connection's order. One-sided operations that the peer serves are numbered from one.
#[derive(Default)]
pub(in crate::engine) struct Order {
    pub fences_waiting: usize,
    /// The last before a fence, and the last known to be in place.
    fenced: u64,
    settled: u64,
    /// The last one, and the last that a later one could overtake.
    issued: u64,
    unordered: u64,
    /// An adapter has taken puts since the last flush, which no probe vouches for.
    pub has_unflushed_puts: bool,
    /// How many messages had been sent at the last probe.
    probed: u64,
    barriers: Epochs<Barrier>,
    /// How much of the window is in use: by this side as the initiator, and by the peer here.
    pub(super) unconfirmed: u64,
    pub(super) serving: u64,
    /// The first failure that a flush of the user's has yet to report.
    fault: Option<Error>,

    /// As the target: the peer's probes, which wait for earlier puts that are still being copied into place.
    probes: Option<Box<Epochs<()>>>,
}

impl Order {
    /// Whether a mapped region may be accessed at once.
    #[inline]
    pub fn is_unfenced(&self) -> bool {
        self.fences_waiting == 0 && self.fenced <= self.settled
    }

    pub fn is_idle(&self) -> bool {
        self.barriers.closed.is_empty() && self.barriers.open.outstanding == 0
    }

    pub fn issued(&self) -> u64 {
        self.issued
    }

    pub fn is_settled(&self) -> bool {
        self.settled == self.issued
    }

    pub(super) fn cost_since_barrier(&self) -> u64 {
        self.barriers.open.cost
    }

    /// Takes a share of the window, until the next barrier ends.
    pub(super) fn count(&mut self, cost: u64) {
        self.barriers.open.cost += cost;
        self.unconfirmed += cost;
    }

    fn probes(&mut self) -> &mut Epochs<()> {
        self.probes.get_or_insert_default()
    }

    pub fn take_fault(&mut self) -> Option<Error> {
        self.fault.take()
    }

    /// Has this probe, or else the next, report that one of the peer's operations failed.
    pub fn blame_peer(&mut self, probe: Option<u64>, error: &Error) {
        if let Some(epoch) = self.probes().get(probe.unwrap_or(u64::MAX)) {
            epoch.fault.get_or_insert_with(|| error.clone());
        }
    }
}

/// A worker's flush, over its endpoints.
pub(in crate::engine) struct Group {
    request: RequestKey,
    members: usize,
    /// Each stays its connection's to report until this flush has done so, since the user may cancel it.
    faults: Vec<(EndpointKey, Error)>,
}

impl Engine {
    /// Counts a one-sided operation. One that the probe does not vouch for has a `request` to wait for.
    pub(in crate::engine) fn note_one_sided(
        &mut self,
        key: EndpointKey,
        request: Option<RequestKey>,
        is_ordered: bool,
    ) {
        let order = &mut self.connections[key].order;
        order.issued += 1;
        if !is_ordered {
            order.unordered = order.issued;
        }
        // One that an adapter has refused keeps the epoch that it had.
        self.requests.hold_up_flush(request.unwrap_or_default(), key, || order.barriers.enter());
    }

    fn epoch(&mut self, (key, number): (EndpointKey, u64)) -> Option<&mut Epoch> {
        self.connections.get_mut(key)?.order.barriers.get(number)
    }

    pub(in crate::engine) fn leave_epoch(&mut self, place: (EndpointKey, u64)) {
        if let Some(epoch) = self.epoch(place) {
            epoch.outstanding -= 1;
            self.end_barriers(place.0);
        }
    }

    /// Has the flush that closes this epoch report a failure, or else the next flush.
    pub(in crate::engine) fn blame(&mut self, key: EndpointKey, epoch: Option<u64>, error: &Error) {
        let Some(order) = self.connections.get_mut(key).map(|connection| &mut connection.order) else { return };
        let epoch = epoch.and_then(|number| order.barriers.get(number));
        epoch.map_or(&mut order.fault, |epoch| &mut epoch.fault).get_or_insert_with(|| error.clone());
    }

    fn needs_flush(&self, key: EndpointKey) -> bool {
        let connection = &self.connections[key];
        let order = &connection.order;
        let has_sent = order.probed != connection.sent.messages && !connection.is_closed_here();
        connection.has_queue() || !order.is_idle() || has_sent || order.has_unflushed_puts || order.fault.is_some()
    }

    pub fn flush(&mut self, id: EndpointId) -> Started {
        fence(Ordering::SeqCst);
        if self.connection(id).is_ok_and(|connection| !connection.has_failed()) && !self.needs_flush(id.key) {
            return Started::Done(0);
        }
        self.post(id, 0, Operation::Flush)
    }

    pub fn flush_all(&mut self) -> Started {
        fence(Ordering::SeqCst);
        let request = self.requests.start(State::Detached, 0).key();
        let group = request;
        self.groups.insert(request, Group { request, members: 1, faults: Vec::new() });
        let is_member = |&key: &EndpointKey| self.needs_flush(key) && !self.connections[key].is_given_up();
        for key in self.connections.keys().filter(is_member).collect::<Vec<_>>() {
            let member = self.requests.start_internal(Some(crate::event::Interceptor::Flush(key, group)));
            self.requests.set_state(member, State::Queued(key));
            self.groups.get_mut(&group).unwrap().members += 1;
            let connection = &mut self.connections[key];
            match connection.end_of_output() {
                // A peer that has gone counts against one flush, and only if a put or an atomic may be lost.
                Some(error) => {
                    let order = &mut connection.order;
                    let result = order.take_fault().or((!order.is_settled()).then_some(error)).map_or(Ok(()), Err);
                    (order.settled, order.probed) = (order.issued, connection.sent.messages);
                    self.requests.finish(member, result);
                }
                None => {
                    self.enqueue(key, member, Operation::Flush);
                    self.run_queue(key, false);
                }
            }
        }
        self.leave_group(group);
        self.settle();
        self.started(request)
    }

    pub(in crate::engine) fn end_member(&mut self, group: RequestKey, key: EndpointKey, result: Result<()>) {
        if let Err(error) = result {
            if let Some(connection) = self.connections.get_mut(key) {
                connection.order.fault.get_or_insert_with(|| error.clone());
            }
            self.groups.get_mut(&group).unwrap().faults.push((key, error));
        }
        self.leave_group(group);
    }

    fn leave_group(&mut self, key: RequestKey) {
        self.groups.get_mut(&key).unwrap().members -= 1;
        if self.groups[&key].members == 0
            && let Some(Group { request, faults, .. }) = self.groups.remove(&key)
            && self.requests.state(request) != State::Done
        {
            for (key, error) in &faults {
                self.connections.get_mut(*key).and_then(|it| it.order.fault.take_if(|fault| fault == error));
            }
            self.requests.finish(request, faults.into_iter().next().map_or(Ok(()), |(_, error)| Err(error)));
        }
    }

    pub fn fence(&mut self, id: EndpointId) -> Result<()> {
        fence(Ordering::SeqCst);
        let connection = self.connection(id)?;
        if let Some(error) = connection.end_of_output() {
            return Err(error);
        }
        if connection.has_queue() || !connection.order.is_settled() {
            self.enqueue(id.key, RequestKey::NONE, Operation::Fence);
            self.run_queue(id.key, false);
            self.settle();
        }
        Ok(())
    }

    /// Says whether what follows a fence may start. If all before it went in order, only mapped accesses have to wait.
    pub(in crate::engine) fn pass_fence(&mut self, key: EndpointKey) -> bool {
        let passes = self.settle_up_to(key, self.connections[key].order.unordered);
        if passes {
            fence(Ordering::SeqCst);
            let order = &mut self.connections[key].order;
            (order.fenced, order.fences_waiting) = (order.issued, order.fences_waiting - 1);
        }
        passes
    }

    /// Says whether an access that the target's worker takes no part in would keep the fences before it.
    pub(in crate::engine) fn may_bypass_target(&mut self, key: EndpointKey) -> bool {
        self.settle_up_to(key, self.connections[key].order.fenced)
    }

    /// Says whether this operation is known to be in place, and makes sure that it will be.
    fn settle_up_to(&mut self, key: EndpointKey, operation: u64) -> bool {
        let order = &self.connections[key].order;
        if operation > order.barriers.closed.back().map_or(order.settled, |(_, barrier)| barrier.covers) {
            self.start_barrier(key, None);
        }
        operation <= self.connections[key].order.settled
    }

    pub(in crate::engine) fn start_barrier(&mut self, key: EndpointKey, request: Option<RequestKey>) {
        fence(Ordering::SeqCst);
        request.inspect(|&request| self.requests.set_state(request, State::Detached));
        if std::mem::take(&mut self.connections[key].order.has_unflushed_puts) {
            self.flush_direct(key);
        }
        let connection = &mut self.connections[key];
        let order = &mut connection.order;
        let is_answered = std::mem::replace(&mut order.probed, connection.sent.messages) == connection.sent.messages;
        order.barriers.close(Barrier { request, is_answered, covers: order.issued });
        if is_answered { self.end_barriers(key) } else { self.tell(key, &Control::Flush) }
    }

    pub(in crate::engine) fn on_flushed(&mut self, key: EndpointKey, fault: Option<Error>) -> Result<(), Violation> {
        let asked = self.connections[key].order.barriers.closed.iter_mut().find(|(_, barrier)| !barrier.is_answered);
        let (epoch, barrier) = asked.ok_or(Violation("a flush was answered that was never asked"))?;
        (epoch.fault, barrier.is_answered) = (epoch.fault.take().or(fault), true);
        self.end_barriers(key);
        Ok(())
    }

    fn end_barriers(&mut self, key: EndpointKey) {
        while let Some(connection) = self.connections.get_mut(key).filter(|connection| !connection.has_failed()) {
            let (order, control) = (&mut connection.order, connection.control);
            let Some((Epoch { fault, cost, .. }, Barrier { request, covers, .. })) =
                order.barriers.pop(|it| it.is_answered)
            else {
                return;
            };
            (order.fault, order.settled) = (order.fault.take().or(fault), covers);
            order.unconfirmed -= cost;
            if let Some(request) = request.filter(|&request| self.requests.state(request) != State::Done) {
                let result = order.take_fault().map_or(Ok(()), Err);
                self.requests.finish(request, result);
            }
            self.wake_link(control);
        }
    }

    /// The user is giving up what these flushes wait for, so its end must not count as their success.
    pub(in crate::engine) fn give_up_flushes(&mut self, key: EndpointKey) {
        let barriers = self.connections[key].order.barriers.closed.iter_mut();
        for request in barriers.filter_map(|(_, barrier)| barrier.request.take()).collect::<Vec<_>>() {
            self.requests.finish(request, Err(Error::Closed));
        }
    }

    pub(in crate::engine) fn fail_barriers(&mut self, key: EndpointKey, error: &Error) {
        let Order { barriers, unconfirmed, .. } = &mut self.connections[key].order;
        *unconfirmed = 0;
        // Requests that end later find their epochs gone.
        let after = Epochs { first: barriers.enter() + 1, ..Epochs::default() };
        let Epochs { closed, open, .. } = std::mem::replace(barriers, after);
        for (epoch, barrier) in closed {
            match barrier.request.filter(|&request| !self.requests.is_done(request)) {
                Some(request) => self.requests.finish(request, Err(error.clone())),
                None => epoch.fault.iter().for_each(|fault| self.blame(key, None, fault)),
            }
        }
        open.fault.iter().for_each(|fault| self.blame(key, None, fault));
    }

    pub(in crate::engine) fn on_flush(&mut self, key: EndpointKey) -> Result<(), Violation> {
        let probes = self.connections[key].order.probes();
        if probes.closed.len() >= MOST_FLUSHES {
            return Err(Violation("too many flushes are under way at once"));
        }
        probes.close(());
        self.answer_probes(key);
        Ok(())
    }

    /// An eager put is still to be copied into place, and a probe must not be answered before that.
    pub(super) fn delay_flushes(&mut self, key: EndpointKey, goal: &mut Goal) {
        if let (Goal::Region { probe, .. }, Some(connection)) = (goal, self.connections.get_mut(key)) {
            *probe = Some(connection.order.probes().enter());
        }
    }

    pub(super) fn resume_flushes(&mut self, key: EndpointKey, probe: u64) {
        if let Some(epoch) = self.connections[key].order.probes().get(probe) {
            epoch.outstanding -= 1;
        }
        self.answer_probes(key);
    }

    fn answer_probes(&mut self, key: EndpointKey) {
        while let Some((Epoch { fault, .. }, ())) = self.connections[key].order.probes().pop(|()| true) {
            self.tell(key, &Control::Flushed(fault.as_ref().map(Fault::from)));
        }
    }
}
