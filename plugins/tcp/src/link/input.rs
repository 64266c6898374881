//! A link's receiving side: from the socket to frames and placements.

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{Code, Result, Span, Token};
use memmap2::MmapMut;
use rustix::io::Errno;

use super::wire::{Greeting, Header, MAX_LIST};
use super::{Shared, Turn};
use crate::pool::BUFFER;
use crate::sys::{Socket, is_transient};

/// After a body this long another is likely, so a read takes only `SIP` bytes and leaves the rest to be placed.
const LONG_BODY: u64 = 64 << 10;
const SIP: usize = 1024;
/// How many shorter frames end that. Fewer come between two long bodies: grants of credit, and a rendezvous's steps.
const SIPPED_FRAMES: u8 = 8;

/// Bytes read and not yet reported, and where the rest of a body goes.
pub struct Inbox {
    buffer: MmapMut,
    start: usize,
    end: usize,
    /// What a placement has yet to fill, last span first. It adds up to no more than the rest of the body.
    targets: Vec<Span>,
}

impl From<MmapMut> for Inbox {
    fn from(buffer: MmapMut) -> Inbox {
        Inbox { buffer, start: 0, end: 0, targets: Vec::new() }
    }
}

/// What becomes of the rest of the last frame's body.
#[derive(Clone, Copy, Default)]
enum Fate {
    #[default]
    Dropped,
    /// The host may place it, until the poll after the one with this number.
    Undecided(u64),
    Placed {
        token: Token,
        written: u64,
    },
}

/// How a turn at the input ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intake {
    /// Nothing had arrived.
    Nothing,
    /// Something had, and all that can be has been reported.
    Progress,
    /// There may be more to report, with no further sign from the socket.
    Backlog,
    /// All has been reported, and the peer has closed the link or this error has broken it.
    End(Option<Errno>),
}

#[derive(Default)]
pub struct Input {
    inbox: Option<Box<Inbox>>,
    /// The peer's, once it has arrived.
    pub greeting: Option<Greeting>,
    /// Bytes of the last frame's body that are still to come.
    rest: u64,
    fate: Fate,
    /// How many more short frames may come before reads are whole again.
    sips: u8,
}

impl Input {
    /// Reports what has arrived, reading at most once. Call it at most once a poll: it moves the last poll's frames.
    #[inline]
    pub fn receive(&mut self, socket: &Socket, turn: &mut Turn, shared: &mut Shared) -> Result<Intake> {
        self.with_inbox(shared, |input, inbox, poll| {
            if let Fate::Undecided(_) = input.fate {
                input.fate = Fate::Dropped;
            }
            let room = turn.room();
            if inbox.start < inbox.end || matches!(input.fate, Fate::Placed { .. }) {
                input.report(inbox, turn, poll)?;
            }
            if turn.room() == room {
                match input.read(inbox, socket) {
                    Ok(0) => return Ok(Intake::End(None)),
                    Ok(_) => input.report(inbox, turn, poll)?,
                    Err(cause) if is_transient(cause) => return Ok(Intake::Nothing),
                    Err(cause) => return Ok(Intake::End(Some(cause))),
                }
            }
            Ok(if turn.room() == 0 && inbox.start < inbox.end { Intake::Backlog } else { Intake::Progress })
        })
    }

    /// Reads once and throws it all away. A placement stays as it is.
    pub fn discard(&mut self, socket: &Socket, shared: &mut Shared) -> Result<Intake> {
        self.with_inbox(shared, |_, inbox, _| {
            (inbox.start, inbox.end) = (0, 0);
            Ok(match socket.read(&mut inbox.buffer) {
                Ok(0) => Intake::End(None),
                Ok(_) => Intake::Progress,
                Err(cause) if is_transient(cause) => Intake::Nothing,
                Err(cause) => Intake::End(Some(cause)),
            })
        })
    }

    /// Gives up the inbox, whose frames stay readable until the next poll.
    pub fn abandon(&mut self, shared: &mut Shared) {
        if let Some(mut inbox) = self.inbox.take() {
            (inbox.start, inbox.end) = (0, 0);
            inbox.targets.clear();
            shared.lent.push(inbox);
        }
    }

    /// Lends `work` an inbox, and keeps it only if something is left in it.
    #[inline]
    fn with_inbox(
        &mut self,
        shared: &mut Shared,
        work: impl FnOnce(&mut Input, &mut Inbox, u64) -> Result<Intake>,
    ) -> Result<Intake> {
        let mut inbox = self.inbox.take().map_or_else(|| shared.inboxes.take(), Ok)?;
        let intake = work(self, &mut inbox, shared.polls);
        if inbox.start < inbox.end || matches!(self.fate, Fate::Placed { .. }) {
            self.inbox = Some(inbox);
        } else if inbox.end == 0 {
            shared.inboxes.give(inbox);
        } else {
            (inbox.start, inbox.end) = (0, 0);
            shared.lent.push(inbox);
        }
        intake
    }

