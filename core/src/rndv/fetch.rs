//! A fetch's life: a payload on its way into the receiver's buffer.

use laneway_plugin_api::Class;

use super::Transfers;
use super::schedule::Schedule;
use crate::key::{CallKey, EndpointKey, FetchKey, LinkKey, RequestKey};
use crate::memory::Data;
use crate::planner::{Buffer, Wish};
use crate::request::State;
use crate::wire::{Control, Fault, Kind};
use crate::{Error, Result};

pub(crate) enum Source {
    /// The peer's send with this id.
    Peer(u64),
    /// An eager payload, for a buffer that the CPU cannot write.
    Held(Vec<u8>),
}

/// `length` bytes, from offset `from` of a payload to offset `at` of a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub from: usize,
    pub sink: Data,
    pub at: usize,
    pub length: usize,
}

pub(super) struct Fetch {
    pub endpoint: EndpointKey,
    pub source: Source,
    pub from: usize,
    pub sink: Data,
    pub at: usize,
    pub length: usize,
    pub buffers: (Buffer, Buffer),
    pub wish: Option<Wish>,
    /// Its message's, if that is a rendezvous.
    pub kind: Kind,
    pub request: RequestKey,
    /// It is a stream's, so its sender goes on waiting if it is cancelled, or stops short of the payload's end.
    is_resumable: bool,
    is_short: bool,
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
}

impl Transfers {
    pub fn start_fetch(
        &mut self,
        endpoint: EndpointKey,
        source: Source,
        part: Part,
        request: RequestKey,
        is_resumable: bool,
    ) {
        let (Part { from, sink, at, length }, send) =
            (part, if let Source::Peer(send) = source { Some(send) } else { None });
        if let Some(activity) = self.endpoints.activity(endpoint) {
            activity.transfers += 1;
            activity.fetches += usize::from(send.is_some());
        }
        let remote = self.peers.get_mut(endpoint).zip(send).and_then(|(peer, send)| peer.sends.get_mut(&send));
        let (buffer, whole) = remote.as_ref().map_or((Buffer::HOST, from + length), |it| (it.buffer, it.length));
        let (buffers, is_short) = ((buffer, self.endpoints.transport.classes.buffer(&sink)), from + length < whole);
        let kind = remote.as_ref().map_or(Kind::TAGGED, |it| it.kind);
        // The sender has timed its route into plain host memory.
        let wish = remote.as_ref().and_then(|it| it.wish).filter(|_| buffers.1 == Buffer::HOST);
        let fetch = |_| Fetch {
            endpoint,
            source,
            from,
            sink,
            at,
            length,
            buffers,
            wish,
            kind,
            request,
            is_resumable,
            is_short,
            early: None,
            schedule: None,
        };
        let key = self.fetches.insert_with_key(endpoint, fetch);
        self.requests.set_state(request, State::Fetching(key));
        match remote {
            Some(remote) => {
                if let Some(why) = remote.withdrawn.as_deref().cloned() {
                    return self.conclude_fetch(key, Err(why), false);
                }
                remote.fetch = key;
                let offer = remote.offer.take().filter(|_| length == whole && length > 0);
                if offer.is_some_and(|(link, ticket)| self.fetch_early(key, link, &ticket)) {
                    return;
                }
            }
            None if send.is_some() => {
                return self.conclude_fetch(key, Err(self.endpoints.why_payload_is_gone(endpoint)), false);
            }
            None => {}
        }
        self.fetches[key].schedule().miss(0..length);
        self.schedule(key);
    }

    /// An endpoint's fetches from its peer.
    pub(super) fn fetches_of(&self, key: EndpointKey) -> Vec<FetchKey> {
        self.fetches.of(key).into_iter().filter(|&it| matches!(self.fetches[it].source, Source::Peer(_))).collect()
    }

    /// An eager message's sender has been told of success, so a held payload is unloaded all the same.
    pub fn cancel_fetch(&mut self, key: FetchKey, why: Error) {
        if self.fetches.get(key).is_some_and(|fetch| matches!(fetch.source, Source::Peer(_))) {
            self.abort_fetch(key, why);
        }
    }

    /// Gives a fetch up. It ends once nothing can write to its buffer, and succeeds after all if it is whole by then.
    pub(super) fn abort_fetch(&mut self, key: FetchKey, why: Error) {
        let Some(fetch) = self.fetches.get_mut(key) else { return };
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

    /// Ends a fetch whose buffer is quiet. Its sender hears of that, unless more may be taken of the payload.
    pub(super) fn conclude_fetch(&mut self, key: FetchKey, result: Result<()>, may_batch_ats: bool) {
        let Some(Fetch { endpoint, source, request, is_resumable, is_short, .. }) = self.fetches.remove(key) else {
            return;
        };
        if let Some(activity) = self.endpoints.activity(endpoint) {
            activity.transfers -= 1;
            activity.fetches -= usize::from(matches!(source, Source::Peer(_)));
        }
        let is_partial =
            result.as_ref().map_or_else(|error| matches!(error, Error::Cancelled | Error::TimedOut), |()| is_short);
        if let Source::Peer(send) = source
            && !(is_resumable && is_partial)
            && self.take_remote_send(endpoint, send)
        {
            match result.as_ref().err().map(Fault::from) {
                None if may_batch_ats => self.endpoints.acknowledge_fetch(endpoint, send),
                fault => self.endpoints.send_control(endpoint, &Control::Ats { send, fault }),
            }
        }
        self.requests.finish_receive(request, result);
    }
}
