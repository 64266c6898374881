//! Frames and bulk data. A frame waits in its sender's outbox while it is pending, and then in the peer's inbox.

use std::collections::VecDeque;

use laneway_plugin_api::abi::MIN_FRAME;
use laneway_plugin_api::{Class, Code, DeviceFlags, Head, LinkId, Operation, Posted, Result, Span, Token};

use super::{At, News};
use crate::Call;
use crate::faults::Doom;
use crate::limits::{Side, classes};
use crate::memory::total;
use crate::state::{Delay, State};

#[derive(Default)]
pub(super) struct Queues {
    pub(super) outbox: VecDeque<Frame>,
    pub(super) inbox: VecDeque<Frame>,
    /// What the last frame left to be placed.
    pub(super) unplaced: Vec<u8>,
    pub(super) placement: Option<Placement>,
}

pub(super) struct Frame {
    pub(super) head: Head,
    /// What the event carries.
    pub(super) data: Vec<u8>,
    pub(super) unplaced: Vec<u8>,
    pub(super) delay: Delay,
    /// It arrives even if its sender is killed: it is within a host, or has been flushed.
    pub(super) is_safe: bool,
    /// The body of a bulk send, until it has been read.
    body: Option<Transfer>,
}

/// The user's memory in a bulk send or a placement.
struct Transfer {
    token: Token,
    spans: Vec<Span>,
    delay: Delay,
    doom: Doom,
}

pub(super) struct Placement {
    into: Transfer,
    written: usize,
}

impl Queues {
    pub(super) fn drop_input(&mut self) {
        *self = Queues { outbox: std::mem::take(&mut self.outbox), ..Queues::default() };
    }
}

impl State {
    /// How much room a reserve gets, or `None` for busy.
    pub(super) fn room(&mut self, port: u64, link: LinkId, wanted: usize) -> Result<Option<usize>> {
        let ((at, _), site) = (self.usable(port, link)?, self.site(port));
        let most = (wanted as u64).min(self.claim(site, Operation::FRAMES)?.max_size) as usize;
        if self.network.links[at].frames.outbox.len() >= self.spec.queue {
            return Ok(None);
        }
        self.strike(site, Call::Frame)?;
        let short = self.spec.short_reserves && self.random.u8(..4) == 0;
        Ok(Some(if short { self.random.usize(most.min(MIN_FRAME)..=most) } else { most }))
    }

    fn frame(&mut self, port: u64, head: Head, data: &[u8], body: Option<Transfer>) -> Frame {
        let site = self.site(port);
        let is_safe = self.devices[site.device].spec.flags.has(DeviceFlags::SAME_HOST);
        Frame { head, data: data.into(), unplaced: Vec::new(), delay: self.delay(site), is_safe, body }
    }

    pub(super) fn commit(
        &mut self,
        port: u64,
        link: LinkId,
        head: Head,
        data: &[u8],
        may_hold: bool,
    ) -> Result<Posted> {
        let (at, peer) = self.usable(port, link)?;
        self.count(self.site(port), Call::Frame, (Class::HOST, Class::HOST), data.len() as u64);
        let frame = self.frame(port, head, data, None);
        let held = may_hold && self.random.bool();
        if !may_hold {
            self.move_frames(at);
        }
        let links = &mut self.network.links;
        if held || !links[at].frames.outbox.is_empty() || links[peer].frames.inbox.len() >= self.spec.queue {
            links[at].frames.outbox.push_back(frame);
            return Ok(Posted::Pending);
        }
        links[peer].frames.inbox.push_back(frame);
        Ok(Posted::Done)
    }

    pub(super) fn send_bulk(
        &mut self,
        port: u64,
        link: LinkId,
        (head, prefix): (Head, &[u8]),
        body: &[Span],
        token: Token,
    ) -> Result<Posted> {
        let ((at, _), site) = (self.usable(port, link)?, self.site(port));
        let from = self.side(site, body, None)?;
        self.admit(site, Operation::BULK, from, Side::default())?;
        self.fresh(port, token)?;
        if prefix.len() > MIN_FRAME {
            return Err(self.violation(site, format!("a bulk prefix has {} bytes", prefix.len())));
        }
        if self.network.links[at].frames.outbox.len() >= self.spec.queue {
            return Ok(Posted::Busy);
        }
        let body =
            Transfer { token, spans: body.into(), doom: self.strike(site, Call::Bulk)?, delay: self.delay(site) };
        self.count(site, Call::Bulk, classes(from, Side::default()), total(from.spans) as u64);
        let frame = self.frame(port, head, prefix, Some(body));
        self.network.links[at].frames.outbox.push_back(frame);
        self.network.links[at].tokens.insert(token);
        Ok(Posted::Pending)
    }

