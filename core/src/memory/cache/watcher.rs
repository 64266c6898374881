//! Hearing from the kernel, by userfaultfd, when the pages behind an address are replaced.
//!
//! A range is registered in write-protect mode and never protected, so no fault comes here. A thread that unmaps a
//! watched range blocks until the event is read, maybe inside the allocator. So the reading thread never allocates or
//! frees, and nobody does while holding the lock that it needs.

use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Barrier, Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

const API: u64 = 0xaa;
/// Lets an ordinary user open one.
const USER_MODE_ONLY: libc::c_int = 1;
/// The features that report remapping, discarding and unmapping.
const EVENTS: u64 = 1 << 2 | 1 << 3 | 1 << 6;
/// Not every architecture has this feature; AArch64 has from Linux 6.10.
const HAS_WRITE_PROTECT_MODE: u64 = 1;
const WRITE_PROTECT_MODE: u64 = 1 << 1;
const REMAP_EVENT: u8 = 0x14;

const HANDSHAKE: u32 = 0x3f;
const REGISTER: u32 = 0;
const WRITE_PROTECT: u32 = 6;

/// Ranges whose pages have changed. Past as many as fit, everything counts as changed.
#[derive(Clone, Copy)]
pub(super) struct Changes {
    ranges: [(usize, usize); 64],
    count: usize,
}

impl Changes {
    const NONE: Changes = Changes { ranges: [(0, 0); 64], count: 0 };

    fn add(&mut self, start: u64, end: u64) {
        if let Some(range) = self.ranges.get_mut(self.count) {
            *range = (start as usize, end as usize);
        }
        self.count = self.count.saturating_add(1);
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.ranges.get(..self.count).unwrap_or(&[(0, usize::MAX)]).iter().map(|&(start, end)| start..end)
    }
}

pub(super) struct Watcher {
    descriptor: OwnedFd,
    changes: Mutex<Changes>,
    started: Barrier,
}

impl Watcher {
    /// One that has no thread yet, which shows that the kernel allows it.
    pub fn open() -> io::Result<Watcher> {
        // SAFETY: the call takes only flags.
        let raw = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY) };
        if raw < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and has no other owner.
        let descriptor = unsafe { OwnedFd::from_raw_fd(raw as _) };
        let watcher = Watcher { descriptor, changes: Mutex::new(Changes::NONE), started: Barrier::new(2) };
        let [_, features, _] = watcher.control(HANDSHAKE, [API, EVENTS, 0])?;
        if features & HAS_WRITE_PROTECT_MODE == 0 {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "this kernel's has no write-protect mode"));
        }
        Ok(watcher)
    }

    /// Starts the thread. It never ends: a forked child may keep the descriptor open, and unmapping would then block.
    pub fn start(self) -> io::Result<Arc<Watcher>> {
        stay_loaded();
        let watcher = Arc::new(self);
        let reader = watcher.clone();
        let thread = std::thread::Builder::new().name("laneway-watcher".into());
        laneway_plugin_api::system::with_signals_blocked(|| thread.spawn(move || reader.read_events()))?;
        // A thread allocates as it starts, so nothing may be watched until it has.
        watcher.started.wait();
        Ok(watcher)
    }

    /// Each of the calls used here takes a few words, and may answer in them.
    fn control<const WORDS: usize>(&self, number: u32, mut words: [u64; WORDS]) -> io::Result<[u64; WORDS]> {
        let request = libc::_IOWR::<[u64; WORDS]>(API as u32, number);
        // SAFETY: the request states the array's size, and none of these calls changes the memory that it names.
        match unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request, words.as_mut_ptr()) } {
            0 => Ok(words),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn read_events(&self) {
        self.started.wait();
        loop {
            let _ = poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], None);
            // Reading lets the unmapping thread go on, so lookups must be kept out from before then.
            let mut changes = self.changes.lock().unwrap_or_else(PoisonError::into_inner);
            let mut event = [0; 32];
            match rustix::io::read(&self.descriptor, &mut event) {
                Ok(32) => {
                    let word = |at: usize| u64::from_ne_bytes(event.as_chunks().0[at]);
                    changes
                        .add(word(1), if event[0] == REMAP_EVENT { word(1).saturating_add(word(3)) } else { word(2) });
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The program has closed the descriptor. From now on nothing is settled.
                _ => return changes.count = usize::MAX,
            }
        }
    }

    /// Whether every change so far has been read. The kernel unmaps before it tells, and meanwhile another thread can
    /// map the same addresses and send from them. For that long it answers this empty call with "again".
    pub fn is_settled(&self) -> bool {
        self.control(WRITE_PROTECT, [0; 3]).is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    pub fn take_changes(&self) -> Option<Changes> {
        let mut changes = self.changes.lock().unwrap_or_else(PoisonError::into_inner);
        (changes.count > 0).then(|| std::mem::replace(&mut *changes, Changes::NONE))
    }

    pub fn watch(&self, mappings: &Range<usize>) -> io::Result<()> {
        self.control(REGISTER, [mappings.start as u64, mappings.len() as u64, WRITE_PROTECT_MODE, 0]).map(drop)
    }
}

/// Keeps `dlclose` from unmapping the library that holds this code while the thread runs it.
fn stay_loaded() {
    // SAFETY: `dladdr` fills the structure, for which zeros are valid, and `dlopen` is told to load nothing.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr((stay_loaded as fn() as *const ()).cast(), &mut found) != 0 {
            libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}

/// The whole mappings that hold `range`, and whether all are private and anonymous.
///
/// Watching only a part would split a mapping, which the program could then no longer remap. The pages of a file or of
/// shared memory can be replaced with no event, by truncating.
pub(super) fn mappings_of(range: &Range<usize>) -> io::Result<(Range<usize>, bool)> {
    let (mut whole, mut is_private) = (range.clone(), true);
    for line in BufReader::new(std::fs::File::open("/proc/self/maps")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split([' ', '-']);
        let mut address = || fields.next().and_then(|digits| usize::from_str_radix(digits, 16).ok());
        let (start, end) = address().zip(address()).ok_or(io::ErrorKind::InvalidData)?;
        if start >= range.end {
            break;
        }
        if end > range.start {
            let mut fields = line.split(' ').skip(1);
            is_private &= fields.next().is_some_and(|rights| rights.ends_with('p')) && fields.nth(2) == Some("0");
            whole = whole.start.min(start)..whole.end.max(end);
        }
    }
    Ok((whole, is_private))
}
