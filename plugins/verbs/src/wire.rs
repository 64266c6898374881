//! What two ports tell each other: addresses, set-up messages, notices, bundles and keys.
//!
//! Integers are little-endian.

use laneway_plugin_api::{Code, Head, Key, Result};

use crate::sys::{IBV_MTU_256, IBV_MTU_4096, ibv_gid};
use crate::{Introduction, Name, Remote};

/// It covers all of this file, and the sizes of buffers and windows.
const VERSION: u8 = 1;

/// Takes fields from the front of a peer's bytes.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn remote(&mut self) -> Option<Remote> {
        Some(Remote { address: u64::from_le_bytes(self.bytes()?), key: u32::from_le_bytes(self.bytes()?) })
    }
}

fn remote_bytes(remote: Remote) -> Vec<u8> {
    [&remote.address.to_le_bytes()[..], &remote.key.to_le_bytes()].concat()
}

/// The kind of network that a port's GID is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Network {
    InfiniBand = 1,
    RoceV1 = 2,
    RoceV2OverIpv6 = 3,
    RoceV2OverIpv4 = 4,
}

impl Network {
    fn name(self) -> &'static str {
        match self {
            Network::InfiniBand => "InfiniBand",
            Network::RoceV1 => "RoCE v1",
            Network::RoceV2OverIpv6 => "RoCE v2 over IPv6",
            Network::RoceV2OverIpv4 => "RoCE v2 over IPv4",
        }
    }
}

/// Where a port of an adapter is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub network: Network,
    /// An `ibv_mtu`.
    pub mtu: u8,
    /// How many reads and atomics it serves at once on a link.
    pub reads: u8,
    /// Even within a subnet, packets need a global header to reach it.
    pub needs_header: bool,
    pub lid: u16,
    pub pkey: u16,
    pub gid: ibv_gid,
}

impl Address {
    /// The bit of a partition key that makes a port a full member.
    pub const FULL_MEMBER: u16 = 0x8000;

    pub fn to_bytes(self) -> Vec<u8> {
        let small = [VERSION, self.network as u8, self.mtu, self.reads, self.needs_header.into()];
        [&small[..], &self.lid.to_le_bytes(), &self.pkey.to_le_bytes(), &self.gid.0].concat()
    }

    pub fn parse(bytes: &[u8]) -> Result<Address> {
        parse("address", bytes, Address::read)
    }

    fn read(from: &mut Reader) -> Option<Address> {
        use Network::*;
        let [network, mtu, reads, needs_header] = from.bytes()?;
        Some(Address {
            network: [InfiniBand, RoceV1, RoceV2OverIpv6, RoceV2OverIpv4]
                .into_iter()
                .find(|&it| it as u8 == network)?,
            mtu: (IBV_MTU_256..=IBV_MTU_4096).contains(&mtu.into()).then_some(mtu)?,
            reads: (reads > 0).then_some(reads)?,
            needs_header: needs_header != 0,
            lid: u16::from_le_bytes(from.bytes()?),
            pkey: u16::from_le_bytes(from.bytes()?),
            gid: ibv_gid(from.bytes()?),
        })
    }

    /// Fails if no packet from here can reach `peer`.
    pub fn reaches(&self, peer: &Address) -> Result<()> {
        let why = if self.network != peer.network {
            format!("this port is on {}, and the peer's on {}", self.network.name(), peer.network.name())
        } else if self.network == Network::InfiniBand && self.gid.0[..8] != peer.gid.0[..8] {
            "the peer's port is on another InfiniBand subnet".into()
        } else if (self.pkey ^ peer.pkey) & !Address::FULL_MEMBER != 0 {
            format!("the partitions differ, {:#x} here and {:#x} there; set pkey alike", self.pkey, peer.pkey)
        } else if (self.pkey | peer.pkey) & Address::FULL_MEMBER == 0 {
            format!("both ports are limited members of the partition {:#x}; choose another with pkey", self.pkey)
        } else {
            return Ok(());
        };
        Err(Code::Unreachable.because(why))
    }
}

