//! One worker's direct accesses, from posting to completion.

mod combining;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use laneway_gpu::{Driver, Foreign, Gpu, Handle, Import, Reducers, find_or_make, nap};
use laneway_plugin_api::{Armed, Class, Code, Combination, Error, Events, Piece, Posted, Result, Token};

use super::Source;
use super::attachments::{Attachment, Attachments};
use super::fetch::Fetch;
use super::queue::{Access, Queue, Way};
use crate::remote::RECHECK;

const MAX_PENDING: usize = 256;
/// How many accesses keep their lists' memory for the next.
const MAX_SPARE: usize = 32;
/// The copy engines take pieces of pinned host memory where they lie, if they are this long on average.
const LONG: u64 = 64 << 10;

/// What an access is, but for its pieces.
#[derive(Clone, Copy)]
struct Request {
    token: Token,
    is_put: bool,
    /// The GPU that copies.
    gpu: &'static Gpu,
    /// How its pieces go, if the local memory is the host's.
    host_way: Option<Way>,
    /// Its pieces are then the operands of this, each with its offset as the source.
    combination: Option<Combination>,
}

/// An access that waits for an exporter's handles. It holds no mark meanwhile.
struct Waiting {
    request: Request,
    pieces: Vec<Piece>,
    /// The pieces before this one have their mappings.
    checked: usize,
}

/// A region, as the access with the number `serial` reaches it.
#[derive(Clone, Copy)]
struct Window {
    serial: u64,
    address: u64,
    length: u64,
    way: Way,
}

pub struct Accesses {
    driver: Driver,
    attachments: Arc<Attachments>,
    queues: Vec<Queue>,
    reducers: Reducers<Access>,
    waiting: VecDeque<Waiting>,
    /// For the first of those.
    fetch: Option<Fetch>,
    ended: VecDeque<(Token, Result<()>)>,
    /// How many have been taken and not reported.
    pending: usize,
    spare: Vec<Access>,
    /// By attachment, so that an access marks a region once however its pieces are ordered.
    windows: Vec<Window>,
    serial: u64,
    /// When the worker first slept since an access began or ended.
    asleep_since: Option<Instant>,
}

/// The driver has many ways to say that two GPUs do not reach each other, and only a shortage may pass.
fn refusal(cause: Error) -> Error {
    if cause.code() != Code::Failed {
        return cause;
    }
    Code::RefusedClasses.because(format!("the peer's memory cannot be mapped: {}", cause.text()))
}

fn recycle(spare: &mut Vec<Access>, mut access: Access) {
    access.clear();
    if spare.len() < MAX_SPARE {
        spare.push(access);
    }
}

impl Accesses {
    pub fn new(driver: Driver, attachments: Arc<Attachments>) -> Accesses {
        let (queues, reducers, waiting, fetch, ended, pending, spare, windows, serial, asleep_since) =
            Default::default();
        Accesses {
            driver,
            attachments,
            queues,
            reducers,
            waiting,
            fetch,
            ended,
            pending,
            spare,
            windows,
            serial,
            asleep_since,
        }
    }

    /// # Safety
    /// As for [`Transport::access`](laneway_plugin_api::Transport::access).
    pub unsafe fn post(&mut self, pieces: &[Piece], local: &Class, is_put: bool, token: Token) -> Result<Posted> {
        if pieces.is_empty() {
            return Ok(Posted::Done);
        }
        // SAFETY: the caller vouches for the attachments and the memory.
        unsafe { self.start(self.request(pieces, local, is_put, token)?, pieces) }
    }

    /// # Safety
    /// As for [`Accesses::enqueue`].
    unsafe fn start(&mut self, request: Request, pieces: &[Piece]) -> Result<Posted> {
        if self.pending == MAX_PENDING {
            return Ok(Posted::Busy);
        }
        self.sweep();
        // SAFETY: the caller vouches for it.
        if !unsafe { self.enqueue(request, pieces) }? {
            self.waiting.push_back(Waiting { request, pieces: pieces.to_vec(), checked: 0 });
        }
        (self.pending, self.asleep_since) = (self.pending + 1, None);
        self.advance(false);
        Ok(Posted::Pending)
    }

