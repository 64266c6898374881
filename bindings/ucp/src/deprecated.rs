//! The deprecated calls, on which both MPI libraries still rely. Each is a current call with its parameters filled in.

use std::ffi::c_int;
use std::ptr::{self, null_mut};

use laneway::Message;

use crate::abi::*;
use crate::active::{Callback, Handler, ucp_am_send_nbx};
use crate::datatype::{self, BYTES};
use crate::endpoint::{Endpoint, ucp_ep_close_nbx, ucp_ep_flush_nbx, ucp_worker_flush_nbx};
use crate::memory::{Mapped, RemoteKey, ucp_memh_buffer_release};
use crate::remote::{ucp_atomic_op_nbx, ucp_get_nbx, ucp_put_nbx};
use crate::request::{Request, ucp_request_check_status, ucp_tag_recv_request_test};
use crate::status::{StatusPointer, given, invalid, status};
use crate::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use crate::tagged::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx};
use crate::worker::Worker;

type Peer<'a> = Option<&'a Endpoint>;
type Own = Option<&'static Worker>;
type Key<'a> = Option<&'a RemoteKey>;

/// Parameters that name every field up to the reply buffer. A null pointer in one counts as none.
const DEFAULTS: Params = Params {
    op_attr_mask: (1 << 6) - 1,
    flags: 0,
    request: null_mut(),
    cb: null_mut(),
    datatype: BYTES,
    user_data: null_mut(),
    reply_buffer: null_mut(),
    memory_type: 0,
    recv_info: null_mut(),
    memh: null_mut(),
    remote_datatype: 0,
    remote: null_mut(),
    remote_count: 0,
};

/// The mask of a call that always returns a request.
const WITH_REQUEST: u32 = DEFAULTS.op_attr_mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;

/// Parameters that differ from the defaults in these fields, and last until the end of the statement.
macro_rules! params {
    ($($field:ident $(: $value:expr)?),*) => {
        masked(&Params { $($field $(: $value)?,)* ..DEFAULTS })
    };
}

#[inline(always)]
fn masked(params: &Params) -> Masked<Params> {
    // SAFETY: each use is an argument of one call, which the structure outlives, and its pointers are the client's.
    unsafe { Masked::new(params) }
}

/// Lets an operation go on unobserved.
#[inline(always)]
fn detach(answer: StatusPointer) -> Status {
    Request::of(answer).inspect(|request| request.let_go(false));
    answer.status()
}

/// Makes progress until an operation has ended.
fn block(worker: Own, answer: StatusPointer) -> Status {
    let Some((worker, request)) = worker.zip(Request::of(answer)) else { return answer.status() };
    while request.status() == UCS_INPROGRESS {
        worker.progress();
    }
    let status = request.status();
    request.let_go(false);
    status
}

fn worker_of(endpoint: Peer) -> Own {
    endpoint.map(|endpoint| endpoint.worker)
}

/// Exports functions whose bodies are one expression.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            $body
        }
    )*};
}

