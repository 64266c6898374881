//! Reading completions.
//!
//! The adapter fills the ring in order, and flips an ownership bit on each lap, so an entry is new if its bit matches
//! the lap that the reader is on.

use std::io;
use std::marker::PhantomData;

use laneway_verbs::sys::*;

use crate::bus;
use crate::sys::*;

/// The adapter keeps 24 bits of counts and of queue pairs' numbers.
const LOW_24: u32 = 0xff_ffff;
/// The words of the doorbell record.
const CONSUMED: usize = 0;
const ARMING: usize = 1;

/// A completion queue whose ring is read directly.
pub struct CompletionQueue {
    /// The fields of the first entry. In a ring of 128-byte entries they are the second half.
    first: *mut mlx5_cqe64,
    stride: u32,
    entries: u32,
    consumed: u32,
    record: *mut u32,
    register: *mut u64,
    number: u32,
    /// How many events have been taken, by which the adapter tells a new arming from a repeated one.
    events: u32,
}

// SAFETY: the ring and the doorbell are tied to no thread.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// Takes over an unused completion queue.
    ///
    /// # Safety
    /// `queue` belongs to an mlx5 adapter and outlives this, and nothing else polls or arms it.
    pub unsafe fn new(queue: *mut ibv_cq) -> io::Result<CompletionQueue> {
        // SAFETY: the caller vouches for the queue.
        let found: mlx5dv_cq = unsafe { describe(MLX5DV_OBJ_CQ, queue) }?;
        if ![64, 128].contains(&found.cqe_size) || !found.cqe_cnt.is_power_of_two() {
            return Err(io::Error::other("the completion ring has an unknown layout"));
        }
        Ok(CompletionQueue {
            first: found.buf.wrapping_add(found.cqe_size as usize - size_of::<mlx5_cqe64>()).cast(),
            stride: found.cqe_size,
            entries: found.cqe_cnt,
            consumed: 0,
            record: found.dbrec,
            register: found.cq_uar.wrapping_add(MLX5_CQ_DOORBELL).cast(),
            number: found.cqn,
            events: 0,
        })
    }

    /// The entry at a position, if the adapter has written it on that lap.
    #[inline(always)]
    fn entry(&self, position: u32) -> Option<*mut mlx5_cqe64> {
        let entry = self.first.wrapping_byte_add(((position & (self.entries - 1)) * self.stride) as usize);
        // SAFETY: the entry is within the ring.
        let state = unsafe { (&raw const (*entry).op_own).read_volatile() };
        let is_of_this_lap = (state & MLX5_CQE_OWNER_MASK != 0) == (position & self.entries != 0);
        (is_of_this_lap && state >> 4 != MLX5_CQE_INVALID).then(|| {
            bus::order_loads();
            entry
        })
    }

    /// Whether no completion is waiting.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entry(self.consumed).is_none()
    }

    /// Gives the next completion, if there is one, to `read`, and then hands its entry back to the adapter.
    #[inline(always)]
    pub fn take<T>(&mut self, read: impl FnOnce(Completion) -> T) -> Option<T> {
        let entry = self.entry(self.consumed)?;
        let answer = read(Completion(entry, PhantomData));
        self.consumed = self.consumed.wrapping_add(1);
        bus::order_loads();
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.add(CONSUMED).write_volatile((self.consumed & LOW_24).to_be()) };
        Some(answer)
    }

    /// Gives the number zero, which no queue pair has, to the waiting completions of one that was destroyed or reset.
    /// They could be taken for those of its next life.
    pub fn disown(&mut self, number: u32) {
        for entry in (0..self.entries).map_while(|ahead| self.entry(self.consumed.wrapping_add(ahead))) {
            if Completion(entry, PhantomData).number() == number {
                // SAFETY: the entry is ours until it is consumed.
                unsafe { (*entry).sop_drop_qpn = 0 };
            }
        }
        // Or such a store could land after its entry is handed back, on the next completion there.
        bus::order_stores();
    }

    /// Asks for an event at the next completion, unless one is waiting. One that comes meanwhile raises it at once.
    pub fn arm(&mut self) -> bool {
        self.is_empty().then(|| self.request_event()).is_some()
    }

    /// Asks for an event at the next completion. One that is waiting raises it at once.
    pub fn request_event(&mut self) {
        let command = (self.events & 3) << 28 | MLX5_CQ_DB_REQ_NOT | self.consumed & LOW_24;
        // SAFETY: the record and the register live as long as the queue. Others may share the register, which is
        // why it is written by one store.
        unsafe {
            self.record.add(ARMING).write_volatile(command.to_be());
            bus::flush_stores();
            self.register.write_volatile((u64::from(command) << 32 | u64::from(self.number)).to_be());
        }
        bus::flush_stores();
    }

    /// Notes that an event of this queue has been taken from its channel.
    pub fn woken(&mut self) {
        self.events = self.events.wrapping_add(1);
    }
}

/// An entry of a [`CompletionQueue`].
#[derive(Clone, Copy)]
pub struct Completion<'a>(*const mlx5_cqe64, PhantomData<&'a mlx5_cqe64>);

impl Completion<'_> {
    /// The number of its queue pair or target.
    #[inline]
    pub fn number(self) -> u32 {
        u32::from_be(self.fields().sop_drop_qpn) & LOW_24
    }

    /// An `ibv_wc_status`.
    #[inline]
    pub fn status(self) -> u32 {
        if self.fields().op_own >> 4 < MLX5_CQE_REQ_ERR { IBV_WC_SUCCESS } else { self.failure() }
    }

    #[cold]
    fn failure(self) -> u32 {
        // SAFETY: the two structures are views of the same bytes.
        match unsafe { (*self.0.cast::<mlx5_err_cqe>()).syndrome } {
            MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => IBV_WC_LOC_LEN_ERR,
            MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR => IBV_WC_LOC_QP_OP_ERR,
            MLX5_CQE_SYNDROME_LOCAL_PROT_ERR => IBV_WC_LOC_PROT_ERR,
            MLX5_CQE_SYNDROME_WR_FLUSH_ERR => IBV_WC_WR_FLUSH_ERR,
            MLX5_CQE_SYNDROME_BAD_RESP_ERR => IBV_WC_BAD_RESP_ERR,
            MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR => IBV_WC_LOC_ACCESS_ERR,
            MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => IBV_WC_REM_INV_REQ_ERR,
            MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => IBV_WC_REM_ACCESS_ERR,
            MLX5_CQE_SYNDROME_REMOTE_OP_ERR => IBV_WC_REM_OP_ERR,
            MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => IBV_WC_RETRY_EXC_ERR,
            MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR => IBV_WC_RNR_RETRY_EXC_ERR,
            MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR => IBV_WC_REM_ABORT_ERR,
            _ => IBV_WC_GENERAL_ERR,
        }
    }

    #[inline]
    pub(crate) fn fields(&self) -> &mlx5_cqe64 {
        // SAFETY: the adapter leaves the entry alone until the record says that it is consumed.
        unsafe { &*self.0 }
    }

    /// Where the fields start. A message of up to 32 bytes overlays them, and one of up to 64 precedes them.
    #[inline]
    pub(crate) fn start(self) -> *const u8 {
        self.0.cast()
    }
}
