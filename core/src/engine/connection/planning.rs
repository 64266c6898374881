//! A connection's threshold tables. Alike connections share them.

use std::sync::Arc;

use laneway_plugin_api::{Class, Operation};
use smallvec::SmallVec;

use super::{EndpointId, Phase};
use crate::engine::{EndpointKey, Engine};
use crate::planner::{Buffer, End, Goal, Lane, Problem, Route, Side, Strike, Struck, Table};
use crate::{Error, Explanation, Map, Result};

/// The most sides or tables that a worker remembers, and the most tables or struck hops of one connection.
pub(super) const REMEMBERED: usize = 256;

/// Which table is wanted.
pub(in crate::engine) type Query = (Goal, Buffer, Buffer);

#[derive(Default)]
pub(super) struct Plans {
    /// With this side as the sender.
    pub lanes: Vec<(Lane, Arc<str>)>,
    /// Absent for most peers, each of whose bytes counts.
    retries: Option<Box<Retries>>,
    /// Each with the end that this side is.
    pub hops: Vec<(End, Strike)>,
    tables: SmallVec<[(Query, Arc<Table>); 1]>,
    /// Shorter payloads of host memory go eagerly, in one frame.
    pub one_frame_below: usize,
    /// Counts changes, so that a transfer knows when to route again.
    pub revision: u32,
}

/// Lanes that get another chance.
#[derive(Default)]
pub(super) struct Retries {
    /// Those that were struck out only for doing badly in the race for the control lane.
    pub outrun: Vec<Lane>,
    /// A lane is here once for each of its bulk links in a row that was dropped before its welcome.
    pub dropped: Vec<Lane>,
}

impl Plans {
    pub fn retries(&mut self) -> &mut Retries {
        self.retries.get_or_insert_default()
    }

    pub fn is_struck(&self, lane: Lane) -> bool {
        self.lanes.iter().any(|&(struck, _)| struck == lane)
    }

    pub fn struck_lanes(&self) -> impl Iterator<Item = (Lane, &str)> {
        self.lanes.iter().map(|(lane, reason)| (*lane, &**reason))
    }

    /// Says whether the lane had been struck out.
    pub fn pardon(&mut self, lane: Lane) -> bool {
        let was_struck = self.is_struck(lane);
        if was_struck {
            self.lanes.retain(|&(struck, _)| struck != lane);
            self.revise();
        }
        was_struck
    }

    pub fn revise(&mut self) {
        self.tables.clear();
        self.revision = self.revision.wrapping_add(1);
    }

    fn strikes(&self, end: End) -> impl Iterator<Item = Strike> {
        let lanes = self.lanes.iter().map(move |(lane, reason)| Strike {
            what: Struck::Lane(if end == End::Sender { *lane } else { lane.reversed() }),
            reason: reason.clone(),
        });
        lanes.chain(self.hops.iter().filter(move |(at, _)| *at == end).map(|(_, strike)| strike.clone()))
    }
}

#[derive(PartialEq, Eq, Hash)]
struct TableKey {
    query: Query,
    /// The address of the peer's shared side, which the entry holds.
    peer: usize,
    control: Lane,
    strikes: Vec<Struck>,
    peers: usize,
}

#[derive(Default)]
pub(in crate::engine) struct Planning {
    sides: Vec<Arc<Side>>,
    tables: Map<TableKey, (Arc<Table>, Arc<Side>)>,
}

impl Planning {
    /// One copy for all peers that describe themselves alike.
    pub(super) fn share(&mut self, side: Side) -> Arc<Side> {
        if let Some(known) = self.sides.iter().find(|known| ***known == side) {
            return known.clone();
        }
        if self.sides.len() == REMEMBERED {
            self.sides.clear();
        }
        let side = Arc::new(side);
        self.sides.push(side.clone());
        side
    }
}

impl Engine {
    /// Poses a table's problem, with a transfer's `own` strikes added to the connection's.
    pub(in crate::engine) fn pose<R>(
        &self,
        key: EndpointKey,
        query: Query,
        own: &[Strike],
        solve: impl FnOnce(&Problem, &Arc<Side>) -> R,
    ) -> R {
        let (goal, source, destination) = query;
        let end = if goal == Goal::Send { End::Sender } else { End::Receiver };
        let connection = self.connections.get(key);
        // Unloading involves no peer, and may outlive the connection.
        let peer = connection.and_then(|it| it.peer.side.as_ref()).unwrap_or(&self.side);
        let lane = connection.and_then(|it| it.lane).unwrap_or(Lane { sender: 0, receiver: 0 });
        let strikes: Vec<_> =
            connection.iter().flat_map(|it| it.plans.strikes(end)).chain(own.iter().cloned()).collect();
        let (sender, receiver, control) =
            if end == End::Sender { (&self.side, peer, lane) } else { (peer, &self.side, lane.reversed()) };
        let (policy, peers) = (&self.context.0.policy, self.connections.len().next_power_of_two());
        solve(&Problem { sender, receiver, control, source, destination, goal, strikes: &strikes, policy, peers }, peer)
    }

