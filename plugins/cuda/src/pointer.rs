//! What the driver knows about an address.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUmemorytype;
use cudarc::driver::sys::CUpointer_attribute::{self, *};
use laneway_plugin_api::Class;

use crate::gpu::seat;
use crate::share::{BY_DESCRIPTOR, BY_FABRIC};
use crate::{Driver, api, host};

/// Memory of the first GPU. The device of such a class is the GPU's ordinal in the process that holds the memory.
pub const CUDA: Class = Class::named("cuda");

/// How many allocations the process remembers by their ids.
const REMEMBERED: usize = 512;

/// How another process can map an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// It cannot: the memory is managed, or it or its pool was created with no handle type.
    Private,
    /// By an IPC handle, like all that `cudaMalloc` gives.
    Plain,
    /// By a descriptor or a fabric handle, as `cuMemCreate` allows if it is asked to.
    Virtual,
    /// Through its stream-ordered pool, which was created to allow one of those.
    Pooled,
}

/// An allocation of device memory, or one mapped chunk of a virtual range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// Its GPU's ordinal.
    pub gpu: u32,
    /// No other allocation of this process ever has the same.
    pub id: u64,
    /// Its first byte.
    pub base: u64,
    /// Its length.
    pub length: u64,
    /// How it can be shared.
    pub sharing: Sharing,
}

impl Allocation {
    /// Whether `length` bytes at `address` lie within it.
    pub fn holds(&self, address: u64, length: u64) -> bool {
        let end = address.checked_sub(self.base).and_then(|offset| offset.checked_add(length));
        end.is_some_and(|end| end <= self.length)
    }

    /// Its class.
    pub fn class(&self) -> Class {
        CUDA.on(self.gpu).with(seat(self.gpu) | if self.sharing == Sharing::Private { 0 } else { Class::EXPORTABLE })
    }
}

impl Driver {
    /// The device memory that holds `address`. There is none while the process has not initialised CUDA.
    ///
    /// When this returns, the program's plain copies to and from that memory have ended.
    #[inline]
    pub fn find(self, address: u64) -> Option<Allocation> {
        // Until the driver is initialised, it refuses more quickly than an address can be looked at.
        static HAS_ANSWERED: AtomicBool = AtomicBool::new(false);
        let has_answered = HAS_ANSWERED.load(Relaxed);
        if has_answered && host::surely_holds(address) {
            return None;
        }
        // The driver's time grows with the number of attributes. This one tells ordinary memory, and what is known.
        let [id] = self.attributes(address, [CU_POINTER_ATTRIBUTE_BUFFER_ID])?;
        if !has_answered {
            HAS_ANSWERED.store(true, Relaxed);
        }
        if id == 0 { None } else { self.find_by_id(address, id) }
    }

    #[inline(never)]
    fn find_by_id(self, address: u64, id: u64) -> Option<Allocation> {
        static DESCRIBED: [Mutex<Option<Allocation>>; REMEMBERED] = [const { Mutex::new(None) }; REMEMBERED];
        // Another thread's use of the entry is no reason to wait.
        let mut entry = DESCRIBED[id as usize % REMEMBERED].try_lock().ok();
        if let Some(known) = entry.as_deref().and_then(|it| it.filter(|it| it.id == id && it.holds(address, 1))) {
            self.order_known(&known);
            return Some(known);
        }
        let found = self.describe(address)?;
        self.order_new(&found);
        self.load_kernels_early(found.gpu as i32);
        entry.iter_mut().for_each(|entry| **entry = Some(found));
        Some(found)
    }

    fn describe(self, address: u64) -> Option<Allocation> {
        let [kind] = self.attributes(address, [CU_POINTER_ATTRIBUTE_MEMORY_TYPE])?;
        if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u64 {
            return None;
        }
        let wanted = [
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ];
        let [gpu, id, base, length, is_plain] = self.attributes(address, wanted)?;
        let whole = Allocation { gpu: gpu as u32, id, base, length, sharing: Sharing::Plain };
        Some(if is_plain != 0 { whole } else { self.describe_other(address, whole) })
    }

    /// Whether `address` is in host memory that the driver has pinned.
    pub fn is_pinned(self, address: u64) -> bool {
        self.attributes(address, [CU_POINTER_ATTRIBUTE_MEMORY_TYPE]) == Some([CUmemorytype::CU_MEMORYTYPE_HOST as u64])
    }

    /// Whether an allocation has not been freed.
    pub fn is_live(self, allocation: &Allocation) -> bool {
        self.attributes(allocation.base, [CU_POINTER_ATTRIBUTE_BUFFER_ID]) == Some([allocation.id])
    }

    /// Describes memory that is not from `cudaMalloc`.
    fn describe_other(self, address: u64, whole: Allocation) -> Allocation {
        let wanted = [
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        ];
        let [handles, pool, is_managed, base, length] = self.attributes(address, wanted).unwrap_or_default();
        let is_exportable = handles & u64::from(BY_DESCRIPTOR.0 | BY_FABRIC.0) != 0 && is_managed == 0;
        let shared = |how| if is_exportable { how } else { Sharing::Private };
        if pool != 0 {
            Allocation { sharing: shared(Sharing::Pooled), ..whole }
        } else if is_managed == 0 && address.wrapping_sub(base) < length {
            // A virtual range is the whole reservation, whose chunks come and go singly, and may be on several GPUs.
            Allocation { base, length, sharing: shared(Sharing::Virtual), ..whole }
        } else {
            Allocation { sharing: Sharing::Private, ..whole }
        }
    }

    /// An attribute narrower than a word fills its low bytes: CUDA runs only on little-endian hosts.
    #[inline]
    pub(crate) fn attributes<const N: usize>(
        self,
        address: u64,
        mut names: [CUpointer_attribute; N],
    ) -> Option<[u64; N]> {
        let mut values = [0; N];
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        // SAFETY: there is a word for each attribute, and none that is asked for is wider.
        let status = unsafe { api::cuPointerGetAttributes(N as u32, names.as_mut_ptr(), places.as_mut_ptr(), address) };
        (status == api::SUCCESS).then_some(values)
    }
}
