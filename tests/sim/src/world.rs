//! A test's handle on its world.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use laneway_plugin_api::{Class, Code, Span};

use crate::memory::covers;
use crate::state::{Shared, State, lock};
use crate::{Call, DEVICE_MEMORY, Fault, Madness, Spec, Tally};

static WORLDS: Mutex<BTreeMap<u64, Shared>> = Mutex::new(BTreeMap::new());

pub(crate) fn find(id: u64) -> Option<Shared> {
    lock(&WORLDS).get(&id).cloned()
}

/// The devices, links and memory that one test's contexts share. A method that takes a device's name panics if there
/// is no such device.
pub struct World {
    id: u64,
    state: Shared,
}

impl World {
    /// Makes a world, which plugins can find until it is dropped.
    pub fn new(spec: Spec) -> World {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let state = Arc::new(Mutex::new(State::new(id, spec)));
        lock(&WORLDS).insert(id, state.clone());
        World { id, state }
    }

    /// The value for the settings `sim.world` and `simdev.world`. A plugin whose setting is left at 0 has no devices.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Zeroed memory on the engine's device of that number, as an application would allocate it.
    pub fn device_buffer(&self, device: u32, length: usize) -> DeviceBuffer {
        let class = DEVICE_MEMORY.on(device);
        let span = lock(&self.state).add_allocation(None, class, length).expect("address space is left");
        DeviceBuffer { state: self.state.clone(), span, class }
    }

    /// The first hundred calls that broke the contract or a claimed limit. Each also failed as invalid.
    pub fn violations(&self) -> Vec<String> {
        lock(&self.state).violations.clone()
    }

    /// The allocations, registrations and links that the plugins have given out and not had back.
    pub fn leaks(&self) -> Vec<String> {
        let state = lock(&self.state);
        let held = state.memory.held().chain(state.network.held());
        held.map(|(site, what)| format!("{}: {what}", state.name(site))).collect()
    }

    /// All the rights with which a byte is registered.
    pub fn rights_at(&self, byte: *const u8) -> u32 {
        let state = lock(&self.state);
        let holding = state
            .memory
            .registrations
            .values()
            .filter(|it| covers(it.span, Span { address: byte.cast_mut(), length: 1 }));
        holding.fold(0, |all, it| all | it.access)
    }

    /// What the devices have been asked to do.
    pub fn tallies(&self) -> Vec<Tally> {
        let state = lock(&self.state);
        let tallies = state.tallies.iter().map(|(&(call, device, source, destination), &(calls, bytes))| Tally {
            call,
            device: state.devices[device].spec.name.clone(),
            source,
            destination,
            calls,
            bytes,
        });
        tallies.collect()
    }

    /// How many calls of a kind were taken, on all devices.
    pub fn calls(&self, call: Call) -> u64 {
        self.tallies().iter().filter(|tally| tally.call == call).map(|tally| tally.calls).sum()
    }

    /// The bytes of those calls.
    pub fn bytes(&self, call: Call) -> u64 {
        self.tallies().iter().filter(|tally| tally.call == call).map(|tally| tally.bytes).sum()
    }

    /// The bytes of one device's calls of a kind.
    pub fn bytes_on(&self, device: &str, call: Call) -> u64 {
        let device = self.device(device);
        let state = lock(&self.state);
        state.tallies.iter().filter(|(key, _)| (key.0, key.1) == (call, device)).map(|(_, (_, bytes))| bytes).sum()
    }

    /// Starts counting afresh.
    pub fn clear_tallies(&self) {
        lock(&self.state).tallies.clear();
    }

    /// Takes down every link of a device, and loses what was on its way. New links work unless they are refused.
    pub fn cut(&self, device: &str) {
        let device = self.device(device);
        lock(&self.state).network.cut(device);
    }

