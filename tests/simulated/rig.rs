//! Two workers in one simulated world.

use std::sync::{Arc, Mutex};

use laneway::{Access, Context, Endpoint, KeptMessage, Region, RemoteRegion, Worker};
use laneway_plugin_api::abi::Entry;
use laneway_sim::{Spec, World};
use laneway_testing::pair::{settings, step_until};

use crate::log::take_warnings;
use crate::memory::{Ended, Memory, Pending};

/// The id of the active messages that a rig keeps.
pub const ACTIVE: u32 = 1;

pub type Changes<'a> = &'a [(&'a str, &'a str)];

pub struct Rig {
    pub world: World,
    pub workers: [Worker; 2],
    inboxes: [Arc<Mutex<Vec<KeptMessage>>>; 2],
}

/// Runs a test, and then requires that no call broke the plugins' contract and that they have had everything back.
#[track_caller]
pub fn with_rig(spec: Spec, changes: Changes, test: impl FnOnce(&Rig)) {
    with_unlike_rig(spec, [changes; 2], test);
}

/// The same, with settings for each side.
#[track_caller]
pub fn with_unlike_rig(spec: Spec, changes: [Changes; 2], test: impl FnOnce(&Rig)) {
    take_warnings();
    let world = World::new(spec);
    let (workers, inboxes) = (changes.map(|changes| worker(&world, changes)), Default::default());
    // After a panic the workers may still hold buffers that are gone, so they must not make progress as they drop.
    let rig = std::mem::ManuallyDrop::new(Rig { world, workers, inboxes });
    for (worker, inbox) in rig.workers.iter().zip(rig.inboxes.clone()) {
        worker.set_handler(ACTIVE, move |_, message| inbox.lock().unwrap().push(message.keep()));
    }
    test(&rig);
    let Rig { world, workers, inboxes } = std::mem::ManuallyDrop::into_inner(rig);
    drop((workers, inboxes));
    assert_eq!(world.violations(), [""; 0], "violations");
    assert_eq!(world.leaks(), [""; 0], "leaks");
}

/// A worker with a context of its own.
pub fn worker(world: &World, changes: Changes) -> Worker {
    let id = world.id().to_string();
    // What the cache keeps depends on the allocator, which no seed decides.
    let ours = [("devices", "all"), ("registration_cache", "0"), ("sim.world", &id), ("simdev.world", &id)];
    let plugins: [Entry; 2] = [laneway_sim::transport_entry, laneway_sim::engine_entry];
    // SAFETY: the plugins are built with this very ABI.
    let context = unsafe { Context::with_plugins(settings(&[&ours, changes].concat()), &plugins) };
    context.unwrap().worker().unwrap()
}

impl Rig {
    /// One side's endpoint to the other.
    pub fn connect(&self, side: usize) -> Endpoint<'_> {
        self.workers[side].connect(&self.workers[1 - side].address()).unwrap()
    }

    /// Both endpoints, once they are connected.
    pub fn connected(&self) -> [Endpoint<'_>; 2] {
        let endpoints = [0, 1].map(|side| self.connect(side));
        endpoints.iter().for_each(|endpoint| drop(self.succeed(Box::new(endpoint.connected()))));
        endpoints
    }

    #[track_caller]
    pub fn until(&self, mut is_over: impl FnMut() -> bool) {
        step_until(&self.workers.each_ref(), || {
            assert_eq!(self.world.violations(), [""; 0], "violations");
            is_over()
        });
    }

    pub fn step(&self, times: usize) {
        let mut left = 0..times;
        self.until(|| left.next().is_none());
    }

    #[track_caller]
    pub fn finish(&self, request: Pending) -> Ended {
        self.until(|| request.is_done());
        request.end()
    }

    #[track_caller]
    pub fn succeed(&self, request: Pending) -> Ended {
        let ended = self.finish(request);
        assert_eq!(ended.error, None);
        ended
    }

    /// The active messages that have reached a side since the last call.
    pub fn take_active(&self, side: usize) -> Vec<KeptMessage> {
        std::mem::take(&mut self.inboxes[side].lock().unwrap())
    }

    /// Opens memory at one side to the other, gaps and all. The memory must outlive the region.
    pub fn expose(&self, side: usize, memory: &Memory) -> (Region, RemoteRegion) {
        let length = memory.ranges().last().unwrap().end as usize;
        // SAFETY: the caller keeps the memory, and only ever copies out of it.
        let region = unsafe { self.workers[side].context().register_raw(memory.address(), length, Access::ALL) };
        let region = region.unwrap();
        let remote = self.workers[1 - side].context().open_remote(&region.key()).unwrap();
        (region, remote)
    }
}
