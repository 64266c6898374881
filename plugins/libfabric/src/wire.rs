//! What peers send each other: messages, addresses and keys.

use laneway_local::system::{decode, encode};
use laneway_plugin_api::{Code, Head, Key, Result};

/// Leads an address, and changes with any format here.
const VERSION: u64 = 1;

/// The longest message. No provider needs a handshake for so many bytes.
pub const MAX_MESSAGE: usize = 16 << 10;
pub const MAX_FRAME: usize = MAX_MESSAGE - size_of::<Header>();
/// The longest name of an endpoint.
pub const MAX_NAME: usize = 192;

/// What a message is for. The first five are in the order in which a link sends those that it owes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Asks for a link. It goes to the endpoint's secret, its head has the port and the asker's link, and its data is
    /// the asker's address.
    Hello,
    /// Accepts a link. The head's first word is the acceptor's link.
    Welcome,
    /// Asks for a status, once all frames before it have arrived.
    Probe,
    /// The head's first word says how far the frames have arrived, and its second whether puts or gets are under way.
    Status,
    /// Ends or refuses a link, with the head of a last status.
    Reset,
    /// The endpoint whose address is the data has closed. It goes to the secret.
    Bye,
    Frame,
}

impl Kind {
    pub const ALL: [Kind; 7] =
        [Kind::Hello, Kind::Welcome, Kind::Probe, Kind::Status, Kind::Reset, Kind::Bye, Kind::Frame];
}

/// Leads every message. A position counts the [`cost`] of a link's frames, of which the low 32 bits are sent.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Header {
    /// The receiver's name for the link.
    pub to: u64,
    /// The position after the sender's earlier frames, with the kind in its low three bits.
    position_and_kind: u32,
    /// The position up to which the sender's worker has read.
    consumed: u32,
    pub head: Head,
}

/// How far a frame moves its link's position. The fixed part limits the number of frames in a window.
pub fn cost(length: usize) -> u64 {
    2048 + length.next_multiple_of(8) as u64
}

impl Header {
    pub fn new(kind: Kind, to: u64, position: u64, consumed: u64, head: Head) -> Header {
        Header { to, position_and_kind: position as u32 | kind as u32, consumed: consumed as u32, head }
    }

    pub fn kind(&self) -> Option<Kind> {
        Kind::ALL.get(self.position_and_kind as usize & 7).copied()
    }

    #[inline]
    pub fn is_frame_at(&self, position: u64) -> bool {
        self.position_and_kind == position as u32 | Kind::Frame as u32
    }

    /// How far its position is beyond `known`.
    pub fn lead(&self, known: u64) -> i32 {
        (self.position_and_kind & !7).wrapping_sub(known as u32) as i32
    }

    /// How far the sender has read beyond `known`.
    pub fn credit(&self, known: u64) -> u64 {
        (self.consumed.wrapping_sub(known as u32) as i32).max(0) as u64
    }
}

/// A port's address.
#[derive(Clone)]
pub struct Address {
    /// Alike where the providers and their forms of address are.
    pub provider: u64,
    /// For a device that does not leave its host, that host and its network namespace. Otherwise zero.
    pub host: u64,
    pub process: u64,
    /// Tells the endpoint from every other, and keeps strangers out.
    pub secret: u64,
    pub port: u64,
    /// The provider's name for the endpoint.
    pub name: Vec<u8>,
}

impl Address {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&encode(&[VERSION, self.provider, self.host, self.process, self.secret, self.port]), &self.name[..]].concat()
    }

    /// Reads the address of a port that this one might reach.
    pub fn parse_peer(&self, bytes: &[u8]) -> Result<Address> {
        let parts = bytes.split_at_checked(48).filter(|(_, name)| (1..=MAX_NAME).contains(&name.len()));
        match parts.and_then(|(words, name)| Some((decode::<6>(words)?, name.to_vec()))) {
            Some(([VERSION, provider, ..], _)) if provider != self.provider => {
                Err(Code::Unreachable.because("the peer's device has another provider, or another form of address"))
            }
            Some(([VERSION, _, host, ..], _)) if host != self.host => {
                Err(Code::Unreachable.because("one of the devices reaches only its own host"))
            }
            Some(([VERSION, provider, host, process, secret, port], name)) => {
                Ok(Address { provider, host, process, secret, port, name })
            }
            _ => Err(Code::Invalid.because("the address is damaged, or of another version of the libfabric plugin")),
        }
    }
}

/// What a key opens. Some providers end all traffic with a peer that they deny, so the initiator checks this first.
pub struct Window {
    pub start: u64,
    pub length: u64,
    /// The rights, as in [`Registration`](laneway_plugin_api::Registration).
    pub access: u64,
    /// What the provider calls the first byte: its address, or zero.
    pub base: u64,
    pub key: u64,
}

impl Window {
    pub fn to_key(&self) -> Key {
        Key::new(&encode(&[self.start, self.length, self.access, self.base, self.key])).unwrap_or(Key::EMPTY)
    }

    /// The provider's address and key for `length` bytes at `address`, if `key` opens them with this right.
    pub fn open(key: &Key, address: u64, length: u64, right: u32) -> Result<(u64, u64)> {
        let words = decode(key.as_bytes()).ok_or_else(|| Code::Invalid.because("the key is damaged"))?;
        let [start, size, access, base, key] = words;
        if access & u64::from(right) == 0 {
            return Err(Code::Denied.because("the key does not grant this kind of access"));
        }
        let offset = address.checked_sub(start).filter(|&offset| size.checked_sub(length) >= Some(offset));
        let place = offset.map(|offset| (base.wrapping_add(offset), key));
        place.ok_or_else(|| Code::Denied.because("the access goes beyond the memory that the key opens"))
    }
}
