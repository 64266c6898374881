//! Memory that is open to peers.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use laneway::{Access, Result};

use crate::arguments::{Bytes, Span, bytes, input, null, output, owned};
use crate::context::Context;
use crate::status::{OK, PENDING, Status, guard, invalid};

/// Memory that is open to peers. Any thread may use it, and any worker of its context serves accesses to it.
pub struct Region {
    pub(crate) inner: laneway::Region,
    key: Vec<u8>,
    /// Whether the memory is the caller's, who must learn when it is free.
    is_borrowed: bool,
}

/// Peers may get from it.
pub const ACCESS_READ: u32 = 1;
/// Peers may put to it.
pub const ACCESS_WRITE: u32 = 2;
/// Peers may apply atomics to it. They are atomic with the owner's CPU atomics.
pub const ACCESS_ATOMIC: u32 = 4;
/// All three.
pub const ACCESS_ALL: u32 = 7;

/// A peer's region. Use it with an endpoint to any worker of the context that owns it.
pub struct Remote(pub(crate) laneway::RemoteRegion);

fn rights(access: u32) -> Result<Access> {
    let rights = [(ACCESS_READ, Access::READ), (ACCESS_WRITE, Access::WRITE), (ACCESS_ATOMIC, Access::ATOMIC)];
    let given = rights.into_iter().filter(|(bit, _)| access & bit != 0).map(|(_, right)| right).reduce(|a, b| a | b);
    let wrong = || invalid(format_args!("`access` is {access:#x}; give one or more of LANEWAY_ACCESS_*"));
    given.filter(|_| access & !ACCESS_ALL == 0).ok_or_else(wrong)
}

fn hand_out(inner: laneway::Region, is_borrowed: bool, region: &mut MaybeUninit<*mut Region>) -> Status {
    region.write(Box::into_raw(Box::new(Region { key: inner.key(), inner, is_borrowed })));
    OK
}

/// Allocates a zeroed region of host memory, whose first byte `address` gets. Peers on this host map it where they
/// can, and then need no progress from this side.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_allocate(
    context: *mut Context,
    length: usize,
    access: u32,
    address: *mut *mut c_void,
    region: *mut *mut Region,
) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for its pointers.
        let (context, address, region) =
            unsafe { (input(context, "context")?, output(address, "address")?, output(region, "region")?) };
        let allocated = context.0.allocate(length, rights(access)?)?;
        address.write(allocated.as_ptr().cast());
        Ok(hand_out(allocated, false, region))
    })
}

/// Opens the caller's host or device memory to peers. It must stay valid until the region is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_register(
    context: *mut Context,
    address: *mut c_void,
    length: usize,
    access: u32,
    region: *mut *mut Region,
) -> Status {
    // SAFETY: the caller vouches for its pointers, and keeps the memory until the region is closed, and so quiet.
    guard(|| unsafe {
        let (context, region) = (input(context, "context")?, output(region, "region")?);
        if address.is_null() && length > 0 {
            return Err(null("address"));
        }
        Ok(hand_out(context.0.register_raw(address.cast(), length, rights(access)?)?, true, region))
    })
}

/// The key for a peer's [`laneway_remote_open`], valid until the region is closed. Whoever has it, and can reach a
/// worker of the context, has the region's rights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_region_key(region: *mut Region, key: *mut Bytes) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for its pointers.
        let (region, key) = unsafe { (input(region, "region")?, output(key, "key")?) };
        key.write(Bytes::of(&region.key));
        Ok(OK)
    })
}

/// Revokes a region's key, and closes it. While an access to registered memory is still under way this answers
/// [`PENDING`]: make progress, and call it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_region_close(region: *mut Region) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the region.
        let open = unsafe { input(region, "region") }?;
        open.inner.revoke();
        if open.is_borrowed && !open.inner.is_quiet() {
            return Ok(PENDING);
        }
        // SAFETY: the caller gives the region up.
        unsafe { owned(region, "region") }.map(|_| OK)
    })
}

/// Reads a peer's key. `memory` gets the region's length, and its address in this process if it could be mapped, else
/// null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_remote_open(
    context: *mut Context,
    key: *const c_void,
    length: usize,
    memory: *mut Span,
    remote: *mut *mut Remote,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    guard(|| unsafe {
        let (context, memory, remote) =
            (input(context, "context")?, output(memory, "memory")?, output(remote, "remote")?);
        let opened = context.0.open_remote(bytes(key, length, "key")?)?;
        memory.write(Span { address: opened.mapped().unwrap_or_default().cast(), length: opened.length() as usize });
        remote.write(Box::into_raw(Box::new(Remote(opened))));
        Ok(OK)
    })
}

/// Gives up a peer's region, and its mapping. Operations that are under way go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_remote_close(remote: *mut Remote) -> Status {
    // SAFETY: the caller gives the region up.
    guard(|| unsafe { owned(remote, "remote") }.map(|_| OK))
}
