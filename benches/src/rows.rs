//! A row: one piece of work, who does it, and the speed-up that Laneway aims for over each of them.

use laneway_config::forms::exact_size;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
/// The buffers that each side of a rotating row has.
pub const ROTATED: u64 = 128 * MIB;

/// A program that does a row's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Laneway,
    /// `laneway perf`, with a pair of processes in place of each pair of threads.
    Processes,
    /// `ucx_perftest`, an OSU benchmark, Open MPI or NIXL, on Laneway's libucp.
    Libucp,
    /// Open MPI on that, and on Laneway's libucc.
    Libucc,
    /// The common driver, or its likeness in Rust, on one of Laneway's interfaces.
    Through(Interface),
    Perftest,
    PerftestByPuts,
    /// Its active-message handler copies the payload out.
    PerftestCopying,
    Osu,
    /// NIXL, on the UCX in its wheel.
    NixlOnUcx,
    Mooncake,
    // The rest are the drivers in `peers`.
    Ucx,
    UcxBest,
    Libfabric,
    OpenMpi,
    OpenMpiOnUcx,
    /// Open MPI, with UCC's collectives in place of its own.
    Ucc,
    Bare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    Rust,
    Async,
    Handle,
    C,
    Libucp,
}

impl Interface {
    /// Its word in filters and in the files of figures, and its name in the manual.
    pub const NAMES: [(Interface, &str, &str); 5] = [
        (Interface::Rust, "rust", "Safe Rust"),
        (Interface::Async, "async", "Async"),
        (Interface::Handle, "handle", "`Handle`"),
        (Interface::C, "c", "C"),
        (Interface::Libucp, "libucp", "libucp"),
    ];

    pub fn word(self) -> &'static str {
        Interface::NAMES[self as usize].1
    }
}

impl Contender {
    /// Its word in filters and in the files of figures, and its name in the manual.
    pub const NAMES: [(Contender, &str, &str); 14] = [
        (Contender::Ucx, "ucx", "UCX"),
        (Contender::UcxBest, "best-ucx", "UCX at its best"),
        (Contender::Libfabric, "libfabric", "libfabric"),
        (Contender::OpenMpi, "openmpi", "Open MPI"),
        (Contender::OpenMpiOnUcx, "openmpi-on-ucx", "Open MPI on UCX"),
        (Contender::Ucc, "ucc", "UCC"),
        (Contender::Bare, "bare", "no library"),
        (Contender::Processes, "processes", "Laneway's processes"),
        (Contender::Perftest, "perftest", "UCX"),
        (Contender::PerftestByPuts, "perftest-by-puts", "UCX with `put_zcopy`"),
        (Contender::PerftestCopying, "perftest-copying", "UCX, its handler copying"),
        (Contender::Osu, "osu", "UCX"),
        (Contender::NixlOnUcx, "nixl-on-ucx", "NIXL on UCX"),
        (Contender::Mooncake, "mooncake", "Mooncake"),
    ];

    pub fn word(self) -> &'static str {
        Contender::NAMES.iter().find(|it| it.0 == self).map_or("laneway", |it| it.1)
    }

    /// The variables to try it with. The row is run with the fastest of these.
    pub fn settings(self, row: &Row) -> Vec<&'static str> {
        let (is_mm, size, is_one_way) = (row.transport == "mm", row.size, row.test == "tag_bw");
        let choices: &[(&str, bool)] = match self {
            Contender::PerftestByPuts => &[("UCX_RNDV_SCHEME=put_zcopy", true)],
            Contender::UcxBest if is_mm => &[
                ("", true),
                ("UCX_MM_FIFO_ELEM_SIZE=1024", size < KIB),
                ("UCX_RNDV_THRESH=1k", (KIB..=8 * KIB).contains(&size)),
                ("UCX_RNDV_THRESH=inf", size >= 4 * KIB),
            ],
            Contender::UcxBest => &[
                ("", true),
                ("UCX_RNDV_THRESH=inf UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k", true),
                ("UCX_RNDV_THRESH=256k UCX_RNDV_SCHEME=put_zcopy UCX_TCP_TX_SEG_SIZE=64k", size >= 4 * KIB),
            ],
            // NIXL wants to hear of a peer's failure, which rules out UCX's shared memory at its defaults.
            Contender::NixlOnUcx if is_mm => &[("UCX_TLS=sm,tcp UCX_MM_ERROR_HANDLING=y", true)],
            Contender::NixlOnUcx if row.transport == "all" => {
                &[("UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on UCX_MM_ERROR_HANDLING=y", true)]
            }
            Contender::Mooncake => &[("", true), ("MC_TCP_SLICE_SIZE=2097152", size > 64 * KIB)],
            Contender::Libfabric | Contender::OpenMpi => &[("", true), ("DRIVER_PACED=1", is_one_way)],
            Contender::Bare if is_mm => &[
                ("BARE_WAY=ring", true),
                ("BARE_WAY=streamed", size >= 2 * KIB),
                ("BARE_WAY=pull", (8 * KIB..=32 * KIB).contains(&size)),
                ("BARE_WAY=split", size >= 8 * KIB),
            ],
            Contender::Bare => &[
                ("BARE_WAY=socket", true),
                ("BARE_WAY=roomy", size >= 32 * KIB),
                ("BARE_WAY=batched", is_one_way && size <= 32 * KIB),
            ],
            _ => &[("", true)],
        };
        choices.iter().filter_map(|&(settings, applies)| applies.then_some(settings)).collect()
    }
}

