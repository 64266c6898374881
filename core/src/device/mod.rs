//! Jobs for this worker's memory engines: copies, reductions, and waits for the caller's work on a device.

mod classify;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use classify::HostRanges;
use classify::LastPosted;
use laneway_plugin_api::{self as plugin, Capability, Class, Combination, Operand, Operation, Piece, Reduction};
use slotmap::{Key, SlotMap};

use crate::event::{Event, Events};
use crate::key::{JobKey, LinkKey, RequestKey};
use crate::memory::{Data, Remote};
use crate::request::{Requests, Started, State};
use crate::transport::{Called, Purpose, Transport};
use crate::{Context, Error, Reduce, Result};

/// The caller's work on a device: all so far on a stream, or all before an event.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub(crate) kind: Class,
    pub(crate) object: u64,
    pub(crate) is_event: bool,
}

enum Task {
    /// The pieces that are left, between these classes.
    Copy(VecDeque<Piece>, Class, Class),
    Reduce(Reduction, Class),
    /// With the regions, which keep the operands attached.
    Combine {
        work: Combination,
        operands: Vec<Operand>,
        device: Class,
        _regions: Vec<Arc<Remote>>,
    },
    /// With the buffer of the request's own operation, if that is what waits.
    Wait(Work, Option<Data>),
}

struct Job {
    request: RequestKey,
    task: Task,
    /// The ports that may do it, the cheapest last.
    engines: Vec<(usize, Capability)>,
    /// An engine has its memory.
    is_running: bool,
}

pub(crate) struct Devices {
    jobs: SlotMap<JobKey, Job>,
    /// Those that found their engine busy.
    stalled: VecDeque<JobKey>,
    last_posted: Option<LastPosted>,
    last_was_on_device: bool,
    context: Context,
    requests: Rc<Requests>,
    events: Rc<Events>,
}

/// The runs of two buffers of one length, side by side.
fn pair_up(from: &Data, to: &Data) -> VecDeque<Piece> {
    let (mut pieces, mut done) = (VecDeque::new(), 0);
    for source in from.spans(0, from.length) {
        let mut address = source.address.expose_provenance() as u64;
        for destination in to.spans(done, source.length) {
            let (destination, length) = (destination.address.expose_provenance() as u64, destination.length as u64);
            pieces.push_back(Piece { source: address, destination, length, registration: 0 });
            address += length;
        }
        done += source.length;
    }
    pieces
}

fn failure(cause: plugin::Error) -> Error {
    match cause.code() {
        plugin::Code::Denied => Error::Denied(cause.text().into()),
        plugin::Code::Unreachable => Error::PeerLost(cause.text().into()),
        _ => Error::failed(cause),
    }
}

fn suits(capability: &Capability, piece: &Piece) -> bool {
    (capability.min_size..=capability.max_size).contains(&piece.length)
        && (piece.source | piece.destination).is_multiple_of(capability.alignment.into())
}

/// The memory engines' capabilities that are `wanted`, the cheapest for `length` bytes last.
fn engines(transport: &Transport, length: usize, wanted: impl Fn(&Capability) -> bool) -> Vec<(usize, Capability)> {
    let engines = transport.ports.iter().enumerate().filter(|(_, port)| !port.model.is_transport);
    let all = engines.flat_map(|(index, port)| port.model.capabilities.iter().map(move |it| (index, *it)));
    let mut able: Vec<_> = all.filter(|(_, it)| wanted(it)).collect();
    let cost = |it: &Capability| it.latency_ns + it.overhead_ns + length as f64 / it.bandwidth_gbs;
    able.sort_by(|(_, one), (_, other)| cost(other).total_cmp(&cost(one)));
    able
}

fn waiters(transport: &Transport, work: &Work) -> Vec<(usize, Capability)> {
    let mut engines = engines(transport, 0, |it| it.source.kind == work.kind.kind && !work.kind.is_host());
    engines.sort_by_key(|&(port, _)| port);
    engines.dedup_by_key(|&mut (port, _)| port);
    engines
}

