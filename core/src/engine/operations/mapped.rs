//! Accesses to a peer's region that this process has mapped. They are the CPU's own loads and stores.

use std::sync::Arc;

use super::Remote;
use crate::engine::connection::Operation;
use crate::engine::{EndpointId, EndpointKey, Engine, RequestKey, Started};
use crate::memory::{Access, Data, Key, RegionMapping, Served};
use crate::wire::AtomicRequest;
use crate::{Error, Result};

/// An access to a mapped region.
pub(in crate::engine) struct Mapped {
    remote: Served,
    mapping: Arc<RegionMapping>,
    action: Action,
}

pub(super) enum Action {
    Put(Data),
    Get(Data),
    /// With whether it fetches.
    Atomic(AtomicRequest, bool),
}

impl Mapped {
    /// Returns an atomic's old value, or zero.
    fn run(&self) -> Result<u64> {
        self.mapping.check()?;
        let remote = self.remote.data;
        let old = match self.action {
            Action::Put(local) => return copy_on_host(&local, &remote).map(|()| 0),
            Action::Get(local) => copy_on_host(&remote, &local).map(|()| 0),
            // SAFETY: the word was checked against the mapping, which is held.
            Action::Atomic(request, _) => unsafe { request.apply(self.mapping.span().address) }.ok_or_else(misaligned),
        };
        // What was read as the region was freed may be zeros.
        self.mapping.check().and(old)
    }

    /// Whether its caller need not wait for it, and relies on a flush.
    fn is_told_by_flush(&self) -> bool {
        matches!(self.action, Action::Put(_) | Action::Atomic(_, false))
    }
}

/// Copies between two host buffers of one length, packed or not.
pub(super) fn copy_on_host(from: &Data, to: &Data) -> Result<()> {
    if from.is_packed() || to.is_packed() {
        return to.fill(0, &from.to_vec(0, from.length)?);
    }
    from.copy_to(to);
    Ok(())
}

fn misaligned() -> Error {
    Error::invalid("the word is not aligned")
}

impl Engine {
    /// The mapping, if an access to it need not wait.
    #[inline(always)]
    pub(super) fn open_mapping<'r>(&mut self, id: EndpointId, remote: &'r Remote) -> Option<&'r RegionMapping> {
        let mapping = remote.mapping.as_deref().filter(|mapping| mapping.is_live())?;
        let connection = self.connections.get(id.key).filter(|connection| connection.id == id)?;
        (connection.order.is_unfenced() && !connection.has_failed()).then_some(mapping)
    }

    /// The two addresses of a put or a get that is a plain copy.
    #[inline(always)]
    pub(super) fn plain_copy(
        &mut self,
        id: EndpointId,
        remote: &Remote,
        needed: Access,
        offset: u64,
        local: &Data,
    ) -> Option<(*mut u8, *mut u8)> {
        let (mapping, address) = (self.open_mapping(id, remote)?, local.flat()?);
        remote
            .key
            .allows(needed, offset, local.length as u64)
            .then(|| (address, mapping.span().address.wrapping_add(offset as usize)))
    }

    pub(super) fn access_mapped(
        &mut self,
        id: EndpointId,
        (mapping, key): (&Arc<RegionMapping>, &Key),
        pieces: &[(u64, u64)],
        action: Action,
    ) -> Started {
        let (needed, length) = match action {
            Action::Put(local) => (Access::WRITE, local.length),
            Action::Get(local) => (Access::READ, local.length),
            Action::Atomic(..) => (Access::ATOMIC, 0),
        };
        let mapped = match Served::mapping(mapping, key, needed, pieces) {
            Ok(remote) => Mapped { remote, mapping: mapping.clone(), action },
            Err(error) => return self.requests.refuse(error),
        };
        if self.connection(id).is_ok_and(|connection| connection.order.is_unfenced() && !connection.has_failed()) {
            return self.run_now(id.key, &mapped).map_or_else(|error| self.requests.refuse(error), Started::Done);
        }
        self.post(id, length, Operation::Mapped(Box::new(mapped)))
    }

    fn run_now(&mut self, key: EndpointKey, mapped: &Mapped) -> Result<u64> {
        mapped.run().inspect_err(|error| {
            if mapped.is_told_by_flush() && matches!(error, Error::Denied(_)) {
                self.blame(key, None, error);
            }
        })
    }

    pub(in crate::engine) fn run_mapped(&mut self, key: EndpointKey, request: RequestKey, mapped: &Mapped) {
        let result =
            self.run_now(key, mapped).map(|old| self.requests.get(request).into_iter().for_each(|it| it.word.set(old)));
        self.requests.finish(request, result);
    }
}
