//! The driver's state in one process, behind one lock.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use crate::capture::Capture;
use crate::contexts::Context;
use crate::gdr::Pin;
use crate::kernels::Function;
use crate::machine::Machine;
use crate::memory::{Physical, Range};
use crate::pools::Pool;
use crate::streams::{Mark, Stream};

/// An error is a `CUresult`.
pub type Result<T = ()> = std::result::Result<T, u32>;

pub const INVALID_VALUE: u32 = 1;
pub const NOT_INITIALIZED: u32 = 3;
pub const NO_DEVICE: u32 = 100;
pub const INVALID_DEVICE: u32 = 101;
pub const INVALID_CONTEXT: u32 = 201;
pub const ALREADY_MAPPED: u32 = 208;
pub const PEER_ACCESS_UNSUPPORTED: u32 = 217;
pub const INVALID_HANDLE: u32 = 400;
pub const NOT_FOUND: u32 = 500;
pub const NOT_READY: u32 = 600;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
pub const MISALIGNED_ADDRESS: u32 = 716;
pub const NOT_SUPPORTED: u32 = 801;

#[derive(Default)]
pub struct Driver {
    /// Known from `cuInit` on.
    pub machine: Option<Machine>,
    pub contexts: HashMap<u64, Context>,
    /// By ordinal, whether or not the context exists.
    pub primary_flags: HashMap<u32, u32>,
    pub streams: BTreeMap<u64, Stream>,
    pub events: HashMap<u64, Mark>,
    pub capture: Option<Capture>,
    /// These two are kept with their context.
    pub modules: HashMap<u64, (u64, String)>,
    pub functions: HashMap<u64, (u64, Function)>,
    /// What each `cuLinkCreate` has been given.
    pub links: HashMap<u64, Vec<u8>>,
    /// By first address.
    pub ranges: BTreeMap<u64, Range>,
    /// The first address and the length of each `cuMemAddressReserve`.
    pub reservations: BTreeMap<u64, usize>,
    /// The handles of `cuMemCreate` and its kin.
    pub physical: HashMap<u64, Arc<Physical>>,
    pub pools: HashMap<u64, Pool>,
    /// The ordinals of each GPU that has been given access to another's plain memory, and of that other.
    pub peer_access: HashSet<(u32, u32)>,
    /// The ordinals that HIP calls active, and what has been allocated through HSA.
    pub active: HashSet<u32>,
    pub arena: Vec<std::ops::Range<u64>>,
    pub pins: HashMap<u64, Pin>,
    pub calls: HashMap<String, u64>,
    /// The status with which each function fails, and how many more times.
    pub failures: HashMap<String, (u32, u64)>,
    last_handle: u64,
}

impl Driver {
    /// A handle that has never been used, and is none of those that name default streams.
    pub fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle + 0x100
    }

    /// Counts a call, and fails it if a test has asked for that.
    pub fn admit(&mut self, name: &str) -> Result {
        *self.calls.entry(name.into()).or_default() += 1;
        match self.failures.get_mut(name) {
            Some((status, times @ 1..)) => {
                *times -= 1;
                Err(*status)
            }
            _ => Ok(()),
        }
    }
}

pub fn lock() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
    DRIVER.lock().unwrap()
}

pub fn call(name: &str, body: impl FnOnce(&mut Driver) -> Result) -> u32 {
    let mut driver = lock();
    let is_ready = require(driver.machine.is_some() || name == "cuInit", NOT_INITIALIZED);
    driver.admit(name).and(is_ready).and(driver.guard_capture(name)).and_then(|()| body(&mut driver)).err().unwrap_or(0)
}

pub fn require(condition: bool, otherwise: u32) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}
