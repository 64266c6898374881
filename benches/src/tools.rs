//! Finding, building or installing what is measured.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process;

const UCX_VERSION: &str = "1.22";
const MOONCAKE: [&str; 2] = ["mooncake-transfer-engine-non-cuda==0.3.13.post1", "numpy==2.6.0"];
const BUILD_LIMIT: Duration = Duration::from_secs(1800);

pub fn workspace() -> PathBuf {
    let benches = Path::new(env!("CARGO_MANIFEST_DIR"));
    benches.parent().unwrap_or(benches).into()
}

/// Builds one program for release, and returns its file.
pub fn build(arguments: &[&str]) -> Result<PathBuf> {
    eprintln!("cargo build --release {}", arguments.join(" "));
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace()).args(["build", "--release", "--message-format=json-render-diagnostics"]);
    let messages = process::output(cargo.args(arguments), BUILD_LIMIT)?;
    let program = |line: &str| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.into());
    messages.lines().rev().find_map(program).context("cargo built no program")
}

pub fn laneway(given: Option<&Path>) -> Result<PathBuf> {
    given.map_or_else(|| build(&[]), find)
}

/// UCX's prefix.
pub fn ucx(given: Option<&Path>) -> Result<PathBuf> {
    let prefix = given.map(PathBuf::from).or_else(|| std::env::var_os("UCX_PREFIX").map(PathBuf::from));
    let prefix = prefix.map_or_else(install_ucx, Ok)?;
    let about = process::output(Command::new(prefix.join("bin/ucx_info")).arg("-v"), Duration::from_secs(30))
        .with_context(|| format!("{} is not where UCX is installed; give its prefix with --ucx", prefix.display()))?;
    let version = about.lines().next().unwrap_or_default().trim_start_matches(['#', ' ']);
    ensure!(version.contains(&format!(" {UCX_VERSION}.")), "the targets are for UCX {UCX_VERSION}, not {version:?}");
    Ok(prefix.canonicalize()?)
}

/// libfabric's prefix. Its driver checks the version.
pub fn libfabric(given: Option<&Path>) -> Result<PathBuf> {
    given.map_or_else(|| install("libfabric", &["libfabric=2.6"]).context("give its prefix with --libfabric"), find)
}

/// Open MPI's prefix.
pub fn open_mpi(given: Option<&Path>) -> Result<PathBuf> {
    let install = || install("openmpi", &["openmpi=5", "ucc"]).context("give its prefix with --mpi");
    let prefix = given.map_or_else(install, find)?;
    let about = process::output(Command::new(prefix.join("bin/mpiexec")).arg("--version"), Duration::from_secs(30))?;
    ensure!(about.contains("(Open MPI) 5."), "the targets are for Open MPI 5, not {:?}", about.lines().next());
    Ok(prefix)
}

pub fn find(given: &Path) -> Result<PathBuf> {
    given.canonicalize().with_context(|| format!("cannot find {}", given.display()))
}

/// The folder of UCX's clients, which are installed if they are needed and missing.
pub fn clients(are_needed: bool) -> Result<PathBuf> {
    let root = workspace();
    if are_needed && !root.join("target/clients/wheels/requirements.txt").exists() {
        eprintln!("installing UCX's clients from conda-forge in target/clients");
        process::output(&mut Command::new(root.join("tests/ucp/install.sh")), BUILD_LIMIT)?;
    }
    Ok(root.join("target/clients"))
}

pub fn python_with_nixl() -> Result<PathBuf> {
    Ok(clients(true)?.join("wheels/bin/python"))
}

/// Installs Mooncake's transfer engine from PyPI in an environment that `python` makes, unless that has been done.
pub fn python_with_mooncake(python: &Path) -> Result<PathBuf> {
    let folder = workspace().join("target/mooncake");
    let (own, receipt) = (folder.join("bin/python"), folder.join("installed"));
    if std::fs::read_to_string(&receipt).ok() != Some(MOONCAKE.join(" ")) {
        eprintln!("installing {} from PyPI in {}", MOONCAKE.join(" "), folder.display());
        process::output(Command::new(python).args(["-m", "venv", "--clear"]).arg(&folder), BUILD_LIMIT)?;
        process::output(Command::new(&own).args(["-m", "pip", "install", "--no-deps"]).args(MOONCAKE), BUILD_LIMIT)
            .context("cannot install Mooncake; `--filter nixl` leaves it out")?;
        std::fs::write(receipt, MOONCAKE.join(" "))?;
    }
    Ok(own)
}

fn install_ucx() -> Result<PathBuf> {
    install("ucx", &[&format!("ucx={UCX_VERSION}.0")]).context("give UCX's prefix with --ucx")
}

/// Installs packages from conda-forge in a folder of `target`, unless that has been done, and returns it.
fn install(folder: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = workspace().join("target").join(folder);
    if !prefix.join("lib").exists() {
        eprintln!("installing {} from conda-forge in {}", packages.join(" "), prefix.display());
        let mut micromamba = Command::new("micromamba");
        micromamba.args(["create", "-y", "-p"]).arg(&prefix).args(["-c", "conda-forge"]).args(packages);
        process::output(&mut micromamba, BUILD_LIMIT).with_context(|| format!("cannot install {folder}"))?;
    }
    Ok(prefix)
}
