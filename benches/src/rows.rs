//! What is compared, and the ratio that Laneway aims for.

use clap::ValueEnum;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const TRANSPORTS: [&str; 2] = ["mm", "tcp"];
const OTHER_TESTS: [&str; 7] = ["am_lat", "am_bw", "stream_lat", "stream_bw", "put_lat", "put_bw", "get"];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Set {
    /// Tagged messages at the sizes that have a target of their own
    Headline,
    /// Every other test that has a counterpart in UCX, and threads and sleep
    Operations,
    /// Tagged messages from 8 B to 16 MiB
    Sweep,
    /// The other tests from 8 B to 16 MiB
    SweepOperations,
    /// The same ucx_perftest and OSU binaries on Laneway's libucp and on UCX's, at the sizes that have a target
    Libucp,
    /// The same, for every other test of ucx_perftest
    LibucpOperations,
    /// Tagged messages from device to device, with both processes on one GPU
    Gpu,
    /// Instructions to match a message in a long queue against a short one. It needs valgrind, and not UCX
    Matching,
    /// Allreduce beside Open MPI 5's own and UCC's
    Allreduce,
}

/// How a row departs from both sides' defaults.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Plain,
    /// UCX sends large messages by `put_zcopy`.
    Tuned,
    /// UCX's active-message handler copies the payload out.
    Copy,
    /// Two threads a side.
    Threads,
    Sleep,
    /// Both buffers are on GPU 0. With `mm` or `tcp`, they are staged through the host.
    Cuda,
}

#[derive(Clone, Copy)]
pub struct Row {
    /// `mm`, `tcp`, or `all` to leave the choice to each library.
    pub transport: &'static str,
    pub test: &'static str,
    pub size: u64,
    pub variant: Variant,
    /// Laneway's side runs UCX's client too, through `laneway run`.
    pub is_same_binary: bool,
    /// Laneway's figure over UCX's: the most for a latency, and otherwise the least.
    pub target: f64,
}

impl Row {
    fn new(transport: &'static str, test: &'static str, size: u64, target: f64) -> Row {
        Row { transport, test, size, variant: Variant::Plain, is_same_binary: false, target }
    }

    fn with(self, variant: Variant) -> Row {
        Row { variant, ..self }
    }

    pub fn name(&self) -> String {
        let units = [(MIB, "MiB"), (KIB, "KiB")];
        let (scale, unit) = units.into_iter().find(|(scale, _)| self.size.is_multiple_of(*scale)).unwrap_or((1, "B"));
        let variant = match self.variant {
            Variant::Plain => "",
            Variant::Tuned => " ucx-tuned",
            Variant::Copy => " ucx-copies",
            Variant::Threads => " threads",
            Variant::Sleep => " sleep",
            Variant::Cuda => " cuda",
        };
        let library = if self.is_same_binary { "libucp " } else { "" };
        format!("{library}{} {} {}{unit}{variant}", self.transport, self.test, self.size / scale)
    }

    pub fn is_latency(&self) -> bool {
        self.test.contains("_lat")
    }

    pub fn is_osu(&self) -> bool {
        self.test.starts_with("osu_")
    }

    /// A list of transports, with what both libraries call their plugin for staging if the row needs that.
    pub fn with_staging(&self, transport: &str) -> String {
        if self.variant == Variant::Cuda && transport != "all" {
            format!("{transport},cuda_copy")
        } else {
            transport.into()
        }
    }

    pub fn threads(&self) -> usize {
        if self.variant == Variant::Threads { 2 } else { 1 }
    }

    pub fn is_met_by(&self, ratio: f64) -> bool {
        if self.is_latency() { ratio <= self.target } else { ratio >= self.target }
    }
}

impl Set {
    pub fn rows(self, sizes: &[u64]) -> Vec<Row> {
        let usual: Vec<_> = (3..=23).step_by(2).chain([24]).map(|power| 1 << power).collect();
        let sizes = if sizes.is_empty() { &usual } else { sizes };
        match self {
            Set::Headline => headline(),
            Set::Operations => operations(),
            Set::Sweep => level(&["tag_lat", "tag_bw"], sizes),
            Set::SweepOperations => level(&OTHER_TESTS, sizes),
            Set::Libucp => same_binary(libucp()),
            Set::LibucpOperations => same_binary(libucp_operations()),
            Set::Gpu => gpu(),
            Set::Matching | Set::Allreduce => Vec::new(),
        }
    }
}

