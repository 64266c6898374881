//! Memory that peers can put to, get from and apply atomics to.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, PoisonError};

use laneway_plugin_api::{Class, Operation, Span};

use super::buffer::sealed::Buffer;
use super::{Sink, Source};
use crate::memory::{Backing, Data, Exposed, Key, RegionMapping, Remote, copy_shared};
use crate::planner::DeviceModel;
use crate::wire::Bytes;
use crate::{Access, AtomicOp, Context, Error, Result};

/// The words that atomics work on: `u32` and `u64`.
pub trait Word: Into<u64> + sealed::Word {}

mod sealed {
    pub trait Word {}
}

impl sealed::Word for u32 {}
impl sealed::Word for u64 {}
impl Word for u32 {}
impl Word for u64 {}

impl Context {
    /// Allocates a zeroed region. Peers on this host map it where they can, and then need no polling from this side.
    pub fn allocate(&self, length: usize, access: Access) -> Result<Region> {
        for device in
            self.0.devices.iter().filter(|device| length > 0 && device.model.on_host(Operation::MAP).is_some())
        {
            match Backing::mappable(&device.domain, length, access) {
                Ok((backing, key)) => {
                    return self.expose(backing, Class::HOST, access, Some((device.model.plugin.clone(), key)), None);
                }
                Err(error) => self.0.warn_once("a region cannot be shared, so its owner must poll to serve it", &error),
            }
        }
        self.expose(Backing::heap(length)?, Class::HOST, access, None, None)
    }

    /// Allocates a region on the device that holds memory of `class`. It is not zeroed, unless that is the host.
    pub fn allocate_on(&self, class: Class, length: usize, access: Access) -> Result<Region> {
        if class.is_host() || length == 0 {
            return self.allocate(length, access);
        }
        let wanted = Class { flags: 0, ..class };
        let mut allocated = Err(Error::invalid(format_args!("no memory engine allocates {wanted} memory")));
        // An engine that stages on a kind of memory, and copies from this device of it, allocates there.
        let allocates = |model: &DeviceModel| {
            model.staging.iter().any(|it| it.kind == wanted.kind)
                && model.capabilities.iter().any(|it| it.source.admits(&wanted))
        };
        for device in self.0.devices.iter().filter(|device| allocates(&device.model)) {
            allocated = allocated.or_else(|_| Backing::allocate(&device.domain, &wanted, length));
        }
        let backing = allocated?;
        let class = self.0.engines.class_of(backing.span().address);
        self.expose(backing, class, access, None, None)
    }

    /// Opens a vector's bytes to peers, until [`Region::into_vec`] takes them back. Peers on this host put and get by
    /// themselves where they can. Any of this context's workers serves the other accesses, as it makes progress.
    pub fn register(&self, mut buffer: Vec<u8>, access: Access) -> Result<Region> {
        // SAFETY: the region holds the vector, whose bytes stay in place.
        let backing = unsafe { Backing::borrowed(Span { address: buffer.as_mut_ptr(), length: buffer.len() }) };
        self.expose(backing, Class::HOST, access, None, Some(buffer))
    }

    /// Opens host or device memory to peers.
    ///
    /// # Safety
    /// The memory must stay valid until the region is [revoked](Region::revoke) and [quiet](Region::is_quiet).
    /// Until then peers may change it at any time, so no Rust reference may point into it.
    pub unsafe fn register_raw(&self, address: *mut u8, length: usize, access: Access) -> Result<Region> {
        if (address.is_null() && length > 0) || length > isize::MAX as usize {
            return Err(Error::invalid(format_args!("there cannot be {length} bytes at {address:p}")));
        }
        let (address, class) = if length == 0 {
            (std::ptr::dangling_mut(), Class::HOST)
        } else {
            (address, self.0.engines.class_of(address))
        };
        // SAFETY: the caller keeps the memory valid for as long as any access holds the region.
        self.expose(unsafe { Backing::borrowed(Span { address, length }) }, class, access, None, None)
    }

