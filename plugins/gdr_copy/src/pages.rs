//! One worker's cache of mapped pages. It goes by buffer id, since the driver gives a freed address out again.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_gpu::{Allocation, Driver};
use laneway_plugin_api::{Code, Error, Result};

use crate::library::{Direction, Library, Mapped, PAGE, Session};

/// Mappings take room in the GPU's window on the bus, which may be only 256 MiB for all processes.
const MAX_BYTES: u64 = 16 << 20;
/// The most mappings, where each takes one of the process's descriptors.
const MAX_FILES: usize = 32;
/// How much of an allocation is pinned at once. Most of a pin's cost does not depend on its length.
const RUN: u64 = 8 * PAGE;
/// A pin costs as much as tens of copies by the GPU. So a full cache takes in one run for this many copies, and refuses
/// those that miss in between.
const COPIES_FOR_A_PIN: u64 = 128;
/// A pin may keep freed memory from the driver, for about this long.
const RECHECK: Duration = Duration::from_millis(100);

struct Entry {
    allocation: Allocation,
    /// A refusal is kept too, since each try costs a system call. One for lack of room lasts until the next look.
    pages: Result<Mapped>,
    length: u64,
    last_use: u64,
}

pub struct Pages {
    driver: Driver,
    library: &'static Library,
    /// Opened on first use, since that may initialise CUDA.
    session: Option<Result<Arc<Session>>>,
    /// By buffer id and address.
    entries: BTreeMap<(u64, u64), Entry>,
    uses: u64,
    /// The count of uses when room was last made.
    evicted_at: u64,
    checked: Instant,
}

fn no_room() -> Error {
    Code::RefusedBuffer.because("more device memory is in use than gdr_copy keeps mapped, so the GPU copies the rest")
}

/// The pages that are pinned together with the one at `address`.
fn run_of(allocation: &Allocation, address: u64) -> Range<u64> {
    let first = allocation.base - allocation.base % PAGE;
    let start = address - (address - first) % RUN;
    start..(start + RUN).min((allocation.base + allocation.length).next_multiple_of(PAGE))
}

impl Pages {
    pub fn new(driver: Driver, library: &'static Library) -> Pages {
        Pages {
            driver,
            library,
            session: None,
            entries: BTreeMap::new(),
            uses: 0,
            evicted_at: 0,
            checked: Instant::now(),
        }
    }

    /// Copies between host and device memory, a run of pages at a time.
    ///
    /// # Safety
    /// Both are valid for `length` bytes during the call.
    pub unsafe fn transfer(&mut self, direction: Direction, host: u64, device: u64, length: u64) -> Result<()> {
        self.driver.vendor().await_plain_copies();
        let (mut done, mut allocation) = (0, None::<Allocation>);
        while done < length {
            let address = device.wrapping_add(done);
            allocation = allocation.filter(|it| it.holds(address, 1)).or_else(|| self.driver.find(address));
            let found = allocation.ok_or_else(|| Code::RefusedBuffer.because("the buffer is not all device memory"))?;
            let run = run_of(&found, address);
            let (offset, part) = (address - run.start, (length - done).min(run.end - address));
            // SAFETY: the part lies within the run, whose allocation is live, and the caller vouches for the rest.
            unsafe { self.map(found, run)?.copy(direction, host + done, offset, part) }?;
            done += part;
        }
        Ok(())
    }

    fn map(&mut self, allocation: Allocation, run: Range<u64>) -> Result<&Mapped> {
        let (key, length) = ((allocation.id, run.start), run.end - run.start);
        self.uses += 1;
        if !self.entries.contains_key(&key) {
            let session = self.session.get_or_insert_with(|| Session::open(self.library)).clone()?;
            self.make_room(length, if session.pins_are_files { MAX_FILES } else { usize::MAX })?;
            let pin = || Mapped::open(session, run.start, length as usize);
            let pages = self.driver.gpu(allocation.gpu).and_then(|gpu| gpu.enter(pin));
            self.entries.insert(key, Entry { allocation, pages, length, last_use: 0 });
        }
        let entry = self.entries.get_mut(&key).ok_or_else(no_room)?;
        entry.last_use = self.uses;
        entry.pages.as_ref().map_err(Clone::clone)
    }

    /// Drops the least recently used runs until another fits, unless that was done too short a while ago.
    fn make_room(&mut self, length: u64, most_entries: usize) -> Result<()> {
        let may_evict = self.uses - self.evicted_at >= COPIES_FOR_A_PIN;
        let mut bytes = length + self.entries.values().map(|entry| entry.length).sum::<u64>();
        while bytes > MAX_BYTES || self.entries.len() >= most_entries {
            let entries = Some(&self.entries).filter(|_| may_evict).ok_or_else(no_room)?;
            let oldest = entries.iter().min_by_key(|(_, entry)| entry.last_use).map(|(&key, _)| key);
            bytes -= oldest.and_then(|oldest| self.entries.remove(&oldest)).ok_or_else(no_room)?.length;
            self.evicted_at = self.uses;
        }
        Ok(())
    }

    /// Lets go of what has been freed, if it is time to look.
    pub fn recheck(&mut self) {
        if !self.entries.is_empty() && self.checked.elapsed() >= RECHECK {
            let lacked_room = |entry: &Entry| entry.pages.as_ref().is_err_and(|cause| cause.code() == Code::Exhausted);
            self.entries.retain(|_, entry| !lacked_room(entry) && self.driver.is_live(&entry.allocation));
            self.checked = Instant::now();
        }
    }

    /// How long a worker may sleep.
    pub fn next_check(&self) -> Option<Duration> {
        (!self.entries.is_empty()).then_some(RECHECK)
    }
}