    /// A placement has no least size, since part of the body may have come with the frame. For the same reason, its
    /// first address may have any alignment.
    pub(super) fn place(&mut self, port: u64, link: LinkId, into: &[Span], token: Token) -> Result<()> {
        let (at, site) = (self.find(port, link)?, self.site(port));
        let (to, claim) = (self.side(site, into, None)?, self.claim(site, Operation::BULK)?);
        self.fresh(port, token)?;
        let mut claims =
            self.devices[site.device].spec.capabilities.iter().filter(|one| one.operation == claim.operation);
        let class = to.class.unwrap_or(claim.destination);
        if !claims.any(|claim| claim.destination.admits(&class) && into.len() <= claim.max_list as usize) {
            return Err(self.violation(site, format!("placing into {} entries of {class} is not claimed", into.len())));
        }
        let end = &self.network.links[at];
        if end.frames.unplaced.is_empty() || end.frames.placement.is_some() {
            let ended = end.closed || end.ending.is_some();
            return Err(if ended {
                Code::LinkDown.because("the link has ended")
            } else {
                self.violation(site, "nothing waits to be placed")
            });
        }
        let bytes = total(into).min(end.frames.unplaced.len());
        let into =
            Transfer { token, spans: into.into(), doom: self.strike(site, Call::Place)?, delay: self.delay(site) };
        self.count(site, Call::Place, classes(Side::default(), to), bytes as u64);
        self.network.links[at].frames.placement = Some(Placement { into, written: 0 });
        self.network.links[at].tokens.insert(token);
        Ok(())
    }

    /// Takes back the memory of a bulk send or of a placement, if the token names one that is under way.
    pub(super) fn recall_bulk(&mut self, at: At, token: Token) -> Option<u64> {
        let frames = &mut self.network.links[at].frames;
        if let Some(Placement { written, .. }) = frames.placement.take_if(|placement| placement.into.token == token) {
            frames.unplaced.drain(..written);
            return Some(written as u64);
        }
        let mut bodies =
            frames.outbox.iter_mut().map(|frame| frame.body.take_if(|body| body.token == token)).enumerate();
        let (place, body) = bodies.find_map(|(place, body)| Some((place, body?)))?;
        // Memory that cannot be read has been recorded as a violation.
        let bytes = self.read(self.network.links[at].site, &body.spans).unwrap_or_default();
        self.network.links[at].frames.outbox[place].unplaced = bytes;
        Some(0)
    }

    /// Moves frames from the outbox to the wire while it has room, up to the first bulk send.
    pub(super) fn move_frames(&mut self, at: At) {
        let mut left = 0;
        while let Some(peer) = self.network.links[at].peer
            && self.network.links[peer].frames.inbox.len() < self.spec.queue
            && self.network.links[at].frames.outbox.front().is_some_and(|frame| frame.body.is_none())
            && let Some(frame) = self.network.links[at].frames.outbox.pop_front()
        {
            self.network.links[peer].frames.inbox.push_back(frame);
            left += 1;
        }
        if left > 0 {
            self.network.links[at].news.push_back(News::Sent(left));
        }
    }

    /// Reads and sends the bulk body at the front of the outbox, once it is due and the wire has room.
    pub(super) fn move_bulk(&mut self, at: At) -> Option<()> {
        let links = &mut self.network.links;
        let peer = links[at].peer.filter(|&peer| links[peer].frames.inbox.len() < self.spec.queue)?;
        let (site, outbox) = (links[at].site, &mut links[at].frames.outbox);
        let body = outbox.front_mut()?.body.take_if(|body| body.delay.is_over())?;
        let mut frame = outbox.pop_front()?;
        let read = body.doom.map_or_else(|| self.read(site, &body.spans), Err).map(|bytes| {
            // Like a socket's read-ahead, some of the body may come with the prefix.
            let leading = if self.random.bool() { 0 } else { self.random.usize(..=bytes.len().min(1000)) };
            frame.data.extend_from_slice(&bytes[..leading]);
            frame.unplaced = bytes[leading..].into();
            self.network.links[peer].frames.inbox.push_back(frame);
            0
        });
        self.network.complete(at, body.token, read);
        Some(())
    }

    /// Writes some more of a placement, or the last of it. Drops unplaced bytes that have none.
    pub(super) fn move_placement(&mut self, at: At) {
        let link = &mut self.network.links[at];
        let (site, bytes) = (link.site, std::mem::take(&mut link.frames.unplaced));
        let Some(Placement { mut into, written }) = link.frames.placement.take() else { return };
        let (wanted, last) = (total(&into.spans).min(bytes.len()), into.delay.is_over());
        let written = if last { wanted } else { self.random.usize(written..=wanted) };
        let result = into.doom.take().map_or_else(|| self.write(site, &into.spans, &bytes[..written]), Err);
        if last || result.is_err() {
            return self.network.complete(at, into.token, result.map(|()| 0));
        }
        let frames = &mut self.network.links[at].frames;
        (frames.unplaced, frames.placement) = (bytes, Some(Placement { into, written }));
    }
}
