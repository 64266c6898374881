//! Batches that a port copies to or from a peer's granted memory, with no link and no help from that peer.

use std::borrow::Cow;
use std::sync::Arc;

use laneway_plugin_api::{self as plugin, Class, Code, Operation, Piece};

use super::batch::{Group, Path, piece};
use super::batches::{Batches, MOST_PIECES};
use crate::key::{BatchKey, EndpointId, LinkKey, RequestKey};
use crate::memory::{Action, Data, OneSided, Remote, revoked};
use crate::request::{Started, State};
use crate::rndv::Transfers;
use crate::transport::{Called, Purpose, Transport};
use crate::{Error, Result};

const FALLBACK_WARNING: &str = "a region on this host cannot be reached directly, so its owner must poll to serve it";

/// The port that the last direct access took, and what that depended on.
#[derive(Clone, Copy)]
pub(super) struct KnownPort {
    domain: usize,
    remote: Class,
    local: u32,
    port: usize,
}

/// Hands a port some of a batch's pieces.
///
/// # Safety
/// Their memory and their attachments must stay valid until the call has ended.
unsafe fn call(
    transport: &mut Transport,
    port: usize,
    (key, group): (BatchKey, &Group),
    pieces: &[Piece],
) -> plugin::Result<Called> {
    let local = transport.classes.class(group.class);
    // SAFETY: the caller vouches for the pieces.
    let access = |plugin: &mut plugin::host::Port, token| unsafe { plugin.access(pieces, &local, group.is_put, token) };
    transport.ports.call(port, LinkKey::default(), Purpose::Batch(key), access)
}

impl Batches {
    /// The path of an access that this side can copy by itself, with the region's attachment if that is direct, or the
    /// error of a key that is revoked.
    #[inline]
    pub(super) fn own_path(&self, transfers: &Transfers, access: &OneSided) -> Option<Result<(Path, u64)>> {
        let (Action::Put(data, None) | Action::Get(data)) = access.action else { return None };
        match self.direct_port(transfers, &access.remote, data) {
            Some(found) => Some(found.map(|(port, attachment)| (Path::Direct(port), attachment))),
            None => self
                .can_stage(transfers, &access.remote, data)
                .then(|| Ok((Path::Staged { region: access.remote.key.id }, 0))),
        }
    }

    /// The port that can copy between a region and `data`, and the region's attachment there.
    #[inline]
    pub(super) fn direct_port(
        &self,
        transfers: &Transfers,
        remote: &Remote,
        data: Data,
    ) -> Option<Result<(usize, u64)>> {
        let (attachment, transport) = (remote.attachment.as_ref()?, &transfers.endpoints.transport);
        let (theirs, ours) = (remote.key.class, data.class_index());
        let domain = Arc::as_ptr(&attachment.domain).addr();
        let port = match self.known_port.get().filter(|it| (it.domain, it.remote, it.local) == (domain, theirs, ours)) {
            _ if data.is_packed() || data.has_unknown_class() => return None,
            Some(known) => known.port,
            None => {
                let port = transport.ports.iter().position(|port| {
                    Arc::ptr_eq(port.plugin.domain(), &attachment.domain)
                        && port.model.serving(Operation::DIRECT, theirs, transport.classes.class(ours)).next().is_some()
                })?;
                self.known_port.set(Some(KnownPort { domain, remote: theirs, local: ours, port }));
                port
            }
        };
        match attachment.handle()? {
            Ok(handle) => Some(Ok((port, handle))),
            Err(cause) if cause.code() == Code::Denied => Some(Err(revoked())),
            Err(cause) if cause.code() == Code::Unsupported => None,
            Err(cause) => {
                self.context.0.warn_once(FALLBACK_WARNING, cause);
                None
            }
        }
    }

    /// Copies between a staged batch's bounce buffer and its region, and then ends `step`.
    pub(super) fn copy_staged(
        &mut self,
        transfers: &mut Transfers,
        endpoint: EndpointId,
        step: RequestKey,
        access: &OneSided,
    ) {
        match self
            .direct_port(transfers, &access.remote, access.local())
            .unwrap_or_else(|| Err(Error::failed(FALLBACK_WARNING)))
        {
            Ok((port, attachment)) => {
                let group = Group { is_step: true, ..access.group(endpoint, Path::Direct(port)) };
                self.add(transfers, group, step, access, attachment);
                self.send_held(transfers);
            }
            Err(error) => transfers.requests.finish(step, Err(error)),
        }
    }

    /// Starts a direct access of one range that nothing is held with. It gets requests only if it does not end at once.
    pub(super) fn copy_alone(
        &mut self,
        transfers: &mut Transfers,
        group: Group,
        access: &OneSided,
        attachment: u64,
    ) -> Option<Started> {
        let (Path::Direct(port), &[(offset, length)], Some(local), true) =
            (group.path, &access.pieces[..], access.local().run(), self.stalled.is_empty())
        else {
            return None;
        };
        let (key, piece) = (self.insert_empty(), piece(group.is_put, local, offset, length, attachment));
        // SAFETY: the caller holds both for now. If the call goes on, the batch and its member's request do.
        let called = unsafe { call(&mut transfers.endpoints.transport, port, (key, &group), &[piece]) };
        if matches!(called, Ok(Called::Done)) {
            self.remove_empty(key);
            transfers.endpoints.count_direct(group.endpoint.key, port, !group.is_put, length);
            return Some(Started::Done(0));
        }
        self.set_up(transfers, key, group);
        let (request, batch) = (transfers.requests.start(State::Batched(key, 0), length as usize), &mut self.all[key]);
        batch.push(local, offset, length, attachment);
        batch.admit(request.key(), &access.remote);
        batch.note_call(1, called);
        self.copy(transfers, key);
        Some(Started::Pending(request))
    }

