//! The part of libfabric that Laneway uses, opened at run time. Names are those of its headers.
//!
//! Its structures grow only at their ends. Those that the library makes are declared as far as they are used, and those
//! that it reads or fills have zeros to spare.

#![allow(missing_docs, non_camel_case_types, reason = "these are the C library's names")]

use std::ffi::{CStr, c_char, c_void};

pub use constants::*;
use laneway_verbs::sys::Fact;
pub use types::*;

/// Every size, offset and constant that this module relies on.
pub const FACTS: [&[Fact]; 2] = [constants::FACTS, types::FACTS];

mod constants {
    laneway_verbs::c_constants! {
        u64 {
            FI_MSG = 1 << 1, FI_RMA = 1 << 2, FI_READ = 1 << 8, FI_WRITE = 1 << 9, FI_RECV = 1 << 10, FI_SEND = 1 << 11,
            FI_REMOTE_READ = 1 << 12, FI_REMOTE_WRITE = 1 << 13, FI_COMPLETION = 1 << 24, FI_DELIVERY_COMPLETE = 1 << 28,
            FI_MR_DMABUF = 1 << 40, FI_HMEM = 1 << 47, FI_CONTEXT2 = 1 << 52, FI_ASYNC_IOV = 1 << 57, FI_CONTEXT = 1 << 59,
            FI_ORDER_SAS = 1 << 8, FI_PROV_ATTR_ONLY = 1 << 54,
        }
        i32 {
            FI_MR_LOCAL = 1 << 2, FI_MR_VIRT_ADDR = 1 << 4, FI_MR_ALLOCATED = 1 << 5, FI_MR_PROV_KEY = 1 << 6,
            FI_MR_ENDPOINT = 1 << 9, FI_MR_HMEM = 1 << 10,
            FI_EP_RDM = 3, FI_THREAD_SAFE = 1, FI_THREAD_DOMAIN = 3, FI_PROGRESS_MANUAL = 2, FI_RM_ENABLED = 2,
            FI_CQ_FORMAT_MSG = 2, FI_WAIT_NONE = 0, FI_WAIT_FD = 3, FI_GETWAIT = 5, FI_ENABLE = 6,
            FI_HMEM_SYSTEM = 0, FI_HMEM_CUDA = 1, FI_HMEM_ROCR = 2,
            FI_OPT_ENDPOINT = 0, FI_OPT_SHARED_MEMORY_PERMITTED = 11,
            FI_EAGAIN = libc::EAGAIN, FI_EACCES = libc::EACCES, FI_ENOSYS = libc::ENOSYS, FI_EAVAIL = 259, FI_ENOKEY = 266,
        }
    }
}

mod types {
    use std::ffi::{c_char, c_void};

    use laneway_plugin_api::Span;

    type Void = *mut c_void;
    type Ep = *mut fid_ep;

