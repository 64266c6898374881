//! Mapping another process's device memory.
//!
//! The driver counts how often an IPC handle has been opened. It does not count the imports of a pool or of a pool's
//! allocation: the first release ends them all. So those are counted here.
//!
//! CUDA asks that an importer free a pool's allocation before its exporter does. No program can arrange that with a
//! cache of mappings, so this relies on the driver to allow the other order, which the tests show on a real GPU.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use laneway_plugin_api::{Code, Result};

use crate::api::{BY_DESCRIPTOR, BY_FABRIC, IpcHandle, LAZY_PEER_ACCESS, ON_DEVICE, Object, READ_AND_WRITE};
use crate::idle::Activity;
use crate::{Gpu, Handle, Opaque, Shareable, Sharing};

struct Counts {
    /// By handle.
    pools: BTreeMap<usize, u32>,
    /// By address, with the exporter's buffer id.
    allocations: BTreeMap<u64, (u32, u64)>,
}

fn counts() -> MutexGuard<'static, Counts> {
    static COUNTS: Mutex<Counts> = Mutex::new(Counts { pools: BTreeMap::new(), allocations: BTreeMap::new() });
    COUNTS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shareable {
    /// The driver's two arguments for it.
    fn arguments(&self) -> (*mut c_void, u32) {
        match self {
            Shareable::Descriptor(file) => (ptr::without_provenance_mut(file.as_raw_fd() as usize), BY_DESCRIPTOR),
            Shareable::Fabric(bytes) => (bytes.as_ptr().cast_mut().cast(), BY_FABRIC),
        }
    }
}

/// The driver's description of a GPU's right to read and write.
fn full_access(gpu: &Gpu) -> [u32; 3] {
    [ON_DEVICE, gpu.ordinal(), READ_AND_WRITE]
}

/// Another process's stream-ordered pool.
#[derive(Debug)]
struct Pool {
    gpu: &'static Gpu,
    handle: usize,
}

impl Pool {
    fn import(gpu: &'static Gpu, shareable: &Shareable) -> Result<Pool> {
        let (mut pool, (handle, kind), mut counts) = (ptr::null_mut(), shareable.arguments(), counts());
        // SAFETY: the driver checks the handle, and writes only the pool.
        unsafe { gpu.api().import_pool(&mut pool, handle, kind, 0).check() }?;
        *counts.pools.entry(pool.addr()).or_default() += 1;
        Ok(Pool { gpu, handle: pool.expose_provenance() })
    }

    fn raw(&self) -> Object {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    /// Returns the allocation's address, which stays valid until [`Pool::close`].
    fn open(&self, gpu: &Gpu, mut allocation: Opaque, id: u64) -> Result<u64> {
        let (mut address, mut counts) = (0, counts());
        // SAFETY: the pool is live, the driver checks the bytes, and it writes only the address.
        unsafe {
            gpu.api().set_pool_access(self.raw(), &full_access(gpu), 1).check()?;
            gpu.api().import_pooled(&mut address, self.raw(), &mut allocation).check()?;
        }
        let (count, imported) = counts.allocations.entry(address).or_insert((0, id));
        if *imported != id {
            return Err(Code::RefusedBuffer.because("a freed allocation of the peer's is still mapped in its place"));
        }
        *count += 1;
        Ok(address)
    }

    /// # Safety
    /// The address came from [`Pool::open`], and is not used again by whoever opened it.
    unsafe fn close(gpu: &Gpu, address: u64) -> Result<()> {
        let allocations = &mut counts().allocations;
        match allocations.get_mut(&address) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => {
                allocations.remove(&address);
                // SAFETY: its last user has gone.
                unsafe { gpu.api().free(address).check() }?;
            }
        }
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.gpu.release(|| {
            let pools = &mut counts().pools;
            match pools.get_mut(&self.handle) {
                Some(count @ 2..) => *count -= 1,
                _ => {
                    pools.remove(&self.handle);
                    // SAFETY: its last user has gone, and each of its allocations was one.
                    unsafe { self.gpu.api().destroy_pool(self.raw()).check() }?;
                }
            }
            Ok(())
        });
    }
}

