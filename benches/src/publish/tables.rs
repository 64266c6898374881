//! Records as tables in Markdown. A speed-up is bold where another library was faster.

use laneway_config::forms::exact_size;
use laneway_measure::numbers::figure;

use crate::records::Record;
use crate::report::speed_up;
use crate::rows::{Contender, Interface};

/// A line for each test that ran beside UCX's own tools on both transports, with the two speed-ups.
pub fn summary(records: &[&Record]) -> String {
    let is_plain = |it: &Record| [Contender::Perftest, Contender::Osu].map(Contender::word).contains(&&*it.rival);
    let on = |transport| records.iter().filter(move |it| it.transport == transport && is_plain(it));
    let cells = |mm: &&Record| {
        let tcp = on("tcp").find(|it| (&it.set, &it.test, it.size) == (&mm.set, &mm.test, mm.size))?;
        let program = match &*mm.variant {
            "libucp" if mm.test.starts_with("osu_") => "OSU on MPICH, unmodified",
            "libucp" => "`ucx_perftest`, unmodified",
            _ => "Laneway's own API",
        };
        let measure = match &*mm.unit {
            "µs" => "Latency",
            "M/s" => "Message rate",
            _ => "Bandwidth",
        };
        let cell = |it: &Record| format!("{}× ({})", speed_up(it.speed_up), quantity(it, it.ours));
        Some(vec![program.into(), format!("{measure}, {}", exact_size(mm.size)), cell(mm), cell(tcp)])
    };
    let mut lines: Vec<_> = on("mm").filter_map(cells).collect();
    for at in (1..lines.len()).rev() {
        if lines[at][0] == lines[at - 1][0] {
            lines[at][0].clear();
        }
    }
    table(&["Program", "Tagged messages", "Shared memory", "TCP on loopback"], lines.into_iter())
}

/// A line for each record.
pub fn rows(records: &[&Record]) -> String {
    let cells = |it: &&Record| {
        let [ours, theirs] = [it.ours, it.theirs].map(|value| quantity(it, value));
        vec![name(it), ours, it.rival_name().into(), theirs, marked(it), range(it), it.line_ns.to_string()]
    };
    table(&["Row", "Laneway", "Rival", "Its figure", "Speed-up", "Range", "Line, ns"], records.iter().map(cells))
}

/// A line for each row, with a column of speed-ups for each rival.
pub fn rivals(records: &[&Record]) -> String {
    let mut rivals = Vec::new();
    for record in records {
        if !rivals.contains(&record.rival_name()) {
            rivals.push(record.rival_name());
        }
    }
    let cells = |row: Vec<&Record>| {
        let cell = |rival: &&str| row.iter().find(|it| it.rival_name() == *rival).map(|it| marked(it));
        let speed_ups = rivals.iter().map(|rival| cell(rival).unwrap_or_default());
        let (first, last) = ([name(row[0]), quantity(row[0], row[0].ours)], row[0].line_ns.to_string());
        first.into_iter().chain(speed_ups).chain([last]).collect()
    };
    let over: Vec<_> = rivals.iter().map(|rival| format!("Over {rival}")).collect();
    let head: Vec<_> =
        ["Row", "Laneway"].into_iter().chain(over.iter().map(String::as_str)).chain(["Line, ns"]).collect();
    table(&head, by_row(records).into_iter().map(cells))
}

/// A line for each piece of work in the set `interfaces`, with a column of speed-ups for each interface.
pub fn interfaces(records: &[&Record]) -> String {
    let cells = |first: &&Record| {
        let window = first.variant.strip_prefix(Interface::Rust.word())?;
        let cell = |(_, word, _): (_, &str, _)| {
            let row = Record { variant: format!("{word}{window}"), ..(*first).clone() };
            records.iter().find(|it| it.is_same_row(&row)).map(|it| marked(it)).unwrap_or_default()
        };
        let work = Record { variant: window.trim_start_matches('-').into(), ..(*first).clone() };
        Some([name(&work), quantity(first, first.theirs)].into_iter().chain(Interface::NAMES.map(cell)).collect())
    };
    let head: Vec<_> = ["Row", "UCX"].into_iter().chain(Interface::NAMES.map(|it| it.2)).collect();
    table(&head, records.iter().filter_map(cells))
}

