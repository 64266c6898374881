//! An adapter's events. Whichever worker reads one must tell the others, so each becomes a count that all can see.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::Adapter;
use crate::QueuePair;
use crate::sys::*;

pub(crate) struct Health {
    /// How often each port has gone down.
    outages: [AtomicU32; 256],
    /// When the last outage of each port was heard of.
    went_down: Mutex<BTreeMap<u32, Instant>>,
    faults: AtomicU32,
    doubts: AtomicU32,
    /// How often the addresses of any port have changed.
    changes: AtomicU32,
    /// False from a wait in vain for a stopped queue pair's last receive, until the driver does tell of one.
    pub tells_of_last_receives: AtomicBool,
}

/// What has happened so far to one port of an adapter. Only a change means anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Condition {
    /// The port went down.
    pub outages: u32,
    /// The adapter, or a queue that many links share, failed.
    pub faults: u32,
    /// Some queue pair failed, perhaps with no completion to show it.
    pub doubts: u32,
}

impl Health {
    pub(super) fn new() -> Health {
        let [faults, doubts, changes] = Default::default();
        Health {
            outages: [const { AtomicU32::new(0) }; 256],
            went_down: Mutex::default(),
            faults,
            doubts,
            changes,
            tells_of_last_receives: true.into(),
        }
    }

    /// Whether nothing has happened that could have taken a port down or changed its address.
    pub fn is_undisturbed(&self, port: u8) -> bool {
        self.of(port).outages == 0 && self.changes.load(Relaxed) == 0
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, Instant>> {
        self.went_down.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn last_outage(&self, port: u8) -> Option<Instant> {
        self.lock().get(&port.into()).copied()
    }

    pub fn of(&self, port: u8) -> Condition {
        let outages = self.outages[usize::from(port)].load(Relaxed);
        Condition { outages, faults: self.faults.load(Relaxed), doubts: self.doubts.load(Relaxed) }
    }
}

impl Adapter {
    /// Counts the events that are waiting.
    pub(crate) fn read_events(&self) {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (self.library.ibv_get_async_event)(self.context.as_ptr(), &mut event) } == 0 {
            let count = match event.event_type {
                IBV_EVENT_PORT_ERR => {
                    // SAFETY: the element is a union, which for this event starts with the port's number.
                    let port = unsafe { (&raw const event.element).cast::<u32>().read() };
                    self.health.lock().insert(port, Instant::now());
                    self.health.outages.get(port as usize)
                }
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => Some(&self.health.faults),
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => Some(&self.health.doubts),
                IBV_EVENT_LID_CHANGE | IBV_EVENT_GID_CHANGE | IBV_EVENT_PKEY_CHANGE => Some(&self.health.changes),
                IBV_EVENT_QP_LAST_WQE_REACHED => {
                    // SAFETY: the element is a queue pair, which lasts until the event is acknowledged.
                    unsafe { QueuePair::note_last_receive(event.element.cast()) };
                    self.health.tells_of_last_receives.store(true, Relaxed);
                    None
                }
                _ => None,
            };
            count.map(|count| count.fetch_add(1, Relaxed));
            // SAFETY: the event was just taken. Until it is acknowledged, its object cannot be destroyed.
            unsafe { (self.library.ibv_ack_async_event)(&mut event) };
        }
    }
}
