//! Choosing from a port's tables of GIDs and partitions.

use std::net::Ipv6Addr;

use laneway_plugin_api::Result;

use super::Adapter;
use super::site::unreachable;
use crate::sys::*;
use crate::wire::{Address, Network};

#[derive(Clone, Copy, Debug)]
pub(super) struct Gid {
    pub index: u8,
    pub network: Network,
    pub value: ibv_gid,
}

/// An entry of a port's table, unless it is empty.
pub(super) fn gid(adapter: &Adapter, port: u8, attributes: &ibv_port_attr, index: u8) -> Option<Gid> {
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
    // On InfiniBand, an empty entry may still have the subnet's prefix.
    if status != 0 || entry.gid.0[8..] == [0; 8] {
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
pub(super) fn choose_gid(mut gids: impl Iterator<Item = Gid>, asked: Option<u8>) -> Result<Gid> {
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
pub(super) fn pkeys(adapter: &Adapter, port: u8, attributes: &ibv_port_attr) -> impl Iterator<Item = (u16, u16)> {
    (0..attributes.pkey_tbl_len).filter_map(move |index| {
        let mut pkey = 0;
        // SAFETY: the context is open.
        let status =
            unsafe { (adapter.library.ibv_query_pkey)(adapter.context.as_ptr(), port, index.into(), &mut pkey) };
        (status == 0).then_some((index, u16::from_be(pkey)))
    })
}

/// The first partition that fits what is asked, with full membership if the port has that anywhere.
pub(super) fn choose_pkey(table: impl Iterator<Item = (u16, u16)>, asked: Option<u16>) -> Result<(u16, u16)> {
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
