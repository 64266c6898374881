//! Byte streams.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::abi::*;
use crate::call::{Data, post};
use crate::datatype;
use crate::endpoint::Endpoint;
use crate::parcel::Parcel;
use crate::request::Kind;
use crate::status::{Answer, Failure, Result, answer, given};
use crate::worker::Worker;

/// Bytes that are read for a client which brings no buffer, while they still have to come from the sender.
#[derive(Default)]
pub struct Prefetch {
    is_begun: Cell<bool>,
    result: Rc<RefCell<Option<Result<Parcel>>>>,
}

impl Endpoint {
    /// The next bytes of the stream, if any are here.
    fn next_parcel(&self) -> Result<Option<Parcel>> {
        /// A long write is handed out in parts.
        const LONGEST: usize = 16 << 20;
        if self.prefetch.is_begun.get() {
            let result = self.prefetch.result.take();
            self.prefetch.is_begun.set(result.is_none());
            return result.transpose();
        }
        let length = self.inner.readable().min(LONGEST);
        if length == 0 {
            return self.inner.error().map_or(Ok(None), |error| Err(error.into()));
        }
        let parcel = Parcel::new(length, 1)?;
        // SAFETY: the parcel is held until the request has ended.
        let read = self.inner.read_exact(unsafe { parcel.raw() });
        let filled = |outcome: laneway::Outcome<_>| outcome.map(|_| parcel).map_err(|failed| failed.error.into());
        if read.is_done() {
            return filled(read.wait()).map(Some);
        }
        let result = self.prefetch.result.clone();
        self.prefetch.is_begun.set(true);
        read.then(self.worker.later(move |_, outcome| drop(result.replace(Some(filled(outcome))))));
        Ok(None)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_stream_send_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    params: Masked<Params>,
) -> Answer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        post!(endpoint.call(params, Kind::Plain), Data::source(memory, count), |data| endpoint.inner.write(data))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_stream_recv_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    length: Place<usize>,
    params: Masked<Params>,
) -> Answer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let _entered = endpoint.worker.enter();
        if endpoint.prefetch.is_begun.get() {
            let cause = "ucp_stream_recv_data_nb has begun to fetch the next bytes; call it until it returns them";
            return Err(Failure::new(UCS_ERR_BUSY, cause));
        }
        let (inner, call) = (endpoint.inner, endpoint.call(params, Kind::Counted).telling(length));
        let wants_all = params.flags().get().unwrap_or(0) & UCP_STREAM_RECV_FLAG_WAITALL != 0;
        // A receive that may end early still ends on a whole element.
        let (count, wants_all) = match datatype::contiguous(call.datatype(), 1) {
            Some(size @ 2..) if !wants_all => (count.min((inner.readable() / size).max(1)), true),
            _ => (count, wants_all),
        };
        post!(call, Data::sink(memory, count), |data| if wants_all { inner.read_exact(data) } else { inner.read(data) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: Option<&Endpoint>, length: Place<usize>) -> Answer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let _entered = endpoint.worker.enter();
        Ok(endpoint.next_parcel()?.map_or(Answer::of(UCS_OK), |parcel| {
            length.set(parcel.label().length);
            Answer(parcel.into_address().cast())
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(_endpoint: Opaque, data: *mut u8) {
    // SAFETY: the client passes what it was given, once.
    drop(unsafe { Parcel::take_back(data) });
}

/// Lists the endpoints that have bytes to read, for as long as they have.
#[unsafe(no_mangle)]
extern "C" fn ucp_stream_worker_poll(
    worker: Option<&'static Worker>,
    list: *mut ReadableStream,
    room: usize,
    _flags: u32,
) -> isize {
    let Some(worker) = worker.filter(|_| !list.is_null() || room == 0) else { return UCS_ERR_INVALID_PARAM.into() };
    let _entered = worker.enter();
    let has_bytes = |it: &Rc<Endpoint>| it.inner.readable() > 0 || it.prefetch.result.borrow().is_some();
    let readable = worker.endpoints.distinct().into_iter().filter(has_bytes).take(room).enumerate();
    readable.fold(0, |count, (at, endpoint)| {
        let (ep, user_data) = (endpoint.handle(), endpoint.user_data.get());
        // SAFETY: the client's list has this much room.
        unsafe { list.add(at).write(ReadableStream { ep, user_data, flags: 0, reserved: [0; 16] }) };
        count + 1
    })
}
