//! Endpoints as an operator sees them: their peers' names, their falls to slower routes, and what waits on them.

use super::{Answer, Endpoint, Endpoints, Operation, Phase, RELAYS};
use crate::inspect::{Census, Entry, Peer, Snapshot, Via};
use crate::key::{EndpointKey, LinkKey, id_of};
use crate::memory::Action;
use crate::request::{Pooled, State};
use crate::wire::Kind;

/// The most falls that an endpoint remembers.
const MOST_FALLS: usize = 16;
const NOT_POLLING: &str = "the peer has not answered, and may not be polling";

/// What is out of use, or has refused a buffer.
pub(super) struct Fallback {
    what: String,
    how: &'static str,
    reason: String,
}

impl Endpoints {
    pub fn peer_name(&self, key: EndpointKey) -> String {
        match self.all.get(key).map(|it| (it.is_loop, &it.peer.process, it.peer.contact.worker)) {
            None => self.recent.process(key).map_or("a peer that has gone".into(), |process| process.to_string()),
            Some((true, ..)) => "this worker itself".into(),
            Some((_, Some(process), _)) => process.to_string(),
            Some((_, None, 0)) => "a listener that has not answered".into(),
            Some((_, None, worker)) => format!("the worker {worker:016x}"),
        }
    }

    /// Notes that `what` is out of use for a peer. Until the endpoint is open that is no fall, since the peer may be dead.
    pub fn note_fallback(&mut self, key: EndpointKey, what: String, reason: &str) {
        self.note(key, Fallback { what, how: "is out of use", reason: reason.into() });
    }

    /// The same for a hop that has turned one buffer down.
    pub(super) fn note_refusal(&mut self, key: EndpointKey, what: String, reason: &str) {
        self.note(key, Fallback { what, how: "refused a buffer", reason: reason.into() });
    }

    fn note(&mut self, key: EndpointKey, fall: Fallback) {
        if self.all.get(key).is_none_or(|it| !it.is_connecting()) {
            self.warn_of(key, &fall);
        }
        if let Some(falls) = self.all.get_mut(key).map(|it| &mut it.routes.fallbacks)
            && falls.len() < MOST_FALLS
            && falls.iter().all(|it| it.what != fall.what)
        {
            falls.push(fall);
        }
    }

    /// A lane has come up after all.
    pub(super) fn forget_fallback(&mut self, key: EndpointKey, what: &str) {
        self.all[key].routes.fallbacks.retain(|fall| fall.what != what);
    }

    pub(super) fn warn_of(&self, key: EndpointKey, Fallback { what, how, reason }: &Fallback) {
        let reason = format!("{reason} (first with {})", self.peer_name(key));
        self.context.0.warn_once(&format!("{what} {how}, and a slower route may serve"), &reason);
    }

    pub fn link_name(&self, link: LinkKey) -> Option<String> {
        let link = self.transport.get(link)?;
        Some(self.lane_name(self.all.get(link.endpoint)?, link.lane()?))
    }

    pub fn name_of(&self, key: EndpointKey, via: &Via) -> Option<String> {
        match via {
            Via::Unknown => None,
            Via::Link(protocol, link) => Some(format!("{protocol} {}", self.link_name(*link)?)),
            Via::Table(query, table, length) => table
                .route(*length as u64)
                .map(|route| self.with_problem(key, *query, &[], |it, _| it.route_name(route))),
        }
    }

    /// A snapshot with all that the endpoints know.
    pub fn snapshot(&self, census: &Census) -> Snapshot {
        let peer = |(key, endpoint): (EndpointKey, &Endpoint)| Peer {
            endpoint: id_of(key),
            name: self.peer_name(key),
            process: endpoint.peer.process.as_deref().cloned(),
            state: match &endpoint.phase {
                Phase::Connecting => "connecting".into(),
                Phase::Open => "open".into(),
                Phase::Closing => "closing".into(),
                Phase::Failed(error) => error.to_string(),
            },
            counters: self.counters_of(endpoint),
            pending: census.pending.by_peer.get(&key).copied().unwrap_or(0),
            held_bytes: census.unreceived.by_peer.get(&key).copied().unwrap_or(0),
            falls: endpoint
                .routes
                .fallbacks
                .iter()
                .map(|it| format!("{} {}: {}", it.what, it.how, it.reason))
                .collect(),
        };
        let (peers, mut total) = (self.all.iter().map(peer).collect::<Vec<_>>(), self.ended.clone());
        peers.iter().for_each(|peer| total.add(&peer.counters));
        let (worker, held_bytes, warnings) = (self.contact.worker, self.budget.held(), self.context.0.warnings());
        Snapshot { worker, total, held_bytes, peers, warnings, ..Snapshot::default() }
    }

