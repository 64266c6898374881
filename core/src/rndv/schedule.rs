//! Routing what is missing of a fetch, cutting it into pieces, and finding each a rail and a place to land.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use laneway_plugin_api::Operation;
use slotmap::Key;
use smallvec::SmallVec;

use super::exposure::Held;
use super::fetch::{Fetch, Source};
use super::hops::Hops;
use super::staged::Staged;
use super::window::FEWEST;
use super::{Resource, Stalled, Transfers};
use crate::endpoint::Query;
use crate::key::{EndpointKey, FetchKey, FetchPieceKey, LinkKey, id_of};
use crate::planner::{Disabled, End, Goal, Hop, Lane, Part, Problem, Route, Table};
use crate::{Error, Result, clock};

#[derive(Default)]
pub(super) struct Schedule {
    /// Ranges that no piece covers.
    missing: SmallVec<[Range<usize>; 1]>,
    /// The table and the length that give the route of the first, as of this revision of the endpoint's plans.
    pub route: Option<(Arc<Table>, usize)>,
    revision: u32,
    /// Hops that have refused this transfer.
    disabled: Vec<Disabled>,
    pub pieces: SmallVec<[FetchPieceKey; FEWEST]>,
    pub held: Held,
    /// Why it was given up.
    pub error: Option<Error>,
    is_stalled: bool,
}

impl Schedule {
    pub fn miss(&mut self, range: Range<usize>) {
        self.missing.extend((!range.is_empty()).then_some(range));
        self.missing.sort_unstable_by_key(|range| range.start);
        self.missing.dedup_by(|next, range| (range.end == next.start).then(|| range.end = next.end).is_some());
        self.route = None;
    }

    pub fn disable(&mut self, hop: Hop, reason: &str) {
        self.disabled.push(Disabled { what: Part::Hop(hop), reason: reason.into() });
        self.route = None;
    }

    /// Takes the first `length` bytes that are missing.
    fn cut(&mut self, length: usize) -> Range<usize> {
        let start = self.missing[0].start;
        self.missing[0].start += length;
        if self.missing[0].is_empty() {
            self.missing.remove(0);
            self.route = None;
        }
        start..start + length
    }
}

impl Fetch {
    pub(super) fn query(&self) -> Query {
        let goal = if matches!(self.source, Source::Peer(_)) { Goal::Fetch(self.wish) } else { Goal::Unload };
        (goal, self.buffers.0, self.buffers.1, self.kind.is_access())
    }
}

/// A rail of a route, with its link and that link's name. A payload that is here already has none of these.
struct Track {
    lane: Option<Lane>,
    link: LinkKey,
    name: u32,
    share: f64,
}

impl Transfers {
    /// An endpoint's lanes have changed.
    pub fn reschedule_fetches(&mut self, key: EndpointKey) {
        for fetch in self.fetches_of(key) {
            self.schedule(fetch);
        }
    }

    pub(super) fn resume_fetch(&mut self, key: FetchKey) {
        if let Some(fetch) = self.fetches.get_mut(key) {
            fetch.schedule().is_stalled = false;
        }
        self.schedule(key);
    }

