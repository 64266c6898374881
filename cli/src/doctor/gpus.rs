//! Trying each pair of GPUs between two processes.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use laneway::{Access, Context, Settings, Worker};

use super::echo::{self, CUDA, Peer};
use super::finding::{Finding, Report};
use super::second;
use crate::output;

const CHECK: &str = "GPUs";
const MOST_GPUS: u32 = 32;
const SIZE: usize = 256 << 10;

pub fn examine(report: &mut Report, context: &Context, settings: &Settings, limit: Duration) -> Result<()> {
    let problem = |name| context.plugins().iter().rfind(|it| it.name == name).and_then(|it| it.problem.as_ref());
    if let Some(problem) = problem("cuda_copy") {
        let remedy = "Put the driver's libcuda.so.1 on the library path (`docker run --gpus all`), and if `transports` \
                      is set, name cuda_copy and cuda_ipc in it.";
        let found = format!("cuda_copy is not in use: {problem}");
        let has_gpu = std::path::Path::new("/dev/nvidiactl").exists();
        return report.add(if has_gpu {
            Finding::warning(CHECK, found, remedy)
        } else {
            Finding::absent(CHECK, found)
        });
    }
    output::progress("trying the GPUs");
    let allocate = |gpu| context.allocate_on(CUDA.on(gpu), SIZE, Access::ALL);
    if let Err(error) = allocate(0) {
        let remedy =
            "If this host has a GPU, check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the GPU has free memory.";
        return report.add(Finding::warning(
            CHECK,
            format!("the driver is here, but no GPU is usable: {error}"),
            remedy,
        ));
    }
    let count = (1..MOST_GPUS).find(|&gpu| allocate(gpu).is_err()).unwrap_or(MOST_GPUS);
    let pairs: Vec<_> = (0..count).flat_map(|ours| (ours..count).map(move |theirs| (ours, theirs))).collect();

    let staged = second::with(settings, &[("devices", "lo")], limit, |worker, peer| {
        let mut staged = Vec::new();
        for &(ours, theirs) in &pairs {
            output::progress(format_args!("trying GPU {ours} and GPU {theirs}"));
            let is_direct =
                is_direct(worker, peer, ours, theirs).with_context(|| format!("GPU {ours} to GPU {theirs}"))?;
            staged.extend((!is_direct).then(|| format!("{ours}-{theirs}")));
        }
        Ok(staged)
    });
    report.add(match staged {
        Ok(staged) if staged.is_empty() => {
            Finding::ok(CHECK, format!("{count} found; two processes copy directly on each, and between every two"))
        }
        Ok(staged) => {
            let found =
                format!("{count} found; messages between these are staged through the host: {}", staged.join(" "));
            let remedy = match problem("cuda_ipc") {
                Some(problem) => format!("Use cuda_ipc, which is out as {problem}."),
                None => {
                    "Put ranks that talk most on GPUs with peer access (`nvidia-smi topo -p2p r`). If these should \
                         have it, turn PCIe ACS off, and give containers `--ipc host` and all of the GPUs."
                        .into()
                }
            };
            Finding::warning(CHECK, found, &remedy)
        }
        Err(error) => {
            let remedy =
                "Check `nvidia-smi -q`: two processes must be able to use a GPU, which exclusive mode forbids.";
            Finding::problem(CHECK, format!("{error:#}"), remedy)
        }
    })
}

/// Passes bytes from the host to their GPU, to ours, to theirs and back, and says whether the middle hops avoid the host.
fn is_direct(worker: &Worker, peer: Peer, ours: u32, theirs: u32) -> Result<bool> {
    let region = worker.context().allocate_on(CUDA.on(ours), SIZE, Access::ALL)?;
    let sent = echo::pattern(SIZE, (ours * MOST_GPUS + theirs) as u8);
    let on_gpu = peer.echo(SIZE, Some(theirs), sent.clone(), region.slice(0..SIZE)?)?;
    ensure!(peer.echo(SIZE, Some(theirs), on_gpu, vec![0; SIZE])? == sent, "the message came back changed");
    let class = worker.context().class_of(region.as_ptr());
    let table = peer.endpoint.explain(class, class.on(theirs))?.thresholds;
    Ok(table
        .iter()
        .any(|row| row.route.as_ref().is_some_and(|route| route.contains("cuda_ipc/") && !route.contains("host"))))
}
