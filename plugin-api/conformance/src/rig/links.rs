//! Opening and closing links.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use laneway_plugin_api::host::Port;
use laneway_plugin_api::{Error, LinkId, Result, Token};

use super::frames::Frame;
use super::{NEAR, Rig};
use crate::Verdict;
use crate::report::{Check, applies_if, require};

/// Names a link for good, unlike its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct End(pub(super) usize);

/// What is known of a link.
#[derive(Default)]
pub(crate) struct Link {
    pub(crate) side: usize,
    pub(crate) id: LinkId,
    pub(crate) up: bool,
    pub(crate) down: Option<Error>,
    /// The listener and the peer that it was accepted with.
    pub(crate) accepted: Option<(u64, String)>,
    /// Frames that the peer has sent, and that have not arrived.
    pub(crate) expected: VecDeque<Frame>,
    pub(crate) pending_frames: u64,
    /// The bytes that the last frame left to be placed.
    pub(crate) unplaced: Vec<u8>,
    pub(super) placement: Option<Token>,
    pub(super) peer: Option<End>,
    pub(super) closed: bool,
}

impl Index<End> for Rig {
    type Output = Link;

    fn index(&self, end: End) -> &Link {
        &self.links[end.0]
    }
}

impl IndexMut<End> for Rig {
    fn index_mut(&mut self, end: End) -> &mut Link {
        &mut self.links[end.0]
    }
}

impl Rig {
    /// Connects the near side to the far one, and returns both ends once they are up.
    pub(crate) fn connect(&mut self) -> Check<(End, End)> {
        applies_if(self.is_transport, "it is no transport")?;
        let address = self.far_address()?;
        self.open_link(|port| port.connect(&address))
    }

    pub(crate) fn far_address(&mut self) -> Check<Vec<u8>> {
        let port = self.sides[self.far()].port.as_ref();
        port.map(|port| port.address().to_vec()).ok_or_else(|| Verdict::Failed("the far port is closed".into()))
    }

    /// As [`Rig::connect`], by any call that starts a link.
    pub(crate) fn open_link(&mut self, start: impl FnOnce(&mut Port) -> Result<LinkId>) -> Check<(End, End)> {
        let id = start(self.sides[NEAR].port()?)?;
        let near = self.add_link(NEAR, id)?;
        let far = End(near.0 + 1);
        self.until("a link to come up on both sides", |rig| match &rig[near].down {
            Some(why) => Err(Verdict::Failed(format!("a link did not come up: {why}"))),
            None => Ok(rig[near].up && rig.links.get(far.0).is_some_and(|far| far.up)),
        })?;
        (self[near].peer, self[far].peer) = (Some(far), Some(near));
        Ok((near, far))
    }

    /// Requires that a link which leads nowhere fails at once, or goes down without coming up.
    pub(crate) fn fail_to_open(&mut self, start: impl FnOnce(&mut Port) -> Result<LinkId>) -> Check {
        let Ok(id) = start(self.sides[NEAR].port()?) else { return Ok(()) };
        let end = self.add_link(NEAR, id)?;
        self.until_down(end)?;
        require!(!self[end].up, "a link that leads nowhere came up");
        Ok(())
    }

    pub(crate) fn close(&mut self, end: End, graceful: bool) -> Check {
        self[end].closed = true;
        let (port, link) = self.port_of(end)?;
        port.close(link, graceful);
        Ok(())
    }

    pub(crate) fn until_down(&mut self, end: End) -> Check {
        self.until("a link to be reported down", |rig| Ok(rig[end].down.is_some()))
    }

    /// Polls only this link's side from now on, or all sides again.
    pub(crate) fn poll_only(&mut self, end: Option<End>) {
        let only = end.map(|end| self[end].side);
        for (at, side) in self.sides.iter_mut().enumerate() {
            side.stalled = only.is_some_and(|only| only != at);
        }
    }

    pub(crate) fn port_of(&mut self, end: End) -> Check<(&mut Port, LinkId)> {
        let Link { side, id, .. } = self[end];
        Ok((self.sides[side].port()?, id))
    }

    pub(crate) fn add_link(&mut self, side: usize, id: LinkId) -> Check<End> {
        let end = End(self.links.len());
        self.links.push(Link { side, id, ..Link::default() });
        require!(self.sides[side].live_links.insert(id, end).is_none(), "link {id} was given out before it was free");
        Ok(end)
    }

    /// Carries a set-up message to the other side.
    pub(super) fn relay(&mut self, from: End, message: &[u8]) -> Check {
        if self[from].closed {
            return Ok(());
        }
        if let Some(peer) = self[from].peer {
            let (port, link) = self.port_of(peer)?;
            port.setup(Some(link), message)?;
        } else {
            let far = self.far();
            let id = self.sides[far].port()?.setup(None, message)?;
            let peer = self.add_link(far, id)?;
            (self[from].peer, self[peer].peer) = (Some(peer), Some(from));
        }
        Ok(())
    }
}
