//! Telling the adapter that a send queue has more requests.
//!
//! First the doorbell record in memory gets the new count, from which the adapter can always recover. Then a register
//! gets either the start of the last request, upon which the adapter reads the ring, or by BlueFlame a whole request,
//! which saves it that trip over PCIe.

use crate::bus;
use crate::sys::{MLX5_SEND_WQE_BB as BLOCK, MLX5_SND_DBR, mlx5dv_qp};

/// Which of a register's two BlueFlame buffers is next. All send queues that share a register share this.
#[derive(Debug, Default)]
pub struct Turn(usize);

pub(crate) struct Doorbell {
    record: *mut u32,
    register: *mut u8,
    /// The size of each BlueFlame buffer. It is zero if other threads use the register too, since their writes could
    /// land amid a request.
    buffer: usize,
}

impl Doorbell {
    /// # Safety
    /// The queue pair outlives the doorbell. If `is_private`, all users of its register share one [`Turn`].
    pub(crate) unsafe fn new(pair: &mlx5dv_qp, is_private: bool) -> Doorbell {
        let buffer = if is_private { pair.bf.size as usize } else { 0 };
        Doorbell { record: pair.dbrec.wrapping_add(MLX5_SND_DBR), register: pair.bf.reg, buffer }
    }

    /// Announces the blocks before `end`, of which the last request starts at `last`.
    ///
    /// # Safety
    /// `last` is a block of the ring.
    #[inline(always)]
    pub(crate) unsafe fn ring(&self, turn: &mut Turn, end: u16, last: *const u8) {
        // SAFETY: the register takes 8 bytes, and a block is aligned.
        self.announce(turn, end, |register| unsafe {
            register.cast::<u64>().write_volatile(last.cast::<u64>().read())
        });
    }

    /// As [`Doorbell::ring`] for a single request, which goes by BlueFlame if it can.
    ///
    /// # Safety
    /// `block` gives a block of the ring for each number below `blocks`, which is not zero.
    #[inline(always)]
    pub(crate) unsafe fn ring_one(&self, turn: &mut Turn, end: u16, blocks: usize, block: impl Fn(usize) -> *mut u8) {
        if blocks * BLOCK > self.buffer {
            // SAFETY: the caller vouches for the block.
            return unsafe { self.ring(turn, end, block(0)) };
        }
        self.announce(turn, end, |register| {
            for number in 0..blocks {
                // SAFETY: the buffer holds all the blocks, and both are aligned.
                unsafe { bus::write_block(block(number), register.wrapping_add(number * BLOCK)) };
            }
        });
    }

    #[inline(always)]
    fn announce(&self, turn: &mut Turn, end: u16, write: impl FnOnce(*mut u8)) {
        let register = self.register.wrapping_add(turn.0);
        turn.0 ^= self.buffer;
        bus::order_stores();
        // SAFETY: the record lives as long as the queue pair.
        unsafe { self.record.write_volatile(u32::from(end).to_be()) };
        bus::flush_stores();
        write(register);
        // Or the request would wait in this core's write-combining buffer.
        bus::flush_stores();
    }
}