    /// # Safety
    /// There are pieces, and they name live attachments.
    unsafe fn request(&self, pieces: &[Piece], local: &Class, is_put: bool, token: Token) -> Result<Request> {
        let address = if is_put { pieces[0].source } else { pieces[0].destination };
        if local.kind == self.driver.memory().kind {
            // Finding it waits for the program's plain copies. For the other pieces, its context has been covered by
            // that, or their allocations were when they were classified.
            self.driver.find(address);
            self.driver.vendor().await_plain_copies();
            return Ok(Request {
                token,
                is_put,
                gpu: self.driver.gpu(local.device)?,
                host_way: None,
                combination: None,
            });
        }
        if !local.is_host() {
            let text = format!("{:?}_ipc does not copy memory of the class {local}", self.driver);
            return Err(Code::RefusedClasses.because(text));
        }
        // SAFETY: the caller vouches for the attachment.
        let gpu = self.driver.active_gpu(Some(unsafe { Attachment::named(pieces[0].registration) }.gpu));
        let gpu = gpu.ok_or_else(|| Code::RefusedBuffer.because("this process uses no GPU that could copy"))?;
        let total = pieces.iter().fold(0, |total: u64, piece| total.saturating_add(piece.length));
        let is_in_place = total / pieces.len() as u64 >= LONG && self.driver.is_pinned(address);
        let host_way = Some(if is_in_place { Way::Unmapped } else { Way::Bounced });
        Ok(Request { token, is_put, gpu, host_way, combination: None })
    }

    /// Gives an access to its GPU's queue, unless some of its memory has yet to be fetched.
    ///
    /// # Safety
    /// There are pieces, whose attachments and local memory stay valid until the access is reported.
    unsafe fn enqueue(&mut self, request: Request, pieces: &[Piece]) -> Result<bool> {
        if let Some(combination) = request.combination {
            // SAFETY: the caller vouches for the attachments.
            return unsafe { self.enqueue_combination(request, combination, pieces) };
        }
        let is_its = |queue: &Queue| queue.gpu().ordinal() == request.gpu.ordinal();
        let queue = find_or_make(&mut self.queues, is_its, || Queue::new(self.driver, request.gpu))?;
        let mut access = self.spare.pop().unwrap_or_default();
        (access.token, access.is_put) = (request.token, request.is_put);
        // SAFETY: the caller vouches for it all, and each piece is filed under its way.
        unsafe {
            let outcome = self.translate(request, pieces, &mut access);
            if outcome == Ok(true) {
                self.queues[queue].push(access)
            } else {
                recycle(&mut self.spare, access)
            }
            outcome
        }
    }

    /// Marks the regions, checks the pieces, and turns their offsets into addresses. Says whether all are mapped.
    ///
    /// # Safety
    /// The pieces name live attachments.
    unsafe fn translate(&mut self, request: Request, pieces: &[Piece], access: &mut Access) -> Result<bool> {
        self.serial += 1;
        for run in pieces.chunk_by(|one, other| one.registration == other.registration) {
            // SAFETY: the caller vouches for the attachment.
            let attachment = unsafe { Attachment::named(run[0].registration) };
            let known = self.windows.get(attachment.number).filter(|it| it.serial == self.serial).copied();
            let Some(window) = known.map_or_else(|| self.open(attachment, request, access), |it| Ok(Some(it)))? else {
                return Ok(false);
            };
            let mut is_outside = false;
            let mut locate = |offset: u64, length: u64| {
                is_outside |= (offset > window.length) | (length > window.length.wrapping_sub(offset));
                window.address.wrapping_add(offset)
            };
            let (list, run) = (&mut access.pieces[window.way as usize], run.iter());
            if request.is_put {
                list.extend(run.map(|&it| Piece { destination: locate(it.destination, it.length), ..it }));
            } else {
                list.extend(run.map(|&it| Piece { source: locate(it.source, it.length), ..it }));
            }
            if is_outside {
                return Err(Code::Denied.because("the access lies outside the region"));
            }
        }
        Ok(true)
    }

    /// Makes an access hold a region, unless that has yet to be fetched.
    fn open(&mut self, attachment: &Attachment, request: Request, access: &mut Access) -> Result<Option<Window>> {
        access.marks.push(attachment.mark()?);
        attachment.pass.check(request.is_put, 0, 0)?;
        let (mut address, length) = (attachment.pass.terms().address, attachment.pass.terms().length);
        if !attachment.is_local {
            let Some(mapping) = self.map(attachment, request.gpu)? else { return Ok(None) };
            address = mapping.address() + (address - attachment.remote.identity.base);
            access.mappings.push(mapping);
        }
        let way = match (attachment.gpu == request.gpu.id(), attachment.is_local) {
            (false, true) => request.host_way.map_or(Way::Peer, |_| Way::Unmapped),
            (false, false) => request.host_way.unwrap_or(Way::Mapped),
            (true, _) => request.host_way.unwrap_or(Way::WithinGpu),
        };
        let window = Window { serial: self.serial, address, length, way };
        self.windows.resize(self.windows.len().max(attachment.number + 1), Window { serial: 0, ..window });
        self.windows[attachment.number] = window;
        Ok(Some(window))
    }

