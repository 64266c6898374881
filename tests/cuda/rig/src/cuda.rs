//! The program's own use of the driver, and of the stand-in's controls.

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use cudarc::driver::sys::{self, CUcontext, CUstream};
use laneway::Raw;

use crate::hip;
use crate::vendor::is_amd;

/// Calls the driver, which must succeed.
#[macro_export]
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: tests pass live handles, memory that they own, and room for each result.
        let status = unsafe { $crate::sys::$function($($argument),*) };
        assert_eq!(status as u32, 0, stringify!($function));
    }};
}

/// Virtual memory is mapped in chunks of this size, a multiple of the driver's granularity.
pub const CHUNK: usize = 6 << 20;

/// Initialises CUDA, and makes a GPU's primary context current.
pub fn use_gpu(ordinal: i32) {
    let (mut context, mut address) = (ptr::null_mut(), 0_u64);
    if is_amd() {
        // It becomes active by an allocation.
        hip!(hipSetDevice(ordinal));
        hip!(hipMalloc(&raw mut address, 1));
        hip!(hipFree(address));
    }
    cu!(cuInit(0));
    cu!(cuDevicePrimaryCtxRetain(&mut context, ordinal));
    cu!(cuCtxPushCurrent_v2(context));
}

/// Whether the process has a context on a GPU, or whatever HIP takes for one.
pub fn is_active(ordinal: i32) -> bool {
    let (mut flags, mut is_active) = (0, 0);
    if is_amd() {
        hip!(hipDevicePrimaryCtxGetState(ordinal, &raw mut flags, &raw mut is_active));
    } else {
        cu!(cuDevicePrimaryCtxGetState(ordinal, &mut flags, &mut is_active));
    }
    is_active != 0
}

pub fn current_context() -> CUcontext {
    let mut context = ptr::null_mut();
    cu!(cuCtxGetCurrent(&mut context));
    context
}

pub fn free_memory() -> usize {
    let (mut free, mut total) = (0, 0);
    cu!(cuMemGetInfo_v2(&mut free, &mut total));
    free
}

/// How many descriptors this process has open.
pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Sets a variable that the driver reads in `cuInit`.
pub fn set_variable(name: &str, value: &str) {
    // SAFETY: a rank has one busy thread until it initialises CUDA.
    unsafe { std::env::set_var(name, value) };
}

/// How often this process has called a function of the stand-in.
pub fn calls(function: &CStr) -> u64 {
    // SAFETY: this is the control's signature.
    unsafe { sys::culib().get::<extern "C" fn(*const c_char) -> u64>("stand_in_calls") }.unwrap()(function.as_ptr())
}

/// Makes a function of the stand-in fail so many times.
pub fn fail(function: &CStr, status: sys::CUresult, times: u64) {
    fail_with_errno(function, status as i32, times);
}

/// The same, for a function of GDRCopy.
pub fn fail_with_errno(function: &CStr, status: i32, times: u64) {
    // SAFETY: this is the control's signature.
    let control = unsafe { sys::culib().get::<extern "C" fn(*const c_char, u32, u64)>("stand_in_fail") };
    control.unwrap()(function.as_ptr(), status as u32, times);
}

/// Holds up a stream, as a long kernel would, until it is opened.
pub struct Gate(&'static AtomicU32);

impl Gate {
    pub fn on(stream: CUstream) -> Gate {
        #[repr(align(4096))]
        struct Page(AtomicU32);
        let word = &Box::leak(Box::new(Page(AtomicU32::new(0)))).0;
        cu!(cuMemHostRegister_v2(word.as_ptr().cast(), 4, 3));
        cu!(cuStreamWaitValue32_v2(stream, word.as_ptr() as u64, 1, 1));
        Gate(word)
    }

    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.store(1, SeqCst);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Host,
    Plain,
    /// From the default pool.
    Pooled,
    /// From a pool that the process creates once for each export, on GPU 0.
    OwnPool(Export),
    Managed,
    Virtual {
        is_exportable: bool,
    },
    /// Virtual, with fabric handles.
    Fabric,
}

impl Kind {
    /// Whether the vendor's plugins let another process map it.
    pub fn is_exportable(self) -> bool {
        match self {
            Kind::Plain => true,
            Kind::Host | Kind::Pooled | Kind::Managed | Kind::OwnPool(Export::None) => false,
            Kind::Virtual { is_exportable } => is_exportable && !is_amd(),
            Kind::OwnPool(_) | Kind::Fabric => !is_amd(),
        }
    }
}

/// A `CUmemAllocationHandleType`. Fabric handles need a service that few hosts run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Export {
    None = 0,
    Descriptor = 1,
    Fabric = 8,
}

