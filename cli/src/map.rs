//! Which adapters are nearest to each memory of this host.

use std::collections::BTreeMap;

use laneway::{Capability, Class, Context, Operation};
use laneway_config::NameList;
use serde::Serialize;

/// One memory, and the adapters that long transfers of it use.
#[derive(Debug, PartialEq, Serialize)]
pub struct Place {
    pub memory: String,
    pub adapters: Vec<String>,
    /// What each of them carries of it.
    pub bandwidth_gbs: f64,
    /// Its bytes pass through a processor, or from one to another.
    pub is_far: bool,
}

/// It is empty unless some adapter is further from one memory than from another.
pub fn places(context: &Context, allowed: &NameList) -> Vec<Place> {
    let devices = context.plugins().iter().flat_map(|plugin| &plugin.devices).filter(|it| allowed.allows(&it.name));
    let reaches = |it: &&laneway::DeviceInfo| it.capabilities.iter().any(|it| it.operation == Operation::GET);
    // Several plugins may drive one adapter.
    let adapters = BTreeMap::from_iter(devices.filter(reaches).map(|it| (&it.name[..], &it.capabilities[..])));
    let address = |folder: std::path::PathBuf| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
    of(&adapters, &Vec::from_iter(laneway_plugin_api::seats().into_iter().map(address)))
}

fn of(adapters: &BTreeMap<&str, &[Capability]>, seats: &[String]) -> Vec<Place> {
    let ways = adapters.values().copied().flatten().filter(|it| it.operation == Operation::REACH);
    let mut classes: Vec<_> = ways.flat_map(|it| [Class::HOST, it.source]).collect();
    classes.sort_by_key(|it| (!it.is_host(), *it));
    classes.dedup();
    let place = |class: Class| {
        let price = |all: &[Capability]| {
            let first = |operation| all.iter().find(|it| it.operation == operation && it.source.admits(&class));
            first(Operation::REACH).map_or_else(
                || Some((0.0, first(Operation::GET)?.bandwidth_gbs)),
                |way| Some((way.latency_ns, way.bandwidth_gbs)),
            )
        };
        let best = adapters
            .values()
            .filter_map(|all| price(all))
            .reduce(|a, b| if (b.1, -b.0) > (a.1, -a.0) { b } else { a })?;
        let nearest = adapters.iter().filter(|(_, all)| price(all) == Some(best)).map(|(&name, _)| name.into());
        let memory = match class.seat_number().and_then(|seat| seats.get(seat)) {
            Some(address) => format!("{} at {address}", class.anywhere()),
            None => class.to_string(),
        };
        Some(Place { memory, adapters: nearest.collect(), bandwidth_gbs: best.1, is_far: best.0 > 0.0 })
    };
    classes.into_iter().filter_map(place).collect()
}

impl Place {
    pub fn row(&self) -> [String; 3] {
        let far = if self.is_far { ", through a processor" } else { "" };
        [self.memory.clone(), self.adapters.join(" "), format!("{:.1} GB/s each{far}", self.bandwidth_gbs)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_memory_has_its_fastest_adapters() {
        let gpu = |seat| Class::named(["cuda", "rocm"][seat]).on(Class::ANY_DEVICE).with(Class::seat(seat));
        let way = |source, ns, gbs| Capability { source, ..Capability::new(Operation::REACH, ns, 0.0, gbs) };
        let get = |gbs| Capability::new(Operation::GET, 1.0, 1.0, gbs);
        let near = [get(48.0), way(gpu(0), 0.0, 48.0), way(gpu(1), 900.0, 8.0)];
        let far = [get(48.0), way(Class::HOST, 300.0, 33.0), way(gpu(0), 900.0, 8.0), way(gpu(1), 300.0, 17.0)];
        let slow = [get(3.0), way(gpu(0), 300.0, 3.0), way(gpu(1), 900.0, 3.0)];
        let adapters = BTreeMap::from([("a", &near[..]), ("b", &far), ("c", &slow)]);
        let rows = Vec::from_iter(of(&adapters, &["14".into(), "94".into()]).iter().map(Place::row));
        let expected = [
            ["host", "a", "48.0 GB/s each"],
            ["cuda at 14", "a", "48.0 GB/s each"],
            ["rocm at 94", "b", "17.0 GB/s each, through a processor"],
        ];
        assert_eq!(rows, expected);
        assert_eq!(of(&BTreeMap::from([("a", &near[..1])]), &[]), []);
    }
}
