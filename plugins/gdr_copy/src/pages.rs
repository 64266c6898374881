//! One worker's cache of mapped pages. It goes by buffer id, since the driver gives a freed address out again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_cuda::{Allocation, Driver};
use laneway_plugin_api::{Code, Result};

use crate::library::{Direction, Library, PAGE, Page, Session};

/// Mappings take room in the GPU's window on the bus, which may be only 256 MiB for all processes.
const MAX_PAGES: usize = 256;
/// The bound where each takes one of the process's descriptors.
const MAX_FILES: usize = 32;
/// A pin may keep freed memory from the driver, for about this long.
const RECHECK: Duration = Duration::from_millis(100);

struct Entry {
    allocation: Allocation,
    /// A refusal is kept too, since each try costs a system call. One for lack of room lasts until the next look.
    page: Result<Page>,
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
    checked: Instant,
}

impl Pages {
    pub fn new(driver: Driver, library: &'static Library) -> Pages {
        Pages { driver, library, session: None, entries: BTreeMap::new(), uses: 0, checked: Instant::now() }
    }

    /// Copies between host and device memory, a page at a time.
    ///
    /// # Safety
    /// Both are valid for `length` bytes during the call.
    pub unsafe fn transfer(&mut self, direction: Direction, host: u64, device: u64, length: u64) -> Result<()> {
        self.driver.await_plain_copies();
        let (mut done, mut allocation) = (0, None::<Allocation>);
        while done < length {
            let address = device.wrapping_add(done);
            allocation = allocation.filter(|it| it.holds(address, 1)).or_else(|| self.driver.find(address));
            let found = allocation.ok_or_else(|| Code::RefusedBuffer.because("the buffer is not all device memory"))?;
            let offset = address % PAGE;
            let part = (length - done).min(PAGE - offset);
            // SAFETY: the part lies within the page, whose allocation is live, and the caller vouches for the rest.
            unsafe { self.page(found, address - offset)?.copy(direction, host + done, offset, part) }?;
            done += part;
        }
        Ok(())
    }

    fn page(&mut self, allocation: Allocation, address: u64) -> Result<&Page> {
        let key = (allocation.id, address);
        let session = self.session.get_or_insert_with(|| Session::open(self.library)).as_ref().map_err(Clone::clone)?;
        let most = if session.pins_are_files { MAX_FILES } else { MAX_PAGES };
        if self.entries.len() == most && !self.entries.contains_key(&key) {
            let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.last_use).map(|(&key, _)| key);
            oldest.and_then(|oldest| self.entries.remove(&oldest));
        }
        let pin = || self.driver.gpu(allocation.gpu)?.enter(|| Page::open(session.clone(), address));
        let open = || Entry { allocation, page: pin(), last_use: 0 };
        let entry = self.entries.entry(key).or_insert_with(open);
        self.uses += 1;
        entry.last_use = self.uses;
        entry.page.as_ref().map_err(Clone::clone)
    }

    /// Lets go of what has been freed, if it is time to look.
    pub fn recheck(&mut self) {
        if !self.entries.is_empty() && self.checked.elapsed() >= RECHECK {
            let lacked_room = |entry: &Entry| entry.page.as_ref().is_err_and(|cause| cause.code() == Code::Exhausted);
            self.entries.retain(|_, entry| !lacked_room(entry) && self.driver.is_live(&entry.allocation));
            self.checked = Instant::now();
        }
    }

    /// How long a worker may sleep.
    pub fn next_check(&self) -> Option<Duration> {
        (!self.entries.is_empty()).then_some(RECHECK)
    }
}
