//! What all the links of a port share.

use std::io;
use std::sync::Arc;

use laneway_plugin_api::{Code, Result};
use laneway_verbs::sys::{
    IBV_ACCESS_REMOTE_ATOMIC, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
    IBV_QP_EX_WITH_RDMA_READ, IBV_QP_EX_WITH_RDMA_WRITE, IBV_QP_EX_WITH_SEND_WITH_IMM, IBV_QP_INIT_ATTR_PD,
    IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, IBV_QPT_DRIVER, IBV_QPT_RC, ibv_cq, ibv_qp, ibv_qp_cap, ibv_qp_init_attr_ex,
};
use laneway_verbs::{Owned, Queues, Receive, Received, SEND_DEPTH, Site};

use crate::sys::*;
use crate::{CompletionQueue, ReceiveQueue, SendQueue, ThreadDomain, Turn, bus};

/// Whether the site's adapter is an mlx5 that this machine can drive directly.
pub fn drives(site: &Site) -> bool {
    // SAFETY: an open context keeps its device.
    let is_supported =
        |library: &Library| unsafe { (library.mlx5dv_is_supported)((*site.adapter.context.as_ptr()).device) };
    bus::IS_KNOWN && Library::get().is_ok_and(is_supported)
}

/// A port's queues, whose receive completions have room for a message of 64 bytes if the library can make them so.
pub fn make_queues(site: &Arc<Site>) -> Result<Queues> {
    let mut own =
        mlx5dv_cq_init_attr { comp_mask: MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, cqe_size: 128, ..Default::default() };
    // SAFETY: the context is open, and the library gives null for another vendor's. An extended queue starts as a plain one.
    unsafe {
        Queues::with_received(site, |wanted| match Library::get() {
            Ok(library) => (library.mlx5dv_create_cq)(site.adapter.context.as_ptr(), wanted, &mut own),
            Err(_) => std::ptr::null_mut(),
        })
    }
}

/// What a queue pair is for.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// It sends to, and receives from, one peer.
    Connected,
    /// It sends to any DC target.
    Initiator,
    /// It receives from any DC initiator that has this key.
    Target(u64),
}

/// A port's receive and completion rings, and its doorbell register.
pub struct Rings {
    /// The completions of all its send queues.
    pub sent: CompletionQueue,
    /// The turn for all its send queues.
    pub turn: Turn,
    received: CompletionQueue,
    receives: ReceiveQueue,
    thread_domain: Option<ThreadDomain>,
    queues: Arc<Queues>,
}

impl Rings {
    /// Takes over a port's queues.
    ///
    /// # Safety
    /// This library [`drives`] their site, and nothing else posts to, polls or arms them.
    pub unsafe fn open(queues: &Arc<Queues>) -> Result<Rings> {
        let adapter = &queues.site.adapter;
        // SAFETY: the caller vouches for the queues, which are kept here, and keep their protection domain.
        let open = || unsafe {
            io::Result::Ok(Rings {
                sent: CompletionQueue::new(queues.sent.as_ptr())?,
                turn: Turn::default(),
                received: CompletionQueue::new(queues.received.as_ptr())?,
                receives: ReceiveQueue::new(queues.receives.as_ptr())?,
                thread_domain: ThreadDomain::if_available(adapter),
                queues: queues.clone(),
            })
        };
        open().map_err(|cause| Code::Failed.while_doing("reach the adapter's rings", cause))
    }

    /// The library's objects behind the rings.
    pub fn queues(&self) -> &Arc<Queues> {
        &self.queues
    }

