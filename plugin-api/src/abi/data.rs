//! Plain data that crosses the ABI.

use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::{fmt, ptr, slice};

use abi_stable::StableAbi;

use super::{Capability, Class, Status};

/// A port's number for one of its links. It is free again at the poll after the one that reports the link down.
pub type LinkId = u32;
/// The host's name for a pending operation, unique within a port. The plugin only hands it back.
pub type Token = u64;

/// Borrowed bytes. Text is UTF-8 with no terminator.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Bytes {
    /// The first byte; may be null when there are none.
    pub data: *const u8,
    /// How many there are.
    pub length: usize,
}

impl Bytes {
    /// No bytes.
    pub const EMPTY: Bytes = Bytes { data: ptr::null(), length: 0 };

    /// Points at `bytes` without keeping them alive.
    #[inline]
    pub const fn new(bytes: &[u8]) -> Bytes {
        Bytes { data: bytes.as_ptr(), length: bytes.len() }
    }

    /// Views the bytes.
    ///
    /// # Safety
    /// They must stay valid and unchanged for `'a`.
    #[inline]
    pub unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: the pointer is not null, and the caller vouches for the rest.
        if self.data.is_null() { &[] } else { unsafe { slice::from_raw_parts(self.data, self.length) } }
    }

    /// Copies the bytes as text, replacing what is not UTF-8.
    ///
    /// # Safety
    /// They must be valid during the call.
    pub unsafe fn to_text(self) -> String {
        // SAFETY: the view ends with this call.
        String::from_utf8_lossy(unsafe { self.as_slice() }).into_owned()
    }
}

/// A borrowed array whose entries may be longer or shorter than this version's `T`.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Array<T> {
    /// The first entry; may be null when there are none.
    pub first: *const T,
    /// How many entries there are.
    pub count: usize,
    /// Bytes from one entry to the next.
    pub stride: usize,
}

impl<T: Copy> Array<T> {
    /// Points at `entries` without keeping them alive.
    #[inline]
    pub const fn new(entries: &[T]) -> Array<T> {
        Array { first: entries.as_ptr(), count: entries.len(), stride: size_of::<T>() }
    }

    /// Copies the entries, with zeros for fields that they lack.
    ///
    /// # Safety
    /// The entries must be valid during the call, and zero bytes must be valid anywhere in a `T`.
    pub unsafe fn to_vec(self) -> Vec<T> {
        let count = if self.first.is_null() { 0 } else { self.count };
        // SAFETY: each of the `count` entries has `stride` readable bytes, and zeros complete a `T`.
        (0..count).map(|at| unsafe { read_prefix(self.first.byte_add(at * self.stride), self.stride) }).collect()
    }
}

/// Reads a structure of which only `size` bytes may exist, with zeros for the rest.
///
/// # Safety
/// `from` must have `size` readable bytes, and zero bytes must be valid anywhere in a `T`.
pub(crate) unsafe fn read_prefix<T>(from: *const T, size: usize) -> T {
    let mut whole = MaybeUninit::<T>::zeroed();
    // SAFETY: the copy stays within both, and the caller vouches that the result is a `T`.
    unsafe {
        ptr::copy_nonoverlapping(from.cast::<u8>(), whole.as_mut_ptr().cast(), size.min(size_of::<T>()));
        whole.assume_init()
    }
}

/// The two words that lead every frame. They belong to the host: a transport carries any value unchanged.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct Head(pub u64, pub u64);

/// A run of memory, laid out like `struct iovec`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Span {
    /// The first byte.
    pub address: *mut u8,
    /// How many bytes there are.
    pub length: usize,
}

// SAFETY: a span is only a description; whoever touches the memory answers for that.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

/// One entry in the list of a put, a get or a copy.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Piece {
    /// Where the bytes are: the peer's address in a get.
    pub source: u64,
    /// Where they go: the peer's address in a put.
    pub destination: u64,
    /// How many there are.
    pub length: u64,
    /// The [`Registration::handle`] of the local side, where the capability needs one. In a direct access, the attachment.
    pub registration: u64,
}

/// Opaque bytes that let a peer reach registered or offered memory. They come from the peer: check them.
#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct Key {
    length: u32,
    bytes: [u8; 124],
}

impl Key {
    /// A key with no bytes.
    pub const EMPTY: Key = Key { length: 0, bytes: [0; 124] };

