//! Datagrams as libibverbs takes them.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use laneway_plugin_api::{Code, DeviceFlags, Level, Result, log};

use super::address::Route;
use super::protocol::WINDOW;
use super::queue_pair::{QueuePair, RECEIVE_DEPTH, SEND_DEPTH};
use super::sys::{GRH, PostReceive, post_receive};
use super::{DataPath, Driver};
use crate::pool::Pool;
use crate::sys::*;
use crate::{Owned, Profile, Site, checked};

/// Room for the longest datagram whatever the port's MTU, since one that does not fit may stop the queue pair.
const BUFFER: usize = 4096 + 64;
/// How many buffers a port starts with, and adds at a time.
const RECEIVE_CHUNK: usize = 32;
const SEND_CHUNK: usize = 8;
const INLINE: u32 = 124;
const BATCH: usize = 16;

/// The data path of `ud_verbs`.
pub struct Verbs {
    // The queue pair is dropped before the buffers and routes that it uses.
    pair: QueuePair,
    receives: Pool,
    sends: Pool,
    /// The buffer and the route of each send that has not completed, oldest first.
    sending: VecDeque<(u32, Arc<Route>)>,
    /// The buffer and the length of each datagram that was taken from the completion queue.
    arrived: VecDeque<(u32, usize)>,
    address: Vec<u8>,
    calls: Calls,
    batch: [ibv_wc; BATCH],
    health: Health,
    /// The queue for receives will make an event, or has made one that is still in the channel.
    is_armed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Sound,
    /// A request has failed, which stops the queue pair until it is restarted.
    Stopped,
    /// Every datagram is lost, so the links end by their keepalive.
    Broken,
}

#[derive(Clone, Copy)]
struct Calls {
    send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    receive: PostReceive,
    poll: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    notify: unsafe extern "C" fn(*mut ibv_cq, i32) -> i32,
}

impl Calls {
    fn of(table: &ibv_context_ops) -> Option<Calls> {
        let receive = post_receive(table)?;
        Some(Calls { send: table.post_send?, receive, poll: table.poll_cq?, notify: table.req_notify_cq? })
    }

    fn take<'a>(self, queue: &Owned<ibv_cq>, batch: &'a mut [ibv_wc; BATCH]) -> &'a [ibv_wc] {
        // SAFETY: the queue is live, and the batch has room.
        let found = unsafe { (self.poll)(queue.as_ptr(), BATCH as i32, batch.as_mut_ptr()) };
        &batch[..found.clamp(0, BATCH as i32) as usize]
    }
}

impl Verbs {
    /// Posts the receive buffers that are free.
    fn refill(&mut self) {
        while let Some(buffer) = self.receives.free.pop() {
            let mut entry = self.receives.entry(buffer);
            let mut request =
                ibv_recv_wr { wr_id: buffer.into(), next: ptr::null_mut(), sg_list: &mut entry, num_sge: 1 };
            // SAFETY: the queue pair is live, and the buffer is not touched until its completion or a reset.
            if unsafe { (self.calls.receive)(self.pair.object.as_ptr(), &mut request, &mut ptr::null_mut()) } != 0 {
                self.health = Health::Stopped;
            }
        }
    }

    fn retire_sends(&mut self) {
        for completion in self.calls.take(&self.pair.sent, &mut self.batch) {
            self.sends.free.extend(self.sending.pop_front().map(|(buffer, _)| buffer));
            if completion.status != IBV_WC_SUCCESS {
                self.health = Health::Stopped;
            }
        }
    }

    /// Whether the queue pair works. One that has stopped is restarted, which keeps its number and only loses datagrams.
    fn works(&mut self) -> bool {
        if self.health == Health::Stopped
            && let Err(why) = self.restart()
        {
            log(Level::WARN, &format!("the datagram queue pair has failed: {why}; see the kernel's log"));
            self.health = Health::Broken;
        }
        self.health == Health::Sound
    }

    #[cold]
    fn restart(&mut self) -> Result<()> {
        self.pair.reset()?;
        for queue in [&self.pair.sent, &self.pair.received] {
            while !self.calls.take(queue, &mut self.batch).is_empty() {}
        }
        self.sends.free.extend(self.sending.drain(..).map(|(buffer, _)| buffer));
        self.arrived.clear();
        self.receives.free = (0..self.receives.len() as u32).collect();
        self.pair.start()?;
        self.begin()
    }

    fn begin(&mut self) -> Result<()> {
        self.health = Health::Sound;
        self.refill();
        (self.health == Health::Sound).then_some(()).ok_or_else(|| Code::Failed.because("it takes no receive buffers"))
    }
}

impl DataPath for Verbs {
    type Route = Arc<Route>;

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn route(&mut self, address: &[u8]) -> Result<(Arc<Route>, usize)> {
        Verbs::route_from(&self.pair.site, address)
    }

