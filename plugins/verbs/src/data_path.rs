//! What differs between the RDMA transports: how requests reach the adapter, and how completions come back.

use std::io;
use std::sync::Arc;

use laneway_plugin_api::{DeviceFlags, Head, Result, Setting, Values};

use crate::sys::{ibv_cq, ibv_sge};
use crate::{Name, Path, Queues, Site};

/// The most requests that a link has outstanding. A send queue must hold that many of the longest kind.
pub const SEND_DEPTH: usize = 128;
/// The most requests in one chain.
pub const MAX_CHAIN: usize = 16;

/// What the two ends of a link tell each other's data path, such as a queue pair's number.
pub type Introduction = [u8; 16];

/// One port's way to its adapter. [`Port`](crate::Port) does everything else, and calls this with static dispatch.
///
/// The port closes each link's queue before it drops the data path.
pub trait DataPath: Sized + Send + 'static {
    /// One link's state.
    type Queue: Send;
    /// What [`DataPath::assess`] learns for [`DataPath::open`].
    type Options: Send + Sync;

    /// Whether a peer's requests still succeed once this end's queue has stopped.
    const IS_CONNECTIONLESS: bool = false;

    /// Whether a request costs so much that the short frames of a long burst should wait to share one. Such a data
    /// path must always [have room](DataPath::has_room).
    const BUNDLES: bool = false;

    /// The plugin's settings: [`settings!`](crate::settings), with any of its own.
    const SETTINGS: &'static [Setting];

    /// Says whether it can drive this port of an adapter, and how well, or `None` if the adapter is not its kind.
    /// An error lists the device as unusable.
    fn assess(site: &Site, settings: &Values) -> Result<Option<(Profile, Self::Options)>>;

    /// Makes a port's queues, on a site that has been assessed.
    fn make_queues(site: &Arc<Site>) -> Result<Queues> {
        Queues::open(site)
    }

    /// Opens a worker's data path on the port's empty queues.
    fn open(queues: &Arc<Queues>, options: &Self::Options) -> Result<Self>;

    /// Starts a link's state. Its send completions will carry `name`.
    fn open_queue(&mut self, name: Name) -> Result<(Self::Queue, Introduction)>;

    /// Makes a queue ready to send to, and receive from, the peer's.
    fn connect(&mut self, queue: &mut Self::Queue, path: &Path, peer: &Introduction) -> Result<()>;

    /// Stops a queue, connected or not. Nothing more is posted, and its requests need not be reported.
    fn abort(&mut self, queue: &mut Self::Queue);

    /// Whether an aborted queue has completed every receive that it took from the shared queue.
    fn is_drained(&self, _queue: &Self::Queue) -> bool {
        true
    }

    /// Ends an aborted queue, after which the adapter must not touch the memory of its requests. Unless the port is
    /// closing, it [is drained](DataPath::is_drained) or has had its time, and both completion queues were read since.
    fn close_queue(&mut self, queue: Self::Queue) {
        drop(queue);
    }

    /// Whether that many requests can be posted now. The port keeps to [`SEND_DEPTH`] by itself, so this is only for
    /// a data path that has other limits.
    ///
    /// A yes holds until the next poll or a call on another queue, and may go unused. After a no, the port asks again
    /// after later polls; it sleeps meanwhile only if [`DataPath::arm`] lets it.
    #[inline(always)]
    fn has_room(&mut self, _queue: &mut Self::Queue, _requests: usize) -> bool {
        true
    }

    /// The most bytes that [`DataPath::send_inline`] takes, counting the head's 16.
    fn inline_limit(&self, queue: &Self::Queue) -> usize;

    /// Copies `head` and `data` into a send with an immediate, and rings the doorbell. This is the fast path.
    fn send_inline(
        &mut self,
        queue: &mut Self::Queue,
        to: Name,
        head: Head,
        data: &[u8],
        is_signalled: bool,
    ) -> io::Result<()>;

    /// As an unsignalled [`DataPath::send_inline`], if that takes no call and cannot fail.
    /// Says whether it has sent. A data path that bundles leaves this out.
    #[inline(always)]
    fn try_send(&mut self, _queue: &mut Self::Queue, _to: Name, _head: Head, _data: &[u8]) -> bool {
        false
    }

    /// Posts 1 to [`MAX_CHAIN`] requests, of which only the last is signalled, and rings the doorbell once.
    ///
    /// # Safety
    /// Their local memory stays valid and registered until the last has completed, or the queue is closed.
    unsafe fn post(&mut self, queue: &mut Self::Queue, chain: &[Request]) -> io::Result<()>;

    /// Gives the shared receive queue more buffers. It never holds more than [`Queues::RECEIVE_DEPTH`].
    ///
    /// # Safety
    /// Their memory stays valid and registered until they are reported, or the shared receive queue has ended.
    unsafe fn post_receives(&mut self, buffers: &[Receive]) -> io::Result<()>;

    /// Whether polling either completion queue would do nothing, if that can be told with no call.
    #[inline(always)]
    fn is_idle(&self) -> bool {
        false
    }

    /// Reports at most `most` send completions, and fewer only if there are no more.
    ///
    /// A success is reported for each request that was posted as signalled and for no other, in each link's order.
    /// A failure is reported for any request, and nothing more is posted on its link. The port ignores the names of
    /// links that have ended. It calls this in at least every other poll, unless it [is idle](DataPath::is_idle).
    fn poll_sent(&mut self, most: usize, each: impl FnMut(Sent));

    /// Reports at most `most` receive completions, and fewer only if there are no more. Their data is in place.
    fn poll_received(&mut self, most: usize, each: impl FnMut(Received));

    /// Asks both completion queues for an event at their next completion. False means that one is waiting already,
    /// or that a queue which had no room may have some now.
    fn arm(&mut self) -> bool;

    /// The port has taken an event of this completion queue from the channel.
    fn woken(&mut self, _queue: *mut ibv_cq) {}
}

