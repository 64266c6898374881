//! Allocating device memory and pinned host memory.

use std::ptr;

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};
use laneway_plugin_api::{Result, Span};

use crate::Gpu;
use crate::driver::call;

/// The driver packs shorter allocations together, and aligns only their first.
const DEVICE_PAGE: usize = 2 << 20;
const HOST_PAGE: usize = 4096;

impl Gpu {
    /// Allocates memory on this GPU, aligned to a page.
    pub fn allocate(&self, length: usize) -> Result<Span> {
        let mut address = 0;
        // SAFETY: the call writes only the address.
        self.enter(|| unsafe { call!(cuMemAlloc_v2(&mut address, length.max(DEVICE_PAGE))) })?;
        Ok(Span { address: ptr::without_provenance_mut(address as usize), length })
    }

    /// Allocates pinned host memory, aligned to a page, which the copies and kernels of every GPU can reach.
    pub fn allocate_pinned(&self, length: usize) -> Result<Span> {
        let (mut address, flags) = (ptr::null_mut(), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
        let pages = length.max(1).checked_next_multiple_of(HOST_PAGE).unwrap_or(usize::MAX);
        // SAFETY: the call writes only the address.
        self.enter(|| unsafe { call!(cuMemHostAlloc(&mut address, pages, flags)) })?;
        Ok(Span { address: address.cast(), length })
    }

    /// Frees device memory.
    ///
    /// # Safety
    /// It came from [`Gpu::allocate`], and is not used again.
    pub unsafe fn free(&self, memory: Span) {
        // SAFETY: the caller vouches for the memory.
        self.release(|| unsafe { call!(cuMemFree_v2(memory.address.addr() as u64)) });
    }

    /// Frees pinned memory.
    ///
    /// # Safety
    /// It came from any GPU's [`Gpu::allocate_pinned`], and is not used again.
    pub unsafe fn free_pinned(&self, memory: Span) {
        // SAFETY: the caller vouches for the memory.
        self.release(|| unsafe { call!(cuMemFreeHost(memory.address.cast())) });
    }
}
