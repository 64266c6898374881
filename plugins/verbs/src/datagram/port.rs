//! One worker's links on a device, which it shares with the thread.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use laneway_local::Doorbell;
use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{self as plugin, Armed, Code, Events, Head, LinkId, Posted, Result, Token};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::Driver;
use super::address::{QueueAddress, Route};
use super::buffers::Buffers;
use super::protocol::{Contact, Event, Frame, Links, MAX_FRAME};
use super::thread::{self, Served, Wait};
use crate::{Site, random};

/// How long a port that closes waits for its last datagrams to leave.
const PARTING: Duration = Duration::from_millis(50);

/// A datagram transport's port, over any [`Driver`].
pub struct Port<D: Driver> {
    shared: Arc<Shared<D>>,
    site: Arc<Site>,
    /// The frames of the last poll.
    lent: Vec<Frame>,
    /// The room that `reserve` lends.
    room: Vec<u8>,
    address: Vec<u8>,
    epoll: OwnedFd,
    process: u32,
}

struct Shared<D: Driver> {
    state: Mutex<State<D>>,
    /// The worker has polled since the thread last looked.
    was_polled: AtomicBool,
    /// Wakes the worker for what the thread has taken in.
    doorbell: Doorbell,
}

struct State<D: Driver> {
    links: Links<Buffers<D>>,
    worker: Sleep,
    /// The thread's doorbell, while it sleeps until a datagram arrives for this port or until that deadline.
    thread: Option<(Arc<Doorbell>, Option<Instant>)>,
    /// The most links that there have been at once.
    most_links: usize,
}

#[derive(PartialEq, Eq)]
enum Sleep {
    Awake,
    Armed,
    /// The doorbell is readable.
    Woken,
}

impl<D: Driver> State<D> {
    fn advance(&mut self, now: Instant) -> bool {
        let has_all = self.links.advance(now);
        if self.links.count() > self.most_links {
            self.most_links = self.links.count();
            self.links.path.provide_for(self.most_links);
        }
        has_all
    }

    /// Does what is due, and prepares to wait for more.
    fn settle(&mut self) -> Wait {
        let (is_there, now) = (self.links.path.arm(), Instant::now());
        if !is_there {
            self.links.end_all(&Code::LinkDown.because("the adapter was removed; see the kernel's log"), now);
        }
        let deadline = if self.advance(now) { self.links.deadline(now) } else { Some(now) };
        Wait { descriptor: is_there.then(|| self.links.path.descriptor().as_raw_fd()), deadline }
    }

    /// Ends each call of the worker, which may be its last for an hour: the thread must not sleep past a deadline.
    fn remind_thread(&mut self, now: Instant) {
        let links = &self.links;
        let oversleeps = |(_, until): &mut (_, Option<Instant>)| {
            links.deadline(now).is_some_and(|due| until.is_none_or(|until| due < until))
        };
        self.thread.take_if(oversleeps).into_iter().for_each(|(doorbell, _)| doorbell.ring());
    }
}

impl<D: Driver> Shared<D> {
    fn lock(&self) -> MutexGuard<'_, State<D>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn call<T>(&self, work: impl FnOnce(&mut Links<Buffers<D>>, Instant) -> T) -> T {
        let (mut state, now) = (self.lock(), Instant::now());
        let outcome = work(&mut state.links, now);
        state.remind_thread(now);
        outcome
    }
}

impl<D: Driver> Served for Shared<D> {
    fn serve(&self, doorbell: &Arc<Doorbell>) -> Option<Wait> {
        if self.was_polled.swap(false, Relaxed) {
            return None;
        }
        let mut state = self.state.try_lock().ok()?;
        let wait = state.settle();
        state.thread = Some((doorbell.clone(), wait.deadline));
        if state.worker == Sleep::Armed && state.links.has_news() {
            state.worker = Sleep::Woken;
            self.doorbell.ring();
        }
        Some(wait)
    }
}

impl<D: Driver> Port<D> {
    /// # Safety
    /// `D` drives the site.
    pub(super) unsafe fn open(site: &Arc<Site>) -> Result<Port<D>> {
        // SAFETY: the caller vouches for the site.
        let (path, doorbell) = (unsafe { Buffers::open(site) }?, Doorbell::new()?);
        let watch = || -> rustix::io::Result<OwnedFd> {
            let epoll = epoll::create(CreateFlags::CLOEXEC)?;
            epoll::add(&epoll, path.descriptor(), EventData::new_u64(0), EventFlags::IN)?;
            epoll::add(&epoll, &doorbell, EventData::new_u64(0), EventFlags::IN)?;
            Ok(epoll)
        };
        let epoll = watch().map_err(|cause| Code::Exhausted.while_doing("make a descriptor to sleep on", cause))?;
        let links = Links::new(path, site.settings.keepalive, u128::from(random()?) << 64 | u128::from(random()?));
        let address = links.contact().to_bytes();
        let state = Mutex::new(State { links, worker: Sleep::Awake, thread: None, most_links: 0 });
        let shared = Arc::new(Shared { state, was_polled: AtomicBool::new(false), doorbell });
        thread::enrol(shared.clone())?;
        let (lent, room, process) = (Vec::new(), Vec::new(), std::process::id());
        Ok(Port { shared, site: site.clone(), lent, room, address, epoll, process })
    }
}

