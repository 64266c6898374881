//! One run of `ucx_perftest`, on either library.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::contenders::{Contenders, Figures, RUN_LIMIT, Run};
use crate::process::{self, Running};
use crate::rows::{Contender, Variant};

impl Run<'_> {
    /// Reads from a client's output which library it ran on, since the loader passes over one silently.
    pub fn check_library(self, output: &str) -> Result<()> {
        let is_ours = matches!(self.contender, Contender::Libucp | Contender::Libucc);
        ensure!(
            output.contains("libucc is Laneway") == (self.contender == Contender::Libucc),
            "the wrong libucc was loaded"
        );
        ensure!(output.contains("libucp is Laneway") == is_ours, "the wrong libucp was loaded");
        Ok(())
    }
}

impl Contenders {
    /// A client of UCX's, on either library. Its log is part of its output.
    pub fn client(&self, run: Run, program: &Path) -> Command {
        let mut command = self.peer(run, Path::new("sh"));
        command.args(["-c", r#"exec "$@" 2>&1"#, "sh"]);
        if matches!(run.contender, Contender::Libucp | Contender::Libucc) {
            command.arg(&self.laneway).args(["run", "--"]).env("LANEWAY_LOG", "info");
        }
        command.arg(program);
        command
    }

    pub fn run_perftest(&self, run: Run) -> Result<Figures> {
        let Run { row, count, .. } = run;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let side = |cpu: usize| {
            let mut command = self.client(run, &self.ucx.join("bin/ucx_perftest"));
            command.args(["-p", &port.to_string(), "-c", &cpu.to_string()]);
            // Without the prefix, these names are the tests of UCX's lower layer.
            let has_prefix = !row.test.starts_with("tag_") && !row.test.starts_with("stream_");
            command.args(["-t", &format!("{}{}", if has_prefix { "ucp_" } else { "" }, row.test), "-f", "-v"]);
            command.args(["-s", &row.size.to_string(), "-n", &count.to_string(), "-w", &(count / 10).to_string()]);
            match row.variant {
                _ if run.contender == Contender::PerftestCopying => command.arg("-y"),
                Variant::Sleep => command.args(["-I", "-E", "sleep"]),
                Variant::Cuda => command.args(["-m", "cuda"]),
                _ => &mut command,
            };
            command
        };
        let mut server = Running::start(&mut side(self.cpus[1]))?;
        let start = Instant::now();
        while !is_listening(port)? {
            if server.has_ended()? {
                bail!("ucx_perftest ended before it listened: {}", server.finish(RUN_LIMIT)?);
            }
            ensure!(start.elapsed() < RUN_LIMIT, "ucx_perftest did not listen within {RUN_LIMIT:?}");
            std::thread::sleep(Duration::from_millis(2));
        }
        let output = process::output(side(self.cpus[0]).arg("127.0.0.1"), RUN_LIMIT)?;
        server.finish(RUN_LIMIT)?;
        run.check_library(&output)?;
        read(&output, row.size).with_context(|| format!("ucx_perftest printed no figures: {}", output.trim()))
    }
}

/// Asks the kernel, since the server would take a trial connection for its client.
fn is_listening(port: u16) -> Result<bool> {
    let (sockets, suffix) = (std::fs::read_to_string("/proc/self/net/tcp")?, format!(":{port:04X}"));
    Ok(sockets.lines().any(|line| {
        matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, local, _, "0A", ..] if local.ends_with(&suffix))
    }))
}

/// Reads the overall figures, not those of the last interval.
fn read(output: &str, size: u64) -> Option<Figures> {
    let numbers = |line: &str| line.split(',').map(|cell| cell.trim().parse().ok()).collect::<Option<Vec<f64>>>();
    let [_, latency_us, _, _, _, mebibytes, _, rate] = output.lines().rev().find_map(numbers)?[..] else { return None };
    // Both are rounded, so take the one with more digits.
    let rate = if mebibytes * 100.0 > rate { mebibytes * f64::from(1 << 20) / size as f64 } else { rate };
    (rate.is_finite() && rate > 0.0).then_some(Figures { latency_us, rate })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ucx_figures_are_the_median_and_the_overall_rate() {
        let small = "iterations,50.0_percentile_lat\n1000,0.125,0.2,0.3,10.00,76.29,5,10000000\n";
        assert_eq!(read(small, 8), Some(Figures { latency_us: 0.125, rate: 1e7 }));
        assert_eq!(read("  20,1.0,2.0,3.0,1.00,3208.00,1,200", 16 << 20).map(|it| it.rate), Some(200.5));
        assert_eq!(read("UCX ERROR no transport", 8), None);
    }
}