export! {
    fn ucp_request_is_completed(request: StatusPointer) -> c_int = (ucp_request_check_status(request) != UCS_INPROGRESS).into();
    fn ucp_request_test(request: StatusPointer, info: Place<TagInfo>) -> Status = ucp_tag_recv_request_test(request, info);
    // Unlike freeing, this leaves an operation under way its callback.
    fn ucp_request_release(request: StatusPointer) = Request::of(request).map_or((), |request| request.let_go(true));

    fn ucp_worker_get_address(worker: Own, address: Place<Opaque>, length: Place<usize>) -> Status =
        status(|| given(worker, "worker")?.lend_address(address, length));
    fn ucp_rkey_pack(_context: Opaque, mapped: Option<&Mapped>, buffer: Place<Opaque>, length: Place<usize>) -> Status =
        status(|| given(mapped, "memory handle")?.lend_key(buffer, length));
    fn ucp_rkey_buffer_release(buffer: Opaque) = ucp_memh_buffer_release(buffer, null_mut());

    fn ucp_disconnect_nb(endpoint: *const Endpoint) -> StatusPointer = ucp_ep_close_nbx(endpoint, params!());
    fn ucp_ep_close_nb(endpoint: *const Endpoint, mode: u32) -> StatusPointer =
        ucp_ep_close_nbx(endpoint, params!(flags: if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 }));
    fn ucp_ep_flush_nb(to: Peer, _flags: u32, cb: Opaque) -> StatusPointer = ucp_ep_flush_nbx(to, params!(cb));
    fn ucp_ep_flush(to: Peer) -> Status = block(worker_of(to), ucp_ep_flush_nbx(to, params!()));
    fn ucp_worker_flush_nb(worker: Own, _flags: u32, cb: Opaque) -> StatusPointer = ucp_worker_flush_nbx(worker, params!(cb));
    fn ucp_worker_flush(worker: Own) -> Status = block(worker, ucp_worker_flush_nbx(worker, params!()));

    fn ucp_tag_send_nb(to: Peer, memory: Memory, count: usize, datatype: u64, tag: u64, cb: Opaque) -> StatusPointer =
        ucp_tag_send_nbx(to, memory, count, tag, params!(datatype, cb));
    fn ucp_tag_send_nbr(to: Peer, memory: Memory, count: usize, datatype: u64, tag: u64, request: Opaque) -> Status =
        ucp_tag_send_nbx(to, memory, count, tag, params!(datatype, request)).status();
    fn ucp_tag_send_sync_nb(to: Peer, memory: Memory, count: usize, datatype: u64, tag: u64, cb: Opaque) -> StatusPointer =
        ucp_tag_send_sync_nbx(to, memory, count, tag, params!(datatype, cb));
    fn ucp_tag_recv_nb(worker: Own, memory: Memory, count: usize, datatype: u64, tag: u64, mask: u64, cb: Opaque) -> StatusPointer =
        ucp_tag_recv_nbx(worker, memory, count, tag, mask, params!(op_attr_mask: WITH_REQUEST, datatype, cb));
    fn ucp_tag_recv_nbr(worker: Own, memory: Memory, count: usize, datatype: u64, tag: u64, mask: u64, request: Opaque) -> Status =
        ucp_tag_recv_nbx(worker, memory, count, tag, mask, params!(op_attr_mask: WITH_REQUEST, datatype, request))
            .status()
            .min(UCS_OK);
    fn ucp_tag_msg_recv_nb(worker: Own, memory: Memory, count: usize, datatype: u64, message: *mut Message<'static>, cb: Opaque) -> StatusPointer =
        ucp_tag_msg_recv_nbx(worker, memory, count, message, params!(op_attr_mask: WITH_REQUEST, datatype, cb));

    fn ucp_stream_send_nb(to: Peer, memory: Memory, count: usize, datatype: u64, cb: Opaque, _flags: u32) -> StatusPointer =
        ucp_stream_send_nbx(to, memory, count, params!(datatype, cb));
    fn ucp_stream_recv_nb(from: Peer, memory: Memory, count: usize, datatype: u64, cb: Opaque, length: Place<usize>, flags: u32) -> StatusPointer =
        ucp_stream_recv_nbx(from, memory, count, length, params!(datatype, cb, flags));

    fn ucp_am_send_nb(to: Peer, id: u16, memory: Memory, count: usize, datatype: u64, cb: Opaque, flags: u32) -> StatusPointer =
        ucp_am_send_nbx(to, id.into(), ptr::null(), 0, memory, count, params!(datatype, cb, flags));

    fn ucp_put_nb(to: Peer, memory: Memory, length: usize, address: u64, key: Key, cb: Opaque) -> StatusPointer =
        ucp_put_nbx(to, memory, length, address, key, params!(cb));
    fn ucp_put_nbi(to: Peer, memory: Memory, length: usize, address: u64, key: Key) -> Status =
        detach(ucp_put_nbx(to, memory, length, address, key, params!()));
    fn ucp_put(to: Peer, memory: Memory, length: usize, address: u64, key: Key) -> Status =
        block(worker_of(to), ucp_put_nbx(to, memory, length, address, key, params!()));
    fn ucp_get_nb(from: Peer, memory: Memory, length: usize, address: u64, key: Key, cb: Opaque) -> StatusPointer =
        ucp_get_nbx(from, memory, length, address, key, params!(cb));
    fn ucp_get_nbi(from: Peer, memory: Memory, length: usize, address: u64, key: Key) -> Status =
        detach(ucp_get_nbx(from, memory, length, address, key, params!()));
    fn ucp_get(from: Peer, memory: Memory, length: usize, address: u64, key: Key) -> Status =
        block(worker_of(from), ucp_get_nbx(from, memory, length, address, key, params!()));

    fn ucp_atomic_add32(to: Peer, value: u32, address: u64, key: Key) -> Status =
        ucp_atomic_post(to, UCP_ATOMIC_POST_OP_ADD, value.into(), 4, address, key);
    fn ucp_atomic_add64(to: Peer, value: u64, address: u64, key: Key) -> Status =
        ucp_atomic_post(to, UCP_ATOMIC_POST_OP_ADD, value, 8, address, key);
    fn ucp_atomic_fadd32(to: Peer, value: u32, address: u64, key: Key, old: Place<u32>) -> Status =
        fetch(to, UCP_ATOMIC_OP_ADD, [value, 0], address, key, old);
    fn ucp_atomic_fadd64(to: Peer, value: u64, address: u64, key: Key, old: Place<u64>) -> Status =
        fetch(to, UCP_ATOMIC_OP_ADD, [value, 0], address, key, old);
    fn ucp_atomic_swap32(to: Peer, value: u32, address: u64, key: Key, old: Place<u32>) -> Status =
        fetch(to, UCP_ATOMIC_OP_SWAP, [value, 0], address, key, old);
    fn ucp_atomic_swap64(to: Peer, value: u64, address: u64, key: Key, old: Place<u64>) -> Status =
        fetch(to, UCP_ATOMIC_OP_SWAP, [value, 0], address, key, old);
    fn ucp_atomic_cswap32(to: Peer, expected: u32, new: u32, address: u64, key: Key, old: Place<u32>) -> Status =
        fetch(to, UCP_ATOMIC_OP_CSWAP, [expected, new], address, key, old);
    fn ucp_atomic_cswap64(to: Peer, expected: u64, new: u64, address: u64, key: Key, old: Place<u64>) -> Status =
        fetch(to, UCP_ATOMIC_OP_CSWAP, [expected, new], address, key, old);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_destroy(endpoint: *const Endpoint) {
    // SAFETY: the endpoint lives until it is closed, which is after this.
    let worker = worker_of(unsafe { endpoint.as_ref() });
    block(worker, ucp_disconnect_nb(endpoint));
}

/// The handler is always given whole messages.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: Own,
    id: u16,
    callback: Option<OldActiveCallback>,
    argument: Opaque,
    flags: u32,
) -> Status {
    let keeps_data = flags & UCP_AM_FLAG_PERSISTENT_DATA != 0;
    let handler = callback.map(|callback| Handler { callback: Callback::Old(callback), argument, keeps_data });
    status(|| given(worker, "worker")?.set_handler(id.into(), handler))
}

