//! One run of several ranks: `laneway perf allreduce`, or `allreduce.c` or `mpi_patterns.c` on Open MPI.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::contenders::{Contenders, Figures, RUN_LIMIT, Run};
use crate::process;
use crate::rows::{Contender, Row};

impl Contenders {
    pub fn run_ranks(&self, run: Run) -> Result<Figures> {
        let output = process::output(&mut self.ranks(run), RUN_LIMIT)?;
        run.check_library(&output)?;
        let figure = |line: &str| match run.contender {
            Contender::Laneway => serde_json::from_str::<Value>(line).ok()?["latency_us"].as_f64(),
            _ => line.strip_prefix("microseconds ")?.parse().ok(),
        };
        let latency_us = output.lines().find_map(figure).with_context(|| format!("no figure was printed: {output}"))?;
        Ok(Figures { latency_us, rate: 1e6 / latency_us })
    }

    /// Open MPI falls back to its own collectives without a word if UCC does not start.
    pub fn check_ucc(&self, row: &Row) -> Result<()> {
        let run = Run { row, contender: Contender::Ucc, settings: "UCC_COLL_TRACE=info", count: 1 };
        let trace = process::output(&mut self.ranks(run), RUN_LIMIT)?;
        ensure!(trace.contains("Allreduce"), "this Open MPI does not use UCC when asked to: {trace}");
        Ok(())
    }

    fn ranks(&self, run: Run) -> Command {
        let cpus: Vec<_> = self.cpus[..run.row.cpus()].iter().map(usize::to_string).collect();
        let [size, count] = [run.row.size, run.count].map(|it| it.to_string());
        if run.contender != Contender::Laneway {
            let mut command = self.on_open_mpi(run);
            command.args(run.row.mpi_step()).args([size, count]).args(cpus);
            return command;
        }
        let mut command = self.peer(run, &self.laneway);
        command.args(["perf", "allreduce", "--json", "--size", &size, "--iterations", &count]);
        command.args(["--ranks", &cpus.len().to_string(), "--cpus", &cpus.join(",")]);
        command
    }
}
