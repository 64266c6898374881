//! The worker's ports, the calls pending on them, and how often each is polled.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use laneway_plugin_api::abi::MAX_ADDRESS;
use laneway_plugin_api::{Class, Code, DeviceFlags, LinkId, Operation, Posted, Result, Span, Token, host};

use super::{AccessKey, CallKey, FetchKey, FetchPieceKey, Grouped, JobKey, LinkKey, SendKey, SendPieceKey, id_of};
use crate::clock::{self, MICROSECOND, MILLISECOND, Time};
use crate::context::{Context, OpenDevice};
use crate::memory::{Cache, Registered};
use crate::planner::DeviceModel;

/// The least time between two patrols, in which every port is polled thoroughly and timers fire.
const PATROL: Time = MILLISECOND;
/// Between patrols, one port in turn gets a thorough poll about this often.
const VISIT: Time = 50 * MICROSECOND;
/// A port that has been quiet this long is no longer polled every time.
const COOLING: Time = 10 * MILLISECOND;

pub(super) struct Port {
    pub plugin: host::Port,
    pub model: DeviceModel,
    pub listens: bool,
    /// The most data to put in one frame.
    pub frame: usize,
    /// By the plugin's link number.
    pub links: Vec<LinkKey>,
    /// How many control lanes it carries.
    pub lanes: usize,
    /// Its poll failed, so it is never called on again.
    pub is_broken: bool,
    context: Context,
    poll_ns: u32,
    pending: usize,
    /// It was posted to, or reported something, since the last patrol. Then it is among the hot.
    is_used: bool,
    last_used: Time,
}

impl Port {
    /// # Safety
    /// The memory must stay valid as long as the result is held.
    pub unsafe fn register(&self, span: Span, class: Class, access: u32) -> Result<Arc<Registered>> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            Cache::register(&self.context.0, (self.plugin.domain(), DeviceFlags(self.model.flags)), span, class, access)
        }
    }
}

/// What a pending call on a plugin is for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Bulk,
    Place,
    EarlyOffer(SendKey),
    EarlyFetch(FetchKey),
    Send(SendPieceKey),
    Fetch(FetchPieceKey),
    Access(AccessKey),
    Job(JobKey),
}

