//! Where a datagram queue pair is, and the way to it.

use std::sync::Arc;

use laneway_plugin_api::{Code, Result};

use super::{Destination, Driver};
use crate::sys::ibv_ah;
use crate::wire::Address;
use crate::{Adapter, Owned, Site, random};

#[derive(Clone, Copy)]
pub(super) struct QueueAddress {
    pub number: u32,
    /// The adapter drops datagrams that lack it, such as those for an earlier queue pair of this number.
    pub qkey: u32,
    pub port: Address,
}

impl QueueAddress {
    /// A queue key with its top bit set is a privileged one.
    pub const QKEY_MASK: u32 = u32::MAX >> 1;
    const NUMBER_MASK: u32 = 0xff_ffff;

    pub fn to_bytes(self) -> Vec<u8> {
        [&self.number.to_le_bytes()[..], &self.qkey.to_le_bytes(), &self.port.to_bytes()].concat()
    }

    /// Reads a peer's address. Fails if no datagram from `site` can reach it.
    pub fn parse(site: &Site, bytes: &[u8]) -> Result<QueueAddress> {
        let (words, port) =
            bytes.split_first_chunk().ok_or_else(|| Code::Invalid.because("the peer's address is damaged"))?;
        let (words, port) = (u64::from_le_bytes(*words), Address::parse(port)?);
        site.address.reaches(&port)?;
        Ok(QueueAddress {
            number: words as u32 & Self::NUMBER_MASK,
            qkey: (words >> 32) as u32 & Self::QKEY_MASK,
            port,
        })
    }
}

/// The way to a peer's queue pair.
pub(super) struct Route<D: Driver> {
    pub target: D::Target,
    _handle: Owned<ibv_ah>,
    _adapter: Arc<Adapter>,
}

impl<D: Driver> Route<D> {
    /// The way to an address, with a flow label of its own, and the longest datagram that both ports allow. On RoCE
    /// this blocks while the kernel looks for the peer. `None` means that this port is down, and is still waited for.
    ///
    /// # Safety
    /// `D` drives the site.
    pub unsafe fn new(site: &Site, address: &[u8]) -> Result<Option<(Arc<Route<D>>, usize)>> {
        let (peer, adapter) = (QueueAddress::parse(site, address)?, &site.adapter);
        if site.fresh_outage()?.is_some() {
            return Ok(None);
        }
        let path = site.path_to(&peer.port, random()? as u32);
        // SAFETY: the result keeps the adapter and the handle. The caller vouches for `D`.
        let route = unsafe {
            site.address_handle(&path).and_then(|handle| {
                let destination = Destination { ah: handle.as_ptr(), remote_qpn: peer.number, remote_qkey: peer.qkey };
                Ok(Route { target: D::target(destination)?, _handle: handle, _adapter: adapter.clone() })
            })
        };
        if route.is_err() && site.fresh_outage()?.is_some() {
            return Ok(None);
        }
        let route = route.map_err(|cause| Code::Unreachable.while_doing("find a path to the peer's port", cause))?;
        Ok(Some((Arc::new(route), 128 << path.mtu)))
    }
}
