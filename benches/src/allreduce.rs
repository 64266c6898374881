//! `laneway perf allreduce` beside Open MPI 5's allreduce and UCC's, in turn on the same cores.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::pairs::{MOST_DRIFT, TRIES, median};
use crate::{Options, contenders, line, process, report, tools};

const LIMIT: Duration = Duration::from_secs(120);

/// Each size in bytes, and the least speed-up that two ranks are to have there.
const SIZES: [(u64, Option<f64>); 3] = [(8, Some(1.0)), (64 << 10, None), (16 << 20, Some(1.3))];

/// The ways to run Open MPI, of which the fastest is the rival.
const RIVALS: [(&str, &str); 3] = [
    ("own, ob1", "--mca pml ob1 --mca btl self,sm"),
    ("own, UCX", "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"),
    (
        "UCC",
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \
         --mca coll_ucc_enable 1 --mca coll_ucc_priority 100",
    ),
];

/// Laneway's side comes after the rivals'.
const LANEWAY: usize = RIVALS.len();

struct Bench<'a> {
    laneway: PathBuf,
    mpi: PathBuf,
    program: PathBuf,
    /// One for each rank.
    cpus: Vec<usize>,
    options: &'a Options,
}

/// Microseconds for each side, and nanoseconds for a cache line meanwhile.
struct Round([f64; LANEWAY + 1], f64);

impl Bench<'_> {
    fn rival(&self, side: usize, size: u64, count: u64) -> Command {
        let mut command = contenders::command(&self.mpi.join("bin/mpiexec"), &self.options.env);
        // It will not run without a home, so it gets one that holds no settings.
        command.env("UCX_NET_DEVICES", "lo").envs(self.program.parent().map(|folder| ("HOME", folder)));
        command.args(["--allow-run-as-root", "--bind-to", "none", "--host", &format!("localhost:{}", self.cpus.len())]);
        command.args(RIVALS[side].1.split(' ')).arg(&self.program).args([size, count].map(|it| it.to_string()));
        command.args(self.cpus.iter().map(usize::to_string));
        command
    }

    fn time(&self, side: usize, size: u64, count: u64) -> Result<f64> {
        if side < LANEWAY {
            let output = process::output(&mut self.rival(side, size, count), LIMIT)?;
            let figure = output.lines().find_map(|line| line.strip_prefix("microseconds ")?.parse().ok());
            return figure.with_context(|| format!("Open MPI printed no figure: {output}"));
        }
        let cpus = self.cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let arguments =
            format!("perf allreduce --json --ranks {} --cpus {cpus} --size {size} -n {count}", self.cpus.len());
        let output =
            process::output(contenders::command(&self.laneway, &self.options.env).args(arguments.split(' ')), LIMIT)?;
        serde_json::from_str::<Value>(&output)?["latency_us"].as_f64().context("laneway printed no figure")
    }

    /// Open MPI falls back to its own collectives without a word if UCC does not start.
    fn check_ucc(&self) -> Result<()> {
        let trace = process::output(self.rival(LANEWAY - 1, 8, 1).env("UCC_COLL_TRACE", "info"), LIMIT)?;
        ensure!(trace.contains("Allreduce"), "this Open MPI does not use UCC when asked to: {trace}");
        Ok(())
    }

    /// The rounds during which the cores stayed put, and how many others there were.
    fn compare(&self, size: u64) -> Result<(Vec<Round>, usize)> {
        let calibrate = |side| {
            let each = self.time(side, size, ((64 << 20) / size).clamp(4, 20_000))?;
            Ok(((self.options.time * 1000) as f64 / each).max(4.0) as u64)
        };
        let counts = (0..=LANEWAY).map(calibrate).collect::<Result<Vec<_>>>()?;
        let (wanted, time_line) = (usize::from(self.options.pairs), || line::time(self.cpus[0], self.cpus[1]));
        let (mut kept, mut dropped) = (Vec::new(), 0);
        while kept.len() < wanted && kept.len() + dropped < TRIES * wanted {
            let (mut figures, mut lines) = ([0.0; LANEWAY + 1], vec![time_line()?]);
            for side in (0..=LANEWAY).map(|turn| (turn + kept.len()) % (LANEWAY + 1)) {
                figures[side] = self.time(side, size, counts[side])?;
                lines.push(time_line()?);
            }
            lines.sort_by(f64::total_cmp);
            if lines[lines.len() - 1] <= lines[0] * MOST_DRIFT {
                kept.push(Round(figures, median(lines)));
            } else {
                dropped += 1;
            }
        }
        Ok((kept, dropped))
    }

    fn row(&self, size: u64, target: Option<f64>) -> Result<()> {
        let (rounds, dropped) = self.compare(size)?;
        let middle = |of: &dyn Fn(&Round) -> f64| median(rounds.iter().map(of).collect());
        let figures: [f64; LANEWAY + 1] = std::array::from_fn(|side| middle(&|round| round.0[side]));
        let best = (0..LANEWAY).min_by(|&a, &b| figures[a].total_cmp(&figures[b])).unwrap_or_default();
        let ratios: Vec<_> = rounds.iter().map(|round| round.0[best] / round.0[LANEWAY]).collect();
        let [least, most] = [f64::min, f64::max].map(|pick| ratios.iter().copied().fold(f64::NAN, pick));
        let (ratio, line_ns) = (median(ratios), middle(&|round| round.1));
        let verdict = match target {
            _ if rounds.len() < self.options.pairs.into() => "too few pairs",
            Some(target) => report::verdict(ratio >= target),
            None => "",
        };
        if self.options.json {
            let rivals: serde_json::Map<_, _> =
                RIVALS.iter().zip(figures).map(|(it, us)| (it.0.into(), us.into())).collect();
            return report::line(json!({
                "row": format!("allreduce {size}"), "ranks": self.cpus.len(), "size": size, "unit": "µs",
                "laneway": figures[LANEWAY], "open_mpi": rivals, "ratio": ratio,
                "least_ratio": least, "most_ratio": most,
                "line_ns": line_ns, "kept": rounds.len(), "dropped": dropped, "target": target, "verdict": verdict,
            }));
        }
        columns(
            &size.to_string(),
            figures.map(report::figure),
            [
                &format!("{ratio:.2}x"),
                &format!("{least:.2} to {most:.2}"),
                &format!("{line_ns:.0}"),
                &format!("{}/{dropped}", rounds.len()),
                &format!("{} {verdict}", target.map(|it| format!("≥ {it}")).unwrap_or_default()),
            ],
        )
    }
}