/// How a data path's device looks to the planner.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// Flags beside those of every RDMA device.
    pub flags: DeviceFlags,
    /// CPU time for each request, in nanoseconds.
    pub overhead_ns: f64,
    /// Latency beyond that of a connected queue pair.
    pub extra_latency_ns: f64,
    /// Added latency for each peer, as queue pairs crowd each other out of the adapter's cache.
    pub per_peer_ns: f64,
    /// Whether its requests may use memory that is paged on demand.
    pub pages_on_demand: bool,
}

impl Profile {
    /// A queue pair for each link, with this overhead.
    pub fn connected(site: &Site, overhead_ns: f64) -> Profile {
        let pages_on_demand = site.adapter.pages_on_demand(site.adapter.attributes.odp_caps.per_transport_caps[0]);
        Profile { flags: DeviceFlags::default(), overhead_ns, extra_latency_ns: 0.0, per_peer_ns: 1.0, pages_on_demand }
    }
}

/// A work request.
#[derive(Clone, Copy)]
pub struct Request {
    /// What to do.
    pub action: Action,
    /// The memory here, which is never empty. An atomic's is 8 bytes, for the old value.
    pub local: ibv_sge,
}

/// What a [`Request`] does. Values are in the host's byte order.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// A send with an immediate.
    Send(Name),
    /// An RDMA write.
    Write(Remote),
    /// An RDMA read.
    Read(Remote),
    /// Adds to a word of 8 bytes.
    Add(Remote, u64),
    /// Stores to a word of 8 bytes if it holds what is expected.
    CompareSwap {
        /// The word.
        word: Remote,
        /// What it must hold.
        expected: u64,
        /// What it then gets.
        new: u64,
    },
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    /// Its address there.
    pub address: u64,
    /// Its remote key.
    pub key: u32,
}

/// A buffer for the shared receive queue.
#[derive(Clone, Copy)]
pub struct Receive {
    /// What its completion calls it: less than [`Queues::RECEIVE_DEPTH`].
    pub buffer: u32,
    /// Its memory.
    pub local: ibv_sge,
}

/// A send completion.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// The link.
    pub name: Name,
    /// An `ibv_wc_status`.
    pub status: u32,
}

/// A receive completion.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// The [`Receive::buffer`] that it used up, even if it failed.
    pub buffer: u32,
    /// An `ibv_wc_status`. Unless it is success, the other fields mean nothing.
    pub status: u32,
    /// The immediate.
    pub to: Name,
    /// How many bytes arrived.
    pub length: u32,
}
