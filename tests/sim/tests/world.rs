//! What a world offers a test: violations, faults, tallies and leaks.

use std::sync::Arc;

use laneway_plugin_api::abi::{Entry, Event};
use laneway_plugin_api::host::{Domain, Logger, Plugin, Port};
use laneway_plugin_api::{
    Armed, Class, Code, Head, Level, LinkId, Operation, Piece, Pointer, Posted, Registration, Result, Span, Value,
};
use laneway_sim::{Call, DEVICE_MEMORY, Fault, PINNED_HOST, Spec, World, engine_entry, transport_entry};

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}

fn domain(world: &World, entry: Entry, device: usize) -> Arc<Domain> {
    // SAFETY: the plugins are built with this ABI.
    let plugin = unsafe { Plugin::link(entry) }.unwrap();
    let mut devices = plugin.discover::<Silent>(&[Value { number: world.id(), ..Value::default() }]).unwrap();
    devices.remove(device).domain.unwrap()
}

/// The kind and status of each event in far more polls than anything is late by.
fn events(port: &mut Port) -> Vec<(u16, i32)> {
    let mut all = Vec::new();
    for _ in 0..100 {
        let mut events = [Event::NONE; 8];
        let count = port.poll(&mut events, true).unwrap();
        all.extend(events[..count].iter().map(|event| (event.kind, event.status())));
    }
    all
}

/// A port with a link to itself.
fn looped(world: &World, device: usize) -> (Port, LinkId) {
    let mut port = domain(world, transport_entry, device).open_port().unwrap();
    let address = port.address().to_vec();
    let link = port.connect(&address).unwrap();
    assert_eq!(events(&mut port).len(), 2);
    (port, link)
}

/// Memory that is never freed, so that any operation may use it.
fn lasting(length: usize) -> Span {
    Span { address: vec![0u64; length.div_ceil(8)].leak().as_mut_ptr().cast(), length }
}

fn register(port: &Port, memory: Span) -> Result<Registration> {
    // SAFETY: the tests register only lasting memory.
    unsafe {
        port.domain().register(
            memory,
            &Pointer::of(Class::HOST, memory),
            Registration::READ | Registration::LOCAL_WRITE,
        )
    }
}

fn piece(from: Span, to: Span) -> Piece {
    Piece { source: from.address as u64, destination: to.address as u64, length: from.length as u64, registration: 0 }
}

/// What the kernel lets the CPU do at an address.
fn rights_at(address: usize) -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let end = |fields: &Vec<&str>| usize::from_str_radix(fields[1], 16).unwrap();
    let mut lines = maps.lines().map(|line| line.splitn(3, ['-', ' ']).collect());
    lines.find(|fields| address < end(fields)).unwrap()[2][..4].into()
}

#[track_caller]
fn assert_violations(world: &World, expected: &[&str]) {
    let found = world.violations();
    let alike = found.len() == expected.len() && found.iter().zip(expected).all(|(found, words)| found.contains(words));
    assert!(alike, "{found:#?}");
}

#[test]
fn calls_beyond_the_claimed_limits_are_violations() {
    let mut spec = Spec::rdma();
    spec.transport[0].capability(Operation::GET).alignment = 8;
    let world = World::new(spec);
    let ((mut port, link), memory) = (looped(&world, 0), lasting(4096));
    let Registration { handle, key } = register(&port, memory).unwrap();
    let good = Piece { length: 100, registration: handle, ..piece(memory, memory) };
    // SAFETY: the memory lasts.
    let mut get = |pieces: &[Piece]| unsafe { port.get(link, pieces, &key, 1) }.map_err(|error| error.code());
    assert_eq!(get(&[Piece { length: 64, ..good }]), Err(Code::Invalid));
    assert_eq!(get(&[good; 5]), Err(Code::Invalid));
    assert_eq!(get(&[Piece { source: good.source + 4, ..good }]), Err(Code::Invalid));
    assert_eq!(get(&[Piece { registration: 0, ..good }]), Err(Code::Invalid));
    assert_eq!([get(&[good]), get(&[good])], [Ok(Posted::Pending), Err(Code::Invalid)]);
    // SAFETY: the memory lasts.
    assert!(unsafe { port.offer(link, &[memory], &Class::HOST, 2) }.is_err());
    let address = port.address().to_vec();
    let early = port.connect(&address).unwrap();
    assert!(port.reserve(early, 8).is_err() && port.reserve(99, 8).is_err());
    assert_violations(
        &world,
        &[
            "64 bytes",
            "5 entries",
            "multiple of 8",
            "unregistered",
            "token 1",
            "not claimed",
            "before it was up",
            "link 99",
        ],
    );
    assert_eq!((world.calls(Call::Get), world.bytes_on("sim0", Call::Get)), (1, 100));
}

