//! Active messages, by both of UCX's interfaces.

mod delivery;
mod waiting;

use std::mem::ManuallyDrop;

pub use delivery::{Active, Callback, Handler};

use crate::abi::*;
use crate::call::{Call, Data, post};
use crate::endpoint::Endpoint;
use crate::parcel::Parcel;
use crate::request::Kind;
use crate::status::{Answer, Failure, Result, answer, given, invalid, status};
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
unsafe fn give_back<R>(data: *mut u8, read: impl FnOnce(&Parcel) -> R) -> Option<R> {
    // SAFETY: the caller vouches for it. While it is on loan it has an owner, and is not dropped here.
    let parcel = ManuallyDrop::new(unsafe { Parcel::take_back(data) }?);
    let result = read(&parcel);
    if !parcel.label().is_on_loan.replace(false) {
        drop(ManuallyDrop::into_inner(parcel));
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
) -> Answer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let word = check_id(id)? | (params.flags().get().unwrap_or(0) & SENT_FLAGS) << ID_BITS;
        let header = match header_length {
            0 => &[],
            _ if header.is_null() || header_length > isize::MAX as usize => return Err(invalid("a header is missing")),
            // SAFETY: the client's header has the length that it states.
            _ => unsafe { std::slice::from_raw_parts(header, header_length) },
        };
        let call = endpoint.call(params, Kind::Plain);
        if call.is_forced() {
            return call.send_now(memory, count, move |data| endpoint.inner.send_active(word, header, data));
        }
        post!(call, source(memory, count), |data| endpoint.inner.send_active(word, header, data))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_recv_data_nbx(
    worker: Option<&'static Worker>,
    data: *mut u8,
    memory: Memory,
    count: usize,
    params: Masked<Params>,
) -> Answer {
    answer(|| {
        let worker = given(worker, "worker")?;
        let _entered = worker.enter();
        let call = Call::new(worker, params, Kind::Payload);
        let content = |parcel: &Parcel| parcel.label().message.take().ok_or_else(|| parcel.to_vec());
        // SAFETY: the client passes what its handler was given, once.
        match given(unsafe { give_back(data, content) }, "data descriptor")? {
            Ok(message) => post!(call, sink(memory, count), |data| message.receive(data)),
            Err(bytes) => {
                let length = bytes.len();
                let fits = |room| if room >= length { Ok(length) } else { Err(Failure(UCS_ERR_MESSAGE_TRUNCATED)) };
                post!(@sink call, call.describe(Data::sink(memory, count), fits)?, |data| worker.inner.copy(bytes, data))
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
