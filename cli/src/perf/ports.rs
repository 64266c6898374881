//! Which RDMA port each of two processes on one host takes. Of the network's interfaces, they get loopback alone.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail};
use laneway::Settings;
use laneway_config::NameList;

use crate::conform::{self, Found};
use crate::output::Usage;

pub const LOOPBACK: &str = "lo";
const SURVEY_LIMIT: Duration = Duration::from_secs(30);

/// What the first side may choose from, and the second: `mlx5_0`, or `mlx5_0:1,mlx5_1:1`.
#[derive(Clone)]
pub struct Ports(pub [NameList; 2]);

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Ports, &'static str> {
        let list = |name: &str| {
            let is_plain = !name.is_empty() && !name.contains([',', '^']);
            Some(Settings::default().set("devices", name).ok().filter(|_| is_plain)?.devices().clone())
        };
        let (first, second) = text.split_once(',').unwrap_or((text, text));
        let lists = list(first).zip(list(second)).map(|lists| Ports(lists.into()));
        lists.ok_or("expected a port such as mlx5_0:1, or one for each side, as in mlx5_0:1,mlx5_1:1")
    }
}

impl Ports {
    /// The user's choice, or else whatever the setting `devices` allows.
    pub fn or_allowed(given: Option<&Ports>, settings: &Settings) -> Ports {
        given.cloned().unwrap_or_else(|| Ports([settings.devices().clone(), settings.devices().clone()]))
    }

    /// Each side's first usable port among `found`, or why one has none.
    pub fn choose(&self, found: &[Found]) -> Result<[String; 2], String> {
        let [first, second] = self.0.each_ref().map(|allowed| Ok::<_, String>(usable(found, allowed)?.remove(0)));
        Ok([first?, second?])
    }
}

/// The usable RDMA ports that are allowed, or why there is not one.
pub fn usable(found: &[Found], allowed: &NameList) -> Result<Vec<String>, String> {
    let (mut names, mut reasons) = (Vec::new(), Vec::new());
    for port in found.iter().filter(|it| it.is_rdma) {
        match port.obstacle(allowed) {
            Some(why) => reasons.push(format!("; {}: {why}", port.name)),
            None => names.push(port.name.clone()),
        }
    }
    if names.is_empty() { Err(format!("no RDMA port is usable{}", reasons.concat())) } else { Ok(names) }
}

/// The setting `devices` for a process that takes this port.
pub fn with_loopback(port: &str) -> String {
    format!("{port},{LOOPBACK}")
}

/// Each side's setting `devices`, which has a port only if `transports` names an RDMA plugin.
pub fn devices(settings: &Settings, given: Option<&Ports>) -> Result<[String; 2]> {
    let named: Vec<_> = conform::names(settings).into_iter().filter(|it| settings.transports().names(it)).collect();
    let mut found = Vec::new();
    for name in &named {
        // Opening the context tells of a plugin that has no survey.
        found.extend(conform::Options::of(name, SURVEY_LIMIT).survey(settings)?.into_iter().flat_map(|it| it.devices));
    }
    let has_only_ports = !found.is_empty() && found.iter().all(|it| it.is_rdma);
    match Ports::or_allowed(given, settings).choose(&found) {
        Ok(ports) => Ok(ports.map(|port| with_loopback(&port))),
        Err(_) if given.is_some() && !found.iter().any(|it| it.is_rdma) => {
            bail!(Usage("--device: --transport must name an RDMA plugin that has a device; see `laneway info`".into()))
        }
        Err(why) if given.is_some() => bail!(Usage(format!("--device, which replaces the setting `devices`: {why}"))),
        Err(why) if has_only_ports => bail!("{why}"),
        Err(_) => Ok([LOOPBACK; 2].map(String::from)),
    }
}
