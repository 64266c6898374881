//! The C library's functions through which libibverbs reaches the kernel. Other calls to them pass unchanged.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{ptr, slice, thread};

use crate::control::{IS_HELD, IS_OLD_KERNEL};
use crate::devices::{Device, Machine};
use crate::fabric::Fabric;

/// Calls the C library's own version of a function.
macro_rules! pass {
    ($name:ident($($argument:ident),*)) => {{
        static NEXT: ::std::sync::atomic::AtomicPtr<c_void> = ::std::sync::atomic::AtomicPtr::new(ptr::null_mut());
        let mut function = $name as unsafe extern "C" fn($(pass!(@any $argument)),*) -> _;
        // SAFETY: the next symbol of this name has this function's type, and gets the caller's arguments.
        unsafe {
            if NEXT.load(SeqCst).is_null() {
                NEXT.store(libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()), SeqCst);
            }
            (&raw mut function).cast::<*mut c_void>().write(NEXT.load(SeqCst));
            function($($argument),*)
        }
    }};
    (@any $argument:ident) => { _ };
}

/// Which descriptors are the mock kernel's, so that the rest pass without a lock.
static IS_MOCK: [AtomicBool; 1 << 16] = [const { AtomicBool::new(false) }; 1 << 16];
static HAS_OPENED: Once = Once::new();

pub fn adopt(descriptor: RawFd) {
    IS_MOCK[descriptor as usize].store(true, SeqCst);
}

fn on_mock<T>(descriptor: RawFd, work: impl FnOnce(&mut Fabric) -> T) -> Option<T> {
    IS_MOCK.get(descriptor as usize)?.load(SeqCst).then(|| Fabric::enter(work))?
}

fn fail(errno: c_int) -> c_int {
    // SAFETY: this thread's errno is always writable.
    unsafe { *libc::__errno_location() = errno };
    -1
}

/// Both the library and Laneway let `SYSFS_PATH` move sysfs.
#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the caller passes a C string.
    if unsafe { CStr::from_ptr(name) } != c"SYSFS_PATH" {
        return pass!(getenv(name));
    }
    match Machine::chosen() {
        Machine::Plain => concat!(env!("OUT_DIR"), "/sys\0").as_ptr().cast(),
        Machine::Epyc => concat!(env!("OUT_DIR"), "/epyc\0").as_ptr().cast(),
        Machine::Grace => concat!(env!("OUT_DIR"), "/grace\0").as_ptr().cast(),
        Machine::Dgx | Machine::DgxRails => concat!(env!("OUT_DIR"), "/dgx\0").as_ptr().cast(),
    }
}

/// The device whose file this is, and the file to use in its place.
///
/// # Safety
/// `path` is a C string.
unsafe fn divert(path: *const c_char) -> (Option<Device>, *const c_char) {
    // SAFETY: the caller vouches for the string.
    let name = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    let number = name.and_then(|name| name.strip_prefix(b"/dev/infiniband/uverbs"));
    let device = number.and_then(|number| Machine::chosen().devices().find(|device| number == [b'0' + device.0]));
    // The library insists on a character device.
    (device, if device.is_some() { c"/dev/null".as_ptr() } else { path })
}

/// With no RDMA netlink, the library looks for devices in sysfs.
#[unsafe(no_mangle)]
unsafe extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (family, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) {
        return fail(libc::EPROTONOSUPPORT);
    }
    pass!(socket(family, kind, protocol))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn uname(names: *mut libc::utsname) -> c_int {
    let status = pass!(uname(names));
    let release = if IS_OLD_KERNEL.load(SeqCst) { c"5.4.0-216-generic" } else { return status };
    // SAFETY: the caller passes a whole structure, whose field is longer than the text.
    unsafe { libc::strcpy((&raw mut (*names).release).cast(), release.as_ptr()) };
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, found: *mut libc::stat) -> c_int {
    // SAFETY: the arguments are the caller's, with one path in place of another.
    unsafe { libc::fstatat(libc::AT_FDCWD, divert(path).1, found, 0) }
}

/// What a library built for glibc before 2.33 calls.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_version: c_int, path: *const c_char, found: *mut libc::stat) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { stat(path, found) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller passes a path.
    let (device, path) = unsafe { divert(path) };
    let descriptor = pass!(open(path, flags, mode));
    if let Some(device) = device.filter(|_| descriptor >= 0) {
        Fabric::enter(|fabric| fabric.open(descriptor, device));
        HAS_OPENED.call_once(|| drop(thread::spawn(serve_sleepers)));
    }
    descriptor
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    on_mock(descriptor, |fabric| {
        fabric.close(descriptor);
        IS_MOCK[descriptor as usize].store(false, SeqCst);
    });
    pass!(close(descriptor))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(descriptor: c_int, bytes: *const u8, length: usize) -> isize {
    // SAFETY: the library writes a whole command, whose addresses are as the kernel's interface demands.
    match on_mock(descriptor, |fabric| unsafe { fabric.command(descriptor, slice::from_raw_parts(bytes, length)) }) {
        Some(Ok(())) => length as isize,
        Some(Err(errno)) => fail(errno) as isize,
        None => pass!(write(descriptor, bytes, length)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: libc::c_ulong, argument: *mut c_void) -> c_int {
    const RDMA_VERBS_IOCTL: libc::c_ulong = 0xc018_1b01;
    // SAFETY: with this request, the library passes a whole call.
    let call = |fabric: &mut Fabric| unsafe { fabric.call(descriptor, argument.cast()) };
    match (request == RDMA_VERBS_IOCTL).then(|| on_mock(descriptor, call)).flatten() {
        Some(answer) => answer.map_or_else(fail, |()| 0),
        None => pass!(ioctl(descriptor, request, argument)),
    }
}

/// Reading an event never blocks: a client waits with `poll`.
#[unsafe(no_mangle)]
unsafe extern "C" fn read(descriptor: c_int, into: *mut u8, room: usize) -> isize {
    match on_mock(descriptor, |fabric| fabric.event_files.get_mut(&descriptor)?.take()) {
        Some(Some(event)) => {
            let length = room.min(event.len());
            // SAFETY: the caller has `room` bytes there.
            unsafe { into.copy_from(event.as_ptr(), length) };
            length as isize
        }
        Some(None) => fail(libc::EAGAIN) as isize,
        None => pass!(read(descriptor, into, room)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(at: usize, length: usize, rights: c_int, flags: c_int, file: c_int, offset: i64) -> usize {
    on_mock(file, |fabric| fabric.map_doorbells(file, offset as usize / length, length))
        .unwrap_or_else(|| pass!(mmap(at, length, rights, flags, file, offset)))
}

/// The adapter works whenever a thread reads the fine clock, as every waiting loop with a deadline does. So it keeps up
/// with its clients however the machine is loaded, which a thread of its own would not.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    if clock == libc::CLOCK_MONOTONIC && HAS_OPENED.is_completed() {
        run_unless_held();
    }
    pass!(clock_gettime(clock, time))
}

fn run_unless_held() {
    if !IS_HELD.load(SeqCst) {
        // A hold may have begun while this waited for the lock.
        Fabric::enter(|fabric| (!IS_HELD.load(SeqCst)).then(|| fabric.run()));
    }
}

fn serve_sleepers() {
    loop {
        run_unless_held();
        thread::sleep(Duration::from_micros(300));
    }
}
