//! Everything in a world, behind one lock.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use laneway_plugin_api::{Class, Code, Error, Result};

use crate::faults::{Doom, Faults};
use crate::memory::Memory;
use crate::transport::Network;
use crate::{Call, DeviceSpec, Madness, Spec};

const MAX_VIOLATIONS: usize = 100;

/// The calls of one kind that a device took, between one pair of classes. Busy and refused calls do not count, but
/// those that fail by completion do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tally {
    /// The kind of call.
    pub call: Call,
    /// The device's name.
    pub device: String,
    /// The memory that bytes leave; plain host where the call does not tell.
    pub source: Class,
    /// The memory that bytes reach; plain host where the call does not tell.
    pub destination: Class,
    /// How many calls there were.
    pub calls: u64,
    /// Their bytes together, less bulk prefixes.
    pub bytes: u64,
}

/// One context's hold on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    /// Its place in [`State::devices`].
    pub(crate) device: usize,
    pub(crate) domain: u64,
}

pub(crate) struct SimDevice {
    pub(crate) spec: DeviceSpec,
    pub(crate) is_engine: bool,
    pub(crate) paused: bool,
    pub(crate) madness: Option<Madness>,
}

/// How many more polls something waits.
#[derive(Clone, Copy)]
pub(crate) struct Delay(pub(crate) u32);

impl Delay {
    /// Counts one poll, and tells whether the wait was over before it.
    pub(crate) fn is_over(&mut self) -> bool {
        let left = self.0;
        self.0 = left.saturating_sub(1);
        left == 0
    }
}

pub(crate) struct State {
    pub(crate) id: u64,
    pub(crate) spec: Spec,
    pub(crate) devices: Vec<SimDevice>,
    pub(crate) random: fastrand::Rng,
    pub(crate) memory: Memory,
    pub(crate) network: Network,
    pub(crate) faults: Faults,
    pub(crate) violations: Vec<String>,
    /// Calls and bytes, by call, device, source and destination.
    pub(crate) tallies: BTreeMap<(Call, usize, Class, Class), (u64, u64)>,
    /// The application's streams that are busy, with none, or have failed.
    pub(crate) work: BTreeMap<u64, Option<Error>>,
    /// How many copies the engine has under way.
    pub(crate) jobs: usize,
    serial: u64,
}

pub(crate) type Shared = Arc<Mutex<State>>;

/// A test that panics on one thread must still be able to drop its ports.
pub(crate) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    pub(crate) fn new(id: u64, spec: Spec) -> State {
        let device = |is_engine| {
            move |spec: &DeviceSpec| SimDevice { spec: spec.clone(), is_engine, paused: false, madness: None }
        };
        State {
            id,
            devices: spec.transport.iter().map(device(false)).chain(spec.engine.iter().map(device(true))).collect(),
            random: fastrand::Rng::with_seed(spec.seed),
            spec,
            memory: Memory::default(),
            network: Network::default(),
            faults: Faults::default(),
            violations: Vec::new(),
            tallies: BTreeMap::new(),
            work: BTreeMap::new(),
            jobs: 0,
            serial: 0,
        }
    }

    /// A number that nothing else in this world has had, and that is not zero.
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn delay(&mut self, site: Site) -> Delay {
        Delay(self.random.u32(..=self.spec.max_delay + self.devices[site.device].spec.lag))
    }

    pub(crate) fn name(&self, site: Site) -> &str {
        &self.devices[site.device].spec.name
    }

    /// Records a breach of the contract, and returns the error that the call fails with.
    pub(crate) fn violation(&mut self, site: Site, what: impl Display) -> Error {
        let text = format!("{}: {what}", self.name(site));
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(text.clone());
        }
        Code::Invalid.because(text)
    }

    pub(crate) fn strike(&mut self, site: Site, call: Call) -> Result<Doom> {
        self.faults.strike(call, &self.devices[site.device].spec.name)
    }

    pub(crate) fn count(&mut self, site: Site, call: Call, (source, destination): (Class, Class), bytes: u64) {
        let tally = self.tallies.entry((call, site.device, source, destination)).or_default();
        *tally = (tally.0 + 1, tally.1 + bytes);
    }
}
