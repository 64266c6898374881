//! One-sided access: puts, gets, atomics and flushes.

use laneway_plugin_api::{Atomic, Code, Key, LinkId, Piece, Posted, Registration, Result, Token};

use super::Port;
use super::landing::Landing;
use super::stock::{Hold, Then};
use crate::memory::Registered;
use crate::sys::ibv_sge;
use crate::wire::Window;
use crate::{Action, DataPath, MAX_CHAIN, Remote, Request};

/// An atomic that verbs lacks, as a loop of compare-and-swaps. A link's other one-sided operations wait for it.
///
/// An adapter swaps only 8 bytes. For an atomic of 4, each attempt stores the other half as it expects to find it.
pub(super) struct Swap {
    word: Remote,
    atomic: Atomic,
    /// The new value, given the old one.
    combine: fn(u64, &Atomic) -> u64,
    /// Where the atomic's bits start in the word, and as many low ones as it has.
    shift: u32,
    ones: u64,
    /// What the word is thought to hold.
    guess: u64,
    pub token: Token,
    pub is_posted: bool,
}

impl Swap {
    /// `at` is where the atomic is, which must be aligned and of 4 or 8 bytes.
    fn new(at: Remote, atomic: &Atomic, token: Token) -> Result<Swap> {
        let combine: fn(u64, &Atomic) -> u64 = match atomic.operation {
            Atomic::ADD => |old, it| old.wrapping_add(it.operand),
            Atomic::AND => |old, it| old & it.operand,
            Atomic::OR => |old, it| old | it.operand,
            Atomic::XOR => |old, it| old ^ it.operand,
            Atomic::SWAP => |_, it| it.operand,
            Atomic::COMPARE_SWAP => |old, it| if old == it.expected { it.operand } else { old },
            unknown => return Err(Code::Unsupported.because(format!("atomic operation {unknown} is unknown"))),
        };
        let (before, spare) = (8 * (at.address % 8) as u32, 64 - 8 * atomic.width);
        let (shift, ones) = (if cfg!(target_endian = "little") { before } else { spare - before }, u64::MAX >> spare);
        let (word, atomic) =
            (Remote { address: at.address & !7, ..at }, Atomic { expected: atomic.expected & ones, ..*atomic });
        let guess = if atomic.operation == Atomic::COMPARE_SWAP { atomic.expected << shift } else { 0 };
        Ok(Swap { word, atomic, combine, shift, ones, guess, token, is_posted: false })
    }

    /// The atomic's part of a word.
    pub fn part_of(&self, word: u64) -> u64 {
        word >> self.shift & self.ones
    }

    fn applied_to(&self, word: u64) -> u64 {
        let new = (self.combine)(self.part_of(word), &self.atomic) & self.ones;
        word & !(self.ones << self.shift) | new << self.shift
    }

    pub fn attempt(&mut self) -> Action {
        self.is_posted = true;
        Action::CompareSwap { word: self.word, expected: self.guess, new: self.applied_to(self.guess) }
    }

    /// Takes what an attempt found, and says whether that settles it: the swap took, or would change nothing.
    pub fn is_settled_by(&mut self, found: u64) -> bool {
        self.is_posted = false;
        std::mem::replace(&mut self.guess, found) == found || self.applied_to(found) == found
    }
}

impl<P: DataPath> Port<P> {
    fn admits_access(&mut self, id: LinkId, requests: usize) -> Result<bool> {
        Ok(self.links.open(id)?.is_some_and(|link| {
            link.swap.is_none() && self.stock.admits(link, requests) && self.path.has_room(&mut link.queue, requests)
        }))
    }

