//! Regions: memory open to peers, its keys, and the checks on every access.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::BitOr;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{Class, Registration, Span};
use rustix::process::{Pid, getpid};
use serde::{Deserialize, Serialize};

use super::mapping::Rights;
use super::{Adapters, Cache, Data, Engines, Grant, List, RegionMapping, Registered};
use crate::wire::{Bytes, Seal};
use crate::{Error, Map, Result};

/// What peers may do to a region. Combine rights with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub(crate) u32);

impl Access {
    /// Nothing: the region only serves as a local buffer.
    pub const NONE: Access = Access(0);
    /// Get from it.
    pub const READ: Access = Access(Registration::READ);
    /// Put to it.
    pub const WRITE: Access = Access(Registration::WRITE);
    /// Apply atomics to it.
    pub const ATOMIC: Access = Access(Registration::ATOMIC);
    /// Those three.
    pub const ALL: Access = Access(Registration::READ | Registration::WRITE | Registration::ATOMIC);
    /// Apply atomics through one RDMA adapter, for which the owner need not poll. They are not atomic with the CPU's, so
    /// the owner applies its own by an endpoint to itself, and its worker does so for a peer that cannot reach the adapter.
    pub const ADAPTER_ATOMIC: Access = Access(Registration::ATOMIC | 1 << 8);
    /// The same for words of 8 bytes. The CPU does those of 4, for which an adapter may rewrite the 4 bytes beside them.
    #[doc(hidden)]
    pub const WIDE_ADAPTER_ATOMIC: Access = Access(Access::ADAPTER_ATOMIC.0 | 1 << 10);
    /// Not a right: the key is meant for peers on this host, so no adapter registers the region.
    pub const WITHIN_HOST: Access = Access(1 << 9);

    pub(crate) fn has(self, rights: Access) -> bool {
        self.0 & rights.0 == rights.0
    }
}

impl BitOr for Access {
    type Output = Access;

    fn bitor(self, other: Access) -> Access {
        Access(self.0 | other.0)
    }
}

/// Memory, and how to free it.
pub(crate) struct Backing {
    span: Span,
    owner: Owner,
    /// Present if peers can map it. A forked child shares the word, so only the process that made it may revoke it.
    rights: Option<(Rights, Pid)>,
}

enum Owner {
    Heap(Layout),
    /// With all that it allocated, and the registration that lets peers map that.
    Plugin(Arc<Domain>, Span, Option<u64>),
    User,
}

impl Backing {
    pub fn heap(length: usize) -> Result<Backing> {
        let too_much = || Error::failed(format_args!("cannot allocate {length} bytes"));
        let layout = Layout::from_size_align(length.max(1), 4096).map_err(|_| too_much())?;
        // SAFETY: the layout is not empty.
        let address = unsafe { alloc_zeroed(layout) };
        if address.is_null() {
            Err(too_much())
        } else {
            Ok(Backing { span: Span { address, length }, owner: Owner::Heap(layout), rights: None })
        }
    }

    pub fn allocate(domain: &Arc<Domain>, class: &Class, length: usize) -> Result<Backing> {
        let whole = domain.allocate(class, length).map_err(Error::failed)?;
        if class.is_host() {
            Cache::own(whole);
        }
        Ok(Backing { span: Span { length, ..whole }, owner: Owner::Plugin(domain.clone(), whole, None), rights: None })
    }

    /// Host memory that peers can map, with the key to do so.
    pub fn mappable(domain: &Arc<Domain>, length: usize, access: Access) -> Result<(Backing, Bytes)> {
        let too_much = || Error::failed(format_args!("cannot allocate {length} bytes"));
        let whole = Backing::allocate(domain, &Class::HOST, Rights::end_after(length).ok_or_else(too_much)?);
        let mut backing = whole?;
        let rights =
            Rights::after(length, backing.span).ok_or_else(|| Error::failed("the plugin's memory is not aligned"))?;
        // SAFETY: the backing holds the word.
        unsafe { rights.grant(access) };
        (backing.span.length, backing.rights) = (length, Some((rights, getpid())));
        let mut key = Bytes::new();
        if let Owner::Plugin(_, whole, registration) = &mut backing.owner {
            let about = laneway_plugin_api::Pointer::of(Class::HOST, *whole);
            // SAFETY: the memory is freed only after the registration has ended.
            let made = unsafe { domain.register(*whole, &about, access.0 & Access::ALL.0) }.map_err(Error::failed)?;
            (*registration, key) = (Some(made.handle), made.key.as_bytes().into());
        }
        Ok((backing, key))
    }