    /// A key that holds `bytes`, if they are at most 124.
    pub fn new(bytes: &[u8]) -> Option<Key> {
        let mut key = Key { length: bytes.len() as u32, ..Key::EMPTY };
        key.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(key)
    }

    /// The key's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.length as usize).unwrap_or(&self.bytes)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Key({} bytes)", self.length)
    }
}

/// Memory that a domain has registered, or that a memory engine has pinned.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Registration {
    /// Names the registration in local calls.
    pub handle: u64,
    /// Names it to peers.
    pub key: Key,
}

impl Registration {
    /// Peers may read.
    pub const READ: u32 = 1;
    /// Peers may write.
    pub const WRITE: u32 = 2;
    /// Peers may apply atomics.
    pub const ATOMIC: u32 = 4;
    /// This side's gets may write, which gives peers no right. Asked only of a device with
    /// [`DeviceFlags::LOCAL_WRITE`](crate::DeviceFlags::LOCAL_WRITE); others are asked for [`Registration::WRITE`],
    /// which includes it. Since version 1.1.
    pub const LOCAL_WRITE: u32 = 8;
}

/// What a memory engine knows about an address.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Pointer {
    /// The memory's class.
    pub class: Class,
    /// The whole allocation.
    pub allocation: Span,
    /// Differs between two allocations that had the same address.
    pub buffer_id: u64,
    /// The allocation's offset within `dmabuf`.
    pub dmabuf_offset: u64,
    /// A dma-buf descriptor that the caller now owns, if it asked for one and there is one; else -1.
    pub dmabuf: i32,
}

impl Pointer {
    /// An allocation with no buffer id and no dma-buf.
    pub const fn of(class: Class, allocation: Span) -> Pointer {
        Pointer { class, allocation, buffer_id: 0, dmabuf_offset: 0, dmabuf: -1 }
    }
}

/// An atomic operation on one word of a peer's registered memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Atomic {
    /// [`Atomic::ADD`] and so on.
    pub operation: u32,
    /// The word's size: 4 or 8.
    pub width: u32,
    /// The word's address in the peer.
    pub address: u64,
    /// The value to add, combine or store.
    pub operand: u64,
    /// The value that a compare-and-swap expects.
    pub expected: u64,
}

impl Atomic {
    /// Wrapping addition.
    pub const ADD: u32 = 1;
    /// Bitwise and.
    pub const AND: u32 = 2;
    /// Bitwise or.
    pub const OR: u32 = 3;
    /// Bitwise exclusive or.
    pub const XOR: u32 = 4;
    /// Store.
    pub const SWAP: u32 = 5;
    /// Store if the word holds `expected`.
    pub const COMPARE_SWAP: u32 = 6;
}

/// `destination[i] = left[i] OP right[i]`, over memory of one class.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Reduction {
    /// 1 for sum, 2 for product, 3 for minimum, 4 for maximum. With [`Capability::LOGIC`](super::Capability::LOGIC), 5 to 7
    /// for the bitwise and, or and exclusive or, and 8 to 10 for the logical ones, which give 1 or 0.
    pub operation: u32,
    /// 1 for unsigned integers, 2 for signed ones, 3 for IEEE floats, 4 for bfloat.
    pub element: u16,
    /// An element's size in bytes.
    pub width: u16,
    /// The first operands.
    pub left: u64,
    /// The second operands.
    pub right: u64,
    /// The results; may equal `left` or `right`.
    pub destination: u64,
    /// How many elements there are.
    pub count: u64,
}

/// Combines inputs by element, from the first to the last, into any number of outputs. Since version 1.1.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Combination {
    /// As in a [`Reduction`], like the next three.
    pub operation: u32,
    /// The family of the elements.
    pub element: u16,
    /// An element's size in bytes.
    pub width: u16,
    /// How many elements each operand has.
    pub count: u64,
    /// How many operands are inputs. The rest are outputs, each the same memory as an input or apart from all.
    pub inputs: u64,
}

impl Combination {
    /// The most inputs and outputs together.
    pub const MAX_OPERANDS: u32 = 32;
}

/// Where an input or an output of a [`Combination`] starts. Since version 1.1.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Operand {
    /// The granted memory.
    pub attachment: u64,
    /// The bytes before it in that.
    pub offset: u64,
}

