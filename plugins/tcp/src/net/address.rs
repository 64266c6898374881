//! A port's address: a version, its namespace, a count, and for each of its sockets an IP version, address and port.

use std::net::{IpAddr, SocketAddr};

use laneway_local::system::{boot, network_namespace};
use laneway_plugin_api::{Code, Result};

const VERSION: u8 = 1;

/// Names one network namespace of one boot of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    /// Zero if unknown.
    pub boot: u64,
    pub inode: u32,
}

impl Namespace {
    /// The calling thread's.
    pub fn current() -> Namespace {
        let inode = network_namespace() as u32;
        Namespace { boot: if inode == 0 { 0 } else { boot() }, inode }
    }

    /// Whether the two are the same, if both are known.
    pub fn is(self, other: Namespace) -> Option<bool> {
        (self.boot != 0 && other.boot != 0).then_some(self == other)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub namespace: Namespace,
    /// Without zones, which mean nothing on another host.
    pub sockets: Vec<SocketAddr>,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        bytes.extend(self.namespace.boot.to_le_bytes());
        bytes.extend(self.namespace.inode.to_le_bytes());
        bytes.push(self.sockets.len() as u8);
        for socket in &self.sockets {
            match socket.ip() {
                IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
            }
            bytes.extend(socket.port().to_le_bytes());
        }
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Address> {
        let damaged = || Code::Invalid.because("the peer's tcp address is cut short or damaged; fetch it again");
        match take(&mut bytes).ok_or_else(damaged)? {
            [VERSION] => Address::decode_fields(bytes).ok_or_else(damaged),
            [theirs] => Err(Code::Invalid.because(format!(
                "the peer's tcp address has version {theirs} and this plugin reads version {VERSION}; \
                 run the same release on both sides"
            ))),
        }
    }

    fn decode_fields(mut bytes: &[u8]) -> Option<Address> {
        let rest = &mut bytes;
        let namespace = Namespace { boot: u64::from_le_bytes(take(rest)?), inode: u32::from_le_bytes(take(rest)?) };
        let [count] = take(rest)?;
        let socket = |_| {
            let ip = match take(rest)? {
                [4] => IpAddr::from(take::<4>(rest)?),
                [6] => IpAddr::from(take::<16>(rest)?),
                _ => return None,
            };
            Some(SocketAddr::new(ip, u16::from_le_bytes(take(rest)?)))
        };
        let sockets = (0..count).map(socket).collect::<Option<_>>()?;
        (count > 0 && bytes.is_empty()).then_some(Address { namespace, sockets })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}
