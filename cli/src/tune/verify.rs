//! `laneway tune --verify`: how far the automatic route is from the best, one byte either side of each threshold.

use anyhow::Result;
use laneway_measure::numbers::median;
use serde::Serialize;
use serde_json::json;

use super::Options;
use super::lane::{Lane, Probe, Series};
use crate::output;
use crate::perf::job::Test;

/// Thresholds above this are left out.
const LARGEST: u64 = 64 << 20;

#[derive(Serialize)]
struct Row {
    size: u64,
    route: String,
    latency: Contest,
    stream: Contest,
}

/// The automatic route against the forced one that does best against it.
#[derive(Serialize)]
struct Contest {
    automatic_us: f64,
    best_route: String,
    /// The median over the rounds of the automatic route's time over that one's.
    ratio: f64,
}

pub fn run(lanes: &[Lane], options: &Options) -> Result<()> {
    let mut rows = Vec::new();
    for lane in lanes {
        let changes = lane.automatic.thresholds.windows(2).filter(|rows| rows[0].route != rows[1].route);
        let firsts = changes.map(|rows| rows[1].first);
        let ways: Vec<_> = [None].into_iter().chain(lane.ways().into_iter().map(Some)).collect();
        for first in firsts.filter(|&first| first <= LARGEST) {
            let sizes = first - 1..=first + 1;
            let probes = [Test::TagLat, Test::TagBw].map(|test| sizes.clone().map(move |size| Probe { test, size }));
            let series = lane.time(&ways, &probes.into_iter().flatten().collect::<Vec<_>>())?;
            rows.extend(sizes.filter_map(|size| row(&series, size)));
        }
    }
    if options.json {
        return output::json(json!({ "sizes": rows }));
    }
    let head =
        ["size", "automatic route", "latency", "best forced", "over it", "in a stream", "best forced", "over it"];
    let cells = |row: &Row| {
        let [[a, b, c], [d, e, f]] = [&row.latency, &row.stream].map(|it| {
            let words: Vec<_> = it.best_route.split(' ').collect();
            let way = format!("{} {}", words[0], words[words.len() - 1]);
            [format!("{:.2} µs", it.automatic_us), way, format!("{:+.0}%", 100.0 * (it.ratio - 1.0))]
        });
        [row.size.to_string(), row.route.clone(), a, b, c, d, e, f]
    };
    output::table(
        0,
        "><><>><>",
        &[head.map(String::from)].into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>(),
    )
}

fn row(series: &[Series], size: u64) -> Option<Row> {
    let contest = |test| {
        let alike = series.iter().filter(|it| it.probe == Probe { test, size });
        let automatic = alike.clone().find(|it| it.way.is_none())?;
        let ratio = |forced: &Series| median(automatic.rounds.iter().zip(&forced.rounds).map(|(a, b)| a / b).collect());
        let forced = alike.filter(|it| it.way.is_some()).map(|it| (ratio(it), it.route.clone()));
        let (ratio, best_route) = forced.max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some((
            automatic.route.clone(),
            Contest { automatic_us: median(automatic.rounds.clone()) / 1e3, best_route, ratio },
        ))
    };
    let ((route, latency), (_, stream)) = (contest(Test::TagLat)?, contest(Test::TagBw)?);
    Some(Row { size, route, latency, stream })
}
