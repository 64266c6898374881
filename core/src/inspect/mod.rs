//! What `laneway top`, `why` and `run --report` see of a worker. It answers them in its full poll, so it needs no thread.

mod board;
mod census;
mod snapshot;

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use board::Board;
pub use board::{ANSWER, BOARD, FORMAT, Word};
pub(crate) use census::{Census, Entry, Via};
pub use snapshot::{Item, Oldest, Peer, Snapshot};

use crate::Map;
use crate::clock::{self, MILLISECOND, NEVER, Time};
use crate::endpoint::Endpoints;
pub use crate::process::{LAUNCHERS, Process};

/// The variable by which `laneway run --report` names a folder, in which each worker keeps its latest snapshot.
pub const REPORT_FOLDER: &str = "_LANEWAY_REPORT_FOLDER";

/// A longer time between two ticks is a pause, and this many of the longest are remembered.
const PAUSE: Time = 10 * MILLISECOND;
const PAUSES: usize = 256;
/// A worker that is never closed must still leave a report, but spends only one part in this many on that.
const REPORT_SHARE: u64 = 200;

impl Snapshot {
    /// Reads what a worker has written.
    pub fn from_bytes(bytes: &[u8]) -> Option<Snapshot> {
        postcard::from_bytes(bytes).ok()
    }
}

/// No message reads the clock. What waits is stamped with the time of the last tick, which is a full poll or an arming.
pub(crate) struct Inspector {
    board: Option<Board>,
    is_asked: bool,
    report: Option<File>,
    next_report: Time,
    last_tick: Time,
    /// When each began and ended. What was stamped with the former may have been posted just before the latter.
    pauses: VecDeque<(Time, Time)>,
    /// Waits that a library above has described.
    shown: Map<u64, Item>,
    /// Adds the active messages that wait for a handler, which the API holds.
    pub list_unhandled: Box<dyn Fn(&mut Census)>,
}

impl Inspector {
    pub fn new(worker: u64, now: Time) -> Inspector {
        let cannot = |cause: &_| log!(debug, "a worker cannot be inspected: {cause}");
        let board = (!crate::limits::is_simulated()).then(|| Board::new(now).inspect_err(cannot).ok()).flatten();
        // On another host there may be no such folder.
        let folder = std::env::var_os(REPORT_FOLDER).map(PathBuf::from);
        let report = folder.and_then(|it| File::create_new(it.join(format!("{FORMAT}-{worker:x}"))).ok());
        let (next_report, list_unhandled) = (if report.is_some() { now } else { NEVER }, Box::new(|_: &mut _| ()));
        Inspector {
            board,
            is_asked: false,
            report,
            next_report,
            last_tick: now,
            pauses: VecDeque::new(),
            shown: Map::default(),
            list_unhandled,
        }
    }

    pub fn set_doorbell(&self, pipe: BorrowedFd) {
        if let Some(board) = self.board.as_ref() {
            board.set_doorbell(pipe);
        }
    }

    /// Says whether a snapshot is wanted.
    pub fn tick(&mut self, now: Time) -> bool {
        let last = std::mem::replace(&mut self.last_tick, now);
        if now - last > PAUSE {
            let shortest = (0..self.pauses.len()).min_by_key(|&at| self.pauses[at].1 - self.pauses[at].0);
            shortest.filter(|_| self.pauses.len() == PAUSES).and_then(|at| self.pauses.remove(at));
            self.pauses.push_front((last, now));
        }
        self.is_asked = self.board.as_mut().is_some_and(|board| board.beat(now));
        self.is_asked || now >= self.next_report
    }

    pub fn show(&mut self, id: u64, wait: Option<Item>) {
        self.shown.remove(&id);
        self.shown.extend(wait.map(|wait| (id, wait)));
    }

    pub fn is_reporting(&self) -> bool {
        self.report.is_some()
    }

    pub fn publish(&mut self, endpoints: &Endpoints, mut census: Census, is_closed: bool) {
        (self.list_unhandled)(&mut census);
        let mut pending = self.describe(endpoints, &mut census.pending);
        pending.count += self.shown.len() as u64;
        pending.items.extend(self.shown.values().cloned());
        pending.items.sort_by(|one, other| other.age_seconds.total_cmp(&one.age_seconds));
        let snapshot = Snapshot {
            process: Process::here(),
            time: self.last_tick,
            is_closed,
            pending,
            unreceived: self.describe(endpoints, &mut census.unreceived),
            ..endpoints.snapshot(&census)
        };
        let bytes = crate::wire::encode(&snapshot);
        if let Some(board) = self.board.as_ref().filter(|_| self.is_asked) {
            board.answer(&bytes);
        }
        if let Some(report) = &self.report {
            // The command says so if it cannot read one.
            let _ = board::write_at(report, &bytes, 0);
            self.next_report = self.last_tick + (clock::now() - self.last_tick) * REPORT_SHARE;
        }
    }

    fn describe(&self, endpoints: &Endpoints, tally: &mut census::Tally) -> Oldest {
        let item = |entry: &Entry| {
            let pause = self.pauses.binary_search_by(|(start, _)| entry.since.cmp(start));
            let since = pause.map_or(entry.since, |at| self.pauses[at].1);
            Item {
                operation: entry.operation.into(),
                peer: (entry.peer != Default::default()).then(|| endpoints.peer_name(entry.peer)),
                tag: entry.tag,
                mask: entry.mask,
                bytes: entry.bytes as u64,
                age_seconds: self.last_tick.saturating_sub(since) as f64 * 1e-9,
                route: endpoints.name_of(entry.peer, &entry.via),
                stage: entry.stage.into(),
            }
        };
        Oldest { count: tally.count, items: tally.oldest().iter().map(item).collect() }
    }
}
