//! Random problems, checked against the capabilities themselves and against a search of every route.

use std::sync::mpsc;
use std::time::Duration;

use fastrand::Rng;
use laneway_config::Settings;
use laneway_plugin_api::{Capability, Class, DeviceFlags, Operation};

use super::{Buffer, DeviceModel, Disabled, End, Goal, Hop, Lane, Part, Policy, Problem, Route, Side, Stage, Table};

const SEEDS: u64 = 300;
const GPU: Class = Class::named("gpu");
const PINNED: Class = Class::HOST.with(Class::PINNED);
const CLASSES: [Class; 5] = [Class::HOST, Class::HOST, PINNED, GPU, GPU.on(1)];
const CROSSINGS: [Operation; 5] =
    [Operation::FRAMES, Operation::BULK, Operation::OFFER, Operation::GET, Operation::PUT];

/// What a [`Problem`] borrows.
struct Case {
    sides: [Side; 2],
    buffers: [Buffer; 2],
    goal: Goal,
    disabled: Vec<Disabled>,
    policy: Policy,
}

/// A number below `2^bits` whose magnitude is evenly spread.
fn magnitude(rng: &mut Rng, bits: u32) -> u64 {
    rng.u64(..) >> (64 - rng.u32(1..=bits))
}

fn capability(rng: &mut Rng, operation: Operation, [source, destination]: [Class; 2], is_extreme: bool) -> Capability {
    let bits = if is_extreme { 64 } else { 22 };
    let min_size = if rng.bool() { 0 } else { magnitude(rng, if is_extreme { 64 } else { 10 }) };
    let mut cost = || if is_extreme { [0.0, 1e-300, 1.0, 9.9e11][rng.usize(..4)] } else { rng.f64() * 2000.0 };
    let (latency, overhead, registration_ns, per_byte) = (cost(), cost(), cost(), cost());
    let bandwidth = if is_extreme { [1e-9, 1.0, 9.9e8][rng.usize(..3)] } else { 0.5 + rng.f64() * 50.0 };
    Capability {
        flags: rng.u32(..2),
        source,
        destination,
        min_size,
        max_size: if rng.bool() { u64::MAX } else { min_size.saturating_add(magnitude(rng, bits)).max(1) },
        piece_size: if rng.bool() { 0 } else { magnitude(rng, bits) },
        alignment: if rng.bool() { 1 } else { 1 << rng.u32(..bits / 2) },
        registration_ns,
        registration_ns_per_byte: per_byte / 1e5,
        ..Capability::new(operation, latency, overhead, bandwidth)
    }
}

fn device(plugin: &str, number: usize, capabilities: Vec<Capability>) -> DeviceModel {
    let is_transport = plugin != "engine";
    let flags = if plugin == "near" { DeviceFlags::SAME_HOST } else { DeviceFlags::NETWORK }.0;
    let staging = if is_transport { vec![] } else { vec![PINNED, GPU] };
    DeviceModel {
        plugin: plugin.into(),
        name: format!("d{number}"),
        is_transport,
        flags,
        capabilities,
        claimed: vec![],
        staging,
    }
}

fn side(rng: &mut Rng, is_extreme: bool) -> Side {
    let draw_device = |number| {
        let plugin = if number == 0 { "far" } else { ["far", "near", "engine", "engine"][rng.usize(..4)] };
        let mut claims = Vec::new();
        if plugin != "engine" {
            claims.push(capability(rng, Operation::FRAMES, [Class::HOST; 2], is_extreme));
        }
        for _ in 0..rng.usize(..10) {
            let operation = if plugin == "engine" { Operation::COPY } else { CROSSINGS[rng.usize(1..5)] };
            let classes =
                [(); 2].map(|()| [Class::HOST, Class::HOST, PINNED, GPU.on(Class::ANY_DEVICE), GPU][rng.usize(..5)]);
            claims.push(capability(rng, operation, classes, is_extreme));
        }
        device(plugin, number, claims)
    };
    let devices = (0..5).map(draw_device).collect();
    let bits = if is_extreme { 64 } else { 22 };
    Side { devices, eager_limit: magnitude(rng, bits), staging_piece: magnitude(rng, bits).max(1), ..Side::default() }
}

