//! Structures. Enumerations are plain integers.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;

use super::Fact;

pub type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> i32;
pub type Advise = unsafe extern "C" fn(*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> i32;
pub type AllocParentDomain = unsafe extern "C" fn(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd;
pub type AllocTd = unsafe extern "C" fn(*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td;
pub type DeallocTd = unsafe extern "C" fn(*mut ibv_td) -> i32;
pub type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize) -> i32;

/// A GID, aligned as the C union is.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ibv_gid(pub [u8; 16]);

crate::c_structures! {
    struct ibv_device {
        _ops: [usize; 2], node_type: i32, transport_type: u32, name: [c_char; 64], dev_name: [c_char; 64],
        dev_path: [c_char; 256], ibdev_path: [c_char; 256],
    }
    struct ibv_context_ops {
        _before_poll: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, i32) -> i32>,
        _before_receive: [usize; 7],
        post_srq_recv: Option<unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32>,
        _before_send: [usize; 4],
        post_send: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32>,
        _after_send: [usize; 6],
    }
    struct ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: i32, async_fd: i32, num_comp_vectors: i32,
        mutex: libc::pthread_mutex_t, abi_compat: *mut c_void,
    }
    struct verbs_context {
        query_port: Option<QueryPort>, advise_mr: Option<Advise>, _before_domains: [usize; 12],
        alloc_parent_domain: Option<AllocParentDomain>, dealloc_td: Option<DeallocTd>, alloc_td: Option<AllocTd>,
        _between: [usize; 10], query_device_ex: Option<QueryDevice>,
        _after: [usize; 11], sz: usize, context: ibv_context,
    }

    struct ibv_device_attr {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: i32, max_qp_wr: i32, device_cap_flags: u32,
        max_sge: i32, max_sge_rd: i32, max_cq: i32, max_cqe: i32, max_mr: i32, max_pd: i32, max_qp_rd_atom: i32,
        max_ee_rd_atom: i32, max_res_rd_atom: i32, max_qp_init_rd_atom: i32, max_ee_init_rd_atom: i32,
        atomic_cap: u32, _unused: [i32; 11], max_srq: i32, max_srq_wr: i32, max_srq_sge: i32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    struct ibv_odp_caps { general_caps: u64, per_transport_caps: [u32; 3] }
    // The library is told how much of it there is room for.
    struct ibv_device_attr_ex { orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: ibv_odp_caps, _rest: () }
    struct ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: i32, port_cap_flags: u32, max_msg_sz: u32,
        bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, lmc: u8, max_vl_num: u8,
        sm_sl: u8, subnet_timeout: u8, init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, port_cap_flags2: u16, active_speed_ex: u32, _rest: (),
    }
    struct ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    struct ibv_async_event { element: *mut c_void, event_type: u32 }

    struct ibv_pd { context: *mut ibv_context, handle: u32 }
    struct ibv_td { context: *mut ibv_context }
    struct ibv_td_init_attr { comp_mask: u32 }
    struct ibv_parent_domain_init_attr { pd: *mut ibv_pd, td: *mut ibv_td, comp_mask: u32, _allocator: [usize; 3] }
    struct ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32, lkey: u32, rkey: u32,
    }
    struct ibv_comp_channel { context: *mut ibv_context, fd: i32, refcnt: i32 }
    struct ibv_cq {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void, handle: u32, cqe: i32,
        _rest: (),
    }
    struct ibv_cq_init_attr_ex {
        cqe: u32, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: u32, wc_flags: u64,
        comp_mask: u32, flags: u32, parent_domain: *mut ibv_pd,
    }
    struct ibv_srq { context: *mut ibv_context, srq_context: *mut c_void, pd: *mut ibv_pd, handle: u32, _rest: () }
    struct ibv_ah { context: *mut ibv_context, pd: *mut ibv_pd, handle: u32 }
    struct ibv_qp {
        context: *mut ibv_context, qp_context: *mut c_void, pd: *mut ibv_pd, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq, handle: u32, qp_num: u32, state: u32, qp_type: u32, _rest: (),
    }

    struct ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    struct ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    struct ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    struct ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: i32,
    }
    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: i32, comp_mask: u32, pd: *mut ibv_pd, xrcd: *mut c_void, create_flags: u32,
        max_tso_header: u16, rwq_ind_tbl: *mut c_void, rx_hash_conf: [u64; 3], source_qpn: u32, send_ops_flags: u64,
    }
    struct ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    struct ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    struct ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }

    struct ibv_sge { addr: u64, length: u32, lkey: u32 }
    struct ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: i32 }
    struct ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: i32, opcode: u32, send_flags: u32,
        imm_data: u32, wr: SendTarget, _other_kinds: [u64; 7],
    }
    struct ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32, src_qp: u32,
        wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
}

/// The nameless union in `ibv_send_wr`.
#[repr(C)]
#[derive(Clone, Copy)]
pub union SendTarget {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

pub(super) const UNION_FACTS: &[Fact] = &[
    Fact::Field("ibv_send_wr", "wr.rdma.remote_addr", offset_of!(ibv_send_wr, wr.rdma.remote_addr), 8),
    Fact::Field("ibv_send_wr", "wr.rdma.rkey", offset_of!(ibv_send_wr, wr.rdma.rkey), 4),
    Fact::Field("ibv_send_wr", "wr.atomic.remote_addr", offset_of!(ibv_send_wr, wr.atomic.remote_addr), 8),
    Fact::Field("ibv_send_wr", "wr.atomic.compare_add", offset_of!(ibv_send_wr, wr.atomic.compare_add), 8),
    Fact::Field("ibv_send_wr", "wr.atomic.swap", offset_of!(ibv_send_wr, wr.atomic.swap), 8),
    Fact::Field("ibv_send_wr", "wr.atomic.rkey", offset_of!(ibv_send_wr, wr.atomic.rkey), 4),
    Fact::Field("ibv_odp_caps", "per_transport_caps.rc_odp_caps", offset_of!(ibv_odp_caps, per_transport_caps), 4),
];
