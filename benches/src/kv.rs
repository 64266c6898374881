//! One run of `kv_transfer.py`: NIXL on either library, or Mooncake's transfer engine.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::contenders::{Contenders, Figures, RUN_LIMIT, Run};
use crate::rows::{Contender, MIB, Row, Variant};
use crate::{Options, process, tools};

const SCRIPT: &str = include_str!("../../tests/ucp/programs/kv_transfer.py");
/// A transfer has this many blocks, or fewer if they would make more than this many bytes.
const MOST_BLOCKS: u64 = 4096;
const MOST_BYTES: u64 = 64 * MIB;

/// The script, and a Python for each engine that some rows need.
#[derive(Default)]
pub struct Kv {
    script: PathBuf,
    nixl: PathBuf,
    mooncake: PathBuf,
    time: Duration,
}

impl Kv {
    /// The script is written to `folder`.
    pub fn gather(options: &Options, rows: &[&Row], folder: &Path) -> Result<Kv> {
        if !rows.iter().any(|row| row.kv_operation().is_some()) {
            return Ok(Kv::default());
        }
        let script = folder.join("kv_transfer.py");
        std::fs::write(&script, SCRIPT)?;
        let nixl = options.python.clone().map_or_else(tools::python_with_nixl, Ok)?;
        let has_mooncake = rows.iter().any(|row| row.has_rival(Contender::Mooncake));
        let mooncake = if has_mooncake { tools::python_with_mooncake(&nixl)? } else { PathBuf::new() };
        Ok(Kv { script, nixl, mooncake, time: Duration::from_millis(options.time) })
    }
}

impl Contenders {
    pub fn run_kv(&self, run: Run, operation: &str) -> Result<Figures> {
        let (Run { row, contender, .. }, kv) = (run, &self.kv);
        let (python, engine) =
            if contender == Contender::Mooncake { (&kv.mooncake, "mooncake") } else { (&kv.nixl, "nixl") };
        // Each process has several threads, so the two share all the CPUs.
        let cpus: Vec<_> = self.cpus.iter().map(usize::to_string).collect();
        let mut command = self.client(run, Path::new("taskset"));
        command.args(["--cpu-list", &cpus.join(",")]).args([python, &kv.script]).args(["--engine", engine]);
        command.args(["--memory", if row.variant == Variant::Cuda { "cuda" } else { "host" }]);
        command.args(["--shapes", &format!("{}x{}", MOST_BLOCKS.min(MOST_BYTES.div_ceil(row.size)), row.size)]);
        command.args(["--operations", &operation.to_uppercase(), "--seconds", &kv.time.as_secs_f64().to_string()]);
        // NumPy's idle threads would otherwise spin for a while.
        let output = process::output(command.env("OPENBLAS_NUM_THREADS", "1"), 2 * RUN_LIMIT)?;
        run.check_library(&output)?;
        read(&output).with_context(|| format!("kv_transfer.py printed no figure: {}", output.trim()))
    }
}

/// The rate is that of blocks in the median transfer.
fn read(output: &str) -> Option<Figures> {
    let row =
        output.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).find(|it| it["right"] == true)?;
    let (blocks, median_ms) = (row["blocks"].as_f64()?, row["median_ms"].as_f64()?);
    Some(Figures { latency_us: median_ms * 1e3, rate: blocks / median_ms * 1e3 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_transfer_with_the_right_bytes_gives_a_figure() {
        let output = |right| format!("a log\n{{\"blocks\": 4096, \"median_ms\": 2.0, \"right\": {right}}}\n");
        assert_eq!(read(&output(true)), Some(Figures { latency_us: 2000.0, rate: 2_048_000.0 }));
        assert_eq!(read(&output(false)), None);
    }
}
