//! Calls on a domain.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use super::{Port, call};
use crate::abi::{self, Handle, Table};
use crate::{Class, Code, Key, Pointer, Registration, Result, Span};

const NOWHERE: Span = Span { address: ptr::null_mut(), length: 0 };

/// A plugin's open [`Domain`](crate::Domain).
pub struct Domain {
    pub(super) table: Table,
    handle: Handle,
}

// SAFETY: the ABI makes domains thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// # Safety
    /// `handle` must be an open domain of this table's plugin, with no other owner.
    pub(super) unsafe fn new(table: Table, handle: Handle) -> Domain {
        Domain { table, handle }
    }

    /// See [`Domain::open_port`](crate::Domain::open_port).
    pub fn open_port(self: &Arc<Self>) -> Result<Port> {
        let mut port = ptr::null_mut();
        // SAFETY: the domain is open, and the new port has no other owner.
        unsafe {
            self.table.done(call!(self.table, open_port(self.handle, &mut port)))?;
            Ok(Port::new(self.clone(), port))
        }
    }

    /// See [`Domain::query`](crate::Domain::query).
    #[inline]
    pub fn query(&self, address: u64, dmabuf: bool) -> Option<Pointer> {
        let mut found = Pointer::of(Class::HOST, NOWHERE);
        // SAFETY: the domain is open, and the address is not read.
        let status = unsafe { call!(self.table, query(self.handle, address, dmabuf.into(), &mut found)) };
        (status == abi::DONE).then_some(found)
    }

    /// If `address` is not this engine's, its [range of host memory](crate::Domain::host_range), which may be empty.
    #[inline]
    pub fn rule_out(&self, address: u64) -> Option<Span> {
        let mut found = MaybeUninit::<Pointer>::uninit();
        // SAFETY: as above. A plugin that answers with a range has written it.
        unsafe {
            match call!(self.table, query(self.handle, address, 0, found.as_mut_ptr())) {
                abi::DONE => None,
                abi::HOST_RANGE => Some((*found.as_ptr()).allocation),
                _ => Some(NOWHERE),
            }
        }
    }

    /// See [`Domain::allocate`](crate::Domain::allocate).
    pub fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        let mut memory = NOWHERE;
        // SAFETY: the domain is open.
        self.table.done(unsafe { call!(self.table, allocate(self.handle, class, length, &mut memory)) })?;
        if memory.address.is_null() || memory.length < length {
            return Err(Code::Failed.because("the plugin allocated less than was asked"));
        }
        Ok(memory)
    }

    /// See [`Domain::free`](crate::Domain::free).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn free(&self, memory: Span) {
        // SAFETY: the domain is open, and the caller vouches for the memory.
        self.table.free.inspect(|free| unsafe { free(self.handle, memory) });
    }

    /// See [`Domain::register`](crate::Domain::register).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn register(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        let mut made = Registration { handle: 0, key: Key::EMPTY };
        // SAFETY: the domain is open, and the caller vouches for the memory.
        self.table.done(unsafe { call!(self.table, register(self.handle, memory, about, access, &mut made)) })?;
        Ok(made)
    }

    /// See [`Domain::deregister`](crate::Domain::deregister).
    ///
    /// # Safety
    /// `registration` must be a live handle from this domain, which no pending operation uses.
    pub unsafe fn deregister(&self, registration: u64) {
        // SAFETY: the domain is open, and the caller vouches for the handle.
        self.table.deregister.inspect(|deregister| unsafe { deregister(self.handle, registration) });
    }

    /// See [`Domain::map`](crate::Domain::map).
    pub fn map(&self, key: &Key) -> Result<Span> {
        let mut memory = NOWHERE;
        // SAFETY: the domain is open, and checks the key itself.
        self.table.done(unsafe { call!(self.table, map(self.handle, key, &mut memory)) })?;
        Ok(memory)
    }

    /// See [`Domain::unmap`](crate::Domain::unmap).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn unmap(&self, memory: Span) {
        // SAFETY: the domain is open, and the caller vouches for the memory.
        self.table.unmap.inspect(|unmap| unsafe { unmap(self.handle, memory) });
    }

    /// See [`Domain::grant`](crate::Domain::grant).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn grant(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        let mut made = Registration { handle: 0, key: Key::EMPTY };
        // SAFETY: the domain is open, and the caller vouches for the memory.
        self.table.done(unsafe { call!(self.table, grant(self.handle, memory, about, access, &mut made)) })?;
        Ok(made)
    }

    /// See [`Domain::revoke`](crate::Domain::revoke).
    ///
    /// # Safety
    /// `grant` must be a handle from this domain, for which this has not answered true.
    pub unsafe fn revoke(&self, grant: u64) -> bool {
        // SAFETY: the domain is open, and the caller vouches for the handle.
        self.table.revoke.is_none_or(|revoke| unsafe { revoke(self.handle, grant) } == abi::DONE)
    }

    /// See [`Domain::attach`](crate::Domain::attach).
    pub fn attach(&self, key: &Key) -> Result<u64> {
        let mut attachment = 0;
        // SAFETY: the domain is open, and checks the key itself.
        self.table.done(unsafe { call!(self.table, attach(self.handle, key, &mut attachment)) })?;
        Ok(attachment)
    }

    /// See [`Domain::identify`](crate::Domain::identify).
    pub fn identify(&self, class: &Class) -> Result<u64> {
        let mut device = 0;
        // SAFETY: the domain is open.
        self.table.done(unsafe { call!(self.table, identify(self.handle, class, &mut device)) })?;
        Ok(device)
    }

    /// See [`Domain::detach`](crate::Domain::detach).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn detach(&self, attachment: u64) {
        // SAFETY: the domain is open, and the caller vouches for the attachment.
        self.table.detach.inspect(|detach| unsafe { detach(self.handle, attachment) });
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every port holds the domain alive, so none is left.
        self.table.close_domain.inspect(|close| unsafe { close(self.handle) });
    }
}