    fn expose(
        &self,
        backing: Backing,
        class: Class,
        access: Access,
        mappable: Option<(String, Bytes)>,
        buffer: Option<Vec<u8>>,
    ) -> Result<Region> {
        let Span { address, length } = backing.span();
        let (id, secret, misalignment) = (crate::secret()?, crate::secret()?, (address.addr() % 8) as u8);
        // SAFETY: the region holds the memory for longer than the registrations.
        let (adapters, registrations) = unsafe { self.0.open_to_adapters(backing.span(), class, access) }?;
        // SAFETY: the region lingers, with any memory that it owns, until its grant has ended.
        let (grant, granted) =
            mappable.is_none().then(|| unsafe { self.0.grant(backing.span(), class, access) }).flatten().unzip();
        let (adapters, access) =
            ((!adapters.is_empty()).then(|| Arc::new(adapters)), access.0 & !Access::WITHIN_HOST.0);
        let key = Key { id, secret, length: length as u64, access, class, misalignment, mappable, granted, adapters };
        let (registrations, buffer, revoked) = (Mutex::new(registrations), Mutex::new(buffer), AtomicBool::new(false));
        let exposed = Arc::new(Exposed { key, registrations, grant, backing, buffer, revoked });
        self.0.regions.insert(&exposed);
        Ok(Region { context: self.clone(), exposed })
    }

    /// Reads a peer's [key](Region::key), and maps its region if that is possible.
    pub fn open_remote(&self, key: &[u8]) -> Result<RemoteRegion> {
        let key: Key = Key::SEAL.open(key)?;
        let mapping =
            key.mappable.as_ref().filter(|_| key.class.is_host() && key.access != 0).and_then(|(plugin, bytes)| {
                let able = self
                    .0
                    .devices
                    .iter()
                    .filter(|it| it.model.plugin == *plugin && it.model.on_host(Operation::MAP).is_some());
                let mut mapped = able.map(|device| RegionMapping::new(&device.domain, bytes, &key));
                mapped
                    .find_map(|mapped| mapped.inspect_err(|error| log!(debug, "a region is not mapped: {error}")).ok())
            });
        Ok(RemoteRegion(Arc::new(Remote { attachment: self.0.attachment(&key), key, mapping: mapping.map(Arc::new) })))
    }
}

/// Memory open to peers. Since they may write it at any time, it is copied in and out, never borrowed.
///
/// Dropping it revokes it. Memory that it owns is freed once the accesses under way have ended.
pub struct Region {
    pub(super) context: Context,
    pub(super) exposed: Arc<Exposed>,
}

impl Region {
    /// The key for [`Context::open_remote`]. Whoever has it, and can reach a worker of this context, has its rights.
    pub fn key(&self) -> Vec<u8> {
        Key::SEAL.wrap(&self.exposed.key)
    }

    /// Its length.
    pub fn length(&self) -> usize {
        self.exposed.backing.span().length
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.exposed.backing.span().address
    }

    /// The class of its memory.
    pub fn class(&self) -> Class {
        self.exposed.key.class.anywhere()
    }

    /// Names its device, alike in every process of this host, if others there can [combine](crate::Worker::combine) it.
    pub fn device(&self) -> Option<u64> {
        self.exposed.grant.as_ref()?.domain.identify(&self.class()).ok()
    }

    fn locate(&self, offset: usize, length: usize) -> Result<*mut u8> {
        let end = offset.checked_add(length).filter(|&end| end <= self.length());
        let beyond = || {
            Error::invalid(format_args!(
                "{length} bytes at offset {offset} reach beyond the region's {}",
                self.length()
            ))
        };
        end.map(|_| self.as_ptr().wrapping_add(offset)).ok_or_else(beyond)
    }

    fn locate_on_host(&self, offset: usize, length: usize) -> Result<*mut u8> {
        match self.exposed.key.class {
            class if class.is_host() => self.locate(offset, length),
            class => Err(Error::invalid(format_args!("the CPU cannot touch a region of {class} memory"))),
        }
    }

    /// Copies bytes out. Those that a peer is writing meanwhile may be old or new.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let from = self.locate_on_host(offset, into.len())?;
        // SAFETY: the range was checked, and the region is held.
        unsafe { copy_shared(from, into.as_mut_ptr(), into.len()) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies bytes in.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let to = self.locate_on_host(offset, from.len())?;
        fence(Ordering::Release);
        // SAFETY: the range was checked, and the region is held.
        unsafe { copy_shared(from.as_ptr(), to, from.len()) };
        Ok(())
    }

