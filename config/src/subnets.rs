//! Subnets, each of which stands for the interfaces that have an address in it.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

/// A subnet such as `10.0.0.0/8` or `fd00::/8`, or one address.
pub(crate) fn parse(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

/// Whether this looks like a subnet, as `10/8` and `10.0.0.0/33` do, but is none.
pub(crate) fn is_mistyped(text: &str) -> bool {
    let is_address = |start: &str| start.chars().all(|letter| letter.is_ascii_hexdigit() || ".:*[]".contains(letter));
    text.split_once('/').is_some_and(|(start, _)| is_address(start)) && parse(text).is_none()
}

/// Each address in this thread's network namespace, with the name of its interface.
pub(crate) fn addresses() -> io::Result<Vec<(IpAddr, String)>> {
    // A further IPv4 address may be labelled like `eth0:1`.
    let name = |label: &str| label.split(':').next().unwrap_or(label).into();
    Ok(if_addrs::get_if_addrs()?.iter().map(|found| (found.ip(), name(&found.name))).collect())
}
