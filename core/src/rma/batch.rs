//! Puts and gets that travel as one list.

use std::borrow::Cow;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use laneway_plugin_api::{Piece, Span};

use crate::key::{EndpointId, RequestKey};
use crate::memory::{Access, Action, Data, List, OneSided, Remote};
use crate::transport::Called;
use crate::{Error, Result};

/// What accesses must have in common to be in one batch.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Group {
    pub endpoint: EndpointId,
    pub is_put: bool,
    /// The local memory's [class](Data::class_index).
    pub class: u32,
    pub path: Path,
    /// They are a step of a staged batch, which sees to their failure.
    pub is_step: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Path {
    /// This port copies them, whatever their regions.
    Direct(usize),
    /// They pass through this side's bounce buffer, to or from this region.
    Staged { region: u64 },
    /// They wait in the endpoint's queue, and go as one access to this region. An adapter also needs one local region.
    Queue { region: u64, local_region: u64 },
}

impl Path {
    pub fn is_queue(self) -> bool {
        matches!(self, Path::Queue { .. })
    }

    pub fn to_target(remote: &Remote) -> Path {
        Path::Queue { region: remote.key.id, local_region: 0 }
    }
}

impl Default for Path {
    fn default() -> Path {
        Path::Direct(0)
    }
}

/// A longer put or get gains nothing from sharing its packets and round trips with others.
pub(super) const LONGEST_MEMBER: usize = 256 << 10;

/// A put or a get of one range that is being posted.
pub(super) struct Next<'a> {
    pub endpoint: EndpointId,
    pub is_put: bool,
    pub remote: &'a Arc<Remote>,
    pub offset: u64,
    pub data: Data,
    pub local_region: u64,
}

/// An access of the user's. Its request names nothing if the user has no more use for it.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub request: RequestKey,
    /// Where its pieces end.
    end: usize,
}

#[derive(Default)]
pub(super) struct Batch {
    pub group: Group,
    /// Each has an offset in its region for a remote address. Those of a member that was removed are empty.
    pub pieces: Vec<Piece>,
    pub members: Vec<Member>,
    /// The region of each run of members, with the first of them.
    regions: Vec<(usize, Arc<Remote>)>,
    /// That of the last member's region.
    pub attachment: u64,
    pub bytes: u64,
    /// How many members were removed.
    pub removed: usize,
    /// The request that stands for them all towards flushes and the endpoint's queue.
    pub request: RequestKey,
    /// A member has no request, so only a flush can report a failure.
    pub is_unobserved: bool,
    /// It has been under way before, so a flush may be waiting for it and a put may have had an effect.
    pub is_retry: bool,
    /// What it takes of its endpoint's allowance for retries.
    pub retry_cost: u64,
    /// Its endpoint was closed by force, so no more of it may start.
    pub is_given_up: bool,
    /// Members that were cancelled after it had left, and why.
    pub cancelled: Vec<(usize, Error)>,
    /// It is an eager put that arrives whole though it was cancelled.
    pub will_arrive: bool,
    /// Unless it is queued: how many pieces the port has taken, whether it gets no more, its pending calls, and the first failure.
    pub posted: usize,
    pub is_posted: bool,
    pub pending: usize,
    pub failure: Option<laneway_plugin_api::Error>,
    /// As one access, with the list that describes its local memory.
    joined: Option<(OneSided<'static>, Box<List>)>,
}

#[inline]
pub(super) fn piece(is_put: bool, local: *mut u8, offset: u64, length: u64, attachment: u64) -> Piece {
    let local = local.expose_provenance() as u64;
    let (source, destination) = if is_put { (local, offset) } else { (offset, local) };
    Piece { source, destination, length, registration: attachment }
}

impl Batch {
    /// Makes it empty, and keeps its memory.
    pub fn clear(&mut self) {
        let Batch { mut pieces, mut members, mut regions, .. } = std::mem::take(self);
        pieces.clear();
        members.clear();
        regions.clear();
        (self.pieces, self.members, self.regions) = (pieces, members, regions);
    }

    #[inline]
    pub fn push(&mut self, local: *mut u8, offset: u64, length: u64, attachment: u64) {
        self.pieces.push(piece(self.group.is_put, local, offset, length, attachment));
        self.bytes += length;
    }

    /// The same for a buffer that is not packed, and ranges that are as long together.
    #[inline(never)]
    pub fn push_list(&mut self, data: Data, ranges: &[(u64, u64)], attachment: u64) {
        let (is_put, before) = (self.group.is_put, self.pieces.len());
        // Mostly the two are cut alike, which a loop with no branches finds out on its way.
        let skew = data.with_spans(0, data.length, |spans| {
            let mut skew = (spans.len() ^ ranges.len()) as u64;
            self.pieces.extend(spans.iter().zip(ranges).map(|(span, &(offset, length))| {
                skew |= span.length as u64 ^ length;
                piece(is_put, span.address, offset, length, attachment)
            }));
            skew
        });
        if skew != 0 {
            self.pieces.truncate(before);
            data.pair_with(ranges, |local, offset, length| {
                self.pieces.push(piece(is_put, local, offset, length, attachment))
            });
        }
        self.bytes += data.length as u64;
    }

