//! One run of either side, and its figures in the same terms.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::process::{self, Running};
use crate::rows::{Row, Variant};

pub const RUN_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Laneway,
    Ucx,
}

impl Contender {
    /// Reads from a client's output which library it ran on, since the loader passes over one silently.
    pub fn check_library(self, output: &str) -> Result<()> {
        ensure!(output.contains("libucp is Laneway") == (self == Contender::Laneway), "the wrong libucp was loaded");
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figures {
    /// The median, one way.
    pub latency_us: f64,
    /// Messages a second over the whole run, from all threads and in both directions.
    pub rate: f64,
}

pub struct Contenders {
    pub laneway: PathBuf,
    pub ucx: PathBuf,
    /// Where MPICH and the OSU benchmarks are.
    pub clients: PathBuf,
    pub cpus: Vec<usize>,
    pub variables: Vec<(String, String)>,
}

/// A program with no settings but `variables`.
pub fn command(program: &Path, variables: &[(String, String)]) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if ["UCX_", "UCC_", "OMPI_", "LANEWAY_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    // Each library reads a file of settings from the home folder.
    command.env_remove("HOME").env_remove("XDG_CONFIG_HOME").envs(variables.iter().cloned());
    command
}

impl Contenders {
    /// Measures `count` iterations, after a tenth as many to warm up.
    pub fn run(&self, contender: Contender, row: &Row, count: u64) -> Result<Figures> {
        match contender {
            _ if row.is_osu() => self.run_osu(contender, row, count),
            Contender::Laneway if !row.is_same_binary => self.run_laneway(row, count),
            _ => self.run_ucx(contender, row, count),
        }
    }

    /// Whether each of a row's threads has a CPU to itself.
    pub fn has_room_for(&self, row: &Row) -> bool {
        self.cpus.len() >= 2 * row.threads()
    }

    /// The sender's CPUs and the receiver's, one for each thread.
    fn cpu_lists(&self, row: &Row) -> [String; 2] {
        let stride = if self.has_room_for(row) { 2 } else { 0 };
        [0, 1].map(|side| {
            let cpus = (0..row.threads()).map(|thread| self.cpus[side + stride * thread].to_string());
            cpus.collect::<Vec<_>>().join(",")
        })
    }

    /// A client of UCX's, on either library. Its log is part of its output.
    pub fn client(&self, contender: Contender, row: &Row, program: &Path) -> Command {
        let mut command = command(Path::new("sh"), &self.variables);
        command.args(["-c", r#"exec "$@" 2>&1"#, "sh"]).env("UCX_NET_DEVICES", "lo");
        if contender == Contender::Laneway {
            command.arg(&self.laneway).args(["run", "--"]).env("LANEWAY_LOG", "info");
        }
        // MPICH connects to itself as well.
        let own = if row.is_osu() { ",self" } else { "" };
        match row.transport {
            "mm" => command.env("UCX_TLS", row.with_staging("sm") + own),
            "tcp" => command.env("UCX_TLS", row.with_staging("tcp") + own),
            _ => &mut command,
        };
        command.arg(program);
        command
    }

    fn run_laneway(&self, row: &Row, count: u64) -> Result<Figures> {
        let mut command = command(&self.laneway, &self.variables);
        command.args(["perf", row.test, "--json", "--transport", &row.with_staging(row.transport)]);
        command.args(["--size", &row.size.to_string(), "--iterations", &count.to_string()]);
        command.args(["--threads", &row.threads().to_string(), "--cpus", &self.cpu_lists(row).join(",")]);
        command.args((row.variant == Variant::Sleep).then_some("--sleep"));
        command.args((row.variant == Variant::Cuda).then_some("--memory=cuda"));
        let object: Value = serde_json::from_str(&process::output(&mut command, RUN_LIMIT)?)?;
        let figure = |key| object[key].as_f64().with_context(|| format!("laneway perf printed no {key}"));
        Ok(Figures { latency_us: figure("latency_us")?, rate: figure("rate_mps")? * 1e6 })
    }

    fn run_ucx(&self, contender: Contender, row: &Row, count: u64) -> Result<Figures> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let [sender, receiver] = self.cpu_lists(row);
        let side = |cpus: &str| {
            let mut command = self.client(contender, row, &self.ucx);
            command.args(["-p", &port.to_string(), "-c", cpus]);
            // Without the prefix, these names are the tests of UCX's lower layer.
            let has_prefix = !row.test.starts_with("tag_") && !row.test.starts_with("stream_");
            command.args(["-t", &format!("{}{}", if has_prefix { "ucp_" } else { "" }, row.test), "-f", "-v"]);
            command.args(["-s", &row.size.to_string(), "-n", &count.to_string(), "-w", &(count / 10).to_string()]);
            match row.variant {
                Variant::Plain => &mut command,
                Variant::Tuned => command.env("UCX_RNDV_SCHEME", "put_zcopy"),
                Variant::Copy => command.arg("-y"),
                Variant::Threads => command.args(["-T", &row.threads().to_string()]),
                Variant::Sleep => command.args(["-I", "-E", "sleep"]),
                Variant::Cuda => command.args(["-m", "cuda"]),
            };
            command
        };
        let mut server = Running::start(&mut side(&receiver))?;
        let start = Instant::now();
        while !is_listening(port)? {
            if server.has_ended()? {
                bail!("ucx_perftest ended before it listened: {}", server.finish(RUN_LIMIT)?);
            }
            ensure!(start.elapsed() < RUN_LIMIT, "ucx_perftest did not listen within {RUN_LIMIT:?}");
            std::thread::sleep(Duration::from_millis(2));
        }
        let output = process::output(side(&sender).arg("127.0.0.1"), RUN_LIMIT)?;
        server.finish(RUN_LIMIT)?;
        contender.check_library(&output)?;
        read_ucx(&output, row.size).with_context(|| format!("ucx_perftest printed no figures: {}", output.trim()))
    }
}

/// Asks the kernel, since the server would take a trial connection for its client.
fn is_listening(port: u16) -> Result<bool> {
    let (sockets, suffix) = (std::fs::read_to_string("/proc/self/net/tcp")?, format!(":{port:04X}"));
    Ok(sockets.lines().any(|line| {
        matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, local, _, "0A", ..] if local.ends_with(&suffix))
    }))
}

/// Reads the overall figures, not those of the last interval. With threads there are fewer, and no median.
fn read_ucx(output: &str, size: u64) -> Option<Figures> {
    let numbers = |line: &str| line.split(',').map(|cell| cell.trim().parse().ok()).collect::<Option<Vec<f64>>>();
    let (latency_us, mebibytes, rate) = match output.lines().rev().find_map(numbers)?[..] {
        [_, median, _, _, _, mebibytes, _, rate] => (median, mebibytes, rate),
        [_, mean, mebibytes, rate] => (mean, mebibytes, rate),
        _ => return None,
    };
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
        assert_eq!(read_ucx(small, 8), Some(Figures { latency_us: 0.125, rate: 1e7 }));
        assert_eq!(read_ucx("  20,1.0,2.0,3.0,1.00,3208.00,1,200", 16 << 20).map(|it| it.rate), Some(200.5));
        assert_eq!(read_ucx("1000,0.100,152.59,20000000", 8).map(|it| it.rate), Some(2e7));
        assert_eq!(read_ucx("UCX ERROR no transport", 8), None);
    }
}
