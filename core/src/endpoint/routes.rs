//! An endpoint's threshold tables, which alike endpoints share, and the lanes and hops that they have to route round.

use std::sync::Arc;

use laneway_plugin_api::{Class, Operation};
use smallvec::SmallVec;

use super::inspect::Fallback;
use super::measured::Ranges;
use super::{Endpoint, Endpoints, RETRIES};
use crate::error::printable;
use crate::key::{EndpointId, EndpointKey};
use crate::memory::Adapters;
use crate::planner::{Buffer, Disabled, End, Goal, Hop, Lane, Part, Problem, Route, Side, Table};
use crate::wire::Control;
use crate::{Error, Explanation, Map, Result};

/// The most sides or tables that a worker remembers, and the most tables or disabled hops of one endpoint.
pub(super) const REMEMBERED: usize = 256;

/// Which table is wanted. The last part says that it is for puts and gets.
pub(crate) type Query = (Goal, Buffer, Buffer, bool);

/// Why a lane gets another chance.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Retry {
    /// It has only lost the race for the control lane.
    LostRace,
    /// A bulk link on it was dropped before its welcome. Each such link in a row has an entry.
    Dropped,
}

#[derive(Default)]
pub(super) struct Routes {
    /// The disabled lanes, with this side as the sender.
    pub lanes: Vec<(Lane, Arc<str>)>,
    /// The disabled hops, each with the end that this side is.
    hops: Vec<(End, Disabled)>,
    retries: Vec<(Lane, Retry)>,
    tables: SmallVec<[(Query, Arc<Table>); 1]>,
    /// The trials of messages, and of puts and gets, from the first that is long.
    pub ranges: [Option<Ranges>; 2],
    /// How many messages had come, and how many bytes had gone eagerly, when a long one last found that any had come.
    pub last_heard: (u64, u64),
    /// Shorter payloads of host memory go eagerly, in one frame.
    pub one_frame_below: usize,
    /// A second link on a lane has failed, so no more are tried.
    pub lacks_twins: bool,
    pub fallbacks: Vec<Fallback>,
    /// The adapter for atomics to which a link is wanted once the endpoint is open, and whether none could be had.
    pub wanted_atomics: Option<Arc<Adapters>>,
    pub relays_atomics: bool,
    /// Counts changes, so that a transfer knows when to route again.
    revision: u32,
}

impl Routes {
    /// Says whether the lane had been disabled.
    pub fn enable(&mut self, lane: Lane) -> bool {
        let was_disabled = self.lanes.extract_if(.., |(other, _)| *other == lane).count() > 0;
        if was_disabled {
            self.revise();
        }
        was_disabled
    }

    fn revise(&mut self) {
        self.tables.clear();
        self.ranges = [None, None];
        self.revision = self.revision.wrapping_add(1);
    }

    /// An acceptor drops a link that stays silent, as one does while this side is not polling. Says whether to go on.
    pub fn retry_dropped(&mut self, lane: Lane) -> bool {
        let is_retried = self.retries.iter().filter(|&&it| it == (lane, Retry::Dropped)).count() < RETRIES.into();
        if is_retried {
            self.retries.push((lane, Retry::Dropped));
            self.enable(lane);
        }
        is_retried
    }

    pub fn forget_drops(&mut self, lane: Lane) {
        self.retries.retain(|&it| it != (lane, Retry::Dropped));
    }

    /// Says, once, that a lane was disabled only for losing the race.
    pub fn retry_loser(&mut self, lane: Lane) -> bool {
        self.retries.extract_if(.., |it| *it == (lane, Retry::LostRace)).count() > 0
    }

    fn disabled(&self, end: End) -> impl Iterator<Item = Disabled> {
        let lanes = self.lanes.iter().map(move |(lane, reason)| Disabled {
            what: Part::Lane(if end == End::Sender { *lane } else { lane.reversed() }),
            reason: reason.clone(),
        });
        lanes.chain(self.hops.iter().filter(move |(at, _)| *at == end).map(|(_, hop)| hop.clone()))
    }
}

/// A query, the address of the peer's shared side, the control lane, what is disabled, and about how many peers there are.
type TableKey = (Query, usize, Lane, Vec<Part>, usize);

#[derive(Default)]
pub(super) struct SharedTables {
    sides: Vec<Arc<Side>>,
    /// Each holds the side whose address its key has.
    tables: Map<TableKey, (Arc<Table>, Arc<Side>)>,
}

