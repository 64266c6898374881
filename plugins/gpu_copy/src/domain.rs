//! The plugin's one device: its capabilities, pointers and allocations.

use std::marker::PhantomData;
use std::os::fd::IntoRawFd;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use laneway_gpu::{Allocation, Driver, Gpu, Sharing, Vendor};
use laneway_plugin_api::{
    Capability, Class, Code, Device, Domain, Key, Level, Operation, Pointer, Registration, Result, Span, Values, log,
};

use crate::port::CopyPort;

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
const WITHIN_GPUS: Capability = Capability { piece_size: 0, bandwidth_gbs: 1000.0, ..WITH_PINNED };
const REDUCING: Capability =
    Capability { operation: Operation::REDUCE, flags: Capability::LOGIC, bandwidth_gbs: 500.0, ..WITHIN_GPUS };
/// It pins memory that is shared with a peer, at a cost that is paid once.
const SHARING: Capability =
    Capability { operation: Operation::MAP, source: PINNED, destination: PINNED, ..WITH_PINNED };

/// The memory engine for a vendor's GPUs.
pub struct Engine<V>(Gpus, PhantomData<fn() -> V>);

/// The GPUs of this process.
#[derive(Clone)]
pub struct Gpus {
    pub driver: Driver,
    /// The GPU whose memory was seen last.
    recent: Arc<AtomicU32>,
}

impl Gpus {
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
                type, is staged, even for a peer on this host; memory from cudaMalloc or hipMalloc is not";
            PRIVATE_MEMORY.call_once(|| log(Level::INFO, advice));
        }
        let whole = Span { address: ptr::without_provenance_mut(found.base as usize), length: found.length as usize };
        let mut pointer = Pointer { buffer_id: found.id, ..Pointer::of(self.driver.class_of(&found), whole) };
        if dmabuf && let Ok((file, offset)) = self.driver.dmabuf(&found) {
            (pointer.dmabuf, pointer.dmabuf_offset) = (file.into_raw_fd(), offset);
        }
        pointer
    }
}

impl<V: Vendor + 'static> Domain for Engine<V> {
    type Port = CopyPort;

    fn discover(_: &Values) -> Result<Vec<Device<Engine<V>>>> {
        let driver = Driver::discover::<V>()?;
        let (engine, gpu) = (Engine(Gpus { driver, recent: Arc::new(NONE_YET.into()) }, PhantomData), driver.memory());
        let between = |source, destination, cost| Capability { source, destination, ..cost };
        let capabilities = vec![
            between(PINNED, gpu, WITH_PINNED),
            between(gpu, PINNED, WITH_PINNED),
            between(Class::HOST, gpu, WITH_PAGEABLE),
            between(gpu, Class::HOST, WITH_PAGEABLE),
            between(gpu, gpu, WITHIN_GPUS),
            between(gpu, gpu, REDUCING),
            SHARING,
        ];
        let mut device = Device::usable("gpus", engine, capabilities);
        device.staging = vec![PINNED, gpu.with(Class::EXPORTABLE)];
        device.poll_ns = POLL_NS;
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<CopyPort> {
        self.0.driver.prepare_contexts();
        Ok(CopyPort::new(self.0.clone()))
    }

    #[inline(always)]
    fn host_range(&self, address: u64) -> Option<Span> {
        let range = laneway_gpu::host_range(address as usize)?;
        Some(Span { address: ptr::without_provenance_mut(range.start), length: range.len() })
    }

    #[inline(always)]
    fn query(&self, address: u64, dmabuf: bool) -> Option<Pointer> {
        self.0.driver.find(address).map(|found| self.0.describe(found, dmabuf))
    }

    fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        let driver = self.0.driver;
        if *class == PINNED {
            self.0.any_gpu()?.allocate_pinned(length)
        } else if !driver.memory().admits(class) {
            Err(Code::Unsupported.because(format!("{driver:?}_copy cannot allocate memory of the class {class}")))
        } else if class.device == Class::ANY_DEVICE {
            driver.gpu(driver.current_gpu().unwrap_or(0))?.allocate(length)
        } else {
            driver.gpu(class.device)?.allocate(length)
        }
    }

    unsafe fn register(&self, memory: Span, about: &Pointer, _: u32) -> Result<Registration> {
        if !about.class.is_host() {
            let text = format!("{:?}_copy pins host memory, not {}", self.0.driver, about.class);
            return Err(Code::Unsupported.because(text));
        }
        // SAFETY: the caller keeps the memory valid until it is deregistered.
        unsafe { self.0.any_gpu()?.pin(memory) }?;
        Ok(Registration { handle: memory.address.expose_provenance() as u64, key: Key::EMPTY })
    }

    fn deregister(&self, registration: u64) {
        // SAFETY: a registration's handle is its address, and the host ends it only once no copy uses it.
        let _ =
            self.0.any_gpu().map(|gpu| unsafe { gpu.unpin(ptr::with_exposed_provenance_mut(registration as usize)) });
    }

    unsafe fn free(&self, memory: Span) {
        // SAFETY: the caller vouches that the memory came from `allocate`, and the driver tells of which class it is.
        let _ = unsafe {
            match self.0.driver.find(memory.address.addr() as u64) {
                Some(found) => self.0.driver.gpu(found.gpu).map(|gpu| gpu.free(memory)),
                None => self.0.any_gpu().map(|gpu| gpu.free_pinned(memory)),
            }
        };
    }
}
