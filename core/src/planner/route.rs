//! Routes: their limits, their costs, and how they cut a transfer into pieces.

use laneway_plugin_api::{Capability, Operation};
use smallvec::SmallVec;

use super::{Lane, Stage, Wish};

/// The longest payload of one packet.
pub(crate) const MAX_PAYLOAD: u64 = u32::MAX as u64;

/// A piece sent as frames holds this many, so that other traffic on its link gets a turn.
const FRAMES_PER_PIECE: u64 = 64;

/// A lookup that finds its registration.
const HIT_NS: f64 = 300.0;

/// What one link carries of a bandwidth that takes two.
const ONE_OF_TWO: f64 = 0.75;

/// `fixed + bytes * per_byte` nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cost {
    pub fixed: f64,
    pub per_byte: f64,
}

impl Cost {
    pub fn at(self, bytes: u64) -> f64 {
        self.fixed + bytes as f64 * self.per_byte
    }
}

/// One hop's limits and cost, for one piece.
#[derive(Clone, Copy, Debug)]
pub(super) struct Leg {
    pub min: u64,
    pub max: u64,
    pub preferred: u64,
    pub alignment: u64,
    pub cost: Cost,
    /// The part of the fixed cost that pieces cannot overlap.
    pub overhead: f64,
    /// The part that is for the way between the device and the memory.
    pub distance: f64,
    pub takes_two_links: bool,
    /// The longest transfer whose registration is kept, and what each byte of a longer one costs more.
    pub cached: u64,
    pub miss_per_byte: f64,
}

impl Leg {
    /// One end of a lane, where the registrations of up to `cached` bytes are kept, with its `reach` to the memory.
    pub fn at_end(it: &Capability, peers: usize, cached: u64, reach: Option<&Capability>) -> Leg {
        let mut it = *it;
        it.bandwidth_gbs = reach.map_or(it.bandwidth_gbs, |reach| reach.bandwidth_gbs.min(it.bandwidth_gbs));
        let takes_two_links = it.flags & Capability::TWO_LINKS != 0;
        it.bandwidth_gbs *= if takes_two_links { ONE_OF_TWO } else { 1.0 };
        let mut leg = Leg::of(&it, peers);
        if it.flags & Capability::REGISTERED != 0 && cached > 0 {
            let miss_per_byte = it.registration_ns_per_byte + it.registration_ns / leg.preferred as f64;
            let hit =
                Capability { registration_ns: it.registration_ns.min(HIT_NS), registration_ns_per_byte: 0.0, ..it };
            leg = Leg { cached, miss_per_byte, ..Leg::of(&hit, peers) };
        }
        Leg { distance: reach.map_or(0.0, |reach| reach.latency_ns), takes_two_links, ..leg }
    }

    pub fn of(it: &Capability, peers: usize) -> Leg {
        let registers = f64::from(it.flags & Capability::REGISTERED);
        let overhead = it.overhead_ns + registers * it.registration_ns;
        let leg = Leg {
            min: it.min_size,
            max: it.max_size,
            preferred: if it.piece_size == 0 { it.max_size } else { it.piece_size.min(it.max_size) },
            alignment: it.alignment.into(),
            overhead,
            distance: 0.0,
            takes_two_links: false,
            cached: u64::MAX,
            miss_per_byte: 0.0,
            cost: Cost {
                fixed: it.latency_ns + overhead + it.per_peer_ns * peers as f64,
                per_byte: it.bandwidth_gbs.recip() + registers * it.registration_ns_per_byte,
            },
        };
        match it.operation {
            // A packet of any length goes as a run of frames.
            Operation::FRAMES => Leg {
                min: 0,
                max: MAX_PAYLOAD,
                preferred: leg.preferred.saturating_mul(FRAMES_PER_PIECE).min(MAX_PAYLOAD),
                alignment: 1,
                cost: Cost { per_byte: leg.cost.per_byte + overhead / leg.preferred as f64, ..leg.cost },
                ..leg
            },
            Operation::BULK => leg.at_most(MAX_PAYLOAD),
            _ => leg,
        }
    }

    pub fn at_most(self, max: u64) -> Leg {
        Leg { max: self.max.min(max), preferred: self.preferred.min(max), ..self }
    }

