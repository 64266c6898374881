//! The two-sided ways to move messages: tags, streams and active messages.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use laneway::{KeptMessage, Raw, Request};

use super::loops::{Driver, Exchange};
use super::memory::Slots;

pub const DATA_TAG: u64 = 0xda7a;
const HANDLER: u32 = 1;

/// What every way needs.
#[derive(Clone, Copy)]
pub struct Ends<'w> {
    pub driver: Driver<'w>,
    pub outgoing: Slots,
    pub incoming: Slots,
}

pub struct Tagged<'w>(pub Ends<'w>);

impl<'w> Exchange<'w> for Tagged<'w> {
    type Posted = Request<'w, Raw>;

    #[inline(always)]
    fn send(&mut self, message: u64) -> Request<'w, Raw> {
        self.0.driver.peer.send(DATA_TAG, self.0.outgoing.raw(message))
    }

    #[inline(always)]
    fn post(&mut self, message: u64) -> Self::Posted {
        self.0.driver.worker.receive(DATA_TAG, self.0.incoming.raw(message))
    }

    #[inline(always)]
    fn complete(&mut self, _: u64, posted: Self::Posted) -> Result<()> {
        self.0.driver.finish_receive(posted, self.0.incoming.size)
    }
}

/// Tagged messages that are read as they arrive.
pub struct Reading<'w>(pub Tagged<'w>);

impl<'w> Exchange<'w> for Reading<'w> {
    type Posted = Request<'w, Raw>;

    #[inline(always)]
    fn send(&mut self, message: u64) -> Request<'w, Raw> {
        self.0.send(message)
    }

    #[inline(always)]
    fn post(&mut self, message: u64) -> Self::Posted {
        self.0.post(message)
    }

    #[inline(always)]
    fn complete(&mut self, message: u64, posted: Self::Posted) -> Result<()> {
        self.0.complete(message, posted)?;
        std::hint::black_box(self.0.0.incoming.sum(message));
        Ok(())
    }
}

pub struct Stream<'w>(pub Ends<'w>);

impl<'w> Exchange<'w> for Stream<'w> {
    type Posted = Request<'w, Raw>;

    #[inline(always)]
    fn send(&mut self, message: u64) -> Request<'w, Raw> {
        self.0.driver.peer.write(self.0.outgoing.raw(message))
    }

    #[inline(always)]
    fn post(&mut self, message: u64) -> Self::Posted {
        self.0.driver.peer.read_exact(self.0.incoming.raw(message))
    }

    #[inline(always)]
    fn complete(&mut self, _: u64, posted: Self::Posted) -> Result<()> {
        self.0.driver.finish_receive(posted, self.0.incoming.size)
    }
}

/// What the handler leaves for the loop. One thread runs both, so the counters need no read-modify-write.
#[derive(Default)]
struct Inbox {
    /// Messages that the handler was given whole, and has dropped.
    consumed: AtomicU64,
    arrived: AtomicU64,
    /// The others, by number.
    kept: Mutex<VecDeque<(u64, KeptMessage)>>,
}

/// The handler only counts a payload that comes with its message. It keeps one that waits at the sender or is to be
/// verified, for the loop to receive.
pub struct Active<'w> {
    ends: Ends<'w>,
    window: usize,
    inbox: Arc<Inbox>,
    fetching: VecDeque<Request<'w, Raw>>,
    fetched: u64,
}

impl<'w> Active<'w> {
    pub fn new(ends: Ends<'w>, window: usize, first_verified: u64) -> Active<'w> {
        let inbox = Arc::new(Inbox::default());
        let (shared, size) = (inbox.clone(), ends.incoming.size);
        ends.driver.worker.set_handler(HANDLER, move |_, message| {
            let number = shared.arrived.load(Relaxed);
            shared.arrived.store(number + 1, Relaxed);
            if number < first_verified && message.payload().is_some_and(|payload| payload.len() == size) {
                shared.consumed.store(shared.consumed.load(Relaxed) + 1, Relaxed);
            } else {
                shared.kept.lock().unwrap_or_else(PoisonError::into_inner).push_back((number, message.keep()));
            }
        });
        Active { ends, window, inbox, fetching: VecDeque::with_capacity(window), fetched: 0 }
    }

    /// Starts to receive what was kept, as far as the window allows, and finishes the oldest.
    fn fetch(&mut self) -> Result<()> {
        let Ends { driver, incoming, .. } = self.ends;
        let mut kept = self.inbox.kept.lock().unwrap_or_else(PoisonError::into_inner);
        while self.fetching.len() < self.window
            && let Some((number, message)) = kept.pop_front()
        {
            self.fetching.push_back(message.resume(driver.worker)?.receive(incoming.raw(number)));
        }
        drop(kept);
        self.fetched += 1;
        self.fetching.pop_front().map_or(Ok(()), |oldest| driver.finish_receive(oldest, incoming.size))
    }
}

impl<'w> Exchange<'w> for Active<'w> {
    type Posted = ();

    #[inline(always)]
    fn send(&mut self, message: u64) -> Request<'w, Raw> {
        self.ends.driver.peer.send_active(HANDLER, &[], self.ends.outgoing.raw(message))
    }

    #[inline(always)]
    fn post(&mut self, _: u64) {}

    #[inline(always)]
    fn complete(&mut self, message: u64, (): ()) -> Result<()> {
        while self.inbox.arrived.load(Relaxed) <= message {
            self.ends.driver.step()?;
        }
        if self.inbox.consumed.load(Relaxed) + self.fetched > message { Ok(()) } else { self.fetch() }
    }
}
