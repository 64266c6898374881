//! Building and starting the C programs in `peers`, which do the work of `laneway perf` on other libraries and interfaces.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::contenders::{Contenders, RUN_LIMIT, Run};
use crate::rows::{Contender, Interface, ROTATED, Row, Variant};
use crate::{Options, process, tools};

pub struct Drivers {
    folder: TempDir,
    mpiexec: PathBuf,
    /// The folder of the libfabric that its driver runs on.
    pub libfabric: PathBuf,
    /// The example `interfaces`.
    in_rust: PathBuf,
}

/// A program's name, and its source.
type Driver = (&'static str, &'static str);

const UCX: Driver = ("ucx", include_str!("../peers/ucx.c"));
const ON_LIBUCP: Driver = ("libucp", UCX.1);
const LANEWAY: Driver = ("laneway", include_str!("../peers/laneway.c"));
const LIBFABRIC: Driver = ("libfabric", include_str!("../peers/libfabric.c"));
const MPI: Driver = ("mpi", include_str!("../peers/mpi.c"));
const ALLREDUCE: Driver = ("allreduce", include_str!("allreduce.c"));
const PATTERNS: Driver = ("mpi_patterns", include_str!("../peers/mpi_patterns.c"));
const BARE: Driver = ("bare", include_str!("../peers/bare.c"));

impl Drivers {
    fn none() -> Result<Drivers> {
        let (mpiexec, libfabric, in_rust) = Default::default();
        Ok(Drivers { folder: tempfile::tempdir()?, mpiexec, libfabric, in_rust })
    }

    /// Builds those that these rows need.
    pub fn build(options: &Options, ucx: &Path, laneway: &Path, rows: &[&Row]) -> Result<Drivers> {
        let mut drivers = Drivers::none()?;
        let is_needed = |rival| rows.iter().any(|row| row.has_rival(rival));
        if is_needed(Contender::Ucx) || is_needed(Contender::UcxBest) {
            drivers.compile(UCX, Some((ucx, "libucp.so.0")))?;
        }
        if is_needed(Contender::Libfabric) {
            let prefix = tools::libfabric(options.libfabric.as_deref())?;
            let advice = "conda-forge's libfabric has no headers; Debian's libfabric-dev has them";
            drivers.compile(LIBFABRIC, Some((&prefix, "libfabric.so.1"))).context(advice)?;
            drivers.libfabric = prefix.join("lib");
        }
        if is_needed(Contender::OpenMpi) || rows.iter().any(|row| row.is_collective()) {
            let prefix = tools::open_mpi(options.mpi.as_deref())?;
            [MPI, ALLREDUCE, PATTERNS]
                .into_iter()
                .try_for_each(|it| drivers.compile(it, Some((&prefix, "libmpi.so.40"))))?;
            drivers.mpiexec = prefix.join("bin/mpiexec");
        }
        if is_needed(Contender::Bare) {
            drivers.compile(BARE, None)?;
        }
        if rows.iter().any(|row| matches!(row.ours, Contender::Through(_))) {
            drivers.build_on_laneway(options, ucx, laneway)?;
        }
        Ok(drivers)
    }

