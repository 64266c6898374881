//! What each of UCX's names means here.

use super::transports::{self, RDMA};
use crate::assignment::unquoted;
use crate::{NameList, Settings, forms};

/// Where a scheme is forced and no threshold is given, messages below this stay eager.
const SCHEME_THRESHOLD: &str = "16KiB";

#[derive(Default)]
pub(super) struct Meaning {
    pub settings: Vec<(String, String)>,
    pub note: String,
}

/// A value's meaning, or the forms that it may take.
type Outcome = Result<Meaning, &'static str>;

impl Meaning {
    pub fn none(note: &str) -> Meaning {
        Meaning { settings: Vec::new(), note: note.into() }
    }

    pub fn one(name: &str, value: impl ToString) -> Meaning {
        Meaning { settings: vec![(name.into(), value.to_string())], note: String::new() }
    }

    /// The same setting of several plugins.
    fn of_each(plugins: &[&str], name: &str, value: &str) -> Meaning {
        let settings = plugins.iter().map(|plugin| (format!("{plugin}.{name}"), value.into())).collect();
        Meaning { settings, note: String::new() }
    }
}

/// Settings with two names: the other one, and the one that UCX's manual gives.
pub(super) const FORMER_NAMES: [(&str, &str); 2] =
    [("MAX_RNDV_LANES", "MAX_RNDV_RAILS"), ("RNDV_FRAG_MEM_TYPE", "RNDV_FRAG_MEM_TYPES")];

pub(super) fn current_name(key: &str) -> &str {
    FORMER_NAMES.iter().find(|names| names.0 == key).map_or(key, |names| names.1)
}

/// Reads a value, given the settings so far.
type Reader = fn(&str, &Settings) -> Outcome;

/// Each name that has a meaning, the value that stands for leaving it unset, and its reader.
const KNOWN: [(&str, &str, Reader); 18] = [
    ("TLS", "all", |text, _| transports::meaning(text)),
    ("NET_DEVICES", "all", |text, _| Ok(Meaning::one("devices", NameList::of_devices(text)?))),
    ("LOG_LEVEL", "WARN", |text, _| log_level(text)),
    ("LOG_FILE", "", |_, _| Ok(Meaning::none("the libucp layer logs to this file"))),
    ("PROTO_INFO", "auto", |_, _| Ok(Meaning::none("tells the libucp layer whether to print threshold tables"))),
    ("RNDV_THRESH", "auto", |text, _| threshold(text)),
    ("RNDV_SCHEME", "auto", scheme),
    ("MAX_RNDV_RAILS", "4", |text, _| rails(text)),
    ("RNDV_FRAG_MEM_TYPES", "host,cuda", |text, _| staging_memory(text)),
    ("ATOMIC_MODE", "guess", |text, _| atomic_mode(text)),
    ("TCP_PORT_RANGE", "0", |text, _| Ok(Meaning::one("tcp.port_range", forms::show_ports(forms::ports(text)?)))),
    ("KEEPALIVE_INTERVAL", "auto", |text, _| keepalive(text)),
    ("IB_GID_INDEX", "auto", |text, _| rdma("gid_index", number(text)?)),
    ("IB_TRAFFIC_CLASS", "auto", |text, _| rdma("traffic_class", number(text)?)),
    ("IB_SL", "auto", |text, _| rdma("service_level", number(text)?)),
    ("IB_PKEY", "auto", |text, _| rdma("pkey", number(text)?)),
    ("IB_GPU_DIRECT_RDMA", "try", |text, _| rdma("gpu_direct", switch(text)?)),
    ("IB_PCI_RELAXED_ORDERING", "auto", |text, _| rdma("relaxed_ordering", switch(text)?)),
];

/// Names with no effect that a client may look up, and the value that describes what Laneway does.
const FIXED: [(&str, &str); 12] = [
    ("SHM_DEVICES", "all"),
    ("ACC_DEVICES", "all"),
    ("SELF_DEVICES", "all"),
    ("BCOPY_THRESH", "auto"),
    ("ZCOPY_THRESH", "auto"),
    ("SEG_SIZE", "auto"),
    ("RNDV_FRAG_SIZE", "auto"),
    ("MAX_EAGER_RAILS", "1"),
    ("SOCKADDR_TLS_PRIORITY", "tcp"),
    ("MEMTYPE_CACHE", "n"),
    ("CUDA_IPC_CACHE", "y"),
    ("PROTO_ENABLE", "y"),
];

/// The names that are listed even if nothing sets them, and their values then.
pub(super) fn defaults() -> impl Iterator<Item = (&'static str, &'static str)> {
    KNOWN.iter().map(|&(key, default, _)| (key, default)).chain(FIXED)
}

pub(super) fn is_known(key: &str) -> bool {
    reader(key).is_some()
}

pub(super) fn of(key: &str, value: &str, so_far: &Settings) -> Outcome {
    match reader(key) {
        Some(read) => read(value, so_far),
        None => Ok(Meaning::none(why_unused(key))),
    }
}

fn reader(key: &str) -> Option<Reader> {
    KNOWN.iter().find(|known| known.0 == key).map(|known| known.2)
}

fn why_unused(key: &str) -> &'static str {
    match key {
        "CONFIG_DIR" => "ucx.conf is read from this folder",
        "ZCOPY_THRESH" => "no effect: the planner leaves out a copy wherever that is cheaper",
        "RNDV_FRAG_SIZE" => "no effect: the planner sizes the pieces, within staging_limit",
        "CUDA_IPC_CACHE" => "no effect: a cached mapping is checked before each use, and dropped once it is freed",
        "MEMTYPE_CACHE"
        | "ERROR_SIGNALS"
        | "HANDLE_ERRORS"
        | "MEM_MMAP_HOOK_MODE"
        | "POSIX_USE_PROC_LINK"
        | "MM_ERROR_HANDLING"
        | "TCP_CM_REUSEADDR"
        | "PROTO_ENABLE"
        | "WARN_UNUSED_ENV_VARS" => "no effect: this work-around is not needed",
        _ => "no meaning here",
    }
}

