//! What the report says of a host.

use std::path::Path;

use anyhow::Result;
use laneway::{Access, Class};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::system::{ADAPTERS, entries, fact};
use crate::{config, setup, size};

#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub laneway: String,
    pub kernel: String,
    pub locked_memory: String,
    /// The versions of libraries and drivers.
    pub software: Vec<String>,
    pub ports: Vec<Port>,
    /// Those that differ from their defaults.
    pub settings: Vec<String>,
    /// Device memory that could be allocated.
    pub memory: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub model: String,
    pub firmware: String,
    pub link_layer: String,
    pub state: String,
    pub rate: String,
}

impl Host {
    /// What can be told with no plugin loaded.
    pub fn bare() -> Host {
        let build = if cfg!(debug_assertions) { " (debug build)" } else { "" };
        let driver = fact("/sys/module/nvidia/version").map(|version| format!("nvidia {version}"));
        let release = fact("/proc/sys/kernel/osrelease").unwrap_or_default();
        Host {
            laneway: format!("{}{build}", env!("CARGO_PKG_VERSION")),
            kernel: format!("Linux {release} on {}", std::env::consts::ARCH),
            locked_memory: getrlimit(Resource::Memlock).current.map_or("no limit".into(), size::display),
            software: driver.into_iter().collect(),
            ports: ports(),
            settings: Vec::new(),
            memory: None,
        }
    }

    /// All of it. Only these memory engines are opened.
    pub fn describe(engines: &[String]) -> Result<Host> {
        let settings = setup::operators_settings()?;
        let engines = if engines.is_empty() { "^all".into() } else { engines.join(",") };
        let context = setup::open(&setup::with_transports(&settings, Some(&engines))?)?;
        let claims = context.plugins().iter().flat_map(|it| &it.devices).flat_map(|it| &it.capabilities);
        let mut classes = claims.map(|it| Class { device: 0, flags: 0, ..it.source }).filter(|it| !it.is_host());
        let memory = classes.find(|&class| context.allocate_on(class, 1, Access::ALL).is_ok());
        Ok(Host {
            settings: config::changed(&settings, &context),
            memory: memory.map(|it| it.to_string()),
            ..Host::bare()
        })
    }
}

/// Every port that the kernel lists, whether or not a plugin can use it.
fn ports() -> Vec<Port> {
    let known = |fact: Option<String>| fact.unwrap_or("unknown".into());
    let mut ports = Vec::new();
    for adapter in entries(ADAPTERS) {
        let folder = Path::new(ADAPTERS).join(&adapter);
        for number in entries(folder.join("ports")) {
            let port = folder.join("ports").join(&number);
            ports.push(Port {
                name: format!("{adapter}:{number}"),
                model: known(["board_id", "hca_type", "node_desc"].iter().find_map(|file| fact(folder.join(file)))),
                firmware: known(fact(folder.join("fw_ver"))),
                link_layer: known(fact(port.join("link_layer"))),
                // The kernel writes `4: ACTIVE`.
                state: known(fact(port.join("state")).and_then(|text| Some(text.rsplit(' ').next()?.into()))),
                rate: known(fact(port.join("rate"))),
            });
        }
    }
    ports
}
