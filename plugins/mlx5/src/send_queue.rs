//! Writing work requests.
//!
//! A request is a row of 16-byte segments: control, the address vector of an initiator or a datagram, the peer's
//! memory, an atomic's operands, and the local memory or inline data. It starts on a 64-byte block, and may wrap round
//! the ring's end.

use std::{io, ptr};

use laneway_plugin_api::Head;
use laneway_verbs::datagram::Destination;
use laneway_verbs::sys::{ibv_ah, ibv_qp};
use laneway_verbs::{Action, Name, Remote, Request};

use crate::copy::copy_short;
use crate::doorbell::{Doorbell, Turn};
use crate::sys::{MLX5_SEND_WQE_BB as BLOCK, *};

const SEGMENT: usize = 16;
/// What precedes a frame's data in an inline segment: the length and the head.
const INLINE_START: usize = size_of::<u32>() + size_of::<Head>();
/// The most data with which a connected queue pair's inline send fits one block.
pub const SHORT_DATA: usize = BLOCK - SEGMENT - INLINE_START;

/// The way to a DC target or a datagram queue pair, which each request to it carries.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct AddressVector(mlx5_wqe_av);

impl AddressVector {
    /// The target with this number and key, on the port that `address` leads to.
    ///
    /// # Safety
    /// `address` is a live address handle of an mlx5 adapter.
    pub unsafe fn new(address: *mut ibv_ah, target: u32, key: u64) -> io::Result<AddressVector> {
        // SAFETY: the caller vouches for the handle, which holds the vector.
        let vector = unsafe { describe::<mlx5dv_ah>(MLX5DV_OBJ_AH, address)?.av.read() };
        let dqp_dct = (MLX5_EXTENDED_UD_AV | target & 0xff_ffff).to_be();
        Ok(AddressVector(mlx5_wqe_av { key: key.to_be(), dqp_dct, ..vector }))
    }

    /// The datagram queue pair at a destination.
    ///
    /// # Safety
    /// Its address handle is a live one of an mlx5 adapter.
    pub unsafe fn for_datagrams(to: Destination) -> io::Result<AddressVector> {
        // SAFETY: the caller vouches for the handle. A queue key takes the first half of a DC key's place.
        unsafe { AddressVector::new(to.ah, to.remote_qpn, u64::from(to.remote_qkey) << 32) }
    }
}

/// The send ring of a queue pair. Unless that is a connected one, each request needs an [`AddressVector`].
///
/// It does not count completions: its user keeps to the depth that the queue pair was made with.
pub struct SendQueue {
    ring: *mut u8,
    /// The ring's length in bytes, less one.
    mask: usize,
    /// The queue pair's number, in its place in a control segment.
    number: u32,
    /// How many blocks have been written.
    end: u16,
    doorbell: Doorbell,
}

