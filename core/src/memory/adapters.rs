//! How adapters reach a region directly.

use laneway_plugin_api::Class;
use serde::{Deserialize, Serialize};

use crate::wire::Bytes;

/// The part of a region's key for adapters.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Adapters {
    pub base: u64,
    pub class: Class,
    /// The device through which all atomics go, unless the CPU does them.
    pub atomics: Option<String>,
    /// A plugin, its device, and its key.
    pub keys: Vec<(String, String, Bytes)>,
}

impl Adapters {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn key_on(&self, plugin: &str, device: &str) -> Option<laneway_plugin_api::Key> {
        let (.., key) = self.keys.iter().find(|it| (it.0.as_str(), it.1.as_str()) == (plugin, device))?;
        laneway_plugin_api::Key::new(key)
    }
}
