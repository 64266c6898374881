//! Closing by agreement.
//!
//! Closing an endpoint ends this side's use of it. The peer may still be sending, so the links end only once neither side
//! holds its endpoint and both are idle. A pair that met through a listener ends when either side closes.

use slotmap::Key;

use super::forced::Forced;
use super::{Endpoint, Endpoints, Phase};
use crate::clock::Time;
use crate::event::Event;
use crate::key::{EndpointId, EndpointKey, LinkKey, RequestKey};
use crate::request::{Started, State};
use crate::transport::{Owner, Packet};
use crate::wire::{Control, Violation};
use crate::{Error, Result};

/// Up to this many closes are all looked at in each step.
const FEW: usize = 8;

#[derive(Default)]
pub(super) struct Closing {
    /// The user has connected or accepted, and not closed.
    pub is_held: bool,
    /// The user's close, until the peer is told. It names nothing if the user waits no longer.
    pub request: Option<RequestKey>,
    pub forced: Option<Box<Forced>>,
    /// The peer was told of a close, and of no use since.
    pub has_sent_close: bool,
    pub peer_has_closed: bool,
    /// The peer wants to stay, and will ask again itself.
    peer_refused_close: bool,
    pub peer_is_leaving: bool,
    /// Its links were ended by agreement, so all that either side had written has arrived.
    has_parted: bool,
    /// A link that may still be delivering while there is no control lane.
    pub last_link: LinkKey,
    /// It is among the worker's closing endpoints.
    is_listed: bool,
}

impl Closing {
    pub fn reset(&mut self) {
        let Closing { is_held, request, forced, is_listed, has_parted, .. } = std::mem::take(self);
        // The end of a stream that has outlived its links still follows its last byte.
        *self = Closing { is_held, request, forced, is_listed, peer_has_closed: has_parted, ..Closing::default() };
    }
}

impl Endpoint {
    /// Whether nothing that this side began, or has matched, is under way.
    pub(super) fn is_idle(&self) -> bool {
        self.queue.len() == self.cancelled
            && self.activity.transfers == 0
            && self.unanswered.is_empty()
            && self.order.is_idle()
    }

    /// Whether the user still has a use for it.
    pub fn is_wanted(&self) -> bool {
        self.closing.is_held || self.has_queue() || self.activity.has_stream
    }

    /// Whether the user has closed it for good. One by address can be opened again, and its stream read then.
    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.is_private && !self.closing.is_held
    }

    /// Whether connecting to its peer should return it. A failed one still serves for the stream that it received.
    pub fn can_be_shared(&self) -> bool {
        !self.has_failed() || !self.closing.is_held
    }

    /// Whether it stays only for its unread stream. It goes on when either side connects again.
    pub fn has_parted(&self) -> bool {
        self.closing.has_parted
    }

    pub fn peer_has_closed(&self) -> bool {
        self.closing.peer_has_closed
    }
}

impl Endpoints {
    pub fn hold_open(&mut self, key: EndpointKey) {
        self.all[key].closing.is_held = true;
        self.wake(key);
    }

    /// Notes a link that has taken messages before the endpoint is open.
    pub fn set_early_link(&mut self, key: EndpointKey, link: LinkKey) {
        self.all[key].closing.last_link = link;
    }

    /// Tells the peer that the endpoint is in use again, if it had heard of a close.
    pub(super) fn reopen(&mut self, key: EndpointKey) {
        let endpoint = &mut self.all[key];
        if endpoint.closing.has_sent_close && (endpoint.closing.is_held || endpoint.has_queue()) {
            endpoint.closing.has_sent_close = false;
            self.send_control(key, &Control::Reopen);
        }
    }

    /// Ends the user's handle, and with it the receives that name it.
    pub(super) fn let_go(&mut self, id: EndpointId) -> Result<EndpointKey> {
        self.find(id)?;
        self.handles += 1;
        let endpoint = &mut self.all[id.key];
        (endpoint.id.handle, endpoint.closing.is_held) = (self.handles, false);
        self.fail_watchers(id.key, &Error::Closed);
        self.events.push(Event::Released(id.key));
        Ok(id.key)
    }

    /// With `match_deadline`, it waits only until then for sends that the peer has not matched.
    pub fn close(&mut self, id: EndpointId, match_deadline: Option<Time>) -> Started {
        let key = match self.let_go(id) {
            Ok(key) => key,
            Err(error) => return self.requests.refuse(error),
        };
        let request = self.requests.start(State::Detached, 0);
        if self.all[key].has_failed() {
            self.end_close(key, request.key());
            self.remove(key);
        } else {
            if let Some(ends) = match_deadline {
                self.set_match_deadline(key, ends);
            }
            self.begin_close(key, request.key());
        }
        Started::Pending(request)
    }

