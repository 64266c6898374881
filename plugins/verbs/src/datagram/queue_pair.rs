//! A datagram queue pair, with its completion queues and their channel.

use std::ptr;
use std::sync::Arc;

use laneway_plugin_api::{Code, Result};

use super::address::QueueAddress;
use super::sys::{IBV_QP_QKEY, IBV_QPT_UD};
use crate::channel::Channel;
use crate::sys::*;
use crate::{Owned, Site, modify, not_locked, random};

/// A datagram queue pair that is ready to send and to receive.
pub struct QueuePair {
    // Fields drop in this order, each before what it was made from.
    /// The library's object.
    pub object: Owned<ibv_qp>,
    /// The completion queue for sends, which makes no events.
    pub sent: Owned<ibv_cq>,
    /// The completion queue for receives.
    pub received: Owned<ibv_cq>,
    pub(super) channel: Channel,
    pub(super) site: Arc<Site>,
    pub(super) address: QueueAddress,
    /// The most bytes that a request takes inline.
    pub inline_limit: usize,
}

impl QueuePair {
    /// The most sends that are posted. Some drivers add one entry and round up to a power of two.
    pub const SEND_DEPTH: usize = 63;
    /// The most receives that are posted.
    pub const RECEIVE_DEPTH: usize = 1023;

    /// Makes one that takes `inline` bytes in a request, if the adapter allows as many.
    ///
    /// # Safety
    /// `protection` is the adapter's protection domain, or a parent domain of it that outlives the result.
    pub unsafe fn new(site: &Arc<Site>, protection: *mut ibv_pd, inline: u32) -> Result<QueuePair> {
        let adapter = &site.adapter;
        let (library, context) = (adapter.library, adapter.context.as_ptr());
        let qkey = random()? as u32 & QueueAddress::QKEY_MASK;
        // SAFETY: each object is made from live ones, and dropped before them.
        let pair = unsafe {
            let channel = Channel::new(adapter)?;
            let completions = |depth: usize, channel| {
                let queue = (library.ibv_create_cq)(context, depth as i32, ptr::null_mut(), channel, 0);
                Owned::new(queue, library.ibv_destroy_cq)
                    .map_err(|cause| not_locked(Code::Exhausted, "make a completion queue", cause))
            };
            let sent = completions(Self::SEND_DEPTH, ptr::null_mut())?;
            let received = completions(Self::RECEIVE_DEPTH, channel.as_ptr())?;
            let make = |max_inline_data| {
                let (max_send_wr, max_recv_wr) = (Self::SEND_DEPTH as u32, Self::RECEIVE_DEPTH as u32);
                let cap = ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data };
                let (send_cq, recv_cq) = (sent.as_ptr(), received.as_ptr());
                let mut wanted = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type: IBV_QPT_UD, ..Default::default() };
                Owned::new((library.ibv_create_qp)(protection, &mut wanted), library.ibv_destroy_qp)
                    .map(|object| (object, wanted.cap.max_inline_data as usize))
            };
            let (object, inline_limit) = make(inline)
                .or_else(|_| make(0))
                .map_err(|cause| not_locked(Code::Exhausted, "make a datagram queue pair", cause))?;
            let address = QueueAddress { number: (*object.as_ptr()).qp_num, qkey, port: site.address };
            QueuePair { object, sent, received, channel, site: site.clone(), address, inline_limit }
        };
        pair.start().map(|()| pair)
    }

    /// Makes a new or a reset one ready to receive and to send.
    pub(super) fn start(&self) -> Result<()> {
        self.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        self.enter(IBV_QPS_RTR, 0)?;
        self.enter(IBV_QPS_RTS, IBV_QP_SQ_PSN)
    }

    /// Empties its queues. The adapter then touches none of their buffers.
    pub(super) fn reset(&self) -> Result<()> {
        self.enter(IBV_QPS_RESET, 0)
    }

    fn enter(&self, qp_state: u32, mask: u32) -> Result<()> {
        let (pkey_index, port_num, qkey) = (self.site.pkey_index, self.site.port, self.address.qkey);
        let attributes = ibv_qp_attr { qp_state, pkey_index, port_num, qkey, ..Default::default() };
        // SAFETY: the object is live, and of this site's adapter.
        unsafe { modify(&self.site, self.object.as_ptr(), attributes, mask) }
    }
}
