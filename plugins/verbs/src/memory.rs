//! Registering memory. Nothing is cached here: the host does that.

use std::path::Path;
use std::sync::Arc;
use std::{io, ptr};

use laneway_plugin_api::{Code, Error, Pointer, Registration, Result, Span, system};

use crate::sys::*;
use crate::wire::Window;
use crate::{Adapter, Owned, Profile, Remote, Site};

/// Files that exist while a driver lets adapters pin GPU memory by its address.
const PEER_MEMORY: [&str; 3] =
    ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem", "/sys/kernel/mm/memory_peers/nv_mem"];

/// A registration, which ends when this is dropped.
pub(crate) struct Registered {
    _region: Owned<ibv_mr>,
    pub local_key: u32,
    pub remote_key: u32,
    pub is_on_gpu: bool,
    /// Opens one byte to reads, for GPU memory that peers may write and not read.
    readable: Option<Box<Registered>>,
}

impl Registered {
    /// # Safety
    /// `memory` outlives the registration.
    pub unsafe fn new(adapter: &Adapter, memory: Span, access: u32) -> io::Result<Registered> {
        let (protection, Span { address, length }) = (adapter.protection.as_ptr(), memory);
        // SAFETY: the caller vouches for the memory. Only the newer call takes optional rights.
        unsafe {
            let region = match adapter.library.ibv_reg_mr_iova2 {
                Some(register) => register(protection, address.cast(), length, address.addr() as u64, access),
                None => {
                    let access = access & !IBV_ACCESS_RELAXED_ORDERING;
                    (adapter.library.ibv_reg_mr)(protection, address.cast(), length, access)
                }
            };
            Registered::adopt(adapter, region)
        }
    }

    /// # Safety
    /// `region` is null, or was just made.
    unsafe fn adopt(adapter: &Adapter, region: *mut ibv_mr) -> io::Result<Registered> {
        // SAFETY: the caller vouches for the region, which is read only once it is known not to be null.
        unsafe {
            let owned = Owned::new(region, adapter.library.ibv_dereg_mr)?;
            Ok(Registered {
                _region: owned,
                local_key: (*region).lkey,
                remote_key: (*region).rkey,
                is_on_gpu: false,
                readable: None,
            })
        }
    }

    /// The local key of a [`Registration::handle`].
    ///
    /// # Safety
    /// The handle is zero, or that of a live registration.
    pub unsafe fn local_key_of(handle: u64) -> Result<u32> {
        // SAFETY: the caller vouches for the handle.
        let registered = unsafe { Registered::of(handle) };
        registered.map(|it| it.local_key).ok_or_else(|| Code::Invalid.because("the local memory is not registered"))
    }

    /// What a [`Registration::handle`] stands for.
    ///
    /// # Safety
    /// The handle is zero, or that of a registration which lasts for `'a`.
    pub unsafe fn of<'a>(handle: u64) -> Option<&'a Registered> {
        // SAFETY: the caller vouches for the handle.
        unsafe { ptr::with_exposed_provenance::<Registered>(handle as usize).as_ref() }
    }
}

/// The error for something that the kernel would not lock in memory, or refused for another reason.
pub fn not_locked(code: Code, doing: &str, cause: io::Error) -> Error {
    let may_be_limit = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN));
    match system::locked_memory_limit().filter(|_| may_be_limit) {
        Some(limit) => code.because(format!(
            "RDMA needs more locked memory than the limit of {} KiB; raise it with `ulimit -l unlimited`, \
             or with memlock in /etc/security/limits.conf",
            limit / 1024
        )),
        None => code.while_doing(doing, cause),
    }
}

/// Registers users' memory in the best way that the adapter and the drivers offer.
pub(crate) struct Registrar {
    site: Arc<Site>,
    pub pages_on_demand: bool,
    has_dmabuf: bool,
    has_peer_memory: bool,
}

impl Registrar {
    pub fn new(site: &Arc<Site>, profile: &Profile) -> Registrar {
        let gpu_direct = site.settings.gpu_direct;
        Registrar {
            site: site.clone(),
            pages_on_demand: profile.pages_on_demand && site.settings.on_demand_paging && takes_paging(&site.adapter),
            has_dmabuf: gpu_direct && takes_dmabuf(&site.adapter),
            has_peer_memory: gpu_direct && PEER_MEMORY.iter().any(|file| Path::new(file).exists()),
        }
    }

    pub fn reaches_gpus(&self) -> bool {
        self.has_dmabuf || self.has_peer_memory
    }

    /// # Safety
    /// `memory` stays valid until it is deregistered.
    pub unsafe fn register(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        let (adapter, rights) = (&self.site.adapter, self.rights(access));
        let words = if access & Registration::ATOMIC != 0 { with_whole_words(memory) } else { memory };
        // SAFETY: the caller vouches for the memory, and whole words reach no other page.
        let registered = unsafe {
            match about.class.is_host() {
                true if self.pages_on_demand => Registered::new(adapter, words, rights | IBV_ACCESS_ON_DEMAND)
                    .inspect(|registered| prefetch(adapter, registered, words, rights)),
                true => Registered::new(adapter, words, rights),
                false => {
                    let mut registered = self.register_gpu(memory, about, rights)?;
                    if access & (Registration::READ | Registration::WRITE) == Registration::WRITE {
                        let byte = self.register_gpu(Span { length: 1, ..memory }, about, IBV_ACCESS_REMOTE_READ)?;
                        registered.readable = Some(byte.into());
                    }
                    Ok(Registered { is_on_gpu: true, ..registered })
                }
            }
        };
        let registered = registered.map_err(|cause| not_locked(Code::RefusedBuffer, "register memory", cause))?;
        let start = Remote { address: memory.address.addr() as u64, key: registered.remote_key };
        let gpu_key = registered.is_on_gpu.then(|| registered.readable.as_deref().unwrap_or(&registered).remote_key);
        let key = Window { start, length: memory.length as u64, access: access as u8, gpu_key }.to_key();
        Ok(Registration { handle: Box::into_raw(Box::new(registered)).expose_provenance() as u64, key })
    }

