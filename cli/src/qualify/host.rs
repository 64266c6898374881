//! What the report says of a host.

use std::path::{Path, PathBuf};

use anyhow::Result;
use laneway::{Access, Class};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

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
        let driver = fact(Path::new("/sys/module/nvidia"), "version").map(|version| format!("nvidia {version}"));
        let release = fact(Path::new("/proc/sys/kernel"), "osrelease").unwrap_or_default();
        Host {
            laneway: format!("{}{build}", env!("CARGO_PKG_VERSION")),
            kernel: format!("Linux {release} on {}", std::env::consts::ARCH),
            locked_memory: getrlimit(Resource::Memlock).current.map_or("no limit".into(), size::display),
            software: driver.into_iter().collect(),
            ports: ports(Path::new("/sys/class/infiniband")),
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

fn fact(folder: &Path, file: &str) -> Option<String> {
    Some(std::fs::read_to_string(folder.join(file)).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut entries: Vec<_> = entries.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path())).collect();
    entries.sort();
    entries
}

/// Every port that the kernel lists, whether or not a plugin can use it.
fn ports(root: &Path) -> Vec<Port> {
    let known = |fact: Option<String>| fact.unwrap_or("unknown".into());
    let of_adapter = |(adapter, folder): (String, PathBuf)| {
        entries(&folder.join("ports")).into_iter().map(move |(number, port)| Port {
            name: format!("{adapter}:{number}"),
            model: known(["board_id", "hca_type", "node_desc"].iter().find_map(|file| fact(&folder, file))),
            firmware: known(fact(&folder, "fw_ver")),
            link_layer: known(fact(&port, "link_layer")),
            // The kernel writes `4: ACTIVE`.
            state: known(fact(&port, "state").and_then(|text| Some(text.rsplit(' ').next()?.into()))),
            rate: known(fact(&port, "rate")),
        })
    };
    entries(root).into_iter().flat_map(of_adapter).collect()
}
