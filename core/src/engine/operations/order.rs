//! Flush and fence, across lanes.
//!
//! A flush is a barrier. It ends once the peer has answered a probe on the control lane, which shows that all before
//! the probe is in place, and once every earlier one-sided operation that takes another way has completed.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use slotmap::Key;

use super::Goal;
use crate::engine::connection::Operation;
use crate::engine::requests::{Internal, State};
use crate::engine::{ConnectionKey, EndpointId, Engine, GroupKey, RequestKey, Started, Status};
use crate::wire::{Control, Fault, Violation};
use crate::{Error, Result};

struct Barrier {
    request: Option<RequestKey>,
    /// One-sided requests since the barrier before, that have not completed.
    outstanding: usize,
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
    /// How many messages had been sent at the last probe.
    probed: u64,
    barriers: VecDeque<Barrier>,
    /// How many barriers have ended, and what is outstanding since the newest.
    ended: u64,
    outstanding: usize,
    /// The first failure of a put or an atomic since the last flush.
    fault: Option<Error>,

    /// As the target: puts still being copied into place, the probes that wait for them, and the failure to report.
    absorbing: usize,
    probes_waiting: usize,
    peers_fault: Option<Fault>,
}

impl Order {
    /// Whether a mapped region may be accessed at once.
    #[inline]
    pub fn is_unfenced(&self) -> bool {
        self.fences_waiting == 0 && self.fenced <= self.settled
    }

    pub fn is_idle(&self) -> bool {
        self.barriers.is_empty() && self.outstanding == 0
    }

    pub fn is_settled(&self) -> bool {
        self.settled == self.issued
    }

    pub fn take_fault(&mut self) -> Option<Error> {
        self.fault.take()
    }

    pub fn blame(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    pub fn blame_peer(&mut self, error: &Error) {
        self.peers_fault.get_or_insert_with(|| error.into());
    }
}

/// A worker's flush, over its endpoints.
pub(in crate::engine) struct Group {
    request: RequestKey,
    members: usize,
    result: Result<()>,
}

impl Engine {
    /// Counts a one-sided operation. One that the probe does not vouch for has a `request` to wait for.
    pub(in crate::engine) fn note_one_sided(
        &mut self,
        key: ConnectionKey,
        request: Option<RequestKey>,
        is_ordered: bool,
    ) {
        let order = &mut self.connections[key].order;
        order.issued += 1;
        if !is_ordered {
            order.unordered = order.issued;
        }
        let epoch = order.ended + order.barriers.len() as u64;
        self.requests.update(request.unwrap_or_default(), |request| {
            order.outstanding += 1;
            request.extra().epoch = Some((key, epoch));
        });
    }

    pub(in crate::engine) fn leave_epoch(&mut self, key: ConnectionKey, epoch: u64) {
        let Some(order) = self.connections.get_mut(key).map(|connection| &mut connection.order) else { return };
        let Some(at) = epoch.checked_sub(order.ended) else { return };
        *order.barriers.get_mut(at as usize).map_or(&mut order.outstanding, |barrier| &mut barrier.outstanding) -= 1;
        self.end_barriers(key);
    }

    fn needs_flush(&self, key: ConnectionKey) -> bool {
        let connection = &self.connections[key];
        let order = &connection.order;
        connection.has_queue() || !order.is_idle() || order.probed != connection.sent.messages || order.fault.is_some()
    }

    pub fn flush(&mut self, id: EndpointId) -> Started {
        fence(Ordering::SeqCst);
        if self.connection(id).is_ok_and(|connection| !connection.has_failed()) && !self.needs_flush(id.connection) {
            return Started::Done(0);
        }
        self.post(id, 0, Operation::Flush)
    }

    pub fn flush_all(&mut self) -> Started {
        fence(Ordering::SeqCst);
        let request = self.requests.add(State::Detached, Status::default());
        let group = self.groups.insert(Group { request, members: 1, result: Ok(()) });
        for key in self.connections.keys().filter(|&key| self.needs_flush(key)).collect::<Vec<_>>() {
            let member = self.requests.add(State::Waiting(key), Status::default());
            self.requests.update(member, |it| it.extra().internal = Some(Internal::Member(group)));
            self.groups[group].members += 1;
            let connection = &mut self.connections[key];
            match connection.end_of_output() {
                // A peer that has gone counts against one flush, and only if a put or an atomic may be lost.
                Some(error) => {
                    let order = &mut connection.order;
                    let result = order.take_fault().or((!order.is_settled()).then_some(error)).map_or(Ok(()), Err);
                    (order.settled, order.probed) = (order.issued, connection.sent.messages);
                    self.finish(member, result);
                }
                None => {
                    self.enqueue(key, member, Operation::Flush);
                    self.run_queue(key, false);
                }
            }
        }
        self.leave_group(group, Ok(()));
        self.settle();
        Started::Pending(request)
    }

