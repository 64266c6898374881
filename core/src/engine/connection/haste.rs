//! Closing in haste, as UCX's clients do: by force, or without waiting for sends that nobody will receive.

use std::num::NonZeroU64;

use super::{Connection, EndpointId, Phase};
use crate::Error;
use crate::clock::{self, Time};
use crate::engine::link::{Owner, Packet};
use crate::engine::{EndpointKey, Engine, RequestKey};
use crate::event::Timer;
use crate::wire::Control;

#[derive(Default)]
pub(super) struct Haste {
    /// When the user's close stops waiting for matches.
    patience_ends: Option<NonZeroU64>,
    /// The numbers of the last lull that this side has asked for and heard of, and of the one that it owes.
    asked: u32,
    heard: u32,
    owed: Option<u32>,
    /// The connection's [use](Connection::use_so_far) when it was closed by force.
    abandoned_at: Option<u64>,
}

impl Connection {
    fn haste(&mut self) -> &mut Haste {
        self.closure.haste.get_or_insert_default()
    }

    fn use_so_far(&self) -> u64 {
        self.sent.messages + self.order.issued()
    }

    /// Whether it was closed by force and not used since. Nothing may then wait for its peer, which may hang.
    pub fn is_given_up(&self) -> bool {
        let is_unused = |haste: &Haste| haste.abandoned_at == Some(self.use_so_far()) && !self.has_queue();
        !self.closure.is_held && self.closure.haste.as_deref().is_some_and(is_unused)
    }

    pub(super) fn owes_lull(&self) -> bool {
        self.closure.haste.as_ref().is_some_and(|haste| haste.owed.is_some())
    }
}

impl Engine {
    /// Gives up this side's operations and closes. The peer's endpoint goes on, unless they met through a listener.
    pub fn abandon(&mut self, id: EndpointId) {
        if !self.connection(id).is_ok_and(|connection| !connection.is_private && !connection.has_failed()) {
            return self.abort(id);
        }
        let Ok(key) = self.let_go(id) else { return };
        self.give_up_flushes(key);
        self.fail_queue(key, &Error::Closed);
        for request in self.requests.sent_on(key) {
            self.cancel(request, Error::Closed);
            self.requests.reserve_upcall(request);
        }
        self.begin_close(key, RequestKey::NONE);
        if let Some(connection) = self.connections.get_mut(key) {
            connection.haste().abandoned_at = Some(connection.use_so_far());
        }
    }

    pub(super) fn limit_patience(&mut self, key: EndpointKey, ends: Time) {
        let connection = &mut self.connections[key];
        if !connection.is_idle() {
            connection.haste().patience_ends = NonZeroU64::new(ends);
            self.events.set_timer(Timer::Close(key), Some(ends));
        }
    }

    /// Ends a close whose patience has run out, if only unmatched sends hold it up. Says whether it took a step.
    ///
    /// A send may only look unmatched, because its receiver is computing. A connection by address goes on with it, and so
    /// does its worker's end. One through a listener has to end, so it first waits to hear of a lull.
    pub(super) fn lose_patience(&mut self, key: EndpointKey) -> bool {
        let connection = &self.connections[key];
        let (Some(request), Some(haste), Phase::Open) =
            (connection.closure.request, &connection.closure.haste, &connection.phase)
        else {
            return false;
        };
        let has_heard = connection.is_private && haste.asked > 0 && haste.heard == haste.asked;
        let is_due = has_heard || haste.patience_ends.is_some_and(|ends| clock::now() >= ends.get());
        if !is_due || !connection.only_awaits_matches() || !self.are_transfers_unmatched(key) {
            return false;
        }
        if !connection.order.is_settled() {
            self.start_barrier(key, None);
        } else if has_heard {
            self.connections[key].haste().asked = 0;
            self.withdraw_sends(key, &Error::Closed);
            self.fail_matches(key, &Error::Closed);
        } else {
            let haste = self.connections[key].haste();
            (haste.patience_ends, haste.asked) = (None, haste.asked.wrapping_add(1));
            let number = haste.asked;
            self.tell(key, &Control::AwaitLull(number));
            if !self.connections[key].is_private {
                self.end_close_early(key, request);
            }
        }
        true
    }

    fn end_close_early(&mut self, key: EndpointKey, request: RequestKey) {
        let connection = &mut self.connections[key];
        connection.closure.request = Some(RequestKey::NONE);
        match (connection.order.take_fault(), connection.control) {
            (Some(fault), _) => self.requests.finish(request, Err(fault)),
            (None, control) => self.push(control, Packet::marker(Owner::Close(request, control))),
        }
    }

    /// Whether a close has ended before a send whose receive may have been posted.
    pub fn has_sends_in_doubt(&self) -> bool {
        self.closing.iter().filter_map(|&key| Some((key, self.connections.get(key)?))).any(|(key, connection)| {
            let haste = connection.closure.haste.as_ref().filter(|haste| haste.asked > 0 && connection.transfers > 0);
            haste.is_some_and(|haste| haste.heard != haste.asked || !self.are_transfers_unmatched(key))
        })
    }

    pub(super) fn on_await_lull(&mut self, key: EndpointKey, number: u32) {
        self.connections[key].haste().owed = Some(number);
        self.list_as_closing(key);
    }

    /// Tells of a lull that the peer awaits, once handlers have had their turn and all that was matched has been fetched.
    pub(super) fn tell_of_lull(&mut self, key: EndpointKey) -> bool {
        let is_due =
            self.connections[key].owes_lull() && !(self.requests.upcalls() > 0) && self.fetches_of(key).is_empty();
        let owed = is_due.then(|| self.connections[key].haste().owed.take()).flatten();
        owed.map(|number| self.tell(key, &Control::Lull(number))).is_some()
    }

    pub(super) fn on_lull(&mut self, key: EndpointKey, number: u32) {
        self.connections[key].haste().heard = number;
    }
}