/// Starts an atomic whose operand is the low `size` bytes of `value`.
fn atomic(to: Peer, operation: u32, value: u64, size: usize, address: u64, key: Key, params: Params) -> StatusPointer {
    let (mut narrow, mut wide) = (value as u32, value);
    let operand = if size == 4 { (&raw mut narrow).cast() } else { (&raw mut wide).cast() };
    let params = Params { datatype: datatype::of_size(size), ..params };
    ucp_atomic_op_nbx(to, operation, operand, 1, address, key, masked(&params))
}

/// Waits for a fetching atomic. The second word is what the reply buffer starts with.
fn fetch<W: Copy + Into<u64>>(
    to: Peer,
    operation: u32,
    words: [W; 2],
    address: u64,
    key: Key,
    old: Place<W>,
) -> Status {
    let [operand, mut reply] = words;
    let params = Params { reply_buffer: (&raw mut reply).cast(), ..DEFAULTS };
    let status = block(worker_of(to), atomic(to, operation, operand.into(), size_of::<W>(), address, key, params));
    old.set(reply);
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(to: Peer, operation: u32, value: u64, size: usize, address: u64, key: Key) -> Status {
    let operation = match operation {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        unknown => return invalid(format_args!("there is no atomic operation {unknown} to post")).0,
    };
    detach(atomic(to, operation, value, size, address, key, DEFAULTS)).min(UCS_OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_fetch_nb(
    to: Peer,
    operation: u32,
    value: u64,
    reply_buffer: Opaque,
    size: usize,
    address: u64,
    key: Key,
    cb: Opaque,
) -> StatusPointer {
    let operation = match operation {
        UCP_ATOMIC_FETCH_OP_FADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_FETCH_OP_SWAP => UCP_ATOMIC_OP_SWAP,
        UCP_ATOMIC_FETCH_OP_CSWAP => UCP_ATOMIC_OP_CSWAP,
        UCP_ATOMIC_FETCH_OP_FAND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_FETCH_OP_FOR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_FETCH_OP_FXOR => UCP_ATOMIC_OP_XOR,
        unknown => {
            return StatusPointer::of(invalid(format_args!("there is no atomic operation {unknown} that fetches")).0);
        }
    };
    atomic(to, operation, value, size, address, key, Params { reply_buffer, cb, ..DEFAULTS })
}
