//! The library's newer way to post, which is its only way on an initiator.

#![allow(non_camel_case_types, dead_code, reason = "these are the C library's names, and its layouts")]

use laneway_verbs::sys::{ibv_ah, ibv_qp};

type Call<T = ()> = Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> T>;
type Call1<A> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A)>;
type Call2<A, B> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A, B)>;
type Call3<A, B, C> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A, B, C)>;

laneway_verbs::c_structures! {
    struct ibv_qp_ex {
        _pair: ibv_qp, _locks: (libc::pthread_mutex_t, libc::pthread_cond_t), _events: u32, comp_mask: u64,
        wr_id: u64, wr_flags: u32,
        wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64)>,
        wr_atomic_fetch_add: Call3<u32, u64, u64>, _windows: [usize; 2], wr_rdma_read: Call2<u32, u64>,
        wr_rdma_write: Call2<u32, u64>, _plain: [usize; 2], wr_send_imm: Call1<u32>, _datagrams: [usize; 4],
        wr_set_inline_data: Call2<*const u8, usize>, _inline_list: usize, wr_set_sge: Call3<u32, u64, u32>,
        _list: usize, wr_start: Call, wr_complete: Call<i32>, _rest: (),
    }
    struct mlx5dv_qp_ex {
        comp_mask: u64, wr_set_dc_addr: Option<unsafe extern "C" fn(*mut mlx5dv_qp_ex, *mut ibv_ah, u32, u64)>,
        _rest: (),
    }
}

laneway_verbs::c_library! {
    Builders = "libmlx5.so.1" {
        fn ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
        fn mlx5dv_qp_ex_from_ibv_qp_ex(*mut ibv_qp_ex) -> *mut mlx5dv_qp_ex;
    }
    optional {}
}
