//! Put, get and atomics, at the initiator: on a mapping, by a direct or a staged copy, by an adapter, or else through the target's worker.

mod batch;
mod batches;
mod direct;
mod mapped;
mod rails;
mod relay;
mod route;
mod staged;
mod target;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use batch::{Group, LONGEST_MEMBER, Next, Path};
pub(crate) use batches::Batches;
pub(crate) use relay::Relays;
use smallvec::{SmallVec, smallvec};
pub(crate) use target::{Target, on_reply, place_reply};

use crate::endpoint::{Answer, Endpoints, Message, NoLink, Operation, Way, cost_of_pieces};
use crate::key::{EndpointId, EndpointKey, RequestKey};
use crate::memory::{Access, Action, Adapters, Data, OneSided, Remote};
use crate::message::cost_of;
use crate::request::{Started, State};
use crate::rndv::Transfers;
use crate::wire::{self, Control, Kind, MAX_REMOTE_PIECES, RemoteAccess};
use crate::{Error, Result};

impl OneSided<'_> {
    #[inline]
    fn check(&self) -> Result<()> {
        match (self.action, &self.pieces[..]) {
            (Action::Put(data, _) | Action::Get(data), &[(offset, length)]) if length == data.length as u64 => {
                self.remote.key.check(self.right(), offset, length)
            }
            _ => self.check_any(),
        }
    }

    fn check_any(&self) -> Result<()> {
        let (key, count, local) = (&self.remote.key, self.pieces.len(), self.local().length);
        if let Action::Atomic(atomic, _) = self.action {
            return key.check_word(atomic.offset, atomic.width);
        }
        if count > MAX_REMOTE_PIECES {
            return Err(Error::invalid(format_args!(
                "{count} remote pieces are more than the {MAX_REMOTE_PIECES} allowed"
            )));
        }
        let total: u128 = self.pieces.iter().map(|&(_, length)| u128::from(length)).sum();
        let total = u64::try_from(total).map_err(|_| Error::invalid("the lengths in a list overflow when added up"))?;
        key.check_all(self.right(), &self.pieces)?;
        let mismatch =
            || Error::invalid(format_args!("the remote pieces have {total} bytes, and the local buffer {local}"));
        if total == local as u64 { Ok(()) } else { Err(mismatch()) }
    }

    fn right(&self) -> Access {
        match self.action {
            Action::Put(..) => Access::WRITE,
            Action::Get(_) => Access::READ,
            Action::Atomic(..) => Access::ATOMIC,
        }
    }

    /// The adapters that may carry it out. Only the target's worker can deliver a notification.
    fn adapters(&self) -> Option<&Arc<Adapters>> {
        match self.action {
            Action::Put(_, Some(_)) => None,
            Action::Put(..) | Action::Get(_) => self.remote.key.adapters.as_ref(),
            Action::Atomic(atomic, _) => self.remote.key.atomic_adapters(atomic.width),
        }
    }

    fn is_mapped(&self) -> bool {
        let is_for_the_cpu = match self.action {
            Action::Put(data, None) | Action::Get(data) => data.is_host(),
            Action::Put(_, Some(_)) => false,
            Action::Atomic(..) => self.adapters().is_none(),
        };
        is_for_the_cpu && self.remote.mapping.is_some()
    }

    /// Whether it may be joined with others into one access that waits in the endpoint's queue.
    #[inline]
    fn can_join(&self, endpoints: &Endpoints, key: EndpointKey) -> bool {
        let (Action::Put(data, None) | Action::Get(data)) = self.action else { return false };
        // An adapter would have to register each piece of a list, unless they all lie in one region.
        let lacks_registration = |adapters: &Arc<Adapters>| {
            self.local_region == 0 && endpoints[key].lane.is_none_or(|it| endpoints.key_on(key, it, adapters).is_some())
        };
        self.pieces.len() == 1
            && data.run().is_some()
            && (1..=LONGEST_MEMBER).contains(&data.length)
            && !data.has_unknown_class()
            && !self.is_mapped()
            && !self.remote.key.adapters.as_ref().is_some_and(lacks_registration)
    }

    #[inline]
    fn group(&self, endpoint: EndpointId, path: Path) -> Group {
        let (is_put, class) = (matches!(self.action, Action::Put(..)), self.local().class_index());
        Group { endpoint, is_put, class, path, is_step: false }
    }

    fn range(&self, notify: Option<u64>) -> RemoteAccess {
        RemoteAccess { secret: self.remote.key.secret, pieces: self.pieces[..].into(), notify }
    }

    fn message(&self, data: Data, notify: Option<u64>) -> Message {
        let (key, header) = (&self.remote.key, wire::encode(&self.range(notify)));
        Message { destination: Some((key.class, self.pieces.len())), ..Message::new(Kind::PUT, key.id, header, data) }
    }
}

/// What one access is posted with.
pub(crate) struct Initiator<'a> {
    pub transfers: &'a mut Transfers,
    pub batches: &'a mut Batches,
    pub endpoint: EndpointId,
    /// See [`OneSided::local_region`].
    pub local_region: u64,
}

