//! The part of libmlx5 that Laneway uses, opened at run time.
//!
//! Names are those of `<infiniband/mlx5dv.h>`. What the adapter reads or writes is big-endian.

#![allow(missing_docs, non_camel_case_types, reason = "these are the C library's names")]

use std::io;
use std::mem::offset_of;

pub use constants::*;
use laneway_verbs::sys::{
    Fact, ibv_context, ibv_cq, ibv_cq_init_attr_ex, ibv_device, ibv_qp, ibv_qp_init_attr_ex, ibv_sge,
};
pub use types::*;

/// Every size, offset and constant that this module relies on.
pub const FACTS: [&[Fact]; 3] = [constants::FACTS, types::FACTS, NESTED_FACTS];

const NESTED_FACTS: &[Fact] = &[
    Fact::Field("mlx5dv_qp", "sq.buf", offset_of!(mlx5dv_qp, sq.buf), size_of::<usize>()),
    Fact::Field("mlx5dv_qp", "sq.wqe_cnt", offset_of!(mlx5dv_qp, sq.wqe_cnt), 4),
    Fact::Field("mlx5dv_qp", "sq.stride", offset_of!(mlx5dv_qp, sq.stride), 4),
    Fact::Field("mlx5dv_qp", "rq.buf", offset_of!(mlx5dv_qp, rq.buf), size_of::<usize>()),
    Fact::Field("mlx5dv_qp", "bf.reg", offset_of!(mlx5dv_qp, bf.reg), size_of::<usize>()),
    Fact::Field("mlx5dv_qp", "bf.size", offset_of!(mlx5dv_qp, bf.size), 4),
];

laneway_verbs::c_library! {
    Library = "libmlx5.so.1" {
        fn mlx5dv_is_supported(*mut ibv_device) -> bool;
        fn mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> i32;
        fn mlx5dv_create_cq(*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut mlx5dv_cq_init_attr) -> *mut ibv_cq;
        fn mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp;
    }
    optional {}
}

/// What `mlx5dv_init_obj` tells of one object.
///
/// # Safety
/// `object` is a live object of an mlx5 adapter, of the `kind` that `T` describes.
pub unsafe fn describe<T: Default>(kind: u64, object: *mut impl Sized) -> io::Result<T> {
    let mut found = T::default();
    // The library looks only at the pair that `kind` names.
    let pair = [object.cast(), (&raw mut found).cast()];
    let mut question = mlx5dv_obj { qp: pair, cq: pair, srq: pair, ah: pair, ..Default::default() };
    // SAFETY: the caller vouches for the object, and the answer has the right type.
    match unsafe { (Library::get().map_err(io::Error::other)?.mlx5dv_init_obj)(&mut question, kind) } {
        0 => Ok(found),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// The segment that names local memory.
#[inline(always)]
pub(crate) fn data_segment(local: &ibv_sge) -> mlx5_wqe_data_seg {
    mlx5_wqe_data_seg { byte_count: local.length.to_be(), lkey: local.lkey.to_be(), addr: local.addr.to_be() }
}

/// The unnamed structure that describes a ring of [`mlx5dv_qp`].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct WorkRing {
    pub buf: *mut u8,
    pub wqe_cnt: u32,
    pub stride: u32,
}

/// The unnamed structure that describes the doorbell register of [`mlx5dv_qp`].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BlueFlame {
    pub reg: *mut u8,
    pub size: u32,
}

mod types {
    use std::ffi::c_void;

    use super::{BlueFlame, WorkRing};

