//! `laneway run`: a program that was built for UCX, with Laneway's libucp in place of UCX's.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Error, Result, bail};

use crate::output;

/// Where the library is, from the command's folder: in a build, and in an unpacked archive.
const PLACES: [&str; 2] = ["libucp.so", "../lib/laneway/libucp.so.0"];

/// What makes MPI libraries choose UCX. A variable that is set already is left as it is.
const CHOICES: [(&str, &str); 7] = [
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_osc", "ucx,sm"),
    ("OMPI_MCA_spml", "ucx"),
    // Open MPI otherwise uses UCX only on a few adapters.
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
    // MPICH otherwise keeps the messages within a host to itself.
    ("MPIR_CVAR_NOLOCAL", "1"),
];

#[derive(clap::Args)]
pub struct Options {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Becomes the command, so that its status and its signals are its own. It returns only if that cannot start.
pub fn run(options: &Options) -> ExitCode {
    let Some((program, arguments)) = options.command.split_first() else { return ExitCode::FAILURE };
    let variables = match library().map(|library| variables(&library)) {
        Ok(variables) => variables,
        Err(error) => return output::report(&error).into(),
    };
    let cause = Command::new(program).args(arguments).envs(variables).exec();
    // A shell's statuses for the same.
    let status = if cause.kind() == ErrorKind::NotFound { 127 } else { 126 };
    output::report(&Error::new(cause).context(format!("cannot run {program:?}")));
    status.into()
}

fn library() -> Result<String> {
    let command = env::current_exe().context("cannot find this command's own file")?;
    let places = PLACES.map(|place| command.with_file_name(place));
    let Some(found) = places.iter().find_map(|place| place.canonicalize().ok()) else {
        bail!(
            "Laneway's libucp is neither at {:?} nor at {:?}; `cargo build --release` builds it",
            places[0],
            places[1]
        )
    };
    // The loader splits its list at spaces and colons, and expands dollars. Launchers pass it through a shell.
    match found.to_str().filter(|path| path.chars().all(|it| it.is_alphanumeric() || "/._+-@,".contains(it))) {
        Some(path) => Ok(path.into()),
        None => bail!("{found:?} cannot be preloaded; move it to a path of letters, digits and any of /._+-@,"),
    }
}

fn variables(library: &str) -> Vec<(&'static str, OsString)> {
    // What is preloaded already stays first, as a sanitizer's library must.
    let mut preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    preload.push(if preload.is_empty() { library.into() } else { format!(":{library}") });

    // Open MPI gives ranks on other hosts only its own variables. These two, for versions 4 and 5, add to them, and
    // unlike its `mca_base_env_list` they leave the user free to pass `-x`.
    let agent = format!("env LD_PRELOAD={}", preload.to_string_lossy().replace(' ', ":"));
    let passing = [
        ("OMPI_MCA_orte_fork_agent", agent.as_str()),
        ("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*,LD_PRELOAD,LANEWAY_*,UCX_*"),
    ];
    let unset = CHOICES.into_iter().chain(passing).filter(|(name, _)| env::var_os(name).is_none());
    unset.map(|(name, value)| (name, value.into())).chain([("LD_PRELOAD", preload)]).collect()
}