impl SharedTables {
    /// One copy for all peers that describe themselves alike.
    pub fn share(&mut self, side: Side) -> Arc<Side> {
        let known = self.sides.iter().find(|known| ***known == side).cloned();
        known.unwrap_or_else(|| {
            let side = Arc::new(side);
            self.sides.truncate(REMEMBERED - 1);
            self.sides.insert(0, side.clone());
            side
        })
    }
}

impl Endpoint {
    pub fn is_disabled(&self, lane: Lane) -> bool {
        self.routes.lanes.iter().any(|&(disabled, _)| disabled == lane)
    }
}

impl Endpoints {
    /// Calls `solve` with a table's problem, with what a transfer has disabled for its `own` part added to the endpoint's.
    pub fn with_problem<R>(
        &self,
        key: EndpointKey,
        query: Query,
        own: &[Disabled],
        solve: impl FnOnce(&Problem, &Arc<Side>) -> R,
    ) -> R {
        let ((goal, source, destination, is_access), endpoint) = (query, self.all.get(key));
        let end = goal.end();
        // Unloading involves no peer, and may outlive the endpoint.
        let peer = endpoint.and_then(|it| it.peer.side.as_ref()).unwrap_or(&self.side);
        let lane = endpoint.and_then(|it| it.lane).unwrap_or(Lane { sender: 0, receiver: 0 });
        let disabled = &endpoint.iter().flat_map(|it| it.routes.disabled(end)).chain(own.to_vec()).collect::<Vec<_>>();
        let (sender, receiver, control) =
            if end == End::Sender { (&self.side, peer, lane) } else { (peer, &self.side, lane.reversed()) };
        let policy = if is_access { &self.context.0.access_policy } else { &self.context.0.policy };
        let peers = self.all.len().next_power_of_two();
        solve(&Problem { sender, receiver, control, source, destination, goal, disabled, policy, peers }, peer)
    }

    pub fn table(&mut self, key: EndpointKey, query: Query, own: &[Disabled]) -> Arc<Table> {
        let kept = self.all.get(key).filter(|_| own.is_empty()).map(|it| &it.routes.tables);
        if let Some((_, table)) = kept.into_iter().flatten().find(|(known, _)| *known == query) {
            return table.clone();
        }
        let (shared_as, table, peer) = self.with_problem(key, query, own, |problem, peer| {
            let disabled = problem.disabled.iter().map(|it| it.what).collect();
            let key = (query, Arc::as_ptr(peer).addr(), problem.control, disabled, problem.peers);
            let table = self.tables.tables.get(&key).map_or_else(|| Arc::new(Table::plan(problem)), |it| it.0.clone());
            (key, table, peer.clone())
        });
        if self.tables.tables.len() == REMEMBERED {
            self.tables.tables.clear();
        }
        self.tables.tables.insert(shared_as, (table.clone(), peer));
        if let Some(endpoint) = self.all.get_mut(key).filter(|it| own.is_empty() && it.routes.tables.len() < REMEMBERED)
        {
            endpoint.routes.tables.push((query, table.clone()));
        }
        table
    }

    /// Looks at the route for a length, without the cost of sharing its table.
    #[inline]
    pub fn with_route<R>(
        &mut self,
        key: EndpointKey,
        query: &Query,
        length: usize,
        look: impl FnOnce(Option<&Route>) -> R,
    ) -> R {
        match self.all[key].routes.tables.iter().find(|(known, _)| known == query) {
            Some((_, table)) => look(table.route(length as u64)),
            None => look(self.table(key, *query, &[]).route(length as u64)),
        }
    }

    pub fn revision(&self, key: EndpointKey) -> u32 {
        self.all.get(key).map_or(0, |endpoint| endpoint.routes.revision)
    }

    pub(super) fn plan_short_sends(&mut self, key: EndpointKey) {
        let (table, control) =
            (self.table(key, (Goal::Send, Buffer::HOST, Buffer::HOST, false), &[]), self.all[key].control);
        let by_frames =
            |route: &Option<_>| matches!(route, Some(Route { eager: true, operation: Operation::FRAMES, .. }));
        let end = table.rows.iter().find(|(_, route)| !by_frames(route)).map_or(u64::MAX, |&(first, _)| first);
        let frame = self.transport.get(control).map_or(0, |link| self.transport.ports[link.port].frame);
        self.all[key].routes.one_frame_below = end.min(frame as u64 + 1) as usize;
        self.wake(key);
    }

