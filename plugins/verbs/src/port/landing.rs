//! Making sure that what a get has written to GPU memory has arrived there.
//!
//! A completion goes to host memory, and may get there first. Over PCIe only a read cannot pass the writes before it.
//! So when a get has completed, the adapter reads one of its bytes back, by writing it to the peer's sink.

use std::collections::VecDeque;

use laneway_plugin_api::Token;

use crate::sys::ibv_sge;

/// An operation with a request still to post.
#[derive(Clone, Copy)]
pub(super) enum Landing {
    /// A get, and the byte to read back.
    Get(Token, ibv_sge),
    /// A flush, which vouches for the gets before it.
    Flush(Token),
}

/// A link's landings, oldest first, and whether each is due.
#[derive(Default)]
pub(super) struct Landings(VecDeque<(Landing, bool)>);

impl Landings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, landing: Landing) {
        self.0.push_back((landing, matches!(landing, Landing::Flush(_))));
    }

    /// Notes that the oldest get under way has completed.
    pub fn arrive(&mut self) {
        if let Some((_, is_due)) = self.0.iter_mut().find(|(_, is_due)| !is_due) {
            *is_due = true;
        }
    }

    pub fn is_due(&self) -> bool {
        self.0.front().is_some_and(|&(_, is_due)| is_due)
    }

    pub fn take(&mut self) -> Option<Landing> {
        self.0.pop_front().map(|(landing, _)| landing)
    }
}
