//! Registered buffers of one size.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use laneway_plugin_api::{Code, Result, Span};
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::Adapter;
use crate::memory::{Registered, not_locked};
use crate::sys::{IBV_ACCESS_LOCAL_WRITE, ibv_sge};

/// Zeroed memory that is pinned, and that a forked child does not get.
pub(crate) struct Pinned {
    pub registered: Registered,
    pub memory: Unshared,
    _adapter: Arc<Adapter>,
}

/// In a forked child, whose own memory may since have come to lie there, this is never unmapped.
pub(crate) struct Unshared {
    mapping: ManuallyDrop<MmapRaw>,
    process: u32,
}

impl Unshared {
    fn new(length: usize) -> io::Result<Unshared> {
        let mapping = MmapRaw::from(MmapOptions::new().len(length).map_anon()?);
        mapping.advise(Advice::DontFork)?;
        Ok(Unshared { mapping: ManuallyDrop::new(mapping), process: std::process::id() })
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}

impl Pinned {
    pub fn new(adapter: &Arc<Adapter>, length: usize, access: u32) -> Result<Pinned> {
        let pin = || -> io::Result<Pinned> {
            let memory = Unshared::new(length)?;
            // SAFETY: the registration is dropped before the memory.
            let registered =
                unsafe { Registered::new(adapter, Span { address: memory.as_mut_ptr(), length }, access) }?;
            Ok(Pinned { registered, memory, _adapter: adapter.clone() })
        };
        pin().map_err(|cause| not_locked(Code::Exhausted, "register buffers", cause))
    }
}

/// A pool that grows a chunk at a time, up to a bound. Buffers are known by their numbers.
pub(crate) struct Pool {
    buffers: Vec<ibv_sge>,
    /// The buffer that was given back last is taken first, while it is still in the cache.
    pub free: Vec<u32>,
    chunks: Vec<Pinned>,
    adapter: Arc<Adapter>,
    size: usize,
    per_chunk: usize,
    most: usize,
}

impl Pool {
    /// A pool with its first chunk.
    pub fn new(adapter: &Arc<Adapter>, size: usize, per_chunk: usize, most: usize) -> Result<Pool> {
        let (buffers, free, chunks, adapter) = (Vec::new(), Vec::new(), Vec::new(), adapter.clone());
        let mut pool = Pool { buffers, free, chunks, adapter, size, per_chunk, most };
        pool.add_chunk().map(|()| pool)
    }

    pub fn len(&self) -> usize {
        self.buffers.len()
    }

    /// Adds free buffers if it can. Once the kernel has refused, the pool makes do with what it has.
    #[cold]
    pub fn grow(&mut self) -> bool {
        let has_grown = self.len() < self.most && self.add_chunk().is_ok();
        if !has_grown {
            self.most = self.len();
        }
        has_grown
    }

    fn add_chunk(&mut self) -> Result<()> {
        let (first, count) = (self.len(), self.per_chunk.min(self.most - self.len()));
        let chunk = Pinned::new(&self.adapter, count * self.size, IBV_ACCESS_LOCAL_WRITE)?;
        let (start, lkey) = (chunk.memory.as_mut_ptr().expose_provenance(), chunk.registered.local_key);
        let buffer = |at| ibv_sge { addr: (start + at * self.size) as u64, length: self.size as u32, lkey };
        self.buffers.extend((0..count).map(buffer));
        self.free.extend((first as u32..(first + count) as u32).rev());
        self.chunks.push(chunk);
        Ok(())
    }

    /// Takes a buffer, and grows if none is free.
    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().or_else(|| self.grow().then(|| self.free.pop())?)
    }

    /// A whole buffer, as the adapter knows it.
    #[inline]
    pub fn entry(&self, buffer: u32) -> ibv_sge {
        self.buffers[buffer as usize]
    }

    /// A buffer's bytes.
    ///
    /// # Safety
    /// The adapter is not using the buffer.
    #[inline]
    pub unsafe fn bytes(&mut self, buffer: u32) -> &mut [u8] {
        let first = std::ptr::with_exposed_provenance_mut(self.entry(buffer).addr as usize);
        // SAFETY: the buffer lies in a chunk of this pool, which is borrowed, and the caller vouches for the adapter.
        unsafe { std::slice::from_raw_parts_mut(first, self.size) }
    }
}
