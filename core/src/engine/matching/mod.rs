//! Tag matching, in MPI's order: a message takes the oldest receive that matches it, and a receive the oldest message.
//!
//! Traffic that matches in order touches only the front of a queue. Both queues build a hash index only when a search
//! misses near the front, so that matching an exact tag costs the same among ten entries as among a million.

mod posted;
mod unexpected;

pub(super) use posted::{Posted, Receive};
pub(super) use unexpected::Unexpected;

use crate::wire::Kind;

use crate::request::Tags;

impl Tags {
    #[inline(always)]
    pub(super) fn of(kind: Kind) -> Tags {
        if kind == Kind::LIBRARY { Tags::Library } else { Tags::Caller }
    }

    #[inline(always)]
    pub(super) fn kind(self) -> Kind {
        if self == Tags::Library { Kind::LIBRARY } else { Kind::TAGGED }
    }
}

/// Where the messages of one set of tags are matched.
#[derive(Default)]
pub(super) struct Queues {
    pub posted: Posted,
    pub unexpected: Unexpected,
}

/// How many entries a search looks at before it turns to the index.
const NEAR: usize = 4;

/// Which tags a receive takes. A plain `u64` converts to the selector for exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    /// With no bit outside the mask.
    tag: u64,
    mask: u64,
}

impl Selector {
    /// Every tag.
    pub const ANY: Selector = Selector::masked(0, 0);

    /// The tags that equal `tag` in the bits of `mask`.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Selector {
        Selector { tag: tag & mask, mask }
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Selector {
        Selector::masked(tag, u64::MAX)
    }
}

/// A selector, and whom the message must come from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    pub selector: Selector,
    /// A connection's origin, or [`Pattern::ANYONE`].
    pub origin: u64,
}

impl Pattern {
    pub const ANYONE: u64 = 0;

    #[inline]
    fn matches(&self, tag: u64, origin: u64) -> bool {
        tag & self.selector.mask == self.selector.tag && (self.origin == Pattern::ANYONE || self.origin == origin)
    }
}
