//! The device under test.

use std::sync::Arc;
use std::time::Duration;

use laneway_config::{Declared, Kind, Settings};
use laneway_plugin_api::abi::Entry;
use laneway_plugin_api::host::{Domain, Logger, Plugin};
use laneway_plugin_api::{Device, Level, Result, SettingKind, Value};

use crate::report::Check;
use crate::{CASES, Report, Verdict};

/// One device of a plugin, and how to test it.
#[derive(Clone)]
pub struct Subject {
    pub(crate) plugin: Plugin,
    pub(crate) patience: Duration,
    device: String,
    settings: Vec<(String, String)>,
}

impl Subject {
    /// The named device of a plugin, with the defaults that the plugin declares.
    pub fn new(plugin: Plugin, device: &str) -> Subject {
        Subject { plugin, patience: Duration::from_secs(10), device: device.into(), settings: Vec::new() }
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
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Changes how long a case waits for any one thing, from 10 s.
    pub fn with_patience(self, patience: Duration) -> Subject {
        Subject { patience, ..self }
    }

    /// Runs every case.
    pub fn run(&self) -> Report {
        Report(CASES.iter().map(|(name, case)| (*name, case(self))).collect())
    }

    /// Discovers the device afresh, as another process would.
    pub(crate) fn discover(&self) -> Check<Device<Arc<Domain>>> {
        let values = self.values().map_err(|error| Verdict::Failed(error.to_string()))?;
        let devices = self.plugin.discover::<Silent>(&values)?;
        let names: Vec<_> = devices.iter().map(|device| device.name.clone()).collect();
        let device = devices.into_iter().find(|device| device.name == self.device);
        device.ok_or_else(|| Verdict::Failed(format!("no device is named {:?}; there are {names:?}", self.device)))
    }

    fn values(&self) -> std::result::Result<Vec<Value>, laneway_config::Error> {
        let mut settings = Settings::default();
        for (name, value) in &self.settings {
            settings.set(name, value)?;
        }
        let own = self.plugin.settings();
        let declared: Vec<_> =
            own.iter().map(|one| Declared { name: &one.name, kind: kind(one.kind), default: &one.default }).collect();
        let values = settings.plugin_values(self.plugin.name(), &declared)?;
        Ok(values.into_iter().map(|value| Value { number: value.number, last: value.last, text: value.text }).collect())
    }
}

fn kind(declared: SettingKind) -> Kind {
    match declared {
        SettingKind::Switch => Kind::Switch,
        SettingKind::Count => Kind::Count,
        SettingKind::Size => Kind::Size,
        SettingKind::Duration => Kind::Duration,
        SettingKind::Ports => Kind::Ports,
        _ => Kind::Text,
    }
}

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}