impl Devices {
    pub fn new(context: Context, requests: Rc<Requests>, events: Rc<Events>) -> Devices {
        let (jobs, stalled, last_posted, last_was_on_device) = Default::default();
        Devices { jobs, stalled, last_posted, last_was_on_device, context, requests, events }
    }

    pub fn hold_memory(&self) -> bool {
        self.jobs.values().any(|job| job.is_running)
    }

    /// Whether a copy or a reduction is under way, or waits for its engine.
    pub fn has_work(&self) -> bool {
        self.jobs.values().any(|job| !matches!(job.task, Task::Wait(..)))
    }

    #[inline]
    pub fn is_stalled(&self) -> bool {
        !self.stalled.is_empty()
    }

    pub fn copy(&mut self, transport: &mut Transport, from: Data, to: Data) -> Started {
        if from.length != to.length {
            return self
                .requests
                .refuse(Error::invalid(format_args!("cannot copy {} bytes into {}", from.length, to.length)));
        }
        if from.is_host() && to.is_host() {
            return from.copy_to(&to).map_or_else(|error| self.requests.refuse(error), |()| Started::Done(0));
        }
        let (source, destination) = (transport.classes.buffer(&from).class, transport.classes.buffer(&to).class);
        if from.is_packed() || to.is_packed() {
            return self.requests.refuse(Error::invalid("a datatype can be copied only to or from host memory"));
        }
        if from.length == 0 {
            return Started::Done(0);
        }
        let request = self.requests.start(State::Detached, from.length);
        self.copy_pieces(transport, request.key(), pair_up(&from, &to), (source, destination));
        Started::Pending(request)
    }

    /// Copies pieces between two classes of memory, and then ends `request`.
    pub fn copy_pieces(
        &mut self,
        transport: &mut Transport,
        request: RequestKey,
        pieces: VecDeque<Piece>,
        (source, destination): (Class, Class),
    ) {
        let engines = engines(transport, pieces.iter().map(|piece| piece.length as usize).sum(), |it| {
            it.operation == Operation::COPY
                && it.source.admits(&source)
                && it.destination.admits(&destination)
                && pieces.iter().all(|piece| suits(it, piece))
        });
        self.run_for(transport, request, Task::Copy(pieces, source, destination), engines);
    }

    /// `work` lacks the addresses and the count, which the left operands, the right ones and the results give.
    pub fn reduce(&mut self, transport: &mut Transport, work: Reduction, buffers: [Data; 3]) -> Started {
        let (length, class) = (buffers[0].length, transport.classes.buffer(&buffers[0]).class);
        let width = usize::from(work.width);
        let address = |data: Data| {
            let Class { kind, device, .. } = transport.classes.buffer(&data).class;
            let is_alike = (data.length, kind, device) == (length, class.kind, class.device);
            let spans = (is_alike && !data.is_packed()).then(|| data.spans(0, length));
            let address = spans.filter(|spans| spans.len() == 1).map(|spans| spans[0].address.expose_provenance());
            address.filter(|address| (address | length).is_multiple_of(width)).map(|address| address as u64)
        };
        let [Some(left), Some(right), Some(destination)] = buffers.map(address) else {
            if buffers.iter().all(|data| data.length == 0) {
                return Started::Done(0);
            }
            let needs = "three aligned, contiguous buffers of the same whole number of elements, on one device";
            return self.requests.refuse(Error::invalid(format_args!("a reduction needs {needs}")));
        };
        let work = Reduction { left, right, destination, count: (length / width) as u64, ..work };
        let whole = Piece { source: left | right, destination, length: length as u64, registration: 0 };
        let engines = engines(transport, length, |it| {
            let has_operation = work.operation <= Reduce::Maximum as u32 || it.flags & Capability::LOGIC != 0;
            it.operation == Operation::REDUCE && has_operation && it.source.admits(&class) && suits(it, &whole)
        });
        self.start_job(transport, length, Task::Reduce(work, class), engines)
    }

