//! The table: a row for each worker, and under it one for each of its peers.

use anyhow::Result;
use laneway::Counters;

use super::{Rates, View};
use crate::inspect::show_time;
use crate::{output, size};

pub type Row = [String; 11];

pub const HEADINGS: [&str; 11] =
    ["PID", "RANK", "COMMAND, PEER", "LANES", "OUT/s", "IN/s", "MSG OUT/s", "MSG IN/s", "PENDING", "HELD", "NOTES"];
pub const ALIGNMENT: &str = ">><<>>>>>><";
pub const EMPTY: &str = "no process of this user's has a Laneway worker";

/// A rate of messages, to about three digits.
fn show_count(count: f64) -> String {
    match count {
        ..1e4 => format!("{count:.0}"),
        ..1e6 => format!("{:.0} k", count / 1e3),
        _ => format!("{:.1} M", count / 1e6),
    }
}

fn row(
    [pid, rank, name]: [String; 3],
    counters: &Counters,
    rates: Option<Rates>,
    load: [u64; 2],
    notes: &[String],
) -> Row {
    let lanes = counters.lanes.iter().map(|it| it.lane.as_str()).collect::<Vec<_>>().join(" ");
    let [bytes_out, bytes_in, messages_out, messages_in] = rates.map_or_else(Default::default, |it| {
        let (bytes, messages) = (|rate| size::approximate(rate as u64), show_count);
        [bytes(it.sent_bytes), bytes(it.received_bytes), messages(it.sent_messages), messages(it.received_messages)]
    });
    let (pending, held) = (load[0].to_string(), size::approximate(load[1]));
    [pid, rank, name, lanes, bytes_out, bytes_in, messages_out, messages_in, pending, held, notes.join("; ")]
}

pub fn rows(view: &View, with_peers: bool) -> Vec<Row> {
    let mut rows = Vec::new();
    for (process, worker) in view.processes.iter().flat_map(|it| it.workers.iter().map(move |worker| (it, worker))) {
        let who = [
            process.pid.to_string(),
            process.rank.map(|it| it.to_string()).unwrap_or_default(),
            process.command.clone(),
        ];
        let silence = worker.silence.map(|time| format!("has not polled for {}", show_time(time.as_secs_f64())));
        let Some(it) = &worker.snapshot else {
            let mut row = Row::default();
            row[..3].clone_from_slice(&who);
            row[10] = silence.unwrap_or_default();
            rows.push(row);
            continue;
        };
        let notes: Vec<_> = silence.into_iter().chain(it.warnings.iter().cloned()).collect();
        rows.push(row(who, &it.total, view.rates(it, None), [it.pending.count, it.held_bytes], &notes));
        let mut peers: Vec<_> = it.peers.iter().filter(|_| with_peers).collect();
        peers.sort_by_key(|peer| peer.process.as_ref().map(|it| (it.rank, it.pid)));
        for peer in peers {
            let notes: Vec<_> =
                [&peer.state].into_iter().filter(|it| *it != "open").chain(&peer.falls).cloned().collect();
            let who = [String::new(), String::new(), format!("  {}", peer.name)];
            rows.push(row(who, &peer.counters, view.rates(it, Some(peer)), [peer.pending, peer.held_bytes], &notes));
        }
    }
    rows
}

pub fn print(view: &View) -> Result<()> {
    if view.processes.is_empty() {
        return output::line(EMPTY);
    }
    output::table(0, ALIGNMENT, &[vec![HEADINGS.map(String::from)], rows(view, true)].concat())
}