    /// Makes a queue pair on these rings, and tells how many bytes it takes inline. Drop it before them.
    ///
    /// Unless it is a target, it holds [`SEND_DEPTH`] requests.
    pub fn make_queue_pair(&self, role: Role) -> io::Result<(Owned<ibv_qp>, usize)> {
        let Queues { receives, sent, received, site, .. } = &*self.queues;
        let adapter = &site.adapter;
        let mut wanted = ibv_qp_init_attr_ex {
            send_cq: sent.as_ptr(),
            recv_cq: received.as_ptr(),
            srq: receives.as_ptr(),
            qp_type: IBV_QPT_DRIVER,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: adapter.protection.as_ptr(),
            ..Default::default()
        };
        let dc = |dc_type, dct_access_key| mlx5dv_qp_init_attr {
            comp_mask: MLX5DV_QP_INIT_ATTR_MASK_DC,
            dc_init_attr: mlx5dv_dc_init_attr { dc_type, dct_access_key },
            ..Default::default()
        };
        // The limits are the most for which the library sizes a request at 256 bytes, as a BlueFlame buffer is.
        let mut own = match role {
            Role::Connected => {
                wanted = ibv_qp_init_attr_ex { qp_type: IBV_QPT_RC, ..self.for_sending(wanted, 204) };
                mlx5dv_qp_init_attr::default()
            }
            Role::Initiator => {
                wanted = ibv_qp_init_attr_ex { srq: std::ptr::null_mut(), ..self.for_sending(wanted, 156) };
                dc(MLX5DV_DCTYPE_DCI, 0)
            }
            Role::Target(key) => dc(MLX5DV_DCTYPE_DCT, key),
        };
        let create = Library::get().map_err(io::Error::other)?.mlx5dv_create_qp;
        // SAFETY: all that it is made from is live.
        let pair = unsafe {
            Owned::new(create(adapter.context.as_ptr(), &mut wanted, &mut own), adapter.library.ibv_destroy_qp)
        };
        Ok((pair?, wanted.cap.max_inline_data as usize))
    }

    fn for_sending(&self, wanted: ibv_qp_init_attr_ex, max_inline_data: u32) -> ibv_qp_init_attr_ex {
        let has_atomics = self.queues.site.adapter.remote_access() & IBV_ACCESS_REMOTE_ATOMIC != 0;
        let atomics =
            if has_atomics { IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD } else { 0 };
        ibv_qp_init_attr_ex {
            cap: ibv_qp_cap { max_send_wr: SEND_DEPTH as u32, max_send_sge: 1, max_inline_data, ..Default::default() },
            comp_mask: wanted.comp_mask | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            // Left to guess, the library would make the ring twice as long.
            send_ops_flags: IBV_QP_EX_WITH_SEND_WITH_IMM
                | IBV_QP_EX_WITH_RDMA_WRITE
                | IBV_QP_EX_WITH_RDMA_READ
                | atomics,
            pd: self.thread_domain.as_ref().map_or(wanted.pd, ThreadDomain::as_ptr),
            ..wanted
        }
    }

    /// The send ring of a queue pair, to be used with [`Rings::turn`].
    ///
    /// # Safety
    /// These rings made `pair`, not as a target, and it outlives its send queue.
    pub unsafe fn send_queue(&self, pair: *mut ibv_qp) -> Result<SendQueue> {
        // SAFETY: either all our queue pairs have the thread domain's register, or none has a private one.
        unsafe { SendQueue::new(pair, self.thread_domain.is_some()) }
            .map_err(|cause| Code::Failed.while_doing("reach a send ring", cause))
    }

    /// As [`DataPath::post_receives`](laneway_verbs::DataPath::post_receives).
    ///
    /// # Safety
    /// The same.
    #[inline]
    pub unsafe fn post_receives(&mut self, buffers: &[Receive]) -> io::Result<()> {
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.receives.post(buffers) }
    }

    /// As [`DataPath::poll_received`](laneway_verbs::DataPath::poll_received).
    #[inline(always)]
    pub fn poll_received(&mut self, most: usize, mut each: impl FnMut(Received)) {
        for _ in 0..most {
            // SAFETY: only the shared receive queue completes there.
            match self.received.take(|completion| unsafe { self.receives.complete(completion) }) {
                Some(received) => each(received),
                None => return,
            }
        }
    }

    /// As [`DataPath::is_idle`](laneway_verbs::DataPath::is_idle).
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.received.is_empty() && self.sent.is_empty()
    }

    /// As [`DataPath::arm`](laneway_verbs::DataPath::arm).
    pub fn arm(&mut self) -> bool {
        self.received.arm() && self.sent.arm()
    }

    /// As [`DataPath::woken`](laneway_verbs::DataPath::woken).
    pub fn woken(&mut self, queue: *mut ibv_cq) {
        if queue == self.queues.sent.as_ptr() { self.sent.woken() } else { self.received.woken() }
    }
}
