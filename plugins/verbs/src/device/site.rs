//! One port of an adapter: whether it works, and which of its GIDs and partitions to use.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use laneway_plugin_api::{Code, Error, Result};

use super::Adapter;
use crate::Settings;
use crate::sys::*;
use crate::wire::{Address, Network};

/// The most reads and atomics that a link has under way in each direction.
const READS: i32 = 16;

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
        let (adapter, settings) = (adapter.clone(), settings.clone());
        Ok(Site { adapter, port, pkey_index, settings, attributes, gid_index, address })
    }

    /// Fails unless the port is up now.
    pub(crate) fn check_active(&self) -> Result<()> {
        active_port(&self.adapter, self.port).map(drop)
    }

    /// The path to a port like this one, for a queue pair that has no single peer.
    pub fn own_path(&self) -> Path {
        self.path_to(&self.address, 0)
    }

    /// Links with different `flow`s may take different ways through an Ethernet fabric.
    pub(crate) fn path_to(&self, peer: &Address, flow: u32) -> Path {
        let Settings { service_level, traffic_class, .. } = self.settings;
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

fn unreachable(why: impl Into<String>) -> Error {
    Code::Unreachable.because(why.into())
}

#[derive(Clone, Copy, Debug)]
struct Gid {
    index: u8,
    network: Network,
    value: ibv_gid,
}

/// An entry of a port's table, unless it is empty.
fn gid(adapter: &Adapter, port: u8, attributes: &ibv_port_attr, index: u8) -> Option<Gid> {
    let (context, mut entry) = (adapter.context.as_ptr(), ibv_gid_entry::default());
    let is_ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    // SAFETY: the context is open, and each call fills no more than it is given.
    let status = unsafe {
        match adapter.library._ibv_query_gid_ex.filter(|_| is_ethernet) {
            Some(query) => query(context, port.into(), index.into(), &mut entry, 0, size_of_val(&entry)),
            None => (adapter.library.ibv_query_gid)(context, port, index.into(), &mut entry.gid),
        }
    };
    // Older libraries leave the type to sysfs.
    let listed_as_v2 = || {
        let file = adapter.folder.join(format!("ports/{port}/gid_attrs/types/{index}"));
        std::fs::read_to_string(file).is_ok_and(|kind| kind.contains("v2"))
    };
    if status != 0 || entry.gid == ibv_gid::default() {
        return None;
    }
    let network = match entry.gid_type {
        _ if !is_ethernet => Network::InfiniBand,
        IBV_GID_TYPE_ROCE_V1 => Network::RoceV1,
        IBV_GID_TYPE_IB if !listed_as_v2() => Network::RoceV1,
        _ if Ipv6Addr::from(entry.gid.0).to_ipv4_mapped().is_some() => Network::RoceV2OverIpv4,
        _ => Network::RoceV2OverIpv6,
    };
    Some(Gid { index, network, value: entry.gid })
}

/// The GID that is asked for, or else the first of those that can be routed the furthest.
fn choose_gid(mut gids: impl Iterator<Item = Gid>, asked: Option<u8>) -> Result<Gid> {
    if let Some(index) = asked {
        let none =
            || unreachable(format!("the port has no GID {index}; see `ibv_devinfo -v`, or leave gid_index auto"));
        return gids.find(|gid| gid.index == index).ok_or_else(none);
    }
    let rank = |gid: &Gid| {
        let ip = Ipv6Addr::from(gid.value.0);
        let is_link_local = ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some_and(|ip| ip.is_link_local());
        match gid.network {
            Network::InfiniBand => 0,
            Network::RoceV2OverIpv4 if !is_link_local => 0,
            Network::RoceV2OverIpv6 if !is_link_local => 1,
            Network::RoceV2OverIpv4 | Network::RoceV2OverIpv6 => 2,
            Network::RoceV1 => 3,
        }
    };
    let mut best: Option<Gid> = None;
    // Each entry costs a system call, so stop at one that cannot be beaten.
    while let Some(gid) = best.is_none_or(|best| rank(&best) > 0).then(|| gids.next()).flatten() {
        best = best.filter(|best| rank(best) <= rank(&gid)).or(Some(gid));
    }
    best.ok_or_else(|| unreachable("the port has no GID; give its network interface an address"))
}

/// A port's partition keys, each with its place in the table.
fn pkeys(adapter: &Adapter, port: u8, attributes: &ibv_port_attr) -> impl Iterator<Item = (u16, u16)> {
    (0..attributes.pkey_tbl_len).filter_map(move |index| {
        let mut pkey = 0;
        // SAFETY: the context is open.
        let status =
            unsafe { (adapter.library.ibv_query_pkey)(adapter.context.as_ptr(), port, index.into(), &mut pkey) };
        (status == 0).then_some((index, u16::from_be(pkey)))
    })
}

/// The first partition that fits what is asked, with full membership if the port has that anywhere.
fn choose_pkey(table: impl Iterator<Item = (u16, u16)>, asked: Option<u16>) -> Result<(u16, u16)> {
    let partition = |pkey: u16| pkey & !Address::FULL_MEMBER;
    let fits =
        |&(_, pkey): &(u16, u16)| partition(pkey) != 0 && asked.is_none_or(|it| partition(it) == partition(pkey));
    let mut limited = None;
    for entry in table.filter(fits) {
        if entry.1 & Address::FULL_MEMBER != 0 {
            return Ok(entry);
        }
        limited.get_or_insert(entry);
    }
    limited.ok_or_else(|| match asked {
        Some(pkey) => unreachable(format!("the port is not in the partition {pkey:#x}; change the setting pkey")),
        None => unreachable("the port is in no partition; see the subnet manager's configuration"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gid_that_routes_furthest_is_chosen_unless_another_is_asked_for() {
        let table = [
            (Network::RoceV1, "fe80::1"),
            (Network::RoceV2OverIpv6, "fe80::1"),
            (Network::RoceV2OverIpv4, "::ffff:169.254.0.1"),
            (Network::RoceV2OverIpv6, "2001:db8::1"),
            (Network::RoceV1, "::ffff:192.0.2.1"),
            (Network::RoceV2OverIpv4, "::ffff:192.0.2.1"),
            (Network::RoceV2OverIpv4, "::ffff:192.0.2.9"),
        ];
        let choose = |entries, asked| {
            let gid = |(index, &(network, ip)): (u8, &(Network, &str))| Gid {
                index,
                network,
                value: ibv_gid(ip.parse::<Ipv6Addr>().unwrap().octets()),
            };
            choose_gid((0..entries).zip(&table).map(gid), asked).ok().map(|gid| gid.index)
        };
        assert_eq!([0, 1, 3, 5, 7].map(|entries| choose(entries, None)), [None, Some(0), Some(1), Some(3), Some(5)]);
        assert_eq!([choose(7, Some(4)), choose(7, Some(7))], [Some(4), None]);
    }

    #[test]
    fn full_membership_of_the_right_partition_is_preferred() {
        let choose = |asked| choose_pkey((0..).zip([0x8000, 0x7fff, 0x0002, 0x8001, 0x8002]), asked).ok();
        assert_eq!(choose(None), Some((3, 0x8001)));
        assert_eq!(choose(Some(2)), Some((4, 0x8002)));
        assert_eq!(choose(Some(0xffff)), Some((1, 0x7fff)));
        assert_eq!(choose(Some(3)), None);
    }
}
