//! One worker's sockets on one interface.

mod links;
mod listeners;
mod poll;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_local::system::failed;
use laneway_plugin_api::{Code, Head, LinkId, Posted, Result, Span, SpareDescriptor, Token, Transport};
use links::Links;
use listeners::Listeners;
use rustix::event::epoll::{self, CreateFlags};

use crate::link::{Link, Shared};
use crate::net::{self, Address, Path, Site};
use crate::settings::Settings;
use crate::sys::Descriptor;

pub struct TcpPort {
    site: Arc<Site>,
    address: Vec<u8>,
    connect_timeout: Duration,
    listeners: Listeners,
    links: Links,
    /// Whether the epoll set had anything ready when last asked.
    set_is_busy: bool,
    /// When the links are next examined for a cut.
    next_examination: Instant,
}

impl TcpPort {
    pub fn open(site: Arc<Site>, settings: &Settings, spare: Arc<SpareDescriptor>) -> Result<TcpPort> {
        let epoll = Descriptor::new(|| epoll::create(CreateFlags::CLOEXEC))
            .map_err(|cause| failed("create an epoll set", cause))?;
        let mut listeners = Listeners::new(spare);
        let sockets = listeners.open_own(&site, &settings.port_range, &epoll)?;
        Ok(TcpPort {
            address: Address { namespace: site.namespace, sockets }.encode(),
            site,
            connect_timeout: settings.connect_timeout,
            listeners,
            links: Links::new(Shared::new(epoll, settings.keepalive)),
            set_is_busy: false,
            next_examination: Instant::now() + settings.keepalive.period,
        })
    }

    fn paths_to(&self, address: &[u8]) -> Result<Vec<Path>> {
        net::paths(&self.site, &Address::decode(address)?)
    }

    fn start(&mut self, paths: Vec<Path>, is_direct: bool) -> Result<LinkId> {
        self.links.check_room()?;
        let link = Link::connect(paths, is_direct, self.connect_timeout, &self.links.shared)?;
        Ok(self.links.insert(link))
    }
}

impl Transport for TcpPort {
    fn address(&self) -> &[u8] {
        &self.address
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        self.paths_to(address).map(drop)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.start(self.paths_to(address)?, true)
    }

    fn listen(&mut self, listener: u64, address: SocketAddr) -> Result<SocketAddr> {
        self.listeners.open(listener, address, &self.links.shared.epoll)
    }

    fn unlisten(&mut self, listener: u64) {
        self.listeners.close(listener, &self.links.shared.epoll);
    }

    fn dial(&mut self, to: SocketAddr) -> Result<LinkId> {
        net::require_zone(to)?;
        self.start(vec![Path { to, from: None }], false)
    }

    fn dial_from(&mut self, to: SocketAddr, from: SocketAddr) -> Result<LinkId> {
        net::require_zone(to).and(net::require_zone(from))?;
        if to.is_ipv4() != from.is_ipv4() {
            let text = format!("cannot connect from {from} to {to}; give two addresses of one IP version");
            return Err(Code::Invalid.because(text));
        }
        self.start(vec![Path { to, from: Some(from) }], false)
    }

    fn local_address(&mut self, id: LinkId) -> Result<SocketAddr> {
        self.links.get(id)?.0.local_address()
    }

    fn close(&mut self, id: LinkId, graceful: bool) {
        self.links.release();
        if let Ok((link, _)) = self.links.get(id) {
            link.close(graceful);
            self.links.wake(id);
        }
    }

    #[inline]
    fn reserve(&mut self, id: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        let (link, shared) = self.links.get_to_send(id)?;
        link.reserve(wanted, shared)
    }

    #[inline]
    fn commit(&mut self, id: LinkId, head: Head, length: usize, may_hold: bool) -> Result<Posted> {
        let (link, shared) = self.links.get_to_send(id)?;
        let posted = link.commit(head, length, may_hold, shared);
        if !may_hold {
            self.links.release();
        }
        posted
    }

    unsafe fn send_bulk(
        &mut self,
        id: LinkId,
        head: Head,
        prefix: &[u8],
        body: &[Span],
        token: Token,
    ) -> Result<Posted> {
        let (link, shared) = self.links.get_to_send(id)?;
        // SAFETY: the caller makes the same promise.
        unsafe { link.send_bulk(head, prefix, body, token, shared) }
    }

    unsafe fn place(&mut self, id: LinkId, into: &[Span], token: Token) -> Result<()> {
        let (link, shared) = self.links.get(id)?;
        // SAFETY: the caller makes the same promise.
        unsafe { link.place(into, token, shared) }?;
        self.links.wake(id);
        Ok(())
    }

    fn flush(&mut self, id: LinkId, token: Token) -> Result<Posted> {
        self.links.release();
        self.links.get_to_send(id)?.0.flush(token)
    }

    fn recall(&mut self, id: LinkId, token: Token) -> Option<u64> {
        let (link, shared) = self.links.get(id).ok()?;
        link.recall(token, shared)
    }
}
