//! Memory that is open to peers, and its keys. UCX names remote memory by address, so a key also has its region's.

use std::ptr;

use laneway::{Access, Region, RemoteRegion};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::abi::*;
use crate::atomics::{Atomics, Rights};
use crate::context::{self, Context};
use crate::endpoint::Endpoint;
use crate::packed::{self, KEY};
use crate::status::{Failure, Result, given, invalid, status, unsupported};

pub struct Mapped {
    pub region: Region,
    address: *mut u8,
    /// After the region, so that it goes only once that is revoked.
    _placed: Option<Placed>,
}

/// Pages at an address that the client chose.
struct Placed(*mut u8, usize);

impl Drop for Placed {
    fn drop(&mut self) {
        // SAFETY: these pages were mapped for the client, which has now given them back.
        let _ = unsafe { munmap(self.0.cast(), self.1) };
    }
}

impl Mapped {
    fn of(region: Region) -> Mapped {
        Mapped { address: region.as_ptr(), region, _placed: None }
    }

    /// Allocates at `address`, in place of whatever the client has there.
    fn place(context: &laneway::Context, address: *mut u8, length: usize, rights: Rights) -> Result<Mapped> {
        if address.is_null() || !address.addr().is_multiple_of(rustix::param::page_size()) {
            return Err(invalid(format_args!("the fixed address {address:p} is not that of a page")));
        }
        // This comes first, so that the range cannot be given to anything else.
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        let refused = |cause: std::io::Error| {
            Failure::new(UCS_ERR_NO_MEMORY, format_args!("cannot map {length} bytes at {address:p}: {cause}"))
        };
        // SAFETY: the client has given the range up.
        unsafe { mmap_anonymous(address.cast(), length, protection, flags) }.map_err(|cause| refused(cause.into()))?;
        let (placed, mut region) = (Placed(address, length), rights.open(|it| context.allocate(length, it))?);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        if context.open_remote(&region.key())?.mapped().is_some() {
            // SAFETY: with an old length of zero this maps shared pages a second time, in the range that is ours.
            if unsafe { libc::mremap(region.as_ptr().cast(), 0, length, flags, address) } == libc::MAP_FAILED {
                return Err(refused(std::io::Error::last_os_error()));
            }
        } else {
            // SAFETY: the pages stay until the region is revoked, and a client unmaps only what peers have done with.
            region = rights.open(|it| unsafe { context.register_raw(address, length, it) })?;
        }
        Ok(Mapped { region, address, _placed: Some(placed) })
    }

    pub fn lend_key(&self, buffer: Place<Opaque>, length: Place<usize>) -> Result<()> {
        KEY.wrap(&[&(self.address.addr() as u64).to_le_bytes()[..], &self.region.key()].concat(), buffer, length)
    }
}