    /// Runs `open`, and returns its result with the process that the ports which it opened belong to.
    pub fn spawn<T>(&self, open: impl FnOnce() -> T) -> (T, Process) {
        let first = lock(&self.state).next_serial();
        let opened = open();
        (opened, Process(first..lock(&self.state).next_serial()))
    }

    /// Ends a process as its peers see it: what has reached them stays, its links go down, and no new one comes up.
    pub fn kill(&self, process: &Process) {
        lock(&self.state).network.kill(process.0.clone());
    }

    /// Whether nothing is on its way: no frame, event, access or copy.
    pub fn is_still(&self) -> bool {
        lock(&self.state).is_still()
    }

    /// Stops a device of either plugin: it takes calls until it is busy, and delivers nothing. A recall, a forced
    /// close and a cut still work.
    pub fn pause(&self, device: &str) {
        let device = self.device(device);
        lock(&self.state).devices[device].paused = true;
    }

    /// Lets a paused device go on.
    pub fn resume(&self, device: &str) {
        let device = self.device(device);
        lock(&self.state).devices[device].paused = false;
    }

    /// Has the next link that is started wait at its far end, as in a kernel's backlog, with whatever is sent on it.
    pub fn hold_next_accept(&self) {
        lock(&self.state).network.holds_next_accept = true;
    }

    /// Lets every link that was held be accepted.
    pub fn release_accepts(&self) {
        lock(&self.state).network.release_accepts();
    }

    /// Has a transport's device break the contract, or keep it again.
    pub fn madden(&self, device: &str, madness: Option<Madness>) {
        let device = self.device(device);
        lock(&self.state).devices[device].madness = madness;
    }

    /// Keeps one of the application's streams on the engine busy. All others are idle.
    pub fn begin_work(&self, stream: u64) {
        lock(&self.state).work.insert(stream, None);
    }

    /// Ends a stream's work.
    pub fn end_work(&self, stream: u64, succeeds: bool) {
        let work = &mut lock(&self.state).work;
        if succeeds {
            work.remove(&stream);
        } else {
            work.insert(stream, Some(Code::Failed.because("the stream's work failed")));
        }
    }

    /// Adds a fault.
    pub fn refuse(&self, fault: Fault) {
        lock(&self.state).faults.0.push(fault);
    }

    /// Withdraws every fault that [`World::refuse`] added.
    pub fn clear_faults(&self) {
        lock(&self.state).faults.0.clear();
    }

    fn device(&self, name: &str) -> usize {
        let found = lock(&self.state).devices.iter().position(|device| device.spec.name == name);
        found.unwrap_or_else(|| panic!("the world has no device named {name}"))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        lock(&WORLDS).remove(&self.id);
    }
}

/// The ports of one worker, from [`World::spawn`].
pub struct Process(Range<u64>);

/// Pretend device memory. Once it is dropped, a plugin's use of it is a violation.
pub struct DeviceBuffer {
    state: Shared,
    span: Span,
    class: Class,
}

impl DeviceBuffer {
    /// Its first byte, which the CPU must not touch.
    pub fn address(&self) -> *mut u8 {
        self.span.address
    }

    /// Its address and length.
    pub fn span(&self) -> Span {
        self.span
    }

    /// Its class.
    pub fn class(&self) -> Class {
        self.class
    }

    /// A copy of its bytes.
    pub fn read(&self) -> Vec<u8> {
        lock(&self.state).memory.contents(self.span).to_vec()
    }

    /// Lends its bytes to `visit`, which must not call on the world.
    pub fn with<T>(&self, visit: impl FnOnce(&mut [u8]) -> T) -> T {
        visit(lock(&self.state).memory.contents(self.span))
    }

    /// Overwrites its first bytes.
    ///
    /// # Panics
    /// If they do not fit.
    pub fn write(&self, bytes: &[u8]) {
        lock(&self.state).memory.contents(self.span)[..bytes.len()].copy_from_slice(bytes);
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        lock(&self.state).memory.retire(None, self.span);
    }
}
