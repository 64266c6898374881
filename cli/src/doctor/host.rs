//! What can be told of this host without a second process.

use anyhow::Result;
use laneway::{Context, DeviceInfo};
use laneway_config::ucx::RDMA;
use rustix::process::{Resource, getrlimit};

use super::finding::{Finding, Report};
use crate::{config, info, map, system};

/// Two for each peer on the host, in a job of 256 ranks a host with several workers each.
const ENOUGH_FILES: u64 = 4096;
const ENOUGH_LOCKED: u64 = 1 << 30;

pub fn examine(report: &mut Report, context: &Context) -> Result<()> {
    let adapters = system::entries(system::ADAPTERS);
    let findings = [settings(context)?, plugins(context), vec![open_files(), memory(context)], interfaces(context)];
    findings
        .into_iter()
        .flatten()
        .chain(rdma(context, &adapters))
        .chain(nearest(context))
        .try_for_each(|finding| report.add(finding))
}

fn nearest(context: &Context) -> Option<Finding> {
    let places = map::places(context, context.settings().devices());
    let found = Vec::from_iter(places.iter().map(|place| place.row().join(": "))).join("\n");
    let remedy =
        "Run on the GPUs and the socket that have an adapter beside them, and let `devices` name those adapters.";
    let is_far = places.iter().map(|place| place.is_far).reduce(|any, is_far| any || is_far)?;
    Some(if is_far {
        Finding::warning("nearest adapters", found, remedy)
    } else {
        Finding::ok("nearest adapters", found)
    })
}

fn settings(context: &Context) -> Result<Vec<Finding>> {
    let remedy =
        "Correct it, unless it is meant for other hosts. `laneway config` shows where each setting comes from.";
    let mut findings: Vec<_> =
        config::warnings(context)?.iter().map(|it| Finding::warning("settings", it, remedy)).collect();
    if findings.is_empty() {
        findings.push(Finding::ok("settings", "valid"));
    }
    Ok(findings)
}

fn plugins(context: &Context) -> Vec<Finding> {
    let (mut loaded, mut findings) = (Vec::new(), Vec::new());
    for plugin in context.plugins() {
        let is_set = plugin.settings.iter().any(|it| it.origin.is_some());
        match &plugin.problem {
            Some(problem)
                if plugin.file.is_some()
                    && ["cannot load", "it is not a regular"].iter().any(|it| problem.starts_with(it)) =>
            {
                let remedy =
                    "Remove the file, or build it for this Laneway. `ldd` on it shows libraries that it lacks.";
                findings.push(Finding::warning("plugins", format!("{}: {problem}", info::source(plugin)), remedy));
                continue;
            }
            // These two need no hardware, so only their settings or the system can stop them.
            Some(problem)
                if matches!(&*plugin.name, "mm" | "tcp") && context.settings().transports().allows(&plugin.name) =>
            {
                let remedy =
                    if is_set { "Correct its settings; `laneway config` lists them." } else { "Remove that cause." };
                findings.push(Finding::problem(
                    "plugins",
                    format!("{} does not start: {problem}", plugin.name),
                    remedy,
                ));
            }
            _ => {}
        }
        loaded.push(plugin.name.as_str());
    }
    findings.insert(0, Finding::ok("plugins", format!("loaded {}", loaded.join(", "))));
    findings
}

fn open_files() -> Finding {
    const CHECK: &str = "open files";
    let limit = getrlimit(Resource::Nofile);
    match limit.current {
        Some(files) if files < ENOUGH_FILES => {
            let found =
                format!("a process may have {files}, which is enough for about {} peers", files.saturating_sub(32) / 2);
            let remedy = match limit.maximum {
                Some(most) if most < ENOUGH_FILES => {
                    "For larger jobs, raise nofile in /etc/security/limits.conf, or with `docker run --ulimit`."
                }
                _ => "For larger jobs, run `ulimit -n hard` in the job's script.",
            };
            Finding::warning(CHECK, found, remedy)
        }
        files => {
            Finding::ok(CHECK, format!("a process may have {}", files.map_or("any number".into(), |it| it.to_string())))
        }
    }
}

/// Shared memory is ordinary memory to the kernel, so what bounds it is the host's and the control group's room.
fn memory(context: &Context) -> Finding {
    const CHECK: &str = "memory space";
    let Some(room) = system::available_memory() else {
        return Finding::absent(CHECK, "/proc/meminfo cannot be read");
    };
    let (settings, mib) = (context.settings(), room >> 20);
    if room < settings.unexpected_limit().saturating_add(settings.staging_limit()) {
        let found = format!("{mib} MiB is available, and unexpected_limit and staging_limit let one worker take more");
        Finding::warning(CHECK, found, "Lower those settings, or give the job or the container more memory.")
    } else {
        Finding::ok(CHECK, format!("{mib} MiB is available; the size of /dev/shm does not matter"))
    }
}

