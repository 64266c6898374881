//! Opening device memory to other processes, and to adapters.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use laneway_plugin_api::{Code, Result};

use crate::api::{ALLOWED_HANDLE_TYPES, BUFFER_ID, BY_DESCRIPTOR, BY_FABRIC, IpcHandle, POOL};
use crate::{Allocation, Driver, Sharing};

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
    unsafe fn new(allowed: u64, export: impl FnOnce(*mut c_void, u32) -> Result<()>) -> Result<Shareable> {
        if allowed & u64::from(BY_DESCRIPTOR) == 0 {
            let mut bytes = [0; 64];
            return export(bytes.as_mut_ptr().cast(), BY_FABRIC).map(|()| Shareable::Fabric(bytes));
        }
        let mut descriptor = -1;
        export((&raw mut descriptor).cast(), BY_DESCRIPTOR)?;
        // SAFETY: the caller vouches that it is new.
        Ok(Shareable::Descriptor(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }
}

impl Driver {
    /// A dma-buf of a live allocation's pages and its offset in that, unless the driver or the GPU has none.
    pub fn dmabuf(self, allocation: &Allocation) -> Result<(OwnedFd, u64)> {
        self.gpu(allocation.gpu)?.enter(|| self.vendor().dmabuf(allocation))
    }

    /// Makes a handle for an allocation, unless that has been freed.
    pub fn export(self, allocation: &Allocation) -> Result<Handle> {
        let (api, base, mut bytes) = (self.api(), allocation.base, [0; 64]);
        let wanted = [BUFFER_ID, ALLOWED_HANDLE_TYPES, POOL];
        let found = self.attributes(base, wanted).filter(|&[id, ..]| id == allocation.id);
        let [_, allowed, pool] = found.ok_or_else(|| Code::RefusedBuffer.because("the memory has been freed"))?;
        self.gpu(allocation.gpu)?.enter(|| match allocation.sharing {
            Sharing::Private => Err(Code::RefusedBuffer.because("no other process can map this memory")),
            // SAFETY: the call writes only the handle, which is 64 plain bytes.
            Sharing::Plain => unsafe {
                api.make_handle((&raw mut bytes).cast::<IpcHandle>(), base).check().map(|()| Handle::Plain(bytes))
            },
            // SAFETY: each call writes only its first argument, and the export a handle of that type.
            Sharing::Virtual => unsafe {
                let mut chunk = 0;
                api.retain_chunk(&mut chunk, base).check()?;
                let made = Shareable::new(allowed, |to, kind| api.export_chunk(to, chunk, kind, 0).check());
                api.release_chunk(chunk).check().and(made.map(Handle::Virtual))
            },
            // SAFETY: as above, and a live allocation keeps its pool live.
            Sharing::Pooled => unsafe {
                let pool = ptr::with_exposed_provenance_mut(pool as usize);
                let pool = Shareable::new(allowed, |to, kind| api.export_pool(to, pool, kind, 0).check())?;
                api.export_pooled(&mut bytes, base).check().map(|()| Handle::Pooled(pool, bytes))
            },
        })
    }
}