/// Another process's allocation, which can be mapped any number of times. Unlike a [`Handle`] it takes no descriptor.
#[derive(Debug)]
pub struct Foreign(Memory);

#[derive(Debug)]
enum Memory {
    Plain(Opaque),
    /// The driver's handle for a chunk of virtual memory, and a GPU to release that on.
    Chunk(u64, &'static Gpu),
    Pooled(Arc<Pool>, Opaque),
}

impl Foreign {
    /// Hands `handle` to the driver. Any GPU will do.
    pub fn new(gpu: &'static Gpu, handle: &Handle) -> Result<Foreign> {
        let memory = match handle {
            Handle::Plain(bytes) => Memory::Plain(*bytes),
            Handle::Virtual(shareable) => {
                let (mut chunk, (handle, kind)) = (0, shareable.arguments());
                // SAFETY: the driver checks the handle, and writes only the chunk's.
                gpu.enter(|| unsafe { gpu.api().import_chunk(&mut chunk, handle, kind).check() })?;
                Memory::Chunk(chunk, gpu)
            }
            Handle::Pooled(pool, bytes) => Memory::Pooled(Arc::new(gpu.enter(|| Pool::import(gpu, pool))?), *bytes),
        };
        Ok(Foreign(memory))
    }

    /// How it was shared.
    pub fn sharing(&self) -> Sharing {
        match self.0 {
            Memory::Plain(_) => Sharing::Plain,
            Memory::Chunk(..) => Sharing::Virtual,
            Memory::Pooled(..) => Sharing::Pooled,
        }
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Memory::Chunk(chunk, gpu) = self.0 {
            // SAFETY: the handle is this value's own. Its mappings keep the memory.
            gpu.release(|| unsafe { gpu.api().release_chunk(chunk).check() });
        }
    }
}

/// Another process's memory, which one GPU's copies and kernels can reach. It keeps that memory from being freed.
#[derive(Debug)]
pub struct Import {
    gpu: &'static Gpu,
    address: u64,
    mapped: u64,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Plain,
    /// A range of this length that this side has reserved.
    Chunks(u64),
    Pooled {
        _pool: Arc<Pool>,
    },
}

impl Import {
    /// Maps the allocation that its exporter knows by `id`. It fails with [`Code::RefusedClasses`] if the GPUs have no
    /// peer access.
    pub fn open(gpu: &'static Gpu, foreign: &Foreign, id: u64, length: u64) -> Result<Import> {
        let mut address = 0;
        let kind = match &foreign.0 {
            Memory::Plain(bytes) => {
                // SAFETY: any 64 bytes are a handle, which the driver checks. The call writes only the address.
                gpu.enter(|| unsafe {
                    gpu.api().open_handle(&mut address, IpcHandle(*bytes), LAZY_PEER_ACCESS).check()
                })?;
                Kind::Plain
            }
            Memory::Chunk(..) => {
                let mut import = Import::reserve(gpu, length)?;
                return import.append(foreign, length).map(|()| import);
            }
            Memory::Pooled(pool, bytes) => {
                address = gpu.enter(|| pool.open(gpu, *bytes, id))?;
                Kind::Pooled { _pool: pool.clone() }
            }
        };
        Ok(Import { gpu, address, mapped: length, kind })
    }

    /// Reserves addresses for chunks of virtual memory that lie side by side.
    pub fn reserve(gpu: &'static Gpu, length: u64) -> Result<Import> {
        let mut address = 0;
        // SAFETY: the call writes only the address.
        gpu.enter(|| unsafe { gpu.api().reserve_range(&mut address, length as usize, 0, 0, 0).check() })?;
        Ok(Import { gpu, address, mapped: 0, kind: Kind::Chunks(length) })
    }

