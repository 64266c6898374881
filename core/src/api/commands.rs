//! The way from other threads to a worker.
//!
//! Each cache line that changes cores costs as much as a whole message. So a command and its reply are one allocation,
//! and the one word that the worker polls is also the head of their list.

use std::cell::Cell;
use std::panic::RefUnwindSafe;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::Worker;
use super::reply::{Answer, Filler, Reply};
use crate::transport::Doorbell;

/// The bit of [`Commands::newest`] that asks for a step of upcalls, with or without a command.
const SIGNAL: usize = 1;

/// The start of every [`Job`].
struct Header {
    /// The address of the one that was posted before it, or zero.
    older: Cell<usize>,
    run: unsafe fn(Command, Option<&Worker>),
}

/// A call for the worker's thread, and the place for its answer.
#[repr(C)]
pub(super) struct Job<T, F: ?Sized = dyn Send> {
    header: Header,
    pub answer: Answer<T>,
    call: F,
}

// SAFETY: only the holder of its one command touches the header and the call, which is `Send`.
unsafe impl<T: Send, F: ?Sized + Send> Sync for Job<T, F> {}

// A panic leaves it with its answer or without, and never halfway.
impl<T, F: ?Sized> RefUnwindSafe for Job<T, F> {}

/// A count of a job's `Arc`, and the right to run that job.
pub(super) struct Command(NonNull<Header>);

impl Command {
    /// Runs it on the worker's thread, or on any with no worker if that has closed.
    fn run(self, worker: Option<&Worker>) {
        // SAFETY: the count keeps the job alive, and the function was made for its type.
        unsafe { (self.0.as_ref().run)(self, worker) }
    }
}

/// # Safety
/// The command must have been posted with these types.
unsafe fn run<T, F: FnOnce(Option<&Worker>, Filler<T>) + Send + 'static>(command: Command, worker: Option<&Worker>) {
    // SAFETY: it came from such an `Arc`, and is consumed here.
    let job = unsafe { Arc::from_raw(command.0.cast::<Job<T, Cell<Option<F>>>>().as_ptr()) };
    if let Some(call) = job.call.take() {
        call(worker, Filler(job));
    }
}

/// What other threads have posted. It shares no cache line with the counts of its `Arc`, which every post changes.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Commands {
    /// The address of the newest command that the worker has not taken, or zero.
    newest: AtomicUsize,
    is_armed: AtomicBool,
    is_closed: AtomicBool,
    doorbell: OnceLock<Arc<Doorbell>>,
}

impl Commands {
    /// Has `call` run in its turn, with the right to fill the reply.
    pub fn post<T: Send, F: FnOnce(Option<&Worker>, Filler<T>) + Send + 'static>(&self, call: F) -> Reply<T> {
        let header = Header { older: Cell::new(0), run: run::<T, F> };
        let job = Arc::new(Job { header, answer: Answer::default(), call: Cell::new(Some(call)) });
        let address = Arc::into_raw(job.clone()).expose_provenance();
        // Starting from a guess takes the line once, where a load would first have to share it.
        let mut newest = 0;
        while let Err(found) = self.newest.compare_exchange_weak(newest, address, SeqCst, Relaxed) {
            newest = found;
            job.header.older.set(newest & !SIGNAL);
        }
        self.wake();
        if self.is_closed.load(SeqCst) {
            self.take().for_each(|command| command.run(None));
        }
        Reply::new(job)
    }

    /// Takes every command, the newest first, and clears the signal.
    fn take(&self) -> impl Iterator<Item = Command> {
        let mut next = self.newest.swap(0, SeqCst) & !SIGNAL;
        std::iter::from_fn(move || {
            let header = NonNull::<Header>::new(ptr::with_exposed_provenance_mut(next))?;
            // SAFETY: the list held a count of each job, and the swap has made it this thread's alone.
            next = unsafe { header.as_ref() }.older.get();
            Some(Command(header))
        })
    }

    /// Has the worker's next step run its upcalls.
    pub fn signal(&self) {
        self.newest.fetch_or(SIGNAL, SeqCst);
        self.wake();
    }

    /// Either this sees the worker armed, or arming sees the work.
    fn wake(&self) {
        if self.is_armed.load(SeqCst) && self.is_armed.swap(false, SeqCst) {
            self.ring();
        }
    }

    pub fn arm(&self) -> bool {
        self.is_armed.store(true, SeqCst);
        self.newest.load(SeqCst) == 0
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
        self.newest.load(Relaxed) != 0
    }
}

impl Worker {
    /// Runs the commands that are waiting now, and no later ones, so that busy threads cannot starve the polling.
    pub(super) fn run_commands(&self) {
        let mut taken = self.taken_commands.borrow_mut();
        let older = taken.len();
        taken.extend(self.commands.take());
        taken.make_contiguous()[older..].reverse();
        // A command may wait for what a later one does, and its wait then has to come here.
        if taken.len() > 1 {
            self.commands.signal();
        }
        drop(taken);
        let next = || self.taken_commands.borrow_mut().pop_front();
        while let Some(command) = next() {
            // A closing worker may find one that its poster has yet to refuse. What that posted would never end.
            command.run(Some(self).filter(|_| !self.has_refused_commands.get()));
        }
    }

    /// Refuses the commands that wait, and all later ones.
    pub(super) fn refuse_commands(&self) {
        self.has_refused_commands.set(true);
        self.commands.is_closed.store(true, SeqCst);
        self.run_commands();
    }
}
