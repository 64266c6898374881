//! `dc_mlx5`: dynamic connections, with one target and a few initiators for all of a worker's links.
//!
//! Devices, links and flow control are those of every RDMA transport. `docs/mlx5.md` describes the rest.

mod initiator;
mod pool;
mod target;

use std::io;
use std::sync::Arc;

use initiator::Initiator;
use laneway_mlx5::{AddressVector, Rings, SendQueue, Turn};
use laneway_plugin_api::{Code, DeviceFlags, Error, Head, Result, Setting, SettingKind, Values, export_plugin};
use laneway_verbs::sys::{IBV_WC_SUCCESS, ibv_cq};
use laneway_verbs::{
    DataPath, Domain, Introduction, Name, Path, Profile, Queues, Receive, Received, Request, Sent, Site, not_locked,
};
use pool::{Member, Pool};
use target::Target;

export_plugin!(transport "dc_mlx5": Domain<Dynamic>);

const MAX_INITIATORS: u64 = 64;

/// Estimates. A request is a block longer than on a connected queue pair, and may have to connect first; but the
/// adapter keeps nothing for each peer.
const PROFILE: Profile = Profile {
    flags: DeviceFlags(DeviceFlags::OPT_IN.0 | DeviceFlags::CONNECTIONLESS.0),
    overhead_ns: 50.0,
    extra_latency_ns: 100.0,
    per_peer_ns: 0.0,
    pages_on_demand: false,
};

struct Dynamic {
    pool: Pool,
    /// One for each link, up to the most.
    initiators: Vec<Initiator>,
    most_initiators: usize,
    links: usize,
    inline_limit: usize,
    target: Target,
    /// Last, since the queue pairs are made on it.
    rings: Rings,
}

struct Queue {
    member: Member,
    vector: AddressVector,
}

fn not_made(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput => {
            Code::Unsupported.because(format!("the adapter refuses dynamic connections ({cause}); use rc_mlx5"))
        }
        _ => not_locked(Code::Exhausted, "make a queue pair", cause),
    }
}

impl Dynamic {
    /// The ring for one signalled post of a link that has room. Every post is signalled, since only completions tell
    /// when an initiator is free.
    #[inline(always)]
    fn claim(&mut self, member: &mut Member, is_wanted: bool) -> io::Result<(&mut SendQueue, &mut Turn)> {
        let initiator = &mut self.initiators[self.pool.post(member, is_wanted).ok_or(io::ErrorKind::WouldBlock)?];
        if !initiator.is_ready {
            initiator.start(&self.rings.queues().site).map_err(io::Error::other)?;
        }
        Ok((&mut initiator.ring, &mut self.rings.turn))
    }

    /// What the port is to hear of a completion, if anything.
    #[inline]
    fn settle(&mut self, number: u32, status: u32) -> Option<Sent> {
        let initiator = self.initiators.iter().position(|initiator| initiator.ring.number() == number)?;
        let name = if status == IBV_WC_SUCCESS {
            self.pool.complete(initiator)
        } else {
            self.initiators[initiator].reset(&mut self.rings);
            self.pool.vacate(initiator)
        };
        Some(Sent { name: name?, status })
    }
}

impl DataPath for Dynamic {
    type Queue = Queue;
    /// The most initiators.
    type Options = usize;

    const IS_CONNECTIONLESS: bool = true;

