//! What a receive asks for.

use crate::key::EndpointId;
use crate::memory::Data;
use crate::request::{Op, RawRequest};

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

    /// Makes a request a receive of these tags into `sink`. The default id stands for anyone.
    #[inline(always)]
    pub(crate) fn ask(self, request: &RawRequest, from: EndpointId, sink: Data) {
        request.word.set(self.tag);
        request.mask.set(self.mask);
        request.source.set(from);
        request.data.set(sink);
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
    pub fn load(op: Op) -> Pattern {
        Pattern { selector: Selector { tag: op.word.get(), mask: op.mask.get() }, origin: op.source.get().origin }
    }

    #[inline]
    pub fn matches(&self, tag: u64, origin: u64) -> bool {
        tag & self.selector.mask == self.selector.tag && (self.origin == Pattern::ANYONE || self.origin == origin)
    }
}
