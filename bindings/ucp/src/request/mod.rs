//! Requests. A client's handle points at its own area, and the layer's header lies just before that.
//!
//! A request comes from the worker's pool, or is memory that the client has brought for one operation.

mod completion;
mod pool;

use std::cell::Cell;
use std::mem::{MaybeUninit, transmute};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering;

pub use completion::{Completion, Finish, Kind, wants_request};
use laneway::raw::{Op, RawRequest};
pub use pool::{ClientArea, Pool};

use crate::abi::*;
use crate::status::{StatusPointer, given, status};
use crate::worker::Worker;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Owner {
    /// The client will give it back to the pool.
    Client,
    /// The client has let go, so it goes back as it ends.
    Nobody,
    /// It never goes to the pool.
    Stack,
}

#[repr(C)]
struct Header {
    /// Its flag is the status. Other threads read that, and then its word and its length, with no lock.
    op: RawRequest,
    kind: Kind,
    owner: Cell<Owner>,
    /// Whether `finish` is set.
    has_finish: Cell<bool>,
    worker: &'static Worker,
    callback: Cell<Opaque>,
    user_data: Opaque,
    /// A fetching atomic's reply buffer, or the next request in the pool.
    link: Cell<MaybeUninit<Opaque>>,
    finish: Cell<MaybeUninit<Finish>>,
}

/// The `done` function of every request. Once its worker is being destroyed, nothing of the client's runs.
unsafe fn done(op: Op, _: *const ()) {
    // SAFETY: the core's request is the start of a header, which the client's area follows.
    let request = Request(unsafe { NonNull::new_unchecked(op.as_ptr().cast::<Header>().add(1).cast()) });
    let Header { op, kind, owner, has_finish, worker, callback, user_data, .. } = request.header();
    let is_usual = *kind == Kind::Tagged && owner.get() != Owner::Nobody && !has_finish.get() && !op.has_error();
    if !is_usual || worker.is_closing.get() || worker.active.waiting.is_busy() || callback.get().is_null() {
        return request.end();
    }
    let (callback, user_data) = (callback.get(), *user_data);
    let mut info = TagInfo { sender_tag: op.word.get(), length: op.length.get() };
    // From here on, the client may reuse the request.
    op.flag().store(UCS_OK, Ordering::Release);
    // SAFETY: a tagged receive has such a callback.
    unsafe { transmute::<Opaque, TagCallback>(callback)(request.handle().0, UCS_OK, &mut info, user_data) }
}

const _: () = assert!(UCS_OK == 0 && UCS_INPROGRESS == 1);

/// A client's handle to a request whose header has been filled.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Request(NonNull<u8>);

// SAFETY: only the thread that has entered its worker changes it.
unsafe impl Send for Request {}

impl Request {
    /// A multiple of 16, so that the client's area is aligned for anything.
    pub const OWN_SIZE: usize = size_of::<Header>().next_multiple_of(16);

    /// Takes the request that the client has brought, or else one from the pool.
    #[inline(always)]
    pub fn begin(
        worker: &'static Worker,
        params: Masked<Params>,
        kind: Kind,
        finish: Finish,
        fill: impl FnOnce(RawRequest) -> RawRequest,
    ) -> Request {
        let (request, owner) = match params.request().get().and_then(|area| NonNull::new(area.cast())) {
            Some(area) => (Request(area), Owner::Stack),
            None => (worker.pool.take(), Owner::Client),
        };
        let (header, or_null) = (request.header_address(), |place: Place<Opaque>| place.get().unwrap_or_default());
        let has_finish = finish.is_some();
        // SAFETY: the pool leaves room for a header before each area, and so must a client. The request stays in place
        // until it has ended, and `done` takes a header's. Writing the fields one by one keeps few values in registers.
        unsafe {
            (&raw mut (*header).op).write(fill(RawRequest::new(done)));
            (&raw mut (*header).kind).write(kind);
            (&raw mut (*header).owner).write(owner.into());
            (&raw mut (*header).has_finish).write(has_finish.into());
            (&raw mut (*header).worker).write(worker);
            (&raw mut (*header).user_data).write(or_null(params.user_data()));
            let callback = or_null(params.cb());
            (&raw mut (*header).callback).write(callback.into());
            // With nothing to do but set its status, the core does that by itself.
            (*header).op.watch(kind == Kind::Tagged && callback.is_null() && !has_finish);
            if has_finish {
                (&raw mut (*header).finish).write(MaybeUninit::new(finish).into());
            }
            if matches!(kind, Kind::Fetched32 | Kind::Fetched64) {
                (&raw mut (*header).link).write(MaybeUninit::new(or_null(params.reply_buffer())).into());
            }
        }
        request
    }

