//! Statuses, flags and enumerations.

/// How a call went. It is a single byte.
pub type Status = i8;

constants! {
    Status {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_NO_RESOURCE = -2,
        UCS_ERR_IO_ERROR = -3,
        UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_PARAM = -5,
        UCS_ERR_UNREACHABLE = -6,
        UCS_ERR_INVALID_ADDR = -7,
        UCS_ERR_MESSAGE_TRUNCATED = -9,
        UCS_ERR_NO_DEVICE = -14,
        UCS_ERR_BUSY = -15,
        UCS_ERR_CANCELED = -16,
        UCS_ERR_TIMED_OUT = -20,
        UCS_ERR_UNSUPPORTED = -22,
        UCS_ERR_REJECTED = -23,
        UCS_ERR_NOT_CONNECTED = -24,
        UCS_ERR_CONNECTION_RESET = -25,
        UCS_ERR_LAST = -100,
    }
    u32 {
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_MULTI = 2,

        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_CUDA = 1,
        UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
        UCS_MEMORY_TYPE_ROCM = 3,
        UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
        UCS_MEMORY_TYPE_ZE_DEVICE = 7,
        UCS_MEMORY_TYPE_UNKNOWN = 10,

        UCS_CONFIG_PRINT_CONFIG = 1,
        UCS_CONFIG_PRINT_HEADER = 1 << 1,

        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,

        UCP_WAKEUP_EDGE = 1 << 16,

        UCP_ERR_HANDLING_MODE_FAILOVER = 2,
        UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
        UCP_EP_CLOSE_FLAG_FORCE = 1,
        UCP_EP_CLOSE_MODE_FORCE = 0,

        UCP_STREAM_RECV_FLAG_WAITALL = 1,

        UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
        UCP_AM_SEND_FLAG_REPLY = 1,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        UCP_CB_PARAM_FLAG_DATA = 1,

        UCP_MEM_MAP_NONBLOCK = 1 << 0,
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_LOCK = 1 << 4,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,

        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
        UCP_ATOMIC_FETCH_OP_FADD = 0,
        UCP_ATOMIC_FETCH_OP_SWAP = 1,
        UCP_ATOMIC_FETCH_OP_CSWAP = 2,
        UCP_ATOMIC_FETCH_OP_FAND = 3,
        UCP_ATOMIC_FETCH_OP_FOR = 4,
        UCP_ATOMIC_FETCH_OP_FXOR = 5,
    }
    u64 {
        UCP_FEATURE_AMO32 = 1 << 2,
        UCP_FEATURE_AMO64 = 1 << 3,

        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_SGL = 4,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,

        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,

        UCP_MEMH_PACK_FLAG_EXPORT = 1,
    }
}
