//! What a device says of itself. The limits are about those of a ConnectX-5.

use super::{Answer, Command};
use crate::fabric::Fabric;

/// The bytes of a doorbell register, which has two BlueFlame buffers.
pub const REGISTER: usize = 512;
/// The registers that a context has from the start, two to a page, which its queue pairs share.
pub const SHARED_REGISTERS: u32 = 4;

impl Fabric {
    /// Replies with `ib_uverbs_get_context_resp` and `mlx5_ib_alloc_ucontext_resp`.
    pub(super) fn get_context(&mut self, command: &Command) -> Answer {
        let events = self.new_event_file();
        self.contexts.entry(command.context).and_modify(|context| context.events = events);
        command.reply(&[events, 1])?;
        // Queue pairs, the size and number of registers, and a cache line.
        command.reply_at(8, &[1 << 18, REGISTER as u32, SHARED_REGISTERS, 64])?;
        // The longest send and receive requests.
        command.reply_at(24, &[1024_u16, 512])?;
        // The depths of send, receive and shared receive queues.
        command.reply_at(28, &[32768_u32; 3])?;
        // Ports.
        command.reply_at(40, &1_u16)?;
        // Completions of version 1, and driver fields in the replies about devices and addresses.
        command.reply_at(52, &[1_u8, 3])?;
        // The logarithm of a doorbell page's size, how many a system page holds, and registers on demand.
        command.reply_at(64, &[12_u32, 1, 1024])
    }

    /// Replies with `ib_uverbs_ex_query_device_resp` and `mlx5_ib_query_device_resp`.
    pub(super) fn query_device(&self, command: &Command) -> Answer {
        const CORE_LENGTH: u32 = 304;
        let guid = u128::from_be_bytes(self.contexts[&command.context].device.gid()) as u64;
        // Two identifiers, the largest region, and page sizes.
        command.reply_at(8, &[guid.to_be(), guid.to_be(), u64::MAX, !0xfff])?;
        let vendor: u32 = if self.interference.is_broadcom { 0x14e4 } else { 0x02c9 };
        // Vendor, part, revision, queue pairs, their depth, flags, and list entries in general and for reads.
        command.reply_at(40, &[vendor, 0x1017, 0, 1 << 18, 32768, 0, 30, 30])?;
        // Completion queues, their depth, regions and domains.
        command.reply_at(72, &[1_u32 << 24, (1 << 22) - 1, 1 << 24, 1 << 23])?;
        // Five limits on reads in flight, and atomics that are so within the adapter.
        command.reply_at(88, &[16_u32, 0, 1 << 22, 16, 0, 1])?;
        // Shared receive queues, their depth and their list entries.
        command.reply_at(156, &[1_u32 << 23, 32767, 31])?;
        // Partition keys, an acknowledgement's delay, and ports.
        command.reply_at(168, &1_u16)?;
        command.reply_at(170, &[16_u8, 1])?;
        command.reply_at(180, &CORE_LENGTH)?;
        if self.interference.offers_paging {
            // Paging on demand, for every operation of a connected queue pair.
            command.reply_at(184, &[1_u64, 0x1f])?;
        }
        // A DC target can scatter into completions. A caller that left no room for this does not care.
        command.reply_at(CORE_LENGTH as usize + 60, &8_u32).or(Ok(()))
    }

    /// Replies with `ib_uverbs_query_port_resp`.
    pub(super) fn query_port(&self, command: &Command) -> Answer {
        if command.get::<u8>(0) != 1 {
            return Err(libc::EINVAL);
        }
        let device = self.contexts[&command.context].device;
        let (state, physical_state) =
            if self.interference.is_unplugged[usize::from(device.0)] { (1, 3) } else { (4, 5) };
        let (link_layer, needs_global_route) = if device.is_roce() { (2, 1) } else { (1, 0) };
        // The longest message, two error counters, and global identifiers.
        command.reply_at(4, &[1_u32 << 30, 0, 0, 1])?;
        // Partition keys, and the local identifier.
        let shift = if self.interference.is_renumbered[usize::from(device.0)] { 0x1000 } else { 0 };
        command.reply_at(20, &[1, device.lid() + shift])?;
        command.reply_at(26, &[state, 5_u8, device.mtu()])?;
        let [width, speed] = device.width_and_speed();
        command.reply_at(34, &[width, speed, physical_state, link_layer, needs_global_route])
    }
}