    /// Makes a member of the pieces since the last, and returns its number.
    #[inline]
    pub fn admit(&mut self, request: RequestKey, remote: &Arc<Remote>) -> usize {
        if self.regions.last().is_none_or(|(_, last)| !Arc::ptr_eq(last, remote)) {
            self.regions.push((self.members.len(), remote.clone()));
        }
        self.add_member(request);
        self.members.len() - 1
    }

    /// The attachment of the last member, if an access may follow that with no more questions.
    #[inline(always)]
    pub fn attachment_for(&self, next: &Next) -> Option<u64> {
        let (Group { endpoint, is_put, class, path, .. }, Next { remote, offset, data, .. }) = (&self.group, next);
        let suits_path = match *path {
            Path::Queue { local_region, .. } => {
                (1..=LONGEST_MEMBER).contains(&data.length)
                    && (remote.key.adapters.is_none() || local_region == next.local_region)
            }
            _ => true,
        };
        let is_alike = (endpoint.key, endpoint.handle) == (next.endpoint.key, next.endpoint.handle)
            && (*is_put, *class) == (next.is_put, data.class_index())
            && self.regions.last().is_some_and(|(_, last)| Arc::ptr_eq(last, remote))
            && remote.key.allows(if *is_put { Access::WRITE } else { Access::READ }, *offset, data.length as u64);
        (is_alike && suits_path).then_some(self.attachment)
    }

    /// Has a request end with the batch, and own the pieces since the last.
    #[inline]
    pub fn add_member(&mut self, request: RequestKey) {
        self.members.push(Member { request, end: self.pieces.len() });
    }

    /// Notes how a call for its next `pieces` went, and says whether the port was free for it.
    pub fn note_call(&mut self, pieces: usize, called: laneway_plugin_api::Result<Called>) -> bool {
        match called {
            Ok(Called::Busy) => return false,
            Ok(Called::Pending(_)) => self.pending += 1,
            Ok(Called::Done) => {}
            Err(cause) => self.failure = Some(cause),
        }
        self.posted += pieces;
        true
    }

    pub fn has_several_regions(&self) -> bool {
        self.regions.len() > 1
    }

    pub fn pieces_of(&self, member: usize) -> Range<usize> {
        member.checked_sub(1).map_or(0, |before| self.members[before].end)..self.members[member].end
    }

    /// Leaves a member out from now on, and returns its request.
    pub fn remove(&mut self, member: usize) -> RequestKey {
        let pieces = self.pieces_of(member);
        self.bytes -= self.pieces[pieces].iter_mut().map(|piece| std::mem::take(&mut piece.length)).sum::<u64>();
        (self.removed, self.joined) = (self.removed + 1, None);
        std::mem::take(&mut self.members[member].request)
    }

    /// Each run of members, with its region.
    pub fn runs(&self) -> impl Iterator<Item = (Range<usize>, &Arc<Remote>)> {
        let ends = self.regions.iter().skip(1).map(|&(first, _)| first).chain([self.members.len()]);
        self.regions.iter().zip(ends).map(|((first, remote), end)| (*first..end, remote))
    }

    /// All its members, which are of one region, as one access. There is none if all were removed.
    pub fn join(&mut self) -> Result<Option<&OneSided<'static>>> {
        let (Group { is_put, class, path, .. }, Some((_, remote)), None) =
            (self.group, self.regions.first(), &self.joined)
        else {
            return Ok(self.joined.as_ref().map(|(access, _)| access));
        };
        let (mut spans, mut ranges) = (Vec::with_capacity(self.pieces.len()), Vec::<(u64, u64)>::new());
        for &Piece { source, destination, length, .. } in self.pieces.iter().filter(|piece| piece.length > 0) {
            let (local, offset) = if is_put { (source, destination) } else { (destination, source) };
            spans.push(Span { address: ptr::with_exposed_provenance_mut(local as usize), length: length as usize });
            match ranges.last_mut() {
                Some((start, run)) if *start + *run == offset => *run += length,
                _ => ranges.push((offset, length)),
            }
        }
        if spans.is_empty() {
            return Ok(None);
        }
        let list = Box::new(List::new(spans)?);
        // SAFETY: the members' requests keep their memory valid until the batch ends, and the batch holds the list.
        let data = unsafe { Data::list(&list) }.of_class_index(class);
        let action = if is_put { Action::Put(data, None) } else { Action::Get(data) };
        let local_region = if let Path::Queue { local_region, .. } = path { local_region } else { 0 };
        let access = OneSided { remote: Cow::Owned(remote.clone()), pieces: ranges.into(), action, local_region };
        Ok(Some(&self.joined.insert((access, list)).0))
    }
}
