//! What the driver knows about an address.

use std::sync::Mutex;

use laneway_plugin_api::Class;

use crate::api::{BUFFER_ID, HOST_MEMORY, MEMORY_TYPE};
use crate::{Driver, host};

/// How many allocations the process remembers by their ids.
const REMEMBERED: usize = 512;

/// How another process can map an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// It cannot: the memory is managed, or it or its pool was created with no handle type.
    Private,
    /// By an IPC handle, like all that `cudaMalloc` and `hipMalloc` give.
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
}

/// The allocations that were described last, by their ids.
pub(crate) struct Described([Mutex<Option<Allocation>>; REMEMBERED]);

impl Described {
    pub const fn new() -> Described {
        Described([const { Mutex::new(None) }; REMEMBERED])
    }
}

impl Driver {
    /// The device memory that holds `address`. There is none while the runtime is not running.
    ///
    /// When this returns, the [plain copies](crate::Vendor::order) to and from that memory have ended.
    #[inline]
    pub fn find(self, address: u64) -> Option<Allocation> {
        if !self.is_running() || host::surely_holds(address) {
            return None;
        }
        // The driver's time grows with the number of attributes. This one tells ordinary memory, and what is known.
        let [id] = self.attributes(address, [BUFFER_ID])?;
        if id == 0 { None } else { self.find_by_id(address, id) }
    }

    #[inline(never)]
    fn find_by_id(self, address: u64, id: u64) -> Option<Allocation> {
        // Another thread's use of the entry is no reason to wait.
        let mut entry = self.0.described.0[id as usize % REMEMBERED].try_lock().ok();
        if let Some(known) = entry.as_deref().and_then(|it| it.filter(|it| it.id == id && it.holds(address, 1))) {
            self.vendor().order(&known, false);
            return Some(known);
        }
        let found = self.vendor().describe(address)?;
        self.vendor().order(&found, true);
        self.load_kernels_early(found.gpu);
        entry.iter_mut().for_each(|entry| **entry = Some(found));
        Some(found)
    }

    /// The class of an allocation that has been found.
    #[inline]
    pub fn class_of(self, allocation: &Allocation) -> Class {
        let exportable = if allocation.sharing == Sharing::Private { 0 } else { Class::EXPORTABLE };
        self.memory().on(allocation.gpu).with(exportable | self.facts(allocation.gpu).map_or(0, |it| it.seat))
    }

    /// Whether `address` is in host memory that the running driver has pinned.
    pub fn is_pinned(self, address: u64) -> bool {
        self.attributes(address, [MEMORY_TYPE]) == Some([HOST_MEMORY])
    }

    /// Whether an allocation has not been freed.
    pub fn is_live(self, allocation: &Allocation) -> bool {
        self.attributes(allocation.base, [BUFFER_ID]) == Some([allocation.id])
    }

    /// Asks the running driver about an address. An attribute narrower than a word fills its low bytes, as GPUs have
    /// only little-endian hosts.
    #[inline]
    pub fn attributes<const N: usize>(self, address: u64, mut names: [u32; N]) -> Option<[u64; N]> {
        let mut values = [0; N];
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let (names, places) = (names.as_mut_ptr(), places.as_mut_ptr());
        // SAFETY: there is a word for each attribute, and none that is asked for is wider.
        let ask = || unsafe { self.api().pointer_attributes(N as u32, names, places, address) }.is_ok();
        // HIP takes null for a mistake, which it would report to the program.
        (address != 0 && ask()).then_some(values)
    }
}
