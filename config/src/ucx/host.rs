//! This host, by the names that conditions in `ucx.conf` use.

use std::cell::OnceCell;
use std::fs;

/// The processor's description is read once, and only if a condition asks.
#[derive(Default)]
pub(super) struct Facts(OnceCell<Cpu>);

impl Facts {
    /// The names that satisfy a condition, or `None` if this is no condition.
    pub(super) fn get(&self, condition: &str) -> Option<Vec<String>> {
        let cpu = || self.0.get_or_init(|| Cpu { info: text("/proc/cpuinfo"), soc: text("/sys/devices/soc0/soc_id") });
        Some(match condition {
            "CPU VENDOR" => vec![cpu().names().0.into(), cpu().field("vendor_id").into()],
            "CPU MODEL" => vec![cpu().names().1.into(), cpu().field("model name").into()],
            "PRODUCT NAME" => vec![text("/sys/devices/virtual/dmi/id/product_name")],
            _ => return None,
        })
    }
}

pub(super) fn name() -> String {
    text("/proc/sys/kernel/hostname")
}

fn text(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

struct Cpu {
    info: String,
    soc: String,
}

impl Cpu {
    fn field(&self, name: &str) -> &str {
        let mut fields = self.info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    }

    /// The vendor and the model, as `ucx_info -s` prints them.
    fn names(&self) -> (&'static str, &'static str) {
        let number = |name| self.field(name).parse::<u32>().unwrap_or(0);
        match (self.field("vendor_id"), self.field("CPU implementer")) {
            ("GenuineIntel", _) => ("Intel", intel(number("cpu family"), number("model"))),
            ("AuthenticAMD", _) => ("AMD", amd(number("cpu family"), number("model"))),
            _ if self.soc.starts_with("jep106:036b:0241") => ("Nvidia", "Grace"),
            (_, "0x46") => ("Fujitsu ARM", "FUJITSU-A64FX"),
            (_, "") => ("unknown", "unknown"),
            _ => ("Generic ARM", "ARM 64-bit"),
        }
    }
}

fn intel(family: u32, model: u32) -> &'static str {
    match (family, model) {
        (6, 0x3c | 0x3f | 0x45 | 0x46) => "Haswell",
        (6, 0x3d | 0x47 | 0x4f | 0x56) => "Broadwell",
        (6, 0x4e | 0x55 | 0x5e) => "Skylake",
        (6, 0x6a | 0x6c | 0x7e) => "Icelake",
        (6, 0x8f) => "Sapphirerapids",
        (6, 0xcf) => "Emeraldrapids",
        _ => "unknown",
    }
}

fn amd(family: u32, model: u32) -> &'static str {
    match (family, model) {
        (0x17, ..0x30) => "Naples",
        (0x17, _) => "Rome",
        (0x19, ..0x10) => "Milan",
        (0x19, 0x10..0x20 | 0xa0..0xb0) => "Genoa",
        (0x1a, _) => "Turin",
        _ => "unknown",
    }
}

#[cfg(test)]
mod tests {
    use super::Cpu;

    #[test]
    fn processors_get_the_names_that_site_files_use() {
        let names = |info: &str, soc: &str| Cpu { info: info.into(), soc: soc.into() }.names();
        assert_eq!(names("vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\n", ""), ("AMD", "Milan"));
        assert_eq!(names("vendor_id: GenuineIntel\ncpu family: 6\nmodel name: x\nmodel: 85", ""), ("Intel", "Skylake"));
        assert_eq!(names("CPU implementer\t: 0x41", "jep106:036b:0241"), ("Nvidia", "Grace"));
        assert_eq!(names("", ""), ("unknown", "unknown"));
    }
}