// SAFETY: the ring and the doorbell are tied to no thread, and each doorbell is flushed from its core.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// Takes over the empty send ring of `pair`.
    ///
    /// # Safety
    /// `pair` belongs to an mlx5 adapter, and outlives this. If `has_private_register`, all who use its doorbell
    /// register do so with one [`Turn`]; and a turn serves no other register unless this is false for all.
    pub unsafe fn new(pair: *mut ibv_qp, has_private_register: bool) -> io::Result<SendQueue> {
        // SAFETY: the caller vouches for the queue pair and the register.
        unsafe {
            let found: mlx5dv_qp = describe(MLX5DV_OBJ_QP, pair)?;
            if found.sq.stride as usize != BLOCK || !found.sq.wqe_cnt.is_power_of_two() {
                return Err(io::Error::other("the send ring has an unknown layout"));
            }
            let (mask, doorbell) = (found.sq.wqe_cnt as usize * BLOCK - 1, Doorbell::new(&found, has_private_register));
            Ok(SendQueue { ring: found.sq.buf, mask, number: (*pair).qp_num << 8, end: 0, doorbell })
        }
    }

    /// The queue pair's number, which its completions carry.
    #[inline]
    pub fn number(&self) -> u32 {
        self.number >> 8
    }

    /// Starts again from the first block, as the adapter does when a queue pair is reset.
    pub fn rewind(&mut self) {
        self.end = 0;
    }

    /// Posts a send of `head` and `data`, copied into the ring, with `to` as its immediate.
    ///
    /// # Safety
    /// The ring has room for one more request, and the queue pair takes that many bytes inline.
    #[inline(always)]
    pub unsafe fn send_inline(
        &mut self,
        turn: &mut Turn,
        vector: Option<&AddressVector>,
        to: Name,
        head: Head,
        data: &[u8],
        is_signalled: bool,
    ) {
        let (first, start) = (self.place(0), data_start(vector));
        // SAFETY: the request's blocks are free. The length and the head lie within one, and so does short data.
        unsafe {
            // The arguments go first, which frees their registers for the rest.
            let inline = if vector.is_some() { self.place(start) } else { first.add(start) };
            inline.add(size_of::<u32>()).cast::<Head>().write_unaligned(head);
            inline.cast::<u32>().write((MLX5_INLINE_SEG + size_of::<Head>() as u32 + data.len() as u32).to_be());
            // Unlike `div_ceil`, this folds into one addition.
            let segments = (data.len() + (start + INLINE_START + SEGMENT - 1)) / SEGMENT;
            self.begin(first, vector, MLX5_OPCODE_SEND_IMM, segments, to, is_signalled);
            if data.len() > SHORT_DATA {
                return self.finish_long(turn, start + INLINE_START, data);
            }
            copy_short(data.as_ptr(), inline.add(INLINE_START), data.len());
            let blocks = start / BLOCK + 1;
            self.end = self.end.wrapping_add(blocks as u16);
            let block = |number| if number == 0 { first } else { inline };
            self.doorbell.ring_one(turn, self.end, blocks, block);
        }
    }

    /// Copies inline data to `offset` in the request being written, and posts that.
    ///
    /// # Safety
    /// The request's blocks are free.
    #[inline(never)]
    unsafe fn finish_long(&mut self, turn: &mut Turn, offset: usize, data: &[u8]) {
        let to = self.place(offset);
        let (before_end, wrapped) = data.split_at(data.len().min(self.ring.addr() + self.mask + 1 - to.addr()));
        // SAFETY: the first part ends with the ring at the latest, and the second is shorter than a request.
        unsafe {
            ptr::copy_nonoverlapping(before_end.as_ptr(), to, before_end.len());
            if !wrapped.is_empty() {
                ptr::copy_nonoverlapping(wrapped.as_ptr(), self.ring, wrapped.len());
            }
        }
        self.finish_one(turn, (offset + data.len()).div_ceil(BLOCK));
    }

    #[inline]
    fn finish_one(&mut self, turn: &mut Turn, blocks: usize) {
        let end = self.end.wrapping_add(blocks as u16);
        // SAFETY: every place that is a whole number of blocks on is a block of the ring.
        unsafe { self.doorbell.ring_one(turn, end, blocks, |number| self.place(number * BLOCK)) };
        self.end = end;
    }

    /// Posts requests with one doorbell. Only the last is signalled.
    ///
    /// # Safety
    /// The ring has room for them. Their local memory is not empty, for the adapter takes a length of zero for 2 GiB,
    /// and stays valid until they have completed.
    #[inline]
    pub unsafe fn post(&mut self, turn: &mut Turn, vector: Option<&AddressVector>, chain: &[Request]) {
        let Some((last, before)) = chain.split_last() else { return };
        // SAFETY: the caller vouches for the room.
        unsafe {
            for request in before {
                self.end = self.end.wrapping_add(self.write(vector, request, false) as u16);
            }
            let (start, blocks) = (self.place(0), self.write(vector, last, true));
            if before.is_empty() {
                return self.finish_one(turn, blocks);
            }
            self.end = self.end.wrapping_add(blocks as u16);
            self.doorbell.ring(turn, self.end, start);
        }
    }

    /// Writes a request after the last, and counts its blocks.
    ///
    /// # Safety
    /// The ring has room for it.
    #[inline]
    unsafe fn write(&self, vector: Option<&AddressVector>, request: &Request, is_signalled: bool) -> usize {
        let (opcode, to, remote, operands) = match request.action {
            Action::Send(to) => (MLX5_OPCODE_SEND_IMM, to, None, None),
            Action::Write(place) => (MLX5_OPCODE_RDMA_WRITE, Name(0), Some(place), None),
            Action::Read(place) => (MLX5_OPCODE_RDMA_READ, Name(0), Some(place), None),
            Action::Add(word, operand) => (MLX5_OPCODE_ATOMIC_FA, Name(0), Some(word), Some((operand, 0))),
            Action::CompareSwap { word, expected, new } => {
                (MLX5_OPCODE_ATOMIC_CS, Name(0), Some(word), Some((new, expected)))
            }
        };
        let mut offset = data_start(vector);
        // SAFETY: the caller vouches for the room, and each of these is one segment.
        unsafe {
            if let Some(Remote { address, key }) = remote {
                self.append(&mut offset, mlx5_wqe_raddr_seg { raddr: address.to_be(), rkey: key.to_be(), reserved: 0 });
            }
            if let Some((operand, expected)) = operands {
                self.append(&mut offset, mlx5_wqe_atomic_seg { swap_add: operand.to_be(), compare: expected.to_be() });
            }
            self.append(&mut offset, data_segment(&request.local));
            self.begin(self.place(0), vector, opcode, offset / SEGMENT, to, is_signalled);
        }
        offset.div_ceil(BLOCK)
    }

    /// Writes the control segment and the address vector, which together fill at most the first block.
    ///
    /// # Safety
    /// `block` is the next, and is free.
    #[inline(always)]
    unsafe fn begin(
        &self,
        block: *mut u8,
        vector: Option<&AddressVector>,
        opcode: u8,
        segments: usize,
        to: Name,
        is_signalled: bool,
    ) {
        let control = mlx5_wqe_ctrl_seg {
            opmod_idx_opcode: (u32::from(self.end) << 8 | u32::from(opcode)).to_be(),
            qpn_ds: (self.number | segments as u32).to_be(),
            _signature: [0; 3],
            fm_ce_se: if is_signalled { MLX5_WQE_CTRL_CQ_UPDATE } else { 0 },
            imm: to.0,
        };
        // SAFETY: the caller vouches for the block, which is aligned.
        unsafe {
            block.cast::<mlx5_wqe_ctrl_seg>().write(control);
            if let Some(vector) = vector {
                block.add(SEGMENT).cast::<AddressVector>().write(*vector);
            }
        }
    }

    /// # Safety
    /// `T` is one segment long, and its place is free.
    #[inline(always)]
    unsafe fn append<T>(&self, offset: &mut usize, segment: T) {
        // SAFETY: the caller vouches for the place, and no segment straddles the ring's end.
        unsafe { self.place(*offset).cast::<T>().write(segment) };
        *offset += SEGMENT;
    }

    /// Where a byte of the next request goes.
    #[inline(always)]
    fn place(&self, offset: usize) -> *mut u8 {
        self.ring.wrapping_add((usize::from(self.end) * BLOCK + offset) & self.mask)
    }
}

/// Where the segments that differ by opcode start.
#[inline(always)]
fn data_start(vector: Option<&AddressVector>) -> usize {
    SEGMENT + vector.map_or(0, size_of_val)
}
