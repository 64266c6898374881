//! Finding a vendor's library, without loading it unasked.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What a look at the loaded libraries has found holds for this many [ticks], which are at most 20 µs. No runtime is
/// loaded, initialised and allocates in that time.
const LOOK_LASTS: u64 = 20_000;

/// A library that stays loaded for good.
#[derive(Clone, Copy, Debug)]
pub struct Library(NonNull<c_void>);

// SAFETY: the loader's handles may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// The first of these that the process has loaded, or else the first that it can load.
    ///
    /// # Safety
    /// Loading them does no harm.
    pub unsafe fn load(names: &[&CStr]) -> Option<Library> {
        // Each look may search the loader's path, and with one name there is nothing to choose.
        let loaded = if names.len() > 1 { Library::loaded(names) } else { None };
        // SAFETY: the caller vouches for it.
        loaded.or_else(|| names.iter().find_map(|name| unsafe { Library::open(name, 0) }))
    }

    /// The first of these that the process has loaded.
    pub fn loaded(names: &[&CStr]) -> Option<Library> {
        // SAFETY: nothing is loaded.
        names.iter().find_map(|name| unsafe { Library::open(name, libc::RTLD_NOLOAD) })
    }

    /// Whether one of these is loaded, or lies where the loader looks.
    pub(crate) fn is_installed(names: &[&CStr]) -> bool {
        // SAFETY: the call has no conditions. A file that is found and is not loaded leaves no error.
        names.iter().any(|&name| Library::loaded(&[name]).is_some() || unsafe { libc::dlerror() }.is_null())
    }

    /// # Safety
    /// Loading it does no harm, or the flags forbid that.
    unsafe fn open(name: &CStr, flags: c_int) -> Option<Library> {
        // SAFETY: the caller vouches for it.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) }).map(Library)
    }

    /// The address of a symbol in it, or in a library that it needs.
    pub fn symbol(self, name: &str) -> Option<NonNull<c_void>> {
        let name = CString::new(name).ok()?;
        // SAFETY: the library is loaded.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}

/// Notices when the program loads a library. It is asked for each message, and the loader answers only under a lock
/// that all threads share, so it remembers a miss.
pub(crate) struct Watch {
    /// The time of the last miss, and the loader's count of libraries then.
    missed_at: AtomicU64,
    loads: AtomicU64,
}

impl Watch {
    pub const fn new() -> Watch {
        Watch { missed_at: AtomicU64::new(0), loads: AtomicU64::new(0) }
    }

    /// As [`Library::loaded`]. The names are the same in each call.
    #[inline]
    pub fn find(&self, names: &[&CStr]) -> Option<Library> {
        let now = ticks();
        if now.wrapping_sub(self.missed_at.load(Relaxed)) < LOOK_LASTS { None } else { self.look(names, now) }
    }

    #[cold]
    fn look(&self, names: &[&CStr], now: u64) -> Option<Library> {
        let loads = count_loads();
        let found = if loads == self.loads.load(Relaxed) { None } else { Library::loaded(names) };
        if found.is_none() {
            self.loads.store(loads, Relaxed);
            self.missed_at.store(now, Relaxed);
        }
        found
    }
}

/// How many libraries the process has ever loaded.
fn count_loads() -> u64 {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, count: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and `count` is the variable below.
        unsafe { *count.cast() = (*object).dlpi_adds };
        1
    }
    let mut count = 0_u64;
    // SAFETY: the callback gets the variable that it expects.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut count).cast()) };
    count
}

/// The cheapest clock that ticks at least once in a nanosecond.
#[cfg(target_arch = "x86_64")]
#[inline]
fn ticks() -> u64 {
    // SAFETY: every such processor has the counter.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
fn ticks() -> u64 {
    static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
    LOOK_LASTS + START.elapsed().as_nanos() as u64
}
