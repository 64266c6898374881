//! Laneway moves bytes between processes, hosts and devices for the runtime that embeds it.
//!
//! Make a [`Context`] with [`open`], a [`Worker`] for each thread, and an [`Endpoint`] for each peer. Every operation
//! returns a [`Request`], which holds its buffer until it ends.
//!
//! ```
//! # fn main() -> laneway::Result<()> {
//! let worker = laneway::open()?.worker()?;
//! let myself = worker.connect(&worker.address())?;
//! myself.send(7, "hello").wait()?;
//! let received = worker.receive(7, vec![0; 64]).wait()?;
//! assert_eq!(&received.buffer[..received.length], b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! Every item on these pages is kept by every later release. The manual is in the repository's `docs` folder.

pub use laneway_config::{Error as SettingsError, SettingInfo, Settings};
pub use laneway_core::*;
use laneway_plugin_api::abi::Entry;
pub use laneway_plugin_api::{Capability, Class, Operation};

/// The plugins that are linked in. A library of the same name on the plugin path takes the place of each.
#[doc(hidden)]
pub const BUNDLED: [Entry; 14] = [
    laneway_self::entry,
    laneway_mm::entry,
    laneway_tcp::entry,
    laneway_rc_verbs::entry,
    laneway_rc_mlx5::entry,
    laneway_dc_mlx5::entry,
    laneway_ud_verbs::entry,
    laneway_ud_mlx5::entry,
    laneway_libfabric::entry,
    laneway_cuda_copy::entry,
    laneway_cuda_ipc::entry,
    laneway_gdr_copy::entry,
    laneway_rocm_copy::entry,
    laneway_rocm_ipc::entry,
];

/// Opens a context with the settings from the config files and the environment.
pub fn open() -> Result<Context> {
    open_with(Settings::load()?)
}

/// Opens a context with these settings.
pub fn open_with(settings: Settings) -> Result<Context> {
    // SAFETY: these plugins are built with this very ABI.
    unsafe { Context::with_plugins(settings, &BUNDLED) }
}

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/gpu.md")]
#[doc = include_str!("../README.md")]
struct Manual;
