//! Gathering the puts and gets that are posted between two polls into batches, and ending their requests.
//!
//! A few accesses leave at once, since their caller may go on to compute. In a long burst, or after one, they are held
//! until the next step of progress, flush, fence, close or message, or until their batch is full.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use laneway_plugin_api::Operation as Hop;
use slotmap::{SecondaryMap, SlotMap};

use super::batch::{Batch, Group, Next, Path};
use super::direct::KnownPort;
use super::staged::Staged;
use crate::endpoint::{Operation, WINDOW, cost_of_pieces};
use crate::event::Interceptor;
use crate::inspect::{Census, Entry, Via};
use crate::key::{BatchKey, EndpointKey, RequestKey};
use crate::limits::bound;
use crate::memory::{OneSided, Remote};
use crate::request::{Pooled, Requests, State};
use crate::rndv::Transfers;
use crate::{Context, Error, Map, Result};

/// A burst is long beyond this many accesses on one endpoint.
const FEW: usize = 8;
/// A batch that goes through the endpoint's queue is full at this many pieces or bytes.
pub(super) const MOST_PIECES: usize = 1024;
const MOST_BYTES: u64 = 2 << 20;
/// How many empty batches are kept, so that steady traffic allocates nothing.
const SPARE: usize = 16;

/// An endpoint's accesses since the same release.
#[derive(Default)]
struct Burst {
    release: u64,
    count: usize,
    follows_long: bool,
}

/// A batch that takes more members, and when it is full.
#[derive(Clone, Copy)]
struct Open {
    key: BatchKey,
    most_pieces: usize,
    most_bytes: u64,
}

impl Open {
    #[inline]
    fn is_full(&self, batch: &Batch) -> bool {
        batch.pieces.len() >= self.most_pieces || batch.bytes >= self.most_bytes
    }
}

pub(crate) struct Batches {
    pub(super) all: SlotMap<BatchKey, Box<Batch>>,
    /// Those that take more members, in order and by group.
    held: Vec<BatchKey>,
    open: Map<Group, BatchKey>,
    /// The one that took the last member, if it is open.
    last: Option<Open>,
    /// Direct ones that found their port busy.
    pub(super) stalled: VecDeque<BatchKey>,
    pub(super) known_port: Cell<Option<KnownPort>>,
    pub(super) staged: Staged,
    /// By endpoint: the cost of the retries that its target is serving. They cannot wait for the window.
    retrying: SecondaryMap<EndpointKey, u64>,
    bursts: SecondaryMap<EndpointKey, Burst>,
    releases: u64,
    /// An access has been counted since the last release.
    is_due: bool,
    #[expect(clippy::vec_box, reason = "they go back into the map")]
    spare: Vec<Box<Batch>>,
    pub(super) context: Context,
}

impl Batches {
    pub fn new(context: Context) -> Batches {
        let (all, held, open, last, stalled, known_port) = Default::default();
        let (staged, retrying, bursts, releases, is_due, spare) = Default::default();
        Batches {
            all,
            held,
            open,
            last,
            stalled,
            known_port,
            staged,
            retrying,
            bursts,
            releases,
            is_due,
            spare,
            context,
        }
    }

    pub fn carriers(&self) -> impl Iterator<Item = RequestKey> {
        self.all.values().map(|batch| batch.request)
    }