    pub(in crate::engine) fn table(&mut self, key: EndpointKey, query: Query, own: &[Strike]) -> Arc<Table> {
        let kept = self.connections.get(key).filter(|_| own.is_empty()).map(|it| &it.plans.tables);
        if let Some((_, table)) = kept.into_iter().flatten().find(|(known, _)| *known == query) {
            return table.clone();
        }
        let (shared_as, table, peer) = self.pose(key, query, own, |problem, peer| {
            let strikes = problem.strikes.iter().map(|strike| strike.what).collect();
            let key = TableKey {
                query,
                peer: Arc::as_ptr(peer).addr(),
                control: problem.control,
                strikes,
                peers: problem.peers,
            };
            let table = self
                .planning
                .tables
                .get(&key)
                .map_or_else(|| Arc::new(Table::plan(problem)), |(table, _)| table.clone());
            (key, table, peer.clone())
        });
        if self.planning.tables.len() == REMEMBERED {
            self.planning.tables.clear();
        }
        self.planning.tables.insert(shared_as, (table.clone(), peer));
        if let Some(connection) =
            self.connections.get_mut(key).filter(|it| own.is_empty() && it.plans.tables.len() < REMEMBERED)
        {
            connection.plans.tables.push((query, table.clone()));
        }
        table
    }

    /// Looks at the route for a length, without the cost of sharing its table.
    #[inline]
    pub(in crate::engine) fn with_route<R>(
        &mut self,
        key: EndpointKey,
        query: &Query,
        length: usize,
        look: impl FnOnce(Option<&Route>) -> R,
    ) -> R {
        let planned;
        let table = match self.connections[key].plans.tables.iter().find(|(known, _)| known == query) {
            Some((_, table)) => table,
            None => {
                planned = self.table(key, *query, &[]);
                &planned
            }
        };
        look(table.route(length as u64))
    }

    pub(in crate::engine) fn plan_revision(&self, key: EndpointKey) -> u32 {
        self.connections.get(key).map_or(0, |connection| connection.plans.revision)
    }

    pub(super) fn plan_fast_path(&mut self, key: EndpointKey) {
        let table = self.table(key, (Goal::Send, Buffer::HOST, Buffer::HOST), &[]);
        let by_frames =
            |route: &Option<_>| matches!(route, Some(Route { eager: true, operation: Operation::FRAMES, .. }));
        let end = table.rows.iter().find(|(_, route)| !by_frames(route)).map_or(u64::MAX, |&(first, _)| first);
        let connection = &mut self.connections[key];
        connection.plans.one_frame_below = end.min(self.ports[connection.fast.port].frame as u64 + 1) as usize;
        self.gate(key);
    }

    fn planned(&mut self, id: EndpointId, from: Class, to: Class) -> Result<Query> {
        match &self.connection(id)?.phase {
            Phase::Connecting(_) => {
                Err(Error::invalid("the endpoint has no routes until it is connected; wait for `connected`"))
            }
            Phase::Failed(error) => Err(error.clone()),
            Phase::Open | Phase::Closing => Ok((Goal::Send, Buffer::of(from), Buffer::of(to))),
        }
    }

    pub fn explain(&mut self, id: EndpointId, from: Class, to: Class) -> Result<Explanation> {
        let query = self.planned(id, from, to)?;
        let mut explanation = self.pose(id.key, query, &[], |problem, _| problem.explain());
        for rejection in self.unusable_lanes(id.key) {
            if !explanation.rejected.contains(&rejection) {
                explanation.rejected.push(rejection);
            }
        }
        Ok(explanation)
    }

    pub fn route(&mut self, id: EndpointId, from: Class, to: Class, size: u64) -> Result<String> {
        let query = self.planned(id, from, to)?;
        let table = self.table(id.key, query, &[]);
        self.pose(id.key, query, &[], |problem, _| {
            table.route(size).map(|route| problem.route_name(route)).ok_or_else(|| problem.no_route(size))
        })
    }
}