    /// # Safety
    /// The memory must outlive the result.
    pub unsafe fn borrowed(span: Span) -> Backing {
        Backing { span, owner: Owner::User, rights: None }
    }

    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: the memory came from this owner, and whatever used it held the backing alive.
        unsafe {
            match &self.owner {
                Owner::Heap(layout) => dealloc(self.span.address, *layout),
                Owner::Plugin(domain, whole, registration) => {
                    Cache::disown(*whole);
                    if let Some(registration) = *registration {
                        domain.deregister(registration);
                    }
                    domain.free(*whole);
                }
                Owner::User => {}
            }
        }
    }
}

/// What a peer needs to access a region.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Key {
    #[serde(with = "postcard::fixint::le")]
    pub id: u64,
    #[serde(with = "postcard::fixint::le")]
    pub secret: u64,
    pub length: u64,
    pub access: u32,
    pub class: Class,
    /// The base address modulo 8, so that an initiator can check a word's alignment.
    pub misalignment: u8,
    /// The plugin that can map the region, and its key.
    pub mappable: Option<(String, Bytes)>,
    /// The same for the one that copies to and from it with no help from its owner.
    pub granted: Option<(String, Bytes)>,
    pub adapters: Option<Arc<Adapters>>,
}

impl Key {
    pub const SEAL: Seal = Seal { what: "remote key", magic: *b"LWk", version: 2 };

    /// The initiator checks each access for a quick error, and the target again because it cannot trust that.
    #[inline]
    pub fn allows(&self, needed: Access, offset: u64, length: u64) -> bool {
        self.access & needed.0 != 0 && offset.checked_add(length).is_some_and(|end| end <= self.length)
    }

    /// The adapters, if one of them has to do every atomic of this width.
    #[inline]
    pub fn atomic_adapters(&self, width: u8) -> Option<&Arc<Adapters>> {
        let is_theirs = || width == 8 || !Access(self.access).has(Access::WIDE_ADAPTER_ATOMIC);
        self.adapters.as_ref().filter(|adapters| adapters.atomics.is_some() && is_theirs())
    }

    pub fn check(&self, needed: Access, offset: u64, length: u64) -> Result<()> {
        if self.allows(needed, offset, length) { Ok(()) } else { Err(self.denial(needed, offset, length)) }
    }

    pub fn check_all(&self, needed: Access, pieces: &[(u64, u64)]) -> Result<()> {
        // The sign bit is set if any piece may be out of bounds. With no branches, a long list takes a few microseconds.
        let add_bits = |all, &(offset, length): &(u64, u64)| {
            let end = offset.wrapping_add(length);
            all | offset | length | end | self.length.wrapping_sub(end)
        };
        if self.allows(needed, 0, 0) && pieces.iter().fold(0, add_bits) as i64 >= 0 {
            return Ok(());
        }
        pieces.iter().try_for_each(|&(offset, length)| self.check(needed, offset, length))
    }

    #[inline]
    pub fn check_word(&self, offset: u64, width: u8) -> Result<()> {
        self.check(Access::ATOMIC, offset, width.into())?;
        if !self.class.is_host() && self.atomic_adapters(width).is_none() {
            return Err(Error::Denied(format!("atomics need host memory, and the region is {}", self.class).into()));
        }
        if !offset.wrapping_add(self.misalignment.into()).is_multiple_of(width.into()) {
            return Err(Error::invalid(format_args!("the {width}-byte word at offset {offset} is not aligned")));
        }
        Ok(())
    }

    #[cold]
    fn denial(&self, needed: Access, offset: u64, length: u64) -> Error {
        let text = match needed {
            _ if self.access & needed.0 != 0 => {
                format!("{length} bytes at offset {offset} reach beyond the region's {}", self.length)
            }
            Access::READ => "the region's key does not allow reads".into(),
            Access::WRITE => "the region's key does not allow writes".into(),
            _ => "the region's key does not allow atomics".into(),
        };
        Error::Denied(text.into())
    }
}

/// A region at its owner. Each access under way holds it, so its memory outlives them all.
pub(crate) struct Exposed {
    pub key: Key,
    /// They end with revoking, and so before the memory is freed.
    pub registrations: Mutex<Vec<Arc<Registered>>>,
    pub grant: Option<Grant>,
    pub backing: Backing,
    /// The user's vector behind a borrowed backing.
    pub buffer: Mutex<Option<Vec<u8>>>,
    pub revoked: AtomicBool,
}

impl Exposed {
    /// Stops peers from starting copies of their own, and says whether those that they began have ended.
    pub fn end_grant(&self) -> bool {
        self.grant.as_ref().is_none_or(Grant::end)
    }