    /// The limits of both, and the worse of their costs.
    pub fn meet(self, other: Leg) -> Leg {
        Leg {
            min: self.min.max(other.min),
            max: self.max.min(other.max),
            preferred: self.preferred.min(other.preferred),
            alignment: self.alignment.max(other.alignment),
            overhead: self.overhead.max(other.overhead),
            distance: self.distance.max(other.distance),
            takes_two_links: self.takes_two_links || other.takes_two_links,
            cached: self.cached.min(other.cached),
            miss_per_byte: self.miss_per_byte.max(other.miss_per_byte),
            cost: Cost {
                fixed: self.cost.fixed.max(other.cost.fixed),
                per_byte: self.cost.per_byte.max(other.cost.per_byte),
            },
        }
    }

    /// The lane between two ends.
    pub fn between(ours: Leg, theirs: Leg) -> Leg {
        let (leg, distance) = (ours.meet(theirs), ours.distance + theirs.distance);
        Leg { distance, cost: Cost { fixed: leg.cost.fixed + distance, ..leg.cost }, ..leg }
    }

    /// The least piece that leaves the next one aligned.
    fn least_piece(&self) -> Option<u64> {
        self.min.max(1).checked_next_multiple_of(self.alignment)
    }

    /// A piece size with which any length from `min` up can be cut so that no piece, the last included, is too short.
    pub fn piece(&self) -> Option<u64> {
        let needed = self.least_piece()?.checked_mul(2)?;
        let piece = self.preferred.max(needed);
        (piece <= self.max).then(|| piece - piece % self.alignment)
    }
}

/// One of the lanes that share a transfer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rail {
    pub lane: Lane,
    /// It is a second link on the lane of the rail before it.
    pub is_twin: bool,
    /// Its part of the bandwidth.
    pub share: f64,
}

/// A path of one to three hops, for the sizes `first..=last`.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    /// The payload follows the header, unasked.
    pub eager: bool,
    pub stage_out: Option<Stage>,
    pub operation: Operation,
    /// Empty if the payload is at the receiver already.
    pub rails: SmallVec<[Rail; 1]>,
    pub stage_in: Option<Stage>,
    pub first: u64,
    pub last: u64,
    /// The limits that every piece keeps.
    pub min_piece: u64,
    pub max_piece: u64,
    pub alignment: u64,
    pub cost: Cost,
}

impl Route {
    /// The lane, if a payload goes as one offer between the users' own buffers, which can ride in its RTS.
    #[inline]
    pub fn lane_of_whole_offer(&self) -> Option<Lane> {
        let (None, [rail], None) = (self.stage_out, &self.rails[..], self.stage_in) else { return None };
        (self.operation == Operation::OFFER && self.last <= self.max_piece).then_some(rail.lane)
    }

    /// What tells it from the other routes between two host buffers.
    #[inline]
    pub fn wish(&self) -> Option<Wish> {
        self.rails.first().map(|rail| (rail.lane, self.operation))
    }

    /// The length of the next piece of `remaining` bytes: near `wanted`, and such that the rest can be cut too.
    pub fn cut(&self, remaining: u64, wanted: u64) -> u64 {
        let aligned = |length: u64| length - length % self.alignment;
        let least = self.min_piece.max(1).checked_next_multiple_of(self.alignment).unwrap_or(u64::MAX);
        let length = aligned(wanted.min(self.max_piece)).max(least);
        if remaining.saturating_sub(length) >= self.min_piece.max(1)
            && (remaining > self.max_piece || self.rails.len() > 1)
        {
            length
        } else if remaining <= self.max_piece {
            remaining
        } else {
            aligned(remaining - self.min_piece)
        }
    }
}

/// The hops of a route, before they are priced.
#[derive(Clone)]
pub(super) struct Path {
    pub stage_out: Option<(Stage, Leg)>,
    pub operation: Operation,
    pub lanes: SmallVec<[(Lane, Leg); 1]>,
    pub stage_in: Option<(Stage, Leg)>,
}

