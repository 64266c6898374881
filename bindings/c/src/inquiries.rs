//! What an endpoint tells of itself: its peer, its routes and its counters.

use std::ffi::c_char;

use laneway::{Error, Result};

use crate::arguments::{Bytes, input, output};
use crate::endpoint::Endpoint;
use crate::region::Remote;
use crate::status::{OK, Status, c_string, invalid};
use crate::worker::Worker;

/// What an endpoint has carried. Accesses that need no help from their target are not counted.
#[repr(C)]
pub struct Counters {
    /// Messages, puts, gets and atomics sent.
    pub sent_messages: u64,
    /// The bytes of their payloads.
    pub sent_bytes: u64,
    /// Messages, puts, gets and atomics received.
    pub received_messages: u64,
    /// The bytes of their payloads.
    pub received_bytes: u64,
    /// How many lanes [`laneway_endpoint_lane`] can tell of.
    pub lanes: usize,
    /// Zero.
    pub reserved: [u64; 7],
}

/// The payloads that one lane of an endpoint has carried.
#[repr(C)]
pub struct Lane {
    /// The lane, as routes name it. It is valid until the next call on the worker.
    pub name: *const c_char,
    /// Bytes sent.
    pub sent_bytes: u64,
    /// Bytes received.
    pub received_bytes: u64,
    /// Zero.
    pub reserved: [u64; 5],
}

/// Runs the body of a function that tells one thing about an endpoint.
///
/// # Safety
/// The pointers must be valid or null.
pub(crate) unsafe fn tell<T>(
    worker: *mut Worker,
    endpoint: Endpoint,
    (answer, name): (*mut T, &str),
    ask: impl FnOnce(&Worker, laneway::Endpoint<'static>) -> Result<T>,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (endpoint, answer) = (endpoint.on(worker)?, output(answer, name)?);
            answer.write(ask(worker, endpoint)?);
            Ok(OK)
        })
    }
}

/// Text that is valid until the next call on the worker.
fn lend(worker: &Worker, text: String) -> *const c_char {
    worker.lend(c_string(text).into_bytes_with_nul()).data.cast()
}

/// Names the peer for a person to read, as in "rank 3 (pid 1234 on node7)". The text is valid until the next call on
/// the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_peer_name(
    worker: *mut Worker,
    endpoint: Endpoint,
    text: *mut *const c_char,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, endpoint, (text, "text"), |worker, it| Ok(lend(worker, it.peer_name()))) }
}

/// What the other side passed as it dialled, accepted or rejected; empty before that. It is valid until the next call
/// on the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_private_data(worker: *mut Worker, endpoint: Endpoint, data: *mut Bytes) -> Status {
    let ask = |worker: &Worker, endpoint: laneway::Endpoint| {
        Ok(worker.lend(match endpoint.error() {
            Some(Error::Rejected(reason)) => reason.to_vec(),
            _ => endpoint.private_data(),
        }))
    };
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, endpoint, (data, "data"), ask) }
}

/// Describes the route that a message of `size` bytes of host memory takes now, for a person to read. The text is valid
/// until the next call on the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_route(
    worker: *mut Worker,
    endpoint: Endpoint,
    size: u64,
    text: *mut *const c_char,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, endpoint, (text, "text"), |worker, it| Ok(lend(worker, it.route(size)?))) }
}

/// Like [`laneway_route`], for a put into a region of the peer's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_route_of_put(
    worker: *mut Worker,
    endpoint: Endpoint,
    remote: *const Remote,
    size: u64,
    text: *mut *const c_char,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        tell(worker, endpoint, (text, "text"), |worker, it| {
            Ok(lend(worker, it.route_of_put(&input(remote, "remote")?.0, size)?))
        })
    }
}

/// Like [`laneway_route`], for a get from a region of the peer's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_route_of_get(
    worker: *mut Worker,
    endpoint: Endpoint,
    remote: *const Remote,
    size: u64,
    text: *mut *const c_char,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        tell(worker, endpoint, (text, "text"), |worker, it| {
            Ok(lend(worker, it.route_of_get(&input(remote, "remote")?.0, size)?))
        })
    }
}

/// What an endpoint has carried so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_endpoint_counters(
    worker: *mut Worker,
    endpoint: Endpoint,
    counters: *mut Counters,
) -> Status {
    let ask = |_: &Worker, endpoint: laneway::Endpoint| {
        let laneway::Counters { sent_messages, sent_bytes, received_messages, received_bytes, lanes, .. } =
            endpoint.counters()?;
        Ok(Counters {
            sent_messages,
            sent_bytes,
            received_messages,
            received_bytes,
            lanes: lanes.len(),
            reserved: [0; 7],
        })
    };
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, endpoint, (counters, "counters"), ask) }
}

/// One of the lanes that have carried an endpoint's payloads. The control lane is at `index` 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_endpoint_lane(
    worker: *mut Worker,
    endpoint: Endpoint,
    index: usize,
    lane: *mut Lane,
) -> Status {
    let ask = |worker: &Worker, endpoint: laneway::Endpoint| {
        let lanes = endpoint.counters()?.lanes;
        let beyond = || invalid(format_args!("`index` is {index}, but the endpoint has used {} lanes", lanes.len()));
        let laneway::LaneCounters { lane, sent_bytes, received_bytes, .. } =
            lanes.get(index).ok_or_else(beyond)?.clone();
        Ok(Lane { name: lend(worker, lane), sent_bytes, received_bytes, reserved: [0; 5] })
    };
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, endpoint, (lane, "lane"), ask) }
}
