//! The facts of UCC's binary interface. Names are those of the headers.

#[macro_use]
#[path = "from_ucp/tables.rs"]
mod tables;
#[allow(dead_code, reason = "libucp has more kinds of pointer")]
#[path = "from_ucp/pointers.rs"]
mod pointers;

use std::mem::offset_of;
use std::ptr::{null_mut, without_provenance_mut};

pub use pointers::{Masked, Opaque, Place, Text};

pub type Status = i32;

constants! {
    Status {
        UCC_OK = 0,
        UCC_INPROGRESS = 1,
        UCC_OPERATION_INITIALIZED = 2,
        UCC_ERR_NOT_SUPPORTED = -1,
        UCC_ERR_INVALID_PARAM = -3,
        UCC_ERR_NO_MEMORY = -4,
        UCC_ERR_NO_RESOURCE = -5,
        UCC_ERR_NO_MESSAGE = -6,
    }
    u32 {
        UCC_THREAD_MULTIPLE = 2,
        UCC_MEMORY_TYPE_HOST = 0,
        UCC_MEMORY_TYPE_UNKNOWN = 5,
        UCC_EP_MAP_FULL = 1,
        UCC_EP_MAP_CB = 4,
        UCC_COLL_TYPE_ALLGATHER = 1 << 0,
        UCC_COLL_TYPE_ALLGATHERV = 1 << 1,
        UCC_COLL_TYPE_ALLREDUCE = 1 << 2,
        UCC_COLL_TYPE_ALLTOALL = 1 << 3,
        UCC_COLL_TYPE_BARRIER = 1 << 5,
        UCC_COLL_TYPE_BCAST = 1 << 6,
        UCC_COLL_TYPE_GATHER = 1 << 9,
        UCC_COLL_TYPE_REDUCE = 1 << 11,
        UCC_COLL_TYPE_REDUCE_SCATTER = 1 << 12,
        UCC_COLL_TYPE_REDUCE_SCATTERV = 1 << 13,
        UCC_COLL_TYPE_SCATTER = 1 << 14,
        UCC_OP_SUM = 0,
        UCC_OP_PROD = 1,
        UCC_OP_MAX = 2,
        UCC_OP_MIN = 3,
        UCC_OP_LAND = 4,
        UCC_OP_LOR = 5,
        UCC_OP_LXOR = 6,
        UCC_OP_BAND = 7,
        UCC_OP_BOR = 8,
        UCC_OP_BXOR = 9,
    }
    u64 {
        UCC_COLL_ARGS_FLAG_IN_PLACE = 1 << 0,
        UCC_COLL_ARGS_FLAG_COUNT_64BIT = 1 << 2,
        UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 1 << 3,
        UCC_DT_INT8 = 0 << 3,
        UCC_DT_INT16 = 1 << 3,
        UCC_DT_INT32 = 2 << 3,
        UCC_DT_INT64 = 3 << 3,
        UCC_DT_INT128 = 4 << 3,
        UCC_DT_UINT8 = 5 << 3,
        UCC_DT_UINT16 = 6 << 3,
        UCC_DT_UINT32 = 7 << 3,
        UCC_DT_UINT64 = 8 << 3,
        UCC_DT_UINT128 = 9 << 3,
        UCC_DT_FLOAT16 = 10 << 3,
        UCC_DT_FLOAT32 = 11 << 3,
        UCC_DT_FLOAT64 = 12 << 3,
        UCC_DT_BFLOAT16 = 13 << 3,
        UCC_DT_FLOAT128 = 14 << 3,
        UCC_DT_FLOAT32_COMPLEX = 15 << 3,
        UCC_DT_FLOAT64_COMPLEX = 16 << 3,
        UCC_DT_FLOAT128_COMPLEX = 17 << 3,
    }
}

pub type Allgather = extern "C" fn(*const u8, into: *mut u8, each: usize, info: Opaque, request: *mut Opaque) -> Status;
pub type RankCallback = extern "C" fn(rank: u64, argument: Opaque) -> u64;