/// An IP address and port.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct SocketAddress {
    /// 4 or 6.
    pub version: u16,
    /// The port, in the host's byte order.
    pub port: u16,
    /// The interface index of a link-local IPv6 address.
    pub zone: u32,
    /// The address; IPv4 fills the first four bytes.
    pub ip: [u8; 16],
}

impl From<SocketAddr> for SocketAddress {
    fn from(address: SocketAddr) -> SocketAddress {
        match address {
            SocketAddr::V4(v4) => {
                let mut ip = [0; 16];
                ip[..4].copy_from_slice(&v4.ip().octets());
                SocketAddress { version: 4, port: v4.port(), zone: 0, ip }
            }
            SocketAddr::V6(v6) => {
                SocketAddress { version: 6, port: v6.port(), zone: v6.scope_id(), ip: v6.ip().octets() }
            }
        }
    }
}

impl From<SocketAddress> for SocketAddr {
    fn from(address: SocketAddress) -> SocketAddr {
        let [a, b, c, d, ..] = address.ip;
        match address.version {
            4 => SocketAddr::new(IpAddr::V4(Ipv4Addr::new(a, b, c, d)), address.port),
            _ => SocketAddr::V6(SocketAddrV6::new(address.ip.into(), address.port, 0, address.zone)),
        }
    }
}

/// Something that a poll reports. [`Events`](crate::Events) says what each kind means.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Event {
    /// [`Event::FRAME`] and so on.
    pub kind: u16,
    /// Zero, or the error code of a completion or of a link's end.
    pub status: i16,
    /// The link concerned, if any.
    pub link: LinkId,
    /// A frame's head. A completion has its token in the first word, and an accepted link its listener.
    pub head: Head,
    /// A frame's data, a set-up message, an accepted link's peer, or an error's text. Valid until the next poll.
    pub data: Bytes,
    /// Bytes of a frame still to be placed, frames sent, or a completion's value.
    pub value: u64,
}

impl Event {
    /// A frame has arrived.
    pub const FRAME: u16 = 1;
    /// Frames that were pending have left.
    pub const SENT: u16 = 2;
    /// A pending operation has ended.
    pub const COMPLETION: u16 = 3;
    /// A link that this side opened can carry frames.
    pub const LINK_UP: u16 = 4;
    /// A peer has opened a link.
    pub const ACCEPTED: u16 = 5;
    /// A link has ended and is quiet.
    pub const LINK_DOWN: u16 = 6;
    /// A link has a set-up message for its peer.
    pub const SETUP: u16 = 7;

    /// An event of no kind.
    pub const NONE: Event = Event { kind: 0, status: 0, link: 0, head: Head(0, 0), data: Bytes::EMPTY, value: 0 };

    /// The status, as a call would answer it.
    #[doc(hidden)]
    pub fn status(&self) -> Status {
        self.status.into()
    }
}

/// How much a log line matters.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Level(pub u32);

impl Level {
    /// Something is slower or less safe than the operator would expect.
    pub const WARN: Level = Level(2);
    /// A decision that an operator may want to know of.
    pub const INFO: Level = Level(3);
    /// Detail for whoever debugs the plugin.
    pub const DEBUG: Level = Level(4);
}

/// The C form of a [`Setting`](crate::Setting).
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct RawSetting {
    /// Its name within the plugin's table.
    pub name: Bytes,
    /// A [`SettingKind`](crate::SettingKind).
    pub kind: u32,
    /// Its default, as an operator would type it.
    pub default: Bytes,
    /// One sentence on what it does.
    pub help: Bytes,
}

/// One parsed setting.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct RawValue {
    /// A switch (0 or 1), a count, bytes, nanoseconds, or the first port of a range.
    pub number: u64,
    /// The last port of a range.
    pub last: u64,
    /// Text.
    pub text: Bytes,
}

/// The C form of a [`Device`](crate::Device). What it points to lives until its domain is closed.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct RawDevice {
    /// The device's domain, which the host closes even if the device has a problem.
    pub domain: super::Handle,
    /// Its name.
    pub name: Bytes,
    /// Why it cannot be used; empty if it can.
    pub problem: Bytes,
    /// [`DeviceFlags`](crate::DeviceFlags).
    pub flags: u32,
    /// What an empty poll costs, in nanoseconds.
    pub poll_ns: u32,
    /// What it can do.
    pub capabilities: Array<Capability>,
    /// The classes that it can allocate for staging. One on any device is asked for on the staged buffer's own.
    pub staging: Array<Class>,
}