    const SETTINGS: &'static [Setting] = laneway_verbs::settings![Setting::new(
        "initiators",
        SettingKind::Count,
        "32",
        "How many peers a worker can send to at the same moment, up to 64."
    )];

    fn assess(site: &Site, settings: &Values) -> Result<Option<(Profile, usize)>> {
        match settings.number("initiators") {
            _ if !laneway_mlx5::drives(site) => Ok(None),
            initiators @ 1..=MAX_INITIATORS => Ok(Some((PROFILE, initiators as usize))),
            other => {
                let why = format!("the setting initiators cannot be {other}; expected 1 to {MAX_INITIATORS}");
                Err(Code::Invalid.because(why))
            }
        }
    }

    fn make_queues(site: &Arc<Site>) -> Result<Queues> {
        laneway_mlx5::make_queues(site)
    }

    fn open(queues: &Arc<Queues>, &most_initiators: &usize) -> Result<Dynamic> {
        // SAFETY: the site was assessed, and the port leaves its queues to the data path.
        let rings = unsafe { Rings::open(queues) }?;
        let target = Target::open(&rings)?;
        let first = Initiator::open(&rings)?;
        let (inline_limit, initiators) = (first.inline_limit, vec![first]);
        Ok(Dynamic { pool: Pool::new(1), initiators, most_initiators, links: 0, inline_limit, target, rings })
    }

    fn open_queue(&mut self, name: Name) -> Result<(Queue, Introduction)> {
        self.links += 1;
        if self.initiators.len() < self.links.min(self.most_initiators) {
            match Initiator::open(&self.rings) {
                Ok(initiator) => {
                    self.initiators.push(initiator);
                    self.pool.grow();
                }
                // The links share those that there are.
                Err(_) => self.most_initiators = self.initiators.len(),
            }
        }
        Ok((Queue { member: Member::new(name), vector: AddressVector::default() }, self.target.introduction()))
    }

    fn connect(&mut self, queue: &mut Queue, path: &Path, peer: &Introduction) -> Result<()> {
        queue.vector = target::vector_to(&self.rings.queues().site, path, peer)?;
        Ok(())
    }

    fn abort(&mut self, queue: &mut Queue) {
        if let Some(initiator) = self.pool.leave(&queue.member) {
            self.initiators[initiator].reset(&mut self.rings);
        }
    }

    fn close_queue(&mut self, mut queue: Queue) {
        self.abort(&mut queue);
        self.links -= 1;
    }

    #[inline(always)]
    fn has_room(&mut self, queue: &mut Queue, _requests: usize) -> bool {
        // An initiator's ring holds all that one link may have outstanding.
        self.pool.admits(&mut queue.member)
    }

    #[inline]
    fn inline_limit(&self, _: &Queue) -> usize {
        self.inline_limit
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
        let (ring, turn) = self.claim(&mut queue.member, is_signalled)?;
        // SAFETY: the port keeps to the ring's depth and to the inline limit.
        unsafe { ring.send_inline(turn, Some(&queue.vector), to, head, data, true) };
        Ok(())
    }

    unsafe fn post(&mut self, queue: &mut Queue, chain: &[Request]) -> io::Result<()> {
        let (ring, turn) = self.claim(&mut queue.member, true)?;
        // SAFETY: the port keeps to the ring's depth, and vouches for the memory.
        unsafe { ring.post(turn, Some(&queue.vector), chain) };
        Ok(())
    }

    #[inline]
    unsafe fn post_receives(&mut self, buffers: &[Receive]) -> io::Result<()> {
        // SAFETY: the port vouches for the buffers.
        unsafe { self.rings.post_receives(buffers) }
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.rings.is_idle() && !self.pool.has_grace
    }

    #[inline(always)]
    fn poll_sent(&mut self, mut most: usize, mut each: impl FnMut(Sent)) {
        self.pool.tick();
        while most > 0
            && let Some((number, status)) = self.rings.sent.take(|entry| (entry.number(), entry.status()))
        {
            if let Some(sent) = self.settle(number, status) {
                each(sent);
                most -= 1;
            }
        }
    }

    #[inline(always)]
    fn poll_received(&mut self, most: usize, each: impl FnMut(Received)) {
        self.rings.poll_received(most, each);
    }

    fn arm(&mut self) -> bool {
        !self.pool.is_expectant() && self.rings.arm()
    }

    fn woken(&mut self, queue: *mut ibv_cq) {
        self.rings.woken(queue);
    }
}
