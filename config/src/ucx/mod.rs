//! UCX's settings, for programs that were written for UCX: `UCX_*` variables and `ucx.conf`.
//!
//! Only the libucp layer and `laneway config --from-ucx` use this. [`Settings::load`] reads none of it, since real UCX
//! may share its process.
//!
//! ```
//! let mut config = laneway_config::ucx::Config::read_from(Some("MPI"), None, [("UCX_MPI_TLS", "sm,self")])?;
//! config.modify("RNDV_THRESH", "8k")?;
//! let settings = config.settings_alone()?;
//! assert_eq!(settings.transports().to_string(), "mm,self");
//! assert_eq!(settings.rendezvous_threshold(), Some(8192));
//! # Ok::<(), laneway_config::Error>(())
//! ```

mod conf;
mod host;
mod meanings;
mod transports;

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

use self::meanings::Meaning;
pub use self::transports::RDMA;
pub(crate) use self::transports::plugins_of;
use crate::assignment::{Assignment, Raw, unquoted};
use crate::error::{Error, Origin, quoted};
use crate::load::{self, Variables};
use crate::{Settings, forms};

/// What UCX would have been told.
#[derive(Clone, Debug)]
pub struct Config {
    /// The weakest first.
    typed: Vec<Typed>,
}

/// One of UCX's settings as it was typed, and what it became.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its name, such as `UCX_TLS`.
    pub name: String,
    /// Its value.
    pub value: String,
    /// The variable, or the file and line.
    pub origin: String,
    /// Laneway's names and values for it.
    pub settings: Vec<(String, String)>,
    /// Why it has no effect, or how its effect differs. It may be empty.
    pub note: String,
}

#[derive(Clone, Debug)]
struct Typed {
    name: String,
    /// The name without `UCX_` and the client's prefix.
    key: String,
    value: String,
    origin: Origin,
}

impl Config {
    /// Reads `ucx.conf` in `$HOME` and `$UCX_CONFIG_DIR`, then `file`, then the `UCX_*` variables. Each wins over those
    /// before it. For a client whose `prefix` is `MPI`, `UCX_MPI_TLS` and `MPI_UCX_TLS` win over `UCX_TLS`.
    ///
    /// A name with no meaning here is never an error. A value that makes no sense for a known name is one.
    pub fn read(prefix: Option<&str>, file: Option<&Path>) -> Result<Config, Error> {
        Config::read_from(prefix, file, std::env::vars_os())
    }

