//! What links draw on to post: room in the completion queue, send buffers, and cells.
//!
//! A peer that does not poll can hold a link's requests for ever. So a link gets more of a kind only while it holds
//! less than is left, and unsignalled requests, which nothing retires on an idle link, never take the last half.

use std::sync::Arc;

use laneway_plugin_api::{Result, Token};

use super::BUFFER;
use super::link::Link;
use crate::pool::Pool;
use crate::{Adapter, Queues, SEND_DEPTH};

/// How many unsignalled sends may follow a signalled one.
const RUN: u32 = 63;
/// What users' requests may take of a send queue. The rest is for notices and probes.
const USER_DEPTH: usize = SEND_DEPTH - 8;
const BUFFERS_PER_LINK: usize = 64;
const MAX_BUFFERS: usize = 2048;
/// A cell holds a notice, an atomic's result or a probe's.
const CELL: usize = 8;

/// A signalled request.
pub(super) struct Awaited {
    /// How many requests its completion retires.
    requests: u32,
    pub holds: Hold,
    pub then: Then,
}

#[derive(Clone, Copy)]
pub(super) enum Hold {
    Nothing,
    Buffer(u32),
    Cell(u32),
}

/// What follows a request's success.
#[derive(Clone, Copy)]
pub(super) enum Then {
    Nothing,
    /// The operation is complete, with the cell's value if there is one.
    Complete(Token),
    /// The next request will complete the operation.
    AwaitProof(Token),
    /// A get's data is on its way to GPU memory, so its landing is due.
    Land(Token),
    /// The cell says whether the peer still has the link. If so, a flush or a get is complete.
    CheckPresence(Option<Token>),
    /// The cell says whether the link's swap has taken.
    CheckSwap,
    /// The goodbye has arrived.
    Part,
}

pub(super) struct Stock {
    /// How many more requests may be outstanding.
    room: usize,
    pub buffers: Pool,
    pub cells: Pool,
}

impl Stock {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Stock> {
        Ok(Stock {
            room: Queues::SEND_DEPTH,
            buffers: Pool::new(adapter, BUFFER, BUFFERS_PER_LINK, MAX_BUFFERS)?,
            cells: Pool::new(adapter, CELL, Queues::SEND_DEPTH, Queues::SEND_DEPTH)?,
        })
    }

    /// Whether a link may post that many of its user's requests.
    #[inline]
    pub fn admits<Q>(&self, link: &Link<Q>, requests: usize) -> bool {
        link.outstanding + requests <= USER_DEPTH.min(self.room)
    }

    /// Whether a link may post one of the port's own.
    pub fn admits_chore<Q>(&self, link: &Link<Q>) -> bool {
        link.outstanding < SEND_DEPTH && self.room > 0
    }

    /// Whether a link may take a send buffer.
    #[inline]
    pub fn spares_buffer<Q>(&mut self, link: &Link<Q>) -> bool {
        let is_short = self.buffers.free.len() < link.buffers && self.buffers.len() > BUFFERS_PER_LINK;
        link.buffers < BUFFERS_PER_LINK && (!is_short || self.buffers.grow())
    }

    /// Notes a chain of `requests` whose last is signalled.
    #[inline]
    pub fn charge<Q>(&mut self, link: &mut Link<Q>, requests: usize, holds: Hold, then: Then) {
        let unsignalled = std::mem::replace(&mut link.last_allowance, link.allowance) - link.allowance;
        link.awaited.push_back(Awaited { requests: unsignalled + requests as u32, holds, then });
        link.outstanding += requests;
        link.buffers += usize::from(matches!(holds, Hold::Buffer(_)));
        self.room -= requests;
    }

    /// Keeps room for a request that was admitted, and is posted later.
    pub fn set_aside<Q>(&mut self, link: &mut Link<Q>) {
        link.outstanding += 1;
        self.room -= 1;
    }

    /// Undoes [`Stock::set_aside`], just before the request is charged.
    pub fn put_back<Q>(&mut self, link: &mut Link<Q>) {
        link.outstanding -= 1;
        self.room += 1;
    }

    /// Gives a link that has none an allowance, straight after a signalled request.
    #[inline]
    pub fn allow<Q>(&mut self, link: &mut Link<Q>) {
        if link.allowance == 0 && self.room > Queues::SEND_DEPTH / 2 {
            let sends = RUN.min(link.credits).min(USER_DEPTH.saturating_sub(link.outstanding) as u32);
            (link.allowance, link.last_allowance) = (sends, sends);
            link.credits -= sends;
            link.outstanding += sends as usize;
            self.room -= sends as usize;
        }
    }

    /// Retires a link's oldest signalled request. Returns what follows, and its cell's value or zero.
    #[inline]
    pub fn retire<Q>(&mut self, link: &mut Link<Q>) -> Option<(Then, u64)> {
        let Awaited { requests, holds, then } = link.awaited.pop_front()?;
        link.outstanding -= requests as usize;
        self.room += requests as usize;
        let mut value = [0; CELL];
        match holds {
            Hold::Nothing => {}
            Hold::Buffer(buffer) => {
                link.buffers -= 1;
                self.buffers.free.push(buffer);
            }
            Hold::Cell(cell) => {
                // SAFETY: the cell's request has ended.
                value.copy_from_slice(unsafe { self.cells.bytes(cell) });
                self.cells.free.push(cell);
            }
        }
        Some((then, u64::from_ne_bytes(value)))
    }

    /// Takes back all that a link holds, once its queue is closed.
    pub fn reclaim<Q>(&mut self, link: &mut Link<Q>) {
        while self.retire(link).is_some() {}
        self.buffers.free.extend(link.burst.bundle.take().map(|bundle| bundle.buffer));
        self.room += std::mem::take(&mut link.outstanding);
    }
}
