//! A doorbell register for one worker alone.

use std::io;
use std::mem::offset_of;

use laneway_plugin_api::{Level, log};
use laneway_verbs::sys::*;
use laneway_verbs::{Adapter, Owned};

/// Queue pairs made on it share one register with each other and with no others, so BlueFlame needs no lock.
pub struct ThreadDomain {
    parent: Owned<ibv_pd>,
    _threads: Owned<ibv_td>,
}

impl ThreadDomain {
    /// Fails if the library is too old for thread domains, or the adapter has no register left.
    ///
    /// # Safety
    /// `protection` is a protection domain that outlives this.
    pub unsafe fn new(library: &Library, protection: *mut ibv_pd) -> io::Result<ThreadDomain> {
        // SAFETY: each function has the type of its field, and each object is dropped before those it is made from.
        unsafe {
            let context = (*protection).context;
            let (Some(allocate), Some(deallocate), Some(combine)) = (
                extension::<AllocTd>(context, offset_of!(verbs_context, alloc_td)),
                extension::<DeallocTd>(context, offset_of!(verbs_context, dealloc_td)),
                extension::<AllocParentDomain>(context, offset_of!(verbs_context, alloc_parent_domain)),
            ) else {
                return Err(io::ErrorKind::Unsupported.into());
            };
            let threads = Owned::new(allocate(context, &mut Default::default()), deallocate)?;
            let mut both = ibv_parent_domain_init_attr { pd: protection, td: threads.as_ptr(), ..Default::default() };
            Ok(ThreadDomain {
                parent: Owned::new(combine(context, &mut both), library.ibv_dealloc_pd)?,
                _threads: threads,
            })
        }
    }

    /// One on the adapter's protection domain, or else a line in the log.
    ///
    /// # Safety
    /// The adapter outlives the result.
    pub unsafe fn if_available(adapter: &Adapter) -> Option<ThreadDomain> {
        // SAFETY: the adapter keeps its protection domain.
        let made = unsafe { ThreadDomain::new(adapter.library, adapter.protection.as_ptr()) };
        let name = &adapter.name;
        made.inspect_err(|cause| {
            log(Level::INFO, &format!("{name}: sending without BlueFlame, for lack of a thread domain: {cause}"));
        })
        .ok()
    }

    /// What to make queue pairs on, in place of the protection domain.
    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.parent.as_ptr()
    }
}
