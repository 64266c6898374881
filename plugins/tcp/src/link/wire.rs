//! The bytes on a connection. Each direction is a greeting, which leaves with the first frame, and then frames.
//! A side that cannot take the link sends a refusal in place of the greeting, and hangs up.
//!
//! A frame is a header, its data, and a bulk frame's body. Numbers are little-endian.

use laneway_plugin_api::abi::MIN_FRAME;
use laneway_plugin_api::{Code, Head, Result};

/// The most data in a frame.
pub const MAX_FRAME: usize = 64 << 10;
/// The longest body.
pub const MAX_BODY: u64 = u64::MAX >> DATA_BITS;
/// The most spans in a body or a placement.
pub const MAX_LIST: usize = 1024;

const MAGIC: [u8; 5] = *b"LWtcp";
const VERSION: u8 = 1;
/// The two lengths share a word, of which the data's takes these low bits.
const DATA_BITS: u32 = 17;

/// Why a side cannot take a link. It travels as a greeting whose `beat` no keepalive has.
#[derive(Clone, Copy)]
pub enum Refusal {
    ProcessDescriptors = 0xffff,
    HostDescriptors = 0xfffe,
    Links = 0xfffd,
}

impl Refusal {
    pub fn encode(self) -> [u8; Greeting::SIZE] {
        Greeting { beat: self as u16 }.encode()
    }

    fn in_place_of(beat: u16) -> Option<Refusal> {
        [Refusal::ProcessDescriptors, Refusal::HostDescriptors, Refusal::Links]
            .into_iter()
            .find(|&it| it as u16 == beat)
    }

    /// The cause and the remedy, as a sentence about the side that refuses.
    pub fn reason(self) -> &'static str {
        match self {
            Refusal::ProcessDescriptors => "is out of descriptors; raise its limit with `ulimit -n`",
            Refusal::HostDescriptors => "is on a host that is out of descriptors; raise fs.file-max there",
            Refusal::Links => "has as many links as a worker can; spread them over more workers",
        }
    }
}

/// The magic, the version, and `beat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// The idle seconds after which the sender's kernel sends a keepalive probe; zero if none is promised.
    pub beat: u16,
}

impl Greeting {
    pub const SIZE: usize = 8;

    pub fn encode(self) -> [u8; Greeting::SIZE] {
        let ([a, b, c, d, e], [low, high]) = (MAGIC, self.beat.to_le_bytes());
        [a, b, c, d, e, VERSION, low, high]
    }

    pub fn decode(bytes: &[u8; Greeting::SIZE]) -> Result<Greeting> {
        match *bytes {
            [magic @ .., VERSION, low, high] if magic == MAGIC => {
                let beat = u16::from_le_bytes([low, high]);
                match Refusal::in_place_of(beat).map(Refusal::reason) {
                    Some(reason) => Err(Code::Exhausted.because(format!("the peer refuses links, since it {reason}"))),
                    None => Ok(Greeting { beat }),
                }
            }
            [magic @ .., theirs, _, _] if magic == MAGIC => Err(Code::Invalid.because(format!(
                "the peer speaks version {theirs} of the tcp transport and this side version {VERSION}; \
                 run the same release on both"
            ))),
            _ if resembles_ucx(u64::from_le_bytes(*bytes)) => Err(Code::Invalid.because(
                "the peer is not Laneway, and probably UCX, whose wire format differs; start both sides with `laneway run`",
            )),
            _ => Err(Code::Invalid.because(format!("the peer is not Laneway: it sent \"{}\"", bytes.escape_ascii()))),
        }
    }
}

/// UCX's connection manager starts with the length of a short request, and its tcp transport with a magic number.
fn resembles_ucx(first: u64) -> bool {
    matches!(first, 1..=0xffff | 0xcafe_babe_1234_5678)
}

/// The host's two words, and the lengths of what follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub head: Head,
    pub data: usize,
    pub body: u64,
}

impl Header {
    pub const SIZE: usize = 24;

    #[inline]
    pub fn encode(self) -> [u8; Header::SIZE] {
        let mut bytes = [0; Header::SIZE];
        let words = [self.head.0, self.head.1, self.body << DATA_BITS | self.data as u64];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    #[inline]
    pub fn decode(bytes: &[u8; Header::SIZE]) -> Result<Header> {
        let [first, second, lengths] = std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        let (data, body) = ((lengths % (1 << DATA_BITS)) as usize, lengths >> DATA_BITS);
        let most = if body == 0 { MAX_FRAME } else { MIN_FRAME };
        if data > most {
            return Err(Code::Invalid.because(format!("the peer sent a frame of {data} bytes; the limit is {most}")));
        }
        Ok(Header { head: Head(first, second), data, body })
    }
}
