//! The buffers of a test.

use std::alloc::{Layout, alloc, dealloc};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context as _, Result, bail};
use laneway::{Access, Class, Context, Raw, Region};

use super::loops::Driver;

const PAGE: usize = 4096;

/// Memory for messages, a slot each. More messages than slots take them in turn, which needs a power of two.
///
/// Its owner keeps two rules, on which all `unsafe` here rests: it is filled, read and dropped only between rounds,
/// when no request uses it; and a round that fails ends the process.
pub struct Buffer {
    slots: Slots,
    owner: Owner,
}

enum Owner {
    Heap(Layout),
    Region(Region),
    /// With a copy that the CPU can fill and verify.
    Device(Region, Vec<u8>),
}

/// Where a buffer's slots are. It is small, so that a timed loop holds it in registers.
#[derive(Clone, Copy)]
pub struct Slots {
    base: NonNull<u8>,
    pub size: usize,
    /// Turns a message into its slot.
    mask: u64,
    is_on_device: bool,
}

// SAFETY: it points to plain memory, which belongs to no thread.
unsafe impl Send for Slots {}

impl Buffer {
    /// Page-aligned memory from the heap, or a region of `context`.
    pub fn new(size: usize, count: usize, context: Option<&Context>) -> Result<Buffer> {
        let length = size.checked_mul(count).context("the buffer is too large")?.max(1);
        let (base, owner) = match context {
            Some(context) => {
                let region = context.allocate(length, Access::ALL)?;
                (region.as_ptr(), Owner::Region(region))
            }
            None => {
                let layout = Layout::from_size_align(length, PAGE)?;
                // SAFETY: the length is not zero.
                (unsafe { alloc(layout) }, Owner::Heap(layout))
            }
        };
        let base =
            NonNull::new(base).with_context(|| format!("cannot allocate {length} bytes; use a smaller --size"))?;
        // SAFETY: this many bytes were just allocated.
        unsafe { base.write_bytes(0, length) };
        Ok(Buffer { slots: Slots::new(base, size, count), owner })
    }

    pub fn on_device(size: usize, count: usize, context: &Context, class: Class) -> Result<Buffer> {
        let length = size.checked_mul(count).context("the buffer is too large")?.max(1);
        let advice = "`laneway info` shows whether its plugin has a device, and --transport must not leave that out";
        let region = context.allocate_on(class, length, Access::ALL);
        let region = region.with_context(|| format!("cannot allocate {length} bytes of {class} ({advice})"))?;
        let base = NonNull::new(region.as_ptr()).context("the device gave no memory")?;
        let slots = Slots { is_on_device: true, ..Slots::new(base, size, count) };
        Ok(Buffer { slots, owner: Owner::Device(region, vec![0; length]) })
    }

    pub fn class(&self, context: &Context) -> Class {
        if self.slots.is_on_device { context.class_of(self.slots.base.as_ptr()) } else { Class::HOST }
    }

    /// Makes the device hold what [`Buffer::bytes`] shows.
    pub fn upload(&mut self, driver: Driver) -> Result<()> {
        self.copies().map_or(Ok(()), |(host, device)| {
            Ok(driver.worker.copy(host, device).wait().map(drop).map_err(|it| it.error)?)
        })
    }

    /// Makes [`Buffer::bytes`] show what the device holds.
    pub fn download(&mut self, driver: Driver) -> Result<()> {
        self.copies().map_or(Ok(()), |(host, device)| {
            Ok(driver.worker.copy(device, host).wait().map(drop).map_err(|it| it.error)?)
        })
    }

    fn copies(&mut self) -> Option<(Raw, Raw)> {
        let Owner::Device(region, copy) = &mut self.owner else { return None };
        // SAFETY: both are that long, and the callers wait for their one request, between rounds.
        Some(unsafe { (Raw::host(copy.as_mut_ptr(), copy.len()), Raw::new(region.as_ptr(), copy.len())) })
    }

    pub fn slots(&self) -> Slots {
        self.slots
    }

