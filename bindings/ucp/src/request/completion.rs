//! How an operation ends, in UCX's terms.

use laneway::{Error, Outcome};

use crate::abi::*;
use crate::status::{Failure, StatusPointer};
use crate::worker::Worker;

/// The last step of a request, which has the last word on how it has ended.
pub type Finish = Option<Box<dyn FnOnce(Completion) -> Completion>>;

#[inline]
pub fn wants_request(params: Masked<Params>) -> bool {
    params.mask() & UCP_OP_ATTR_FLAG_NO_IMM_CMPL != 0
}

/// What an operation tells its client as it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A status.
    Plain,
    /// The same, for a put, a get or an atomic.
    Access,
    /// A tag and a length too.
    Tagged,
    /// A length too.
    Counted,
    /// The same, for an active message's payload.
    Payload,
    /// An atomic's old value, in the reply buffer.
    Fetched32,
    Fetched64,
}

impl Kind {
    /// Only a receive may call back before its call returns, and only if no other callback is due first. Clients fill a
    /// send's request afterwards, and UCXX would complete the fetch of an active message's payload twice.
    #[inline(always)]
    pub fn may_end_in_call(self, worker: &Worker, params: Masked<Params>) -> bool {
        !wants_request(params) || (matches!(self, Kind::Tagged | Kind::Counted) && !worker.has_due())
    }
}

/// How an operation ended.
#[derive(Clone, Copy)]
pub struct Completion {
    pub status: Status,
    /// A tag, or an atomic's old value.
    pub word: u64,
    pub length: usize,
}

impl Completion {
    #[inline(always)]
    pub fn of<B>(outcome: Outcome<B>) -> Completion {
        match outcome {
            Ok(done) => Completion { status: UCS_OK, word: done.value, length: done.length },
            Err(failed) => Completion::failed(failed.error, failed.value, failed.length),
        }
    }

    #[cold]
    fn failed(error: Error, word: u64, held: usize) -> Completion {
        let length = if let Error::Truncated { length, .. } = error { length } else { held };
        Completion { status: Failure::from(error).0, word, length }
    }

    #[inline(always)]
    pub fn info(self) -> TagInfo {
        TagInfo { sender_tag: self.word, length: self.length }
    }

    /// Answers for a receive that has ended within its call, and needs no request.
    #[inline(always)]
    pub fn tell(self, kind: Kind, params: Masked<Params>) -> StatusPointer {
        let told = params.recv_info().get().unwrap_or_default();
        // SAFETY: the operation decides what the client points to there.
        unsafe {
            if kind == Kind::Tagged { Place::new(told).set(self.info()) } else { Place::new(told).set(self.length) }
        }
        StatusPointer::of(self.status)
    }

    /// Stores an atomic's old value.
    ///
    /// # Safety
    /// If `kind` fetches, `reply` must be writable for its word.
    #[inline(always)]
    pub unsafe fn reply(self, kind: Kind, reply: Opaque) {
        match kind {
            // SAFETY: the caller vouches for the word.
            Kind::Fetched32 if self.status == UCS_OK => unsafe { Place::new(reply) }.set(self.word as u32),
            // SAFETY: as above.
            Kind::Fetched64 if self.status == UCS_OK => unsafe { Place::new(reply) }.set(self.word),
            _ => {}
        }
    }
}
