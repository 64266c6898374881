//! Put, get and atomics, at the initiator: on a mapping, by an adapter, or else through the target's worker.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Question;
use super::mapped::Action;
use crate::engine::connection::{Message, Operation};
use crate::engine::{EndpointId, EndpointKey, Engine, RequestKey, Started};
use crate::memory::{Access, Adapters, Data, Key, RegionMapping, copy_mapped};
use crate::wire::{self, AtomicRequest, Control, Kind, MAX_REMOTE_PIECES, RemoteAccess};
use crate::{Error, Result};

/// A peer's region, as its key describes it.
#[derive(Clone)]
pub(crate) struct Remote {
    pub key: Key,
    pub mapping: Option<Arc<RegionMapping>>,
}

/// An access that an adapter may be able to carry out.
pub(in crate::engine) enum Direct {
    /// A put or a get of these pieces, and how the target would serve it.
    Transfer(Arc<Adapters>, SmallVec<[(u64, u64); 1]>, Operation),
    Atomic(Arc<Adapters>, AtomicRequest),
}

impl Remote {
    /// Whether what was just read through the mapping is the region's.
    #[inline(always)]
    fn is_still_mapped(&self) -> bool {
        self.mapping.as_ref().is_some_and(|mapping| mapping.is_live())
    }

    fn direct_or(&self, pieces: &[(u64, u64)], served: Operation) -> Operation {
        match &self.key.adapters {
            Some(adapters) => Operation::Direct(Box::new(Direct::Transfer(adapters.clone(), pieces.into(), served))),
            None => served,
        }
    }
}

fn check(key: &Key, needed: Access, pieces: &[(u64, u64)], local: usize) -> Result<()> {
    if pieces.len() > MAX_REMOTE_PIECES {
        return Err(Error::invalid(format_args!(
            "{} remote pieces are more than the {MAX_REMOTE_PIECES} allowed",
            pieces.len()
        )));
    }
    let total: u128 = pieces.iter().map(|&(_, length)| u128::from(length)).sum();
    let total = u64::try_from(total).map_err(|_| Error::invalid("the lengths in a list overflow when added up"))?;
    key.check_all(needed, pieces)?;
    if total == local as u64 {
        Ok(())
    } else {
        Err(Error::invalid(format_args!("the remote pieces have {total} bytes, and the local buffer {local}")))
    }
}

impl Engine {
    #[inline(always)]
    pub fn put(&mut self, id: EndpointId, remote: &Remote, offset: u64, data: Data) -> Started {
        let Some((local, mapped)) = self.plain_copy(id, remote, Access::WRITE, offset, &data) else {
            return self.put_list(id, remote, &[(offset, data.length as u64)], data.rebuilt(), None);
        };
        // SAFETY: the range was checked against the key, and the mapping is as long as that says.
        unsafe { copy_mapped::<true>(local, mapped, data.length) };
        Started::Done(0)
    }

    #[inline(always)]
    pub fn get(&mut self, id: EndpointId, remote: &Remote, offset: u64, sink: Data) -> Started {
        if let Some((local, mapped)) = self.plain_copy(id, remote, Access::READ, offset, &sink) {
            // SAFETY: as for a put.
            unsafe { copy_mapped::<false>(local, mapped, sink.length) };
            if remote.is_still_mapped() {
                return Started::Done(0);
            }
        }
        self.get_list(id, remote, &[(offset, sink.length as u64)], sink.rebuilt())
    }

