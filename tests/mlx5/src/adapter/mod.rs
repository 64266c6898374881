//! The software adapter: it notices doorbells, executes requests in turn, and writes completions.

mod completions;
mod datagrams;
mod delays;
mod execute;
mod memory;
mod paging;
mod receives;
mod request;

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

pub use completions::{CompletionQueue, syndrome};
pub use datagrams::{Fate, InFlight, OwnReceives};
pub use delays::Delayed;
pub use memory::{Backing, Region, Ring, Word, access};
pub use receives::ReceiveQueue;

use crate::devices::Device;
use crate::fabric::{Fabric, Handle, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Connected,
    Datagram,
    Initiator,
    Target { key: u64 },
}

/// As `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Reset = 0,
    Init = 1,
    Receiving = 2,
    Sending = 3,
    /// A datagram queue pair's request has failed. It still receives.
    SendFailed = 5,
    Failed = 6,
}

/// What transitions have set.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub rights: u32,
    pub queue_key: u32,
    pub peer_device: Option<Device>,
    pub peer: Handle,
    pub receive_sequence: u32,
    pub send_sequence: u32,
    /// How long it tries to reach a peer that does not answer.
    pub patience: Duration,
    /// Whether it tries for ever to send to a peer that has no receive posted.
    pub waits_for_receives: bool,
}

/// How far a send queue has got, in blocks.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    next: u16,
    /// What the doorbell record held at the last doorbell.
    rung: u16,
    /// When the request at `next` was first tried.
    since: Option<Instant>,
    /// That request has overtaken the one before it, and has only to complete.
    has_overtaken: bool,
}

#[derive(Clone, Copy)]
pub struct QueuePair {
    pub context: RawFd,
    pub device: Device,
    pub kind: Kind,
    /// The library's name for it in events.
    pub subject: u64,
    /// The library's name for it in completions.
    pub user_index: u32,
    pub domain: Handle,
    pub ring: Ring,
    pub record: Word,
    pub send_completions: Handle,
    pub receive_completions: Handle,
    pub receives: Option<Handle>,
    pub own_receives: Option<OwnReceives>,
    /// Whether short messages land in their completions.
    pub scatters: bool,
    pub state: State,
    pub attributes: Attributes,
    pub progress: Progress,
    /// The payload of its requests so far.
    pub carried: usize,
}

impl QueuePair {
    pub fn new(context: RawFd, device: Device, ring: Ring, record: Word) -> QueuePair {
        QueuePair {
            context,
            device,
            kind: Kind::Connected,
            subject: 0,
            user_index: 0,
            domain: 0,
            ring,
            record,
            send_completions: 0,
            receive_completions: 0,
            receives: None,
            own_receives: None,
            scatters: false,
            state: State::Reset,
            attributes: Attributes::default(),
            progress: Progress::default(),
            carried: 0,
        }
    }

    /// Reads the doorbell record, and tells whether there is work.
    fn read_record(&mut self) -> bool {
        // A queue that was reset may be rung for its neighbours before the library has cleared its record.
        if matches!(self.state, State::Sending | State::SendFailed | State::Failed) {
            self.progress.rung = self.record.next().load() as u16;
        }
        let blocks = self.progress.rung.wrapping_sub(self.progress.next);
        if usize::from(blocks) > self.ring.entries() {
            refuse(format_args!("{blocks} blocks were posted to a ring of {}", self.ring.entries()));
        }
        blocks > 0
    }
}

impl Fabric {
    /// Executes one request of each busy queue pair in turn, so that no order holds between them, until all wait.
    pub fn run(&mut self) {
        self.notice_doorbells();
        self.flush_receives();
        self.deliver_late_datagrams();
        while self.busy.clone().into_iter().rev().filter(|&handle| self.advance(handle)).count() > 0 {}
    }

    /// A register in plain memory keeps only its last doorbell, so that one counts for all who share the register.
    fn notice_doorbells(&mut self) {
        for (&descriptor, context) in &self.contexts {
            for (&register, sharers) in &context.registers {
                if memory::take_doorbell(register) | memory::take_doorbell(register + 256) {
                    let has_work =
                        |handle: &&Handle| self.queue_pairs.get_mut(handle).is_some_and(QueuePair::read_record);
                    self.busy.extend(sharers.iter().filter(has_work));
                }
            }
            if context.pages.get(&0).is_some_and(|page| memory::take_doorbell(page + completions::DOORBELL)) {
                for queue in self.completion_queues.values_mut().filter(|queue| queue.context == descriptor) {
                    queue.arm(&mut self.event_files);
                }
            }
        }
    }

    /// Puts a queue pair in the error state, in which its requests are flushed.
    pub fn fail(&mut self, handle: Handle) {
        let Some(pair) = self.queue_pairs.get_mut(&handle).filter(|pair| pair.state != State::Failed) else { return };
        pair.state = State::Failed;
        if pair.read_record() {
            self.busy.insert(handle);
        }
        self.stop_receiving(handle);
        self.flush_own_receives(handle);
    }

    fn raise(&mut self, handle: Handle, kind: u32) {
        let pair = &self.queue_pairs[&handle];
        self.event_files.entry(self.contexts[&pair.context].events).and_modify(|file| file.raise(pair.subject, kind));
    }
}
