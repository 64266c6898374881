//! Requests, and how they end.

use std::ffi::c_void;

use laneway::{EndpointId, Error, RequestId, Result};

use crate::endpoint::Endpoint;
use crate::running::is_collective;
use crate::status::{OK, PENDING, Status, invalid, record};
use crate::worker::{Worker, unknown};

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
    /// Where a received message came from, or the endpoint of [`laneway_lost`]; [`ANYONE`] for anything else.
    pub source: Endpoint,
    /// Zero.
    pub reserved: [u64; 2],
}

/// Takes a request's outcome, in a later call that makes progress. It may use the worker freely, even to wait.
pub type Callback = Option<unsafe extern "C" fn(worker: *mut Worker, outcome: *const Outcome, user: *mut c_void)>;

impl Outcome {
    #[inline(always)]
    pub(crate) fn of<B>(worker: &Worker, ended: laneway::Outcome<B>) -> Outcome {
        let (status, length, value, source): (_, _, _, EndpointId) = match ended {
            Ok(it) => (OK, it.length, it.value, it.source),
            Err(it) => (record(&it.error), it.length, it.value, it.source),
        };
        Outcome { status, length, value, source: Endpoint::of(worker, source), reserved: [0; 2] }
    }
}

#[cold]
pub(crate) fn spoken_for() -> Error {
    invalid("`request` has a callback, or is being waited for")
}

/// A request's id, and whether it has ended, unless a callback or a wait is to get its outcome.
#[inline]
fn look_up(worker: &Worker, request: Request) -> Result<(RequestId, Result<bool>)> {
    let (id, is_done) = worker.inner().look_up(request).ok_or_else(|| unknown("request"))?;
    Ok((id, is_done.ok_or_else(spoken_for)))
}

/// The endpoint of a request of `laneway_lost` that is being given up.
#[cold]
fn take_watched(worker: &Worker, request: Request) -> Option<Endpoint> {
    worker.watched.borrow_mut().remove(&request)
}

/// How much progress to make for a request that has not ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Manner {
    Wait,
    Poll,
    Test,
}

/// Reports a request's end, if that comes in time.
///
/// # Safety
/// `outcome` must be valid or null.
#[inline(always)]
unsafe fn collect(worker: &Worker, request: Request, outcome: *mut Outcome, manner: Manner) -> Result<Status> {
    let report = |ended: Outcome| {
        if !outcome.is_null() {
            // SAFETY: the caller vouches for the pointer.
            unsafe { outcome.write(ended) };
        }
        ended.status
    };
    if is_collective(request) {
        return Ok(worker.running.collect(request, manner)?.map_or(PENDING, report));
    }
    if request == NO_REQUEST {
        return Ok(report(Outcome::default()));
    }
    let Some((_, Some(mut is_done))) = worker.inner().look_up(request) else {
        return Err(not_waitable(worker, request));
    };
    if manner == Manner::Poll && !is_done {
        worker.inner().progress();
        is_done = look_up(worker, request)?.1?;
    }
    if !is_done && manner != Manner::Wait {
        return Ok(PENDING);
    }
    let Some((pending, _owner)) = worker.inner().resume(request) else { return Err(spoken_for()) };
    let ended = Outcome::of(worker, pending.wait());
    if ended.status == OK {
        return Ok(report(ended));
    }
    Ok(report(Outcome { source: take_watched(worker, request).unwrap_or(ended.source), ..ended }))
}

#[cold]
fn not_waitable(worker: &Worker, request: Request) -> Error {
    look_up(worker, request).err().unwrap_or_else(spoken_for)
}

/// Makes progress until a request ends, spinning at first and then sleeping. Answers its status, and fills `outcome`
/// unless that is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_wait(worker: *mut Worker, request: Request, outcome: *mut Outcome) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Worker::call(worker, |worker| collect(worker, request, outcome, Manner::Wait)) }
}

/// Like [`laneway_wait`] if the request has ended. If not, answers [`PENDING`]. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_test(worker: *mut Worker, request: Request, outcome: *mut Outcome) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Worker::call(worker, |worker| collect(worker, request, outcome, Manner::Test)) }
}

/// Like [`laneway_test`], but first makes progress once unless the request has ended.
///
/// It is for a loop that spins, where it is quicker for a collective, since it watches shared memory itself. Call
/// [`laneway_test`] before sleeping on the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_poll(worker: *mut Worker, request: Request, outcome: *mut Outcome) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Worker::call(worker, |worker| collect(worker, request, outcome, Manner::Poll)) }
}

/// Ends a request early, with [`ERROR_CANCELLED`], or [`ERROR_ABANDONED`] if it may still take effect. It may succeed
/// all the same. Either way its end is reported as usual, and only then is its buffer free.
///
/// Cancelling a collective aborts its group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_cancel(worker: *mut Worker, request: Request) -> Status {
    let cancel = |worker: &Worker| {
        if is_collective(request) {
            worker.running.cancel(request)?;
        } else if request != NO_REQUEST {
            worker.inner().cancel(look_up(worker, request)?.0);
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
        if is_collective(request) {
            worker.running.detach(request)?;
        } else if request != NO_REQUEST {
            look_up(worker, request)?.1?;
            take_watched(worker, request);
            if let Some((request, owner)) = worker.inner().resume(request) {
                request.leave_unobserved();
                request.then(|_, _| drop(owner));
            }
        }
        Ok(OK)
    };
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, detach) }
}
