//! The threshold table: the lower envelope of the routes' costs.

use laneway_plugin_api::Class;

use super::{End, Goal, Problem, Route};

/// The route for each size.
#[derive(Debug)]
pub(crate) struct Table {
    /// Each row's first size, rising from zero, and its route if any serves it.
    pub rows: Vec<(u64, Option<Route>)>,
}

/// How many settings a route goes against, and whether against its sender's wish or preference. It wins over cost.
pub(super) type Objections = (usize, bool);

impl Table {
    pub fn plan(problem: &Problem) -> Table {
        Table::envelope(problem, &problem.routes(&mut |_, _| {}))
    }

    #[inline]
    pub fn route(&self, size: u64) -> Option<&Route> {
        self.rows.iter().rfind(|&&(first, _)| first <= size)?.1.as_ref()
    }

    pub(super) fn envelope(problem: &Problem, routes: &[Route]) -> Table {
        // Between two neighbouring edges, the same routes compete.
        let mut edges: Vec<u64> =
            routes.iter().flat_map(|it| [Some(it.first), it.last.checked_add(1)]).flatten().collect();
        edges.extend([0, problem.policy.prefer_eager].into_iter().chain(problem.rendezvous_threshold()));
        edges.sort_unstable();
        edges.dedup();

        let mut rows: Vec<(u64, Option<usize>)> = Vec::new();
        for (at, &first) in edges.iter().enumerate() {
            let last = edges.get(at + 1).map_or(u64::MAX, |next| next - 1);
            let able = || routes.iter().enumerate().filter(|(_, it)| (it.first..=it.last).contains(&first));
            let fewest = able().map(|(_, it)| problem.objections(it, first)).min();
            let rivals: Vec<_> = able().filter(|(_, it)| Some(problem.objections(it, first)) == fewest).collect();

            let mut size = Some(first);
            while let Some(from) = size.filter(|&size| size <= last) {
                let key = |route: &Route| (route.cost.at(from), route.cost.per_byte);
                let best = rivals.iter().copied().reduce(|best, it| if key(it.1) < key(best.1) { it } else { best });
                if rows.last().is_none_or(|row| row.1 != best.map(|(index, _)| index)) {
                    rows.push((from, best.map(|(index, _)| index)));
                }
                size = best.and_then(|(_, best)| rivals.iter().filter_map(|(_, it)| overtakes(it, best, from)).min());
            }
        }
        Table {
            rows: rows.into_iter().map(|(first, index)| (first, index.map(|index| routes[index].clone()))).collect(),
        }
    }
}

/// The first size beyond `from` at which `rival` is the cheaper.
fn overtakes(rival: &Route, best: &Route, from: u64) -> Option<u64> {
    let gain = best.cost.per_byte - rival.cost.per_byte;
    let crossing = (gain > 0.0).then(|| ((rival.cost.fixed - best.cost.fixed) / gain) as u64)?;
    // Where sizes are too large for a float to tell neighbours apart, a step of one would crawl.
    crossing.max(from.saturating_add(from >> 40)).checked_add(1)
}

impl Problem<'_> {
    pub(super) fn objections(&self, route: &Route, size: u64) -> Objections {
        let is_unwished = match self.goal {
            Goal::Fetch(wish @ Some(_)) => wish != route.wish(),
            Goal::Send => !route.eager && size < self.policy.prefer_eager && self.is_local(),
            _ => false,
        };
        (self.unmet_settings(route, size).count(), is_unwished)
    }

    /// The settings that a route goes against at this size.
    pub(super) fn unmet_settings(&self, route: &Route, size: u64) -> impl Iterator<Item = &'static str> + use<> {
        let policy = self.policy;
        let threshold = self.rendezvous_threshold().filter(|_| self.goal == Goal::Send);
        let forced = policy.route.as_ref().filter(|_| self.goal != Goal::Unload);
        let is_plugin = |name: &String| {
            route
                .rails
                .iter()
                .all(|rail| self.device(End::Sender, rail.lane.sender).is_some_and(|it| it.plugin == *name))
        };
        let stages = || [route.stage_out, route.stage_in].into_iter().flatten();
        let met = [
            ("rendezvous_threshold", threshold.is_none_or(|threshold| route.eager == (size < threshold))),
            ("route", forced.and_then(|it| it.transport.as_ref()).is_none_or(is_plugin)),
            ("route", forced.is_none_or(|it| it.admits(route.operation.name()))),
            (
                "staging_memory",
                policy
                    .staging_memory
                    .as_ref()
                    .is_none_or(|kind| stages().all(|it| it.class.kind == Class::named(kind).kind)),
            ),
        ];
        met.into_iter().filter_map(|(setting, met)| (!met).then_some(setting))
    }
}
