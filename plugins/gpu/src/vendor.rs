//! What differs between vendors.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use laneway_plugin_api::{Piece, Result};

use crate::api::Object;
use crate::{Allocation, Gpu, Library, Module, Reply, Runtime, Symbols};

/// What a thread makes current in order to use a GPU. Only its vendor knows what the number means.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context(pub usize);

/// The facts about a vendor's runtime.
pub struct Profile {
    /// Its kind of memory, with which its plugins' names start.
    pub kind: &'static str,
    /// The names of its library, best first.
    pub libraries: &'static [&'static CStr],
    /// A file that shows that the host has such a GPU, where programs bring the library with them.
    pub device_file: Option<&'static str>,
    /// Its names for the [functions that vendors have in common](crate::api::Api).
    pub symbols: Symbols,
    /// A stream copies and stores values while the GPU has no room for a kernel.
    pub works_when_full: bool,
    /// Loading a module waits for the kernels that are running.
    pub loading_waits: bool,
    /// The priority of a stream that only waits for the program's work. Lower numbers go first.
    pub waiting_priority: i32,
}

/// The calls that a vendor makes in a way of its own.
///
/// Only [`Vendor::is_running`] and [`Vendor::open`] come before the runtime is initialised.
pub trait Vendor: Sync {
    /// The process's one record of it.
    fn runtime() -> &'static Runtime
    where
        Self: Sized;

    /// Finds the functions that only it has, and calls none.
    ///
    /// # Safety
    /// The library is this vendor's.
    unsafe fn bind(&self, library: Library) -> Result<()>;

    /// Whether the runtime has been initialised. Asking must not initialise it.
    fn is_running(&self) -> bool;

    /// Initialises the runtime, and gives the context that programs use on a GPU. That stays live for good.
    fn open(&self, ordinal: u32) -> Result<Context>;

    /// This thread's context, if it has one.
    fn current(&self) -> Result<Option<Context>>;

    /// Makes a context current, and gives what [`Vendor::leave`] needs.
    ///
    /// # Safety
    /// The context is live.
    unsafe fn enter(&self, context: Context) -> Result<Context>;

    /// Undoes the thread's last [`Vendor::enter`].
    ///
    /// # Safety
    /// `earlier` is what that gave.
    unsafe fn leave(&self, earlier: Context);

    /// A number for the current context, which changes when that loses its modules.
    fn context_id(&self) -> Result<u64>;

    /// The context of a stream.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn context_of(&self, stream: Object) -> Result<Context>;

    /// The device memory that holds `address`.
    fn describe(&self, address: u64) -> Option<Allocation>;

    /// Starts a copy between any two kinds of memory.
    ///
    /// # Safety
    /// The stream is live, its context is current, and the memory stays valid until the copy ends.
    unsafe fn copy(&self, piece: Piece, stream: Object) -> Result<()>;

    /// Makes an image of a module for a GPU, whose context is current. It waits for no kernel.
    fn compile(&self, module: Module, gpu: &Gpu) -> Result<Vec<u8>>;

    /// A dma-buf of a live allocation's pages, and its offset in that. Its GPU's context is current.
    fn dmabuf(&self, allocation: &Allocation) -> Result<(OwnedFd, u64)>;

    /// Gives the current context access to another GPU's plain memory.
    fn enable_access(&self, other: &Gpu) -> Reply;

    /// Whether it is known that only PCIe joins the GPUs with these ordinals.
    fn is_pcie_only(&self, ordinals: [u32; 2]) -> bool;

    /// Makes the program's plain copies end within their calls from now on, in the contexts that are idle.
    ///
    /// A vendor that cannot leaves this and the next three as they are, and its programs wait for their own copies.
    fn make_copies_synchronous(&self) {}

    /// Waits for the plain copies of an allocation, which has been seen before unless it `may_be_new`.
    fn order(&self, _allocation: &Allocation, _may_be_new: bool) {}

    /// Waits for plain copies that may involve any allocation that has been seen. As a rule there are none.
    fn await_plain_copies(&self) {}

    /// Whether plain copies that [`Vendor::order`] waits for may outlast their calls, from now on too.
    fn may_copy_late(&self, _allocation: &Allocation) -> bool {
        false
    }
}
