//! What mm's links differ in from other transports' on a host. Each starts from its segment and the connecting side's
//! doorbell, and frames wait in the segment until the peer has accepted it.

use std::path::Path;

use laneway_local::link::{MAX_DIRECTORY, Protocol};
use laneway_plugin_api::{Code, Result};
use rustix::net::SocketType;

pub const PROTOCOL: Protocol = Protocol {
    name: "mm",
    version: 2,
    kind: SocketType::STREAM,
    across_namespaces: "on both sides, set LANEWAY_MM_DIRECTORY to a directory that they share",
    note: |_| 0,
};

/// Checks the setting `directory`.
pub fn check_directory(directory: &Path) -> Result<()> {
    let problem = if !directory.is_absolute() {
        "is not an absolute path".into()
    } else if directory.as_os_str().len() > MAX_DIRECTORY {
        format!("is longer than the {MAX_DIRECTORY} bytes that a Unix socket's address leaves for it")
    } else if !directory.is_dir() {
        "does not exist, or is not a directory".into()
    } else {
        return Ok(());
    };
    Err(Code::Invalid.because(format!("mm's setting `directory`, {directory:?}, {problem}")))
}
