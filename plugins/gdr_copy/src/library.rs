//! `libgdrapi`, which is opened at run time.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::{Arc, OnceLock};
use std::{io, mem, process, ptr};

use laneway_plugin_api::{Code, Result};

/// The GPU's page, which is what can be pinned.
pub const PAGE: u64 = 64 << 10;

/// `GDR_ATTR_USING_DMA_BUF_MMAP`.
const USES_DMA_BUF: c_int = 3;

/// `gdr_t`.
type Gdr = *mut c_void;

/// `gdr_mh_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Handle(c_ulong);

type Mover = unsafe extern "C" fn(Handle, *mut c_void, *const c_void, usize) -> c_int;

/// Its functions. Those that answer a number answer zero or an `errno`.
pub struct Library {
    open: unsafe extern "C" fn() -> Gdr,
    close: unsafe extern "C" fn(Gdr) -> c_int,
    pin: unsafe extern "C" fn(Gdr, c_ulong, usize, u64, u32, *mut Handle) -> c_int,
    unpin: unsafe extern "C" fn(Gdr, Handle) -> c_int,
    map: unsafe extern "C" fn(Gdr, Handle, *mut *mut c_void, usize) -> c_int,
    unmap: unsafe extern "C" fn(Gdr, Handle, *mut c_void, usize) -> c_int,
    write: Mover,
    read: Mover,
    /// Since version 2.5.
    attribute: Option<unsafe extern "C" fn(Gdr, c_int, *mut c_int) -> c_int>,
}

impl Library {
    /// Loads it, once for the process and for good.
    pub fn load() -> Result<&'static Library> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        LOADED.get_or_init(Library::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Library> {
        // SAFETY: loading it runs nothing that affects the process.
        let Some(library) = (unsafe { laneway_gpu::Library::load(&[c"libgdrapi.so.2"]) }) else {
            return Err(Code::Unsupported.because("it has no device here: libgdrapi.so.2 cannot be loaded"));
        };
        // SAFETY: these are the signatures of version 2.
        unsafe {
            Ok(Library {
                open: function(library, "gdr_open")?,
                close: function(library, "gdr_close")?,
                pin: function(library, "gdr_pin_buffer")?,
                unpin: function(library, "gdr_unpin_buffer")?,
                map: function(library, "gdr_map")?,
                unmap: function(library, "gdr_unmap")?,
                write: function(library, "gdr_copy_to_mapping")?,
                read: function(library, "gdr_copy_from_mapping")?,
                attribute: function(library, "gdr_get_attribute").ok(),
            })
        }
    }
}

/// # Safety
/// `F` is a pointer to a function with the signature of the one called `name`.
unsafe fn function<F>(library: laneway_gpu::Library, name: &str) -> Result<F> {
    let lacks = || Code::Unsupported.because(format!("libgdrapi.so.2 lacks {name:?}; install GDRCopy 2.0 or later"));
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&library.symbol(name).ok_or_else(lacks)?) })
}

fn check(doing: &str, status: c_int) -> Result<()> {
    let code = match status {
        0 => return Ok(()),
        libc::ENOMEM | libc::EMFILE | libc::ENFILE => Code::Exhausted,
        _ => Code::RefusedBuffer,
    };
    Err(code.while_doing(doing, io::Error::from_raw_os_error(status)))
}

/// A connection to the kernel module or to the CUDA driver, for one port.
pub struct Session {
    library: &'static Library,
    gdr: Gdr,
    /// A forked child shares the connection, and must leave it be.
    owner: u32,
    /// With no kernel module, each pin is a dma-buf and takes a descriptor.
    pub pins_are_files: bool,
}

// SAFETY: it belongs to no thread, and only its port and that port's pages, which move together, use it.
unsafe impl Send for Session {}
// SAFETY: as above.
unsafe impl Sync for Session {}

impl Session {
    pub fn open(library: &'static Library) -> Result<Arc<Session>> {
        // SAFETY: the call has no conditions.
        let gdr = unsafe { (library.open)() };
        if gdr.is_null() {
            let text = "GDRCopy cannot open /dev/gdrdrv or use dma-buf; load its kernel module, or leave gdr_copy out of \
                `transports`";
            return Err(Code::RefusedClasses.because(text));
        }
        let mut uses_dma_buf = 0;
        // SAFETY: the session is open, and the call writes only its result, unless it does not know the attribute.
        library.attribute.map(|attribute| unsafe { attribute(gdr, USES_DMA_BUF, &mut uses_dma_buf) });
        Ok(Arc::new(Session { library, gdr, owner: process::id(), pins_are_files: uses_dma_buf != 0 }))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if process::id() == self.owner {
            // SAFETY: it is open, and every mapping has held it.
            unsafe { (self.library.close)(self.gdr) };
        }
    }
}

#[derive(Clone, Copy)]
pub enum Direction {
    ToDevice,
    ToHost,
}

/// Pages of device memory that the CPU can reach.
pub struct Mapped {
    session: Arc<Session>,
    handle: Handle,
    length: usize,
    mapping: Option<*mut c_void>,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Mapped {}

impl Mapped {
    /// Pins and maps `length` bytes at `address`. Both are multiples of [`PAGE`].
    pub fn open(session: Arc<Session>, address: u64, length: usize) -> Result<Mapped> {
        let (library, gdr, mut handle, mut mapping) = (session.library, session.gdr, Handle(0), ptr::null_mut());
        // SAFETY: the session is open, the module checks the address, and each call writes only its result.
        unsafe {
            check("pin device memory", (library.pin)(gdr, address as c_ulong, length, 0, 0, &mut handle))?;
            let mut pages = Mapped { session, handle, length, mapping: None };
            check("map device memory", (library.map)(gdr, handle, &mut mapping, length))?;
            pages.mapping = Some(mapping);
            Ok(pages)
        }
    }

    /// # Safety
    /// The bytes at `offset` lie within the pages, their memory has not been freed, and `host` is valid for as many.
    pub unsafe fn copy(&self, direction: Direction, host: u64, offset: u64, length: u64) -> Result<()> {
        let device = self.mapping.unwrap_or_default().wrapping_byte_add(offset as usize);
        let (host, library) = (ptr::with_exposed_provenance_mut(host as usize), self.session.library);
        let (mover, to, from) = match direction {
            Direction::ToDevice => (library.write, device, host),
            Direction::ToHost => (library.read, host, device),
        };
        // SAFETY: the caller vouches for both.
        check("copy through a mapping", unsafe { mover(self.handle, to, from, length as usize) })
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let Session { library, gdr, owner, .. } = *self.session;
        if process::id() == owner {
            // SAFETY: the mapping and the pin are its own.
            unsafe {
                self.mapping.inspect(|&mapping| _ = (library.unmap)(gdr, self.handle, mapping, self.length));
                (library.unpin)(gdr, self.handle);
            }
        }
    }
}
