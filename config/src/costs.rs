//! Measured costs, which take the place of those that a plugin claims. `laneway tune` writes them.
//!
//! Files outlive releases. So every `[[cost]]` stands alone and carries its version, version 1 keeps its keys and their
//! meanings for good, and an entry of a later version is skipped with a warning.

use std::fmt;
use std::ops::Range;

use crate::assignment::{Assignment, canonical};
use crate::error::{Error, Origin, quoted};
use crate::route::OPERATIONS;
use crate::{NameList, Settings, forms, spelling};

const VERSION: u64 = 1;
const KEYS: &str =
    "version plugin device operation source destination latency_ns overhead_ns bandwidth_gbs eager_limit";
const OTHER_OPERATIONS: [&str; 4] = ["atomic", "copy", "reduce", "direct"];
/// Keeps opening a context quick.
const MAX_COSTS: usize = 1024;

/// What one operation of a plugin costs on some of its devices. A figure that is absent stays as the plugin claims.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// The plugin's name.
    pub plugin: String,
    /// The devices that it applies to.
    pub device: NameList,
    /// The operation's name, such as `frames`.
    pub operation: String,
    /// The memory that bytes leave, as a capability names it: `host`, say, or `host+pinned`.
    pub source: String,
    /// The memory that bytes reach.
    pub destination: String,
    /// Delay that overlaps with other calls.
    pub latency_ns: Option<f64>,
    /// CPU time for each call.
    pub overhead_ns: Option<f64>,
    /// In 10^9 bytes a second.
    pub bandwidth_gbs: Option<f64>,
    /// The longest message that it carries eagerly, unless a rendezvous threshold is set.
    pub eager_limit: Option<u64>,
    pub(crate) origin: Origin,
}

impl Cost {
    /// An operation between host memories on one device, with no figures yet.
    pub fn new(plugin: &str, device: &str, operation: &str) -> Cost {
        Cost {
            plugin: plugin.into(),
            device: NameList::exactly(device),
            operation: operation.into(),
            source: "host".into(),
            destination: "host".into(),
            latency_ns: None,
            overhead_ns: None,
            bandwidth_gbs: None,
            eager_limit: None,
            origin: Origin::Code,
        }
    }

    /// Whether it is about this operation of this device.
    pub fn is_for(&self, plugin: &str, device: &str, operation: &str) -> bool {
        self.plugin.eq_ignore_ascii_case(plugin) && self.operation == operation && self.device.allows(device)
    }

    /// The file and line that it came from.
    pub fn origin(&self) -> String {
        self.origin.to_string()
    }

    fn read(keys: &[Assignment], origin: Origin) -> Result<Cost, Error> {
        let mut cost = Cost { device: NameList::default(), origin, ..Cost::new("", "", "") };
        for given in keys {
            match given.name.as_str() {
                "version" => {}
                "plugin" => cost.plugin = given.read(plugin)?,
                "device" => cost.device = given.read(NameList::of_devices)?,
                "operation" => cost.operation = given.read(operation)?,
                "source" => cost.source = given.read(class)?,
                "destination" => cost.destination = given.read(class)?,
                "latency_ns" => cost.latency_ns = Some(given.read(nanoseconds)?),
                "overhead_ns" => cost.overhead_ns = Some(given.read(nanoseconds)?),
                "bandwidth_gbs" => cost.bandwidth_gbs = Some(given.read(bandwidth)?),
                "eager_limit" => cost.eager_limit = Some(given.read(forms::size)?),
                key => {
                    let advice = spelling::advice(key, &KEYS.split(' ').collect::<Vec<_>>());
                    let text = format!("a cost has no key named {}; {advice}", quoted(key));
                    let is_setting = crate::declared::names().contains(&key);
                    let misplaced = format!("{key} is not part of a cost; move it above the first table");
                    return Err(given.origin.error(if is_setting { misplaced } else { text }));
                }
            }
        }
        if cost.plugin.is_empty() || cost.operation.is_empty() {
            return Err(cost.origin.error("a cost needs a plugin and an operation, such as \"mm\" and \"frames\""));
        }
        Ok(cost)
    }
}

/// Its table, as a file holds it.
impl fmt::Display for Cost {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "[[cost]]\nversion = {VERSION}")?;
        let device = self.device.to_string();
        for (key, text) in [("plugin", &self.plugin), ("device", &device), ("operation", &self.operation)] {
            writeln!(out, "{key} = {}", forms::show_string(text))?;
        }
        for (key, class) in [("source", &self.source), ("destination", &self.destination)] {
            if class != "host" {
                writeln!(out, "{key} = {}", forms::show_string(class))?;
            }
        }
        let figures =
            [("latency_ns", self.latency_ns), ("overhead_ns", self.overhead_ns), ("bandwidth_gbs", self.bandwidth_gbs)];
        figures.into_iter().try_for_each(|(key, figure)| figure.map_or(Ok(()), |it| writeln!(out, "{key} = {it}")))?;
        self.eager_limit.map_or(Ok(()), |it| writeln!(out, "eager_limit = \"{}\"", forms::show_size(it)))
    }
}

#[doc(hidden)]
impl Settings {
    /// The costs that take the place of the plugins' own. Where several apply, each figure is the last one's.
    pub fn costs(&self) -> &[Cost] {
        &self.costs
    }

    /// Adds a cost above those before it. A device whose figures are then out of range is not used.
    pub fn add_cost(&mut self, cost: Cost) -> Result<&mut Settings, Error> {
        if self.costs.len() == MAX_COSTS {
            return Err(cost.origin.error(format!("there are over {MAX_COSTS} costs; remove the older ones")));
        }
        self.costs.push(cost);
        Ok(self)
    }

    pub(crate) fn apply_cost(&mut self, keys: &[Assignment], origin: Origin) -> Result<(), Error> {
        let version = keys.iter().find(|given| given.name == "version").map(|given| given.read(version));
        if version.transpose()?.is_some_and(|version| version > VERSION) {
            self.later_cost.get_or_insert(origin);
            return Ok(());
        }
        self.add_cost(Cost::read(keys, origin)?).map(drop)
    }
}

fn version(text: &str) -> Result<u64, &'static str> {
    forms::count(text).ok().filter(|&version| version > 0).ok_or("1")
}

fn plugin(text: &str) -> Result<String, &'static str> {
    let name =
        Some(canonical(text)).filter(|name| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'));
    name.ok_or("one plugin's name, such as mm")
}

fn operation(text: &str) -> Result<String, &'static str> {
    let name = Some(canonical(text)).filter(|name| OPERATIONS.iter().chain(&OTHER_OPERATIONS).any(|it| it == name));
    name.ok_or("frames, bulk, offer, get, put, atomic, map, copy, reduce or direct")
}

fn class(text: &str) -> Result<String, &'static str> {
    let is_plain = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-+:".contains(&byte));
    is_plain
        .then(|| text.to_ascii_lowercase())
        .ok_or("memory as `laneway info` names it, such as host, host+pinned or cuda")
}

fn nanoseconds(text: &str) -> Result<f64, &'static str> {
    figure(text, 0.0..1e12).ok_or("a number of nanoseconds with no unit, such as 120 or 0.5")
}

fn bandwidth(text: &str) -> Result<f64, &'static str> {
    figure(text, 1e-9..1e9).ok_or("a number of GB/s above zero with no unit, such as 12.5")
}

fn figure(text: &str, range: Range<f64>) -> Option<f64> {
    text.replace('_', "").parse().ok().filter(|figure| range.contains(figure))
}
