//! Holding back the short frames of a long burst, so that they share one request and one packet.

use laneway_plugin_api::{Head, LinkId};

use super::stock::{Hold, Then};
use super::{News, Port};
use crate::sys::ibv_sge;
use crate::wire::Bundled;
use crate::{Action, DataPath, Request};

/// A burst of more sends than this is long. Ping-pong and halo exchanges have fewer.
const SHORT_BURST: u32 = 8;
/// Beyond this much data, a frame's own request is little of its cost.
const MOST_DATA: usize = 1024;

/// A link's sends since the last poll.
#[derive(Default)]
pub(super) struct Burst {
    sends: u32,
    follows_long: bool,
    pub bundle: Option<Bundle>,
}

/// Held frames in a send buffer. Its credit and its place in the queues are taken, so it can leave at any time.
pub(super) struct Bundle {
    pub buffer: u32,
    length: usize,
    frames: u64,
}

impl<P: DataPath> Port<P> {
    /// Holds a frame if that is worth it. If not, whatever has to leave before the frame has left.
    #[inline]
    pub(super) fn hold(&mut self, id: LinkId, head: Head, data: &[u8], may_hold: bool) -> bool {
        let Ok(Some(link)) = self.links.open(id) else { return false };
        let burst = &mut link.burst;
        burst.sends = burst.sends.saturating_add(1);
        let is_worth_it = may_hold && data.len() <= MOST_DATA && (burst.follows_long || burst.sends > SHORT_BURST);
        if burst.sends == 1 {
            self.bursting.push(id);
            self.links.needs_care = true;
        }
        let frame = Bundled { head, data };
        if is_worth_it && self.append(id, frame) {
            return true;
        }
        if may_hold {
            self.release(id)
        } else {
            self.release_all()
        }
        is_worth_it && self.start_bundle(id) && self.append(id, frame)
    }

    /// Adds a frame to the link's bundle, if it has one with room.
    #[inline]
    fn append(&mut self, id: LinkId, frame: Bundled) -> bool {
        let Some(bundle) = self.links.get(id).and_then(|link| link.burst.bundle.as_mut()) else { return false };
        // SAFETY: the adapter has the buffer only once the bundle is released.
        let room = unsafe { &mut self.stock.buffers.bytes(bundle.buffer)[bundle.length..] };
        let Some(length) = frame.write(room) else { return false };
        (bundle.length, bundle.frames) = (bundle.length + length, bundle.frames + 1);
        true
    }

    fn start_bundle(&mut self, id: LinkId) -> bool {
        let (Ok(true), Some(link)) = (self.admits_frame(id), self.links.get(id)) else { return false };
        let Some(buffer) = self.stock.spares_buffer(link).then(|| self.stock.buffers.take()).flatten() else {
            return false;
        };
        link.credits -= 1;
        self.stock.set_aside(link);
        link.burst.bundle = Some(Bundle { buffer, length: 0, frames: 0 });
        true
    }

    /// Posts the link's bundle. That of a link which has stopped waits to be taken back with the rest of its stock.
    #[inline]
    fn release(&mut self, id: LinkId) {
        let Some(link) = self.links.get(id).filter(|link| !link.is_ending()) else { return };
        let Some(Bundle { buffer, length, frames }) = link.burst.bundle.take() else { return };
        self.stock.put_back(link);
        let local = ibv_sge { length: length as u32, ..self.stock.buffers.entry(buffer) };
        let send = Request { action: Action::Send(link.to.of_bundle()), local };
        // SAFETY: the link holds the buffer until the request has ended.
        if unsafe { self.post(id, &[send], Hold::Buffer(buffer), Then::Nothing) }.is_ok() {
            self.tell(id, News::Sent(frames));
        }
    }

    pub(super) fn release_all(&mut self) {
        (0..self.bursting.len()).for_each(|at| self.release(self.bursting[at]));
    }

    /// Starts a poll, which ends every burst.
    pub(super) fn end_bursts(&mut self) {
        while let Some(id) = self.bursting.pop() {
            self.release(id);
            if let Some(link) = self.links.get(id) {
                link.burst.follows_long = std::mem::take(&mut link.burst.sends) > SHORT_BURST;
            }
        }
    }
}
