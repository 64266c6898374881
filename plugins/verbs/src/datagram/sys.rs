//! What datagrams need of libibverbs beyond [`crate::sys`].

use std::mem::offset_of;

pub(super) use constants::*;

use crate::sys::{Fact, ibv_ah, ibv_context_ops, ibv_qp, ibv_recv_wr, ibv_send_wr};

mod constants {
    crate::c_constants! {
        u32 { IBV_QPT_UD = 4, IBV_QP_QKEY = 1 << 6 }
    }
}

pub(super) type PostReceive = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32;

/// The room for a global routing header, which leads every receive buffer.
pub(super) const GRH: usize = 40;
const POST_RECEIVE: usize = offset_of!(ibv_context_ops, post_send) + size_of::<usize>();
const TARGET: usize = offset_of!(ibv_send_wr, wr);

/// Where a datagram goes: the member `ud` of the nameless union in `ibv_send_wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Destination {
    /// The way to the peer's port.
    pub ah: *mut ibv_ah,
    /// The number of its queue pair.
    pub remote_qpn: u32,
    /// That queue pair's key.
    pub remote_qkey: u32,
}

// SAFETY: an address handle never changes, and is tied to no thread.
unsafe impl Send for Destination {}
// SAFETY: as above.
unsafe impl Sync for Destination {}

impl Destination {
    pub(super) fn put_in(self, request: &mut ibv_send_wr) {
        // SAFETY: this is a member of that union, which is at least as large and as aligned.
        unsafe { (&raw mut request.wr).cast::<Destination>().write(self) }
    }
}

/// What the header's `ibv_post_recv` calls.
pub(super) fn post_receive(operations: &ibv_context_ops) -> Option<PostReceive> {
    // SAFETY: the table has a field of this type there.
    unsafe { (&raw const *operations).byte_add(POST_RECEIVE).cast::<Option<PostReceive>>().read() }
}

/// Every size, offset and constant that datagrams rely on, beside [`crate::sys::FACTS`].
pub const FACTS: [&[Fact]; 2] = [
    constants::FACTS,
    &[
        Fact::Size("ibv_grh", GRH, &[]),
        Fact::Field("ibv_context_ops", "post_recv", POST_RECEIVE, size_of::<PostReceive>()),
        Fact::Field("ibv_send_wr", "wr.ud.ah", TARGET + offset_of!(Destination, ah), size_of::<usize>()),
        Fact::Field("ibv_send_wr", "wr.ud.remote_qpn", TARGET + offset_of!(Destination, remote_qpn), 4),
        Fact::Field("ibv_send_wr", "wr.ud.remote_qkey", TARGET + offset_of!(Destination, remote_qkey), 4),
    ],
];
