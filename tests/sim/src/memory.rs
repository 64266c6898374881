//! Allocations and registrations, and the only code that touches the host's memory.
//!
//! Device memory is an inaccessible range of addresses, with its bytes kept elsewhere. A freed range stays reserved
//! and inaccessible, so that any later use of it shows.

use std::collections::BTreeMap;
use std::ptr;

use laneway_plugin_api::{Class, Code, Pointer, Result, Span};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use crate::state::{Site, State};

pub(crate) fn span(address: u64, length: u64) -> Span {
    Span { address: address as *mut u8, length: length as usize }
}

pub(crate) fn total(spans: &[Span]) -> usize {
    spans.iter().fold(0, |sum, span| sum.saturating_add(span.length))
}

pub(crate) fn covers(outer: Span, inner: Span) -> bool {
    let offset = inner.address.addr().checked_sub(outer.address.addr());
    offset.and_then(|offset| offset.checked_add(inner.length)).is_some_and(|end| end <= outer.length)
}

struct Allocation {
    span: Span,
    class: Class,
    /// The domain that allocated it, unless the test did.
    owner: Option<Site>,
    serial: u64,
    /// The bytes of device memory.
    contents: Vec<u8>,
    freed: bool,
}

/// Inaccessible addresses, from which allocations are cut and to which they never return.
struct Arena {
    whole: Span,
    used: usize,
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the range is this arena's own mapping, and its world has no user left.
        let _ = unsafe { mm::munmap(self.whole.address.cast(), self.whole.length) };
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Registered {
    pub(crate) site: Site,
    pub(crate) span: Span,
    pub(crate) access: u32,
    /// Whether the engine made it.
    pub(crate) pins: bool,
}

#[derive(Default)]
pub(crate) struct Memory {
    arenas: Vec<Arena>,
    /// By address.
    allocations: BTreeMap<usize, Allocation>,
    /// By handle, which is also the key.
    pub(crate) registrations: BTreeMap<u64, Registered>,
}

impl Memory {
    /// New addresses, with an inaccessible page behind them.
    fn reserve(&mut self, length: usize) -> rustix::io::Result<Span> {
        const ARENA: usize = 256 << 20;
        let page = rustix::param::page_size();
        let taken = length.checked_next_multiple_of(page).and_then(|pages| pages.checked_add(page));
        let taken = taken.ok_or(rustix::io::Errno::NOMEM)?;
        if self.arenas.last().is_none_or(|arena| arena.whole.length - arena.used < taken) {
            let (length, flags) = (taken.max(ARENA), MapFlags::PRIVATE | MapFlags::NORESERVE);
            // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
            let address = unsafe { mm::mmap_anonymous(ptr::null_mut(), length, ProtFlags::empty(), flags) }?;
            self.arenas.push(Arena { whole: Span { address: address.cast(), length }, used: 0 });
        }
        let arena = self.arenas.last_mut().expect("one was just added");
        arena.used += taken;
        Ok(Span { address: arena.whole.address.wrapping_add(arena.used - taken), length })
    }

    fn allocation_at(&self, address: usize) -> Option<&Allocation> {
        let (start, found) = self.allocations.range(..=address).next_back()?;
        (address - start < found.span.length.max(1)).then_some(found)
    }

    pub(crate) fn describe(&self, address: u64) -> Option<Pointer> {
        let found = self.allocation_at(address as usize).filter(|found| !found.freed)?;
        Some(Pointer { buffer_id: found.serial, ..Pointer::of(found.class, found.span) })
    }

    /// Whether `site` allocated or registered all of `span`.
    pub(crate) fn is_known_to(&self, site: Site, span: Span) -> bool {
        self.allocation_at(span.address.addr()).is_some_and(|found| found.owner == Some(site))
            || self.registrations.values().any(|known| known.site == site && covers(known.span, span))
    }

    /// The bytes of a whole allocation of device memory.
    pub(crate) fn contents(&mut self, whole: Span) -> &mut [u8] {
        self.allocations.get_mut(&whole.address.addr()).map_or(&mut [], |found| &mut found.contents)
    }

