//! The functions: those that the library exports, and those that its header reaches through a context's tables.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;
use std::ptr;

use super::IBV_ADVISE_MR_FLAG_FLUSH;
use super::types::*;

crate::c_library! {
    Library = "libibverbs.so.1" {
        fn ibv_fork_init() -> i32;
        fn ibv_get_device_list(*mut i32) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> i32;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> i32;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> i32;
        fn ibv_query_gid(*mut ibv_context, u8, i32, *mut ibv_gid) -> i32;
        fn ibv_query_pkey(*mut ibv_context, u8, i32, *mut u16) -> i32;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> i32;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> i32;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> i32;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> i32;
        fn ibv_create_cq(*mut ibv_context, i32, *mut c_void, *mut ibv_comp_channel, i32) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> i32;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> i32;
        fn ibv_ack_cq_events(*mut ibv_cq, u32);
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> i32;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> i32;
        fn ibv_destroy_qp(*mut ibv_qp) -> i32;
        fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        fn ibv_destroy_ah(*mut ibv_ah) -> i32;
        fn ibv_wc_status_str(u32) -> *const c_char;
    }
    optional {
        fn ibv_is_fork_initialized() -> u32;
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
        fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, i32, u32) -> *mut ibv_mr;
        fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> i32;
    }
}

/// The function at `offset` of the table that precedes a context, if the library's table reaches back that far.
///
/// # Safety
/// `context` is open, and `F` is the type of the field at `offset` of [`verbs_context`].
pub unsafe fn extension<F: Copy>(context: *mut ibv_context, offset: usize) -> Option<F> {
    let behind = |offset| context.wrapping_byte_sub(offset_of!(verbs_context, context) - offset);
    // SAFETY: an extended context is preceded by its table's size, which says how much more precedes it.
    unsafe {
        let is_there = (*context).abi_compat.addr() == usize::MAX
            && *behind(offset_of!(verbs_context, sz)).cast::<usize>() >= size_of::<verbs_context>() - offset;
        if is_there { *behind(offset).cast::<Option<F>>() } else { None }
    }
}

impl Library {
    /// The header's `ibv_query_device_ex`. The error is an `errno`.
    ///
    /// # Safety
    /// `context` is open.
    pub unsafe fn query_device(&self, context: *mut ibv_context) -> Result<ibv_device_attr_ex, i32> {
        let mut found = ibv_device_attr_ex::default();
        // SAFETY: the context is open, and each call writes no more than it is told or its structure holds.
        let status = unsafe {
            match extension::<QueryDevice>(context, offset_of!(verbs_context, query_device_ex)) {
                Some(query) if query(context, ptr::null(), &mut found, size_of_val(&found)) == 0 => 0,
                _ => (self.ibv_query_device)(context, &mut found.orig_attr),
            }
        };
        if status == 0 { Ok(found) } else { Err(status) }
    }

    /// The header's `ibv_advise_mr`, which waits for the pages. It is a hint, whose failure does not matter.
    ///
    /// # Safety
    /// `protection` is live.
    pub unsafe fn advise(&self, protection: *mut ibv_pd, advice: u32, mut memory: ibv_sge) {
        // SAFETY: the domain's context is open, and the list has one entry.
        unsafe {
            if let Some(advise) = extension::<Advise>((*protection).context, offset_of!(verbs_context, advise_mr)) {
                advise(protection, advice, IBV_ADVISE_MR_FLAG_FLUSH, &mut memory, 1);
            }
        }
    }

    /// The header's `ibv_query_port`. The error is an `errno`.
    ///
    /// # Safety
    /// `context` is open.
    pub unsafe fn query_port(&self, context: *mut ibv_context, port: u8) -> Result<ibv_port_attr, i32> {
        let mut found = ibv_port_attr::default();
        // SAFETY: as in `query_device`.
        let status = unsafe {
            match extension::<QueryPort>(context, offset_of!(verbs_context, query_port)) {
                Some(query) => query(context, port, &mut found, size_of_val(&found)),
                None => (self.ibv_query_port)(context, port, &mut found),
            }
        };
        if status == 0 { Ok(found) } else { Err(status) }
    }
}
