//! The shared state of one offer.
//!
//! Every step is one compare-and-swap of one word, so both sides see one history and one outcome:
//!
//! ```text
//! Offered -> Fetched -> Copying
//!    |          |          |
//!  Vacant     Failed     Failed
//! ```
//!
//! Being done needs no step: an offer that is being copied is done once its batch has ended.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// A side's part in a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Sender,
    Receiver,
}

impl Role {
    pub fn other(self) -> Role {
        if self == Role::Sender { Role::Receiver } else { Role::Sender }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Recalled,
    Closed,
    /// The driver failed to map or copy this buffer.
    Buffer,
    /// The two GPUs have no peer access.
    Gpus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Never used, or taken back before it was fetched.
    Vacant,
    Offered,
    Fetched,
    /// One side's GPU is copying it, in the batch of this number.
    Copying(Role, u16),
    Done,
    Failed(Failure),
}

impl Phase {
    fn encode(self) -> u32 {
        match self {
            Phase::Vacant => 0,
            Phase::Offered => 1,
            Phase::Fetched => 2,
            Phase::Copying(role, batch) => (3 + role as u32) | u32::from(batch) << 16,
            Phase::Done => 5,
            Phase::Failed(failure) => 6 + failure as u32,
        }
    }

    fn decode(bits: u32) -> Phase {
        match bits as u16 {
            0 => Phase::Vacant,
            1 => Phase::Offered,
            2 => Phase::Fetched,
            3 => Phase::Copying(Role::Sender, (bits >> 16) as u16),
            4 => Phase::Copying(Role::Receiver, (bits >> 16) as u16),
            5 => Phase::Done,
            6 => Phase::Failed(Failure::Recalled),
            7 => Phase::Failed(Failure::Closed),
            9 => Phase::Failed(Failure::Gpus),
            _ => Phase::Failed(Failure::Buffer),
        }
    }
}

/// Where one side's buffer is.
#[derive(Clone, Copy)]
pub struct Place {
    pub layout: Layout,
    /// Its GPU's id.
    pub gpu: u32,
}

#[derive(Clone, Copy)]
pub enum Layout {
    /// The buffer id of its allocation, and its address in its own process.
    Run { id: u64, address: u64 },
    /// So many entries in a window. All its allocations are among the first `shares` that its side has shared.
    List { shares: u64, window: u16, entries: u32 },
}

impl Layout {
    /// No address has this bit.
    const IS_LIST: u64 = 1 << 63;

    fn encode(self) -> [u64; 2] {
        match self {
            Layout::Run { id, address } => [id, address],
            Layout::List { shares, window, entries } => {
                [shares, Layout::IS_LIST | u64::from(window) << 32 | u64::from(entries)]
            }
        }
    }

    fn decode([first, second]: [u64; 2]) -> Layout {
        match second & Layout::IS_LIST {
            0 => Layout::Run { id: first, address: second },
            _ => Layout::List { shares: first, window: (second >> 32) as u16, entries: second as u32 },
        }
    }
}

/// One cache line.
#[repr(C, align(64))]
pub struct Slot {
    /// The offer's serial number in the high half, and its phase in the low.
    state: AtomicU64,
    length: AtomicU64,
    /// The two parts of each role's place.
    layouts: [[AtomicU64; 2]; 2],
    gpus: [AtomicU32; 2],
    /// The serial number of the last offer whose outcome the receiver has seen.
    seen: AtomicU32,
}

fn state(serial: u32, phase: Phase) -> u64 {
    u64::from(serial) << 32 | u64::from(phase.encode())
}

impl Slot {
    fn serial(&self) -> u32 {
        (self.state.load(Relaxed) >> 32) as u32
    }

    /// The phase of the offer `serial`, which is vacant if the slot holds another.
    #[inline]
    pub fn phase(&self, serial: u32) -> Phase {
        let word = self.state.load(SeqCst);
        if word >> 32 == serial.into() { Phase::decode(word as u32) } else { Phase::Vacant }
    }

    pub fn is(&self, serial: u32, phase: Phase) -> bool {
        self.state.load(SeqCst) == state(serial, phase)
    }

    /// Takes a step, unless the phase is no longer `from`.
    pub fn change(&self, serial: u32, from: Phase, to: Phase) -> bool {
        self.state.compare_exchange(state(serial, from), state(serial, to), SeqCst, SeqCst).is_ok()
    }

    /// Whether the receiver has no more use for it.
    pub fn is_released(&self) -> bool {
        let serial = self.serial();
        self.seen.load(SeqCst) == serial || self.is(serial, Phase::Vacant)
    }

    pub fn release(&self, serial: u32) {
        self.seen.store(serial, Release);
    }

    /// Puts a new offer in a released slot, and returns its serial number.
    pub fn offer(&self, from: Place, length: u64) -> u32 {
        let serial = self.serial().wrapping_add(1);
        self.seen.store(serial.wrapping_sub(1), Relaxed);
        self.length.store(length, Release);
        self.set_place(Role::Sender, from);
        self.state.store(state(serial, Phase::Offered), Release);
        serial
    }

    /// Says where an offer goes, unless it has been taken back.
    pub fn fetch(&self, serial: u32, into: Place) -> bool {
        self.set_place(Role::Receiver, into);
        self.change(serial, Phase::Offered, Phase::Fetched)
    }

    /// Ends the offer, unless it is being copied or has ended.
    pub fn stop(&self, serial: u32, failure: Failure) {
        if !self.change(serial, Phase::Offered, Phase::Vacant) {
            self.change(serial, Phase::Fetched, Phase::Failed(failure));
        }
    }

    pub fn length(&self) -> u64 {
        self.length.load(SeqCst)
    }

    pub fn place(&self, role: Role) -> Place {
        let layout = Layout::decode(self.layouts[role as usize].each_ref().map(|word| word.load(Relaxed)));
        Place { layout, gpu: self.gpus[role as usize].load(Relaxed) }
    }

    fn set_place(&self, role: Role, Place { layout, gpu }: Place) {
        self.layouts[role as usize].iter().zip(layout.encode()).for_each(|(word, value)| word.store(value, Relaxed));
        self.gpus[role as usize].store(gpu, Relaxed);
    }
}
