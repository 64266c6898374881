//! A vendor's runtime in this process, from absent to running.

use std::fmt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use laneway_plugin_api::{Class, Code, Error, Level, Result, log};

use crate::api::{Api, RELAXED_CAPTURE};
use crate::gpu::Gpus;
use crate::idle::Failures;
use crate::library::Watch;
use crate::memory::Aliases;
use crate::pointer::Described;
use crate::{Context, Library, Profile, Vendor};

/// All that the process knows of one vendor's runtime.
pub struct Runtime {
    profile: Profile,
    memory: Class,
    vendor: &'static dyn Vendor,
    watch: Watch,
    /// Known once the library is loaded.
    api: OnceLock<Result<Api>>,
    is_running: AtomicBool,
    pub(crate) gpus: Gpus,
    pub(crate) described: Described,
    pub(crate) aliases: Aliases,
    pub(crate) failures: Failures,
}

impl Runtime {
    /// For a vendor's static.
    pub const fn new(profile: Profile, vendor: &'static dyn Vendor) -> Runtime {
        Runtime {
            memory: Class::named(profile.kind).on(Class::ANY_DEVICE),
            profile,
            vendor,
            watch: Watch::new(),
            api: OnceLock::new(),
            is_running: AtomicBool::new(false),
            gpus: Gpus::new(),
            described: Described::new(),
            aliases: Aliases::new(),
            failures: Failures::new(),
        }
    }
}

/// A vendor's runtime, which the program may have yet to load.
#[derive(Clone, Copy)]
pub struct Driver(pub(crate) &'static Runtime);

impl fmt::Debug for Driver {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.profile().kind)
    }
}

impl Driver {
    /// A vendor's, whether or not the host has it.
    pub fn of<V: Vendor>() -> Driver {
        Driver(V::runtime())
    }

    /// The same, unless the program can have no such GPU. It loads nothing.
    pub fn discover<V: Vendor>() -> Result<Driver> {
        let driver = Driver::of::<V>();
        let Profile { libraries, device_file, .. } = driver.profile();
        if let Some(library) = Library::loaded(libraries) {
            driver.bind(library)?;
        } else if !Library::is_installed(libraries) && !device_file.is_some_and(|file| Path::new(file).exists()) {
            return Err(driver.no_library());
        }
        Ok(driver)
    }

    /// Loads the library, for a program that asks for a GPU and has not.
    pub(crate) fn load(self) -> Result<()> {
        // SAFETY: loading a vendor's library does not initialise it.
        self.bind(unsafe { Library::load(self.profile().libraries) }.ok_or_else(|| self.no_library())?)
    }

    fn no_library(self) -> Error {
        let names: Vec<_> = self.profile().libraries.iter().map(|name| name.to_string_lossy()).collect();
        Code::Unsupported.because(format!("it has no device here: {} cannot be loaded", names.join(" or ")))
    }

    fn bind(self, library: Library) -> Result<()> {
        // SAFETY: the library has one of the vendor's names.
        let find = || unsafe { self.0.vendor.bind(library).and_then(|()| Api::find(library, &self.profile().symbols)) };
        self.0.api.get_or_init(find).as_ref().map(drop).map_err(Clone::clone)
    }

    /// Whether the runtime is loaded and initialised. Until it is, nothing of its library may be called unasked.
    #[inline]
    pub(crate) fn is_running(self) -> bool {
        self.0.is_running.load(Acquire) || self.has_started()
    }

    /// Binds a library that the program has just loaded, and says whether that is of use.
    #[cold]
    fn adopt(self, library: Library) -> bool {
        let warn = |cause: &_| log(Level::WARN, &format!("{self:?} memory is not recognised: {cause}"));
        self.bind(library).inspect_err(warn).is_ok()
    }

    #[inline]
    fn has_started(self) -> bool {
        let is_bound = match self.0.api.get() {
            Some(api) => api.is_ok(),
            None => self.0.watch.find(self.profile().libraries).is_some_and(|library| self.adopt(library)),
        };
        let is_running = is_bound && self.0.vendor.is_running();
        if is_running {
            self.0.is_running.store(true, Release);
        }
        is_running
    }

    /// The functions that all vendors have.
    #[inline]
    pub fn api(self) -> &'static Api {
        self.0.api.get().and_then(|api| api.as_ref().ok()).unwrap_or(&Api::ABSENT)
    }

    /// Those that they make in their own ways.
    #[inline]
    pub fn vendor(self) -> &'static dyn Vendor {
        self.0.vendor
    }

    /// The facts about it.
    pub fn profile(self) -> &'static Profile {
        &self.0.profile
    }

    /// Its memory on any GPU. The device of such a class is the GPU's ordinal in the process that holds the memory.
    pub fn memory(self) -> Class {
        self.0.memory
    }

    /// Makes calls that have nothing to do with a graph that the program may be capturing. By default, a capture on any
    /// thread makes queries, waits and allocations fail, and is itself spoilt by them.
    pub fn beside_captures<T>(self, work: impl FnOnce() -> T) -> T {
        let mut mode = RELAXED_CAPTURE;
        // SAFETY: the call swaps the thread's mode with the variable's, or fails and changes nothing.
        let mut exchange = || unsafe { self.api().exchange_capture_mode(&mut mode) }.is_ok();
        let is_relaxed = exchange();
        let outcome = work();
        if is_relaxed {
            exchange();
        }
        outcome
    }

    /// Runs `work` with `context` current, and then gives the thread back the context that it had, or none.
    ///
    /// # Safety
    /// The context must be live.
    pub unsafe fn within<T>(self, context: Context, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the caller vouches for the context.
        let earlier = unsafe { self.vendor().enter(context) }?;
        let outcome = self.beside_captures(work);
        // SAFETY: this undoes the call above.
        unsafe { self.vendor().leave(earlier) };
        outcome
    }
}