    /// Applies an atomic, atomically with peers', and returns the word's old value.
    pub fn atomic<W: Word>(&self, offset: usize, operation: AtomicOp<W>) -> Result<u64> {
        if self.exposed.key.atomic_adapters(size_of::<W>() as u8).is_some() {
            return Err(Error::invalid("this region's atomics go through its adapter; apply them by an endpoint"));
        }
        let word = self.locate_on_host(offset, size_of::<W>())?;
        // SAFETY: the word was checked, and the region is held.
        unsafe { operation.at(0).apply(word) }
            .ok_or_else(|| Error::invalid(format_args!("the word at offset {offset} is not aligned")))
    }

    /// A part of it, as the local buffer of an operation.
    pub fn slice(&self, range: Range<usize>) -> Result<RegionSlice> {
        if range.start > range.end {
            return Err(Error::invalid(format_args!("the range {range:?} ends before it starts")));
        }
        let span = Span { address: self.locate(range.start, range.len())?, length: range.len() };
        Ok(RegionSlice { exposed: self.exposed.clone(), span })
    }

    /// Makes its key useless. Accesses that had begun still finish, and later ones fail. A peer that stores through
    /// [its own pointer](RemoteRegion::mapped) can go on changing those pages, which harms nothing once the region is
    /// dropped. One that uses the key through an RDMA adapter may lose its endpoint. An adapter honours the key for as
    /// long as this side's own puts and gets on the region's [slices](Region::slice) last.
    pub fn revoke(&self) {
        self.context.0.regions.revoke(&self.exposed);
    }

    /// Whether no access that a worker serves, and no [slice](Region::slice), is using it. Once it is revoked, this also
    /// waits for the copies that peers on this host have begun.
    pub fn is_quiet(&self) -> bool {
        fence(Ordering::SeqCst);
        let is_copied = self.exposed.revoked.load(Ordering::SeqCst) && !self.exposed.end_grant();
        let is_quiet = Arc::strong_count(&self.exposed) == 1 && !is_copied;
        fence(Ordering::Acquire);
        is_quiet
    }

    /// Revokes a [registered](Context::register) region and returns its vector, or the region itself if it is not
    /// [quiet](Region::is_quiet) yet or has no vector.
    pub fn into_vec(self) -> Result<Vec<u8>, Region> {
        self.revoke();
        let buffer = self.is_quiet().then(|| self.exposed.buffer.lock().unwrap_or_else(PoisonError::into_inner).take());
        buffer.flatten().ok_or(self)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.revoke();
        self.context.0.regions.retire(&self.exposed);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Region").field("length", &self.length()).finish_non_exhaustive()
    }
}

/// A part of a [`Region`], to send from or receive into.
#[derive(Clone)]
pub struct RegionSlice {
    exposed: Arc<Exposed>,
    span: Span,
}

// SAFETY: it holds the region, and so its memory.
unsafe impl Buffer for RegionSlice {
    #[inline]
    fn describe(&mut self) -> Result<Data> {
        // SAFETY: as above.
        Ok(unsafe {
            match self.exposed.key.class.is_host() {
                true => Data::shared(self.span),
                false => Data::host(self.span.address, self.span.length).of_unknown_class(),
            }
        })
    }

    fn region(&self) -> u64 {
        self.exposed.key.id
    }

    fn outlast(self) -> Box<dyn Send> {
        Box::new(self)
    }
}

impl Source for RegionSlice {}
impl Sink for RegionSlice {}

impl fmt::Debug for RegionSlice {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("RegionSlice").field("length", &self.span.length).finish_non_exhaustive()
    }
}

/// A peer's region, from [`Context::open_remote`]. Use it with an endpoint to any worker of the context that owns it.
#[derive(Clone)]
pub struct RemoteRegion(pub(super) Arc<Remote>);

impl RemoteRegion {
    /// Its length.
    pub fn length(&self) -> u64 {
        self.0.key.length
    }

    /// Its first byte in this process, if it is mapped. Then a put is a store, and an atomic one instruction.
    ///
    /// The mapping is read-only if the key allows neither writes nor atomics.
    pub fn mapped(&self) -> Option<*mut u8> {
        self.0.mapping.as_ref().map(|mapping| mapping.span().address)
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("RemoteRegion").field("length", &self.length()).field("mapped", &self.mapped()).finish()
    }
}
