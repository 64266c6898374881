//! What makes Open MPI load UCX, on every host.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::mca::{self, Parameters};
use super::{find_program, folders};

/// The variables that have Open MPI 5 call UCC. There are none for another launcher, or if the user has made a choice.
pub fn ucc_variables(given: &Parameters, command: &[OsString]) -> Vec<(&'static str, &'static str)> {
    // The launchers of Open MPI 4 and of MPICH are links to files with other names.
    let file = mca::launcher(command).and_then(|launcher| mca::resolve(launcher));
    let choices = ["OMPI_MCA_coll", "OMPI_MCA_coll_ucc_enable", "OMPI_MCA_coll_tuned_use_dynamic_rules"];
    if file.is_none_or(|file| file.file_stem() != Some("mpirun".as_ref()))
        || choices.iter().any(|choice| given.chosen(choice).is_some())
        // With another, the ranks of a communicator may know it by different numbers.
        || given.chosen("OMPI_MCA_pml").is_some_and(|pml| pml != "ucx")
    {
        return Vec::new();
    }
    let all = [("OMPI_MCA_coll_ucc_enable", "1"), ("OMPI_MCA_coll_ucc_priority", "100")];
    all.into_iter().filter(|(name, _)| given.users(name).is_none()).collect()
}

/// The variables to set in any case. Open MPI's own `--mca` wins over each.
pub fn variables(laneway: &str, given: &Parameters) -> Vec<(&'static str, String)> {
    let mut variables = Vec::new();
    // A site's choice gives way, since distributions turn UCX off there. The user's own stays.
    if given.users("OMPI_MCA_pml").is_none() {
        variables.push(("OMPI_MCA_pml", "ucx".into()));
    }
    // The pml otherwise gives up unless it finds one of a few adapters. Allowing any *device* as well would also put
    // UCX's one-sided component before the others.
    if std::env::var_os("OMPI_MCA_pml_ucx_tls").is_none() {
        variables.push(("OMPI_MCA_pml_ucx_tls", "any".into()));
    }

    // Ranks on other hosts get only Open MPI's own variables. These two, for versions 4 and 5, add the library, and
    // unlike `mca_base_env_list` they leave the user free to pass `-x`. Each extends what is in force.
    const AGENT: &str = "OMPI_MCA_orte_fork_agent";
    let (ours, theirs) = (format!("{laneway} run --fork-agent --"), given.in_force(AGENT).unwrap_or_default());
    variables.push((AGENT, format!("{ours} {}", theirs.trim_start_matches(&ours).trim()).trim_end().into()));

    const PASSED: &str = "PMIX_MCA_pmdl_ompi_include_envars";
    let theirs = given.in_force(PASSED).unwrap_or_else(|| "OMPI_*,OPAL_*".into());
    let ours = ["LD_PRELOAD", "LANEWAY_*", "NIXL_UCX_DEEPBIND"];
    let names = theirs.split(',').filter(|name| !name.is_empty() && !ours.contains(name));
    variables.push((PASSED, names.chain(ours).collect::<Vec<_>>().join(",")));
    variables
}

/// Finds a rank's program as Open MPI 4 does without a fork agent: by `--path`, `PATH` and the working directory.
pub fn find_rank(program: &OsStr) -> Option<PathBuf> {
    find_program(program, &[folders("OMPI_exec_path"), folders("PATH"), vec![".".into()]].concat())
}
