//! Every figure that the planner is told. They are estimates for typical adapters, and none was measured on one.

use laneway_plugin_api::{Capability, Class, Operation, seats};

use super::Site;
use super::topology::{Between, Seat};
use crate::memory::Registrar;
use crate::port::MAX_FRAME;
use crate::sys::ibv_port_attr;
use crate::wire::Network;
use crate::{MAX_CHAIN, Profile};

/// An empty poll: a look at two completion queues.
pub(crate) const POLL_NS: u32 = 30;

const INFINIBAND_LATENCY_NS: f64 = 900.0;
const ETHERNET_LATENCY_NS: f64 = 1_300.0;
const SWITCH_LATENCY_NS: f64 = 150.0;
/// What crossing to another NUMA node adds, and what it leaves of the bandwidth.
const FAR_LATENCY_NS: f64 = 300.0;
const FAR_SHARE: f64 = 0.7;
/// What a GPU's traffic gains in latency, and gets of bandwidth, through a processor and between two.
const THROUGH_PROCESSOR: (f64, f64) = (300.0, 17.0);
const BETWEEN_SOCKETS: (f64, f64) = (900.0, 8.0);
/// From this bandwidth on, one queue pair does not fill a port.
const TWO_LINKS_GBS: f64 = 40.0;
/// What packet headers leave of the wire.
const PAYLOAD_SHARE: f64 = 0.96;
/// What a core copies into or out of registered buffers, and the part of the wire's bandwidth that frames reach.
const COPY_GBS: f64 = 8.0;
const COPIED_SHARE: f64 = 0.9;
/// Registering and deregistering: two commands to the firmware, and the pinning of each page.
const REGISTRATION_NS: f64 = 20_000.0;
const REGISTRATION_NS_PER_BYTE: f64 = 0.06;

const PIECE_SIZE: u64 = 1 << 20;
/// The kinds of device memory whose drivers can open it to an adapter.
const CUDA: Class = Class::named("cuda").on(Class::ANY_DEVICE);
const ROCM: Class = Class::named("rocm").on(Class::ANY_DEVICE);

/// The memory of the accelerator that has this folder in sysfs.
fn memory_of(seat: &std::path::Path) -> Class {
    if std::fs::read_to_string(seat.join("vendor")).is_ok_and(|it| it.trim() == "0x1002") { ROCM } else { CUDA }
}

pub(crate) fn capabilities(site: &Site, profile: &Profile, registrar: &Registrar) -> Vec<Capability> {
    let wire_gbs = wire_gbs(&site.attributes);
    let seat = Seat::for_caller(&site.adapter.folder);
    let (latency_ns, gbs) = reach(site.address.network, wire_gbs, Seat { is_far: false, ..seat });
    let (host_ns, host_gbs) = reach(site.address.network, wire_gbs, seat);
    // A bond gives each queue pair one of its ports.
    let is_bond = site.adapter.folder.file_name().is_some_and(|name| name.to_string_lossy().contains("bond"));
    let links = if is_bond || gbs >= TWO_LINKS_GBS { Capability::TWO_LINKS } else { 0 };
    let price = |operation, crossings: f64, gbs| Capability {
        per_peer_ns: profile.per_peer_ns,
        ..Capability::new(operation, crossings * latency_ns + profile.extra_latency_ns, profile.overhead_ns, gbs)
    };
    let registered = |operation, crossings| Capability {
        flags: Capability::REGISTERED,
        registration_ns: REGISTRATION_NS,
        registration_ns_per_byte: REGISTRATION_NS_PER_BYTE,
        ..price(operation, crossings, gbs)
    };

    let frames = price(Operation::FRAMES, 1.0, (host_gbs * COPIED_SHARE).min(COPY_GBS));
    let far_ns = host_ns - latency_ns;
    let mut all = vec![Capability { max_size: MAX_FRAME as u64, latency_ns: frames.latency_ns + far_ns, ..frames }];
    let seats = if registrar.reaches_gpus() { seats() } else { Vec::new() };
    let mut classes = vec![Class::HOST];
    classes.extend(registrar.reaches_gpus().then_some(CUDA));
    classes.extend(seats.iter().any(|seat| memory_of(seat) == ROCM).then_some(ROCM));
    for (&source, &destination) in classes.iter().flat_map(|source| classes.iter().map(move |to| (source, to))) {
        all.extend([(Operation::GET, 2.0), (Operation::PUT, 1.0)].map(|(operation, crossings)| Capability {
            flags: Capability::REGISTERED | links,
            source,
            destination,
            max_size: site.attributes.max_msg_sz.clamp(1, 1 << 30).into(),
            piece_size: PIECE_SIZE,
            max_list: MAX_CHAIN as u32,
            ..registered(operation, crossings)
        }));
    }
    let atomic = Capability { min_size: 4, max_size: 8, alignment: 4, ..registered(Operation::ATOMIC, 2.0) };
    all.extend(site.adapter.has_atomics().then_some(atomic));

    let way = |source, (ns, gbs)| Capability {
        source,
        destination: source,
        ..Capability::new(Operation::REACH, ns, 0.0, gbs)
    };
    all.extend(seat.is_far.then(|| way(Class::HOST, (far_ns, host_gbs))));
    let seated = seats.into_iter().enumerate().filter(|&(number, _)| Class::seat(number) != 0);
    all.extend(seated.filter_map(|(number, folder)| {
        let (ns, most_gbs) = match Between::of(&site.adapter.folder, &folder)? {
            Between::Switches => (0.0, gbs),
            Between::Processor => THROUGH_PROCESSOR,
            Between::Sockets => BETWEEN_SOCKETS,
        };
        Some(way(memory_of(&folder).with(Class::seat(number)), (ns, most_gbs.min(gbs))))
    }));
    all
}

