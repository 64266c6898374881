//! Changing a queue pair's state, with exactly the attributes that Linux demands and allows.

use std::time::Duration;

use super::{Answer, Command};
use crate::adapter::{Attributes, Kind, State};
use crate::devices::Machine;
use crate::fabric::{Fabric, Handle};
use crate::usage::Route;

const STATE: u32 = 1;
const ACCESS: u32 = 1 << 3;
const PARTITION: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const QUEUE_KEY: u32 = 1 << 6;
const ADDRESS: u32 = 1 << 7;
const MTU: u32 = 1 << 8;
const TIMEOUT: u32 = 1 << 9;
const RETRIES: u32 = 1 << 10;
const NOT_READY_RETRIES: u32 = 1 << 11;
const RECEIVE_SEQUENCE: u32 = 1 << 12;
const READS_OUT: u32 = 1 << 13;
const NOT_READY_DELAY: u32 = 1 << 15;
const SEND_SEQUENCE: u32 = 1 << 16;
const READS_IN: u32 = 1 << 17;
const PEER: u32 = 1 << 20;

/// `struct ib_uverbs_modify_qp`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Modify {
    gid: [u8; 16],
    flow_label: u32,
    lid: u16,
    _before_class: [u8; 4],
    traffic_class: u8,
    _after_class: [u8; 3],
    is_global: u8,
    address_port: u8,
    _alternative: [u8; 32],
    handle: Handle,
    mask: u32,
    queue_key: u32,
    receive_sequence: u32,
    send_sequence: u32,
    peer: u32,
    rights: u32,
    _partitions: [u16; 2],
    state: u8,
    _assumed_state: u8,
    mtu: u8,
    _migration: [u8; 2],
    reads_out: u8,
    reads_in: u8,
    _not_ready_delay: u8,
    port: u8,
    timeout: u8,
    retries: u8,
    not_ready_retries: u8,
}

/// The attributes that a transition needs beside the state, and those that it allows.
fn rule(kind: Kind, from: State, to: State) -> Option<(u32, u32)> {
    use {Kind::*, State::*};
    const TO_SEND: u32 = TIMEOUT | RETRIES | NOT_READY_RETRIES | READS_OUT | SEND_SEQUENCE;
    Some(match (kind, from, to) {
        (Connected | Target { .. }, Reset, Init) => (PARTITION | PORT | ACCESS, 0),
        (Datagram, Reset, Init) => (PARTITION | PORT | QUEUE_KEY, 0),
        (Datagram, Init, Receiving) => (0, PARTITION | QUEUE_KEY),
        (Datagram, Receiving, Sending) => (SEND_SEQUENCE, QUEUE_KEY),
        (Datagram, SendFailed, Sending) => (0, QUEUE_KEY),
        (Initiator, Reset, Init) => (PARTITION | PORT, 0),
        (Connected, Init, Receiving) => {
            (ADDRESS | MTU | PEER | RECEIVE_SEQUENCE | READS_IN | NOT_READY_DELAY, ACCESS | PARTITION)
        }
        (Initiator, Init, Receiving) => (MTU, PARTITION | ADDRESS),
        (Target { .. }, Init, Receiving) => (ADDRESS | MTU | NOT_READY_DELAY, 0),
        (Connected, Receiving, Sending) => (TO_SEND, ACCESS | NOT_READY_DELAY),
        (Initiator, Receiving, Sending) => (TO_SEND, NOT_READY_DELAY),
        (Connected | Initiator | Datagram, _, Reset | Failed) if (from, to) != (Reset, Failed) => (0, 0),
        _ => return None,
    })
}

/// How long a queue pair tries to reach a peer that does not answer.
fn patience(timeout: u8, retries: u32, is_as_hardware: bool) -> Duration {
    if is_as_hardware {
        // A ConnectX's firmware raises a timeout below 16 to that, and doubles it.
        Duration::from_nanos(2 * (4096 << timeout.max(16))) * retries.max(1)
    } else {
        // Most tests should not wait for seconds.
        (Duration::from_nanos(4096 << timeout) * (retries + 1)).min(Duration::from_millis(100))
    }
}

impl Fabric {
    pub(super) fn modify_queue_pair(&mut self, command: &Command) -> Answer {
        let asked: Modify = command.get(0);
        let pair = self.queue_pairs.get_mut(&asked.handle).ok_or(libc::EINVAL)?;
        let to = [State::Reset, State::Init, State::Receiving, State::Sending, State::Failed]
            .into_iter()
            .find(|&state| state as u8 == asked.state)
            .ok_or(libc::EINVAL)?;
        let (needed, allowed) = rule(pair.kind, pair.state, to).ok_or(libc::EINVAL)?;
        let has = |attribute| asked.mask & attribute != 0;
        let most_reads = self.interference.most_dc_reads.filter(|_| pair.kind == Kind::Initiator).unwrap_or(16);
        let is_wrong = asked.mask & !allowed != needed | STATE
            || has(PORT) && asked.port != 1
            || has(MTU) && !(1..=5).contains(&asked.mtu)
            || has(ADDRESS) && (asked.address_port != 1 || pair.device.is_roce() && asked.is_global == 0)
            || has(READS_OUT) && asked.reads_out > most_reads
            || has(READS_IN) && asked.reads_in > 16;
        if is_wrong {
            return Err(libc::EINVAL);
        }

        let set = &mut pair.attributes;
        if has(ACCESS) {
            set.rights = asked.rights;
        }
        if has(QUEUE_KEY) {
            set.queue_key = asked.queue_key;
        }
        if has(PEER) {
            let route = Route { from: pair.device, flow_label: asked.flow_label, traffic_class: asked.traffic_class };
            self.routes.extend((asked.is_global != 0).then_some(route));
            set.peer_device = pair.device.route(asked.lid, (asked.is_global != 0).then_some(asked.gid));
            (set.peer, set.receive_sequence) = (asked.peer, asked.receive_sequence & 0xff_ffff);
        }
        if has(TIMEOUT) {
            let is_as_hardware = self.interference.keeps_hardware_time || Machine::chosen() == Machine::DgxRails;
            set.patience = patience(asked.timeout & 31, asked.retries.into(), is_as_hardware);
            (set.waits_for_receives, set.send_sequence) =
                (asked.not_ready_retries == 7, asked.send_sequence & 0xff_ffff);
        }
        match (pair.kind, to) {
            (_, State::Failed) => self.fail(asked.handle),
            (_, State::Reset) => {
                (pair.state, pair.attributes, pair.progress) = (to, Attributes::default(), Default::default());
                pair.own_receives.iter_mut().for_each(|queue| queue.taken = 0);
                self.busy.remove(&asked.handle);
            }
            (Kind::Target { .. }, State::Receiving) => {
                pair.state = to;
                // The length of the driver's reply, and the target's number.
                command.reply_at(8, &[16, asked.handle])?;
            }
            _ => pair.state = to,
        }
        Ok(())
    }
}