impl Path {
    /// The same with two links on each lane that takes them, if any does.
    pub fn doubled(&self) -> Option<Path> {
        let links = |&(lane, leg): &(Lane, Leg)| {
            let half = Leg { cost: Cost { per_byte: leg.cost.per_byte * ONE_OF_TWO * 2.0, ..leg.cost }, ..leg };
            if leg.takes_two_links { std::iter::repeat_n((lane, half), 2) } else { std::iter::repeat_n((lane, leg), 1) }
        };
        let lanes: SmallVec<_> = self.lanes.iter().flat_map(links).collect();
        (lanes.len() > self.lanes.len()).then(|| Path { lanes, ..self.clone() })
    }

    /// A route for the sizes whose registrations are kept, and a dearer one for the rest.
    pub fn by_caching(&self, route: Route) -> impl Iterator<Item = Route> + use<> {
        let (cached, miss) = self.crossing().map_or((u64::MAX, 0.0), |leg| (leg.cached, leg.miss_per_byte));
        let cost = Cost { per_byte: route.cost.per_byte + miss, ..route.cost };
        let dearer = (cached < route.last).then(|| Route { first: route.first.max(cached + 1), cost, ..route.clone() });
        (route.first <= cached).then(|| Route { last: route.last.min(cached), ..route }).into_iter().chain(dearer)
    }

    /// The lanes as one hop: rails add up.
    fn crossing(&self) -> Option<Leg> {
        let all = self.lanes.iter().map(|&(_, leg)| leg).reduce(Leg::meet)?;
        let bandwidth: f64 = self.lanes.iter().map(|(_, leg)| leg.cost.per_byte.recip()).sum();
        let fixed = all.cost.fixed + all.overhead * (self.lanes.len() - 1) as f64;
        Some(Leg { cost: Cost { fixed, per_byte: bandwidth.recip() }, ..all })
    }

    fn legs(&self) -> SmallVec<[Leg; 3]> {
        [self.stage_out.map(|(_, leg)| leg), self.crossing(), self.stage_in.map(|(_, leg)| leg)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// The path as one piece, in which the hops run one after the other.
    pub fn whole(&self, eager: bool) -> Option<Route> {
        let legs = self.legs();
        let limits = legs.iter().copied().reduce(Leg::meet)?;
        let bandwidth = self.crossing().map_or(1.0, |leg| leg.cost.per_byte.recip());
        let max_piece = if eager { limits.max } else { limits.piece().unwrap_or(limits.max) };
        let rails = self.lanes.len().max(1) as u64;
        if rails > 1 && limits.piece().is_none() {
            return None;
        }
        let route = Route {
            eager,
            stage_out: self.stage_out.map(|(stage, _)| stage),
            operation: self.operation,
            rails: (self.lanes.iter().enumerate())
                .map(|(at, &(lane, leg))| {
                    let is_twin = at > 0 && self.lanes[at - 1].0 == lane;
                    Rail { lane, is_twin, share: leg.cost.per_byte.recip() / bandwidth }
                })
                .collect(),
            stage_in: self.stage_in.map(|(stage, _)| stage),
            first: limits.min.saturating_mul(rails),
            last: max_piece.saturating_mul(rails),
            min_piece: limits.min,
            max_piece,
            alignment: limits.alignment,
            cost: Cost {
                fixed: legs.iter().map(|leg| leg.cost.fixed).sum(),
                per_byte: legs.iter().map(|leg| leg.cost.per_byte).sum(),
            },
        };
        (route.first <= route.last).then_some(route)
    }

    /// The path for what is longer than `whole` takes: a pipeline, which fills once and then runs at its slowest hop.
    pub fn pipelined(&self, whole: &Route) -> Option<Route> {
        let legs = self.legs();
        let piece = legs.iter().copied().reduce(Leg::meet)?.piece()?;
        let slowest = legs.iter().map(|leg| leg.cost.per_byte).fold(0.0, f64::max);
        let per_byte = legs.iter().map(|leg| leg.cost.per_byte + leg.overhead / piece as f64).fold(0.0, f64::max);
        let fixed = whole.cost.fixed + whole.last as f64 * (whole.cost.per_byte - slowest);
        Some(Route {
            first: whole.last.checked_add(1)?,
            last: u64::MAX,
            cost: Cost { fixed, per_byte },
            ..whole.clone()
        })
    }
}
