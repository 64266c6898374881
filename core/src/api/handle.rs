//! Posting from other threads.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, OnceLock};

use crossbeam_queue::SegQueue;

use super::buffer::sealed::Buffer;
use super::request::outcome;
use super::{Pending, Reply, Request, Sink, Source, Worker};
use crate::request::{Status, Watcher};
use crate::transport::Doorbell;
use crate::{EndpointId, Error, Result, Selector};

/// Runs on the worker's thread, or with no worker if that has closed.
type Command = Box<dyn FnOnce(Option<&Worker>) + Send>;

/// What other threads have posted.
#[derive(Default)]
pub(super) struct Commands {
    queue: SegQueue<Command>,
    has_work: AtomicBool,
    is_armed: AtomicBool,
    is_closed: AtomicBool,
    doorbell: OnceLock<Arc<Doorbell>>,
}

impl Commands {
    pub fn post(&self, command: Command) {
        self.queue.push(command);
        self.signal();
        if self.is_closed.load(SeqCst) {
            self.run(None);
        }
    }

    /// Has the worker's next step run its upcalls. Either this sees it armed, or arming sees the work.
    pub fn signal(&self) {
        self.has_work.store(true, SeqCst);
        if self.is_armed.load(SeqCst) && self.is_armed.swap(false, SeqCst) {
            self.ring();
        }
    }

    pub fn arm(&self) -> bool {
        self.is_armed.store(true, SeqCst);
        !self.has_work.load(SeqCst)
    }

    #[cold]
    pub fn ring(&self) {
        if let Some(doorbell) = self.doorbell.get() {
            doorbell.ring();
        }
    }

    pub fn install_doorbell(&self, doorbell: Arc<Doorbell>) {
        self.doorbell.get_or_init(|| doorbell);
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_work.load(Relaxed)
    }

    /// Runs the commands that are waiting now, and no later ones, so that busy threads cannot starve the polling.
    pub fn run(&self, worker: Option<&Worker>) {
        self.has_work.swap(false, SeqCst);
        for _ in 0..self.queue.len() {
            let Some(command) = self.queue.pop() else { break };
            // The command may wait for what a later one does.
            self.has_work.fetch_or(!self.queue.is_empty(), Relaxed);
            // A closing worker may find one that its poster has yet to refuse. What that posted would never end.
            command(worker.filter(|_| !self.is_closed.load(SeqCst)));
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.run(None);
    }
}

/// Posts to a worker from any thread, in order. The worker's own thread must keep making progress, or waiting.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Commands>);

impl Handle {
    /// Runs `call` on the worker's thread. The reply is [`Error::Closed`] if the worker has closed, and
    /// [`Error::Failed`] if `call` panics.
    pub fn run<R: Send + 'static>(&self, call: impl FnOnce(&Worker) -> R + Send + 'static) -> Reply<Result<R>> {
        let (reply, answer) = Reply::new();
        self.0.post(Box::new(move |worker| {
            // The worker serves other threads too, so the panic goes to the one that asked.
            let run = |worker| {
                catch_unwind(AssertUnwindSafe(|| call(worker))).map_err(|_| Error::failed("the call panicked"))
            };
            answer.fill(worker.map_or(Err(Error::Closed), run));
        }));
        reply
    }

    /// Starts any operation on the worker's thread: `post` is given the worker and `buffer`.
    ///
    /// If `post` panics, the buffer is gone, and the panic goes on in whoever waits for the result.
    pub fn post<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        post: impl for<'w> FnOnce(&'w Worker, B) -> Request<'w, B> + Send + 'static,
    ) -> Pending<B> {
        let (reply, answer) = Reply::new();
        self.0.post(Box::new(move |worker| {
            let Some(worker) = worker else {
                return answer.fill(Ok(outcome(buffer, (Status::default(), Some(Error::Closed.into())))));
            };
            let request = match catch_unwind(AssertUnwindSafe(|| post(worker, buffer))) {
                Ok(request) => request,
                Err(panic) => return answer.fill(Err(panic)),
            };
            answer.note_request(request.id(), request.is_input());
            request.then_as(Watcher::Thread, move |_, outcome| answer.fill(Ok(outcome)));
        }));
        Pending { reply, handle: self.clone() }
    }

    /// Ends the worker's sleep, or else keeps it from the next one until it has made progress.
    pub fn wake(&self) {
        self.0.signal();
    }

    /// See [`Endpoint::send`](crate::Endpoint::send).
    pub fn send<B: Source + Send + 'static>(&self, to: EndpointId, tag: u64, buffer: B) -> Pending<B> {
        self.post(buffer, move |worker, buffer| worker.endpoint(to).send(tag, buffer))
    }

    /// See [`Worker::receive`].
    pub fn receive<B: Sink + Send + 'static>(&self, tags: impl Into<Selector>, buffer: B) -> Pending<B> {
        let tags = tags.into();
        self.post(buffer, move |worker, buffer| worker.receive(tags, buffer))
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Handle").finish_non_exhaustive()
    }
}