    /// Fails unless the endpoint has routes. It keeps them once its peer has closed, which that may do at any time.
    pub fn check_routes(&self, id: EndpointId) -> Result<()> {
        let endpoint = self.find(id)?;
        if endpoint.is_connecting() {
            return Err(Error::invalid("the endpoint has no routes until it is connected; wait for `connected`"));
        }
        match endpoint.failure() {
            Some(error) if *error != Error::PeerClosed || endpoint.lane.is_none() => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub fn explain(&self, id: EndpointId, from: Class, to: Class) -> Result<Explanation> {
        self.check_routes(id)?;
        let mut explanation =
            self.with_problem(id.key, (Goal::Send, Buffer::of(from), Buffer::of(to), false), &[], |problem, _| {
                let is_timed = from == Class::HOST && to == Class::HOST;
                let measured = if is_timed { self.measurements(id.key, problem) } else { Vec::new() };
                Explanation { measured, ..problem.explain() }
            });
        for rejection in self.unusable_lanes(id.key) {
            if !explanation.rejected.contains(&rejection) {
                explanation.rejected.push(rejection);
            }
        }
        Ok(explanation)
    }

    pub fn route(&mut self, id: EndpointId, size: u64) -> Result<String> {
        self.check_routes(id)?;
        self.route_name(
            id.key,
            (Goal::Send, Buffer::HOST, Buffer::HOST, false),
            self.measured_route(id.key, size),
            size,
        )
    }

    /// The name of a `measured` route, or else of the table's.
    pub fn route_name(&mut self, key: EndpointKey, query: Query, measured: Option<Route>, size: u64) -> Result<String> {
        let table = self.table(key, query, &[]);
        let route = measured.as_ref().or(table.route(size));
        self.with_problem(key, query, &[], |it, _| {
            route.map(|route| it.route_name(route)).ok_or_else(|| it.no_route(size))
        })
    }

    pub fn enable_lane(&mut self, key: EndpointKey, lane: Lane) {
        self.all[key].routes.enable(lane);
    }

    /// Disables a lane, given with this side as the sender. It is logged if it `is_fallback` from what should work.
    pub fn disable_lane(&mut self, key: EndpointKey, lane: Lane, reason: &str, is_fallback: bool) {
        let Some(endpoint) = self.all.get_mut(key).filter(|it| !it.is_disabled(lane)) else { return };
        endpoint.routes.lanes.push((lane, reason.into()));
        endpoint.routes.revise();
        if is_fallback {
            self.note_fallback(key, self.lane_name(&self.all[key], lane), reason);
        }
    }

    /// The same for one that has lost the race. Its link may only have been slow, or closed by a peer that chose another.
    pub fn disable_loser(&mut self, key: EndpointKey, lane: Lane, reason: &str, is_fallback: bool) {
        self.all[key].routes.retry_loser(lane);
        self.all[key].routes.retries.push((lane, Retry::LostRace));
        self.disable_lane(key, lane, reason, is_fallback);
    }

    /// Disables, on both sides, a hop of the transfers in which this side is `end`.
    pub fn disable_hop(&mut self, key: EndpointKey, end: End, hop: Hop, reason: &str) {
        if self.note_disabled_hop(key, end, hop, reason) {
            self.send_control(key, &Control::Disabled { inbound: end == End::Receiver, hop, reason: reason.into() });
        }
    }

    pub fn on_disabled(&mut self, key: EndpointKey, is_peers_inbound: bool, hop: Hop, reason: &str) {
        let (end, peer) = if is_peers_inbound { (End::Sender, "receiver") } else { (End::Receiver, "sender") };
        self.note_disabled_hop(key, end, hop, &format!("at the {peer}: {}", printable(reason)));
    }

    /// Says whether it is new.
    fn note_disabled_hop(&mut self, key: EndpointKey, end: End, hop: Hop, reason: &str) -> bool {
        let Some(Endpoint { routes, .. }) = self.all.get_mut(key) else { return false };
        let is_new = routes.hops.len() < REMEMBERED
            && !routes.hops.iter().any(|(at, it)| (*at, it.what) == (end, Part::Hop(hop)));
        if is_new {
            routes.hops.push((end, Disabled { what: Part::Hop(hop), reason: reason.into() }));
            routes.revise();
            self.note_fallback(key, self.hop_name(key, end, hop), reason);
        }
        is_new
    }

    /// Logs, once, that a hop has turned one buffer down.
    pub fn warn_of_refusal(&mut self, key: EndpointKey, hop: Hop, reason: &str) {
        self.note_refusal(key, self.hop_name(key, End::Receiver, hop), reason);
    }

    fn hop_name(&self, key: EndpointKey, end: End, hop: Hop) -> String {
        let goal = if end == End::Sender { Goal::Send } else { Goal::Fetch(None) };
        self.with_problem(key, (goal, Buffer::HOST, Buffer::HOST, false), &[], |problem, _| {
            problem.name(Part::Hop(hop))
        })
    }
}
