//! Speed-ups by size, as SVG. There is no background, and every colour stands out from both white and black.
//!
//! They are ratios, since each of those is from runs made together. All text is this file's own.

use super::tables::{by_row, fastest_peer};
use crate::pairs::extremes;
use crate::records::Record;
use crate::rows::{Contender, KIB, MIB, show_size};

pub const TITLE: &str = "How many times faster Laneway is, by message size";
const WIDTH: f64 = 880.0;
const INK: &str = "#787f88";
const LEGEND_HEIGHT: f64 = 54.0;
/// The room left of a panel's axes, above, right and below.
const MARGINS: [f64; 4] = [42.0, 26.0, 26.0, 30.0];

const PANELS: [(&str, &str, &str); 4] = [
    ("mm", "tag_lat", "Shared memory, latency"),
    ("mm", "tag_bw", "Shared memory, throughput"),
    ("tcp", "tag_lat", "TCP, latency"),
    ("tcp", "tag_bw", "TCP, throughput"),
];

struct Series {
    label: &'static str,
    /// `None` is whichever peer is the fastest at each size.
    rival: Option<Contender>,
    colour: &'static str,
    dashes: &'static str,
}

const UCX: Series =
    Series { label: "UCX at its defaults", rival: Some(Contender::Ucx), colour: "#2f81f7", dashes: "none" };

pub fn full(records: &[&Record]) -> String {
    let series = [
        UCX,
        Series { label: "UCX at its best", rival: Some(Contender::UcxBest), colour: "#d9730d", dashes: "none" },
        Series { label: "libfabric", rival: Some(Contender::Libfabric), colour: "#26a269", dashes: "8 3" },
        Series { label: "Open MPI", rival: Some(Contender::OpenMpi), colour: "#c061cb", dashes: "8 3 2 3" },
        Series { label: "no library", rival: Some(Contender::Bare), colour: INK, dashes: "2 3" },
    ];
    draw(records, &series, 2, 250.0, &[8, 128, 2 * KIB, 32 * KIB, 512 * KIB, 16 * MIB])
}

pub fn compact(records: &[&Record]) -> String {
    let label = "the fastest of tuned UCX, libfabric and Open MPI";
    let series = [UCX, Series { label, rival: None, colour: "#d9730d", dashes: "6 2" }];
    draw(records, &series, 4, 170.0, &[8, 8 * KIB, 16 * MIB])
}

fn draw(records: &[&Record], series: &[Series], columns: usize, height: f64, ticks: &[u64]) -> String {
    let (width, whole) = (WIDTH / columns as f64, LEGEND_HEIGHT + height * (PANELS.len() / columns) as f64);
    let mut svg = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {whole}" width="{WIDTH}" role="img""#),
        format!(r#" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"><title>{TITLE}</title>"#),
        format!(r#"<text x="4" y="16" font-size="15" font-weight="bold">{TITLE}</text>"#),
        r#"<text x="4" y="39">than</text>"#.into(),
    ];
    let mut x = 44.0;
    for it in series {
        svg.push(curve(it, &[(x, 35.0), (x + 26.0, 35.0)]));
        svg.push(format!(r#"<text x="{:.0}" y="39">{}</text>"#, x + 33.0, it.label));
        x += 58.0 + 6.2 * it.label.len() as f64;
    }
    for (at, (transport, test, title)) in PANELS.into_iter().enumerate() {
        let own: Vec<_> = records.iter().copied().filter(|it| it.transport == transport && it.test == test).collect();
        let (x, y) = (width * (at % columns) as f64, LEGEND_HEIGHT + height * (at / columns) as f64);
        svg.push(format!(r#"<g transform="translate({x} {y})">"#));
        svg.push(format!(r#"<text x="{}" y="14" font-weight="bold">{title}</text>"#, MARGINS[0] - 30.0));
        svg.extend(panel(&own, series, [width, height], ticks));
        svg.push("</g>".into());
    }
    svg.join("\n") + "\n</svg>\n"
}

/// Both axes are logarithmic.
fn panel(records: &[&Record], series: &[Series], [width, height]: [f64; 2], ticks: &[u64]) -> Vec<String> {
    let curves: Vec<_> = series.iter().map(|it| points(records, it)).collect();
    let all = || curves.iter().flatten();
    let [first, last] = extremes(&all().map(|it| it.0).chain(ticks.iter().map(|&it| log(it))).collect::<Vec<_>>());
    let [low, high] = extremes(&all().map(|it| it.1).chain([-1.0, 1.0]).collect::<Vec<_>>());
    let (low, high) = (low.floor(), high.ceil());
    let [left, top, right, bottom] = [MARGINS[0], MARGINS[1], width - MARGINS[2], height - MARGINS[3]];
    let x = |size: f64| left + (right - left) * (size - first) / (last - first);
    let y = |power: f64| bottom - (bottom - top) * (power - low) / (high - low);

    let (level, across) = (y(0.0), right - left);
    let lost = format!(r#"x="{left}" y="{level:.1}" width="{across}" height="{:.1}""#, bottom - level);
    let mut parts = vec![format!(r#"<rect {lost} opacity="0.14"/>"#)];
    for power in low as i32..=high as i32 {
        let (y, opacity) = (y(power.into()), if power == 0 { 1.0 } else { 0.25 });
        parts.push(format!(r#"<path d="M{left} {y:.1}H{right}" stroke="{INK}" opacity="{opacity}"/>"#));
        let label = if power < 0 { format!("1/{}", 2_f64.powi(-power)) } else { format!("{}×", 2_f64.powi(power)) };
        parts.push(format!(r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#, left - 6.0, y + 4.0));
    }
    for &size in ticks {
        let (x, label) = (x(log(size)), show_size(size));
        parts.push(format!(r#"<path d="M{x:.1} {bottom}v5" stroke="{INK}"/>"#));
        parts.push(format!(r#"<text x="{x:.1}" y="{}" text-anchor="middle">{label}</text>"#, bottom + 19.0));
    }
    for (series, points) in series.iter().zip(&curves).rev() {
        let points: Vec<_> = points.iter().map(|&(size, power)| (x(size), y(power))).collect();
        parts.push(curve(series, &points));
        let dot =
            |(x, y): &(f64, f64)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.3" fill="{}"/>"#, series.colour);
        parts.push(points.iter().map(dot).collect());
    }
    parts
}

/// The logarithms of each size and its speed-up.
fn points(records: &[&Record], series: &Series) -> Vec<(f64, f64)> {
    let pick = |row: Vec<&Record>| {
        let record = match series.rival {
            Some(rival) => row.iter().copied().find(|it| it.rival == rival.word()),
            None => fastest_peer(&row),
        };
        record.map(|it| (log(it.size), it.speed_up.log2())).filter(|(x, y)| x.is_finite() && y.is_finite())
    };
    let mut points: Vec<_> = by_row(records).into_iter().filter_map(pick).collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    points
}

fn log(size: u64) -> f64 {
    (size as f64).log2()
}

fn curve(Series { colour, dashes, .. }: &Series, points: &[(f64, f64)]) -> String {
    let points = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ");
    format!(
        r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#
    )
}
