//! The allocations that this side of a link has shared.
//!
//! The importer's cache mirrors the exporter's list, so the exporter alone bounds it and keeps it current. Both go by
//! buffer id, since the driver gives the address of freed memory out again.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Instant;

use laneway_gpu::{Allocation, Driver};
use laneway_plugin_api::{Code, Result};

use crate::message::{Message, Outbox};
use crate::remote::{DEVICE_PAGE, RECHECK};

/// Enough for 320 GiB in PyTorch's chunks.
pub const MAX_SHARED: usize = 1 << 14;
/// How many are evicted at once, and how many are looked at in one recheck.
const ALLOCATIONS_AT_ONCE: usize = MAX_SHARED / 16;
/// Handles are made at once while the outbox is shorter than this, so that a failure refuses the buffer at once.
const SHORT_OUTBOX: usize = 16;

/// Keeps an allocation shared while a transfer uses it.
pub type Lease = Arc<Allocation>;

/// What this side has shared.
pub struct Exports {
    driver: Driver,
    /// By first address, each with the number of its last use.
    shared: BTreeMap<u64, (Lease, u64)>,
    /// Their ids.
    ids: HashSet<u64>,
    uses: u64,
    /// How many times the peer has been told how to map something.
    pub shares: u64,
    checked: Instant,
    /// The address at which the next recheck begins.
    unchecked: u64,
}

impl Exports {
    pub fn new(driver: Driver) -> Exports {
        let (shared, ids, uses, shares, unchecked) = Default::default();
        Exports { driver, shared, ids, uses, shares, checked: Instant::now(), unchecked }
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
        // The driver may not map a new allocation while a freed one in its pages is still mapped.
        let Allocation { id, base, length, .. } = allocation;
        let first_page = base - base % DEVICE_PAGE;
        let first = self.shared.range(..first_page).next_back().map_or(first_page, |(&before, _)| before);
        self.withdraw_freed(first..(base + length).next_multiple_of(DEVICE_PAGE), outbox);
        if self.ids.contains(&id) || self.shared.contains_key(&base) {
            return Err(Code::RefusedBuffer.because("another mapping of this memory is shared already"));
        }
        self.make_room(outbox)?;
        outbox.push_back(if outbox.len() < SHORT_OUTBOX {
            Message::share(&allocation, Some(self.driver.export(&allocation)?))
        } else {
            Message::ShareLater(self.driver, allocation)
        });
        self.shares += 1;
        self.ids.insert(id);
        Ok(self.shared.entry(base).or_insert((Arc::new(allocation), self.uses)).0.clone())
    }

    fn make_room(&mut self, outbox: &mut Outbox) -> Result<()> {
        if outbox.len() >= MAX_SHARED {
            return Err(Code::RefusedBuffer.because("the peer has yet to read about many other allocations"));
        }
        if self.shared.len() >= MAX_SHARED {
            let unused = self.shared.values().filter(|(lease, _)| Arc::strong_count(lease) == 1);
            let mut unused: Vec<_> = unused.map(|(lease, last_use)| (*last_use, **lease)).collect();
            if unused.is_empty() {
                return Err(Code::RefusedBuffer.because("too many allocations are in use at once"));
            }
            unused.sort_unstable_by_key(|&(last_use, _)| last_use);
            unused.into_iter().take(ALLOCATIONS_AT_ONCE).for_each(|(_, oldest)| self.withdraw(oldest, outbox));
        }
        Ok(())
    }

    /// Withdraws what has been freed, if it is time to look.
    pub fn recheck(&mut self, outbox: &mut Outbox) {
        if !self.is_empty() && self.checked.elapsed() >= RECHECK {
            let next = self.shared.range(self.unchecked..).nth(ALLOCATIONS_AT_ONCE).map(|(&base, _)| base);
            self.withdraw_freed(self.unchecked..next.unwrap_or(u64::MAX), outbox);
            (self.checked, self.unchecked) = (Instant::now(), next.unwrap_or(0));
        }
    }

    fn withdraw_freed(&mut self, bases: impl RangeBounds<u64>, outbox: &mut Outbox) {
        let shared = self.shared.range(bases).map(|(_, (lease, _))| **lease);
        let freed: Vec<_> = shared.filter(|allocation| !self.driver.is_live(allocation)).collect();
        freed.into_iter().for_each(|allocation| self.withdraw(allocation, outbox));
    }

    fn withdraw(&mut self, Allocation { id, base, .. }: Allocation, outbox: &mut Outbox) {
        self.shared.remove(&base);
        self.ids.remove(&id);
        outbox.push_back(Message::Withdraw { id });
    }
}
