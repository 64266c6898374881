//! Gathering the puts and gets that are posted between two polls into batches, and ending their requests.
//!
//! A few accesses leave at once, since their caller may go on to compute. In a long burst, or after one, they are held
//! until the next step of progress, flush, fence, close or message, or until their batch is full.

use std::cell::Cell;
use std::collections::VecDeque;

use laneway_plugin_api::{Class, Operation as Hop};
use slotmap::{SecondaryMap, SlotMap};

use super::batch::{Batch, Kinship, Way};
use crate::endpoint::Operation;
use crate::event::Interceptor;
use crate::key::{BatchKey, EndpointKey, RequestKey};
use crate::limits::bound;
use crate::memory::{OneSided, Remote};
use crate::request::State;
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

pub(crate) struct Batches {
    pub(super) all: SlotMap<BatchKey, Box<Batch>>,
    /// Those that take more members, in order and by kinship.
    held: Vec<BatchKey>,
    open: Map<Kinship, BatchKey>,
    /// The one that took the last member, if it is open, with the pieces and bytes at which it is full.
    last: Option<(BatchKey, usize, u64)>,
    /// Direct ones that found their port busy.
    pub(super) stalled: VecDeque<BatchKey>,
    /// The last domain, remote class and local class that a direct way was found for, and its port.
    pub(super) known_way: Cell<Option<(usize, Class, u32, usize)>>,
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
        let (all, held, open, last, stalled, known_way, bursts, releases, is_due, spare) = Default::default();
        Batches { all, held, open, last, stalled, known_way, bursts, releases, is_due, spare, context }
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

    /// Whether the last member joined an open batch of this kinship.
    #[inline]
    fn continues(&self, kinship: &Kinship) -> bool {
        self.last.is_some_and(|(key, ..)| self.all[key].kinship == *kinship)
    }

    /// Makes an access a member of the open batch of its kinship, and sends that off if it is then full.
    #[inline]
    pub(super) fn add(
        &mut self,
        transfers: &mut Transfers,
        kinship: Kinship,
        request: RequestKey,
        access: &OneSided,
        attachment: u64,
    ) {
        let (key, most_pieces, most_bytes) = match self.last {
            Some(last) if self.continues(&kinship) => last,
            _ => self.open(transfers, kinship, &access.remote),
        };
        let (batch, data) = (&mut *self.all[key], access.local());
        match (&access.pieces[..], data.run()) {
            (&[(offset, length)], Some(local)) => batch.push(local, offset, length, attachment),
            (ranges, _) => {
                data.pair_with(ranges, |local, offset, length| batch.push(local, offset, length, attachment))
            }
        }
        let member = batch.admit(request, &access.remote);
        transfers.requests.set_state(request, State::Batched(key, member as u32));
        if batch.pieces.len() >= most_pieces || batch.bytes >= most_bytes {
            self.send_off(transfers, key);
        }
    }

    #[inline(never)]
    fn open(&mut self, transfers: &mut Transfers, kinship: Kinship, remote: &Remote) -> (BatchKey, usize, u64) {
        let key = self.open.get(&kinship).copied().unwrap_or_else(|| {
            let key = self.create(transfers, kinship);
            self.open.insert(kinship, key);
            self.held.push(key);
            let entry = matches!(kinship.way, Way::Queue(..)).then(|| (self.all[key].carrier, Operation::Batch(key)));
            transfers.endpoints.hold_back(kinship.endpoint.key, entry);
            key
        });
        let Way::Direct(port) = kinship.way else { return *self.last.insert((key, MOST_PIECES, bound(MOST_BYTES))) };
        let transport = &transfers.endpoints.transport;
        let local = transport.classes.class(kinship.class);
        let limits = transport.ports[port].model.serving(Hop::DIRECT, remote.key.class, local).next();
        let (pieces, bytes) = limits.map_or((1, 0), |it| (it.max_list as usize, it.piece_size));
        *self.last.insert((key, pieces, if bytes == 0 { u64::MAX } else { bytes }))
    }