    /// Posts a put if `right` is [`Registration::WRITE`], and otherwise a get.
    ///
    /// # Safety
    /// The pieces' local memory stays valid and registered until the operation ends.
    #[inline]
    pub(super) unsafe fn transfer(
        &mut self,
        id: LinkId,
        right: u32,
        pieces: &[Piece],
        key: &Key,
        token: Token,
    ) -> Result<Posted> {
        let (window, is_put) = (Window::parse(key)?, right == Registration::WRITE);
        let too_much = || Code::Invalid.because("the list, or a piece of it, is longer than the capability allows");
        let mut chain = [Request { action: Action::Read(window.start), local: ibv_sge::default() }; MAX_CHAIN];
        let (mut count, mut gpu_byte) = (0, None);
        // To some adapters, a length of zero means 2 GiB.
        for piece in pieces.iter().filter(|piece| piece.length > 0) {
            let (addr, there) =
                if is_put { (piece.source, piece.destination) } else { (piece.destination, piece.source) };
            let there = window.open(there, piece.length, right)?;
            let length = i32::try_from(piece.length).map_err(|_| too_much())? as u32;
            // SAFETY: the caller vouches for the registration.
            let local = ibv_sge { addr, length, lkey: unsafe { Registered::local_key_of(piece.registration) }? };
            // SAFETY: as above.
            if !is_put && unsafe { Registered::of(piece.registration) }.is_some_and(|it| it.is_on_gpu) {
                gpu_byte = Some(ibv_sge { length: 1, ..local });
            }
            let action = if is_put { Action::Write(there) } else { Action::Read(there) };
            *chain.get_mut(count).ok_or_else(too_much)? = Request { action, local };
            count += 1;
        }
        if count == 0 {
            return self.links.open(id).map(|_| Posted::Done);
        }
        // A peer whose end has gone has its buffer back, so what was read counts only if that end was there after it.
        let needs_proof = P::IS_CONNECTIONLESS && !is_put;
        // Only a read from a GPU pushes writes into its memory. It cannot wait for a flush, when the key may be revoked.
        let gpu_key = window.gpu_key.filter(|_| is_put);
        let has_sequel = needs_proof || gpu_key.is_some();
        let (true, Some(link)) = (self.admits_access(id, count + usize::from(has_sequel))?, self.links.get(id)) else {
            return Ok(Posted::Busy);
        };
        let presence = link.presence;
        let then = match gpu_byte {
            Some(byte) => {
                link.landings.push(Landing::Get(token, byte));
                Then::Land(token)
            }
            None if has_sequel => Then::AwaitProof(token),
            None => Then::Complete(token),
        };
        // SAFETY: the caller vouches for the memory.
        let posted = unsafe { self.post(id, &chain[..count], Hold::Nothing, then) }.and_then(|()| match gpu_key {
            Some(key) => self.read_to_sink(id, Remote { key, ..window.start }, token),
            None if needs_proof => {
                let then = Then::CheckPresence(gpu_byte.is_none().then_some(token));
                self.post_cell(id, Action::Read(presence), [0; 8], then)
            }
            None => Ok(()),
        });
        // A chain that is refused may be partly under way, so it ends only with its link.
        posted.unwrap_or_else(|why| self.links.stop(id, why));
        Ok(Posted::Pending)
    }

    /// Posts an admitted read of one byte that nobody needs, which completes an operation.
    fn read_to_sink(&mut self, id: LinkId, byte: Remote, token: Token) -> Result<()> {
        let (addr, lkey) = (self.sink.memory.as_mut_ptr().expose_provenance() as u64, self.sink.registered.local_key);
        let read = Request { action: Action::Read(byte), local: ibv_sge { addr, length: 1, lkey } };
        // SAFETY: the sink outlives the links.
        unsafe { self.post(id, &[read], Hold::Nothing, Then::Complete(token)) }
    }

    pub(super) fn apply(&mut self, id: LinkId, atomic: &Atomic, key: &Key, token: Token) -> Result<Posted> {
        let Atomic { operation, width, address, operand, expected } = *atomic;
        if !matches!(width, 4 | 8) || !address.is_multiple_of(width.into()) || !self.queues.site.adapter.has_atomics() {
            return Err(Code::Unsupported.because("this adapter has no atomics for such a word"));
        }
        let word = Window::parse(key)?.open(address, width.into(), Registration::ATOMIC)?;
        let (action, swap) = match (operation, width) {
            (Atomic::ADD, 8) => (Action::Add(word, operand), None),
            (Atomic::COMPARE_SWAP, 8) => (Action::CompareSwap { word, expected, new: operand }, None),
            _ => {
                let mut swap = Box::new(Swap::new(word, atomic, token)?);
                (swap.attempt(), Some(swap))
            }
        };
        let (true, Some(link)) = (self.admits_access(id, 1)?, self.links.get(id)) else { return Ok(Posted::Busy) };
        let then = if swap.is_some() { Then::CheckSwap } else { Then::Complete(token) };
        link.swap = swap;
        self.post_cell(id, action, [0; 8], then).map(|()| Posted::Pending)
    }

    /// Only a read behind them shows that writes and frames have reached the peer's memory.
    pub(super) fn flush_link(&mut self, id: LinkId, token: Token) -> Result<Posted> {
        if self.links.open(id)?.is_none() {
            return Ok(Posted::Done);
        }
        let (true, Some(link)) = (self.admits_access(id, 1)?, self.links.get(id)) else { return Ok(Posted::Busy) };
        if !link.landings.is_empty() {
            link.landings.push(Landing::Flush(token));
            return Ok(Posted::Pending);
        }
        let read = Action::Read(link.presence);
        self.post_cell(id, read, [0; 8], Then::CheckPresence(Some(token))).map(|()| Posted::Pending)
    }

    /// Posts an admitted request whose memory is a cell that starts as `bytes`.
    pub(super) fn post_cell(&mut self, id: LinkId, action: Action, bytes: [u8; 8], then: Then) -> Result<()> {
        // There are as many cells as requests that can be admitted.
        let cell = self.stock.cells.take().ok_or_else(|| Code::Failed.because("the port has run out of cells"))?;
        let length = if matches!(action, Action::Read(_)) { size_of::<u16>() } else { bytes.len() } as u32;
        let local = ibv_sge { length, ..self.stock.cells.entry(cell) };
        // SAFETY: the cell was free, and the link holds it until the request has ended.
        unsafe {
            self.stock.cells.bytes(cell).copy_from_slice(&bytes);
            self.post(id, &[Request { action, local }], Hold::Cell(cell), then)
        }
    }
}
