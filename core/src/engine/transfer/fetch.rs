//! A payload on its way into the receiver's buffer: routing it, and cutting it into pieces.

use std::ops::Range;
use std::sync::Arc;

use laneway_plugin_api::Operation;
use slotmap::Key;
use smallvec::{SmallVec, smallvec};

use super::Stalled;
use super::fetch_piece::FetchPiece;
use super::hops::Staged;
use crate::engine::operations::Goal;
use crate::engine::requests::State;
use crate::engine::{ConnectionKey, Engine, FetchKey, FetchPieceKey, LinkKey, id_of};
use crate::memory::Data;
use crate::planner::{self, Buffer, End, Hop, Lane, Problem, Route, Strike, Struck, Table};
use crate::wire::{Bytes, Control, Fault};
use crate::{Error, Result};

/// Pieces under way on each rail: one for each of three hops, and one being asked for.
const WINDOW: usize = 4;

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
    /// It learns from its early offer, unless it loses that link first.
    WithOthers,
    /// It learns from its early offer on the control lane.
    Never,
}

pub(super) struct Fetch {
    pub connection: ConnectionKey,
    pub source: Source,
    /// Where in the source's payload, and where in the sink, the wanted bytes begin.
    pub from: usize,
    pub at: usize,
    pub sink: Data,
    pub buffers: (Buffer, Buffer),
    length: usize,
    /// It reaches the end of what will be taken of the payload.
    is_last: bool,
    goal: Goal,
    /// The early offer, if it covers exactly the wanted bytes.
    offer: Option<(u32, Bytes)>,
    pub receipt: Receipt,

    /// Ranges that no piece covers, and the table and length that give the route of the first.
    missing: SmallVec<[Range<usize>; 1]>,
    route: Option<(Arc<Table>, usize)>,
    revision: u32,
    /// Hops that have refused this transfer.
    strikes: Vec<Strike>,
    pub pieces: SmallVec<[FetchPieceKey; 4]>,
    pub error: Option<Error>,
    is_stalled: bool,
}

impl Fetch {
    pub fn miss(&mut self, range: Range<usize>) {
        self.missing.push(range);
        self.missing.sort_unstable_by_key(|range| range.start);
        self.missing.dedup_by(|next, range| (range.end == next.start).then(|| range.end = next.end).is_some());
        self.route = None;
    }

    fn query(&self) -> (planner::Goal, Buffer, Buffer) {
        let goal = if matches!(self.source, Source::Peer(_)) { planner::Goal::Fetch } else { planner::Goal::Unload };
        (goal, self.buffers.0, self.buffers.1)
    }

    pub fn strike(&mut self, hop: Hop, reason: &str) {
        self.strikes.push(Strike { what: Struck::Hop(hop), reason: reason.into() });
        self.route = None;
    }
}

impl Engine {
    /// Starts moving `length` bytes, from offset `from` of a payload to an offset of a sink.
    pub(in crate::engine) fn start_fetch(
        &mut self,
        key: ConnectionKey,
        source: Source,
        from: usize,
        (sink, at): (Data, usize),
        length: usize,
        goal: Goal,
    ) {
        let (mut buffer, mut offer, mut is_last, mut error) = (Buffer::HOST, None, true, None);
        let request = goal.request();
        let fetch = self.transfers.fetches.insert_with_key(|fetch| {
            let mut connection = self.connections.get_mut(key);
            connection.iter_mut().for_each(|connection| connection.transfers += 1);
            if let Source::Peer(send) = source {
                let end = connection.as_ref().and_then(|connection| connection.end_of_input());
                match connection.and_then(|connection| connection.announced.get_mut(&send)) {
                    Some(announced) => {
                        (announced.fetch, buffer, error) = (fetch, announced.buffer, announced.withdrawn.clone());
                        offer = announced.offer.take().filter(|_| length == announced.length);
                        is_last = from + length == announced.length || !matches!(goal, Goal::Stream(_));
                    }
                    None => {
                        error = end.or(Some(Error::PeerLost("it went away before its message was received".into())))
                    }
                }
            }
            Fetch {
                connection: key,
                source,
                from,
                at,
                sink,
                buffers: (buffer, self.classes.buffer(&sink)),
                length,
                is_last,
                goal,
                offer,
                receipt: Receipt::AtOnce,
                missing: if length > 0 { smallvec![0..length] } else { smallvec![] },
                route: None,
                revision: 0,
                strikes: Vec::new(),
                pieces: SmallVec::new(),
                error,
                is_stalled: false,
            }
        });
        request.inspect(|&request| self.requests.set_state(request, State::Fetching(fetch)));
        self.schedule(fetch);
    }