    fn send(&mut self, to: &Arc<Route>, header: &[u8], body: &[u8]) -> bool {
        if self.health == Health::Sound && self.sends.free.is_empty() {
            self.retire_sends();
        }
        if !self.works() {
            return true;
        }
        let Some(buffer) = self.sends.take() else { return false };
        let length = header.len() + body.len();
        // SAFETY: the buffer was free.
        let bytes = unsafe { self.sends.bytes(buffer) };
        bytes[..header.len()].copy_from_slice(header);
        bytes[header.len()..length].copy_from_slice(body);

        let mut entry = ibv_sge { length: length as u32, ..self.sends.entry(buffer) };
        let send_flags = IBV_SEND_SIGNALED | if length <= self.pair.inline_limit { IBV_SEND_INLINE } else { 0 };
        let mut request =
            ibv_send_wr { sg_list: &mut entry, num_sge: 1, opcode: IBV_WR_SEND, send_flags, ..Default::default() };
        to.target().put_in(&mut request);
        // SAFETY: the queue pair is live, and the buffer and the route are kept until the completion or a reset.
        let status = unsafe { (self.calls.send)(self.pair.object.as_ptr(), &mut request, &mut ptr::null_mut()) };
        self.sending.push_back((buffer, to.clone()));
        if status != 0 {
            self.health = Health::Stopped;
        }
        true
    }

    fn receive(&mut self) -> Option<&[u8]> {
        let (buffer, length) = self.has_input().then(|| self.arrived.pop_front())??;
        self.receives.free.push(buffer);
        // SAFETY: the buffer's receive has completed, and only a later call posts it again.
        Some(unsafe { self.receives.bytes(buffer) }.get(GRH..length).unwrap_or_default())
    }
}

impl Driver for Verbs {
    /// Two more copies than a connected queue pair needs, and the reliability in software. With these figures,
    /// `rc_verbs` is the cheaper one for a worker's first 1,100 peers.
    const PROFILE: Profile = Profile {
        flags: DeviceFlags(0),
        overhead_ns: 400.0,
        extra_latency_ns: 800.0,
        per_peer_ns: 0.0,
        pages_on_demand: false,
    };

    fn open(site: &Arc<Site>) -> Result<Verbs> {
        // SAFETY: the context is open.
        let calls = Calls::of(unsafe { &(*site.adapter.context.as_ptr()).ops })
            .ok_or_else(|| Code::Unsupported.because("the adapter's driver cannot post requests"))?;
        let receives = Pool::new(&site.adapter, BUFFER, RECEIVE_CHUNK, RECEIVE_DEPTH)?;
        let sends = Pool::new(&site.adapter, BUFFER, SEND_CHUNK, SEND_DEPTH)?;
        let pair = QueuePair::new(site, INLINE)?;
        let mut verbs = Verbs {
            address: pair.address.to_bytes(),
            pair,
            receives,
            sends,
            sending: VecDeque::new(),
            arrived: VecDeque::new(),
            calls,
            batch: [ibv_wc::default(); BATCH],
            health: Health::Sound,
            is_armed: false,
        };
        verbs.begin().map(|()| verbs)
    }

    fn route_from(site: &Arc<Site>, address: &[u8]) -> Result<(Arc<Route>, usize)> {
        Route::new(site, address).map(|(route, mtu)| (Arc::new(route), mtu))
    }

    fn provide_for(&mut self, links: usize) {
        let wanted = (RECEIVE_CHUNK + links * WINDOW as usize).min(RECEIVE_DEPTH);
        while self.receives.len() < wanted && self.receives.grow() {}
    }

    fn has_input(&mut self) -> bool {
        if self.arrived.is_empty() && self.works() {
            self.refill();
            for completion in self.calls.take(&self.pair.received, &mut self.batch) {
                match completion.status {
                    IBV_WC_SUCCESS => self.arrived.push_back((completion.wr_id as u32, completion.byte_len as usize)),
                    _ => self.health = Health::Stopped,
                }
            }
        }
        // No event would tell a sleeper to restart the queue pair, so that is done now.
        self.works() && !self.arrived.is_empty()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.pair.channel()
    }

    fn arm(&mut self) -> bool {
        let outcome = self.pair.take_event().and_then(|had_event| {
            if had_event || !self.is_armed {
                // SAFETY: the queue is live.
                checked(unsafe { (self.calls.notify)(self.pair.received.as_ptr(), 0) })?;
            }
            Ok(())
        });
        self.is_armed = outcome.is_ok();
        self.is_armed
    }

    fn is_sending(&mut self) -> bool {
        if self.health == Health::Sound {
            self.retire_sends();
        }
        self.health == Health::Sound && !self.sending.is_empty()
    }
}
