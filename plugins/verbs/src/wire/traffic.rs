//! What goes over a link: each send's immediate, notices, and bundles. Any other send is a head and its data.

use laneway_plugin_api::{Head, LinkId};

use super::Reader;

/// A link's number with its generation, which tells it from earlier links of that number.
///
/// Every send has the receiver's name for its link as the immediate. Only ports look inside a name,
/// so a data path carries its four bytes as they are, with no change of byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Name(pub u32);

impl Name {
    /// Generations count from 1 to this, which leaves the top bit to mark a bundle.
    pub(crate) const GENERATIONS: u16 = 0x7fff;
    const BUNDLE: u32 = 1 << 31;

    pub(crate) fn new(link: u16, generation: u16) -> Name {
        Name(u32::from(generation) << 16 | u32::from(link))
    }

    /// The link's number. Numbers are dense.
    #[inline]
    pub fn link(self) -> LinkId {
        self.0 & 0xffff
    }

    pub(crate) fn generation(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// The immediate of a bundle for this link.
    pub(crate) fn of_bundle(self) -> Name {
        Name(self.0 | Name::BUNDLE)
    }

    /// The link that an immediate is for.
    pub(crate) fn of_link(self) -> Name {
        Name(self.0 & !Name::BUNDLE)
    }

    #[inline]
    pub(crate) fn is_of_bundle(self) -> bool {
        self.0 & Name::BUNDLE != 0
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundled_frame_needs_all_its_bytes_to_be_written_or_read() {
        let (frame, mut room) = (Bundled { head: Head(1, u64::MAX), data: b"abc" }, [9; 22]);
        assert_eq!((frame.write(&mut room[..20]), frame.write(&mut room)), (None, Some(21)));
        let mut rest = &room[..];
        assert_eq!((Bundled::read(&mut rest), rest), (Some(frame), &[9][..]));
        assert!((0..21).all(|length| Bundled::read(&mut &room[..length]).is_none()));
    }
}
