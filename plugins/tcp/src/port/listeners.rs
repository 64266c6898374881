//! A port's listening sockets: those behind its own address, and those that the host asks for.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_local::system::{failed, failure};
use laneway_plugin_api::{Code, Level, Result, SpareDescriptor, log};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use slab::Slab;

use crate::link::Refusal;
use crate::net::{Site, canonical, require_zone};
use crate::sys::{Descriptor, Socket};

/// Marks a name in the epoll set as a listener's key, not a link's number.
pub const LISTENER: u64 = 1 << 32;
/// The name of the listeners behind a port's own address.
pub const OWN: u64 = 0;
/// How long connections are left waiting when one could be neither accepted nor refused.
const BACK_OFF: Duration = Duration::from_millis(50);
/// The most connections that one poll refuses for a listener.
const MOST_REFUSED: usize = 64;

struct Listener {
    name: u64,
    socket: Socket,
    /// Answers probes, where the kernel can steer them.
    _twin: Option<Socket>,
}

pub struct Listeners {
    all: Slab<Listener>,
    /// When accepting resumes, while it backs off.
    pub paused_until: Option<Instant>,
    spare: Arc<SpareDescriptor>,
    has_warned: bool,
}

impl Listeners {
    pub fn new(spare: Arc<SpareDescriptor>) -> Listeners {
        spare.restock();
        Listeners { all: Slab::new(), paused_until: None, spare, has_warned: false }
    }

    /// Listens on each address of an interface, and answers where.
    pub fn open_own(
        &mut self,
        site: &Site,
        ports: &RangeInclusive<u16>,
        epoll: &Descriptor,
    ) -> Result<Vec<SocketAddr>> {
        let (mut bound, mut problem) = (Vec::new(), None);
        for ip in site.interface.subnets.iter().map(|subnet| subnet.ip) {
            let mut tries = ports.clone().map(|port| self.add(OWN, site.socket_address(ip, port), epoll));
            match tries.find(|tried| *tried != Err(Errno::ADDRINUSE)) {
                Some(Ok(address)) => bound.push(SocketAddr::new(ip, address.port())),
                Some(Err(cause)) => problem = Some(failure(Code::Failed, format_args!("listen on {ip}"), cause)),
                None => {
                    let (first, last) = (ports.start(), ports.end());
                    let text = format!("no port of {ip} in {first}-{last} is free; widen tcp.port_range");
                    problem = Some(Code::Exhausted.because(text));
                }
            }
        }
        // An address that has gone since discovery does not spoil the others.
        match problem {
            Some(problem) if bound.is_empty() || problem.code() == Code::Exhausted => Err(problem),
            _ => Ok(bound),
        }
    }

    pub fn open(&mut self, name: u64, address: SocketAddr, epoll: &Descriptor) -> Result<SocketAddr> {
        require_zone(address)?;
        if name == OWN || self.key_of(name).is_some() {
            return Err(Code::Invalid.because(format!("the listener name {name} is taken")));
        }
        self.add(name, address, epoll)
            .map_err(|cause| failure(Code::Failed, format_args!("listen on {address}"), cause))
    }

    fn add(&mut self, name: u64, address: SocketAddr, epoll: &Descriptor) -> rustix::io::Result<SocketAddr> {
        let socket = Socket::listen(address, name == OWN)?;
        let bound = socket.local_address()?;
        let _twin = match socket.answer_probes(name == OWN) {
            Ok(twin) => Some(twin),
            Err(cause @ (Errno::MFILE | Errno::NFILE)) => return Err(cause),
            Err(cause) => {
                log(Level::INFO, &format!("{bound} will seem unreachable while its backlog is full: {cause}"));
                None
            }
        };
        epoll::add(epoll, &socket, name_in_set(self.all.vacant_key()), EventFlags::IN)?;
        self.all.insert(Listener { name, socket, _twin });
        Ok(bound)
    }

    pub fn close(&mut self, name: u64, epoll: &Descriptor) {
        if let Some(key) = self.key_of(name).filter(|_| name != OWN) {
            // This fails only in a forked child, which has no set.
            let _ = epoll::delete(epoll, self.all.remove(key).socket);
        }
    }

    fn key_of(&self, name: u64) -> Option<usize> {
        self.all.iter().find_map(|(key, listener)| (listener.name == name).then_some(key))
    }

    /// The next connection to the listener with this key: the listener's name, the socket and the peer.
    pub fn accept(&mut self, key: usize, epoll: &Descriptor) -> Option<(u64, Socket, SocketAddr)> {
        self.spare.restock();
        let listener = self.all.get(key)?;
        match listener.socket.accept() {
            Ok(accepted) => return accepted.map(|(socket, peer)| (listener.name, socket, canonical(peer))),
            Err(Errno::MFILE) => self.refuse(key, Refusal::ProcessDescriptors, epoll),
            Err(Errno::NFILE) => self.refuse(key, Refusal::HostDescriptors, epoll),
            Err(cause) => self.pause(cause, epoll),
        }
        None
    }

    /// Tells the connections that wait at a listener why they get no link.
    pub fn refuse(&mut self, key: usize, why: Refusal, epoll: &Descriptor) {
        let Some(listener) = self.all.get(key) else { return };
        let refuse_some = || {
            for refused in 0..MOST_REFUSED {
                let Some((socket, _)) = listener.socket.accept()? else { return Ok(refused) };
                // It fails only if the peer has gone.
                let _ = socket.write(&why.encode());
            }
            Ok(MOST_REFUSED)
        };
        match self.spare.lend(refuse_some).unwrap_or_else(refuse_some) {
            Ok(0) => {}
            Ok(_) => self.warn(format_args!("new tcp links are refused, since this process {}", why.reason())),
            Err(cause) => self.pause(cause, epoll),
        }
    }

    /// Leaves connections waiting for a while. They would otherwise keep the epoll set readable, and the worker awake.
    fn pause(&mut self, cause: Errno, epoll: &Descriptor) {
        self.warn(format_args!("new tcp links have to wait: {}", failed("accept a link", cause)));
        self.paused_until = Some(Instant::now() + BACK_OFF);
        self.watch_for(EventFlags::empty(), epoll);
    }

    fn warn(&mut self, text: std::fmt::Arguments) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log(Level::WARN, &text.to_string());
        }
    }

    pub fn resume_if_due(&mut self, now: Instant, epoll: &Descriptor) {
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            self.watch_for(EventFlags::IN, epoll);
        }
    }

    fn watch_for(&self, events: EventFlags, epoll: &Descriptor) {
        for (key, listener) in &self.all {
            // Changing an entry allocates nothing, so this fails only in a forked child.
            let _ = epoll::modify(epoll, &listener.socket, name_in_set(key), events);
        }
    }
}

fn name_in_set(key: usize) -> EventData {
    EventData::new_u64(LISTENER | key as u64)
}
