//! What a seed draws before its run starts.

use fastrand::Rng;
use laneway::{Capability, Error, Operation};
use laneway_sim::{DEVICE_MEMORY, Spec};

/// What may go wrong in a run. The fewer there are, the more is required of it.
#[derive(Clone, Copy, Debug)]
pub struct Hazards {
    pub cancels: bool,
    pub pauses: bool,
    /// Refusals that leave the link up.
    pub refusals: bool,
    pub closes: bool,
    /// Aborts, cuts, and failures that end a link.
    pub losses: bool,
}

impl Hazards {
    pub fn draw(rng: &mut Rng) -> Hazards {
        let mut one_in = |count| rng.u8(..count) == 0;
        Hazards { cancels: one_in(2), pauses: one_in(2), refusals: one_in(2), closes: one_in(3), losses: one_in(3) }
    }

    /// Whether they account for an error. Host memory can always go as frames, so only devices can lack a route.
    pub fn explain(self, error: &Error, has_devices: bool) -> bool {
        match error {
            Error::Cancelled | Error::TimedOut => self.cancels,
            Error::Abandoned | Error::CancelledByPeer => self.cancels || self.closes || self.losses,
            Error::NoRoute(_) => has_devices && (self.refusals || self.losses),
            Error::Closed | Error::PeerClosed => self.closes || self.losses,
            Error::PeerLost(_) | Error::Unreachable(_) => self.losses,
            _ => false,
        }
    }
}

pub fn spec(rng: &mut Rng) -> Spec {
    let mut spec = [Spec::frames, Spec::bulk, Spec::offer, Spec::rdma][rng.usize(..4)]();
    let claims = &mut spec.transport[0].capabilities;
    if rng.u8(..4) == 0 {
        let more = [Spec::bulk, Spec::offer, Spec::rdma][rng.usize(..3)]().transport.remove(0).capabilities;
        let is_new = |more: &&Capability| claims.iter().all(|claim| claim.operation != more.operation);
        claims.extend(more.iter().filter(is_new).collect::<Vec<_>>());
    }
    for claim in claims.iter_mut().filter(|_| rng.bool()).collect::<Vec<_>>() {
        match claim.operation {
            Operation::FRAMES => claim.max_size = rng.u64(512..20_000),
            Operation::ATOMIC => {}
            operation => {
                (claim.min_size, claim.max_size) = (rng.u64(..300), rng.u64(3000..100_000));
                claim.max_list = rng.u32(1..6);
                claim.alignment = if operation == Operation::BULK { 1 } else { 1 << rng.u32(..7) };
            }
        }
    }
    let devices = rng.u32(..3);
    if devices > 0 && rng.u8(..3) == 0 {
        let is_direct = |it: &&Capability| matches!(it.operation, Operation::OFFER | Operation::GET | Operation::PUT);
        let on_device = |&it: &Capability| Capability { source: DEVICE_MEMORY, destination: DEVICE_MEMORY, ..it };
        claims.extend(claims.iter().filter(is_direct).map(on_device).collect::<Vec<_>>());
    }
    spec = spec.with_engine(devices).with_rails(rng.usize(1..4));
    for device in &mut spec.transport {
        let pace = 0.5 + rng.f64();
        device.capabilities.iter_mut().for_each(|claim| claim.bandwidth_gbs *= pace);
    }
    if rng.u8(..4) == 0 {
        spec = spec.relayed();
    }
    let queue = [1, 2, 4, 16][rng.usize(..4)];
    Spec { seed: rng.u64(..), queue, max_delay: rng.u32(..5), short_reserves: rng.bool(), ..spec }
}

pub fn settings(rng: &mut Rng) -> Vec<(&'static str, &'static str)> {
    let choices: [(_, &[_]); 6] = [
        ("route", &["frames", "bulk", "offer", "get", "put"]),
        ("rendezvous_threshold", &["0", "1", "1000", "inf"]),
        ("staging_limit", &["64k", "100k", "1M"]),
        ("staging_memory", &["host", "simdev"]),
        ("max_rails", &["1", "2"]),
        ("unexpected_limit", &["0", "16k", "256k"]),
    ];
    let draw = |(name, values): (_, &[_])| (rng.u8(..3) == 0).then(|| (name, values[rng.usize(..values.len())]));
    choices.into_iter().filter_map(draw).collect()
}
