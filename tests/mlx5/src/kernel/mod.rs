//! The mock kernel: the device file, and the commands that libibverbs writes to it.

mod command;
mod events;
mod queries;
mod queues;
mod regions;
mod transitions;

use std::os::fd::RawFd;
use std::ptr;

use command::{Command, code};
pub use events::{EventFile, event};

use crate::devices::Device;
use crate::fabric::{Context, Fabric, refuse};
use crate::usage::Route;

/// A failure is an `errno`.
type Answer = Result<(), i32>;

/// The offset, in pages of the device file, of the first doorbell page that is allocated on demand.
const PAGES_ON_DEMAND: usize = 6 << 8;

impl Fabric {
    pub fn open(&mut self, descriptor: RawFd, device: Device) {
        let context = Context { device, events: -1, pages: Default::default(), registers: Default::default() };
        self.contexts.insert(descriptor, context);
        crate::hooks::adopt(descriptor);
    }

    pub fn close(&mut self, descriptor: RawFd) {
        self.event_files.remove(&descriptor);
        let Some(context) = self.contexts.remove(&descriptor) else { return };
        self.land_writes(context.device);
        let owners = (self.queue_pairs.values().map(|pair| (pair.context, "a queue pair")))
            .chain(self.completion_queues.values().map(|queue| (queue.context, "a completion queue")))
            .chain(self.receive_queues.values().map(|queue| (queue.context, "a receive queue")));
        if let Some((_, leak)) = owners.into_iter().find(|&(owner, _)| owner == descriptor) {
            refuse(format_args!("a device was closed before {leak} was destroyed, whose memory is lost"));
        }
        self.regions.retain(|_, region| region.context != descriptor);
        for &page in context.pages.values() {
            // SAFETY: the mapping is our own, and no queue is left that points into it.
            unsafe { libc::munmap(page as _, 1) };
        }
    }

    /// Maps a page of doorbell registers twice, so that ours outlives the library's.
    pub fn map_doorbells(&mut self, descriptor: RawFd, page: usize, length: usize) -> usize {
        let is_refused = self.interference.lacks_doorbell_pages && page >= PAGES_ON_DEMAND;
        let Some(context) = self.contexts.get_mut(&descriptor).filter(|_| !is_refused) else {
            return libc::MAP_FAILED.addr();
        };
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED);
        // SAFETY: these are new mappings of a new file, which nothing else uses.
        unsafe {
            let file = libc::memfd_create(c"doorbells".as_ptr(), libc::MFD_CLOEXEC);
            libc::ftruncate(file, length as _);
            let [ours, theirs] = [(); 2].map(|()| libc::mmap(ptr::null_mut(), length, rights, flags, file, 0) as usize);
            libc::close(file);
            context.pages.insert(page, ours);
            theirs
        }
    }

    /// # Safety
    /// The addresses in the command are valid for as long as the kernel's interface says.
    pub unsafe fn command(&mut self, context: RawFd, bytes: &[u8]) -> Answer {
        // SAFETY: the caller vouches for the command.
        let command = unsafe { Command::parse(context, bytes) };
        match command.code {
            code::GET_CONTEXT => self.get_context(&command),
            code::QUERY_DEVICE => self.query_device(&command),
            code::QUERY_PORT => self.query_port(&command),
            code::ALLOC_PD => command.reply(&[self.new_handle(); 2]),
            code::CREATE_AH => self.create_address(&command),
            code::DEALLOC_PD | code::DESTROY_AH => Ok(()),
            code::REG_MR => self.register(&command),
            code::DEREG_MR => self.deregister(command.get(0)),
            code::CREATE_COMP_CHANNEL => command.reply(&self.new_event_file()),
            code::CREATE_CQ => self.create_completion_queue(&command),
            code::DESTROY_CQ => self.destroy_completion_queue(&command),
            code::CREATE_SRQ => self.create_receive_queue(&command),
            code::DESTROY_SRQ => self.destroy_receive_queue(&command),
            code::CREATE_QP => self.create_queue_pair(&command),
            code::MODIFY_QP | code::MODIFY_QP_EXTENDED => self.modify_queue_pair(&command),
            code::DESTROY_QP => self.destroy_queue_pair(&command),
            _ => Err(libc::EOPNOTSUPP),
        }
    }

    /// Resolves a global identifier to an Ethernet address.
    fn create_address(&mut self, command: &Command) -> Answer {
        let from = self.contexts[&command.context].device;
        let to = from.route(0, Some(command.get(16))).ok_or(libc::ETIMEDOUT)?;
        self.routes.push(Route { from, flow_label: command.get(32), traffic_class: command.get(38) });
        command.reply(&[self.new_handle(), 16])?;
        command.reply_at(8, &to.mac())
    }
}