    /// Starts as many pieces as there is room for, or ends the fetch if none is left.
    pub(super) fn schedule(&mut self, key: FetchKey) {
        while let Some(fetch) = self.fetches.get_mut(key).filter(|fetch| fetch.early.is_none()) {
            let schedule = fetch.schedule();
            if schedule.error.is_some() || schedule.missing.is_empty() {
                if schedule.pieces.is_empty() {
                    let error = schedule.error.take().filter(|_| !schedule.missing.is_empty());
                    self.conclude_fetch(key, error.map_or(Ok(()), Err), false);
                }
                return;
            }
            match self.start_next_piece(key) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return self.abort_fetch(key, error),
            }
        }
    }

    /// The table for the first missing range, and the length to look up.
    fn current_table(&mut self, key: FetchKey) -> (Arc<Table>, usize) {
        let (endpoint, query) = (self.fetches[key].endpoint, self.fetches[key].query());
        let (revision, schedule) = (self.endpoints.revision(endpoint), self.fetches[key].schedule());
        if let Some(known) = schedule.route.clone().filter(|_| schedule.revision == revision) {
            return known;
        }
        let (disabled, length) = (mem::take(&mut schedule.disabled), schedule.missing[0].len());
        let route = (self.endpoints.table(endpoint, query, &disabled), length);
        let schedule = self.fetches[key].schedule();
        (schedule.route, schedule.revision, schedule.disabled) = (Some(route.clone()), revision, disabled);
        route
    }

    /// How many pieces a fetch has on a link, and how many bytes.
    fn load_on(&self, key: FetchKey, link: LinkKey) -> (usize, usize) {
        let pieces = self.fetches[key].schedule.iter().flat_map(|schedule| &schedule.pieces);
        let on_link = pieces.map(|&piece| &self.fetch_pieces[piece]).filter(|piece| piece.link == link);
        on_link.fold((0, 0), |(count, bytes), piece| (count + 1, bytes + piece.range.len()))
    }

    /// The rail with a link that will be done soonest with what it has under way, if that one has room for more.
    fn free_track(&mut self, key: FetchKey, route: &Route) -> Option<Track> {
        let (endpoint, here) = (self.fetches[key].endpoint, LinkKey::null());
        let mut best = route.rails.is_empty().then_some((0.0, Track { lane: None, link: here, name: 0, share: 1.0 }));
        for rail in &route.rails {
            let Some((link, name)) = self.endpoints.link_for(endpoint, rail, End::Receiver) else { continue };
            let load = self.load_on(key, link).1 as f64 / rail.share;
            if best.as_ref().is_none_or(|&(least, _)| load < least) {
                best = Some((load, Track { lane: Some(rail.lane), link, name, share: rail.share }));
            }
        }
        best.map(|(_, track)| track).filter(|track| self.load_on(key, track.link).0 < self.window(key, track.link))
    }

    fn window(&self, key: FetchKey, link: LinkKey) -> usize {
        // Each piece of a packed buffer has memory of its own.
        self.windows.get(link).filter(|_| !self.fetches[key].sink.is_packed()).map_or(FEWEST, |window| window.pieces)
    }

    /// Says whether anything changed, so that it is worth calling again.
    fn start_next_piece(&mut self, key: FetchKey) -> Result<bool> {
        let ((table, routed), endpoint) = (self.current_table(key), self.fetches[key].endpoint);
        let Some(route) = table.route(routed as u64) else {
            let fetch = &mut self.fetches[key];
            let (query, disabled) = (fetch.query(), fetch.schedule().disabled.clone());
            return Err(self
                .endpoints
                .with_problem(endpoint, query, &disabled, |problem: &Problem, _| problem.no_route(routed as u64)));
        };
        let Some(track) = self.free_track(key, route) else {
            // Looking for a link may have disabled its lane.
            return Ok(self.endpoints.revision(endpoint) != self.fetches[key].schedule().revision);
        };
        let fetch = &mut self.fetches[key];
        let (hops, schedule) = (Hops::of(route, track.lane, fetch.classes()), fetch.schedule());
        let missing = schedule.missing[0].len();
        let length = match route.rails.len() {
            ..=1 if missing as u64 <= route.max_piece => missing,
            _ => route.cut(missing as u64, (routed as f64 * track.share).ceil() as u64 + route.alignment) as usize,
        };

        let may_use_heap = hops.stage_in.is_some() && hops.is_in_packet() && length <= self.heap_room;
        let long = self.windows.get_mut(track.link).filter(|window| may_use_heap && window.is_long());
        let (lands_in_heap, lacking) = match long {
            Some(window) if window.in_heap < window.pieces => (true, None),
            Some(_) => (false, Some(Resource::Window(track.link))),
            None => (false, None),
        };
        // A piece that crosses by `map` lands in a block that the sender lends.
        let take = hops.stage_in.filter(|_| hops.operation != Operation::MAP && !lands_in_heap).map(|stage| {
            let engine = self.endpoints.transport.ports[stage.device.into()].plugin.domain();
            if lacking.is_some() {
                Ok(None)
            } else {
                self.staging.take(engine, stage, End::Receiver, id_of(endpoint), length)
            }
        });
        let staged = match (take, hops.copy(End::Receiver)) {
            (Some(Ok(Some(block))), _) => Some(Staged::new(block)),
            (Some(Ok(None)), _) => {
                if !mem::replace(&mut schedule.is_stalled, true) {
                    let staging = Resource::Staging(endpoint, End::Receiver, hops.on_lane().1);
                    self.stall(Stalled::Fetch(key), lacking.unwrap_or(staging));
                }
                return Ok(false);
            }
            (Some(Err(error)), Some(hop)) => {
                schedule.disable(hop, &error.to_string());
                self.endpoints.warn_of_refusal(endpoint, hop, &error.to_string());
                return Ok(true);
            }
            _ => None,
        };
        let range = schedule.cut(length);
        let piece = self.add_fetch_piece(key, range, hops, track.link, staged);
        let (it, now) = (&mut self.fetch_pieces[piece], clock::now());
        (it.asked_at, it.is_full, it.lands_in_heap) = (now, length as u64 == route.max_piece, lands_in_heap);
        if let Some(window) = self.windows.get_mut(track.link) {
            window.in_heap += usize::from(lands_in_heap);
        }
        self.heap_room -= if lands_in_heap { length } else { 0 };
        if track.name != 0 && hops.is_in_packet() {
            self.watch_rail(track.link, now);
        }
        self.ask_for_piece(piece, track.name);
        Ok(true)
    }
}