    pub(super) fn copy(&mut self, transfers: &mut Transfers, key: BatchKey) {
        let (Group { endpoint, path, .. }, request) = (self.all[key].group, self.all[key].request);
        let is_behind = self.stalled.back().is_some_and(|&last| self.all[last].group.path == path);
        if is_behind || !self.advance(transfers, key) {
            self.stalled.push_back(key);
            transfers.endpoints.transport.ports.hurry();
        }
        if self.all.contains_key(key) {
            transfers.endpoints.note_own_access(endpoint.key, request);
        }
    }

    /// Makes a batch's calls, and says whether none is left.
    fn advance(&mut self, transfers: &mut Transfers, key: BatchKey) -> bool {
        let is_wanted = self.check_wanted(transfers, key).is_ok();
        let (batch, transport) = (&mut *self.all[key], &mut transfers.endpoints.transport);
        let Group { class, path: Path::Direct(port), .. } = batch.group else { return true };
        let (local, theirs) = (transport.classes.class(class), batch.runs().next().map(|(_, it)| it.key.class));
        let claims = theirs.and_then(|it| transport.ports[port].model.serving(Operation::DIRECT, it, local).next());
        let most = claims.map_or(1, |it| it.max_list as usize);
        if !is_wanted {
            batch.failure = Some(Code::Failed.because("the endpoint has ended"));
        }
        while batch.posted < batch.pieces.len() && batch.failure.is_none() {
            let next = &batch.pieces[batch.posted..batch.pieces.len().min(batch.posted + most)];
            let pieces: Cow<[Piece]> = match batch.removed > 0 {
                true => next.iter().filter(|piece| piece.length > 0).copied().collect(),
                false => next.into(),
            };
            let called = match &*pieces {
                [] => Ok(Called::Done),
                // SAFETY: the batch holds the attachments, and its members' requests the memory, until the call ends.
                pieces => unsafe { call(transport, port, (key, &batch.group), pieces) },
            };
            if !batch.note_call(next.len(), called) {
                return false;
            }
        }
        batch.is_posted = true;
        self.conclude(transfers, key);
        true
    }

    /// Tries stalled batches again until one stays so, and returns how many went on.
    pub fn retry_stalled(&mut self, transfers: &mut Transfers) -> usize {
        let mut moved = 0;
        while let Some(key) = self.stalled.pop_front() {
            if !self.advance(transfers, key) {
                self.stalled.push_front(key);
                break;
            }
            moved += 1;
        }
        moved
    }

    #[inline]
    pub fn is_stalled(&self) -> bool {
        !self.stalled.is_empty()
    }

    pub fn on_call(&mut self, transfers: &mut Transfers, key: BatchKey, result: plugin::Result<()>) {
        let Some(batch) = self.all.get_mut(key) else { return };
        batch.pending -= 1;
        batch.failure = batch.failure.take().or(result.err());
        self.conclude(transfers, key);
    }

    /// Ends a batch once its calls have. What has failed is tried again: region by region, or else through the target.
    fn conclude(&mut self, transfers: &mut Transfers, key: BatchKey) {
        let Some(batch) = self.all.get_mut(key).filter(|batch| batch.is_posted && batch.pending == 0) else { return };
        let (Group { endpoint, is_put, path, is_step, .. }, failure) = (batch.group, batch.failure.take());
        let Some(cause) = failure else {
            if let Path::Direct(port) = path {
                transfers.endpoints.count_direct(endpoint.key, port, !is_put, batch.bytes);
            }
            return self.end(transfers, key, Ok(()));
        };
        if let Err(error) = self.check_wanted(transfers, key) {
            return self.end(transfers, key, Err(error));
        }
        let batch = &self.all[key];
        let is_lasting = matches!(cause.code(), Code::RefusedClasses | Code::Unreachable | Code::Unsupported);
        match cause.code() {
            code if batch.has_several_regions() && (is_lasting || code == Code::Denied) => {
                self.retry(transfers, key, usize::MAX, |_| path)
            }
            Code::Denied => self.end(transfers, key, Err(Error::Denied(cause.text().into()))),
            _ => {
                if is_lasting {
                    batch.runs().filter_map(|(_, remote)| remote.attachment.as_ref()).for_each(|it| it.give_up());
                }
                self.context.0.warn_once(FALLBACK_WARNING, &cause);
                if is_step {
                    self.end(transfers, key, Err(Error::failed(cause)));
                } else {
                    self.retry(transfers, key, MOST_PIECES, Path::to_target);
                }
            }
        }
    }
}
