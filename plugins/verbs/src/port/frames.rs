//! Sending frames: inline, or from a send buffer.

use std::io;

use laneway_plugin_api::{Code, Error, Head, LinkId, Posted, Result};

use super::stock::{Hold, Then};
use super::{HEAD, MAX_FRAME, Port};
use crate::sys::ibv_sge;
use crate::{Action, DataPath, Request};

impl<P: DataPath> Port<P> {
    /// Sends a short frame on the link's allowance, which is all that most sends need.
    #[inline(always)]
    pub(super) fn send_allowed(&mut self, id: LinkId, head: Head, data: &[u8]) -> Option<Result<Posted>> {
        let link = self.links.get(id).filter(|link| link.allowance > 0)?;
        if HEAD + data.len() > self.path.inline_limit(&link.queue) || !self.path.has_room(&mut link.queue, 1) {
            return None;
        }
        link.allowance -= 1;
        Some(match self.path.send_inline(&mut link.queue, link.to, head, data, false) {
            Ok(()) => Ok(Posted::Done),
            Err(cause) => Err(self.refused(id, cause)),
        })
    }

    /// Sends any frame, signalled.
    #[inline(never)]
    pub(super) fn send_signalled(&mut self, id: LinkId, head: Head, data: &[u8]) -> Result<Posted> {
        let Some(link) = self.links.open(id)? else { return Ok(Posted::Busy) };
        if HEAD + data.len() <= self.path.inline_limit(&link.queue) {
            return if self.admits_frame(id)? { self.send_inline(id, head, data) } else { Ok(Posted::Busy) };
        }
        match self.reserve_buffer(id)?.and_then(|room| room.get_mut(..data.len())) {
            Some(room) => room.copy_from_slice(data),
            None => return Ok(Posted::Busy),
        }
        self.send_reserved(id, head, data.len())
    }

    /// Whether a link has a credit, and room for a signalled request.
    #[inline]
    pub(super) fn admits_frame(&mut self, id: LinkId) -> Result<bool> {
        let Some(link) = self.links.open(id)? else { return Ok(false) };
        if link.credits == 0 {
            link.recall_allowance();
        }
        // The peer drops frames until it has been told that this side is ready.
        Ok(link.credits > 0 && !link.owes_ready && self.stock.admits(link, 1) && self.path.has_room(&mut link.queue, 1))
    }

    /// Sends an admitted frame inline and signalled, which earns the link a new allowance.
    #[inline]
    fn send_inline(&mut self, id: LinkId, head: Head, data: &[u8]) -> Result<Posted> {
        let Some(link) = self.links.get(id) else { return Ok(Posted::Busy) };
        link.credits -= 1;
        self.stock.charge(link, 1, Hold::Nothing, Then::Nothing);
        self.stock.allow(link);
        let posted = self.path.send_inline(&mut link.queue, link.to, head, data, true);
        posted.map(|()| Posted::Done).map_err(|cause| self.refused(id, cause))
    }

    #[inline]
    pub(super) fn reserve_buffer(&mut self, id: LinkId) -> Result<Option<&mut [u8]>> {
        if !self.links.open(id)?.is_some_and(|link| self.stock.spares_buffer(link)) {
            return Ok(None);
        }
        self.reserved = self.reserved.or_else(|| self.stock.buffers.take());
        let (Some(buffer), true) = (self.reserved, self.admits_frame(id)?) else { return Ok(None) };
        // SAFETY: the adapter has the buffer only once it is committed.
        Ok(Some(unsafe { &mut self.stock.buffers.bytes(buffer)[HEAD..] }))
    }

    #[inline]
    pub(super) fn commit_buffer(&mut self, id: LinkId, head: Head, length: usize, may_hold: bool) -> Result<Posted> {
        let (true, Some(buffer)) = (length <= MAX_FRAME && self.admits_frame(id)?, self.reserved) else {
            return Err(Code::Invalid.because("no room was reserved for this frame"));
        };
        // SAFETY: the adapter does not have the buffer, which stays reserved while a frame is copied out of it.
        let data = unsafe { std::slice::from_raw_parts(self.stock.buffers.bytes(buffer)[HEAD..].as_ptr(), length) };
        if P::BUNDLES && self.hold(id, head, data, may_hold) {
            return Ok(Posted::Pending);
        }
        if self.links.open(id)?.is_some_and(|link| HEAD + length <= self.path.inline_limit(&link.queue)) {
            return self.send_allowed(id, head, data).unwrap_or_else(|| self.send_inline(id, head, data));
        }
        self.send_reserved(id, head, length)
    }

    /// Sends an admitted frame from the reserved buffer.
    #[inline]
    fn send_reserved(&mut self, id: LinkId, head: Head, length: usize) -> Result<Posted> {
        let (Some(link), Some(buffer)) = (self.links.get(id), self.reserved.take()) else { return Ok(Posted::Busy) };
        // SAFETY: the adapter does not have the buffer yet.
        let lead = unsafe { &mut self.stock.buffers.bytes(buffer)[..HEAD] };
        lead[..8].copy_from_slice(&head.0.to_ne_bytes());
        lead[8..].copy_from_slice(&head.1.to_ne_bytes());
        link.credits -= 1;
        let local = ibv_sge { length: (HEAD + length) as u32, ..self.stock.buffers.entry(buffer) };
        let send = Request { action: Action::Send(link.to), local };
        // SAFETY: the link holds the buffer until the request has ended.
        unsafe { self.post(id, &[send], Hold::Buffer(buffer), Then::Nothing) }.map(|()| Posted::Done)
    }

    /// Posts a chain that has been admitted.
    ///
    /// # Safety
    /// As for [`DataPath::post`].
    #[inline]
    pub(super) unsafe fn post(&mut self, id: LinkId, chain: &[Request], holds: Hold, then: Then) -> Result<()> {
        let Some(link) = self.links.get(id) else { return Err(Code::LinkDown.because("the link has ended")) };
        self.stock.charge(link, chain.len(), holds, then);
        // SAFETY: the caller vouches for the memory.
        unsafe { self.path.post(&mut link.queue, chain) }.map_err(|cause| self.refused(id, cause))
    }

    /// Ends a link whose queue would not take a request.
    #[cold]
    fn refused(&mut self, id: LinkId, cause: io::Error) -> Error {
        let why = Code::LinkDown.while_doing("post a request", cause);
        self.links.stop(id, why.clone());
        if let Some(link) = self.links.get(id) {
            link.is_broken = true;
        }
        why
    }
}
