//! A peer's region, and an access to it, whichever way that then goes.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Attachment, Data, Key, RegionMapping};
use crate::wire::AtomicRequest;

/// A peer's region, as its key describes it.
pub(crate) struct Remote {
    pub key: Key,
    pub mapping: Option<Arc<RegionMapping>>,
    pub attachment: Option<Attachment>,
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    /// With the tag of its notification, if it has one.
    Put(Data, Option<u64>),
    Get(Data),
    /// With whether it fetches.
    Atomic(AtomicRequest, bool),
}

/// A put, a get or an atomic. It borrows its caller's arguments unless it has to wait.
pub(crate) struct OneSided<'a> {
    pub remote: Cow<'a, Arc<Remote>>,
    /// Offsets and lengths in the region.
    pub pieces: Cow<'a, [(u64, u64)]>,
    pub action: Action,
    /// The id of the region that the local buffer lies in, if the caller has named one, or else zero.
    pub local_region: u64,
}

impl OneSided<'_> {
    pub fn to_kept(&self) -> Box<OneSided<'static>> {
        let (remote, pieces) = (Cow::Owned(Arc::clone(&self.remote)), self.pieces.to_vec().into());
        Box::new(OneSided { remote, pieces, action: self.action, local_region: self.local_region })
    }

    /// The buffer at this end, which is empty for an atomic.
    #[inline]
    pub fn local(&self) -> Data {
        if let Action::Put(data, _) | Action::Get(data) = self.action { data } else { Data::EMPTY }
    }
}
