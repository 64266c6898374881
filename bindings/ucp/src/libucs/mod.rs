//! The two functions of libucs that clients call without linking it.
//!
//! UCX's libucp brings libucs with it, so a library such as UCXX links libucp alone. This one cannot do the same: when
//! it is preloaded, the program has yet to say where its libucs is, and there may be none. So it has those functions
//! itself. They also take the place of libucs's own, so each passes its call on to the libucs that is loaded, if any.

mod variadic;

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::abi::*;
use crate::log;

/// A function of the program's libucs.
struct Real {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Real {
    const fn new(name: &'static CStr) -> Real {
        Real { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    fn get(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Ordering::Acquire)).or_else(|| {
            let file = loaded_libucs()?;
            // SAFETY: both texts end in a zero, and nothing new is loaded. The library is never closed.
            let address = unsafe {
                let library = NonNull::new(libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
                libc::dlsym(library.as_ptr(), self.name.as_ptr())
            };
            self.address.store(address, Ordering::Release);
            NonNull::new(address)
        })
    }
}

/// The file of the first libucs in this process. A wheel may have renamed it, as in `libucs-b39b3ed9.so.0`.
fn loaded_libucs() -> Option<CString> {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and passes on the pointer that it is given below.
        let (file, found) = unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *found.cast::<Option<CString>>()) };
        let name = file.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        *found = (name.starts_with(b"libucs.so") || name.starts_with(b"libucs-")).then(|| file.into());
        found.is_some().into()
    }
    let mut found = None::<CString>;
    // SAFETY: `found` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: Status) -> Text {
    static REAL: Real = Real::new(c"ucs_status_string");
    if let Some(real) = REAL.get() {
        // SAFETY: libucs's function has this type.
        return unsafe { std::mem::transmute::<NonNull<c_void>, extern "C" fn(Status) -> Text>(real) }(status);
    }
    Text::new(match status {
        UCS_OK => c"no error",
        UCS_INPROGRESS => c"not yet complete",
        UCS_ERR_IO_ERROR => c"the system or a transport failed",
        UCS_ERR_NO_MEMORY => c"too little memory",
        UCS_ERR_INVALID_PARAM => c"an argument or a setting is wrong",
        UCS_ERR_UNREACHABLE => c"the peer cannot be reached",
        UCS_ERR_INVALID_ADDR => c"an address or a key is wrong",
        UCS_ERR_MESSAGE_TRUNCATED => c"the message is longer than the buffer",
        UCS_ERR_NO_DEVICE => c"no transport can be used",
        UCS_ERR_BUSY => c"there is work to do first",
        UCS_ERR_CANCELED => c"cancelled",
        UCS_ERR_TIMED_OUT => c"the deadline passed",
        UCS_ERR_UNSUPPORTED => c"not supported",
        UCS_ERR_REJECTED => c"the listener rejected the connection",
        UCS_ERR_NOT_CONNECTED => c"not connected",
        UCS_ERR_CONNECTION_RESET => c"the peer has closed or is lost",
        _ => c"an error of UCX's",
    })
}

/// What `ucs_log_dispatch` takes before its format.
struct Record {
    file: Text,
    line: c_uint,
    function: Text,
    level: c_uint,
    component: Opaque,
}

/// Logs what the client has already found to be within its own level.
fn dispatch(Record { file, line, function, level, component }: Record, text: &CStr) {
    const FATAL: c_uint = 0;
    const ERROR: c_uint = 1;
    const WARN: c_uint = 2;
    type Dispatch = unsafe extern "C" fn(Text, c_uint, Text, c_uint, Opaque, *const c_char, ...);
    static REAL: Real = Real::new(c"ucs_log_dispatch");
    if let Some(real) = REAL.get() {
        // SAFETY: libucs's function has this type, and the format takes one string.
        return unsafe {
            let real = std::mem::transmute::<NonNull<c_void>, Dispatch>(real);
            real(file, line, function, level, component, c"%s".as_ptr(), text.as_ptr())
        };
    }
    let text = format!("{}:{line}: {}", file.get().unwrap_or_default(), text.to_string_lossy());
    match level {
        FATAL | ERROR | WARN => log::fault(&text),
        _ => laneway::log!(info, "{text}"),
    }
}