fn policy(changes: &[(&str, &str)]) -> Policy {
    let mut settings = Settings::default();
    for (name, value) in changes {
        settings.set(name, value).unwrap();
    }
    Policy {
        route: settings.route().cloned(),
        rendezvous_threshold: settings.rendezvous_threshold(),
        prefer_eager: settings.prefer_eager(),
        costs: Vec::new(),
        local_rendezvous_threshold: settings.local_rendezvous_threshold(),
        staging_memory: settings.staging_memory().map(String::from),
        max_rails: settings.max_rails(),
    }
}

impl Case {
    fn draw(rng: &mut Rng, is_extreme: bool) -> Case {
        let choices: [(_, &[_]); 4] = [
            ("route", &["far", "near", "get", "far/bulk", "near/frames"]),
            ("rendezvous_threshold", &["0", "100", "64k", "inf"]),
            ("staging_memory", &["host", "gpu"]),
            ("max_rails", &["1", "2"]),
        ];
        let draw = |(name, values): (_, &[_])| (rng.u8(..3) == 0).then(|| (name, values[rng.usize(..values.len())]));
        let policy = policy(&choices.into_iter().filter_map(draw).collect::<Vec<_>>());
        let mut buffers = [(); 2].map(|()| Buffer { class: CLASSES[rng.usize(..5)], scattered: rng.u8(..5) == 0 });
        let goal = [Goal::Send, Goal::Send, Goal::Fetch(None), Goal::Fetch(None), Goal::Unload][rng.usize(..5)];
        if goal == Goal::Unload {
            buffers = [Buffer::HOST, Buffer::of(GPU)];
        }
        Case { sides: [(); 2].map(|()| side(rng, is_extreme)), buffers, goal, disabled: Vec::new(), policy }
    }

