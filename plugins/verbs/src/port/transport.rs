//! The calls of the plugin API.

use laneway_plugin_api::{Atomic, Head, Key, LinkId, Piece, Posted, Registration, Result, Token, Transport};

use super::Port;
use crate::DataPath;
use crate::wire::{Address, Greeting};

impl<P: DataPath> Transport for Port<P> {
    fn address(&self) -> &[u8] {
        &self.address
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        self.check_reach(&Address::parse(address)?)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.start(&Address::parse(address)?, None)
    }

    fn setup(&mut self, link: Option<LinkId>, message: &[u8]) -> Result<LinkId> {
        let greeting = Greeting::parse(message)?;
        match link {
            Some(link) => self.take_answer(link, greeting).map(|()| link),
            None => self.start(&greeting.address, Some(greeting)),
        }
    }

    fn close(&mut self, link: LinkId, graceful: bool) {
        self.part(link, graceful);
    }

    #[inline(always)]
    fn send(&mut self, link: LinkId, head: Head, data: &[u8], may_hold: bool) -> Result<Posted> {
        if P::BUNDLES && self.hold(link, head, data, may_hold) {
            return Ok(Posted::Pending);
        }
        match self.send_allowed(link, head, data) {
            Some(posted) => posted,
            None => self.send_signalled(link, head, data),
        }
    }

    #[inline(always)]
    fn try_send(&mut self, link: LinkId, head: Head, data: &[u8]) -> bool {
        let Some(link) = self.links.get(link).filter(|link| link.allowance > 0) else { return false };
        let has_sent = self.path.try_send(&mut link.queue, link.to, head, data);
        link.allowance -= u32::from(has_sent);
        has_sent
    }

    fn reserve(&mut self, link: LinkId, _wanted: usize) -> Result<Option<&mut [u8]>> {
        self.reserve_buffer(link)
    }

    fn commit(&mut self, link: LinkId, head: Head, length: usize, may_hold: bool) -> Result<Posted> {
        self.commit_buffer(link, head, length, may_hold)
    }

    unsafe fn put(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        // SAFETY: the host keeps the memory valid and registered until the operation ends.
        unsafe { self.transfer(link, Registration::WRITE, pieces, key, token) }
    }

    unsafe fn get(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        // SAFETY: as for a put.
        unsafe { self.transfer(link, Registration::READ, pieces, key, token) }
    }

    fn atomic(&mut self, link: LinkId, atomic: &Atomic, key: &Key, token: Token) -> Result<Posted> {
        self.apply(link, atomic, key, token)
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Posted> {
        self.release_all();
        self.flush_link(link, token)
    }
}
