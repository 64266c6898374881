//! The process's registration cache.
//!
//! A registration is kept only if the cache will learn when it goes stale: from the device itself, which pages on
//! demand; from a buffer id; from Laneway's own freeing; or from the [`Watcher`].

mod entries;
mod watcher;

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use entries::{Entries, Proof};
use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{self as plugin, Class, DeviceFlags, Pointer, Registration, Span};
use rustix::process::{Pid, getpid};
use watcher::Watcher;

use super::Engines;

/// Memory that is registered until this is dropped. Its holder keeps it for as long as any call uses it.
pub(crate) struct Registered {
    domain: Arc<Domain>,
    access: u32,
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
        Ok(Registered { made: unsafe { domain.register(span, &about, access) }?, domain: domain.clone(), access })
    }

    /// Whether it is of this domain, and has one of the rights in `access` unless that is zero.
    pub fn serves(&self, domain: &Arc<Domain>, access: u32) -> bool {
        Arc::ptr_eq(&self.domain, domain) && (access == 0 || self.access & access != 0)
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

    /// The most bytes to keep registered, given the setting. The program needs locked memory too.
    pub fn limit(setting: u64) -> usize {
        let lockable = crate::limits::locked_memory().filter(|_| !rustix::process::geteuid().is_root());
        usize::try_from(setting.min(lockable.map_or(u64::MAX, |bytes| bytes / 2))).unwrap_or(usize::MAX)
    }

    /// Fails, with the reason, if the kernel will not tell of changes to ordinary memory.
    pub fn can_watch() -> std::io::Result<()> {
        Watcher::open().map(drop)
    }

    /// A registration that covers `span`, from the cache if it has a sound one.
    ///
    /// # Safety
    /// The memory must stay valid as long as the result is held.
    pub unsafe fn register(
        (engines, limit): (&Engines, usize),
        (domain, flags): (&Arc<Domain>, DeviceFlags),
        span: Span,
        class: Class,
        access: u32,
    ) -> plugin::Result<Arc<Registered>> {
        // SAFETY: the caller vouches for the span. What is registered round it is in the same pages or allocation, and a
        // kept registration is handed out again only while those are the same.
        let register = |span| unsafe { Registered::new(engines, domain, span, class, access) }.map(Arc::new);
        if limit == 0 {
            return register(span);
        }
        let (range, proof) = if class.is_host() {
            let page = rustix::param::page_size();
            let range = span.address.addr() / page * page..(span.address.addr() + span.length).next_multiple_of(page);
            (range, if flags.has(DeviceFlags::ON_DEMAND) { Proof::Paging } else { Proof::Pages })
        } else {
            let Some((engine, about)) = engines.query(span.address, false) else { return register(span) };
            let range = about.allocation.address.addr()..about.allocation.address.addr() + about.allocation.length;
            if about.buffer_id == 0 || range.end < span.address.addr() + span.length {
                return register(span);
            }
            (range, Proof::Buffer(engine.clone(), about.buffer_id))
        };
        let mut entries = Cache::lock();
        let whole = Span { address: span.address.with_addr(range.start), length: range.len() };
        let kept = entries.find_or_add((domain, access), range, proof, limit, || register(whole));
        // The cache may hold the very locked memory that is lacking.
        kept.unwrap_or_else(|| register(span)).or_else(|cause| if entries.shed() { register(span) } else { Err(cause) })
    }

    /// Drops what has gone stale, since a registration keeps freed memory from the system.
    pub fn sweep() {
        Cache::lock().sweep();
    }

    /// Notes host memory that Laneway has allocated, and will [disown](Cache::disown) before it frees it.
    pub fn own(span: Span) {
        Cache::lock().own(span.address.addr()..span.address.addr() + span.length);
    }

    pub fn disown(span: Span) {
        Cache::lock().disown(span.address.addr());
    }

    /// Drops all that involves a domain whose context has ended.
    pub fn forget(domain: &Arc<Domain>) {
        Cache::lock().forget(domain);
    }
}
