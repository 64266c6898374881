//! The plugin's one device: its capabilities, pointers and allocations.

use std::os::fd::IntoRawFd;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use laneway_cuda::{Allocation, CUDA, Driver, Gpu, Sharing};
use laneway_plugin_api::{
    Capability, Class, Code, Device, Domain, Key, Level, Operation, Pointer, Registration, Result, Span, Values, log,
};

use crate::port::CopyPort;

const ANY_GPU: Class = CUDA.on(Class::ANY_DEVICE);
const PINNED: Class = Class::HOST.with(Class::PINNED);
const POLL_NS: u32 = 5;
const NONE_YET: u32 = u32::MAX;

/// The longest list in one call.
pub const MAX_LIST: usize = 4096;
const WITH_PINNED: Capability = Capability {
    piece_size: 2 << 20,
    max_list: MAX_LIST as u32,
    ..Capability::new(Operation::COPY, 6000.0, 3000.0, 45.0)
};
/// The driver copies ordinary memory through a buffer of its own, and makes the caller wait. It serves when no memory
/// can be pinned.
const WITH_PAGEABLE: Capability = Capability { overhead_ns: 20_000.0, bandwidth_gbs: 5.0, ..WITH_PINNED };
const WITHIN_GPUS: Capability =
    Capability { source: ANY_GPU, destination: ANY_GPU, piece_size: 0, bandwidth_gbs: 1000.0, ..WITH_PINNED };
const REDUCING: Capability =
    Capability { operation: Operation::REDUCE, flags: Capability::LOGIC, bandwidth_gbs: 500.0, ..WITHIN_GPUS };
/// It pins memory that is shared with a peer, at a cost that is paid once.
const SHARING: Capability =
    Capability { operation: Operation::MAP, source: PINNED, destination: PINNED, ..WITH_PINNED };

/// The GPUs of this process.
#[derive(Clone)]
pub struct Engine {
    pub driver: Driver,
    /// The GPU whose memory was seen last.
    recent: Arc<AtomicU32>,
}

impl Engine {
    /// A GPU for work that names none. One that the caller uses is best: a context on another would take its memory.
    pub fn any_gpu(&self) -> Result<&'static Gpu> {
        match self.recent.load(Relaxed) {
            NONE_YET => self.driver.gpu(self.driver.current_gpu().unwrap_or(0)),
            recent => self.driver.gpu(recent),
        }
    }

    #[inline(never)]
    fn describe(&self, found: Allocation, dmabuf: bool) -> Pointer {
        static PRIVATE_MEMORY: Once = Once::new();
        if self.recent.load(Relaxed) != found.gpu {
            self.recent.store(found.gpu, Relaxed);
        }
        if found.sharing == Sharing::Private {
            let advice = "device memory that is managed, or from a pool or chunks that were created without a handle \
                type, is staged, even for a peer on this host; memory from cudaMalloc is not";
            PRIVATE_MEMORY.call_once(|| log(Level::INFO, advice));
        }
        let whole = Span { address: ptr::without_provenance_mut(found.base as usize), length: found.length as usize };
        let mut pointer = Pointer { buffer_id: found.id, ..Pointer::of(found.class(), whole) };
        if dmabuf && let Ok((file, offset)) = self.driver.gpu(found.gpu).and_then(|gpu| gpu.dmabuf(&found)) {
            (pointer.dmabuf, pointer.dmabuf_offset) = (file.into_raw_fd(), offset);
        }
        pointer
    }
}

impl Domain for Engine {
    type Port = CopyPort;

    fn discover(_: &Values) -> Result<Vec<Device<Engine>>> {
        let engine = Engine { driver: Driver::load()?, recent: Arc::new(NONE_YET.into()) };
        let both_ways = |(host, cost): (Class, Capability)| {
            [(host, ANY_GPU), (ANY_GPU, host)].map(|(source, destination)| Capability { source, destination, ..cost })
        };
        let capabilities = [(PINNED, WITH_PINNED), (Class::HOST, WITH_PAGEABLE)].into_iter().flat_map(both_ways);
        let mut device = Device::usable("gpus", engine, capabilities.chain([WITHIN_GPUS, REDUCING, SHARING]).collect());
        device.staging = vec![PINNED, ANY_GPU.with(Class::EXPORTABLE)];
        device.poll_ns = POLL_NS;
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<CopyPort> {
        self.driver.prepare_contexts();
        Ok(CopyPort::new(self.clone()))
    }

    #[inline(always)]
    fn host_range(&self, address: u64) -> Option<Span> {
        let range = laneway_cuda::host_range(address as usize)?;
        Some(Span { address: ptr::without_provenance_mut(range.start), length: range.len() })
    }

    #[inline(always)]
    fn query(&self, address: u64, dmabuf: bool) -> Option<Pointer> {
        self.driver.find(address).map(|found| self.describe(found, dmabuf))
    }

    fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        if *class == PINNED {
            self.any_gpu()?.allocate_pinned(length)
        } else if ANY_GPU.admits(class) && class.device == Class::ANY_DEVICE {
            self.driver.gpu(self.driver.current_gpu().unwrap_or(0))?.allocate(length)
        } else if ANY_GPU.admits(class) {
            self.driver.gpu(class.device)?.allocate(length)
        } else {
            Err(Code::Unsupported.because(format!("cuda_copy cannot allocate memory of the class {class}")))
        }
    }

    unsafe fn register(&self, memory: Span, about: &Pointer, _: u32) -> Result<Registration> {
        if !about.class.is_host() {
            return Err(Code::Unsupported.because(format!("cuda_copy pins host memory, not {}", about.class)));
        }
        // SAFETY: the caller keeps the memory valid until it is deregistered.
        unsafe { self.any_gpu()?.pin(memory) }?;
        Ok(Registration { handle: memory.address.expose_provenance() as u64, key: Key::EMPTY })
    }

    fn deregister(&self, registration: u64) {
        // SAFETY: a registration's handle is its address, and the host ends it only once no copy uses it.
        let _ = self.any_gpu().map(|gpu| unsafe { gpu.unpin(ptr::with_exposed_provenance_mut(registration as usize)) });
    }

    unsafe fn free(&self, memory: Span) {
        // SAFETY: the caller vouches that the memory came from `allocate`, and the driver tells of which class it is.
        let _ = unsafe {
            match self.driver.find(memory.address.addr() as u64) {
                Some(found) => self.driver.gpu(found.gpu).map(|gpu| gpu.free(memory)),
                None => self.any_gpu().map(|gpu| gpu.free_pinned(memory)),
            }
        };
    }
}
