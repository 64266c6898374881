//! The allocations that the two sides of a link have shared with each other.
//!
//! The importer's cache mirrors the exporter's list, so the exporter alone bounds it and keeps it current. Both go by
//! buffer id, since the driver gives the address of freed memory out again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use laneway_cuda::{Allocation, Driver, Gpu, Handle, Import, Sharing};
use laneway_plugin_api::{Code, Error, Result};

use crate::message::{Message, Outbox};
use crate::slot::Layout;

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
    /// By first address, each with the number of its last use.
    shared: BTreeMap<u64, (Lease, u64)>,
    uses: u64,
    /// How many times the peer has been told how to map something.
    pub shares: u64,
    checked: Instant,
}

impl Exports {
    pub fn new(driver: Driver) -> Exports {
        Exports { driver, shared: BTreeMap::new(), uses: 0, shares: 0, checked: Instant::now() }
    }

    pub fn is_empty(&self) -> bool {
        self.shared.is_empty()
    }

    /// The allocation that holds `address`, if a transfer is using it. Then it cannot have been freed, and the driver
    /// need not be asked.
    pub fn in_use(&self, address: u64) -> Option<Allocation> {
        let (_, (lease, _)) = self.shared.range(..=address).next_back()?;
        (Arc::strong_count(lease) > 1 && lease.holds(address, 1)).then(|| **lease)
    }

    /// Tells the peer how to map an allocation, unless it knows.
    pub fn share(&mut self, allocation: Allocation, outbox: &mut Outbox) -> Result<Lease> {
        self.uses += 1;
        if let Some((lease, last_use)) = self.shared.get_mut(&allocation.base).filter(|it| *it.0 == allocation) {
            *last_use = self.uses;
            return Ok(lease.clone());
        }
        // The driver cannot map a new allocation while a freed one at its address is still mapped.
        self.withdraw_freed(outbox);
        if self.shared.values().any(|(other, _)| other.id == allocation.id || other.base == allocation.base) {
            return Err(Code::RefusedBuffer.because("another mapping of this memory is shared already"));
        }
        self.make_room(allocation.sharing, outbox)?;
        let (Allocation { id, base, length, .. }, gpu) = (allocation, self.driver.gpu(allocation.gpu)?);
        outbox.push_back(Message::Share { id, base, length, handle: Some(gpu.export(&allocation)?) });
        self.shares += 1;
        Ok(self.shared.entry(base).or_insert((Arc::new(allocation), self.uses)).0.clone())
    }

    fn make_room(&mut self, sharing: Sharing, outbox: &mut Outbox) -> Result<()> {
        if outbox.len() >= MAX_SHARED {
            return Err(Code::RefusedBuffer.because("the peer has yet to read about many other allocations"));
        }
        let is_virtual = |(lease, _): &&(Lease, u64)| lease.sharing == Sharing::Virtual;
        let lacks_descriptor =
            sharing == Sharing::Virtual && self.shared.values().filter(is_virtual).count() >= MAX_VIRTUAL;
        if lacks_descriptor || self.shared.len() >= MAX_SHARED {
            let can_go = |it: &&(Lease, u64)| Arc::strong_count(&it.0) == 1 && (!lacks_descriptor || is_virtual(it));
            let oldest = self.shared.values().filter(can_go).min_by_key(|(_, last_use)| last_use).map(|it| *it.0);
            let Allocation { id, base, .. } =
                oldest.ok_or_else(|| Code::RefusedBuffer.because("too many allocations are in use at once"))?;
            self.shared.remove(&base);
            outbox.push_back(Message::Withdraw { id });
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
        self.shared.retain(|_, (lease, _)| {
            let is_live = self.driver.is_live(lease);
            outbox.extend((!is_live).then_some(Message::Withdraw { id: lease.id }));
            is_live
        });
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
pub struct Imports {
    known: BTreeMap<u64, Arc<Known>>,
    /// How many have ever been added.
    shares: u64,
}

/// An allocation of the peer's, as one GPU reaches it.
#[derive(Clone, Copy)]
pub struct Reach {
    /// Its first address at the peer, and here.
    theirs: u64,
    ours: u64,
    length: u64,
}

/// Keeps an allocation of the peer's mapped.
pub struct Held {
    id: u64,
    reach: Reach,
    mapping: Arc<Import>,
}

pub fn outside() -> Error {
    Code::Invalid.because("the peer's buffer lies outside what it has shared")
}

impl Reach {
    pub const NOTHING: Reach = Reach { theirs: 0, ours: 0, length: 0 };
    /// For a peer in this process.
    pub const EVERYTHING: Reach = Reach { length: i64::MAX as u64, ..Reach::NOTHING };

    /// The reach of an allocation of this side's.
    pub fn of(allocation: &Allocation) -> Reach {
        Reach { theirs: allocation.base, ours: allocation.base, length: allocation.length }
    }

    /// Where `length` bytes at an address of the peer's are in this process.
    pub fn locate(self, address: u64, length: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.theirs);
        (offset.checked_add(length)? <= self.length).then_some(self.translate(address))
    }

    pub fn translate(self, address: u64) -> u64 {
        address.wrapping_sub(self.theirs).wrapping_add(self.ours)
    }

    /// Negative if the bytes are none, or are not all within it. Or-ing these checks a list with no branches.
    pub fn strain(self, address: u64, length: u64) -> i64 {
        let offset = address.wrapping_sub(self.theirs);
        let end = offset.wrapping_add(length);
        (offset | length.wrapping_sub(1) | end | self.length.wrapping_sub(end)) as i64
    }
}

impl Imports {
    pub fn add(&mut self, id: u64, base: u64, length: u64, handle: Option<Handle>) -> Result<()> {
        if self.known.len() >= MAX_SHARED {
            return Err(Code::Invalid.because("the peer has shared too many allocations"));
        }
        self.known.insert(id, Arc::new(Known { base, length, handle, mappings: Mutex::default() }));
        self.shares += 1;
        Ok(())
    }

    pub fn remove(&mut self, id: u64) {
        self.known.remove(&id);
    }

    /// Whether the message has come that says how to map a buffer.
    pub fn knows(&self, layout: Layout, held: &[Held]) -> bool {
        match layout {
            Layout::Run { id, .. } => held.last().is_some_and(|last| last.id == id) || self.known.contains_key(&id),
            Layout::List { shares, .. } => self.shares >= shares,
        }
    }

    /// Maps an allocation for `gpu`, unless it is the last that is `held`.
    #[inline]
    pub fn map(&self, id: u64, gpu: &'static Gpu, held: &mut Vec<Held>) -> Result<Reach> {
        match held.last() {
            Some(last) if last.id == id && last.mapping.gpu().ordinal() == gpu.ordinal() => Ok(last.reach),
            _ => self.map_another(id, gpu, held),
        }
    }

    fn map_another(&self, id: u64, gpu: &'static Gpu, held: &mut Vec<Held>) -> Result<Reach> {
        let known = self.known.get(&id).ok_or_else(outside)?;
        let cached = lock(&known.mappings).iter().find(|mapping| mapping.gpu().ordinal() == gpu.ordinal()).cloned();
        let mapping = cached.map_or_else(|| known.open(gpu), Ok)?;
        let reach = Reach { theirs: known.base, ours: mapping.address(), length: known.length };
        held.push(Held { id, reach, mapping });
        Ok(reach)
    }
}
