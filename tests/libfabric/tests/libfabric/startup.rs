//! What a process pays for the plugin, and which devices it gets.

use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use laneway::Context;
use laneway_cuda::Cuda;
use laneway_gpu::Driver;
use laneway_testing::pair::{settings, worker};
use laneway_testing::sandbox::{Host, as_root_of_a_namespace};

use crate::processes::{Changes, assert_says, take_warnings};
use crate::setup::{load, on, on_each, pretend, set_variable};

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

/// The vendors' runtimes that `strict.c` would have started.
fn runtimes() -> String {
    // SAFETY: the wrapper is loaded, and the symbol is a string.
    unsafe {
        let wrapper = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        CStr::from_ptr(libc::dlsym(wrapper, c"strict_runtimes".as_ptr()).cast()).to_str().unwrap().into()
    }
}

fn in_use(changes: Changes) -> Vec<String> {
    devices(&open(changes)).into_iter().filter(|(_, problem)| problem.is_none()).map(|(name, _)| name).collect()
}

/// Loads the stand-in for CUDA under the driver's name, and makes the context of its second GPU.
fn second_gpu() -> &'static laneway_gpu::Gpu {
    let (folder, stand_in) = (tempfile::tempdir().unwrap(), std::env::current_exe().unwrap());
    let mut link = Command::new("cc");
    link.args(["-shared", "-Wl,-soname,libcuda.so.1,--no-as-needed", "-o"]).arg(folder.path().join("driver"));
    assert!(link.arg(stand_in.with_file_name("libcuda_stand_in.so")).status().unwrap().success());
    load(&folder.path().join("driver"));
    Driver::of::<Cuda>().gpu(1).unwrap()
}

on_each!(opening_leaves_signals_variables_and_gpus_alone: efa, cxi, opx);

fn opening_leaves_signals_variables_and_gpus_alone(changes: Changes) {
    let state = || (caught_signals(), std::env::vars_os().collect::<Vec<_>>());
    // Its context is not current.
    second_gpu();
    let before = state();
    let _worker = open(changes).worker().unwrap();
    assert_eq!(runtimes(), "system");
    assert_eq!(state(), before);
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
        // This is what UCX_TLS=ib,tcp means.
        let efa = [("transports", "rc_verbs,ud_verbs,libfabric,tcp"), ("libfabric.providers", "efa")];
        let _worker = worker(&efa);
        assert!(!is_loaded());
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
        assert_eq!(devices(&open(&[])), [("strict0:1".into(), None)]);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn the_users_variables_hold() {
    on("efa", |changes| {
        set_variable("FI_HMEM", "cuda");
        set_variable("FI_EFA_USE_HUGE_PAGE", "1");
        open(changes);
        assert_eq!([runtimes(), std::env::var("FI_HMEM").unwrap()], ["cuda"; 2]);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn of_many_efa_devices_the_nearest_four_are_used_unless_others_are_named() {
    on("efa", |_| {
        set_variable("STRICT_DEVICES", "32");
        let sysfs = pretend(&["bus/pci/drivers/efa/0000:00:06.0"]);
        let is_near = |number: &usize| (20..26).contains(number);
        for number in 0..32 {
            let device = sysfs.path().join(format!("class/infiniband/strict{number}/device"));
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("local_cpulist"), if is_near(&number) { "0-1023" } else { "5000" }).unwrap();
        }
        let near: Vec<_> = (0..32).filter(is_near).map(|number| format!("strict{number}:1")).collect();
        let used = in_use(&[]);
        assert!(used.len() == 4 && used.iter().all(|name| near.contains(name)), "{used:?}");
        assert_eq!(in_use(&[("devices", "strict3:1")]), ["strict3:1"]);
        assert_eq!(in_use(&[("devices", "strict*")]).len(), 32);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_thread_with_a_gpu_gets_its_runtime_and_the_devices_on_its_switch() {
    on("efa", |_| {
        set_variable("STRICT_DEVICES", "8");
        let sysfs = pretend(&["bus/pci/drivers/efa/0000:00:06.0", "bus/pci/devices"]);
        let plug = |switch: usize, name: &str, link: String| {
            let (function, link) = (sysfs.path().join(format!("switch{switch}/{name}")), sysfs.path().join(link));
            [&*function, link.parent().unwrap()].map(fs::create_dir_all).into_iter().for_each(Result::unwrap);
            for (file, text) in [("../vendor", "0x10b5"), ("numa_node", "0"), ("class", "0x030200")] {
                fs::write(function.join(file), text).unwrap();
            }
            symlink(function, link).unwrap();
        };
        (0..8).for_each(|at| plug(at % 2, &format!("adapter{at}"), format!("class/infiniband/strict{at}/device")));
        (0..2).for_each(|at| plug(at, "gpu", format!("bus/pci/devices/0000:{}4:00.0", at + 1)));
        let used = second_gpu().enter(|| Ok(in_use(&[]))).unwrap();
        assert_eq!(used, ["strict1:1", "strict3:1", "strict5:1", "strict7:1"]);
        assert_eq!(runtimes(), "system;cuda");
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
