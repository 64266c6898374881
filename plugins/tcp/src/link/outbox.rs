//! What a link has taken and the kernel has not, and what has left but is not yet reported.

use std::collections::VecDeque;

use laneway_plugin_api::{Span, Token};
use memmap2::MmapMut;
use rustix::io::Result;

use super::wire::MAX_LIST;
use crate::pool::BUFFER;
use crate::sys::{Socket, is_transient};

/// No bulk frame is taken while this many bytes are unsent, which also bounds the copies that recalls make.
const MOST_UNSENT: u64 = 4 << 20;

/// A run of the output.
enum Segment {
    /// The next `length` bytes of the buffer, in which `frames` pending frames end.
    Copied { length: usize, frames: u64 },
    /// Part of a body, in the caller's memory.
    Borrowed { span: Span, token: Token, is_last: bool },
    /// The rest of a recalled body, unsent from `at`.
    Recalled { bytes: Vec<u8>, at: usize },
}

pub struct Outbox {
    /// Copied bytes, unsent in `start..end`. It fills from the front again once all have left.
    buffer: MmapMut,
    start: usize,
    end: usize,
    segments: VecDeque<Segment>,
    unsent: u64,
    /// Frames that have left, to be reported.
    pub sent: u64,
    /// Bulk sends that have left, to be reported.
    pub completed: VecDeque<Token>,
}

impl From<MmapMut> for Outbox {
    fn from(buffer: MmapMut) -> Outbox {
        Outbox { buffer, start: 0, end: 0, segments: VecDeque::new(), unsent: 0, sent: 0, completed: VecDeque::new() }
    }
}

impl Outbox {
    #[inline]
    pub fn unsent(&self) -> u64 {
        self.unsent
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.sent > 0 || !self.completed.is_empty()
    }

    /// Whether `copied` more bytes fit, and a body too if `is_bulk`.
    #[inline]
    pub fn fits(&self, copied: usize, is_bulk: bool) -> bool {
        let takes_body = || self.unsent < MOST_UNSENT && self.segments.len() + self.completed.len() < 2 * MAX_LIST;
        copied <= BUFFER - self.end && (!is_bulk || takes_body())
    }

    /// Where the next copied bytes go.
    #[inline]
    pub fn room(&mut self) -> &mut [u8] {
        &mut self.buffer[self.end..]
    }

    /// Queues the first `added` bytes of the room, in which `ended` pending frames end.
    #[inline]
    pub fn push_copied(&mut self, added: usize, ended: u64) {
        self.end += added;
        self.unsent += added as u64;
        match self.segments.back_mut() {
            Some(Segment::Copied { length, frames }) => (*length, *frames) = (*length + added, *frames + ended),
            _ => self.segments.push_back(Segment::Copied { length: added, frames: ended }),
        }
    }

    /// Queues a body.
    ///
    /// # Safety
    /// It must stay readable until it is completed or recalled, or else this outbox must not be written again.
    pub unsafe fn push_body(&mut self, body: &[Span], token: Token) {
        let mut spans = body.iter().filter(|span| span.length > 0).peekable();
        if spans.peek().is_none() {
            // The operation ends when its header has left, so an empty span stands in line for it.
            let span = Span { address: self.buffer.as_mut_ptr(), length: 0 };
            self.segments.push_back(Segment::Borrowed { span, token, is_last: true });
        }
        while let Some(&span) = spans.next() {
            self.unsent += span.length as u64;
            self.segments.push_back(Segment::Borrowed { span, token, is_last: spans.peek().is_none() });
        }
    }

    /// Writes until nothing is left or the socket is full.
    pub fn write(&mut self, socket: &Socket) -> Result<()> {
        while self.unsent > 0 {
            let is_one_call = self.segments.len() <= MAX_LIST;
            let written = if self.unsent == (self.end - self.start) as u64 {
                socket.write(&self.buffer[self.start..self.end])
            } else {
                // SAFETY: each span is this outbox's own, or a body that `push_body` was promised is readable.
                unsafe { socket.gather(self.spans()) }
            };
            match written {
                Ok(written) => self.advance(written),
                Err(error) if is_transient(error) => break,
                Err(error) => return Err(error),
            }
            if is_one_call {
                break;
            }
        }
        Ok(())
    }

    fn spans(&self) -> impl Iterator<Item = Span> {
        let span_of = |bytes: &[u8]| Span { address: bytes.as_ptr().cast_mut(), length: bytes.len() };
        let mut next = self.start;
        self.segments.iter().map(move |segment| match segment {
            Segment::Copied { length, .. } => {
                next += length;
                span_of(&self.buffer[next - length..next])
            }
            Segment::Borrowed { span, .. } => *span,
            Segment::Recalled { bytes, at } => span_of(&bytes[*at..]),
        })
    }

    /// Forgets the first `written` bytes, and notes what ended in them.
    fn advance(&mut self, mut written: usize) {
        self.unsent -= written as u64;
        while let Some(segment) = self.segments.front_mut() {
            let left = segment.length();
            let step = written.min(left);
            written -= step;
            match segment {
                Segment::Copied { length, .. } => (*length, self.start) = (left - step, self.start + step),
                Segment::Borrowed { span, .. } => *span = super::after(*span, step),
                Segment::Recalled { at, .. } => *at += step,
            }
            if step < left {
                break;
            }
            match self.segments.pop_front() {
                Some(Segment::Copied { frames, .. }) => self.sent += frames,
                Some(Segment::Borrowed { token, is_last: true, .. }) => self.completed.push_back(token),
                Some(Segment::Recalled { .. }) => self.sent += 1,
                _ => {}
            }
        }
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }

    /// Turns the unsent rest of a bulk send into a pending frame. Fails if there is none, or no memory for the copy.
    pub fn recall(&mut self, wanted: Token) -> Option<()> {
        let part = |segment: &Segment| match *segment {
            Segment::Borrowed { span, token, .. } if token == wanted => Some(span),
            _ => None,
        };
        let first = self.segments.iter().position(|segment| part(segment).is_some())?;
        let parts = self.segments.range(first..).map_while(part);
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(parts.clone().map(|span| span.length).sum()).ok()?;
        for span in parts.clone() {
            // SAFETY: `push_body` was promised that the body is readable until now, and no span is null.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(span.address, span.length) });
        }
        let end = first + parts.count();
        self.segments.drain(first + 1..end);
        self.segments[first] = Segment::Recalled { bytes, at: 0 };
        Some(())
    }
}

impl Segment {
    fn length(&self) -> usize {
        match self {
            Segment::Copied { length, .. } => *length,
            Segment::Borrowed { span, .. } => span.length,
            Segment::Recalled { bytes, at } => bytes.len() - at,
        }
    }
}