    fn problem(&self) -> Problem<'_> {
        let Case { sides: [sender, receiver], buffers: [source, destination], goal, disabled, policy } = self;
        let (control, source, destination) = (Lane { sender: 0, receiver: 0 }, *source, *destination);
        Problem { sender, receiver, control, source, destination, goal: *goal, disabled, policy, peers: 2 }
    }

    fn hops(&self, route: &Route) -> Vec<Hop> {
        let [source, destination] = self.buffers.map(|buffer| buffer.class);
        let (from, to) =
            (route.stage_out.map_or(source, |it| it.class), route.stage_in.map_or(destination, |it| it.class));
        let out = route.stage_out.map(|it| Hop::Copy { end: End::Sender, device: it.device, from: source, to: from });
        let into =
            route.stage_in.map(|it| Hop::Copy { end: End::Receiver, device: it.device, from: to, to: destination });
        // An eager payload lands in host memory, whatever the receiver's buffer is.
        let to = if route.eager { Class::HOST } else { to };
        let from = if route.eager { Class::HOST } else { from };
        let crossings =
            route.rails.iter().map(|rail| Hop::Cross { lane: rail.lane, operation: route.operation, from, to });
        out.into_iter().chain(crossings).chain(into).collect()
    }

    /// Whether the devices of a hop claim a piece, and nothing has disabled the hop.
    fn allows(&self, hop: Hop, offset: u64, length: u64) -> bool {
        let claims = |side: usize, device: u8, operation, from, to| {
            self.sides[side].devices[usize::from(device)].capabilities.iter().any(|it| {
                let is_within =
                    (it.min_size..=it.max_size).contains(&length) && offset.is_multiple_of(it.alignment.into());
                (it.operation == operation && it.source.admits(&from) && it.destination.admits(&to))
                    && (is_within || operation == Operation::FRAMES)
            })
        };
        let is_struck = |what| self.disabled.iter().any(|disabled| disabled.what == what);
        !is_struck(Part::Hop(hop))
            && match hop {
                Hop::Copy { end, device, from, to } => {
                    let side = usize::from(end == End::Receiver);
                    claims(side, device, Operation::COPY, from, to) && length <= self.sides[side].staging_piece
                }
                Hop::Cross { lane, operation, from, to } => {
                    let by_cpu = CROSSINGS[..2].contains(&operation);
                    let plugin = |side: usize, device: u8| &self.sides[side].devices[usize::from(device)].plugin;
                    (!is_struck(Part::Lane(lane)) && plugin(0, lane.sender) == plugin(1, lane.receiver))
                        && (claims(0, lane.sender, operation, from, to)
                            && claims(1, lane.receiver, operation, from, to))
                        && (!by_cpu || (from.is_host() && to.is_host() && length <= super::MAX_PAYLOAD))
                }
            }
    }

    /// Whether any path carries `size` bytes as one piece, found by trying every stage, lane and operation.
    fn has_path(&self, size: u64) -> bool {
        let ends = |side: usize, end| {
            let buffer = self.buffers[side];
            let engines = (0..).zip(&self.sides[side].devices).filter(|(_, it)| !it.is_transport);
            let stages =
                engines.flat_map(|(device, _)| [Class::HOST, PINNED, GPU].map(|class| Stage { device, class }));
            let works = |&Stage { device, class }: &Stage| {
                let (from, to) = if side == 0 { (buffer.class, class) } else { (class, buffer.class) };
                !buffer.class.is_host() && self.allows(Hop::Copy { end, device, from, to }, 0, size)
            };
            stages.filter(works).map(|stage| Buffer::of(stage.class)).chain([buffer]).collect::<Vec<_>>()
        };
        let (exits, entries) = (ends(0, End::Sender), ends(1, End::Receiver));
        if self.goal == Goal::Unload {
            return entries.iter().any(|entry| entry.class.is_host());
        }
        let crosses = |from: &Buffer, to: &Buffer| {
            let operations = &CROSSINGS[..if from.scattered || to.scattered { 2 } else { 5 }];
            (0..25).map(|at| Lane { sender: at / 5, receiver: at % 5 }).any(|lane| {
                let hop = |&operation| Hop::Cross { lane, operation, from: from.class, to: to.class };
                operations.iter().map(hop).any(|hop| self.allows(hop, 0, size))
            })
        };
        exits.iter().any(|exit| entries.iter().any(|entry| crosses(exit, entry)))
    }

    /// Cuts `size` bytes as a transfer would, skipping the middle of a long one.
    fn assert_pieces_fit(&self, route: &Route, size: u64, rng: &mut Rng) {
        let (hops, mut offset) = (self.hops(route), 0);
        assert!((route.first..=route.last).contains(&size));
        while offset < size {
            let beyond = (size - offset).saturating_sub(route.max_piece.saturating_mul(3));
            offset += beyond - beyond % route.alignment;
            let share = rng.choice(&route.rails).map_or(1.0, |rail| rail.share);
            let wanted = ((size as f64 * share).ceil() as u64).saturating_add(route.alignment);
            let length = if route.eager { size } else { route.cut(size - offset, wanted) };
            assert!((1..=size - offset).contains(&length), "{length} at {offset} of {size} by {route:?}");
            for &hop in &hops {
                assert!(self.allows(hop, offset, length), "{hop:?}: {length} at {offset} of {size} by {route:?}");
            }
            offset += length;
            if share < 0.01 {
                return;
            }
        }
    }
}

/// Sizes on both sides of every threshold, and some more.
fn sizes(table: &Table, rng: &mut Rng) -> Vec<u64> {
    let edges = table.rows.iter().flat_map(|&(first, _)| [first.saturating_sub(1), first, first.saturating_add(1)]);
    edges.chain((0..10).map(|_| magnitude(rng, 34))).chain([isize::MAX as u64]).filter(|&size| size < 1 << 63).collect()
}

/// Tests cases of which every fourth has figures at the limits of sanity.
fn for_each_case(test: impl Fn(Case, &mut Rng)) {
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let case = Case::draw(&mut rng, seed % 4 == 3);
        assert!(case.sides.iter().all(Side::is_sane));
        test(case, &mut rng);
    }
}

#[test]
fn every_piece_keeps_the_limits_of_every_hop() {
    for_each_case(|case, rng| {
        let table = Table::plan(&case.problem());
        assert!(table.rows[0].0 == 0 && table.rows.is_sorted_by(|a, b| a.0 < b.0));
        for size in sizes(&table, rng) {
            let Some(route) = table.route(size) else { continue };
            assert!(route.rails.len() <= case.policy.max_rails);
            assert!(!route.eager || (case.goal == Goal::Send && size <= case.sides[1].eager_limit));
            case.assert_pieces_fit(route, size, rng);
        }
    });
}

