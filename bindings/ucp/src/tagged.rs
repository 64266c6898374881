//! Tagged messages.

use laneway::raw::Outgoing;
use laneway::{Message, Selector};

use crate::abi::*;
use crate::call::{Call, Data};
use crate::endpoint::Endpoint;
use crate::request::Kind;
use crate::status::{Failure, StatusPointer, answer, given};
use crate::worker::Worker;

/// What a probe returns for a message that it has left in place.
const SEEN: *mut Message<'static> = std::ptr::dangling_mut();

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_send_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    tag: u64,
    params: Masked<Params>,
) -> StatusPointer {
    let sent = endpoint.and_then(
        #[inline(always)]
        |it| it.send_short(Outgoing::Tagged(tag), memory, count, params),
    );
    sent.unwrap_or_else(|| send(endpoint, memory, count, tag, params))
}

/// Of the C ABI, like the others that a short path ends in, so that the call is a jump.
#[inline(never)]
extern "C" fn send(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    tag: u64,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| given(endpoint, "endpoint")?.send(Outgoing::Tagged(tag), &[], memory, count, params))
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: Option<&Endpoint>,
    memory: Memory,
    count: usize,
    tag: u64,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let call = endpoint.call(params, Kind::Plain);
        call.post(
            Data::source(memory, count),
            #[inline(always)]
            move |data| endpoint.inner.send_synchronous(tag, data),
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_recv_nbx(
    worker: Option<&'static Worker>,
    memory: Memory,
    count: usize,
    tag: u64,
    mask: u64,
    params: Masked<Params>,
) -> StatusPointer {
    let (data, tags) = (Data::sink(memory, count), Selector::masked(tag, mask));
    let posted = worker.and_then(
        #[inline(always)]
        |worker| Call::new(worker, params, Kind::Tagged).receive_plain(data, tags),
    );
    posted.unwrap_or_else(|| receive(worker, memory, count, tag, mask, params))
}

#[inline(never)]
extern "C" fn receive(
    worker: Option<&'static Worker>,
    memory: Memory,
    count: usize,
    tag: u64,
    mask: u64,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| {
        let worker = given(worker, "worker")?;
        let (call, data) = (Call::new(worker, params, Kind::Tagged), Data::sink(memory, count));
        if call.is_forced() && ucp_tag_probe_nb(Some(worker), tag, mask, 0, Place::NOWHERE).is_none() {
            return Err(Failure(UCS_ERR_NO_RESOURCE));
        }
        call.receive(data, Selector::masked(tag, mask))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: Option<&'static Worker>,
    tag: u64,
    mask: u64,
    removes: std::ffi::c_int,
    info: Place<TagInfo>,
) -> Option<std::ptr::NonNull<Message<'static>>> {
    let (worker, tags) = (worker?, Selector::masked(tag, mask));
    let _entered = worker.enter();
    let (sender_tag, length, handle) = if removes == 0 {
        worker.inner.probe(tags).map(|probe| (probe.tag, probe.length, SEEN))?
    } else {
        worker.inner.claim(tags).map(|message| (message.tag(), message.length(), Box::into_raw(Box::new(message))))?
    };
    info.set(TagInfo { sender_tag, length });
    std::ptr::NonNull::new(handle)
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_msg_recv_nbx(
    worker: Option<&'static Worker>,
    memory: Memory,
    count: usize,
    message: *mut Message<'static>,
    params: Masked<Params>,
) -> StatusPointer {
    answer(|| {
        let worker = given(worker, "worker")?;
        let _entered = worker.enter();
        let is_claimed = !message.is_null() && message != SEEN;
        // SAFETY: a probe that removes a message returns a box, which the client receives once.
        let message = given(is_claimed.then(|| unsafe { Box::from_raw(message) }), "message that a probe has removed")?;
        Call::new(worker, params, Kind::Tagged).post(Data::sink(memory, count), |data| message.receive(data))
    })
}
