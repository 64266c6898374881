//! Byte streams.

use laneway::raw::Outgoing;

use crate::abi::*;
use crate::call::Data;
use crate::datatype;
use crate::descriptor::Descriptor;
use crate::endpoint::Endpoint;
use crate::request::Kind;
use crate::status::{Failure, Result, StatusPointer, answer, given, unsupported};
use crate::worker::Worker;

impl Endpoint {
    #[cold]
    fn has_at_hand(&self, bytes: Option<usize>) -> bool {
        !self.inner.prefetch() && bytes.is_some_and(|bytes| bytes <= self.inner.readable())
    }

    /// The next bytes of the stream, if any are here.
    fn next_descriptor(&self) -> Result<Option<Descriptor>> {
        /// A long write is handed out in parts.
        const LONGEST: usize = 16 << 20;
        if self.inner.prefetch() {
            self.worker.wakeup.disarm();
            return Ok(None);
        }
        let length = self.inner.readable().min(LONGEST);
        if length == 0 {
            return self.inner.error().map_or(Ok(None), |error| Err(error.into()));
        }
        let descriptor = Descriptor::new(length, 1)?;
        // SAFETY: the descriptor outlives the wait, which is none since the bytes are here.
        self.inner.read_exact(unsafe { descriptor.raw() }).wait_quietly().map_err(|failed| failed.error)?;
        Ok(Some(descriptor))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_stream_send_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    params: Masked<Params>,
) -> StatusPointer {
    let paired = endpoint.filter(|endpoint| !endpoint.is_mispaired.get());
    let sent = paired.and_then(
        #[inline(always)]
        |it| it.send_short(Outgoing::Stream, memory, count, params),
    );
    sent.unwrap_or_else(|| send(endpoint, memory, count, params))
}

#[inline(never)]
extern "C" fn send(endpoint: Option<&Endpoint>, memory: Memory, count: usize, params: Masked<Params>) -> StatusPointer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        if endpoint.is_mispaired.get() {
            return Err(unsupported("a stream from a worker to itself with UCP_EP_PARAMS_FLAGS_NO_LOOPBACK"));
        }
        endpoint.send(Outgoing::Stream, &[], memory, count, params)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_stream_recv_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    length: Place<usize>,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let _entered = endpoint.worker.enter();
        let (inner, call) = (endpoint.inner, endpoint.call(params, Kind::Counted).telling(length));
        let wants_all = params.flags().get().unwrap_or(0) & UCP_STREAM_RECV_FLAG_WAITALL != 0;
        // A receive that may end early still ends on a whole element.
        let (count, wants_all) = match datatype::contiguous(call.datatype(), 1) {
            Some(size @ 2..) if !wants_all => (count.min((inner.readable() / size).max(1)), true),
            _ => (count, wants_all),
        };
        if call.is_forced()
            && !endpoint.has_at_hand(if wants_all { datatype::contiguous(call.datatype(), count) } else { Some(1) })
        {
            return Err(Failure(UCS_ERR_NO_RESOURCE));
        }
        call.post(
            Data::sink(memory, count),
            #[inline(always)]
            move |data| if wants_all { inner.read_exact(data) } else { inner.read(data) },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: Option<&Endpoint>, length: Place<usize>) -> StatusPointer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let _entered = endpoint.worker.enter();
        Ok(endpoint.next_descriptor()?.map_or(StatusPointer::of(UCS_OK), |descriptor| {
            length.set(descriptor.header().length);
            StatusPointer(descriptor.into_address().cast())
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(_endpoint: Opaque, data: *mut u8) {
    // SAFETY: the client passes what it was given, once.
    drop(unsafe { Descriptor::take_back(data) });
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
    let readable = worker.endpoints.readable(room);
    for (at, endpoint) in readable.iter().enumerate() {
        let (ep, user_data) = (endpoint.handle(), endpoint.user_data.get());
        // SAFETY: the client's list has this much room.
        unsafe { list.add(at).write(ReadableStream { ep, user_data, flags: 0, reserved: [0; 16] }) };
    }
    readable.len() as isize
}
