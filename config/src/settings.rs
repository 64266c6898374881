//! The core's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::assignment::{Assignment, Raw};
use crate::declared::{self, CORE};
use crate::error::{Error, Origin, quoted};
use crate::groups::Groups;
use crate::values::Secret;
use crate::{Cost, ForcedRoute, NameList, spelling};

/// Every setting of a context. Start from [`Settings::load`], or from [`Settings::default`] to read nothing.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) transports: NameList,
    pub(crate) devices: NameList,
    pub(crate) plugin_path: Vec<PathBuf>,
    pub(crate) log: &'static str,
    pub(crate) route: Option<ForcedRoute>,
    pub(crate) rendezvous_threshold: Option<u64>,
    pub(crate) local_rendezvous_threshold: Option<Option<u64>>,
    pub(crate) prefer_eager: u64,
    pub(crate) steer_accesses: bool,
    pub(crate) staging_memory: Option<String>,
    pub(crate) staging_limit: u64,
    pub(crate) max_rails: usize,
    pub(crate) unexpected_limit: u64,
    pub(crate) registration_cache: u64,
    pub(crate) handshake_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) shared_key: Option<Secret>,
    pub(crate) groups: Groups,
    /// Where each of the above came from, unless it is the default.
    pub(crate) origins: BTreeMap<&'static str, Origin>,
    pub(crate) costs: Vec<Cost>,
    /// The first cost that is of a later version than this one reads.
    pub(crate) later_cost: Option<Origin>,
    /// Whatever may belong to a plugin, weakest source first.
    pub(crate) for_plugins: Vec<Assignment>,
    /// The lines under a `[laneway]` heading, where no mistake keeps a file from opening.
    pub(crate) headed: Vec<Origin>,
    /// Why some of those were not applied.
    pub(crate) skipped: Vec<Error>,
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
            local_rendezvous_threshold: None,
            prefer_eager: 0,
            steer_accesses: true,
            staging_memory: None,
            staging_limit: 32 << 20,
            max_rails: 4,
            unexpected_limit: 256 << 20,
            registration_cache: 4 << 30,
            handshake_timeout: Duration::from_secs(10),
            close_timeout: Duration::from_secs(30),
            shared_key: None,
            groups: Groups::default(),
            origins: BTreeMap::new(),
            costs: Vec::new(),
            later_cost: None,
            for_plugins: Vec::new(),
            headed: Vec::new(),
            skipped: Vec::new(),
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
}

#[doc(hidden)]
impl Settings {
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

    /// Has absolute `folders` searched for plugins after those that already are.
    pub fn extend_plugin_path(&mut self, folders: impl IntoIterator<Item = PathBuf>) {
        for folder in folders {
            if !self.plugin_path.contains(&folder) {
                self.plugin_path.push(folder);
            }
        }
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

    /// The same for peers that share memory or a loopback device with the worker.
    pub fn local_rendezvous_threshold(&self) -> Option<u64> {
        self.local_rendezvous_threshold.unwrap_or(self.rendezvous_threshold)
    }

    /// The size below which a message within a host starts out eager, whatever the plugins' costs say.
    pub fn prefer_eager(&self) -> u64 {
        self.prefer_eager
    }

    /// Whether the route and the thresholds also govern puts and gets.
    pub fn steer_accesses(&self) -> bool {
        self.steer_accesses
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

    /// The most bytes of host memory that stay pinned for each rail between transfers.
    pub fn registration_cache(&self) -> u64 {
        self.registration_cache
    }

    /// How long a new connection may stay silent before it is dropped.
    pub fn handshake_timeout(&self) -> Duration {
        self.handshake_timeout
    }

    /// How long closing a worker waits for its peers.
    pub fn close_timeout(&self) -> Duration {
        self.close_timeout
    }

    /// The secret that a listener and its diallers prove to each other: at least 16 bytes.
    pub fn shared_key(&self) -> Option<&[u8]> {
        self.shared_key.as_ref().map(|key| key.0.as_bytes())
    }

    pub(crate) fn origin(&self, name: &str) -> &Origin {
        self.origins.get(name).unwrap_or(&Origin::Default)
    }

    /// Lays one value over those before it.
    pub(crate) fn apply(&mut self, given: Assignment) -> Result<(), Error> {
        match CORE.iter().find(|setting| given.table.is_none() && setting.name == given.name) {
            Some(setting) => {
                (setting.read)(self, &given)?;
                self.origins.insert(setting.name, given.origin);
            }
            None if given.table.is_some() || matches!(given.origin, Origin::Variable(_)) => {
                self.for_plugins.push(given)
            }
            None => {
                let advice = spelling::advice(&given.name, &declared::names());
                return Err(given.origin.error(format!("no setting is named {}; {advice}", quoted(&given.name))));
            }
        }
        Ok(())
    }
}
