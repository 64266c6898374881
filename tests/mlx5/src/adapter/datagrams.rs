//! Datagram queue pairs. A send succeeds once it has left, and nothing tells its sender what became of it.

use std::time::{Duration, Instant};

use super::completions::{Entry, opcode};
use super::execute::Setback;
use super::memory::{Named, scatter};
use super::receives::buffers;
use super::request::{Action, Global, Request};
use super::{Kind, Ring, State, Word, access, syndrome};
use crate::devices::Device;
use crate::fabric::{Fabric, Handle, refuse};

/// The room for a global routing header, which leads every receive and counts in its length.
const HEADER: usize = 40;
/// A queue key with this bit stands for the sender's own.
const OWN_KEY: u32 = 1 << 31;

/// What the network does with a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It arrives.
    Delivered,
    /// It does not.
    Lost,
    /// It arrives twice.
    Repeated,
    /// It arrives that much later, after those that were sent meanwhile.
    Late(Duration),
}

/// A datagram on its way.
pub struct InFlight {
    to_device: Device,
    to: Handle,
    queue_key: u32,
    immediate: Option<[u8; 4]>,
    /// The header's room, and then the payload.
    bytes: Vec<u8>,
}

/// The receive queue of a queue pair that shares none: a plain ring, and a count of the entries that have been posted.
#[derive(Clone, Copy)]
pub struct OwnReceives {
    pub ring: Ring,
    pub taken: u16,
}

impl OwnReceives {
    fn take(&mut self, record: Word) -> Option<(u16, Vec<Named>)> {
        let (index, posted) = (self.taken, (record.load() as u16).wrapping_sub(self.taken));
        if usize::from(posted) > self.ring.entries() {
            refuse(format_args!("{posted} receives were posted to a ring of {}", self.ring.entries()));
        }
        (posted > 0).then(|| {
            self.taken = index.wrapping_add(1);
            (index, buffers(&self.ring.read(index.into(), self.ring.stride)))
        })
    }
}

/// What a receiver finds in the header's room. The bytes that hardware leaves undefined are not zero.
fn header(from: Device, to: Device, global: Option<Global>, length: usize) -> [u8; HEADER] {
    let mut bytes = [0xa5; HEADER];
    let Some(Global { traffic_class, hop_limit, flow_label }) = global else { return bytes };
    // The transport's two headers, the padded payload and the checksum.
    let inner = (12 + 8 + length.next_multiple_of(4) + 4) as u16;
    if from.is_roce() {
        // RoCE v2 over IPv4 has that header in the second half. Its checksum is not modelled.
        let [high, low] = (20 + 8 + inner).to_be_bytes();
        let fields = [0x45, traffic_class, high, low, 0, 0, 0x40, 0, hop_limit, 17, 0, 0];
        bytes[20..].copy_from_slice(&[&fields[..], &from.gid()[12..], &to.gid()[12..]].concat());
    } else {
        let first = (6 << 28 | u32::from(traffic_class) << 20 | flow_label).to_be_bytes();
        bytes.copy_from_slice(&[&first[..], &inner.to_be_bytes(), &[0x1b, hop_limit], &from.gid(), &to.gid()].concat());
    }
    bytes
}

impl Fabric {
    pub(super) fn send_datagram(&mut self, handle: Handle, request: &Request, payload: Vec<u8>) -> Result<(), Setback> {
        let pair = self.queue_pairs[&handle];
        let Action::Send { immediate } = request.action else {
            return Err(Setback::Syndrome(syndrome::LOCAL_OPERATION));
        };
        if payload.len() > 128 << pair.device.mtu() {
            return Err(Setback::Syndrome(syndrome::LOCAL_LENGTH));
        }
        self.usage(pair.device).datagrams_sent += 1;
        let is_plugged = |device: Device| !self.interference.is_unplugged[usize::from(device.0)];
        let Some(to_device) = request.to_device.filter(|&to| is_plugged(pair.device) && is_plugged(to)) else {
            self.usage(pair.device).datagrams_unrouted += 1;
            return Ok(());
        };
        let named = (request.key.unwrap_or(0) >> 32) as u32;
        let queue_key = if named & OWN_KEY == 0 { named } else { pair.attributes.queue_key };
        let bytes = [&header(pair.device, to_device, request.global, payload.len())[..], &payload].concat();
        let datagram = InFlight { to_device, to: request.to, queue_key, immediate, bytes };
        let network = self.interference.network.as_mut();
        match network.map_or(Fate::Delivered, |fate| fate(&request.packet(handle, pair.device))) {
            Fate::Delivered => self.deliver(&datagram),
            Fate::Lost => {}
            Fate::Repeated => (0..2).for_each(|_| self.deliver(&datagram)),
            Fate::Late(delay) => self.late_datagrams.push((Instant::now() + delay, datagram)),
        }
        self.count_payload(handle, to_device, payload.len());
        Ok(())
    }

    pub(super) fn deliver_late_datagrams(&mut self) {
        let due: Vec<_> = self.late_datagrams.extract_if(.., |late| late.0 <= Instant::now()).collect();
        due.iter().for_each(|(_, datagram)| self.deliver(datagram));
    }

    /// One with no queue pair to take it, the wrong key or no receive is dropped.
    fn deliver(&mut self, &InFlight { to_device, to, queue_key, immediate, ref bytes }: &InFlight) {
        let receiver = self.queue_pairs.get_mut(&to).filter(|pair| {
            (pair.kind, pair.device, pair.attributes.queue_key) == (Kind::Datagram, to_device, queue_key)
                && matches!(pair.state, State::Receiving | State::Sending | State::SendFailed)
        });
        let taken = receiver.and_then(|pair| Some((pair.own_receives.as_mut()?.take(pair.record)?, *pair)));
        let Some(((index, list), pair)) = taken else {
            return self.usage(to_device).datagrams_dropped += 1;
        };
        let kind = if immediate.is_some() { opcode::RECEIVED_IMMEDIATE } else { opcode::RECEIVED };
        let (immediate, length) = (immediate.unwrap_or_default(), bytes.len());
        let entry = Entry { immediate, length, ..Entry::new(kind, to, &pair, index) };
        let syndrome = match self.check(&list, pair.domain, access::LOCAL_WRITE) {
            None => syndrome::LOCAL_PROTECTION,
            Some(room) if room.iter().map(|part| part.length).sum::<usize>() < length => syndrome::LOCAL_LENGTH,
            Some(room) => {
                scatter(bytes, &room);
                return self.complete(pair.receive_completions, &entry);
            }
        };
        self.complete(pair.receive_completions, &Entry { kind: opcode::RECEIVE_FAILED, syndrome, ..entry });
        self.fail(to);
    }

    pub(super) fn flush_own_receives(&mut self, handle: Handle) {
        while let Some(pair) = self.queue_pairs.get_mut(&handle)
            && let Some((index, _)) = pair.own_receives.as_mut().and_then(|queue| queue.take(pair.record))
        {
            let entry =
                Entry { syndrome: syndrome::FLUSHED, ..Entry::new(opcode::RECEIVE_FAILED, handle, pair, index) };
            let queue = pair.receive_completions;
            self.complete(queue, &entry);
        }
    }
}
