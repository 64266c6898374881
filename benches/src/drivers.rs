//! Building and starting the C programs in `peers`, which do the work of `laneway perf` on other libraries.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::contenders::{Contenders, RUN_LIMIT, Run};
use crate::rows::{Contender, ROTATED, Variant};
use crate::{Options, process, tools};

pub struct Drivers {
    folder: TempDir,
    mpiexec: PathBuf,
}

/// The name of a contender's driver, and its source.
fn source(contender: Contender) -> (&'static str, &'static str) {
    match contender {
        Contender::Libfabric => ("libfabric", include_str!("../peers/libfabric.c")),
        Contender::OpenMpi => ("mpi", include_str!("../peers/mpi.c")),
        Contender::Bare => ("bare", include_str!("../peers/bare.c")),
        _ => ("ucx", include_str!("../peers/ucx.c")),
    }
}

impl Drivers {
    /// Builds those of these rivals.
    pub fn build(options: &Options, ucx: &Path, rivals: &[Contender]) -> Result<Drivers> {
        let mut drivers = Drivers { folder: tempfile::tempdir()?, mpiexec: PathBuf::new() };
        if rivals.contains(&Contender::Ucx) || rivals.contains(&Contender::UcxBest) {
            drivers.compile(Contender::Ucx, Some((ucx, "libucp.so.0")))?;
        }
        if rivals.contains(&Contender::Libfabric) {
            let prefix = tools::libfabric(options.libfabric.as_deref())?;
            let advice = "conda-forge's libfabric has no headers; Debian's libfabric-dev has them";
            drivers.compile(Contender::Libfabric, Some((&prefix, "libfabric.so.1"))).context(advice)?;
        }
        if rivals.contains(&Contender::OpenMpi) {
            let prefix = tools::open_mpi(options.mpi.as_deref())?;
            drivers.compile(Contender::OpenMpi, Some((&prefix, "libmpi.so.40")))?;
            drivers.mpiexec = prefix.join("bin/mpiexec");
        }
        if rivals.contains(&Contender::Bare) {
            drivers.compile(Contender::Bare, None)?;
        }
        Ok(drivers)
    }

    fn program(&self, contender: Contender) -> PathBuf {
        self.folder.path().join(source(contender).0)
    }

    /// `library` is a prefix, and a file in its `lib`.
    fn compile(&self, contender: Contender, library: Option<(&Path, &str)>) -> Result<()> {
        let program = self.program(contender);
        std::fs::write(program.with_file_name("driver.h"), include_str!("../peers/driver.h"))?;
        std::fs::write(program.with_extension("c"), source(contender).1)?;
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
        let (Run { row, contender, count, .. }, Drivers { folder, mpiexec }) = (run, &self.drivers);
        let program = self.drivers.program(contender);
        let mut command = self.peer(run, if contender == Contender::OpenMpi { mpiexec } else { &program });
        if contender == Contender::OpenMpi {
            // It will not run without a home, so it gets one that holds no settings.
            command.env("HOME", folder.path());
            command.args("--allow-run-as-root --bind-to none --host localhost:2".split(' '));
            command.args("--mca pml ob1 --mca btl self,sm".split(' ')).arg(&program);
        }
        let rotated = if row.variant == Variant::Rotate { ROTATED } else { 0 };
        let numbers = [row.size, count, (row.variant == Variant::Read).into(), rotated];
        command.arg(row.test).args(numbers.map(|number| number.to_string())).arg(cpus.join(","));
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bare_way_carries_the_right_bytes() {
        let drivers = Drivers { folder: tempfile::tempdir().unwrap(), mpiexec: PathBuf::new() };
        drivers.compile(Contender::Bare, None).unwrap();
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let cpus: Vec<_> = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let cpus = format!("{},{}", cpus[0], cpus[cpus.len() - 1]);
        for way in ["ring", "streamed", "pull", "split", "socket", "batched"] {
            for test in ["tag_lat", "tag_bw"] {
                let mut command = Command::new(drivers.program(Contender::Bare));
                command.env("BARE_WAY", way).args([test, "20001", "5", "1", "0", &cpus]);
                let figures = crate::contenders::read(&process::output(&mut command, RUN_LIMIT).unwrap()).unwrap();
                assert!(figures.rate > 0.0 && figures.latency_us > 0.0, "{way} {test}");
            }
        }
    }
}
