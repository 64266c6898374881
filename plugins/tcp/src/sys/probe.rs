//! Telling a listener whose backlog is full from an address that leads nowhere.
//!
//! The kernel drops connection requests in silence while a backlog is full, just as a firewall does. So each listener
//! has a twin on the same port, to which the kernel steers only probes: requests that offer one odd window size. The
//! twin answers a probe and ignores the handshake's last step, so its own backlog never fills and it needs no polling.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    BPF_W, c_int, sock_filter,
};
use rustix::io::Result;
use rustix::net::sockopt;

use super::Socket;

/// The kernel offers it as it is, being above its least window and below the segment size of any usual path.
const WINDOW: u32 = 1201;

/// Where a TCP header has the word with its flags and its window, and some of that word's bits.
const FLAGS_AND_WINDOW: u32 = 12;
const SYN: u32 = 0x2_0000;
const RST: u32 = 0x4_0000;
const WINDOW_BITS: u32 = 0xffff;

const IP_HEADER: u32 = libc::SKF_NET_OFF as u32;
/// Of the IP header's first byte, a bit that version 6 has and version 4 has not.
const IS_IPV6: u32 = 0x20;
const IPV6_HEADER_SIZE: u32 = 40;

/// Answers the place, among the sockets on a port, of the one that gets a segment: the listener's or its twin's.
const STEER: [sock_filter; 9] = [
    step(BPF_LDX | BPF_IMM, IPV6_HEADER_SIZE),
    step(BPF_LD | BPF_B | BPF_ABS, IP_HEADER),
    skip(BPF_JSET, IS_IPV6, 1, 0),
    // This loads the size of an IPv4 header.
    step(BPF_LDX | BPF_B | BPF_MSH, IP_HEADER),
    step(BPF_LD | BPF_W | BPF_IND, IP_HEADER + FLAGS_AND_WINDOW),
    step(BPF_ALU | BPF_AND, SYN | WINDOW_BITS),
    skip(BPF_JEQ, SYN | WINDOW, 1, 0),
    step(BPF_RET, 0),
    step(BPF_RET, 1),
];

/// Lets only a probe, and the reset that ends it, reach the twin.
const ADMIT: [sock_filter; 6] = [
    step(BPF_LD | BPF_W | BPF_ABS, FLAGS_AND_WINDOW),
    skip(BPF_JSET, RST, 3, 0),
    step(BPF_ALU | BPF_AND, SYN | WINDOW_BITS),
    skip(BPF_JEQ, SYN | WINDOW, 1, 0),
    step(BPF_RET, 0),
    step(BPF_RET, u32::MAX),
];

/// The kernel's `sock_fprog`. With its padding left unset, valgrind would report every program that opens a port.
#[repr(C)]
struct Program {
    length: u16,
    padding: [u8; size_of::<usize>() - 2],
    steps: *const sock_filter,
}

const fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

/// Skips so many steps if the test holds, and so many if it does not.
const fn skip(test: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { jt, jf, ..step(BPF_JMP | test, k) }
}

impl Socket {
    /// Makes this socket's connection request a probe.
    pub fn mark_as_probe(&self) {
        self.hint(libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, WINDOW as c_int);
    }

    /// Makes the twin of a listening socket, which answers probes until it is dropped. `is_own` is as it was there.
    pub fn answer_probes(&self, is_own: bool) -> Result<Socket> {
        let address = self.local_address()?;
        let twin = Socket::for_listening(address, is_own)?;
        twin.attach(libc::SO_ATTACH_FILTER, &ADMIT)?;
        // A socket asks for this only once it listens, so a second listener on the port still finds it in use.
        sockopt::set_socket_reuseport(self, true)?;
        sockopt::set_socket_reuseport(&twin, true)?;
        twin.listen_on(address)?;
        twin.attach(libc::SO_ATTACH_REUSEPORT_CBPF, &STEER)?;
        Ok(twin)
    }

    fn attach(&self, name: c_int, steps: &[sock_filter]) -> Result<()> {
        let program = Program { length: steps.len() as u16, padding: Default::default(), steps: steps.as_ptr() };
        // SAFETY: both options take a program, which the kernel copies.
        unsafe { self.set_option(libc::SOL_SOCKET, name, &program) }
    }
}