    /// As [`Config::read`], with another environment.
    pub fn read_from(
        prefix: Option<&str>,
        file: Option<&Path>,
        environment: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Config, Error> {
        let variables = load::variables(environment);
        let mut typed = Vec::new();
        for path in files(&variables).chain(file.map(Path::to_owned)).filter(|path| path.exists()) {
            typed.extend(ranked(prefix, conf::read(&path)?));
        }
        let exported = variables.iter().map(|(name, value)| {
            let name = name.to_string_lossy().into_owned();
            (name.clone(), value.to_string_lossy().into_owned(), Origin::Variable(name))
        });
        typed.extend(ranked(prefix, exported));
        let config = Config { typed };
        config.settings_alone()?;
        Ok(config)
    }

    /// Sets `name`, such as `TLS`, above every other source of UCX's, and says whether it has any meaning here. After
    /// an error, nothing has changed.
    pub fn modify(&mut self, name: &str, value: &str) -> Result<bool, Error> {
        let name = name.trim().to_ascii_uppercase();
        let name = name.strip_prefix("UCX_").unwrap_or(&name);
        let typed = Typed::new(format!("UCX_{name}"), name, value, Origin::Code);
        typed.meaning(&Settings::default())?;
        let is_known = meanings::is_known(&typed.key);
        self.typed.retain(|old| (&old.key, &old.origin) != (&typed.key, &typed.origin));
        self.typed.push(typed);
        Ok(is_known)
    }

    /// These settings, with everything that [`Settings::load`] reads laid over them.
    pub fn settings(&self) -> Result<Settings, Error> {
        let mut settings = self.settings_alone()?;
        // UCX lets every process past Yama, and its clients' speed depends on that.
        settings.set("mm.allow_job", "true")?;
        // UCX's rendezvous begins at about 8 KiB, so its clients do not depend on these sizes being eager.
        settings.set("prefer_eager", "64KiB")?;
        settings.overlay(Path::new(load::SYSTEM_FILE), load::variables(std::env::vars_os()))
    }

    /// These settings, over Laneway's defaults alone.
    pub fn settings_alone(&self) -> Result<Settings, Error> {
        self.translate().map(|(settings, _)| settings)
    }

    /// Everything that was read, the weakest first.
    pub fn entries(&self) -> Vec<Entry> {
        self.translate().map(|(_, entries)| entries).unwrap_or_default()
    }

    /// The value in force, or else the default, of every name that has a default or was set. Names have no prefix.
    pub fn values(&self) -> BTreeMap<&str, &str> {
        let typed = self.typed.iter().map(|typed| (typed.key.as_str(), typed.value.as_str()));
        let mut values: BTreeMap<&str, &str> = meanings::defaults().collect();
        values.extend(typed);
        for (former, current) in meanings::FORMER_NAMES {
            values.extend(values.get(current).map(|&value| (former, value)));
        }
        values
    }

    /// The file in `UCX_LOG_FILE`, with this process's id for `%p` and this host's name for `%h`.
    pub fn log_file(&self) -> Option<PathBuf> {
        let name = self.value("LOG_FILE").filter(|name| !name.is_empty())?;
        Some(name.replace("%p", &std::process::id().to_string()).replace("%h", &host::name()).into())
    }

    /// Whether `UCX_PROTO_INFO` asks for the threshold tables to be printed.
    pub fn prints_tables(&self) -> bool {
        let is_debugging = || self.settings_alone().is_ok_and(|it| matches!(it.log(), "debug" | "trace"));
        match self.value("PROTO_INFO").filter(|value| !value.eq_ignore_ascii_case("auto")) {
            Some(value) => forms::switch(value).unwrap_or(true),
            None => is_debugging(),
        }
    }

    /// Whether an RDMA adapter is to do atomics, unless `UCX_ATOMIC_MODE` leaves that to a guess.
    pub fn wants_adapter_atomics(&self) -> Option<bool> {
        let mode = self.value("ATOMIC_MODE")?.to_ascii_lowercase();
        ["cpu", "device"].contains(&&*mode).then_some(mode == "device")
    }

    fn value(&self, key: &str) -> Option<&str> {
        self.typed.iter().rfind(|typed| typed.key == key).map(|typed| typed.value.as_str())
    }

    fn translate(&self) -> Result<(Settings, Vec<Entry>), Error> {
        let mut seen = HashSet::new();
        let in_force: Vec<bool> = self.typed.iter().rev().map(|typed| seen.insert(&typed.key)).collect();
        let mut order: Vec<_> = self.typed.iter().zip(in_force.into_iter().rev()).enumerate().collect();
        // The scheme's meaning depends on the threshold.
        order.sort_by_key(|(_, (typed, _))| typed.key == "RNDV_SCHEME");

        let (mut settings, mut entries) = (Settings::default(), Vec::new());
        for (at, (typed, in_force)) in order {
            let meaning = if in_force { typed.meaning(&settings)? } else { Meaning::none("a later source wins") };
            for (name, value) in &meaning.settings {
                let origin = Origin::Ucx(Box::new(typed.origin.clone()));
                settings.apply(Assignment::dotted(name, Raw::One(value.clone()), origin))?;
            }
            let (name, value, origin) = (typed.name.clone(), typed.value.clone(), typed.origin.to_string());
            entries.push((at, Entry { name, value, origin, settings: meaning.settings, note: meaning.note }));
        }
        entries.sort_by_key(|&(at, _)| at);
        Ok((settings, entries.into_iter().map(|(_, entry)| entry).collect()))
    }
}

impl Typed {
    fn new(name: String, key: &str, value: &str, origin: Origin) -> Typed {
        Typed { name, key: meanings::current_name(key).into(), value: unquoted(value).into(), origin }
    }

    fn meaning(&self, so_far: &Settings) -> Result<Meaning, Error> {
        meanings::of(&self.key, &self.value, so_far).map_err(|expected| {
            self.origin.error(format!("{} cannot be {}; expected {expected}", self.name, quoted(&self.value)))
        })
    }
}

fn files(variables: &Variables) -> impl Iterator<Item = PathBuf> {
    let folder = |name: &str| variables.get(OsStr::new(name)).map(PathBuf::from);
    let folders = [folder("HOME").filter(|home| home.is_absolute()), folder("UCX_CONFIG_DIR")];
    folders.into_iter().flatten().map(|folder| folder.join("ucx.conf"))
}

/// UCX's names among those of one source, with the client's own last.
fn ranked(prefix: Option<&str>, source: impl IntoIterator<Item = (String, String, Origin)>) -> Vec<Typed> {
    let prefix = prefix.map(|prefix| prefix.trim_matches('_').to_ascii_uppercase()).filter(|it| !it.is_empty());
    let starts: Vec<_> = prefix.iter().flat_map(|it| [format!("UCX_{it}_"), format!("{it}_UCX_")]).collect();
    let (mut general, mut own) = (Vec::new(), Vec::new());
    for (name, value, origin) in source {
        if let Some(key) = starts.iter().find_map(|start| name.strip_prefix(start)) {
            own.push(Typed::new(name.clone(), key, &value, origin));
        } else if let Some(key) = name.strip_prefix("UCX_") {
            general.push(Typed::new(name.clone(), key, &value, origin));
        }
    }
    general.extend(own);
    general
}

/// One line, such as `UCX_TLS=sm,self: transports = mm,self`.
impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}={}", self.name.escape_debug(), self.value.escape_debug())?;
        if self.origin != self.name {
            write!(out, " ({})", self.origin.escape_debug())?;
        }
        let settings = self.settings.iter().map(|(name, value)| format!("{name} = {}", value.escape_debug()));
        let parts: Vec<_> = settings.chain((!self.note.is_empty()).then(|| self.note.clone())).collect();
        write!(out, ": {}", parts.join("; "))
    }
}
