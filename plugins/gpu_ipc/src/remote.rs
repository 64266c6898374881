//! Another process's memory, and this process's mappings of it. Offers and direct accesses both use them.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{fs, ptr};

use laneway_gpu::{Foreign, Gpu, Import, Retired, Sharing};
use laneway_local::system::mix;
use laneway_plugin_api::{Code, Result};

/// A mapping keeps freed memory from the driver, so it is looked at this often.
pub const RECHECK: Duration = Duration::from_millis(100);
/// The longest that a GPU is taken to go on copying for a process that has exited.
pub const AFTERLIFE: Duration = Duration::from_secs(1);
/// An IPC handle maps whole pages of this size.
pub const DEVICE_PAGE: u64 = 2 << 20;

/// All that has been mapped at an address of the driver's choosing, by any context of this process.
static OPENED: Mutex<Opened> = Mutex::new(Opened { all: BTreeMap::new(), longest: 0 });

struct Opened {
    /// By [place](Remote::place).
    all: BTreeMap<(u64, u64, usize), Weak<Remote>>,
    /// It bounds the search for those that cover an address.
    longest: u64,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that no other process of this boot has: the pid, under a hash of its namespace and of when it started.
pub fn this_process() -> u64 {
    const PID_BITS: u32 = 22;
    static KNOWN: AtomicU64 = AtomicU64::new(0);
    let (pid, known) = (u64::from(std::process::id()), KNOWN.load(Relaxed));
    if known % (1 << PID_BITS) == pid {
        return known;
    }
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |about| about.ino());
    let status = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let started = status.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(19)?.parse().ok());
    let number = mix(0, [namespace, started.unwrap_or(0)]) << PID_BITS | pid;
    KNOWN.store(number, Relaxed);
    number
}

/// Names an allocation, or chunks that lie side by side, for good.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    /// See [`this_process`].
    pub owner: u64,
    pub id: u64,
    /// Its first address in the owner.
    pub base: u64,
    pub length: u64,
}

impl Identity {
    /// Whether `other` is other memory of the same owner's, in the same units of `unit` bytes.
    fn meets(&self, other: &Identity, unit: u64) -> bool {
        let bounds = |it: &Identity| (it.base / unit, it.base.saturating_add(it.length).div_ceil(unit));
        let ((start, end), (other_start, other_end)) = (bounds(self), bounds(other));
        self.owner == other.owner && self.id != other.id && start < other_end && other_start < end
    }
}

pub struct Remote {
    pub identity: Identity,
    /// One for each GPU that has copied to or from it.
    mappings: Mutex<Vec<Arc<Import>>>,
}

impl Remote {
    pub fn new(identity: Identity) -> Arc<Remote> {
        Arc::new(Remote { identity, mappings: Mutex::default() })
    }

    pub fn mapping(&self, gpu: &Gpu) -> Option<Arc<Import>> {
        lock(&self.mappings).iter().find(|mapping| mapping.gpu().ordinal() == gpu.ordinal()).cloned()
    }

    pub fn is_mapped(&self) -> bool {
        !lock(&self.mappings).is_empty()
    }

    /// Maps it, if it is one allocation.
    ///
    /// Another link or grant may not have heard yet that what it maps at this address has been freed. A pool would
    /// give that mapping out again, and some drivers refuse an IPC handle until it is closed.
    pub fn open(self: &Arc<Remote>, gpu: &'static Gpu, foreign: &Foreign) -> Result<Arc<Import>> {
        let (sharing, open) =
            (foreign.sharing(), || Import::open(gpu, foreign, self.identity.id, self.identity.length));
        if sharing == Sharing::Pooled {
            self.unmap_others(1);
            Retired::close_idle();
        }
        let import = match open() {
            Err(cause) if cause.code() == Code::Failed && sharing == Sharing::Plain => {
                self.unmap_others(DEVICE_PAGE);
                let was_in_the_way = Retired::any();
                Retired::close_idle();
                match was_in_the_way {
                    true if Retired::any() => Err(Code::RefusedBuffer.because(cause.text().to_owned())),
                    true => open(),
                    false => Err(cause),
                }
            }
            opened => opened,
        }?;
        if sharing != Sharing::Virtual {
            let mut opened = lock(&OPENED);
            opened.all.insert(self.place(), Arc::downgrade(self));
            opened.longest = opened.longest.max(self.identity.length);
        }
        Ok(self.insert(import))
    }

    /// Keeps a mapping of all of it, unless another thread has been quicker.
    pub fn insert(&self, import: Import) -> Arc<Import> {
        let mut mappings = lock(&self.mappings);
        if let Some(known) = mappings.iter().find(|known| known.gpu().ordinal() == import.gpu().ordinal()) {
            return known.clone();
        }
        let mapping = Arc::new(import);
        mappings.push(mapping.clone());
        mapping
    }

    /// Closes its mappings once no copy uses them. The next use maps it again.
    pub fn unmap(&self) {
        lock(&self.mappings).clear();
    }

    /// Its owner, its first address there, and this value's address, which makes the three unique.
    fn place(&self) -> (u64, u64, usize) {
        (self.identity.owner, self.identity.base, ptr::from_ref(self).addr())
    }

    fn unmap_others(&self, unit: u64) {
        let (Identity { owner, base, length, .. }, opened) = (self.identity, lock(&OPENED));
        let first = base.saturating_sub(opened.longest).saturating_sub(unit);
        let last = base.saturating_add(length).saturating_add(unit);
        let near = opened.all.range((owner, first, 0)..=(owner, last, usize::MAX));
        let near: Vec<_> = near.filter_map(|(_, other)| other.upgrade()).collect();
        drop(opened);
        near.iter().filter(|other| other.identity.meets(&self.identity, unit)).for_each(|other| other.unmap());
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        lock(&OPENED).all.remove(&self.place());
    }
}
