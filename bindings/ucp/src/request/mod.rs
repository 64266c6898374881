//! Requests. A client's handle points at its own area, and the layer's header lies just before that.
//!
//! A request comes from the worker's pool, or is memory that the client has brought for one operation.

mod ending;
mod pool;

use std::cell::Cell;
use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI8, Ordering};

pub use ending::{Ending, Kind};
use laneway::RequestId;
pub use pool::{ClientArea, Pool};

use crate::abi::*;
use crate::status::{Answer, given, status};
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
    /// Other threads read this, and then `info`, with no lock.
    status: AtomicI8,
    kind: Kind,
    owner: Cell<Owner>,
    worker: &'static Worker,
    callback: Cell<Opaque>,
    user_data: Opaque,
    info: Cell<TagInfo>,
    id: RequestId,
    /// An atomic's reply buffer, or the next request in the pool.
    link: Cell<Opaque>,
}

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
    pub fn begin(worker: &'static Worker, params: Masked<Params>, kind: Kind, id: RequestId) -> Request {
        let (request, owner) = match params.request().get().and_then(|area| NonNull::new(area.cast())) {
            Some(area) => (Request(area), Owner::Stack),
            None => (worker.pool.take(), Owner::Client),
        };
        let or_null = |place: Place<Opaque>| place.get().unwrap_or_default();
        let fetches = matches!(kind, Kind::Fetched32 | Kind::Fetched64);
        let header = Header {
            status: AtomicI8::new(UCS_INPROGRESS),
            kind,
            owner: Cell::new(owner),
            worker,
            callback: Cell::new(or_null(params.cb())),
            user_data: or_null(params.user_data()),
            info: Cell::new(TagInfo { sender_tag: 0, length: 0 }),
            id,
            link: Cell::new(if fetches { or_null(params.reply_buffer()) } else { ptr::null_mut() }),
        };
        // SAFETY: the pool leaves room for a header before each area, and so must a client.
        unsafe { request.header_address().write(header) };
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
    pub fn answer(self) -> Answer {
        Answer(self.0.as_ptr().cast())
    }

    /// The request in an answer, if there is one.
    #[inline(always)]
    pub fn of(answer: Answer) -> Option<Request> {
        NonNull::new(answer.0.cast()).filter(|_| answer.is_request()).map(Request)
    }

    #[inline(always)]
    pub fn token(self) -> NonZeroU64 {
        NonZeroU64::new(self.0.as_ptr().expose_provenance() as u64).unwrap_or(NonZeroU64::MAX)
    }

    /// # Safety
    /// The token must be that of a request which has not ended.
    #[inline(always)]
    pub unsafe fn from_token(token: NonZeroU64) -> Request {
        // SAFETY: a token is an address, and is not zero.
        Request(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(token.get() as usize)) })
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        self.header().status.load(Ordering::Acquire)
    }

    /// Writes the ending down, and calls nobody.
    #[inline(always)]
    pub fn record(self, ending: Ending) {
        self.header().info.set(ending.info());
        self.header().status.store(ending.status, Ordering::Release);
    }

    /// Ends it. From the moment that it is recorded, the client may reuse it.
    #[inline(always)]
    pub fn complete(self, ending: Ending) {
        let &Header { kind, worker, user_data, ref owner, ref callback, ref link, .. } = self.header();
        let (owner, callback, handle) = (owner.get(), callback.get(), self.answer().0);
        // SAFETY: the client keeps a reply buffer until the request has ended.
        unsafe { ending.reply(kind, link.get()) };
        self.record(ending);
        if !callback.is_null() {
            use std::mem::transmute;
            // SAFETY: the operation decides the callback's type. An older callback ignores the last argument.
            unsafe {
                match kind {
                    Kind::Tagged => {
                        transmute::<Opaque, TagCallback>(callback)(handle, ending.status, &mut ending.info(), user_data)
                    }
                    Kind::Counted | Kind::Payload => {
                        transmute::<Opaque, LengthCallback>(callback)(handle, ending.status, ending.length, user_data)
                    }
                    _ => transmute::<Opaque, SendCallback>(callback)(handle, ending.status, user_data),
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
        let header = self.header();
        let _entered = header.worker.enter();
        match header.owner.get() {
            Owner::Client if header.status.load(Ordering::Relaxed) != UCS_INPROGRESS => header.worker.pool.give(self),
            Owner::Client => {
                header.owner.set(Owner::Nobody);
                header.callback.update(|callback| if keeps_callback { callback } else { ptr::null_mut() });
                if header.callback.get().is_null() {
                    header.worker.inner.forsake(header.id);
                }
            }
            Owner::Nobody | Owner::Stack => {}
        }
    }

    /// Its status, and its tag and length once it has ended.
    pub fn test(self, mut tell: impl FnMut(TagInfo)) -> Status {
        let status = self.status();
        if status != UCS_INPROGRESS {
            tell(self.header().info.get());
        }
        status
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_check_status(request: Answer) -> Status {
    Request::of(request).map_or(request.status(), Request::status)
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_recv_request_test(request: Answer, info: Place<TagInfo>) -> Status {
    Request::of(request).map_or(request.status(), |request| request.test(|told| info.set(told)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Answer, length: Place<usize>) -> Status {
    Request::of(request).map_or(request.status(), |request| request.test(|told| length.set(told.length)))
}

/// An operation under way goes on, without its callback.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Answer) {
    Request::of(request).inspect(|request| request.let_go(false));
}

/// Only a tagged receive that nothing has matched is cancelled, and its callback runs before this returns.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: Option<&'static Worker>, request: Answer) {
    let Some((worker, request)) = worker.zip(Request::of(request)) else { return };
    let _entered = worker.enter();
    worker.wakeup.stir();
    let owner = request.header().worker;
    if request.status() == UCS_INPROGRESS && ptr::eq(owner, worker) && worker.inner.retract(request.header().id) {
        request.complete(Ending::bare(UCS_ERR_CANCELED));
    }
}

/// The description is always empty, and the type of memory is not kept.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Answer, attributes: Masked<RequestAttributes>) -> Status {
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