impl Initiator<'_> {
    /// Posts a put or a get of one range.
    #[inline(never)]
    fn post_range<const IS_PUT: bool>(self, remote: &Arc<Remote>, offset: u64, data: Data) -> Started {
        let next =
            Next { endpoint: self.endpoint, is_put: IS_PUT, remote, offset, data, local_region: self.local_region };
        match self.batches.append(self.transfers, next) {
            Some(request) => Started::Pending(request),
            None => self.post(
                remote,
                &[(offset, data.length as u64)],
                if IS_PUT { Action::Put(data, None) } else { Action::Get(data) },
            ),
        }
    }

    /// Posts any access.
    #[inline(never)]
    pub fn post(self, remote: &Arc<Remote>, pieces: &[(u64, u64)], action: Action) -> Started {
        let Initiator { transfers, batches, endpoint: id, local_region } = self;
        let access = OneSided { remote: Cow::Borrowed(remote), pieces: pieces.into(), action, local_region };
        if let Err(error) = access.check() {
            return transfers.requests.refuse(error);
        }
        let endpoint = transfers.endpoints.find(id).ok().filter(|it| it.end_of_output().is_none());
        let (is_usable, is_unfenced) = endpoint.map_or((false, false), |it| (true, it.is_unfenced()));
        let (path, attachment) = match batches.own_path(transfers, &access) {
            Some(Ok(own)) if is_unfenced => own,
            Some(Err(error)) if is_unfenced => {
                note_denial(&mut transfers.endpoints, id.key, &access, &error);
                return transfers.requests.refuse(error);
            }
            None if is_usable && access.can_join(&transfers.endpoints, id.key) => {
                let local_region = if remote.key.adapters.is_some() { local_region } else { 0 };
                (Path::Queue { region: remote.key.id, local_region }, 0)
            }
            _ => return post_alone(transfers, id, access),
        };
        let is_held = batches.holds(transfers, id.key);
        if !is_held && path.is_queue() {
            return post_alone(transfers, id, access);
        }
        if !is_held && let Some(started) = batches.copy_alone(transfers, access.group(id, path), &access, attachment) {
            return started;
        }
        let request = transfers.requests.start(State::Detached, access.local().length);
        batches.add(transfers, access.group(id, path), request.key(), &access, attachment);
        // A list is a burst of its own.
        if !is_held || pieces.len() > 1 {
            batches.send_held(transfers);
        }
        Started::Pending(request)
    }
}

/// Nobody need wait for a put or an atomic that fetches nothing, so the next flush reports that it was denied.
fn note_denial(endpoints: &mut Endpoints, key: EndpointKey, access: &OneSided, error: &Error) {
    if let (Error::Denied(_), Action::Put(..) | Action::Atomic(_, false)) = (error, access.action) {
        endpoints.record_denial(key, error.clone());
    }
}

/// Posts an access that is in no batch.
#[inline(never)]
fn post_alone(transfers: &mut Transfers, id: EndpointId, mut access: OneSided) -> Started {
    let endpoint = transfers.endpoints.find(id).ok();
    let (is_unfenced, is_clear) = endpoint.map_or((false, false), |it| (it.is_unfenced(), it.is_clear()));
    let length = access.local().length;
    if is_unfenced && access.is_mapped() {
        let ran = mapped::run(&mut transfers.endpoints, id.key, &access);
        return ran.map_or_else(|error| transfers.requests.refuse(error), Started::Done);
    }
    // Once the data is stored, the put must be past cancelling, so its notification has to leave at once.
    if let Action::Put(data, notify @ Some(_)) = access.action
        && is_unfenced
        && is_clear
        && data.is_host()
        && access.remote.mapping.as_ref().is_some_and(|mapping| mapping.is_live())
    {
        if let Err(error) = mapped::run(&mut transfers.endpoints, id.key, &access) {
            return transfers.requests.refuse(error);
        }
        fence(Ordering::SeqCst);
        // An empty put needs no credit, where a tagged message might wait for the target to receive it.
        (access.pieces, access.action) = (Cow::Borrowed(&[(0, 0)][..]), Action::Put(Data::EMPTY, notify));
    }
    // One that this side could copy by itself is here only to wait for a fence.
    let is_near = access.remote.attachment.is_some() || access.remote.mapping.is_some();
    if is_clear && !access.local().has_unknown_class() && (is_unfenced || !is_near) {
        let request = transfers.requests.start(State::Detached, length);
        if start_remote(transfers, id.key, request.key(), &access, true) {
            return Started::Pending(request);
        }
        transfers.requests.collect(request);
    }
    transfers.endpoints.post(id, length, Operation::Access(access.to_kept()))
}

/// Starts an access whose turn has come, and says whether it did or has to wait. It may leave a batch held.
pub(crate) fn start(
    (transfers, batches): (&mut Transfers, &mut Batches),
    key: EndpointKey,
    request: RequestKey,
    access: &mut OneSided,
    may_hold: bool,
) -> bool {
    if let Action::Put(data, _) | Action::Get(data) = &mut access.action
        && !transfers.requests.claim_buffer(request, data)
    {
        return false;
    }
    let Some(own) = batches.own_path(transfers, access) else {
        return start_remote(transfers, key, request, access, may_hold);
    };
    if !transfers.endpoints.may_bypass_target(key) {
        return false;
    }
    match own {
        Ok((path, attachment)) => {
            let group = access.group(transfers.endpoints[key].id, path);
            batches.add(transfers, group, request, access, attachment);
        }
        Err(error) => {
            note_denial(&mut transfers.endpoints, key, access, &error);
            transfers.requests.finish(request, Err(error));
        }
    }
    true
}

