//! Closing as UCX's clients do: by force, or without waiting for sends that nobody will receive.

use super::{Answer, Endpoint, Endpoints, Phase};
use crate::clock::{self, Time};
use crate::event::{Event, Timer};
use crate::key::{EndpointId, EndpointKey, RequestKey};
use crate::transport::{Owner, Packet};
use crate::wire::Control;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Forced {
    /// When the user's close stops waiting for matches.
    match_deadline: Option<Time>,
    /// The peer is asked to say when it is idle. These number the last request sent, the last reply received, and the
    /// reply that this side owes.
    asked: u32,
    heard: u32,
    owed: Option<u32>,
    /// The endpoint's [use](Endpoint::use_so_far) when it was closed by force.
    abandoned_at: Option<u64>,
}

impl Endpoint {
    fn forced(&mut self) -> &mut Forced {
        self.closing.forced.get_or_insert_default()
    }

    fn use_so_far(&self) -> u64 {
        self.messages_sent() + self.order.issued
    }

    /// Whether it was closed by force and not used since. Nothing may then wait for its peer, which may hang.
    pub(super) fn is_given_up(&self) -> bool {
        let is_unused = |forced: &Forced| forced.abandoned_at == Some(self.use_so_far()) && !self.has_queue();
        !self.closing.is_held && self.closing.forced.as_deref().is_some_and(is_unused)
    }

    pub(super) fn owes_idle(&self) -> bool {
        self.closing.forced.as_ref().is_some_and(|forced| forced.owed.is_some())
    }

    /// Whether nothing is under way but sends that wait to be matched.
    fn only_awaits_matches(&self) -> bool {
        self.queue.len() == self.cancelled
            && self.order.is_idle()
            && self.activity.transfers == self.activity.unmatched
            && self.unanswered.values().all(|answer| matches!(answer, Answer::Match(_)))
    }
}

impl Endpoints {
    /// Whether what was posted on an endpoint may go on.
    pub fn check_usable(&self, key: EndpointKey) -> Result<()> {
        let endpoint = self.all.get(key).ok_or(Error::Closed)?;
        endpoint.failure().cloned().or(endpoint.is_given_up().then_some(Error::Closed)).map_or(Ok(()), Err)
    }

    pub fn abort(&mut self, id: EndpointId) {
        if let Ok(key) = self.let_go(id) {
            self.fail(key, Error::Closed);
            self.remove(key);
        }
    }

    /// Gives up this side's operations and closes. The peer's endpoint goes on, unless they met through a listener.
    pub fn abandon(&mut self, id: EndpointId) {
        if self.find(id).is_ok_and(|endpoint| endpoint.is_private || endpoint.has_failed()) {
            return self.abort(id);
        }
        let Ok(key) = self.let_go(id) else { return };
        self.give_up_flushes(key);
        self.fail_queue(key, &Error::Closed);
        for request in self.requests.sent_on(key) {
            self.events.push(Event::Cancel(request, Error::Closed));
            self.requests.reserve_upcall(request);
        }
        self.begin_close(key, RequestKey::NONE);
        let endpoint = &mut self.all[key];
        endpoint.forced().abandoned_at = Some(endpoint.use_so_far());
    }

    pub(super) fn set_match_deadline(&mut self, key: EndpointKey, ends: Time) {
        if !self.all[key].is_idle() {
            self.all[key].forced().match_deadline = Some(ends);
            self.events.set_timer(Timer::Close(key), Some(ends));
        }
    }

    /// Ends a close whose deadline for matches has passed, if only unmatched sends hold it up. Says whether it took a step.
    ///
    /// A send may only look unmatched, because its receiver is computing. An endpoint by address goes on with it, and so
    /// does its worker's end. One through a listener has to end, so it first waits to hear that the peer is idle.
    pub(super) fn expire_unmatched_sends(&mut self, key: EndpointKey) -> bool {
        let endpoint = &mut self.all[key];
        let (Some(request), Some(forced), Phase::Open) =
            (endpoint.closing.request, &endpoint.closing.forced, &endpoint.phase)
        else {
            return false;
        };
        let has_heard = endpoint.is_private && forced.asked > 0 && forced.heard == forced.asked;
        if !(has_heard || forced.match_deadline.is_some_and(|ends| clock::now() >= ends))
            || !endpoint.only_awaits_matches()
        {
            return false;
        }
        if !endpoint.order.is_confirmed() {
            self.start_flush(key, None);
        } else if has_heard {
            endpoint.forced().asked = 0;
            self.events.push(Event::SendsGivenUp(key, Error::Closed));
            self.fail_unanswered(key, true, &Error::Closed);
        } else {
            let forced = endpoint.forced();
            (forced.match_deadline, forced.asked) = (None, forced.asked.wrapping_add(1));
            let question = Control::AwaitIdle(forced.asked);
            self.send_control(key, &question);
            if !self.all[key].is_private {
                self.all[key].closing.request = Some(RequestKey::NONE);
                self.send_last(key, request, Packet::marker(Owner::Nobody));
            }
        }
        true
    }

    /// Whether a close has ended before a send whose receive may have been posted.
    pub fn has_unconfirmed_sends(&self) -> bool {
        self.closing.iter().filter_map(|&key| self.all.get(key)).any(|Endpoint { closing, activity, .. }| {
            let forced = closing.forced.as_ref().filter(|forced| forced.asked > 0 && activity.transfers > 0);
            forced.is_some_and(|forced| forced.heard != forced.asked || activity.transfers != activity.unmatched)
        })
    }

    pub fn on_await_idle(&mut self, key: EndpointKey, number: u32) {
        self.all[key].forced().owed = Some(number);
        self.list_as_closing(key);
    }

    /// Answers a peer that waits, once handlers have had their turn and all that was matched has been fetched.
    pub(super) fn report_idle(&mut self, key: EndpointKey) -> bool {
        let endpoint = &mut self.all[key];
        let is_idle = self.requests.upcalls() == 0 && endpoint.activity.fetches == 0;
        endpoint
            .forced()
            .owed
            .take_if(|_| is_idle)
            .map(|number| self.send_control(key, &Control::Idle(number)))
            .is_some()
    }

    pub fn on_idle(&mut self, key: EndpointKey, number: u32) {
        self.all[key].forced().heard = number;
    }
}
