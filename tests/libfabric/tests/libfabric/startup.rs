//! What a process pays for the plugin, and which devices it gets.

use std::fs;

use laneway::Context;
use laneway_testing::pair::settings;
use laneway_testing::sandbox::{Host, as_root_of_a_namespace};

use crate::processes::{Changes, assert_says, take_warnings};
use crate::setup::{on, set_variable};

/// The plugin's devices, each with its problem if it has one.
fn devices(context: &Context) -> Vec<(String, Option<String>)> {
    let plugin = context.plugins().iter().find(|plugin| plugin.name == "libfabric").unwrap();
    plugin.devices.iter().map(|device| (device.name.clone(), device.problem.clone())).collect()
}

fn open(changes: Changes) -> Context {
    laneway::open_with(settings(&[&[("devices", "all")], changes].concat())).unwrap()
}

fn is_loaded() -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so")
}

fn caught_signals() -> Option<u32> {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
    // Those from 32 on are the C library's own.
    mask.map(|mask| mask as u32 & u32::MAX >> 1)
}

/// A sysfs with these folders.
fn pretend(folders: &[&str]) -> tempfile::TempDir {
    let sysfs = tempfile::tempdir().unwrap();
    folders.iter().for_each(|folder| fs::create_dir_all(sysfs.path().join(folder)).unwrap());
    set_variable("SYSFS_PATH", sysfs.path());
    sysfs
}

#[test]
#[ignore = "needs libfabric"]
fn the_systems_library_is_loaded_only_when_named_and_catches_no_signal() {
    as_root_of_a_namespace(|| {
        let (_host, _sysfs) = (Host::make(), pretend(&["bus/pci/drivers/efa/module", "class/cxi"]));
        let before = caught_signals();
        take_warnings();
        let context = open(&[]);
        let _worker = context.worker().unwrap();
        assert!(!is_loaded() && devices(&context).is_empty());
        assert_eq!(take_warnings(), [""; 0]);

        let named = devices(&open(&[("transports", "libfabric")]));
        assert_eq!(named, [("lo:tcp".into(), None), ("shm:shm".into(), None)]);
        assert!(is_loaded());
        assert_eq!(caught_signals(), before);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_host_with_an_efa_device_gets_it_by_default() {
    on("efa", |_| {
        let _sysfs = pretend(&["bus/pci/drivers/efa/0000:00:06.0"]);
        assert_eq!(devices(&open(&[])), [("strict0:efa".into(), None)]);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn other_providers_need_the_plugin_named_and_a_missing_one_says_so() {
    on("tcp", |_| {
        let _sysfs = pretend(&["class/cxi/cxi0"]);
        for (providers, name, words) in
            [("auto", "cxi", "no such provider"), (" TCP, tcp,", "lo:tcp", "names libfabric")]
        {
            let found = devices(&open(&[("libfabric.providers", providers)]));
            let [(found, Some(problem))] = &found[..] else { panic!("{found:?}") };
            assert_eq!(found, name);
            assert_says(problem, &[words]);
        }
    });
}
