//! The numbers by which all plugins of a host call its accelerators.

use std::path::PathBuf;
use std::{env, fs};

/// The folders of the accelerators in sysfs, in the order of their [seats](crate::Class::seat).
///
/// They are the PCI functions whose class is display or processing accelerator, by address. `SYSFS_PATH` moves sysfs, as
/// it does for libibverbs.
pub fn seats() -> Vec<PathBuf> {
    let root = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or_else(|| "/sys".into()));
    let is_accelerator = |function: &PathBuf| {
        let has = |file, any: [&str; 2]| {
            fs::read_to_string(function.join(file)).is_ok_and(|text| any.iter().any(|start| text.starts_with(start)))
        };
        // ASPEED and Matrox make the displays of servers' management controllers.
        has("class", ["0x03", "0x12"]) && !has("vendor", ["0x1a03", "0x102b"])
    };
    let functions = fs::read_dir(root.join("bus/pci/devices")).into_iter().flatten().flatten();
    let mut seats: Vec<_> = functions.map(|function| function.path()).filter(is_accelerator).collect();
    seats.sort();
    seats
}
