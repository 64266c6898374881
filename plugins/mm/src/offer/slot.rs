//! The shared state of one offer, in which both sides claim pieces.
//!
//! Every step is one compare-and-swap of one word, so both sides see one history and one outcome. The sender uses a
//! slot again as soon as its offer has succeeded, but after a failure only once the receiver has left it. A receiver
//! that finds another offer in its slot therefore knows that it has succeeded.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::atomic::AtomicU64;
use crate::memory::Atomics;
use crate::region::Home;

/// More than the ring has room to announce.
pub const SLOTS: usize = 2048;

/// The offers of one direction.
pub type Slots = [Slot; SLOTS];

/// Shorter messages are not worth a system call on each side.
const MIN_SPLIT: usize = 16 << 10;
const MAX_PIECE: usize = 512 << 10;

/// A side's part in a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The receiver, which reads pieces from the front.
    Pull,
    /// The sender, which writes pieces from the back.
    Push,
}

impl Role {
    pub fn opposite(self) -> Role {
        if self == Role::Pull { Role::Push } else { Role::Pull }
    }
}

/// Why a transfer stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Recalled = 1,
    Closed = 2,
    Buffer = 3,
    Forbidden = 4,
}

/// How a message is cut: into two equal runs of pieces, so that each side's half stays in its core's cache.
#[derive(Clone, Copy)]
pub struct Cut {
    pub length: usize,
    pub pieces: u16,
    piece: usize,
}

impl Cut {
    pub fn new(length: usize) -> Cut {
        let pieces = match length {
            0..MIN_SPLIT => length.min(1),
            _ => 2 * length.div_ceil(2 * MAX_PIECE).min(usize::from(u16::MAX / 2)),
        };
        Cut { length, pieces: pieces as u16, piece: length.div_ceil(pieces.max(1)).next_multiple_of(64) }
    }

    pub fn bytes(&self, piece: u16) -> Range<usize> {
        let bound = |piece: usize| piece.saturating_mul(self.piece).min(self.length);
        bound(piece.into())..bound(usize::from(piece) + 1)
    }

    /// Whether a piece lies in the half that `role` starts on.
    pub fn belongs_to(&self, role: Role, piece: u16) -> bool {
        (piece < self.pieces.div_ceil(2)) == (role == Role::Pull)
    }
}

/// From the lowest bit: the first unclaimed piece (16 bits), the end of those (16), a failure (3), flags (5), and the
/// offer's serial number (24).
#[derive(Clone, Copy)]
pub struct State(u64);

impl State {
    const BACK: u32 = 16;
    const FAILURE: u32 = 32;
    const FETCHED: u64 = 1 << 35;
    const PULLING: u64 = 1 << 36;
    const PUSHING: u64 = 1 << 37;
    /// The receiver has seen the failure.
    const LEFT: u64 = 1 << 38;
    const SERIAL: u32 = 40;

    fn unclaimed(self) -> Range<u16> {
        self.0 as u16..(self.0 >> State::BACK) as u16
    }

    /// What claiming a piece adds to the word.
    fn claim(role: Role) -> (u64, u64) {
        match role {
            Role::Pull => (State::PULLING, 1),
            Role::Push => (State::PUSHING, (1u64 << State::BACK).wrapping_neg()),
        }
    }

    pub fn is_of(self, serial: u64) -> bool {
        (self.0 ^ serial << State::SERIAL) >> State::SERIAL == 0
    }

    pub fn is_fetched(self) -> bool {
        self.0 & State::FETCHED != 0
    }

    /// Whether a piece is under way.
    pub fn is_copying(self) -> bool {
        self.0 & (State::PULLING | State::PUSHING) != 0
    }

    /// Whether a receiver has yet to learn of a failure.
    pub fn is_awaited(self) -> bool {
        self.failure().is_some() && self.is_fetched() && self.0 & State::LEFT == 0
    }

    pub fn failure(self) -> Option<Failure> {
        match self.0 >> State::FAILURE & 7 {
            0 => None,
            1 => Some(Failure::Recalled),
            2 => Some(Failure::Closed),
            3 => Some(Failure::Buffer),
            _ => Some(Failure::Forbidden),
        }
    }

    /// How the offer `serial` has ended, once neither side will touch its memory again.
    pub fn outcome(self, serial: u64) -> Option<Result<(), Failure>> {
        match self.failure() {
            _ if !self.is_of(serial) => Some(Ok(())),
            _ if self.is_copying() => None,
            Some(failure) => Some(Err(failure)),
            None => (self.is_fetched() && self.unclaimed().is_empty()).then_some(Ok(())),
        }
    }

    /// The piece that `role` would claim next.
    pub fn next(self, serial: u64, role: Role) -> Option<u16> {
        let open = self.is_of(serial) && self.is_fetched() && self.failure().is_none();
        let mut unclaimed = Some(self.unclaimed()).filter(|_| open)?;
        if role == Role::Pull { unclaimed.next() } else { unclaimed.next_back() }
    }
}

