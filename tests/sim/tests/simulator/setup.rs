//! What a seed draws before its run starts.

use fastrand::Rng;
use laneway_core::Error;
use laneway_plugin_api::{Capability, Class, DeviceFlags, Operation};
use laneway_sim::{DEVICE_MEMORY, Reach, Spec};

/// Kinds of fault: those that a run may do, or those that it has done. The fewer, the more is required of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hazards {
    pub cancels: bool,
    /// Devices that stand still, workers that do not poll, and time that passes.
    pub pauses: bool,
    /// Refusals that leave the link up, failed copies, and work on a device that fails.
    pub refusals: bool,
    pub closes: bool,
    /// Workers that are dropped, and made anew.
    pub departures: bool,
    /// Aborts, cuts, deaths, and failures that end a link.
    pub losses: bool,
    /// Accesses with a key that was revoked.
    pub denials: bool,
}

impl Hazards {
    /// Whether they account for an error. Host memory can always go as frames, so only devices can lack a route.
    pub fn explain(self, error: &Error, has_devices: bool) -> bool {
        let parts = self.closes || self.departures || self.losses;
        match error {
            Error::Cancelled | Error::TimedOut => self.cancels,
            Error::Abandoned | Error::CancelledByPeer => self.cancels || parts,
            Error::NoRoute(_) => has_devices && (self.refusals || self.losses),
            Error::Closed | Error::PeerClosed | Error::Rejected(_) => parts,
            Error::PeerLost(_) | Error::Unreachable(_) => self.departures || self.losses,
            Error::Denied(_) => self.denials,
            Error::Failed(text) => self.refusals && text.contains("the stream's work failed"),
            _ => false,
        }
    }
}

/// How the two sides find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meeting {
    ByAddress,
    /// Side 0 dials side 1.
    Listener,
    /// Side 0 dials a third worker, which accepts on side 1's.
    Referral,
}

