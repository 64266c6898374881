//! A pool's memory, and lending its blocks to peers on this host.
//!
//! A lendable arena ends with a stamp for each page. A lent block's first page has its loan's number there, which is
//! wiped before the block is used again. So a lender never waits for a borrower, who looks at the stamp after copying.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{Class, Pointer, Registration, Span};
use serde::{Deserialize, Serialize};

use crate::memory::{Access, Backing, Mapping};
use crate::wire::{self, Bytes, Locator};
use crate::{Error, Result};

/// Blocks are whole pages.
pub(super) const PAGE: usize = 4096;

/// Where a lent block is.
#[derive(Serialize, Deserialize)]
pub(super) struct Loan {
    /// The transport's key to the arena, and the arena's length before its stamps.
    key: Bytes,
    capacity: usize,
    offset: usize,
    number: u64,
}

impl Loan {
    pub fn read(locator: &Locator) -> Result<Loan> {
        wire::decode(&locator.key).map(|(loan, _)| loan).map_err(|violation| Error::failed(violation.0))
    }
}

/// An engine's pin on memory.
struct Pin(Arc<Domain>, u64);

impl Drop for Pin {
    fn drop(&mut self) {
        // SAFETY: the registration is live, and every copy holds the arena through its block.
        unsafe { self.0.deregister(self.1) }
    }
}

pub(super) struct Arena {
    /// The part that blocks come from.
    span: Span,
    /// If it is shared, and so has stamps. The pin ends before the memory goes.
    sharing: Option<(Bytes, Pin)>,
    _memory: Box<dyn Send + Sync>,
}

impl Arena {
    pub fn private(memory: Backing) -> Arena {
        Arena { span: memory.span(), sharing: None, _memory: Box::new(memory) }
    }

    pub fn lendable(lender: &Arc<Domain>, engine: &Arc<Domain>, capacity: usize) -> Result<Arena> {
        // A borrower only reads, but a device's driver pins only pages that can be written.
        let (memory, key) = Backing::mappable(lender, Arena::with_stamps(capacity)?, Access::READ | Access::WRITE)?;
        Arena::shared(Span { length: capacity, ..memory.span() }, Box::new(memory), key, engine)
    }

    pub fn borrowed(lender: &Arc<Domain>, engine: &Arc<Domain>, loan: &Loan) -> Result<Arena> {
        let memory = Mapping::new(lender, &loan.key, Arena::with_stamps(loan.capacity)? as u64)?;
        Arena::shared(Span { length: loan.capacity, ..memory.span }, Box::new(memory), loan.key.clone(), engine)
    }

    fn with_stamps(capacity: usize) -> Result<usize> {
        let length = capacity.checked_add(capacity / PAGE * size_of::<u64>()).filter(|_| capacity.is_multiple_of(PAGE));
        length.ok_or_else(|| Error::failed(format_args!("a staging pool cannot have {capacity} bytes")))
    }

    fn shared(span: Span, memory: Box<dyn Send + Sync>, key: Bytes, engine: &Arc<Domain>) -> Result<Arena> {
        let access = Registration::READ | Registration::WRITE;
        // SAFETY: the arena holds the memory for longer than the pin.
        let pinned =
            unsafe { engine.register(span, &Pointer::of(Class::HOST, span), access) }.map_err(Error::failed)?;
        Ok(Arena { span, sharing: Some((key, Pin(engine.clone(), pinned.handle))), _memory: memory })
    }

    /// Whether a loan is from this arena, and `engine` has pinned it.
    pub fn serves(&self, loan: &Loan, engine: &Arc<Domain>) -> bool {
        self.sharing.as_ref().is_some_and(|(key, pin)| *key == loan.key && Arc::ptr_eq(&pin.0, engine))
    }

    fn stamp(&self, offset: usize) -> Option<&AtomicU64> {
        let stamps = self.span.address.wrapping_add(self.span.length).cast::<u64>();
        let has_stamp = self.sharing.is_some() && offset < self.span.length && stamps.is_aligned();
        // SAFETY: a shared arena's memory goes on with a word for each page, which is only accessed atomically here.
        has_stamp.then(|| unsafe { AtomicU64::from_ptr(stamps.add(offset / PAGE)) })
    }
}

/// Staging memory for one piece.
pub(crate) struct Block {
    arena: Arc<Arena>,
    pub(super) offset: usize,
    length: usize,
    /// The number of its loan, if it is lent or borrowed.
    loan: Option<u64>,
}

impl Block {
    pub(super) fn new(arena: Arc<Arena>, offset: usize, length: usize) -> Block {
        Block { arena, offset, length, loan: None }
    }

    pub(super) fn stamped(self, number: u64) -> Block {
        if let Some(stamp) = self.arena.stamp(self.offset) {
            stamp.store(number, SeqCst);
        }
        Block { loan: Some(number), ..self }
    }

    pub(super) fn borrowed(arena: Arc<Arena>, loan: &Loan, length: usize) -> Result<Block> {
        if loan.offset.checked_add(length).is_none_or(|end| end > arena.span.length) {
            return Err(Error::failed("the peer has lent memory beyond its staging pool"));
        }
        Ok(Block { arena, offset: loan.offset, length, loan: Some(loan.number) })
    }

    pub(super) fn is_in(&self, arena: &Arc<Arena>) -> bool {
        Arc::ptr_eq(&self.arena, arena)
    }

    pub(super) fn revoke(&self) {
        if let Some(stamp) = self.arena.stamp(self.offset) {
            stamp.store(0, SeqCst);
        }
        // A borrower that reads the block's next piece must find the stamp gone. It pairs with `is_revoked`.
        fence(Release);
    }

    pub fn span(&self) -> Span {
        Span { address: self.arena.span.address.wrapping_add(self.offset), length: self.length }
    }

    /// How a peer finds it, if it is lent.
    pub fn locator(&self) -> Option<Locator> {
        let (key, _) = self.arena.sharing.as_ref()?;
        let loan = Loan { key: key.clone(), capacity: self.arena.span.length, offset: self.offset, number: self.loan? };
        Some(Locator { key: wire::encode(&loan), address: 0 })
    }

    /// Whether its lender has taken it back, so that what has been read from it may be another piece's.
    pub fn is_revoked(&self) -> bool {
        fence(Acquire);
        self.loan != self.arena.stamp(self.offset).map(|stamp| stamp.load(SeqCst))
    }
}