impl<D: Driver> plugin::Port for Port<D> {
    fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        self.lent.clear();
        let mut state = self.shared.lock();
        if thorough {
            self.shared.was_polled.store(true, Relaxed);
            if state.worker == Sleep::Armed {
                state.worker = Sleep::Awake;
            }
        } else if state.links.is_idle() && !state.links.path.has_input() {
            return;
        }
        let now = Instant::now();
        state.links.reuse_numbers();
        state.advance(now);
        while events.room() > 0
            && let Some((id, event)) = state.links.next_event(now)
        {
            match event {
                Event::Up => events.link_up(id),
                Event::Accepted => events.accepted(id, 0, ""),
                Event::Frame(frame) => {
                    // SAFETY: the frame is kept, unchanged, until the next poll.
                    unsafe { events.frame(id, frame.head, Bytes::new(frame.data()), 0) };
                    self.lent.push(frame);
                }
                Event::Flushed(token) => events.completion(token, Ok(0)),
                Event::Room => {}
                Event::Down(why) => events.link_down(id, &why),
            }
        }
        state.links.transmit();
        state.remind_thread(now);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn arm(&mut self) -> Armed {
        let mut state = self.shared.lock();
        if std::mem::replace(&mut state.worker, Sleep::Armed) == Sleep::Woken {
            self.shared.doorbell.silence();
        }
        let (wait, now) = (state.settle(), Instant::now());
        if wait.descriptor.is_none() {
            // This fails if an earlier call has done it.
            let _ = epoll::delete(&self.epoll, state.links.path.descriptor());
        }
        state.remind_thread(now);
        if state.links.has_news() || wait.deadline.is_some_and(|deadline| deadline <= now) {
            return Armed::Busy;
        }
        Armed::Asleep(wait.deadline.map(|deadline| deadline - now))
    }
}

impl<D: Driver> plugin::Transport for Port<D> {
    fn address(&self) -> &[u8] {
        &self.address
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        QueueAddress::parse(&self.site, Contact::parse(address)?.path).map(drop)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        let contact = Contact::parse(address)?;
        // This may block, and the thread must be free to serve the other links meanwhile.
        // SAFETY: `open` was promised that `D` drives the site.
        let route = unsafe { Route::new(&self.site, contact.path) }?;
        self.shared.call(|links, now| links.connect(route, &contact, now))
    }

    fn close(&mut self, link: LinkId, graceful: bool) {
        self.shared.call(|links, now| links.close(link, graceful, now));
    }

    fn send(&mut self, link: LinkId, head: Head, data: &[u8], _: bool) -> Result<Posted> {
        if data.len() > MAX_FRAME {
            return Ok(Posted::Busy);
        }
        self.shared.call(|links, now| links.send(link, head, data, now))
    }

    fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        let length = wanted.min(MAX_FRAME);
        let is_admitted = self.shared.call(|links, now| links.admits(link, length, now))?;
        self.room.resize(self.room.len().max(length), 0);
        Ok(is_admitted.then(|| &mut self.room[..length]))
    }

    fn commit(&mut self, link: LinkId, head: Head, length: usize, _: bool) -> Result<Posted> {
        let posted =
            self.room.get(..length).map(|data| self.shared.call(|links, now| links.send(link, head, data, now)));
        let posted = posted.transpose()?.filter(|&posted| posted != Posted::Busy);
        posted.ok_or_else(|| Code::Invalid.because("the frame is longer than the room that was reserved"))
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Posted> {
        self.shared.call(|links, now| links.flush(link, token, now))
    }
}

impl<D: Driver> Drop for Port<D> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // The links are the parent's, whose thread may have been changing them at the fork.
            return std::mem::forget(self.shared.clone());
        }
        thread::withdraw(&*self.shared);
        let (links, start) = (&mut self.shared.lock().links, Instant::now());
        links.end_all(&Code::LinkDown.because("the port was closed"), start);
        while start.elapsed() < PARTING && (links.path.is_sending() || links.hurry_resets()) {
            std::thread::yield_now();
        }
    }
}
