//! Sending frames, each of which the peer's link then expects.

use laneway_plugin_api::{Head, Posted};

use super::{End, Rig, pattern};
use crate::report::{Check, require};

/// More than any bounded link holds.
const FLOOD_LIMIT: usize = 256 << 20;

pub(crate) struct Frame {
    pub(super) head: Head,
    pub(super) data: Vec<u8>,
    /// How much of the data must come with the event.
    pub(super) prefix: usize,
}

impl Rig {
    /// Sends a frame by the fast path, or else as much of it as can be reserved. Waits while the link is busy.
    pub(crate) fn send(&mut self, end: End, length: usize, may_hold: bool) -> Check {
        self.retry(self[end].side, |rig| rig.try_send(end, length, may_hold)).map(drop)
    }

    /// Sends until the link is busy, with no poll.
    pub(crate) fn flood(&mut self, end: End, length: usize) -> Check {
        let mut total = 0;
        while let Some(sent) = self.try_send(end, length, false)? {
            total += sent + size_of::<Head>();
            require!(total < FLOOD_LIMIT, "a link that nobody reads took {total} bytes and is still not busy");
        }
        Ok(())
    }

    /// Reserves `wanted` bytes and commits at most `length`. Answers how many were sent, or `None` for busy.
    pub(crate) fn try_commit(
        &mut self,
        end: End,
        wanted: usize,
        length: usize,
        may_hold: bool,
    ) -> Check<Option<usize>> {
        let (head, mut data) = self.next_frame(length);
        let (port, link) = self.port_of(end)?;
        let Some(room) = port.reserve(link, wanted)? else { return Ok(None) };
        data.truncate(room.length);
        // SAFETY: the room was just reserved and is no shorter than the data, which is written before the commit.
        let posted = unsafe {
            room.address.copy_from_nonoverlapping(data.as_ptr(), data.len());
            port.commit(link, head, data.len(), may_hold)?
        };
        require!(posted != Posted::Busy, "a commit answered busy");
        Ok(Some(self.taken(end, head, data, posted)))
    }

    /// Waits until every frame has arrived, and every pending one has been counted as sent.
    pub(crate) fn drain(&mut self) -> Check {
        self.until("every frame to arrive", |rig| Ok(rig.links.iter().all(|link| link.expected.is_empty())))?;
        self.until("pending frames to be reported sent", |rig| {
            Ok(rig.links.iter().all(|link| link.pending_frames == 0))
        })
    }

    pub(crate) fn try_send(&mut self, end: End, length: usize, may_hold: bool) -> Check<Option<usize>> {
        let (head, data) = self.next_frame(length);
        let (port, link) = self.port_of(end)?;
        match port.send(link, head, &data, may_hold) {
            Posted::Busy => self.try_commit(end, length, length, may_hold),
            posted => Ok(Some(self.taken(end, head, data, posted))),
        }
    }

    /// A head and data that differ from the last. Some heads are all zeros or all ones, which must mean nothing.
    pub(super) fn next_frame(&mut self, length: usize) -> (Head, Vec<u8>) {
        let serial = self.next_serial();
        let head = match serial % 16 {
            3 => Head(0, 0),
            4 => Head(u64::MAX, u64::MAX),
            _ => Head(serial, serial.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
        };
        (head, pattern(serial, length))
    }

    pub(super) fn expect(&mut self, from: End, frame: Frame) {
        if let Some(peer) = self[from].peer {
            self[peer].expected.push_back(frame);
        }
    }

    fn taken(&mut self, end: End, head: Head, data: Vec<u8>, posted: Posted) -> usize {
        let length = data.len();
        self[end].pending_frames += u64::from(posted == Posted::Pending);
        self.expect(end, Frame { head, data, prefix: length });
        length
    }
}
