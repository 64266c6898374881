//! Datagrams as libibverbs takes them.

use std::sync::Arc;
use std::{io, ptr};

use laneway_plugin_api::{Code, DeviceFlags, Result};

use super::sys::{PostReceive, post_receive};
use super::{Destination, Driver, QueuePair};
use crate::sys::*;
use crate::{Name, Owned, Profile, Receive, Received, Site, checked};

const INLINE: u32 = 124;
const BATCH: usize = 16;

/// The driver of `ud_verbs`.
pub struct Verbs {
    pair: QueuePair,
    calls: Calls,
    batch: [ibv_wc; BATCH],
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

impl Driver for Verbs {
    type Target = Destination;

    /// Two more copies than a connected queue pair needs, and the reliability in software. With these figures,
    /// `rc_verbs` is the cheaper one for a worker's first 1,100 peers.
    const PROFILE: Profile = Profile {
        flags: DeviceFlags(0),
        overhead_ns: 400.0,
        extra_latency_ns: 800.0,
        per_peer_ns: 0.0,
        pages_on_demand: false,
    };

    fn drives(_: &Site) -> bool {
        true
    }

    unsafe fn open(site: &Arc<Site>) -> Result<Verbs> {
        // SAFETY: the context is open.
        let calls = Calls::of(unsafe { &(*site.adapter.context.as_ptr()).ops })
            .ok_or_else(|| Code::Unsupported.because("the adapter's driver cannot post requests"))?;
        // SAFETY: the protection domain is the adapter's.
        let pair = unsafe { QueuePair::new(site, site.adapter.protection.as_ptr(), INLINE) }?;
        Ok(Verbs { pair, calls, batch: [ibv_wc::default(); BATCH] })
    }

    fn pair(&self) -> &QueuePair {
        &self.pair
    }

    unsafe fn target(destination: Destination) -> io::Result<Destination> {
        Ok(destination)
    }

    unsafe fn post_send(&mut self, to: &Destination, bytes: &[u8], mut local: ibv_sge) -> io::Result<()> {
        let send_flags = IBV_SEND_SIGNALED | if bytes.len() <= self.pair.inline_limit { IBV_SEND_INLINE } else { 0 };
        let mut request =
            ibv_send_wr { sg_list: &mut local, num_sge: 1, opcode: IBV_WR_SEND, send_flags, ..Default::default() };
        to.put_in(&mut request);
        // SAFETY: the queue pair is live, and the caller keeps the buffer and the address handle.
        checked(unsafe { (self.calls.send)(self.pair.object.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    unsafe fn post_receive(&mut self, Receive { buffer, mut local }: Receive) -> io::Result<()> {
        let mut request = ibv_recv_wr { wr_id: buffer.into(), next: ptr::null_mut(), sg_list: &mut local, num_sge: 1 };
        // SAFETY: the queue pair is live, and the caller vouches for the buffer.
        checked(unsafe { (self.calls.receive)(self.pair.object.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    fn poll_sent(&mut self, each: impl FnMut(u32)) -> bool {
        let found = self.calls.take(&self.pair.sent, &mut self.batch);
        found.iter().map(|completion| completion.status).for_each(each);
        !found.is_empty()
    }

    fn poll_received(&mut self, mut each: impl FnMut(Received)) -> bool {
        let found = self.calls.take(&self.pair.received, &mut self.batch);
        for &ibv_wc { wr_id, status, byte_len, .. } in found {
            each(Received { buffer: wr_id as u32, status, to: Name(0), length: byte_len });
        }
        !found.is_empty()
    }

    fn request_event(&mut self, _had_event: bool) -> io::Result<()> {
        // SAFETY: the queue is live.
        checked(unsafe { (self.calls.notify)(self.pair.received.as_ptr(), 0) })
    }
}
