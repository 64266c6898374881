//! The transport's port, which hands each call to its world.

use std::net::SocketAddr;

use laneway_plugin_api::{
    Armed, Atomic, Class, Events, Head, Key, LinkId, Operation, Piece, Port, Posted, Result, Span, Token, Transport,
};

use crate::Call;
use crate::domain::Role;
use crate::engine::DOZING;
use crate::state::{Shared, Site, State, lock};

/// Overwrites what the host may no longer read, or has not yet written.
const POISON: u8 = 0xdd;

pub(super) struct SimPort {
    state: Shared,
    site: Site,
    serial: u64,
    address: Vec<u8>,
    room: Vec<u8>,
    /// The link that `room` is lent for, until the next call.
    reserved: Option<LinkId>,
    /// The data of the last poll's frames.
    lent: Vec<Vec<u8>>,
    /// That of the poll before, poisoned, so that a host which reads it too late gets wrong bytes.
    stale: Vec<Vec<u8>>,
}

impl SimPort {
    /// Makes one call, given the world and this port's name in it.
    fn with<T>(&mut self, call: impl FnOnce(&mut State, u64) -> T) -> T {
        self.reserved = None;
        call(&mut lock(&self.state), self.serial)
    }
}

impl Role for SimPort {
    const IS_ENGINE: bool = false;

    fn open(state: Shared, site: Site) -> SimPort {
        let (serial, address) = lock(&state).open_port(site);
        SimPort { state, site, serial, address, room: Vec::new(), reserved: None, lent: Vec::new(), stale: Vec::new() }
    }
}

impl Drop for SimPort {
    fn drop(&mut self) {
        self.with(State::close_port);
    }
}

impl Port for SimPort {
    fn poll(&mut self, events: &mut Events<'_>, _thorough: bool) {
        self.stale.clear();
        std::mem::swap(&mut self.stale, &mut self.lent);
        self.stale.iter_mut().for_each(|data| data.fill(POISON));
        self.reserved = None;
        lock(&self.state).poll(self.serial, events, &mut self.lent);
    }

    fn arm(&mut self) -> Armed {
        if self.with(State::is_under_way) { Armed::Busy } else { DOZING }
    }
}

impl Transport for SimPort {
    fn address(&self) -> &[u8] {
        &self.address
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        self.with(|state, port| state.resolve(port, address).map(drop))
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.with(|state, port| state.connect(port, address))
    }

    fn setup(&mut self, link: Option<LinkId>, message: &[u8]) -> Result<LinkId> {
        self.with(|state, port| state.setup(port, link, message))
    }

    fn listen(&mut self, listener: u64, address: SocketAddr) -> Result<SocketAddr> {
        self.with(|state, port| state.listen(port, listener, address))
    }

    fn unlisten(&mut self, listener: u64) {
        self.with(|state, port| state.network.listeners.retain(|_, owner| *owner != (port, listener)));
    }

    fn dial(&mut self, address: SocketAddr) -> Result<LinkId> {
        self.with(|state, port| state.dial(port, address))
    }

    fn close(&mut self, link: LinkId, graceful: bool) {
        self.with(|state, port| state.close(port, link, graceful));
    }

    fn send(&mut self, link: LinkId, head: Head, data: &[u8], may_hold: bool) -> Result<Posted> {
        let site = self.site;
        self.with(|state, port| {
            if data.len() as u64 > state.claim(site, Operation::FRAMES)?.max_size {
                return Err(state.violation(site, format!("a frame of {} bytes is over the limit", data.len())));
            }
            // A host does not see this call's errors, so a fault waits for the reserve that follows.
            let faulty = state.faults.waits_for(Call::Frame, state.name(site));
            if faulty || state.room(port, link, data.len())? != Some(data.len()) {
                return Ok(Posted::Busy);
            }
            state.commit(port, link, head, data, may_hold)
        })
    }

    fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        let Some(length) = self.with(|state, port| state.room(port, link, wanted))? else { return Ok(None) };
        (self.room, self.reserved) = (vec![POISON; length], Some(link));
        Ok(Some(&mut self.room))
    }

    fn commit(&mut self, link: LinkId, head: Head, length: usize, may_hold: bool) -> Result<Posted> {
        let (site, reserved, room) = (self.site, self.reserved, std::mem::take(&mut self.room));
        self.with(|state, port| match room.get(..length).filter(|_| reserved == Some(link)) {
            Some(data) => state.commit(port, link, head, data, may_hold),
            None => {
                Err(state.violation(site, format!("{length} bytes were committed that the last call did not reserve")))
            }
        })
    }

    unsafe fn send_bulk(
        &mut self,
        link: LinkId,
        head: Head,
        prefix: &[u8],
        body: &[Span],
        token: Token,
    ) -> Result<Posted> {
        self.with(|state, port| state.send_bulk(port, link, (head, prefix), body, token))
    }

    unsafe fn place(&mut self, link: LinkId, into: &[Span], token: Token) -> Result<()> {
        self.with(|state, port| state.place(port, link, into, token))
    }

    unsafe fn offer(&mut self, link: LinkId, from: &[Span], class: &Class, token: Token) -> Result<Option<Key>> {
        self.with(|state, port| state.offer(port, link, from, *class, token))
    }

    unsafe fn fetch(
        &mut self,
        link: LinkId,
        ticket: &Key,
        into: &[Span],
        class: &Class,
        token: Token,
    ) -> Result<Posted> {
        self.with(|state, port| state.fetch(port, link, ticket, (into, *class), token))
    }

    fn recall(&mut self, link: LinkId, token: Token) -> Option<u64> {
        self.with(|state, port| {
            let at = state.find(port, link).ok()?;
            state.recall_offer(at, token);
            state.recall_bulk(at, token).inspect(|_| _ = state.network.links[at].tokens.remove(&token))
        })
    }

    unsafe fn put(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        self.with(|state, port| state.access(port, link, Call::Put, (pieces, key), token))
    }

    unsafe fn get(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        self.with(|state, port| state.access(port, link, Call::Get, (pieces, key), token))
    }

    fn atomic(&mut self, link: LinkId, atomic: &Atomic, key: &Key, token: Token) -> Result<Posted> {
        self.with(|state, port| state.atomic(port, link, *atomic, key, token))
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Posted> {
        self.with(|state, port| state.flush(port, link, token))
    }

    unsafe fn access(&mut self, pieces: &[Piece], local: &Class, is_put: bool, token: Token) -> Result<Posted> {
        self.with(|state, port| state.post_direct(port, (pieces, *local), is_put, token))
    }
}
