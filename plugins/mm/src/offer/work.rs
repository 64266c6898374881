//! Choosing pieces, and copying those of several messages in one system call.

use std::ops::Range;
use std::time::{Duration, Instant};

use laneway_plugin_api::Span;

use super::Transfers;
use super::slot::{Cut, Failure, Role};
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
        let left = self.claim(role, copying, |cut, piece| silence > ABSENT || cut.belongs_to(role, piece));
        if left && copying.claims.is_empty() {
            let paused = silence > PAUSED && !self.is_peer_copying();
            self.claim(role, copying, |cut, _| paused || cut.pieces > 2);
        }
        self.unfinished |= left;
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

    /// Claims one `wanted` piece from each of the oldest transfers. Tells whether it saw any piece unclaimed.
    fn claim(&self, role: Role, copying: &mut Copying, wanted: impl Fn(&Cut, u16) -> bool) -> bool {
        let (mut any, mut batch) = (false, 0);
        for (index, transfer) in self.pending.iter().enumerate().filter(|(_, transfer)| transfer.role == role) {
            let slot = self.tables.of(transfer);
            // Losing a race means that the peer has claimed or finished a piece, so a second try mostly wins.
            for _ in 0..3 {
                let state = slot.state();
                let Some(piece) = state.next(transfer.serial, role) else { break };
                any = true;
                if !wanted(&transfer.cut, piece) {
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