    pub(super) fn fetches_of(&self, key: ConnectionKey) -> Vec<FetchKey> {
        let all = self
            .transfers
            .fetches
            .iter()
            .filter(|(_, fetch)| fetch.connection == key && matches!(fetch.source, Source::Peer(_)));
        all.map(|(fetch, _)| fetch)
            .take(self.connections.get(key).map_or(0, |connection| connection.transfers))
            .collect()
    }

    /// A connection's lanes have changed.
    pub(in crate::engine) fn reschedule_fetches(&mut self, key: ConnectionKey) {
        self.fetches_of(key).into_iter().for_each(|fetch| self.schedule(fetch));
    }

    pub(super) fn resume_fetch(&mut self, key: FetchKey) {
        if let Some(fetch) = self.transfers.fetches.get_mut(key) {
            fetch.is_stalled = false;
        }
        self.schedule(key);
    }

    /// Starts as many pieces as there is room for, or ends the fetch if none is left.
    pub(super) fn schedule(&mut self, key: FetchKey) {
        while self.transfers.fetches.get(key).is_some_and(|fetch| fetch.error.is_none() && !fetch.missing.is_empty()) {
            match self.start_next_piece(key) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return self.abort_fetch(key, error),
            }
        }
        if self.transfers.fetches.get(key).is_some_and(|fetch| fetch.pieces.is_empty()) {
            self.conclude_fetch(key);
        }
    }

    /// The table for the first missing range, and the length to look up.
    fn current_table(&mut self, key: FetchKey) -> (Arc<Table>, usize) {
        let revision = self.plan_revision(self.transfers.fetches[key].connection);
        let fetch = &mut self.transfers.fetches[key];
        if let Some(known) = fetch.route.clone().filter(|_| fetch.revision == revision) {
            return known;
        }
        let (connection, query, strikes) = (fetch.connection, fetch.query(), std::mem::take(&mut fetch.strikes));
        let table = self.table(connection, query, &strikes);
        let fetch = &mut self.transfers.fetches[key];
        let length = fetch.missing[0].len();
        (fetch.route, fetch.revision, fetch.strikes) = (Some((table.clone(), length)), revision, strikes);
        (table, length)
    }

    /// The rail with a link that will be done soonest with what it has under way, if that one has room for more.
    fn free_rail(&mut self, key: FetchKey, route: &Route) -> Option<(Option<Lane>, LinkKey, u32, f64)> {
        let connection = self.transfers.fetches[key].connection;
        let under_way = |engine: &Engine, link| {
            let pieces =
                engine.transfers.fetches[key].pieces.iter().map(|&piece| &engine.transfers.fetch_pieces[piece]);
            pieces
                .filter(|piece| piece.link == link)
                .fold((0, 0), |(count, bytes), piece| (count + 1, bytes + piece.length()))
        };
        let mut best = route.rails.is_empty().then_some((0.0, (None, LinkKey::null(), 0, 1.0)));
        for rail in &route.rails {
            let Some((link, name)) = self.link_on(connection, rail.lane, End::Receiver) else { continue };
            let load = under_way(self, link).1 as f64 / rail.share;
            if best.is_none_or(|(least, _)| load < least) {
                best = Some((load, (Some(rail.lane), link, name, rail.share)));
            }
        }
        best.map(|(_, rail)| rail).filter(|&(_, link, ..)| under_way(self, link).0 < WINDOW)
    }

    /// Says whether anything changed, so that it is worth calling again.
    fn start_next_piece(&mut self, key: FetchKey) -> Result<bool> {
        let (table, routed) = self.current_table(key);
        let Some(route) = table.route(routed as u64) else {
            let fetch = &self.transfers.fetches[key];
            let no_route = |problem: &Problem, _: &_| problem.no_route(routed as u64);
            return Err(self.pose(fetch.connection, fetch.query(), &fetch.strikes, no_route));
        };
        let rail = self.free_rail(key, route);
        let revision = self.plan_revision(self.transfers.fetches[key].connection);
        let fetch = &mut self.transfers.fetches[key];
        // Looking for a link may have struck its lane out.
        let Some((lane, link, name, share)) = rail else { return Ok(revision != fetch.revision) };
        let missing = fetch.missing[0].clone();
        let length = match route.rails.len() {
            ..=1 if missing.len() as u64 <= route.max_piece => missing.len(),
            _ => route.cut(missing.len() as u64, (routed as f64 * share).ceil() as u64 + route.alignment) as usize,
        };

        let mut staged = None;
        if let Some(stage) = route.stage_in.filter(|_| route.operation != Operation::MAP) {
            let domain = self.ports[stage.device.into()].plugin.domain();
            match self.transfers.staging.take(domain, stage, End::Receiver, id_of(fetch.connection), length) {
                Ok(Some(block)) => staged = Some(Staged::new(block, stage)),
                Ok(None) => {
                    self.transfers
                        .stalled
                        .extend((!std::mem::replace(&mut fetch.is_stalled, true)).then_some(Stalled::Fetch(key)));
                    return Ok(false);
                }
                Err(error) => {
                    let (from, to, connection) = (stage.class, fetch.buffers.1.class, fetch.connection);
                    let hop = Hop::Copy { end: End::Receiver, device: stage.device, from, to };
                    fetch.strike(hop, &error.to_string());
                    self.warn_of_refusal(connection, hop, &error.to_string());
                    return Ok(true);
                }
            }
        }
        fetch.missing[0].start += length;
        if fetch.missing[0].is_empty() {
            fetch.missing.remove(0);
            fetch.route = None;
        }
        let is_as_offered = |(offered_on, _): &(u32, Bytes)| {
            *offered_on == name && length == fetch.length && route.operation == Operation::OFFER && route.is_unstaged()
        };
        let ticket = fetch.offer.take().filter(is_as_offered).map(|(_, ticket)| ticket);
        let piece = self.transfers.fetch_pieces.insert(FetchPiece::new(
            key,
            missing.start..missing.start + length,
            route,
            lane,
            link,
            staged,
        ));
        fetch.pieces.push(piece);
        self.start_fetch_piece(piece, name, ticket);
        Ok(true)
    }

    /// An eager message's sender has been told of success, so a held payload is unloaded all the same.
    pub(in crate::engine) fn cancel_fetch(&mut self, key: FetchKey, why: Error) {
        if self.transfers.fetches.get(key).is_some_and(|fetch| matches!(fetch.source, Source::Peer(_))) {
            self.abort_fetch(key, why);
        }
    }

    /// Gives a fetch up. It ends once nothing can write to its buffer, and succeeds after all if it is whole by then.
    pub(in crate::engine) fn abort_fetch(&mut self, key: FetchKey, why: Error) {
        let Some(fetch) = self.transfers.fetches.get_mut(key).filter(|fetch| fetch.error.is_none()) else { return };
        fetch.error = Some(why);
        for piece in fetch.pieces.clone() {
            self.stop_fetch_piece(piece);
        }
        self.schedule(key);
    }

    fn conclude_fetch(&mut self, key: FetchKey) {
        let Some(fetch) = self.transfers.fetches.remove(key) else { return };
        let result = fetch.error.filter(|_| !fetch.missing.is_empty() || fetch.length == 0).map_or(Ok(()), Err);
        if let Some(connection) = self.connections.get_mut(fetch.connection) {
            connection.transfers -= 1;
            let goes_on = match result {
                Ok(()) => !fetch.is_last,
                Err(Error::Cancelled | Error::TimedOut) => matches!(fetch.goal, Goal::Stream(_)),
                Err(_) => false,
            };
            if let Source::Peer(send) = fetch.source
                && connection.announced.get(&send).is_some_and(|it| !goes_on || it.is_discarded)
            {
                connection.announced.remove(&send);
                let fault = if goes_on { Some(Fault::Closed) } else { result.as_ref().err().map(Fault::from) };
                match fetch.receipt {
                    Receipt::Never if fault.is_none() => {}
                    Receipt::WithOthers if fault.is_none() => self.transfers.receipts.push((fetch.connection, send)),
                    _ => self.tell(fetch.connection, &Control::Finish { send, fault }),
                }
            }
        }
        self.reach(fetch.connection, fetch.goal, fetch.length, result);
    }
}
