//! Allocating device memory, and allocating or pinning host memory.

use std::collections::BTreeMap;
use std::io::Error;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};

use laneway_plugin_api::{Code, Piece, Result, Span};

use crate::Gpu;
use crate::api::PORTABLE_AND_MAPPED;

/// The driver packs shorter allocations together, and aligns only their first.
const DEVICE_PAGE: usize = 2 << 20;

/// The pinned memory that kernels know by other addresses than the CPU does, as AMD's may.
pub(crate) struct Aliases {
    /// By the CPU's first address: the length, and the kernels' first address.
    all: RwLock<BTreeMap<u64, (u64, u64)>>,
    has_had_any: AtomicBool,
}

impl Aliases {
    pub const fn new() -> Aliases {
        Aliases { all: RwLock::new(BTreeMap::new()), has_had_any: AtomicBool::new(false) }
    }

    fn add(&self, memory: Span, on_device: u64) {
        let mut all = self.all.write().unwrap_or_else(PoisonError::into_inner);
        all.insert(memory.address.addr() as u64, (memory.length as u64, on_device));
        self.has_had_any.store(true, Relaxed);
    }

    fn remove(&self, address: *mut u8) {
        self.all.write().unwrap_or_else(PoisonError::into_inner).remove(&(address.addr() as u64));
    }

    /// Gives a kernel's address for any other, unless the two are always the same.
    fn translator(&self) -> Option<impl Fn(u64) -> u64> {
        let all = self.has_had_any.load(Relaxed).then(|| self.all.read().unwrap_or_else(PoisonError::into_inner))?;
        Some(move |address| match all.range(..=address).next_back() {
            Some((first, (length, on_device))) if address - first < *length => on_device + (address - first),
            _ => address,
        })
    }

    /// The address by which a kernel knows some memory.
    pub fn address(&self, address: u64) -> u64 {
        self.translator().map_or(address, |translate| translate(address))
    }

    /// The same for pieces, unless they are right as they are.
    pub fn pieces(&self, pieces: &[Piece]) -> Option<Vec<Piece>> {
        let translate = self.translator()?;
        let piece = |&it: &Piece| Piece { source: translate(it.source), destination: translate(it.destination), ..it };
        Some(pieces.iter().map(piece).collect())
    }
}

impl Gpu {
    pub(crate) fn aliases(&self) -> &'static Aliases {
        &self.driver().0.aliases
    }

    /// Allocates memory on this GPU, aligned to a page.
    pub fn allocate(&self, length: usize) -> Result<Span> {
        let mut address = 0;
        // SAFETY: the call writes only the address.
        self.enter(|| unsafe { self.api().allocate(&mut address, length.max(DEVICE_PAGE)).check() })?;
        Ok(Span { address: ptr::without_provenance_mut(address as usize), length })
    }

    /// Allocates pinned host memory, aligned to a page, which the copies and kernels of every GPU can reach.
    pub fn allocate_pinned(&self, length: usize) -> Result<Span> {
        let (rights, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses a free address, and the memory is new and this function's until it returns.
        unsafe {
            let address = libc::mmap(ptr::null_mut(), length.max(1), rights, kind, -1, 0);
            if address == libc::MAP_FAILED {
                return Err(Code::Exhausted.while_doing(format!("allocate {length} bytes"), Error::last_os_error()));
            }
            // Huge pages are pinned three times as fast as the driver's own. A fork must not move them from under it.
            libc::madvise(address, length, libc::MADV_HUGEPAGE);
            libc::madvise(address, length, libc::MADV_DONTFORK);
            let pinned = self.pin(Span { address: address.cast(), length: length.max(1) });
            pinned.inspect_err(|_| _ = libc::munmap(address, length.max(1)))?;
            Ok(Span { address: address.cast(), length })
        }
    }

    /// Pins host memory, so that the copies and kernels of every GPU reach it.
    ///
    /// # Safety
    /// The memory stays valid until [`Gpu::unpin`], and nothing else in its pages is pinned.
    pub unsafe fn pin(&self, memory: Span) -> Result<()> {
        let (address, mut on_device) = (memory.address, 0);
        // SAFETY: the caller vouches for the memory.
        self.enter(|| unsafe {
            self.api().pin(address.cast(), memory.length, PORTABLE_AND_MAPPED).check()?;
            let found = self.api().device_address(&mut on_device, address.cast(), 0).check();
            found.inspect_err(|_| _ = self.unregister(address))
        })?;
        if on_device != address.addr() as u64 {
            self.aliases().add(memory, on_device);
        }
        Ok(())
    }

    /// Ends a pin.
    ///
    /// # Safety
    /// Any GPU's [`Gpu::pin`] has pinned memory that starts at `address`, and no copy uses it.
    pub unsafe fn unpin(&self, address: *mut u8) {
        // SAFETY: the caller vouches for the memory.
        self.release(|| unsafe { self.unregister(address) });
    }

    /// # Safety
    /// As for [`Gpu::unpin`], with the context current.
    unsafe fn unregister(&self, address: *mut u8) -> Result<()> {
        self.aliases().remove(address);
        // SAFETY: the caller vouches for the memory.
        unsafe { self.api().unpin(address.cast()) }.check()
    }

    /// Frees device memory.
    ///
    /// # Safety
    /// It came from [`Gpu::allocate`], and is not used again.
    pub unsafe fn free(&self, memory: Span) {
        // SAFETY: the caller vouches for the memory.
        self.release(|| unsafe { self.api().free(memory.address.addr() as u64).check() });
    }

    /// Frees pinned memory.
    ///
    /// # Safety
    /// It came from any GPU's [`Gpu::allocate_pinned`], and is not used again.
    pub unsafe fn free_pinned(&self, memory: Span) {
        // SAFETY: the caller vouches for the memory. A forked child, which lacks the mapping, releases nothing.
        self.release(|| unsafe {
            let unpinned = self.unregister(memory.address);
            libc::munmap(memory.address.cast(), memory.length.max(1));
            unpinned
        });
    }
}
