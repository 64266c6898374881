//! The rows of each set, with their targets. A target for a latency is the reciprocal of the most that its ratio may be.

use std::path::Path;

use clap::ValueEnum;

use crate::rows::Contender::{self, *};
use crate::rows::{Interface, KIB, MIB, Row, Variant};

const TRANSPORTS: [&str; 2] = ["mm", "tcp"];
const OTHER_TESTS: [&str; 7] = ["am_lat", "am_bw", "stream_lat", "stream_bw", "put_lat", "put_bw", "get"];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Set {
    /// Tagged messages beside ucx_perftest, at the sizes that have a target of their own
    Headline,
    /// Tagged messages from 8 B to 16 MiB, beside every peer and the bare machine
    Sweep,
    /// Tagged messages that are read, that rotate through 128 MiB, and that go both ways
    Realistic,
    /// Up to eight pairs of threads at once, and as many of processes
    Parallel,
    /// Every other test that has a counterpart in ucx_perftest, and sleeping
    Operations,
    /// The other tests from 8 B to 16 MiB
    SweepOperations,
    /// The same ucx_perftest and OSU binaries on Laneway's libucp and on UCX's, at the sizes that have a target
    Libucp,
    /// The same, for every other test of ucx_perftest
    LibucpOperations,
    /// Each operation through each interface, at odd sizes and windows, beside UCX. `Handle` needs four CPUs
    Interfaces,
    /// Tagged messages from device to device, with both processes on one GPU
    Gpu,
    /// Instructions to match a message in a long queue against a short one. It needs valgrind, and not UCX
    Matching,
    /// Allreduce beside Open MPI 5's own and UCC's
    Allreduce,
    /// The steps of MPI applications, through the same Open MPI on Laneway's libucp and on UCX's
    Mpi,
    /// Their collectives on Laneway's libucc, beside Open MPI's own and UCC's
    Libucc,
    /// Scattered blocks of a KV cache, through the same NIXL on Laneway's libucp and on UCX's, and through Mooncake
    Kv,
    /// Laneway's libfabric plugin on three providers, beside libfabric's own calls on each
    Providers,
}