    /// Maps the next chunk of a [reserved](Import::reserve) range.
    pub fn append(&mut self, foreign: &Foreign, length: u64) -> Result<()> {
        let chunk = match (&foreign.0, &self.kind) {
            (&Memory::Chunk(chunk, _), &Kind::Chunks(reserved)) if length <= reserved - self.mapped => chunk,
            _ => return Err(Code::Invalid.because("the peer's chunks do not make up its memory")),
        };
        let (address, gpu) = (self.address + self.mapped, self.gpu);
        // SAFETY: that part of the range is this import's own and vacant, and the driver checks the chunk's length.
        gpu.enter(|| unsafe {
            gpu.api().map_chunk(address, length as usize, 0, chunk, 0).check()?;
            self.mapped += length;
            gpu.api().set_range_access(address, length as usize, &full_access(gpu), 1).check()
        })
    }

    /// The GPU that it is mapped for.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Its first byte in this process.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// How many bytes are mapped.
    pub fn length(&self) -> u64 {
        self.mapped
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let (gpu, address, mapped) = (self.gpu, self.address, self.mapped as usize);
        match mem::replace(&mut self.kind, Kind::Plain) {
            // SAFETY: the mapping is this import's own, and whoever copies with it holds the import.
            Kind::Chunks(reserved) => gpu.release(|| unsafe {
                let unmapped = if mapped > 0 { gpu.api().unmap_range(address, mapped).check() } else { Ok(()) };
                unmapped.and(gpu.api().free_range(address, reserved as usize).check())
            }),
            kind => retire(vec![Retired { gpu, address, kind }]),
        }
    }
}

/// A mapping that nobody uses. Closing it waits for every running kernel, and holds up the copies of all threads
/// meanwhile. A kernel may be waiting for a message, so it is closed only while its context is idle.
pub struct Retired {
    gpu: &'static Gpu,
    address: u64,
    kind: Kind,
}

/// By the address of their [`Gpu`].
static RETIRED: Mutex<BTreeMap<usize, Vec<Retired>>> = Mutex::new(BTreeMap::new());
static HAS_RETIRED: AtomicBool = AtomicBool::new(false);

/// Keeps some mappings of one GPU's.
fn retire(mut more: Vec<Retired>) {
    let mut all = RETIRED.lock().unwrap_or_else(PoisonError::into_inner);
    match all.entry(ptr::from_ref(more[0].gpu).addr()).or_default() {
        none if none.is_empty() => *none = more,
        some => some.append(&mut more),
    }
    HAS_RETIRED.store(true, Relaxed);
}

impl Retired {
    /// Whether any mapping of this process waits to be closed.
    pub fn any() -> bool {
        HAS_RETIRED.load(Relaxed)
    }

    /// Closes those whose contexts are idle.
    pub fn close_idle() {
        if !Retired::any() {
            return;
        }
        HAS_RETIRED.store(false, Relaxed);
        let all = mem::take(&mut *RETIRED.lock().unwrap_or_else(PoisonError::into_inner));
        for mappings in all.into_values() {
            let (gpu, mut is_busy) = (mappings[0].gpu, false);
            gpu.release(|| {
                is_busy = matches!(gpu.driver().activity(), Ok(Activity::Busy(_)));
                mappings.iter().filter(|_| !is_busy).for_each(|mapping| _ = mapping.close());
                Ok(())
            });
            if is_busy {
                retire(mappings);
            }
        }
    }

    /// The context must be current.
    fn close(&self) -> Result<()> {
        // SAFETY: the mapping's import has gone, and with it the last user.
        unsafe {
            if let Kind::Plain = self.kind {
                self.gpu.api().close_handle(self.address).check()
            } else {
                Pool::close(self.gpu, self.address)
            }
        }
    }
}