    #[inline(never)]
    pub fn put_list(
        &mut self,
        id: EndpointId,
        remote: &Remote,
        pieces: &[(u64, u64)],
        data: Data,
        notify: Option<u64>,
    ) -> Started {
        if let Err(error) = check(&remote.key, Access::WRITE, pieces, data.length) {
            return self.requests.refuse(error);
        }
        // Once the data is stored, the put must be past cancelling, so its notification has to leave at once.
        let is_clear = self.connection(id).is_ok_and(|connection| connection.fast.below > 0);
        let can_map = data.is_host() && (notify.is_none() || (is_clear && self.open_mapping(id, remote).is_some()));
        if let Some(mapping) = remote.mapping.as_ref().filter(|_| can_map) {
            let stored = self.access_mapped(id, (mapping, &remote.key), pieces, Action::Put(data));
            let (Started::Done(_), Some(_)) = (stored, notify) else { return stored };
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            // An empty put needs no credit, where a tagged message might wait for the target to receive it.
            let header = wire::encode(&RemoteAccess { secret: remote.key.secret, pieces: [(0, 0)].into(), notify });
            let notice = Message::new(Kind::PUT, remote.key.id, header, Data::EMPTY);
            return self.post(id, data.length, Operation::Message(notice));
        }
        let header =
            wire::encode(&RemoteAccess { secret: remote.key.secret, pieces: SmallVec::from_slice(pieces), notify });
        let message = Message {
            destination: Some(remote.key.class),
            pieces: pieces.len(),
            ..Message::new(Kind::PUT, remote.key.id, header, data)
        };
        let served = Operation::Message(message);
        // Only the target's worker can deliver a notification, so it may as well serve the data.
        self.post(id, data.length, if notify.is_some() { served } else { remote.direct_or(pieces, served) })
    }

    #[inline(never)]
    pub fn get_list(&mut self, id: EndpointId, remote: &Remote, pieces: &[(u64, u64)], sink: Data) -> Started {
        if let Err(error) = check(&remote.key, Access::READ, pieces, sink.length) {
            return self.requests.refuse(error);
        }
        if let Some(mapping) = remote.mapping.as_ref().filter(|_| sink.is_host()) {
            return self.access_mapped(id, (mapping, &remote.key), pieces, Action::Get(sink));
        }
        let access = RemoteAccess { secret: remote.key.secret, pieces: SmallVec::from_slice(pieces), notify: None };
        let get = Control::Get { id: 0, region: remote.key.id, access };
        self.post(id, sink.length, remote.direct_or(pieces, Operation::Ask(Box::new(get), Some(Question::Get(sink)))))
    }

    #[inline(always)]
    pub fn atomic(&mut self, id: EndpointId, remote: &Remote, request: AtomicRequest, fetches: bool) -> Started {
        let mapping = self
            .open_mapping(id, remote)
            .filter(|_| remote.key.allows(Access::ATOMIC, request.offset, request.width.into()))
            .filter(|_| remote.key.atomic_adapters().is_none());
        // SAFETY: the word was checked against the key, and the mapping is as long as that says.
        match mapping.and_then(|mapping| unsafe { request.apply(mapping.span().address) }) {
            Some(_) if !fetches => Started::Done(0),
            Some(old) if remote.is_still_mapped() => Started::Done(old),
            _ => self.post_atomic(id, remote, request, fetches),
        }
    }

    #[inline(never)]
    fn post_atomic(&mut self, id: EndpointId, remote: &Remote, request: AtomicRequest, fetches: bool) -> Started {
        let Remote { key, mapping } = remote;
        if let Err(error) = key.check_word(request.offset, request.width) {
            return self.requests.refuse(error);
        }
        if let Some(adapters) = key.atomic_adapters() {
            return self.post(id, 0, Operation::Direct(Box::new(Direct::Atomic(adapters.clone(), request))));
        }
        if let Some(mapping) = mapping {
            let word = [(request.offset, request.width.into())];
            return self.access_mapped(id, (mapping, key), &word, Action::Atomic(request, fetches));
        }
        let atomic = Control::Atomic { id: None, region: key.id, secret: key.secret, request };
        self.post(id, 0, Operation::Ask(Box::new(atomic), fetches.then_some(Question::Atomic)))
    }

    /// Starts an access whose turn has come, or hands it back if it has to wait.
    pub(in crate::engine) fn run_direct(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        direct: Box<Direct>,
        may_hold: bool,
    ) -> Option<Operation> {
        match *direct {
            Direct::Transfer(adapters, pieces, served) => {
                let served = self.start_direct(key, request, (&adapters, &pieces), served)?;
                self.start(key, request, served, may_hold)
            }
            Direct::Atomic(ref adapters, ref atomic) => {
                (!self.start_adapter_atomic(key, request, adapters, atomic)).then_some(Operation::Direct(direct))
            }
        }
    }
}
