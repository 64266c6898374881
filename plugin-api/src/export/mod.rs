//! Builds the C table from the traits. Every function in it turns a panic into an error.
//!
//! The `unsafe` code here rests on the host keeping the ABI: handles are those that this plugin gave out, a port is
//! called by one thread at a time, and pointers are valid for the call.

mod domain;
mod port;

use std::any::Any;
use std::borrow::Cow;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::{self, Array, Bytes, Status, Table};
use crate::{Code, Domain, Error, MemoryEngine, Result, Transport};

/// Exports a plugin: `export_plugin!(transport "tcp": Interface)` or `export_plugin!(memory_engine "gpu": Gpu)`.
///
/// The type implements [`Domain`]. This defines `entry`, which a dynamic library exports as `laneway_plugin_NAME`.
#[macro_export]
macro_rules! export_plugin {
    ($role:ident $name:literal: $domain:ty) => {
        /// The plugin's table.
        #[unsafe(export_name = concat!("laneway_plugin_", $name))]
        pub extern "C" fn entry() -> *const $crate::abi::Table {
            static TABLE: $crate::abi::Table = $crate::abi::Table::$role::<$domain>($name);
            &TABLE
        }
    };
}

#[doc(hidden)]
impl Table {
    /// The table of a transport.
    pub const fn transport<D: Domain<Port: Transport>>(name: &'static str) -> Table {
        Table {
            address: Some(port::address::<D::Port>),
            reaches: Some(port::reaches::<D::Port>),
            connect: Some(port::connect::<D::Port>),
            setup: Some(port::setup::<D::Port>),
            listen: Some(port::listen::<D::Port>),
            unlisten: Some(port::unlisten::<D::Port>),
            dial: Some(port::dial::<D::Port>),
            dial_from: Some(port::dial_from::<D::Port>),
            local_address: Some(port::local_address::<D::Port>),
            close: Some(port::close::<D::Port>),
            send: Some(port::send::<D::Port>),
            reserve: Some(port::reserve::<D::Port>),
            commit: Some(port::commit::<D::Port>),
            send_bulk: Some(port::send_bulk::<D::Port>),
            place: Some(port::place::<D::Port>),
            offer: Some(port::offer::<D::Port>),
            fetch: Some(port::fetch::<D::Port>),
            recall: Some(port::recall::<D::Port>),
            put: Some(port::put::<D::Port>),
            get: Some(port::get::<D::Port>),
            atomic: Some(port::atomic::<D::Port>),
            flush: Some(port::flush::<D::Port>),
            grant: Some(domain::grant::<D>),
            revoke: Some(domain::revoke::<D>),
            attach: Some(domain::attach::<D>),
            detach: Some(domain::detach::<D>),
            access: Some(port::access::<D::Port>),
            identify: Some(domain::identify::<D>),
            combine: Some(port::combine::<D::Port>),
            ..Table::common::<D>(name)
        }
    }

    /// The table of a memory engine.
    pub const fn memory_engine<D: Domain<Port: MemoryEngine>>(name: &'static str) -> Table {
        Table {
            copy: Some(port::copy::<D::Port>),
            wait_for: Some(port::wait_for::<D::Port>),
            reduce: Some(port::reduce::<D::Port>),
            ..Table::common::<D>(name)
        }
    }

    const fn common<D: Domain>(name: &'static str) -> Table {
        Table {
            major: abi::MAJOR,
            minor: abi::MINOR,
            size: size_of::<Table>() as u32,
            name: Bytes::new(name.as_bytes()),
            flags: if D::LISTENS { Table::LISTENS } else { 0 },
            layouts: Array::new(Table::LAYOUTS),
            settings: Some(domain::settings::<D>),
            last_error: Some(last_error),
            discover: Some(domain::discover::<D, false>),
            discover_named: Some(domain::discover::<D, true>),
            close_domain: Some(domain::close::<D>),
            query: Some(domain::query::<D>),
            allocate: Some(domain::allocate::<D>),
            free: Some(domain::free::<D>),
            register: Some(domain::register::<D>),
            deregister: Some(domain::deregister::<D>),
            map: Some(domain::map::<D>),
            unmap: Some(domain::unmap::<D>),
            open_port: Some(domain::open_port::<D>),
            close_port: Some(port::close_port::<D::Port>),
            poll: Some(port::poll::<D::Port>),
            descriptor: Some(port::descriptor::<D::Port>),
            arm: Some(port::arm::<D::Port>),
            // SAFETY: every field is an integer, a pointer or an optional function, for which zeros are valid.
            ..unsafe { std::mem::zeroed() }
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<Option<Error>> = const { RefCell::new(None) };
}

extern "C" fn last_error() -> Bytes {
    let text = LAST_ERROR.try_with(|last| last.borrow().as_ref().map(|error| Bytes::new(error.text().as_bytes())));
    text.ok().flatten().unwrap_or(Bytes::EMPTY)
}

/// Runs one call of the plugin, and gives its outcome as a status.
#[inline(always)]
fn guard(call: impl FnOnce() -> Result<Status>) -> Status {
    catch_unwind(AssertUnwindSafe(|| call().unwrap_or_else(record))).unwrap_or_else(record_panic)
}

#[cold]
#[inline(never)]
fn record_panic(panic: Box<dyn Any + Send>) -> Status {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    record(Code::Failed.because(format!("the plugin panicked: {}", text.unwrap_or("no message"))))
}

/// Runs a call that has no answer.
fn guard_unit(call: impl FnOnce()) {
    guard(|| {
        call();
        Ok(abi::DONE)
    });
}

#[cold]
#[inline(never)]
fn record(error: Error) -> Status {
    let status = error.code() as Status;
    // While the thread is exiting, the text is lost and the code still crosses.
    let _ = LAST_ERROR.try_with(|last| last.replace(Some(error)));
    status
}

/// Writes a call's result where the host asked for it.
///
/// # Safety
/// `out` must be writable.
#[inline]
unsafe fn answer<T>(out: *mut T, value: T) -> Result<Status> {
    // SAFETY: the caller vouches for `out`.
    unsafe { out.write(value) };
    Ok(abi::DONE)
}

/// Views a host's array, in place if its stride is this version's.
///
/// # Safety
/// As for [`Array::to_vec`], for `'a`.
unsafe fn entries<'a, T: Copy>(array: Array<T>) -> Cow<'a, [T]> {
    // SAFETY: the caller vouches for the entries, which at this stride are a slice.
    unsafe {
        if array.stride == size_of::<T>() { list(array.first, array.count).into() } else { array.to_vec().into() }
    }
}

/// # Safety
/// `first` must lead `count` valid entries for `'a`.
unsafe fn list<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the entries, and an empty list may have any pointer.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}
