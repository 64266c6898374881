//! The worker's ports, and the calls pending on them.

use std::ops::Index;
use std::sync::Arc;

use laneway_plugin_api::abi::MAX_ADDRESS;
use laneway_plugin_api::{Class, Code, DeviceFlags, LinkId, Operation, Posted, Result, Token, host};

use slotmap::Key;

use super::Sleeper;
use super::schedule::Schedule;
use crate::clock::Time;
use crate::collections::Grouped;
use crate::context::{Context, OpenDevice};
use crate::key::{
    AccessKey, BatchKey, CallKey, EndpointKey, FetchKey, FetchPieceKey, JobKey, LinkKey, SendKey, SendPieceKey, id_of,
};
use crate::memory::{Cache, Registered, Use};
use crate::planner::DeviceModel;

pub(crate) struct Port {
    pub plugin: host::Port,
    pub model: DeviceModel,
    pub listens: bool,
    /// The data that its plugin would have in one frame, and the most that it takes.
    pub frame: usize,
    pub max_frame: usize,
    /// By the plugin's link number. Each has its endpoint if it is known to be between two of that one's messages.
    pub links: Vec<(LinkKey, EndpointKey)>,
    /// Its poll failed, so it is never called on again.
    pub is_broken: bool,
    context: Context,
    /// How many control lanes it carries.
    pub(super) lanes: usize,
    pub(super) poll_ns: u32,
    pub(super) pending: usize,
    /// It was posted to, or reported something, since the last full poll. Then it is among the hot.
    pub(super) is_used: bool,
    pub(super) last_used: Time,
}

impl Port {
    /// See [`CacheLimits::may_keep`](crate::memory::CacheLimits::may_keep).
    pub fn may_keep(&self, class: Class, is_shown: bool, is_written: bool) -> bool {
        self.context.0.cache_limits.may_keep(DeviceFlags(self.model.flags), class, is_shown, is_written)
    }

    /// # Safety
    /// The memory must stay valid as long as the result is held.
    pub unsafe fn register(&self, what: Use) -> Result<Arc<Registered>> {
        let device = (self.plugin.domain(), DeviceFlags(self.model.flags));
        // SAFETY: the caller vouches for the memory.
        unsafe { Cache::register((&self.context.0.engines, self.context.0.cache_limits), device, what) }
    }
}

/// What a pending call on a plugin is for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Bulk,
    Place,
    Access(AccessKey),
    Batch(BatchKey),
    EarlyOffer(SendKey),
    EarlyFetch(FetchKey),
    Send(SendPieceKey),
    Fetch(FetchPieceKey),
    Job(JobKey),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Called {
    Done,
    Pending(CallKey),
    Busy,
}

#[derive(Default)]
pub(crate) struct Ports {
    pub(super) all: Vec<Port>,
    /// Each with its port and its link.
    calls: Grouped<LinkKey, CallKey, (usize, LinkKey, Purpose)>,
    pub(super) schedule: Schedule,
    pub(super) sleeper: Option<Sleeper>,
}

impl Index<usize> for Ports {
    type Output = Port;

    #[inline]
    fn index(&self, index: usize) -> &Port {
        &self.all[index]
    }
}

impl Ports {
    pub fn open(&mut self, context: &Context, device: &OpenDevice) -> Result<usize> {
        let plugin = device.domain.open_port()?;
        if plugin.address().len() > MAX_ADDRESS {
            return Err(Code::Invalid.because("its address is too long"));
        }
        let watched = self.sleeper.as_ref().map_or(Ok(()), |sleeper| sleeper.watch(&plugin));
        watched.map_err(|cause| Code::Failed.because(format!("its descriptor cannot be watched: {cause}")))?;
        let frames = device.model.on_host(Operation::FRAMES);
        let frame =
            frames.map_or(0, |it| if it.piece_size == 0 { it.max_size } else { it.piece_size.min(it.max_size) });
        let (frame, &OpenDevice { listens, poll_ns, .. }) = (usize::try_from(frame).unwrap_or(usize::MAX), device);
        let (model, context) = (device.model.clone(), context.clone());
        let (links, is_broken, lanes, pending, is_used, last_used) = Default::default();
        self.all.push(Port {
            plugin,
            model,
            listens,
            frame,
            max_frame: frames.map_or(0, |it| usize::try_from(it.max_size).unwrap_or(usize::MAX)),
            links,
            is_broken,
            context,
            lanes,
            poll_ns,
            pending,
            is_used,
            last_used,
        });
        Ok(self.all.len() - 1)
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Port> {
        self.all.iter()
    }

    #[inline]
    pub fn link(&self, port: usize, id: LinkId) -> LinkKey {
        self.all[port].links.get(id as usize).map(|link| link.0).unwrap_or_default()
    }

    /// The endpoint whose next message is due on a link, if that is known.
    ///
    /// # Safety
    /// The port must be one of these.
    #[inline(always)]
    pub unsafe fn receiver(&self, port: usize, id: LinkId) -> Option<EndpointKey> {
        // SAFETY: the caller vouches for the port.
        Some(unsafe { self.all.get_unchecked(port) }.links.get(id as usize)?.1).filter(|key| !key.is_null())
    }

    pub(super) fn set_receiver(&mut self, link: &super::Link, endpoint: EndpointKey) {
        self.all[link.port].links[link.id as usize].1 = endpoint;
    }

    pub(super) fn set_link(&mut self, port: usize, id: LinkId, key: LinkKey) {
        let links = &mut self.all[port].links;
        links.resize(links.len().max(id as usize + 1), Default::default());
        links[id as usize] = (key, EndpointKey::default());
    }

    /// A port's plugin, for a call that leaves nothing to poll for.
    #[inline]
    pub fn plugin(&mut self, index: usize) -> &mut host::Port {
        &mut self.all[index].plugin
    }

    /// Gives up a port whose plugin has failed, and returns the calls that were pending on it.
    pub fn shut(&mut self, index: usize) -> Vec<CallKey> {
        self.cool(index);
        let port = &mut self.all[index];
        if let Some(sleeper) = self.sleeper.as_ref() {
            sleeper.forget(&port.plugin);
        }
        port.is_broken = true;
        port.plugin.shut();
        self.calls.iter().filter(|(_, call)| call.0 == index).map(|(key, _)| key).collect()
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
        let key = self.calls.insert(link, (port, link, purpose));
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
        let port = self.calls.get(key)?.0;
        let moved = self.used(port).recall(link, id_of(key))?;
        self.end_call(port, key).map(|_| moved)
    }

    #[inline]
    pub fn end_call(&mut self, port: usize, key: CallKey) -> Option<(LinkKey, Purpose)> {
        self.calls.get(key).filter(|call| call.0 == port)?;
        self.all[port].pending -= 1;
        self.calls.remove(key).map(|(_, link, purpose)| (link, purpose))
    }

    /// Forgets the calls on a link that has ended.
    pub(super) fn end_calls_of(&mut self, port: usize, link: LinkKey) -> Vec<Purpose> {
        self.calls.of(link).into_iter().filter_map(|call| Some(self.end_call(port, call)?.1)).collect()
    }
}
