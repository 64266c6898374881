//! A peer's memory in this process's address space, and the word that tells whether a region's key still holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use laneway_plugin_api::Span;
use laneway_plugin_api::host::Domain;

use super::region::revoked;
use super::{Access, Key};
use crate::{Error, Result};

/// The word has a cache line to itself, so that stores to the region do not take it from its readers.
const LINE: usize = 64;
const IS_LIVE: u64 = 1 << 32;

/// The word behind a region that peers can map. It holds the key's rights, and zero once that is revoked.
#[derive(Clone, Copy)]
pub(super) struct Rights(*const AtomicU64);

// SAFETY: it points to an atomic, which whoever uses it keeps mapped.
unsafe impl Send for Rights {}
// SAFETY: as above.
unsafe impl Sync for Rights {}

/// The word of a live region. It holds what peers may do, without the bits that say who does their atomics.
fn live_word(access: u32) -> u64 {
    IS_LIVE | u64::from(access & Access::ALL.0)
}

impl Rights {
    /// The length of a region with its word.
    pub fn end_after(length: usize) -> Option<usize> {
        length.checked_next_multiple_of(LINE)?.checked_add(LINE)
    }

    /// The word of a region of this length, if `memory` holds it.
    pub fn after(length: usize, memory: Span) -> Option<Rights> {
        let end = Rights::end_after(length).filter(|&end| end <= memory.length)?;
        let word = memory.address.wrapping_add(end - LINE).cast::<AtomicU64>();
        word.is_aligned().then_some(Rights(word))
    }

    /// # Safety
    /// Its memory must be mapped, and writable.
    pub unsafe fn grant(self, access: Access) {
        // SAFETY: the caller vouches for it.
        unsafe { &*self.0 }.store(live_word(access.0), Ordering::Release);
    }

    /// # Safety
    /// Its memory must be mapped, and writable.
    pub unsafe fn revoke(self) {
        // SAFETY: the caller vouches for it.
        unsafe { &*self.0 }.store(0, Ordering::SeqCst);
        // A peer that reads what the owner stores from now on must find the key revoked. It pairs with `is_live`.
        fence(Ordering::Release);
    }
}

pub(crate) struct Mapping {
    domain: Arc<Domain>,
    pub span: Span,
}

impl Mapping {
    /// Maps at least `length` bytes.
    pub fn new(domain: &Arc<Domain>, key: &[u8], length: u64) -> Result<Mapping> {
        let key = laneway_plugin_api::Key::new(key).ok_or_else(|| Error::failed("the plugin's key is too long"))?;
        let mapping = Mapping { domain: domain.clone(), span: domain.map(&key).map_err(Error::failed)? };
        if (mapping.span.length as u64) < length { Err(too_short()) } else { Ok(mapping) }
    }
}

fn too_short() -> Error {
    Error::failed("the mapping is shorter than the region")
}

/// A peer's region, at least as long as its key says.
pub(crate) struct RegionMapping {
    mapping: Mapping,
    rights: Rights,
}

impl RegionMapping {
    pub fn new(domain: &Arc<Domain>, plugin_key: &[u8], key: &Key) -> Result<RegionMapping> {
        let mapping = Mapping::new(domain, plugin_key, key.length)?;
        let rights = Rights::after(key.length as usize, mapping.span).ok_or_else(too_short)?;
        let region = RegionMapping { mapping, rights };
        // A key that claims more than its region allows would store to pages that are mapped read-only.
        if region.word() == live_word(key.access) { Ok(region) } else { Err(revoked()) }
    }

    #[inline(always)]
    pub fn span(&self) -> Span {
        self.mapping.span
    }

    #[inline(always)]
    fn word(&self) -> u64 {
        // SAFETY: the word lies within the mapping, and a relaxed load of it needs no right to write.
        unsafe { &*self.rights.0 }.load(Ordering::Relaxed)
    }

    /// Whether the key holds, and so held during all earlier loads.
    #[inline(always)]
    pub fn is_live(&self) -> bool {
        fence(Ordering::Acquire);
        self.word() != 0
    }

    pub fn check(&self) -> Result<()> {
        if self.is_live() { Ok(()) } else { Err(revoked()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this domain mapped it, and whatever used it held the mapping alive.
        unsafe { self.domain.unmap(self.span) }
    }
}
