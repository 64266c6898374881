//! What hardware does later than a client might think, where a test asks for that.

use std::time::Instant;

use super::completions::{Entry, opcode};
use super::memory::{Checked, copy, scatter};
use super::syndrome;
use crate::devices::Device;
use crate::fabric::{Fabric, Handle};
use crate::kernel::event;

#[derive(Default)]
pub struct Delayed {
    /// Bytes that an adapter has written, and that have yet to reach a GPU's memory.
    writes: Vec<(Device, Vec<u8>, Vec<Checked>)>,
    /// Failed queue pairs that have a receive to flush: when they will, and its place in the ring.
    flushes: Vec<(Instant, Handle, u16)>,
}

impl Fabric {
    /// Moves bytes that one adapter reads to where another writes them.
    pub(super) fn transfer(&mut self, (reader, from): (Device, &[Checked]), (writer, to): (Device, &[Checked])) {
        // A read cannot pass the writes that went the same way before it.
        if from.iter().any(|part| part.is_on_gpu) {
            self.land_writes(reader);
        }
        if self.interference.delays_gpu_writes && to.iter().any(|part| part.is_on_gpu) {
            self.delayed.writes.push((writer, from.iter().flat_map(|part| part.read()).collect(), to.into()));
        } else {
            copy(from, to);
        }
    }

    /// Lets all that an adapter has written reach the GPUs.
    pub(crate) fn land_writes(&mut self, device: Device) {
        for (_, bytes, to) in self.delayed.writes.extract_if(.., |write| write.0 == device) {
            scatter(&bytes, &to);
        }
    }

    /// Ends the receiving of a queue pair that has failed, perhaps amid a message.
    pub(super) fn stop_receiving(&mut self, handle: Handle) {
        let Some(queue) = self.queue_pairs[&handle].receives else { return };
        let (delay, is_broadcom) = (self.interference.flush_delay, self.interference.is_broadcom);
        let queue = self.receive_queues.get_mut(&queue).filter(|_| delay.is_some() || is_broadcom);
        match queue.and_then(|queue| queue.take()).zip(delay) {
            Some(((index, _), delay)) => self.delayed.flushes.push((Instant::now() + delay, handle, index)),
            None => self.raise(handle, event::LAST_REQUEST_REACHED),
        }
    }

    /// Flushes the receives that are due. That of a queue pair which has been destroyed is lost.
    pub(super) fn flush_receives(&mut self) {
        let due: Vec<_> = self.delayed.flushes.extract_if(.., |flush| flush.0 <= Instant::now()).collect();
        for (_, handle, index) in due {
            let Some(&pair) = self.queue_pairs.get(&handle) else { continue };
            let entry =
                Entry { syndrome: syndrome::FLUSHED, ..Entry::new(opcode::RECEIVE_FAILED, handle, &pair, index) };
            self.complete(pair.receive_completions, &entry);
            self.raise(handle, event::LAST_REQUEST_REACHED);
        }
    }
}
