//! The queues that all of a port's links share.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use laneway_plugin_api::{Code, Result};

use crate::channel::Channel;
use crate::memory::not_locked;
use crate::sys::*;
use crate::{Owned, Site};

/// A port's shared receive queue and its two completion queues.
pub struct Queues {
    /// The shared receive queue, whose entries have one buffer each.
    pub receives: Owned<ibv_srq>,
    /// The completion queue for sends.
    pub sent: Owned<ibv_cq>,
    /// The completion queue for receives.
    pub received: Owned<ibv_cq>,
    pub(crate) channel: Channel,
    /// The most that is worth asking a queue pair to take inline.
    pub(crate) most_inline: AtomicU32,
    /// The port of an adapter that they are on.
    pub site: Arc<Site>,
}

impl Queues {
    /// The most buffers in the shared receive queue. Drivers add one entry and round up to a power of two.
    pub const RECEIVE_DEPTH: usize = 2047;
    /// The most requests that all links together have outstanding: a failure gives each a completion.
    pub const SEND_DEPTH: usize = 4095;

    pub(crate) fn open(site: &Arc<Site>) -> Result<Queues> {
        // SAFETY: null is always allowed.
        unsafe { Queues::with_received(site, |_| ptr::null_mut()) }
    }

    /// Opens them with a completion queue for receives that `make` makes in a vendor's own way.
    ///
    /// # Safety
    /// `make` gives a new completion queue of the site's adapter as it is asked for, or null for an ordinary one.
    pub unsafe fn with_received(
        site: &Arc<Site>,
        make: impl FnOnce(&mut ibv_cq_init_attr_ex) -> *mut ibv_cq,
    ) -> Result<Queues> {
        let adapter = &site.adapter;
        let (library, context) = (adapter.library, adapter.context.as_ptr());
        let attr = ibv_srq_attr { max_wr: Queues::RECEIVE_DEPTH as u32, max_sge: 1, srq_limit: 0 };
        let mut wanted = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: each object is made from live ones, and dropped before them.
        let queues = unsafe {
            let channel = Channel::new(adapter)?;
            let completions = |depth: usize| {
                let queue = (library.ibv_create_cq)(context, depth as i32, ptr::null_mut(), channel.as_ptr(), 0);
                Owned::new(queue, library.ibv_destroy_cq)
                    .map_err(|cause| not_locked(Code::Exhausted, "make a completion queue", cause))
            };
            let (sent, cqe) = (completions(Queues::SEND_DEPTH)?, Queues::RECEIVE_DEPTH as u32);
            let own = make(&mut ibv_cq_init_attr_ex { cqe, channel: channel.as_ptr(), ..Default::default() });
            let received = Owned::new(own, library.ibv_destroy_cq).or_else(|_| completions(Queues::RECEIVE_DEPTH))?;
            let receives =
                Owned::new((library.ibv_create_srq)(adapter.protection.as_ptr(), &mut wanted), library.ibv_destroy_srq)
                    .map_err(|cause| not_locked(Code::Exhausted, "make a shared receive queue", cause))?;
            Queues { receives, sent, received, channel, most_inline: u32::MAX.into(), site: site.clone() }
        };
        Ok(queues)
    }
}