    /// Frees memory, if `owner` holds it.
    pub(crate) fn retire(&mut self, owner: Option<Site>, span: Span) -> Option<()> {
        let found = self.allocations.get_mut(&span.address.addr());
        let found = found.filter(|found| !found.freed && (found.owner, found.span) == (owner, span))?;
        (found.freed, found.contents) = (true, Vec::new());
        if found.class.is_host() {
            // SAFETY: the pages are this allocation's own, which its owner has given up.
            unsafe {
                let _ = mm::madvise(span.address.cast(), span.length, Advice::LinuxDontNeed);
                let _ = mm::mprotect(span.address.cast(), span.length, MprotectFlags::empty());
            }
        }
        Some(())
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = (Site, String)> {
        let allocations = self.allocations.values().filter(|found| !found.freed).filter_map(|found| {
            Some((found.owner?, format!("an allocation of {} bytes of {}", found.span.length, found.class)))
        });
        let registration = |known: &Registered| (known.site, format!("a registration of {} bytes", known.span.length));
        allocations.chain(self.registrations.values().map(registration))
    }
}

impl State {
    pub(crate) fn add_allocation(&mut self, owner: Option<Site>, class: Class, length: usize) -> Result<Span> {
        let exhausted = |cause| Code::Exhausted.while_doing("map memory", cause);
        let (span, serial) = (self.memory.reserve(length).map_err(exhausted)?, self.next_serial());
        let address = span.address;
        if class.is_host() {
            // SAFETY: the pages are new, and nothing else has them.
            unsafe { mm::mprotect(address.cast(), length, MprotectFlags::READ | MprotectFlags::WRITE) }
                .map_err(exhausted)?;
        }
        let contents = vec![0; if class.is_host() { 0 } else { length }];
        self.memory
            .allocations
            .insert(address.addr(), Allocation { span, class, owner, serial, contents, freed: false });
        Ok(span)
    }

    /// The class that `span` really has. It must lie within a live allocation, or be ordinary memory.
    pub(crate) fn class_of(&mut self, site: Site, span: Span) -> Result<Class> {
        let class = match self.memory.allocation_at(span.address.addr()).filter(|_| span.length > 0) {
            Some(found) if found.freed => return Err(self.violation(site, "memory was used after it was freed")),
            Some(found) if covers(found.span, span) => found.class,
            Some(_) => return Err(self.violation(site, format!("{} bytes run past their allocation", span.length))),
            None => Class::HOST,
        };
        let pinned =
            class.is_host() && self.memory.registrations.values().any(|one| one.pins && covers(one.span, span));
        Ok(if pinned { class.with(Class::PINNED) } else { class })
    }

    /// Where the CPU finds the bytes of `span`.
    fn locate(&mut self, site: Site, span: Span) -> Result<*mut u8> {
        if self.class_of(site, span)?.is_host() {
            return Ok(span.address);
        }
        let whole = self.memory.allocation_at(span.address.addr()).map_or(span, |found| found.span);
        Ok(self.memory.contents(whole)[span.address.addr() - whole.address.addr()..].as_mut_ptr())
    }

    /// Gathers the bytes of a pending operation's memory, or of registered memory.
    pub(crate) fn read(&mut self, site: Site, from: &[Span]) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(total(from));
        for &span in from.iter().filter(|span| span.length > 0) {
            // SAFETY: the host keeps such memory valid, and `locate` has checked the bounds of device memory.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(self.locate(site, span)?, span.length) });
        }
        Ok(bytes)
    }

    /// Scatters as many bytes as fit into such memory.
    pub(crate) fn write(&mut self, site: Site, into: &[Span], mut bytes: &[u8]) -> Result<()> {
        for &span in into.iter().filter(|span| span.length > 0) {
            let (now, later) = bytes.split_at(span.length.min(bytes.len()));
            // SAFETY: as in `read`.
            unsafe { self.locate(site, span)?.copy_from(now.as_ptr(), now.len()) };
            bytes = later;
        }
        Ok(())
    }
}
