//! What a receive asks for.

use crate::key::EndpointId;
use crate::request::Op;

/// Which tags a receive takes. A plain `u64` converts to the selector for exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    /// With no bit outside the mask.
    pub(super) tag: u64,
    pub(super) mask: u64,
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
    /// An endpoint's origin, or [`Pattern::ANYONE`].
    pub origin: u64,
}

impl Pattern {
    pub const ANYONE: u64 = 0;

    #[inline]
    pub fn of(selector: Selector, from: Option<EndpointId>) -> Pattern {
        Pattern { selector, origin: from.map_or(Pattern::ANYONE, |id| id.origin) }
    }

    #[inline]
    pub fn store(self, op: Op) {
        op.word.set(self.selector.tag);
        op.mask.set(self.selector.mask);
        op.source.set(EndpointId { origin: self.origin, ..op.source.get() });
    }

    #[inline]
    pub fn load(op: Op) -> Pattern {
        Pattern { selector: Selector { tag: op.word.get(), mask: op.mask.get() }, origin: op.source.get().origin }
    }

    #[inline]
    pub fn matches(&self, tag: u64, origin: u64) -> bool {
        tag & self.selector.mask == self.selector.tag && (self.origin == Pattern::ANYONE || self.origin == origin)
    }
}
