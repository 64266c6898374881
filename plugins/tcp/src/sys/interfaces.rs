//! The network interfaces of this thread's namespace.

use std::ffi::CStr;
use std::net::IpAddr;
use std::{fs, io, ptr};

#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub is_loopback: bool,
    pub is_up: bool,
    pub has_carrier: bool,
    pub subnets: Vec<Subnet>,
}

/// One of an interface's addresses, with its mask.
#[derive(Clone, Copy, Debug)]
pub struct Subnet {
    pub ip: IpAddr,
    pub mask: IpAddr,
}

impl Subnet {
    pub fn contains(&self, other: IpAddr) -> bool {
        match (self.ip, self.mask, other) {
            (IpAddr::V4(ip), IpAddr::V4(mask), IpAddr::V4(other)) => ip & mask == other & mask,
            (IpAddr::V6(ip), IpAddr::V6(mask), IpAddr::V6(other)) => ip & mask == other & mask,
            _ => false,
        }
    }
}

impl Interface {
    /// The speed, if the driver tells it.
    pub fn megabits(&self) -> Option<u32> {
        let number =
            |file| fs::read_to_string(format!("/sys/class/net/{}/{file}", self.name)).ok()?.trim().parse().ok();
        // /sys shows the namespace of whoever mounted it, which may have another interface of this name.
        number("ifindex").filter(|&index| index == self.index).and_then(|_| number("speed")).filter(|&speed| speed > 0)
    }
}

pub fn interfaces() -> io::Result<Vec<Interface>> {
    let mut found = Vec::new();
    let mut list = ptr::null_mut();
    // SAFETY: the list, and all that it points to, is valid from `getifaddrs` until it is freed, after its last use.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Err(io::Error::last_os_error());
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            note(entry, &mut found);
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

/// Adds what one entry says to its interface.
///
/// # Safety
/// `entry` must belong to a live list from `getifaddrs`.
unsafe fn note(entry: &libc::ifaddrs, found: &mut Vec<Interface>) {
    // SAFETY: such an entry has a terminated name, and addresses that are null or whole.
    let (label, ip, mask) =
        unsafe { (CStr::from_ptr(entry.ifa_name), ip_at(entry.ifa_addr), ip_at(entry.ifa_netmask)) };
    let text = label.to_string_lossy();
    // A further IPv4 address may be labelled like `eth0:1`.
    let name = text.split(':').next().unwrap_or_default();
    let subnet = ip.zip(mask).map(|(ip, mask)| Subnet { ip, mask });
    if let Some(known) = found.iter_mut().rfind(|known| known.name == name) {
        return known.subnets.extend(subnet);
    }
    let has = |flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
    found.push(Interface {
        name: name.into(),
        // SAFETY: the label is terminated.
        index: unsafe { libc::if_nametoindex(label.as_ptr()) },
        is_loopback: has(libc::IFF_LOOPBACK),
        is_up: has(libc::IFF_UP),
        has_carrier: has(libc::IFF_LOWER_UP),
        subnets: subnet.into_iter().collect(),
    });
}

/// # Safety
/// `address` must be null, or a whole socket address of the family that it names.
unsafe fn ip_at(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the family says which structure the caller vouches for.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                Some(address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into()),
            _ => None,
        }
    }
}

/// The name of the interface with this index, for a message.
pub fn interface_name(index: u32) -> String {
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call requires.
    let found = !unsafe { libc::if_indextoname(index, name.as_mut_ptr().cast()) }.is_null();
    match CStr::from_bytes_until_nul(&name) {
        Ok(name) if found => name.to_string_lossy().into_owned(),
        _ => format!("interface {index}"),
    }
}
