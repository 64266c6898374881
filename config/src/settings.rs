//! The core's settings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::assignment::{Assignment, Raw, unquoted};
use crate::error::{Error, Origin, quoted};
use crate::groups::{self, Groups};
use crate::{ForcedRoute, NameList, forms, spelling};

/// The names of the core's settings.
pub(crate) const NAMES: [&str; 17] = [
    "transports",
    "devices",
    "plugin_path",
    "log",
    "route",
    "rendezvous_threshold",
    "staging_memory",
    "staging_limit",
    "max_rails",
    "unexpected_limit",
    "handshake_timeout",
    "close_timeout",
    "join_address",
    "join_timeout",
    "collective_algorithm",
    "collective_radix",
    "collective_piece",
];

/// Every setting of a context. Start from [`Settings::load`], or from [`Settings::default`] to read nothing.
#[derive(Clone, Debug)]
pub struct Settings {
    transports: NameList,
    devices: NameList,
    plugin_path: Vec<PathBuf>,
    log: &'static str,
    route: Option<ForcedRoute>,
    rendezvous_threshold: Option<u64>,
    staging_memory: Option<String>,
    staging_limit: u64,
    max_rails: usize,
    unexpected_limit: u64,
    handshake_timeout: Duration,
    close_timeout: Duration,
    pub(crate) groups: Groups,
    pub(crate) transports_origin: Origin,
    pub(crate) route_origin: Origin,
    /// Whatever may belong to a plugin, weakest source first.
    pub(crate) for_plugins: Vec<Assignment>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            transports: NameList::default(),
            devices: NameList::default(),
            plugin_path: Vec::new(),
            log: "warn",
            route: None,
            rendezvous_threshold: None,
            staging_memory: None,
            staging_limit: 32 << 20,
            max_rails: 4,
            unexpected_limit: 256 << 20,
            handshake_timeout: Duration::from_secs(10),
            close_timeout: Duration::from_secs(30),
            groups: Groups::default(),
            transports_origin: Origin::Default,
            route_origin: Origin::Default,
            for_plugins: Vec::new(),
        }
    }
}

impl Settings {
    /// Sets one of the core's settings, such as `transports`, or one of a plugin's, such as `tcp.port_range`.
    ///
    /// A plugin's is checked once the plugin is loaded. After an error, nothing has changed.
    pub fn set(&mut self, name: &str, value: &str) -> Result<&mut Settings, Error> {
        let given = Assignment::dotted(name, Raw::One(value.into()), Origin::Code);
        self.for_plugins
            .retain(|old| (&old.origin, &old.table, &old.name) != (&given.origin, &given.table, &given.name));
        self.apply(given)?;
        Ok(self)
    }

    /// The plugins that may be used.
    pub fn transports(&self) -> &NameList {
        &self.transports
    }

    /// The network devices that may be used.
    pub fn devices(&self) -> &NameList {
        &self.devices
    }

    /// The folders to search for plugins, in order. Each is absolute.
    pub fn plugin_path(&self) -> &[PathBuf] {
        &self.plugin_path
    }

    /// How much to log: `off`, `error`, `warn`, `info`, `debug` or `trace`.
    pub fn log(&self) -> &str {
        self.log
    }

    /// The route to use wherever it is possible, or `None` for the cheapest.
    pub fn route(&self) -> Option<&ForcedRoute> {
        self.route.as_ref()
    }

    /// The size from which messages go by rendezvous: `u64::MAX` for never, or `None` for wherever it is cheaper.
    pub fn rendezvous_threshold(&self) -> Option<u64> {
        self.rendezvous_threshold
    }

    /// The kind of memory to stage through, or `None` for the cheapest.
    pub fn staging_memory(&self) -> Option<&str> {
        self.staging_memory.as_deref()
    }

    /// The most bytes of staging memory that a worker holds of each class: at least 64 KiB.
    pub fn staging_limit(&self) -> u64 {
        self.staging_limit
    }

    /// The most devices that one transfer is striped over: at least 1.
    pub fn max_rails(&self) -> usize {
        self.max_rails
    }

    /// The most bytes of unexpected messages that a worker holds, or `u64::MAX` for no limit.
    pub fn unexpected_limit(&self) -> u64 {
        self.unexpected_limit
    }

    /// How long a new connection may stay silent before it is dropped.
    pub fn handshake_timeout(&self) -> Duration {
        self.handshake_timeout
    }

    /// How long closing a worker waits for its peers.
    pub fn close_timeout(&self) -> Duration {
        self.close_timeout
    }

