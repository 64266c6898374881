//! What a worker says of itself. It travels as postcard, and [`FORMAT`](super::FORMAT) changes with it.

use serde::{Deserialize, Serialize};

use crate::Counters;
use crate::process::Process;

/// A worker at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Whose it is.
    pub process: Process,
    /// The number that its address shows.
    pub worker: u64,
    /// That moment, in nanoseconds on the monotonic clock.
    pub time: u64,
    /// Nothing follows this snapshot.
    pub is_closed: bool,
    /// What all its endpoints have carried, those that have ended too.
    pub total: Counters,
    /// What it holds against `unexpected_limit`.
    pub held_bytes: u64,
    /// Its endpoints.
    pub peers: Vec<Peer>,
    /// What its context has warned of. Most are falls to slower routes.
    pub warnings: Vec<String>,
    /// Its requests that have not ended.
    pub pending: Oldest,
    /// The messages that it has not been asked for.
    pub unreceived: Oldest,
}

/// An endpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// No other endpoint of the worker ever has this number.
    pub endpoint: u64,
    /// See [`Endpoint::peer_name`](crate::Endpoint::peer_name).
    pub name: String,
    /// It is known once the peer has answered.
    pub process: Option<Process>,
    /// `connecting`, `open` or `closing`, or else why it has ended.
    pub state: String,
    /// What it has carried.
    pub counters: Counters,
    /// How many of the worker's pending requests name it.
    pub pending: u64,
    /// What its unreceived messages take.
    pub held_bytes: u64,
    /// What is out of use between the two, and why.
    pub falls: Vec<String>,
}

/// The start of a list that may be long.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Oldest {
    /// The length of the whole list.
    pub count: u64,
    /// The oldest first.
    pub items: Vec<Item>,
}

/// A request or a message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Item {
    /// Such as `receive`, `send` or `flush`.
    pub operation: String,
    /// A receive from anyone has none.
    pub peer: Option<String>,
    /// The tag, or an active message's id.
    pub tag: Option<u64>,
    /// The bits of the tag that a receive compares.
    pub mask: Option<u64>,
    /// The length of its payload or its buffer.
    pub bytes: u64,
    /// How long it has waited, from the worker's first poll after it began to.
    pub age_seconds: f64,
    /// Absent until one is chosen.
    pub route: Option<String>,
    /// What has to happen next.
    pub stage: String,
}
