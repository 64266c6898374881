//! Steady traffic allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::{Logger, Plugin};
use laneway_plugin_api::{Head, Level, Posted};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}

#[test]
fn steady_traffic_allocates_nothing() {
    // SAFETY: the plugin is built with this ABI.
    let plugin = unsafe { Plugin::link(laneway_self::entry) }.unwrap();
    let mut port = plugin.discover::<Silent>(&[]).unwrap().remove(0).domain.unwrap().open_port().unwrap();
    let address = port.address().to_vec();
    let (link, mut events) = (port.connect(&address).unwrap(), [Event::NONE; 32]);
    assert_eq!(port.poll(&mut events, true), Ok(2));
    let mut allocations_in = |rounds| {
        let before = ALLOCATIONS.get();
        for _ in 0..rounds {
            (0..20).for_each(|_| assert_eq!(port.send(link, Head(1, 2), &[7; 1000], false), Posted::Done));
            assert_eq!(port.poll(&mut events, false), Ok(20));
        }
        ALLOCATIONS.get() - before
    };
    assert!(allocations_in(2) > 0);
    assert_eq!(allocations_in(1000), 0);
}
