//! Everything that the kernel and the adapters know, behind one lock.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::adapter::{CompletionQueue, Delayed, InFlight, QueuePair, ReceiveQueue, Region};
use crate::control::Interference;
use crate::devices::Device;
use crate::kernel::EventFile;
use crate::usage::{Route, Usage};

/// Names an object to the library. It is also a queue's number and a region's key, and is never used again.
pub type Handle = u32;

/// One opening of a device.
pub struct Context {
    pub device: Device,
    /// The descriptor on which it is told of failures.
    pub events: RawFd,
    /// Our own mappings of its doorbell pages, by their offsets in the device file, in pages.
    pub pages: BTreeMap<usize, usize>,
    /// The address of each doorbell register in use, and the queue pairs that share it.
    pub registers: BTreeMap<usize, Vec<Handle>>,
}

#[derive(Default)]
pub struct Fabric {
    handles: Handle,
    pub contexts: BTreeMap<RawFd, Context>,
    pub event_files: BTreeMap<RawFd, EventFile>,
    pub regions: BTreeMap<Handle, Region>,
    pub completion_queues: BTreeMap<Handle, CompletionQueue>,
    pub receive_queues: BTreeMap<Handle, ReceiveQueue>,
    pub queue_pairs: BTreeMap<Handle, QueuePair>,
    /// The queue pairs that have requests to execute.
    pub busy: BTreeSet<Handle>,
    pub interference: Interference,
    pub delayed: Delayed,
    /// Each with the time at which it arrives.
    pub late_datagrams: Vec<(Instant, InFlight)>,
    pub usage: BTreeMap<Device, Usage>,
    pub routes: Vec<Route>,
}

static FABRIC: Mutex<Option<Fabric>> = Mutex::new(None);

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

impl Fabric {
    /// Runs `work` on the fabric, or answers `None` if this thread is doing so already.
    pub fn enter<T>(work: impl FnOnce(&mut Fabric) -> T) -> Option<T> {
        if IS_INSIDE.replace(true) {
            return None;
        }
        let answer = work(FABRIC.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default());
        IS_INSIDE.set(false);
        Some(answer)
    }

    pub fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        // All three bytes of a queue's number matter.
        0x01_0200 + self.handles
    }
}

/// Ends the process for something that a real adapter would not forgive.
pub fn refuse(why: std::fmt::Arguments) -> ! {
    use std::io::Write;
    // Not `eprintln`, whose output a test harness would keep and lose.
    let _ = writeln!(std::io::stderr(), "mlx5 stand-in: {why}");
    std::process::abort()
}