    /// Ends the close of an endpoint that has failed with nothing under way.
    pub(super) fn end_close(&mut self, key: EndpointKey, request: RequestKey) {
        match self.all[key].order.take_error() {
            Some(error) => self.requests.finish(request, Err(error)),
            None => self.transport.confirm_delivery(self.all[key].closing.last_link, request),
        }
    }

    pub(super) fn begin_close(&mut self, key: EndpointKey, request: RequestKey) {
        // An earlier close that is still waiting has been overtaken by a new use of the endpoint.
        let earlier = self.all[key].closing.request.replace(request);
        self.requests.finish(earlier.unwrap_or_default(), Err(Error::Abandoned));
        self.list_as_closing(key);
        self.just_closed.push(key);
    }

    /// Has this step of progress, or else the next, go on with an endpoint's close.
    pub(super) fn list_as_closing(&mut self, key: EndpointKey) {
        self.events.set_due(true);
        if !std::mem::replace(&mut self.all[key].closing.is_listed, true) {
            self.closing.push(key);
        }
        self.touch(key);
    }

    #[inline]
    pub fn has_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    /// Takes the first step of a close that the current call has begun, once all else is done. Says whether there was one.
    #[inline]
    pub fn advance_new_close(&mut self) -> bool {
        self.just_closed.pop().map(|key| self.advance_close(key)).is_some()
    }

    /// Something has happened on an endpoint that may let its close go on.
    #[inline]
    pub fn touch(&mut self, key: EndpointKey) {
        if self.closing.len() > FEW {
            self.touched.push(key);
        }
    }

    /// Takes the steps of closing that are due, and returns how many there were. Among many closes, only a `thorough`
    /// look finds those that were not [touched](Endpoints::touch).
    pub fn advance_closing(&mut self, thorough: bool) -> usize {
        let (mut steps, mut touched) = (0, std::mem::take(&mut self.touched));
        if !thorough && self.closing.len() > FEW {
            touched.dedup();
            touched.retain(|&key| self.all.get(key).is_some_and(|it| it.closing.is_listed) && self.advance_close(key));
            steps = touched.len();
            self.touched.append(&mut touched);
            return steps;
        }
        for key in std::mem::take(&mut self.closing) {
            steps += usize::from(self.advance_close(key));
            let Some(endpoint) = self.all.get_mut(key) else { continue };
            let Closing { is_held, request, peer_has_closed, peer_refused_close, .. } = endpoint.closing;
            let must_answer = peer_has_closed && !peer_refused_close && (!is_held || endpoint.is_private);
            endpoint.closing.is_listed =
                (request.is_some() || must_answer || endpoint.owes_idle()) && !endpoint.has_failed();
            if endpoint.closing.is_listed {
                self.closing.push(key);
            }
        }
        steps
    }

    fn advance_close(&mut self, key: EndpointKey) -> bool {
        let Some(endpoint) = self.all.get_mut(key).filter(|endpoint| !endpoint.has_failed()) else { return false };
        if endpoint.owes_idle() {
            return self.report_idle(key);
        }
        if !endpoint.is_idle() {
            return self.expire_unmatched_sends(key);
        }
        let closing = &mut endpoint.closing;
        match endpoint.phase {
            Phase::Open if !endpoint.order.is_confirmed() => self.start_flush(key, None),
            Phase::Open if endpoint.is_private && closing.peer_has_closed => self.say_bye(key),
            Phase::Open if closing.is_held => {
                return closing.request.take().map(|it| self.requests.finish(it, Ok(()))).is_some();
            }
            Phase::Open
                if closing.request.is_some()
                    || (closing.peer_has_closed && !closing.peer_refused_close && !endpoint.activity.has_stream) =>
            {
                (endpoint.phase, closing.has_sent_close) = (Phase::Closing, true);
                let request = closing.request.take().unwrap_or_default();
                self.send_last(key, request, Packet::control(&Control::Close));
            }
            // The user need not wait for the peer to hear of it.
            Phase::Connecting | Phase::Closing
                if closing.request.is_some_and(|request| request != RequestKey::NONE) =>
            {
                let link = if endpoint.control.is_null() { closing.last_link } else { endpoint.control };
                self.transport.confirm_delivery(link, closing.request.replace(RequestKey::NONE).unwrap_or_default());
            }
            _ => return false,
        }
        true
    }