    /// The region's key, or nothing for heap memory.
    pub fn key(&self) -> Vec<u8> {
        if let Owner::Region(region) | Owner::Device(region, _) = &self.owner { region.key() } else { Vec::new() }
    }

    /// The slot of a message in the current round.
    pub fn bytes(&mut self, message: u64) -> &mut [u8] {
        if let Owner::Device(_, copy) = &mut self.owner {
            return &mut copy[self.slots.offset(message) as usize..][..self.slots.size];
        }
        // SAFETY: the slot is initialised and within the buffer, and no request uses it between rounds.
        unsafe { std::slice::from_raw_parts_mut(self.slots.address(message), self.slots.size) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Owner::Heap(layout) = self.owner {
            // SAFETY: it was allocated with this layout, and no request uses it between rounds.
            unsafe { dealloc(self.slots.base.as_ptr(), layout) };
        }
    }
}

/// A round has no more messages than its buffer has slots, unless the mask fits those. So each slot here is in bounds.
impl Slots {
    fn new(base: NonNull<u8>, size: usize, count: usize) -> Slots {
        Slots { base, size, mask: count.next_power_of_two() as u64 - 1, is_on_device: false }
    }

    #[inline(always)]
    pub fn offset(self, message: u64) -> u64 {
        (message & self.mask) * self.size as u64
    }

    #[inline(always)]
    fn address(self, message: u64) -> *mut u8 {
        self.base.as_ptr().wrapping_add(self.offset(message) as usize)
    }

    #[inline(always)]
    pub fn raw(self, message: u64) -> Raw {
        self.part(message, 0..self.size)
    }

    #[inline(always)]
    pub fn part(self, message: u64, part: Range<usize>) -> Raw {
        let (address, length) = (self.address(message).wrapping_add(part.start), part.end - part.start);
        // SAFETY: the buffer outlives the round, whose requests all complete within it. Receives that share a slot
        // write the same bytes, and nothing reads them until the round is over.
        unsafe { if self.is_on_device { Raw::new(address, length) } else { Raw::host(address, length) } }
    }

    /// Reads every byte of a message that has just been received.
    #[inline]
    pub fn sum(self, message: u64) -> u64 {
        // SAFETY: a job that reads has host memory, and a slot for each receive that is under way.
        let (words, rest) = unsafe { std::slice::from_raw_parts(self.address(message), self.size) }.as_chunks();
        let words = words.iter().map(|&word| u64::from_ne_bytes(word));
        words.chain(rest.iter().map(|&byte| byte.into())).fold(0, u64::wrapping_add)
    }

    /// Stores a word, cut to the slot's size of 4 or 8 bytes.
    #[inline(always)]
    pub fn store_word(self, message: u64, word: u64) {
        // SAFETY: the slot has room for what is written, and only this thread uses it.
        unsafe {
            match self.size {
                8 => self.address(message).cast::<u64>().write_unaligned(word.to_le()),
                4 => self.address(message).cast::<u32>().write_unaligned((word as u32).to_le()),
                _ => {}
            }
        }
    }

    #[inline(always)]
    pub fn load_last_byte(self, message: u64) -> u8 {
        // SAFETY: tests that use this have slots of host memory, of at least one byte.
        unsafe { AtomicU8::from_ptr(self.address(message).add(self.size - 1)) }.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub fn store_last_byte(self, message: u64, byte: u8) {
        // SAFETY: as above.
        unsafe { AtomicU8::from_ptr(self.address(message).add(self.size - 1)) }.store(byte, Ordering::Release);
    }
}

/// Refuses buffers that would bring on the kernel's out-of-memory killer.
pub fn ensure_available(bytes: usize) -> Result<()> {
    match crate::system::available_memory().map(|bytes| (bytes >> 20) as usize) {
        Some(free) if bytes >> 20 > free => {
            bail!("the buffers need {} MiB, and {free} MiB of memory is available; use a smaller --size", bytes >> 20)
        }
        _ => Ok(()),
    }
}
