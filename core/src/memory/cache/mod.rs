//! The process's registration cache.
//!
//! A registration is kept only if the cache will learn when it goes stale: from the device itself, which pages on
//! demand; from a buffer id; from Laneway's own freeing; or from the [`Watcher`].

mod entries;
mod watcher;

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use entries::{Entries, Invalidation, Lookup, Wanted};
use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{self as plugin, Class, DeviceFlags, Pointer, Registration, Span};
use rustix::process::{Pid, getpid};
use serde::{Deserialize, Serialize};
use watcher::Watcher;

use super::Engines;

/// Memory that is registered until this is dropped. Its holder keeps it for as long as any call uses it.
pub(crate) struct Registered {
    domain: Arc<Domain>,
    access: u32,
    range: Range<usize>,
    pub made: Registration,
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: the registration is live, and no call uses it any more.
        unsafe { self.domain.deregister(self.made.handle) }
    }
}

impl Registered {
    /// Registers memory for as long as the result lives, past the cache.
    ///
    /// # Safety
    /// The memory must be valid now, and whenever a call or a peer uses the registration.
    pub unsafe fn new(
        engines: &Engines,
        domain: &Arc<Domain>,
        span: Span,
        class: Class,
        access: u32,
    ) -> plugin::Result<Self> {
        let found = (!class.is_host()).then(|| engines.query(span.address, true)).flatten();
        let about = found.map_or(Pointer::of(class, span), |(_, about)| about);
        // SAFETY: the descriptor was asked for, and so belongs to this side.
        let _dmabuf = (about.dmabuf >= 0).then(|| unsafe { OwnedFd::from_raw_fd(about.dmabuf) });
        // SAFETY: the caller vouches for the memory.
        let made = unsafe { domain.register(span, &about, access) }?;
        Ok(Registered { made, domain: domain.clone(), access, range: addresses(span) })
    }

    pub fn covers(&self, span: Span) -> bool {
        self.range.start <= span.address.addr() && addresses(span).end <= self.range.end
    }

    /// Whether it is of this domain, and has one of the rights in `access` unless that is zero.
    pub fn serves(&self, domain: &Arc<Domain>, access: u32) -> bool {
        Arc::ptr_eq(&self.domain, domain) && (access == 0 || self.access & access != 0)
    }
}

fn addresses(span: Span) -> Range<usize> {
    span.address.addr()..span.address.addr() + span.length
}

/// What a context lets the cache keep. Its peers plan by this too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CacheLimits {
    pub is_on: bool,
    /// The kernel tells of changes to ordinary memory.
    pub can_watch: bool,
    /// The most bytes of host memory that stay locked, in all and for one buffer on one device.
    pub locked: u64,
    pub longest: u64,
}

/// What is to be registered, and what for.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub span: Span,
    /// The memory round it that the same transfer moves.
    pub whole: Span,
    pub class: Class,
    pub access: u32,
    /// A peer gets the key.
    pub is_shown: bool,
}

impl CacheLimits {
    /// Whether a registration may outlast its transfer. A key that a peer has seen must then give it no right to write, nor
    /// reach memory that is mapped later.
    pub fn may_keep(&self, flags: DeviceFlags, class: Class, is_shown: bool, is_written: bool) -> bool {
        self.is_on && !(is_shown && (is_written || (class.is_host() && flags.has(DeviceFlags::ON_DEMAND))))
    }
}

pub(crate) struct Cache {
    process: Pid,
    entries: Mutex<Entries>,
}

static CACHE: AtomicPtr<Cache> = AtomicPtr::new(std::ptr::null_mut());

impl Cache {
    /// A forked child starts afresh: it has neither its parent's registrations nor its watcher.
    fn lock() -> MutexGuard<'static, Entries> {
        let process = getpid();
        loop {
            let known = CACHE.load(Acquire);
            // SAFETY: a cache that has been published is never freed.
            if let Some(cache) = unsafe { known.as_ref() }.filter(|cache| cache.process == process) {
                return cache.entries.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::into_raw(Box::new(Cache { process, entries: Mutex::default() }));
            if CACHE.compare_exchange(known, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    /// Fails, with the reason, if the kernel will not tell of changes to ordinary memory.
    pub fn can_watch() -> std::io::Result<()> {
        Watcher::open().map(drop)
    }

    /// A registration that covers a span, from the cache if it has a sound one.
    ///
    /// # Safety
    /// The whole must stay valid as long as the result is held.
    pub unsafe fn register(
        (engines, limits): (&Engines, CacheLimits),
        (domain, flags): (&Arc<Domain>, DeviceFlags),
        Use { span, whole, class, access, is_shown }: Use,
    ) -> plugin::Result<Arc<Registered>> {
        // SAFETY: the caller vouches for the whole. What is registered round it is in the same pages or allocation, and a
        // kept registration is handed out again only while those are the same.
        let register = |span| unsafe { Registered::new(engines, domain, span, class, access) }.map(Arc::new);
        let page = rustix::param::page_size();
        let pages = |span| addresses(span).start / page * page..addresses(span).end.next_multiple_of(page);
        let kept = if !limits.may_keep(flags, class, is_shown, access & Registration::WRITE != 0) {
            None
        } else if !class.is_host() {
            let found = engines.query(span.address, false).filter(|(_, about)| about.buffer_id != 0);
            let found = found.filter(|(_, about)| addresses(span).end <= addresses(about.allocation).end);
            found.map(|(engine, about)| {
                (addresses(about.allocation), Invalidation::Buffer(engine.clone(), about.buffer_id))
            })
        } else if flags.has(DeviceFlags::ON_DEMAND) {
            Some((pages(whole), Invalidation::Paging))
        } else {
            (whole.length as u64 <= limits.longest).then(|| (pages(whole), Invalidation::Pages))
        };
        if let Some((range, invalidation)) = kept {
            let wanted = Wanted { domain, access, range, invalidation };
            let all = Span { address: span.address.with_addr(wanted.range.start), length: wanted.range.len() };
            // Pinning takes long, so the lock is not held for it.
            let lookup = Cache::lock().find(&wanted, limits.locked.try_into().unwrap_or(usize::MAX));
            match lookup {
                Lookup::Found(registered) => return Ok(registered),
                Lookup::Missing => match Cache::with_room(|| register(all)) {
                    Ok(registered) => {
                        Cache::lock().add(wanted, registered.clone());
                        return Ok(registered);
                    }
                    Err(_) => Cache::lock().note_refusal(&wanted),
                },
                Lookup::CannotKeep => {}
            }
        }
        Cache::with_room(|| register(span))
    }

    /// The cache may hold the very locked memory that is lacking.
    fn with_room<T>(register: impl Fn() -> plugin::Result<T>) -> plugin::Result<T> {
        let has_evicted = || Cache::lock().evict_unused();
        register().or_else(|cause| if has_evicted() { register() } else { Err(cause) })
    }

    /// Drops what has gone stale, since a registration keeps freed memory from the system.
    pub fn sweep() {
        Cache::lock().sweep();
    }

    /// Notes host memory that Laneway has allocated, and will [disown](Cache::disown) before it frees it.
    pub fn own(span: Span) {
        Cache::lock().own(addresses(span));
    }

    pub fn disown(span: Span) {
        Cache::lock().disown(span.address.addr());
    }

    /// Drops all that involves a domain whose context has ended.
    pub fn forget(domain: &Arc<Domain>) {
        Cache::lock().forget(domain);
    }
}
