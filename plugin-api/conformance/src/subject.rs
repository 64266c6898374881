//! The device under test.

use std::sync::Arc;
use std::time::Duration;

use laneway_config::Settings;
use laneway_plugin_api::abi::Entry;
use laneway_plugin_api::host::{Domain, Logger, Plugin};
use laneway_plugin_api::{Code, Device, Level, Result};

use crate::report::Check;
use crate::{CASES, Report, Verdict};

/// One device of a plugin, and how to test it.
#[derive(Clone)]
pub struct Subject {
    pub(crate) plugin: Plugin,
    pub(crate) patience: Duration,
    /// Called at every step of a case.
    pub(crate) pulse: fn(),
    device: String,
    settings: Settings,
    changes: Vec<(String, String)>,
    engines: Vec<Plugin>,
}

impl Subject {
    /// The named device of a plugin, with the defaults that the plugin declares.
    pub fn new(plugin: Plugin, device: &str) -> Subject {
        let (settings, changes, engines) = Default::default();
        let patience = Duration::from_secs(10);
        Subject { plugin, patience, pulse: || (), device: device.into(), settings, changes, engines }
    }

    /// As [`Subject::new`], for a plugin that is already in this process.
    ///
    /// # Safety
    /// As for [`Plugin::link`].
    pub unsafe fn link(entry: Entry, device: &str) -> Result<Subject> {
        // SAFETY: the caller vouches for the plugin.
        Ok(Subject::new(unsafe { Plugin::link(entry) }?, device))
    }

    /// Changes a setting, such as `tcp.port_range`.
    pub fn with(mut self, name: &str, value: &str) -> Subject {
        self.changes.push((name.into(), value.into()));
        self
    }

    /// Starts from these settings in place of the defaults.
    pub fn with_settings(self, settings: Settings) -> Subject {
        Subject { settings, ..self }
    }

    /// Lets the cases allocate, fill and read device memory through this memory engine, which they trust.
    pub fn with_engine(mut self, engine: Plugin) -> Subject {
        self.engines.push(engine);
        self
    }

    /// Has `pulse` called between polls, so that a watcher can tell a long case from a call that never returns.
    pub fn with_pulse(self, pulse: fn()) -> Subject {
        Subject { pulse, ..self }
    }

    /// Changes how long a case waits for any one thing, from 10 s.
    pub fn with_patience(self, patience: Duration) -> Subject {
        Subject { patience, ..self }
    }

    /// Runs every case.
    pub fn run(&self) -> Report {
        Report(CASES.iter().map(|(name, case)| (*name, case(self))).collect())
    }

    /// All devices of the plugin, under this subject's settings.
    pub fn devices(&self) -> Result<Vec<Device<Arc<Domain>>>> {
        let invalid = |error: laneway_config::Error| Code::Invalid.because(error.to_string());
        let (mut settings, name) = (self.settings.clone(), self.plugin.name());
        self.changes.iter().try_for_each(|(name, value)| settings.set(name, value).map(drop)).map_err(invalid)?;
        let values = settings.plugin_values(name, &self.plugin.settings()).map_err(invalid)?;
        self.plugin.named(settings.transports().names(name)).discover::<Silent>(&values)
    }

    /// A subject for each usable device of the engines.
    pub(crate) fn engines(&self) -> Vec<Subject> {
        let mut subjects = Vec::new();
        for engine in &self.engines {
            let engine = Subject { plugin: engine.clone(), engines: Vec::new(), ..self.clone() };
            let usable = engine.devices().into_iter().flatten().filter(|device| device.domain.is_ok());
            subjects.extend(usable.map(|device| Subject { device: device.name, ..engine.clone() }));
        }
        subjects
    }

    /// Discovers the device afresh, as another process would.
    pub(crate) fn discover(&self) -> Check<Device<Arc<Domain>>> {
        let devices = self.devices()?;
        let names: Vec<_> = devices.iter().map(|device| device.name.clone()).collect();
        let device = devices.into_iter().find(|device| device.name == self.device);
        device.ok_or_else(|| Verdict::Failed(format!("no device is named {:?}; there are {names:?}", self.device)))
    }
}

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}