    #[inline]
    fn read(&mut self, inbox: &mut Inbox, socket: &Socket) -> rustix::io::Result<usize> {
        if inbox.start > 0 {
            inbox.buffer.copy_within(inbox.start..inbox.end, 0);
            (inbox.start, inbox.end) = (0, inbox.end - inbox.start);
        }
        // What is left is less than a frame, so there is room.
        let is_dropping = self.rest > 0 && inbox.targets.is_empty();
        let limit = if self.sips > 0 && inbox.end < SIP && !is_dropping { SIP } else { BUFFER };
        let room = &mut inbox.buffer[inbox.end..limit];
        let Fate::Placed { written, .. } = &mut self.fate else {
            return socket.read(room).inspect(|length| inbox.end += length);
        };

        let beyond = Span { address: room.as_mut_ptr(), length: room.len() };
        // SAFETY: `place` was promised that the targets are writable, and the last span is the inbox's own room.
        let length = unsafe { socket.scatter(inbox.targets.iter().rev().copied().chain([beyond])) }?;
        let mut left = length;
        while let Some(target) = inbox.targets.pop() {
            if left < target.length {
                inbox.targets.push(super::after(target, std::mem::take(&mut left)));
                break;
            }
            left -= target.length;
        }
        *written += (length - left) as u64;
        self.rest -= (length - left) as u64;
        inbox.end += left;
        Ok(length)
    }

    /// Reports a finished placement, and then the frames in the inbox, as far as the turn allows.
    #[inline]
    fn report(&mut self, inbox: &mut Inbox, turn: &mut Turn, poll: u64) -> Result<()> {
        if let Fate::Placed { token, .. } = self.fate {
            if !inbox.targets.is_empty() {
                return Ok(());
            }
            turn.events.completion(token, Ok(0));
            self.fate = Fate::Dropped;
        }
        let dropped = self.rest.min((inbox.end - inbox.start) as u64);
        self.rest -= dropped;
        inbox.start += dropped as usize;

        if self.greeting.is_none() {
            let Some(greeting) = inbox.buffer[inbox.start..inbox.end].first_chunk() else { return Ok(()) };
            self.greeting = Some(Greeting::decode(greeting)?);
            inbox.start += Greeting::SIZE;
        }
        while turn.room() > 0 {
            let Some((header, arrived)) = inbox.buffer[inbox.start..inbox.end].split_first_chunk() else { break };
            let Header { head, data, body } = Header::decode(header)?;
            let Some(beyond) = arrived.len().checked_sub(data) else { break };
            let leading = body.min(beyond as u64);
            let frame = &arrived[..data + leading as usize];
            inbox.start += Header::SIZE + frame.len();
            self.rest = body - leading;
            self.sips = if body >= LONG_BODY { SIPPED_FRAMES } else { self.sips.saturating_sub(1) };
            if self.rest > 0 {
                self.fate = Fate::Undecided(poll);
            }
            // SAFETY: until the next poll the inbox is not written, and is kept by `Shared::lent` or by its link.
            unsafe { turn.events.frame(turn.link, head, Bytes::new(frame), self.rest) };
        }
        Ok(())
    }

    /// Sends the rest of the last frame's body to `into`.
    ///
    /// # Safety
    /// `into` must stay writable until the placement is completed or recalled, or else `receive` not be called again.
    pub unsafe fn place(&mut self, into: &[Span], token: Token, shared: &mut Shared) -> Result<()> {
        if !matches!(self.fate, Fate::Undecided(poll) if poll == shared.polls) {
            return Err(Code::Invalid.because("the link has no frame to place; place it before the next poll"));
        }
        if into.len() > MAX_LIST {
            return Err(Code::Invalid.because(format!("a placement is limited to {MAX_LIST} spans")));
        }
        let inbox = self.inbox.take().map_or_else(|| shared.inboxes.take(), Ok)?;
        let targets = &mut self.inbox.insert(inbox).targets;
        let mut left = self.rest;
        for span in into {
            let length = left.min(span.length as u64);
            left -= length;
            targets.extend((length > 0).then_some(Span { length: length as usize, ..*span }));
        }
        targets.reverse();
        self.fate = Fate::Placed { token, written: 0 };
        Ok(())
    }

    /// Stops the placement with this token, and answers how much it wrote.
    pub fn recall(&mut self, wanted: Token, poll: u64) -> Option<u64> {
        let Fate::Placed { token, written } = self.fate else { return None };
        self.inbox.as_mut().filter(|_| token == wanted)?.targets.clear();
        self.fate = Fate::Undecided(poll);
        Some(written)
    }
}
