//! One command, as `<rdma/ib_user_verbs.h>` and `<rdma/mlx5-abi.h>` lay it out.

use std::os::fd::RawFd;

use super::Answer;

pub mod code {
    pub const EXTENDED: u32 = 1 << 31;

    pub const GET_CONTEXT: u32 = 0;
    pub const QUERY_DEVICE: u32 = 1 | EXTENDED;
    pub const QUERY_PORT: u32 = 2;
    pub const ALLOC_PD: u32 = 3;
    pub const DEALLOC_PD: u32 = 4;
    pub const CREATE_AH: u32 = 5;
    pub const DESTROY_AH: u32 = 8;
    pub const REG_MR: u32 = 9;
    pub const DEREG_MR: u32 = 13;
    pub const CREATE_COMP_CHANNEL: u32 = 17;
    pub const CREATE_CQ: u32 = 18;
    pub const DESTROY_CQ: u32 = 20;
    pub const CREATE_QP: u32 = 24;
    pub const MODIFY_QP: u32 = 26;
    pub const MODIFY_QP_EXTENDED: u32 = MODIFY_QP | EXTENDED;
    pub const DESTROY_QP: u32 = 27;
    pub const CREATE_SRQ: u32 = 32;
    pub const DESTROY_SRQ: u32 = 35;
}

pub struct Command<'a> {
    pub context: RawFd,
    pub code: u32,
    /// The fields after the header and the reply's address: the core's, then the driver's.
    fields: &'a [u8],
    reply: *mut u8,
    reply_length: usize,
}

impl<'a> Command<'a> {
    /// Reads the header, and fills the reply with zeros.
    ///
    /// # Safety
    /// The reply that the command names is writable for `'a`.
    pub unsafe fn parse(context: RawFd, bytes: &'a [u8]) -> Command<'a> {
        let header = Command { context, code: 0, fields: bytes, reply: std::ptr::null_mut(), reply_length: 0 };
        let (code, words) = (header.get(0), usize::from(header.get::<u16>(6)));
        let (skipped, reply_length) = match (code & code::EXTENDED != 0, words) {
            (true, _) => (24, 8 * (words + usize::from(header.get::<u16>(18)))),
            (false, 0) => (8, 0),
            (false, _) => (16, 4 * words),
        };
        let reply = if reply_length > 0 { header.get::<usize>(8) as *mut u8 } else { std::ptr::dangling_mut() };
        // SAFETY: the caller vouches for the reply.
        unsafe { reply.write_bytes(0, reply_length) };
        Command { code, fields: &bytes[skipped..], reply, reply_length, ..header }
    }

    /// The integer, or structure of integers, at an offset among the fields.
    pub fn get<T: Copy>(&self, offset: usize) -> T {
        // SAFETY: the slice has the bytes, and integers are valid whatever those are.
        unsafe { self.fields[offset..][..size_of::<T>()].as_ptr().cast::<T>().read_unaligned() }
    }

    pub fn reply<T: Copy>(&self, value: &T) -> Answer {
        self.reply_at(0, value)
    }

    pub fn reply_at<T: Copy>(&self, offset: usize, value: &T) -> Answer {
        if offset + size_of::<T>() > self.reply_length {
            return Err(libc::ENOSPC);
        }
        // SAFETY: it fits the reply, which `parse` was promised is writable.
        unsafe { self.reply.add(offset).cast::<T>().write_unaligned(*value) };
        Ok(())
    }
}
