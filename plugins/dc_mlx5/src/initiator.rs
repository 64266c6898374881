//! A DC initiator, which sends to any target.

use laneway_mlx5::{Rings, Role, SendQueue};
use laneway_plugin_api::Result;
use laneway_verbs::sys::*;
use laneway_verbs::{Owned, Settings, Site, modify};

pub(crate) struct Initiator {
    pub(crate) ring: SendQueue,
    pub(crate) inline_limit: usize,
    /// False from a stop until the next start that succeeds.
    pub(crate) is_ready: bool,
    /// How many reads and atomics it may have under way.
    reads: u8,
    object: Owned<ibv_qp>,
}

impl Initiator {
    pub(crate) fn open(rings: &Rings) -> Result<Initiator> {
        let (object, inline_limit) = rings.make_queue_pair(Role::Initiator).map_err(crate::not_made)?;
        // SAFETY: the rings made the queue pair, which is kept beside its ring.
        let ring = unsafe { rings.send_queue(object.as_ptr()) }?;
        let site = &rings.queues().site;
        let mut initiator = Initiator { ring, inline_limit, is_ready: false, reads: site.own_path().reads, object };
        // An adapter has a limit of its own on an initiator's reads, which only newer libraries tell.
        while let Err(why) = initiator.start(site) {
            initiator.reads = Some(initiator.reads / 2).filter(|&reads| reads > 0).ok_or(why)?;
        }
        Ok(initiator)
    }

    /// Makes it ready to send, from any state.
    pub(crate) fn start(&mut self, site: &Site) -> Result<()> {
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.enter(site, IBV_QPS_RESET, 0)?;
        self.ring.rewind();
        self.enter(site, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT)?;
        self.enter(site, IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_AV)?;
        self.enter(site, IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)?;
        self.is_ready = true;
        Ok(())
    }

    /// Drops its requests with their completions, and starts it again. The adapter touches their memory no more.
    #[cold]
    pub(crate) fn reset(&mut self, rings: &mut Rings) {
        self.is_ready = false;
        // Stopping fails only once the device has gone, and starting is tried again at the next post.
        let _ = self.enter(&rings.queues().site, IBV_QPS_ERR, 0);
        let _ = self.start(&rings.queues().site);
        rings.sent.disown(self.ring.number());
    }

    fn enter(&self, site: &Site, qp_state: u32, mask: u32) -> Result<()> {
        let path = site.own_path();
        let attributes = ibv_qp_attr {
            qp_state,
            pkey_index: site.pkey_index,
            port_num: site.port,
            path_mtu: path.mtu,
            ah_attr: path.vector,
            timeout: site.settings.timeout(),
            retry_cnt: site.settings.retry_count(),
            rnr_retry: Settings::NOT_READY_RETRIES,
            max_rd_atomic: self.reads,
            ..Default::default()
        };
        // SAFETY: the object is live, and of the site's adapter.
        unsafe { modify(site, self.object.as_ptr(), attributes, mask) }
    }
}
