//! Finding workers' boards among processes' descriptors, and asking on them. Nothing on a board is trusted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use laneway::inspect::{ANSWER, BOARD, FORMAT, Snapshot, Word};
use rustix::fs::{Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};

use super::Worker;
use crate::system;

/// Enough for a worker with a million peers.
const LONGEST_ANSWER: u64 = 256 << 20;

pub struct Board {
    pid: u32,
    file: File,
    /// A question is the time at which it was asked, so the answer to another tool's later one serves too.
    question: u64,
    answered: u64,
    snapshot: Option<Snapshot>,
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Opens a process's descriptor, if it `is_wanted`. The process may give its number to another file at any moment,
/// so that is pinned before it is looked at, and opened only afterwards.
fn reopen(descriptor: &Path, is_wanted: impl Fn(&Path) -> bool) -> Option<File> {
    let pinned = rustix::fs::open(descriptor, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let own = format!("/proc/self/fd/{}", pinned.as_raw_fd());
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    is_wanted(own.as_ref()).then(|| rustix::fs::open(&own, flags, Mode::empty()).ok())?.map(File::from)
}

/// A process's id in its own namespace, which may be a container's.
fn own_id(pid: u32) -> Option<u64> {
    let status = system::fact(format!("/proc/{pid}/status"))?;
    let ids = status.lines().rev().find(|line| line.starts_with("NSpid:") || line.starts_with("Pid:"))?;
    ids.split_whitespace().last()?.parse().ok()
}

impl Board {
    /// The boards of a process's workers.
    pub fn all_of(pid: u32) -> Result<Vec<Board>> {
        let descriptors = match fs::read_dir(format!("/proc/{pid}/fd")) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => bail!("there is no process {pid}"),
            Err(cause) => bail!("cannot look into process {pid}, which only its own user may: {cause}"),
            Ok(descriptors) => descriptors.flatten().map(|it| it.path()),
        };
        let name = format!("/memfd:{BOARD} (deleted)");
        let is_board = |descriptor: &Path| fs::read_link(descriptor).is_ok_and(|target| target.as_os_str() == &*name);
        let files = descriptors.filter(|it| is_board(it)).filter_map(|it| reopen(&it, is_board));
        let mut boards: Vec<_> =
            files.map(|file| Board { pid, file, question: 0, answered: 0, snapshot: None }).collect();
        if let Some(format) = boards.iter().map(|it| it.get(Word::Format)).find(|it| ![0, FORMAT].contains(it)) {
            bail!("process {pid} has another version of Laneway, with format {format}; use that version's command");
        }
        boards.retain(|board| board.get(Word::Format) == FORMAT && Some(board.get(Word::Pid)) == own_id(pid));
        Ok(boards)
    }

    /// Those of every process on the host that this user may look into.
    pub fn all() -> Result<Vec<(u32, Vec<Board>)>> {
        let pids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(pids.filter_map(|pid| Some((pid, Board::all_of(pid).ok()?))).collect())
    }

    fn get(&self, word: Word) -> u64 {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, word as u64 * 8).map_or(0, |()| u64::from_ne_bytes(bytes))
    }

    pub fn rank(&self) -> Option<u64> {
        self.get(Word::Rank).checked_sub(1)
    }

    pub fn ask(&mut self) {
        self.question = now();
        // If this fails, the worker seems silent.
        let _ = self.file.write_all_at(&self.question.to_ne_bytes(), Word::Question as u64 * 8);
    }

    /// Takes any new answer, and says whether the question has one. If not, it wakes the worker.
    pub fn listen(&mut self) -> bool {
        let (answered, length) = (self.get(Word::Answered), self.get(Word::Length));
        if answered != 0 && answered != self.answered && length <= LONGEST_ANSWER {
            let mut bytes = vec![0; length as usize];
            if self.file.read_exact_at(&mut bytes, ANSWER).is_ok() && self.get(Word::Answered) == answered {
                (self.answered, self.snapshot) = (answered, Snapshot::from_bytes(&bytes));
            }
        }
        if self.answered < self.question {
            self.ring();
        }
        self.answered >= self.question
    }

    fn ring(&self) {
        let inode = self.get(Word::DoorbellInode);
        let is_doorbell = |file: &Path| file.metadata().is_ok_and(|it| it.file_type().is_fifo() && it.ino() == inode);
        let descriptor = format!("/proc/{}/fd/{}", self.pid, self.get(Word::Doorbell));
        // A full pipe is ringing already.
        let _ = reopen(descriptor.as_ref(), is_doorbell).map(|mut pipe| pipe.write(&[0]));
    }

    pub fn into_worker(self) -> Worker {
        let silence = Duration::from_nanos(now().saturating_sub(self.get(Word::Heartbeat)));
        Worker { silence: (self.answered < self.question).then_some(silence), snapshot: self.snapshot }
    }
}