impl Set {
    pub fn word(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// `sizes`, unless empty, replace those of a set that has the same ones for each test.
    pub fn rows(self, sizes: &[u64], cpus: usize, ranks: usize) -> Vec<Row> {
        let or = |usual: &[u64]| if sizes.is_empty() { usual.to_vec() } else { sizes.to_vec() };
        let swept = or(&(3..=23).step_by(2).chain([24]).map(|power| 1 << power).collect::<Vec<_>>());
        match self {
            Set::Headline => headline(),
            Set::Sweep => grid(&["tag_lat", "tag_bw"], &swept).map(against_all).collect(),
            Set::Realistic => realistic(&or(&[4 * KIB, 64 * KIB, MIB])),
            Set::Parallel => parallel(&or(&[8, MIB]), (cpus / 2).clamp(2, 8)),
            Set::Operations => operations(),
            Set::SweepOperations => level(&OTHER_TESTS, &swept).collect(),
            Set::Libucp => libucp().into_iter().map(on_libucp).collect(),
            Set::LibucpOperations => libucp_operations().map(on_libucp).collect(),
            Set::Interfaces => interfaces(cpus),
            Set::Gpu => gpu(),
            Set::Allreduce => or(&[8, 64 * KIB, 16 * MIB]).into_iter().map(|size| allreduce(size, ranks)).collect(),
            Set::Mpi => mpi(ranks),
            Set::Libucc => libucc(ranks),
            Set::Kv => kv(&or(&[256, 2 * KIB, 32 * KIB, 2 * MIB]), Path::new("/dev/nvidiactl").exists()),
            Set::Providers => providers(&or(&[8, MIB])),
            Set::Matching => Vec::new(),
        }
    }
}

fn grid(tests: &[&'static str], sizes: &[u64]) -> std::vec::IntoIter<Row> {
    let pairs = TRANSPORTS.into_iter().flat_map(|transport| tests.iter().map(move |&test| (transport, test)));
    let rows = pairs.flat_map(|(transport, test)| sizes.iter().map(move |&size| Row::new(transport, test, size)));
    rows.collect::<Vec<_>>().into_iter()
}

/// Rows at which Laneway is to be no slower than `ucx_perftest`.
fn level(tests: &[&'static str], sizes: &[u64]) -> impl Iterator<Item = Row> + use<> {
    grid(tests, sizes).map(|row| row.against(Perftest, 1.0))
}

fn aimed((transport, test, size, target): (&'static str, &'static str, u64, f64)) -> Row {
    let row = Row::new(transport, test, size);
    let rival = if row.is_osu() { Osu } else { Perftest };
    row.against(rival, target)
}

fn headline() -> Vec<Row> {
    vec![
        aimed(("mm", "tag_lat", 8, 1.0 / 0.9)),
        aimed(("mm", "tag_bw", 8, 2.5)),
        aimed(("mm", "tag_bw", 64 * KIB, 1.5)),
        aimed(("mm", "tag_bw", MIB, 1.7)),
        aimed(("mm", "tag_bw", 16 * MIB, 1.7)),
        aimed(("tcp", "tag_lat", 8, 1.0 / 0.95)),
        aimed(("tcp", "tag_bw", 8, 10.0)),
        aimed(("tcp", "tag_bw", MIB, 2.5)).against(PerftestByPuts, 1.0),
        aimed(("all", "tag_lat", 8, 1.0 / 0.9)),
        aimed(("all", "tag_bw", 8, 2.5)),
    ]
}

fn providers(sizes: &[u64]) -> Vec<Row> {
    let pairs = ["fi-shm", "fi-tcp", "fi-udp"].into_iter().flat_map(|it| [(it, "tag_lat"), (it, "tag_bw")]);
    let rows = pairs.flat_map(|(transport, test)| sizes.iter().map(move |&size| Row::new(transport, test, size)));
    rows.map(|row| row.against(Libfabric, 1.0 / 1.1)).collect()
}

fn against_all(row: Row) -> Row {
    let is_mm = row.transport == "mm";
    let (over_ucx, over_bare) = match (row.is_latency(), row.size) {
        (true, 8) => (1.0, Some(1.0 / 1.15)),
        (false, 8) if is_mm => (4.0, None),
        (false, size) if size >= 64 * KIB => (1.0, Some(0.95)),
        _ => (1.0, None),
    };
    let others: &[Contender] = if is_mm { &[UcxBest, Libfabric, OpenMpi] } else { &[UcxBest, Libfabric] };
    others.iter().fold(row.against(Ucx, over_ucx), |row, &rival| row.against(rival, 1.0)).against(Bare, over_bare)
}

fn realistic(sizes: &[u64]) -> Vec<Row> {
    let cases = [("tag_bw", Variant::Read), ("tag_bw", Variant::Rotate), ("tag_bibw", Variant::Plain)];
    let rows = cases.into_iter().flat_map(|(test, variant)| grid(&[test], sizes).map(move |row| row.with(variant)));
    rows.map(|row| row.against(Ucx, 1.0).against(UcxBest, 1.0)).collect()
}

fn parallel(sizes: &[u64], width: usize) -> Vec<Row> {
    let both = |row: Row| {
        let threads = row.clone().with(Variant::Threads(width)).against(Processes, 0.9);
        [row.with(Variant::Pairs(width)), threads].map(|row| row.against(Ucx, 1.0))
    };
    grid(&["tag_bw"], sizes).flat_map(both).collect()
}

fn operations() -> Vec<Row> {
    let aim = |row: Row| {
        let target = match (row.transport, row.test, row.size) {
            ("mm", "am_bw" | "stream_bw", 8) => 2.5,
            (_, "put_bw", 8) => 2.0,
            _ => 1.0,
        };
        // Copying changes nothing for a payload that UCX fetches by rendezvous.
        let may_copy = row.test.starts_with("am_") && row.size < MIB;
        let row = row.against(Perftest, target);
        if may_copy { row.against(PerftestCopying, target) } else { row }
    };
    let asleep = grid(&["tag_lat", "tag_bw"], &[8]).map(|row| row.with(Variant::Sleep));
    let rows = grid(&OTHER_TESTS, &[8, MIB]).chain(grid(&["am_bw"], &[4 * KIB])).chain(grid(&["fadd"], &[8]));
    rows.chain(asleep).map(aim).collect()
}

fn on_libucp(row: Row) -> Row {
    Row { ours: Libucp, ..row }
}

fn libucp() -> Vec<Row> {
    let rows = |(transport, rate, bandwidth)| {
        let rows = [("tag_lat", 8, 1.0), ("tag_bw", 8, rate), ("tag_bw", MIB, bandwidth)];
        let rows = rows.into_iter().chain([("osu_latency", 8, 1.0), ("osu_bw", MIB, 1.5)]);
        rows.map(move |(test, size, target)| aimed((transport, test, size, target)))
    };
    [("mm", 2.0, 1.7), ("tcp", 8.0, 2.5)].into_iter().flat_map(rows).collect()
}

fn libucp_operations() -> impl Iterator<Item = Row> {
    let sized = [&["tag_sync_lat", "tag_sync_bw"][..], &OTHER_TESTS].concat();
    level(&["tag_lat"], &[MIB]).chain(level(&sized, &[8, MIB])).chain(level(&["add", "fadd", "swap", "cswap"], &[8]))
}

fn interfaces(cpus: usize) -> Vec<Row> {
    const STREAMS: [(u64, u64); 3] = [(200, 128), (20_000, 4), (700_000, 4)];
    let latencies = ["tag_lat", "am_lat", "stream_lat"].map(|test| (test, (24, 1)));
    let streams = ["tag_bw", "am_bw", "stream_bw", "put_bw", "get_bw"].map(|test| STREAMS.map(|shape| (test, shape)));
    let few = [("put_bw", (200, 1)), ("get_bw", (200, 1)), ("fadd_bw", (8, 4))];
    let mut rows = Vec::new();
    for transport in TRANSPORTS {
        for &(test, (size, window)) in latencies.iter().chain(streams.as_flattened()).chain(&few) {
            let row = Row::new(transport, test, size).with(Variant::Window(window)).against(Ucx, 1.0);
            rows.extend(Interface::NAMES.map(|(interface, ..)| Row { ours: Through(interface), ..row.clone() }));
        }
    }
    rows.retain(|row| row.all_cpus() <= cpus);
    rows
}

fn allreduce(size: u64, ranks: usize) -> Row {
    let target = if (size, ranks) == (16 * MIB, 2) { 1.3 } else { 1.0 };
    let row = Row::new("all", "allreduce", size).with(Variant::Ranks(ranks));
    [OpenMpi, OpenMpiOnUcx, Ucc].into_iter().fold(row, |row, rival| row.against(rival, target))
}

fn libucc(ranks: usize) -> Vec<Row> {
    let steps = [
        ("mpi_allreduce", 8, 2.0),
        ("mpi_allreduce", 64 * KIB, 2.5),
        ("mpi_allreduce", MIB, 1.0),
        ("mpi_alltoall", 64, 2.5),
        ("mpi_alltoall", 4 * KIB, 1.4),
        ("mpi_bcast", MIB, 1.5),
    ];
    let row = |(test, size, target)| {
        let row = Row { ours: Libucc, ..Row::new("all", test, size) }.with(Variant::Ranks(ranks));
        let target = if ranks >= 16 { target } else { 1.0 };
        [OpenMpi, OpenMpiOnUcx, Ucc].into_iter().fold(row, |row, rival| row.against(rival, target))
    };
    steps.map(row).into()
}

fn mpi(ranks: usize) -> Vec<Row> {
    // The target is for the shortest size of each, at two ranks and at more.
    let steps: [(_, &[u64], _); 5] = [
        ("mpi_halo", &[64, 2 * KIB, 16 * KIB, 128 * KIB, MIB], [1.3, 1.5]),
        ("mpi_allreduce", &[8, 64 * KIB], [1.1, 1.2]),
        ("mpi_alltoall", &[64, 4 * KIB, 256 * KIB], [1.1, 1.5]),
        ("mpi_bcast", &[MIB], [1.0, 1.25]),
        ("mpi_incast", &[512], [1.1, 1.3]),
    ];
    let rows = steps.into_iter().flat_map(|(test, sizes, targets): (_, _, [f64; 2])| {
        sizes.iter().map(move |&size| {
            let target =
                if size == sizes[0] { targets[usize::from(ranks > 2)] } else { [1.0, 1.25][usize::from(ranks > 2)] };
            on_libucp(Row::new("all", test, size)).with(Variant::Ranks(ranks)).against(OpenMpiOnUcx, target)
        })
    });
    rows.collect()
}

fn kv(sizes: &[u64], has_gpu: bool) -> Vec<Row> {
    let mut rows = Vec::new();
    let all = || grid(&["kv_read", "kv_write"], sizes).map(on_libucp);
    for row in all() {
        let (target, is_tcp) = (if row.size <= 2 * KIB { 10.0 } else { 2.5 }, row.transport == "tcp");
        let row = row.against(NixlOnUcx, target);
        rows.push(if is_tcp { row.against(Mooncake, 1.0) } else { row });
    }
    for row in all().filter(|_| has_gpu) {
        let (transport, target) = match row.transport {
            "mm" => ("all", if row.size <= 32 * KIB { 40.0 } else { 3.0 }),
            staged => (staged, 1.0),
        };
        rows.push(Row { transport, ..row }.with(Variant::Cuda).against(NixlOnUcx, target));
    }
    rows
}

fn gpu() -> Vec<Row> {
    let rows = [
        ("all", "tag_lat", 8, 10.0),
        ("all", "tag_lat", MIB, 10.0),
        ("all", "tag_bw", 8, 5.0),
        ("all", "tag_bw", 64 * KIB, 10.0),
        ("all", "tag_bw", 64 * MIB, 1.0),
        ("mm", "tag_bw", 64 * MIB, 1.0),
        ("tcp", "tag_bw", MIB, 1.0),
    ];
    rows.map(|row| aimed(row).with(Variant::Cuda)).into()
}
