//! Completion queues: their entries, their ownership bit and their events.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use super::request::Request;
use super::{QueuePair, Ring, Word};
use crate::fabric::{Fabric, Handle, refuse};
use crate::kernel::{EventFile, event};

/// Where the register that arms completion queues lies in a context's first doorbell page.
pub const DOORBELL: usize = 0x20;
/// What we leave in an arming record, to tell which queue the shared register was rung for.
const NOTICED: u32 = u32::MAX;
const INDEX_MASK: u32 = 0xff_ffff;

/// Why a request failed, as its completion says.
pub mod syndrome {
    /// A message was longer than its receive, or a datagram than the MTU.
    pub const LOCAL_LENGTH: u8 = 0x01;
    /// The queue pair does not take this kind of request.
    pub const LOCAL_OPERATION: u8 = 0x02;
    /// A local key was wrong.
    pub const LOCAL_PROTECTION: u8 = 0x04;
    /// The queue had failed before.
    pub const FLUSHED: u8 = 0x05;
    /// The peer found the request malformed.
    pub const INVALID_REQUEST: u8 = 0x12;
    /// A remote key was wrong.
    pub const REMOTE_ACCESS: u8 = 0x13;
    /// The peer failed by its own fault.
    pub const REMOTE_OPERATION: u8 = 0x14;
    /// The peer did not answer.
    pub const RETRIES_EXCEEDED: u8 = 0x15;
    /// The peer had no receive posted.
    pub const NOT_READY: u8 = 0x16;
}

pub mod opcode {
    pub const SENT: u8 = 0;
    pub const RECEIVED: u8 = 2;
    pub const RECEIVED_IMMEDIATE: u8 = 3;
    pub const SEND_FAILED: u8 = 13;
    pub const RECEIVE_FAILED: u8 = 14;
}

#[derive(Clone, Copy, Default)]
pub struct Entry<'a> {
    pub kind: u8,
    pub number: Handle,
    pub user_index: u32,
    /// A request's first block, or a receive's place in its ring.
    pub index: u16,
    pub request_opcode: u8,
    pub syndrome: u8,
    pub immediate: [u8; 4],
    pub length: usize,
    /// A message that lands in the entry itself.
    pub payload: &'a [u8],
}

impl Entry<'_> {
    pub fn new(kind: u8, number: Handle, pair: &QueuePair, index: u16) -> Self {
        Entry { kind, number, user_index: pair.user_index, index, ..Entry::default() }
    }

    /// `struct mlx5_cqe64`, after the 64 bytes that precede it if the payload needs them.
    fn encode(&self, owner: u8) -> Vec<u8> {
        let (format, start) = match self.payload.len() {
            0 => (0, 0),
            1..=32 => (4, 0),
            _ => (8, 64),
        };
        let mut bytes = vec![0; start + 64];
        bytes[..self.payload.len()].copy_from_slice(self.payload);
        let fields = &mut bytes[start..];
        fields[32..36].copy_from_slice(&self.user_index.to_be_bytes());
        fields[36..40].copy_from_slice(&self.immediate);
        fields[44..48].copy_from_slice(&(self.length as u32).to_be_bytes());
        // A good entry has the end of a timestamp where a bad one has its syndrome.
        fields[55] = if self.syndrome == 0 { 0xa7 } else { self.syndrome };
        fields[56..60].copy_from_slice(&(u32::from(self.request_opcode) << 24 | self.number).to_be_bytes());
        fields[60..62].copy_from_slice(&self.index.to_be_bytes());
        fields[63] = self.kind << 4 | format | owner;
        bytes
    }
}

pub struct CompletionQueue {
    pub context: RawFd,
    /// The library's name for it in events.
    pub subject: u64,
    pub channel: RawFd,
    pub ring: Ring,
    /// The count of entries consumed, and then the arming record.
    record: Word,
    produced: u32,
    events: u32,
    is_armed: bool,
}

impl CompletionQueue {
    pub fn new(context: RawFd, subject: u64, channel: RawFd, ring: Ring, record: Word) -> CompletionQueue {
        record.next().swap(NOTICED);
        CompletionQueue { context, subject, channel, ring, record, produced: 0, events: 0, is_armed: false }
    }

    /// Arming is ignored unless its sequence number shows that the client has taken every event so far. It fires at
    /// once if entries have come since those that it says the client has seen.
    pub fn arm(&mut self, files: &mut BTreeMap<RawFd, EventFile>) {
        let command = self.record.next().swap(NOTICED);
        if command != NOTICED && command >> 28 == self.events & 3 {
            self.is_armed = true;
            if command & INDEX_MASK != self.produced & INDEX_MASK {
                self.fire(files);
            }
        }
    }

    fn fire(&mut self, files: &mut BTreeMap<RawFd, EventFile>) {
        if std::mem::take(&mut self.is_armed) {
            self.events += 1;
            files.entry(self.channel).and_modify(|file| file.raise(self.subject, event::COMPLETION));
        }
    }
}

impl Fabric {
    pub(super) fn complete(&mut self, handle: Handle, entry: &Entry) {
        let Some(queue) = self.completion_queues.get_mut(&handle) else { return };
        let (position, entries) = (queue.produced as usize, queue.ring.entries());
        if (queue.produced.wrapping_sub(queue.record.load()) & INDEX_MASK) as usize >= entries {
            refuse(format_args!("a completion queue of {entries} entries has overrun"));
        }
        queue.ring.publish(position, &entry.encode((position / entries % 2) as u8));
        queue.produced = queue.produced.wrapping_add(1);
        queue.fire(&mut self.event_files);
    }

    pub(super) fn complete_request(&mut self, handle: Handle, request: &Request, failure: Option<u8>) {
        let pair = &self.queue_pairs[&handle];
        let kind = if failure.is_some() { opcode::SEND_FAILED } else { opcode::SENT };
        let entry = Entry {
            request_opcode: request.opcode,
            syndrome: failure.unwrap_or(0),
            length: request.remote.length,
            ..Entry::new(kind, handle, pair, pair.progress.next)
        };
        self.complete(pair.send_completions, &entry);
    }
}
