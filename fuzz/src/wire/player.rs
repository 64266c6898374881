//! A worker that takes one step at a time, from its peer or from its user.

use std::time::Duration;

use laneway_config::Settings;
use laneway_core::simulation::Simulation;
use laneway_core::{
    Access, Address, AtomicOp, Context, Endpoint, Listener, Raw, Region, RemoteRegion, Request, Selector, Worker,
};
use laneway_plugin_api::{Class, Code, Head};
use laneway_sim::{DeviceBuffer, Spec, World};
use serde::{Deserialize, Serialize};

use super::tape::{self, News, Shared};
use crate::assert_printable;

const ROUTES: [&str; 6] = ["auto", "frames", "bulk", "offer", "get", "put"];
const REGION: usize = 10_000;
const MARGIN: usize = 64;
const GUARD: u8 = 0xb7;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Step {
    /// A link arrives at a port, or through the listener.
    Accept {
        port: u8,
        is_dialled: bool,
    },
    /// A frame with the record's bytes, and then some zeros.
    Frame {
        link: u8,
        head: [[u8; 8]; 2],
        zeros: u16,
        unplaced: u32,
    },
    /// A packet with no payload, whose head has the length of the record's bytes.
    Packet {
        link: u8,
        kind: u8,
        word: u64,
    },
    /// A pending call ends, with success or one of some errors.
    Complete {
        call: u8,
        error: u8,
    },
    Down {
        link: u8,
    },
    Full(bool),
    Sleep {
        milliseconds: u16,
    },
    Use(Deed),
    /// An operation on a buffer of this length, on the device or else on the host.
    Post(Post, u16, bool),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Deed {
    Connect,
    Dial,
    Accept,
    Reject,
    Add,
    Fence,
    Flush,
    Cancel(u8),
    Close,
    Abort,
    Explain,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Post {
    Send,
    SendSynchronous,
    SendActive,
    SendLibrary,
    Write,
    Put,
    Notify,
    Get,
    Receive,
    ReceiveLibrary,
    Claim,
    Read,
}

/// What a worker's peers are told of it.
pub struct Card {
    pub address: Address,
    /// Of host memory, of host memory with an adapter's atomics, and of device memory.
    pub keys: Vec<Vec<u8>>,
}

/// A worker on the tape and a simulated device. Its fields drop in the order in which they must.
pub struct Host {
    regions: Vec<Region>,
    pub worker: Worker,
    pub deck: Shared,
    world: World,
}

impl Host {
    /// `variant` picks settings that leave the handshake the same.
    pub fn new(variant: u8) -> Host {
        let (world, deck) = (World::new(Spec { max_delay: 0, ..Spec::new([]).with_engine(1) }), Shared::default());
        let mut settings = Settings::default();
        let limits = [("unexpected_limit", "1M"), ("staging_limit", "64k"), ("registration_cache", "0")];
        let ours = [("route", ROUTES[usize::from(variant) % ROUTES.len()]), ("simdev.world", &world.id().to_string())];
        limits.iter().chain(&ours).for_each(|(name, value)| _ = settings.set(name, value).unwrap());
        tape::NEXT.set(deck.clone());
        // SAFETY: the plugins are built with this very ABI.
        let context = unsafe { Context::with_plugins(settings, &[tape::entry, laneway_sim::engine_entry]) }.unwrap();
        let regions = [
            context.register(vec![0; REGION], Access::ALL),
            context.register(vec![0; REGION], Access::ALL | Access::ADAPTER_ATOMIC),
            context.allocate_on(laneway_sim::DEVICE_MEMORY, REGION, Access::ALL),
        ];
        Host { regions: regions.map(Result::unwrap).into(), worker: context.worker().unwrap(), deck, world }
    }

    pub fn card(&self) -> Card {
        Card { address: self.worker.address(), keys: self.regions.iter().map(Region::key).collect() }
    }

    /// Requires that the plugins have had everything back.
    pub fn end(self) {
        let Host { regions, worker, deck, world } = self;
        drop((regions, worker));
        assert!(deck.lock().links.is_empty(), "a link outlives its worker");
        assert_eq!((world.violations(), world.leaks()), Default::default());
    }
}

enum Pending<'w> {
    Plain(Request<'w, ()>),
    Host(Request<'w, Raw>, Vec<u8>),
    Device(Request<'w, Raw>, DeviceBuffer),
}

impl Pending<'_> {
    fn is_done(&self) -> bool {
        match self {
            Pending::Plain(request) => request.is_done(),
            Pending::Host(request, _) | Pending::Device(request, _) => request.is_done(),
        }
    }

    fn cancel(&self) {
        match self {
            Pending::Plain(request) => request.cancel(),
            Pending::Host(request, _) | Pending::Device(request, _) => request.cancel(),
        }
    }

    /// Takes the outcome, and says whether it is a success.
    fn end(self) -> bool {
        let (request, length) = match self {
            Pending::Plain(request) => return request.wait().map_err(|it| assert_printable(it.error)).is_ok(),
            Pending::Device(request, buffer) => (request, buffer.span().length),
            Pending::Host(request, bytes) => {
                let mut margins = bytes[..MARGIN].iter().chain(&bytes[bytes.len() - MARGIN..]);
                assert!(margins.all(|&byte| byte == GUARD), "bytes outside a buffer were written");
                (request, bytes.len() - 2 * MARGIN)
            }
        };
        request.wait().map(|it| assert!(it.length <= length)).map_err(|it| assert_printable(it.error)).is_ok()
    }
}

pub struct Player<'w> {
    pub host: &'w Host,
    clock: &'w Simulation,
    peer: Address,
    pub regions: Vec<RemoteRegion>,
    pub listener: Listener<'w>,
    endpoint: Option<Endpoint<'w>>,
    /// Leaked by a panic, after which the worker may still hold their buffers.
    pending: std::mem::ManuallyDrop<Vec<Pending<'w>>>,
    posted: usize,
    pub successes: usize,
}

impl<'w> Player<'w> {
    pub fn new(host: &'w Host, clock: &'w Simulation, peer: &Card) -> Player<'w> {
        let regions = peer.keys.iter().map(|key| host.worker.context().open_remote(key).unwrap()).collect();
        let (peer, listener) = (peer.address.clone(), host.worker.listen("127.0.0.1:1").unwrap());
        let pending = Default::default();
        Player { host, clock, peer, regions, listener, endpoint: None, pending, posted: 0, successes: 0 }
    }

    pub fn play(&mut self, step: Step, bytes: &[u8]) {
        let mut deck = self.host.deck.lock();
        match step {
            Step::Accept { port, is_dialled } => {
                let (port, listener) = if is_dialled { (0, deck.listener) } else { (usize::from(port) % 2, 0) };
                deck.add_link(port, News::Accepted(listener));
            }
            Step::Frame { link, head, zeros, unplaced } => {
                let ([first, second], zeros) = (head.map(u64::from_le_bytes), vec![0; usize::from(zeros) % 4097]);
                deck.tell(link.into(), News::Frame(Head(first, second), [bytes, &zeros].concat(), unplaced));
            }
            Step::Packet { link, kind, word } => {
                let head = Head(u64::from(kind) | (bytes.len() as u64) << 8, word);
                deck.tell(link.into(), News::Frame(head, bytes.into(), 0));
            }
            Step::Complete { call, error } if usize::from(call) < deck.calls.len() => {
                let codes = [Code::RefusedBuffer, Code::RefusedClasses, Code::Recalled, Code::Denied, Code::Failed];
                let code = codes.get(usize::from(error).wrapping_sub(1));
                deck.complete(call.into(), code.map_or(Ok(0), |code| Err(code.because("the tape says so"))));
            }
            Step::Down { link } => deck.tell(link.into(), News::Down),
            Step::Full(is_full) => deck.is_full = is_full,
            Step::Sleep { milliseconds } => self.clock.advance(Duration::from_millis(milliseconds.into())),
            _ => {}
        }
        drop(deck);
        match step {
            Step::Use(deed) => self.act(deed).unwrap_or_else(assert_printable),
            Step::Post(post, length, on_device) => self.post(post, usize::from(length) % REGION, on_device),
            _ => {}
        }
        self.settle();
    }

    /// Makes progress until nothing moves, which has to come about with no further input.
    pub fn settle(&mut self) {
        self.clock.advance(Duration::from_millis(1));
        let (worker, mut messages) = (&self.host.worker, Vec::new());
        // A worker reads the clock, and so polls the ports that had been quiet, only once in 16 steps.
        let mut idle_steps = 0;
        let comes_to_rest = (0..20_000).any(|_| {
            let has_moved = worker.progress_with(|message| messages.push(message));
            for message in messages.drain(..) {
                let length = message.length().min(REGION);
                self.with_buffer(length, length % 2 == 1, |buffer| message.receive(buffer));
            }
            idle_steps = if has_moved { 0 } else { idle_steps + 1 };
            idle_steps > 16
        });
        assert!(comes_to_rest, "the worker is busy for ever");
        self.successes += self.pending.extract_if(.., |it| it.is_done()).map(|it| usize::from(it.end())).sum::<usize>();
    }

    fn act(&mut self, deed: Deed) -> laneway_core::Result<()> {
        let (worker, region) = (&self.host.worker, &self.regions[self.posted % self.regions.len()]);
        self.posted += 1;
        match (deed, self.endpoint) {
            (Deed::Connect, _) => self.endpoint = Some(worker.connect(&self.peer)?),
            (Deed::Dial, _) => self.endpoint = Some(worker.dial("127.0.0.1:1", b"data")?),
            (Deed::Accept, _) => {
                self.endpoint = self.listener.try_next().map(|it| it.accept(b"yes")).transpose()?.or(self.endpoint)
            }
            (Deed::Reject, _) => self.listener.try_next().map_or(Ok(()), |it| it.reject(b"no"))?,
            (Deed::Cancel(at), _) => self.pending.get(usize::from(at)).into_iter().for_each(Pending::cancel),
            (_, None) => {}
            (Deed::Add, Some(it)) => {
                self.pending.push(Pending::Plain(it.fetch_atomic(region, 8, AtomicOp::Add(1_u64))))
            }
            (Deed::Fence, Some(it)) => it.fence()?,
            (Deed::Flush, Some(it)) => self.pending.push(Pending::Plain(it.flush())),
            (Deed::Close, Some(it)) => self.pending.push(Pending::Plain(it.close())),
            (Deed::Abort, Some(it)) => it.abort(),
            (Deed::Explain, Some(it)) => {
                it.counters()?;
                let rejected = it.explain(Class::HOST, laneway_sim::DEVICE_MEMORY)?.rejected;
                rejected.iter().for_each(|it| assert_printable(format_args!("{}: {}", it.candidate, it.reason)));
            }
        }
        Ok(())
    }

    fn post(&mut self, post: Post, length: usize, on_device: bool) {
        let (worker, any) = (&self.host.worker, Selector::masked(0, 0));
        let region = &self.regions[length % self.regions.len()].clone();
        match (post, self.endpoint) {
            (Post::Receive, _) => self.with_buffer(length, on_device, |it| worker.receive(any, it)),
            (Post::ReceiveLibrary, _) => self.with_buffer(length, on_device, |it| worker.receive_library(1, it)),
            (Post::Claim, _) => worker
                .claim(any)
                .into_iter()
                .for_each(|found| self.with_buffer(length, on_device, |it| found.receive(it))),
            (_, None) => {}
            (_, Some(peer)) => self.with_buffer(length, on_device, |it| match post {
                Post::SendSynchronous => peer.send_synchronous(1, it),
                Post::SendActive => peer.send_active(1, b"header", it),
                Post::SendLibrary => peer.send_library(1, it),
                Post::Write => peer.write(it),
                Post::Put => peer.put_list(region, &[0..length as u64 / 2, length as u64 / 2..length as u64], it),
                Post::Notify => peer.put_notify(region, 0, it, 2),
                Post::Get => peer.get(region, 0, it),
                Post::Read => peer.read(it),
                _ => peer.send(1, it),
            }),
        }
    }

    fn with_buffer(&mut self, length: usize, on_device: bool, post: impl FnOnce(Raw) -> Request<'w, Raw>) {
        // SAFETY: the memory is kept with the request until that has ended.
        let post = |address| post(unsafe { Raw::new(address, length) });
        self.pending.push(if on_device {
            let buffer = self.host.world.device_buffer(0, length);
            Pending::Device(post(buffer.address()), buffer)
        } else {
            let mut bytes = [&[GUARD; MARGIN][..], &vec![0; length], &[GUARD; MARGIN]].concat();
            Pending::Host(post(bytes[MARGIN..].as_mut_ptr()), bytes)
        });
    }

    /// The peer goes away, and the user gives up. Whatever went before, every request has to end.
    pub fn end(mut self) {
        self.pending.iter().for_each(Pending::cancel);
        for _ in 0..20 {
            let links: Vec<_> = self.host.deck.lock().links.keys().copied().collect();
            links.into_iter().for_each(|link| self.host.deck.lock().tell(link, News::Down));
            self.settle();
            self.pending.iter().for_each(Pending::cancel);
            if self.pending.is_empty() {
                return drop(std::mem::take(&mut *self.pending));
            }
        }
        panic!("{} requests never end", self.pending.len());
    }
}