/// Memory of any kind, on the current GPU.
pub struct Buffer {
    pub address: u64,
    pub length: usize,
    pub kind: Kind,
    _host: Vec<u8>,
}

impl Buffer {
    pub fn new(kind: Kind, length: usize) -> Buffer {
        let (mut address, mut _host) = (0, Vec::new());
        match kind {
            Kind::Host => {
                _host = vec![0; length];
                address = _host.as_mut_ptr() as u64;
            }
            Kind::Plain => cu!(cuMemAlloc_v2(&mut address, length)),
            Kind::Pooled => cu!(cuMemAllocAsync(&mut address, length, ptr::null_mut())),
            Kind::OwnPool(export) => {
                cu!(cuMemAllocFromPoolAsync(&mut address, length, own_pool(export), ptr::null_mut()));
                cu!(cuStreamSynchronize(ptr::null_mut()));
            }
            Kind::Managed => cu!(cuMemAllocManaged(&mut address, length, 1)),
            Kind::Virtual { .. } | Kind::Fabric => {
                let export = match kind {
                    Kind::Fabric => Export::Fabric,
                    Kind::Virtual { is_exportable: true } => Export::Descriptor,
                    _ => Export::None,
                };
                cu!(cuMemAddressReserve(&mut address, length.next_multiple_of(CHUNK), 0, 0, 0));
                (0..length).step_by(CHUNK).for_each(|at| map_chunk(address + at as u64, export));
            }
        }
        Buffer { address, length, kind, _host }
    }

    pub fn holding(kind: Kind, bytes: &[u8]) -> Buffer {
        let buffer = Buffer::new(kind, bytes.len());
        buffer.write(bytes);
        buffer
    }

    pub fn write(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.length);
        self.copy(bytes.as_ptr() as u64, self.address, bytes.len());
    }

    pub fn read(&self) -> Vec<u8> {
        self.read_first(self.length)
    }

    pub fn read_first(&self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length.min(self.length)];
        self.copy(self.address, bytes.as_mut_ptr() as u64, bytes.len());
        bytes
    }

    fn copy(&self, from: u64, to: u64, length: usize) {
        if self.kind == Kind::Host {
            // SAFETY: both are host memory of that length.
            return unsafe { ptr::copy(from as *const u8, to as *mut u8, length) };
        }
        cu!(cuMemcpyAsync(to, from, length, ptr::null_mut()));
        cu!(cuStreamSynchronize(ptr::null_mut()));
    }

    /// A part of it, with no hint of its kind.
    pub fn part(&self, range: Range<usize>) -> Raw {
        assert!(range.end <= self.length);
        // SAFETY: tests keep their buffers until their requests have ended.
        unsafe { Raw::new((self.address as usize + range.start) as *const u8, range.len()) }
    }

    pub fn whole(&self) -> Raw {
        self.part(0..self.length)
    }
}

pub fn own_pool(export: Export) -> sys::CUmemoryPool {
    static POOLS: [OnceLock<usize>; 9] = [const { OnceLock::new() }; 9];
    let create = || {
        // `CUmemPoolProps` for pinned memory on GPU 0.
        let (mut pool, properties) = (ptr::null_mut(), [1 | (export as u64) << 32, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        cu!(cuMemPoolCreate(&mut pool, properties.as_ptr().cast()));
        pool as usize
    };
    *POOLS[export as usize].get_or_init(create) as sys::CUmemoryPool
}

fn map_chunk(address: u64, export: Export) {
    // `CUmemAllocationProp` for pinned memory on GPU 0, and `CUmemAccessDesc` for reading and writing there.
    let (properties, access) = ([1 | (export as u64) << 32, 1, 0, 0], [1_u32, 0, 3]);
    let mut memory = 0;
    cu!(cuMemCreate(&mut memory, CHUNK, properties.as_ptr().cast(), 0));
    cu!(cuMemMap(address, CHUNK, 0, memory, 0));
    cu!(cuMemRelease(memory));
    cu!(cuMemSetAccess(address, CHUNK, access.as_ptr().cast(), 1));
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match self.kind {
            _ if std::thread::panicking() => {}
            Kind::Host => {}
            Kind::Plain | Kind::Pooled | Kind::OwnPool(_) | Kind::Managed => cu!(cuMemFree_v2(self.address)),
            Kind::Virtual { .. } | Kind::Fabric => {
                (0..self.length).step_by(CHUNK).for_each(|at| cu!(cuMemUnmap(self.address + at as u64, CHUNK)));
                cu!(cuMemAddressFree(self.address, self.length.next_multiple_of(CHUNK)));
            }
        }
    }
}
