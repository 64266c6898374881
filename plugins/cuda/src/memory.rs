//! Allocating device memory, and allocating or pinning host memory.

use std::io::Error;
use std::ptr;

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE};
use laneway_plugin_api::{Code, Result, Span};

use crate::Gpu;
use crate::driver::call;

/// The driver packs shorter allocations together, and aligns only their first.
const DEVICE_PAGE: usize = 2 << 20;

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

    /// Pins host memory, so that the copies and kernels of every GPU reach it at the same address.
    ///
    /// # Safety
    /// The memory stays valid until [`Gpu::unpin`], and nothing else in its pages is pinned.
    pub unsafe fn pin(&self, memory: Span) -> Result<()> {
        let (address, flags) = (memory.address.cast(), CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
        // SAFETY: the caller vouches for the memory.
        self.enter(|| unsafe {
            call!(cuMemHostRegister_v2(address, memory.length, flags))?;
            let mut on_device = 0;
            if call!(cuMemHostGetDevicePointer_v2(&mut on_device, address, 0)).is_ok() && on_device == address as u64 {
                return Ok(());
            }
            call!(cuMemHostUnregister(address))?;
            Err(Code::Unsupported.because("this GPU has addresses of its own for pinned memory"))
        })
    }

    /// Ends a pin.
    ///
    /// # Safety
    /// Any GPU's [`Gpu::pin`] has pinned memory that starts at `address`, and no copy uses it.
    pub unsafe fn unpin(&self, address: *mut u8) {
        // SAFETY: the caller vouches for the memory.
        self.release(|| unsafe { call!(cuMemHostUnregister(address.cast())) });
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
        // SAFETY: the caller vouches for the memory. A forked child, which lacks the mapping, releases nothing.
        self.release(|| unsafe {
            let unpinned = call!(cuMemHostUnregister(memory.address.cast()));
            libc::munmap(memory.address.cast(), memory.length.max(1));
            unpinned
        });
    }
}