structures! {
    LibraryParams = "ucc_lib_params_t" by mask: u64 {
        thread_mode: u32 = UCC_LIB_PARAM_FIELD_THREAD_MODE @ 0,
        coll_types: u64,
        reduction_types: u64,
        sync_type: u32,
    }

    LibraryAttributes = "ucc_lib_attr_t" by mask: u64 {
        thread_mode: u32 = UCC_LIB_ATTR_FIELD_THREAD_MODE @ 0,
        coll_types: u64 = UCC_LIB_ATTR_FIELD_COLL_TYPES @ 1,
        reduction_types: u64,
        sync_type: u32,
    }

    OutOfBand = "ucc_oob_coll_t" {
        allgather: Option<Allgather>,
        req_test: Option<extern "C" fn(request: Opaque) -> Status>,
        req_free: Option<extern "C" fn(request: Opaque) -> Status>,
        coll_info: Opaque,
        n_oob_eps: u32,
        oob_ep: u32,
    }

    ContextParams = "ucc_context_params_t" by mask: u64 {
        r#type: u32,
        sync_type: u32,
        oob: OutOfBand = UCC_CONTEXT_PARAM_FIELD_OOB @ 2,
        ctx_id: u64,
        mem_params: [u64; 2],
    }

    RankMap = "ucc_ep_map_t" {
        r#type: u32,
        ep_num: u64,
        strided: [u64; 2],
    }

    TeamParams = "ucc_team_params_t" by mask: u64 {
        flags: u64,
        ordering: u32,
        outstanding_colls: u64,
        ep: u64 = UCC_TEAM_PARAM_FIELD_EP @ 2,
        ep_list: Opaque,
        ep_range: u32,
        team_size: u64,
        sync_type: u32,
        oob: OutOfBand,
        p2p_conn: [Opaque; 5],
        mem_params: [u64; 2],
        ep_map: RankMap = UCC_TEAM_PARAM_FIELD_EP_MAP @ 10,
        id: u64 = UCC_TEAM_PARAM_FIELD_ID @ 11,
    }

    Run = "ucc_coll_buffer_info_t" {
        buffer: *mut u8,
        count: u64,
        datatype: u64,
        mem_type: u32,
    }

    Blocks = "ucc_coll_buffer_info_v_t" {
        buffer: *mut u8,
        counts: Opaque,
        displacements: Opaque,
        datatype: u64,
        mem_type: u32,
    }

    Callback = "ucc_coll_callback_t" {
        cb: Option<extern "C" fn(data: Opaque, Status)>,
        data: Opaque,
    }

    Arguments = "ucc_coll_args_t" by mask: u64 {
        coll_type: u32,
        src: Blocks,
        dst: Blocks,
        op: u32,
        flags: u64 = UCC_COLL_ARGS_FIELD_FLAGS @ 0,
        root: u64,
        error_type: u32,
        tag: u16,
        global_work_buffer: Opaque,
        cb: Callback = UCC_COLL_ARGS_FIELD_CB @ 2,
        timeout: f64,
        active_set: [u64; 3] = UCC_COLL_ARGS_FIELD_ACTIVE_SET @ 4,
        src_memh: Opaque,
        dst_memh: Opaque,
    }
}

impl Arguments {
    /// One whose mask names the flags alone.
    pub fn with_flags() -> Arguments {
        // SAFETY: zeros are valid for every field.
        Arguments { mask: 1, ..unsafe { std::mem::zeroed() } }
    }
}

impl Blocks {
    pub const NONE: Blocks =
        Blocks { buffer: null_mut(), counts: null_mut(), displacements: null_mut(), datatype: 0, mem_type: 0 };
}

/// In C they are one union.
impl From<Run> for Blocks {
    fn from(Run { buffer, count, datatype, mem_type }: Run) -> Blocks {
        let [counts, displacements] = [count, datatype].map(|word| without_provenance_mut(word as usize));
        Blocks { buffer, counts, displacements, datatype: mem_type.into(), mem_type: 0 }
    }
}

/// The fields that have no bit. The kind of collective says which are set, and which of the two forms a buffer has.
impl Masked<Arguments> {
    pub fn kind(self) -> Option<u32> {
        self.field(offset_of!(Arguments, coll_type), true).get()
    }

    pub fn operation(self) -> Option<u32> {
        self.field(offset_of!(Arguments, op), true).get()
    }

    pub fn root(self) -> Option<u64> {
        self.field(offset_of!(Arguments, root), true).get()
    }

    pub fn source(self) -> Option<Run> {
        self.field(offset_of!(Arguments, src), true).get()
    }

    pub fn destination(self) -> Option<Run> {
        self.field(offset_of!(Arguments, dst), true).get()
    }

    pub fn destination_blocks(self) -> Option<Blocks> {
        self.field(offset_of!(Arguments, dst), true).get()
    }
}
