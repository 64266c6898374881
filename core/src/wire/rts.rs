//! The prefix of a message whose payload waits at the sender. Every such message has one, so its layout is fixed.
//!
//! | Bytes | Field, little-endian |
//! |---|---|
//! | 8, 8 | the send's id, and the payload's length |
//! | 4 | the name of the offer's link |
//! | 1 | flags |
//! | 1, 1 | the lengths of the class's kind, which is zero for host memory, and of the ticket |
//! | 4, 4, any | the class's device, flags and kind, unless it is host memory |
//! | 1, 1, 4 | the two ports and the operation that the sender wishes, if it does |
//! | any | the ticket, and then the message's own header |

use std::borrow::Cow;

use laneway_plugin_api::{Class, Key, Operation};

use super::Violation;
use crate::planner::{Buffer, Lane, Wish};

const HAS_CLASS: u8 = 1;
const IS_SCATTERED: u8 = 2;
const IS_ON_OFFER: u8 = 4;
const HAS_WISH: u8 = 8;

const FIXED: usize = 23;
const WISH: usize = 6;
const LONGEST: usize = FIXED + size_of::<Class>() + WISH + size_of::<Key>();

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rts<'a> {
    pub send: u64,
    pub length: usize,
    pub buffer: Buffer,
    pub wish: Option<Wish>,
    /// A link's name and a plugin's [`Key`], if the whole payload is on offer already.
    pub offer: Option<(u32, &'a [u8])>,
}

#[inline(always)]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

impl<'a> Rts<'a> {
    /// Calls `send` with its bytes, followed by `header`.
    #[inline]
    pub fn with_prefix(&self, header: &[u8], send: impl FnOnce(Cow<[u8]>)) {
        let (Buffer { class, scattered }, (link, ticket)) = (self.buffer, self.offer.unwrap_or_default());
        let (mut bytes, mut end) = ([0; LONGEST], FIXED);
        bytes[..8].copy_from_slice(&self.send.to_le_bytes());
        bytes[8..16].copy_from_slice(&(self.length as u64).to_le_bytes());
        bytes[16..20].copy_from_slice(&link.to_le_bytes());
        bytes[20] = u8::from(scattered) * IS_SCATTERED + u8::from(self.offer.is_some()) * IS_ON_OFFER;
        bytes[22] = ticket.len() as u8;
        if class != Class::HOST {
            // Without the zeros that pad it.
            let kind = class.kind.len() - u128::from_le_bytes(class.kind).leading_zeros() as usize / 8;
            (bytes[20], bytes[21], end) = (bytes[20] | HAS_CLASS, kind as u8, FIXED + 8 + kind);
            bytes[FIXED..][..4].copy_from_slice(&class.device.to_le_bytes());
            bytes[FIXED + 4..][..4].copy_from_slice(&class.flags.to_le_bytes());
            bytes[FIXED + 8..][..16].copy_from_slice(&class.kind);
        }
        if let Some((lane, operation)) = self.wish {
            let [a, b, c, d] = operation.0.to_le_bytes();
            bytes[end..][..WISH].copy_from_slice(&[lane.sender, lane.receiver, a, b, c, d]);
            (bytes[20], end) = (bytes[20] | HAS_WISH, end + WISH);
        }
        bytes[end..][..ticket.len()].copy_from_slice(ticket);
        let bytes = &bytes[..end + ticket.len()];
        send(if header.is_empty() { bytes.into() } else { [bytes, header].concat().into() });
    }

    /// Reads one, and returns it with the message's own header.
    #[inline]
    pub fn read(mut prefix: &'a [u8]) -> Result<(Rts<'a>, &'a [u8]), Violation> {
        let rts = Rts::take(&mut prefix).ok_or(Violation("an RTS makes no sense"))?;
        Ok((rts, prefix))
    }

    #[inline(always)]
    fn take(bytes: &mut &'a [u8]) -> Option<Rts<'a>> {
        let (send, length) = (u64::from_le_bytes(take(bytes)?), u64::from_le_bytes(take(bytes)?));
        let (link, [flags, kind, ticket]) = (u32::from_le_bytes(take(bytes)?), take(bytes)?);
        let mut class = Class::HOST;
        if flags & HAS_CLASS != 0 {
            let (device, flags) = (u32::from_le_bytes(take(bytes)?), u32::from_le_bytes(take(bytes)?));
            class = Class { kind: [0; 16], device, flags };
            class.kind.get_mut(..kind.into())?.copy_from_slice(bytes.split_off(..kind.into())?);
        }
        let mut wish = None;
        if flags & HAS_WISH != 0 {
            let [sender, receiver] = take(bytes)?;
            wish = Some((Lane { sender, receiver }, Operation(u32::from_le_bytes(take(bytes)?))));
        }
        let ticket = bytes.split_off(..ticket.into())?;
        Some(Rts {
            send,
            wish,
            length: isize::try_from(length).ok()? as usize,
            buffer: Buffer { class, scattered: flags & IS_SCATTERED != 0 },
            offer: (flags & IS_ON_OFFER != 0).then_some((link, ticket)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes_of(rts: Rts, header: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        rts.with_prefix(header, |prefix| bytes = prefix.to_vec());
        bytes
    }

    #[test]
    fn the_layout_stands() {
        let buffer = Buffer { class: Class::named("cuda").on(3).with(1), scattered: true };
        let bytes = bytes_of(Rts { send: 9, length: 0x102, buffer, wish: None, offer: Some((5, b"tk")) }, b"h");
        assert_eq!(bytes, b"\x09\0\0\0\0\0\0\0\x02\x01\0\0\0\0\0\0\x05\0\0\0\x07\x04\x02\x03\0\0\0\x01\0\0\0cudatkh");
    }

    #[test]
    fn each_is_read_back_and_none_when_cut_short() {
        for class in [Class::HOST, Class::named(""), Class::named("sixteen letters!").on(7)] {
            for offer in [None, Some((0, &[][..])), Some((u32::MAX, &[1; 124][..]))] {
                let wish = offer.map(|_| (Lane { sender: 1, receiver: 2 }, Operation::BULK));
                let rts = Rts { send: u64::MAX, length: 1 << 40, buffer: Buffer::of(class), wish, offer };
                assert_eq!(Rts::read(&bytes_of(rts, b"header")), Ok((rts, &b"header"[..])));
                let bytes = bytes_of(rts, &[]);
                assert!((0..bytes.len()).all(|length| Rts::read(&bytes[..length]).is_err()));
            }
        }
    }
}
