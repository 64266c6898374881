//! A worker's core. It owns the modules, and routes to each the frames, completions and events that are its business.
//!
//! It runs no user code but pack and unpack, and no call on it blocks.

mod events;
mod progress;
mod receive;

use std::mem::MaybeUninit;
use std::rc::Rc;

use laneway_plugin_api::abi::Event as PortEvent;

use crate::clock::{self};
use crate::device::{Devices, Work};
use crate::endpoint::Endpoints;
use crate::event::Events;
use crate::inspect::{Census, Inspector};
use crate::key::{LinkKey, RequestKey};
use crate::memory::Data;
use crate::message::Envelope;
use crate::request::{Requests, Started, State};
use crate::rndv::Transfers;
use crate::stream::Streams;
use crate::tag::Matcher;
use crate::transport::{Owner, Ports, Transport};
use crate::wireup::{Wireup, Wiring};
use crate::{Context, Error, Result, rma};

/// The most events that one poll of a port reports.
const BATCH: usize = 32;

type Batch = [MaybeUninit<PortEvent>; BATCH];

pub(crate) struct Core {
    /// It holds the endpoints, and they the transport.
    pub transfers: Transfers,
    pub tags: Matcher,
    pub streams: Streams,
    pub batches: rma::Batches,
    target: rma::Target,
    relays: rma::Relays,
    devices: Devices,
    wireup: Wireup,
    pub inspector: Inspector,
    pub requests: Rc<Requests>,
    events: Rc<Events>,
    context: Context,
}

impl Core {
    pub fn new(context: Context) -> Result<Core> {
        let events = Rc::<Events>::default();
        let requests = Rc::new(Requests::new(crate::secret()? as u32, events.clone()));
        let (transfers, now) = (Transfers::new(&context, requests.clone(), events.clone())?, clock::now());
        let mut core = Core {
            inspector: Inspector::new(transfers.endpoints.contact().worker, now),
            transfers,
            tags: Matcher::default(),
            streams: Streams::default(),
            batches: rma::Batches::new(context.clone()),
            target: rma::Target::new(context.clone()),
            relays: rma::Relays::default(),
            devices: Devices::new(context.clone(), requests.clone(), events.clone()),
            wireup: Wireup::new(context.clone(), requests.clone(), events.clone())?,
            requests,
            events,
            context,
        };
        core.tick(now);
        Ok(core)
    }

    #[inline]
    pub fn endpoints(&mut self) -> &mut Endpoints {
        &mut self.transfers.endpoints
    }

    #[inline]
    fn transport(&mut self) -> &mut Transport {
        &mut self.transfers.endpoints.transport
    }

    #[inline]
    pub fn ports(&mut self) -> &mut Ports {
        &mut self.transport().ports
    }

    /// The endpoints, once the accesses that were held have gone ahead of what is about to be posted.
    #[inline]
    pub fn after_burst(&mut self) -> &mut Endpoints {
        if self.batches.release(&mut self.transfers) {
            self.settle();
        }
        self.endpoints()
    }