pub(super) struct Call {
    pub port: usize,
    pub link: LinkKey,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Called {
    Done,
    Pending(CallKey),
    Busy,
}

/// What the next step of progress polls.
pub(super) enum Round {
    /// The hot ports.
    Hot,
    /// The hot ports, and this one thoroughly.
    Visit(usize),
    /// All ports thoroughly.
    Patrol,
}

#[derive(Default)]
pub(super) struct Ports {
    all: Vec<Port>,
    calls: Grouped<LinkKey, CallKey, Call>,
    /// The ports that every step polls.
    pub hot: Vec<usize>,
    /// Steps until the next visit, steps between two, and visits since the last patrol.
    countdown: u64,
    stride: u64,
    visits: u64,
    next_visited: usize,
    last_patrol: Time,
    next_patrol: Time,
}

impl Ports {
    pub fn open(&mut self, context: &Context, device: &OpenDevice) -> Result<usize> {
        let plugin = device.domain.open_port()?;
        if plugin.address().len() > MAX_ADDRESS {
            return Err(Code::Invalid.because("its address is too long"));
        }
        let frame = device
            .model
            .on_host(Operation::FRAMES)
            .map_or(0, |it| if it.piece_size == 0 { it.max_size } else { it.piece_size.min(it.max_size) });
        self.all.push(Port {
            plugin,
            model: device.model.clone(),
            listens: device.listens,
            frame: usize::try_from(frame).unwrap_or(usize::MAX),
            links: Vec::new(),
            lanes: 0,
            is_broken: false,
            context: context.clone(),
            poll_ns: device.poll_ns,
            pending: 0,
            is_used: false,
            last_used: 0,
        });
        Ok(self.all.len() - 1)
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Port> {
        self.all.iter()
    }

    #[inline]
    pub fn link(&self, port: usize, id: LinkId) -> LinkKey {
        self.all[port].links.get(id as usize).copied().unwrap_or_default()
    }

    /// Has a port's plugin make a link, whose number must be free.
    pub fn make_link(&mut self, port: usize, make: impl FnOnce(&mut host::Port) -> Result<LinkId>) -> Result<LinkId> {
        let id = make(self.used(port))?;
        if self.link(port, id) == LinkKey::default() {
            Ok(id)
        } else {
            Err(Code::Failed.because("its plugin reused a link's number"))
        }
    }

    /// A port's plugin, to post to. The port is then polled every time, until it has been quiet for a while.
    #[inline]
    pub fn used(&mut self, index: usize) -> &mut host::Port {
        if !self.all[index].is_used {
            self.warm(index);
        }
        &mut self.all[index].plugin
    }

    #[cold]
    fn warm(&mut self, index: usize) {
        self.all[index].is_used = true;
        if !self.hot.contains(&index) && !self.all[index].is_broken {
            self.hot.push(index);
        }
    }

    /// Makes a call that may complete later.
    #[inline]
    pub fn call(
        &mut self,
        port: usize,
        link: LinkKey,
        purpose: Purpose,
        post: impl FnOnce(&mut host::Port, Token) -> Result<Posted>,
    ) -> Result<Called> {
        if self.all[port].is_broken {
            return Err(Code::Failed.because("its plugin has failed"));
        }
        let key = self.calls.insert(link, Call { port, link, purpose });
        let posted = post(self.used(port), id_of(key));
        if matches!(posted, Ok(Posted::Pending)) {
            self.all[port].pending += 1;
            return Ok(Called::Pending(key));
        }
        self.calls.remove(key);
        posted.map(|posted| if posted == Posted::Busy { Called::Busy } else { Called::Done })
    }

    /// Takes back a pending call's memory at once, if its plugin can, and returns how many bytes it had moved.
    pub fn recall(&mut self, key: CallKey, link: LinkId) -> Option<u64> {
        let port = self.calls.get(key)?.port;
        let moved = self.used(port).recall(link, id_of(key))?;
        self.end_call(port, key).map(|_| moved)
    }

    #[inline]
    pub fn end_call(&mut self, port: usize, key: CallKey) -> Option<Call> {
        self.calls.get(key).filter(|call| call.port == port)?;
        self.all[port].pending -= 1;
        self.calls.remove(key)
    }

    /// Forgets the calls on a link that has ended.
    pub fn end_calls_of(&mut self, port: usize, link: LinkKey) -> Vec<Purpose> {
        self.calls.of(link).into_iter().filter_map(|call| Some(self.end_call(port, call)?.purpose)).collect()
    }

    pub fn calls_on(&self, port: usize) -> Vec<CallKey> {
        self.calls.iter().filter(|(_, call)| call.port == port).map(|(key, _)| key).collect()
    }

    #[inline]
    pub fn round(&mut self) -> Round {
        self.countdown = self.countdown.wrapping_sub(1);
        if clock::coarse() >= self.next_patrol {
            Round::Patrol
        } else if self.countdown != 0 {
            Round::Hot
        } else {
            self.visit()
        }
    }

    #[cold]
    fn visit(&mut self) -> Round {
        (self.countdown, self.visits) = (self.stride, self.visits + 1);
        // A program that polls rarely has every port polled each time.
        if self.stride == 1 || self.all.is_empty() {
            return Round::Patrol;
        }
        self.next_visited = (self.next_visited + 1) % self.all.len();
        Round::Visit(self.next_visited)
    }

    /// Makes the next round a patrol, as it must be after sleeping.
    pub fn hurry(&mut self) {
        self.next_patrol = 0;
    }

    /// Follows a patrol: learns how fast the program polls, and lets quiet ports cool.
    pub fn replan(&mut self, now: Time) {
        // Polling so fast that no patrol has measured it yet, a program still visits often enough.
        const FIRST_STRIDE: u64 = 16;
        self.next_patrol = now + PATROL;
        let elapsed = now - self.last_patrol;
        if elapsed >= PATROL {
            let steps = self.visits * self.stride + self.stride.wrapping_sub(self.countdown);
            self.stride =
                if self.last_patrol == 0 { FIRST_STRIDE } else { (steps.saturating_mul(VISIT) / elapsed).max(1) };
            (self.countdown, self.visits, self.last_patrol) = (self.stride, 0, now);
        }
        // The cheapest ports with lanes slow no other down, so they are always hot.
        let cheapest = self.all.iter().filter(|port| port.lanes > 0).map(|port| port.poll_ns).min().unwrap_or(0);
        self.hot.clear();
        for (index, port) in self.all.iter_mut().enumerate() {
            if std::mem::take(&mut port.is_used) || port.pending > 0 {
                port.last_used = now;
            }
            let is_cheap = port.lanes > 0 && port.poll_ns <= cheapest.saturating_mul(4);
            if !port.is_broken && (is_cheap || now - port.last_used < COOLING) {
                self.hot.push(index);
            }
        }
    }
}

impl Index<usize> for Ports {
    type Output = Port;

    #[inline]
    fn index(&self, index: usize) -> &Port {
        &self.all[index]
    }
}

impl IndexMut<usize> for Ports {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Port {
        &mut self.all[index]
    }
}
