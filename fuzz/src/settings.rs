//! Settings from every source: Laneway's file and variables, calls, `ucx.conf`, and UCX's variables.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use laneway_config::{Error, Settings, ucx};
use laneway_plugin_api::{Setting, SettingKind};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::assert_printable;

const DECLARED: [Setting; 6] = [
    Setting::new("switch", SettingKind::Switch, "true", ""),
    Setting::new("count", SettingKind::Count, "1", ""),
    Setting::new("size", SettingKind::Size, "8k", ""),
    Setting::new("keepalive", SettingKind::Duration, "30s", ""),
    Setting::new("port_range", SettingKind::Ports, "0", ""),
    Setting::new("text", SettingKind::Text, "word", ""),
];

const COST: &str = "[[cost]]\nplugin = \"tcp\"\ndevice = \"lo\"\noperation = \"frames\"\nlatency_ns = 1.5\n";
const UCX: [&str; 6] = [
    "TLS=^rc,sm,cuda\nNET_DEVICES=mlx5_0:1,eth0\n",
    "RNDV_THRESH=intra:8k,inter:inf\nRNDV_SCHEME=get_zcopy\nMAX_RNDV_RAILS=2\n",
    "LOG_LEVEL=debug\nLOG_FILE=%h.%p.log\nPROTO_INFO=y\n",
    "TCP_PORT_RANGE=100-200\nKEEPALIVE_INTERVAL=20s\nRNDV_FRAG_MEM_TYPES=host,cuda\n",
    "IB_GID_INDEX=3\nIB_TRAFFIC_CLASS=auto\nIB_SL=1\nIB_PKEY=0x7fff\nIB_GPU_DIRECT_RDMA=try\n",
    "MPI_TLS='tcp' # a comment\nZCOPY_THRESH=auto\n",
];

/// The first byte picks the source.
pub fn seeds() -> Vec<Vec<u8>> {
    let own = Settings::default().describe().into_iter().map(|it| (it.name, it.default));
    let all: Vec<_> = own.chain(DECLARED.map(|it| (format!("tcp.{}", it.name), it.default.into()))).collect();
    let mut seeds = vec![format!("\0{COST}"), "\0transports = ['mm', 'tcp']\n[tcp]\ncount = 3\n".into()];
    for (name, value) in all {
        let variable = name.to_uppercase().replace('.', "_");
        seeds.extend([
            format!("\0{name} = {value:?}\n"),
            format!("\x01{variable}={value}"),
            format!("\x02{name}={value}"),
        ]);
    }
    for lines in UCX {
        let named: String = lines.lines().map(|line| format!("UCX_{line}\n")).collect();
        seeds.extend([
            format!("\x03[site]\nProduct name = *\n{named}"),
            format!("\x04{lines}"),
            format!("\x05{lines}"),
        ]);
    }
    seeds.into_iter().map(String::into_bytes).collect()
}

pub fn run(input: &[u8]) {
    let Some((source, bytes)) = input.split_first() else { return };
    read(source % 6, bytes).and_then(|settings| consult(&settings)).unwrap_or_else(assert_printable);
}

fn read(source: u8, bytes: &[u8]) -> Result<Settings, Error> {
    const NONE: [(&str, &str); 0] = [];
    let pairs = || {
        let lines = bytes.split(|&byte| byte == b'\n');
        lines.filter_map(|line| Some(line.split_at(line.iter().position(|&byte| byte == b'=')?)))
    };
    // Those that name files would have any file on this host read.
    let variables = |prefix: &'static str| {
        pairs().filter(|(name, _)| !name.starts_with(b"CONFIG")).map(move |(name, value)| {
            (OsStr::from_bytes(&[prefix.as_bytes(), name].concat()).to_owned(), OsStr::from_bytes(&value[1..]))
        })
    };
    let mut texts = pairs().map(|(name, value)| (String::from_utf8_lossy(name), String::from_utf8_lossy(&value[1..])));
    let mut settings = Settings::default();
    match source {
        0 => drop(in_file(bytes, |path| settings.read_file(path).map(drop))?),
        1 => settings = Settings::load_from(Path::new("/dev/null"), variables("LANEWAY_"))?,
        2 => texts.try_for_each(|(name, value)| settings.set(&name, &value).map(drop))?,
        3 => settings = translate(in_file(bytes, |path| ucx::Config::read_from(Some("MPI"), Some(path), NONE))?),
        4 => settings = translate(ucx::Config::read_from(Some("MPI"), None, variables("UCX_"))?),
        _ => {
            let mut config = ucx::Config::read_from(None, None, NONE)?;
            texts.try_for_each(|(name, value)| config.modify(&name, &value).map(drop))?;
            settings = translate(config);
        }
    }
    Ok(settings)
}

fn in_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let mut file = File::from(memfd_create("settings", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    read(&PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd())))
}

fn translate(config: ucx::Config) -> Settings {
    std::hint::black_box((config.entries(), config.log_file(), config.prints_tables()));
    config.settings_alone().expect("every value was checked as it was read")
}

/// Does what opening a context does.
fn consult(settings: &Settings) -> Result<(), Error> {
    assert!(settings.max_rails() >= 1 && settings.staging_limit() >= 64 << 10);
    assert!(!settings.handshake_timeout().is_zero() && settings.plugin_path().iter().all(|it| it.is_absolute()));
    std::hint::black_box((settings.describe(), settings.transports().allows("tcp"), settings.devices().allows("eth0")));
    settings.check_plugins(&["mm", "self", "tcp"])?.iter().for_each(assert_printable);
    assert_eq!(settings.plugin_values("tcp", &DECLARED)?.len(), settings.describe_plugin("tcp", &DECLARED)?.len());
    Ok(())
}