fn columns(
    size: &str,
    figures: [String; LANEWAY + 1],
    [ratio, spread, line_ns, pairs, target]: [&str; 5],
) -> Result<()> {
    let figures = figures.map(|figure| format!("{figure:>10}")).concat();
    report::line(format!("{size:>9}{figures} {ratio:>9}  {spread:<13} {line_ns:>7} {pairs:>12}  {target}").trim_end())
}

fn open_mpi(given: Option<&Path>) -> Result<PathBuf> {
    let prefix = match given {
        Some(prefix) => prefix.canonicalize().with_context(|| format!("cannot find {}", prefix.display()))?,
        None => tools::install("openmpi", &["openmpi=5", "ucc"]).context("give Open MPI's prefix with --mpi")?,
    };
    let about = process::output(Command::new(prefix.join("bin/mpiexec")).arg("--version"), LIMIT)?;
    ensure!(about.contains("(Open MPI) 5."), "the targets are for Open MPI 5, not {:?}", about.lines().next());
    Ok(prefix)
}

pub fn run(options: &Options) -> Result<()> {
    let (ranks, mut cpus) = (usize::from(options.ranks), line::choose_cpus(&options.cpus)?);
    ensure!(cpus.len() >= ranks, "{ranks} ranks need a CPU each, and there are {}", cpus.len());
    cpus.truncate(ranks);
    let (laneway, mpi) = (tools::laneway(options.laneway.as_deref())?, open_mpi(options.mpi.as_deref())?);

    let folder = tempfile::tempdir()?;
    let (source, program) = (folder.path().join("allreduce.c"), folder.path().join("allreduce"));
    std::fs::write(&source, include_str!("allreduce.c"))?;
    let mut compile = Command::new("cc");
    compile
        .args(["-O2", "-Wall", "-Wextra", "-Werror", "-o"])
        .arg(&program)
        .arg(&source)
        .arg("-I")
        .arg(mpi.join("include"));
    process::output(
        compile.arg(mpi.join("lib/libmpi.so")).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(mpi.join("lib")),
        LIMIT,
    )?;

    process::leave_network().context("Open MPI listens on every interface, so it runs only in a network namespace")?;
    let bench = Bench { laneway, mpi, program, cpus, options };
    bench.check_ucc()?;
    if !options.json {
        report::line(format_args!(
            "allreduce of f32 on CPUs {:?}, in µs, beside {}\n",
            bench.cpus,
            bench.mpi.display()
        ))?;
        let names = std::array::from_fn(|side| RIVALS.get(side).map_or("Laneway", |rival| rival.0).into());
        columns("bytes", names, ["speed-up", "spread", "line ns", "kept/dropped", "target"])?;
    }
    let sizes = if options.sizes.is_empty() { SIZES.map(|(size, _)| size).to_vec() } else { options.sizes.clone() };
    sizes
        .into_iter()
        .try_for_each(|size| bench.row(size, SIZES.iter().find(|it| it.0 == size && ranks == 2).and_then(|it| it.1)))
}
