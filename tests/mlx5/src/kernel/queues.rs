//! Creating and destroying queues. Each command has the core's fields and then the driver's.

use super::queries::{REGISTER, SHARED_REGISTERS};
use super::{Answer, Command, PAGES_ON_DEMAND};
use crate::adapter::{CompletionQueue, Kind, OwnReceives, QueuePair, ReceiveQueue, Ring, Word};
use crate::fabric::{Fabric, Handle};

/// Where a page's doorbell registers start.
const FIRST_REGISTER: usize = 0x800;

#[repr(C)]
#[derive(Clone, Copy)]
struct CreateCompletionQueue {
    subject: u64,
    last_entry: u32,
    vector: u32,
    channel: i32,
    reserved: u32,
    ring: usize,
    record: usize,
    stride: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct CreateReceiveQueue {
    subject: u64,
    domain: Handle,
    last_entry: u32,
    list_entries: u32,
    limit: u32,
    ring: usize,
    record: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct CreateQueuePair {
    subject: u64,
    domain: Handle,
    send_completions: Handle,
    receive_completions: Handle,
    receives: Handle,
    limits: [u32; 5],
    signals_all: u8,
    kind: u8,
    has_receives: u8,
    ring: usize,
    record: usize,
    blocks: u32,
    own_receives: u32,
    /// The logarithm of each one's size.
    own_receive_shift: u32,
    flags: u32,
    user_index: u32,
    register: u32,
    access_key: u64,
}

impl CreateQueuePair {
    const CONNECTED: u8 = 2;
    const DATAGRAM: u8 = 4;
    const DRIVER: u8 = 0xff;

    const SCATTERS: u32 = 1 << 1;
    const NAMES_REGISTER: u32 = 1 << 3;
    const TARGET: u32 = 1 << 4;
    const INITIATOR: u32 = 1 << 5;
}

impl Fabric {
    pub(super) fn create_completion_queue(&mut self, command: &Command) -> Answer {
        let asked: CreateCompletionQueue = command.get(0);
        let ring = Ring::new(asked.ring, asked.last_entry + 1, asked.stride as usize);
        let queue = CompletionQueue::new(command.context, asked.subject, asked.channel, ring, Word(asked.record));
        let handle = self.new_handle();
        self.completion_queues.insert(handle, queue);
        command.reply(&[handle, asked.last_entry, handle])
    }

    pub(super) fn destroy_completion_queue(&mut self, command: &Command) -> Answer {
        let handle: Handle = command.get(0);
        if self.queue_pairs.values().any(|pair| [pair.send_completions, pair.receive_completions].contains(&handle)) {
            return Err(libc::EBUSY);
        }
        let queue = self.completion_queues.remove(&handle).ok_or(libc::EINVAL)?;
        command.reply(&self.forget_events(queue.channel, queue.subject))
    }

    pub(super) fn create_receive_queue(&mut self, command: &Command) -> Answer {
        let asked: CreateReceiveQueue = command.get(0);
        let stride = (16 + 16 * asked.list_entries as usize).next_power_of_two().max(32);
        let ring = Ring::new(asked.ring, asked.last_entry + 1, stride);
        let handle = self.new_handle();
        self.receive_queues.insert(handle, ReceiveQueue::new(command.context, asked.domain, ring, Word(asked.record)));
        command.reply(&[handle, asked.last_entry, asked.list_entries, 0, handle])
    }

    pub(super) fn destroy_receive_queue(&mut self, command: &Command) -> Answer {
        let handle: Handle = command.get(0);
        if self.queue_pairs.values().any(|pair| pair.receives == Some(handle)) {
            return Err(libc::EBUSY);
        }
        self.receive_queues.remove(&handle).map(drop).ok_or(libc::EINVAL)
    }

    pub(super) fn create_queue_pair(&mut self, command: &Command) -> Answer {
        use CreateQueuePair as Asked;
        let asked: Asked = command.get(0);
        if self.interference.is_broadcom && asked.limits[4] > 128 {
            self.usage(self.contexts[&command.context].device).queue_pairs_refused += 1;
            return Err(libc::EINVAL);
        }
        let kind = match (asked.kind, asked.flags & (Asked::TARGET | Asked::INITIATOR), asked.has_receives) {
            (Asked::DATAGRAM, 0, 0) if asked.own_receives != 0 => Kind::Datagram,
            _ if asked.own_receives != 0 || asked.kind == Asked::DATAGRAM => return Err(libc::EOPNOTSUPP),
            (Asked::CONNECTED, 0, _) => Kind::Connected,
            _ if self.interference.lacks_dc => return Err(libc::EOPNOTSUPP),
            (Asked::DRIVER, Asked::INITIATOR, _) => Kind::Initiator,
            (Asked::DRIVER, Asked::TARGET, 1) => Kind::Target { key: asked.access_key },
            _ => return Err(libc::EINVAL),
        };
        let handle = self.new_handle();
        let (page, register) = match asked.flags & Asked::NAMES_REGISTER {
            0 => (0, 1 + handle % (SHARED_REGISTERS - 1)),
            _ => (PAGES_ON_DEMAND, asked.register),
        };
        let (page, within) = (page + register as usize / 2, register as usize % 2);
        let context = self.contexts.get_mut(&command.context).ok_or(libc::EBADF)?;
        let is_target = matches!(kind, Kind::Target { .. });
        if !is_target {
            let address = context.pages.get(&page).ok_or(libc::EINVAL)? + FIRST_REGISTER + within * REGISTER;
            context.registers.entry(address).or_default().push(handle);
        }
        // The receive ring comes first in the buffer.
        let receive_ring = Ring::new(asked.ring, asked.own_receives, 1 << asked.own_receive_shift);
        let pair = QueuePair {
            own_receives: (asked.own_receives != 0).then_some(OwnReceives { ring: receive_ring, taken: 0 }),
            kind,
            subject: asked.subject,
            domain: asked.domain,
            send_completions: asked.send_completions,
            receive_completions: asked.receive_completions,
            receives: (asked.has_receives != 0).then_some(asked.receives),
            user_index: asked.user_index,
            scatters: asked.flags & Asked::SCATTERS != 0,
            ..QueuePair::new(
                command.context,
                context.device,
                Ring::new(asked.ring + receive_ring.length, asked.blocks, 64),
                Word(asked.record),
            )
        };
        self.queue_pairs.insert(handle, pair);
        self.usage(pair.device).queue_pairs_made += 1;
        // A target has no number until it is ready to receive.
        command.reply(&[handle, if is_target { 0 } else { handle }])?;
        command.reply_at(8, &asked.limits)?;
        // The library counts four registers to a page, of which two are never given out.
        command.reply_at(32, &(register / 2 * 4 + register % 2))
    }

    pub(super) fn destroy_queue_pair(&mut self, command: &Command) -> Answer {
        let handle: Handle = command.get(0);
        let pair = self.queue_pairs.remove(&handle).ok_or(libc::EINVAL)?;
        self.busy.remove(&handle);
        let context = self.contexts.get_mut(&pair.context).ok_or(libc::EBADF)?;
        context.registers.retain(|_, sharers| {
            sharers.retain(|&sharer| sharer != handle);
            !sharers.is_empty()
        });
        let events = context.events;
        command.reply(&self.forget_events(events, pair.subject))
    }
}
