//! Requests, and how they end.

use std::ffi::c_void;

use laneway::{Buffer, EndpointId, Raw, RequestId, Result};

use crate::endpoint::Endpoint;
use crate::status::{OK, PENDING, Status, invalid, record};
use crate::worker::Worker;

/// Names an operation on its worker, until its end has been reported or it is detached.
pub type Request = u64;
/// The request of a send, a write, a put or a plain atomic that succeeded as it was posted, and has no callback.
/// Waiting for it is harmless, and needless.
pub const NO_REQUEST: Request = 0;

/// How a request ended. Its buffer is never touched again.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    /// [`OK`], or an error.
    pub status: Status,
    /// How many bytes a receive, a read or a get has put in its buffer, also if it failed.
    pub length: usize,
    /// A received message's tag, or the word's old value after a fetching atomic.
    pub value: u64,
    /// Where a received message came from; [`ANYONE`] for anything else.
    pub source: Endpoint,
    /// Zero.
    pub reserved: [u64; 2],
}

/// Takes a request's outcome, in a later call that makes progress. It may use the worker freely, even to wait.
pub type Callback = Option<unsafe extern "C" fn(worker: *mut Worker, outcome: *const Outcome, user: *mut c_void)>;

impl Outcome {
    #[inline]
    pub(crate) fn of<B>(worker: &Worker, ended: laneway::Outcome<B>) -> Outcome {
        let (status, length, value, source): (_, _, _, EndpointId) = match ended {
            Ok(it) => (OK, it.length, it.value, it.source),
            Err(it) => (record(&it.error), it.length, it.value, it.source),
        };
        Outcome { status, length, value, source: Endpoint::of(worker, source), reserved: [0; 2] }
    }
}

/// A request in a worker's table. The common kinds need no box.
pub(crate) enum Held {
    Raw(laneway::Request<'static, Raw>),
    Empty(laneway::Request<'static, ()>),
    Other(Box<dyn Awaited>),
    /// A callback or a wait is to get its outcome, so it can only be cancelled.
    Promised(RequestId),
}

/// A request, whatever its buffer.
pub(crate) trait Awaited {
    fn id(&self) -> RequestId;
    fn is_done(&self) -> bool;
    fn wait(self: Box<Self>, worker: &Worker) -> Outcome;
    fn detach(self: Box<Self>);
}

impl<B: Buffer> Awaited for laneway::Request<'static, B> {
    fn id(&self) -> RequestId {
        self.id()
    }

    fn is_done(&self) -> bool {
        self.is_done()
    }

    fn wait(self: Box<Self>, worker: &Worker) -> Outcome {
        Outcome::of(worker, (*self).wait())
    }

    fn detach(self: Box<Self>) {
        (*self).detach();
    }
}

impl Held {
    pub fn other<B: Buffer + 'static>(request: laneway::Request<'static, B>) -> Held {
        Held::Other(Box::new(request))
    }

    /// Its id, and whether it has ended, unless its outcome is promised.
    #[inline]
    fn state(&self) -> (RequestId, Result<bool>) {
        match self {
            Held::Raw(request) => (request.id(), Ok(request.is_done())),
            Held::Empty(request) => (request.id(), Ok(request.is_done())),
            Held::Other(request) => (request.id(), Ok(request.is_done())),
            Held::Promised(id) => (*id, Err(invalid("`request` has a callback, or is being waited for"))),
        }
    }

    #[inline]
    fn wait(self, worker: &Worker) -> Outcome {
        match self {
            Held::Raw(request) => Outcome::of(worker, request.wait()),
            Held::Empty(request) => Outcome::of(worker, request.wait()),
            Held::Other(request) => request.wait(worker),
            Held::Promised(_) => unreachable!("the state of a request is checked before it is taken"),
        }
    }
}

/// Reports a request's end, if that has come or `waits`.
///
/// # Safety
/// The pointers must be valid or null.
#[inline(always)]
unsafe fn collect(worker: *mut Worker, request: Request, outcome: *mut Outcome, waits: bool) -> Status {
    let end = |worker: &Worker| {
        let mut ended = Outcome::default();
        if request != NO_REQUEST {
            let (id, is_done) = worker.requests.with(request, "request", |held| held.state())?;
            if !is_done? && !waits {
                return Ok(PENDING);
            }
            // A callback may cancel it during the wait, so its number stays.
            let held = worker.requests.with(request, "request", |held| std::mem::replace(held, Held::Promised(id)))?;
            ended = held.wait(worker);
            worker.requests.take(request);
        }
        if !outcome.is_null() {
            // SAFETY: the caller vouches for the pointer.
            unsafe { outcome.write(ended) };
        }
        Ok(ended.status)
    };
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, end) }
}

/// Makes progress until a request ends, spinning at first and then sleeping. Answers its status, and fills `outcome`
/// unless that is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_wait(worker: *mut Worker, request: Request, outcome: *mut Outcome) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { collect(worker, request, outcome, true) }
}

/// Like [`laneway_wait`] if the request has ended. If not, answers [`PENDING`]. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_test(worker: *mut Worker, request: Request, outcome: *mut Outcome) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { collect(worker, request, outcome, false) }
}

/// Ends a request early, with [`ERROR_CANCELLED`], or [`ERROR_ABANDONED`] if it may still take effect. It may succeed
/// all the same. Either way its end is reported as usual, and only then is its buffer free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_cancel(worker: *mut Worker, request: Request) -> Status {
    let cancel = |worker: &Worker| {
        if request != NO_REQUEST {
            worker.inner().cancel(worker.requests.with(request, "request", |held| held.state().0)?);
        }
        Ok(OK)
    };
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, cancel) }
}

/// Lets a request that has no callback run to its end unobserved. Its buffer must stay valid until that is known by
/// other means, such as the peer's answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_detach(worker: *mut Worker, request: Request) -> Status {
    let detach = |worker: &Worker| {
        if request != NO_REQUEST {
            worker.requests.with(request, "request", |held| held.state().1)??;
            match worker.requests.remove(request, "request")? {
                Held::Raw(request) => request.detach(),
                Held::Empty(request) => request.detach(),
                Held::Other(request) => request.detach(),
                Held::Promised(_) => {}
            }
        }
        Ok(OK)
    };
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, detach) }
}