    /// Adds the members, once the modules that hold the carriers have said where those are.
    pub fn list_waits(&self, requests: &Requests, census: &mut Census) {
        for Batch { group, members, request, .. } in self.all.values().map(|it| &**it).filter(|it| !it.group.is_step) {
            let unknown = ("it is held, to go with others at the next poll", Via::Unknown);
            let (stage, via) = census.carriers.get(request).cloned().flatten().unwrap_or(unknown);
            for member in members.iter().filter_map(|member| requests.get(member.request)) {
                let entry = Entry::new(&member, if group.is_put { "put" } else { "get" }, group.endpoint.key, stage);
                census.add_request(entry.via(via.clone()));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Counts an access, and says whether it is to be held.
    #[inline]
    pub(super) fn holds(&mut self, transfers: &mut Transfers, endpoint: EndpointKey) -> bool {
        if !std::mem::replace(&mut self.is_due, true) {
            transfers.endpoints.transport.ports.hurry();
        }
        let Some(burst) = self.bursts.entry(endpoint).map(|entry| entry.or_default()) else { return false };
        if burst.release != self.releases {
            *burst = Burst { release: self.releases, count: 0, follows_long: burst.count > FEW };
        }
        burst.count += 1;
        burst.follows_long || burst.count > FEW
    }

    /// The fast path of a long burst: appends an access to the open batch, if its endpoint, region, direction and class
    /// of memory are those of the last one.
    #[inline(always)]
    pub(super) fn append(&mut self, transfers: &mut Transfers, next: Next) -> Option<Pooled> {
        let (open, length) = (self.last?, next.data.length);
        let batch = self.all.get_mut(open.key).filter(|batch| batch.members.len() > FEW)?;
        let (local, attachment) = next.data.run().zip(batch.attachment_for(&next))?;
        let request = transfers.requests.start(State::Batched(open.key, batch.members.len() as u32), length);
        batch.push(local, next.offset, length as u64, attachment);
        batch.add_member(request.key());
        if open.is_full(batch) {
            self.send_off(transfers, open.key);
        }
        Some(request)
    }

    /// Makes an access a member of the open batch of its group, and sends that off if it is then full.
    pub(super) fn add(
        &mut self,
        transfers: &mut Transfers,
        group: Group,
        request: RequestKey,
        access: &OneSided,
        attachment: u64,
    ) {
        let open @ Open { key, .. } = match self.last {
            Some(last) if self.all[last.key].group == group => last,
            _ => self.open(transfers, group, &access.remote),
        };
        let (batch, data) = (&mut *self.all[key], access.local());
        match (&access.pieces[..], data.run()) {
            (&[(offset, length)], Some(local)) => batch.push(local, offset, length, attachment),
            (ranges, _) => batch.push_list(data, ranges, attachment),
        }
        let member = batch.admit(request, &access.remote);
        batch.attachment = attachment;
        transfers.requests.set_state(request, State::Batched(key, member as u32));
        if open.is_full(batch) {
            self.send_off(transfers, key);
        }
    }

    #[inline(never)]
    fn open(&mut self, transfers: &mut Transfers, group: Group, remote: &Remote) -> Open {
        let key = self.open.get(&group).copied().unwrap_or_else(|| {
            let key = self.create(transfers, group);
            self.open.insert(group, key);
            self.held.push(key);
            let entry = group.path.is_queue().then(|| (self.all[key].request, Operation::Batch(key)));
            transfers.endpoints.hold_back(group.endpoint.key, entry);
            key
        });
        let Path::Direct(port) = group.path else {
            return *self.last.insert(Open { key, most_pieces: MOST_PIECES, most_bytes: bound(MOST_BYTES) });
        };
        let transport = &transfers.endpoints.transport;
        let local = transport.classes.class(group.class);
        let limits = transport.ports[port].model.serving(Hop::DIRECT, remote.key.class, local).next();
        let (most_pieces, bytes) = limits.map_or((1, 0), |it| (it.max_list as usize, it.piece_size));
        *self.last.insert(Open { key, most_pieces, most_bytes: if bytes == 0 { u64::MAX } else { bytes } })
    }

    fn create(&mut self, transfers: &Transfers, group: Group) -> BatchKey {
        let key = self.insert_empty();
        self.set_up(transfers, key, group);
        key
    }

    pub(super) fn insert_empty(&mut self) -> BatchKey {
        self.all.insert(self.spare.pop().unwrap_or_default())
    }

    /// Takes back an empty batch that was never set up.
    pub(super) fn remove_empty(&mut self, key: BatchKey) {
        self.spare.extend(self.all.remove(key));
    }

    pub(super) fn set_up(&mut self, transfers: &Transfers, key: BatchKey, group: Group) {
        let (requests, batch) = (&transfers.requests, &mut self.all[key]);
        let request = requests.start_internal(None);
        (batch.group, batch.request) = (group, request);
        match group.path {
            Path::Direct(_) | Path::Staged { .. } => requests.set_state(request, State::Committed),
            Path::Queue { .. } => {
                requests.intercept(request, Interceptor::Batch(key));
                requests.set_state(request, State::Queued(group.endpoint.key));
                if let Some(slot) = requests.get(request) {
                    requests.attribute(slot, group.endpoint.key, true);
                }
            }
        }
    }

    /// Has a batch take no more members, and says whether it did until now.
    fn close(&mut self, transfers: &mut Transfers, key: BatchKey) -> bool {
        self.last.take_if(|last| last.key == key);
        let group = self.all.get(key).map(|batch| batch.group).filter(|it| self.open.get(it) == Some(&key));
        let Some(group) = group else { return false };
        self.open.remove(&group);
        transfers.endpoints.stop_holding(group.endpoint.key);
        true
    }

    #[inline(never)]
    fn send_off(&mut self, transfers: &mut Transfers, key: BatchKey) {
        if self.close(transfers, key) {
            let Group { endpoint, path, .. } = self.all[key].group;
            if !path.is_queue() {
                self.start_alone(transfers, key);
            }
            transfers.endpoints.resume(endpoint.key);
        }
    }

    /// Starts a batch that needs nothing of its target, unless its endpoint has ended while it was held.
    fn start_alone(&mut self, transfers: &mut Transfers, key: BatchKey) {
        match (self.check_wanted(transfers, key), self.all[key].group.path) {
            (Err(error), _) => self.end(transfers, key, Err(error)),
            (Ok(()), Path::Direct(_)) => self.copy(transfers, key),
            (Ok(()), _) => self.stage(transfers, key),
        }
    }

    /// Sends off all that is held, and says whether there was any.
    #[inline]
    pub fn send_held(&mut self, transfers: &mut Transfers) -> bool {
        let is_any = !self.held.is_empty();
        for at in 0..self.held.len() {
            self.send_off(transfers, self.held[at]);
        }
        self.held.clear();
        is_any
    }

    /// The same at the end of a burst.
    #[inline]
    pub fn release(&mut self, transfers: &mut Transfers) -> bool {
        self.releases += u64::from(std::mem::take(&mut self.is_due));
        self.send_held(transfers)
    }

    /// Starts a batch whose turn in the queue has come, and says whether it did or has to wait.
    pub fn start(&mut self, transfers: &mut Transfers, key: BatchKey, may_hold: bool) -> bool {
        self.close(transfers, key);
        let Some(batch) = self.all.get_mut(key) else { return true };
        let (endpoint, request, is_retry) = (batch.group.endpoint.key, batch.request, batch.is_retry);
        let access = match batch.join() {
            Ok(Some(access)) => access,
            nothing => {
                transfers.requests.finish(request, nothing.map(drop));
                return true;
            }
        };
        if !is_retry {
            return super::start_remote(transfers, endpoint, request, access, may_hold);
        }
        let used = self.retrying.entry(endpoint).map(|entry| entry.or_default());
        let has_room = |used: &&mut u64| **used < bound(WINDOW) / 2 && !transfers.endpoints[endpoint].is_connecting();
        let (Some(used), cost) = (used.filter(has_room), cost_of_pieces(access.pieces.len())) else { return false };
        super::on_refused(transfers, endpoint, request, access);
        (*used, batch.retry_cost) = (*used + cost, cost);
        true
    }

    /// Takes a batch out of the table.
    fn take(&mut self, transfers: &mut Transfers, key: BatchKey) -> Option<Box<Batch>> {
        self.close(transfers, key);
        let batch = self.all.remove(key)?;
        if let Some(used) = self.retrying.get_mut(batch.group.endpoint.key).filter(|_| batch.retry_cost > 0) {
            *used -= batch.retry_cost;
            transfers.endpoints.resume(batch.group.endpoint.key);
        }
        Some(batch)
    }

    /// Whether more of a batch may start.
    pub(super) fn check_wanted(&self, transfers: &Transfers, key: BatchKey) -> Result<()> {
        transfers.endpoints.check_usable(self.all[key].group.endpoint.key)?;
        if self.all[key].is_given_up { Err(Error::Closed) } else { Ok(()) }
    }

    /// Starts no more of an endpoint's batches. For each that may be using the memory of a freed request, it returns a
    /// request that ends with it.
    pub fn give_up(&mut self, transfers: &Transfers, endpoint: EndpointKey) -> Vec<Pooled> {
        let mut watchers = Vec::new();
        for batch in self.all.values_mut().filter(|batch| batch.group.endpoint.key == endpoint) {
            batch.is_given_up = true;
            let is_own = !batch.group.path.is_queue();
            if is_own || batch.is_unobserved {
                let watcher = transfers.requests.start(if is_own { State::Watching } else { State::Committed }, 0);
                batch.add_member(watcher.key());
                watchers.push(watcher);
            }
        }
        watchers
    }

    /// A member's request is being freed before its end, so the next flush has to report a failure.
    #[inline]
    pub fn disown(&mut self, key: BatchKey) {
        if let Some(batch) = self.all.get_mut(key) {
            batch.is_unobserved = true;
        }
    }

    /// Whether nothing of a batch has left.
    pub fn is_waiting(&self, transfers: &Transfers, key: BatchKey) -> bool {
        self.all.get(key).is_some_and(|batch| match batch.group.path {
            Path::Direct(_) => batch.posted == 0,
            Path::Staged { .. } => !self.staged.is_running(key),
            Path::Queue { .. } => matches!(transfers.requests.state(batch.request), State::Queued(_)),
        })
    }

    /// Cancels a member, and returns its batch's own request if that has to be cancelled for it.
    pub fn cancel(
        &mut self,
        transfers: &mut Transfers,
        key: BatchKey,
        member: usize,
        why: Error,
    ) -> Option<RequestKey> {
        let (is_waiting, requests) = (self.is_waiting(transfers, key), &transfers.requests);
        let batch = self.all.get_mut(key)?;
        let Group { is_put, path, .. } = batch.group;
        if is_waiting {
            let why = if is_put && batch.is_retry && why != Error::Closed { Error::Abandoned } else { why };
            requests.finish(batch.remove(member), Err(why));
            // An empty one must not keep the queue waiting for a peer.
            let is_empty = batch.removed == batch.members.len() && path.is_queue();
            let request = is_empty.then_some(batch.request)?;
            self.close(transfers, key);
            return Some(request);
        }
        if !path.is_queue() {
            return None;
        }
        requests.set_state(batch.members[member].request, State::Committed);
        batch.cancelled.push((member, why));
        batch.will_arrive |= matches!(requests.state(batch.request), State::Leaving(_));
        Some(batch.request)
    }

    /// The access that a batch went as has ended.
    pub fn on_sent(&mut self, transfers: &mut Transfers, key: BatchKey, result: Result<()>) {
        let Some(batch) = self.all.get_mut(key) else { return };
        let is_cut_short = matches!(result, Err(Error::Cancelled | Error::Abandoned)) && !batch.cancelled.is_empty();
        if !is_cut_short {
            return self.end(transfers, key, result);
        }
        for (member, why) in std::mem::take(&mut batch.cancelled) {
            let why = if result == Err(Error::Abandoned) { Error::Abandoned } else { why };
            transfers.requests.finish(batch.remove(member), Err(why));
        }
        if batch.will_arrive {
            return self.end(transfers, key, Ok(()));
        }
        // One by one, so that cancelling them all takes no longer than posting them did.
        self.retry(transfers, key, 1, Path::to_target);
    }

    /// Ends a batch by making others of its members: one for each region, up to `most` pieces.
    pub(super) fn retry(
        &mut self,
        transfers: &mut Transfers,
        key: BatchKey,
        most: usize,
        path: impl Fn(&Remote) -> Path,
    ) {
        let (endpoint, mut parts) = (self.all[key].group.endpoint.key, Vec::new());
        if let Err(error) = self.check_wanted(transfers, key) {
            return self.end(transfers, key, Err(error));
        }
        let (Some(old), mut last_parts) = (self.take(transfers, key), Map::default()) else { return };
        transfers.endpoints.note_own_access(endpoint, old.request);
        for (members, remote) in old.runs() {
            let part: &mut Option<BatchKey> = last_parts.entry(Arc::as_ptr(remote).addr()).or_default();
            for (member, pieces) in members.map(|member| (old.members[member], &old.pieces[old.pieces_of(member)])) {
                if pieces.iter().all(|piece| piece.length == 0) {
                    transfers.requests.finish(member.request, Ok(()));
                    continue;
                }
                *part = part.filter(|&part| self.all[part].pieces.len() + pieces.len() <= most);
                let key = *part.get_or_insert_with(|| {
                    parts.push(self.create(transfers, Group { path: path(remote), ..old.group }));
                    parts[parts.len() - 1]
                });
                let batch = &mut self.all[key];
                batch.pieces.extend_from_slice(pieces);
                batch.bytes += pieces.iter().map(|piece| piece.length).sum::<u64>();
                (batch.is_retry, batch.is_unobserved) =
                    (true, batch.is_unobserved || transfers.requests.is_done(member.request));
                let number = batch.admit(member.request, remote) as u32;
                transfers.requests.set_state(member.request, State::Batched(key, number));
            }
        }
        for &part in parts.iter().rev() {
            let Batch { request, group, .. } = *self.all[part];
            transfers.endpoints.share_flush(old.request, request);
            if group.path.is_queue() {
                transfers.endpoints.put_back(endpoint, request, Operation::Batch(part));
            } else {
                self.start_alone(transfers, part);
            }
        }
        transfers.endpoints.resume(endpoint);
        transfers.requests.finish(old.request, Ok(()));
    }

    /// Ends every member of a batch whose memory is quiet.
    pub(super) fn end(&mut self, transfers: &mut Transfers, key: BatchKey, result: Result<()>) {
        let (Some(mut batch), requests) = (self.take(transfers, key), &transfers.requests) else { return };
        if let (Err(error), false) = (&result, batch.group.is_step) {
            let Group { endpoint, is_put, path, .. } = batch.group;
            // Nobody need wait for a put, so a flush reports what its target would have.
            let is_for_flush = batch.is_unobserved || (is_put && !path.is_queue());
            if batch.members.iter().fold(is_for_flush, |any, member| any | requests.take_unobserved(member.request)) {
                match requests.flush_of(batch.request) {
                    None if !path.is_queue() => transfers.endpoints.record_denial(endpoint.key, error.clone()),
                    flush => transfers.endpoints.record_error(endpoint.key, flush, true, error.clone()),
                }
            }
        }
        batch.members.iter().for_each(|member| requests.finish(member.request, result.clone()));
        requests.finish(batch.request, result);
        if self.spare.len() < SPARE && batch.pieces.capacity() <= 4 * MOST_PIECES {
            batch.clear();
            self.spare.push(batch);
        }
    }
}
