//! How an operation ends, in UCX's terms.

use laneway::{Error, Outcome};

use crate::abi::*;
use crate::status::Failure;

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

/// How an operation ended.
#[derive(Clone, Copy)]
pub struct Ending {
    pub status: Status,
    /// A tag, or an atomic's old value.
    pub word: u64,
    pub length: usize,
}

impl Ending {
    pub fn bare(status: Status) -> Ending {
        Ending { status, word: 0, length: 0 }
    }

    #[inline(always)]
    pub fn of<B>(outcome: Outcome<B>) -> Ending {
        match outcome {
            Ok(done) => Ending { status: UCS_OK, word: done.value, length: done.length },
            Err(failed) => Ending::failed(failed.error, failed.value, failed.length),
        }
    }

    #[cold]
    fn failed(error: Error, word: u64, held: usize) -> Ending {
        let length = if let Error::Truncated { length, .. } = error { length } else { held };
        Ending { status: Failure::from(error).0, word, length }
    }

    #[inline(always)]
    pub fn info(self) -> TagInfo {
        TagInfo { sender_tag: self.word, length: self.length }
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