fn headline() -> Vec<Row> {
    vec![
        Row::new("mm", "tag_lat", 8, 0.9),
        Row::new("mm", "tag_bw", 8, 2.5),
        Row::new("mm", "tag_bw", 64 * KIB, 1.5),
        Row::new("mm", "tag_bw", MIB, 1.7),
        Row::new("mm", "tag_bw", 16 * MIB, 1.7),
        Row::new("tcp", "tag_lat", 8, 0.95),
        Row::new("tcp", "tag_bw", 8, 10.0),
        Row::new("tcp", "tag_bw", MIB, 2.5),
        Row::new("tcp", "tag_bw", MIB, 1.0).with(Variant::Tuned),
        Row::new("all", "tag_lat", 8, 0.9),
        Row::new("all", "tag_bw", 8, 2.5),
    ]
}

fn gpu() -> Vec<Row> {
    let rows = [
        Row::new("all", "tag_lat", 8, 0.1),
        Row::new("all", "tag_lat", MIB, 0.1),
        Row::new("all", "tag_bw", 8, 5.0),
        Row::new("all", "tag_bw", 64 * KIB, 10.0),
        Row::new("all", "tag_bw", 64 * MIB, 1.0),
        Row::new("mm", "tag_bw", 64 * MIB, 1.0),
        Row::new("tcp", "tag_bw", MIB, 1.0),
    ];
    rows.map(|row| row.with(Variant::Cuda)).into()
}

fn operations() -> Vec<Row> {
    let mut rows = Vec::new();
    for mut row in level(&OTHER_TESTS, &[8, MIB]) {
        row.target = match (row.transport, row.test, row.size) {
            ("mm", "am_bw" | "stream_bw", 8) => 2.5,
            (_, "put_bw", 8) => 2.0,
            _ => 1.0,
        };
        rows.push(row);
        // The option changes nothing for a payload that UCX fetches by rendezvous.
        if row.test.starts_with("am_") && row.size == 8 {
            rows.push(row.with(Variant::Copy));
        }
    }
    rows.extend(level(&["am_bw"], &[4 * KIB]).into_iter().flat_map(|row| [row, row.with(Variant::Copy)]));
    rows.extend(level(&["fadd"], &[8]));
    rows.extend(level(&["tag_bw"], &[8]).into_iter().map(|row| row.with(Variant::Threads)));
    rows.extend(level(&["tag_lat", "tag_bw"], &[8]).into_iter().map(|row| row.with(Variant::Sleep)));
    rows
}

fn same_binary(rows: Vec<Row>) -> Vec<Row> {
    rows.into_iter().map(|row| Row { is_same_binary: true, ..row }).collect()
}

fn libucp() -> Vec<Row> {
    let rows = |(transport, rate, bandwidth)| {
        let rows = [("tag_lat", 8, 1.0), ("tag_bw", 8, rate), ("tag_bw", MIB, bandwidth)];
        let rows = rows.into_iter().chain([("osu_latency", 8, 1.0), ("osu_bw", MIB, 1.5)]);
        rows.map(move |(test, size, target)| Row::new(transport, test, size, target))
    };
    [("mm", 2.0, 1.7), ("tcp", 8.0, 2.5)].into_iter().flat_map(rows).collect()
}

fn libucp_operations() -> Vec<Row> {
    let sized = [&["tag_sync_lat", "tag_sync_bw"][..], &OTHER_TESTS].concat();
    [level(&["tag_lat"], &[MIB]), level(&sized, &[8, MIB]), level(&["add", "fadd", "swap", "cswap"], &[8])].concat()
}

/// Rows on both transports, at which Laneway is to be no slower.
fn level(tests: &[&'static str], sizes: &[u64]) -> Vec<Row> {
    let pairs = TRANSPORTS.into_iter().flat_map(|transport| tests.iter().map(move |&test| (transport, test)));
    pairs.flat_map(|(transport, test)| sizes.iter().map(move |&size| Row::new(transport, test, size, 1.0))).collect()
}

/// Whether a name passes any of the filters, or there are none.
pub fn passes(name: &str, filters: &[String]) -> bool {
    let has = |start: &str| name.split(' ').any(|word| word.starts_with(start));
    filters.is_empty() || filters.iter().any(|filter| filter.split([' ', ',']).all(has))
}
