//! One link's segments, from when they are taken until the peer has them.

use std::collections::VecDeque;

use laneway_plugin_api::Head;

use super::wire::Report;
use super::{HEAD, WINDOW};

/// A segment is lost once one has arrived that was sent this many sends later.
const REORDERING: u64 = 3;
/// The congestion window never falls below what it takes to notice a loss in that way.
const LEAST_IN_FLIGHT: usize = REORDERING as usize + 1;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It was never sent, or it was lost.
    Queued,
    /// With the count of sends at its latest.
    InFlight(u64),
    Arrived,
}

struct Segment {
    bytes: Vec<u8>,
    is_last: bool,
    state: State,
}

/// A segment to send.
pub(super) struct Due<'a> {
    pub number: u64,
    pub bytes: &'a [u8],
    pub is_last: bool,
    /// Nothing more can be sent until the peer reports, or this one was lost before.
    pub is_urgent: bool,
}

pub(super) struct Outbox {
    /// At most a window of them.
    segments: VecDeque<Segment>,
    /// The sequence number of the front one. The peer has all before it.
    first: u64,
    /// The first that was never sent.
    fresh: u64,
    /// The first for which the peer has given no credit.
    limit: u64,
    /// No segment before this place is queued.
    cursor: usize,
    segment_size: usize,
    sends: u64,
    in_flight: usize,
    congestion_window: usize,
    /// The count of sends when the congestion window was last halved. Losses from before then do not halve it again.
    halved_at: u64,
}

impl Outbox {
    pub fn new(segment_size: usize) -> Outbox {
        Outbox {
            segments: VecDeque::new(),
            first: 0,
            fresh: 0,
            limit: WINDOW,
            cursor: 0,
            segment_size,
            sends: 0,
            in_flight: 0,
            congestion_window: WINDOW as usize,
            halved_at: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// How many segments were taken so far.
    pub fn taken(&self) -> u64 {
        self.first + self.segments.len() as u64
    }

    /// How many segments the peer has, with none missing.
    pub fn acknowledged(&self) -> u64 {
        self.first
    }

    /// Whether there is credit for a frame with that much data.
    pub fn has_room(&self, length: usize) -> bool {
        self.taken() + (HEAD + length).div_ceil(self.segment_size) as u64 <= self.limit
    }

    /// Takes a frame for which there is room.
    pub fn push(&mut self, head: Head, data: &[u8]) {
        let (leading, rest) = data.split_at(data.len().min(self.segment_size - HEAD));
        let leading = [&head.0.to_le_bytes()[..], &head.1.to_le_bytes(), leading].concat();
        let mut pieces = std::iter::once(leading).chain(rest.chunks(self.segment_size).map(Vec::from)).peekable();
        while let Some(bytes) = pieces.next() {
            self.segments.push_back(Segment { bytes, is_last: pieces.peek().is_none(), state: State::Queued });
        }
    }

    /// Sends what is queued, as far as the congestion window allows. False means that `send` had no room.
    pub fn transmit(&mut self, mut send: impl FnMut(Due) -> bool) -> bool {
        while let Some(segment) = self.segments.get_mut(self.cursor) {
            if segment.state == State::Queued {
                // The front one always goes, since only its arrival may bring another report.
                if self.in_flight >= self.congestion_window && self.cursor > 0 {
                    break;
                }
                let number = self.first + self.cursor as u64;
                let is_urgent = number < self.fresh || self.in_flight + 1 >= self.congestion_window;
                if !send(Due { number, bytes: &segment.bytes, is_last: segment.is_last, is_urgent }) {
                    return false;
                }
                (self.sends, self.in_flight) = (self.sends + 1, self.in_flight + 1);
                (segment.state, self.fresh) = (State::InFlight(self.sends), self.fresh.max(number + 1));
            }
            self.cursor += 1;
        }
        true
    }

    /// Takes the peer's report, and says whether it told of anything new.
    pub fn acknowledge(&mut self, Report { expected, arrived, credit }: Report) -> bool {
        if !(self.first..=self.fresh).contains(&expected) {
            return false;
        }
        let before = (self.first, self.limit);
        self.limit = self.limit.max(expected + WINDOW.min(credit.into()));
        if expected == self.first && arrived == 0 {
            return before.1 != self.limit;
        }
        let mut latest = None;
        for (segment, number) in self.segments.iter_mut().zip(self.first..self.fresh) {
            if number.checked_sub(expected).is_none_or(|bit| arrived >> bit & 1 == 1)
                && let State::InFlight(sent_at) = std::mem::replace(&mut segment.state, State::Arrived)
            {
                (latest, self.in_flight) = (latest.max(Some(sent_at)), self.in_flight - 1);
            }
        }
        let count = (expected - self.first) as usize;
        self.segments.drain(..count);
        (self.first, self.cursor) = (expected, self.cursor.saturating_sub(count));
        if let Some(latest) = latest {
            self.congestion_window = (self.congestion_window + 1).min(WINDOW as usize);
            self.requeue_overtaken(latest);
        }
        latest.is_some() || before != (self.first, self.limit)
    }

    fn requeue_overtaken(&mut self, latest: u64) {
        for at in 0..self.segments.len() {
            match self.segments[at].state {
                State::InFlight(sent_at) if sent_at + REORDERING <= latest => {
                    self.requeue(at);
                    if sent_at > self.halved_at {
                        self.congestion_window = (self.congestion_window / 2).max(LEAST_IN_FLIGHT);
                        self.halved_at = self.sends;
                    }
                }
                _ => {}
            }
        }
    }

    /// Queues only the oldest segment again, as the peer may merely be slow. Its arrival overtakes all the others.
    pub fn time_out(&mut self) {
        if !self.is_empty() {
            self.requeue(0);
            self.sends += REORDERING;
        }
    }

    fn requeue(&mut self, at: usize) {
        if let State::InFlight(_) = std::mem::replace(&mut self.segments[at].state, State::Queued) {
            self.in_flight -= 1;
        }
        self.cursor = self.cursor.min(at);
    }
}
