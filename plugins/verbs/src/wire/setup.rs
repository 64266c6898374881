//! A port's address, and the message that sets up a link.

use laneway_plugin_api::{Code, Result};

use super::{Reader, VERSION, parse, remote_bytes};
use crate::sys::{IBV_MTU_256, IBV_MTU_4096, ibv_gid};
use crate::{Introduction, Name, Remote};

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

/// The one set-up message that each end of a link sends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Greeting {
    pub address: Address,
    /// What the sender calls the link.
    pub name: Name,
    /// Where the link's generation can be read for as long as the sender's end lasts.
    pub presence: Remote,
    /// A byte that may be written, and that nobody looks at.
    pub sink: Remote,
    pub introduction: Introduction,
}

impl Greeting {
    pub fn to_bytes(self) -> Vec<u8> {
        let (name, [presence, sink]) = (self.name.0.to_le_bytes(), [self.presence, self.sink].map(remote_bytes));
        [&self.address.to_bytes()[..], &name, &presence, &sink, &self.introduction].concat()
    }

    pub fn parse(bytes: &[u8]) -> Result<Greeting> {
        parse("set-up message", bytes, |from| {
            let (address, name) = (Address::read(from)?, Name(u32::from_le_bytes(from.bytes()?)));
            Some(Greeting {
                address,
                name,
                presence: from.remote()?,
                sink: from.remote()?,
                introduction: from.bytes()?,
            })
        })
    }
}

#[cfg(test)]
mod tests {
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
        let (presence, sink) = (Remote { address: 1 << 40, key: 9 }, Remote { address: 8, key: 7 });
        let bytes = Greeting { address: HERE, name: Name::new(3, 4), presence, sink, introduction: [5; 16] }.to_bytes();
        assert_eq!(Greeting::parse(&bytes).unwrap().to_bytes(), bytes);
        assert!((0..bytes.len()).all(|length| Greeting::parse(&bytes[..length]).is_err()));
        assert!(Greeting::parse(&[9]).unwrap_err().text().contains("version 9, and this side speaks 2"));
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
}