    #[inline(always)]
    fn header_address(self) -> *mut Header {
        self.0.as_ptr().cast::<Header>().wrapping_sub(1)
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: it was filled as the request began, and lasts until the client has seen the end or given it back.
        unsafe { &*self.header_address() }
    }

    #[inline(always)]
    pub fn handle(self) -> StatusPointer {
        StatusPointer(self.0.as_ptr().cast())
    }

    /// The request in an answer, if there is one.
    #[inline(always)]
    pub fn of(answer: StatusPointer) -> Option<Request> {
        NonNull::new(answer.0.cast()).filter(|_| answer.is_request()).map(Request)
    }

    #[inline(always)]
    pub fn op(self) -> Op {
        // SAFETY: it lasts until the client has seen the end or given it back, and the core is done with it by then.
        unsafe { Op::new(NonNull::new_unchecked(self.header_address().cast())) }
    }

    #[inline(never)]
    fn end(self) {
        let worker = self.header().worker;
        if worker.is_closing.get() {
            return drop(self.header().op.outcome());
        }
        worker.handle_due();
        self.complete(self.completion());
    }

    /// How the core has ended it, after its last step.
    #[inline(always)]
    fn completion(self) -> Completion {
        let completion = Completion::of(self.header().op.outcome());
        if self.header().has_finish.get() { self.finish(completion) } else { completion }
    }

    #[cold]
    fn finish(self, completion: Completion) -> Completion {
        self.header().has_finish.set(false);
        // SAFETY: the flag has said that it is set, and no longer does.
        unsafe { self.header().finish.replace(MaybeUninit::uninit()).assume_init() }
            .map_or(completion, |finish| finish(completion))
    }

    /// Posts a tagged receive for which a message may be waiting, and answers for it.
    ///
    /// # Safety
    /// It must be new, and its buffer classified.
    #[inline(never)]
    pub unsafe extern "C" fn post(self, params: Masked<Params>) -> StatusPointer {
        let &Header { worker, ref owner, .. } = self.header();
        // SAFETY: the caller vouches for it.
        if !unsafe { worker.inner.post(self.op()) } {
            return self.handle();
        }
        if !Kind::Tagged.may_end_in_call(worker, params) {
            // SAFETY: it has just ended within its post.
            unsafe { worker.inner.call_in_turn(self.op()) };
        } else if wants_request(params) {
            self.complete(self.completion());
        } else {
            let completion = self.completion();
            // Open MPI ignores the answer, and asks the request that it brought.
            if owner.get() == Owner::Stack {
                self.record(completion)
            } else {
                worker.pool.give(self)
            }
            return completion.tell(Kind::Tagged, params);
        }
        self.handle()
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        self.header().op.flag().load(Ordering::Acquire)
    }

    /// Writes the completion down, and calls nobody.
    #[inline(always)]
    pub fn record(self, completion: Completion) {
        let op = &self.header().op;
        op.word.set(completion.word);
        op.length.set(completion.length);
        op.flag().store(completion.status, Ordering::Release);
    }

