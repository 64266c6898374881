//! Looking inside running jobs: `top`, `why`, and the report of `run`.

mod board;
mod mpi;
pub mod report;
pub mod top;
pub mod why;

use std::time::{Duration, Instant};

use board::Board;
use laneway::inspect::Snapshot;

/// A process that has a worker.
pub struct Process {
    /// Its id in this command's namespace.
    pub pid: u32,
    pub rank: Option<u64>,
    pub command: String,
    pub workers: Vec<Worker>,
}

pub struct Worker {
    /// Its latest answer, which may be to an earlier question.
    pub snapshot: Option<Snapshot>,
    /// If it has not answered this time, how long ago it last polled.
    pub silence: Option<Duration>,
}

/// Asks every worker at once, and gives them `patience` to answer. It leaves out a process that has none.
fn observe(mut boards: Vec<(u32, Vec<Board>)>, patience: Duration) -> Vec<Process> {
    let deadline = Instant::now() + patience;
    boards.retain(|(_, boards)| !boards.is_empty());
    boards.iter_mut().flat_map(|(_, boards)| boards).for_each(Board::ask);
    loop {
        let waiting = boards.iter_mut().flat_map(|(_, boards)| boards).map(Board::listen).filter(|has| !has).count();
        if waiting == 0 || Instant::now() >= deadline {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let process = |(pid, boards): (u32, Vec<Board>)| Process {
        pid,
        rank: boards[0].rank(),
        command: crate::system::fact(format!("/proc/{pid}/comm")).unwrap_or_default(),
        workers: boards.into_iter().map(Board::into_worker).collect(),
    };
    boards.into_iter().map(process).collect()
}

/// A time, to about two digits.
fn show_time(seconds: f64) -> String {
    match seconds {
        ..0.1 => format!("{:.0} ms", seconds * 1e3),
        ..100.0 => format!("{seconds:.1} s"),
        ..6000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
