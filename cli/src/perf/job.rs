//! The tests, and what both sides must agree on to run one.

use std::fmt;

use clap::ValueEnum;
use laneway::Class;
use serde::{Deserialize, Serialize};

use super::kinds::Kinds;

pub const MAX_WINDOW: usize = 1 << 16;
pub const MAX_PIECES: usize = 1 << 16;
pub const MAX_THREADS: usize = 256;
const MAX_ROTATE: usize = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// Tagged messages, to and fro
    TagLat,
    /// Tagged messages, one way
    TagBw,
    /// Tagged messages, both ways at once
    TagBibw,
    /// Active messages, to and fro
    #[value(alias = "ucp_am_lat")]
    AmLat,
    /// Active messages, one way
    #[value(alias = "ucp_am_bw")]
    AmBw,
    /// A byte stream, to and fro
    StreamLat,
    /// A byte stream, one way
    StreamBw,
    /// Puts, to and fro
    #[value(alias = "ucp_put_lat")]
    PutLat,
    /// Puts, one way
    #[value(alias = "ucp_put_bw")]
    PutBw,
    /// Gets
    #[value(alias = "ucp_get")]
    Get,
    /// Atomic fetch-and-add, on 4 or 8 bytes
    #[value(alias = "ucp_fadd")]
    Fadd,
    /// Puts from a list of local pieces to a list of remote ones
    SglBw,
}

impl Test {
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Test::TagLat | Test::AmLat | Test::StreamLat | Test::PutLat)
    }

    /// How many messages an iteration has.
    pub fn ways(self) -> f64 {
        if self.is_ping_pong() || self == Test::TagBibw { 2.0 } else { 1.0 }
    }

    pub fn is_active(self) -> bool {
        matches!(self, Test::AmLat | Test::AmBw)
    }

    pub fn is_one_sided(self) -> bool {
        matches!(self, Test::PutLat | Test::PutBw | Test::Get | Test::Fadd | Test::SglBw)
    }

    pub fn default_window(self) -> usize {
        if matches!(self, Test::TagBw | Test::TagBibw | Test::AmBw | Test::PutBw | Test::SglBw) { 32 } else { 1 }
    }

    pub fn default_sizes(self) -> Vec<usize> {
        match self {
            Test::Fadd => vec![8],
            _ => vec![8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 16 << 20],
        }
    }
}

impl fmt::Display for Test {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| out.write_str(value.get_name()))
    }
}

/// One test at one size.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    pub test: Test,
    pub size: usize,
    pub window: usize,
    pub pieces: usize,
    pub check: bool,
    pub read: bool,
    /// The bytes of buffers that messages take in turn.
    pub rotate: usize,
    pub memory: Kinds,
}

impl Job {
    /// A test at its defaults, on host memory.
    pub fn plain(test: Test, size: usize) -> Job {
        let (window, memory) = (test.default_window(), Kinds([Class::HOST; 2]));
        Job { test, size, window, pieces: 1, check: false, read: false, rotate: 0, memory }
    }

    /// Says why the job cannot run, if that is so. It may have come from another host.
    pub fn validate(&self) -> Result<(), String> {
        let Job { test, size, window, pieces, read, rotate, memory, .. } = *self;
        let is_tagged = matches!(test, Test::TagLat | Test::TagBw | Test::TagBibw);
        Err(match test {
            Test::Fadd if !memory.are_host() => "fadd works on host memory only; leave out --memory".into(),
            Test::Fadd if size != 4 && size != 8 => "fadd works on a word: --size must be 4 or 8".into(),
            _ if size == 0 && !is_tagged && !test.is_active() => format!("{test} needs a --size of at least 1"),
            _ if (read || rotate > 0) && !is_tagged => format!("--read and --rotate are for the tag tests, not {test}"),
            _ if read && !memory.are_host() => "--read works on host memory only; leave out --memory".into(),
            _ if rotate > MAX_ROTATE => "--rotate must be at most 1 TiB".into(),
            _ if !(1..=MAX_WINDOW).contains(&window) => format!("--window must be from 1 to {MAX_WINDOW}"),
            _ if !(1..=MAX_PIECES).contains(&pieces) => format!("--pieces must be from 1 to {MAX_PIECES}"),
            _ => return Ok(()),
        })
    }

    /// How many messages have a buffer of their own. When checking, that is a whole round. Otherwise it is a power of two.
    pub fn slots(&self) -> usize {
        let fit = |bytes: usize| bytes / self.size.max(1);
        if self.check {
            return fit(4 << 20).min(4096).max(self.window).min(fit(256 << 20)).max(1);
        }
        let at_once = if self.read {
            // One message is read while the rest of the window arrives.
            self.window
        } else if self.memory.are_host() || self.test == Test::SglBw {
            1
        } else {
            // A device would merge copies that it makes at once.
            self.window.min(fit(64 << 20))
        };
        at_once.max(fit(self.rotate)).next_power_of_two()
    }

    pub fn memory_of(&self, side: Side) -> Class {
        self.memory.0[usize::from(side == Side::Follower)]
    }
}

/// The end of the measurement that a process plays.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Leader,
    Follower,
}
