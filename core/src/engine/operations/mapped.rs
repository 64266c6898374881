//! Accesses to a peer's region that this process has mapped. They are the CPU's own loads and stores.

use laneway_plugin_api::Span;

use super::Remote;
use crate::engine::connection::Operation;
use crate::engine::{EndpointId, Engine, RequestKey, Started};
use crate::memory::{Access, Data, Served};
use crate::wire::AtomicRequest;
use crate::{Error, Result};

/// An access to a mapped region.
pub(in crate::engine) struct Mapped {
    remote: Served,
    action: Action,
}

pub(super) enum Action {
    Put(Data),
    Get(Data),
    Atomic(AtomicRequest),
}

impl Mapped {
    /// Returns an atomic's old value, or zero.
    fn run(&self) -> Result<u64> {
        let remote = self.remote.data;
        match self.action {
            Action::Put(local) => copy_on_host(&local, &remote)?,
            Action::Get(local) => copy_on_host(&remote, &local)?,
            Action::Atomic(request) => {
                // SAFETY: the word was checked against the mapping, which `remote` holds.
                return remote.flat().and_then(|word| unsafe { request.apply(word) }).ok_or_else(misaligned);
            }
        }
        Ok(0)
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
    pub(super) fn open_mapping(&mut self, id: EndpointId, remote: &Remote) -> Option<Span> {
        let mapping = remote.mapping.as_ref()?;
        let connection = self.connections.get(id.connection).filter(|connection| connection.id == id)?;
        (connection.order.is_unfenced() && !connection.has_failed()).then_some(mapping.span)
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
            .then(|| (address, mapping.address.wrapping_add(offset as usize)))
    }

    pub(super) fn access_mapped(&mut self, id: EndpointId, remote: Result<Served>, action: Action) -> Started {
        let length = if let Action::Put(local) | Action::Get(local) = action { local.length } else { 0 };
        let mapped = match remote {
            Ok(remote) => Mapped { remote, action },
            Err(error) => return self.refuse(error),
        };
        if self.connection(id).is_ok_and(|connection| connection.order.is_unfenced() && !connection.has_failed()) {
            return mapped.run().map_or_else(|error| self.refuse(error), Started::Done);
        }
        self.post(id, length, Operation::Mapped(Box::new(mapped)))
    }

    pub(in crate::engine) fn run_mapped(&mut self, request: RequestKey, mapped: &Mapped) {
        let result = mapped.run().map(|old| self.requests.update(request, |it| it.status.word = old));
        self.finish(request, result);
    }
}
