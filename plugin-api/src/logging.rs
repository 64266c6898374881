//! The one service that a host gives its plugins. A library's own copy of `tracing` would have no subscriber.

use std::sync::OnceLock;

use crate::Level;
use crate::abi::{Bytes, Host};

static HOST: OnceLock<Host> = OnceLock::new();

pub(crate) fn attach(host: Host) {
    HOST.get_or_init(|| host);
}

/// Logs a line through the host. Say each thing once: the host does not thin out a flood.
pub fn log(level: Level, text: &str) {
    if let Some(host) = HOST.get() {
        // SAFETY: the host lives as long as the process, and reads the text only during the call.
        unsafe { (host.log)(level, Bytes::new(text.as_bytes())) }
    }
}
