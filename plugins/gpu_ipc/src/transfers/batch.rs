//! Gathering transfers into a batch: pairing this side's buffers with the peer's, as pieces to copy.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use laneway_gpu::{Gpu, Path};
use laneway_plugin_api::{Code, Piece, Result};

use super::buffers::Buffer;
use crate::imports::{Held, Imports, Reach, outside};
use crate::lists::{Entry, Lists};
use crate::slot::{Layout, Place, Role};

/// An entry of the peer's list, which it may be changing.
type SharedEntry = [AtomicU64; 2];

/// The copies of one launch.
#[derive(Default)]
pub(super) struct Batch {
    /// The GPU that copies, and how it reaches the other side's memory.
    pub launch: Option<(&'static Gpu, Path)>,
    /// The id of the peer's GPU in the transfer that is being added.
    their_gpu: u32,
    pub pieces: Vec<Piece>,
    pub mappings: Vec<Held>,
}

fn read(entry: &SharedEntry) -> Entry {
    entry.each_ref().map(|word| word.load(Relaxed))
}

fn piece(role: Role, local: u64, remote: u64, length: u64) -> Piece {
    let (source, destination) = if role == Role::Sender { (local, remote) } else { (remote, local) };
    Piece { source, destination, length, registration: 0 }
}

impl Batch {
    /// Adds the pieces that copy between a buffer and the peer's, or none. With no `imports`, the peer's addresses are
    /// valid here.
    #[inline]
    pub fn add(
        &mut self,
        (buffer, role): (&Buffer, Role),
        theirs: Place,
        lists: &mut Lists,
        imports: Option<&Imports>,
    ) -> Result<()> {
        self.their_gpu = theirs.gpu;
        match (buffer.place.layout, theirs.layout) {
            (_, Layout::Run { .. }) if buffer.length == 0 => Ok(()),
            (Layout::Run { address: local, .. }, Layout::Run { id, address }) => {
                let remote = self.map(id, buffer, imports)?.locate(address, buffer.length).ok_or_else(outside)?;
                self.pieces.push(piece(role, local, remote, buffer.length));
                Ok(())
            }
            (_, Layout::Run { id, address }) => {
                let theirs = [[id, 0], [address, buffer.length]].map(|entry| entry.map(AtomicU64::new));
                self.add_list(buffer, role, &theirs, imports)
            }
            (_, Layout::List { window, entries, .. }) => {
                self.add_list(buffer, role, lists.read(window, entries as usize)?, imports)
            }
        }
    }

    #[inline]
    fn map(&mut self, id: u64, buffer: &Buffer, imports: Option<&Imports>) -> Result<Reach> {
        imports
            .map_or(Ok(Reach::EVERYTHING), |imports| imports.map(id, (buffer.gpu, self.their_gpu), &mut self.mappings))
    }

    #[inline(never)]
    fn add_list(
        &mut self,
        buffer: &Buffer,
        role: Role,
        theirs: &[SharedEntry],
        imports: Option<&Imports>,
    ) -> Result<()> {
        let before = self.pieces.len();
        if let (Some(list), Some(([id, 0], theirs))) = (&buffer.list, theirs.split_first().map(|it| (read(it.0), it.1)))
        {
            let reach = self.map(id, buffer, imports)?;
            if self.pair_alike(role, &list.entries[1..], theirs, reach) {
                return Ok(());
            }
            self.pieces.truncate(before);
        }
        self.pair(buffer, role, theirs, imports).inspect_err(|_| self.pieces.truncate(before))
    }

    /// Pairs two lists entry by entry. Says whether that was right: each lies in one allocation, and they are cut alike.
    fn pair_alike(&mut self, role: Role, ours: &[Entry], theirs: &[SharedEntry], reach: Reach) -> bool {
        let (mut strain, mut skew) = (0, (ours.len() ^ theirs.len()) as u64);
        self.pieces.extend(ours.iter().zip(theirs).map(|(&[local, length], entry)| {
            let [address, their_length] = read(entry);
            (strain, skew) = (strain | reach.strain(address, length), skew | (length ^ their_length));
            piece(role, local, reach.translate(address), length)
        }));
        strain >= 0 && skew == 0
    }

    fn pair(&mut self, buffer: &Buffer, role: Role, theirs: &[SharedEntry], imports: Option<&Imports>) -> Result<()> {
        let uneven = || Code::Invalid.because("the peer's buffer is not as long as this side's");
        let (mut ours, mut reach) = (buffer.list.as_ref().map_or(&[][..], |list| &list.entries), Reach::NOTHING);
        let [mut local, mut room] = match buffer.place.layout {
            Layout::Run { address, .. } => [address, buffer.length],
            Layout::List { .. } => [0, 0],
        };
        for [address, mut left] in theirs.iter().map(read) {
            if left == 0 {
                reach = self.map(address, buffer, imports)?;
                continue;
            }
            let mut remote = reach.locate(address, left).ok_or_else(outside)?;
            while left > 0 {
                while room == 0 {
                    [local, room] = *ours.split_off_first().ok_or_else(uneven)?;
                }
                let length = left.min(room);
                self.pieces.push(piece(role, local, remote, length));
                (local, room, remote, left) = (local + length, room - length, remote + length, left - length);
            }
        }
        if room == 0 && ours.iter().all(|[_, length]| *length == 0) { Ok(()) } else { Err(uneven()) }
    }
}
