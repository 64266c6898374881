//! What each device has been used for.

use crate::adapter::{Backing, Region, access};
use crate::devices::Device;
use crate::fabric::{Fabric, Handle};

/// The payload from which a queue pair counts as loaded.
const LOAD: usize = 64 << 10;

/// What a device has done since the [`Control`](crate::Control) was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The payload that its own requests have sent, read or written.
    pub bytes: usize,
    /// The payload of the requests that it has answered.
    pub served_bytes: usize,
    /// Its queue pairs and initiators whose own requests have carried 64 KiB or more.
    pub loaded_queue_pairs: usize,
    /// The queue pairs, initiators and targets that were made on it.
    pub queue_pairs_made: usize,
    /// The registrations that were made on it.
    pub registrations: usize,
    /// Their lengths.
    pub registered_bytes: usize,
    /// The queue pairs that it refused for what they would take inline.
    pub queue_pairs_refused: usize,
    /// The pages that it had to wait for amid a request.
    pub page_faults: usize,
    /// The messages that it has put in their completions.
    pub scattered: usize,
    /// The datagrams that it has sent.
    pub datagrams_sent: usize,
    /// Those of them whose address led nowhere.
    pub datagrams_unrouted: usize,
    /// The datagrams that reached it, and found no queue pair with their key and a receive.
    pub datagrams_dropped: usize,
}

/// The global header of a connected queue pair or an address handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The device that sends with it.
    pub from: Device,
    /// What RoCE v2 makes the source port from.
    pub flow_label: u32,
    /// The traffic class.
    pub traffic_class: u8,
}

/// A live registration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    /// Its key, both local and remote.
    pub key: u32,
    /// Its addresses.
    pub range: std::ops::Range<usize>,
    /// Whether a peer may read it.
    pub remote_read: bool,
    /// Whether a peer may write it.
    pub remote_write: bool,
    /// Whether a peer may apply atomics to it.
    pub remote_atomic: bool,
    /// Whether it is of a dma-buf.
    pub is_dmabuf: bool,
    /// Whether PCIe may reorder its accesses. The library tells that only of a dma-buf.
    pub is_relaxed: bool,
}

impl Registration {
    pub(crate) fn of(key: Handle, region: &Region) -> Registration {
        let has = |right| region.rights & right != 0;
        Registration {
            key,
            range: region.start..region.start + region.length,
            remote_read: has(access::READ),
            remote_write: has(access::WRITE),
            remote_atomic: has(access::ATOMIC),
            is_relaxed: has(access::RELAXED),
            is_dmabuf: matches!(region.backing, Backing::Buffer { .. }),
        }
    }
}

impl Fabric {
    pub(crate) fn usage(&mut self, device: Device) -> &mut Usage {
        self.usage.entry(device).or_default()
    }

    /// Counts the payload of a request that has succeeded.
    pub(crate) fn count_payload(&mut self, sender: Handle, to: Device, length: usize) {
        let Some(pair) = self.queue_pairs.get_mut(&sender) else { return };
        let (from, before) = (pair.device, pair.carried);
        pair.carried += length;
        self.usage(to).served_bytes += length;
        let usage = self.usage(from);
        usage.bytes += length;
        usage.loaded_queue_pairs += usize::from(before < LOAD && before + length >= LOAD);
    }
}
