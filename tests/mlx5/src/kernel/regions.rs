//! Registering memory.

use std::os::fd::RawFd;

use super::{Answer, Command};
use crate::adapter::{Backing, Region, access};
use crate::fabric::Fabric;

/// `struct ib_uverbs_ioctl_hdr`, which its attributes follow.
#[repr(C)]
pub struct Call {
    _length: u16,
    object_and_method: [u16; 2],
    attributes: u16,
    _driver: [u64; 2],
}

/// `struct ib_uverbs_attr`. A short input is its data, and an output is where its data points.
#[repr(C)]
struct Attribute {
    id: u16,
    length: u16,
    _about: [u16; 2],
    data: u64,
}

impl Call {
    const ADVISE: [u16; 2] = [7, 2];
    const REGISTER_DMABUF: [u16; 2] = [7, 4];
}

impl Fabric {
    pub(super) fn register(&mut self, command: &Command) -> Answer {
        let (start, length, address): (usize, usize, usize) = (command.get(0), command.get(8), command.get(16));
        let (domain, rights): (u32, u32) = (command.get(24), command.get(28));
        let backing = match rights & access::ON_DEMAND {
            _ if start != address => return Err(libc::EINVAL),
            0 => Backing::Pinned,
            _ if self.interference.offers_paging && !self.interference.refuses_paging => {
                Backing::Paged(Default::default())
            }
            _ => return Err(libc::EOPNOTSUPP),
        };
        let key = self.add_region(Region { context: command.context, domain, start, length, rights, backing })?;
        command.reply(&[key, key, key])
    }

    pub(super) fn deregister(&mut self, key: u32) -> Answer {
        let region = self.regions.remove(&key).ok_or(libc::EINVAL)?;
        if matches!(region.backing, Backing::Buffer { .. }) {
            self.land_writes(self.contexts[&region.context].device);
        }
        Ok(())
    }

    /// Answers the ioctls that have no command to fall back on. Refused the others, the library writes its commands.
    ///
    /// # Safety
    /// The call is as the kernel's interface demands.
    pub unsafe fn call(&mut self, context: RawFd, call: *mut Call) -> Answer {
        // SAFETY: the caller vouches for the header and for the attributes behind it.
        unsafe {
            let attributes = std::slice::from_raw_parts_mut(call.add(1).cast::<Attribute>(), (*call).attributes.into());
            match (*call).object_and_method {
                Call::ADVISE => self.prefetch(attributes),
                Call::REGISTER_DMABUF => self.register_dmabuf(context, attributes),
                _ => Err(libc::ENOTTY),
            }
        }
    }

    /// A prefetch that the caller does not wait for loses the race with the first request.
    ///
    /// # Safety
    /// As for [`Fabric::call`].
    unsafe fn prefetch(&mut self, attributes: &[Attribute]) -> Answer {
        const NO_FAULT: u32 = 2;
        const FLUSH: u32 = 1;
        let get = |id| attributes.iter().find(|it| it.id == id).ok_or(libc::EINVAL);
        let (advice, flags, list) = (get(1)?.data as u32, get(2)?.data as u32, get(3)?);
        // SAFETY: the caller vouches for the list, of `struct ibv_sge`.
        let list = unsafe { std::slice::from_raw_parts(list.data as *const [u64; 2], usize::from(list.length) / 16) };
        for &[start, rest] in list {
            let (start, length, key) = (start as usize, rest as u32 as usize, (rest >> 32) as u32);
            let Some(Region { backing: Backing::Paged(present), .. }) = self.regions.get_mut(&key) else {
                return Err(libc::EINVAL);
            };
            match (flags, advice) {
                (FLUSH, NO_FAULT) => present.map_resident(start, length),
                (FLUSH, _) => _ = present.map(start, length),
                _ => {}
            }
        }
        Ok(())
    }

    /// Any file passes for a dma-buf.
    ///
    /// # Safety
    /// As for [`Fabric::call`].
    unsafe fn register_dmabuf(&mut self, context: RawFd, attributes: &mut [Attribute]) -> Answer {
        let get = |id| attributes.iter().find(|it| it.id == id).map_or(0, |it| it.data as usize);
        let [domain, offset, length, start, file, rights, local_key, remote_key] = [1, 2, 3, 4, 5, 6, 7, 8].map(get);
        let backing = Backing::map(file as RawFd, offset, length)?;
        let key =
            self.add_region(Region { context, domain: domain as u32, start, length, rights: rights as u32, backing })?;
        attributes.iter_mut().filter(|it| it.id == 0).for_each(|handle| handle.data = key.into());
        // SAFETY: the caller vouches for the outputs.
        [local_key, remote_key].into_iter().for_each(|output| unsafe { (output as *mut u32).write(key) });
        Ok(())
    }

    fn add_region(&mut self, region: Region) -> Result<u32, i32> {
        let is_written = region.rights & (access::WRITE | access::ATOMIC) != 0;
        if region.length == 0 || is_written && region.rights & access::LOCAL_WRITE == 0 {
            return Err(libc::EINVAL);
        }
        let usage = self.usage(self.contexts[&region.context].device);
        usage.registrations += 1;
        usage.registered_bytes += region.length;
        let key = self.new_handle();
        self.regions.insert(key, region);
        Ok(key)
    }
}