fn parse<T>(what: &str, bytes: &[u8], read: fn(&mut Reader) -> Option<T>) -> Result<T> {
    let why = match bytes {
        [VERSION, rest @ ..] => match read(&mut Reader(rest)) {
            Some(parsed) => return Ok(parsed),
            None => "is damaged".into(),
        },
        [other, ..] => format!("is of version {other}, and this side speaks {VERSION}"),
        [] => "is empty".into(),
    };
    Err(Code::Invalid.because(format!("the peer's {what} {why}")))
}

/// The one set-up message that each end of a link sends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Greeting {
    pub address: Address,
    /// What the sender calls the link.
    pub name: Name,
    /// Where the link's generation can be read for as long as the sender's end lasts.
    pub presence: Remote,
    pub introduction: Introduction,
}

impl Greeting {
    pub fn to_bytes(self) -> Vec<u8> {
        let name = self.name.0.to_le_bytes();
        [&self.address.to_bytes()[..], &name, &remote_bytes(self.presence), &self.introduction].concat()
    }

    pub fn parse(bytes: &[u8]) -> Result<Greeting> {
        parse("set-up message", bytes, |from| {
            let (address, name) = (Address::read(from)?, Name(u32::from_le_bytes(from.bytes()?)));
            Some(Greeting { address, name, presence: from.remote()?, introduction: from.bytes()? })
        })
    }
}

/// A message between the ports themselves. It is shorter than any frame, and needs no credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// The peer may send that many more frames. The first, from the end that connected, also says that it is ready.
    Credit(u32),
    /// Nothing follows.
    Goodbye,
}

impl Notice {
    pub fn to_bytes(self) -> [u8; 8] {
        match self {
            Notice::Credit(frames) => (u64::from(frames) << 32 | 1).to_le_bytes(),
            Notice::Goodbye => 2_u64.to_le_bytes(),
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Notice> {
        let word = u64::from_le_bytes(bytes.try_into().ok()?);
        match word as u32 {
            1 => Some(Notice::Credit((word >> 32) as u32)),
            2 => Some(Notice::Goodbye),
            _ => None,
        }
    }
}

/// One of the frames that follow each other in a bundle: two bytes for the data's length, the head, and the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bundled<'a> {
    pub head: Head,
    pub data: &'a [u8],
}

impl<'a> Bundled<'a> {
    const LEAD: usize = size_of::<u16>() + size_of::<Head>();

    /// Says how much of `room` it has taken, unless that is too little.
    #[inline]
    pub fn write(self, room: &mut [u8]) -> Option<usize> {
        let (lead, data) = room.get_mut(..Self::LEAD + self.data.len())?.split_at_mut(Self::LEAD);
        lead[..2].copy_from_slice(&u16::try_from(data.len()).ok()?.to_le_bytes());
        lead[2..].copy_from_slice([self.head.0, self.head.1].map(u64::to_le_bytes).as_flattened());
        data.copy_from_slice(self.data);
        Some(Self::LEAD + data.len())
    }

    /// Takes one from the front of `rest`.
    #[inline]
    pub fn read(rest: &mut &'a [u8]) -> Option<Bundled<'a>> {
        let mut from = Reader(rest);
        let length = u16::from_le_bytes(from.bytes()?);
        let head = Head(u64::from_le_bytes(from.bytes()?), u64::from_le_bytes(from.bytes()?));
        let data;
        (data, *rest) = from.0.split_at_checked(length.into())?;
        Some(Bundled { head, data })
    }
}

/// What a key opens. An access that the adapter denies ends its link, so the initiator checks this first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub start: Remote,
    pub length: u64,
    /// The rights, as in [`Registration`](laneway_plugin_api::Registration).
    pub access: u8,
}

impl Window {
    pub fn to_key(self) -> Key {
        let bytes = [&[VERSION, self.access][..], &remote_bytes(self.start), &self.length.to_le_bytes()].concat();
        Key::new(&bytes).unwrap_or(Key::EMPTY)
    }