#[test]
fn a_runner_up_keeps_every_limit_and_never_overrules_a_setting_or_an_eager_route() {
    let ranges = std::cell::Cell::new(0);
    for_each_case(|case, rng| {
        let case = Case { goal: Goal::Send, buffers: [Buffer::HOST; 2], ..case };
        let (table, all) = (Table::plan(&case.problem()), case.problem().rivals(64));
        assert!(all.is_empty() || (case.policy.route.is_none() && case.policy.rendezvous_threshold.is_none()));
        assert!(all.is_sorted_by(|a, b| a.last < b.first));
        for rivals in &all {
            for size in [rivals.first, rivals.last].into_iter().filter(|&size| size < 1 << 63) {
                let (guess, other) = (table.route(size).unwrap(), &rivals.routes[1]);
                assert!(guess.eager == rivals.routes[0].eager && (other.eager || !guess.eager));
                assert!(!other.eager || size <= case.sides[1].eager_limit);
                case.assert_pieces_fit(other, size, rng);
            }
        }
        ranges.set(ranges.get() + all.len());
    });
    assert!(ranges.get() > 100, "{ranges:?}");
}

#[test]
fn a_size_that_any_path_carries_has_a_route_and_any_other_an_error_that_says_why() {
    for_each_case(|case, rng| {
        let (problem, table) = (case.problem(), Table::plan(&case.problem()));
        for size in sizes(&table, rng).into_iter().filter(|&size| size > 0 && table.route(size).is_none()) {
            assert!(!case.has_path(size), "{size} bytes have no route");
            let text = problem.no_route(size).to_string();
            assert!(text.lines().count() > 1, "{text}");
            assert!(case.goal == Goal::Unload || text.contains("far/d0 frames"), "{text}");
        }
    });
}

#[test]
fn a_copy_that_no_size_fits_is_named_in_the_error() {
    let copy = Capability { destination: GPU, min_size: 5000, ..Capability::new(Operation::COPY, 1.0, 1.0, 1.0) };
    let side = Side {
        devices: vec![device("engine", 0, vec![copy])],
        eager_limit: 8192,
        staging_piece: 4096,
        ..Side::default()
    };
    let (sides, buffers) = ([side.clone(), side], [Buffer::HOST, Buffer::of(GPU)]);
    let case = Case { sides, buffers, goal: Goal::Unload, disabled: Vec::new(), policy: policy(&[]) };
    let text = case.problem().no_route(6000).to_string();
    assert!(text.contains("engine copy from host to gpu:0"), "{text}");
}

#[test]
fn the_route_is_the_cheapest_of_those_that_follow_the_most_settings() {
    for_each_case(|case, rng| {
        let problem = case.problem();
        let (table, routes) = (Table::plan(&problem), problem.routes(&mut |_, _| {}));
        for size in sizes(&table, rng) {
            let rank = |route: &Route| (problem.objections(route, size), route.cost.at(size));
            let able = routes.iter().filter(|route| (route.first..=route.last).contains(&size));
            let best = able.map(rank).min_by(|a, b| a.partial_cmp(b).unwrap());
            match (table.route(size).map(rank), best) {
                (Some(chosen), Some(best)) => {
                    assert!(chosen.0 == best.0 && chosen.1 <= best.1 * (1.0 + 1e-9), "{size}: {chosen:?} {best:?}");
                }
                (chosen, best) => assert_eq!(chosen, best),
            }
        }
    });
}

#[test]
fn what_is_struck_out_is_never_used_again_and_is_explained() {
    for_each_case(|mut case, rng| {
        let size = magnitude(rng, 22).max(1);
        for disabled in 0..6 {
            let Some(route) = Table::plan(&case.problem()).route(size).cloned() else {
                return assert!(!case.has_path(size));
            };
            case.assert_pieces_fit(&route, size, rng);
            let what = match rng.choice(case.hops(&route)).unwrap() {
                Hop::Cross { lane, .. } if rng.bool() && lane != case.problem().control => Part::Lane(lane),
                hop => Part::Hop(hop),
            };
            let reason = format!("disabled {disabled}");
            case.disabled.push(Disabled { what, reason: reason.as_str().into() });
            assert!(route.eager || case.problem().no_route(size).to_string().contains(&reason), "{what:?}");
        }
    });
}

