//! Active messages. The engine only queues them: their handlers run above it.

use std::collections::VecDeque;

use super::Arrival;
use crate::Error;
use crate::engine::connection::Message;
use crate::engine::{EndpointId, Engine, Started};
use crate::memory::Data;
use crate::wire::{Kind, MAX_HEADER};

const IDLE_BOXES: usize = 256;

/// Active messages for the layer above. Each is boxed, so that its way to its handler moves one word.
#[derive(Default)]
pub(in crate::engine) struct Mailroom {
    queue: VecDeque<Box<Arrival>>,
    /// Used boxes, with nothing on the heap.
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    idle: Vec<Box<Arrival>>,
}

impl Mailroom {
    #[inline]
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    /// Queues a message, and has `fill` write it in place.
    #[inline(always)]
    pub fn push(&mut self, fill: impl FnOnce(&mut Arrival)) {
        let mut arrival = self.idle.pop().unwrap_or_else(Arrival::blank);
        fill(&mut arrival);
        self.queue.push_back(arrival);
    }
}

impl Engine {
    #[inline(always)]
    pub fn send_active(&mut self, id: EndpointId, handler: u32, header: &[u8], data: Data) -> Started {
        if header.is_empty() {
            self.send_plain(id, Kind::ACTIVE, handler.into(), data)
        } else {
            self.send_with_header(id, handler.into(), header, data)
        }
    }

    fn send_with_header(&mut self, id: EndpointId, word: u64, header: &[u8], data: Data) -> Started {
        if header.len() > MAX_HEADER {
            return self.refuse(Error::invalid(format_args!(
                "a header of {} bytes is longer than the {MAX_HEADER} allowed; send more as payload",
                header.len()
            )));
        }
        match self.send_joined(id, Kind::ACTIVE, word, header, data) {
            Some(posted) => self.own_frame(id.connection, posted, data.length),
            None => self.post_message(id, Message::new(Kind::ACTIVE, word, header.into(), data)),
        }
    }

    #[inline]
    pub fn next_active_id(&self) -> Option<u64> {
        self.active.queue.front().map(|arrival| arrival.word)
    }

    /// The oldest active message, if it has this id. It counts against the cap until it is handed over.
    #[inline(always)]
    pub fn next_active(&mut self, id: u64) -> Option<Box<Arrival>> {
        self.active.queue.front().filter(|arrival| arrival.word == id)?;
        self.active.queue.pop_front()
    }

    /// The oldest of any id, handed over.
    #[inline(always)]
    pub fn next_of_any_id(&mut self) -> Option<Box<Arrival>> {
        self.active.queue.pop_front().map(|arrival| self.hand_over_active(arrival))
    }

    #[inline(always)]
    pub fn hand_over_active(&mut self, mut arrival: Box<Arrival>) -> Box<Arrival> {
        self.room.release(std::mem::take(&mut arrival.charge));
        arrival
    }

    /// Takes back a message that was handed over and needs no answer.
    #[inline(always)]
    pub fn reuse(&mut self, arrival: Box<Arrival>) {
        let idle = &mut self.active.idle;
        if !arrival.is_on_heap() && idle.len() < idle.capacity() {
            return idle.push(arrival);
        }
        self.reuse_slowly(arrival);
    }

    #[inline(never)]
    fn reuse_slowly(&mut self, mut arrival: Box<Arrival>) {
        self.spares.give(std::mem::take(&mut arrival.bytes));
        if self.active.idle.len() < IDLE_BOXES {
            self.active.idle.push(arrival);
        }
    }
}