    pub fn parse(key: &Key) -> Result<Window> {
        parse("key", key.as_bytes(), |from| {
            let [access] = from.bytes()?;
            Some(Window { access, start: from.remote()?, length: u64::from_le_bytes(from.bytes()?) })
        })
    }

    /// The place of `length` bytes at `address`, if the window opens them with this right.
    pub fn open(&self, address: u64, length: u64, right: u32) -> Result<Remote> {
        let end = address.checked_sub(self.start.address).and_then(|offset| offset.checked_add(length));
        if u32::from(self.access) & right == 0 {
            Err(Code::Denied.because("the key does not grant this kind of access"))
        } else if end.is_none_or(|end| end > self.length) {
            Err(Code::Denied.because("the access goes beyond the memory that the key opens"))
        } else {
            Ok(Remote { address, ..self.start })
        }
    }
}

#[cfg(test)]
mod tests {
    use laneway_plugin_api::Registration;

    use super::*;

    const HERE: Address = Address {
        network: Network::InfiniBand,
        mtu: 5,
        reads: 16,
        needs_header: false,
        lid: 7,
        pkey: 0xffff,
        gid: ibv_gid([3; 16]),
    };

    #[test]
    fn a_greeting_survives_the_trip_and_no_truncation_of_it_does() {
        let presence = Remote { address: 1 << 40, key: 9 };
        let bytes = Greeting { address: HERE, name: Name::new(3, 4), presence, introduction: [5; 16] }.to_bytes();
        assert_eq!(Greeting::parse(&bytes).unwrap().to_bytes(), bytes);
        assert!((0..bytes.len()).all(|length| Greeting::parse(&bytes[..length]).is_err()));
        assert!(Greeting::parse(&[9]).unwrap_err().text().contains("version 9, and this side speaks 1"));
    }

    #[test]
    fn a_bundled_frame_needs_all_its_bytes_to_be_written_or_read() {
        let (frame, mut room) = (Bundled { head: Head(1, u64::MAX), data: b"abc" }, [9; 22]);
        assert_eq!((frame.write(&mut room[..20]), frame.write(&mut room)), (None, Some(21)));
        let mut rest = &room[..];
        assert_eq!((Bundled::read(&mut rest), rest), (Some(frame), &[9][..]));
        assert!((0..21).all(|length| Bundled::read(&mut &room[..length]).is_none()));
    }

    #[test]
    fn ports_that_cannot_meet_say_why() {
        let why = |ours: Address, theirs| ours.reaches(&theirs).err().map(|error| error.to_string());
        let limited = Address { pkey: 0x7fff, ..HERE };
        assert_eq!(why(HERE, limited), None);
        assert!(why(limited, limited).unwrap().contains("limited members"));
        assert!(why(HERE, Address { pkey: 0x8001, ..HERE }).unwrap().contains("partitions differ"));
        assert!(why(HERE, Address { gid: ibv_gid([4; 16]), ..HERE }).unwrap().contains("another InfiniBand subnet"));
        assert!(why(HERE, Address { network: Network::RoceV1, ..HERE }).unwrap().contains("RoCE v1"));
    }

    #[test]
    fn a_key_opens_only_its_bytes_with_its_rights() {
        let window = Window { start: Remote { address: 100, key: 1 }, length: 50, access: Registration::READ as u8 };
        let window = Window::parse(&window.to_key()).unwrap();
        assert_eq!(window.open(120, 30, Registration::READ).unwrap().address, 120);
        assert!(window.open(120, 30, Registration::WRITE).is_err());
        for (address, length) in [(99, 1), (120, 31), (120, u64::MAX), (u64::MAX, 2)] {
            assert_eq!(window.open(address, length, Registration::READ).unwrap_err().code(), Code::Denied);
        }
    }
}
