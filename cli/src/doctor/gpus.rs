//! Trying each pair of GPUs between two processes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use laneway::{Access, Class, Context, Settings, Worker};

use super::echo::{self, Peer};
use super::finding::{Finding, Report};
use super::second;
use crate::output;

const CHECK: &str = "GPUs";
const MOST_GPUS: u32 = 32;
const SIZE: usize = 256 << 10;

/// What the doctor knows of one maker's GPUs.
struct Vendor {
    name: &'static str,
    /// Their kind of memory, with which their plugins' names start.
    kind: &'static str,
    /// It exists on a host that has one.
    device_file: &'static str,
    /// The remedies: for no library, no usable GPU, no peer access, and no use by two processes.
    library: &'static str,
    unusable: &'static str,
    staged: &'static str,
    unshared: &'static str,
}

const VENDORS: [Vendor; 2] = [
    Vendor {
        name: "NVIDIA",
        kind: "cuda",
        device_file: "/dev/nvidiactl",
        library: "Put the driver's libcuda.so.1 on the library path (`docker run --gpus all`)",
        unusable: "`nvidia-smi`, CUDA_VISIBLE_DEVICES",
        staged: "`nvidia-smi topo -p2p r`",
        unshared: "Check `nvidia-smi -q`: two processes must be able to use a GPU, which exclusive mode forbids.",
    },
    Vendor {
        name: "AMD",
        kind: "rocm",
        device_file: "/dev/kfd",
        library: "Put the libamdhip64 of ROCm 6 or later on the library path",
        unusable: "`rocminfo`, that libamdhip64 is on the library path, this user's access to /dev/kfd and /dev/dri, \
                   ROCR_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES",
        staged: "`rocm-smi --showtopoaccess`",
        unshared: "Check `rocminfo` and `dmesg`: two processes must be able to use a GPU.",
    },
];

/// Why a vendor's plugin, whose name ends with `role`, is not in use.
fn problem<'c>(context: &'c Context, vendor: &Vendor, role: &str) -> Option<&'c str> {
    let name = format!("{}_{role}", vendor.kind);
    context.plugins().iter().rfind(|it| it.name == name)?.problem.as_deref()
}

pub fn examine(report: &mut Report, context: &Context, settings: &Settings, limit: Duration) -> Result<()> {
    let mut absent = Vec::new();
    for vendor @ Vendor { kind, library, .. } in &VENDORS {
        match problem(context, vendor, "copy").map(|problem| format!("{kind}_copy is not in use: {problem}")) {
            None => try_pairs(report, context, vendor, settings, limit)?,
            Some(found) if Path::new(vendor.device_file).exists() => {
                let remedy = format!("{library}, and if `transports` is set, name {kind}_copy and {kind}_ipc in it.");
                report.add(Finding::warning(CHECK, found, &remedy))?;
            }
            Some(found) => absent.push(found),
        }
    }
    if absent.len() == VENDORS.len() { report.add(Finding::absent(CHECK, absent.join("\n"))) } else { Ok(()) }
}

fn try_pairs(
    report: &mut Report,
    context: &Context,
    vendor: &Vendor,
    settings: &Settings,
    limit: Duration,
) -> Result<()> {
    let Vendor { name, kind, .. } = *vendor;
    output::progress(format_args!("trying {name}'s GPUs"));
    let allocate = |gpu| context.allocate_on(Class::named(kind).on(gpu), SIZE, Access::ALL);
    if let Err(error) = allocate(0) {
        let remedy =
            format!("If this host has such a GPU, check {}, and that the GPU has free memory.", vendor.unusable);
        return report.add(Finding::warning(
            CHECK,
            format!("{name}'s driver is here, but no GPU is usable: {error}"),
            &remedy,
        ));
    }
    let count = (1..MOST_GPUS).find(|&gpu| allocate(gpu).is_err()).unwrap_or(MOST_GPUS);
    let pairs: Vec<_> = (0..count).flat_map(|ours| (ours..count).map(move |theirs| (ours, theirs))).collect();

    let staged = second::with(settings, &[("devices", "lo")], limit, |worker, peer| {
        let mut staged = Vec::new();
        for &(ours, theirs) in &pairs {
            output::progress(format_args!("trying GPU {ours} and GPU {theirs}"));
            let is_direct =
                is_direct(worker, peer, kind, ours, theirs).with_context(|| format!("GPU {ours} to GPU {theirs}"))?;
            staged.extend((!is_direct).then(|| format!("{ours}-{theirs}")));
        }
        Ok(staged)
    });
    report.add(match staged {
        Ok(staged) if staged.is_empty() => Finding::ok(
            CHECK,
            format!("{name}: {count} found; two processes copy directly on each, and between every two"),
        ),
        Ok(staged) => {
            let found = format!(
                "{name}: {count} found; messages between these are staged through the host: {}",
                staged.join(" ")
            );
            let remedy = match problem(context, vendor, "ipc") {
                Some(problem) => format!("Use {kind}_ipc, which is out as {problem}."),
                None => format!(
                    "Put ranks that talk most on GPUs with peer access ({}). If these should have it, turn PCIe ACS \
                     off, and give containers `--ipc host` and all of the GPUs.",
                    vendor.staged
                ),
            };
            Finding::warning(CHECK, found, &remedy)
        }
        Err(error) => Finding::problem(CHECK, format!("{name}: {error:#}"), vendor.unshared),
    })
}

/// Passes bytes from the host to their GPU, to ours, to theirs and back, and says whether the middle hops avoid the host.
fn is_direct(worker: &Worker, peer: Peer, kind: &str, ours: u32, theirs: u32) -> Result<bool> {
    let region = worker.context().allocate_on(Class::named(kind).on(ours), SIZE, Access::ALL)?;
    let sent = echo::message(SIZE, (ours * MOST_GPUS + theirs).into());
    let on_gpu = peer.echo(SIZE, Some((kind, theirs)), sent.clone(), region.slice(0..SIZE)?)?;
    ensure!(peer.echo(SIZE, Some((kind, theirs)), on_gpu, vec![0; SIZE])? == sent, "the message came back changed");
    let class = worker.context().class_of(region.as_ptr());
    let table = peer.endpoint.explain(class, class.on(theirs))?.thresholds;
    Ok(table
        .iter()
        .any(|row| row.route.as_ref().is_some_and(|route| route.contains("_ipc/") && !route.contains("host"))))
}