    fn create(&mut self, transfers: &Transfers, kinship: Kinship) -> BatchKey {
        let (requests, mut batch) = (&transfers.requests, self.spare.pop().unwrap_or_default());
        (batch.kinship, batch.carrier) = (kinship, requests.start_internal(None));
        let (carrier, key) = (batch.carrier, self.all.insert(batch));
        match kinship.way {
            Way::Direct(_) => requests.set_state(carrier, State::Committed),
            Way::Queue(..) => {
                requests.intercept(carrier, Interceptor::Batch(key));
                requests.set_state(carrier, State::Queued(kinship.endpoint.key));
                requests.get(carrier).inspect(|&slot| requests.attribute(slot, kinship.endpoint.key, true));
            }
        }
        key
    }

    /// Has a batch take no more members, and says whether it did until now.
    fn close(&mut self, transfers: &mut Transfers, key: BatchKey) -> bool {
        self.last.take_if(|last| last.0 == key);
        let kinship = self.all.get(key).map(|batch| batch.kinship).filter(|it| self.open.get(it) == Some(&key));
        let Some(kinship) = kinship else { return false };
        self.open.remove(&kinship);
        transfers.endpoints.stop_holding(kinship.endpoint.key);
        true
    }

    #[inline(never)]
    fn send_off(&mut self, transfers: &mut Transfers, key: BatchKey) {
        if self.close(transfers, key) {
            let Kinship { endpoint, way, .. } = self.all[key].kinship;
            if let Way::Direct(_) = way {
                self.copy(transfers, key);
            }
            transfers.endpoints.resume(endpoint.key);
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
        let (endpoint, carrier, is_retry) = (batch.kinship.endpoint.key, batch.carrier, batch.is_retry);
        match batch.join() {
            Ok(Some(access)) if is_retry => super::on_refused(transfers, endpoint, carrier, access),
            Ok(Some(access)) => return super::start_remote(transfers, endpoint, carrier, access, may_hold),
            nothing => transfers.requests.finish(carrier, nothing.map(drop)),
        }
        true
    }

    /// Frees a member's request before its end. The next flush then reports a failure.
    #[inline]
    pub fn disown(&mut self, key: BatchKey) {
        self.all.get_mut(key).into_iter().for_each(|batch| batch.is_unobserved = true);
    }

    /// Whether nothing of a batch has left.
    pub fn is_waiting(&self, transfers: &Transfers, key: BatchKey) -> bool {
        self.all.get(key).is_some_and(|batch| match batch.kinship.way {
            Way::Direct(_) => batch.posted == 0,
            Way::Queue(..) => matches!(transfers.requests.state(batch.carrier), State::Queued(_)),
        })
    }

    /// Cancels a member, and returns its batch's carrier if that has to be cancelled for it.
    pub fn cancel(&mut self, transfers: &Transfers, key: BatchKey, member: usize, why: Error) -> Option<RequestKey> {
        let (is_waiting, requests) = (self.is_waiting(transfers, key), &transfers.requests);
        let batch = self.all.get_mut(key)?;
        let Kinship { is_put, way, .. } = batch.kinship;
        if is_waiting {
            let why = if is_put && batch.is_retry && why != Error::Closed { Error::Abandoned } else { why };
            requests.finish(batch.strike(member), Err(why));
            return None;
        }
        if let Way::Direct(_) = way {
            return None;
        }
        requests.set_state(batch.members[member].request, State::Committed);
        batch.cancelled.push((member, why));
        batch.will_arrive |= matches!(requests.state(batch.carrier), State::Leaving(_));
        // What the target has of a put may land late, and so after a second copy and a put behind that.
        let has_survivors = batch.cancelled.len() + batch.struck < batch.members.len();
        (!has_survivors || !transfers.is_committed(batch.carrier)).then_some(batch.carrier)
    }

    /// The access that a batch went as has ended.
    pub fn on_carried(&mut self, transfers: &mut Transfers, key: BatchKey, result: Result<()>) {
        let Some(batch) = self.all.get_mut(key) else { return };
        let is_cut_short = matches!(result, Err(Error::Cancelled | Error::Abandoned)) && !batch.cancelled.is_empty();
        if !is_cut_short {
            return self.end(transfers, key, result);
        }
        for (member, why) in std::mem::take(&mut batch.cancelled) {
            let why = if result == Err(Error::Abandoned) { Error::Abandoned } else { why };
            transfers.requests.finish(batch.strike(member), Err(why));
        }
        if batch.will_arrive {
            return self.end(transfers, key, Ok(()));
        }
        // One by one, so that cancelling them all takes no longer than posting them did.
        self.retry(transfers, key, 1, |remote| Way::Queue(remote.key.id, 0));
    }

    /// Ends a batch by making others of its members: one for each run of a region, up to `most` pieces.
    pub(super) fn retry(
        &mut self,
        transfers: &mut Transfers,
        key: BatchKey,
        most: usize,
        way: impl Fn(&Remote) -> Way,
    ) {
        let (endpoint, mut parts) = (self.all[key].kinship.endpoint.key, Vec::new());
        if let Some(error) = transfers.endpoints.get(endpoint).map_or(Some(Error::Closed), |it| it.failure().cloned()) {
            return self.end(transfers, key, Err(error));
        }
        let Some(old) = self.all.remove(key) else { return };
        transfers.endpoints.note_own_access(endpoint, old.carrier);
        for (members, remote) in old.runs() {
            let mut part: Option<BatchKey> = None;
            for (member, pieces) in members.map(|member| (old.members[member], &old.pieces[old.pieces_of(member)])) {
                if pieces.iter().all(|piece| piece.length == 0) {
                    transfers.requests.finish(member.request, Ok(()));
                    continue;
                }
                part = part.filter(|&part| self.all[part].pieces.len() + pieces.len() <= most);
                let key = *part.get_or_insert_with(|| {
                    parts.push(self.create(transfers, Kinship { way: way(remote), ..old.kinship }));
                    parts[parts.len() - 1]
                });
                let batch = &mut self.all[key];
                batch.pieces.extend_from_slice(pieces);
                (batch.is_retry, batch.is_unobserved) =
                    (true, batch.is_unobserved || transfers.requests.is_done(member.request));
                let number = batch.admit(member.request, remote) as u32;
                transfers.requests.set_state(member.request, State::Batched(key, number));
            }
        }
        for &part in parts.iter().rev() {
            let Batch { carrier, kinship, .. } = *self.all[part];
            transfers.endpoints.share_flush(old.carrier, carrier);
            match kinship.way {
                Way::Direct(_) => self.copy(transfers, part),
                Way::Queue(..) => transfers.endpoints.put_back(endpoint, carrier, Operation::Batch(part)),
            }
        }
        transfers.endpoints.resume(endpoint);
        transfers.requests.finish(old.carrier, Ok(()));
    }

    /// Ends every member of a batch whose memory is quiet.
    pub(super) fn end(&mut self, transfers: &mut Transfers, key: BatchKey, result: Result<()>) {
        self.close(transfers, key);
        let (Some(mut batch), requests) = (self.all.remove(key), &transfers.requests) else { return };
        if let Err(error) = &result {
            let Kinship { endpoint, is_put, way, .. } = batch.kinship;
            // Nobody need wait for a put, so a flush reports what its target would have.
            let is_for_flush = batch.is_unobserved || (is_put && matches!(way, Way::Direct(_)));
            if batch.members.iter().fold(is_for_flush, |any, member| any | requests.take_unobserved(member.request)) {
                transfers.endpoints.record_error(endpoint.key, requests.flush_of(batch.carrier), true, error.clone());
            }
        }
        batch.members.iter().for_each(|member| requests.finish(member.request, result.clone()));
        requests.finish(batch.carrier, result);
        if self.spare.len() < SPARE && batch.pieces.capacity() <= 4 * MOST_PIECES {
            batch.clear();
            self.spare.push(batch);
        }
    }
}
