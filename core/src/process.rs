//! Who a process is, as logs, errors and `laneway top` name it.

use std::ffi::CStr;
use std::fmt;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::error::printable;

/// The variables for a rank, the size, and the ranks on this host. A launcher comes before those that it may run under.
pub const LAUNCHERS: [[&str; 3]; 5] = [
    ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""],
    ["SLURM_PROCID", "SLURM_NTASKS", ""],
];

const LONGEST_HOST: usize = 64;

/// A process, as it describes itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its id, in its own namespace.
    pub pid: u32,
    /// Its rank, if a launcher gave it one.
    pub rank: Option<u32>,
    /// Its host's name.
    pub host: String,
}

impl Process {
    /// This one.
    pub fn here() -> Process {
        static FIRST: LazyLock<(Option<u32>, String)> = LazyLock::new(|| (rank(), host()));
        // The length of a hello must follow from the seed.
        if crate::limits::is_simulated() {
            return Process::default();
        }
        Process { pid: std::process::id(), rank: FIRST.0, host: FIRST.1.clone() }
    }

    pub(crate) fn is_sane(&self) -> bool {
        self.host.chars().count() <= LONGEST_HOST && !self.host.contains(char::is_control)
    }
}

fn rank() -> Option<u32> {
    let [rank, ..] = LAUNCHERS.iter().find(|names| names[..2].iter().all(|name| std::env::var_os(name).is_some()))?;
    std::env::var(rank).ok()?.trim().parse().ok()
}

fn host() -> String {
    let mut name = [0_u8; LONGEST_HOST + 1];
    // SAFETY: the buffer has that length. If the call fails, the name is empty.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    printable(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_bytes())
}

impl fmt::Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Process { pid, rank, host } = self;
        match rank {
            Some(rank) => write!(out, "rank {rank} (pid {pid} on {host})"),
            None => write!(out, "pid {pid} on {host}"),
        }
    }
}
