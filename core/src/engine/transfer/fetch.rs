//! A fetch's life: a payload on its way into the receiver's buffer.

use std::collections::hash_map::Entry;
use std::ops::Range;

use laneway_plugin_api::Class;

use super::schedule::Schedule;
use crate::engine::operations::Goal;
use crate::engine::{CallKey, EndpointKey, Engine, FetchKey, LinkKey};
use crate::memory::Data;
use crate::planner::Buffer;
use crate::request::State;
use crate::wire::{Control, Fault};
use crate::{Error, Result};

pub(in crate::engine) enum Source {
    /// The peer's send with this id.
    Peer(u64),
    /// An eager payload, for a buffer that the CPU cannot write.
    Held(Vec<u8>),
}

/// When the sender is told of success.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Receipt {
    AtOnce,
    /// At the end of this step of progress, and so before any user code can answer it.
    WithOthers,
}

pub(super) struct Fetch {
    pub connection: EndpointKey,
    pub source: Source,
    /// Where in the source's payload, and where in the sink, the wanted bytes begin.
    pub from: usize,
    pub at: usize,
    pub length: usize,
    pub sink: Data,
    pub buffers: (Buffer, Buffer),
    /// It reaches the end of what will be taken of the payload.
    is_last: bool,
    goal: Goal,
    /// The call that fetches an early offer, until it ends.
    pub early: Option<(LinkKey, CallKey)>,
    /// Made once it has to go in pieces, or is given up.
    pub schedule: Option<Box<Schedule>>,
}

impl Fetch {
    pub fn classes(&self) -> (Class, Class) {
        (self.buffers.0.class, self.buffers.1.class)
    }

    pub fn schedule(&mut self) -> &mut Schedule {
        self.schedule.get_or_insert_default()
    }

    pub fn miss(&mut self, range: Range<usize>) {
        self.schedule().miss(range);
    }
}

impl Engine {
    /// Starts moving `length` bytes, from offset `from` of a payload to an offset of a sink.
    pub(in crate::engine) fn start_fetch(
        &mut self,
        connection: EndpointKey,
        source: Source,
        from: usize,
        (sink, at): (Data, usize),
        length: usize,
        goal: Goal,
    ) {
        let (send, request) = (if let Source::Peer(send) = source { Some(send) } else { None }, goal.request());
        self.begin_serving(connection, goal.window_cost());
        let mut peer = self.connections.get_mut(connection);
        peer.iter_mut().for_each(|peer| peer.transfers += 1);
        let announced = peer.zip(send).and_then(|(peer, send)| peer.announced.get_mut(&send));
        let (buffer, whole) = announced.as_ref().map_or((Buffer::HOST, from + length), |it| (it.buffer, it.length));
        let key = self.transfers.fetches.insert_with_key(connection, |_| Fetch {
            connection,
            source,
            from,
            at,
            length,
            sink,
            buffers: (buffer, self.classes.buffer(&sink)),
            is_last: from + length == whole || !matches!(goal, Goal::Stream(_)),
            goal,
            early: None,
            schedule: None,
        });
        request.inspect(|&request| self.requests.set_state(request, State::Fetching(key)));

        match announced {
            Some(announced) if announced.withdrawn.is_none() => {
                announced.fetch = key;
                let offer = announced.offer.take().filter(|_| length == whole && length > 0);
                if offer.is_some_and(|(link, ticket)| self.fetch_early(key, link, &ticket)) {
                    return;
                }
            }
            Some(announced) => {
                let why = announced.withdrawn.as_deref().cloned();
                return self.conclude_fetch(key, why.map_or(Ok(()), Err), Receipt::AtOnce);
            }
            None if send.is_some() => {
                let why = self.why_payload_is_gone(connection);
                return self.conclude_fetch(key, Err(why), Receipt::AtOnce);
            }
            None => {}
        }
        self.transfers.fetches[key].miss(0..length);
        self.schedule(key);
    }

    /// A connection's fetches from its peer.
    pub(in crate::engine) fn fetches_of(&self, key: EndpointKey) -> Vec<FetchKey> {
        let mut fetches = self.transfers.fetches.of(key);
        fetches.retain(|&fetch| matches!(self.transfers.fetches[fetch].source, Source::Peer(_)));
        fetches
    }

    /// An eager message's sender has been told of success, so a held payload is unloaded all the same.
    pub(in crate::engine) fn cancel_fetch(&mut self, key: FetchKey, why: Error) {
        if self.transfers.fetches.get(key).is_some_and(|fetch| matches!(fetch.source, Source::Peer(_))) {
            self.abort_fetch(key, why);
        }
    }

    /// Gives a fetch up. It ends once nothing can write to its buffer, and succeeds after all if it is whole by then.
    pub(super) fn abort_fetch(&mut self, key: FetchKey, why: Error) {
        let Some(fetch) = self.transfers.fetches.get_mut(key) else { return };
        let (early, schedule) = (fetch.early, fetch.schedule());
        if schedule.error.is_some() {
            return;
        }
        schedule.error = Some(why);
        for piece in schedule.pieces.clone() {
            self.stop_fetch_piece(piece);
        }
        if early.is_some_and(|(link, call)| self.recall(link, call)) {
            self.lose_early_fetch(key);
        }
        self.schedule(key);
    }

    /// Ends a fetch whose buffer is quiet. Its sender hears of that, unless more will be taken of the payload.
    pub(super) fn conclude_fetch(&mut self, key: FetchKey, result: Result<()>, receipt: Receipt) {
        let Some(Fetch { connection, source, is_last, length, goal, .. }) = self.transfers.fetches.remove(key) else {
            return;
        };
        self.end_serving(connection, goal.window_cost());
        if let Some(peer) = self.connections.get_mut(connection) {
            peer.transfers -= 1;
            let goes_on = match result {
                Ok(()) => !is_last,
                Err(Error::Cancelled | Error::TimedOut) => matches!(goal, Goal::Stream(_)),
                Err(_) => false,
            };
            if let Source::Peer(send) = source
                && let Entry::Occupied(announced) = peer.announced.entry(send)
                && (!goes_on || announced.get().is_discarded)
            {
                announced.remove();
                match (if goes_on { Some(Fault::Closed) } else { result.as_ref().err().map(Fault::from) }, receipt) {
                    (None, Receipt::WithOthers) => self.transfers.receipts.push((connection, send)),
                    (fault, _) => self.tell(connection, &Control::Finish { send, fault }),
                }
            }
        }
        self.reach(connection, goal, length, result);
    }
}
