//! The array that a poll fills.

use crate::abi::{Bytes, Event};
use crate::{Error, Head, LinkId, Result, Token};

/// Where [`Port::poll`](crate::Port::poll) reports. Check [`Events::room`] first: an event with no room is dropped.
pub struct Events<'a> {
    next: *mut Event,
    stride: usize,
    room: usize,
    /// Bytes that events point to, kept until the next poll.
    kept: &'a mut Vec<Vec<u8>>,
}

impl<'a> Events<'a> {
    /// # Safety
    /// `first` must lead `capacity` writable events, `stride` bytes apart, for `'a`.
    #[inline]
    pub(crate) unsafe fn new(first: *mut Event, stride: usize, capacity: usize, kept: &'a mut Vec<Vec<u8>>) -> Self {
        Events { next: first, stride, room: capacity, kept }
    }

    #[inline]
    pub(crate) fn next(&self) -> *mut Event {
        self.next
    }

    /// How many more events fit. A poll starts with room for at least 8.
    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    /// A frame has arrived. Frames of a link arrive once each, in order.
    ///
    /// For a frame from [`send_bulk`](crate::Transport::send_bulk), `data` is the whole prefix and any leading part of
    /// the body, and `unplaced` counts the rest. If that is not zero, the link reports no further frame until the
    /// rest has been [placed](crate::Transport::place) or dropped.
    ///
    /// # Safety
    /// `data` must stay readable, and unchanged by this process, until the next poll, whatever else is called.
    #[inline]
    pub unsafe fn frame(&mut self, link: LinkId, head: Head, data: Bytes, unplaced: u64) {
        self.push(Event { kind: Event::FRAME, status: 0, link, head, data, value: unplaced });
    }

    /// The oldest `frames` of those that were answered "pending" on this link have left.
    pub fn sent(&mut self, link: LinkId, frames: u64) {
        self.push(Event { kind: Event::SENT, link, value: frames, ..Event::NONE });
    }

    /// A pending operation has ended and will not touch its memory again. The value is an atomic's result, else 0.
    #[inline]
    pub fn completion(&mut self, token: Token, result: Result<u64>) {
        let event = Event { kind: Event::COMPLETION, head: Head(token, 0), ..Event::NONE };
        match result {
            Ok(value) => self.push(Event { value, ..event }),
            Err(error) => self.push_error(event, &error),
        }
    }

    /// A link from `connect`, `dial` or `setup` can carry frames.
    pub fn link_up(&mut self, link: LinkId) {
        self.push(Event { kind: Event::LINK_UP, link, ..Event::NONE });
    }

    /// A peer has opened a link, which can carry frames. `listener` is zero if it came by the port's own address.
    /// `peer` says where it came from: for a listener, as a socket address in text.
    pub fn accepted(&mut self, link: LinkId, listener: u64, peer: &str) {
        let data = self.keep(peer.as_bytes());
        self.push(Event { kind: Event::ACCEPTED, link, head: Head(listener, 0), data, ..Event::NONE });
    }

    /// A link has ended: its last event, reported exactly once, after every frame that had arrived.
    ///
    /// The link must be quiet: neither this process, the peer nor a device touches the memory of its pending
    /// operations again. They end with it, and need no completions.
    pub fn link_down(&mut self, link: LinkId, why: &Error) {
        self.push_error(Event { kind: Event::LINK_DOWN, link, ..Event::NONE }, why);
    }

    /// Asks the host to relay `message` to the peer's [`setup`](crate::Transport::setup) for this link.
    pub fn setup(&mut self, link: LinkId, message: &[u8]) {
        let data = self.keep(message);
        self.push(Event { kind: Event::SETUP, link, data, ..Event::NONE });
    }

    fn push_error(&mut self, event: Event, error: &Error) {
        let data = self.keep(error.text().as_bytes());
        self.push(Event { status: error.code() as i16, data, ..event });
    }

    fn keep(&mut self, bytes: &[u8]) -> Bytes {
        let copy = bytes.to_vec();
        let view = Bytes::new(&copy);
        self.kept.push(copy);
        view
    }

    #[inline]
    fn push(&mut self, event: Event) {
        if let Some(room) = self.room.checked_sub(1) {
            let place = self.next;
            (self.next, self.room) = (place.wrapping_byte_add(self.stride), room);
            // SAFETY: `new` was promised `capacity` events at this stride, and this is one of them.
            unsafe { place.write(event) };
        }
    }
}
