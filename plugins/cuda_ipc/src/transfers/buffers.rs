//! Describing this side's buffers to the peer, and pairing them with the peer's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use laneway_cuda::{Allocation, Gpu};
use laneway_plugin_api::{Code, Error, Piece, Result, Span};

use super::{Relation, Transfers};
use crate::exports::{Held, Imports, Lease, Reach, outside};
use crate::mail::Outbox;
use crate::sheets::{Entry, Sheets};
use crate::slot::{Layout, Place, Role};

/// How many of a list's allocations are looked through before the driver is asked.
const RECENT: usize = 8;

/// A buffer of this side's, whose allocations stay shared while it lives.
pub(super) struct Buffer {
    pub gpu: &'static Gpu,
    pub place: Place,
    pub length: u64,
    /// A list's entries. The peer can write to their copy on the sheet.
    entries: Vec<Entry>,
    _leases: (Option<Lease>, Vec<Lease>),
}

fn refuse(cause: Error) -> Error {
    Code::RefusedBuffer.because(cause.text().to_owned())
}

impl Transfers {
    /// Checks a buffer, and shares its allocations.
    pub(super) fn describe(&mut self, spans: &[Span], outbox: &mut Outbox) -> Result<Buffer> {
        let first = spans.iter().find(|span| span.length > 0).or(spans.first());
        let address = first.map_or(0, |span| span.address.addr() as u64);
        let allocation = self.find(address)?;
        let gpu = self.driver.gpu(allocation.gpu).map_err(refuse)?;
        let place =
            |layout| Place { layout, gpu: [0, 32, 64, 96].iter().fold(0, |all, by| all ^ (gpu.uuid() >> by) as u32) };
        let lease = self.share(allocation, outbox)?;
        if let &[span] = spans
            && allocation.holds(address, span.length as u64)
        {
            let (place, length) = (place(Layout::Run { id: allocation.id, address }), span.length as u64);
            return Ok(Buffer { gpu, place, length, entries: Vec::new(), _leases: (lease, Vec::new()) });
        }
        let mut leases = Vec::new();
        let entries = self.list(spans, allocation, &mut leases, outbox)?;
        let sheet = self.sheets.write(&entries).map_err(refuse)?;
        let place = place(Layout::List { shares: self.exports.shares, sheet, entries: entries.len() as u32 });
        Ok(Buffer {
            gpu,
            place,
            length: entries.iter().map(|[_, length]| length).sum(),
            entries,
            _leases: (lease, leases),
        })
    }

    fn find(&self, address: u64) -> Result<Allocation> {
        self.exports
            .in_use(address)
            .or_else(|| self.driver.find(address))
            .ok_or_else(|| Code::RefusedBuffer.because("the buffer is not all device memory"))
    }

    fn share(&mut self, allocation: Allocation, outbox: &mut Outbox) -> Result<Option<Lease>> {
        let is_needed = self.relation != Relation::SameProcess;
        is_needed.then(|| self.exports.share(allocation, outbox).map_err(refuse)).transpose()
    }

    /// Cuts spans where they leave an allocation, as a virtual range does between its chunks.
    fn list(
        &mut self,
        mut spans: &[Span],
        first: Allocation,
        leases: &mut Vec<Lease>,
        outbox: &mut Outbox,
    ) -> Result<Vec<Entry>> {
        let (mut entries, mut met, mut current) = (Vec::with_capacity(spans.len() + 1), vec![first], first);
        entries.push([first.id, 0]);
        loop {
            // Nearly all lie in the same allocation as the one before.
            let is_within = |span: &&Span| {
                let offset = (span.address.addr() as u64).wrapping_sub(current.base);
                offset < current.length && (span.length as u64).wrapping_sub(1) < current.length - offset
            };
            let (within, rest) = spans.split_at(spans.iter().take_while(is_within).count());
            entries.extend(within.iter().map(|span| [span.address.addr() as u64, span.length as u64]));
            let Some((span, rest)) = rest.split_first() else { return Ok(entries) };
            spans = rest;
            let (mut address, mut left) = (span.address.addr() as u64, span.length as u64);
            while left > 0 {
                if !current.holds(address, 1) {
                    current = match met.iter().rev().take(RECENT).find(|known| known.holds(address, 1)) {
                        Some(&known) => known,
                        None => {
                            let found = self.find(address)?;
                            if found.gpu != first.gpu || !found.holds(address, 1) {
                                return Err(Code::RefusedBuffer.because("the buffer is not all on one GPU"));
                            }
                            leases.extend(self.share(found, outbox)?);
                            met.push(found);
                            found
                        }
                    };
                    entries.push([current.id, 0]);
                }
                let length = left.min(current.base + current.length - address);
                entries.push([address, length]);
                (address, left) = (address + length, left - length);
            }
        }
    }
}

impl Buffer {
    /// Frees its sheet, which the peer will not read again.
    pub fn release(&self, sheets: &mut Sheets) {
        if let Layout::List { sheet, .. } = self.place.layout {
            sheets.free(sheet);
        }
    }

    /// Adds the pieces that copy between this buffer and the peer's entries, and the mappings that they need. With no
    /// `imports`, the peer's addresses are valid here.
    #[inline(never)]
    pub fn pair(
        &self,
        role: Role,
        mut theirs: &[[AtomicU64; 2]],
        imports: Option<&Imports>,
        (pieces, mappings): (&mut Vec<Piece>, &mut Vec<Held>),
    ) -> Result<()> {
        let uneven = || Code::Invalid.because("the peer's buffer is not as long as this side's");
        let read = |entry: &[AtomicU64; 2]| entry.each_ref().map(|word| word.load(Relaxed));
        let piece = |local, remote, length| {
            let (source, destination) = if role == Role::Sender { (local, remote) } else { (remote, local) };
            Piece { source, destination, length, registration: 0 }
        };
        let (mut ours, mut reach) =
            (&self.entries[..], if imports.is_some() { Reach::NOTHING } else { Reach::EVERYTHING });
        let [mut local, mut room] = match self.place.layout {
            Layout::Run { address, .. } => [address, self.length],
            Layout::List { .. } => [0, 0],
        };
        while let Some(entry) = theirs.split_off_first() {
            let [address, mut left] = read(entry);
            if left == 0 {
                reach = imports.map_or(Ok(reach), |imports| imports.map(address, self.gpu, mappings))?;
                continue;
            }
            let mut remote = reach.locate(address, left).ok_or_else(outside)?;
            while left > 0 {
                while room == 0 {
                    [local, room] = *ours.split_off_first().ok_or_else(uneven)?;
                }
                let length = left.min(room);
                pieces.push(piece(local, remote, length));
                (local, room, remote, left) = (local + length, room - length, remote + length, left - length);
            }
            if room == 0 && !theirs.is_empty() {
                // The two lists are usually cut alike, which needs none of the above.
                let before = pieces.len();
                pieces.extend(ours.iter().zip(theirs).map_while(|(&[local, length], entry)| {
                    let [address, theirs] = read(entry);
                    Some(piece(
                        local,
                        reach.locate(address, length).filter(|_| theirs == length && length > 0)?,
                        length,
                    ))
                }));
                (ours, theirs) = (&ours[pieces.len() - before..], &theirs[pieces.len() - before..]);
            }
        }
        if room == 0 && ours.iter().all(|[_, length]| *length == 0) { Ok(()) } else { Err(uneven()) }
    }
}
