//! Records as tables in Markdown. A speed-up is bold where it misses its target.

use crate::records::Record;
use crate::report::{figure, speed_up};
use crate::rows::show_size;

/// A line for each record.
pub fn rows(records: &[&Record]) -> String {
    let cells = |it: &&Record| {
        let target = it.target.map(speed_up).unwrap_or_default();
        let [ours, theirs] = [it.ours, it.theirs].map(|value| quantity(it, value));
        vec![name(it), ours, it.rival_name().into(), theirs, marked(it), range(it), target, it.line_ns.to_string()]
    };
    table(
        &["Row", "Laneway", "Rival", "Its figure", "Speed-up", "Range", "Target", "Line, ns"],
        records.iter().map(cells),
    )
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

/// Each row at which another library is faster, with the fastest one. The worst comes first.
pub fn losses(records: &[&Record]) -> String {
    let mut lost: Vec<_> =
        by_row(records).iter().filter_map(|row| fastest_peer(row)).filter(|it| it.is_lost()).collect();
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
    format!("{} `{}` {}{variant}", it.transport, it.test, show_size(it.size))
}

fn quantity(it: &Record, value: f64) -> String {
    format!("{} {}", figure(value), it.unit)
}

fn marked(it: &Record) -> String {
    let stars = if it.misses_target() { "**" } else { "" };
    format!("{stars}{}{stars}", speed_up(it.speed_up))
}

fn range(it: &Record) -> String {
    format!("{}–{}", speed_up(it.least), speed_up(it.most))
}

fn table(head: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let lines: String = rows.map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {} |\n|{}\n{lines}", head.join(" | "), "---|".repeat(head.len()))
}
