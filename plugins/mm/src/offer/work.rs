//! Choosing pieces, and copying them through a mapping, or else those of several messages in one system call.

use std::ops::Range;
use std::time::{Duration, Instant};

use laneway_plugin_api::Span;

use super::slot::{Failure, Role};
use super::{Transfer, Transfers};
use crate::peer::Peer;
use crate::process::Fault;

/// A system call takes no further piece once it has this many bytes.
const BATCH: usize = 256 << 10;
/// A poll starts no further system call once it has copied this many.
const POLL: usize = 2 << 20;
/// A peer that is silent for this long, with no piece under way, is doing something else.
const PAUSED: Duration = Duration::from_micros(5);
/// A peer that is silent for this long is not helping, whatever it has claimed.
const ABSENT: Duration = Duration::from_micros(500);

/// What a port's links share for copying.
#[derive(Default)]
pub struct Copying {
    /// Bytes copied in this poll.
    copied: usize,
    /// For each claim, the transfer's index and the bytes of its message.
    claims: Vec<(usize, Range<usize>)>,
    local: Vec<Span>,
    remote: Vec<Span>,
}

impl Copying {
    #[inline]
    pub fn start_poll(&mut self) {
        self.copied = 0;
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.copied >= POLL
    }
}

impl Transfers {
    /// Claims a batch of pieces, copies them, and ends the claims. No claim outlives this call.
    pub(super) fn work(&mut self, role: Role, peer: &Peer, copying: &mut Copying, now: Instant) {
        if role == Role::Push && self.forbidden[role as usize].is_some() {
            return;
        }
        // Taking from the peer's half moves that half between caches, so it waits until the peer seems not to come.
        let silence = now - self.seen.1;
        let left = self.claim(role, copying, |it, piece| {
            silence > ABSENT || self.sole_copier(it).map_or(it.cut.belongs_to(role, piece), |copier| copier == role)
        });
        if left && copying.claims.is_empty() {
            let paused = silence > PAUSED && !self.pending.iter().any(|it| self.is_in_piece(it));
            self.claim(role, copying, |it, _| match self.sole_copier(it) {
                Some(copier) => paused && copier == Role::Push,
                None => paused || it.cut.pieces > 2,
            });
        }
        self.unfinished |= left;
        if !copying.claims.is_empty() {
            self.copy_mapped(role, peer, copying, now);
        }
        if copying.claims.is_empty() {
            return;
        }
        let (done, fault) = match self.copy(role, peer, copying, now) {
            Ok(()) => (copying.claims.len(), None),
            Err((done, fault)) => (done, Some(fault)),
        };
        if let Some(Fault::Forbidden(errno)) = fault {
            self.forbidden[role as usize] = Some(errno);
        }
        for (order, (index, bytes)) in copying.claims.drain(..).enumerate() {
            let transfer = &self.pending[index];
            let slot = self.tables.of(transfer);
            if order < done {
                slot.finish(role);
                copying.copied += bytes.len();
                continue;
            }
            match fault {
                Some(Fault::Buffer) if order == done => slot.fail(transfer.serial, Failure::Buffer),
                Some(Fault::Forbidden(_)) if role == Role::Pull => slot.fail(transfer.serial, Failure::Forbidden),
                _ => {}
            }
            slot.give_back(role);
        }
        self.changed = true;
    }

    /// The side that can map the other's memory, if only one can. The other steps in only if that one does not come.
    fn sole_copier(&self, transfer: &Transfer) -> Option<Role> {
        let can_map = self.tables.of(transfer).place_opposite(transfer.role).home.is_some();
        (can_map != transfer.is_mappable).then_some(if can_map { transfer.role } else { transfer.role.opposite() })
    }

