//! Speed-ups by size, as pictures. They are ratios, since each of those is from runs made together.

use laneway_config::forms::exact_size;
use laneway_measure::plot::{Axis, Curve, INK, Panel, Pen, Picture};

use super::tables::{by_row, fastest_peer};
use crate::pairs::extremes;
use crate::records::Record;
use crate::rows::{Contender, KIB, MIB};

pub const TITLE: &str = "How many times faster Laneway is, by message size";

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

impl Series {
    fn pen(&self) -> Pen {
        Pen { colour: self.colour, width: 2, dashes: self.dashes }
    }
}

fn draw(records: &[&Record], series: &[Series], columns: usize, panel_height: f64, ticks: &[u64]) -> String {
    let panels = PANELS.map(|(transport, test, title)| {
        let own: Vec<_> = records.iter().copied().filter(|it| it.transport == transport && it.test == test).collect();
        panel(title, &own, series, ticks)
    });
    let legend = series.iter().map(|it| (it.pen(), it.label.into())).collect();
    Picture { title: TITLE.into(), lead: "than", legend, panels: panels.into(), columns, panel_height }.svg()
}

/// Both axes are logarithmic, and the losses are shaded.
fn panel(title: &str, records: &[&Record], series: &[Series], ticks: &[u64]) -> Panel {
    let curve = |it: &Series| Curve { pen: it.pen(), points: points(records, it), has_dots: true, name: None };
    let curves: Vec<_> = series.iter().rev().map(curve).collect();
    let all = || curves.iter().flat_map(|it| &it.points);
    let ends = extremes(&all().map(|it| it.0).chain(ticks.iter().map(|&it| log(it))).collect::<Vec<_>>());
    let x = Axis { ends, ticks: ticks.iter().map(|&size| (log(size), exact_size(size))).collect() };

    let [low, high] = extremes(&all().map(|it| it.1).chain([-1.0, 1.0]).collect::<Vec<_>>());
    let (low, high) = (low.floor(), high.ceil());
    let tick = |power: i32| {
        let factor = 2_f64.powi(power.abs());
        (power.into(), if power < 0 { format!("1/{factor}") } else { format!("{factor}×") })
    };
    let y = Axis { ends: [low, high], ticks: (low as i32..=high as i32).map(tick).collect() };
    Panel { title: title.into(), x, y, level: Some(0.0), marks: Vec::new(), curves }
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
