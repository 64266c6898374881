//! The receive queue of a queue pair that shares none: a plain ring, whose entries complete in order.

use std::io;

use laneway_verbs::sys::ibv_qp;
use laneway_verbs::{Name, Receive, Received};

use crate::sys::*;
use crate::{Completion, bus};

/// A datagram queue pair's receive ring, written directly.
///
/// It does not check for room: its user keeps to the depth that the queue pair was made with.
pub struct OwnReceives {
    ring: *mut mlx5_wqe_data_seg,
    /// The [`Receive::buffer`] of each entry.
    buffers: Box<[u32]>,
    posted: u16,
    completed: u16,
    record: *mut u32,
}

// SAFETY: the ring is tied to no thread.
unsafe impl Send for OwnReceives {}

impl OwnReceives {
    /// Takes over the empty receive ring of `pair`, whose entries have one buffer each.
    ///
    /// # Safety
    /// `pair` belongs to an mlx5 adapter and outlives this, and nothing else posts receives to it.
    pub unsafe fn new(pair: *mut ibv_qp) -> io::Result<OwnReceives> {
        // SAFETY: the caller vouches for the queue pair.
        let mlx5dv_qp { rq, dbrec, .. } = unsafe { describe(MLX5DV_OBJ_QP, pair) }?;
        if rq.stride as usize != size_of::<mlx5_wqe_data_seg>() || !rq.wqe_cnt.is_power_of_two() {
            return Err(io::Error::other("the receive ring has an unknown layout"));
        }
        let (buffers, record) = (vec![0; rq.wqe_cnt as usize].into(), dbrec.wrapping_add(MLX5_RCV_DBR));
        Ok(OwnReceives { ring: rq.buf.cast(), buffers, posted: 0, completed: 0, record })
    }

    /// Starts again from the first entry, as the adapter does when a queue pair is reset.
    pub fn rewind(&mut self) {
        (self.posted, self.completed) = (0, 0);
    }

    #[inline]
    fn index(&self, count: u16) -> usize {
        usize::from(count) & (self.buffers.len() - 1)
    }

    /// Posts a buffer.
    ///
    /// # Safety
    /// The ring has room. The memory is not empty, and stays valid until it is completed or the queue pair is reset.
    #[inline]
    pub unsafe fn post(&mut self, receive: &Receive) {
        let index = self.index(self.posted);
        (self.buffers[index], self.posted) = (receive.buffer, self.posted.wrapping_add(1));
        // SAFETY: the entry is within the ring, and not the adapter's until the record counts it. The record lives as
        // long as the queue pair.
        unsafe {
            self.ring.add(index).write(data_segment(&receive.local));
            bus::order_stores();
            self.record.write_volatile(u32::from(self.posted).to_be());
        }
    }

    /// Frees the oldest entry, which this completion is of. The adapter puts no datagram in a completion.
    #[inline]
    pub fn complete(&mut self, completion: Completion) -> Received {
        let (buffer, fields) = (self.buffers[self.index(self.completed)], completion.fields());
        self.completed = self.completed.wrapping_add(1);
        let (to, length) = (Name(fields.imm_inval_pkey), u32::from_be(fields.byte_cnt));
        Received { buffer, status: completion.status(), to, length }
    }
}
