//! The counters in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;

use crate::inspect::Process;
use crate::output::{self, printable};

/// The samples of each metric, by its name and its help. A metric's must stand together.
#[derive(Default)]
struct Metrics(BTreeMap<(&'static str, &'static str), Vec<String>>);

impl Metrics {
    fn add(&mut self, name: &'static str, help: &'static str, labels: &str, value: impl Display) {
        self.0.entry((name, help)).or_default().push(format!("laneway_{name}{{{labels}}} {value}"));
    }
}

fn label(name: &str, value: impl Display) -> String {
    format!("{name}=\"{}\"", printable(value).replace('\\', "\\\\").replace('"', "\\\""))
}

pub fn print(processes: &[Process]) -> Result<()> {
    let mut all = Metrics::default();
    for process in processes {
        let rank = process.rank.map(|rank| rank.to_string()).unwrap_or_default();
        let whose = [label("pid", process.pid), label("rank", rank), label("command", &process.command)].join(",");
        for (at, worker) in process.workers.iter().enumerate() {
            let its = format!("{whose},{}", label("worker", at + 1));
            let silence = worker.silence.unwrap_or_default().as_secs_f64();
            all.add("worker_silent_seconds", "How long a worker that does not answer has not polled.", &its, silence);
            let Some(snapshot) = &worker.snapshot else { continue };
            all.add("worker_pending_requests", "Requests that have not ended.", &its, snapshot.pending.count);
            all.add(
                "worker_unreceived_messages",
                "Messages that nobody has received.",
                &its,
                snapshot.unreceived.count,
            );
            all.add("worker_held_bytes", "Memory held for such messages.", &its, snapshot.held_bytes);
            all.add("worker_warnings", "Kinds of warning that its context has given.", &its, snapshot.warnings.len());
            for peer in &snapshot.peers {
                let (its, it) = (
                    [its.clone(), label("peer", &peer.name), label("endpoint", peer.endpoint)].join(","),
                    &peer.counters,
                );
                all.add("peer_sent_messages_total", "Messages sent to a peer.", &its, it.sent_messages);
                all.add("peer_received_messages_total", "Messages received from a peer.", &its, it.received_messages);
                all.add("peer_pending_requests", "Requests that name a peer, and have not ended.", &its, peer.pending);
                all.add("peer_held_bytes", "Memory held for a peer's unreceived messages.", &its, peer.held_bytes);
                all.add("peer_falls", "Lanes and hops to a peer that are out of use.", &its, peer.falls.len());
                for lane in &it.lanes {
                    let its = format!("{its},{}", label("lane", &lane.lane));
                    all.add("lane_sent_bytes_total", "Payloads sent to a peer on a lane.", &its, lane.sent_bytes);
                    all.add("lane_received_bytes_total", "Payloads received on a lane.", &its, lane.received_bytes);
                }
            }
        }
    }
    all.0.iter().try_for_each(|((name, help), samples)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        output::line(format_args!("# HELP laneway_{name} {help}\n# TYPE laneway_{name} {kind}\n{}", samples.join("\n")))
    })
}
