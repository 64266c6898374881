//! A bound on links that have shown no secret yet.

use std::collections::VecDeque;

use super::Wiring;
use crate::key::LinkKey;

const MOST: usize = 1024;

/// Links from the network in the order in which they were accepted, some of which are known or gone by now.
pub(super) struct Unauthenticated {
    links: VecDeque<LinkKey>,
    limit: usize,
}

impl Default for Unauthenticated {
    /// They get at most a quarter of the process's descriptors.
    fn default() -> Unauthenticated {
        let quarter = laneway_plugin_api::system::descriptor_limit().and_then(|limit| usize::try_from(limit / 4).ok());
        Unauthenticated { links: VecDeque::new(), limit: quarter.unwrap_or(MOST).clamp(4, MOST) }
    }
}

impl Wiring<'_> {
    /// Counts a link that anyone may have opened. The oldest make room, so a flood cannot lock a real peer out: its
    /// hello follows at once, and if it is dropped before that it connects again.
    pub(super) fn note_unauthenticated(&mut self, link: LinkKey) {
        let Unauthenticated { links, limit } = &mut self.state.unauthenticated;
        let is_unknown = |link: &LinkKey| self.state.handshakes.get(*link).is_some_and(|it| !it.is_known);
        while links.front().is_some_and(|oldest| !is_unknown(oldest)) {
            links.pop_front();
        }
        if links.len() >= *limit {
            links.retain(is_unknown);
            for oldest in links.drain(..links.len().saturating_sub(*limit * 3 / 4)) {
                self.endpoints.transport.abort(oldest, "too many links are waiting to say who they are");
            }
        }
        links.push_back(link);
    }
}
