//! The runner-up for each long size: the one route that is worth timing against the table's.

use super::{Policy, Problem, Route, Table};

/// Shorter messages cannot afford to be counted.
pub(crate) const SHORTEST_TIMED: u64 = 16 << 10;
/// Sizes from here on are one range.
const LAST_OCTAVE: u64 = 16 << 20;
/// A route that claims to cost this many times the best is not tried.
const HOPELESS: f64 = 4.0;

/// Two routes for the sizes `first..=last`, which lie within one octave: the table's, and its runner-up.
#[derive(Clone, Debug)]
pub(crate) struct Rivals {
    pub first: u64,
    pub last: u64,
    pub routes: [Route; 2],
    /// The runner-up spares no round trip, and no cost speaks for it.
    pub is_unlikely: bool,
}

impl Problem<'_> {
    /// The ranges from `shortest` up that have a runner-up, in order. There are none if the settings force a choice.
    ///
    /// A program may send before it receives, so what the plugins' own costs send eagerly has an eager runner-up or none.
    pub fn rivals(&self, shortest: u64) -> Vec<Rivals> {
        if self.policy.route.is_some() || self.rendezvous_threshold().is_some() {
            return Vec::new();
        }
        let (sender, receiver) = (&self.sender.as_claimed(), &self.receiver.as_claimed());
        let untuned = Policy { costs: Vec::new(), prefer_eager: 0, ..self.policy.clone() };
        let claimed = Problem { sender, receiver, policy: &untuned, ..*self };
        let routes = claimed.routes(&mut |_, _| {});
        let always = Some(u64::MAX);
        let eager = Policy { rendezvous_threshold: always, local_rendezvous_threshold: always, ..untuned.clone() };
        let tables = [
            Table::plan(self),
            Table::envelope(&claimed, &routes),
            Table::plan(&Problem { policy: &eager, ..claimed }),
        ];

        let octaves = std::iter::successors(Some(shortest), |&size| (size < LAST_OCTAVE).then_some(2 * size));
        let rows = tables.iter().flat_map(|table| &table.rows).map(|&(first, _)| first);
        let ends = routes.iter().flat_map(|route| [route.first, route.last.saturating_add(1)]);
        let mut edges: Vec<u64> = octaves.chain(rows).chain(ends).filter(|&size| size >= shortest).collect();
        edges.sort_unstable();
        edges.dedup();

        let mut all: Vec<Rivals> = Vec::new();
        for (at, &first) in edges.iter().enumerate() {
            let last = edges.get(at + 1).map_or(u64::MAX, |next| next - 1);
            let [Some(guess), Some(claimed), eager] = tables.each_ref().map(|table| table.route(first)) else {
                continue;
            };
            let Some(other) = runner_up(first, guess, claimed, eager, &routes) else { continue };
            let is_new_octave = first <= LAST_OCTAVE && first.is_power_of_two();
            match all.last_mut() {
                Some(Rivals { last: end, routes: [one, two], .. })
                    if *end + 1 == first && !is_new_octave && one.is_like(guess) && two.is_like(other) =>
                {
                    *end = last
                }
                _ => {
                    let is_unlikely = !other.eager && !other.is_same_way(claimed);
                    all.push(Rivals { first, last, routes: [guess.clone(), other.clone()], is_unlikely })
                }
            }
        }
        all
    }
}

/// The first that differs from `guess`: the plugins' own choice, the best eager route, and another operation on its lane.
fn runner_up<'r>(
    size: u64,
    guess: &Route,
    claimed: &'r Route,
    eager: Option<&'r Route>,
    routes: &'r [Route],
) -> Option<&'r Route> {
    let lane = |route: &Route| route.rails.first().map(|rail| rail.lane);
    let is_other = |it: &&Route| {
        !claimed.eager && (it.first..=it.last).contains(&size) && lane(it) == lane(claimed) && !it.is_same_way(claimed)
    };
    let other = routes.iter().filter(is_other).min_by(|a, b| a.cost.at(size).total_cmp(&b.cost.at(size)));
    [Some(claimed), eager.filter(|it| it.eager), other]
        .into_iter()
        .flatten()
        .find(|it| !it.is_same_way(guess) && it.cost.at(size) <= HOPELESS * claimed.cost.at(size))
}

impl Route {
    fn is_same_way(&self, other: &Route) -> bool {
        (self.eager, self.wish()) == (other.eager, other.wish())
    }

    /// Whether a sender does the same for both.
    fn is_like(&self, other: &Route) -> bool {
        self.is_same_way(other) && self.lane_of_whole_offer() == other.lane_of_whole_offer()
    }
}
