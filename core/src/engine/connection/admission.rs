//! A bound on links that have shown no secret yet.

use std::collections::VecDeque;

use crate::engine::{Engine, LinkKey};

const MAX_STRANGERS: usize = 1024;

/// Links from the network in the order in which they were accepted, some of which are known or gone by now.
pub(in crate::engine) struct Strangers {
    links: VecDeque<LinkKey>,
    limit: usize,
}

impl Default for Strangers {
    /// Strangers get at most a quarter of the process's descriptors.
    fn default() -> Strangers {
        let quarter = crate::limits::descriptors().and_then(|limit| usize::try_from(limit / 4).ok());
        Strangers { links: VecDeque::new(), limit: quarter.unwrap_or(MAX_STRANGERS).clamp(4, MAX_STRANGERS) }
    }
}

impl Engine {
    /// Counts a link that anyone may have opened. The oldest make room, so a flood cannot lock a real peer out: its
    /// hello follows at once, and if it is dropped before that it connects again.
    pub(in crate::engine) fn note_stranger(&mut self, link: LinkKey) {
        let Strangers { links, limit } = &mut self.strangers;
        let is_stranger = |link: &LinkKey| self.links.get(*link).is_some_and(|link| !link.is_known);
        while links.front().is_some_and(|oldest| !is_stranger(oldest)) {
            links.pop_front();
        }
        if links.len() >= *limit {
            links.retain(is_stranger);
            let surplus = links.len().saturating_sub(*limit * 3 / 4);
            for oldest in links.drain(..surplus).collect::<Vec<_>>() {
                self.break_link(oldest, "too many links are waiting to say who they are");
            }
        }
        self.strangers.links.push_back(link);
    }
}