    pub(in crate::engine) fn leave_group(&mut self, key: GroupKey, result: Result<()>) {
        let group = &mut self.groups[key];
        group.members -= 1;
        group.result = group.result.clone().and(result);
        if group.members == 0
            && let Some(group) = self.groups.remove(key)
        {
            self.finish(group.request, group.result);
        }
    }

    pub fn fence(&mut self, id: EndpointId) -> Result<()> {
        fence(Ordering::SeqCst);
        let connection = self.connection(id)?;
        if let Some(error) = connection.end_of_output() {
            return Err(error);
        }
        if connection.has_queue() || !connection.order.is_settled() {
            self.enqueue(id.connection, RequestKey::null(), Operation::Fence);
            self.run_queue(id.connection, false);
            self.settle();
        }
        Ok(())
    }

    /// Says whether what follows a fence may start. If all before it went in order, only mapped accesses have to wait.
    pub(in crate::engine) fn pass_fence(&mut self, key: ConnectionKey) -> bool {
        let passes = self.settle_up_to(key, self.connections[key].order.unordered);
        if passes {
            fence(Ordering::SeqCst);
            let order = &mut self.connections[key].order;
            (order.fenced, order.fences_waiting) = (order.issued, order.fences_waiting - 1);
        }
        passes
    }

    pub(in crate::engine) fn may_access_mapped(&mut self, key: ConnectionKey) -> bool {
        self.settle_up_to(key, self.connections[key].order.fenced)
    }

    /// Says whether this operation is known to be in place, and makes sure that it will be.
    fn settle_up_to(&mut self, key: ConnectionKey, operation: u64) -> bool {
        let order = &self.connections[key].order;
        if operation > order.barriers.back().map_or(order.settled, |barrier| barrier.covers) {
            self.start_barrier(key, None);
        }
        operation <= self.connections[key].order.settled
    }

    pub(in crate::engine) fn start_barrier(&mut self, key: ConnectionKey, request: Option<RequestKey>) {
        fence(Ordering::SeqCst);
        request.inspect(|&request| self.requests.set_state(request, State::Detached));
        let connection = &mut self.connections[key];
        let order = &mut connection.order;
        let is_answered = std::mem::replace(&mut order.probed, connection.sent.messages) == connection.sent.messages;
        let outstanding = std::mem::take(&mut order.outstanding);
        order.barriers.push_back(Barrier { request, outstanding, is_answered, covers: order.issued });
        if is_answered { self.end_barriers(key) } else { self.tell(key, &Control::Flush) }
    }

    pub(in crate::engine) fn on_flushed(&mut self, key: ConnectionKey, fault: Option<Error>) -> Result<(), Violation> {
        let order = &mut self.connections[key].order;
        order
            .barriers
            .iter_mut()
            .find(|it| !it.is_answered)
            .ok_or(Violation("a flush was answered that was never asked"))?
            .is_answered = true;
        order.fault = order.fault.take().or(fault);
        self.end_barriers(key);
        Ok(())
    }

    fn end_barriers(&mut self, key: ConnectionKey) {
        while let Some(connection) = self.connections.get_mut(key).filter(|connection| !connection.has_failed()) {
            let (order, control) = (&mut connection.order, connection.control);
            let Some(&Barrier { request, outstanding: 0, is_answered: true, covers }) = order.barriers.front() else {
                return;
            };
            order.barriers.pop_front();
            (order.ended, order.settled) = (order.ended + 1, covers);
            if let Some(request) = request.filter(|&request| self.requests.state(request) != State::Done) {
                let result = order.take_fault().map_or(Ok(()), Err);
                self.finish(request, result);
            }
            self.wake_link(control);
        }
    }

    pub(in crate::engine) fn fail_barriers(&mut self, key: ConnectionKey, error: &Error) {
        let order = &mut self.connections[key].order;
        // Requests that end later find their epochs gone.
        (order.ended, order.outstanding) = (order.ended + order.barriers.len() as u64 + 1, 0);
        for request in std::mem::take(&mut order.barriers).into_iter().filter_map(|barrier| barrier.request) {
            self.finish(request, Err(error.clone()));
        }
    }

    pub(in crate::engine) fn on_flush(&mut self, key: ConnectionKey) {
        self.connections[key].order.probes_waiting += 1;
        self.answer_probes(key);
    }

    /// An eager put is still to be copied into place, and a probe must not be answered before that.
    pub(super) fn delay_flushes(&mut self, key: ConnectionKey, goal: &mut Goal) {
        if let (Goal::Region { delays_flush, .. }, Some(connection)) = (goal, self.connections.get_mut(key)) {
            *delays_flush = true;
            connection.order.absorbing += 1;
        }
    }

    pub(super) fn resume_flushes(&mut self, key: ConnectionKey) {
        self.connections[key].order.absorbing -= 1;
        self.answer_probes(key);
    }

    fn answer_probes(&mut self, key: ConnectionKey) {
        while let order @ Order { absorbing: 0, probes_waiting: 1.., .. } = &mut self.connections[key].order {
            order.probes_waiting -= 1;
            let fault = order.peers_fault.take();
            self.tell(key, &Control::Flushed(fault));
        }
    }
}
