//! Which of a peer's addresses are worth trying from one interface.

use std::net::{IpAddr, SocketAddr};

use laneway_plugin_api::{Code, Result};

use super::{Address, Path, Scope, Site};
use crate::sys::{Route, Routes, Subnet, interface_name};

/// The ways from `site` to `peer`, best first; or why each of the peer's addresses is of no use.
pub fn paths(site: &Site, peer: &Address) -> Result<Vec<Path>> {
    let is_neighbour = site.namespace.is(peer.namespace);
    let peer_is_loopback = peer.sockets.iter().all(|socket| socket.ip().is_loopback());
    if site.interface.is_loopback || peer_is_loopback || is_neighbour == Some(true) {
        if is_neighbour == Some(false) {
            let place = if site.namespace.boot == peer.namespace.boot {
                "in another network namespace"
            } else {
                "on another host"
            };
            return Err(Code::Unreachable.because(format!("the peer is {place}, which loopback does not reach")));
        }
        if is_neighbour.is_none() && !peer_is_loopback {
            return Err(Code::Unreachable.because("without /proc, loopback is tried only with the peer's loopback"));
        }
        // Within a namespace, the kernel delivers from any interface to any other.
        let path = |to: &SocketAddr| Path { to: site.socket_address(to.ip(), to.port()), from: None };
        return Ok(peer.sockets.iter().map(path).collect());
    }

    let routes = Routes::open();
    let (mut found, mut reasons) = (Vec::new(), Vec::new());
    for to in candidates(site, peer)? {
        match check(site, &routes, to.ip(), is_neighbour.is_some()) {
            Ok(from) => {
                let from = from.map(|ip| site.socket_address(ip, 0));
                found.push(Path { to: site.socket_address(to.ip(), to.port()), from });
            }
            Err(reason) => reasons.push(reason),
        }
    }
    if found.is_empty() { Err(Code::Unreachable.because(reasons.join("; "))) } else { Ok(found) }
}

/// The peer's sockets whose scope this interface shares, those on its own subnets first.
fn candidates(site: &Site, peer: &Address) -> Result<Vec<SocketAddr>> {
    let shared = peer.sockets.iter().filter(|socket| own(site, socket.ip()).next().is_some());
    // No route says whether a link-local address is on this link, so those are a last resort.
    let (link_local, mut routed): (Vec<SocketAddr>, _) = shared.partition(|to| Scope::of(to.ip()) == Scope::LinkLocal);
    routed.sort_by_key(|to| !own(site, to.ip()).any(|subnet| subnet.contains(to.ip())));
    [routed, link_local].into_iter().find(|sockets| !sockets.is_empty()).ok_or_else(|| {
        let ours = list(site.interface.subnets.iter().map(|subnet| subnet.ip));
        let (name, theirs) = (&site.interface.name, list(peer.sockets.iter().map(SocketAddr::ip)));
        Code::Unreachable.because(format!("{name} ({ours}) has no IP version in common with the peer ({theirs})"))
    })
}

/// The address to bind, if any, to reach `to` from this interface; or why that will not work.
fn check(site: &Site, routes: &Routes, to: IpAddr, is_elsewhere: bool) -> std::result::Result<Option<IpAddr>, String> {
    let is_own = |ip| site.interface.subnets.iter().any(|subnet| subnet.ip == ip);
    let clash = || format!("the peer's address {to} is also one of this host's, so it leads back here");
    if Scope::of(to) == Scope::LinkLocal {
        return if is_own(to) && is_elsewhere { Err(clash()) } else { Ok(None) };
    }

    let on_subnet = own(site, to).find(|subnet| subnet.contains(to));
    let source = on_subnet.or_else(|| own(site, to).next()).map(|subnet| subnet.ip);
    let ours = site.interface.index;
    match (routes.find(to, source), routes.find(to, None)) {
        (_, Route::Local) if is_elsewhere => Err(clash()),
        (_, Route::Local | Route::Unknown) => Ok(None),
        // Rails on one subnet share a route, unless the operator routes by source. Binding honours either.
        (Route::Out { .. }, _) if on_subnet.is_some() => Ok(source),
        (_, Route::Out { interface, source }) if interface == ours || source.is_some_and(is_own) => Ok(None),
        (Route::Out { interface, .. }, _) if interface == ours => Ok(source),
        (_, Route::Out { interface, .. }) => {
            Err(format!("the route to {to} leaves by {}, not {}", interface_name(interface), site.interface.name))
        }
        (_, Route::Missing) => Err(format!("there is no route to {to} by {}", site.interface.name)),
    }
}

/// The interface's addresses that can talk to `to`.
fn own(site: &Site, to: IpAddr) -> impl Iterator<Item = &Subnet> {
    site.interface.subnets.iter().filter(move |subnet| Scope::of(subnet.ip) == Scope::of(to))
}

fn list(ips: impl Iterator<Item = IpAddr>) -> String {
    ips.map(|ip| ip.to_string()).collect::<Vec<_>>().join(", ")
}
