//! Trying each transport between two processes on this host.

use std::time::Duration;

use anyhow::Result;
use laneway::{Class, Context, Operation, Settings};

use super::echo::{LARGE, Peer, SIZES};
use super::finding::{Finding, Report};
use super::second;
use crate::{output, setup, system};

pub fn examine(report: &mut Report, context: &Context, settings: &Settings, limit: Duration) -> Result<()> {
    for name in context.plugins().iter().filter(|it| setup::joins_processes(it)).map(|it| it.name.as_str()) {
        output::progress(format_args!("trying {name}"));
        // Within a host, the kernel's TCP goes by loopback whichever interface is named.
        let devices = if name == "tcp" { "lo".into() } else { settings.devices().to_string() };
        let changes = [("transports", name), ("devices", &devices)];
        let outcome = second::with(settings, &changes, limit, |_, peer| peer.exchange(&SIZES));
        let check = if name == "mm" { "shared memory" } else { name };
        report.add(match &outcome {
            Ok(()) => Finding::ok(check, "two processes exchanged 8 B, 64 KiB and 4 MiB"),
            Err(error) => {
                // The trial itself has left the other plugins out.
                let found = format!("{error:#}");
                let lines: Vec<_> = found.lines().filter(|line| !line.ends_with("leaves it out")).collect();
                Finding::problem(check, lines.join("\n"), remedy(name))
            }
        })?;
        if name == "mm" && outcome.is_ok() {
            report.add(cross_memory(context, settings, limit))?;
        }
    }
    Ok(())
}

fn remedy(plugin: &str) -> &'static str {
    match plugin {
        "mm" => {
            "mm needs memfd_create, Unix sockets, and no low limit on the size of files (`ulimit -f unlimited`). It does \
             not use /dev/shm. Until that is so, processes on this host talk by a slower transport, if one is allowed."
        }
        "tcp" => "Bring loopback up (`ip link set lo up`), and give tcp.port_range a free port for each worker.",
        _ => {
            "See `laneway info` for this plugin's devices, and choose among them with `devices`. To do without it, \
             deny it in `transports`."
        }
    }
}

fn cross_memory(context: &Context, settings: &Settings, limit: Duration) -> Finding {
    const CHECK: &str = "cross-memory copy";
    if !context.plugins().iter().any(|plugin| plugin.name == "mm" && setup::can(plugin, Operation::OFFER)) {
        return Finding::absent(CHECK, "the setting mm.cross_memory turns it off");
    }
    match second::with(settings, &[("transports", "mm"), ("route", "offer")], limit, |_, peer| refusal(peer)) {
        Ok(None) => Finding::ok(CHECK, "large messages go between processes by one copy"),
        Ok(Some(reason)) => {
            let scope = system::fact("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
            let is_filtered = system::field("/proc/self/status", "Seccomp").is_some_and(|mode| mode == "2");
            let found = format!("large messages take two copies, as this was refused {reason}");
            Finding::warning(CHECK, found, &tracing_remedy(&scope, is_filtered))
        }
        Err(error) => Finding::problem(CHECK, format!("{error:#}"), "Set mm.cross_memory = off."),
    }
}

/// Why the route that was forced is out of use after a large message, if it is.
fn refusal(peer: Peer) -> Result<Option<String>> {
    peer.exchange(&[LARGE])?;
    let rejected = peer.endpoint.explain(Class::HOST, Class::HOST)?.rejected;
    Ok(rejected.into_iter().find(|it| it.candidate.contains(" offer from ")).map(|it| it.reason))
}

fn tracing_remedy(ptrace_scope: &str, is_filtered: bool) -> String {
    let mut remedies = Vec::new();
    if ptrace_scope == "1" {
        remedies.push("Set mm.allow_job = on, which lets the processes of one job trace each other.");
    }
    if !matches!(ptrace_scope, "" | "0") {
        remedies.push("`sysctl kernel.yama.ptrace_scope=0` on the host lets all processes of a user trace each other.");
    }
    if is_filtered {
        remedies.push(
            "A seccomp filter is in force: have it allow process_vm_readv and process_vm_writev, as \
             `docker run --cap-add SYS_PTRACE` does.",
        );
    }
    if remedies.is_empty() {
        remedies.push(
            "The processes must be allowed to trace each other: one user, no setuid, and no security rule against it.",
        );
    }
    remedies.join(" ") + " Or set mm.cross_memory = off, and Laneway stops trying."
}

#[cfg(test)]
mod tests {
    use super::tracing_remedy;

    #[test]
    fn the_remedy_for_a_refused_copy_names_what_stands_in_its_way() {
        for (scope, is_filtered, named) in [("1", false, "ptrace_scope"), ("0", true, "seccomp"), ("", false, "setuid")]
        {
            let remedy = tracing_remedy(scope, is_filtered);
            assert!(
                ["ptrace_scope", "seccomp", "setuid"].iter().all(|it| remedy.contains(it) == (*it == named)),
                "{remedy}"
            );
        }
    }
}