    /// Each operand is a region and an offset in it. One plugin must have granted them all.
    pub fn combine(
        &mut self,
        transport: &mut Transport,
        work: Combination,
        device: Class,
        operands: Vec<(Arc<Remote>, u64)>,
    ) -> Started {
        let domain = operands.first().and_then(|(region, _)| Some(&region.attachment.as_ref()?.domain));
        let is_theirs = |other: &Arc<_>| domain.is_some_and(|domain| Arc::ptr_eq(domain, other));
        let attach = |&(ref region, offset): &(Arc<Remote>, u64)| {
            let attachment = region.attachment.as_ref().filter(|it| is_theirs(&it.domain))?.handle()?.ok()?;
            Some(Operand { attachment, offset })
        };
        let port = transport.ports.iter().enumerate().find(|(_, port)| is_theirs(port.plugin.domain()));
        let direct = |it: &&Capability| it.operation == Operation::DIRECT && it.destination.admits(&device);
        let engine = port.and_then(|(at, port)| Some((at, *port.model.capabilities.iter().find(direct)?)));
        let (Some(engine), Some(attached)) = (engine, operands.iter().map(attach).collect()) else {
            let text = format!("combining on {device}: not all of the regions are open to direct accesses from there");
            return self.requests.refuse(Error::NoRoute(text.into()));
        };
        let _regions = operands.into_iter().map(|(region, _)| region).collect();
        let request = self.requests.start(State::Detached, work.count as usize * usize::from(work.width));
        self.run_for(
            transport,
            request.key(),
            Task::Combine { work, operands: attached, device, _regions },
            vec![engine],
        );
        Started::Pending(request)
    }

    pub fn wait_for(&mut self, transport: &mut Transport, work: Work) -> Started {
        self.start_job(transport, 0, Task::Wait(work, None), waiters(transport, &work))
    }

    /// Gives `request` its buffer once `work` has ended.
    pub fn release_after(&mut self, transport: &mut Transport, request: RequestKey, work: Work, data: Data) {
        let job =
            Job { request, task: Task::Wait(work, Some(data)), engines: waiters(transport, &work), is_running: false };
        let job = self.jobs.insert(job);
        self.run_job(transport, job);
    }

    fn start_job(
        &mut self,
        transport: &mut Transport,
        length: usize,
        task: Task,
        engines: Vec<(usize, Capability)>,
    ) -> Started {
        if length == 0 && !matches!(task, Task::Wait(..)) {
            return Started::Done(0);
        }
        let request = self.requests.start(State::Detached, length);
        self.run_for(transport, request.key(), task, engines);
        Started::Pending(request)
    }

    fn run_for(
        &mut self,
        transport: &mut Transport,
        request: RequestKey,
        task: Task,
        engines: Vec<(usize, Capability)>,
    ) {
        let job = self.jobs.insert(Job { request, task, engines, is_running: false });
        self.requests.set_state(request, State::Working(job));
        self.run_job(transport, job);
    }

