//! Put, get and atomics.

use laneway::{AtomicOp, Word};

use crate::abi::*;
use crate::call::{Data, post};
use crate::datatype;
use crate::endpoint::Endpoint;
use crate::memory::RemoteKey;
use crate::request::Kind;
use crate::status::{Answer, Result, answer, given, invalid};

#[unsafe(no_mangle)]
pub extern "C" fn ucp_put_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    params: Masked<Params>,
) -> Answer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let (_entered, call) = (endpoint.worker.enter(), endpoint.call(params, Kind::Plain));
        // Clients put nothing to any address, with any key.
        if count == 0 {
            return Ok(call.succeed());
        }
        let (key, inner) = (given(key, "remote key")?, endpoint.for_remote_access());
        post!(call, Data::source(memory, count), |data| inner.put(&key.region, key.offset_of(address), data))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_get_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    params: Masked<Params>,
) -> Answer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let (_entered, call) = (endpoint.worker.enter(), endpoint.call(params, Kind::Plain));
        if count == 0 {
            return Ok(call.succeed());
        }
        let (key, inner) = (given(key, "remote key")?, endpoint.for_remote_access());
        post!(call, Data::sink(memory, count), |data| inner.get(&key.region, key.offset_of(address), data))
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
) -> Answer {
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
    fn post<W: Word + Copy>(self, fetching: Kind) -> Result<Answer> {
        let Atomic { endpoint, key, params, .. } = self;
        // SAFETY: the client's operand and reply buffer are words of its datatype.
        let [operand, reply] =
            [self.operand, params.reply_buffer().get().unwrap_or_default()].map(|it| unsafe { Place::<W>::new(it) });
        let operand = given(operand.get(), "operand")?;
        let operation = match self.operation {
            UCP_ATOMIC_OP_ADD => AtomicOp::Add(operand),
            UCP_ATOMIC_OP_AND => AtomicOp::And(operand),
            UCP_ATOMIC_OP_OR => AtomicOp::Or(operand),
            UCP_ATOMIC_OP_XOR => AtomicOp::Xor(operand),
            UCP_ATOMIC_OP_SWAP => AtomicOp::Swap(operand),
            UCP_ATOMIC_OP_CSWAP => {
                AtomicOp::CompareSwap { expected: operand, new: given(reply.get(), "reply buffer")? }
            }
            unknown => return Err(invalid(format_args!("there is no atomic operation {unknown}"))),
        };
        let (inner, offset) = (endpoint.for_remote_access(), key.offset_of(self.address));
        Ok(if reply.exists() {
            endpoint.call(params, fetching).conclude(inner.fetch_atomic(&key.region, offset, operation))
        } else {
            endpoint.call(params, Kind::Plain).conclude(inner.atomic(&key.region, offset, operation))
        })
    }
}
