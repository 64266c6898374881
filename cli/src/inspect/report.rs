//! `laneway run --report`: running a command to its end, and then saying what Laneway carried for it.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use laneway::Counters;
use laneway::inspect::{FORMAT, REPORT_FOLDER, Snapshot};
use tempfile::TempDir;

use super::count;
use crate::output::{self, printable};
use crate::run::supervise;
use crate::size;

const MOST_WARNINGS: usize = 20;
const NO_WORKER: &str = "Laneway carried nothing on this host, where no process made a worker. The ranks may have run \
    elsewhere. Or the program does not use UCX, has it linked in statically, or chose another network library.";
const NO_TRAFFIC: &str = "Laneway carried nothing, though it had workers. The MPI library may keep what stays on a host \
    to itself, as MPICH does without MPIR_CVAR_NOLOCAL=1. Or the program has one process, or uses only mapped memory.";

/// Where the workers leave their snapshots.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> anyhow::Result<Folder> {
        let made = tempfile::Builder::new().prefix("laneway-report-").tempdir();
        made.map(Folder).context("cannot make a folder for the report; set TMPDIR to one of your own")
    }

    /// Returns the command's status, as a shell would give it.
    pub fn run(self, command: &mut Command) -> io::Result<u8> {
        let status = supervise::run(command.env(REPORT_FOLDER, self.0.path()))?;
        for line in report(&read(self.0.path())) {
            output::note(format_args!("laneway: {}", printable(line)));
        }
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }
}

/// Each worker's last snapshot, unless that cannot be read.
fn read(folder: &Path) -> Vec<Option<Snapshot>> {
    let snapshot = |file: std::fs::DirEntry| {
        let is_known = file.file_name().to_str()?.starts_with(&format!("{FORMAT}-"));
        Snapshot::from_bytes(&std::fs::read(file.path()).ok().filter(|_| is_known)?)
    };
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(snapshot).collect()
}

fn report(workers: &[Option<Snapshot>]) -> Vec<String> {
    let known = || workers.iter().flatten();
    let mut total = Counters::default();
    known().for_each(|worker| total.add(&worker.total));
    let unclosed = workers.len() - known().filter(|worker| worker.is_closed).count();
    let has_carried = total.sent_messages + total.received_messages > 0
        || total.lanes.iter().any(|lane| lane.sent_bytes + lane.received_bytes > 0);
    let processes = known().map(|worker| &worker.process).map(|it| (it.pid, &it.host)).collect::<HashSet<_>>().len();
    let mut lines = vec![match (workers.len(), has_carried) {
        (0, _) => NO_WORKER.into(),
        (_, false) if unclosed > 0 => "Laneway had carried nothing when its workers last reported".into(),
        (_, false) => NO_TRAFFIC.into(),
        (_, true) => format!(
            "{processes} process{} sent {} and received {}",
            if processes == 1 { "" } else { "es" },
            count(total.sent_messages, "message"),
            total.received_messages
        ),
    }];
    total.lanes.sort_by_key(|lane| std::cmp::Reverse(lane.sent_bytes.max(lane.received_bytes)));
    lines.extend(total.lanes.iter().filter(|_| has_carried).map(|it| {
        let [sent, received] = [it.sent_bytes, it.received_bytes].map(size::approximate);
        format!("  {}: {sent} sent, {received} received", it.lane)
    }));
    let warnings: BTreeSet<_> =
        known().flat_map(|it| it.warnings.iter().map(move |text| (text, it.process.to_string()))).collect();
    lines.extend(warnings.iter().take(MOST_WARNINGS).map(|(text, process)| format!("{process}: {text}")));
    match warnings.len() {
        0 if has_carried => lines.push("nothing fell to a slower route".into()),
        0..=MOST_WARNINGS => {}
        all => lines.push(format!("and {} more warnings", all - MOST_WARNINGS)),
    }
    if unclosed > 0 {
        lines.push(format!("the last moments are missing for {} that did not close", count(unclosed as u64, "worker")));
    }
    lines
}
