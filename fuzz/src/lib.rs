//! Fuzz targets for everything that Laneway parses. `fuzz/run` runs one under libFuzzer; `cargo test` runs each on its
//! seeds, and on blind changes to them.

#![cfg(any(test, feature = "libfuzzer"))]

mod ring;
mod sealed;
mod settings;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

use laneway_plugin_api::abi::Entry;
use laneway_plugin_api::host::{Domain, Logger, Plugin};
use laneway_plugin_api::{Level, Value};
use laneway_sim::Heap;
use serde::Serialize;
use serde::de::DeserializeOwned;

#[global_allocator]
static HEAP: Heap = Heap;

/// One kind of input.
pub struct Target {
    /// Its name for `fuzz/run`.
    pub name: &'static str,
    /// Valid inputs, made by the code that makes them in earnest.
    pub seeds: fn() -> Vec<Vec<u8>>,
    run: fn(&[u8]),
}

/// Every target.
pub const TARGETS: [Target; 6] = [
    Target { name: "address", seeds: sealed::address_seeds, run: sealed::address },
    Target { name: "key", seeds: sealed::key_seeds, run: sealed::key },
    Target { name: "handshake", seeds: wire::handshake_seeds, run: wire::handshake },
    Target { name: "frames", seeds: wire::frames_seeds, run: wire::frames },
    Target { name: "settings", seeds: settings::seeds, run: settings::run },
    Target { name: "ring", seeds: ring::seeds, run: ring::run },
];

impl Target {
    /// The target of this name.
    pub fn named(name: &str) -> &'static Target {
        let names = TARGETS.map(|target| target.name);
        TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| panic!("the targets are {names:?}"))
    }

    /// Panics if the input breaks a promise, or takes memory out of all proportion to its length.
    pub fn check(&self, input: &[u8]) {
        let peak = Heap::peak_of(|| (self.run)(input));
        assert!(peak <= (16 << 20) + 2000 * input.len(), "{} bytes of input took {peak} of memory", input.len());
    }
}

/// Parts an input's records. Unlike a length, it lets a fuzzer insert and delete bytes within one.
const SEPARATOR: &[u8] = b"\xfe|\xfd";

/// Adds a record: a step, and the bytes that it carries.
fn append(input: &mut Vec<u8>, step: &impl Serialize, bytes: &[u8]) {
    input.extend([&postcard::to_allocvec(step).unwrap(), bytes, SEPARATOR].concat());
}

/// The records that begin with a step.
fn records<T: DeserializeOwned>(mut input: &[u8]) -> impl Iterator<Item = (T, &[u8])> {
    let all = std::iter::from_fn(move || {
        let end = input.windows(SEPARATOR.len()).position(|it| it == SEPARATOR);
        let record = input.split_off(..end.unwrap_or(input.len()))?;
        input = input.get(SEPARATOR.len()..).unwrap_or_default();
        (end.is_some() || !record.is_empty()).then_some(record)
    });
    all.filter_map(|record| postcard::take_from_bytes(record).ok())
}

/// A bundled plugin's domain on this host alone, with its default settings.
fn domain(entry: Entry, device: &str) -> Arc<Domain> {
    struct Silent;
    impl Logger for Silent {
        fn log(_: Level, _: &str) {}
    }

    // SAFETY: the plugin is built with this very ABI.
    let plugin = unsafe { Plugin::link(entry) }.unwrap();
    let mut settings = laneway_config::Settings::default();
    settings.set("transports", plugin.name()).unwrap();
    // SAFETY: as above.
    let context = unsafe { laneway_core::Context::with_plugins(settings, &[entry]) }.unwrap();
    let value = |it: &laneway_config::SettingInfo| {
        let time = laneway_config::forms::duration(&it.value).map_or(0, |time| time.as_nanos() as u64);
        Value { number: time.max((it.value == "true").into()), ..Value::default() }
    };
    let values: Vec<_> = context.plugins()[0].settings.iter().map(value).collect();
    plugin.discover::<Silent>(&values).unwrap().into_iter().find(|it| it.name == device).unwrap().domain.unwrap()
}

/// Requires that an error's text cannot steer a terminal.
#[track_caller]
fn assert_printable(error: impl std::fmt::Display) {
    let text = error.to_string();
    assert!(!text.is_empty() && !text.contains(|it: char| it.is_control() && it != '\n'), "{text:?}");
}
