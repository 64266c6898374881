//! The shared receive queue.
//!
//! Its entries form a linked list, because messages of different peers end in any order. The adapter takes entries
//! from the front, we fill them at `head`, and completed ones are linked on after `tail`.

use std::io;
use std::ptr::{self, with_exposed_provenance_mut};

use laneway_verbs::sys::{IBV_WC_SUCCESS, ibv_srq};
use laneway_verbs::{Name, Receive, Received};

use crate::copy::{SHORT, copy_short};
use crate::sys::*;
use crate::{Completion, bus};

/// An entry with room for one buffer.
#[repr(C)]
struct Entry {
    link: mlx5_wqe_srq_next_seg,
    buffer: mlx5_wqe_data_seg,
}

/// A shared receive queue whose ring is written directly.
pub struct ReceiveQueue {
    ring: *mut Entry,
    /// The [`Receive::buffer`] of each entry.
    buffers: Box<[u32]>,
    head: u16,
    /// It stays empty, so that the adapter never reads a link that is not there yet.
    tail: u16,
    posted: u16,
    record: *mut u32,
}

// SAFETY: the ring is tied to no thread.
unsafe impl Send for ReceiveQueue {}

impl ReceiveQueue {
    /// Takes over an unused queue whose entries have one buffer each.
    ///
    /// # Safety
    /// `queue` belongs to an mlx5 adapter and outlives this, and nothing else posts to it.
    pub unsafe fn new(queue: *mut ibv_srq) -> io::Result<ReceiveQueue> {
        // SAFETY: the caller vouches for the queue.
        let found: mlx5dv_srq = unsafe { describe(MLX5DV_OBJ_SRQ, queue) }?;
        // The library starts with one list through the entries up to the tail.
        match u16::try_from(found.tail) {
            Ok(tail) if found.head == 0 && found.stride as usize == size_of::<Entry>() => {
                let buffers = vec![0; usize::from(tail) + 1].into();
                Ok(ReceiveQueue { ring: found.buf.cast(), buffers, head: 0, tail, posted: 0, record: found.dbrec })
            }
            _ => Err(io::Error::other("the receive ring has an unknown layout")),
        }
    }

    /// Posts as many of the buffers as fit, and fails if that is not all.
    ///
    /// # Safety
    /// Their memory is not empty, and stays valid until they are completed or the queue is destroyed.
    #[inline]
    pub unsafe fn post(&mut self, buffers: &[Receive]) -> io::Result<()> {
        let has_fitted = buffers.iter().all(|receive| {
            let Some(buffer) = self.buffers.get_mut(usize::from(self.head)).filter(|_| self.head != self.tail) else {
                return false;
            };
            // SAFETY: the entry is within the ring, and not the adapter's until the record counts it.
            let entry = unsafe { &mut *self.ring.add(self.head.into()) };
            (*buffer, entry.buffer) = (receive.buffer, data_segment(&receive.local));
            (self.head, self.posted) = (u16::from_be(entry.link.next_wqe_index), self.posted.wrapping_add(1));
            true
        });
        bus::order_stores();
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) };
        if has_fitted { Ok(()) } else { Err(io::ErrorKind::OutOfMemory.into()) }
    }

    /// Frees the entry that a completion names. The adapter puts a short message in the completion itself, which
    /// saves it a write, so this moves such a message to its buffer.
    ///
    /// # Safety
    /// The completion is of one of this queue's receives, and is given only once.
    #[inline(always)]
    pub unsafe fn complete(&mut self, completion: Completion) -> Received {
        let (fields, status) = (completion.fields(), completion.status());
        let (index, length) = (u16::from_be(fields.wqe_counter), u32::from_be(fields.byte_cnt));
        let buffer = self.buffers[usize::from(index)];
        // SAFETY: both entries are within the ring, and ours. A message is no longer than its buffer, nor than the
        // part of a completion's entry that holds it.
        unsafe {
            (*self.ring.add(self.tail.into())).link.next_wqe_index = index.to_be();
            self.tail = index;
            if fields.op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64) != 0 && status == IBV_WC_SUCCESS {
                let to = with_exposed_provenance_mut(u64::from_be((*self.ring.add(index.into())).buffer.addr) as usize);
                if fields.op_own & MLX5_INLINE_SCATTER_32 != 0 {
                    copy_short(completion.start(), to, SHORT.min(length as usize));
                } else {
                    ptr::copy_nonoverlapping(completion.start().sub(2 * SHORT), to, (2 * SHORT).min(length as usize));
                }
            }
        }
        Received { buffer, status, to: Name(fields.imm_inval_pkey), length }
    }
}
