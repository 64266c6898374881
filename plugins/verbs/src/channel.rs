//! A completion channel, by which a sleeper hears of completions.

use std::os::fd::{AsFd, BorrowedFd};
use std::{io, ptr};

use laneway_plugin_api::{Code, Result};
use rustix::fs::{OFlags, fcntl_setfl};

use crate::sys::*;
use crate::{Adapter, Owned};

/// Its descriptor is readable while an armed completion queue has an event.
pub(crate) struct Channel {
    object: Owned<ibv_comp_channel>,
    library: &'static Library,
}

impl Channel {
    /// # Safety
    /// The channel must be dropped before the adapter.
    pub unsafe fn new(adapter: &Adapter) -> Result<Channel> {
        let (library, context) = (adapter.library, adapter.context.as_ptr());
        // SAFETY: the context is open, and the caller keeps it so.
        let object =
            unsafe { Owned::new((library.ibv_create_comp_channel)(context), library.ibv_destroy_comp_channel) }
                .map_err(|cause| Code::Exhausted.while_doing("make a completion channel", cause))?;
        let channel = Channel { object, library };
        fcntl_setfl(&channel, OFlags::NONBLOCK)
            .map_err(|cause| Code::Failed.while_doing("watch a completion channel", cause))?;
        Ok(channel)
    }

    pub fn as_ptr(&self) -> *mut ibv_comp_channel {
        self.object.as_ptr()
    }

    /// Takes one event if there is one, and returns its completion queue. Fails once the adapter has gone.
    pub fn take_event(&self) -> io::Result<Option<*mut ibv_cq>> {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and does not block, and a queue lasts until its event is acknowledged.
        unsafe {
            if (self.library.ibv_get_cq_event)(self.as_ptr(), &mut queue, &mut context) == 0 {
                (self.library.ibv_ack_cq_events)(queue, 1);
                return Ok(Some(queue));
            }
        }
        let cause = io::Error::last_os_error();
        if cause.kind() == io::ErrorKind::WouldBlock { Ok(None) } else { Err(cause) }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}