    /// Adds the requests that are queued, or wait for an answer, a flush or a close.
    pub fn list_waits(&self, census: &mut Census) {
        for (key, endpoint) in &self.all {
            let stage = self.why_queued(endpoint);
            for (request, operation) in &endpoint.queue {
                let Some(request) = self.requests.get(*request) else { continue };
                let name = match operation {
                    Operation::Message(it) => {
                        census.add_request(Entry::send(&request, (it.kind, it.word), key, stage));
                        continue;
                    }
                    Operation::Access(access) => match access.action {
                        Action::Put(..) => "put",
                        Action::Get(_) => "get",
                        Action::Atomic(..) if endpoint.channel() == RELAYS => "peer's atomic",
                        Action::Atomic(..) => "atomic",
                    },
                    Operation::Batch(_) => "batch of accesses",
                    Operation::Connected => "connect",
                    Operation::Fence | Operation::Flush | Operation::Marker => "flush",
                };
                census.add_request(Entry::new(&request, name, key, stage));
            }
            let on_control = |entry: Entry| entry.via(Via::Link("eager", endpoint.control));
            for (request, answer) in
                endpoint.unanswered.iter().filter_map(|(it, to)| Some((self.requests.get(*it)?, to)))
            {
                census.add_request(on_control(match *answer {
                    Answer::Match(tag) => {
                        Entry::send(&request, (Kind::SYNCHRONOUS, tag), key, "no receive has matched it")
                    }
                    Answer::Data(_) => Entry::new(&request, "get", key, NOT_POLLING),
                    Answer::Word => Entry::new(&request, "atomic", key, NOT_POLLING),
                }));
            }
            for (request, awaits_answer) in
                endpoint.order.flushes().filter_map(|(it, to)| Some((self.requests.get(it)?, to)))
            {
                let stage = if awaits_answer { NOT_POLLING } else { "earlier operations have not ended" };
                census.add_request(Entry::new(&request, "flush", key, stage));
            }
            if let Some(request) = endpoint.closing.request.and_then(|request| self.requests.get(request)) {
                let stage = if endpoint.is_idle() { NOT_POLLING } else { "earlier operations have not ended" };
                census.add_request(Entry::new(&request, "close", key, stage));
            }
        }
        self.requests
            .pending()
            .filter_map(|request| self.entry_by_state(request))
            .for_each(|it| census.add_request(it));
    }

    fn why_queued(&self, endpoint: &Endpoint) -> &'static str {
        match endpoint.phase {
            Phase::Connecting => "the endpoint is connecting, for which the peer has to poll",
            Phase::Closing => "the endpoint's last close has not been answered",
            _ if self.transport.get(endpoint.control).is_some_and(|link| link.is_blocked) => {
                "the lane is full, so the peer may not be polling"
            }
            _ if endpoint.credit.has_asked && endpoint.credit.receiver_is_full => {
                "the peer is full of messages that it has not received"
            }
            _ if endpoint.credit.has_asked => "it waits for credit, which the peer gives as it polls",
            _ if !endpoint.is_unfenced() => "a fence waits for earlier accesses",
            _ => "it waits for earlier accesses, a link, or work on a device",
        }
    }

    /// Describes a request of which no module knows more than its state says.
    fn entry_by_state(&self, request: Pooled) -> Option<Entry> {
        let (peer, is_access) = request.endpoint().unwrap_or_default();
        let on =
            |link: LinkKey| (self.transport.get(link).map_or(peer, |link| link.endpoint), Via::Link("eager", link));
        Some(match request.state() {
            State::Leaving(link) => {
                let ((peer, via), stage) =
                    (on(link), "the lane has not taken all of it, so the peer may not be polling");
                match self.transport.sending(link, request.key()) {
                    Some(what) => Entry::send(&request, what, peer, stage).via(via),
                    None => Entry::new(&request, "send", peer, stage).via(via),
                }
            }
            State::Landing(link) => {
                let (peer, via) = on(link);
                Entry::new(&request, "receive", peer, "it is arriving, as its sender polls").via(via)
            }
            State::Working(_) => Entry::new(&request, "work on a device", peer, "the device has not finished it"),
            State::Committed if is_access => {
                Entry::new(&request, "access", peer, "an adapter or a copy is at work on it")
            }
            _ => return None,
        })
    }
}
