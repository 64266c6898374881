//! Decoding a work request: a row of 16-byte segments whose fields are big-endian.

use super::memory::Named;
use super::{Kind, QueuePair};
use crate::control::Packet;
use crate::devices::Device;
use crate::fabric::{Handle, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Nothing,
    Send { immediate: Option<[u8; 4]> },
    Write,
    Read,
    CompareSwap { expected: u64, new: u64 },
    Add(u64),
}

#[derive(Clone, Copy)]
pub struct Global {
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
}

pub struct Request {
    pub opcode: u8,
    pub action: Action,
    pub blocks: u16,
    pub is_signalled: bool,
    /// It waits for earlier reads and atomics to end.
    pub is_fenced: bool,
    pub to_device: Option<Device>,
    pub to: Handle,
    /// An initiator's key to the target. A datagram's queue key is its upper half.
    pub key: Option<u64>,
    /// What its address vector says of a global header, if it asks for one.
    pub global: Option<Global>,
    /// The peer's memory, whose length is that of the whole request.
    pub remote: Named,
    pub inline: Vec<u8>,
    pub list: Vec<Named>,
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let field = bytes.get(at..).and_then(<[u8]>::first_chunk);
    *field.unwrap_or_else(|| refuse(format_args!("a request ends before its segments do")))
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(array(bytes, at))
}

fn long(bytes: &[u8], at: usize) -> u64 {
    u64::from_be_bytes(array(bytes, at))
}

pub fn data_segment(segment: &[u8]) -> Named {
    let length = match word(segment, 0) {
        0 => 1 << 31,
        length => length as usize,
    };
    Named { length, key: word(segment, 4), start: long(segment, 8) as usize }
}

impl Request {
    /// The next request of the queue pair whose number is `number`.
    pub fn decode(pair: &QueuePair, number: Handle) -> Request {
        let index = pair.progress.next;
        let control = pair.ring.read(index.into(), 16);
        let (opcode, segments) = (control[3], usize::from(control[7]));
        let blocks = segments.div_ceil(4) as u16;
        let is_sound = word(&control, 0) >> 8 == u32::from(index)
            && word(&control, 4) >> 8 == number
            && (1..64).contains(&segments)
            && blocks <= pair.progress.rung.wrapping_sub(index);
        if !is_sound {
            refuse(format_args!("request {index} of queue pair {number:#x} starts with {control:02x?}"));
        }

        let bytes = pair.ring.read(index.into(), 16 * segments);
        let mut request = Request {
            opcode,
            action: Action::Nothing,
            blocks,
            is_signalled: control[11] & 8 != 0,
            is_fenced: control[11] & 0x80 != 0,
            to_device: pair.attributes.peer_device,
            to: pair.attributes.peer,
            key: None,
            global: None,
            remote: Named::default(),
            inline: Vec::new(),
            list: Vec::new(),
        };
        if opcode == 0 {
            return request;
        }
        let mut at = 16;
        if matches!(pair.kind, Kind::Initiator | Kind::Datagram) {
            at += request.read_address(pair.device, &bytes[at..]);
        }
        let (action, length) = match opcode {
            0x08 => (Action::Write, 16),
            0x0a => (Action::Send { immediate: None }, 0),
            0x0b => (Action::Send { immediate: Some(array(&control, 12)) }, 0),
            0x10 => (Action::Read, 16),
            0x11 => (Action::CompareSwap { new: long(&bytes, at + 16), expected: long(&bytes, at + 24) }, 32),
            0x12 => (Action::Add(long(&bytes, at + 16)), 32),
            _ => refuse(format_args!("opcode {opcode:#x} is not modelled")),
        };
        request.action = action;
        if length > 0 {
            request.remote = Named { start: long(&bytes, at) as usize, key: word(&bytes, at + 8), length: 0 };
        }
        request.read_data(&bytes[at + length..]);
        request
    }

    /// What a test is shown of it.
    pub fn packet(&self, sender: Handle, from: Device) -> Packet {
        let (to, opcode, length) = (self.to_device.unwrap_or(from), self.opcode, self.remote.length);
        Packet { from, to, sender, receiver: self.to, opcode, length, is_inline: !self.inline.is_empty() }
    }

    /// Reads an address vector, and gives its length.
    fn read_address(&mut self, from: Device, vector: &[u8]) -> usize {
        if word(vector, 8) >> 31 == 0 {
            refuse(format_args!("short address vectors are not modelled"));
        }
        let is_global = from.is_roce() || word(vector, 28) >> 30 & 1 != 0;
        let to = from.route(word(vector, 12) as u16, is_global.then(|| array(vector, 32)));
        self.to_device = to.filter(|to| !from.is_roce() || to.mac() == array(vector, 20));
        let ([traffic_class, hop_limit], flow_label) = (array(vector, 26), word(vector, 28) & 0xf_ffff);
        self.global = is_global.then_some(Global { traffic_class, hop_limit, flow_label });
        (self.key, self.to) = (Some(long(vector, 0)), word(vector, 8) & 0xff_ffff);
        48
    }

    fn read_data(&mut self, segments: &[u8]) {
        if segments.first().is_some_and(|first| first & 0x80 != 0) {
            let length = word(segments, 0) as usize & 0x7fff_ffff;
            let may_be_inline = matches!(self.action, Action::Send { .. } | Action::Write);
            if !may_be_inline || (4 + length).next_multiple_of(16) != segments.len() {
                refuse(format_args!("{:?} has {length} inline bytes in {}", self.action, segments.len()));
            }
            self.inline = segments[4..][..length].to_vec();
        } else {
            self.list = segments.chunks(16).map(data_segment).collect();
        }
        self.remote.length = self.inline.len() + self.list.iter().map(|part| part.length).sum::<usize>();
    }
}
