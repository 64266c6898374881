//! From measured times to costs.
//!
//! The planner prices an operation as a straight line, and real times bend. So each line is made true where it decides
//! something: its slope is the time per byte of the largest message, the line for frames starts at the time of the
//! smallest, and each faster operation's crosses the slower ones' at the size where it was seen to overtake them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use laneway_config::Cost;

use super::lane::{Lane, Probe, Series, Way};
use super::{median, with_costs};
use crate::explain;
use crate::perf::job::Test;

const SMALLEST: u64 = 8;
const LARGEST: u64 = 4 << 20;
/// Enough to cut the widest gap between two sizes down to a byte.
const MOST_NARROWINGS: usize = 11;
/// A turn is narrowed down until the two ways are this close on both sides of it, as the logarithm of their ratio.
const CLOSE: f64 = 0.1;

/// Sizes, rising, and the nanoseconds that each took.
type Curve = Vec<(f64, f64)>;

/// `fixed + bytes * per_byte` nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Line {
    fixed: f64,
    per_byte: f64,
}

/// Where one way overtakes another.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Turn {
    size: f64,
    /// Whether the two ways took about as long at the nearest sizes on both sides.
    is_settled: bool,
}

/// What the times so far say.
struct Fit {
    operations: Vec<String>,
    lines: Vec<Line>,
    eager_limit: Option<f64>,
    turns: Vec<Turn>,
}

pub fn costs(lane: &Lane) -> Result<Vec<Cost>> {
    let ways: Vec<_> = lane.ways().into_iter().map(Some).collect();
    let to_and_fro = |sizes: &[u64]| sizes.iter().map(|&size| Probe { test: Test::TagLat, size }).collect::<Vec<_>>();
    let mut sizes: Vec<_> = [SMALLEST, 256].into_iter().chain((10..=LARGEST.ilog2()).map(|power| 1 << power)).collect();
    let stream = Probe { test: Test::TagBw, size: SMALLEST };
    let mut series = lane.time(&ways, &[to_and_fro(&sizes), vec![stream]].concat())?;
    lane.check_steady(&series)?;
    // Times can jump, as where a message outgrows a buffer, and then only the very byte will do.
    for _ in 0..MOST_NARROWINGS {
        let finer = quarters(&sizes, &Fit::of(lane, &series)?.turns);
        if finer.is_empty() {
            break;
        }
        series.extend(lane.time(&ways, &to_and_fro(&finer))?);
        sizes.extend(finer);
    }

    let Fit { operations, lines, eager_limit, .. } = Fit::of(lane, &series)?;
    let cost = |(operation, line): (&String, &Line)| {
        let mut cost = Cost::new(&lane.plugin, &lane.device, operation);
        let streamed = curve(&series, Test::TagBw, &|way| way.operation == *operation);
        set(&mut cost, streamed.first().map_or(0.0, |&(_, time)| time.min(line.fixed)), *line);
        let can_be_eager = ways.contains(&Some(Way { is_eager: true, operation: operation.clone() }));
        cost.eager_limit = can_be_eager.then(|| eager_limit.map_or(u64::MAX, |size| size as u64));
        cost
    };
    less_the_protocols(lane, operations.iter().zip(&lines).map(cost).collect(), &lines)
}

impl Fit {
    fn of(lane: &Lane, series: &[Series]) -> Result<Fit> {
        let latency = |keep: &dyn Fn(&Way) -> bool| curve(series, Test::TagLat, keep);
        let mut names: Vec<_> = lane.ways().into_iter().map(|way| way.operation).collect();
        names.dedup();
        let measured = names.into_iter().map(|name| (latency(&|way| way.operation == name), name));
        let (curves, operations): (Vec<_>, Vec<_>) = measured.filter(|(curve, _)| !curve.is_empty()).unzip();
        let (lines, mut turns) = lines(&curves);

        // The planner takes eager to be the cheaper use of an operation, which for long messages it may not be.
        let fastest = operations.iter().zip(&lines).min_by(|a, b| a.1.per_byte.total_cmp(&b.1.per_byte));
        let (fastest, _) = fastest.with_context(|| format!("no route of {} could be measured", lane.name))?;
        let [eager, rendezvous] =
            [true, false].map(|is_eager| latency(&|way| way.operation == *fastest && way.is_eager == is_eager));
        let eager_limit = overtakes(&rendezvous, &eager);
        turns.extend(eager_limit);
        Ok(Fit { operations, lines, eager_limit: eager_limit.map(|turn| turn.size), turns })
    }
}