/// Each row at which another library is clearly faster, with the fastest one. The worst comes first.
pub fn losses(records: &[&Record]) -> String {
    const CLEAR: f64 = 0.95;
    let mut lost: Vec<_> =
        by_row(records).iter().filter_map(|row| fastest_peer(row)).filter(|it| it.speed_up < CLEAR).collect();
    lost.sort_by(|a, b| a.speed_up.total_cmp(&b.speed_up));
    let cells = |it: &&Record| {
        let settings = if it.settings.is_empty() { String::new() } else { format!("`{}`", it.settings) };
        vec![name(it), it.rival_name().into(), speed_up(it.speed_up), range(it), it.line_ns.to_string(), settings]
    };
    if lost.is_empty() {
        return "None.".into();
    }
    table(&["Row", "Fastest peer", "Speed-up", "Range", "Line, ns", "Its settings"], lost.iter().map(cells))
}

pub fn by_row<'a>(records: &[&'a Record]) -> Vec<Vec<&'a Record>> {
    let mut rows: Vec<Vec<&Record>> = Vec::new();
    for record in records {
        match rows.iter_mut().find(|row| row[0].is_same_row(record)) {
            Some(row) => row.push(record),
            None => rows.push(vec![record]),
        }
    }
    rows
}

pub fn fastest_peer<'a>(row: &[&'a Record]) -> Option<&'a Record> {
    row.iter().copied().filter(|it| it.is_of_a_peer()).min_by(|a, b| a.speed_up.total_cmp(&b.speed_up))
}

fn name(it: &Record) -> String {
    let variant = if it.variant.is_empty() { String::new() } else { format!(", {}", it.variant.replace('-', " ")) };
    let transport = if it.variant.ends_with("-ranks") { String::new() } else { format!("{} ", it.transport) };
    format!("{transport}`{}` {}{variant}", it.test, exact_size(it.size))
}

fn quantity(it: &Record, value: f64) -> String {
    format!("{} {}", figure(value), it.unit)
}

fn marked(it: &Record) -> String {
    let stars = if it.is_lost() { "**" } else { "" };
    format!("{stars}{}{stars}", speed_up(it.speed_up))
}

fn range(it: &Record) -> String {
    format!("{}–{}", speed_up(it.least), speed_up(it.most))
}

fn table(head: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let lines: String = rows.map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {} |\n|{}\n{lines}", head.join(" | "), "---|".repeat(head.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(set: &str, transport: &str, size: u64, rival: Contender, speed_up: f64) -> Record {
        let variant = if set == "libucp" { set } else { "" };
        let [set, transport, variant, rival] = [set, transport, variant, rival.word()].map(String::from);
        let (test, unit) = ("tag_bw".into(), "M/s".into());
        Record { set, transport, test, size, variant, rival, unit, ours: 10.0, speed_up, ..Record::default() }
    }

    #[test]
    fn the_summary_pairs_each_test_with_its_own_figure_on_the_other_transport() {
        let records = [
            record("libucp", "mm", 8, Contender::Perftest, 0.5),
            record("headline", "mm", 8, Contender::Perftest, 2.0),
            record("headline", "mm", 64, Contender::Perftest, 3.0),
            record("headline", "tcp", 8, Contender::PerftestByPuts, 4.0),
            record("headline", "tcp", 8, Contender::Perftest, 5.0),
            record("libucp", "tcp", 8, Contender::Perftest, 6.0),
        ];
        let summary = summary(&records.each_ref());
        let lines = [
            "| `ucx_perftest`, unmodified | Message rate, 8 B | 0.50× (10.0 M/s) | 6.00× (10.0 M/s) |",
            "| Laneway's own API | Message rate, 8 B | 2.00× (10.0 M/s) | 5.00× (10.0 M/s) |",
        ];
        assert_eq!(summary.lines().skip(2).collect::<Vec<_>>(), lines);
    }

    #[test]
    fn every_lost_row_is_listed_once_with_its_fastest_peer_and_the_worst_first() {
        let records = [
            record("sweep", "mm", 8, Contender::Ucx, 0.9),
            record("sweep", "mm", 8, Contender::Libfabric, 0.8),
            record("sweep", "mm", 16, Contender::Ucx, 1.1),
            record("sweep", "mm", 16, Contender::Bare, 0.1),
            record("sweep", "mm", 32, Contender::Ucx, 0.7),
        ];
        let losses = losses(&records.each_ref());
        let lines: Vec<_> = losses.lines().skip(2).filter_map(|line| Some(line.split_once(" | 0.00")?.0)).collect();
        assert_eq!(lines, ["| mm `tag_bw` 32 B | UCX | 0.70", "| mm `tag_bw` 8 B | libfabric | 0.80"]);
    }
}
