//! Put, get and atomics.

use laneway::raw::Untyped;
use laneway::{AtomicOp, Raw, Word};

use crate::abi::*;
use crate::call::{Call, Data, Started};
use crate::datatype;
use crate::endpoint::Endpoint;
use crate::memory::RemoteKey;
use crate::request::{Completion, Kind};
use crate::sgl;
use crate::status::{Failure, Result, StatusPointer, answer, given, invalid};
use crate::worker::Worker;

/// Whether a put or a get has a datatype for its remote side, which only a scatter-gather list can be.
#[inline(always)]
fn is_list(params: Masked<Params>) -> bool {
    params.remote_datatype().exists() || params.remote().exists() || params.remote_count().exists()
}

/// A word of the client's, which may be on a device.
#[derive(Clone, Copy)]
struct Operand<W> {
    place: Place<W>,
    on_device: Option<Raw>,
}

impl<W: Word + Copy + Default> Operand<W> {
    /// # Safety
    /// `address` must be null, or hold the word for as long as the result is used.
    #[inline(always)]
    unsafe fn new(endpoint: &Endpoint, call: Call, address: Opaque) -> Operand<W> {
        let is_on_device = call.may_be_on_device()
            && !address.is_null()
            && !endpoint.worker.context.inner.class_of(address.cast()).is_host();
        // SAFETY: the caller vouches for it.
        let place = unsafe { Place::new(address) };
        Operand { place, on_device: is_on_device.then(|| call.raw(Memory(address.cast()), size_of::<W>())) }
    }

    #[inline(always)]
    fn read(self, worker: &Worker, name: &str) -> Result<W> {
        let Some(on_device) = self.on_device else { return given(self.place.get(), name) };
        let mut word = W::default();
        // SAFETY: the word outlives the wait.
        let on_host = unsafe { Raw::host((&raw mut word).cast(), size_of::<W>()) };
        worker.inner.copy(on_device, on_host).wait_quietly().map_err(|failed| failed.error)?;
        Ok(word)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_put_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    params: Masked<Params>,
) -> StatusPointer {
    access::<true>(endpoint, memory, count, address, key, params)
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_get_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    params: Masked<Params>,
) -> StatusPointer {
    access::<false>(endpoint, memory, count, address, key, params)
}

#[inline(always)]
fn start<const IS_PUT: bool>(endpoint: &Endpoint, key: &RemoteKey, address: u64, buffer: Untyped) -> Started<Untyped> {
    let (inner, offset) = (endpoint.for_remote_access(), key.offset_of(address));
    if IS_PUT { inner.put(&key.region, offset, buffer) } else { inner.get(&key.region, offset, buffer) }
}

/// One run of host memory with no handle, on a worker that needs no lock, stays in registers.
#[inline(always)]
fn access<const IS_PUT: bool>(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    params: Masked<Params>,
) -> StatusPointer {
    let params = params.or_blank();
    if let (Some(endpoint), Some(key), 1..) = (endpoint, key, count)
        && let call = endpoint.call(params, Kind::Access)
        && !(is_list(params) || params.memh().exists() || call.is_forced())
        && let Some((first, length)) = call.plain(Data { memory, count, is_sink: !IS_PUT })
    {
        // SAFETY: the client leaves an operation's memory alone until that has ended.
        let buffer = unsafe { Untyped::host(first, length) };
        return call.conclude(start::<IS_PUT>(endpoint, key, address, buffer));
    }
    access_any::<IS_PUT>(endpoint, memory, count, address, key, params)
}

#[inline(never)]
extern "C" fn access_any<const IS_PUT: bool>(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let (_entered, call) = (endpoint.worker.enter_to_access(), endpoint.call(params, Kind::Access));
        // Clients put nothing to any address, with any key.
        if count == 0 {
            return Ok(call.succeed());
        }
        if is_list(params) {
            // SAFETY: with a remote datatype, the client passes descriptors of `count` elements.
            return unsafe { sgl::post(endpoint, call, (memory, count), params, IS_PUT) };
        }
        let key = given(key, "remote key")?;
        match (call.is_forced(), IS_PUT) {
            (true, true) => call.send_now(memory, count, |data| {
                endpoint.for_remote_access().put(&key.region, key.offset_of(address), data)
            }),
            (true, false) => Err(Failure(UCS_ERR_NO_RESOURCE)),
            (false, _) => call.access(
                Data { memory, count, is_sink: !IS_PUT },
                #[inline(always)]
                move |buffer| start::<IS_PUT>(endpoint, key, address, buffer),
            ),
        }
    })
}

/// With a reply buffer it fetches. To compare and swap, the operand is what is expected, and the reply buffer holds
/// the new value.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_atomic_op_nbx(
    endpoint: Option<&Endpoint>,
    operation: u32,
    operand: Opaque,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| {
        let (endpoint, key) = (given(endpoint, "endpoint")?, given(key, "remote key")?);
        let _entered = endpoint.worker.enter();
        let atomic = Atomic { endpoint, operation, operand, address, key, params };
        match params.datatype().get().and_then(|datatype| datatype::contiguous(datatype, 1)) {
            Some(4) if count == 1 => atomic.post::<u32>(Kind::Fetched32),
            Some(8) if count == 1 => atomic.post::<u64>(Kind::Fetched64),
            _ => Err(invalid("an atomic works on one contiguous element of 4 or 8 bytes")),
        }
    })
}

struct Atomic<'a> {
    endpoint: &'a Endpoint,
    operation: u32,
    operand: Opaque,
    address: u64,
    key: &'a RemoteKey,
    params: Masked<Params>,
}

impl Atomic<'_> {
    #[inline(always)]
    fn post<W: Word + Copy + Default + 'static>(self, fetching: Kind) -> Result<StatusPointer> {
        let Atomic { endpoint, key, params, .. } = self;
        let (worker, call) = (endpoint.worker, endpoint.call(params, Kind::Access));
        // SAFETY: the client's operand and reply buffer are words of its datatype.
        let [operand, reply] = [self.operand, params.reply_buffer().get().unwrap_or_default()]
            .map(|it| unsafe { Operand::<W>::new(endpoint, call, it) });
        let operand = operand.read(worker, "operand")?;
        let operation = match self.operation {
            UCP_ATOMIC_OP_ADD => AtomicOp::Add(operand),
            UCP_ATOMIC_OP_AND => AtomicOp::And(operand),
            UCP_ATOMIC_OP_OR => AtomicOp::Or(operand),
            UCP_ATOMIC_OP_XOR => AtomicOp::Xor(operand),
            UCP_ATOMIC_OP_SWAP => AtomicOp::Swap(operand),
            UCP_ATOMIC_OP_CSWAP => {
                AtomicOp::CompareSwap { expected: operand, new: reply.read(worker, "reply buffer")? }
            }
            unknown => return Err(invalid(format_args!("there is no atomic operation {unknown}"))),
        };
        let (inner, offset) = (endpoint.for_remote_access(), key.offset_of(self.address));
        if !reply.place.exists() {
            return Ok(call.conclude(inner.atomic(&key.region, offset, operation)));
        }
        let started = inner.fetch_atomic(&key.region, offset, operation);
        let Some(on_device) = reply.on_device else { return Ok(endpoint.call(params, fetching).conclude(started)) };
        Ok(call.conclude_with(
            started,
            Some(Box::new(move |completion: Completion| {
                if completion.status != UCS_OK {
                    return completion;
                }
                let old = completion.word.to_le_bytes()[..size_of::<W>()].to_vec();
                Completion::of(worker.inner.copy(old, on_device).wait_quietly())
            })),
        ))
    }
}