/// How a row's work departs from the plain test.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Plain,
    Sleep,
    /// Both buffers are on GPU 0. With `mm` or `tcp`, they are staged through the host.
    Cuda,
    /// The receiver reads every byte.
    Read,
    Rotate,
    /// This many threads in each of the two processes.
    Threads(usize),
    /// This many pairs of processes at once.
    Pairs(usize),
    /// This many messages under way, each with a buffer of its own.
    Window(u64),
    /// A collective of this many processes.
    Ranks(usize),
}

#[derive(Clone)]
pub struct Row {
    /// `mm`, `tcp`, `all` to leave the choice to each library, or `fi-` and a provider of libfabric's.
    pub transport: &'static str,
    pub test: &'static str,
    pub size: u64,
    pub variant: Variant,
    pub ours: Contender,
    /// Each with the least speed-up over it, if there is a target.
    pub rivals: Vec<(Contender, Option<f64>)>,
}

impl Row {
    pub fn new(transport: &'static str, test: &'static str, size: u64) -> Row {
        Row { transport, test, size, variant: Variant::Plain, ours: Contender::Laneway, rivals: Vec::new() }
    }

    pub fn with(self, variant: Variant) -> Row {
        Row { variant, ..self }
    }

    pub fn against(mut self, rival: Contender, target: impl Into<Option<f64>>) -> Row {
        self.rivals.push((rival, target.into()));
        self
    }

    pub fn variant_word(&self) -> String {
        match self.variant {
            Variant::Plain if self.ours == Contender::Libucp => "libucp".into(),
            Variant::Ranks(ranks) if self.ours == Contender::Libucc => format!("{ranks}-ranks-libucc"),
            Variant::Plain => String::new(),
            Variant::Sleep => "sleep".into(),
            Variant::Cuda => "cuda".into(),
            Variant::Read => "read".into(),
            Variant::Rotate => "rotate".into(),
            Variant::Threads(count) => format!("{count}-threads"),
            Variant::Pairs(count) => format!("{count}-pairs"),
            Variant::Ranks(count) => format!("{count}-ranks"),
            Variant::Window(width) => match self.ours {
                Contender::Through(interface) => format!("{}-window-{width}", interface.word()),
                _ => format!("window-{width}"),
            },
        }
    }

    pub fn name(&self) -> String {
        let size = exact_size(self.size).replace(' ', "");
        format!("{} {} {size} {}", self.transport, self.test, self.variant_word()).trim_end().into()
    }

    pub fn is_latency(&self) -> bool {
        self.test.contains("_lat") || self.is_collective()
    }

    pub fn is_collective(&self) -> bool {
        matches!(self.variant, Variant::Ranks(_))
    }

    /// Its name in `mpi_patterns.c`, if it is one of those.
    pub fn mpi_step(&self) -> Option<&str> {
        self.test.strip_prefix("mpi_")
    }

    /// `read` or `write`, if it is a transfer of `kv_transfer.py`.
    pub fn kv_operation(&self) -> Option<&str> {
        self.test.strip_prefix("kv_")
    }

    /// The provider, if Laneway goes through libfabric too.
    pub fn provider(&self) -> Option<&str> {
        self.transport.strip_prefix("fi-")
    }

    pub fn is_osu(&self) -> bool {
        self.test.starts_with("osu_")
    }

    /// How many CPUs it keeps busy.
    pub fn cpus(&self) -> usize {
        match self.variant {
            Variant::Threads(pairs) | Variant::Pairs(pairs) => 2 * pairs,
            Variant::Ranks(ranks) => ranks,
            _ => 2,
        }
    }

    /// The same, with the threads that poll for those which post through a `Handle`.
    pub fn all_cpus(&self) -> usize {
        if self.ours == Contender::Through(Interface::Handle) { 2 * self.cpus() } else { self.cpus() }
    }

    /// How much an iteration adds to what a rate counts.
    pub fn messages_an_iteration(&self) -> usize {
        match self.test {
            _ if self.is_collective() => 1,
            "tag_bibw" => self.cpus(),
            _ if self.is_latency() => self.cpus(),
            _ => self.cpus() / 2,
        }
    }

    pub fn has_rival(&self, rival: Contender) -> bool {
        self.rivals.iter().any(|it| it.0 == rival)
    }

    /// A list of transports, with what both libraries call their plugin for staging if the row needs that.
    pub fn with_staging(&self, transport: &str) -> String {
        if self.variant == Variant::Cuda && transport != "all" {
            format!("{transport},cuda_copy")
        } else {
            transport.into()
        }
    }
}

/// Whether a name passes any of the filters, or there are none.
pub fn passes(name: &str, filters: &[String]) -> bool {
    let has = |start: &str| name.split(' ').any(|word| word.starts_with(start));
    filters.is_empty() || filters.iter().any(|filter| filter.split([' ', ',']).all(has))
}
