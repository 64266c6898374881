//! Put, get and atomics, at the initiator: on a mapping, by an adapter, or else through the target's worker.

use std::sync::Arc;

use laneway_plugin_api::Span;
use smallvec::SmallVec;

use super::Arrival;
use crate::engine::connection::{Message, Operation};
use crate::engine::link::{Owner, Packet};
use crate::engine::requests::State;
use crate::engine::{ConnectionKey, EndpointId, Engine, RequestKey, Started, Status, id_of, key_of};
use crate::memory::{Access, Adapters, Data, Key, Mapping, Served, copy};
use crate::wire::{self, AtomicRequest, Control, Kind, MAX_REMOTE_PIECES, RemoteAccess};
use crate::{Error, Result};

/// A peer's region, as its key describes it.
#[derive(Clone)]
pub(crate) struct Remote {
    pub key: Key,
    pub mapping: Option<Arc<Mapping>>,
}

/// What awaits the peer's answer.
pub(in crate::engine) enum Question {
    Get(Data),
    Atomic,
    /// An eager synchronous send.
    Match,
}

/// An access to a mapped region.
pub(in crate::engine) struct Mapped {
    remote: Served,
    action: Action,
}

/// An access that an adapter may be able to carry out.
pub(in crate::engine) enum Direct {
    /// A put or a get of these pieces, and how the target would serve it.
    Transfer(Arc<Adapters>, SmallVec<[(u64, u64); 1]>, Operation),
    Atomic(Arc<Adapters>, AtomicRequest),
}

impl Remote {
    fn direct_or(&self, pieces: &[(u64, u64)], served: Operation) -> Operation {
        match &self.key.adapters {
            Some(adapters) => Operation::Direct(Box::new(Direct::Transfer(adapters.clone(), pieces.into(), served))),
            None => served,
        }
    }
}

enum Action {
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
    /// The mapping, if an access to it need not wait.
    #[inline(always)]
    fn open_mapping(&mut self, id: EndpointId, remote: &Remote) -> Option<Span> {
        let mapping = remote.mapping.as_ref()?;
        let connection = self.connections.get(id.connection).filter(|connection| connection.id == id)?;
        (connection.order.is_unfenced() && !connection.has_failed()).then_some(mapping.span)
    }

    /// The two addresses of a put or a get that is a plain copy.
    #[inline(always)]
    fn plain_copy(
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

    #[inline(always)]
    pub fn put(&mut self, id: EndpointId, remote: &Remote, offset: u64, data: Data) -> Started {
        let Some((local, mapped)) = self.plain_copy(id, remote, Access::WRITE, offset, &data) else {
            return self.put_list(id, remote, &[(offset, data.length as u64)], data.rebuilt(), None);
        };
        // SAFETY: the range was checked against the key, and the mapping is as long as that says.
        unsafe { copy(local, mapped, data.length) };
        Started::Done(0)
    }

    #[inline(always)]
    pub fn get(&mut self, id: EndpointId, remote: &Remote, offset: u64, sink: Data) -> Started {
        let Some((local, mapped)) = self.plain_copy(id, remote, Access::READ, offset, &sink) else {
            return self.get_list(id, remote, &[(offset, sink.length as u64)], sink.rebuilt());
        };
        // SAFETY: as for a put.
        unsafe { copy(mapped, local, sink.length) };
        Started::Done(0)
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
            return self.refuse(error);
        }
        // Once the data is stored, the put must be past cancelling, so its notification has to leave at once.
        let is_clear = self.connection(id).is_ok_and(|connection| connection.fast.below > 0);
        let can_map = data.is_host() && (notify.is_none() || (is_clear && self.open_mapping(id, remote).is_some()));
        if let Some(mapping) = remote.mapping.as_ref().filter(|_| can_map) {
            let stored =
                self.access_mapped(id, Served::mapping(mapping, &remote.key, Access::WRITE, pieces), Action::Put(data));
            let (Started::Done(_), Some(_)) = (stored, notify) else { return stored };
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            // An empty put needs no credit, where a tagged message might wait for the target to receive it.
            let header = wire::encode(&RemoteAccess { secret: remote.key.secret, pieces: [(0, 0)].into(), notify });
            let notice = Message::new(Kind::PUT, remote.key.id, header, Data::EMPTY);
            return self.post(id, data.length, Operation::Message(notice));
        }
        let header =
            wire::encode(&RemoteAccess { secret: remote.key.secret, pieces: SmallVec::from_slice(pieces), notify });
        let message =
            Message { destination: Some(remote.key.class), ..Message::new(Kind::PUT, remote.key.id, header, data) };
        let served = Operation::Message(message);
        // Only the target's worker can deliver a notification, so it may as well serve the data.
        self.post(id, data.length, if notify.is_some() { served } else { remote.direct_or(pieces, served) })
    }

