//! Where a process listens, and the socket that this leads to.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use laneway_plugin_api::{Code, Result};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};

use super::Protocol;
use super::socket::FLAGS;
use crate::system::{boot, decode, encode, failed, network_namespace, random};

/// The room in a socket's address, less the name that goes into the directory.
pub const MAX_DIRECTORY: usize = 107 - "/laneway-0123456789abcdef".len();

/// Where a process listens. The boot and the namespace are zero if `/proc` does not tell them.
#[derive(Clone, Copy)]
pub struct Address {
    pub(super) protocol: &'static Protocol,
    boot: u64,
    /// The network namespace, to which abstract socket names are confined.
    namespace: u64,
    name: u64,
    /// Shows that a peer was given the address: anyone can list the socket's name, and users without a mapping in this
    /// user namespace all look alike.
    pub secret: u64,
}

impl Address {
    /// A fresh one in this thread's namespace.
    pub fn new(protocol: &'static Protocol) -> Result<Address> {
        Ok(Address { protocol, boot: boot(), namespace: network_namespace(), name: random()?, secret: random()? })
    }

    /// Its form for a peer, without the version.
    pub fn to_words(self) -> [u64; 4] {
        [self.boot, self.namespace, self.name, self.secret]
    }

    /// Reads that form.
    pub fn from_words(protocol: &'static Protocol, [boot, namespace, name, secret]: [u64; 4]) -> Address {
        Address { protocol, boot, namespace, name, secret }
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        [vec![self.protocol.version], encode(&self.to_words())].concat()
    }

    pub(super) fn parse(protocol: &'static Protocol, bytes: &[u8]) -> Result<Address> {
        let Protocol { name, version: ours, .. } = protocol;
        let damaged = || Code::Invalid.because(format!("the {name} address of {} bytes is damaged", bytes.len()));
        let (version, rest) = bytes.split_first().ok_or_else(damaged)?;
        if version != ours {
            let text = format!("the peer has {name} version {version} and this side {ours}; run one release on both");
            return Err(Code::Unreachable.because(text));
        }
        Ok(Address::from_words(protocol, decode(rest).ok_or_else(damaged)?))
    }

    fn file_name(&self) -> String {
        format!("laneway-{:016x}", self.name)
    }

    pub(super) fn path_in(&self, directory: &Path) -> PathBuf {
        directory.join(self.file_name())
    }

    /// The socket file by which this address reaches `peer`, or `None` for its abstract name. The two may know the
    /// directory by different paths.
    pub fn way_to(&self, peer: &Address, directory: Option<&Path>) -> Result<Option<PathBuf>> {
        let differ = |ours: u64, theirs: u64| ours != theirs && ours != 0 && theirs != 0;
        if differ(self.boot, peer.boot) {
            return Err(Code::Unreachable.because("the peer is on another host"));
        }
        let together = self.namespace == peer.namespace && self.namespace != 0;
        let path = directory.map(|directory| peer.path_in(directory)).filter(|path| !together && path.exists());
        if path.is_none() && differ(self.namespace, peer.namespace) {
            let advice = self.protocol.across_namespaces;
            return Err(Code::Unreachable.because(format!("the peer is in another network namespace; {advice}")));
        }
        Ok(path)
    }

    /// A new socket, and the name of the one at `path` or else of the abstract one.
    fn socket(&self, path: Option<&Path>) -> Result<(OwnedFd, SocketAddrUnix)> {
        let name = match path {
            Some(path) => SocketAddrUnix::new(path),
            None => SocketAddrUnix::new_abstract_name(self.file_name().as_bytes()),
        };
        let name = name.map_err(|errno| failed("name a Unix socket", errno))?;
        let socket = net::socket_with(AddressFamily::UNIX, self.protocol.kind, FLAGS, None);
        Ok((socket.map_err(|errno| failed("make a Unix socket", errno))?, name))
    }

    /// Listens at `path`, or else under the abstract name.
    pub fn listen(&self, path: Option<&Path>) -> Result<OwnedFd> {
        let (socket, name) = self.socket(path)?;
        match net::bind(&socket, &name).and_then(|()| net::listen(&socket, i32::MAX)) {
            Ok(()) => Ok(socket),
            Err(errno) => Err(failed(&format!("listen on {}", path.unwrap_or("a socket".as_ref()).display()), errno)),
        }
    }

    /// Connects to such a listener, or answers `None` while its backlog is full.
    pub fn connect(&self, path: Option<&Path>) -> Result<Option<OwnedFd>> {
        let (socket, name) = self.socket(path)?;
        match net::connect(&socket, &name) {
            Ok(()) => Ok(Some(socket)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(Errno::CONNREFUSED | Errno::NOENT) => {
                Err(Code::Unreachable.because("the peer has exited or closed its worker"))
            }
            Err(errno) => Err(Code::Unreachable.while_doing("connect to the peer's Unix socket", errno)),
        }
    }
}
