//! An endpoint's end, from the loss of a link to the error of each request.
//!
//! A plugin reports a link down only once it is quiet. If that was the control lane, the endpoint fails: its other
//! links are aborted, and each request ends as soon as no link or device can touch its buffer.

use laneway_plugin_api::DeviceFlags;
use slotmap::Key;

use super::{Endpoint, Endpoints, Phase};
use crate::Error;
use crate::event::Event;
use crate::key::{EndpointId, EndpointKey, LinkKey};
use crate::request::{Started, State};
use crate::transport::{self, Lost};

impl Endpoint {
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        if let Phase::Failed(error) = &self.phase { Some(error) } else { None }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure().is_some()
    }

    /// Why nothing more will arrive, if that is so.
    #[inline]
    pub fn end_of_input(&self) -> Option<Error> {
        if self.closing.peer_has_closed { Some(Error::PeerClosed) } else { self.failure().cloned() }
    }

    /// Why nothing more can be sent, if that is so.
    #[inline]
    pub fn end_of_output(&self) -> Option<Error> {
        self.failure().cloned().or_else(|| self.end_of_input().filter(|_| self.is_private))
    }

    /// The error that the end of its links stands for, if that end was foreseen.
    pub(super) fn foreseen_error(&self) -> Option<Error> {
        self.failure().cloned().or(self.closing.peer_is_leaving.then_some(Error::PeerClosed))
    }
}

impl Endpoints {
    /// Why the endpoint can no longer send, if that is so.
    #[inline]
    pub fn error(&self, id: EndpointId) -> Option<Error> {
        self.find(id).map_or_else(Some, Endpoint::end_of_output)
    }

    /// A request that fails once nothing more can be sent.
    pub fn await_loss(&mut self, id: EndpointId) -> Started {
        if let Some(error) = self.error(id) {
            return self.requests.refuse(error);
        }
        let (request, watchers) = (self.requests.start(State::Detached, 0), &mut self.all[id.key].watchers);
        watchers.retain(|&watcher| !self.requests.is_done(watcher));
        watchers.push(request.key());
        Started::Pending(request)
    }

    pub(super) fn fail_watchers(&mut self, key: EndpointKey, error: &Error) {
        self.all[key].watchers.drain(..).for_each(|watcher| self.requests.finish(watcher, Err(error.clone())));
    }

    /// Acts on the end of a link, and returns the error for what was on it. One that is connecting is wireup's to act on.
    pub fn on_link_down(&mut self, Lost { key: lost, link, reason, .. }: &Lost) -> Error {
        let (key, model) = (link.endpoint, &self.transport.ports[link.port].model);
        let Some(endpoint) = self.all.get_mut(key) else { return link.error.clone().unwrap_or(Error::Closed) };
        let foreseen = endpoint.foreseen_error();
        // When the peer closes or dies, its bulk links may end a moment before its control lane.
        let is_news = endpoint.activity.transfers > 0 && foreseen.is_none();
        let error =
            foreseen.unwrap_or_else(|| Error::PeerLost(format!("{}/{}: {reason}", model.plugin, model.name).into()));
        endpoint.links.retain(|other| other != lost);
        match endpoint.phase {
            Phase::Connecting | Phase::Failed(_) => {}
            _ if [endpoint.control, endpoint.inbound].contains(lost) => self.fail(key, error.clone()),
            _ => {
                let was_greeting =
                    link.opened_here && link.phase == transport::Phase::Handshake && !model.has(DeviceFlags::RELAYED);
                endpoint.order.lose_puts(*lost, &error);
                match link.lane().filter(|_| link.is_bulk) {
                    Some(lane) if self.all[key].lane == Some(lane) || self.has_ready_link_on(key, lane) => {
                        self.all[key].routes.lacks_twins = true
                    }
                    Some(lane) if !(was_greeting && self.all[key].routes.retry_dropped(lane)) => {
                        self.disable_lane(key, lane, reason, is_news)
                    }
                    _ => {}
                }
                self.wake(key);
            }
        }
        error
    }

    /// Ends an endpoint's links and its queue. The modules above then end what they have under way on it.
    pub fn fail(&mut self, key: EndpointKey, error: Error) {
        if self.all.get(key).is_none_or(Endpoint::has_failed) {
            return;
        }
        // A peer that closes by force looks lost too, and some runtimes close no other way. So that is no warning.
        match error {
            Error::PeerLost(_) => log!(info, "the endpoint to {} has ended: {error}", self.peer_name(key)),
            _ => log!(debug, "the endpoint to {} has ended: {error}", self.peer_name(key)),
        }
        let endpoint = &mut self.all[key];
        let was_idle = endpoint.is_idle() && endpoint.order.is_confirmed();
        endpoint.phase = Phase::Failed(error.clone());
        self.budget.dismiss(&mut endpoint.window);
        for link in self.release_links(key, Some(&error)) {
            self.transport.abort(link, "its endpoint has ended");
        }
        self.fail_queue(key, &error);
        self.events.push(Event::Failed { endpoint: key, error, was_idle });
    }

    /// Ends what is left on a failed endpoint, once the modules above have ended their work on it.
    pub fn finish_failing(&mut self, key: EndpointKey, error: Error, was_idle: bool) {
        self.fail_unanswered(key, false, &error);
        self.fail_flushes(key, &error);
        self.fail_watchers(key, &error);
        match self.all[key].closing.request.take() {
            Some(request) if was_idle => self.end_close(key, request),
            request => self.requests.finish(request.unwrap_or_default(), Err(error)),
        }
        if !self.all[key].is_wanted() {
            self.remove(key);
        }
    }

    /// A read has told the user that the stream has ended, so a failed endpoint that stayed only for that can go.
    pub fn on_end_read(&mut self, key: EndpointKey) {
        if self.all[key].has_failed() && !self.all[key].closing.is_held {
            self.events.push(Event::StreamEnded(key));
        }
    }

    /// Parts an endpoint from its links, and returns them. What is still on them will end with `error`.
    pub(super) fn release_links(&mut self, key: EndpointKey, error: Option<&Error>) -> Vec<LinkKey> {
        let endpoint = &mut self.all[key];
        if let Some(lane) = endpoint.lane.filter(|_| !endpoint.control.is_null()) {
            self.transport.ports.count_lane(lane.sender.into(), -1);
            self.recent.add(endpoint);
        }
        (endpoint.control, endpoint.inbound) = Default::default();
        endpoint.outbound.short_below.set(0);
        endpoint.links.drain(..).inspect(|&link| _ = self.transport.detach(link, error.cloned())).collect()
    }

    /// Has every module forget an endpoint that has failed. It is then [freed](Endpoints::free).
    pub fn remove(&mut self, key: EndpointKey) {
        self.events.push(Event::Removed(key));
    }

    /// No link may name it afterwards, since a message's way [trusts](Endpoints::admit) its link's endpoint to exist.
    pub fn free(&mut self, key: EndpointKey) {
        let Some(endpoint) = self.all.remove(key) else { return };
        self.ended.add(&self.counters_of(&endpoint));
        for link in endpoint.links {
            self.transport.detach(link, None);
        }
    }
}
