//! Active messages. The engine only queues them: their handlers run above it.

use super::Arrival;
use crate::Error;
use crate::engine::connection::{Message, cost_of};
use crate::engine::{EndpointId, Engine, Started};
use crate::memory::Data;
use crate::wire::{Kind, MAX_HEADER};

const IDLE_BOXES: usize = 256;

/// An active message is boxed, so that its way to its handler moves one word. These are used boxes, with nothing on the
/// heap.
#[derive(Default)]
pub(in crate::engine) struct IdleBoxes(
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")] Vec<Box<Arrival>>,
);

impl IdleBoxes {
    #[inline(always)]
    pub fn take(&mut self) -> Box<Arrival> {
        self.0.pop().unwrap_or_else(Arrival::blank)
    }
}

impl Engine {
    #[inline(always)]
    pub fn send_active(&mut self, id: EndpointId, handler: u32, header: &[u8], data: Data) -> Started {
        if header.is_empty() {
            self.send_plain(id, Kind::ACTIVE, handler.into(), data)
        } else {
            self.send_with_header(id, Kind::ACTIVE, handler.into(), header, data)
        }
    }

    pub(super) fn send_with_header(
        &mut self,
        id: EndpointId,
        kind: Kind,
        word: u64,
        header: &[u8],
        data: Data,
    ) -> Started {
        if header.len() > MAX_HEADER {
            return self.requests.refuse(Error::invalid(format_args!(
                "a header of {} bytes is longer than the {MAX_HEADER} allowed; send more as payload",
                header.len()
            )));
        }
        match self.send_joined(id, kind, word, header, data) {
            Some(posted) => self.own_frame(id.key, posted, data.length),
            None => self.post_message(id, Message::new(kind, word, header.into(), data)),
        }
    }

    pub(super) fn queue_active(&mut self, arrival: Arrival) {
        let mut boxed = self.boxes.take();
        *boxed = arrival;
        self.requests.queue_active(boxed);
    }

    #[inline(always)]
    pub fn uncharge(&mut self, arrival: &mut Arrival) {
        self.room.release(std::mem::take(&mut arrival.charge));
    }

    /// Counts a message that was handed over against the cap again, until it is received or dropped.
    pub fn charge(&mut self, arrival: &mut Arrival) {
        self.room.release(std::mem::replace(&mut arrival.charge, cost_of(arrival.bytes.len())));
        self.room.hold(arrival.charge);
    }

    /// Takes back a message that was handed over and needs no answer.
    #[inline(always)]
    pub fn reuse(&mut self, arrival: Box<Arrival>) {
        let idle = &mut self.boxes.0;
        if !arrival.is_on_heap() && arrival.charge == 0 && idle.len() < idle.capacity() {
            return idle.push(arrival);
        }
        self.reuse_slowly(arrival);
    }

    #[inline(never)]
    fn reuse_slowly(&mut self, mut arrival: Box<Arrival>) {
        self.recycle(arrival.take());
        if self.boxes.0.len() < IDLE_BOXES {
            self.boxes.0.push(arrival);
        }
    }
}
