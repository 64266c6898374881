//! `rc_mlx5`: a reliably connected queue pair for each link, whose rings are written directly.
//!
//! Devices, links and flow control are those of every RDMA transport. `docs/mlx5.md` describes the rest.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use laneway_mlx5::{Rings, Role, SHORT_DATA, SendQueue};
use laneway_plugin_api::{Code, DeviceFlags, Head, Result, Setting, Values, export_plugin};
use laneway_verbs::sys::ibv_cq;
use laneway_verbs::{
    DataPath, Domain, Introduction, Name, Path, Profile, QueuePair, Queues, Receive, Received, Request, Sent, Site,
    not_locked,
};

export_plugin!(transport "rc_mlx5": Domain<Connected>);

/// Writing a request and flushing it to the adapter. An estimate.
const OVERHEAD_NS: f64 = 40.0;

struct Connected {
    rings: Rings,
    /// Each link, by its queue pair's number.
    names: BTreeMap<u32, Name>,
}

struct Queue {
    ring: SendQueue,
    pair: QueuePair,
}

impl DataPath for Connected {
    type Queue = Queue;
    type Options = ();

    const SETTINGS: &'static [Setting] = laneway_verbs::settings!();

    fn assess(site: &Site, _: &Values) -> Result<Option<(Profile, ())>> {
        let profile = Profile { flags: DeviceFlags::OPT_IN, ..Profile::connected(site, OVERHEAD_NS) };
        Ok(laneway_mlx5::drives(site).then_some((profile, ())))
    }

    fn make_queues(site: &Arc<Site>) -> Result<Queues> {
        laneway_mlx5::make_queues(site)
    }

    fn open(queues: &Arc<Queues>, (): &()) -> Result<Connected> {
        // SAFETY: the site was assessed, and the port leaves its queues to the data path.
        Ok(Connected { rings: unsafe { Rings::open(queues) }?, names: BTreeMap::new() })
    }

    fn open_queue(&mut self, name: Name) -> Result<(Queue, Introduction)> {
        let made = self.rings.make_queue_pair(Role::Connected);
        let (object, inline_limit) = made.map_err(|cause| not_locked(Code::Exhausted, "make a queue pair", cause))?;
        let pair = QueuePair::adopt(self.rings.queues(), object, inline_limit)?;
        // SAFETY: the rings made the queue pair, which is kept beside its ring.
        let ring = unsafe { self.rings.send_queue(pair.as_ptr()) }?;
        self.names.insert(ring.number(), name);
        let introduction = pair.introduction();
        Ok((Queue { ring, pair }, introduction))
    }

    fn connect(&mut self, queue: &mut Queue, path: &Path, peer: &Introduction) -> Result<()> {
        queue.pair.connect(path, peer)
    }

    fn abort(&mut self, queue: &mut Queue) {
        queue.pair.abort();
    }

    fn is_drained(&self, queue: &Queue) -> bool {
        queue.pair.is_drained()
    }

    fn close_queue(&mut self, queue: Queue) {
        let number = queue.ring.number();
        drop(queue);
        self.names.remove(&number);
        self.rings.sent.disown(number);
    }

    #[inline]
    fn inline_limit(&self, queue: &Queue) -> usize {
        queue.pair.inline_limit()
    }

    #[inline(always)]
    fn send_inline(
        &mut self,
        queue: &mut Queue,
        to: Name,
        head: Head,
        data: &[u8],
        is_signalled: bool,
    ) -> io::Result<()> {
        // SAFETY: the port keeps to the ring's depth and to the inline limit.
        unsafe { queue.ring.send_inline(&mut self.rings.turn, None, to, head, data, is_signalled) };
        Ok(())
    }

    #[inline(always)]
    fn try_send(&mut self, queue: &mut Queue, to: Name, head: Head, data: &[u8]) -> bool {
        // Every queue pair takes a request of one block.
        data.len() <= SHORT_DATA && self.send_inline(queue, to, head, data, false).is_ok()
    }

    #[inline]
    unsafe fn post(&mut self, queue: &mut Queue, chain: &[Request]) -> io::Result<()> {
        // SAFETY: the port keeps to the ring's depth, and vouches for the memory.
        unsafe { queue.ring.post(&mut self.rings.turn, None, chain) };
        Ok(())
    }

    #[inline]
    unsafe fn post_receives(&mut self, buffers: &[Receive]) -> io::Result<()> {
        // SAFETY: the port vouches for the buffers.
        unsafe { self.rings.post_receives(buffers) }
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.rings.is_idle()
    }

    #[inline(always)]
    fn poll_sent(&mut self, mut most: usize, mut each: impl FnMut(Sent)) {
        while most > 0
            && let Some((number, status)) = self.rings.sent.take(|entry| (entry.number(), entry.status()))
        {
            if let Some(&name) = self.names.get(&number) {
                each(Sent { name, status });
                most -= 1;
            }
        }
    }

    #[inline(always)]
    fn poll_received(&mut self, most: usize, each: impl FnMut(Received)) {
        self.rings.poll_received(most, each);
    }

    fn arm(&mut self) -> bool {
        self.rings.arm()
    }

    fn woken(&mut self, queue: *mut ibv_cq) {
        self.rings.woken(queue);
    }
}