fn access(protection: Option<u32>) -> Access {
    let allows = |right| protection.is_none_or(|protection| protection & right != 0);
    match (allows(UCP_MEM_MAP_PROT_REMOTE_READ), allows(UCP_MEM_MAP_PROT_REMOTE_WRITE)) {
        (true, true) => Access::ALL,
        (true, false) => Access::READ,
        (false, true) => Access::WRITE,
        (false, false) => Access::NONE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map(context: Option<&Context>, params: Masked<MapParams>, handle: Place<*mut Mapped>) -> Status {
    status(|| {
        if params.exported_memh_buffer().exists() {
            return Err(unsupported("exported memory handles"));
        }
        let &Context { inner: ref context, atomics, .. } = given(context, "context")?;
        let length = given(params.length().get(), "length to map")?;
        let address = params.address().get().map_or(ptr::null_mut(), |memory| memory.0);
        let flags = params.flags().get().unwrap_or(0);
        let access = access(params.prot().get());
        let rights = atomics.on_allocated(access);
        if flags & UCP_MEM_MAP_LOCK != 0 && flags & UCP_MEM_MAP_NONBLOCK != 0 {
            return Err(invalid("memory cannot be both locked and mapped lazily"));
        }
        let mapped = match (flags & UCP_MEM_MAP_ALLOCATE != 0 && length > 0, flags & UCP_MEM_MAP_FIXED != 0) {
            (true, true) => Mapped::place(context, address, length, rights)?,
            (true, false) => {
                let memory_type = params.memory_type().get().filter(|&it| it != UCS_MEMORY_TYPE_UNKNOWN);
                let class = context::class_to_allocate(memory_type.unwrap_or(UCS_MEMORY_TYPE_HOST));
                let class = class.ok_or_else(|| unsupported("allocating this type of memory"))?;
                Mapped::of(rights.open(|it| context.allocate_on(class, length, it))?)
            }
            (false, true) if length > 0 => {
                return Err(invalid("only memory that is allocated can have a fixed address"));
            }
            (false, _) => {
                // SAFETY: a client keeps its memory until it has unmapped it, and unmaps only what peers have done with.
                let register = |it| unsafe { context.register_raw(address, length, it) };
                Mapped { address, ..Mapped::of(atomics.on_clients(access, address, length).open(register)?) }
            }
        };
        handle.set(Box::into_raw(Box::new(mapped)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: Opaque, mapped: Option<Box<Mapped>>) -> Status {
    status(|| {
        let mapped = given(mapped, "memory handle")?;
        // A peer that is stopped in mid-copy may yet write to the pages.
        Ok(mapped.region.revoke_and_wait().inspect_err(|_| std::mem::forget(mapped))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(mapped: Option<&Mapped>, attributes: Masked<MemoryAttributes>) -> Status {
    status(|| {
        let mapped = given(mapped, "memory handle")?;
        attributes.address().set(Memory(mapped.address));
        attributes.length().set(mapped.region.length());
        attributes.mem_type().set(context::memory_type(mapped.region.class()));
        Ok(())
    })
}

/// The range is checked. No advice changes anything: shared memory has its pages from the start.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(_context: Opaque, mapped: Option<&Mapped>, params: Masked<AdviceParams>) -> Status {
    status(|| {
        let (mapped, length) = (given(mapped, "memory handle")?, given(params.length().get(), "length")?);
        let offset = given(params.address().get(), "address")?.0.addr().checked_sub(mapped.address.addr());
        let end = offset.and_then(|offset| offset.checked_add(length)).filter(|&end| end <= mapped.region.length());
        end.map(drop).ok_or_else(|| invalid("the advice is for memory outside its handle"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    mapped: Option<&Mapped>,
    params: Masked<PackParams>,
    buffer: Place<Opaque>,
    length: Place<usize>,
) -> Status {
    status(|| match params.flags().get().unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT {
        0 => given(mapped, "memory handle")?.lend_key(buffer, length),
        _ => Err(unsupported("exported memory handles")),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_memh_buffer_release(buffer: Opaque, _params: Opaque) {
    // SAFETY: a client gives back only what it was lent, and once.
    unsafe { packed::release(buffer) }
}

/// A peer's region.
pub struct RemoteKey {
    pub region: RemoteRegion,
    base: u64,
    packed: Box<[u8]>,
}

impl RemoteKey {
    /// An address below the region gives an offset far beyond it.
    #[inline(always)]
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.base)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_rkey_unpack(endpoint: Option<&Endpoint>, buffer: Opaque, key: Place<*mut RemoteKey>) -> Status {
    status(|| {
        // SAFETY: the client passes a whole key.
        let packed = unsafe { KEY.open(buffer) }?;
        let (&base, rest) = packed.split_first_chunk().ok_or_else(|| invalid("the remote key is cut short"))?;
        let &Endpoint { worker, inner, .. } = given(endpoint, "endpoint")?;
        let region = worker.context.inner.open_remote(rest)?;
        if !matches!(worker.context.atomics, Atomics::Cpu) {
            let _entered = worker.enter();
            worker.wakeup.disarm();
            worker.inner.prepare_for_atomics(inner.id(), &region);
        }
        key.set(Box::into_raw(Box::new(RemoteKey { region, base: u64::from_le_bytes(base), packed: packed.into() })));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(key: Option<Box<RemoteKey>>) {
    drop(key);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(key: Option<&RemoteKey>, address: u64, pointer: Place<*mut u8>) -> Status {
    status(|| {
        let key = given(key, "remote key")?;
        let offset = Some(key.offset_of(address)).filter(|&offset| offset < key.region.length());
        let (mapping, offset) = key.region.mapped().zip(offset).ok_or(Failure(UCS_ERR_INVALID_ADDR))?;
        pointer.set(mapping.wrapping_add(offset as usize));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: Opaque,
    first: Option<&RemoteKey>,
    second: Option<&RemoteKey>,
    _params: Opaque,
    order: Place<std::ffi::c_int>,
) -> Status {
    status(|| {
        given(first.zip(second), "remote key").map(|(first, second)| order.set(first.packed.cmp(&second.packed) as _))
    })
}