/// The same for one that is not copied directly, and whose buffer may be touched.
fn start_remote(
    transfers: &mut Transfers,
    key: EndpointKey,
    request: RequestKey,
    access: &OneSided,
    may_hold: bool,
) -> bool {
    let endpoints = &mut transfers.endpoints;
    if endpoints[key].is_connecting() && !access.is_mapped() {
        return false;
    }
    if (access.is_mapped() || access.adapters().is_some()) && !endpoints.may_bypass_target(key) {
        return false;
    }
    if access.is_mapped() {
        let ran = mapped::run(endpoints, key, access).map(|old| transfers.requests.set_word(request, old));
        transfers.requests.finish(request, ran);
        return true;
    }
    if let Some(adapters) = access.adapters() {
        let shares = match access.action {
            Action::Atomic(atomic, _) => match endpoints.link_for_atomics(key, adapters, atomic.width) {
                Ok((link, remote_key)) => smallvec![(link, remote_key, 0..0)],
                Err(NoLink::Connecting) if endpoints[key].is_loop => return false,
                Err(NoLink::Unreachable) if endpoints[key].is_loop => {
                    transfers.requests.finish(request, Err(endpoints.no_route_for_atomics(key, adapters)));
                    return true;
                }
                // A link that is coming up needs the target too, and to wait for it would hold up all that follows.
                Err(NoLink::Connecting) => smallvec![],
                Err(NoLink::Unreachable) => {
                    endpoints.note_relaying(key, adapters);
                    smallvec![]
                }
            },
            _ => rails::shares(endpoints, key, adapters, access),
        };
        // One link may manage what several cannot register.
        let alone = (shares.len() > 1).then(|| smallvec![(shares[0].0, shares[0].1, 0..access.local().length)]);
        let mut prepare = |shares: SmallVec<[rails::Share; 1]>| {
            let parts = shares.iter().map(|share| endpoints.transport.prepare_access(share.clone(), adapters, access));
            Some((parts.collect::<Option<SmallVec<[_; 1]>>>().filter(|it| !it.is_empty())?, shares))
        };
        if let Some((parts, shares)) = prepare(shares).or_else(|| prepare(alone?)) {
            endpoints.count_access(key, Some(request), false);
            for (link, _, range) in shares {
                endpoints.note_adapter_bytes(key, link, matches!(access.action, Action::Put(..)), range.len());
            }
            endpoints.transport.start_access(request, parts.into_iter());
            return true;
        }
    }
    let cost = match access.action {
        Action::Put(data, notify) => {
            return transfers.start(key, request, access.message(data, notify), may_hold).is_none();
        }
        Action::Get(_) => cost_of_pieces(access.pieces.len()),
        Action::Atomic(_, false) if access.adapters().is_none() => 0,
        Action::Atomic(..) => cost_of(0),
    };
    let has_room = endpoints.enter_window(key, cost);
    if has_room {
        ask(endpoints, key, request, access, may_hold);
    }
    has_room
}

/// Has the target's worker serve a get or an atomic.
fn ask(endpoints: &mut Endpoints, key: EndpointKey, request: RequestKey, access: &OneSided, may_hold: bool) {
    let (id, region, secret) = (request.0, access.remote.key.id, access.remote.key.secret);
    let Action::Atomic(atomic, fetches) = access.action else {
        let get = wire::encode(&Control::Get { id, region, access: access.range(None) });
        return endpoints.ask(
            key,
            request,
            (Kind::CONTROL, 0, &get),
            (Some(Answer::Data(access.local())), false),
            may_hold,
        );
    };
    // The target applies an atomic of its CPU's as it arrives. It reads a get's bytes, or relays an atomic, only later.
    let (id, order) = (if fetches { id } else { 0 }, (fetches.then_some(Answer::Word), access.adapters().is_none()));
    atomic.with_prefix((region, secret), |prefix| {
        endpoints.ask(key, request, (Kind::ATOMIC, id, prefix), order, may_hold)
    });
}

/// Has the target serve what this side could not carry out. It is under way already, so it cannot wait for the window.
pub(crate) fn on_refused(transfers: &mut Transfers, key: EndpointKey, request: RequestKey, access: &OneSided) {
    if let Err(error) = transfers.endpoints.check_usable(key) {
        return transfers.requests.finish(request, Err(error));
    }
    let Action::Put(data, _) = access.action else { return ask(&mut transfers.endpoints, key, request, access, false) };
    // A flush may have passed it by now, so a put must itself last until it is in place.
    transfers.send_as(key, request, access.message(data, None), Way::RENDEZVOUS, false);
    // Some of it may have been written.
    transfers.commit(request);
}