#[derive(Debug)]
pub struct Setup {
    pub spec: Spec,
    pub settings: [Vec<(&'static str, String)>; 2],
    pub hazards: Hazards,
    pub meeting: Meeting,
    /// The longest payload of each channel of tags.
    pub channels: [usize; 3],
    /// Whether an adapter does the atomics.
    pub adapter_counts: bool,
    /// Whether the workers are run as libucp runs its own.
    pub is_like_ucx: bool,
    /// Whether the bounds on what a peer can have a worker hold are shrunk.
    pub is_tight: bool,
}

impl Setup {
    pub fn draw(rng: &mut Rng) -> Setup {
        let mut one_in = |count| rng.u8(..count) == 0;
        let [cancels, pauses, refusals, closes, departures, losses, denials] = [2, 2, 2, 3, 5, 3, 4].map(&mut one_in);
        let hazards = Hazards { cancels, pauses, refusals, closes, departures, losses, denials };
        // Small limits reach the same states as large ones with fewer bytes.
        let channels = if one_in(25) { [300, 20_000, 150_000] } else { [100, 2000, 16_000] };
        let meeting = [Meeting::Listener, Meeting::Referral].get(rng.usize(..8)).copied().unwrap_or(Meeting::ByAddress);

        let mut spec = spec(rng, channels[2] as u64);
        let mut settings = [settings(rng), settings(rng)];
        let is_whole = rng.u8(..3) > 0;
        if !is_whole {
            thin_out(rng, &mut spec, &mut settings, meeting);
        }
        if rng.u8(..4) == 0 {
            spec = relayed(rng, spec, &mut settings, meeting);
        }
        let mut claims = spec.transport.iter().flat_map(|device| &device.capabilities);
        let adapter_counts = is_whole && claims.any(|it| it.operation == Operation::ATOMIC) && rng.bool();
        Setup {
            spec,
            settings,
            hazards,
            meeting,
            channels,
            adapter_counts,
            is_like_ucx: rng.u8(..3) == 0,
            is_tight: rng.bool(),
        }
    }
}

fn spec(rng: &mut Rng, longest: u64) -> Spec {
    let mut spec = [Spec::frames, Spec::bulk, Spec::offer, Spec::rdma, Spec::rdma][rng.usize(..5)]();
    let claims = &mut spec.transport[0].capabilities;
    if rng.u8(..4) == 0 {
        let more = [Spec::bulk, Spec::offer, Spec::rdma][rng.usize(..3)]().transport.remove(0).capabilities;
        let is_new = |more: &&Capability| claims.iter().all(|claim| claim.operation != more.operation);
        claims.extend(more.iter().filter(is_new).collect::<Vec<_>>());
    }
    claims.retain(|claim| claim.operation == Operation::FRAMES || rng.u8(..8) > 0);
    for claim in claims.iter_mut().filter(|_| rng.bool()).collect::<Vec<_>>() {
        match claim.operation {
            Operation::FRAMES => claim.max_size = rng.u64(256..longest / 6),
            Operation::ATOMIC => {}
            operation => {
                (claim.min_size, claim.max_size) = (rng.u64(..300), rng.u64(longest / 16..longest));
                claim.max_list = rng.u32(1..6);
                claim.alignment = if operation == Operation::BULK { 1 } else { 1 << rng.u32(..7) };
            }
        }
    }
    let devices = [0, 0, 1, 1, 2][rng.usize(..5)];
    if devices > 0 && rng.u8(..3) == 0 {
        let is_direct = |it: &&Capability| matches!(it.operation, Operation::OFFER | Operation::GET | Operation::PUT);
        let on_device = |&it: &Capability| Capability { source: DEVICE_MEMORY, destination: DEVICE_MEMORY, ..it };
        claims.extend(claims.iter().filter(is_direct).map(on_device).collect::<Vec<_>>());
    }
    if rng.u8(..6) == 0 {
        claims.push(Capability::new(Operation::MAP, 80.0, 2.0, 20.0));
    }
    let direct = |class| Capability {
        source: class,
        destination: class,
        ..Capability::new(Operation::DIRECT, 1000.0, 1500.0, 15.0)
    };
    for class in [Class::HOST, DEVICE_MEMORY].into_iter().take(1 + devices.min(1) as usize) {
        let (max_list, piece_size) = ([1, 4, 64][rng.usize(..3)], [0, 1000][rng.usize(..2)]);
        claims.extend((rng.u8(..3) == 0).then_some(Capability { max_list, piece_size, ..direct(class) }));
    }
    if rng.u8(..4) == 0 {
        spec.transport[0].flags = spec.transport[0].flags | DeviceFlags::SAME_HOST;
    }
    spec = spec.with_engine(devices).with_rails(rng.usize(1..4));
    // Cheap set-up brings rendezvous, rails and pipelines down to these sizes.
    let haste = [1.0, 0.1, 0.01][rng.usize(..3)];
    for device in spec.transport.iter_mut().chain(&mut spec.engine) {
        let pace = 0.5 + rng.f64();
        for it in &mut device.capabilities {
            (it.bandwidth_gbs, it.registration_ns) = (it.bandwidth_gbs * pace, it.registration_ns * haste);
            (it.latency_ns, it.overhead_ns) = (it.latency_ns * haste, it.overhead_ns * haste);
        }
        device.lag = [0, 0, 0, 2, 10][rng.usize(..5)];
    }
    for engine in &mut spec.engine {
        if rng.u8(..3) == 0 {
            engine.capabilities.retain(|copy| ![copy.source, copy.destination].contains(&Class::HOST));
        }
        if rng.u8(..3) == 0 {
            let limits = (rng.u64(longest / 8..longest), rng.u32(1..20));
            engine.capabilities.iter_mut().for_each(|copy| (copy.max_size, copy.max_list) = limits);
        }
    }
    let queue = [1, 2, 4, 16][rng.usize(..4)];
    Spec { seed: rng.u64(..), queue, max_delay: rng.u32(..4), short_reserves: rng.bool(), ..spec }
}

/// Makes all rails but one unsure: they may lead nowhere, or one side may lack them.
fn thin_out(rng: &mut Rng, spec: &mut Spec, settings: &mut [Vec<(&str, String)>; 2], meeting: Meeting) {
    // A listener is on the first device.
    let sure = if meeting == Meeting::ByAddress { rng.usize(..spec.transport.len()) } else { 0 };
    for (_, rail) in spec.transport.iter_mut().enumerate().filter(|&(at, _)| at != sure) {
        match [Reach::RuledOut, Reach::Refused, Reach::Silent].get(rng.usize(..4)) {
            Some(&reach) => rail.reach = reach,
            None => settings[rng.usize(..2)].push(("devices", format!("^{}", rail.name))),
        }
    }
}

fn relayed(rng: &mut Rng, spec: Spec, settings: &mut [Vec<(&str, String)>; 2], meeting: Meeting) -> Spec {
    let mut spec = spec.relayed();
    spec.transport.rotate_right(1);
    let is_network = spec.transport[1].flags.has(DeviceFlags::NETWORK);
    for side in settings.iter_mut().filter(|_| meeting == Meeting::ByAddress && is_network) {
        // The network is then only there to set links up.
        side.extend(rng.bool().then(|| ("devices", "^setup".into())));
    }
    spec
}

fn settings(rng: &mut Rng) -> Vec<(&'static str, String)> {
    let choices: [(_, &[&str]); 6] = [
        ("route", &["frames", "bulk", "offer", "get", "put"]),
        ("rendezvous_threshold", &["0", "1", "1000", "inf"]),
        ("staging_limit", &["64k", "64k", "100k", "1M"]),
        ("staging_memory", &["host", "simdev"]),
        ("max_rails", &["1", "2"]),
        ("unexpected_limit", &["0", "16k", "256k"]),
    ];
    let draw =
        |(name, values): (_, &[&str])| (rng.u8(..3) == 0).then(|| (name, values[rng.usize(..values.len())].into()));
    choices.into_iter().filter_map(draw).collect()
}
