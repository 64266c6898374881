//! Shared receive queues: a linked list through a ring, and a count of the entries that have been posted.

use std::os::fd::RawFd;

use super::completions::{Entry, opcode};
use super::execute::Setback;
use super::memory::{Named, scatter};
use super::request::data_segment;
use super::{Kind, Ring, Word, access, syndrome};
use crate::fabric::{Fabric, Handle, refuse};

/// The key that ends a list early.
const NO_KEY: u32 = 0x100;

/// The list of a receive.
pub(super) fn buffers(segments: &[u8]) -> Vec<Named> {
    segments.chunks(16).map(data_segment).take_while(|part| part.key != NO_KEY).collect()
}

pub struct ReceiveQueue {
    pub context: RawFd,
    domain: Handle,
    pub ring: Ring,
    record: Word,
    next: u16,
    taken: u16,
}

impl ReceiveQueue {
    pub fn new(context: RawFd, domain: Handle, ring: Ring, record: Word) -> ReceiveQueue {
        ReceiveQueue { context, domain, ring, record, next: 0, taken: 0 }
    }

    /// Takes a receive: its index and its list. The link to the next is read now, so it must be there by now.
    pub(super) fn take(&mut self) -> Option<(u16, Vec<Named>)> {
        let posted = (self.record.load() as u16).wrapping_sub(self.taken);
        if usize::from(posted.max(self.next)) >= self.ring.entries() {
            refuse(format_args!("{posted} receives start at {} in a ring of {}", self.next, self.ring.entries()));
        }
        let (index, entry) = (self.next, (posted > 0).then(|| self.ring.read(self.next.into(), self.ring.stride))?);
        (self.next, self.taken) = (u16::from_be_bytes([entry[2], entry[3]]), self.taken.wrapping_add(1));
        Some((index, buffers(&entry[16..])))
    }
}

impl Fabric {
    /// Gives a message to the queue pair or target `handle`.
    pub(super) fn receive(
        &mut self,
        handle: Handle,
        immediate: Option<[u8; 4]>,
        message: impl FnOnce() -> Vec<u8>,
    ) -> Result<(), Setback> {
        let pair = self.queue_pairs[&handle];
        let queue = pair.receives.and_then(|queue| self.receive_queues.get_mut(&queue)).ok_or(Setback::NotReady)?;
        let (domain, (index, list)) = (queue.domain, queue.take().ok_or(Setback::NotReady)?);
        let message = message();
        let kind = if immediate.is_some() { opcode::RECEIVED_IMMEDIATE } else { opcode::RECEIVED };
        let mut entry = Entry { immediate: immediate.unwrap_or_default(), ..Entry::new(kind, handle, &pair, index) };
        entry.length = message.len();

        let (own, told) = match self.check(&list, domain, access::LOCAL_WRITE) {
            None => (syndrome::LOCAL_PROTECTION, syndrome::REMOTE_OPERATION),
            Some(room) if room.iter().map(|part| part.length).sum::<usize>() < message.len() => {
                (syndrome::LOCAL_LENGTH, syndrome::INVALID_REQUEST)
            }
            Some(room) => {
                let stride = self.completion_queues[&pair.receive_completions].ring.stride;
                if pair.scatters && (1..=stride / 2).contains(&message.len()) {
                    entry.payload = &message;
                    self.usage(pair.device).scattered += 1;
                } else {
                    scatter(&message, &room);
                }
                self.complete(pair.receive_completions, &entry);
                return Ok(());
            }
        };
        self.complete(pair.receive_completions, &Entry { kind: opcode::RECEIVE_FAILED, syndrome: own, ..entry });
        if pair.kind == Kind::Connected {
            self.fail(handle);
        }
        Err(Setback::Syndrome(told))
    }
}
