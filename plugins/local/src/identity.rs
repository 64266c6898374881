//! A number that tells this process from every other, its forked children included.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use laneway_plugin_api::Result;
use rustix::io::Errno;

use crate::system::{failed, random};

/// Zero until it is needed, and again in a forked child.
static IDENTITY: AtomicU64 = AtomicU64::new(0);

extern "C" fn forget() {
    IDENTITY.store(0, Relaxed);
}

/// This process's number, which is random and not zero.
pub fn own() -> Result<u64> {
    // Unlike a `Once`, this cannot be caught halfway by a fork. A second handler does no harm.
    static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
    if let known @ 1.. = IDENTITY.load(SeqCst) {
        return Ok(known);
    }
    if !HAS_HANDLER.load(SeqCst) {
        // SAFETY: the handler only stores to a static, and plugins are never unloaded.
        if unsafe { libc::pthread_atfork(None, None, Some(forget)) } != 0 {
            return Err(failed("watch for forks", Errno::NOMEM));
        }
        HAS_HANDLER.store(true, SeqCst);
    }
    let fresh = random()?.max(1);
    Ok(IDENTITY.compare_exchange(0, fresh, SeqCst, SeqCst).err().unwrap_or(fresh))
}

/// Whether this is the process to which [`own`] gave a number.
#[inline]
pub fn is_own(identity: u64) -> bool {
    IDENTITY.load(Relaxed) == identity
}

/// Where the number is. That memory is private, so whoever reads the number there has found this process.
pub fn address() -> u64 {
    IDENTITY.as_ptr().expose_provenance() as u64
}