    /// Sends the packet whose leaving ends a close, since all that was sent before has then left.
    pub(super) fn send_last(&mut self, key: EndpointKey, request: RequestKey, mut packet: Packet) {
        let Endpoint { control, order, closing, .. } = &mut self.all[key];
        // If the user has given the close up and connected again, a failure is the next flush's to report.
        let (control, is_heard) = (*control, !closing.is_held || !self.requests.is_done(request));
        match is_heard.then(|| order.take_error()).flatten() {
            Some(error) => self.requests.finish(request, Err(error)),
            None if request != RequestKey::NONE => packet = packet.owned_by(Owner::Close(request, control)),
            None => {}
        }
        self.transport.send(control, packet);
    }

    pub fn on_close(&mut self, key: EndpointKey) {
        let endpoint = &mut self.all[key];
        if matches!(endpoint.phase, Phase::Closing) {
            return self.part(key);
        }
        (endpoint.closing.peer_has_closed, endpoint.closing.peer_refused_close) = (true, false);
        self.list_as_closing(key);
        self.events.push(Event::PeerClosed(key));
    }

    /// Goes on with the peer's close, once the modules above have ended what waited for its messages.
    pub fn answer_close(&mut self, key: EndpointKey) {
        let endpoint = &self.all[key];
        if endpoint.is_private {
            self.fail_queue(key, &Error::PeerClosed);
            self.fail_unanswered(key, true, &Error::PeerClosed);
            self.fail_watchers(key, &Error::PeerClosed);
        } else if endpoint.is_wanted() || !endpoint.is_idle() || !endpoint.order.is_confirmed() {
            self.send_control(key, &Control::Stay);
        } else {
            self.say_bye(key);
        }
    }

    fn say_bye(&mut self, key: EndpointKey) {
        self.send_acks();
        self.send_control(key, &Control::Bye);
        self.part(key);
    }

    pub fn on_answer_to_close(&mut self, key: EndpointKey, stays: bool) -> Result<(), Violation> {
        let endpoint = &mut self.all[key];
        match endpoint.phase {
            Phase::Closing if stays => (endpoint.phase, endpoint.closing.peer_refused_close) = (Phase::Open, true),
            Phase::Closing => self.part(key),
            _ => return Err(Violation("a close was answered that was never asked")),
        }
        self.wake(key);
        Ok(())
    }

    pub fn on_reopen(&mut self, key: EndpointKey) {
        self.all[key].closing.peer_has_closed = false;
    }

    /// The peer's links will end in a moment. Acting before then could drop a copy that has just succeeded.
    pub fn on_leave(&mut self, key: EndpointKey) {
        self.all[key].closing.peer_is_leaving = true;
    }

    /// Both sides have agreed to end the links.
    fn part(&mut self, key: EndpointKey) {
        let endpoint = &mut self.all[key];
        endpoint.closing.last_link = endpoint.control;
        let is_wanted_again = !endpoint.is_private && (endpoint.closing.is_held || endpoint.has_queue());
        for link in self.release_links(key, None) {
            self.transport.drain(link);
        }
        if is_wanted_again {
            self.reset(key);
            self.events.push(Event::Reconnect(key));
        } else {
            self.all[key].closing.has_parted = true;
            self.fail(key, Error::PeerClosed);
        }
    }

    /// Whether any operation that this side began, or has matched, is still under way.
    pub fn has_work(&self) -> bool {
        self.all.values().any(|it| !it.is_idle()) || self.transport.links().any(|(_, link)| link.has_output())
    }

    /// The worker is closing: tells each peer if that can be done at once, and lets the links deliver what they took.
    pub fn leave(&mut self) {
        for key in self.all.keys().collect::<Vec<_>>() {
            self.send_control(key, &Control::Leave);
            self.transport.write(self.all[key].control);
            self.give_up_flushes(key);
            let is_given_up = self.all[key].is_given_up();
            for link in self.release_links(key, None) {
                // A send completes only once its pieces have arrived, so no bulk link holds anything that was promised.
                match self.transport[link].is_bulk || is_given_up {
                    true => self.transport.abort(link, "the worker was closed"),
                    false => self.transport.close(link),
                }
            }
            self.fail(key, Error::Closed);
        }
        // Whoever still has the address is turned away.
        self.contact.worker = 0;
    }

    pub fn is_leaving(&self) -> bool {
        self.contact.worker == 0
    }
}
