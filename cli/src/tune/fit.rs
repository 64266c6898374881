//! From measured times to costs.
//!
//! The planner prices an operation as a straight line, and real times bend. So each line is made true where it decides
//! something: its slope is the time per byte of the largest message, the line for frames starts at the time of the
//! smallest, and each faster operation's crosses the slower ones' at the size where it was seen to overtake them.

use anyhow::{Result, ensure};
use laneway_config::Cost;
use laneway_measure::numbers::{median, rounded};

use super::lane::{Lane, Probe, Series, Way};
use super::with_costs;
use crate::explain;
use crate::perf::job::Test;

const SMALLEST: u64 = 8;
const LARGEST: u64 = 4 << 20;

/// Sizes, rising, and the nanoseconds that each took.
type Curve = Vec<(f64, f64)>;

/// `fixed + bytes * per_byte` nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Line {
    fixed: f64,
    per_byte: f64,
}

pub fn costs(lane: &Lane) -> Result<Vec<Cost>> {
    let ways: Vec<_> = lane.ways().into_iter().map(Some).collect();
    let sizes = [SMALLEST, 256].into_iter().chain((10..=LARGEST.ilog2()).map(|power| 1 << power));
    let stream = Probe { test: Test::TagBw, size: SMALLEST };
    let probes: Vec<_> = sizes.map(|size| Probe { test: Test::TagLat, size }).chain([stream]).collect();
    let series = lane.time(&ways, &probes)?;
    lane.check_steady(&series)?;

    let mut names: Vec<_> = lane.ways().into_iter().map(|way| way.operation).collect();
    names.dedup();
    let measured = names.into_iter().map(|name| (curve(&series, Test::TagLat, &name), name));
    let (curves, operations): (Vec<_>, Vec<_>) = measured.filter(|(curve, _)| !curve.is_empty()).unzip();
    ensure!(!curves.is_empty(), "no route of {} could be measured", lane.name);
    let lines = lines(&curves);
    let cost = |(operation, line): (&String, &Line)| {
        let mut cost = Cost::new(&lane.plugin, &lane.device, operation);
        let streamed = curve(&series, Test::TagBw, operation);
        set(&mut cost, streamed.first().map_or(0.0, |&(_, time)| time.min(line.fixed)), *line);
        cost
    };
    less_the_protocols(lane, operations.iter().zip(&lines).map(cost).collect(), &lines)
}

/// The least of the median times of an operation's ways, at each size.
fn curve(series: &[Series], test: Test, operation: &str) -> Curve {
    let is_its = |way: &Way| way.operation == operation;
    let kept = series.iter().filter(|it| it.probe.test == test && it.way.as_ref().is_some_and(is_its));
    least(kept.map(|it| (it.probe.size as f64, median(it.rounds.clone()))).collect())
}

fn least(mut points: Curve) -> Curve {
    points.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    points.dedup_by_key(|&mut (size, _)| size);
    points
}

/// A line for each curve. No curve is empty, and the first is that of frames.
fn lines(curves: &[Curve]) -> Vec<Line> {
    let own = |curve: &Curve| Line { fixed: curve[0].1, per_byte: curve[curve.len() - 1].1 / curve[curve.len() - 1].0 };
    let mut lines: Vec<_> = curves.iter().map(own).collect();
    let mut order: Vec<_> = (1..curves.len()).collect();
    order.sort_by(|&a, &b| lines[b].per_byte.total_cmp(&lines[a].per_byte));
    let mut placed = vec![0];
    for at in order {
        let rivals = least(placed.iter().flat_map(|&rival| curves[rival].clone()).collect());
        let envelope =
            |size: f64| placed.iter().map(|&it| lines[it].fixed + size * lines[it].per_byte).fold(f64::MAX, f64::min);
        let is_faster = lines[at].per_byte < lines[0].per_byte;
        // One that wins only at the very end must still not be chosen before it.
        let end = curves[at].last().map(|&(size, _)| size);
        let turn = overtakes(&curves[at], &rivals).or(end).filter(|_| is_faster);
        let crossing = turn.map(|size| envelope(size) - size * lines[at].per_byte);
        lines[at].fixed = crossing.unwrap_or(lines[at].fixed).max(lines[0].fixed);
        placed.push(at);
    }
    lines
}

