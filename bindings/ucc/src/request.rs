//! Requests.

use std::ptr::NonNull;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Release};

use laneway::Worker;
use laneway_collectives::{Collective, Group, RawBuffers};

use crate::abi::*;
use crate::call::Call;
use crate::open_mpi;
use crate::staging::{Placement, Staged};
use crate::team::Team;

/// How often a call that blocks is looked at as it is posted. Each look later costs a round of the client's own progress.
const LOOKS_AT_ONCE: usize = 128;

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
    placement: Placement,
    staged: Staged,
}

pub struct Ended(NonNull<Request>, Status);

impl Request {
    pub fn new(team: &Team, call: Call, callback: Option<Callback>) -> Request {
        Request { status: UCC_OPERATION_INITIALIZED.into(), team: team.into(), callback, call }
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.status.load(Acquire) != UCC_INPROGRESS
    }

    /// # Safety
    /// Its team must be live. It must not be under way, and must stay in place until it has ended.
    #[inline]
    pub unsafe fn post(&self) -> Status {
        // SAFETY: the caller vouches for the team.
        let (team, is_blocking) = (unsafe { self.team.as_ref() }, self.callback.is_none());
        let looks = if is_blocking && team.context.may_spin { LOOKS_AT_ONCE } else { 0 };
        let posted = team.context.with(|state| {
            let placement = Placement::of(&self.call, state.worker().context());
            let queue = team.queue(state, is_blocking)?;
            self.status.store(UCC_INPROGRESS, Release);
            Some(state.post(queue, Posted { request: self.into(), placement, staged: Staged::default() }, looks))
        });
        posted.flatten().map_or(UCC_ERR_NO_RESOURCE, |ended| (team.context.report(ended), UCC_OK).1)
    }
}

impl Posted {
    pub fn call<'a>(&self) -> &'a Call {
        // SAFETY: a request under way exists, and only its status changes.
        unsafe { &self.request.as_ref().call }
    }

    pub fn is_on_device(&self) -> bool {
        self.placement == Placement::Device
    }

    #[inline]
    pub fn start(&mut self, group: &'static Group, stays_on_device: bool) -> Collective<'static, RawBuffers> {
        let call = self.call();
        let [input, output] = [&call.input, &call.output].map(|it| (it.address, it.length / call.element.width()));
        // SAFETY: the client keeps its buffers until the request has ended, and the placement says where they are.
        let buffers = unsafe {
            match self.placement {
                Placement::Host => RawBuffers::host(call.element, input, output),
                Placement::Device if stays_on_device => RawBuffers::new(call.element, input, output),
                _ => {
                    // The other ranks must hear that this one cannot take part. The call then fails at once.
                    let staged = self.staged.prepare(call, group.worker()).inspect_err(|cause| group.abort(cause));
                    staged.unwrap_or(RawBuffers::EMPTY)
                }
            }
        };
        call.start(group, buffers)
    }

    pub fn unstage(&self, worker: &Worker) -> laneway::Result<()> {
        self.staged.deliver(self.call(), worker)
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
    if team.context.open_mpi.is_some() && !arguments.kind().is_some_and(open_mpi::is_called_by_all) {
        return UCC_ERR_NOT_SUPPORTED;
    }
    let callback = arguments.cb().get();
    let call = Call::read(arguments, team).filter(|call| team.serves(call, callback.is_none()));
    let Some(call) = call else { return UCC_ERR_NOT_SUPPORTED };
    request.set(Box::into_raw(Box::new(Request::new(team, call, callback))));
    UCC_OK
}

/// One that has ended may be posted again.
#[unsafe(no_mangle)]
extern "C" fn ucc_collective_post(request: Option<NonNull<Request>>) -> Status {
    // SAFETY: the client's request is live until it has ended, and so is its team during this call.
    unsafe { request.map(|it| it.as_ref()).filter(|it| it.has_ended()).map_or(UCC_ERR_INVALID_PARAM, |it| it.post()) }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_finalize(request: Option<NonNull<Request>>) -> Status {
    // SAFETY: the client's request is live.
    let Some(request) = request.filter(|request| unsafe { request.as_ref() }.has_ended()) else {
        return UCC_ERR_INVALID_PARAM;
    };
    // SAFETY: it came from a box, and no queue has it.
    drop(unsafe { Box::from_raw(request.as_ptr()) });
    UCC_OK
}
