//! The allocations that the two sides of a link have shared with each other.
//!
//! The importer's cache mirrors the exporter's list, so the exporter alone bounds it and keeps it current. Both go by
//! buffer id, since the driver gives the address of freed memory out again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use laneway_cuda::{Allocation, Driver, Gpu, Handle, Import, Sharing};
use laneway_plugin_api::{Code, Result};

use crate::mail::{Message, Outbox};
use crate::slot::Place;

const MAX_SHARED: usize = 256;
/// Each of these costs the peer a descriptor.
const MAX_VIRTUAL: usize = 64;
/// A peer's mapping keeps freed memory from the driver, for about this long.
pub const RECHECK: Duration = Duration::from_millis(100);

/// Keeps an allocation shared while a transfer uses it.
pub type Lease = Arc<Allocation>;

/// What this side has shared.
pub struct Exports {
    driver: Driver,
    /// The least recently used comes first.
    shared: Vec<Lease>,
    checked: Instant,
}

impl Exports {
    pub fn new(driver: Driver) -> Exports {
        Exports { driver, shared: Vec::new(), checked: Instant::now() }
    }

    pub fn is_empty(&self) -> bool {
        self.shared.is_empty()
    }

    /// The allocation that holds `address`. Checking a known one takes the driver less time than describing it.
    pub fn find(&self, address: u64) -> Option<Allocation> {
        let known = self.shared.iter().find(|known| known.holds(address, 1)).filter(|known| self.driver.is_live(known));
        known.map(|known| **known).or_else(|| self.driver.find(address))
    }

    /// Tells the peer how to map an allocation, unless it knows.
    pub fn share(&mut self, allocation: Allocation, outbox: &mut Outbox) -> Result<Lease> {
        let lease = match self.shared.iter().position(|known| **known == allocation) {
            Some(at) => self.shared.remove(at),
            None => {
                // The driver cannot map a new allocation while a freed one at its address is still mapped.
                self.withdraw_freed(outbox);
                self.make_room(allocation.sharing, outbox)?;
                let (Allocation { id, base, length, .. }, gpu) = (allocation, self.driver.gpu(allocation.gpu)?);
                outbox.push_back(Message::Share { id, base, length, handle: Some(gpu.export(&allocation)?) });
                Arc::new(allocation)
            }
        };
        self.shared.push(lease.clone());
        Ok(lease)
    }

    fn make_room(&mut self, sharing: Sharing, outbox: &mut Outbox) -> Result<()> {
        if outbox.len() >= MAX_SHARED {
            return Err(Code::RefusedBuffer.because("the peer has yet to read about many other allocations"));
        }
        let is_virtual = |lease: &&Lease| lease.sharing == Sharing::Virtual;
        let lacks_descriptor =
            sharing == Sharing::Virtual && self.shared.iter().filter(is_virtual).count() >= MAX_VIRTUAL;
        if lacks_descriptor || self.shared.len() >= MAX_SHARED {
            let can_go = |lease: &Lease| Arc::strong_count(lease) == 1 && (!lacks_descriptor || is_virtual(&lease));
            let oldest = self.shared.iter().position(can_go);
            let oldest =
                oldest.ok_or_else(|| Code::RefusedBuffer.because("too many allocations are in use at once"))?;
            outbox.push_back(Message::Withdraw { id: self.shared.remove(oldest).id });
        }
        Ok(())
    }

    /// Withdraws what has been freed, if it is time to look.
    pub fn recheck(&mut self, outbox: &mut Outbox) {
        if !self.is_empty() && self.checked.elapsed() >= RECHECK {
            self.withdraw_freed(outbox);
        }
    }

    fn withdraw_freed(&mut self, outbox: &mut Outbox) {
        let freed = self.shared.extract_if(.., |lease| !self.driver.is_live(lease));
        outbox.extend(freed.map(|lease| Message::Withdraw { id: lease.id }));
        self.checked = Instant::now();
    }
}

struct Known {
    base: u64,
    length: u64,
    handle: Option<Handle>,
    /// One for each GPU that has copied to or from it.
    mappings: Mutex<Vec<Arc<Import>>>,
}

/// All that has been mapped, on any link of this process.
static MAPPED: Mutex<Vec<Weak<Known>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Known {
    fn open(self: &Arc<Known>, gpu: &'static Gpu) -> Result<Arc<Import>> {
        let lost = || Code::Exhausted.because("this process is out of descriptors; raise `ulimit -n`");
        let handle = self.handle.as_ref().ok_or_else(lost)?;
        let import = match Import::open(gpu, handle, self.length) {
            // Another link to the peer may not have heard yet that what it maps at this address has been freed.
            Err(cause) if cause.code() == Code::Failed => {
                self.unmap_overlapping();
                Import::open(gpu, handle, self.length)
            }
            opened => opened,
        };
        let mapping = Arc::new(import?);
        lock(&self.mappings).push(mapping.clone());
        let mut mapped = lock(&MAPPED);
        mapped.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(self));
        mapped.push(Arc::downgrade(self));
        Ok(mapping)
    }

    /// Whatever is still valid among them is mapped again on its next use.
    fn unmap_overlapping(&self) {
        // The driver maps whole pages of 2 MiB.
        let pages = |known: &Known| (known.base >> 21, known.base.saturating_add(known.length) >> 21);
        let overlaps = |other: &Arc<Known>| pages(other).0 <= pages(self).1 && pages(self).0 <= pages(other).1;
        let stale: Vec<_> = lock(&MAPPED).iter().filter_map(Weak::upgrade).filter(overlaps).collect();
        stale.iter().for_each(|other| lock(&other.mappings).clear());
    }
}

/// What the peer has shared. It is mapped on first use.
#[derive(Default)]
pub struct Imports(HashMap<u64, Arc<Known>>);

impl Imports {
    pub fn add(&mut self, id: u64, base: u64, length: u64, handle: Option<Handle>) -> Result<()> {
        if self.0.len() >= MAX_SHARED {
            return Err(Code::Invalid.because("the peer has shared too many allocations"));
        }
        self.0.insert(id, Arc::new(Known { base, length, handle, mappings: Mutex::default() }));
        Ok(())
    }

    pub fn remove(&mut self, id: u64) {
        self.0.remove(&id);
    }

    pub fn knows(&self, place: &Place) -> bool {
        self.0.contains_key(&place.id)
    }

    /// The address at which `gpu` finds `length` bytes of the peer's, and the mapping to hold meanwhile.
    pub fn map(&self, place: &Place, length: u64, gpu: &'static Gpu) -> Result<(u64, Arc<Import>)> {
        let outside = || Code::Invalid.because("the peer's buffer lies outside what it has shared");
        let known = self.0.get(&place.id).ok_or_else(outside)?;
        let fits = |offset: &u64| offset.checked_add(length).is_some_and(|end| end <= known.length);
        let offset = place.address.checked_sub(known.base).filter(fits).ok_or_else(outside)?;
        let cached = lock(&known.mappings).iter().find(|mapping| mapping.gpu().ordinal() == gpu.ordinal()).cloned();
        let mapping = cached.map_or_else(|| known.open(gpu), Ok)?;
        Ok((mapping.address().checked_add(offset).ok_or_else(outside)?, mapping))
    }
}
