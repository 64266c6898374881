//! A worker's board: a file in memory on which it says when it last polled, and answers questions.
//!
//! A tool finds it among the process's descriptors in `/proc`. So only the same user can, and nothing outlives the process.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::clock::Time;

/// The name of the file.
pub const BOARD: &str = "laneway-worker";
/// Changes with the layout of a board or a snapshot.
pub const FORMAT: u64 = 1;
/// Where an answer starts.
pub const ANSWER: u64 = 4096;

/// The words at the start of a board, in order.
#[derive(Clone, Copy)]
pub enum Word {
    /// [`FORMAT`], once the next three are set.
    Format,
    /// The worker's process. A forked child has the board too, but not this id.
    Pid,
    /// Its rank plus one, or zero.
    Rank,
    /// When the worker last polled or began to sleep, in nanoseconds on the monotonic clock.
    Heartbeat,
    /// The descriptor of a pipe that wakes the worker when it is written to.
    Doorbell,
    /// That pipe's inode, or zero if the worker has never slept.
    DoorbellInode,
    /// A tool asks by changing this. It writes no other.
    Question,
    /// The question that the answer is to, or zero while that is being written.
    Answered,
    /// The answer's length.
    Length,
}

pub(super) struct Board {
    file: File,
    words: NonNull<AtomicU64>,
    question: u64,
}

impl Board {
    pub fn new(now: Time) -> std::io::Result<Board> {
        let file = File::from(memfd_create(BOARD, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        write_at(&file, &[0; ANSWER as usize], 0)?;
        // A mapped file that shrank would end the process.
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap(ptr::null_mut(), ANSWER as usize, protection, MapFlags::SHARED, &file, 0) }?;
        let board = Board { file, words: NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM)?, question: 0 };
        let process = crate::process::Process::here();
        board.set(Word::Pid, process.pid.into());
        board.set(Word::Rank, process.rank.map_or(0, |rank| u64::from(rank) + 1));
        board.set(Word::Heartbeat, now);
        board.set(Word::Format, FORMAT);
        Ok(board)
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        // SAFETY: every word lies in the mapping, which lasts as long as the board.
        unsafe { self.words.add(word as usize).as_ref() }
    }

    fn set(&self, word: Word, value: u64) {
        self.word(word).store(value, Ordering::Release);
    }

    pub fn set_doorbell(&self, pipe: BorrowedFd) {
        self.set(Word::Doorbell, pipe.as_raw_fd() as u64);
        self.set(Word::DoorbellInode, fstat(pipe).map_or(0, |status| status.st_ino));
    }

    /// Shows that the worker polls, and says whether a new question has come.
    pub fn beat(&mut self, now: Time) -> bool {
        self.set(Word::Heartbeat, now);
        let question = self.word(Word::Question).load(Ordering::Relaxed);
        std::mem::replace(&mut self.question, question) != question
    }

    pub fn answer(&self, bytes: &[u8]) {
        self.word(Word::Answered).swap(0, Ordering::SeqCst);
        let length = write_at(&self.file, bytes, ANSWER).map_or(0, |()| bytes.len());
        self.set(Word::Length, length as u64);
        self.set(Word::Answered, self.question);
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: the board made this mapping, and nothing refers to it any more.
        let _ = unsafe { munmap(self.words.as_ptr().cast(), ANSWER as usize) };
    }
}

/// A write beyond the limit on a file's size would end the process.
pub(super) fn write_at(file: &File, bytes: &[u8], offset: u64) -> std::io::Result<()> {
    match laneway_plugin_api::system::file_size_limit() {
        Some(limit) if offset + bytes.len() as u64 > limit => Err(std::io::ErrorKind::FileTooLarge.into()),
        _ => file.write_all_at(bytes, offset),
    }
}
