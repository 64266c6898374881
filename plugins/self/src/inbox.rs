//! The frames that wait on one link.
//!
//! Senders fill one batch while polls read the other, so a frame that has been reported stays put whatever is sent
//! before the next poll. Both batches keep their memory, so steady traffic allocates nothing.

use std::ops::Range;

use laneway_plugin_api::Head;

/// The most data in one frame.
pub(crate) const MAX_FRAME: usize = 16 << 10;
/// The most data in one batch.
const MAX_BYTES: usize = 4 * MAX_FRAME;
/// The most frames in one batch.
const MAX_FRAMES: usize = 1024;

#[derive(Default)]
struct Batch {
    /// Each frame's head, and where its data lies.
    frames: Vec<(Head, Range<usize>)>,
    /// As long as it has ever needed to be.
    bytes: Vec<u8>,
    used: usize,
}

#[derive(Default)]
pub(crate) struct Inbox {
    filling: Batch,
    reading: Batch,
    /// How many frames of `reading` have been taken.
    taken: usize,
}

impl Inbox {
    /// Room for the data of one frame, or `None` until the inbox has been read.
    pub(crate) fn reserve(&mut self, wanted: usize) -> Option<&mut [u8]> {
        let batch = &mut self.filling;
        let start = batch.used;
        let end = start + wanted.min(MAX_FRAME);
        if end > MAX_BYTES || batch.frames.len() >= MAX_FRAMES {
            return None;
        }
        if end > batch.bytes.len() {
            batch.bytes.resize(end.next_power_of_two(), 0);
        }
        batch.bytes.get_mut(start..end)
    }

    /// Makes a frame of the room's first `length` bytes. Fails if there never was that much room.
    pub(crate) fn commit(&mut self, head: Head, length: usize) -> Option<()> {
        let batch = &mut self.filling;
        let end = batch.used.checked_add(length).filter(|&end| end <= batch.bytes.len())?;
        (batch.frames.len() < MAX_FRAMES)
            .then(|| batch.frames.push((head, std::mem::replace(&mut batch.used, end)..end)))
    }

    /// Adds a frame, and returns the room for its data, if that needs no more memory.
    #[inline(always)]
    pub(crate) fn try_add(&mut self, head: Head, length: usize) -> Option<&mut [u8]> {
        let Batch { frames, bytes, used } = &mut self.filling;
        let range = *used..*used + length;
        let room = bytes.get_mut(range.clone()).filter(|_| frames.len() < frames.capacity() && length <= MAX_FRAME)?;
        *used = range.end;
        frames.push((head, range));
        Some(room)
    }

    /// Moves on to newer frames if the older have all been taken. The memory of those is then used again.
    pub(crate) fn turn(&mut self) {
        if self.taken == self.reading.frames.len() {
            std::mem::swap(&mut self.filling, &mut self.reading);
            self.filling.frames.clear();
            (self.filling.used, self.taken) = (0, 0);
        }
    }

    /// The next frame, whose data stays in place until the next [`Inbox::turn`].
    pub(crate) fn take(&mut self) -> Option<(Head, &[u8])> {
        let (head, range) = self.reading.frames.get(self.taken)?;
        self.taken += 1;
        Some((*head, self.reading.bytes.get(range.clone())?))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.taken == self.reading.frames.len() && self.filling.frames.is_empty()
    }
}
