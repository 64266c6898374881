//! Opening device memory to other processes, and to adapters.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys::CUmemAllocationHandleType;
use cudarc::driver::sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD as DMA_BUF;
use cudarc::driver::sys::CUpointer_attribute::{
    CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
};
use laneway_plugin_api::{Code, Result};

use crate::driver::call;
use crate::{Allocation, Driver, Gpu, Sharing};

pub(crate) const BY_DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// `CU_MEM_HANDLE_TYPE_FABRIC`, which came with CUDA 12.3.
pub(crate) const BY_FABRIC: CUmemAllocationHandleType = CUmemAllocationHandleType(8);

/// Bytes that only the driver reads.
pub type Opaque = [u8; 64];

/// Stands for a chunk of virtual memory or for a pool, in one of the ways that it was created to allow.
#[derive(Debug)]
pub enum Shareable {
    /// A POSIX descriptor.
    Descriptor(OwnedFd),
    /// A fabric handle.
    Fabric(Opaque),
}

/// What another process needs to map an allocation.
#[derive(Debug)]
pub enum Handle {
    /// For [`Sharing::Plain`].
    Plain(Opaque),
    /// For [`Sharing::Virtual`].
    Virtual(Shareable),
    /// For [`Sharing::Pooled`]: the pool, and the allocation in that.
    Pooled(Shareable, Opaque),
}

impl Handle {
    /// Whether it holds a descriptor.
    pub fn has_descriptor(&self) -> bool {
        matches!(self, Handle::Virtual(Shareable::Descriptor(_)) | Handle::Pooled(Shareable::Descriptor(_), _))
    }
}

impl Shareable {
    /// # Safety
    /// If `export` succeeds, it has written a new handle of the type that it was given.
    unsafe fn new(
        allowed: u64,
        export: impl FnOnce(*mut c_void, CUmemAllocationHandleType) -> Result<()>,
    ) -> Result<Shareable> {
        if allowed & u64::from(BY_DESCRIPTOR.0) == 0 {
            let mut bytes = [0; 64];
            return export(bytes.as_mut_ptr().cast(), BY_FABRIC).map(|()| Shareable::Fabric(bytes));
        }
        let mut descriptor = -1;
        export((&raw mut descriptor).cast(), BY_DESCRIPTOR)?;
        // SAFETY: the caller vouches that it is new.
        Ok(Shareable::Descriptor(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }
}

impl Gpu {
    /// A dma-buf of a live allocation's pages and its offset in that, unless the driver or the GPU has none.
    pub fn dmabuf(&self, allocation: &Allocation) -> Result<(OwnedFd, u64)> {
        // SAFETY: the call has no conditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let offset = allocation.base % page;
        let (first, length) = (allocation.base - offset, (offset + allocation.length).next_multiple_of(page) as usize);
        let mut descriptor = -1;
        // SAFETY: the call writes only the descriptor, which is new.
        self.enter(|| unsafe {
            call!(cuMemGetHandleForAddressRange((&raw mut descriptor).cast(), first, length, DMA_BUF, 0))?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        })
    }
}

impl Driver {
    /// Makes a handle for an allocation, unless that has been freed.
    pub fn export(self, allocation: &Allocation) -> Result<Handle> {
        let (base, mut bytes) = (allocation.base, [0; 64]);
        let wanted = [
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        ];
        let found = self.attributes(base, wanted).filter(|&[id, ..]| id == allocation.id);
        let [_, allowed, pool] = found.ok_or_else(|| Code::RefusedBuffer.because("the memory has been freed"))?;
        self.gpu(allocation.gpu)?.enter(|| match allocation.sharing {
            Sharing::Private => Err(Code::RefusedBuffer.because("no other process can map this memory")),
            // SAFETY: the call writes only the handle, which is 64 plain bytes.
            Sharing::Plain => unsafe {
                call!(cuIpcGetMemHandle(bytes.as_mut_ptr().cast(), base)).map(|()| Handle::Plain(bytes))
            },
            // SAFETY: each call writes only its first argument, and the export a handle of that type.
            Sharing::Virtual => unsafe {
                let mut chunk = 0;
                call!(cuMemRetainAllocationHandle(&mut chunk, ptr::without_provenance_mut(base as usize)))?;
                let made = Shareable::new(allowed, |to, kind| call!(cuMemExportToShareableHandle(to, chunk, kind, 0)));
                call!(cuMemRelease(chunk)).and(made.map(Handle::Virtual))
            },
            // SAFETY: as above, and a live allocation keeps its pool live.
            Sharing::Pooled => unsafe {
                let pool = ptr::with_exposed_provenance_mut(pool as usize);
                let pool =
                    Shareable::new(allowed, |to, kind| call!(cuMemPoolExportToShareableHandle(to, pool, kind, 0)))?;
                call!(cuMemPoolExportPointer(bytes.as_mut_ptr().cast(), base)).map(|()| Handle::Pooled(pool, bytes))
            },
        })
    }
}
