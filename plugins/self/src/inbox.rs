//! The frames that wait on one link.
//!
//! Senders fill one batch while polls read the other, so a frame that has been reported stays put whatever is sent
//! before the next poll. Both batches keep their memory, so steady traffic allocates nothing.

use laneway_plugin_api::Head;

/// The most data in one frame.
pub(crate) const MAX_FRAME: usize = 16 << 10;
/// The most data in one batch.
const MAX_BYTES: usize = 4 * MAX_FRAME;
/// The most frames in one batch.
const MAX_FRAMES: usize = 1024;

#[derive(Default)]
struct Batch {
    /// Each frame's head, and where its data ends.
    frames: Vec<(Head, usize)>,
    /// As long as it has ever needed to be.
    bytes: Vec<u8>,
}

impl Batch {
    /// Where the data of the first `count` frames ends.
    fn end_of(&self, count: usize) -> usize {
        self.frames.get(count.wrapping_sub(1)).map_or(0, |&(_, end)| end)
    }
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
        let start = batch.end_of(batch.frames.len());
        let end = start + wanted.min(MAX_FRAME);
        if end > MAX_BYTES || batch.frames.len() == MAX_FRAMES {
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
        let end = batch.end_of(batch.frames.len()).checked_add(length)?;
        (end <= batch.bytes.len() && batch.frames.len() < MAX_FRAMES).then(|| batch.frames.push((head, end)))
    }

    /// Moves on to newer frames if the older have all been taken. The memory of those is then used again.
    pub(crate) fn turn(&mut self) {
        if self.taken == self.reading.frames.len() {
            std::mem::swap(&mut self.filling, &mut self.reading);
            self.filling.frames.clear();
            self.taken = 0;
        }
    }

    /// The next frame, whose data stays in place until the next [`Inbox::turn`].
    pub(crate) fn take(&mut self) -> Option<(Head, &[u8])> {
        let &(head, end) = self.reading.frames.get(self.taken)?;
        let start = self.reading.end_of(self.taken);
        self.taken += 1;
        Some((head, self.reading.bytes.get(start..end)?))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.taken == self.reading.frames.len() && self.filling.frames.is_empty()
    }
}
