//! A memory engine whose memory the CPU cannot touch at its address, and whose dma-bufs are memfds.

use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{ptr, slice};

use laneway_plugin_api::{
    Armed, Capability, Class, Device, Domain, Events, MemoryEngine, Operation, Piece, Pointer, Port, Posted, Result,
    Span, Token, Values, export_plugin,
};

export_plugin!(memory_engine "pretend_gpu": Gpu);

const CUDA: Class = Class::named("cuda");
/// Where an allocation starts in its file.
const OFFSET: u64 = 8192;

/// Each allocation, which lasts for ever, its file, and its seat.
static ALLOCATIONS: Mutex<Vec<(Span, &File, usize)>> = Mutex::new(Vec::new());
/// How many bytes the engine has copied.
pub static COPIED: AtomicUsize = AtomicUsize::new(0);

/// Device memory that holds these bytes.
pub fn allocate(bytes: &[u8]) -> *mut u8 {
    allocate_in(0, bytes, bytes.len())
}

/// Memory of the GPU in a seat that starts with these bytes. The rest takes no room until it is written.
pub fn allocate_in(seat: usize, bytes: &[u8], length: usize) -> *mut u8 {
    // SAFETY: the file and the mapping are new.
    let (file, address) = unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let address = libc::mmap(ptr::null_mut(), length, libc::PROT_NONE, flags, -1, 0).cast();
        (File::from_raw_fd(libc::memfd_create(c"gpu".as_ptr(), libc::MFD_CLOEXEC)), address)
    };
    file.set_len(OFFSET + length as u64).unwrap();
    file.write_all_at(bytes, OFFSET).unwrap();
    ALLOCATIONS.lock().unwrap().push((Span { address, length }, Box::leak(Box::new(file)), seat));
    address
}

/// The allocation at an address, its file, and the address's place in that.
fn find(address: u64) -> Option<(Span, &'static File, u64)> {
    ALLOCATIONS.lock().unwrap().iter().find_map(|&(span, file, _)| {
        let within = address.checked_sub(span.address as u64).filter(|&within| within < span.length as u64)?;
        Some((span, file, OFFSET + within))
    })
}

pub fn read(address: u64, into: &mut [u8]) {
    let (_, file, place) = find(address).unwrap();
    file.read_exact_at(into, place).unwrap();
}

/// A worker that has this engine.
pub fn worker(changes: &[(&str, &str)]) -> laneway::Worker {
    let (settings, plugins) = (laneway_testing::pair::settings(changes), [&laneway::BUNDLED[..], &[entry]].concat());
    // SAFETY: all are built with this very ABI.
    unsafe { laneway::Context::with_plugins(settings, &plugins) }.unwrap().worker().unwrap()
}

struct Gpu;

impl Domain for Gpu {
    type Port = Gpu;

    fn discover(_: &Values) -> Result<Vec<Device<Gpu>>> {
        let copy = |(source, destination)| Capability {
            source,
            destination,
            ..Capability::new(Operation::COPY, 9000.0, 2000.0, 8.0)
        };
        Ok(vec![Device::usable("gpu0", Gpu, [(Class::HOST, CUDA), (CUDA, Class::HOST)].map(copy).into())])
    }

    fn open_port(&self) -> Result<Gpu> {
        Ok(Gpu)
    }

    fn query(&self, address: u64, wants_dmabuf: bool) -> Option<Pointer> {
        let (allocation, file, _) = find(address)?;
        let dmabuf = if wants_dmabuf { file.try_clone().unwrap().into_raw_fd() } else { -1 };
        let (.., seat) = *ALLOCATIONS.lock().unwrap().iter().find(|it| it.0.address == allocation.address)?;
        // As under `CUDA_VISIBLE_DEVICES`, its number says nothing of its place.
        let class = CUDA.with(Class::seat(seat));
        Some(Pointer { class, allocation, buffer_id: allocation.address as u64, dmabuf_offset: OFFSET, dmabuf })
    }
}

impl Port for Gpu {
    fn poll(&mut self, _: &mut Events<'_>, _: bool) {}

    fn arm(&mut self) -> Armed {
        Armed::Asleep(None)
    }
}

impl MemoryEngine for Gpu {
    unsafe fn copy(&mut self, pieces: &[Piece], from: &Class, _: &Class, _: Token) -> Result<Posted> {
        for &Piece { source, destination, length, .. } in pieces {
            COPIED.fetch_add(length as usize, SeqCst);
            if from.is_host() {
                let (_, file, place) = find(destination).unwrap();
                // SAFETY: the host vouches for its side of the piece.
                file.write_all_at(unsafe { slice::from_raw_parts(source as _, length as usize) }, place).unwrap();
            } else {
                // SAFETY: as above.
                read(source, unsafe { slice::from_raw_parts_mut(destination as _, length as usize) });
            }
        }
        Ok(Posted::Done)
    }
}