    laneway_verbs::c_structures! {
        struct fi_info {
            next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, _addresses: [usize; 5],
            tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
            domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: *mut fid_nic, _rest: (),
        }
        struct fi_tx_attr { _flags: [u64; 3], msg_order: u64, _comp_order: u64, inject_size: usize, _rest: () }
        struct fi_rx_attr { _flags: [u64; 3], msg_order: u64, _rest: () }
        struct fi_ep_attr { _type: i32, _protocol: [u32; 2], max_msg_size: usize, _rest: () }
        struct fi_domain_attr {
            _domain: Void, name: *mut c_char, threading: i32, _control_progress: i32, data_progress: i32,
            resource_mgmt: i32, _av_type: i32, mr_mode: i32, mr_key_size: usize, _rest: (),
        }
        struct fi_fabric_attr { _names: [Void; 2], prov_name: *mut c_char, _rest: () }
        struct fid_nic { fid: fid, _attributes: [Void; 2], link_attr: *mut fi_link_attr, _rest: () }
        struct fi_link_attr { _before: [usize; 2], speed: usize, _rest: () }

        struct fid { _before: [usize; 2], ops: *mut fi_ops }
        struct fid_fabric { fid: fid, ops: *mut fi_ops_fabric, _rest: () }
        struct fid_domain { fid: fid, ops: *mut fi_ops_domain, mr: *mut fi_ops_mr, _rest: () }
        struct fid_av { fid: fid, ops: *mut fi_ops_av, _rest: () }
        struct fid_cq { fid: fid, ops: *mut fi_ops_cq, _rest: () }
        struct fid_mr { fid: fid, mem_desc: Void, key: u64, _rest: () }
        struct fid_ep {
            fid: fid, ops: *mut fi_ops_ep, cm: *mut fi_ops_cm, msg: *mut fi_ops_msg, rma: *mut fi_ops_rma, _rest: (),
        }

        struct fi_ops {
            _size: usize,
            close: Option<unsafe extern "C" fn(*mut fid) -> i32>,
            bind: Option<unsafe extern "C" fn(*mut fid, *mut fid, u64) -> i32>,
            control: Option<unsafe extern "C" fn(*mut fid, i32, Void) -> i32>,
            _rest: (),
        }
        struct fi_ops_fabric {
            _size: usize,
            domain: Option<unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Void) -> i32>,
            _between: [usize; 3],
            trywait: Option<unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, i32) -> i32>,
            _rest: (),
        }
        struct fi_ops_domain {
            _size: usize,
            av_open: Option<unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Void) -> i32>,
            cq_open: Option<unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Void) -> i32>,
            endpoint: Option<unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut Ep, Void) -> i32>,
            _rest: (),
        }
        struct fi_ops_mr {
            _before: [usize; 3],
            regattr: Option<unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> i32>,
            _rest: (),
        }
        struct fi_ops_av {
            _size: usize,
            insert: Option<unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, Void) -> i32>,
            _between: [usize; 2],
            remove: Option<unsafe extern "C" fn(*mut fid_av, *mut u64, usize, u64) -> i32>,
            _rest: (),
        }
        struct fi_ops_cq {
            _size: usize,
            read: Option<unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize>,
            _readfrom: usize,
            readerr: Option<unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize>,
            _rest: (),
        }
        struct fi_ops_ep {
            _before: [usize; 3],
            setopt: Option<unsafe extern "C" fn(*mut fid, i32, i32, *const c_void, usize) -> i32>,
            _rest: (),
        }
        struct fi_ops_cm {
            _before: [usize; 2],
            getname: Option<unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> i32>,
            _rest: (),
        }
        struct fi_ops_msg {
            _size: usize,
            recv: Option<unsafe extern "C" fn(Ep, *mut u8, usize, Void, u64, Void) -> isize>,
            _receives: [usize; 2],
            send: Option<unsafe extern "C" fn(Ep, *const u8, usize, Void, u64, Void) -> isize>,
            _sends: [usize; 2],
            inject: Option<unsafe extern "C" fn(Ep, *const u8, usize, u64) -> isize>,
            _rest: (),
        }
        struct fi_ops_rma {
            _before: [usize; 3],
            readmsg: Option<unsafe extern "C" fn(Ep, *const fi_msg_rma, u64) -> isize>,
            _between: [usize; 2],
            writemsg: Option<unsafe extern "C" fn(Ep, *const fi_msg_rma, u64) -> isize>,
            _rest: (),
        }

        struct fi_context2 { internal: [Void; 8] }
        struct fi_av_attr { _all: [u64; 6] }
        struct fi_cq_attr { size: usize, flags: u64, format: i32, wait_obj: i32, _waiting: [u64; 2] }
        struct fi_cq_msg_entry { op_context: Void, flags: u64, len: usize }
        struct fi_cq_err_entry { op_context: Void, _between: [u64; 6], err: i32, _spare: [u64; 8], _rest: () }
        struct fi_rma_iov { addr: u64, len: usize, key: u64 }
        struct fi_msg_rma {
            msg_iov: *const Span, desc: *mut Void, iov_count: usize, addr: u64, rma_iov: *const fi_rma_iov,
            rma_iov_count: usize, context: Void, data: u64,
        }
        struct fi_mr_dmabuf { fd: i32, offset: u64, len: usize, base_addr: *mut u8 }
        struct fi_mr_attr {
            mr_iov: *const c_void, iov_count: usize, access: u64, offset: u64, requested_key: u64, _between: [usize; 3],
            iface: i32, device: u64, _spare: [u64; 8], _rest: (),
        }
    }
}

laneway_verbs::c_library! {
    Library = "libfabric.so.1" {
        fn fi_version() -> u32;
        fn fi_getinfo(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> i32;
        fn fi_dupinfo(*const fi_info) -> *mut fi_info;
        fn fi_freeinfo(*mut fi_info);
        fn fi_fabric(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> i32;
        fn fi_strerror(i32) -> *const c_char;
    }
    optional {}
}

/// The interface that brought dma-bufs, and the newest that is asked for.
pub const DMABUF_VERSION: u32 = 1 << 16 | 20;

impl Library {
    /// The version of the interface in use.
    pub fn version(&self) -> u32 {
        // SAFETY: it takes nothing.
        unsafe { (self.fi_version)() }.min(DMABUF_VERSION)
    }

    /// The words for an error's number.
    pub fn describe(&self, number: i32) -> String {
        // SAFETY: it answers any number with a string.
        unsafe { CStr::from_ptr((self.fi_strerror)(number)) }.to_string_lossy().into_owned()
    }
}