    /// A registration of all of it that has one of the rights in `access`, or any if that is zero.
    pub fn registration(&self, engines: &Engines, domain: &Arc<Domain>, access: u32) -> Option<Arc<Registered>> {
        let mut all = self.registrations.lock().unwrap_or_else(PoisonError::into_inner);
        if self.revoked.load(Ordering::SeqCst) {
            return None;
        }
        let least = if access & Registration::LOCAL_WRITE != 0 { Registration::LOCAL_WRITE } else { access };
        all.iter().find(|it| it.serves(domain, access)).cloned().or_else(|| {
            let (span, rights) = (self.backing.span(), if access == 0 { Registration::READ } else { least });
            // SAFETY: the memory is valid until the region is revoked, which ends its registrations' uses by peers.
            all.push(Arc::new(unsafe { Registered::new(engines, domain, span, self.key.class, rights) }.ok()?));
            all.last().cloned()
        })
    }
}

/// A context's regions, which any of its workers serves.
#[derive(Default)]
pub(crate) struct Regions {
    live: RwLock<Map<u64, Weak<Exposed>>>,
    /// Those that were dropped while a peer was copying them.
    lingering: Mutex<Vec<Arc<Exposed>>>,
}

impl Drop for Regions {
    fn drop(&mut self) {
        self.sweep();
        // A peer that is stopped in mid-copy may yet write to them.
        std::mem::forget(std::mem::take(&mut self.lingering));
    }
}

impl Regions {
    pub fn insert(&self, region: &Arc<Exposed>) {
        self.sweep();
        self.live.write().unwrap_or_else(PoisonError::into_inner).insert(region.key.id, Arc::downgrade(region));
    }

    pub fn get(&self, id: u64) -> Option<Arc<Exposed>> {
        self.live.read().unwrap_or_else(PoisonError::into_inner).get(&id)?.upgrade()
    }

    /// Keeps a revoked region, and any memory that it owns, for as long as peers are copying it.
    pub fn retire(&self, region: &Arc<Exposed>) {
        if !region.end_grant() {
            self.lingering.lock().unwrap_or_else(PoisonError::into_inner).push(region.clone());
        }
    }

    pub fn sweep(&self) {
        let mut lingering = self.lingering.lock().unwrap_or_else(PoisonError::into_inner);
        lingering.retain(|region| !region.end_grant());
        lingering.shrink_to_fit();
    }

    pub fn revoke(&self, region: &Exposed) {
        region.end_grant();
        region.revoked.store(true, Ordering::SeqCst);
        if let Some((rights, _)) = region.backing.rights.filter(|&(_, maker)| maker == getpid()) {
            // SAFETY: the region's backing holds the word.
            unsafe { rights.revoke() };
        }
        region.registrations.lock().unwrap_or_else(PoisonError::into_inner).clear();
        self.live.write().unwrap_or_else(PoisonError::into_inner).remove(&region.key.id);
    }

    /// Finds a live region. `last` is the worker's previous find, which spares it the shared lock.
    pub fn find(&self, id: u64, secret: u64, last: &mut Weak<Exposed>) -> Result<Arc<Exposed>> {
        let region = last.upgrade().filter(|region| region.key.id == id).or_else(|| {
            *last = self.live.read().unwrap_or_else(PoisonError::into_inner).get(&id)?.clone();
            last.upgrade()
        });
        // Either this sees the region revoked, or `Region::is_quiet` sees it held. On x86-64 the upgrade is such a fence.
        if !cfg!(target_arch = "x86_64") {
            fence(Ordering::SeqCst);
        }
        region
            .filter(|region| region.key.secret == secret && !region.revoked.load(Ordering::SeqCst))
            .ok_or_else(revoked)
    }
}

pub(crate) fn revoked() -> Error {
    Error::Denied("the key was revoked, or is not this peer's".into())
}

/// Checked pieces of a region or of a mapping, which this keeps valid.
pub(crate) struct Served {
    pub data: Data,
    pub class: Class,
    _list: Option<Box<List>>,
    _memory: Arc<dyn Send + Sync>,
}

impl Served {
    pub fn region(region: Arc<Exposed>, needed: Access, pieces: &[(u64, u64)]) -> Result<Served> {
        Served::new(&region.key, region.backing.span(), needed, pieces, region.clone())
    }

    pub fn mapping(mapping: &Arc<RegionMapping>, key: &Key, needed: Access, pieces: &[(u64, u64)]) -> Result<Served> {
        Served::new(key, mapping.span(), needed, pieces, mapping.clone())
    }

    fn new(
        key: &Key,
        memory: Span,
        needed: Access,
        pieces: &[(u64, u64)],
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Served> {
        key.check_all(needed, pieces)?;
        let span = |&(offset, length): &(u64, u64)| Span {
            address: memory.address.wrapping_add(offset as usize),
            length: length as usize,
        };
        let list = match pieces {
            [_] => None,
            _ => Some(Box::new(List::new(pieces.iter().map(span))?)),
        };
        // SAFETY: the pieces lie within the memory, and the result holds that and the boxed list.
        let data = unsafe { list.as_deref().map_or_else(|| Data::shared(span(&pieces[0])), |list| Data::list(list)) };
        Ok(Served { data, class: key.class, _list: list, _memory: owner })
    }
}
