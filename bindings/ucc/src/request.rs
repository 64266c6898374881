//! Requests.

use std::ptr::NonNull;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Release};

use laneway::Worker;
use laneway_collectives::{Collective, Group, RawBuffers};

use crate::abi::*;
use crate::call::Call;
use crate::staging::Staged;
use crate::team::Team;

/// The client reads the status itself, at the start of this.
#[repr(C)]
pub struct Request {
    status: AtomicI32,
    /// It must exist whenever the request is posted, but not until that ends.
    team: NonNull<Team>,
    callback: Option<Callback>,
    call: Call,
}

/// A request under way. The client may not free it until it has been [reported](Ended::report).
pub struct Posted {
    request: NonNull<Request>,
    staged: Staged,
}

pub struct Ended(NonNull<Request>, Status);

impl Posted {
    fn request<'a>(&self) -> &'a Request {
        // SAFETY: a request under way exists, and only its status changes.
        unsafe { self.request.as_ref() }
    }

    #[inline]
    pub fn start(&mut self, group: &'static Group) -> Collective<'static, RawBuffers> {
        let call = &self.request().call;
        // The other ranks must hear that this one cannot take part. The call then fails at once.
        let buffers = self.staged.prepare(call, group.worker()).inspect_err(|cause| group.abort(cause));
        call.start(group, buffers.unwrap_or(RawBuffers::EMPTY))
    }

    pub fn unstage(&self, worker: &Worker) -> laneway::Result<()> {
        self.staged.deliver(&self.request().call, worker)
    }

    pub fn end(self, status: Status) -> Ended {
        Ended(self.request, status)
    }
}

impl Ended {
    pub fn has_failed(&self) -> bool {
        self.1 != UCC_OK
    }

    /// Tells the client, whose callback may call any function.
    #[inline]
    pub fn report(self) {
        let Ended(request, status) = self;
        // SAFETY: the request exists until its status is stored, and is not touched after that.
        let callback = unsafe {
            let callback = request.as_ref().callback;
            (*request.as_ptr()).status.store(status, Release);
            callback
        };
        if let Some(Callback { cb: Some(callback), data }) = callback {
            callback(data, status);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_init(
    arguments: Masked<Arguments>,
    request: Place<*mut Request>,
    team: Option<&Team>,
) -> Status {
    let (Some(team), true) = (team, request.exists()) else { return UCC_ERR_INVALID_PARAM };
    let (status, callback, size) = (UCC_OPERATION_INITIALIZED.into(), arguments.cb().get(), team.members.len());
    let call = Call::read(arguments, team.rank, size).filter(|call| call.is_faster(size, callback.is_none()));
    let Some(call) = call else { return UCC_ERR_NOT_SUPPORTED };
    request.set(Box::into_raw(Box::new(Request { status, team: team.into(), callback, call })));
    UCC_OK
}

/// One that has ended may be posted again.
#[unsafe(no_mangle)]
extern "C" fn ucc_collective_post(request: Option<NonNull<Request>>) -> Status {
    let Some(pointer) = request else { return UCC_ERR_INVALID_PARAM };
    // SAFETY: the client's request is live, and so is its team during this call.
    let (request, team) = unsafe { (pointer.as_ref(), pointer.as_ref().team.as_ref()) };
    if request.status.load(Acquire) == UCC_INPROGRESS {
        return UCC_ERR_INVALID_PARAM;
    }
    let posted = team.context.with(|state| {
        let queue = team.queue(state, request.callback.is_none())?;
        request.status.store(UCC_INPROGRESS, Release);
        queue.post(Posted { request: pointer, staged: Staged::default() });
        Some(UCC_OK)
    });
    posted.flatten().unwrap_or(UCC_ERR_NO_RESOURCE)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_finalize(request: Option<NonNull<Request>>) -> Status {
    // SAFETY: the client's request is live.
    let has_ended = |request: &NonNull<Request>| unsafe { request.as_ref() }.status.load(Acquire) != UCC_INPROGRESS;
    let Some(request) = request.filter(has_ended) else { return UCC_ERR_INVALID_PARAM };
    // SAFETY: it came from a box, and no queue has it.
    drop(unsafe { Box::from_raw(request.as_ptr()) });
    UCC_OK
}
