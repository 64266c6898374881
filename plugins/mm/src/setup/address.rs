//! A port's address, and the socket that it leads to.

use std::path::{Path, PathBuf};

use laneway_local::system::{boot, decode, encode, failed, random};
use laneway_plugin_api::{Code, Result};
use rustix::net::SocketAddrUnix;

use super::VERSION;

/// The room in a socket's address, less the name that goes into the directory.
const MAX_DIRECTORY: usize = 107 - "/laneway-0123456789abcdef".len();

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

/// Where a port listens. The boot and the namespace are zero if `/proc` does not tell them.
#[derive(Clone, Copy)]
pub struct Address {
    boot: u64,
    /// The network namespace, to which abstract socket names are confined.
    namespace: u64,
    name: u64,
    /// Shows that a peer was given the address: anyone can list the socket's name, and users without a mapping in this
    /// user namespace all look alike.
    pub secret: u64,
}

impl Address {
    pub fn new() -> Result<Address> {
        let namespace = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |about| about.st_ino);
        Ok(Address { boot: boot(), namespace, name: random()?, secret: random()? })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [vec![VERSION as u8], encode(&[self.boot, self.namespace, self.name, self.secret])].concat()
    }

    pub fn parse(bytes: &[u8]) -> Result<Address> {
        let damaged = || Code::Invalid.because(format!("the mm address of {} bytes is damaged", bytes.len()));
        let (&version, rest) = bytes.split_first().ok_or_else(damaged)?;
        if u64::from(version) != VERSION {
            let text = format!("the peer has mm version {version} and this side {VERSION}; run one release on both");
            return Err(Code::Unreachable.because(text));
        }
        let [boot, namespace, name, secret] = decode(rest).ok_or_else(damaged)?;
        Ok(Address { boot, namespace, name, secret })
    }

    fn file_name(&self) -> String {
        format!("laneway-{:016x}", self.name)
    }

    pub fn path_in(&self, directory: &Path) -> PathBuf {
        directory.join(self.file_name())
    }

    /// The socket at `path`, or else the abstract one.
    pub fn socket(&self, path: Option<&Path>) -> Result<SocketAddrUnix> {
        path.map_or_else(|| SocketAddrUnix::new_abstract_name(self.file_name().as_bytes()), SocketAddrUnix::new)
            .map_err(|errno| failed("name a Unix socket", errno))
    }

    /// The socket by which a port at this address reaches `peer`. The two may know the directory by different paths.
    pub fn way_to(&self, peer: &Address, directory: Option<&Path>) -> Result<SocketAddrUnix> {
        let differ = |ours: u64, theirs: u64| ours != theirs && ours != 0 && theirs != 0;
        if differ(self.boot, peer.boot) {
            return Err(Code::Unreachable.because("the peer is on another host"));
        }
        let together = self.namespace == peer.namespace && self.namespace != 0;
        let path = directory.map(|directory| peer.path_in(directory)).filter(|path| !together && path.exists());
        if path.is_none() && differ(self.namespace, peer.namespace) {
            return Err(Code::Unreachable.because(
                "the peer is in another network namespace; on both sides, set LANEWAY_MM_DIRECTORY to a directory \
                 that they share",
            ));
        }
        peer.socket(path.as_deref())
    }
}
