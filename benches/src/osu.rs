//! One run of an OSU benchmark, on MPICH over either library.

use anyhow::{Context, Result};

use crate::contenders::{Contenders, Figures, RUN_LIMIT, Run};
use crate::process;
use crate::rows::Row;

/// How many messages `osu_bw` sends in an iteration.
const WINDOW: u64 = 64;

impl Contenders {
    pub fn run_osu(&self, run: Run) -> Result<Figures> {
        let Run { row, count, .. } = run;
        let iterations = if row.is_latency() { count } else { count.div_ceil(WINDOW).max(2) };
        let mut command = self.client(run, &self.clients.join("mpich/bin/mpiexec"));
        // MPICH otherwise keeps the messages within a host from both libraries.
        command.env("MPIR_CVAR_CH4_NETMOD", "ucx").env("MPIR_CVAR_NOLOCAL", "1");
        command.args(["-n", "2", "-bind-to", &format!("user:{},{}", self.cpus[0], self.cpus[1])]);
        command.arg(self.clients.join("mpich/libexec/osu-micro-benchmarks/mpi/pt2pt").join(row.test));
        command.args(["-m", &format!("{0}:{0}", row.size), "-i", &iterations.to_string()]);
        command.args(["-x", &iterations.div_ceil(10).to_string()]);
        let output = process::output(&mut command, RUN_LIMIT)?;
        run.check_library(&output)?;
        read(&output, row).with_context(|| format!("{} printed no figure: {}", row.test, output.trim()))
    }
}

/// The figure beside the size is a mean latency in microseconds, or else a bandwidth in 10^6 bytes a second.
fn read(output: &str, row: &Row) -> Option<Figures> {
    let figure = |line: &str| line.strip_prefix(&format!("{} ", row.size))?.trim().parse::<f64>().ok();
    let figure = output.lines().find_map(figure).filter(|&figure| figure > 0.0)?;
    let rate = if row.is_latency() { 1e6 / figure } else { figure * 1e6 / row.size as f64 };
    Some(Figures { latency_us: 1e6 / rate, rate })
}
