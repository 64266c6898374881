//! One worker's state on one port of an adapter.
//!
//! `lifecycle` starts and ends links, and `greetings` sets them up; `frames`, `bundling` and `remote` post to them;
//! `completions` and `arrivals` hear back from the adapter; and `upkeep` does what is due without a call: notices,
//! probes and deadlines.

mod arrivals;
mod bundling;
mod completions;
mod frames;
mod greetings;
mod landing;
mod lifecycle;
mod link;
mod remote;
mod stock;
mod transport;
mod upkeep;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use laneway_plugin_api::{self as plugin, Armed, Code, Error, Events, Head, LinkId, Result};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::device::Condition;
use crate::pool::{Pinned, Pool};
use crate::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE};
use crate::{DataPath, Queues};
use arrivals::Arrivals;
use completions::Tally;
use greetings::Step;
use lifecycle::Presence;
use link::Links;
use stock::Stock;

const HEAD: usize = size_of::<Head>();
/// A buffer takes 8 KiB and the headers that go with them. An odd number of cache lines spreads buffers over the cache.
const BUFFER: usize = 8192 + 64;
/// The most data in a frame.
pub(crate) const MAX_FRAME: usize = BUFFER - HEAD;

/// How many frames or bundles a link may send before the receiver grants more, and how many that grants at a time.
const WINDOW: u32 = 192;
const GRANT: u32 = 64;
/// The most receive completions that a poll takes, and the fewest buffers that are worth giving back.
const RECEIVE_BATCH: usize = 32;
const REFILL: usize = 16;
/// The receive buffers that each link adds, up to the queue's depth: its window, those that the port holds, and
/// some for notices. With more senders than that, the adapters' "not ready" answers are the flow control.
const RECEIVES_PER_LINK: usize = WINDOW as usize + RECEIVE_BATCH + REFILL + 16;

/// What the descriptors in a port's epoll set are called.
const COMPLETIONS: u64 = 0;
const ADAPTER_EVENTS: u64 = 1;

/// A transport's port, over any [`DataPath`].
pub struct Port<P: DataPath> {
    // Fields drop in this order, so the adapter has let go of the buffers before they are freed.
    links: Links<P::Queue>,
    path: P,
    queues: Arc<Queues>,
    arrivals: Arrivals,
    stock: Stock,
    presence: Presence,
    /// Takes the bytes that are read from GPU memory, here or at a peer, only to push writes ahead of them.
    sink: Pinned,

    /// The send buffer that `reserve` lends.
    reserved: Option<u32>,
    /// The links that were sent on since the last poll, if the data path bundles.
    bursting: Vec<LinkId>,
    news: VecDeque<(LinkId, News)>,
    tally: Tally,
    /// The last poll left the send completions for this one.
    sends_go_first: bool,
    condition: Condition,
    /// Why the port's queues are of no more use.
    ruin: Option<Error>,
    /// When the links end, unless the port has come back up by then.
    end_of_patience: Option<Instant>,
    /// The steps of set-up that wait for the port to come back up.
    delayed: BTreeMap<LinkId, Step>,
    /// Counts the thorough polls without a link, and wraps round.
    idle_polls: u8,
    next_probe: Instant,
    next_look_at_events: Instant,
    address: Vec<u8>,
    epoll: OwnedFd,
}

/// An event that arose outside a poll.
enum News {
    Setup(Vec<u8>),
    Up,
    /// That many held frames have left.
    Sent(u64),
}

impl<P: DataPath> Port<P> {
    pub(crate) fn open(site: &Arc<crate::Site>, options: &P::Options) -> Result<Port<P>> {
        let adapter = &site.adapter;
        let arrivals = Arrivals::new(Pool::new(adapter, BUFFER, RECEIVES_PER_LINK, Queues::RECEIVE_DEPTH)?);
        let (stock, presence) = (Stock::new(adapter)?, Presence::new(adapter)?);
        let queues = Arc::new(P::make_queues(site)?);
        let watch = || -> rustix::io::Result<OwnedFd> {
            let epoll = epoll::create(CreateFlags::CLOEXEC)?;
            epoll::add(&epoll, &queues.channel, EventData::new_u64(COMPLETIONS), EventFlags::IN)?;
            epoll::add(&epoll, adapter.events(), EventData::new_u64(ADAPTER_EVENTS), EventFlags::IN)?;
            Ok(epoll)
        };
        let mut port = Port {
            epoll: watch().map_err(|cause| Code::Exhausted.while_doing("make a descriptor to sleep on", cause))?,
            links: Links::new(),
            path: P::open(&queues, options)?,
            queues,
            arrivals,
            stock,
            presence,
            sink: Pinned::new(adapter, 1, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)?,
            reserved: None,
            bursting: Vec::new(),
            news: VecDeque::new(),
            tally: Tally::default(),
            sends_go_first: false,
            condition: adapter.health.of(site.port),
            ruin: None,
            end_of_patience: None,
            delayed: BTreeMap::new(),
            idle_polls: 0,
            next_probe: Instant::now(),
            next_look_at_events: Instant::now(),
            address: site.address.to_bytes(),
        };
        port.arrivals.refill(&mut port.path).map(|()| port)
    }

    /// Whether a poll has more to do than to take completions.
    #[inline(always)]
    fn is_behind(&self) -> bool {
        self.links.needs_care || self.arrivals.buffers.free.len() >= REFILL
    }

    /// Whether a thorough poll reads the clock. With no links only a few do, to learn when an outage begins.
    fn minds_clock(&mut self) -> bool {
        if !self.links.is_empty() {
            return true;
        }
        self.idle_polls = self.idle_polls.wrapping_add(1);
        self.idle_polls == 0
    }

    fn tell(&mut self, id: LinkId, news: News) {
        self.news.push_back((id, news));
        self.links.needs_care = true;
    }
}

impl<P: DataPath> plugin::Port for Port<P> {
    #[inline]
    fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        if self.is_behind() {
            self.catch_up(events);
        }
        self.take_completions(events);
        if thorough && self.minds_clock() {
            self.keep_time(events);
        }
    }

    #[inline(always)]
    fn try_poll(&mut self, _: &mut Events<'_>) -> bool {
        !P::BUNDLES && self.path.is_idle() && !self.is_behind()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn arm(&mut self) -> Armed {
        self.prepare_to_sleep()
    }
}

impl<P: DataPath> Drop for Port<P> {
    fn drop(&mut self) {
        if self.queues.sent.is_ours() {
            self.leave();
        }
    }
}