/// Where one side's memory is: a single span's address, or that of a list of `count` spans.
#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    pub count: u32,
    /// Where a single span can be mapped.
    pub home: Option<Home>,
}

#[repr(C, align(128))]
pub struct Slot {
    state: AtomicU64,
    serial: AtomicU64,
    length: AtomicU64,
    /// Each role's address, and its count below one more than the descriptor of its home, if it has one.
    places: [[AtomicU64; 2]; 2],
    /// Each role's file and offset. Other transfers keep to the slot's first line.
    homes: [[AtomicU64; 2]; 2],
}

// SAFETY: every field is atomic.
unsafe impl Atomics for Slot {}

impl Slot {
    pub fn state(&self) -> State {
        State(self.state.load(Acquire))
    }

    pub fn offer(&self, serial: u64, cut: Cut, from: Place) {
        self.serial.store(serial, Relaxed);
        // Whoever finds this length by an older ticket then finds that ticket's serial number gone.
        self.length.store(cut.length as u64, Release);
        self.set_place(Role::Push, from);
        self.state.store(serial << State::SERIAL | u64::from(cut.pieces) << State::BACK, Release);
    }

    /// The state and the length of the offer `serial`, if the slot still holds it.
    pub fn find(&self, serial: u64) -> Option<(State, u64)> {
        let (state, length) = (self.state(), self.length.load(Acquire));
        (state.is_of(serial) && self.serial.load(Relaxed) == serial).then_some((state, length))
    }

    /// Starts the transfer, unless the offer has changed since it was found.
    pub fn fetch(&self, found: State, into: Place) -> bool {
        self.set_place(Role::Pull, into);
        self.change(found, found.0 | State::FETCHED)
    }

    fn set_place(&self, role: Role, place: Place) {
        let [address, count] = &self.places[role as usize];
        address.store(place.address, Relaxed);
        let descriptor = place.home.map_or(0, |home| u64::from(home.descriptor) + 1);
        count.store(descriptor << 32 | u64::from(place.count), Relaxed);
        if let (Some(home), [name, offset]) = (place.home, &self.homes[role as usize]) {
            name.store(home.name, Relaxed);
            offset.store(home.offset, Relaxed);
        }
    }

    /// The other side's memory. It is certain only while `role` holds a claim.
    pub fn place_opposite(&self, role: Role) -> Place {
        let [address, count] = self.places[1 - role as usize].each_ref().map(|word| word.load(Relaxed));
        let home = ((count >> 32) as u32).checked_sub(1).map(|descriptor| {
            let [name, offset] = self.homes[1 - role as usize].each_ref().map(|word| word.load(Relaxed));
            Home { descriptor, name, offset }
        });
        Place { address, count: count as u32, home }
    }

    /// Claims the [next](State::next) piece, unless the state has changed.
    pub fn claim(&self, seen: State, role: Role) -> bool {
        let (flag, step) = State::claim(role);
        self.change(seen, seen.0.wrapping_add(step) | flag)
    }

    /// Ends a claim whose piece is copied.
    pub fn finish(&self, role: Role) {
        self.state.fetch_sub(State::claim(role).0, AcqRel);
    }

    /// Ends a claim, and leaves its piece for either side.
    pub fn give_back(&self, role: Role) {
        let (flag, step) = State::claim(role);
        self.state.fetch_sub(flag.wrapping_add(step), AcqRel);
    }

    /// Stops new claims, unless the offer has already failed or succeeded.
    pub fn fail(&self, serial: u64, failure: Failure) {
        let _ = self.state.fetch_update(AcqRel, Acquire, |word| {
            let open = State(word).failure().is_none() && State(word).outcome(serial).is_none();
            open.then_some(word | (failure as u64) << State::FAILURE)
        });
    }

    /// Tells the sender that the receiver has seen the failure.
    pub fn leave(&self) {
        self.state.fetch_or(State::LEFT, AcqRel);
    }

    fn change(&self, from: State, to: u64) -> bool {
        self.state.compare_exchange(from.0, to, AcqRel, Acquire).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_any_length_once() {
        let mut random = fastrand::Rng::with_seed(1);
        let drawn: Vec<_> = (0..300).map(|_| random.usize(..1 << 46) >> random.u32(..46)).collect();
        for length in [0, 1, MIN_SPLIT - 1, MIN_SPLIT, 1 << 32, isize::MAX as usize].into_iter().chain(drawn) {
            let cut = Cut::new(length);
            let end = (0..cut.pieces).map(|piece| cut.bytes(piece)).fold(0, |end, bytes| {
                assert_eq!(bytes.start, end);
                bytes.end
            });
            assert_eq!(end, length);
        }
    }
}
