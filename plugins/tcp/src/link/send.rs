//! A link's sending side.

use laneway_plugin_api::abi::MIN_FRAME;
use laneway_plugin_api::{Code, Head, Posted, Result, Span, Token};

use super::outbox::Outbox;
use super::wire::{Greeting, Header, MAX_BODY, MAX_FRAME, MAX_LIST};
use super::{Link, Phase, Shared};

/// Bytes beyond which holding back saves nothing, and only keeps the receiver idle.
const MOST_HELD: u64 = 256 << 10;

impl Link {
    /// Lends room for a frame's data, unless the link is busy.
    #[inline]
    pub fn reserve(&mut self, wanted: usize, shared: &mut Shared) -> Result<Option<&mut [u8]>> {
        let length = wanted.min(MAX_FRAME);
        Ok(self.outbox_for(length, false, shared)?.map(|outbox| &mut outbox.room()[Header::SIZE..][..length]))
    }

    /// Sends the frame whose data is in the room just reserved.
    #[inline]
    pub fn commit(&mut self, head: Head, length: usize, may_hold: bool, shared: &Shared) -> Result<Posted> {
        let is_reserved = |outbox: &&mut Outbox| length <= MAX_FRAME && outbox.fits(Header::SIZE + length, false);
        let (Phase::Open, Some(outbox)) = (&self.phase, self.outbox.as_deref_mut().filter(is_reserved)) else {
            self.check_open()?;
            return Err(Code::Invalid.because("a frame was committed without room reserved for it"));
        };
        outbox.room()[..Header::SIZE].copy_from_slice(&Header { head, data: length, body: 0 }.encode());
        outbox.push_copied(Header::SIZE + length, 1);
        self.dispatch(may_hold, shared, |outbox| outbox.sent -= 1)
    }

    /// Sends a bulk frame.
    ///
    /// # Safety
    /// `body` must stay readable until the operation ends.
    pub unsafe fn send_bulk(
        &mut self,
        head: Head,
        prefix: &[u8],
        body: &[Span],
        token: Token,
        shared: &mut Shared,
    ) -> Result<Posted> {
        let length = body.iter().fold(0, |sum: u64, span| sum.saturating_add(span.length as u64));
        if prefix.len() > MIN_FRAME || body.len() > MAX_LIST || length > MAX_BODY {
            return Err(Code::Invalid.because(format!(
                "a bulk frame is limited to a prefix of {MIN_FRAME} bytes and {MAX_BODY} bytes in {MAX_LIST} spans"
            )));
        }
        if self.is_input_waiting {
            return self.check_open().map(|()| Posted::Busy);
        }
        let Some(outbox) = self.outbox_for(prefix.len(), true, shared)? else { return Ok(Posted::Busy) };
        let (header, data) = outbox.room().split_at_mut(Header::SIZE);
        header.copy_from_slice(&Header { head, data: prefix.len(), body: length }.encode());
        data[..prefix.len()].copy_from_slice(prefix);
        outbox.push_copied(Header::SIZE + prefix.len(), 0);
        // SAFETY: the caller vouches for the body, and a link that has failed is never written again.
        unsafe { outbox.push_body(body, token) };
        self.dispatch(true, shared, |outbox| _ = outbox.completed.pop_back())
    }

    /// The outbox, if it has room for a frame with this much data.
    #[inline]
    fn outbox_for(&mut self, data: usize, is_bulk: bool, shared: &mut Shared) -> Result<Option<&mut Outbox>> {
        let fits = |outbox: &Outbox| outbox.fits(Header::SIZE + data, is_bulk);
        if !matches!(self.phase, Phase::Open) {
            return self.check_open().map(|()| None);
        }
        match &self.outbox {
            Some(outbox) if fits(outbox) => {}
            Some(_) => {
                self.write();
                self.check_open()?;
            }
            None => {
                let outbox = self.outbox.insert(shared.outboxes.take()?);
                if let Some(greeting) = self.greeting.take() {
                    outbox.room()[..Greeting::SIZE].copy_from_slice(&greeting.encode());
                    outbox.push_copied(Greeting::SIZE, 0);
                }
            }
        }
        Ok(self.outbox.as_deref_mut().filter(|outbox| fits(outbox)))
    }

    /// Holds or writes the frame just queued. If it leaves now, `unreport` takes it out of what a poll will report.
    #[inline]
    fn dispatch(&mut self, may_hold: bool, shared: &Shared, unreport: impl FnOnce(&mut Outbox)) -> Result<Posted> {
        if self.burst.continues(shared.polls) && may_hold && self.unsent() < MOST_HELD {
            return Ok(Posted::Pending);
        }
        self.write();
        self.check_open()?;
        match self.outbox.as_deref_mut() {
            Some(outbox) if outbox.unsent() == 0 => {
                unreport(outbox);
                Ok(Posted::Done)
            }
            _ => Ok(Posted::Pending),
        }
    }

    /// Gives the kernel as much as it takes.
    #[inline]
    pub fn write(&mut self) {
        let (Phase::Open | Phase::Closing(_), Some(outbox)) = (&self.phase, &mut self.outbox) else { return };
        if let unsent @ 1.. = outbox.unsent() {
            self.pulse.note_output();
            let outcome = outbox.write(&self.socket);
            self.written += unsent - outbox.unsent();
            if let Err(cause) = outcome {
                self.fail(Code::LinkDown.while_doing(format_args!("send to {}", self.peer), cause));
            }
        }
    }

    /// Returns the outbox to the pool if nothing is left in it.
    #[inline]
    pub fn release_outbox(&mut self, shared: &mut Shared) {
        if let Some(outbox) = self.outbox.take_if(|outbox| outbox.unsent() == 0 && !outbox.has_news()) {
            shared.outboxes.give(outbox);
        }
    }

    #[inline]
    pub fn unsent(&self) -> u64 {
        self.outbox.as_ref().map_or(0, |outbox| outbox.unsent())
    }
}
