//! Socket addresses, between C's form and Rust's.

use std::net::SocketAddr;

use libc::sockaddr_storage;
use rustix::net::SocketAddrAny;

use crate::abi::{Place, SocketAddress};
use crate::status::{Result, given, invalid};

pub fn read(address: Option<SocketAddress>) -> Result<SocketAddr> {
    let SocketAddress { addr, addrlen } = given(address.filter(|it| !it.addr.is_null()), "socket address")?;
    let is_plausible = (size_of::<libc::sockaddr_in>()..=size_of::<sockaddr_storage>()).contains(&(addrlen as usize));
    // SAFETY: the client's address has the length that it states, which is within what `read` allows.
    let any = is_plausible.then(|| unsafe { SocketAddrAny::read(addr.cast(), addrlen) });
    let is_whole = |any: &SocketAddrAny| {
        any.address_family() != rustix::net::AddressFamily::INET6 || addrlen as usize >= size_of::<libc::sockaddr_in6>()
    };
    any.filter(is_whole)
        .and_then(|any| any.try_into().ok())
        .ok_or_else(|| invalid("a socket address is neither IPv4 nor IPv6"))
}

pub fn write(address: SocketAddr, place: Place<sockaddr_storage>) {
    let any = SocketAddrAny::from(address);
    // SAFETY: zeros are a valid storage, which has room for any address.
    place.set(unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        (&raw mut storage).cast::<u8>().copy_from_nonoverlapping(any.as_ptr().cast(), any.addr_len() as usize);
        storage
    });
}
