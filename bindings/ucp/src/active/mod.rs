//! Active messages, by both of UCX's interfaces.

mod delivery;
mod waiting;

use std::mem::ManuallyDrop;

pub use delivery::{Active, Callback, Handler};

use laneway::raw::{Outgoing, Untyped};

use crate::abi::*;
use crate::call::{Call, Data};
use crate::descriptor::Descriptor;
use crate::endpoint::Endpoint;
use crate::request::Kind;
use crate::status::{Result, StatusPointer, answer, given, invalid, status};
use crate::worker::Worker;

/// Laneway's id of a message is the client's, with the sender's flags above it.
const ID_BITS: u32 = 16;
const SENT_FLAGS: u32 = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV;

fn check_id(id: u32) -> Result<u32> {
    if id >> ID_BITS == 0 { Ok(id) } else { Err(invalid(format_args!("the active message id {id} is above 65535"))) }
}

/// Takes back the data that a handler was given, and lets `read` look at it. From within the handler it is only marked,
/// and freed once that returns.
///
/// # Safety
/// `data` must be null, or have been given to a handler as its to keep, and not be given back twice.
unsafe fn give_back<R>(data: *mut u8, read: impl FnOnce(&Descriptor) -> R) -> Option<R> {
    // SAFETY: the caller vouches for it. While it is on loan it has an owner, and is not dropped here.
    let descriptor = ManuallyDrop::new(unsafe { Descriptor::take_back(data) }?);
    let result = read(&descriptor);
    if !descriptor.header().is_on_loan.replace(false) {
        drop(ManuallyDrop::into_inner(descriptor));
    }
    Some(result)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(worker: Option<&'static Worker>, params: Masked<HandlerParams>) -> Status {
    status(|| {
        let handler = given(params.cb().get(), "handler")?.map(|callback| Handler {
            callback: Callback::New(callback),
            argument: params.arg().get().unwrap_or_default(),
            keeps_data: params.flags().get().unwrap_or(0) & UCP_AM_FLAG_PERSISTENT_DATA != 0,
        });
        given(worker, "worker")?.set_handler(given(params.id().get(), "id for the handler")?, handler)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_am_send_nbx(
    endpoint: Option<&Endpoint>,
    id: u32,
    header: *const u8,
    header_length: usize,
    memory: Memory,
    count: usize,
    params: Masked<Params>,
) -> StatusPointer {
    let bare = endpoint.filter(|_| header_length == 0 && id >> ID_BITS == 0);
    let sent = bare.and_then(
        #[inline(always)]
        |it| it.send_short(Outgoing::Active(word_of(id, params)), memory, count, params),
    );
    sent.unwrap_or_else(|| send(endpoint, id, header, header_length, memory, count, params))
}

#[inline(always)]
fn word_of(id: u32, params: Masked<Params>) -> u32 {
    id | (params.flags().get().unwrap_or(0) & SENT_FLAGS) << ID_BITS
}

#[inline(never)]
extern "C" fn send(
    endpoint: Option<&Endpoint>,
    id: u32,
    header: *const u8,
    header_length: usize,
    memory: Memory,
    count: usize,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| {
        let (endpoint, word) = (given(endpoint, "endpoint")?, word_of(check_id(id)?, params));
        let header = match header_length {
            0 => &[],
            _ if header.is_null() || header_length > isize::MAX as usize => return Err(invalid("a header is missing")),
            // SAFETY: the client's header has the length that it states.
            _ => unsafe { std::slice::from_raw_parts(header, header_length) },
        };
        endpoint.send(Outgoing::Active(word), header, memory, count, params)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_recv_data_nbx(
    worker: Option<&'static Worker>,
    data: *mut u8,
    memory: Memory,
    count: usize,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| {
        let worker = given(worker, "worker")?;
        let _entered = worker.enter();
        let call = Call::new(worker, params, Kind::Payload);
        let content = |descriptor: &Descriptor| descriptor.header().message.take().ok_or_else(|| descriptor.to_vec());
        // SAFETY: the client passes what its handler was given, once.
        match given(unsafe { give_back(data, content) }, "data descriptor")? {
            Ok(message) => call.post(
                Data::sink(memory, count),
                #[inline(always)]
                move |data| message.receive(data),
            ),
            Err(bytes) => {
                let (sink, finish) = call.describe(Data::sink(memory, count), Some(bytes.len()))?;
                // SAFETY: the last step holds the bytes.
                let copy = worker.inner.copy(unsafe { Untyped::host(bytes.as_ptr(), bytes.len()) }, sink);
                let finish = move |completion| (drop(bytes), finish.map_or(completion, |finish| finish(completion))).1;
                Ok(call.conclude_with(copy, Some(Box::new(finish))))
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: Option<&'static Worker>, data: *mut u8) {
    let _entered = worker.map(Worker::enter);
    // SAFETY: the client passes what its handler was given, once.
    unsafe { give_back(data, |_| ()) };
}