    /// Posts a job's calls until one is pending. An engine that refuses makes way for the next.
    fn run_job(&mut self, transport: &mut Transport, key: JobKey) {
        let mut refusal = None;
        while let Some(job) = self.jobs.get_mut(key) {
            if self.requests.state(job.request) == State::Done {
                // What waited was cancelled, so its stream may be gone.
                return self.end_job(key, Err(Error::Cancelled));
            }
            let Some(&(port, capability)) = job.engines.last() else {
                let error = refusal.map_or_else(|| job.task.has_no_engine(), failure);
                return self.end_job(key, Err(error));
            };
            let mut taken = 0;
            let called = transport.ports.call(port, LinkKey::null(), Purpose::Job(key), |plugin, token| {
                // SAFETY: the request keeps its memory valid until the job ends, and its maker vouches for the work.
                unsafe {
                    match &mut job.task {
                        Task::Copy(pieces, source, destination) => {
                            let mut total = 0;
                            let fitting = pieces.iter().take(capability.max_list as usize).take_while(|piece| {
                                total += piece.length;
                                total <= capability.max_size
                            });
                            taken = fitting.count();
                            plugin.copy(&pieces.make_contiguous()[..taken], source, destination, token)
                        }
                        Task::Reduce(work, class) => plugin.reduce(&[*work], class, token),
                        Task::Combine { work, operands, device, .. } => plugin.combine(work, operands, device, token),
                        Task::Wait(work, _) => plugin.wait_for(work.object, work.is_event, token),
                    }
                }
            });
            match called {
                Ok(Called::Busy) => return self.stalled.push_back(key),
                Ok(called) => {
                    if let Task::Copy(pieces, ..) = &mut job.task {
                        pieces.drain(..taken);
                    }
                    if called != Called::Done {
                        job.is_running = !matches!(job.task, Task::Wait(..));
                        return;
                    }
                    if job.task.is_posted() {
                        return self.end_job(key, Ok(()));
                    }
                }
                Err(cause) => {
                    job.engines.pop();
                    // That one engine lacks the call says less than why another failed.
                    refusal = refusal.or((cause.code() != plugin::Code::Unsupported).then_some(cause));
                }
            }
        }
    }

    pub fn on_call(&mut self, transport: &mut Transport, key: JobKey, result: plugin::Result<()>) {
        if let Some(job) = self.jobs.get_mut(key) {
            job.is_running = false;
            match result {
                Ok(()) if !job.task.is_posted() => self.run_job(transport, key),
                result => self.end_job(key, result.map_err(failure)),
            }
        }
        self.retry(transport);
    }

    /// Tries stalled jobs again until one stays so, and returns how many went on.
    pub fn retry(&mut self, transport: &mut Transport) -> usize {
        let waiting = self.stalled.len();
        for left in (0..waiting).rev() {
            let Some(job) = self.stalled.pop_front() else { break };
            self.run_job(transport, job);
            if self.stalled.len() > left {
                self.stalled.rotate_right(1);
                break;
            }
        }
        waiting - self.stalled.len()
    }

    fn end_job(&mut self, key: JobKey, result: Result<()>) {
        let Some(job) = self.jobs.remove(key) else { return };
        match job.task {
            Task::Wait(_, Some(data)) => {
                if let Some(request) = self.requests.get(job.request).filter(|_| result.is_ok()) {
                    request.data.set(data);
                }
                self.events.push(Event::WorkEnded(job.request, result));
            }
            _ => self.requests.finish(job.request, result),
        }
    }

    /// A job whose memory an engine has runs to its end.
    pub fn cancel(&mut self, key: JobKey, why: Error) {
        if self.jobs.get(key).is_some_and(|job| !job.is_running) {
            self.end_job(key, Err(why));
        }
    }
}

impl Task {
    /// Whether its last call has been made, if it has made one.
    fn is_posted(&self) -> bool {
        !matches!(self, Task::Copy(pieces, ..) if !pieces.is_empty())
    }

    fn has_no_engine(&self) -> Error {
        match self {
            Task::Copy(_, source, destination) => Error::NoRoute(
                format!("this copy from {source} to {destination}; a message from the worker to itself is staged")
                    .into(),
            ),
            Task::Reduce(_, class) => Error::invalid(format_args!("no memory engine reduces this {class} memory")),
            Task::Combine { device, .. } => Error::NoRoute(format!("combining these regions on {device}").into()),
            Task::Wait(work, _) => {
                Error::invalid(format_args!("no memory engine waits for work on {}", work.kind.on(Class::ANY_DEVICE)))
            }
        }
    }
}
