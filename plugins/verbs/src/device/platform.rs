//! The hosts that want other defaults than most, as sysfs tells of them.

use std::path::PathBuf;
use std::{env, fs};

/// Where sysfs is. The library lets a variable move it.
pub(crate) fn sysfs() -> PathBuf {
    env::var_os("SYSFS_PATH").unwrap_or_else(|| "/sys".into()).into()
}

fn read(file: &str) -> String {
    fs::read_to_string(sysfs().join(file)).unwrap_or_default()
}

/// NVIDIA's Grace moves pages between its memory and its GPUs', which pinning would prevent.
pub(crate) fn wants_paging() -> bool {
    read("devices/soc0/soc_id").trim() == "jep106:036b:0241"
}

/// AMD's CPUs since Zen reach full PCIe bandwidth only if writes may pass each other.
pub(crate) fn wants_relaxed_ordering() -> bool {
    const ZEN: u32 = 0x17;
    let model = read("devices/system/cpu/modalias");
    let family = model.strip_prefix("cpu:type:x86,ven0002fam").and_then(|rest| rest.get(..4));
    family.and_then(|digits| u32::from_str_radix(digits, 16).ok()).is_some_and(|family| family >= ZEN)
}