#[test]
fn device_memory_is_reached_only_through_the_engine() {
    let world = World::new(Spec::staged());
    let engine = domain(&world, engine_entry, 0);
    let (mut port, buffer) = (engine.open_port().unwrap(), world.device_buffer(0, 3));
    let (device, pinned) = (buffer.span(), engine.allocate(&PINNED_HOST, 3).unwrap());
    assert_eq!(engine.query(device.address as u64 + 2, false).map(|found| found.class), Some(DEVICE_MEMORY));
    assert_eq!(rights_at(device.address.addr()), "---p");

    buffer.write(b"abc");
    // SAFETY: the world checks its own memory before touching it, and the rest lasts.
    let copy = |port: &mut Port, to, class| unsafe { port.copy(&[piece(device, to)], &DEVICE_MEMORY, &class, 1) };
    assert_eq!(copy(&mut port, pinned, PINNED_HOST), Ok(Posted::Pending));
    assert_eq!(events(&mut port), [(Event::COMPLETION, 0)]);
    // SAFETY: pinned memory is the host's, and the copy is over.
    assert_eq!(unsafe { std::slice::from_raw_parts(pinned.address, 3) }, b"abc");

    assert!(copy(&mut port, lasting(3), PINNED_HOST).is_err() && copy(&mut port, lasting(3), Class::HOST).is_err());
    copy(&mut port, pinned, PINNED_HOST).unwrap();
    drop(buffer);
    assert_eq!(events(&mut port), [(Event::COMPLETION, Code::Invalid as i32)]);
    assert_violations(&world, &["passed as host+pinned", "not claimed", "after it was freed"]);
    assert_eq!(world.leaks(), ["simdev0: an allocation of 3 bytes of host+pinned"]);
}

#[test]
fn faults_strike_the_calls_that_they_name() {
    let world = World::new(Spec::offer().with_rails(2));
    let ((mut port, link), (other, _), memory) = (looped(&world, 0), looped(&world, 1), lasting(8));
    world.refuse(Fault::all(Call::Register, Code::Exhausted).on("sim0").after(1));
    let taken = [&other, &port, &port, &port, &other].map(|port| register(port, memory).is_ok());
    assert_eq!(taken, [true, true, false, false, true]);
    world.clear_faults();
    assert!(register(&port, memory).is_ok());

    world.refuse(Fault::next(Call::Frame, Code::Failed));
    assert_eq!(port.send(link, Head(0, 0), &[], false), Posted::Busy);
    assert_eq!([port.reserve(link, 8).is_ok(), port.reserve(link, 8).is_ok()], [false, true]);

    let refusal = Fault::next(Call::Fetch, Code::RefusedClasses);
    for (fault, completions) in [(refusal.clone(), 1), (refusal.by_completion(), 2)] {
        world.refuse(fault);
        // SAFETY: the memory lasts.
        let fetched = unsafe {
            let ticket = port.offer(link, &[memory], &Class::HOST, 1).unwrap().unwrap();
            port.fetch(link + 1, &ticket, &[lasting(8)], &Class::HOST, 2)
        };
        assert_eq!(fetched.is_ok(), completions == 2);
        assert_eq!(events(&mut port), [(Event::COMPLETION, Code::RefusedClasses as i32)].repeat(completions));
    }
    assert_violations(&world, &[]);
}

#[test]
fn a_pause_delays_and_a_cut_loses_what_is_on_one_rail() {
    let world = World::new(Spec::frames().with_rails(2));
    let ((mut port, link), (mut other, _)) = (looped(&world, 0), looped(&world, 1));
    assert_eq!(port.reaches(other.address()).unwrap_err().code(), Code::Unreachable);
    world.pause("sim0");
    assert_eq!(port.send(link, Head(0, 0), &[], false), Posted::Done);
    assert_eq!(events(&mut port), []);
    assert!(matches!(port.arm(), Ok(Armed::Asleep(Some(_)))));
    world.resume("sim0");
    assert_eq!(port.arm(), Ok(Armed::Busy));
    assert_eq!(events(&mut port), [(Event::FRAME, 0)]);

    assert_eq!(port.send(link, Head(0, 0), &[], false), Posted::Done);
    world.cut("sim0");
    assert_eq!(events(&mut port), [(Event::LINK_DOWN, Code::LinkDown as i32); 2]);
    assert_eq!(events(&mut other), []);
    assert_eq!(world.leaks(), ["sim1: link 0", "sim1: link 1"]);
}

#[test]
fn a_seed_fixes_every_liberty() {
    let history = |seed| {
        let world = World::new(Spec { seed, ..Spec::frames() });
        let (mut port, link) = looped(&world, 0);
        let step = |_| (port.send(link, Head(0, 0), &[0; 4000], true), port.poll(&mut [Event::NONE; 8], false));
        (0..100).map(step).collect::<Vec<_>>()
    };
    assert_eq!(history(1), history(1));
    assert_ne!(history(1), history(2));
    for answer in [Posted::Done, Posted::Pending, Posted::Busy] {
        assert!(history(1).iter().any(|(posted, _)| *posted == answer), "{answer:?}");
    }
}
