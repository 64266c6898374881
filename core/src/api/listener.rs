//! Connecting by host name and port.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};

use super::{Endpoint, Request, Worker};
use crate::wireup::ConnectionRequest;
use crate::{Error, Result};

impl Worker {
    /// Listens at `host:port`. The host is a name, an IPv4 address or a bracketed IPv6 address; port 0 picks one.
    pub fn listen(&self, address: &str) -> Result<Listener<'_>> {
        let addresses = resolve(address)?;
        let (id, address) = self.core().wireup().listen(&addresses)?;
        Ok(Listener { worker: self, id, address })
    }

    /// Connects to a listener at `host:port`, and hands its user up to 4 KiB of private data.
    ///
    /// Only looking a name up can block. Once accepted, the endpoint uses the best lanes that the two workers have.
    /// Each call makes a new endpoint.
    pub fn dial(&self, address: &str, private_data: &[u8]) -> Result<Endpoint<'_>> {
        let addresses = resolve(address)?;
        let id = self.core().wireup().dial(addresses, None, private_data)?;
        Ok(self.endpoint(id))
    }
}

fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let wrong = |why: &dyn fmt::Display| Error::invalid(format_args!("cannot use the address {address:?}: {why}"));
    let forms = "write host:port, 192.0.2.1:port, [2001:db8::1]:port or [fe80::1%eth0]:port";
    let (host, port) =
        address.trim().rsplit_once(':').ok_or_else(|| wrong(&format_args!("it has no port; {forms}")))?;
    let port: u16 = port.parse().map_err(|_| wrong(&format_args!("its port is not a number up to 65535; {forms}")))?;
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(host) => host,
        None if host.is_empty() || host.contains(':') => return Err(wrong(&forms)),
        None => host,
    };
    let mut addresses: Vec<_> = (host, port).to_socket_addrs().map_err(|cause| wrong(&cause))?.collect();
    let lacks_zone =
        |it: &SocketAddr| matches!(it, SocketAddr::V6(it) if it.ip().is_unicast_link_local() && it.scope_id() == 0);
    addresses.retain(|address| !lacks_zone(address));
    if addresses.is_empty() {
        return Err(wrong(&format_args!(
            "a link-local address needs a zone that names the interface, as in [{host}%eth0]:{port}"
        )));
    }
    Ok(addresses)
}

/// Takes connections at a socket address. Dropping it turns away those that it has not accepted.
pub struct Listener<'w> {
    worker: &'w Worker,
    id: u64,
    address: SocketAddr,
}

impl<'w> Listener<'w> {
    /// The address that it is bound to.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The oldest connection request, if one has arrived. This does not call [`Worker::progress`].
    pub fn try_next(&self) -> Option<Incoming<'w>> {
        let request = self.worker.core().wireup().next_connection_request(self.id)?;
        Some(Incoming { worker: self.worker, request: Some(request) })
    }

    /// Completes once [`Listener::try_next`] is worth calling. Use it to await, or to wait with a timeout.
    pub fn ready(&self) -> Request<'w, ()> {
        self.worker.start((), true, |core, _| core.wireup().await_connection_request(self.id))
    }

    /// Makes progress until a connection request arrives.
    pub fn wait(&self) -> Result<Incoming<'w>> {
        loop {
            if let Some(incoming) = self.try_next() {
                return Ok(incoming);
            }
            self.ready().wait()?;
        }
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        if self.worker.is_own() {
            self.worker.core().wireup().unlisten(self.id);
        }
    }
}

impl fmt::Debug for Listener<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A connection request. Dropping it rejects it.
pub struct Incoming<'w> {
    worker: &'w Worker,
    /// Taken only as this is consumed.
    request: Option<ConnectionRequest>,
}

impl<'w> Incoming<'w> {
    /// The socket address that it came from.
    pub fn peer(&self) -> &str {
        self.request.as_ref().map_or("", |request| &request.from)
    }

    /// The socket address here that it came to, if its transport tells.
    #[doc(hidden)]
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.request.as_ref()?.to
    }

    /// What the peer passed to [`Worker::dial`].
    pub fn private_data(&self) -> &[u8] {
        self.request.as_ref().map_or(&[], |request| &request.peer.private_data)
    }

    /// Accepts it, with up to 4 KiB for the peer's [`Endpoint::private_data`]. Close the endpoint when done with it.
    pub fn accept(mut self, private_data: &[u8]) -> Result<Endpoint<'w>> {
        let request = self.request.take().ok_or(Error::Closed)?;
        let id = self.worker.core().wireup().accept(request, private_data)?;
        Ok(self.worker.endpoint(id))
    }

    /// Accepts it on any worker, so that one listener can feed many. The listener's worker has no more part in it.
    pub fn accept_on(mut self, worker: &Worker) -> Result<Endpoint<'_>> {
        if std::ptr::eq(worker, self.worker) {
            return Ok(worker.endpoint(self.accept(&[])?.id()));
        }
        let request = self.request.take().ok_or(Error::Closed)?;
        let id = self.worker.core().wireup().refer(request, worker.core().wireup())?;
        Ok(worker.endpoint(id))
    }

    /// Rejects it, with up to 4 KiB for the peer's [`Error::Rejected`].
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        self.request.take().map_or(Ok(()), |request| self.worker.core().wireup().reject(&request, private_data))
    }
}

impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        // With no private data, rejecting cannot fail.
        let _ = self
            .request
            .take()
            .filter(|_| self.worker.is_own())
            .map(|request| self.worker.core().wireup().reject(&request, &[]));
    }
}

impl fmt::Debug for Incoming<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Incoming").field(&self.peer()).finish()
    }
}
