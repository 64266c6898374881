//! The accesses that one GPU copies. It has one batch under way, and what is posted meanwhile makes up the next.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use laneway_gpu::{Copier, Driver, Flag, Gpu, Import, Path, TABLE};
use laneway_local::Mark;
use laneway_plugin_api::{Piece, Result, Span, Token};

const BOUNCE_BUFFER: u64 = 4 << 20;
/// A kernel copies fastest between addresses that are alike modulo this.
const ALIGNMENT: u64 = 16;

/// How a piece is copied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    WithinGpu,
    /// To or from another GPU's memory that is mapped for this one.
    Mapped,
    /// To or from this process's memory on another GPU, which a kernel may not reach.
    Peer,
    /// By the driver, to or from host memory where that lies.
    Unmapped,
    /// A kernel copies to or from pinned memory, and the CPU between that and the host's.
    Bounced,
}

const WAYS: [Way; 5] = [Way::WithinGpu, Way::Mapped, Way::Peer, Way::Unmapped, Way::Bounced];

#[derive(Default)]
pub struct Access {
    pub token: Token,
    pub is_put: bool,
    /// The pieces that have yet to start, by way. Nearly always there is one way.
    pub pieces: [Vec<Piece>; WAYS.len()],
    /// These keep the regions granted and mapped.
    pub marks: Vec<Mark>,
    pub mappings: Vec<Arc<Import>>,
}

impl Access {
    fn ways(&self) -> impl Iterator<Item = Way> {
        WAYS.into_iter().filter(|&way| !self.pieces[way as usize].is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.ways().next().is_none()
    }

    pub fn clear(&mut self) {
        self.pieces.iter_mut().for_each(Vec::clear);
        self.marks.clear();
        self.mappings.clear();
    }
}

struct Pinned(&'static Gpu, Span);

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory came from this GPU, and the copier that used it has been dropped.
        unsafe { self.0.free_pinned(self.1) }
    }
}

pub struct Queue {
    /// Dropped first, which ends the batch.
    copier: Copier,
    driver: Driver,
    flag: Flag,
    /// The number of the last batch.
    number: u32,
    accesses: VecDeque<Access>,
    /// How many of those, from the first, have pieces in the batch.
    running: usize,
    batch: Vec<Piece>,
    bounce_buffer: Option<Pinned>,
    /// What the CPU copies out of that once the batch has ended.
    unloading: Vec<Piece>,
}

/// # Safety
/// Both ends are host memory that is valid for the copy.
unsafe fn copy_on_host(Piece { source, destination, length, .. }: Piece) {
    let [from, to] = [source, destination].map(|address| ptr::with_exposed_provenance_mut::<u8>(address as usize));
    // SAFETY: the caller vouches for both, of which one is the bounce buffer and the other is not.
    unsafe { to.copy_from_nonoverlapping(from, length as usize) }
}

impl Queue {
    pub fn new(driver: Driver, gpu: &'static Gpu) -> Result<Queue> {
        let (copier, flag) = (Copier::new(gpu)?, Flag::allocate(gpu)?);
        let (number, accesses, running, batch, bounce_buffer, unloading) = Default::default();
        Ok(Queue { copier, driver, flag, number, accesses, running, batch, bounce_buffer, unloading })
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.copier.gpu()
    }

    /// # Safety
    /// It has pieces, each of which lies on its way. The local memory stays valid until the access has ended.
    pub unsafe fn push(&mut self, access: Access) {
        self.accesses.push_back(access);
    }

    /// Starts the next batch if the last has ended, and hands back the accesses that have.
    pub fn advance(&mut self, thorough: bool, mut end: impl FnMut(Access, Result<()>)) {
        while !self.accesses.is_empty() {
            let outcome = if self.running == 0 { self.launch().map(|()| false) } else { self.copier.advance(thorough) };
            let outcome = match outcome {
                Ok(false) => return,
                outcome => outcome.map(drop),
            };
            for piece in self.unloading.drain(..).filter(|_| outcome.is_ok()) {
                // SAFETY: the access has not ended, so its memory is valid.
                unsafe { copy_on_host(piece) };
            }
            // Only the first can have pieces left, and then it was alone in the batch.
            let has_more = outcome.is_ok() && self.accesses.front().is_some_and(|first| !first.is_empty());
            self.accesses.drain(..if has_more { 0 } else { self.running }).for_each(|it| end(it, outcome.clone()));
            self.running = 0;
        }
    }

    fn launch(&mut self) -> Result<()> {
        let gpu = self.gpu();
        let mut way = self.accesses[0].ways().next().unwrap_or(Way::WithinGpu);
        if way == Way::Bounced && self.bounce_buffer.is_none() {
            self.bounce_buffer = gpu.allocate_pinned(BOUNCE_BUFFER as usize).ok().map(|memory| Pinned(gpu, memory));
        }
        self.batch.clear();
        match self.bounce_buffer.as_ref().filter(|_| way == Way::Bounced) {
            Some(Pinned(_, memory)) => {
                self.load(memory.address.expose_provenance() as u64);
                way = Way::Mapped;
            }
            None => self.gather(way),
        }
        let path = match way {
            Way::WithinGpu => Path::WithinGpu,
            Way::Mapped => Path::Mapped,
            Way::Peer => self.driver.path_to_peers(gpu, &self.batch),
            Way::Unmapped | Way::Bounced => Path::Unmapped,
        };
        self.number = self.number.wrapping_add(1);
        // SAFETY: the last batch has ended, and none has had this number of late. The accesses hold their regions and
        // were promised the local memory, and the copier is dropped before any of that.
        unsafe { self.copier.start(&mut self.batch, path, Some((&self.flag, self.number))) }
    }

    /// Takes the first access's pieces of one way, and those of the next accesses that have no others.
    fn gather(&mut self, way: Way) {
        std::mem::swap(&mut self.batch, &mut self.accesses[0].pieces[way as usize]);
        self.running = 1;
        let is_whole = self.accesses[0].is_empty();
        for access in self.accesses.iter_mut().skip(1).take_while(|it| is_whole && it.ways().eq([way])) {
            if self.batch.len() + access.pieces[way as usize].len() > TABLE {
                break;
            }
            self.batch.append(&mut access.pieces[way as usize]);
            self.running += 1;
        }
    }

    /// Takes as much of the first access as the bounce buffer at `base` holds.
    fn load(&mut self, base: u64) {
        let Access { is_put, pieces: [.., pieces], .. } = &mut self.accesses[0];
        let mut used = 0;
        while let Some(piece) = pieces.last_mut().filter(|_| used + ALIGNMENT < BOUNCE_BUFFER) {
            let remote = if *is_put { piece.destination } else { piece.source };
            used += remote.wrapping_sub(used) % ALIGNMENT;
            let length = piece.length.min(BOUNCE_BUFFER - used);
            let inward = Piece { destination: base + used, length, ..*piece };
            let outward = Piece { source: base + used, length, ..*piece };
            if *is_put {
                // SAFETY: the access has not ended, so its memory is valid, and no batch uses the bounce buffer.
                unsafe { copy_on_host(inward) };
                self.batch.push(outward);
            } else {
                self.batch.push(inward);
                self.unloading.push(outward);
            }
            (piece.source, piece.destination) = (piece.source + length, piece.destination + length);
            (piece.length, used) = (piece.length - length, used + length);
            pieces.pop_if(|piece| piece.length == 0);
        }
        self.running = 1;
    }
}