    /// Lays one value over those before it.
    pub(crate) fn apply(&mut self, given: Assignment) -> Result<(), Error> {
        let is_variable = matches!(given.origin, Origin::Variable(_));
        if given.table.is_some() || (is_variable && !NAMES.contains(&given.name.as_str())) {
            self.for_plugins.push(given);
            return Ok(());
        }
        match given.name.as_str() {
            "transports" => {
                (self.transports, self.transports_origin) = (given.read(NameList::of_transports)?, given.origin)
            }
            "devices" => self.devices = given.read(NameList::of_devices)?,
            "plugin_path" => self.plugin_path = folders(&given)?,
            "log" => self.log = given.read(log_level)?,
            "route" => (self.route, self.route_origin) = (given.read(ForcedRoute::parse)?, given.origin),
            "rendezvous_threshold" => self.rendezvous_threshold = given.read(threshold)?,
            "staging_memory" => self.staging_memory = given.read(memory_kind)?,
            "staging_limit" => self.staging_limit = given.read(staging_limit)?,
            "max_rails" => self.max_rails = given.read(rails)?,
            "unexpected_limit" => self.unexpected_limit = given.read(forms::size)?,
            "handshake_timeout" => self.handshake_timeout = given.read(handshake_timeout)?,
            "close_timeout" => self.close_timeout = given.read(forms::duration)?,
            "join_address" => self.groups.address = given.read(groups::address)?,
            "join_timeout" => self.groups.timeout = given.read(handshake_timeout)?,
            "collective_algorithm" => self.groups.algorithm = given.read(groups::algorithm)?,
            "collective_radix" => self.groups.radix = given.read(groups::radix)?,
            "collective_piece" => self.groups.piece = given.read(groups::piece)?,
            name => {
                let advice = spelling::advice(name, &NAMES);
                return Err(given.origin.error(format!("no setting is named {}; {advice}", quoted(name))));
            }
        }
        Ok(())
    }
}

/// Reads a search path. No entry is left for the working directory to complete.
fn folders(given: &Assignment) -> Result<Vec<PathBuf>, Error> {
    let entries: Vec<&str> = match &given.value {
        Raw::One(text) => unquoted(text).split(':').collect(),
        Raw::List(items) => items.iter().map(String::as_str).collect(),
    };
    let folder = |entry: &str| match &given.origin {
        _ if Path::new(entry).is_absolute() => Ok(entry.into()),
        _ if entry.starts_with(['~', '$']) => Err(given.refuse(entry, "an absolute path; ~ and $ are not expanded")),
        Origin::Line(file, _) => Ok(file.parent().unwrap_or(file).join(entry)),
        _ => Err(given.refuse(entry, "absolute paths with colons between them")),
    };
    entries.into_iter().map(unquoted).filter(|entry| !entry.is_empty()).map(folder).collect()
}

fn log_level(text: &str) -> Result<&'static str, &'static str> {
    let text = if text.eq_ignore_ascii_case("warning") { "warn" } else { text };
    let mut levels = ["off", "error", "warn", "info", "debug", "trace"].into_iter();
    levels.find(|level| text.eq_ignore_ascii_case(level)).ok_or("off, error, warn, info, debug or trace")
}

fn threshold(text: &str) -> Result<Option<u64>, &'static str> {
    let size = (!text.eq_ignore_ascii_case("auto")).then(|| forms::size(text));
    size.transpose().or(Err("auto, inf, or a size such as 8192, 8k, 8KiB or 1.5M"))
}

fn memory_kind(text: &str) -> Result<Option<String>, &'static str> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if !plain || !(1..=16).contains(&text.len()) {
        return Err("auto, or the name of one kind of memory, such as host or cuda");
    }
    Ok(Some(text.to_ascii_lowercase()).filter(|kind| kind != "auto"))
}

fn staging_limit(text: &str) -> Result<u64, &'static str> {
    let size = forms::size(text).ok().filter(|size| (64 << 10..u64::MAX).contains(size));
    size.ok_or("a size of at least 64KiB, such as 65536, 512k, 32MiB or 1.5G")
}

fn rails(text: &str) -> Result<usize, &'static str> {
    let count = forms::count(text).ok().and_then(|count| count.try_into().ok());
    count.filter(|&count| count > 0).ok_or("a whole number of at least 1")
}

fn handshake_timeout(text: &str) -> Result<Duration, &'static str> {
    let time = forms::duration(text)?;
    if time.is_zero() { Err("a time above zero, or inf for no limit") } else { Ok(time) }
}
