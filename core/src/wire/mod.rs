//! The format of everything that crosses to a peer.
//!
//! A link carries packets. A packet is a [`Header`], a prefix and a payload. The header rides in the first frame's
//! head; the prefix and the payload follow as that frame's data, and go on in [`Kind::MORE`] frames or as a bulk body.
//! Prefixes but an [`Rts`] and an [`AtomicRequest`] are in the postcard format, and a reader ignores bytes after the fields that it knows.

mod atomic;
mod contact;
mod control;
mod handshake;
mod pieces;
mod rts;
mod seal;

pub(crate) use atomic::AtomicRequest;
pub(crate) use contact::{Contact, PortAddress};
pub(crate) use control::{Control, Fault, Locator, Place, RemoteAccess, Rtr, Scope, Setup, SetupStep};
pub(crate) use handshake::{Hello, Introduction, Nonce, Proof, Purpose, Reject, Welcome, check_version, version_word};
use laneway_plugin_api::Head;
pub(crate) use rts::Rts;
pub(crate) use seal::Seal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

/// Bytes that need no allocation while they are few.
pub(crate) type Bytes = SmallVec<[u8; 40]>;

/// The longest header of an active message.
pub(crate) const MAX_HEADER: usize = 1 << 20;
/// The most remote pieces in one put or get.
pub(crate) const MAX_REMOTE_PIECES: usize = 1 << 16;
/// The longest prefix, with room for either of the above.
pub(crate) const MAX_PREFIX: usize = 2 << 20;
/// The longest prefix from a peer that has not yet shown the secret.
pub(crate) const MAX_HANDSHAKE: usize = 256 << 10;
/// The longest private data in a connection request or its answer.
pub(crate) const MAX_PRIVATE_DATA: usize = 4096;

/// What a packet is. The first seven are messages, of which the first six may go by rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind(pub u8);

impl Kind {
    /// The word is the tag.
    pub const TAGGED: Kind = Kind(1);
    /// The word is the handler's id, and the prefix ends with the user's header.
    pub const ACTIVE: Kind = Kind(2);
    pub const STREAM: Kind = Kind(3);
    /// The word is the region's id, and the prefix ends with a [`RemoteAccess`].
    pub const PUT: Kind = Kind(4);
    /// The data of a get, whose id is the word.
    pub const REPLY: Kind = Kind(5);
    /// The word is a library's tag. The prefix is empty, or the id of its group in 8 bytes.
    pub const LIBRARY: Kind = Kind(6);
    /// An eager tagged message whose prefix is an id of 8 bytes, which its sender awaits in [`Kind::MATCHED`].
    pub const SYNCHRONOUS: Kind = Kind(7);
    /// The data of a wanted piece, whose id is the word. The prefix is empty, or in 8 bytes an offset of the payload at
    /// which the sender's datatype has an element's end.
    pub const PIECE: Kind = Kind(8);
    /// The prefix is a [`Control`].
    pub const CONTROL: Kind = Kind(9);
    /// Not a packet, but the next frame of one.
    pub const MORE: Kind = Kind(10);
    /// The prefix is the ids of synchronous messages that have been matched.
    pub const MATCHED: Kind = Kind(11);
    /// A message that was sent before its connection opened. All of it is in the prefix.
    pub const EARLY: Kind = Kind(12);
    /// The prefix is an [`AtomicRequest`]. The word is its id if it fetches, and else zero.
    pub const ATOMIC: Kind = Kind(13);
    /// The old value, in 8 bytes, for the atomic whose id is the word.
    pub const OLD_VALUE: Kind = Kind(14);
    /// The word is the [`version_word`]. This number and the next two stand in every version.
    pub const HELLO: Kind = Kind(16);
    pub const WELCOME: Kind = Kind(17);
    pub const REJECT: Kind = Kind(18);
    /// The word is the [`version_word`], and the prefix a [`Proof`].
    pub const PROOF: Kind = Kind(19);

    /// The prefix begins with an [`Rts`], and the payload stays with the sender.
    pub const RTS: u8 = 0x80;

    pub fn with(self, flag: u8) -> Kind {
        Kind(self.0 | flag)
    }

    pub fn has(self, flag: u8) -> bool {
        self.0 & flag != 0
    }

    pub fn base(self) -> Kind {
        Kind(self.0 & !Kind::RTS)
    }

    pub fn is_message(self) -> bool {
        (Kind::TAGGED.0..=Kind::LIBRARY.0).contains(&self.base().0) || self == Kind::SYNCHRONOUS
    }

    /// Whether it carries the bytes of a put or a get.
    #[inline]
    pub fn is_access(self) -> bool {
        matches!(self.base(), Kind::PUT | Kind::REPLY)
    }

    /// Whether the receiver may have to hold such a message until its user asks, so that it costs credit.
    #[inline]
    pub fn needs_credit(self) -> bool {
        matches!(self.base(), Kind::TAGGED | Kind::ACTIVE | Kind::STREAM | Kind::LIBRARY | Kind::SYNCHRONOUS)
    }
}

/// A packet's header: 8 bits of kind, 24 of prefix length and 32 of payload length, then one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub kind: Kind,
    pub prefix: usize,
    pub payload: usize,
    pub word: u64,
}

impl Header {
    pub const MORE: Header = Header { kind: Kind::MORE, prefix: 0, payload: 0, word: 0 };

    #[inline]
    pub fn to_head(self) -> Head {
        Head(u64::from(self.kind.0) | (self.prefix as u64) << 8 | (self.payload as u64) << 32, self.word)
    }

    #[inline]
    pub fn from_head(Head(first, word): Head) -> Header {
        Header { kind: Kind(first as u8), prefix: (first as u32 >> 8) as usize, payload: (first >> 32) as usize, word }
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    // Writing to memory fails only for sequences of unknown length, and no wire type has one.
    postcard::serialize_with_flavor(value, Output(Bytes::new())).unwrap_or_default()
}

/// Postcard's own way to fill a collection extends it through an iterator, which costs 50 instructions a field.
struct Output(Bytes);

impl postcard::ser_flavors::Flavor for Output {
    type Output = Bytes;

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        match *bytes {
            [byte] => self.0.push(byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<Bytes> {
        Ok(self.0)
    }
}

/// Reads a value, and returns it with the bytes that follow.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8]), Violation> {
    postcard::take_from_bytes(bytes).map_err(|cause| match cause {
        postcard::Error::DeserializeUnexpectedEnd => Violation("a prefix is cut short"),
        _ => Violation("a prefix is damaged"),
    })
}

/// Something that a peer must not send. It ends the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);
