//! One run of any contender, and its figures in the same terms.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use laneway_measure::numbers::median;
use serde_json::Value;

use crate::drivers::Drivers;
use crate::kv::Kv;
use crate::process::Running;
use crate::rows::{Contender, ROTATED, Row, Variant};
use crate::{Options, tools};

pub const RUN_LIMIT: Duration = Duration::from_secs(30);
/// How the names of the libraries' variables begin.
const PREFIXES: [&str; 7] = ["UCX_", "UCC_", "OMPI_", "FI_", "NIXL_", "MC_", "LANEWAY_"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figures {
    /// The median, one way.
    pub latency_us: f64,
    /// Messages a second over the whole run, from all threads and in both directions.
    pub rate: f64,
}

/// What to run once.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub row: &'a Row,
    pub contender: Contender,
    /// Variables, with spaces between them.
    pub settings: &'static str,
    /// The iterations to measure, after a tenth as many to warm up.
    pub count: u64,
}

pub struct Contenders {
    pub laneway: PathBuf,
    /// UCX's prefix.
    pub ucx: PathBuf,
    /// Where MPICH and the OSU benchmarks are.
    pub clients: PathBuf,
    pub drivers: Drivers,
    pub kv: Kv,
    /// A sender's CPU and its receiver's, and so on.
    pub cpus: Vec<usize>,
    pub variables: Vec<(String, String)>,
}

/// A program with no settings but `variables`.
pub fn command(program: &Path, variables: &[(String, String)]) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if PREFIXES.iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    // Each library reads a file of settings from the home folder.
    command.env_remove("HOME").env_remove("XDG_CONFIG_HOME").envs(variables.iter().cloned());
    command
}

impl Contenders {
    /// Finds, installs or builds what these rows need.
    pub fn gather(options: &Options, rows: &[&Row], cpus: Vec<usize>) -> Result<Contenders> {
        let needed = rows.iter().map(|row| row.all_cpus()).max().unwrap_or(0);
        ensure!(cpus.len() >= needed, "these rows need {needed} CPUs, and there are {}", cpus.len());
        let laneway = tools::laneway(options.laneway.as_deref())?;
        // NIXL brings its own, and the providers have no use for it.
        let needs_ucx = rows.iter().any(|row| row.kv_operation().is_none() && row.provider().is_none());
        let ucx = if needs_ucx { tools::ucx(options.ucx.as_deref())? } else { PathBuf::new() };
        let clients = tools::clients(rows.iter().any(|row| row.is_osu()))?;
        let drivers = Drivers::build(options, &ucx, &laneway, rows)?;
        let kv = Kv::gather(options, rows, drivers.folder())?;
        Ok(Contenders { laneway, ucx, clients, drivers, kv, cpus, variables: options.env.clone() })
    }

    pub fn run(&self, run: Run) -> Result<Figures> {
        use Contender::*;
        if let Some(operation) = run.row.kv_operation() {
            return self.run_kv(run, operation);
        }
        match run.contender {
            _ if run.row.is_osu() => self.run_osu(run),
            _ if run.row.is_collective() => self.run_ranks(run),
            Libucp | Libucc | Perftest | PerftestByPuts | PerftestCopying | Osu => self.run_perftest(run),
            Laneway | Processes => self.run_jobs(run, |cpus| self.laneway_perf(run, cpus)),
            _ => self.run_jobs(run, |cpus| self.driver(run, cpus)),
        }
    }

    /// A program with a run's settings.
    pub fn peer(&self, run: Run, program: &Path) -> Command {
        let mut command = command(program, &self.variables);
        // UCX's usual way to hook mmap makes no message faster, and takes 0.4 s at each start.
        command.env("UCX_NET_DEVICES", "lo").env("UCX_MEM_MMAP_HOOK_MODE", "reloc");
        // MPICH connects to itself as well.
        let own = if run.row.is_osu() { ",self" } else { "" };
        match run.row.transport {
            "mm" => command.env("UCX_TLS", run.row.with_staging("sm") + own).env("FI_PROVIDER", "shm"),
            "tcp" => command.env("UCX_TLS", run.row.with_staging("tcp") + own).env("FI_PROVIDER", "tcp"),
            _ => command.envs(run.row.provider().map(|provider| ("FI_PROVIDER", provider))),
        };
        command.envs(run.settings.split(' ').filter_map(|setting| setting.split_once('=')));
        command
    }

    fn laneway_perf(&self, Run { row, count, .. }: Run, cpus: &[String]) -> Command {
        let mut command = command(&self.laneway, &self.variables);
        let transport = row.provider().map_or(row.transport, |provider| {
            command.env("LANEWAY_LIBFABRIC_PROVIDERS", provider).env("LD_LIBRARY_PATH", &self.drivers.libfabric);
            "libfabric"
        });
        command.args(["perf", row.test, "--json", "--transport", &row.with_staging(transport)]);
        command.args(["--size", &row.size.to_string(), "--iterations", &count.to_string()]);
        command.args(["--threads", &(cpus.len() / 2).to_string(), "--cpus", &cpus.join(",")]);
        match row.variant {
            Variant::Sleep => command.arg("--sleep"),
            Variant::Cuda => command.arg("--memory=cuda"),
            Variant::Read => command.arg("--read"),
            Variant::Rotate => command.arg(format!("--rotate={ROTATED}")),
            _ => &mut command,
        };
        command
    }

    /// Runs one pair of processes, or several at once. `job` is given its senders' CPUs and then its receivers'.
    fn run_jobs(&self, run: Run, job: impl Fn(&[String]) -> Command) -> Result<Figures> {
        let has_threads = matches!(run.row.variant, Variant::Threads(_)) && run.contender != Contender::Processes;
        let cpus = &self.cpus[..run.row.cpus()];
        let start = |cpus: &[usize]| {
            let by_side = cpus.iter().step_by(2).chain(cpus[1..].iter().step_by(2));
            Running::start(&mut job(&by_side.map(usize::to_string).collect::<Vec<_>>()))
        };
        let jobs = cpus.chunks(if has_threads { cpus.len() } else { 2 }).map(start).collect::<Result<Vec<_>>>()?;
        let all = jobs.into_iter().map(|job| read(&job.finish(RUN_LIMIT)?)).collect::<Result<Vec<_>>>()?;
        // As with threads, the clock runs until the slowest pair has finished.
        let rate = all.iter().map(|it| it.rate).fold(f64::MAX, f64::min) * all.len() as f64;
        Ok(Figures { latency_us: median(all.iter().map(|it| it.latency_us).collect()), rate })
    }
}

/// Reads the JSON object that `laneway perf` and the drivers print. UCX logs to the same output.
pub fn read(output: &str) -> Result<Figures> {
    let object = output.lines().find_map(|line| serde_json::from_str::<Value>(line).ok()).unwrap_or_default();
    let figure = |key| object[key].as_f64().with_context(|| format!("no {key} was printed: {}", output.trim()));
    Ok(Figures { latency_us: figure("latency_us")?, rate: figure("rate_mps")? * 1e6 })
}
