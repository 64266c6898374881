//! Batches between this side's device memory and a peer's host memory on this host, with no help from that peer.
//!
//! They pass through a bounce buffer: a memory engine copies between that and the device, and a mapping or a direct access
//! between that and the region. Neither step waits for a peer, so a worker stages one batch at a time.

use std::borrow::Cow;
use std::collections::VecDeque;

use laneway_plugin_api::{Class, Operation, Piece};

use super::batch::{Batch, Group, Path};
use super::batches::MOST_PIECES;
use super::{Batches, mapped};
use crate::device::Devices;
use crate::event::Interceptor;
use crate::key::BatchKey;
use crate::limits::bound;
use crate::memory::{Action, Backing, Data, OneSided, Remote};
use crate::rndv::Transfers;
use crate::transport::Transport;
use crate::{Error, Result};

const BOUNCE_BUFFER: u64 = 2 << 20;

struct BounceBuffer {
    /// The local memory that it serves.
    local: Class,
    memory: Backing,
    class: Class,
}

#[derive(Default)]
pub(super) struct Staged {
    /// The first is under way.
    batches: VecDeque<BatchKey>,
    /// How much of its next piece has been through the bounce buffer.
    taken: u64,
    /// The parts of its pieces that are in there now.
    loaded: Vec<Piece>,
    /// They are kept, since freeing pinned memory waits for the program's kernels.
    buffers: Vec<BounceBuffer>,
}

impl Staged {
    pub fn is_running(&self, key: BatchKey) -> bool {
        self.batches.front() == Some(&key)
    }

    /// Takes as much of a batch as the bounce buffer holds.
    fn load(&mut self, batch: &mut Batch) {
        let mut room = bound(BOUNCE_BUFFER);
        while let Some(&piece) = batch.pieces.get(batch.posted).filter(|_| room > 0) {
            let (source, destination) = (piece.source + self.taken, piece.destination + self.taken);
            let length = room.min(piece.length - self.taken);
            self.loaded.extend((length > 0).then_some(Piece { source, destination, length, ..piece }));
            (room, self.taken) = (room - length, self.taken + length);
            if self.taken == piece.length {
                (batch.posted, self.taken) = (batch.posted + 1, 0);
            }
        }
    }

    /// The first byte and the class of the bounce buffer for `local` memory. It is pinned if an engine can do that.
    fn buffer(&mut self, transport: &Transport, local: Class) -> Result<(*mut u8, Class)> {
        if let Some(known) = self.buffers.iter().find(|it| it.local == local) {
            return Ok((known.memory.span().address, known.class));
        }
        let pinned = transport.ports.iter().find_map(|port| {
            let copies = |&&class: &&Class| port.model.serving(Operation::COPY, local, class).next().is_some();
            let class = *port.model.staging.iter().filter(|class| class.is_host()).find(copies)?;
            Some((Backing::allocate(port.plugin.domain(), &class, BOUNCE_BUFFER as usize).ok()?, class))
        });
        let (memory, class) = match pinned {
            Some(pinned) => pinned,
            None => (Backing::heap(BOUNCE_BUFFER as usize)?, Class::HOST),
        };
        let first = memory.span().address;
        self.buffers.push(BounceBuffer { local, memory, class });
        Ok((first, class))
    }
}

/// Has the worker call [`Batches::on_staged`] before the current call returns.
fn wake(transfers: &Transfers) {
    transfers.requests.finish(transfers.requests.start_internal(Some(Interceptor::Staged)), Ok(()));
}

impl Batches {
    /// Whether an access between a region and `data` can go through the bounce buffer.
    #[inline]
    pub(super) fn can_stage(&self, transfers: &Transfers, remote: &Remote, data: Data) -> bool {
        !data.is_host()
            && !data.has_unknown_class()
            && remote.key.class.is_host()
            && self.context.0.access_policy.route.is_none()
            && (remote.mapping.is_some() || self.direct_port(transfers, remote, Data::EMPTY).is_some())
    }

    pub(super) fn stage(&mut self, transfers: &mut Transfers, key: BatchKey) {
        if self.staged.batches.is_empty() {
            wake(transfers);
        }
        self.staged.batches.push_back(key);
        transfers.endpoints.note_own_access(self.all[key].group.endpoint.key, self.all[key].request);
    }

    /// A step of the first staged batch has ended. What cannot be staged goes through the target.
    pub fn on_staged(&mut self, transfers: &mut Transfers, devices: &mut Devices, result: Result<()>) {
        let Some(&key) = self.staged.batches.front() else { return };
        match result.and_then(|()| self.start_step(transfers, devices, key)) {
            Ok(true) => return,
            Err(Error::Failed(_) | Error::NoRoute(_)) => self.retry(transfers, key, MOST_PIECES, Path::to_target),
            result => self.end(transfers, key, result.map(drop)),
        }
        self.staged.batches.pop_front();
        self.staged.loaded.clear();
        self.staged.taken = 0;
        if !self.staged.batches.is_empty() {
            wake(transfers);
        }
    }

    /// Fills or empties the bounce buffer, and says whether anything was left to do.
    fn start_step(&mut self, transfers: &mut Transfers, devices: &mut Devices, key: BatchKey) -> Result<bool> {
        let fills = self.staged.loaded.is_empty();
        if fills {
            self.staged.load(&mut self.all[key]);
        }
        let pieces = if fills { self.staged.loaded.clone() } else { std::mem::take(&mut self.staged.loaded) };
        let remote = self.all[key].runs().next().map(|(_, remote)| remote.clone());
        let Some(remote) = remote.filter(|_| !pieces.is_empty()) else { return Ok(false) };
        self.check_wanted(transfers, key)?;
        let (Group { endpoint, is_put, class, .. }, transport) =
            (self.all[key].group, &mut transfers.endpoints.transport);
        let local = transport.classes.class(class);
        let (first, class) = self.staged.buffer(transport, local)?;
        let step = transfers.requests.start_internal(Some(Interceptor::Staged));
        if is_put == fills {
            let copies = pieces.into_iter().scan(first.expose_provenance() as u64, |next, piece| {
                let bounced = std::mem::replace(next, *next + piece.length);
                Some(if is_put { Piece { destination: bounced, ..piece } } else { Piece { source: bounced, ..piece } })
            });
            devices.copy_pieces(
                transport,
                step,
                copies.collect(),
                if is_put { (local, class) } else { (class, local) },
            );
            return Ok(true);
        }
        // SAFETY: the pieces fit into the buffer, which outlives every batch.
        let data = unsafe { Data::host(first, pieces.iter().map(|piece| piece.length as usize).sum()) };
        let ranges = pieces.iter().map(|piece| (if is_put { piece.destination } else { piece.source }, piece.length));
        let action = if is_put { Action::Put(data, None) } else { Action::Get(data) };
        let access = OneSided { remote: Cow::Owned(remote), pieces: ranges.collect(), action, local_region: 0 };
        if access.is_mapped() {
            transfers.requests.finish(step, mapped::carry_out(&access).map(drop));
        } else {
            self.copy_staged(transfers, endpoint, step, &access);
        }
        Ok(true)
    }
}
