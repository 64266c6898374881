//! A worker's pool of requests.

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use super::{Owner, Request};
use crate::abi::*;
use crate::status::{Result, invalid};

/// The client's part of each request in a pool.
#[derive(Clone, Copy)]
pub struct ClientArea {
    size: usize,
    init: Option<RequestHook>,
    cleanup: Option<RequestHook>,
}

impl ClientArea {
    pub fn new(params: Masked<ContextParams>) -> Result<ClientArea> {
        const MOST: usize = 1 << 20;
        let (init, cleanup) = (params.request_init().get().flatten(), params.request_cleanup().get().flatten());
        match params.request_size().get().unwrap_or(0) {
            size @ ..=MOST => Ok(ClientArea { size, init, cleanup }),
            size => Err(invalid(format_args!("a request of {size} bytes is larger than the {MOST} allowed"))),
        }
    }
}

/// As many requests as the client has ever held at once. Their areas are set up once, and survive reuse untouched.
pub struct Pool {
    first_free: Cell<Option<Request>>,
    chunks: RefCell<Vec<NonNull<u8>>>,
    area: ClientArea,
}

impl Pool {
    const PER_CHUNK: usize = 64;
    const CACHE_LINE: usize = 64;

    pub fn new(area: ClientArea) -> Pool {
        Pool { first_free: Cell::new(None), chunks: RefCell::default(), area }
    }

    #[inline(always)]
    pub(super) fn take(&self) -> Request {
        let request = self.first_free.get().unwrap_or_else(|| self.grow());
        // SAFETY: the link of a request in the pool is set, whether or not the rest of its header is.
        let next = unsafe { (*request.header_address()).link.get().assume_init() };
        self.first_free.set(NonNull::new(next.cast()).map(Request));
        request
    }

    #[inline(always)]
    pub(super) fn give(&self, request: Request) {
        let next = self.first_free.replace(Some(request)).map_or(ptr::null_mut(), |next| next.handle().0);
        // SAFETY: it is the pool's own memory. A second release finds that nobody owns it, and does nothing.
        unsafe {
            (*request.header_address()).link.set(MaybeUninit::new(next));
            (*request.header_address()).owner.set(Owner::Nobody);
        }
    }

    fn layout(&self) -> Layout {
        let slot = (Request::OWN_SIZE + self.area.size).next_multiple_of(Pool::CACHE_LINE);
        // SAFETY: the alignment is a power of two, and the client's area is bounded.
        unsafe { Layout::from_size_align_unchecked(slot * Pool::PER_CHUNK, Pool::CACHE_LINE) }
    }

    fn slots(&self, chunk: NonNull<u8>) -> impl Iterator<Item = Request> {
        let starts = (0..self.layout().size()).step_by(self.layout().size() / Pool::PER_CHUNK);
        // SAFETY: each area begins within its chunk, or at the end if it is empty.
        starts.map(move |start| Request(unsafe { chunk.add(start + Request::OWN_SIZE) }))
    }

    /// Adds a chunk, and returns the first free request.
    #[cold]
    #[inline(never)]
    fn grow(&self) -> Request {
        loop {
            if let Some(request) = self.first_free.get() {
                return request;
            }
            // SAFETY: the layout is not empty.
            let chunk = NonNull::new(unsafe { alloc_zeroed(self.layout()) });
            let chunk = chunk.unwrap_or_else(|| handle_alloc_error(self.layout()));
            self.chunks.borrow_mut().push(chunk);
            for request in self.slots(chunk) {
                self.area.init.inspect(|init| init(request.handle().0));
                self.give(request);
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for chunk in self.chunks.take() {
            if let Some(cleanup) = self.area.cleanup {
                self.slots(chunk).for_each(|request| cleanup(request.handle().0));
            }
            // SAFETY: it was allocated with this layout.
            unsafe { dealloc(chunk.as_ptr(), self.layout()) };
        }
    }
}