    #[inline(never)]
    pub fn get_list(&mut self, id: EndpointId, remote: &Remote, pieces: &[(u64, u64)], sink: Data) -> Started {
        if let Err(error) = check(&remote.key, Access::READ, pieces, sink.length) {
            return self.refuse(error);
        }
        if let Some(mapping) = remote.mapping.as_ref().filter(|_| sink.is_host()) {
            return self.access_mapped(
                id,
                Served::mapping(mapping, &remote.key, Access::READ, pieces),
                Action::Get(sink),
            );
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
        match mapping.and_then(|mapping| unsafe { request.apply(mapping.address) }) {
            Some(old) => Started::Done(if fetches { old } else { 0 }),
            None => self.post_atomic(id, remote, request, fetches),
        }
    }

    #[inline(never)]
    fn post_atomic(&mut self, id: EndpointId, remote: &Remote, request: AtomicRequest, fetches: bool) -> Started {
        let Remote { key, mapping } = remote;
        if let Err(error) = key.check_word(request.offset, request.width) {
            return self.refuse(error);
        }
        if let Some(adapters) = key.atomic_adapters() {
            return self.post(id, 0, Operation::Direct(Box::new(Direct::Atomic(adapters.clone(), request))));
        }
        if let Some(mapping) = mapping {
            let word = Served::mapping(mapping, key, Access::ATOMIC, &[(request.offset, request.width.into())]);
            return self.access_mapped(id, word, Action::Atomic(AtomicRequest { offset: 0, ..request }));
        }
        let atomic = Control::Atomic { id: None, region: key.id, secret: key.secret, request };
        self.post(id, 0, Operation::Ask(Box::new(atomic), fetches.then_some(Question::Atomic)))
    }

    fn access_mapped(&mut self, id: EndpointId, remote: Result<Served>, action: Action) -> Started {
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

    /// Starts an access whose turn has come, or hands it back if it has to wait.
    pub(in crate::engine) fn run_direct(
        &mut self,
        key: ConnectionKey,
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

    /// Sends a get or an atomic to its target.
    pub(in crate::engine) fn ask(
        &mut self,
        key: ConnectionKey,
        request: RequestKey,
        mut control: Control,
        question: Option<Question>,
        may_hold: bool,
    ) {
        match &mut control {
            Control::Get { id, .. } => *id = id_of(request),
            Control::Atomic { id, .. } => *id = question.is_some().then(|| id_of(request)),
            _ => {}
        }
        let mut packet = Packet::new(Kind::CONTROL, 0, wire::encode(&control));
        packet.may_hold = may_hold;
        // The target applies an atomic as it arrives, but reads a get's bytes only as it sends them.
        self.note_one_sided(key, question.is_some().then_some(request), !matches!(question, Some(Question::Get(_))));
        let connection = &mut self.connections[key];
        let control = connection.control;
        connection.sent.messages += 1;
        match question {
            Some(question) => {
                connection.questions.insert(request, question);
                self.requests.set_state(request, State::Asking(key));
            }
            None => {
                packet.owner = Owner::Request(request);
                self.requests.set_state(request, State::Leaving(control));
            }
        }
        self.push(control, packet);
    }

    /// The buffer of the get that a reply is for, if it is still wanted and `suits`.
    pub(super) fn take_get(&mut self, reply: &Arrival, suits: impl FnOnce(&Data) -> bool) -> Option<Data> {
        let (questions, request) =
            (&mut self.connections.get_mut(reply.source.connection)?.questions, key_of(reply.word));
        let &Question::Get(sink) = questions.get(&request)? else { return None };
        suits(&sink).then(|| questions.remove(&request)).map(|_| sink)
    }

    pub(in crate::engine) fn on_answer(&mut self, key: ConnectionKey, request: RequestKey, result: Result<u64>) {
        let result = match (self.connections[key].questions.remove(&request), result) {
            (None, _) => return,
            (Some(Question::Get(_)), Ok(_)) => Err(Error::failed("the peer answered a get with no data")),
            (Some(Question::Match), Ok(_)) => Ok(()),
            (_, result) => {
                result.map(|old| self.requests.update(request, |it| it.status = Status { word: old, ..it.status }))
            }
        };
        self.finish(request, result);
    }

    pub(in crate::engine) fn cancel_question(&mut self, key: ConnectionKey, request: RequestKey, why: Error) {
        let question = self.connections.get_mut(key).and_then(|connection| connection.questions.remove(&request));
        self.finish(
            request,
            Err(if matches!(question, Some(Question::Atomic | Question::Match)) { Error::Abandoned } else { why }),
        );
    }

    pub(in crate::engine) fn fail_questions(&mut self, key: ConnectionKey, error: &Error) {
        for request in std::mem::take(&mut self.connections[key].questions).into_keys() {
            self.finish(request, Err(error.clone()));
        }
    }
}
