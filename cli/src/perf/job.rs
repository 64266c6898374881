//! The tests, and what both sides must agree on to run one.

use std::fmt;

use clap::ValueEnum;
use laneway::Class;
use serde::{Deserialize, Serialize};

use super::kinds::Kinds;

pub const MAX_WINDOW: usize = 1 << 16;
pub const MAX_PIECES: usize = 1 << 16;
pub const MAX_THREADS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// Tagged messages, to and fro
    TagLat,
    /// Tagged messages, one way
    TagBw,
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

    pub fn is_one_sided(self) -> bool {
        matches!(self, Test::PutLat | Test::PutBw | Test::Get | Test::Fadd | Test::SglBw)
    }

    pub fn default_window(self) -> usize {
        if matches!(self, Test::TagBw | Test::AmBw | Test::PutBw | Test::SglBw) { 32 } else { 1 }
    }

    pub fn default_sizes(self) -> Vec<usize> {
        match self {
            Test::Fadd => vec![8],
            _ => vec![8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 16 << 20],
        }
    }

    /// Says why the test cannot run at this size and on this memory, if that is so.
    pub fn accepts(self, size: usize, memory: Kinds) -> Result<(), String> {
        match self {
            Test::Fadd if !memory.are_host() => Err("fadd works on host memory only; leave out --memory".into()),
            Test::Fadd if size != 4 && size != 8 => Err("fadd works on a word: --size must be 4 or 8".into()),
            Test::TagLat | Test::TagBw | Test::AmLat | Test::AmBw => Ok(()),
            _ if size == 0 => Err(format!("{self} needs a --size of at least 1")),
            _ => Ok(()),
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
    pub memory: Kinds,
}

impl Job {
    /// Whether a job from the other side is within the limits of the command line.
    pub fn is_sane(&self) -> bool {
        self.test.accepts(self.size, self.memory).is_ok()
            && (1..=MAX_WINDOW).contains(&self.window)
            && (1..=MAX_PIECES).contains(&self.pieces)
    }

    /// How many messages have a buffer of their own, unless that is huge: a full window or more when checking, and a
    /// window on a device, which would otherwise merge copies that it makes at once. It is then a power of two.
    pub fn slots(&self) -> usize {
        let fit = |bytes: usize| bytes / self.size.max(1);
        if self.check {
            fit(4 << 20).min(4096).max(self.window).min(fit(256 << 20)).max(1)
        } else if self.memory.are_host() || self.test == Test::SglBw {
            1
        } else {
            self.window.min(fit(64 << 20)).next_power_of_two()
        }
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