    /// # Safety
    /// `handle` is that of a live registration, and is not used again.
    pub unsafe fn deregister(handle: u64) {
        // SAFETY: the caller vouches that it came from the box in `register`.
        drop(unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<Registered>(handle as usize)) });
    }

    /// Memory that nobody writes gets no right to write, so that it may be read-only.
    fn rights(&self, access: u32) -> u32 {
        let granted = [
            (Registration::READ, IBV_ACCESS_REMOTE_READ),
            // Enough for a read's destination, except on iWARP, whose adapters are never opened.
            (Registration::LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE),
            (Registration::WRITE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE),
            (Registration::ATOMIC, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let rights = granted.iter().filter(|(asked, _)| access & asked != 0).fold(0, |all, (_, rights)| all | rights);
        let relaxed = if self.site.settings.relaxed_ordering { IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        rights & (self.site.adapter.remote_access() | IBV_ACCESS_LOCAL_WRITE) | relaxed
    }

    /// # Safety
    /// As for [`Registrar::register`].
    unsafe fn register_gpu(&self, memory: Span, about: &Pointer, rights: u32) -> Result<Registered> {
        let (adapter, address) = (&self.site.adapter, memory.address.addr() as u64);
        let by_dmabuf = adapter.library.ibv_reg_dmabuf_mr.filter(|_| self.has_dmabuf && about.dmabuf >= 0);
        let offset = about.dmabuf_offset + address.saturating_sub(about.allocation.address.addr() as u64);
        // SAFETY: the caller vouches for the memory, and for the descriptor during the call.
        let registered = unsafe {
            let first = by_dmabuf.map(|register| {
                let region =
                    register(adapter.protection.as_ptr(), offset, memory.length, address, about.dmabuf, rights);
                Registered::adopt(adapter, region)
            });
            match first {
                Some(Err(_)) | None if self.has_peer_memory => Registered::new(adapter, memory, rights),
                Some(outcome) => outcome,
                None => Err(io::Error::other("its driver gives no dma-buf for it, and nvidia-peermem is not loaded")),
            }
        };
        registered.map_err(|cause| Code::RefusedBuffer.while_doing("register GPU memory", cause))
    }
}

/// Widens memory to the 8-byte word round each aligned 4 bytes of it, which an atomic on those swaps as a whole.
/// The key still opens only the memory itself.
fn with_whole_words(memory: Span) -> Span {
    let (start, end) = (memory.address.addr(), memory.address.addr() + memory.length);
    let (start, end) = (start.min(start.next_multiple_of(4) & !7), end.max((end & !3).next_multiple_of(8)));
    Span { address: memory.address.with_addr(start), length: end - start }
}

/// An adapter that takes dma-bufs gets as far as finding that this descriptor is bad.
fn takes_dmabuf(adapter: &Adapter) -> bool {
    adapter.library.ibv_reg_dmabuf_mr.is_some_and(|register| {
        // SAFETY: the protection domain is live, and no memory is named.
        let outcome = unsafe { Registered::adopt(adapter, register(adapter.protection.as_ptr(), 0, 4096, 0, -1, 0)) };
        outcome.is_err_and(|cause| cause.raw_os_error() == Some(libc::EBADF))
    })
}

/// Whether the kernel makes a registration that is paged on demand, which a driver may offer and then refuse.
fn takes_paging(adapter: &Adapter) -> bool {
    static BYTE: u8 = 0;
    let memory = Span { address: (&raw const BYTE).cast_mut(), length: 1 };
    // SAFETY: the byte lasts for ever, and nothing gets a right to write it.
    unsafe { Registered::new(adapter, memory, IBV_ACCESS_ON_DEMAND) }.is_ok()
}

/// Maps pages for the adapter before a transfer needs them, since a fault in the adapter takes far longer.
fn prefetch(adapter: &Adapter, registered: &Registered, memory: Span, rights: u32) {
    /// A huge region may be sparse on purpose, so beyond this only the pages that the process has are mapped.
    const FAULTED: usize = 64 << 20;
    const MOST_AT_ONCE: usize = 1 << 30;
    let advise = |advice, offset, most: usize| {
        let (addr, length) = ((memory.address.addr() + offset) as u64, most.min(memory.length - offset) as u32);
        // SAFETY: the adapter keeps its protection domain.
        unsafe {
            adapter.library.advise(
                adapter.protection.as_ptr(),
                advice,
                ibv_sge { addr, length, lkey: registered.local_key },
            )
        };
    };
    let is_written = rights & IBV_ACCESS_LOCAL_WRITE != 0;
    advise(if is_written { IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE } else { IBV_ADVISE_MR_ADVICE_PREFETCH }, 0, FAULTED);
    for offset in (FAULTED..memory.length).step_by(MOST_AT_ONCE) {
        advise(IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, offset, MOST_AT_ONCE);
    }
}
