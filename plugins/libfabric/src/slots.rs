//! The memory that a provider holds for an operation: its context, and a message's buffer.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use laneway_plugin_api::{Class, Code, Pointer, Result, Span, Token};
use memmap2::MmapMut;

use crate::endpoint::Endpoint;
use crate::sys::*;
use crate::wire::{Header, MAX_FRAME, MAX_MESSAGE};

/// How many slots are made at once.
const CHUNK: usize = 64;

/// What a slot was posted for. A link is given by its name.
#[derive(Clone, Copy)]
pub enum Purpose {
    Receive,
    Send { link: u64 },
    Access { link: u64, token: Token },
}

#[repr(C, align(64))]
struct Record {
    /// The provider's, until the completion.
    context: fi_context2,
    purpose: Purpose,
    /// The descriptor of the message's buffer.
    descriptor: *mut c_void,
    /// The length of the message's data.
    length: usize,
    /// An access's lists, which a provider may read until the completion.
    lists: (Span, *mut c_void, fi_rma_iov),
    _to_a_line: [u64; 4],
    header: Header,
    data: [u8; MAX_FRAME],
}

/// The one handle to a record of the pool, which outlives it. Posting gives it up, and the completion gives it back.
pub struct Slot(NonNull<Record>);

// SAFETY: the record belongs to whoever has the handle.
unsafe impl Send for Slot {}

/// An operation's slot comes back if the provider did not take it, with the call's status.
pub type Posting = std::result::Result<(), (Slot, isize)>;

impl Slot {
    /// The slot of an operation that has ended, and what that was.
    ///
    /// # Safety
    /// `context` is that of a completion. It is null where an injected message has failed.
    #[inline]
    pub unsafe fn completed(context: *mut c_void) -> Option<(Slot, Purpose)> {
        let mut slot = Slot(NonNull::new(context)?.cast());
        let purpose = slot.record().purpose;
        Some((slot, purpose))
    }

    #[inline]
    fn record(&mut self) -> &mut Record {
        // SAFETY: this is the one handle, and the provider does not hold the record.
        unsafe { self.0.as_mut() }
    }

    #[inline]
    pub fn header(&mut self) -> &mut Header {
        &mut self.record().header
    }

    /// Sets the length of the message's data, up to [`MAX_FRAME`].
    #[inline]
    pub fn resize(&mut self, length: usize) -> &mut [u8] {
        self.record().length = length.min(MAX_FRAME);
        self.data()
    }

    #[inline]
    pub fn data(&mut self) -> &mut [u8] {
        let record = self.record();
        &mut record.data[..record.length]
    }

    #[inline]
    fn message(&mut self, length: usize) -> Span {
        Span { address: self.0.as_ptr().wrapping_byte_add(std::mem::offset_of!(Record, header)).cast(), length }
    }

    #[inline]
    fn post(mut self, purpose: Purpose, call: impl FnOnce(*mut c_void, *mut c_void) -> isize) -> Posting {
        self.record().purpose = purpose;
        let status = call(self.record().descriptor, self.0.as_ptr().cast());
        if status == 0 { Ok(()) } else { Err((self, status)) }
    }

    #[inline]
    pub fn receive(mut self, endpoint: &Endpoint) -> Posting {
        let into = self.message(MAX_MESSAGE);
        // SAFETY: the handle is given up.
        self.post(Purpose::Receive, |descriptor, context| unsafe { endpoint.receive(into, descriptor, context) })
    }

    /// Sends the message. If that takes no completion, the slot comes back with a status of zero.
    #[inline]
    pub fn send(mut self, endpoint: &Endpoint, target: u64, link: u64, may_inject: bool) -> Posting {
        let length = size_of::<Header>() + self.data().len();
        let from = self.message(length);
        if may_inject && length <= endpoint.offer.inject_size {
            // SAFETY: the data follows the header, and this has the record alone.
            return Err((self, endpoint.inject(unsafe { std::slice::from_raw_parts(from.address, length) }, target)));
        }
        // SAFETY: the handle is given up.
        self.post(Purpose::Send { link }, |local, context| unsafe { endpoint.send(from, local, target, context) })
    }

    /// # Safety
    /// The local memory, which has that descriptor, stays valid until the completion.
    pub unsafe fn access(
        mut self,
        endpoint: &Endpoint,
        target: u64,
        lists: (Span, *mut c_void, fi_rma_iov),
        is_put: bool,
        purpose: Purpose,
    ) -> Posting {
        self.record().lists = lists;
        let record = self.0.as_ptr();
        // SAFETY: the handle is given up, and the caller vouches for the memory.
        self.post(purpose, |_, context| unsafe {
            let lists = &raw mut (*record).lists;
            let (msg_iov, desc, rma_iov) = (&raw const (*lists).0, &raw mut (*lists).1, &raw const (*lists).2);
            let access =
                fi_msg_rma { msg_iov, desc, iov_count: 1, addr: target, rma_iov, rma_iov_count: 1, context, data: 0 };
            endpoint.access(&access, is_put)
        })
    }
}

/// The pool, which grows to what the provider's queues and the links hold at once. It must outlive its endpoint.
#[derive(Default)]
pub struct Slots {
    free: Vec<Slot>,
    chunks: Vec<MmapMut>,
}

impl Slots {
    /// A slot, unless none is free and the pool cannot grow.
    #[inline]
    pub fn take(&mut self, endpoint: &mut Endpoint) -> Option<Slot> {
        self.free.pop().or_else(|| self.grow(endpoint).ok().and_then(|()| self.free.pop()))
    }

    #[inline]
    pub fn give(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    #[cold]
    pub fn grow(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        let mut chunk = MmapMut::map_anon(CHUNK * size_of::<Record>())
            .map_err(|cause| Code::Exhausted.while_doing("allocate buffers", cause))?;
        let (memory, mut descriptor) = (Span { address: chunk.as_mut_ptr(), length: chunk.len() }, null_mut());
        if endpoint.offer.mr_mode & FI_MR_LOCAL != 0 {
            let about = Pointer::of(Class::HOST, memory);
            // SAFETY: the chunk outlives the endpoint, which this call has alone.
            let (region, _) =
                endpoint.adopt(unsafe { endpoint.registrar.register(memory, &about, FI_SEND | FI_RECV) }?)?;
            descriptor = endpoint.descriptor_of(region).unwrap_or(descriptor);
        }
        for record in (0..CHUNK).filter_map(|at| NonNull::new(memory.address.cast::<Record>().wrapping_add(at))) {
            // SAFETY: the record lies in the chunk, where zeros are valid for all but its purpose.
            unsafe { (&raw mut (*record.as_ptr()).purpose).write(Purpose::Receive) };
            let mut slot = Slot(record);
            slot.record().descriptor = descriptor;
            self.free.push(slot);
        }
        self.chunks.push(chunk);
        Ok(())
    }
}
