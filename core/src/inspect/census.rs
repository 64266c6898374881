//! Counting what waits in a worker. Each module adds its own, and only the oldest are kept.

use std::sync::Arc;

use crate::Map;
use crate::clock::Time;
use crate::endpoint::Query;
use crate::key::{EndpointKey, LinkKey, RequestKey};
use crate::message::Arrival;
use crate::planner::Table;
use crate::request::RawRequest;
use crate::wire::Kind;

/// The most entries of a list that a snapshot has.
const LISTED: usize = 1000;

/// An entry's route, in a form that is cheap to note.
#[derive(Clone, Default)]
pub(crate) enum Via {
    #[default]
    Unknown,
    /// This protocol, on this link.
    Link(&'static str, LinkKey),
    /// The table's route for this length.
    Table(Query, Arc<Table>, usize),
}

/// An [`Item`](super::Item) that has yet to be put into words.
#[derive(Default)]
pub(crate) struct Entry {
    pub request: RequestKey,
    pub operation: &'static str,
    pub peer: EndpointKey,
    pub tag: Option<u64>,
    pub mask: Option<u64>,
    pub bytes: usize,
    pub since: Time,
    pub via: Via,
    pub stage: &'static str,
}

impl Entry {
    pub fn new(request: &RawRequest, operation: &'static str, peer: EndpointKey, stage: &'static str) -> Entry {
        let (bytes, since) = (request.length.get(), request.since.get());
        Entry { request: request.key(), operation, peer, stage, bytes, since, ..Entry::default() }
    }

    /// A request that sends a message of this kind.
    pub fn send(request: &RawRequest, (kind, word): (Kind, u64), peer: EndpointKey, stage: &'static str) -> Entry {
        let [operation, ..] = names(kind);
        Entry { tag: has_tag(kind).then_some(word), ..Entry::new(request, operation, peer, stage) }
    }

    /// One that has matched, or waits for, a message of this kind.
    pub fn receive(request: &RawRequest, kind: Kind, peer: EndpointKey, stage: &'static str) -> Entry {
        let [_, operation, _] = names(kind);
        Entry { tag: has_tag(kind).then(|| request.word.get()), ..Entry::new(request, operation, peer, stage) }
    }

    pub fn via(self, via: Via) -> Entry {
        Entry { via, ..self }
    }
}

/// What sends a message of this kind, what receives it, and the message.
fn names(kind: Kind) -> [&'static str; 3] {
    match kind {
        Kind::TAGGED => ["send", "receive", "message"],
        Kind::SYNCHRONOUS => ["synchronous send", "receive", "message"],
        Kind::LIBRARY => ["collective's send", "collective's receive", "collective's message"],
        Kind::ACTIVE => ["active send", "active receive", "active message"],
        Kind::STREAM => ["write", "read", "stream's data"],
        Kind::PUT => ["put", "peer's put", "put"],
        _ => ["peer's get", "get", "reply"],
    }
}

fn has_tag(kind: Kind) -> bool {
    matches!(kind, Kind::TAGGED | Kind::SYNCHRONOUS | Kind::LIBRARY | Kind::ACTIVE)
}

#[derive(Default)]
pub(crate) struct Tally {
    pub count: u64,
    /// For each endpoint, how many requests or how many bytes of messages.
    pub by_peer: Map<EndpointKey, u64>,
    entries: Vec<Entry>,
}

impl Tally {
    fn add(&mut self, entry: Entry, weight: u64) {
        self.count += 1;
        *self.by_peer.entry(entry.peer).or_default() += weight;
        self.entries.push(entry);
        if self.entries.len() >= 2 * LISTED {
            self.oldest();
        }
    }

    pub fn oldest(&mut self) -> &[Entry] {
        self.entries.sort_by_key(|entry| entry.since);
        self.entries.truncate(LISTED);
        &self.entries
    }
}

#[derive(Default)]
pub(crate) struct Census {
    pub pending: Tally,
    pub unreceived: Tally,
    /// The requests that carry batches, with their stage and route once a module has given those. Only members are listed.
    pub carriers: Map<RequestKey, Option<(&'static str, Via)>>,
}

impl Census {
    pub fn add_request(&mut self, entry: Entry) {
        match self.carriers.get_mut(&entry.request) {
            Some(carrier) => *carrier = Some((entry.stage, entry.via)),
            None => self.pending.add(entry, 1),
        }
    }

    pub fn add_message(&mut self, message: &Arrival, stage: &'static str) {
        let (envelope, [.., operation]) = (message.envelope, names(message.envelope.kind));
        let (peer, tag, bytes) =
            (envelope.source.key, has_tag(envelope.kind).then_some(envelope.word), envelope.length);
        let entry = Entry { operation, peer, tag, bytes, since: message.since, stage, ..Entry::default() };
        self.unreceived.add(entry, message.charge());
    }
}
