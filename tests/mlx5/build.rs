//! Writes the sysfs tree in which libibverbs finds the stand-in's devices.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

#[allow(dead_code, reason = "only the adapter looks devices up")]
#[path = "src/devices.rs"]
mod devices;

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src/devices.rs");
    let class = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("sys/class");
    put(&class.join("infiniband_verbs/abi_version"), "6")?;
    for device in devices::DEVICES {
        let verbs = class.join(format!("infiniband_verbs/uverbs{}", device.0));
        put(&verbs.join("abi_version"), "1")?;
        // The numbers of /dev/null, which is opened in the device's place.
        put(&verbs.join("dev"), "1:3")?;
        put(&verbs.join("ibdev"), &device.name())?;

        let home = class.join("infiniband").join(device.name());
        put(&home.join("node_type"), "1: CA")?;
        // A ConnectX-5.
        put(&home.join("device/modalias"), "pci:v000015B3d00001017sv000015B3sd00000001bc02sc07i00")?;
        put(&home.join("ports/1/pkeys/0"), "0xffff")?;
        let groups: Vec<_> = device.gid().chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect();
        put(&home.join("ports/1/gids/0"), &groups.join(":"))?;
        if device.is_roce() {
            put(&home.join("ports/1/gid_attrs/types/0"), "RoCE v2")?;
        }
    }
    Ok(())
}

fn put(file: &Path, line: &str) -> io::Result<()> {
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(file, format!("{line}\n"))
}
