//! How seldom the core calls a plugin that has nothing to do with a message.

use std::cell::Cell;
use std::time::Duration;

use laneway_config::Settings;
use laneway_core::Context;
use laneway_core::simulation::Simulation;
use laneway_plugin_api::{
    Armed, Capability, Class, Device, Domain, Events, MemoryEngine, Operation, Piece, Pointer, Port, Posted, Result,
    Span, Token, Values, export_plugin,
};

thread_local! {
    static POLLS: Cell<usize> = const { Cell::new(0) };
    static QUERIES: Cell<usize> = const { Cell::new(0) };
}

/// The engine calls the first half host memory for good, and the last quarter its own.
static MEMORY: [u8; 64] = [0; 64];
const OWN: Class = Class::named("counted");

struct Counted;

export_plugin!(memory_engine "counted": Counted);

fn offset_of(address: u64) -> usize {
    (address as usize).wrapping_sub(MEMORY.as_ptr().addr())
}

impl Domain for Counted {
    type Port = Counted;

    fn discover(_: &Values) -> Result<Vec<Device<Counted>>> {
        let copy = Capability { destination: OWN, ..Capability::new(Operation::COPY, 1.0, 1.0, 1.0) };
        Ok(vec![Device::usable("only", Counted, vec![copy])])
    }

    fn open_port(&self) -> Result<Counted> {
        Ok(Counted)
    }

    fn host_range(&self, address: u64) -> Option<Span> {
        QUERIES.set(QUERIES.get() + 1);
        (offset_of(address) < 32).then_some(Span { address: MEMORY.as_ptr().cast_mut(), length: 32 })
    }

    fn query(&self, address: u64, _: bool) -> Option<Pointer> {
        let own = Span { address: MEMORY[48..].as_ptr().cast_mut(), length: 16 };
        (48..64).contains(&offset_of(address)).then(|| Pointer::of(OWN, own))
    }
}

impl Port for Counted {
    fn poll(&mut self, _: &mut Events<'_>, _: bool) {
        POLLS.set(POLLS.get() + 1);
    }

    fn arm(&mut self) -> Armed {
        Armed::Asleep(None)
    }
}

impl MemoryEngine for Counted {
    unsafe fn copy(&mut self, _: &[Piece], _: &Class, _: &Class, _: Token) -> Result<Posted> {
        Ok(Posted::Done)
    }
}

fn context() -> Context {
    // SAFETY: the plugin is built with this very ABI.
    unsafe { Context::with_plugins(Settings::default(), &[entry]) }.unwrap()
}

#[test]
fn a_quiet_port_is_polled_at_every_rare_step_and_seldom_in_the_burst_that_follows() {
    let (clock, worker) = (Simulation::start(1), context().worker().unwrap());
    let polls_in = |steps: usize, pause: Duration| {
        let before = POLLS.get();
        for _ in 0..steps {
            clock.advance(pause);
            worker.progress();
        }
        POLLS.get() - before
    };
    for _ in 0..3 {
        assert_eq!(polls_in(50, Duration::from_millis(20)), 50);
        assert!(polls_in(100, Duration::ZERO) <= 2);
    }
}

#[test]
fn only_a_range_that_is_host_memory_for_good_is_remembered() {
    let worker = context().worker().unwrap();
    let look = |offset: usize| {
        let before = QUERIES.get();
        (worker.is_host(&MEMORY[offset]), QUERIES.get() > before)
    };
    assert_eq!([0, 31, 32, 32].map(look), [(true, true), (true, false), (true, true), (true, true)]);
    assert_eq!([48, 0].map(look), [(false, true), (true, false)]);
}