/// The latency and bandwidth between this process's memory and a peer's.
fn reach(network: Network, wire_gbs: f64, seat: Seat) -> (f64, f64) {
    let base_ns = if network == Network::InfiniBand { INFINIBAND_LATENCY_NS } else { ETHERNET_LATENCY_NS };
    let (far_ns, share) = if seat.is_far { (FAR_LATENCY_NS, FAR_SHARE) } else { (0.0, 1.0) };
    let gbs = (wire_gbs * PAYLOAD_SHARE).min(seat.bus_gbs.unwrap_or(f64::MAX));
    (base_ns + seat.switches as f64 * SWITCH_LATENCY_NS + far_ns, gbs * share)
}

/// What a port's width and speed stand for. Ethernet ports give the nearest such pair.
fn wire_gbs(port: &ibv_port_attr) -> f64 {
    const LANES: [f64; 5] = [1.0, 4.0, 8.0, 12.0, 2.0];
    /// From SDR to XDR, after line coding.
    const GIGABITS: [f64; 9] = [2.0, 4.0, 8.0, 10.0, 13.6, 25.0, 50.0, 100.0, 200.0];
    // XDR does not fit the older field, and an older library leaves the newer one zero.
    let speed = port.active_speed_ex.max(port.active_speed.into());
    let by_bit = |table: &[f64], bits: u32| table.get(bits.trailing_zeros() as usize).copied();
    by_bit(&LANES, port.active_width.into()).unwrap_or(4.0) * by_bit(&GIGABITS, speed).unwrap_or(25.0) / 8.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ports_speed_comes_from_the_newer_field_where_that_is_filled() {
        let of = |active_speed, active_speed_ex| {
            wire_gbs(&ibv_port_attr { active_width: 2, active_speed, active_speed_ex, ..Default::default() })
        };
        assert_eq!([of(128, 0), of(128, 256), of(64, 64), of(0, 0)], [50.0, 100.0, 25.0, 12.5]);
    }

    #[test]
    fn distance_and_a_narrow_bus_make_a_rail_dearer() {
        let at = |seat| reach(Network::InfiniBand, 25.0, seat);
        let (latency, gbs) = at(Seat::default());
        let (far_latency, far_gbs) = at(Seat { is_far: true, ..Seat::default() });
        assert!(far_latency > latency && far_gbs < gbs);
        assert!(at(Seat { switches: 1, ..Seat::default() }).0 > latency);
        assert_eq!(at(Seat { bus_gbs: Some(7.0), ..Seat::default() }), (latency, 7.0));
    }
}
