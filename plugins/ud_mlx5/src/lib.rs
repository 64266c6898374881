//! `ud_mlx5`: one datagram queue pair for all of a worker's peers, whose rings are written directly.
//!
//! Devices, links and reliability are those of `ud_verbs`. `docs/ud.md` and `docs/mlx5.md` describe them.

use std::io;
use std::sync::Arc;

use laneway_mlx5::{AddressVector, CompletionQueue, OwnReceives, SendQueue, ThreadDomain, Turn};
use laneway_plugin_api::{Code, DeviceFlags, Head, Result, export_plugin};
use laneway_verbs::datagram::{Destination, Domain, Driver, QueuePair, Verbs};
use laneway_verbs::sys::ibv_sge;
use laneway_verbs::{Action, Name, Profile, Receive, Received, Request, Site};

export_plugin!(transport "ud_mlx5": Domain<Datagrams>);

/// The most for which the library sizes a request at 256 bytes, as a BlueFlame buffer is.
const INLINE: u32 = 188;
/// What libibverbs would spend on a request. An estimate.
const SAVED_NS: f64 = 60.0;
/// The most receives that one poll takes, so that their buffers are soon posted again.
const BATCH: usize = 16;
/// The send ring gives every send an immediate, which a datagram's receiver ignores.
const IMMEDIATE: Name = Name(0);

struct Datagrams {
    sends: SendQueue,
    turn: Turn,
    receives: OwnReceives,
    sent: CompletionQueue,
    received: CompletionQueue,
    // Fields drop in this order, each before what it was made from.
    pair: QueuePair,
    _thread_domain: Option<ThreadDomain>,
    _site: Arc<Site>,
}

/// Bytes as the send ring takes them inline, unless they are too few.
fn split_head(bytes: &[u8]) -> Option<(Head, &[u8])> {
    let (first, rest) = bytes.split_first_chunk()?;
    let (second, rest) = rest.split_first_chunk()?;
    Some((Head(u64::from_ne_bytes(*first), u64::from_ne_bytes(*second)), rest))
}

impl Driver for Datagrams {
    type Target = AddressVector;

    const PROFILE: Profile =
        Profile { flags: DeviceFlags::OPT_IN, overhead_ns: Verbs::PROFILE.overhead_ns - SAVED_NS, ..Verbs::PROFILE };

    fn drives(site: &Site) -> bool {
        laneway_mlx5::drives(site)
    }

    unsafe fn open(site: &Arc<Site>) -> Result<Datagrams> {
        // SAFETY: the caller vouches that the adapter is an mlx5. Each object is kept beside those made from it, and
        // nothing else uses the queues. The thread domain's register serves this one queue pair.
        unsafe {
            let thread_domain = ThreadDomain::if_available(&site.adapter);
            let protection = thread_domain.as_ref().map_or(site.adapter.protection.as_ptr(), ThreadDomain::as_ptr);
            let pair = QueuePair::new(site, protection, INLINE)?;
            let unreached = |cause| Code::Failed.while_doing("reach the adapter's rings", cause);
            Ok(Datagrams {
                sends: SendQueue::new(pair.object.as_ptr(), thread_domain.is_some()).map_err(unreached)?,
                turn: Turn::default(),
                receives: OwnReceives::new(pair.object.as_ptr()).map_err(unreached)?,
                sent: CompletionQueue::new(pair.sent.as_ptr()).map_err(unreached)?,
                received: CompletionQueue::new(pair.received.as_ptr()).map_err(unreached)?,
                pair,
                _thread_domain: thread_domain,
                _site: site.clone(),
            })
        }
    }

    fn pair(&self) -> &QueuePair {
        &self.pair
    }

    unsafe fn target(destination: Destination) -> io::Result<AddressVector> {
        // SAFETY: the caller vouches for the address handle.
        unsafe { AddressVector::for_datagrams(destination) }
    }

    unsafe fn post_send(&mut self, to: &AddressVector, bytes: &[u8], local: ibv_sge) -> io::Result<()> {
        // SAFETY: the caller keeps to the ring's depth, and vouches for the bytes, which a header keeps from being empty.
        unsafe {
            match split_head(bytes).filter(|_| bytes.len() <= self.pair.inline_limit) {
                Some((head, data)) => self.sends.send_inline(&mut self.turn, Some(to), IMMEDIATE, head, data, true),
                None => {
                    self.sends.post(&mut self.turn, Some(to), &[Request { action: Action::Send(IMMEDIATE), local }])
                }
            }
        }
        Ok(())
    }

    unsafe fn post_receive(&mut self, receive: Receive) -> io::Result<()> {
        // SAFETY: the caller keeps to the ring's depth, and vouches for the buffer.
        unsafe { self.receives.post(&receive) };
        Ok(())
    }

    fn poll_sent(&mut self, each: impl FnMut(u32)) -> bool {
        std::iter::from_fn(|| self.sent.take(|entry| entry.status())).map(each).count() > 0
    }

    fn poll_received(&mut self, each: impl FnMut(Received)) -> bool {
        let next = || self.received.take(|entry| self.receives.complete(entry));
        std::iter::from_fn(next).take(BATCH).map(each).count() > 0
    }

    fn request_event(&mut self, had_event: bool) -> io::Result<()> {
        if had_event {
            self.received.woken();
        }
        self.received.request_event();
        Ok(())
    }

    fn rewind(&mut self) {
        self.sends.rewind();
        self.receives.rewind();
    }
}
