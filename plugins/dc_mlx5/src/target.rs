//! A port's one DC target, and the way to a peer's.

use laneway_mlx5::{AddressVector, Rings, Role};
use laneway_plugin_api::{Code, Result};
use laneway_verbs::sys::*;
use laneway_verbs::{Introduction, Owned, Path, Settings, Site, modify, random};

pub(crate) struct Target {
    object: Owned<ibv_qp>,
    /// Random, so that only peers which were told it get in, and not those of an earlier target of this number.
    key: u64,
}

impl Target {
    pub(crate) fn open(rings: &Rings) -> Result<Target> {
        let (site, key) = (&rings.queues().site, random()?);
        let (object, _) = rings.make_queue_pair(Role::Target(key)).map_err(crate::not_made)?;
        let path = site.own_path();
        let attributes = ibv_qp_attr {
            pkey_index: site.pkey_index,
            port_num: site.port,
            qp_access_flags: site.adapter.remote_access(),
            path_mtu: path.mtu,
            ah_attr: path.vector,
            min_rnr_timer: Settings::NOT_READY_TIMER,
            ..Default::default()
        };
        for (qp_state, mask) in [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_AV | IBV_QP_MIN_RNR_TIMER),
        ] {
            // SAFETY: the object is live, and of the site's adapter.
            unsafe { modify(site, object.as_ptr(), ibv_qp_attr { qp_state, ..attributes }, mask) }?;
        }
        Ok(Target { object, key })
    }

    /// The key, and the number that the target got when it became ready to receive.
    pub(crate) fn introduction(&self) -> Introduction {
        // SAFETY: the object is live.
        let number = unsafe { (*self.object.as_ptr()).qp_num };
        (u128::from(number) << 64 | u128::from(self.key)).to_le_bytes()
    }
}

/// The way to the target that a peer has introduced.
pub(crate) fn vector_to(site: &Site, path: &Path, peer: &Introduction) -> Result<AddressVector> {
    if path.mtu != site.own_path().mtu {
        let why = "the peer's port has a smaller MTU, which dynamic connections cannot adapt to; use rc_mlx5";
        return Err(Code::Unreachable.because(why));
    }
    let peer = u128::from_le_bytes(*peer);
    // SAFETY: the handle is dropped here, and outlives the copying of its vector.
    let vector = unsafe {
        site.address_handle(path)
            .and_then(|handle| AddressVector::new(handle.as_ptr(), (peer >> 64) as u32, peer as u64))
    };
    vector.map_err(|cause| Code::Unreachable.while_doing("find a path to the peer's port", cause))
}
