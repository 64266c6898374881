//! One port of an adapter: whether it works, its address, and its way to a peer's.

use std::sync::{Arc, Once};
use std::time::Instant;
use std::{fs, io};

use laneway_plugin_api::{Code, Error, Level, Result, log};

use super::tables::{Gid, choose_gid, choose_pkey, gid, pkeys};
use super::{Adapter, Retries};
use crate::sys::*;
use crate::wire::{Address, Network};
use crate::{Owned, Settings};

/// The most reads and atomics that a link has under way in each direction.
const READS: i32 = 16;
/// DSCP 26 with ECN, which is the class that lossless fabrics are usually set up for.
const ROCE_CLASS: u8 = 106;

/// A port of an adapter, as the settings have it used.
pub struct Site {
    /// The adapter.
    pub adapter: Arc<Adapter>,
    /// The port's number on it, from 1.
    pub port: u8,
    /// The partition's place in the port's table.
    pub pkey_index: u16,
    /// The settings.
    pub settings: Settings,
    pub(super) attributes: ibv_port_attr,
    gid_index: u8,
    traffic_class: u8,
    pub(crate) address: Address,
}

/// The way from a site to a peer's port.
#[derive(Clone, Copy)]
pub struct Path {
    /// The address vector.
    pub vector: ibv_ah_attr,
    /// The `ibv_mtu` that both ports allow.
    pub mtu: u32,
    /// How many reads and atomics may be under way in each direction.
    pub reads: u8,
}

impl Site {
    pub(crate) fn new(adapter: &Arc<Adapter>, port: u8, settings: &Settings) -> Result<Site> {
        let attributes = active_port(adapter, port)?;
        let gids =
            (0..attributes.gid_tbl_len.min(256)).filter_map(|index| gid(adapter, port, &attributes, index as u8));
        let Gid { index: gid_index, network, value } = choose_gid(gids, settings.gid_index)?;
        let (pkey_index, pkey) = choose_pkey(pkeys(adapter, port, &attributes), settings.pkey)?;
        let limits = &adapter.attributes.orig_attr;
        let address = Address {
            network,
            mtu: attributes.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096) as u8,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, READS) as u8,
            needs_header: network != Network::InfiniBand
                || attributes.flags & IBV_QPF_GRH_REQUIRED != 0
                || settings.gid_index.is_some(),
            lid: attributes.lid,
            pkey,
            gid: value,
        };
        let traffic_class = settings.traffic_class.unwrap_or_else(|| usual_class(adapter, port, network));
        let (adapter, settings) =
            (adapter.clone(), Settings { retries: retries(adapter, settings), ..settings.clone() });
        Ok(Site { adapter, port, pkey_index, settings, attributes, gid_index, traffic_class, address })
    }

    /// An address handle for a path from this port. On RoCE this blocks while the kernel looks for the peer.
    ///
    /// # Safety
    /// The handle must be dropped before the adapter.
    pub unsafe fn address_handle(&self, path: &Path) -> io::Result<Owned<ibv_ah>> {
        let (adapter, mut vector) = (&self.adapter, path.vector);
        // SAFETY: the protection domain is live, and the caller keeps it so.
        unsafe {
            let handle = (adapter.library.ibv_create_ah)(adapter.protection.as_ptr(), &mut vector);
            Owned::new(handle, adapter.library.ibv_destroy_ah)
        }
    }

    /// Fails unless the port is up, with the address that peers are told. Queue pairs name their GID and their partition
    /// by a place in a table, which may since have been given to another.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let Site { adapter, port, address, .. } = self;
        if adapter.health.is_undisturbed(*port) {
            return Ok(());
        }
        let attributes = active_port(adapter, *port)?;
        let is_ours = |gid: Gid| (gid.network, gid.value) == (address.network, address.gid);
        let changed = if attributes.lid != address.lid {
            "LID"
        } else if !gid(adapter, *port, &attributes, self.gid_index).is_some_and(is_ours) {
            "GID"
        } else if !pkeys(adapter, *port, &attributes).any(|entry| entry == (self.pkey_index, address.pkey)) {
            "partition"
        } else {
            return Ok(());
        };
        Err(unreachable(format!("the port's {changed} has changed; create a new context to use it")))
    }

    /// Until when to wait for a port that went down less than the retries' time ago, or `None` if it works. Fails like
    /// [`Site::check_unchanged`] otherwise. A port that is back may get its address a little later.
    pub(crate) fn outage(&self) -> Result<Option<Instant>> {
        let Err(why) = self.check_unchanged() else { return Ok(None) };
        // This may be a new outage, whose event is still to be read.
        self.adapter.read_events();
        match self.adapter.health.last_outage(self.port).map(|start| start + self.settings.retries.total) {
            Some(end) if Instant::now() < end => Ok(Some(end)),
            _ => Err(why),
        }
    }

    /// The same, even if this is the port's first outage and nobody has heard of it yet.
    pub(crate) fn fresh_outage(&self) -> Result<Option<Instant>> {
        self.adapter.read_events();
        self.outage()
    }

    /// The path to a port like this one, for a queue pair that has no single peer.
    pub fn own_path(&self) -> Path {
        self.path_to(&self.address, 0)
    }

    /// Links with different `flow`s may take different ways through an Ethernet fabric.
    pub(crate) fn path_to(&self, peer: &Address, flow: u32) -> Path {
        let (service_level, traffic_class) = (self.settings.service_level, self.traffic_class);
        let mut vector = ibv_ah_attr { dlid: peer.lid, sl: service_level, port_num: self.port, ..Default::default() };
        if self.address.needs_header || peer.needs_header {
            vector.is_global = 1;
            vector.grh = ibv_global_route {
                dgid: peer.gid,
                flow_label: flow & 0xf_ffff,
                sgid_index: self.gid_index,
                hop_limit: u8::MAX,
                traffic_class,
            };
        }
        Path { vector, mtu: self.address.mtu.min(peer.mtu).into(), reads: self.address.reads.min(peer.reads) }
    }
}

