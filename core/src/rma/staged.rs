//! Puts and gets between this side's device memory and a peer's host memory on this host, with no help from that peer.
//!
//! They pass through a bounce buffer: a memory engine copies between that and the device, and a mapping or a direct access
//! between that and the region. Neither step waits for a peer, so a worker stages one access at a time.

use std::borrow::Cow;
use std::collections::VecDeque;

use laneway_plugin_api::{Class, Operation, Piece};

use super::{Batches, mapped, note_denial, on_refused};
use crate::device::Devices;
use crate::event::Interceptor;
use crate::key::{EndpointId, EndpointKey, RequestKey};
use crate::limits::bound;
use crate::memory::{Action, Backing, Data, OneSided};
use crate::request::State;
use crate::rndv::Transfers;
use crate::transport::Transport;
use crate::{Error, Result};

const BOUNCE_BUFFER: u64 = 2 << 20;

struct Job {
    endpoint: EndpointId,
    request: RequestKey,
    access: Box<OneSided<'static>>,
    /// What has yet to enter the bounce buffer: local addresses, each with an offset and a length.
    left: VecDeque<(u64, u64, u64)>,
    /// What is in it, with the same fields.
    loaded: Vec<(u64, u64, u64)>,
    is_given_up: bool,
}

impl Job {
    fn load(&mut self) {
        let mut room = bound(BOUNCE_BUFFER);
        while room > 0
            && let Some((local, offset, length)) = self.left.pop_front()
        {
            let taken = length.min(room);
            if taken < length {
                self.left.push_front((local + taken, offset + taken, length - taken));
            }
            self.loaded.push((local, offset, taken));
            room -= taken;
        }
    }
}

#[derive(Default)]
pub(super) struct Staged {
    job: Option<Job>,
    /// The endpoints whose queues wait for its end.
    waiting: Vec<EndpointKey>,
    /// For each class of local memory. They are kept, since freeing pinned memory waits for the program's kernels.
    buffers: Vec<(Class, Backing, Class)>,
}

impl Staged {
    pub fn is_idle(&self) -> bool {
        self.job.is_none()
    }

    /// Starts an access, or says that it has to wait.
    pub fn start(
        &mut self,
        transfers: &mut Transfers,
        key: EndpointKey,
        request: RequestKey,
        access: &OneSided,
    ) -> bool {
        if !transfers.endpoints.may_bypass_target(key) {
            return false;
        }
        if self.job.is_some() {
            if !self.waiting.contains(&key) {
                self.waiting.push(key);
            }
            return false;
        }
        let (endpoint, mut left) = (transfers.endpoints[key].id, VecDeque::new());
        access.local().pair_with(&access.pieces, |local, offset, length| {
            left.push_back((local.expose_provenance() as u64, offset, length))
        });
        self.job =
            Some(Job { endpoint, request, access: access.to_kept(), left, loaded: Vec::new(), is_given_up: false });
        transfers.endpoints.note_own_access(key, request);
        transfers.requests.set_state(request, State::Committed);
        transfers.requests.finish(transfers.requests.start_internal(Some(Interceptor::Staged)), Ok(()));
        true
    }

    pub fn give_up(&mut self, key: EndpointKey) {
        self.job.iter_mut().for_each(|job| job.is_given_up |= job.endpoint.key == key);
    }

    /// The first byte and the class of the bounce buffer for `local` memory. It is pinned if an engine can do that.
    fn buffer(&mut self, transport: &Transport, local: Class) -> Result<(*mut u8, Class)> {
        if let Some((_, memory, class)) = self.buffers.iter().find(|it| it.0 == local) {
            return Ok((memory.span().address, *class));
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
        self.buffers.push((local, memory, class));
        Ok((first, class))
    }

    fn end(&mut self, transfers: &mut Transfers, result: Result<()>) {
        let Some(Job { endpoint, request, access, is_given_up, .. }) = self.job.take() else { return };
        match result {
            Err(Error::Failed(_) | Error::NoRoute(_)) if !is_given_up => {
                on_refused(transfers, endpoint.key, request, &access)
            }
            Err(error) => {
                note_denial(&mut transfers.endpoints, endpoint.key, &access, &error);
                transfers.requests.finish(request, Err(error));
            }
            Ok(()) => transfers.requests.finish(request, Ok(())),
        }
        self.waiting.drain(..).for_each(|key| transfers.endpoints.resume(key));
    }
}

impl Batches {
    /// Whether an access goes through the bounce buffer.
    pub(super) fn is_staged(&self, transfers: &Transfers, access: &OneSided) -> bool {
        let (Action::Put(data, None) | Action::Get(data)) = access.action else { return false };
        let is_granted = || {
            let on_host = OneSided { action: Action::Get(Data::EMPTY), ..access.borrowed() };
            self.direct_port(transfers, &on_host).is_some()
        };
        !data.is_host()
            && !data.has_unknown_class()
            && access.remote.key.class.is_host()
            && self.context.0.access_policy.route.is_none()
            && (access.remote.mapping.is_some() || is_granted())
    }

    /// A step of the staged access has ended.
    pub fn on_staged(&mut self, transfers: &mut Transfers, devices: &mut Devices, result: Result<()>) {
        match result.and_then(|()| self.start_step(transfers, devices)) {
            Ok(true) => {}
            result => self.staged.end(transfers, result.map(drop)),
        }
    }

    /// Fills or empties the bounce buffer, and says whether anything was left to do.
    fn start_step(&mut self, transfers: &mut Transfers, devices: &mut Devices) -> Result<bool> {
        let Some(job) = self.staged.job.as_mut().filter(|job| job.left.len() + job.loaded.len() > 0) else {
            return Ok(false);
        };
        transfers.endpoints.check_usable(job.endpoint.key)?;
        if job.is_given_up {
            return Err(Error::Closed);
        }
        let (is_put, fills) = (matches!(job.access.action, Action::Put(..)), job.loaded.is_empty());
        let pieces = if fills { (job.load(), job.loaded.clone()).1 } else { std::mem::take(&mut job.loaded) };
        let (endpoint, remote) = (job.endpoint, job.access.remote.clone());
        let local = transfers.endpoints.transport.classes.class(job.access.local().class_index());
        let (first, class) = self.staged.buffer(&transfers.endpoints.transport, local)?;
        let step = transfers.requests.start_internal(Some(Interceptor::Staged));
        if is_put == fills {
            let copies = pieces.iter().scan(first.expose_provenance() as u64, |next, &(local, _, length)| {
                let bounced = std::mem::replace(next, *next + length);
                let (source, destination) = if is_put { (local, bounced) } else { (bounced, local) };
                Some(Piece { source, destination, length, registration: 0 })
            });
            let classes = if is_put { (local, class) } else { (class, local) };
            devices.copy_pieces(&mut transfers.endpoints.transport, step, copies.collect(), classes);
            return Ok(true);
        }
        // SAFETY: the pieces fit into the buffer, which outlives the job.
        let data = unsafe { Data::host(first, pieces.iter().map(|it| it.2 as usize).sum()) };
        let pieces = Cow::Owned(pieces.iter().map(|&(_, offset, length)| (offset, length)).collect());
        let action = if is_put { Action::Put(data, None) } else { Action::Get(data) };
        let access = OneSided { remote, pieces, action, local_region: 0 };
        if access.is_mapped() {
            let ran = mapped::run(&mut transfers.endpoints, endpoint.key, &access);
            transfers.requests.finish(step, ran.map(drop));
        } else {
            self.copy_staged(transfers, endpoint, step, &access);
        }
        Ok(true)
    }
}