    pub fn wireup(&mut self) -> Wiring<'_> {
        self.wireup.on(&mut self.transfers.endpoints)
    }

    #[inline]
    pub fn devices(&mut self) -> (&mut Devices, &mut Transport) {
        (&mut self.devices, &mut self.transfers.endpoints.transport)
    }

    #[cold]
    fn publish(&mut self, is_closed: bool) {
        let mut census =
            Census { carriers: self.batches.carriers().map(|it| (it, None)).collect(), ..Census::default() };
        self.tags.list_waits(&mut census);
        self.streams.list_waits(&self.transfers, &mut census);
        self.transfers.list_waits(&mut census);
        self.transfers.endpoints.list_waits(&mut census);
        self.batches.list_waits(&self.requests, &mut census);
        self.inspector.publish(&self.transfers.endpoints, census, is_closed);
    }

    /// Leaves a last snapshot for `laneway run --report`.
    pub fn report_end(&mut self) {
        if self.inspector.is_reporting() {
            self.publish(true);
        }
    }

    /// Posts an operation on a buffer of any class, which may have to wait for the caller's work on a device.
    ///
    /// Such an operation is posted with its class left unknown, and keeps its place in every order meanwhile. Each
    /// module asks for the real buffer before it would touch it, and stands still until the work has ended.
    #[inline]
    pub fn post_on(
        &mut self,
        data: Data,
        work: Option<Work>,
        post: impl FnOnce(&mut Core, Data) -> Started,
    ) -> Started {
        let (data, allocation) = match self.devices.classify(&mut self.transfers.endpoints.transport, data) {
            Ok(found) => found,
            Err(error) => return self.requests.refuse(error),
        };
        let started = post(self, if work.is_some() { data.of_unknown_class() } else { data });
        if let (Some(work), Started::Pending(request)) = (work, started) {
            self.devices.release_after(&mut self.transfers.endpoints.transport, request.key(), work, data);
        }
        self.devices.note_posted(started, data, allocation);
        started
    }

    /// Cancels a request with the error `why`, or with [`Error::Abandoned`] if it may still take effect.
    ///
    /// Its buffer comes back as soon as nothing can touch it, which rarely needs the peer.
    pub fn cancel(&mut self, request: RequestKey, why: Error) {
        self.cancel_step(request, why.clone());
        self.requests.keep_cancel(request, why);
    }

    fn cancel_step(&mut self, request: RequestKey, why: Error) {
        let Core { transfers, tags, streams, devices, requests, .. } = self;
        let endpoints = &mut transfers.endpoints;
        match requests.state(request) {
            State::Detached => requests.finish(request, Err(why)),
            State::Posted(set) => {
                requests.get(request).into_iter().for_each(|it| tags.cancel(transfers, it.op(), set, why.clone()))
            }
            State::Queued(key) => endpoints.end_queued(key, request, Err(why)),
            State::SentEarly(key) => endpoints.end_queued(key, request, Err(Error::Abandoned)),
            State::Leaving(link) if endpoints.transport.take_back(link, Owner::Request(request)) => {
                requests.finish(request, Err(Error::Abandoned))
            }
            State::Landing(link) if endpoints.transport.stop_landing(link) => {
                requests.finish_receive(request, Err(why))
            }
            State::Unanswered(key) => endpoints.cancel_unanswered(key, request, why),
            State::Sending(send) => transfers.withdraw(send, why),
            State::Fetching(fetch) => transfers.cancel_fetch(fetch, why),
            State::Parked => transfers.cancel_parked(request, why),
            State::Reading(key) => streams.cancel(transfers, key, request, why),
            State::Batched(batch, member) => {
                if let Some(whole) = self.batches.cancel(transfers, batch, member as usize, why) {
                    self.cancel(whole, Error::Cancelled);
                }
            }
            State::Working(job) => devices.cancel(job, why),
            State::Done | State::Committed | State::Watching | State::Leaving(_) | State::Landing(_) => {}
        }
    }

    /// Whether any operation that this side began, or has matched, is still under way.
    pub fn has_work(&self) -> bool {
        self.transfers.endpoints.has_work() || !self.batches.is_empty() || self.devices.has_work()
    }

    /// Gives up every request, and closes every link so that what was reported as sent still arrives.
    pub fn leave(&mut self) {
        if let Some((count, Envelope { word, length, source, .. })) = self.tags.unreceived() {
            let peer = self.transfers.endpoints.peer_name(source.key);
            let oldest = format!("the oldest has the tag {word:#x} and {length} bytes, and is from {peer}");
            log!(warn, "a worker closes with messages that it has not received, {count} in all; {oldest}");
        }
        self.wireup().close_listeners();
        self.settle();
        self.endpoints().leave();
        self.dispatch_events();
        for request in self.requests.select(|_| true) {
            self.cancel(request, Error::Closed);
            self.dispatch_events();
        }
        self.end_links(Transport::close);
    }

    pub fn end_links(&mut self, end: impl Fn(&mut Transport, LinkKey)) {
        let links: Vec<_> = self.transport().links().map(|(link, _)| link).collect();
        for link in links {
            end(self.transport(), link);
        }
    }

    /// Whether every link has ended, and every buffer is back.
    pub fn is_quiet(&self) -> bool {
        self.transfers.endpoints.transport.links().next().is_none()
            && self.transfers.is_empty()
            && self.batches.is_empty()
            && !self.devices.hold_memory()
    }
}
