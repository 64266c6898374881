//! Every figure that the planner is told.

use laneway_plugin_api::{Capability, Operation};

use crate::link::{MAX_BODY, MAX_FRAME, MAX_LIST};
use crate::sys::Interface;

/// An empty poll: one or two system calls.
pub const POLL_NS: u32 = 800;

const LOOPBACK_LATENCY_NS: f64 = 10_000.0;
const NETWORK_LATENCY_NS: f64 = 25_000.0;
/// A frame's share of a system call that sends a burst.
const FRAME_OVERHEAD_NS: f64 = 300.0;

/// What one core moves through the kernel's TCP, which also caps a faster interface.
const CORE_GBS: f64 = 2.5;
/// Assumed of an interface that does not tell its speed.
const USUAL_MEGABITS: u32 = 10_000;
/// The part of an interface's speed that packet headers leave.
const PAYLOAD_SHARE: f64 = 0.94;
/// The part of the bandwidth that is left when both sides copy the data.
const COPIED_SHARE: f64 = 0.9;

/// The size from which tracking a bulk operation costs less than the copies that it saves.
const CROSSOVER: f64 = 16_384.0;
const PIECE_SIZE: u64 = 1 << 20;

pub fn capabilities(interface: &Interface) -> Vec<Capability> {
    let (latency_ns, bulk_gbs) = if interface.is_loopback {
        (LOOPBACK_LATENCY_NS, CORE_GBS)
    } else {
        let wire_gbs = f64::from(interface.megabits().unwrap_or(USUAL_MEGABITS)) / 8000.0;
        (NETWORK_LATENCY_NS, (wire_gbs * PAYLOAD_SHARE).min(CORE_GBS))
    };
    let frames_gbs = bulk_gbs * COPIED_SHARE;
    let bulk_overhead_ns = FRAME_OVERHEAD_NS + CROSSOVER / frames_gbs - CROSSOVER / bulk_gbs;
    vec![
        Capability {
            max_size: MAX_FRAME as u64,
            ..Capability::new(Operation::FRAMES, latency_ns, FRAME_OVERHEAD_NS, frames_gbs)
        },
        Capability {
            max_size: MAX_BODY,
            max_list: MAX_LIST as u32,
            piece_size: PIECE_SIZE,
            ..Capability::new(Operation::BULK, latency_ns, bulk_overhead_ns, bulk_gbs)
        },
    ]
}