    /// Ends it. From the moment that it is recorded, the client may reuse it.
    #[inline(always)]
    pub fn complete(self, completion: Completion) {
        let &Header { kind, worker, user_data, ref owner, ref callback, ref link, .. } = self.header();
        let (owner, callback, handle) = (owner.get(), callback.get(), self.handle().0);
        if matches!(kind, Kind::Fetched32 | Kind::Fetched64) {
            // SAFETY: such a request has a reply buffer, which the client keeps until it has ended.
            unsafe { completion.reply(kind, link.get().assume_init()) };
        }
        self.record(completion);
        if !callback.is_null() {
            // SAFETY: the operation decides the callback's type. An older callback ignores the last argument.
            unsafe {
                match kind {
                    Kind::Tagged => transmute::<Opaque, TagCallback>(callback)(
                        handle,
                        completion.status,
                        &mut completion.info(),
                        user_data,
                    ),
                    Kind::Counted | Kind::Payload => transmute::<Opaque, LengthCallback>(callback)(
                        handle,
                        completion.status,
                        completion.length,
                        user_data,
                    ),
                    _ => transmute::<Opaque, SendCallback>(callback)(handle, completion.status, user_data),
                }
            }
        }
        if owner == Owner::Nobody {
            worker.pool.give(self);
        }
    }

    /// Gives it back to the pool: now, or once it has ended.
    #[inline(always)]
    pub fn let_go(self, keeps_callback: bool) {
        let &Header { worker, ref owner, .. } = self.header();
        if !worker.is_shared() && owner.get() == Owner::Client && self.status() != UCS_INPROGRESS {
            return worker.pool.give(self);
        }
        self.let_go_slowly(keeps_callback);
    }

    #[inline(never)]
    extern "C" fn let_go_slowly(self, keeps_callback: bool) {
        let header = self.header();
        let _entered = header.worker.enter();
        match header.owner.get() {
            Owner::Client if self.status() != UCS_INPROGRESS => header.worker.pool.give(self),
            // Nothing is left to do for it, and a burst then goes round in one request, which stays in the cache.
            Owner::Client
                if header.kind == Kind::Access
                    && !header.has_finish.get()
                    && (!keeps_callback || header.callback.get().is_null())
                    && header.worker.inner.forget_access(self.op()) =>
            {
                header.worker.pool.give(self)
            }
            Owner::Client => {
                header.owner.set(Owner::Nobody);
                header.op.watch(false);
                header.callback.update(|callback| if keeps_callback { callback } else { ptr::null_mut() });
                if header.callback.get().is_null() && header.kind == Kind::Plain {
                    header.worker.inner.leave_send_unobserved(self.op());
                }
            }
            Owner::Nobody | Owner::Stack => {}
        }
    }

    /// Its status, and its tag and length once it has ended.
    pub fn test(self, mut tell: impl FnMut(TagInfo)) -> Status {
        let status = self.status();
        if status != UCS_INPROGRESS {
            tell(TagInfo { sender_tag: self.header().op.word.get(), length: self.header().op.length.get() });
        }
        status
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_check_status(request: StatusPointer) -> Status {
    Request::of(request).map_or(request.status(), Request::status)
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_recv_request_test(request: StatusPointer, info: Place<TagInfo>) -> Status {
    Request::of(request).map_or(request.status(), |request| request.test(|told| info.set(told)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: StatusPointer, length: Place<usize>) -> Status {
    Request::of(request).map_or(request.status(), |request| request.test(|told| length.set(told.length)))
}

/// An operation under way goes on, without its callback.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: StatusPointer) {
    Request::of(request).inspect(|request| request.let_go(false));
}

/// Only a tagged receive that nothing has matched is cancelled, and its callback runs before this returns.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: Option<&'static Worker>, request: StatusPointer) {
    let Some((worker, request)) = worker.zip(Request::of(request)) else { return };
    let _entered = worker.enter();
    worker.wakeup.disarm();
    let owner = request.header().worker;
    if request.status() == UCS_INPROGRESS && ptr::eq(owner, worker) && worker.inner.retract_op(request.op()) {
        request.complete(request.completion());
    }
}

/// The description is always empty, and the type of memory is not kept.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: StatusPointer, attributes: Masked<RequestAttributes>) -> Status {
    status(|| {
        attributes.status().set(given(Request::of(request), "request")?.status());
        attributes.mem_type().set(UCS_MEMORY_TYPE_UNKNOWN);
        if let Some(text) = attributes.debug_string().get()
            && given(attributes.debug_string_size().get(), "size for the description")? > 0
        {
            // SAFETY: the client has said that there is room for a byte.
            unsafe { Place::new(text) }.set(0_u8);
        }
        Ok(())
    })
}
