//! `UCX_TLS`, whose names stand for groups of plugins, or for a part of one.

use super::meanings::Meaning;
use crate::assignment::canonical;
use crate::names::items;

/// The plugins that drive InfiniBand and RoCE adapters.
pub const RDMA: [&str; 5] = ["rc_verbs", "rc_mlx5", "dc_mlx5", "ud_verbs", "ud_mlx5"];

const FORMS: &str = "all, or names such as rc,sm,self, with ^ before those to deny";

/// The plugins that a name stands for, and whether it stands for cross-memory copies too.
fn expand(name: &str, denied: bool) -> (Vec<&str>, bool) {
    let plugins: &[&str] = match name {
        // Denying a kernel feature that mm never uses must not cost a job its shared memory.
        "sysv" | "xpmem" | "knem" if denied => &[],
        "sm" | "shm" | "all" | "*" => return (vec![if name.starts_with('s') { "mm" } else { "all" }], true),
        "cma" | "knem" => return (Vec::new(), true),
        "mm" | "posix" | "sysv" | "xpmem" => &["mm"],
        // Denying a name spares the plugins that stand in for it.
        "ib" if denied => return ([&RDMA[..], &["libfabric"]].concat(), false),
        "rc" if denied => &["rc_verbs", "rc_mlx5"],
        "rc_v" | "rc_verbs" if denied => &["rc_verbs"],
        "rc_x" | "rc_mlx5" if denied => &["rc_mlx5"],
        "dc" | "dc_x" | "dc_mlx5" if denied => &["dc_mlx5"],
        "ud" if denied => &["ud_verbs", "ud_mlx5"],
        "ud_x" | "ud_mlx5" if denied => &["ud_mlx5"],
        // Naming an mlx5 plugin would opt into it, and none has run on an adapter. Datagrams carry the set-up.
        "ib" => &["rc_verbs", "ud_verbs", "libfabric"],
        "rc" | "rc_v" | "rc_verbs" | "rc_x" | "rc_mlx5" | "dc" | "dc_x" | "dc_mlx5" => &["rc_verbs", "ud_verbs"],
        "ud" | "ud_v" | "ud_verbs" | "ud_x" | "ud_mlx5" => &["ud_verbs"],
        "srd" => &["libfabric"],
        "cuda" => &["cuda_copy", "cuda_ipc", "gdr_copy"],
        "rocm" => &["rocm_copy", "rocm_ipc"],
        "sockcm" | "rdmacm" | "rocm_gdr" => &[],
        _ if name.ends_with(":aux") => &[],
        _ => return (vec![name], false),
    };
    (plugins.to_vec(), false)
}

/// The plugins that one of UCX's names allows.
pub(crate) fn plugins_of(name: &str) -> Vec<&str> {
    expand(name, false).0
}

pub(super) fn meaning(text: &str) -> Result<Meaning, &'static str> {
    let typed = items(&text.replace('\\', "")).ok_or(FORMS)?;
    let denies_each = typed.first().ok_or(FORMS)?.0;
    let (mut allowed, mut denied, mut idle) = (Vec::new(), Vec::new(), Vec::new());
    let (mut copies_allowed, mut copies_denied) = (denies_each, false);
    for (is_denied, name) in &typed {
        let (is_denied, name) = (*is_denied || denies_each, canonical(name));
        let (plugins, copies) = expand(&name, is_denied);
        let (list, flag) =
            if is_denied { (&mut denied, &mut copies_denied) } else { (&mut allowed, &mut copies_allowed) };
        *flag |= copies;
        if plugins.is_empty() && !copies {
            idle.push(name.escape_debug().to_string());
        }
        for plugin in plugins {
            if !list.iter().any(|it| it == plugin) {
                list.push(plugin.to_owned());
            }
        }
    }
    let mut names = allowed.clone();
    names.extend(denied.iter().map(|name| format!("^{name}")));
    let list = match (denies_each, allowed.is_empty()) {
        (true, _) if names.is_empty() => "all".into(),
        (false, true) => "^all".into(),
        _ => names.join(","),
    };
    let has_mm = crate::NameList::of_transports(&list).or(Err(FORMS))?.allows("mm");

    let mut meaning = Meaning::one("transports", list);
    if !denies_each && typed.iter().any(|(is_denied, name)| !is_denied && matches!(&*canonical(name), "ib" | "srd")) {
        meaning.settings.push(("libfabric.providers".into(), "efa".into()));
    }
    let mut notes = Vec::new();
    match (has_mm, copies_allowed && !copies_denied) {
        (true, false) => meaning.settings.push(("mm.cross_memory".into(), "off".into())),
        (false, true) if !denies_each => notes.push("cross-memory copies need shared memory; add sm".into()),
        _ => {}
    }
    if !idle.is_empty() {
        notes.push(format!("no data travels by {} here", idle.join(" or ")));
    }
    meaning.note = notes.join("; ");
    Ok(meaning)
}