    laneway_verbs::c_structures! {
        struct mlx5dv_obj {
            qp: [*mut c_void; 2], cq: [*mut c_void; 2], srq: [*mut c_void; 2], rwq: [*mut c_void; 2],
            dm: [*mut c_void; 2], ah: [*mut c_void; 2], pd: [*mut c_void; 2],
        }
        struct mlx5dv_qp { dbrec: *mut u32, sq: WorkRing, rq: WorkRing, bf: BlueFlame, comp_mask: u64, _asked: [u64; 4] }
        struct mlx5dv_cq {
            buf: *mut u8, dbrec: *mut u32, cqe_cnt: u32, cqe_size: u32, cq_uar: *mut u8, cqn: u32, comp_mask: u64,
        }
        struct mlx5dv_srq { buf: *mut u8, dbrec: *mut u32, stride: u32, head: u32, tail: u32, comp_mask: u64, srqn: u32 }
        struct mlx5dv_ah { av: *mut mlx5_wqe_av, comp_mask: u64 }
        struct mlx5dv_cq_init_attr { comp_mask: u64, cqe_comp_res_format: u8, flags: u32, cqe_size: u16 }
        struct mlx5dv_dc_init_attr { dc_type: u32, dct_access_key: u64 }
        struct mlx5dv_qp_init_attr {
            comp_mask: u64, create_flags: u32, dc_init_attr: mlx5dv_dc_init_attr, send_ops_flags: u64,
        }

        struct mlx5_wqe_ctrl_seg { opmod_idx_opcode: u32, qpn_ds: u32, _signature: [u8; 3], fm_ce_se: u8, imm: u32 }
        struct mlx5_wqe_av { key: u64, dqp_dct: u32, _route: [u32; 9] }
        struct mlx5_wqe_raddr_seg { raddr: u64, rkey: u32, reserved: u32 }
        struct mlx5_wqe_atomic_seg { swap_add: u64, compare: u64 }
        struct mlx5_wqe_data_seg { byte_count: u32, lkey: u32, addr: u64 }
        struct mlx5_wqe_srq_next_seg { _before: u16, next_wqe_index: u16, _after: [u8; 12] }
        struct mlx5_cqe64 {
            _payload: [u8; 32], srqn_uidx: u32, imm_inval_pkey: u32, _application: u32, byte_cnt: u32, timestamp: u64,
            sop_drop_qpn: u32, wqe_counter: u16, signature: u8, op_own: u8,
        }
        struct mlx5_err_cqe { _before: [u8; 55], syndrome: u8, _after: [u32; 2] }
    }
}

mod constants {
    laneway_verbs::c_constants! {
        u64 {
            MLX5DV_OBJ_QP = 1, MLX5DV_OBJ_CQ = 1 << 1, MLX5DV_OBJ_SRQ = 1 << 2, MLX5DV_OBJ_AH = 1 << 5,
            MLX5DV_QP_INIT_ATTR_MASK_DC = 1 << 1, MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE = 1 << 2,
        }
        u32 {
            MLX5DV_DCTYPE_DCT = 1, MLX5DV_DCTYPE_DCI = 2,
            MLX5_INLINE_SEG = 1 << 31, MLX5_EXTENDED_UD_AV = 1 << 31, MLX5_CQ_DB_REQ_NOT = 0,
        }
        usize { MLX5_RCV_DBR = 0, MLX5_SND_DBR = 1, MLX5_SEND_WQE_BB = 64, MLX5_CQ_DOORBELL = 0x20 }
        u8 {
            MLX5_OPCODE_RDMA_WRITE = 0x08, MLX5_OPCODE_SEND_IMM = 0x0b, MLX5_OPCODE_RDMA_READ = 0x10,
            MLX5_OPCODE_ATOMIC_CS = 0x11, MLX5_OPCODE_ATOMIC_FA = 0x12, MLX5_WQE_CTRL_CQ_UPDATE = 8,

            MLX5_CQE_OWNER_MASK = 1, MLX5_INLINE_SCATTER_32 = 4, MLX5_INLINE_SCATTER_64 = 8,
            MLX5_CQE_REQ_ERR = 13, MLX5_CQE_RESP_ERR = 14, MLX5_CQE_INVALID = 15,

            MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR = 0x01, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR = 0x02,
            MLX5_CQE_SYNDROME_LOCAL_PROT_ERR = 0x04, MLX5_CQE_SYNDROME_WR_FLUSH_ERR = 0x05,
            MLX5_CQE_SYNDROME_BAD_RESP_ERR = 0x10, MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR = 0x11,
            MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR = 0x12, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR = 0x13,
            MLX5_CQE_SYNDROME_REMOTE_OP_ERR = 0x14, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 0x15,
            MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR = 0x16, MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR = 0x22,
        }
    }
}
