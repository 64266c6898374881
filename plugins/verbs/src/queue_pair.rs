//! A reliable connected queue pair, from its making to its end.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use laneway_plugin_api::{Code, Result};

use crate::memory::not_locked;
use crate::owned::checked;
use crate::sys::*;
use crate::{Introduction, Owned, Path, Queues, SEND_DEPTH, Settings, Site, random};

/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBER_MASK: u32 = 0xff_ffff;
const INLINE_STEP: u32 = 16;

/// A link's queue pair, which receives through its port's shared queue.
pub struct QueuePair {
    object: Owned<ibv_qp>,
    /// The object's `qp_context`, which whoever reads the adapter's events sets.
    is_drained: Arc<AtomicBool>,
    queues: Arc<Queues>,
    inline_limit: usize,
    /// Random, so that packets meant for an earlier queue pair of this number are not taken for this one's.
    first_sequence: u32,
}

impl QueuePair {
    /// Makes a queue pair whose requests have up to `list` entries, or `inline` bytes if the adapter allows as many.
    pub fn new(queues: &Arc<Queues>, list: u32, inline: u32) -> Result<QueuePair> {
        let adapter = &queues.site.adapter;
        let (srq, send_cq, recv_cq) = (queues.receives.as_ptr(), queues.sent.as_ptr(), queues.received.as_ptr());
        let make = |max_inline_data| {
            let cap = ibv_qp_cap {
                max_send_wr: SEND_DEPTH as u32,
                max_send_sge: list,
                max_inline_data,
                ..Default::default()
            };
            let mut wanted = ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type: IBV_QPT_RC, ..Default::default() };
            // SAFETY: the queue pair keeps all that it is made from.
            let object = unsafe {
                let made = (adapter.library.ibv_create_qp)(adapter.protection.as_ptr(), &mut wanted);
                Owned::new(made, adapter.library.ibv_destroy_qp)
            };
            object.map(|object| (object, wanted.cap.max_inline_data as usize))
        };
        // No call tells how much an adapter takes inline, so ask for less and less, and keep what it took.
        let mut asked = inline.min(queues.most_inline.load(Relaxed));
        let (object, inline_limit) = loop {
            match make(asked) {
                Ok(made) => break made,
                Err(_) if asked > 0 => asked = (asked - 1) / INLINE_STEP * INLINE_STEP,
                Err(cause) => return Err(not_locked(Code::Exhausted, "make a queue pair", cause)),
            }
        };
        queues.most_inline.store(asked, Relaxed);
        QueuePair::adopt(queues, object, inline_limit)
    }

    /// Takes a queue pair that was just made on these queues, in a vendor's own way.
    pub fn adopt(queues: &Arc<Queues>, object: Owned<ibv_qp>, inline_limit: usize) -> Result<QueuePair> {
        let (site, first_sequence) = (&queues.site, random()? as u32 & NUMBER_MASK);
        let is_drained = Arc::new(AtomicBool::new(false));
        // SAFETY: the object is live, and has no event before it leaves its first state. It is dropped before the flag.
        unsafe { (*object.as_ptr()).qp_context = Arc::as_ptr(&is_drained).cast_mut().cast() };
        let pair = QueuePair { object, is_drained, queues: queues.clone(), inline_limit, first_sequence };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: site.pkey_index,
            port_num: site.port,
            qp_access_flags: site.adapter.remote_access(),
            ..Default::default()
        };
        pair.modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS).map(|()| pair)
    }

    /// The library's object.
    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_qp {
        self.object.as_ptr()
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        // SAFETY: the object is live.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// The most bytes that one request takes inline.
    #[inline]
    pub fn inline_limit(&self) -> usize {
        self.inline_limit
    }

    /// What the peer's queue pair needs to connect to this one.
    pub fn introduction(&self) -> Introduction {
        (u128::from(self.first_sequence) << 32 | u128::from(self.number())).to_le_bytes()
    }

    /// Makes it ready to receive and to send.
    pub fn connect(&self, path: &Path, peer: &Introduction) -> Result<()> {
        let peer = u128::from_le_bytes(*peer);
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: path.vector,
            path_mtu: path.mtu,
            dest_qp_num: peer as u32 & NUMBER_MASK,
            rq_psn: (peer >> 32) as u32 & NUMBER_MASK,
            max_dest_rd_atomic: path.reads,
            min_rnr_timer: Settings::NOT_READY_TIMER,
            sq_psn: self.first_sequence,
            max_rd_atomic: path.reads,
            timeout: self.queues.site.settings.timeout(),
            retry_cnt: self.queues.site.settings.retry_count(),
            rnr_retry: Settings::NOT_READY_RETRIES,
            ..Default::default()
        };
        let whence = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(attributes, whence | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(
            ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes },
            retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    /// Stops it, and has its outstanding requests flushed.
    pub fn abort(&self) {
        // This fails only once the device has gone, which has stopped it too.
        let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0);
    }

    /// Whether the adapter has said that this has stopped, and has completed every receive that it took.
    pub fn is_drained(&self) -> bool {
        self.is_drained.load(Acquire)
    }

    /// Takes `IBV_EVENT_QP_LAST_WQE_REACHED`.
    ///
    /// # Safety
    /// `pair` is live, and has no `qp_context` unless it is the object of one of these.
    pub(crate) unsafe fn note_last_receive(pair: *mut ibv_qp) {
        // SAFETY: the caller vouches for the object, whose flag outlives it.
        if let Some(is_drained) = unsafe { (*pair).qp_context.cast::<AtomicBool>().as_ref() } {
            is_drained.store(true, Release);
        }
    }

    fn modify(&self, attributes: ibv_qp_attr, mask: u32) -> Result<()> {
        // SAFETY: the object is live.
        unsafe { modify(&self.queues.site, self.as_ptr(), attributes, mask) }
    }
}

/// Moves any kind of queue pair to the state in `attributes`, and sets those that `mask` names.
///
/// # Safety
/// `pair` is a live queue pair of the site's adapter.
pub unsafe fn modify(site: &Site, pair: *mut ibv_qp, mut attributes: ibv_qp_attr, mask: u32) -> Result<()> {
    // SAFETY: the caller vouches for the queue pair.
    let status = unsafe { (site.adapter.library.ibv_modify_qp)(pair, &mut attributes, mask | IBV_QP_STATE) };
    checked(status).map_err(|cause| match attributes.qp_state {
        IBV_QPS_RTR => Code::Unreachable.while_doing("find a path to the peer's port", cause),
        _ => Code::Failed.while_doing("set up a queue pair", cause),
    })
}
