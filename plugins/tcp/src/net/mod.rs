//! Addresses: where a port is, and by which of them it reaches another.

mod address;
mod reach;

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

pub use address::{Address, Namespace};
use laneway_plugin_api::{Code, Result};
pub use reach::paths;

use crate::sys::Interface;

/// The most addresses of each [`Scope`] on which a port listens.
const PER_SCOPE: usize = 3;

/// A usable interface, and the namespace that it is in.
pub struct Site {
    /// Has only the addresses that ports use.
    pub interface: Interface,
    pub namespace: Namespace,
}

impl Site {
    /// Fails with the reason why the interface cannot be used.
    pub fn of(mut interface: Interface) -> std::result::Result<Site, &'static str> {
        if !interface.is_up {
            return Err("the interface is down");
        }
        if !interface.has_carrier {
            return Err("the interface has no carrier");
        }
        let all = std::mem::take(&mut interface.subnets);
        if interface.is_loopback {
            // Whoever can use one loopback address can use any.
            interface.subnets.extend(all.iter().find(|subnet| subnet.ip.is_loopback()));
        } else {
            for scope in [Scope::V4, Scope::V6, Scope::LinkLocal] {
                interface.subnets.extend(all.iter().filter(|subnet| Scope::of(subnet.ip) == scope).take(PER_SCOPE));
            }
        }
        if interface.subnets.is_empty() {
            return Err("the interface has no IP address");
        }
        Ok(Site { interface, namespace: Namespace::current() })
    }

    /// The socket address that means `ip` as seen from this interface.
    pub fn socket_address(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, port, 0, self.interface.index).into(),
            _ => SocketAddr::new(ip, port),
        }
    }
}

/// Addresses can talk only to others of their own scope.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    V4,
    V6,
    LinkLocal,
}

impl Scope {
    fn of(ip: IpAddr) -> Scope {
        match ip {
            IpAddr::V4(_) => Scope::V4,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Scope::LinkLocal,
            IpAddr::V6(_) => Scope::V6,
        }
    }
}

/// One way to connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub to: SocketAddr,
    /// The address to bind, unless the system is to choose. Its port may be zero for any.
    pub from: Option<SocketAddr>,
}

/// Turns an IPv4 address that a socket of both versions shows as IPv6 back into one.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

/// Refuses a link-local address that does not say which link.
pub fn require_zone(address: SocketAddr) -> Result<()> {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
            let (ip, port) = (v6.ip(), v6.port());
            let text = format!("{address} is link-local but has no zone; name the interface, as in [{ip}%eth0]:{port}");
            Err(Code::Invalid.because(text))
        }
        _ => Ok(()),
    }
}
