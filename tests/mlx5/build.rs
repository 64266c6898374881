//! Writes the sysfs tree of each made-up machine, in which libibverbs finds the stand-in's devices.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use devices::{Device, GPUS, MANAGEMENT, Machine, RAILS, ROCE};

#[allow(dead_code, reason = "only the adapter looks devices up")]
#[path = "src/devices.rs"]
mod devices;

/// A kind of PCI function: its vendor, device and class.
type Identity = (u16, u16, u32);

const ROOT_PORT: Identity = (0x8086, 0x352a, 0x06_0400);
const SWITCH_PORT: Identity = (0x1000, 0xc030, 0x06_0400);
const GPU: Identity = (0x10de, 0x2330, 0x03_0200);
const CONNECTX_5: Identity = (0x15b3, 0x1017, 0x02_0700);
const CONNECTX_7: Identity = (0x15b3, 0x1021, 0x02_0700);

/// A PCIe link's gigatransfers a second, and its lanes.
type Link = (u8, u8);

const GEN5_X16: Link = (32, 16);
const GEN3_X8: Link = (8, 8);

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src/devices.rs");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    for (machine, file, line) in [
        ("sys", "system/cpu/modalias", "cpu:type:x86,ven0000fam0006mod008F:feature:,0000,0001"),
        ("epyc", "system/cpu/modalias", "cpu:type:x86,ven0002fam0019mod0011:feature:,0000,0001"),
        ("grace", "soc0/soc_id", "jep106:036b:0241"),
    ] {
        Sysfs::new(out.join(machine))?.plain()?;
        put(&out.join(machine).join("devices").join(file), line)?;
    }
    Sysfs::new(out.join("dgx"))?.dgx()
}

struct Sysfs(PathBuf);

impl Sysfs {
    fn new(root: PathBuf) -> io::Result<Sysfs> {
        if root.exists() {
            fs::remove_dir_all(&root)?;
        }
        put(&root.join("class/infiniband_verbs/abi_version"), "6")?;
        Ok(Sysfs(root))
    }

    fn plain(&self) -> io::Result<()> {
        for device in Machine::Plain.devices() {
            let home = self.0.join("class/infiniband").join(device.name());
            put(&home.join("device/modalias"), &modalias(CONNECTX_5))?;
            self.adapter(Machine::Plain, device, &home)?;
            if device == ROCE[1] {
                put(&home.join("tc/1/traffic_class"), "Global tclass=160")?;
            }
        }
        Ok(())
    }

    fn dgx(&self) -> io::Result<()> {
        for socket in 0..2 {
            put(&self.0.join(format!("devices/system/node/node{socket}/cpulist")), &socket.to_string())?;
        }
        for (device, gpu) in RAILS.into_iter().zip(GPUS) {
            let socket = device.0 / 4;
            let bus = u8::from_str_radix(&gpu[5..7], 16).map_err(io::Error::other)? - 4;
            let add = |parent: &Path, below: u8, slot, identity| {
                self.function(parent, (bus + below, slot), identity, GEN5_X16, socket)
            };
            let root_port = add(&self.root_complex(bus), 0, 1, ROOT_PORT)?;
            let upstream = add(&root_port, 1, 0, SWITCH_PORT)?;
            self.seat(device, &add(&add(&upstream, 2, 0, SWITCH_PORT)?, 3, 0, CONNECTX_7)?)?;
            add(&add(&upstream, 2, 1, SWITCH_PORT)?, 4, 0, GPU)?;
        }
        let root_port = self.function(&self.root_complex(0), (0, 1), ROOT_PORT, GEN3_X8, 0)?;
        self.seat(MANAGEMENT, &self.function(&root_port, (1, 0), CONNECTX_5, GEN3_X8, 0)?)
    }

    fn root_complex(&self, bus: u8) -> PathBuf {
        self.0.join(format!("devices/pci0000:{bus:02x}"))
    }

    /// Adds a PCI function, and gives its folder. Each socket has one CPU, of the same number.
    fn function(&self, parent: &Path, place: (u8, u8), kind: Identity, link: Link, socket: u8) -> io::Result<PathBuf> {
        let address = format!("0000:{:02x}:{:02x}.0", place.0, place.1);
        let folder = parent.join(&address);
        let (speed, lanes) = (format!("{}.0 GT/s PCIe", link.0), link.1.to_string());
        for (file, line) in [
            ("vendor", &format!("{:#06x}", kind.0)),
            ("device", &format!("{:#06x}", kind.1)),
            ("class", &format!("{:#08x}", kind.2)),
            ("modalias", &modalias(kind)),
            ("numa_node", &socket.to_string()),
            ("local_cpulist", &socket.to_string()),
            ("current_link_speed", &speed),
            ("max_link_speed", &speed),
            ("current_link_width", &lanes),
            ("max_link_width", &lanes),
        ] {
            put(&folder.join(file), line)?;
        }
        link_to(&folder, &self.0.join("bus/pci/devices").join(address))?;
        Ok(folder)
    }

    /// Makes a PCI function one of the DGX's adapters.
    fn seat(&self, device: Device, function: &Path) -> io::Result<()> {
        let home = function.join("infiniband").join(device.name());
        link_to(function, &home.join("device"))?;
        link_to(&home, &self.0.join("class/infiniband").join(device.name()))?;
        self.adapter(Machine::Dgx, device, &home)
    }

    fn adapter(&self, machine: Machine, device: Device, home: &Path) -> io::Result<()> {
        let verbs = self.0.join(format!("class/infiniband_verbs/uverbs{}", device.0));
        put(&verbs.join("abi_version"), "1")?;
        // The numbers of /dev/null, which is opened in the device's place.
        put(&verbs.join("dev"), "1:3")?;
        put(&verbs.join("ibdev"), &device.name())?;

        put(&home.join("node_type"), "1: CA")?;
        put(&home.join("ports/1/pkeys/0"), "0xffff")?;
        let gid = machine.gid(device);
        let groups: Vec<_> = gid.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect();
        put(&home.join("ports/1/gids/0"), &groups.join(":"))?;
        if machine.is_roce(device) {
            put(&home.join("ports/1/gid_attrs/types/0"), "RoCE v2")?;
        }
        Ok(())
    }
}

fn modalias((vendor, device, class): Identity) -> String {
    let [_, base, sub, interface] = class.to_be_bytes();
    format!("pci:v{vendor:08X}d{device:08X}sv{vendor:08X}sd00000001bc{base:02X}sc{sub:02X}i{interface:02X}")
}

fn put(file: &Path, line: &str) -> io::Result<()> {
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(file, format!("{line}\n"))
}

fn link_to(target: &Path, link: &Path) -> io::Result<()> {
    link.parent().map_or(Ok(()), fs::create_dir_all)?;
    symlink(target, link)
}
