//! Accesses to a peer's region that this process has mapped. They are the CPU's own loads and stores.

use std::sync::Arc;

use super::Initiator;
use crate::endpoint::Endpoints;
use crate::key::{EndpointId, EndpointKey};
use crate::memory::{Access, Action, Data, OneSided, Remote, Served, copy_mapped};
use crate::request::Started;
use crate::rndv::Transfers;
use crate::wire::AtomicRequest;
use crate::{Error, Result};

/// The region's first byte, if an access to one range of it is allowed, and need not wait.
#[inline(always)]
fn open(
    transfers: &Transfers,
    id: EndpointId,
    remote: &Remote,
    right: Access,
    (offset, length): (u64, u64),
) -> Option<*mut u8> {
    let mapping = remote.mapping.as_deref().filter(|mapping| mapping.is_live())?;
    let is_unfenced = transfers.endpoints.get(id.key).is_some_and(|it| it.id.handle == id.handle && it.is_unfenced());
    (is_unfenced && remote.key.allows(right, offset, length)).then(|| mapping.span().address)
}

/// Whether what was just read through the mapping is the region's. What is read as that is freed may be zeros.
#[inline(always)]
fn is_still_mapped(remote: &Remote) -> bool {
    remote.mapping.as_ref().is_some_and(|mapping| mapping.is_live())
}

impl Initiator<'_> {
    #[inline(always)]
    pub fn put(self, remote: &Arc<Remote>, offset: u64, data: Data) -> Started {
        let range = (offset, data.length as u64);
        let Some((local, first)) = data.flat().zip(open(self.transfers, self.endpoint, remote, Access::WRITE, range))
        else {
            return self.rebuilt().post_range::<true>(remote, offset, data.rebuilt());
        };
        // SAFETY: the range was checked against the key, and the mapping is as long as that says.
        unsafe { copy_mapped::<true>(local, first.add(offset as usize), data.length) };
        Started::Done(0)
    }

    #[inline(always)]
    pub fn get(self, remote: &Arc<Remote>, offset: u64, sink: Data) -> Started {
        let range = (offset, sink.length as u64);
        if let Some((local, first)) = sink.flat().zip(open(self.transfers, self.endpoint, remote, Access::READ, range))
        {
            // SAFETY: as for a put.
            unsafe { copy_mapped::<false>(local, first.add(offset as usize), sink.length) };
            if is_still_mapped(remote) {
                return Started::Done(0);
            }
        }
        self.rebuilt().post_range::<false>(remote, offset, sink.rebuilt())
    }

    #[inline(always)]
    pub fn atomic(self, remote: &Arc<Remote>, atomic: AtomicRequest, fetches: bool) -> Started {
        let range = (atomic.offset, atomic.width.into());
        let first = open(self.transfers, self.endpoint, remote, Access::ATOMIC, range);
        let first = first.filter(|_| remote.key.atomic_adapters(atomic.width).is_none());
        // SAFETY: as for a put.
        match first.and_then(|first| unsafe { atomic.apply(first) }) {
            Some(_) if !fetches => Started::Done(0),
            Some(old) if is_still_mapped(remote) => Started::Done(old),
            _ => self.rebuilt().post(remote, &[range], Action::Atomic(atomic, fetches)),
        }
    }

    /// A copy made field by field. Handing that to a call off the short path lets the original stay in registers.
    #[inline(always)]
    fn rebuilt(self) -> Self {
        let Initiator { transfers, batches, endpoint: EndpointId { key, handle, origin }, local_region } = self;
        Initiator { transfers, batches, endpoint: EndpointId { key, handle, origin }, local_region }
    }
}

/// Like [`carry_out`], for an access that is in no batch.
pub(super) fn run(endpoints: &mut Endpoints, key: EndpointKey, access: &OneSided) -> Result<u64> {
    carry_out(access).inspect_err(|error| super::note_denial(endpoints, key, access, error))
}

/// Carries out an access of any shape, and returns an atomic's old value or zero.
pub(super) fn carry_out(access: &OneSided) -> Result<u64> {
    let mapping = access.remote.mapping.as_ref().ok_or(Error::Closed)?;
    let remote = Served::mapping(mapping, &access.remote.key, access.right(), &access.pieces)?;
    mapping.check().and_then(|()| match access.action {
        Action::Put(local, _) => local.copy_to(&remote.data).map(|()| 0),
        Action::Get(local) => remote.data.copy_to(&local).and(mapping.check()).map(|()| 0),
        // SAFETY: the word was checked against the mapping, which is held.
        Action::Atomic(atomic, _) => match unsafe { atomic.apply(mapping.span().address) } {
            Some(old) => mapping.check().map(|()| old),
            None => Err(Error::invalid("the word is not aligned")),
        },
    })
}
