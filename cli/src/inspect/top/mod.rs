//! `laneway top`: every process on the host that uses Laneway, and its traffic with each peer.

mod live;
mod prometheus;
mod table;

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use laneway::Counters;
use laneway::inspect::{Peer, Snapshot};
use serde::Serialize;
use serde_json::{Value, json};

use super::board::Board;
use super::{Process, Worker, observe};
use crate::{output, size};

/// How long a worker gets to answer. One that is slower has answered by the next look.
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// Print one snapshot as JSON
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,
    /// Print the counters in Prometheus's text format
    #[arg(long)]
    prometheus: bool,
    /// The time over which rates are taken
    #[arg(long, default_value = "1s", value_parser = size::parse_time, value_name = "TIME")]
    interval: Duration,
}

pub fn run(options: &Options) -> Result<()> {
    let mut view = View::default();
    view.refresh()?;
    if options.prometheus {
        return prometheus::print(&view.processes);
    }
    if !options.json && std::io::stdout().is_terminal() {
        return live::run(view, options.interval);
    }
    if !view.processes.is_empty() {
        std::thread::sleep(options.interval);
        view.refresh()?;
    }
    if options.json { output::json(view.as_json()) } else { table::print(&view) }
}

/// How fast counters grow, for each second.
#[derive(Clone, Copy, Serialize)]
struct Rates {
    sent_messages: f64,
    received_messages: f64,
    sent_bytes: f64,
    received_bytes: f64,
}

impl Rates {
    fn between(before: &Counters, after: &Counters, nanoseconds: u64) -> Rates {
        let rate = |count: &dyn Fn(&Counters) -> u64| {
            count(after).saturating_sub(count(before)) as f64 * 1e9 / nanoseconds as f64
        };
        // The lanes also count the puts and gets that need no help from their target.
        let sum =
            |it: &Counters, of: fn(&laneway::LaneCounters) -> u64| it.lanes.iter().map(of).fold(0, u64::saturating_add);
        Rates {
            sent_messages: rate(&|it| it.sent_messages),
            received_messages: rate(&|it| it.received_messages),
            sent_bytes: rate(&|it| sum(it, |lane| lane.sent_bytes)),
            received_bytes: rate(&|it| sum(it, |lane| lane.received_bytes)),
        }
    }
}

/// The processes, and the rates since each worker's answer before its last.
#[derive(Default)]
struct View {
    processes: Vec<Process>,
    /// By worker, and by endpoint or for all of them.
    rates: HashMap<(u64, Option<u64>), Rates>,
}

fn snapshots(processes: &[Process]) -> impl Iterator<Item = &Snapshot> {
    processes.iter().flat_map(|process| &process.workers).filter_map(|worker| worker.snapshot.as_ref())
}

impl View {
    fn refresh(&mut self) -> Result<()> {
        let earlier = std::mem::replace(&mut self.processes, observe(Board::all()?, PATIENCE));
        let earlier: HashMap<_, _> = snapshots(&earlier).map(|snapshot| (snapshot.worker, snapshot)).collect();
        self.processes.sort_by_key(|process| (process.rank.is_none(), process.rank, process.pid));
        self.rates.clear();
        for after in snapshots(&self.processes) {
            let Some(before) = earlier.get(&after.worker).filter(|before| before.time < after.time) else { continue };
            let (time, new) = (after.time - before.time, Counters::default());
            let known: HashMap<_, _> = before.peers.iter().map(|peer| (peer.endpoint, &peer.counters)).collect();
            self.rates.insert((after.worker, None), Rates::between(&before.total, &after.total, time));
            for peer in &after.peers {
                let rates = Rates::between(known.get(&peer.endpoint).unwrap_or(&&new), &peer.counters, time);
                self.rates.insert((after.worker, Some(peer.endpoint)), rates);
            }
        }
        Ok(())
    }

    fn rates(&self, snapshot: &Snapshot, peer: Option<&Peer>) -> Option<Rates> {
        self.rates.get(&(snapshot.worker, peer.map(|peer| peer.endpoint))).copied()
    }

    fn as_json(&self) -> Value {
        let worker = |Worker { snapshot, silence }: &Worker| {
            let silence = silence.map(|time| time.as_secs_f64());
            let Some(it) = snapshot else { return json!({"silent_seconds": silence}) };
            let peer = |peer: &Peer| {
                let mut value = json!(peer);
                value["per_second"] = json!(self.rates(it, Some(peer)));
                value
            };
            json!({
                "worker": format!("{:016x}", it.worker),
                "silent_seconds": silence,
                "counters": it.total,
                "per_second": self.rates(it, None),
                "pending": it.pending.count,
                "unreceived": it.unreceived.count,
                "held_bytes": it.held_bytes,
                "warnings": it.warnings,
                "peers": it.peers.iter().map(peer).collect::<Vec<_>>(),
            })
        };
        let process = |it: &Process| {
            let workers: Vec<_> = it.workers.iter().map(worker).collect();
            json!({"pid": it.pid, "rank": it.rank, "command": it.command, "workers": workers})
        };
        json!({"processes": self.processes.iter().map(process).collect::<Vec<_>>()})
    }
}
