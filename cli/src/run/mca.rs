//! The parameters that a user and a site have given Open MPI. A variable hides the value in their files.

use std::collections::HashMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::{find_program, folders};

const LAUNCHERS: [&str; 6] = ["mpirun", "mpiexec", "orterun", "prterun", "oshrun", "shmemrun"];
/// The launcher's options that name files of parameters.
const FILE_OPTIONS: [&str; 2] = ["tune", "am"];

/// The texts of the files, the strongest first.
pub struct Parameters {
    /// The launcher's own `--mca`, which wins over any variable.
    options: HashMap<String, String>,
    user: Vec<String>,
    site: Vec<String>,
}

impl Parameters {
    pub fn read(command: &[OsString]) -> Parameters {
        let texts = |files: Vec<PathBuf>| files.iter().filter_map(|file| read(file)).collect();
        let options = command.windows(3).filter(|words| words[0] == "--mca" || words[0] == "-mca");
        let options = options.map(|words| (words[1].display().to_string(), words[2].display().to_string()));
        Parameters { options: options.collect(), user: texts(user_files(command)), site: texts(site_files(command)) }
    }

    /// The user's value for the parameter of a variable such as `OMPI_MCA_pml`.
    pub fn users(&self, variable: &str) -> Option<String> {
        env::var(variable).ok().or_else(|| find(&self.user, variable))
    }

    /// The same, with the launcher's options too.
    pub fn chosen(&self, variable: &str) -> Option<String> {
        self.options.get(variable.split_once("_MCA_")?.1).cloned().or_else(|| self.users(variable))
    }

    /// The user's value, or else the site's.
    pub fn in_force(&self, variable: &str) -> Option<String> {
        self.users(variable).or_else(|| find(&self.site, variable))
    }
}

fn read(file: &Path) -> Option<String> {
    // Reading a pipe would take its text from Open MPI.
    let bytes = file.is_file().then(|| std::fs::read(file).ok())??;
    Some(String::from_utf8_lossy(&bytes).into())
}

fn user_files(command: &[OsString]) -> Vec<PathBuf> {
    let is_file_option = |word: &OsString| {
        word.to_str().is_some_and(|word| word.starts_with('-') && FILE_OPTIONS.contains(&word.trim_start_matches('-')))
    };
    let options = command.windows(2).filter(|pair| is_file_option(&pair[0])).map(|pair| pair[1].clone());
    let lists: Vec<_> = options.chain(env::var_os("OMPI_MCA_mca_base_param_files")).collect();
    let mut files = Vec::new();
    for list in lists {
        files.extend(list.to_string_lossy().split([',', ':']).map(PathBuf::from));
    }
    if let Some(home) = env::var_os("HOME").map(PathBuf::from) {
        files.extend([".openmpi", ".pmix"].map(|folder| home.join(folder).join("mca-params.conf")));
    }
    files
}

/// The launcher that a command names.
pub fn launcher(command: &[OsString]) -> Option<&OsString> {
    command.iter().find(|word| Path::new(word).file_stem().is_some_and(|it| LAUNCHERS.map(Some).contains(&it.to_str())))
}

/// A program's own file, behind any links.
pub fn resolve(program: &OsStr) -> Option<PathBuf> {
    find_program(program, &folders("PATH"))?.canonicalize().ok()
}

/// Those of the launcher that the command names, or else of the one on the path, which a script would run.
fn site_files(command: &[OsString]) -> Vec<PathBuf> {
    let launcher = resolve(launcher(command).map_or(LAUNCHERS[0].as_ref(), |word| word));
    let prefix = env::var_os("OPAL_PREFIX").map(PathBuf::from).or_else(|| Some(launcher?.parent()?.parent()?.into()));
    let folders: Vec<PathBuf> = match (env::var_os("OPAL_SYSCONFDIR"), prefix) {
        (Some(folder), _) => vec![folder.into()],
        // Debian's packages, and Red Hat's.
        (_, Some(prefix)) if prefix == Path::new("/usr") => vec!["/etc/openmpi".into(), "/etc".into()],
        (_, Some(prefix)) if prefix == Path::new("/usr/lib64/openmpi") => {
            vec![format!("/etc/openmpi-{}", env::consts::ARCH).into(), "/etc".into()]
        }
        (_, prefix) => prefix.iter().map(|prefix| prefix.join("etc")).collect(),
    };
    let files = |folder: PathBuf| ["openmpi", "pmix"].map(|name| folder.join(format!("{name}-mca-params.conf")));
    folders.into_iter().flat_map(files).collect()
}

/// The last value in the first file that has one. A line is `name = value`, or has any number of `--mca name value`.
fn find(texts: &[String], variable: &str) -> Option<String> {
    let (_, name) = variable.split_once("_MCA_")?;
    let in_line = |line: &str| {
        let line = line.split('#').next()?.trim();
        if !line.starts_with('-') {
            return line.split_once('=').filter(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().into());
        }
        let mut options = line.split("-mca ").filter_map(|option| option.trim().split_once(char::is_whitespace));
        let value = options.find(|(key, _)| *key == name)?.1.trim();
        let quoted = value.strip_prefix('"').and_then(|rest| rest.split('"').next());
        quoted.or(value.split_whitespace().next()).map(String::from)
    };
    texts.iter().find_map(|text| text.lines().rev().find_map(in_line))
}