fn devices<'a>(context: &'a Context, plugins: &'a [&str]) -> impl Iterator<Item = (&'a str, &'a DeviceInfo)> {
    let plugins = context.plugins().iter().filter(|plugin| plugins.contains(&plugin.name.as_str()));
    plugins.flat_map(|plugin| plugin.devices.iter().map(|device| (plugin.name.as_str(), device)))
}

fn interfaces(context: &Context) -> Vec<Finding> {
    const CHECK: &str = "interfaces";
    let (usable, unusable): (Vec<_>, Vec<_>) =
        devices(context, &["tcp"]).map(|(_, it)| it).partition(|it| it.problem.is_none());
    if usable.is_empty() && unusable.is_empty() {
        return vec![Finding::absent(CHECK, "tcp is not in use")];
    }
    let names: Vec<_> = usable.iter().map(|it| it.name.as_str()).collect();
    let mut lines = vec![format!("tcp uses {}", if names.is_empty() { "none".into() } else { names.join(", ") })];
    lines.extend(unusable.iter().filter_map(|it| Some(format!("not {}: {}", it.name, it.problem.as_ref()?))));
    let remedy = "To reach other hosts by tcp, bring an interface up, give it an address, and allow it in `devices`.";
    let mut findings = vec![match names[..] {
        [] | ["lo"] => Finding::warning(CHECK, lines.join("\n"), remedy),
        _ => Finding::ok(CHECK, lines.join("\n")),
    }];
    let is_bridge = |name: &&&str| ["docker", "virbr", "cni", "podman", "br-"].iter().any(|it| name.starts_with(it));
    findings.extend(names.iter().filter(is_bridge).map(|name| {
        let remedy = format!("Unless jobs run behind it, set devices = \"^{name}\".");
        Finding::warning(CHECK, format!("{name} looks like a bridge for guests, and workers listen on it too"), &remedy)
    }));
    findings
}

fn rdma(context: &Context, adapters: &[String]) -> Vec<Finding> {
    const CHECK: &str = "RDMA ports";
    let plugins: Vec<_> = context.plugins().iter().filter(|it| RDMA.contains(&it.name.as_str())).collect();
    if !RDMA.iter().any(|name| context.settings().transports().allows(name)) {
        return vec![Finding::absent(CHECK, "the setting `transports` leaves RDMA out")];
    }
    let mut ports: Vec<&str> = devices(context, &RDMA).map(|(_, device)| device.name.as_str()).collect();
    ports.sort_unstable();
    ports.dedup();
    if ports.is_empty() && adapters.is_empty() {
        return vec![Finding::absent(CHECK, "the kernel lists no adapter")];
    }
    let mut findings = vec![locked_memory()];
    if ports.is_empty() {
        let reasons = plugins.iter().filter_map(|it| Some(format!("\n{}: {}", it.name, it.problem.as_ref()?)));
        let found =
            format!("the kernel lists {}, but no plugin opens it{}", adapters.join(", "), reasons.collect::<String>());
        let remedy = "Install rdma-core (libibverbs1 and ibverbs-providers), run `modprobe ib_uverbs`, and give \
                      containers `--device /dev/infiniband`.";
        findings.push(Finding::warning(CHECK, found, remedy));
    }
    for port in ports {
        // The kernel lists an EFA adapter with the rest, but libfabric serves it.
        let of_port = || {
            let all = devices(context, &RDMA).chain(devices(context, &["libfabric"]));
            all.filter(|(_, device)| device.name == port)
        };
        let users: Vec<_> =
            of_port().filter(|(_, device)| device.problem.is_none()).map(|(plugin, _)| plugin).collect();
        let reasons = of_port().filter_map(|(plugin, it)| Some(format!("\n{plugin}: {}", it.problem.as_ref()?)));
        let remedy = "If the port is not active (`rdma link`), check its cable, and the subnet manager or, on RoCE, \
                      its interface's address. If it is not meant to be used, deny it in `devices`.";
        findings.push(if !users.is_empty() {
            Finding::ok(CHECK, format!("{port} is in use by {}", users.join(", ")))
        } else if !context.settings().devices().allows(port) {
            Finding::absent(CHECK, format!("`devices` leaves {port} out"))
        } else {
            Finding::warning(CHECK, format!("{port} is not in use{}", reasons.collect::<String>()), remedy)
        });
    }
    findings
}

fn locked_memory() -> Finding {
    const CHECK: &str = "locked memory";
    let remedy = "Run `ulimit -l unlimited`, after raising memlock in /etc/security/limits.conf, with LimitMEMLOCK in \
                  the scheduler's service, or with `docker run --ulimit memlock=-1`.";
    match getrlimit(Resource::Memlock).current {
        Some(bytes) if bytes < ENOUGH_LOCKED => Finding::warning(
            CHECK,
            format!("an ordinary process may lock {} KiB, and RDMA locks what it moves", bytes >> 10),
            remedy,
        ),
        Some(bytes) => Finding::ok(CHECK, format!("a process may lock {} MiB", bytes >> 20)),
        None => Finding::ok(CHECK, "no limit"),
    }
}
