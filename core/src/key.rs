//! The names by which modules, peers and plugins refer to a worker's objects.
//!
//! Each goes stale safely, so a late event for something that has ended finds nothing.

use slotmap::{Key, KeyData, new_key_type};

new_key_type! {
    pub(crate) struct EndpointKey;
    pub(crate) struct LinkKey;
    pub(crate) struct AccessKey;
    pub(crate) struct BatchKey;
    pub(crate) struct CallKey;
    pub(crate) struct JobKey;
    pub(crate) struct SendKey;
    pub(crate) struct SendPieceKey;
    pub(crate) struct FetchKey;
    pub(crate) struct FetchPieceKey;
}

/// A key as a peer or a plugin holds it.
#[inline]
pub(crate) fn id_of(key: impl Key) -> u64 {
    key.data().as_ffi()
}

#[inline]
pub(crate) fn key_of<K: Key>(id: u64) -> K {
    KeyData::from_ffi(id).into()
}

/// A request's place in the pool, counted from one, and above that the version of the place. Zero names nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestKey(pub u64);

impl RequestKey {
    pub const NONE: RequestKey = RequestKey(0);
}

/// Names an endpoint without borrowing its worker. See [`Worker::endpoint`](crate::Worker::endpoint).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EndpointId {
    pub(crate) key: EndpointKey,
    /// Changes when the user closes the endpoint.
    pub(crate) handle: u64,
    /// What a receive from this peer names: the peer's worker and the channel, so that its messages outlive the endpoint.
    pub(crate) origin: u64,
}

/// Plain words, for a caller in another language to hold. Words that never were an id name a closed endpoint.
#[doc(hidden)]
impl From<[u64; 3]> for EndpointId {
    #[inline]
    fn from([key, handle, origin]: [u64; 3]) -> EndpointId {
        EndpointId { key: key_of(key), handle, origin }
    }
}

#[doc(hidden)]
impl From<EndpointId> for [u64; 3] {
    #[inline]
    fn from(id: EndpointId) -> [u64; 3] {
        [id_of(id.key), id.handle, id.origin]
    }
}