/// New sizes that cut in four each gap between `sizes` in which an unsettled turn lies.
fn quarters(sizes: &[u64], turns: &[Turn]) -> Vec<u64> {
    let gap = |turn: &Turn| {
        let (below, above): (Vec<u64>, Vec<u64>) = sizes.iter().partition(|&&size| (size as f64) < turn.size);
        Some((below.into_iter().max()?, above.into_iter().min()?))
    };
    let cuts = turns
        .iter()
        .filter(|turn| !turn.is_settled)
        .filter_map(gap)
        .flat_map(|(below, above)| (1..4).map(move |at| below + (above - below) * at / 4));
    cuts.filter(|size| !sizes.contains(size)).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The least of the median times of the ways that are kept, at each size.
fn curve(series: &[Series], test: Test, keep: &dyn Fn(&Way) -> bool) -> Curve {
    let kept = series.iter().filter(|it| it.probe.test == test && it.way.as_ref().is_some_and(keep));
    least(kept.map(|it| (it.probe.size as f64, median(it.rounds.clone()))).collect())
}

fn least(mut points: Curve) -> Curve {
    points.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    points.dedup_by_key(|&mut (size, _)| size);
    points
}

/// A line for each curve, and where they cross. No curve is empty, and the first is that of frames.
fn lines(curves: &[Curve]) -> (Vec<Line>, Vec<Turn>) {
    let own = |curve: &Curve| Line { fixed: curve[0].1, per_byte: curve[curve.len() - 1].1 / curve[curve.len() - 1].0 };
    let mut lines: Vec<_> = curves.iter().map(own).collect();
    let mut order: Vec<_> = (1..curves.len()).collect();
    order.sort_by(|&a, &b| lines[b].per_byte.total_cmp(&lines[a].per_byte));
    let (mut placed, mut turns) = (vec![0], Vec::new());
    for at in order {
        let rivals = least(placed.iter().flat_map(|&rival| curves[rival].clone()).collect());
        let envelope =
            |size: f64| placed.iter().map(|&it| lines[it].fixed + size * lines[it].per_byte).fold(f64::MAX, f64::min);
        let is_faster = lines[at].per_byte < lines[0].per_byte;
        // One that wins only at the very end must still not be chosen before it.
        let end = curves[at].last().map(|&(size, _)| Turn { size, is_settled: true });
        let turn = overtakes(&curves[at], &rivals).or(end).filter(|_| is_faster);
        let crossing = turn.map(|Turn { size, .. }| envelope(size) - size * lines[at].per_byte);
        lines[at].fixed = crossing.unwrap_or(lines[at].fixed).max(lines[0].fixed);
        placed.push(at);
        turns.extend(turn);
    }
    (lines, turns)
}

/// The size from which switching to `later` loses least over all the sizes that both have, unless never does.
fn overtakes(later: &Curve, earlier: &Curve) -> Option<Turn> {
    let gain = |&(size, time): &(f64, f64)| Some((size, (earlier.iter().find(|it| it.0 == size)?.1 / time).ln()));
    let gains: Vec<_> = later.iter().filter_map(gain).collect();
    let from = |at: usize| gains[at..].iter().map(|&(_, gain)| gain).sum::<f64>();
    let at = (0..=gains.len()).max_by(|&a, &b| from(a).total_cmp(&from(b)))?;
    let &(above, won) = gains.get(at)?;
    // Between the last size that it loses and the first that it wins.
    let between = |&(below, lost): &(f64, f64)| Turn {
        size: below * (above / below).powf(lost / (lost - won)),
        is_settled: won.max(-lost) < CLOSE,
    };
    Some(gains[..at].last().map_or(Turn { size: above, is_settled: true }, between))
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
    // Thresholds are where nearly parallel lines cross, so fewer digits would move them.
    let rounded = |figure: f64, digits: usize| format!("{figure:.digits$e}").parse().ok();
    cost.overhead_ns = Some(overhead.round());
    cost.latency_ns = Some((line.fixed - overhead.round()).max(0.0).round());
    cost.bandwidth_gbs = rounded(line.per_byte.recip(), 3);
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
        let (lines, _) = lines(&[frames, curve(|size| 3100.0 + size * 0.05)]);
        assert!((crossing(lines[0], lines[1]) / 60_000.0 - 1.0).abs() < 0.05, "{lines:?}");
        assert!((lines[0].fixed - 100.8).abs() < 1e-9 && (lines[1].per_byte - 0.05).abs() < 1e-3, "{lines:?}");
    }

    #[test]
    fn each_of_three_operations_gets_its_sizes_and_a_slow_one_none() {
        let costs = [(100.0, 1.0), (20_100.0, 0.25), (50.0, 2.0), (1100.0, 0.5)];
        let (lines, _) = lines(&costs.map(|(fixed, per_byte)| curve(|size| fixed + size * per_byte)));
        assert!((crossing(lines[0], lines[3]) / 2000.0 - 1.0).abs() < 0.05, "{lines:?}");
        assert!((crossing(lines[3], lines[1]) / 76_000.0 - 1.0).abs() < 0.05, "{lines:?}");
        assert!(lines[2].fixed >= lines[0].fixed && lines[2].per_byte > lines[0].per_byte, "{lines:?}");
    }

    #[test]
    fn narrowing_finds_a_jump_to_the_byte() {
        let mut sizes: Vec<u64> = (10..=22).map(|power| 1 << power).collect();
        let turn = |sizes: &[u64]| {
            let of = |time: fn(f64) -> f64| least(sizes.iter().map(|&size| (size as f64, time(size as f64))).collect());
            overtakes(&of(|size| size * 1.4), &of(|size| size * if size < 261_000.0 { 1.0 } else { 2.0 })).unwrap()
        };
        for _ in 0..MOST_NARROWINGS {
            sizes.extend(quarters(&sizes, &[turn(&sizes)]));
        }
        assert_eq!(turn(&sizes).size as u64, 260_999);
    }

    #[test]
    fn a_gentle_crossing_is_not_narrowed() {
        let turn = overtakes(&curve(|size| 1100.0 + size * 0.01), &curve(|size| 1000.0 + size * 0.02)).unwrap();
        assert_eq!((turn.size as u64 / 1000, quarters(&[8192, 16_384], &[turn])), (9, Vec::new()));
    }

    #[test]
    fn one_lucky_size_moves_no_threshold() {
        let earlier = curve(|size| 100.0 + size);
        let later = curve(|size| if size == 64.0 { 150.0 } else { 8292.0 + size / 2.0 });
        assert!((overtakes(&later, &earlier).unwrap().size / 16_384.0 - 1.0).abs() < 0.01);
        assert_eq!(overtakes(&curve(|size| 200.0 + size), &earlier), None);
        assert_eq!(overtakes(&earlier, &Curve::new()), None);
    }
}
