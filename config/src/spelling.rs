//! Finding the name that was meant.

/// UCX's names, which people type from habit, and Laneway's for the same thing.
const HABITS: [(&str, &str); 9] = [
    ("tls", "transports"),
    ("net_devices", "devices"),
    ("log_level", "log"),
    ("rndv_thresh", "rendezvous_threshold"),
    ("max_rndv_rails", "max_rails"),
    ("sm", "mm"),
    ("shm", "mm"),
    ("posix", "mm"),
    ("sysv", "mm"),
];

pub(crate) const FROM_UCX: &str =
    "UCX's names are not read from this file, but `laneway config --from-ucx` translates its variables and ucx.conf";

/// Whether a name, or a line of a shell's script, sets one of UCX's variables.
pub(crate) fn is_ucx(text: &str) -> bool {
    text.trim().to_ascii_lowercase().trim_start_matches("export").trim_start().starts_with("ucx_")
}

/// The real name of which `typed` is most likely a slip.
///
/// The first letter must be right, or swapped with the second: `dc_mlx5` is no slip for `rc_mlx5`.
pub(crate) fn near_miss<'a>(typed: &str, real: &[&'a str]) -> Option<&'a str> {
    if let Some((_, meant)) = HABITS.iter().find(|(habit, meant)| *habit == typed && real.contains(meant)) {
        return Some(meant);
    }
    let slips = |name: &'a str| {
        let most = if name.len() < 6 { 1 } else { 2 };
        let starts_alike = typed.chars().take(2).any(|letter| name.starts_with(letter));
        let distance = (starts_alike && typed.len() <= name.len() + most).then(|| strsim::osa_distance(typed, name))?;
        (distance <= most).then_some((distance, name))
    };
    real.iter().copied().filter_map(slips).min().map(|(_, name)| name)
}

/// What to say after an unknown name: the one that was meant, or else all of `real`.
pub(crate) fn advice(typed: &str, real: &[&str]) -> String {
    match near_miss(typed.strip_prefix("laneway_").unwrap_or(typed), real) {
        Some(meant) => format!("did you mean {meant}?"),
        None if is_ucx(typed) => FROM_UCX.into(),
        None if real.is_empty() => "there are none".into(),
        None => format!("there are {}", real.join(", ")),
    }
}

/// The `known` plugins that a word for a kind of hardware, such as `ib`, stands for.
pub(crate) fn plugins_meant<'a>(typed: &'a str, known: &[&str]) -> Vec<&'a str> {
    let is_rdma = matches!(typed, "ib" | "infiniband" | "roce" | "rdma" | "verbs");
    let mut plugins = crate::ucx::plugins_of(if is_rdma { "rc" } else { typed });
    plugins.retain(|plugin| known.contains(plugin));
    plugins
}

/// The same as [`advice`], for the name of a plugin.
pub(crate) fn plugin_advice(typed: &str, real: &[&str]) -> String {
    let meant = plugins_meant(typed, real);
    if meant.is_empty() { advice(typed, real) } else { format!("did you mean {}?", meant.join(",")) }
}
