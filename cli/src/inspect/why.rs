//! `laneway why`: what each worker of a process waits for, and the messages that nobody has received.

use std::time::Duration;

use anyhow::{Result, bail};
use laneway::inspect::{Item, Oldest, Snapshot};
use serde_json::{Value, json};

use super::board::Board;
use super::mpi::Layout;
use super::{Process, Worker, count, observe, show_time};
use crate::output::{self, printable};
use crate::size;

const PATIENCE: Duration = Duration::from_millis(700);
/// The most lines of one list.
const LINES: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    /// The processes to ask, as `laneway top` lists them
    #[arg(required = true, value_name = "PID")]
    pids: Vec<u32>,
    /// Print one JSON object for each process, with up to 1,000 entries of each list
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let boards = options.pids.iter().map(|&pid| Ok((pid, Board::all_of(pid)?))).collect::<Result<Vec<_>>>()?;
    let without: Vec<_> = boards.iter().filter(|it| it.1.is_empty()).map(|it| it.0.to_string()).collect();
    for process in observe(boards, PATIENCE) {
        let layout = Layout::of(process.pid);
        if options.json { output::json(as_json(&process, layout)) } else { print(&process, layout) }?;
    }
    if !without.is_empty() {
        bail!("process {} has no Laneway worker; `laneway top` lists those that have", without.join(" or "));
    }
    Ok(())
}

fn as_json(process: &Process, layout: Option<Layout>) -> Value {
    let list = |oldest: &Oldest| {
        let item = |item: &Item| {
            let mut value = json!(item);
            // Many readers of JSON would round a number of 64 bits.
            [value["tag"], value["mask"]] = [item.tag, item.mask].map(|it| json!(it.map(|bits| format!("{bits:#x}"))));
            value["mpi"] = json!(layout.and_then(|it| it.parts(item)));
            value
        };
        json!({"count": oldest.count, "oldest": oldest.items.iter().map(item).collect::<Vec<_>>()})
    };
    let worker = |worker: &Worker| match (worker.silence, &worker.snapshot) {
        (None, Some(it)) => json!({
            "worker": format!("{:016x}", it.worker),
            "silent_seconds": null,
            "pending": list(&it.pending),
            "unreceived": list(&it.unreceived),
            "held_bytes": it.held_bytes,
            "warnings": it.warnings,
        }),
        (silence, _) => json!({"silent_seconds": silence.unwrap_or_default().as_secs_f64()}),
    };
    let workers: Vec<_> = process.workers.iter().map(worker).collect();
    json!({"pid": process.pid, "rank": process.rank, "command": process.command, "workers": workers})
}

fn print(process: &Process, layout: Option<Layout>) -> Result<()> {
    let rank = process.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
    let guess = match process.workers.iter().any(|worker| worker.silence.is_none()) {
        true => "it is not in use, or its thread is busy elsewhere",
        false => "it computes, is blocked elsewhere, or is stopped",
    };
    for (at, worker) in process.workers.iter().enumerate() {
        let which = if process.workers.len() > 1 { format!(", worker {}", at + 1) } else { String::new() };
        output::line(printable(format_args!("{rank}pid {} ({}){which}", process.pid, process.command)))?;
        match (worker.silence, &worker.snapshot) {
            (None, Some(snapshot)) => print_snapshot(snapshot, layout),
            (None, None) => output::line("  polls, but could not write its answer; is `ulimit -f` set?"),
            (Some(silence), _) => {
                let time = show_time(silence.as_secs_f64());
                output::line(format_args!("  has not polled for {time}, so {guess}"))
            }
        }?;
    }
    Ok(())
}

fn print_snapshot(Snapshot { pending, unreceived, warnings, .. }: &Snapshot, layout: Option<Layout>) -> Result<()> {
    match pending.count {
        0 => output::line("  waits for nothing"),
        number => output::line(format_args!("  waits for {}:", count(number, "request"))),
    }?;
    print_list(pending, layout)?;
    if unreceived.count > 0 {
        output::line(format_args!("  holds {} that nobody has received:", count(unreceived.count, "message")))?;
    }
    print_list(unreceived, layout)?;
    warnings.iter().try_for_each(|warning| output::line(printable(format_args!("  has warned: {warning}"))))
}

/// Prints the oldest, with one line for each run of those that differ only in their age.
fn print_list(oldest: &Oldest, layout: Option<Layout>) -> Result<()> {
    let lines: Vec<_> = oldest.items.iter().map(|item| (describe(item, layout), item.age_seconds)).collect();
    let mut left = oldest.count;
    for run in lines.chunk_by(|one, next| one.0 == next.0).take(LINES) {
        let times = if run.len() > 1 { format!("{} times: ", run.len()) } else { String::new() };
        output::line(printable(format_args!("  {:>8}  {times}{}", show_time(run[0].1), run[0].0)))?;
        left = left.saturating_sub(run.len() as u64);
    }
    if left > 0 { output::line(format_args!("  {:>8}  and {left} more", "")) } else { Ok(()) }
}

fn describe(item: &Item, layout: Option<Layout>) -> String {
    let Item { operation, peer, tag, mask, bytes, route, stage, .. } = item;
    let is_inward =
        ["receive", "read", "get", "message", "data", "peer's put"].iter().any(|it| operation.ends_with(it));
    let parts = layout.and_then(|it| it.parts(item));
    let peer = match peer {
        Some(peer) => format!(" {} {peer}", if is_inward && operation != "peer's get" { "from" } else { "to" }),
        None if mask.is_some() && parts.is_none() => " from anyone".into(),
        None => String::new(),
    };
    let length = if *bytes > 0 || tag.is_some() { format!(" of {}", size::display(*bytes)) } else { String::new() };
    let tag = match (parts, tag, mask.filter(|&mask| mask != u64::MAX)) {
        (Some(parts), ..) => format!(", {}", parts.describe()),
        (_, None, _) => String::new(),
        (_, Some(_), Some(0)) => ", any tag".into(),
        (_, Some(tag), Some(mask)) => format!(", tag {tag:#x} under the mask {mask:#x}"),
        (_, Some(id), None) if operation.starts_with("active") => format!(", id {id}"),
        (_, Some(tag @ ..=0xffff), None) => format!(", tag {tag}"),
        (_, Some(tag), None) => format!(", tag {tag:#x}"),
    };
    let route = route.as_ref().map(|route| format!(", by {route}")).unwrap_or_default();
    format!("{operation}{length}{peer}{tag}{route}: {stage}")
}