    fn map(&self, attachment: &Attachment, gpu: &'static Gpu) -> Result<Option<Arc<Import>>> {
        match (attachment.remote.mapping(gpu), &attachment.source) {
            (None, &Source::Handle(bytes)) => {
                let opened = attachment.remote.open(gpu, &Foreign::new(gpu, &Handle::Plain(bytes))?);
                self.attachments.note_mapping();
                opened.map(Some).map_err(refusal)
            }
            (mapping, _) => Ok(mapping),
        }
    }

    /// Fetches what the first waiting access lacks, and queues that once it lacks nothing.
    fn advance_waiting(&mut self) {
        while let Some(mut first) = self.waiting.pop_front() {
            match self.fetch_for(&mut first) {
                Ok(true) => {}
                Ok(false) => return self.waiting.push_front(first),
                Err(cause) => self.fail_waiting(first, cause),
            }
        }
    }

    /// Says whether the access has been queued.
    fn fetch_for(&mut self, waiting: &mut Waiting) -> Result<bool> {
        if let Some(mut fetch) = self.fetch.take() {
            if !fetch.advance().map_err(refusal)? {
                self.fetch = Some(fetch);
                return Ok(false);
            }
            self.attachments.note_mapping();
        }
        let gpu = waiting.request.gpu;
        for run in waiting.pieces[waiting.checked..].chunk_by(|one, other| one.registration == other.registration) {
            // SAFETY: a pending access's attachments are valid.
            let attachment = unsafe { Attachment::named(run[0].registration) };
            if let Source::Exporter(address) = &attachment.source
                && !attachment.is_local
                && attachment.remote.mapping(gpu).is_none()
            {
                self.fetch = Some(Fetch::start(address, attachment.remote.clone(), gpu)?);
                return Ok(false);
            }
            waiting.checked += run.len();
        }
        // SAFETY: `post` was promised all that this needs.
        let outcome = unsafe { self.enqueue(waiting.request, &waiting.pieces) };
        waiting.checked = 0;
        outcome.or_else(|cause| {
            self.ended.push_back((waiting.request.token, Err(cause)));
            Ok(true)
        })
    }

    /// Fails an access whose fetch has failed. Those that need the same owner's go with it, lest each wait as long.
    #[cold]
    fn fail_waiting(&mut self, first: Waiting, cause: Error) {
        // SAFETY: a pending access's attachments are valid.
        let attachment = |piece: &Piece| unsafe { Attachment::named(piece.registration) };
        let (culprit, gpu) = (attachment(&first.pieces[first.checked]), first.request.gpu);
        if let Err(denial) = culprit.mark() {
            return self.ended.push_back((first.request.token, Err(denial)));
        }
        let is_stuck = |it: &Attachment| {
            it.remote.identity.owner == culprit.remote.identity.owner && it.remote.mapping(gpu).is_none()
        };
        let passing = Code::RefusedBuffer.because(cause.text().to_owned());
        self.ended.push_back((first.request.token, Err(cause)));
        self.waiting.retain(|other| {
            let fails = other.pieces.iter().map(attachment).any(is_stuck);
            self.ended.extend(fails.then(|| (other.request.token, Err(passing.clone()))));
            !fails
        });
    }

    fn advance(&mut self, thorough: bool) {
        self.advance_waiting();
        for queue in &mut self.queues {
            queue.advance(thorough, |access, outcome| {
                self.ended.push_back((access.token, outcome));
                recycle(&mut self.spare, access);
            });
        }
        while let Some((access, outcome)) = self.reducers.take_ended() {
            self.ended.push_back((access.token, outcome));
            recycle(&mut self.spare, access);
        }
    }

    fn sweep(&self) {
        if self.attachments.needs_sweeping() {
            self.attachments.sweep();
        }
    }

    #[inline]
    pub fn poll(&mut self, events: &mut Events<'_>, thorough: bool) {
        if self.pending > 0 {
            self.advance(thorough);
            for (token, outcome) in self.ended.drain(..self.ended.len().min(events.room())) {
                events.completion(token, outcome.map(|()| 0));
                (self.pending, self.asleep_since) = (self.pending - 1, None);
            }
        }
        if thorough {
            self.sweep();
        }
    }

    /// A GPU wakes nobody, so a worker with accesses under way sleeps only briefly.
    pub fn arm(&mut self) -> Armed {
        if self.pending == 0 {
            return Armed::Asleep(self.attachments.needs_sweeping().then_some(RECHECK));
        }
        self.advance(false);
        let since = *self.asleep_since.get_or_insert_with(Instant::now);
        let since = self.fetch.as_ref().map_or(since, |fetch| fetch.heard_at.max(since));
        if self.ended.is_empty() { Armed::Asleep(Some(nap(since))) } else { Armed::Busy }
    }

    /// In a forked child, leaves the marks to the parent, whose copies they stand for.
    pub fn forget(&mut self) {
        mem::forget((mem::take(&mut self.queues), mem::take(&mut self.reducers)));
    }
}
