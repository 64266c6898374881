//! Asks the kernel's routing tables where a packet would go, as `ip route get` does. Nothing is sent to a network.

use std::net::IpAddr;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::Descriptor;

/// The sizes of `struct nlmsghdr`, `struct rtmsg` and `struct rtattr`.
const MESSAGE_HEADER: usize = 16;
const ROUTE_HEADER: usize = 12;
const ATTRIBUTE_HEADER: usize = 4;
/// Where `struct rtmsg` keeps the route's type.
const ROUTE_TYPE: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The destination is an address of this namespace.
    Local,
    /// It leaves by the interface with this index, from `source` unless the socket is bound.
    Out { interface: u32, source: Option<IpAddr> },
    /// There is none, or one that discards.
    Missing,
    /// The kernel would not say.
    Unknown,
}

pub struct Routes(Option<Descriptor>);

impl Routes {
    pub fn open() -> Routes {
        let open = || net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None);
        Routes(Descriptor::new(open).ok())
    }

    pub fn find(&self, to: IpAddr, from: Option<IpAddr>) -> Route {
        let ask = |socket: &Descriptor| {
            let mut answer = [0; 1024];
            // The kernel has queued its answer by the time that the send returns.
            net::send(socket, &question(to, from), SendFlags::DONTWAIT).ok()?;
            let (length, _) = net::recv(socket, &mut answer, RecvFlags::DONTWAIT).ok()?;
            understand(answer.get(..length)?)
        };
        self.0.as_ref().and_then(ask).unwrap_or(Route::Unknown)
    }
}

fn question(to: IpAddr, from: Option<IpAddr>) -> Vec<u8> {
    let (family, bits) = if to.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let mut body = vec![family as u8, bits, from.map_or(0, |_| bits)];
    body.resize(ROUTE_HEADER, 0);
    for (kind, ip) in [(libc::RTA_DST, Some(to)), (libc::RTA_SRC, from)] {
        let octets = match ip {
            Some(IpAddr::V4(ip)) => ip.octets().to_vec(),
            Some(IpAddr::V6(ip)) => ip.octets().to_vec(),
            None => continue,
        };
        body.extend(((ATTRIBUTE_HEADER + octets.len()) as u16).to_ne_bytes());
        body.extend(kind.to_ne_bytes());
        body.extend(octets);
    }
    let mut message = ((MESSAGE_HEADER + body.len()) as u32).to_ne_bytes().to_vec();
    message.extend(libc::RTM_GETROUTE.to_ne_bytes());
    message.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    message.resize(MESSAGE_HEADER, 0);
    message.extend(body);
    message
}

fn understand(answer: &[u8]) -> Option<Route> {
    let (&[_, _, _, _, low, high, ..], body) = answer.split_first_chunk::<MESSAGE_HEADER>()?;
    if u16::from_ne_bytes([low, high]) != libc::RTM_NEWROUTE {
        let error = i32::from_ne_bytes(*body.first_chunk()?).wrapping_neg();
        // The last two are how "prohibit" and "blackhole" routes answer.
        let refusals = [Errno::NETUNREACH, Errno::HOSTUNREACH, Errno::ACCESS, Errno::INVAL];
        return refusals.iter().any(|refusal| refusal.raw_os_error() == error).then_some(Route::Missing);
    }
    let (route, mut attributes) = body.split_first_chunk::<ROUTE_HEADER>()?;
    if route[ROUTE_TYPE] == libc::RTN_LOCAL {
        return Some(Route::Local);
    }
    let (mut interface, mut source) = (None, None);
    while let Some(&[a, b, c, d]) = attributes.first_chunk() {
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(ATTRIBUTE_HEADER..length)?;
        match u16::from_ne_bytes([c, d]) {
            libc::RTA_OIF => interface = value.try_into().ok().map(u32::from_ne_bytes),
            libc::RTA_PREFSRC => {
                source =
                    <[u8; 4]>::try_from(value).map(IpAddr::from).or(<[u8; 16]>::try_from(value).map(IpAddr::from)).ok();
            }
            _ => {}
        }
        attributes = attributes.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Some(Route::Out { interface: interface?, source })
}
