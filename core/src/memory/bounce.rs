//! Registered memory through which short puts and gets pass, since a copy costs less than finding a registration.

use std::sync::Arc;

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{Class, Span};

use super::{Backing, Data, Engines, Registered};
use crate::{Error, Result};

/// One access's part of a [`Bounce`], which must outlive it.
pub(crate) struct Slot {
    span: Span,
    pub registration: u64,
}

impl Slot {
    pub fn address(&self) -> u64 {
        self.span.address.expose_provenance() as u64
    }

    /// Its first bytes, for as long as it is held.
    pub fn data(&self, length: usize) -> Data {
        // SAFETY: the bytes lie within the slot.
        unsafe { Data::host(self.span.address, length.min(self.span.length)) }
    }
}

pub(crate) struct Bounce {
    free: Vec<Slot>,
    /// It ends before the memory is freed.
    _registered: Registered,
    _memory: Backing,
}

impl Bounce {
    pub const SLOT: usize = 4096;
    const SLOTS: usize = 64;

    pub fn new(engines: &Engines, domain: &Arc<Domain>, access: u32) -> Result<Bounce> {
        let memory = Backing::heap(Bounce::SLOTS * Bounce::SLOT)?;
        // SAFETY: the result holds the memory for longer than the registration.
        let registered = unsafe { Registered::new(engines, domain, memory.span(), Class::HOST, access) };
        let registered = registered.map_err(Error::failed)?;
        let slot = |at| Slot {
            span: Span { address: memory.span().address.wrapping_add(at * Bounce::SLOT), length: Bounce::SLOT },
            registration: registered.made.handle,
        };
        Ok(Bounce { free: (0..Bounce::SLOTS).map(slot).collect(), _registered: registered, _memory: memory })
    }

    pub fn take(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    pub fn give(&mut self, slot: Slot) {
        self.free.push(slot);
    }
}
