//! `laneway run`: a program that was built for UCX, with Laneway's libucp in place of UCX's, and its libucc for Open MPI.
//!
//! It sets only what makes the program load those libraries, and nothing that changes what the program sees.

mod mca;
mod open_mpi;
mod plain;
pub mod supervise;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Error, Result, bail};

use crate::inspect::report;
use crate::output;
use crate::system::own_file;

/// Where each library is, from the command's folder: in a build, as cargo or pip installs it, and in an archive.
const LIBUCP: [&str; 3] = ["libucp.so", "libucp-laneway", "../lib/laneway/libucp.so.0"];
const LIBUCC: [&str; 3] = ["libucc.so", "libucc-laneway", "../lib/laneway/libucc.so.1"];

/// MPICH's names for its choice of network library.
const NETMOD: [&str; 3] = ["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"];

#[derive(clap::Args)]
pub struct Options {
    /// Start a rank for Open MPI 4, which has made its choices already
    #[arg(long, hide = true)]
    fork_agent: bool,
    /// When it ends, say what Laneway carried on each lane, and what fell to a slower route
    #[arg(long)]
    report: bool,
    /// Print the library and the variables for Python's `laneway.enable()`, and run nothing
    #[arg(long, hide = true)]
    describe: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Becomes the command, so that its status and its signals are its own. It returns only if that cannot start.
pub fn run(options: &Options) -> ExitCode {
    let Some((program, arguments)) = options.command.split_first() else { return ExitCode::FAILURE };
    let mut command = match prepare(options, program) {
        Ok(command) => command,
        Err(error) => return output::report(&error).into(),
    };
    if options.describe {
        return describe(&command).map_or_else(|error| output::report(&error).into(), |()| ExitCode::SUCCESS);
    }
    command.arg0(program).args(arguments);
    let cause = match options.report.then(report::Folder::new) {
        None => command.exec(),
        Some(Err(error)) => return output::report(&error).into(),
        Some(Ok(folder)) => match folder.run(&mut command) {
            Ok(status) => return status.into(),
            Err(cause) => cause,
        },
    };
    // A shell's statuses for the same.
    let status = if cause.kind() == ErrorKind::NotFound { 127 } else { 126 };
    output::report(&Error::new(cause).context(format!("cannot run {program:?}")));
    status.into()
}

fn prepare(options: &Options, program: &OsStr) -> Result<Command> {
    let library = find_library(LIBUCP)?;
    let file = options.fork_agent.then(|| open_mpi::find_rank(program)).flatten();
    let mut command = Command::new(file.as_ref().map_or(program, |file| file.as_os_str()));
    let mut preloads = preload(env::var_os("LD_PRELOAD").unwrap_or_default(), &library);
    // With this on, NIXL binds to the copy of UCX in its wheel, whatever is preloaded. The variable wins over its file.
    command.env("NIXL_UCX_DEEPBIND", "0");
    // NIXL would refuse to start on any other library than the one named.
    command.envs(env::var_os("NIXL_UCX_EXPECTED_SONAME").map(|_| ("NIXL_UCX_EXPECTED_SONAME", &library)));
    if !options.fork_agent {
        let given = mca::Parameters::read(&options.command);
        let for_ucc = open_mpi::ucc_variables(&given, &options.command);
        if !for_ucc.is_empty() {
            preloads = preload(preloads, &find_library(LIBUCC)?);
        }
        command.envs(for_ucc).envs(open_mpi::variables(&plain::path(&own_file()?)?, &given));
        command.envs(NETMOD.iter().all(|name| env::var_os(name).is_none()).then_some((NETMOD[0], "ucx")));
    }
    command.env("LD_PRELOAD", preloads);
    Ok(command)
}

/// Prints libucp's path, and then the name and the value of each variable that is set. A zero ends each of them.
fn describe(command: &Command) -> Result<()> {
    let library = OsString::from(find_library(LIBUCP)?);
    let variables = command.get_envs().flat_map(|(name, value)| [name, value.unwrap_or_default()]);
    let fields = [&*library].into_iter().chain(variables).flat_map(|field| [field.as_encoded_bytes(), b"\0"]);
    io::stdout().write_all(&fields.collect::<Vec<_>>().concat()).context("cannot write the output")
}

fn find_library(places: [&str; 3]) -> Result<String> {
    let laneway = own_file()?;
    let Some(found) = places.iter().find_map(|place| laneway.with_file_name(place).canonicalize().ok()) else {
        bail!(
            "Laneway's library is at none of {places:?} beside {laneway:?}; install Laneway again, or in a checkout \
             run `cargo build --release`"
        )
    };
    plain::path(&found)
}

/// What is preloaded already stays first, as a sanitizer's library must.
fn preload(mut list: OsString, library: &str) -> OsString {
    if !list.to_string_lossy().split([':', ' ']).any(|entry| entry == library) {
        list.push(if list.is_empty() { library.into() } else { format!(":{library}") });
    }
    list
}

/// The folders in a variable such as `PATH`.
fn folders(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map(|list| env::split_paths(&list).collect()).unwrap_or_default()
}

/// The file of a program that is named by its path, or else is in one of `folders`.
fn find_program(name: &OsStr, folders: &[PathBuf]) -> Option<PathBuf> {
    let can_run = |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(name.into()).filter(can_run);
    }
    folders.iter().map(|folder| Path::new(".").join(folder).join(name)).find(can_run)
}
