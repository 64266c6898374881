//! Batches that a port copies to or from a peer's granted memory, with no link and no help from that peer.

use std::borrow::Cow;
use std::sync::Arc;

use laneway_plugin_api::{self as plugin, Code, Operation, Piece};

use super::batch::{Kinship, Way};
use super::batches::{Batches, MOST_PIECES};
use crate::key::{BatchKey, LinkKey};
use crate::memory::{Action, OneSided, revoked};
use crate::rndv::Transfers;
use crate::transport::{Called, Purpose};
use crate::{Error, Result};

const FALL: &str = "a region on this host cannot be reached directly, so its owner must poll to serve it";

impl Batches {
    /// The port that can copy an access and the region's attachment there, or the error of a key that is revoked.
    #[inline]
    pub(super) fn direct_way(&self, transfers: &Transfers, access: &OneSided) -> Option<Result<(usize, u64)>> {
        let (attachment, transport) = (access.remote.attachment.as_ref()?, &transfers.endpoints.transport);
        let (Action::Put(data, None) | Action::Get(data)) = access.action else { return None };
        let (theirs, ours) = (access.remote.key.class, data.class_index());
        let known = self
            .known_way
            .get()
            .filter(|it| (it.0, it.1, it.2) == (Arc::as_ptr(&attachment.domain).addr(), theirs, ours));
        let port = match known {
            _ if data.is_packed() || data.has_unknown_class() => return None,
            Some((.., port)) => port,
            None => {
                let port = transport.ports.iter().position(|port| {
                    Arc::ptr_eq(port.plugin.domain(), &attachment.domain)
                        && port.model.serving(Operation::DIRECT, theirs, transport.classes.class(ours)).next().is_some()
                })?;
                self.known_way.set(Some((Arc::as_ptr(&attachment.domain).addr(), theirs, ours, port)));
                port
            }
        };
        match attachment.handle()? {
            Ok(handle) => Some(Ok((port, handle))),
            Err(cause) if cause.code() == Code::Denied => Some(Err(revoked())),
            Err(cause) if cause.code() == Code::Unsupported => None,
            Err(cause) => (self.context.0.warn_once(FALL, cause), None).1,
        }
    }

    /// Starts a batch, unless its endpoint has ended while it was held.
    pub(super) fn copy(&mut self, transfers: &mut Transfers, key: BatchKey) {
        let (Kinship { endpoint, way, .. }, carrier) = (self.all[key].kinship, self.all[key].carrier);
        if let Some(error) =
            transfers.endpoints.get(endpoint.key).map_or(Some(Error::Closed), |it| it.failure().cloned())
        {
            return self.end(transfers, key, Err(error));
        }
        let is_behind = self.stalled.back().is_some_and(|&last| self.all[last].kinship.way == way);
        if is_behind || !self.advance(transfers, key) {
            self.stalled.push_back(key);
            transfers.endpoints.transport.ports.hurry();
        }
        if self.all.contains_key(key) {
            transfers.endpoints.note_own_access(endpoint.key, carrier);
        }
    }

    /// Makes a batch's calls, and says whether none is left.
    fn advance(&mut self, transfers: &mut Transfers, key: BatchKey) -> bool {
        let (batch, transport) = (&mut *self.all[key], &mut transfers.endpoints.transport);
        let Kinship { is_put, class, way: Way::Direct(port), .. } = batch.kinship else { return true };
        let (local, theirs) = (transport.classes.class(class), batch.runs().next().map(|(_, it)| it.key.class));
        let claims = theirs.and_then(|it| transport.ports[port].model.serving(Operation::DIRECT, it, local).next());
        let most = claims.map_or(1, |it| it.max_list as usize);
        while batch.posted < batch.pieces.len() && batch.failure.is_none() {
            let next = &batch.pieces[batch.posted..batch.pieces.len().min(batch.posted + most)];
            let pieces: Cow<[Piece]> = match batch.struck > 0 {
                true => next.iter().filter(|piece| piece.length > 0).copied().collect(),
                false => next.into(),
            };
            // SAFETY: the batch holds the attachments, and its members' requests the memory, until the call ends.
            let access =
                |plugin: &mut plugin::host::Port, token| unsafe { plugin.access(&pieces, &local, is_put, token) };
            match (!pieces.is_empty())
                .then(|| transport.ports.call(port, LinkKey::default(), Purpose::Batch(key), access))
            {
                Some(Ok(Called::Busy)) => return false,
                Some(Ok(Called::Pending(_))) => batch.pending += 1,
                Some(Ok(Called::Done)) | None => {}
                Some(Err(cause)) => batch.failure = Some(cause),
            }
            batch.posted += next.len();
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
        let (way, Some(cause)) = (batch.kinship.way, batch.failure.take()) else {
            return self.end(transfers, key, Ok(()));
        };
        match cause.code() {
            Code::Denied if batch.runs().nth(1).is_some() => self.retry(transfers, key, usize::MAX, |_| way),
            Code::Denied => self.end(transfers, key, Err(Error::Denied(cause.text().into()))),
            code => {
                if matches!(code, Code::RefusedClasses | Code::Unreachable | Code::Unsupported) {
                    batch.runs().filter_map(|(_, remote)| remote.attachment.as_ref()).for_each(|it| it.give_up());
                }
                self.context.0.warn_once(FALL, &cause);
                self.retry(transfers, key, MOST_PIECES, |remote| Way::Queue(remote.key.id, 0));
            }
        }
    }
}
