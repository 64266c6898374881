//! The settings, and files that were typed for the first release.

use laneway::{Context, Operation, SettingInfo, Settings};
use laneway_install_tests::checkout;
use laneway_testing::pair::settings;

use crate::record::{Lines, hold};

/// The core's and every plugin's, by their full names.
fn all(context: &Context) -> Vec<(String, SettingInfo)> {
    let mut all: Vec<_> = context.settings().describe().into_iter().map(|it| (it.name.clone(), it)).collect();
    for plugin in context.plugins() {
        all.extend(plugin.settings.iter().map(|it| (format!("{}.{}", plugin.name, it.name), it.clone())));
    }
    all
}

fn open(file: &str) -> Context {
    let mut settings = Settings::default();
    settings.read_file(checkout("tests/install/frozen/typed").join(file)).unwrap();
    laneway::open_with(settings).unwrap()
}

#[test]
fn every_plugin_and_setting_keeps_its_name_and_kind() {
    let context = laneway::open_with(settings(&[])).unwrap();
    let mut lines: Lines = all(&context).iter().map(|(name, it)| format!("{name}: {}", it.kind)).collect();
    lines.extend(context.plugins().iter().map(|plugin| format!("[{}]", plugin.name)));
    hold("settings.txt", &lines);
}

#[test]
fn a_file_of_settings_means_what_it_did() {
    let context = open("settings.toml");
    let set = all(&context).into_iter().filter(|(_, it)| it.origin.is_some());
    hold("read-from-settings.txt", &set.map(|(name, it)| format!("{name} = {}", it.value)).collect());
    assert_eq!(context.settings().shared_key(), Some(&b"only an example of a key"[..]));
}

#[test]
fn a_file_of_costs_means_what_it_did() {
    let context = open("tuning.toml");
    let costs = context.settings().costs().iter().map(|it| {
        let what = format!("{}/{} {} from {} to {}", it.plugin, it.device, it.operation, it.source, it.destination);
        format!("{what}: {:?}, eager to {:?}", [it.latency_ns, it.overhead_ns, it.bandwidth_gbs], it.eager_limit)
    });
    hold("read-from-tuning.txt", &costs.collect());

    let mm = context.plugins().iter().find(|plugin| plugin.name == "mm").unwrap();
    let frames = mm.devices[0].capabilities.iter().find(|it| it.operation == Operation::FRAMES).unwrap();
    assert_eq!([frames.latency_ns, frames.overhead_ns, frames.bandwidth_gbs], [91.5, 7.0, 11.25]);
}