    /// Makes a prefix of the libraries that lie beside the command, and builds a program on each interface.
    fn build_on_laneway(&mut self, options: &Options, ucx: &Path, laneway: &Path) -> Result<()> {
        self.in_rust = match options.laneway {
            Some(_) => tools::find(&laneway.with_file_name("examples/interfaces"))?,
            None => tools::build(&["--package=laneway-benches", "--package=laneway-cli", "--example=interfaces"])?,
        };
        let prefix = self.folder.path().join("prefix");
        ["lib", "include"].into_iter().try_for_each(|folder| std::fs::create_dir_all(prefix.join(folder)))?;
        std::fs::write(prefix.join("include/laneway.h"), include_str!("../../bindings/c/include/laneway.h"))?;
        for folder in ["include/ucp", "include/ucs"] {
            symlink(ucx.join(folder), prefix.join(folder))?;
        }
        for (driver, file, soname) in
            [(LANEWAY, "liblaneway.so", "liblaneway.so.1"), (ON_LIBUCP, "libucp.so", "libucp.so.0")]
        {
            symlink(tools::find(&laneway.with_file_name(file))?, prefix.join("lib").join(soname))?;
            self.compile(driver, Some((&prefix, soname)))?;
        }
        Ok(())
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn program(&self, (name, _): Driver) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `library` is a prefix, and a file in its `lib`.
    fn compile(&self, driver: Driver, library: Option<(&Path, &str)>) -> Result<()> {
        let program = self.program(driver);
        std::fs::write(program.with_file_name("driver.h"), include_str!("../peers/driver.h"))?;
        std::fs::write(program.with_extension("c"), driver.1)?;
        let mut cc = Command::new("cc");
        cc.args(["-O3", "-pthread", "-o"]).arg(&program).arg(program.with_extension("c"));
        if let Some((prefix, file)) = library {
            let folder = prefix.join("lib");
            cc.arg("-isystem").arg(prefix.join("include")).arg(folder.join(file));
            // The older kind of search path, which wins over LD_LIBRARY_PATH.
            cc.args(["-Wl,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker"]).arg(folder);
        }
        process::output(&mut cc, RUN_LIMIT).map(drop)
    }
}

impl Contenders {
    pub fn driver(&self, run: Run, cpus: &[String]) -> Command {
        let Run { row, contender, count, .. } = run;
        let mut command = match contender {
            Contender::OpenMpi => self.on_open_mpi(run),
            Contender::Libfabric => self.peer(run, &self.drivers.program(LIBFABRIC)),
            Contender::Bare => self.peer(run, &self.drivers.program(BARE)),
            Contender::Through(interface) => self.on_interface(run, interface),
            _ => self.peer(run, &self.drivers.program(UCX)),
        };
        let rotated = match row.variant {
            Variant::Rotate => ROTATED,
            Variant::Window(width) => {
                command.env("DRIVER_WINDOW", width.to_string());
                width * row.size
            }
            _ => 0,
        };
        let numbers = [row.size, count, (row.variant == Variant::Read).into(), rotated];
        command.arg(row.test).args(numbers.map(|number| number.to_string())).arg(cpus.join(","));
        command
    }

    fn on_interface(&self, run: Run, interface: Interface) -> Command {
        let program = match interface {
            Interface::Libucp => return self.peer(run, &self.drivers.program(ON_LIBUCP)),
            Interface::C => self.drivers.program(LANEWAY),
            _ => self.drivers.in_rust.clone(),
        };
        let mut command = self.peer(run, &program);
        let pollers: Vec<_> = self.cpus[2..run.row.all_cpus()].iter().map(usize::to_string).collect();
        command.env("LANEWAY_TRANSPORTS", run.row.transport).env("LANEWAY_DEVICES", "memory,lo");
        command.env("DRIVER_INTERFACE", interface.word()).env("DRIVER_POLLERS", pollers.join(","));
        command
    }

    /// A run's program behind `mpiexec`, as yet with no arguments.
    pub fn on_open_mpi(&self, run: Run) -> Command {
        let mut command = self.client(run, &self.drivers.mpiexec);
        // It will not run without a home, so it gets one that holds no settings.
        command.env("HOME", self.drivers.folder.path());
        command.args(["--allow-run-as-root", "--bind-to", "none", "--host", &format!("localhost:{}", run.row.cpus())]);
        let layer = match run.contender {
            Contender::OpenMpi => "--mca pml ob1 --mca btl self,sm",
            _ => "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any",
        };
        command.args(layer.split(' '));
        let collectives = match run.contender {
            Contender::Ucc => "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100",
            Contender::Libucc => "",
            _ => "--mca coll_ucc_enable 0",
        };
        command.args(collectives.split_whitespace());
        let program = if run.row.is_collective() { run.row.mpi_step().map_or(ALLREDUCE, |_| PATTERNS) } else { MPI };
        command.arg(self.drivers.program(program));
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bare_way_carries_the_right_bytes() {
        let drivers = Drivers::none().unwrap();
        drivers.compile(BARE, None).unwrap();
        let cpus = laneway_measure::cpus::allowed().unwrap();
        let cpus = format!("{},{}", cpus[0], cpus[cpus.len() - 1]);
        for way in ["ring", "streamed", "pull", "split", "socket", "roomy", "batched"] {
            for test in ["tag_lat", "tag_bw"] {
                let mut command = Command::new(drivers.program(BARE));
                command.env("BARE_WAY", way).args([test, "20001", "5", "1", "0", &cpus]);
                let figures = crate::contenders::read(&process::output(&mut command, RUN_LIMIT).unwrap()).unwrap();
                assert!(figures.rate > 0.0 && figures.latency_us > 0.0, "{way} {test}");
            }
        }
    }
}