#[test]
fn a_setting_is_followed_or_else_noted() {
    for_each_case(|case, _| {
        let (table, notes) = (Table::plan(&case.problem()), case.problem().explain().notes);
        let mut unmet = [("`rendezvous_threshold`", false), ("`route`", false)];
        for (at, (first, route)) in table.rows.iter().enumerate() {
            let (Some(route), last) = (route, table.rows.get(at + 1).map_or(u64::MAX, |next| next.0 - 1)) else {
                continue;
            };
            if let (Some(threshold), Goal::Send) = (case.policy.rendezvous_threshold, case.goal) {
                unmet[0].1 |= if route.eager { last >= threshold } else { *first < threshold };
            }
            if let (Some(forced), Some(rail)) = (&case.policy.route, route.rails.first()) {
                let plugin = &case.sides[0].devices[usize::from(rail.lane.sender)].plugin;
                unmet[1].1 |= forced.transport.as_ref().is_some_and(|name| name != plugin)
                    || forced.operation.as_ref().is_some_and(|name| name != route.operation.name());
            }
        }
        for (setting, is_unmet) in unmet {
            assert_eq!(notes.iter().any(|note| note.contains(setting)), is_unmet, "{setting} in {notes:?}");
        }
    });
}

/// Plans and explains with the largest side that a peer may describe, whose devices `fill` makes.
fn plan_with_largest_peer(buffer: Buffer, fill: fn(usize, usize) -> (&'static str, Capability)) {
    let (done, waiting) = mpsc::channel();
    std::thread::spawn(move || {
        let claim = |operation, source, destination| Capability {
            source,
            destination,
            ..Capability::new(operation, 1.0, 1.0, 1.0)
        };
        let ours = (0..4).map(|at| device("far", at, CROSSINGS.map(|it| claim(it, Class::HOST, Class::HOST)).into()));
        let ours = ours.chain([device("engine", 4, vec![claim(Operation::COPY, GPU, Class::HOST)])]).collect();
        let largest = |at| {
            let claims = (0..DeviceModel::MAX_CAPABILITIES).map(|claim| fill(at, claim).1).collect();
            let staging = (0..DeviceModel::MAX_STAGING as u32).map(|flags| Class::HOST.with(flags)).collect();
            DeviceModel { staging, ..device(fill(at, 0).0, at, claims) }
        };
        let sides = [ours, (0..Side::MAX_DEVICES).map(largest).collect()];
        let sides = sides.map(|devices| Side { devices, eager_limit: 8192, staging_piece: 1 << 20, ..Side::default() });
        assert!(sides.iter().all(Side::is_sane));
        let case = Case { sides, buffers: [buffer; 2], goal: Goal::Send, disabled: Vec::new(), policy: policy(&[]) };
        done.send((Table::plan(&case.problem()).rows.len(), case.problem().explain().thresholds.len()))
    });
    let (rows, thresholds) = waiting.recv_timeout(Duration::from_secs(30)).expect("planning ends");
    assert_eq!(rows, thresholds);
}

#[test]
fn planning_ends_though_every_claim_of_a_peer_has_its_own_limits() {
    plan_with_largest_peer(Buffer::HOST, |device, claim| {
        let number = (device * DeviceModel::MAX_CAPABILITIES + claim) as u64;
        let base = Capability::new(CROSSINGS[claim % 5], number as f64, 1.0, 1.0);
        ("far", Capability { min_size: number, max_size: 100_000 + number, ..base })
    });
}

#[test]
fn planning_ends_though_none_of_a_peers_many_stages_leads_anywhere() {
    plan_with_largest_peer(Buffer::of(GPU), |device, claim| {
        let base = Capability::new(CROSSINGS[claim % 5], 1.0, 1.0, 1.0);
        match device % 2 {
            0 => ("far", Capability { source: GPU.on(9), ..base }),
            _ => ("engine", Capability { operation: Operation::COPY, destination: GPU, ..base }),
        }
    });
}
