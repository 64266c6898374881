//! Laneway's settings, read from files and the environment.
//!
//! This crate is a part of `laneway`, and promises only what that re-exports. The hidden methods of [`Settings`] give
//! Laneway's other crates the typed values:
//!
//! ```
//! let mut settings = laneway_config::Settings::default();
//! settings.set("transports", "^tcp")?.set("rendezvous_threshold", "16k")?;
//! assert!(settings.transports().allows("mm"));
//! assert_eq!(settings.rendezvous_threshold(), Some(16384));
//! # Ok::<(), laneway_config::Error>(())
//! ```
//!
//! The core's settings are checked as they are read. A plugin's are kept as typed, with where they came from, until
//! the plugin has declared them to `Settings::plugin_values`.

#![forbid(unsafe_code)]

mod assignment;
mod costs;
mod declared;
mod error;
mod file;
pub mod forms;
mod groups;
mod info;
mod load;
mod names;
mod plugins;
mod route;
mod settings;
mod spelling;
mod subnets;
mod syntax;
pub mod ucx;
mod unknown;
mod values;

pub use costs::Cost;
pub use error::Error;
pub use info::SettingInfo;
pub use names::NameList;
pub use route::ForcedRoute;
pub use settings::Settings;