    /// Copies the claimed pieces that lie in the peer's allocations, and ends their claims.
    fn copy_mapped(&mut self, role: Role, peer: &Peer, copying: &mut Copying, now: Instant) {
        let Copying { copied, claims, local, .. } = copying;
        claims.retain(|(index, bytes)| {
            let (transfer, writes) = (&self.pending[*index], role == Role::Push);
            let slot = self.tables.of(transfer);
            let theirs = slot.place_opposite(role).home.zip(peer.pid());
            let mapped = theirs.and_then(|(home, pid)| self.windows.find(pid as u64, home, bytes.clone(), writes, now));
            let Some(mut at) = mapped else { return true };
            local.clear();
            transfer.local.select(bytes.clone(), local);
            for span in local.iter() {
                let (from, to) = if writes { (span.address, at) } else { (at, span.address) };
                // SAFETY: the window has the piece's length, which the spans do not exceed. Both sides' callers lent this
                // memory until their transfers end, which the claim holds off. The C library's copy may race with a peer.
                unsafe { libc::memmove(to.cast(), from.cast(), span.length) };
                at = at.wrapping_add(span.length);
            }
            slot.finish(role);
            (*copied, self.changed) = (*copied + bytes.len(), true);
            false
        });
    }

    /// Claims one `wanted` piece from each of the oldest transfers. Tells whether it saw any piece unclaimed.
    fn claim(&self, role: Role, copying: &mut Copying, wanted: impl Fn(&Transfer, u16) -> bool) -> bool {
        let (mut any, mut batch) = (false, 0);
        for (index, transfer) in self.pending.iter().enumerate().filter(|(_, transfer)| transfer.role == role) {
            let slot = self.tables.of(transfer);
            // Losing a race means that the peer has claimed or finished a piece, so a second try mostly wins.
            for _ in 0..3 {
                let state = slot.state();
                let Some(piece) = state.next(transfer.serial, role) else { break };
                any = true;
                if !wanted(transfer, piece) {
                    break;
                }
                if slot.claim(state, role) {
                    let bytes = transfer.cut.bytes(piece);
                    batch += bytes.len();
                    copying.claims.push((index, bytes));
                    break;
                }
            }
            if batch >= BATCH {
                break;
            }
        }
        any
    }

    /// Copies the claimed pieces. A failure gives the number of the claim that met it; those before it are copied.
    fn copy(&mut self, role: Role, peer: &Peer, copying: &mut Copying, now: Instant) -> Result<(), (usize, Fault)> {
        if let Some(errno) = self.forbidden[role as usize] {
            return Err((0, Fault::Forbidden(errno)));
        }
        self.process.prove(peer, &self.theirs, now).map_err(|fault| (0, fault))?;
        let Copying { claims, local, remote, .. } = copying;
        local.clear();
        remote.clear();
        let listed = claims.iter().enumerate().try_for_each(|(order, (index, bytes))| {
            self.list(*index, bytes.clone(), local, remote).map_err(|fault| (order, fault))
        });
        // SAFETY: both sides' callers lent this memory until their transfers end, which the claims hold off.
        unsafe { self.process.copy(role, local, remote) }.map_err(|(copied, fault)| {
            let ends = claims.iter().scan(0, |end, (_, bytes)| {
                *end += bytes.len();
                Some(*end)
            });
            (ends.take_while(|&end| end <= copied).count(), fault)
        })?;
        listed
    }

    /// Appends both sides' spans for a claimed piece. After a failure, `local` is as it was.
    fn list(
        &mut self,
        index: usize,
        bytes: Range<usize>,
        local: &mut Vec<Span>,
        remote: &mut Vec<Span>,
    ) -> Result<(), Fault> {
        let transfer = &mut self.pending[index];
        let place = self.tables.of(transfer).place_opposite(transfer.role);
        let theirs = match &mut transfer.remote {
            Some(known) => known,
            unknown => unknown.insert(self.process.spans(place, transfer.cut.length)?),
        };
        let whole = theirs.select(bytes.clone(), remote) && transfer.local.select(bytes, local);
        if whole { Ok(()) } else { Err(Fault::Buffer) }
    }
}
