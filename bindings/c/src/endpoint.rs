//! Endpoints.

use std::ffi::{c_char, c_void};

use laneway::{Address, EndpointId, Error, Result};

use crate::arguments::{Bytes, bytes, output};
use crate::options::{Kind, Options, Post};
use crate::request::Request;
use crate::status::{OK, Status, c_string, invalid};
use crate::worker::Worker;

/// Names a worker's way to one peer. Copy it freely, and compare it with memcmp. Once it is closed, its operations fail.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Endpoint {
    /// These mean nothing outside Laneway.
    pub words: [u64; 4],
}

impl Endpoint {
    /// The last word is the worker's address, since an id means something else on another worker.
    #[inline]
    pub(crate) fn of(worker: &Worker, id: EndpointId) -> Endpoint {
        let [a, b, c] = id.into();
        let words =
            if id == EndpointId::default() { [0; 4] } else { [a, b, c, std::ptr::from_ref(worker).addr() as u64] };
        Endpoint { words }
    }

    #[inline(always)]
    pub(crate) fn on(self, worker: &Worker) -> Result<laneway::Endpoint<'static>> {
        let [id @ .., owner] = self.words;
        if owner != std::ptr::from_ref(worker).addr() as u64 {
            return Err(invalid("`endpoint` is not one of this worker's"));
        }
        Ok(worker.inner().endpoint(id.into()))
    }

    /// The same, or none for any peer.
    #[inline(always)]
    pub(crate) fn unless_anyone(self, worker: &Worker) -> Result<Option<laneway::Endpoint<'static>>> {
        if self == Endpoint::default() { Ok(None) } else { self.on(worker).map(Some) }
    }
}

/// Gives the endpoint to a worker, which may be this one. It never blocks: operations queue until a lane is up, and
/// fail with [`ERROR_UNREACHABLE`] if none can be.
///
/// Two workers have one endpoint to each other, whichever connects and however often.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_connect(
    worker: *mut Worker,
    address: *const c_void,
    length: usize,
    endpoint: *mut Endpoint,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (address, endpoint) = (bytes(address, length, "address")?, output(endpoint, "endpoint")?);
            endpoint.write(Endpoint::of(worker, worker.inner().connect(&Address::from_bytes(address)?)?.id()));
            Ok(OK)
        })
    }
}

/// Posts an operation that takes nothing but an endpoint.
unsafe fn post(
    worker: *mut Worker,
    endpoint: Endpoint,
    options: *const Options,
    request: *mut Request,
    start: fn(laneway::Endpoint<'static>) -> laneway::Request<'static, ()>,
) -> Status {
    let start = |post: &Post| Ok(post.keep(start(endpoint.on(post.worker)?), None));
    // SAFETY: the caller vouches for its pointers.
    unsafe { Post::run(worker, options, request, Kind::Input(0), start) }
}

/// Ends once the endpoint has its lanes, and fails if it cannot get them. Nothing needs to wait for this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_connected(
    worker: *mut Worker,
    endpoint: Endpoint,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { post(worker, endpoint, options, request, laneway::Endpoint::connected) }
}

/// Fails, with the reason, once the endpoint can no longer send. It never succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_lost(
    worker: *mut Worker,
    endpoint: Endpoint,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { post(worker, endpoint, options, request, laneway::Endpoint::lost) }
}

/// Closes an endpoint, and ends once its operations have. Receives that name it fail at once, and the peer's from this
/// side then fail with [`ERROR_PEER_CLOSED`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_endpoint_close(
    worker: *mut Worker,
    endpoint: Endpoint,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { post(worker, endpoint, options, request, laneway::Endpoint::close) }
}

/// Closes an endpoint at once. Its requests fail with [`ERROR_CLOSED`], and the peer's with [`ERROR_PEER_LOST`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_abort(worker: *mut Worker, endpoint: Endpoint) -> Status {
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| endpoint.on(worker).map(laneway::Endpoint::abort).map(|()| OK)) }
}

/// What the other side passed as it dialled, accepted or rejected; empty before that. It is valid until the next call
/// on the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_private_data(worker: *mut Worker, endpoint: Endpoint, data: *mut Bytes) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (endpoint, data) = (endpoint.on(worker)?, output(data, "data")?);
            worker.lent.replace(match endpoint.error() {
                Some(Error::Rejected(reason)) => reason.to_vec(),
                _ => endpoint.private_data(),
            });
            data.write(Bytes::of(&worker.lent.borrow()));
            Ok(OK)
        })
    }
}

/// Describes the route that `size` bytes of host memory take now, for a person to read. The text is valid until the
/// next call on the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_route(
    worker: *mut Worker,
    endpoint: Endpoint,
    size: u64,
    text: *mut *const c_char,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (endpoint, text) = (endpoint.on(worker)?, output(text, "text")?);
            worker.lent.replace(c_string(endpoint.route(size)?).into_bytes_with_nul());
            text.write(worker.lent.borrow().as_ptr().cast());
            Ok(OK)
        })
    }
}
