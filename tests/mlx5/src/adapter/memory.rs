//! The client's memory, as the adapter reaches it.
//!
//! Every address here came in a command, and so is valid until the command that destroys its object, which takes the
//! same lock as the adapter.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};

use super::paging::Present;
use crate::fabric::{Fabric, Handle, refuse};

/// As `enum ibv_access_flags`.
pub mod access {
    pub const LOCAL_READ: u32 = 0;
    pub const LOCAL_WRITE: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const READ: u32 = 4;
    pub const ATOMIC: u32 = 8;
    pub const ON_DEMAND: u32 = 64;
    pub const RELAXED: u32 = 1 << 20;
}

/// A big-endian word of a doorbell record.
#[derive(Clone, Copy)]
pub struct Word(pub usize);

impl Word {
    pub fn next(self) -> Word {
        Word(self.0 + 4)
    }

    fn cell(&self) -> &AtomicU32 {
        // SAFETY: the record is valid, as the module says, and aligned.
        unsafe { AtomicU32::from_ptr(self.0 as _) }
    }

    pub fn load(self) -> u32 {
        u32::from_be(self.cell().load(SeqCst))
    }

    pub fn swap(self, value: u32) -> u32 {
        u32::from_be(self.cell().swap(value.to_be(), SeqCst))
    }
}

/// Whether a register has been written since this was last asked.
pub fn take_doorbell(register: usize) -> bool {
    // SAFETY: the register is in our own mapping of a doorbell page.
    let register = unsafe { AtomicU64::from_ptr(register as _) };
    register.load(SeqCst) != 0 && register.swap(0, SeqCst) != 0
}

#[derive(Clone, Copy)]
pub struct Ring {
    pub start: usize,
    pub length: usize,
    pub stride: usize,
}

impl Ring {
    pub fn new(start: usize, entries: u32, stride: usize) -> Ring {
        Ring { start, length: entries as usize * stride, stride }
    }

    pub fn entries(self) -> usize {
        self.length / self.stride
    }

    /// Copies bytes from the start of an entry, round the ring's end if need be.
    pub fn read(self, entry: usize, length: usize) -> Vec<u8> {
        let offset = entry * self.stride % self.length;
        let first = length.min(self.length - offset);
        let mut bytes = Checked::host(self.start + offset, first).read();
        bytes.append(&mut Checked::host(self.start, length - first).read());
        bytes
    }

    /// Writes the end of an entry, and its last byte last.
    pub fn publish(self, entry: usize, bytes: &[u8]) {
        let end = self.start + entry * self.stride % self.length + self.stride;
        let Some((&last, rest)) = bytes.split_last().filter(|_| bytes.len() <= self.stride) else {
            refuse(format_args!("{} bytes do not fit an entry", bytes.len()));
        };
        Checked::host(end - bytes.len(), rest.len()).write(rest);
        // SAFETY: the byte is within the ring.
        unsafe { AtomicU8::from_ptr((end - 1) as _) }.store(last, SeqCst);
    }
}

pub struct Region {
    pub context: RawFd,
    pub domain: Handle,
    pub start: usize,
    pub length: usize,
    pub rights: u32,
    pub backing: Backing,
}

pub enum Backing {
    Pinned,
    /// Paged on demand.
    Paged(Present),
    /// Our mapping of a dma-buf, up to the region's end, and where in it the region starts.
    Buffer {
        mapping: usize,
        length: usize,
        offset: usize,
    },
}

impl Backing {
    pub fn map(file: RawFd, offset: usize, length: usize) -> Result<Backing, i32> {
        let (length, rights) = (offset + length, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: it is a new mapping.
        match unsafe { libc::mmap(ptr::null_mut(), length, rights, libc::MAP_SHARED, file, 0) } {
            libc::MAP_FAILED => Err(libc::EBADF),
            mapping => Ok(Backing::Buffer { mapping: mapping as usize, length, offset }),
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if let Backing::Buffer { mapping, length, .. } = *self {
            // SAFETY: the mapping is ours, and its region has gone.
            unsafe { libc::munmap(mapping as _, length) };
        }
    }
}

/// Memory that a request names, which may be anywhere.
#[derive(Clone, Copy, Debug, Default)]
pub struct Named {
    pub key: Handle,
    pub start: usize,
    pub length: usize,
}

/// Memory within a ring or a region.
#[derive(Clone, Copy)]
pub struct Checked {
    start: usize,
    pub length: usize,
    pub is_on_gpu: bool,
}

impl Checked {
    fn host(start: usize, length: usize) -> Checked {
        Checked { start, length, is_on_gpu: false }
    }

    pub fn read(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.length);
        // SAFETY: the memory is valid, as the module says, and the copy initialises the whole vector.
        unsafe {
            ptr::copy(self.start as *const u8, bytes.as_mut_ptr(), self.length);
            bytes.set_len(self.length);
        }
        bytes
    }

    /// Writes as many of the bytes as fit.
    pub fn write(self, bytes: &[u8]) {
        // SAFETY: the memory is valid, as the module says.
        unsafe { ptr::copy(bytes.as_ptr(), self.start as *mut u8, self.length.min(bytes.len())) };
    }
}

/// Spreads bytes over a list.
pub fn scatter(mut bytes: &[u8], list: &[Checked]) {
    for part in list {
        part.write(bytes);
        bytes = bytes.get(part.length..).unwrap_or_default();
    }
}

/// Copies one list to another, with no buffer between them.
pub fn copy(from: &[Checked], to: &[Checked]) {
    let (mut sources, mut source) = (from.iter(), Checked::host(0, 0));
    for mut sink in to.iter().copied() {
        while sink.length > 0 {
            if source.length == 0 {
                let Some(&next) = sources.next() else { return };
                source = next;
            }
            let length = source.length.min(sink.length);
            // SAFETY: the memory is valid, as the module says.
            unsafe { ptr::copy(source.start as *const u8, sink.start as *mut u8, length) };
            [source, sink] =
                [source, sink].map(|it| Checked { start: it.start + length, length: it.length - length, ..it });
        }
    }
}

impl Fabric {
    /// Checks the key, its domain, the bounds and the rights of each entry of a list. An empty one needs no key.
    pub fn check(&mut self, list: &[Named], domain: Handle, right: u32) -> Option<Vec<Checked>> {
        let check = |&Named { key, start, length }| {
            let region = self.regions.get_mut(&key)?;
            let is_inside = start >= region.start && start.checked_add(length)? <= region.start + region.length;
            let is_allowed = is_inside && region.domain == domain && region.rights & right == right;
            is_allowed.then(|| match &mut region.backing {
                Backing::Buffer { mapping, offset, .. } => {
                    Checked { start: *mapping + *offset + (start - region.start), length, is_on_gpu: true }
                }
                Backing::Paged(present) => {
                    let device = self.contexts[&region.context].device;
                    self.usage.entry(device).or_default().page_faults += present.map(start, length);
                    Checked::host(start, length)
                }
                Backing::Pinned => Checked::host(start, length),
            })
        };
        list.iter().filter(|named| named.length > 0).map(check).collect()
    }
}
