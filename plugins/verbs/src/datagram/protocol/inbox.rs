//! One link's segments, from their arrival until their frames are read.

use std::collections::{BTreeMap, VecDeque};

use laneway_plugin_api::{Code, Head, Result};

use super::wire::{Report, word};
use super::{HEAD, MAX_FRAME, WINDOW};

/// A whole frame.
#[derive(Debug)]
pub struct Frame {
    pub head: Head,
    /// The head's bytes, and then the data.
    bytes: Vec<u8>,
}

impl Frame {
    fn new(bytes: Vec<u8>) -> Option<Frame> {
        let (first, rest) = word(&bytes)?;
        Some(Frame { head: Head(first, word(rest)?.0), bytes })
    }

    /// It stays in place when the frame is moved.
    pub fn data(&self) -> &[u8] {
        &self.bytes[HEAD..]
    }
}

/// It holds at most a window of segments, in all of its parts together.
#[derive(Default)]
pub(super) struct Inbox {
    /// Each with the sequence number that follows it.
    frames: VecDeque<(Frame, u64)>,
    /// The leading segments of the next frame.
    partial: Vec<u8>,
    /// Segments behind a gap, each with whether it ends a frame.
    early: BTreeMap<u64, (Vec<u8>, bool)>,
    /// The first segment that is missing, and the first whose frame is unread.
    expected: u64,
    unread: u64,
}

impl Inbox {
    /// Takes a segment, and says whether it was the next one with none behind it. Fails if it is part of no frame.
    pub fn accept(&mut self, number: u64, bytes: &[u8], is_last: bool) -> Result<bool> {
        if !(self.expected..self.unread + WINDOW).contains(&number) {
            return Ok(false);
        }
        if number > self.expected {
            self.early.entry(number).or_insert_with(|| (bytes.to_vec(), is_last));
            return Ok(false);
        }
        let had_no_gap = self.early.is_empty();
        self.append(bytes, is_last)?;
        while let Some((bytes, is_last)) = self.early.remove(&self.expected) {
            self.append(&bytes, is_last)?;
        }
        Ok(had_no_gap)
    }

    fn append(&mut self, bytes: &[u8], is_last: bool) -> Result<()> {
        let senseless = || Code::Invalid.because("the peer sent a frame of an impossible length");
        if self.partial.len() + bytes.len() > HEAD + MAX_FRAME {
            return Err(senseless());
        }
        self.partial.extend_from_slice(bytes);
        if is_last {
            let frame = Frame::new(std::mem::take(&mut self.partial)).ok_or_else(senseless)?;
            self.frames.push_back((frame, self.expected + 1));
        }
        self.expected += 1;
        Ok(())
    }

    pub fn has_frame(&self) -> bool {
        !self.frames.is_empty()
    }

    /// Takes the next frame, which frees its credit.
    pub fn read(&mut self) -> Option<Frame> {
        let (frame, end) = self.frames.pop_front()?;
        self.unread = end;
        Some(frame)
    }

    /// How many segments have arrived in order, and how many were read.
    pub fn counts(&self) -> (u64, u64) {
        (self.expected, self.unread)
    }

    pub fn report(&self) -> Report {
        let arrived = self.early.keys().fold(0, |bits, number| bits | 1 << (number - self.expected));
        Report { expected: self.expected, arrived, credit: (self.unread + WINDOW - self.expected) as u8 }
    }
}
