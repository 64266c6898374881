//! Memory for operations. It lasts as long as the rig, and a [`Memory`] is used only within its case.

use std::sync::Arc;

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{Capability, Class, Key, Pointer, Registration, Result, Span};

use super::{NEAR, Rig};
use crate::report::{Check, require};

/// What surrounds each buffer, and fills a fresh one.
const UNTOUCHED: u8 = 0xa5;
const MARGIN: usize = 64;
const PAGE: usize = 4096;

/// Bytes that differ with the seed, and that repeat at no power of two.
pub(crate) fn pattern(seed: u64, length: usize) -> Vec<u8> {
    const PERIOD: usize = 1021;
    let byte = |at: usize| ((seed << 10 | at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    let mut bytes = (0..PERIOD.min(length)).map(byte).collect::<Vec<_>>().repeat(length.div_ceil(PERIOD));
    bytes.truncate(length);
    bytes
}

/// One run of memory.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) span: Span,
    pub(crate) class: Class,
    /// Empty until it is registered.
    pub(crate) registration: Registration,
    /// The most entries that it is [cut](Memory::cut) into.
    pub(crate) entries: u32,
}

impl Memory {
    fn new(span: Span, class: Class) -> Memory {
        Memory { span, class, registration: Registration { handle: 0, key: Key::EMPTY }, entries: 5 }
    }

    /// So many bytes of it, from `offset` on.
    pub(crate) fn part(&self, offset: usize, length: usize) -> Memory {
        assert!(offset + length <= self.span.length);
        Memory { span: Span { address: self.span.address.wrapping_add(offset), length }, ..*self }
    }

    /// The bytes, or none if the CPU cannot touch them.
    pub(crate) fn read(&self) -> Vec<u8> {
        let length = if self.class.is_host() { self.span.length } else { 0 };
        // SAFETY: the rig keeps the memory, and the CPU can touch that much of it.
        unsafe { std::slice::from_raw_parts(self.span.address, length) }.to_vec()
    }

    /// Writes as many of the bytes as the CPU can touch.
    pub(crate) fn write(&self, bytes: &[u8]) {
        let length = if self.class.is_host() { self.span.length.min(bytes.len()) } else { 0 };
        // SAFETY: as in `read`.
        unsafe { self.span.address.copy_from(bytes.as_ptr(), length) }
    }

    pub(crate) fn is_untouched(&self) -> bool {
        self.read() == vec![UNTOUCHED; self.span.length]
    }

    /// Cuts the memory into a list as long as it and `claim` allow, with each entry aligned.
    pub(crate) fn cut(&self, claim: &Capability) -> Vec<Span> {
        let Span { address, length } = self.span;
        let step = length
            .div_ceil(claim.max_list.clamp(1, self.entries) as usize)
            .max(1)
            .next_multiple_of(claim.alignment as usize);
        let entry = |at| Span { address: address.wrapping_add(at), length: step.min(length - at) };
        (0..length.max(1)).step_by(step).map(entry).collect()
    }
}

#[derive(Default)]
pub(super) struct Arena {
    /// Each buffer with its margins, and where the buffer lies within it.
    buffers: Vec<(Vec<u8>, std::ops::Range<usize>)>,
    registrations: Vec<(Arc<Domain>, u64)>,
    attachments: Vec<(Arc<Domain>, u64)>,
    grants: Vec<(Arc<Domain>, u64)>,
    allocations: Vec<(Arc<Domain>, Span)>,
    mappings: Vec<(Arc<Domain>, Span)>,
}

impl Arena {
    pub(super) fn check_margins(&self) -> Check {
        for (bytes, buffer) in &self.buffers {
            let mut margins = bytes[..buffer.start].iter().chain(&bytes[buffer.end..]);
            require!(margins.all(|&byte| byte == UNTOUCHED), "bytes next to a buffer of {} were written", buffer.len());
        }
        Ok(())
    }

    fn release(&mut self) {
        // SAFETY: each came from its domain and is released once, and no operation is pending.
        unsafe {
            self.attachments.drain(..).for_each(|(domain, attachment)| domain.detach(attachment));
            // Grants are left only by a case that was cut short. Its ports are closed, so nothing can be using them.
            self.grants.drain(..).for_each(|(domain, handle)| _ = domain.revoke(handle));
            self.registrations.drain(..).for_each(|(domain, handle)| domain.deregister(handle));
            self.allocations.drain(..).for_each(|(domain, span)| domain.free(span));
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.release();
        // SAFETY: each came from its domain, and the case is over.
        self.mappings.drain(..).for_each(|(domain, span)| unsafe { domain.unmap(span) });
    }
}

impl Rig {
    /// Ordinary memory, aligned no better than `claim` asks, and registered on `side` if it asks for that.
    pub(crate) fn buffer(&mut self, side: usize, claim: &Capability, length: usize) -> Check<Memory> {
        let alignment = claim.alignment as usize;
        let mut bytes = vec![UNTOUCHED; length + 2 * MARGIN + 3 * alignment];
        let first = bytes.as_mut_ptr();
        let start = (first.addr() + MARGIN).next_multiple_of(2 * alignment) + alignment - first.addr();
        self.arena.buffers.push((bytes, start..start + length));
        let memory = Memory::new(Span { address: first.wrapping_add(start), length }, Class::HOST);
        if claim.flags & Capability::REGISTERED == 0 || length == 0 {
            return Ok(memory);
        }
        self.register(side, memory, Registration::READ | Registration::WRITE)
    }

    /// A [buffer](Rig::buffer) with a fresh pattern in it.
    pub(crate) fn filled(&mut self, side: usize, claim: &Capability, length: usize) -> Check<Memory> {
        let memory = self.buffer(side, claim, length)?;
        memory.write(&pattern(self.next_serial(), length));
        Ok(memory)
    }

    pub(crate) fn register(&mut self, side: usize, memory: Memory, access: u32) -> Check<Memory> {
        self.register_as(side, memory, &Pointer::of(memory.class, memory.span), access)
    }

    pub(super) fn register_as(&mut self, side: usize, memory: Memory, about: &Pointer, access: u32) -> Check<Memory> {
        let domain = self.sides[side].domain.clone();
        // SAFETY: the arena ends registrations before it or an engine's frees memory.
        let registration = unsafe { domain.register(memory.span, about, access) }.map_err(|error| self.judge(error))?;
        self.arena.registrations.push((domain, registration.handle));
        Ok(Memory { registration, ..memory })
    }

    /// Grants memory on the far side.
    pub(crate) fn grant(&mut self, memory: &Memory, about: &Pointer, access: u32) -> Check<Registration> {
        let domain = self.sides[self.far()].domain.clone();
        // SAFETY: the arena revokes grants before it or an engine's frees memory.
        let grant = unsafe { domain.grant(memory.span, about, access) }.map_err(|error| self.judge(error))?;
        self.arena.grants.push((domain, grant.handle));
        Ok(grant)
    }

    /// Revokes a grant of the far side, and polls until that has taken effect.
    pub(crate) fn revoke(&mut self, handle: u64) -> Check {
        let domain = self.sides[self.far()].domain.clone();
        // SAFETY: the handle is this domain's, and is forgotten once the answer is true.
        self.until("a grant to end", |_| Ok(unsafe { domain.revoke(handle) }))?;
        self.arena.grants.retain(|&(_, other)| other != handle);
        Ok(())
    }

    /// Attaches the near side to a grant.
    pub(crate) fn attach(&mut self, key: &Key) -> Result<u64> {
        let domain = self.sides[NEAR].domain.clone();
        domain.attach(key).inspect(|&attachment| self.arena.attachments.push((domain, attachment)))
    }

    pub(crate) fn allocate(&mut self, side: usize, class: Class, length: usize) -> Check<Memory> {
        let domain = self.sides[side].domain.clone();
        let span = domain.allocate(&class, length)?;
        self.arena.allocations.push((domain, span));
        require!(span.address.addr().is_multiple_of(PAGE), "allocated memory of {class} is not aligned to a page");
        Ok(Memory::new(span, class))
    }

    pub(crate) fn map(&mut self, side: usize, key: &Key) -> Check<Memory> {
        let domain = self.sides[side].domain.clone();
        let span = domain.map(key)?;
        self.arena.mappings.push((domain, span));
        Ok(Memory::new(span, Class::HOST))
    }

    /// Ends every registration and grant and frees all memory, which the case then leaves alone. Mappings stay.
    pub(crate) fn release_memory(&mut self) -> Check {
        require!(self.pending.is_empty(), "operations are still pending");
        self.arena.check_margins()?;
        while let Some(&(_, handle)) = self.arena.grants.last() {
            self.revoke(handle)?;
        }
        self.arena.release();
        self.arena.buffers.clear();
        self.engines.iter_mut().flatten().try_for_each(Rig::release_memory)
    }
}
