//! Memory that a peer on this host copies to and from by itself: the owner's grant, and the peer's attachment.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{self as plugin, Pointer, Span};

use crate::wire::Bytes;

pub(crate) struct Grant {
    pub domain: Arc<Domain>,
    /// Present until the grant has ended.
    handle: Mutex<Option<u64>>,
}

impl Grant {
    /// Also returns its key.
    ///
    /// # Safety
    /// The memory must stay valid until the result has [ended](Grant::end).
    pub unsafe fn new(
        domain: &Arc<Domain>,
        span: Span,
        about: &Pointer,
        access: u32,
    ) -> plugin::Result<(Grant, Bytes)> {
        // SAFETY: the caller vouches for the memory.
        let made = unsafe { domain.grant(span, about, access) }?;
        Ok((Grant { domain: domain.clone(), handle: Mutex::new(Some(made.handle)) }, made.key.as_bytes().into()))
    }

    /// Makes later accesses fail, and says whether the earlier ones have ended.
    pub fn end(&self) -> bool {
        let mut handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the handle is kept only while it is live.
        *handle = handle.filter(|&handle| !unsafe { self.domain.revoke(handle) });
        handle.is_none()
    }
}

/// A peer's grant. It is attached at its first access, since many keys are opened and never used.
pub(crate) struct Attachment {
    pub domain: Arc<Domain>,
    key: plugin::Key,
    handle: OnceLock<plugin::Result<u64>>,
    is_given_up: AtomicBool,
}

impl Attachment {
    pub fn new(domain: Arc<Domain>, key: plugin::Key) -> Attachment {
        Attachment { domain, key, handle: OnceLock::new(), is_given_up: AtomicBool::new(false) }
    }

    /// Its name in accesses, or why it has none. That is returned once, unless the key is revoked.
    #[inline]
    pub fn handle(&self) -> Option<Result<u64, &plugin::Error>> {
        if self.is_given_up.load(Ordering::Relaxed) {
            return None;
        }
        let handle = self.handle.get_or_init(|| self.domain.attach(&self.key)).as_ref().copied();
        if handle.is_err_and(|cause| cause.code() != plugin::Code::Denied) {
            self.give_up();
        }
        Some(handle)
    }

    /// Later accesses go another way.
    pub fn give_up(&self) {
        self.is_given_up.store(true, Ordering::Relaxed);
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some(&Ok(handle)) = self.handle.get() {
            // SAFETY: this domain attached it, and each access held it alive.
            unsafe { self.domain.detach(handle) };
        }
    }
}