fn retries(adapter: &Adapter, &Settings { keepalive, .. }: &Settings) -> Retries {
    static WARNING: Once = Once::new();
    let retries = Retries::outlasting(keepalive, adapter.timer());
    let (name, time) = (&adapter.name, retries.time_to_notice(keepalive));
    if time > 2 * keepalive {
        let text = format!(
            "with a keepalive of {keepalive:?}, {name}'s firmware still takes {time:.1?} to notice a dead peer"
        );
        WARNING.call_once(|| log(Level::WARN, &text));
    }
    retries
}

/// The traffic class where the settings give none. NVIDIA's driver lets an administrator set one for a whole port.
fn usual_class(adapter: &Adapter, port: u8, network: Network) -> u8 {
    if !matches!(network, Network::RoceV2OverIpv4 | Network::RoceV2OverIpv6) {
        return 0;
    }
    let rules = fs::read_to_string(adapter.folder.join(format!("tc/{port}/traffic_class"))).unwrap_or_default();
    rules.lines().find_map(|rule| rule.strip_prefix("Global tclass=")?.trim().parse().ok()).unwrap_or(ROCE_CLASS)
}

fn active_port(adapter: &Adapter, port: u8) -> Result<ibv_port_attr> {
    // SAFETY: the context is open.
    let attributes = unsafe { adapter.library.query_port(adapter.context.as_ptr(), port) }
        .map_err(|errno| Code::Failed.while_doing("query the port", io::Error::from_raw_os_error(errno)))?;
    match attributes.state {
        IBV_PORT_ACTIVE.. => Ok(attributes),
        IBV_PORT_INIT | IBV_PORT_ARMED => Err(unreachable("the port is not active; is a subnet manager running?")),
        _ => Err(unreachable("the port is down; check its cable")),
    }
}

pub(super) fn unreachable(why: impl Into<String>) -> Error {
    Code::Unreachable.because(why.into())
}