/// The size from which switching to `later` loses least over all the sizes that both have, unless never does.
fn overtakes(later: &Curve, earlier: &Curve) -> Option<f64> {
    let gain = |&(size, time): &(f64, f64)| Some((size, (earlier.iter().find(|it| it.0 == size)?.1 / time).ln()));
    let gains: Vec<_> = later.iter().filter_map(gain).collect();
    let from = |at: usize| gains[at..].iter().map(|&(_, gain)| gain).sum::<f64>();
    let at = (0..=gains.len()).max_by(|&a, &b| from(a).total_cmp(&from(b)))?;
    let &(above, won) = gains.get(at)?;
    // Between the last size that it loses and the first that it wins.
    Some(gains[..at].last().map_or(above, |&(below, lost)| below * (above / below).powf(lost / (lost - won))))
}

/// The lines are those of whole routes. The planner adds a protocol's round trips and registrations to an operation's
/// cost, so it is asked how much, and that is taken off. Those depend on the cost of frames, hence the repeats.
fn less_the_protocols(lane: &Lane, mut costs: Vec<Cost>, lines: &[Line]) -> Result<Vec<Cost>> {
    for _ in 0..3 {
        let routes = explain::between_workers(&with_costs(&lane.settings, &costs)?)?.routes;
        for (cost, wanted) in costs.iter_mut().zip(lines) {
            let own = routes.iter().filter(|it| {
                Way::of(it, &format!("{}/{}", lane.plugin, lane.device))
                    .is_some_and(|it| it.operation == cost.operation)
            });
            let Some(priced) = own.min_by(|a, b| a.fixed_ns.total_cmp(&b.fixed_ns)) else { continue };
            let [latency, overhead, bandwidth] =
                [cost.latency_ns, cost.overhead_ns, cost.bandwidth_gbs].map(Option::unwrap_or_default);
            let fixed = (latency + overhead + wanted.fixed - priced.fixed_ns).max(0.0);
            let per_byte =
                (bandwidth.recip() + wanted.per_byte - priced.bandwidth_gbs.recip()).max(wanted.per_byte / 4.0);
            set(cost, overhead.min(fixed), Line { fixed, per_byte });
        }
    }
    Ok(costs)
}

fn set(cost: &mut Cost, overhead: f64, line: Line) {
    cost.overhead_ns = Some(overhead.round());
    cost.latency_ns = Some((line.fixed - overhead.round()).max(0.0).round());
    // Thresholds are where nearly parallel lines cross, so fewer digits would move them.
    cost.bandwidth_gbs = Some(rounded(line.per_byte.recip()));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn curve(time: impl Fn(f64) -> f64) -> Curve {
        (3..=22).map(|power| f64::from(1 << power)).map(|size| (size, time(size))).collect()
    }

    fn crossing(a: Line, b: Line) -> f64 {
        (b.fixed - a.fixed) / (a.per_byte - b.per_byte)
    }

    #[test]
    fn lines_cross_where_bent_times_do() {
        // Frames are quick while they fit a cache, so these cross at 60,000 bytes, far from where their ends suggest.
        let frames = curve(|size| 100.0 + size * if size < 1e6 { 0.1 } else { 0.4 });
        let lines = lines(&[frames, curve(|size| 3100.0 + size * 0.05)]);
        assert!((crossing(lines[0], lines[1]) / 60_000.0 - 1.0).abs() < 0.05, "{lines:?}");
        assert!((lines[0].fixed - 100.8).abs() < 1e-9 && (lines[1].per_byte - 0.05).abs() < 1e-3, "{lines:?}");
    }

    #[test]
    fn each_of_three_operations_gets_its_sizes_and_a_slow_one_none() {
        let costs = [(100.0, 1.0), (20_100.0, 0.25), (50.0, 2.0), (1100.0, 0.5)];
        let lines = lines(&costs.map(|(fixed, per_byte)| curve(|size| fixed + size * per_byte)));
        assert!((crossing(lines[0], lines[3]) / 2000.0 - 1.0).abs() < 0.05, "{lines:?}");
        assert!((crossing(lines[3], lines[1]) / 76_000.0 - 1.0).abs() < 0.05, "{lines:?}");
        assert!(lines[2].fixed >= lines[0].fixed && lines[2].per_byte > lines[0].per_byte, "{lines:?}");
    }

    #[test]
    fn one_lucky_size_moves_no_threshold() {
        let earlier = curve(|size| 100.0 + size);
        let later = curve(|size| if size == 64.0 { 150.0 } else { 8292.0 + size / 2.0 });
        assert!((overtakes(&later, &earlier).unwrap() / 16_384.0 - 1.0).abs() < 0.01);
        assert_eq!(overtakes(&curve(|size| 200.0 + size), &earlier), None);
        assert_eq!(overtakes(&earlier, &Curve::new()), None);
    }
}