fn is_auto(text: &str) -> bool {
    ["auto", "try"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn log_level(text: &str) -> Outcome {
    let level = match text.to_ascii_lowercase().as_str() {
        "fatal" | "off" => "off",
        "error" => "error",
        "warn" | "warning" => "warn",
        "diag" | "info" => "info",
        "debug" => "debug",
        "trace" | "req" | "data" | "async" | "func" | "poll" => "trace",
        _ => return Err("fatal, error, warn, diag, info, debug or trace"),
    };
    Ok(Meaning::one("log", level))
}

fn threshold(text: &str) -> Outcome {
    const FORMS: &str = "auto, inf, a size such as 8k, or sizes by distance such as intra:16k,inter:128k";
    let (mut anywhere, mut intra, mut inter) = (None, None, None);
    for item in text.split(',').map(unquoted).filter(|item| !item.is_empty()) {
        let (distance, size) = item.split_once(':').unwrap_or(("", item));
        let size = if is_auto(size.trim()) {
            "auto".into()
        } else {
            forms::show_size(forms::size(size.trim()).or(Err(FORMS))?)
        };
        match distance.trim().to_ascii_lowercase().as_str() {
            "" => anywhere = Some(size),
            "intra" => intra = Some(size),
            "inter" => inter = Some(size),
            _ => return Err(FORMS),
        }
    }
    let [intra, inter] = [intra, inter].map(|size| size.or(anywhere.clone()).unwrap_or("auto".into()));
    let mut meaning = Meaning::one("rendezvous_threshold", &inter);
    let steers = intra != "auto" || inter != "auto";
    if intra != inter {
        meaning.settings.push(("local_rendezvous_threshold".into(), intra));
    }
    Ok(if steers { for_messages_alone(meaning) } else { meaning })
}

/// UCX's puts and gets read none of its settings for rendezvous.
fn for_messages_alone(mut meaning: Meaning) -> Meaning {
    meaning.settings.push(("steer_accesses".into(), "false".into()));
    meaning
}

/// A forced route applies to every size, and a scheme only to rendezvous. A threshold keeps small messages eager.
fn scheme(text: &str, so_far: &Settings) -> Outcome {
    let operation = match text.to_ascii_lowercase().as_str() {
        "auto" | "rkey_ptr" => return Ok(Meaning::one("route", "auto")),
        "am" => return Ok(for_messages_alone(Meaning::one("route", "frames"))),
        "get_zcopy" | "get_ppln" => "pull",
        "put_zcopy" | "put_ppln" => "push",
        _ => return Err("auto, get_zcopy, put_zcopy, get_ppln, put_ppln, am or rkey_ptr"),
    };
    let mut meaning = Meaning::one("route", operation);
    if so_far.rendezvous_threshold().is_none() {
        meaning.settings.push(("rendezvous_threshold".into(), SCHEME_THRESHOLD.into()));
    }
    Ok(for_messages_alone(meaning))
}

fn rails(text: &str) -> Outcome {
    let count = forms::count(text)?.clamp(1, u32::MAX.into());
    Ok(Meaning::one("max_rails", count))
}

/// A choice of several kinds is left to the planner.
fn staging_memory(text: &str) -> Outcome {
    const FORMS: &str = "kinds of memory, such as host or host,cuda";
    let kinds = crate::names::items(text).ok_or(FORMS)?;
    let [(false, kind)] = kinds.as_slice() else { return Ok(Meaning::one("staging_memory", "auto")) };
    Settings::default().set("staging_memory", kind).or(Err(FORMS))?;
    Ok(Meaning::one("staging_memory", kind))
}

fn atomic_mode(text: &str) -> Outcome {
    Ok(Meaning::none(match text.to_ascii_lowercase().as_str() {
        "device" => "the libucp layer has an RDMA adapter do the atomics on this process's memory",
        "guess" => "an RDMA adapter, if there is one, does the 8-byte atomics on this process's memory",
        "cpu" => "the CPU does the atomics on this process's memory",
        _ => return Err("cpu, device or guess"),
    }))
}

fn keepalive(text: &str) -> Outcome {
    match if is_auto(text) { 0 } else { forms::nanoseconds(text)? } {
        0 | u64::MAX => Ok(Meaning::none("no effect: a dead peer is always noticed")),
        time => Ok(Meaning::of_each(&[&["tcp"], &RDMA[..]].concat(), "keepalive", &forms::show_time(time))),
    }
}

/// `None` stands for `auto`.
fn number(text: &str) -> Result<Option<String>, &'static str> {
    let number = (!is_auto(text)).then(|| forms::count(text).map(|number| number.to_string()));
    number.transpose().or(Err("auto, or a whole number such as 3 or 0x7fff"))
}

fn switch(text: &str) -> Result<Option<String>, &'static str> {
    let word = (!is_auto(text)).then(|| forms::switch(text).map(|on| forms::show_switch(on).into()));
    word.transpose().or(Err("yes, no, try or auto"))
}

fn rdma(name: &str, value: Option<String>) -> Outcome {
    Ok(value.map_or(Meaning::none("as by default"), |value| Meaning::of_each(&RDMA, name, &value)))
}
