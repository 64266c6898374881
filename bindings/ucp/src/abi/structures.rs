//! Structures and callbacks.

use std::ffi::c_int;
use std::mem::offset_of;

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::{Masked, Memory, Opaque, Place, Status, Text};

pub type Name = [u8; 32];

pub type RequestHook = extern "C" fn(request: Opaque);
pub type ErrorCallback = extern "C" fn(argument: Opaque, endpoint: Opaque, Status);
pub type SendCallback = extern "C" fn(request: Opaque, Status, user_data: Opaque);
pub type TagCallback = extern "C" fn(request: Opaque, Status, info: *mut TagInfo, user_data: Opaque);
pub type LengthCallback = extern "C" fn(request: Opaque, Status, length: usize, user_data: Opaque);
pub type ActiveCallback =
    extern "C" fn(Opaque, header: *const u8, usize, data: *const u8, usize, *const ActiveInfo) -> Status;
pub type OldActiveCallback = extern "C" fn(Opaque, data: *const u8, usize, reply_to: Opaque, flags: u32) -> Status;

structures! {
    LibraryAttributes = "ucp_lib_attr_t" by field_mask: u64 {
        max_thread_level: u32 = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL @ 0,
    }

    ContextParams = "ucp_params_t" by field_mask: u64 {
        features: u64 = UCP_PARAM_FIELD_FEATURES @ 0,
        request_size: usize = UCP_PARAM_FIELD_REQUEST_SIZE @ 1,
        request_init: Option<RequestHook> = UCP_PARAM_FIELD_REQUEST_INIT @ 2,
        request_cleanup: Option<RequestHook> = UCP_PARAM_FIELD_REQUEST_CLEANUP @ 3,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_EPS @ 6,
        estimated_num_ppn: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_PPN @ 7,
        name: Text = UCP_PARAM_FIELD_NAME @ 8,
        node_local_id: usize,
    }
    ContextAttributes = "ucp_context_attr_t" by field_mask: u64 {
        request_size: usize = UCP_ATTR_FIELD_REQUEST_SIZE @ 0,
        thread_mode: u32 = UCP_ATTR_FIELD_THREAD_MODE @ 1,
        memory_types: u64 = UCP_ATTR_FIELD_MEMORY_TYPES @ 2,
        name: Name = UCP_ATTR_FIELD_NAME @ 3,
        device_counter_size: usize = UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE @ 4,
    }

    WorkerParams = "ucp_worker_params_t" by field_mask: u64 {
        thread_mode: u32 = UCP_WORKER_PARAM_FIELD_THREAD_MODE @ 0,
        cpu_mask: [u64; 16],
        events: u32 = UCP_WORKER_PARAM_FIELD_EVENTS @ 2,
        user_data: Opaque = UCP_WORKER_PARAM_FIELD_USER_DATA @ 3,
        event_fd: c_int = UCP_WORKER_PARAM_FIELD_EVENT_FD @ 4,
        flags: u64,
        name: Text = UCP_WORKER_PARAM_FIELD_NAME @ 6,
        am_alignment: usize = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT @ 7,
        client_id: u64 = UCP_WORKER_PARAM_FIELD_CLIENT_ID @ 8,
    }
    WorkerAttributes = "ucp_worker_attr_t" by field_mask: u64 {
        thread_mode: u32 = UCP_WORKER_ATTR_FIELD_THREAD_MODE @ 0,
        address_flags: u32,
        address: Opaque = UCP_WORKER_ATTR_FIELD_ADDRESS @ 1,
        address_length: usize = UCP_WORKER_ATTR_FIELD_ADDRESS @ 1,
        max_am_header: usize = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER @ 3,
        name: Name = UCP_WORKER_ATTR_FIELD_NAME @ 4,
        max_debug_string: usize = UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING @ 5,
    }
    AddressAttributes = "ucp_worker_address_attr_t" by field_mask: u64 {
        worker_uid: u64 = UCP_WORKER_ADDRESS_ATTR_FIELD_UID @ 0,
    }

    SocketAddress = "ucs_sock_addr_t" {
        addr: *const sockaddr,
        addrlen: socklen_t,
    }
    ErrorHandler = "ucp_err_handler_t" {
        cb: Option<ErrorCallback>,
        arg: Opaque,
    }
    EndpointParams = "ucp_ep_params_t" by field_mask: u64 {
        address: Opaque = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS @ 0,
        err_mode: u32 = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE @ 1,
        err_handler: ErrorHandler = UCP_EP_PARAM_FIELD_ERR_HANDLER @ 2,
        user_data: Opaque = UCP_EP_PARAM_FIELD_USER_DATA @ 3,
        flags: u32 = UCP_EP_PARAM_FIELD_FLAGS @ 5,
        sockaddr: SocketAddress = UCP_EP_PARAM_FIELD_SOCK_ADDR @ 4,
        conn_request: Opaque = UCP_EP_PARAM_FIELD_CONN_REQUEST @ 6,
        name: Text = UCP_EP_PARAM_FIELD_NAME @ 7,
        local_sockaddr: SocketAddress = UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR @ 8,
    }
    Transport = "ucp_transport_entry_t" {
        transport_name: Text,
        device_name: Text,
    }
    Transports = "ucp_transports_t" {
        entries: Opaque,
        num_entries: u32,
        entry_size: usize,
    }
    EndpointAttributes = "ucp_ep_attr_t" by field_mask: u64 {
        name: Name = UCP_EP_ATTR_FIELD_NAME @ 0,
        local_sockaddr: sockaddr_storage = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR @ 1,
        remote_sockaddr: sockaddr_storage = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR @ 2,
        transports: Transports = UCP_EP_ATTR_FIELD_TRANSPORTS @ 3,
        user_data: Opaque = UCP_EP_ATTR_FIELD_USER_DATA @ 4,
    }
    EstimateParams = "ucp_ep_evaluate_perf_param_t" by field_mask: u64 {
        message_size: usize = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE @ 0,
    }
    Estimate = "ucp_ep_evaluate_perf_attr_t" by field_mask: u64 {
        estimated_time: f64 = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME @ 0,
    }
    ReadableStream = "ucp_stream_poll_ep_t" {
        ep: Opaque,
        user_data: Opaque,
        flags: u32,
        reserved: [u8; 16],
    }

    ConnectionHandler = "ucp_listener_conn_handler_t" {
        cb: Option<extern "C" fn(connection: Opaque, argument: Opaque)>,
        arg: Opaque,
    }
    ListenerParams = "ucp_listener_params_t" by field_mask: u64 {
        sockaddr: SocketAddress = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR @ 0,
        accept_handler: ConnectionHandler = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER @ 1,
        conn_handler: ConnectionHandler = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER @ 2,
    }
    ListenerAttributes = "ucp_listener_attr_t" by field_mask: u64 {
        sockaddr: sockaddr_storage = UCP_LISTENER_ATTR_FIELD_SOCKADDR @ 0,
    }
    ConnectionRequestAttributes = "ucp_conn_request_attr_t" by field_mask: u64 {
        client_address: sockaddr_storage = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR @ 0,
        client_id: u64 = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID @ 1,
    }

    Params = "ucp_request_param_t" by op_attr_mask: u32 {
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS @ 4,
        request: Opaque = UCP_OP_ATTR_FIELD_REQUEST @ 0,
        cb: Opaque = UCP_OP_ATTR_FIELD_CALLBACK @ 1,
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE @ 3,
        user_data: Opaque = UCP_OP_ATTR_FIELD_USER_DATA @ 2,
        reply_buffer: Opaque = UCP_OP_ATTR_FIELD_REPLY_BUFFER @ 5,
        memory_type: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE @ 6,
        recv_info: Opaque = UCP_OP_ATTR_FIELD_RECV_INFO @ 7,
        memh: Opaque = UCP_OP_ATTR_FIELD_MEMH @ 8,
        remote_datatype: u64 = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE @ 9,
        remote: Opaque = UCP_OP_ATTR_FIELD_REMOTE @ 10,
        remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT @ 11,
    }
    RequestAttributes = "ucp_request_attr_t" by field_mask: u64 {
        debug_string: Opaque = UCP_REQUEST_ATTR_FIELD_INFO_STRING @ 0,
        debug_string_size: usize = UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE @ 1,
        status: Status = UCP_REQUEST_ATTR_FIELD_STATUS @ 2,
        mem_type: u32 = UCP_REQUEST_ATTR_FIELD_MEM_TYPE @ 3,
    }
    TagInfo = "ucp_tag_recv_info_t" {
        sender_tag: u64,
        length: usize,
    }

    Piece = "ucp_dt_iov_t" {
        buffer: Memory,
        length: usize,
    }
    LocalSgl = "ucp_dt_local_sgl_t" by field_mask: u64 {
        buffers: Opaque = UCP_DT_LOCAL_SGL_FIELD_BUFFERS @ 0,
        lengths: Opaque = UCP_DT_LOCAL_SGL_FIELD_LENGTHS @ 1,
        memhs: Opaque = UCP_DT_LOCAL_SGL_FIELD_MEMHS @ 2,
        counts: Opaque = UCP_DT_LOCAL_SGL_FIELD_COUNTS @ 3,
        strides: Opaque = UCP_DT_LOCAL_SGL_FIELD_STRIDES @ 4,
    }
    RemoteSgl = "ucp_dt_remote_sgl_t" by field_mask: u64 {
        remote_addrs: Opaque = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS @ 0,
        lengths: Opaque = UCP_DT_REMOTE_SGL_FIELD_LENGTHS @ 1,
        rkeys: Opaque = UCP_DT_REMOTE_SGL_FIELD_RKEYS @ 2,
    }
    Codec = "ucp_generic_dt_ops_t" {
        start_pack: Option<extern "C" fn(context: Opaque, Memory, count: usize) -> Opaque>,
        start_unpack: Option<extern "C" fn(context: Opaque, Memory, count: usize) -> Opaque>,
        packed_size: Option<extern "C" fn(state: Opaque) -> usize>,
        pack: Option<extern "C" fn(state: Opaque, offset: usize, into: *mut u8, room: usize) -> usize>,
        unpack: Option<extern "C" fn(state: Opaque, offset: usize, from: *const u8, length: usize) -> Status>,
        finish: Option<extern "C" fn(state: Opaque)>,
    }
    DatatypeAttributes = "ucp_datatype_attr_t" by field_mask: u64 {
        packed_size: usize = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE @ 0,
        buffer: Memory = UCP_DATATYPE_ATTR_FIELD_BUFFER @ 1,
        count: usize = UCP_DATATYPE_ATTR_FIELD_COUNT @ 2,
    }

    HandlerParams = "ucp_am_handler_param_t" by field_mask: u64 {
        id: u32 = UCP_AM_HANDLER_PARAM_FIELD_ID @ 0,
        flags: u32 = UCP_AM_HANDLER_PARAM_FIELD_FLAGS @ 1,
        cb: Option<ActiveCallback> = UCP_AM_HANDLER_PARAM_FIELD_CB @ 2,
        arg: Opaque = UCP_AM_HANDLER_PARAM_FIELD_ARG @ 3,
    }
    ActiveInfo = "ucp_am_recv_param_t" {
        recv_attr: u64,
        reply_ep: Opaque,
    }

    MapParams = "ucp_mem_map_params_t" by field_mask: u64 {
        address: Memory = UCP_MEM_MAP_PARAM_FIELD_ADDRESS @ 0,
        length: usize = UCP_MEM_MAP_PARAM_FIELD_LENGTH @ 1,
        flags: u32 = UCP_MEM_MAP_PARAM_FIELD_FLAGS @ 2,
        prot: u32 = UCP_MEM_MAP_PARAM_FIELD_PROT @ 3,
        memory_type: u32 = UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE @ 4,
        exported_memh_buffer: Opaque = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER @ 5,
    }
    MemoryAttributes = "ucp_mem_attr_t" by field_mask: u64 {
        address: Memory = UCP_MEM_ATTR_FIELD_ADDRESS @ 0,
        length: usize = UCP_MEM_ATTR_FIELD_LENGTH @ 1,
        mem_type: u32 = UCP_MEM_ATTR_FIELD_MEM_TYPE @ 2,
    }
    AdviceParams = "ucp_mem_advise_params_t" by field_mask: u64 {
        address: Memory = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS @ 0,
        length: usize = UCP_MEM_ADVISE_PARAM_FIELD_LENGTH @ 1,
        advice: u32,
    }
    PackParams = "ucp_memh_pack_params_t" by field_mask: u64 {
        flags: u64 = UCP_MEMH_PACK_PARAM_FIELD_FLAGS @ 0,
    }
}
