//! An open adapter.

use std::ffi::{CStr, OsStr, c_char};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{io, slice};

use laneway_plugin_api::{Code, Result};
use rustix::fs::{OFlags, fcntl_setfl};

use super::fork::{Uninherited, protect_pinned_pages};
use super::health::Health;
use super::{Timer, platform};
use crate::Owned;
use crate::sys::*;

/// What adapters give as their `vendor_id`.
const MELLANOX: u32 = 0x02c9;
const BROADCOM: u32 = 0x14e4;

/// An adapter, with the protection domain that its ports share.
pub struct Adapter {
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// libibverbs.
    pub library: &'static Library,
    /// Its limits.
    pub attributes: ibv_device_attr_ex,
    /// Its protection domain.
    pub protection: Owned<ibv_pd>,
    _descriptor: Uninherited,
    /// Its context.
    pub context: Owned<ibv_context>,
    /// Its folder in sysfs.
    pub(super) folder: PathBuf,
    pub(crate) health: Health,
}

impl Adapter {
    /// Opens every adapter, and names each. Where the kernel has none, this costs one look at a folder.
    pub(crate) fn all() -> Result<Vec<(String, Result<Arc<Adapter>>)>> {
        if !platform::sysfs().join("class/infiniband_verbs").exists() {
            return Ok(Vec::new());
        }
        let library =
            Library::get().map_err(|cause| Code::Unsupported.because(format!("{cause}; install rdma-core")))?;
        protect_pinned_pages(library);
        let mut count = 0;
        // SAFETY: the list holds `count` devices until it is freed, and those that are open outlive it.
        unsafe {
            let list = (library.ibv_get_device_list)(&mut count);
            if list.is_null() {
                let cause = io::Error::last_os_error();
                let has_none = cause.raw_os_error() == Some(libc::ENOSYS);
                return if has_none { Ok(Vec::new()) } else { Err(Code::Failed.while_doing("list adapters", cause)) };
            }
            let named = |&device: &*mut ibv_device| (name_of(device), Adapter::share(library, device));
            let mut all: Vec<_> = slice::from_raw_parts(list, count as usize).iter().map(named).collect();
            (library.ibv_free_device_list)(list);
            all.sort_by(|one, other| one.0.cmp(&other.0));
            Ok(all)
        }
    }

    /// Opening an adapter takes milliseconds, so the transports and contexts of a process share it.
    ///
    /// # Safety
    /// `device` is in a live list.
    unsafe fn share(library: &'static Library, device: *mut ibv_device) -> Result<Arc<Adapter>> {
        static OPEN: Mutex<Vec<Weak<Adapter>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|adapter| adapter.strong_count() > 0);
        // SAFETY: an open context keeps its device, for which the library has one address.
        let is_it = |it: &Arc<Adapter>| it.context.is_ours() && unsafe { (*it.context.as_ptr()).device } == device;
        if let Some(adapter) = open.iter().filter_map(Weak::upgrade).find(is_it) {
            return Ok(adapter);
        }
        // SAFETY: the caller vouches for the device.
        let adapter = Arc::new(unsafe { Adapter::open(library, device) }?);
        open.push(Arc::downgrade(&adapter));
        Ok(adapter)
    }

    /// # Safety
    /// `device` is in a live list.
    unsafe fn open(library: &'static Library, device: *mut ibv_device) -> Result<Adapter> {
        // SAFETY: the caller vouches for the device, and each object is made from a live one.
        unsafe {
            if (*device).transport_type != IBV_TRANSPORT_IB {
                return Err(Code::Unsupported.because("it is neither InfiniBand nor RoCE"));
            }
            let context = Owned::new((library.ibv_open_device)(device), library.ibv_close_device)
                .map_err(|cause| Code::Failed.because(format!("cannot open it: {cause}; check /dev/infiniband")))?;
            let attributes = library
                .query_device(context.as_ptr())
                .map_err(|errno| Code::Failed.while_doing("query it", io::Error::from_raw_os_error(errno)))?;
            let protection = Owned::new((library.ibv_alloc_pd)(context.as_ptr()), library.ibv_dealloc_pd)
                .map_err(|cause| Code::Exhausted.while_doing("make a protection domain", cause))?;
            let (name, folder) = (name_of(device), text(&(*device).ibdev_path).into());
            let (_descriptor, health) = (Uninherited::new((*context.as_ptr()).cmd_fd), Health::new());
            let adapter = Adapter { name, library, attributes, protection, _descriptor, context, folder, health };
            fcntl_setfl(adapter.events(), OFlags::NONBLOCK)
                .map_err(|cause| Code::Failed.while_doing("watch its events", cause))?;
            Ok(adapter)
        }
    }

    /// Readable while the adapter has events to tell of.
    pub(crate) fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.attributes.orig_attr.atomic_cap != IBV_ATOMIC_NONE
    }

    pub(super) fn timer(&self) -> Timer {
        if self.attributes.orig_attr.vendor_id == MELLANOX { Timer::ConnectX } else { Timer::Standard }
    }

    /// Whether its driver frees a flushed entry of a shared receive queue with no completion.
    pub(crate) fn drops_flushed_receives(&self) -> bool {
        self.attributes.orig_attr.vendor_id == BROADCOM
    }

    /// Whether a kind of queue pair with these `ibv_odp_transport_cap_bits` can page in all that registrations serve.
    pub fn pages_on_demand(&self, offered: u32) -> bool {
        let atomics = if self.has_atomics() { IBV_ODP_SUPPORT_ATOMIC } else { 0 };
        let needed = IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | atomics;
        self.attributes.odp_caps.general_caps & u64::from(IBV_ODP_SUPPORT) != 0 && offered & needed == needed
    }

    /// The rights that a queue pair gives its peer. Each registration narrows them.
    pub fn remote_access(&self) -> u32 {
        let atomics = if self.has_atomics() { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics
    }
}

/// # Safety
/// `device` is live.
unsafe fn name_of(device: *mut ibv_device) -> String {
    // SAFETY: the caller vouches for the device.
    text(unsafe { &(*device).name }).to_string_lossy().into_owned()
}

fn text(field: &[c_char]) -> &OsStr {
    // SAFETY: characters are bytes.
    let bytes = unsafe { slice::from_raw_parts(field.as_ptr().cast(), field.len()) };
    OsStr::from_bytes(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes))
}
