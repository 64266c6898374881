//! A port's calls on links.

use laneway_local::link::Host;
use laneway_plugin_api::{Class, Code, Head, Key, LinkId, Piece, Posted, Result, Span, Token, Transport};

use super::{MemoryPort, inherited};
use crate::link::Link;
use crate::offer::Transfers;
use crate::region::Regions;
use crate::segment::Segment;

impl MemoryPort {
    #[inline(never)]
    fn send_slowly(&mut self, id: LinkId, head: Head, data: &[u8]) -> Result<Posted> {
        let link = self.links.get(id)?;
        if link.is_open()? && link.writer.fill(data, &self.large_rings) {
            return self.commit(id, head, data.len(), false);
        }
        if link.writer.is_blocked() && link.start_waiting() {
            self.blocked.push(id);
        }
        Ok(Posted::Busy)
    }

    /// Starts an offer or a fetch, unless the link is not up yet.
    fn transfer<T>(
        &mut self,
        id: LinkId,
        class: &Class,
        start: impl FnOnce(&mut Transfers, &Regions) -> Result<T>,
    ) -> Result<Option<T>> {
        if !self.cross_memory {
            return Err(Code::Unsupported.because("mm's setting `cross_memory` is off"));
        }
        if !class.is_host() {
            return Err(Code::RefusedClasses.because(format!("mm copies host memory, not {class}")));
        }
        self.links.watch(id);
        let link = self.links.get(id)?;
        link.is_open()?.then(|| link.with_transfers(|transfers| start(transfers, &self.regions))).transpose()
    }
}

impl Transport for MemoryPort {
    fn address(&self) -> &[u8] {
        self.sockets.address()
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        self.sockets.reaches(address)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        if self.is_inherited() {
            return Err(inherited());
        }
        let id = self.links.next_link()?;
        let (segment, file) = Segment::create(id)?;
        let connection = self.sockets.connect(address, id, vec![file.into(), self.links.doorbell_file.clone()])?;
        self.links.insert(Link::new(id, &segment, false));
        if let Some(connection) = connection {
            self.links.end_dial(id, Ok(connection));
        }
        Ok(id)
    }

    fn close(&mut self, id: LinkId, _graceful: bool) {
        if self.is_inherited() {
            return;
        }
        self.sockets.cancel(id);
        self.links.update(id, |link, _| link.close(Code::LinkDown.because("this side has closed the link")));
    }

    #[inline(always)]
    fn try_send(&mut self, id: LinkId, head: Head, data: &[u8]) -> bool {
        let Some(link) = self.links.find(id) else { return false };
        let is_sent = link.send_line(head, data);
        if is_sent {
            link.notify();
        }
        is_sent
    }

    #[inline(always)]
    fn send(&mut self, id: LinkId, head: Head, data: &[u8], _may_hold: bool) -> Result<Posted> {
        if let Some(link) = self.links.find(id)
            && link.writer.send_lines(head, data)
        {
            link.after_frame(data.len());
            return Ok(Posted::Done);
        }
        self.send_slowly(id, head, data)
    }

    #[inline]
    fn reserve(&mut self, id: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        let link = self.links.get(id)?;
        if !link.is_open()? {
            return Ok(None);
        }
        if link.writer.make_room(wanted, &self.large_rings).is_none() && link.start_waiting() {
            self.blocked.push(id);
        }
        Ok(link.writer.lend())
    }

    #[inline]
    fn commit(&mut self, id: LinkId, head: Head, length: usize, _may_hold: bool) -> Result<Posted> {
        let link = self.links.get(id)?;
        if !link.writer.commit(head, length) {
            link.is_open()?;
            return Err(Code::Invalid.because("a frame was committed without its room being reserved"));
        }
        link.after_frame(length);
        Ok(Posted::Done)
    }

    unsafe fn offer(&mut self, id: LinkId, from: &[Span], class: &Class, token: Token) -> Result<Option<Key>> {
        self.has_slots = true;
        self.transfer(id, class, |transfers, regions| transfers.offer(from, regions, token)).map(Option::flatten)
    }

    unsafe fn fetch(&mut self, id: LinkId, ticket: &Key, into: &[Span], class: &Class, token: Token) -> Result<Posted> {
        let started = self.transfer(id, class, |transfers, regions| transfers.fetch(ticket, into, regions, token))?;
        started.map(|()| Posted::Pending).ok_or_else(|| Code::Invalid.because("the link is not up yet"))
    }

    fn recall(&mut self, id: LinkId, token: Token) -> Option<u64> {
        if !self.is_inherited() {
            self.links.update(id, |link, _| link.with_transfers(|transfers| transfers.recall(token)));
        }
        None
    }

    unsafe fn access(&mut self, pieces: &[Piece], local: &Class, is_put: bool, _: Token) -> Result<Posted> {
        if !local.is_host() {
            return Err(Code::RefusedClasses.because(format!("mm copies host memory, not {local}")));
        }
        // SAFETY: the caller vouches for the memory, and that the attachments are this domain's.
        unsafe { self.copier.access(pieces, is_put) }.map(|()| Posted::Done)
    }
}
