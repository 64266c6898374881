//! Endpoints.

use std::ffi::c_void;

use laneway::{Address, EndpointId, Error, Result};

use crate::arguments::{bytes, output};
use crate::inquiries::tell;
use crate::options::{Kind, Options, Post};
use crate::request::{Outcome, Request};
use crate::status::{OK, Status, invalid};
use crate::worker::Worker;

/// Names a worker's way to one peer. Copy it freely, and compare it with memcmp. Once it is closed, its operations fail.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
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

    /// The same as [`Endpoint::on`], for an endpoint that is about to be closed.
    fn give_up(self, worker: &Worker) -> Result<laneway::Endpoint<'static>> {
        worker.users.borrow_mut().remove(&self);
        self.on(worker)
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

/// Ends once the endpoint has its lanes, and fails if it cannot get them. Nothing needs to wait for this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_connected(
    worker: *mut Worker,
    endpoint: Endpoint,
    options: *const Options,
    request: *mut Request,
) -> Status {
    let start = |post: &Post| Ok(post.keep(endpoint.on(post.worker)?.connected(), None));
    // SAFETY: the caller vouches for its pointers.
    unsafe { Post::run(worker, options, request, Kind::Input(0), start) }
}

/// Fails, with the reason, once the endpoint can no longer send. It never succeeds. The outcome's `source` is the
/// endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_lost(
    worker: *mut Worker,
    endpoint: Endpoint,
    options: *const Options,
    request: *mut Request,
) -> Status {
    let start = |post: &Post| {
        let name = move |outcome| Outcome { source: endpoint, ..outcome };
        let number = post.keep_and_amend(endpoint.on(post.worker)?.lost(), None, name);
        if post.options.callback.is_none() {
            post.worker.watched.borrow_mut().insert(number, endpoint);
        }
        Ok(number)
    };
    // SAFETY: the caller vouches for its pointers.
    unsafe { Post::run(worker, options, request, Kind::Input(0), start) }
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
    let start = |post: &Post| Ok(post.keep(endpoint.give_up(post.worker)?.close(), None));
    // SAFETY: the caller vouches for its pointers.
    unsafe { Post::run(worker, options, request, Kind::Input(0), start) }
}

/// Closes an endpoint at once. Its requests fail with [`ERROR_CLOSED`], and the peer's with [`ERROR_PEER_LOST`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_abort(worker: *mut Worker, endpoint: Endpoint) -> Status {
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| endpoint.give_up(worker).map(laneway::Endpoint::abort).map(|()| OK)) }
}

/// Keeps a pointer of the caller's with an endpoint, until this side closes or aborts that. It outlasts the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_endpoint_set_user(
    worker: *mut Worker,
    endpoint: Endpoint,
    user: *mut c_void,
) -> Status {
    let set = |worker: &Worker| {
        if let Some(Error::Closed) = endpoint.on(worker)?.error() {
            return Err(Error::Closed);
        }
        worker.users.borrow_mut().insert(endpoint, user);
        Ok(OK)
    };
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, set) }
}

/// The pointer that [`laneway_endpoint_set_user`] keeps with an endpoint, or else null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_endpoint_user(
    worker: *mut Worker,
    endpoint: Endpoint,
    kept: *mut *mut c_void,
) -> Status {
    let ask = |worker: &Worker, _| Ok(worker.users.borrow().get(&endpoint).copied().unwrap_or_default());
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, endpoint, (kept, "kept"), ask) }
}
