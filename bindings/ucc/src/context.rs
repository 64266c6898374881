//! The context: one worker, and the queues of all teams.

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use laneway::Worker;
use laneway_collectives::Group;
use slab::Slab;

use crate::abi::*;
use crate::library::Library;
use crate::log;
use crate::open_mpi::OpenMpi;
use crate::queue::Queue;
use crate::request::{Ended, Posted};
use crate::roster::{self, Roster, hash};

/// How long the other ranks have to hear of a failure and log it, before the job is ended.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// What a client holds. Its teams share the context, and may outlive this.
pub struct Handle(pub Arc<Context>);

pub struct Context {
    pub roster: Roster,
    pub open_mpi: Option<&'static OpenMpi>,
    /// Its client waits for a call that has no callback as soon as it has posted that, and no other thread needs the state.
    pub may_spin: bool,
    /// Present if threads share it.
    lock: Option<Mutex<()>>,
    state: UnsafeCell<Option<State>>,
    is_busy: AtomicBool,
    /// An idle worker is polled whenever this wraps. The client calls for progress as it waits for anything at all.
    idle_calls: AtomicU8,
}

// SAFETY: the state is reached only by `with`, which keeps threads apart. All that borrows its worker moves along with it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

pub struct State {
    /// The queues borrow the worker, which is therefore freed last.
    pub queues: ManuallyDrop<Slab<Queue>>,
    worker: NonNull<Worker>,
    /// The queues that have work.
    busy: Vec<usize>,
    /// How many teams there have been, by the hash of their members and the client's id, which it uses again.
    generations: HashMap<u64, u64>,
    /// How many collectives have ended.
    ended: u64,
}

impl Context {
    /// Works on the state, unless there is none. No code of the client's may run meanwhile.
    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> Option<R> {
        self.lend(|state| {
            let (result, state) = state.as_mut().map(|state| (work(state), state))?;
            self.is_busy.store(!state.busy.is_empty(), Relaxed);
            Some(result)
        })
    }

    #[inline]
    pub fn report(&self, ended: Option<Ended>) {
        if let Some(ended) = ended {
            if ended.has_failed() {
                self.end_job();
            }
            ended.report();
        }
    }

    #[cold]
    fn end_job(&self) {
        let (Some(open_mpi), start) = (self.open_mpi, Instant::now()) else { return };
        while start.elapsed() < LAST_WORDS {
            self.with(|state| state.worker().wait(Some(LAST_WORDS / 10)));
        }
        open_mpi.abort();
    }

    #[inline]
    fn lend<R>(&self, work: impl FnOnce(&mut Option<State>) -> R) -> R {
        let _held = self.lock.as_ref().map(|lock| lock.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: this holds the lock, or else the client has promised to make one call at a time. No work calls back.
        work(unsafe { &mut *self.state.get() })
    }
}

impl State {
    /// An id that no other team has had, and that all its members arrive at.
    pub fn name_team(&mut self, ranks: &[usize], client_id: Option<u64>) -> u64 {
        let key = hash((ranks, client_id));
        let generation = self.generations.entry(key).or_default();
        *generation += 1;
        hash((key, *generation))
    }

    pub fn worker(&self) -> &'static Worker {
        // SAFETY: the worker outlives every queue, and nothing else keeps this.
        unsafe { self.worker.as_ref() }
    }

    pub fn add_queue(&mut self, form: impl FnOnce(&'static Worker) -> Option<Group<'static>>) -> Option<usize> {
        form(self.worker()).map(|group| self.queues.insert(Queue::new(group)))
    }

    /// As [`Queue::post`].
    #[inline]
    pub fn post(&mut self, key: usize, request: Posted, looks: usize) -> Option<Ended> {
        let was_idle = self.queues[key].is_idle();
        let ended = self.queues[key].post(request, looks);
        match ended {
            Some(_) => self.ended += 1,
            None => self.busy.extend(was_idle.then_some(key)),
        }
        ended
    }

    /// Removes a queue once its collectives have ended.
    pub fn retire(&mut self, key: usize) {
        self.queues[key].is_retired = true;
        if self.queues[key].is_idle() {
            self.queues.remove(key);
        }
    }

    /// Returns the first request that it sees end.
    #[inline]
    fn advance(&mut self) -> Option<Ended> {
        if self.busy.is_empty() {
            self.worker().progress();
        }
        let (at, ended) =
            self.busy.iter().enumerate().find_map(|(at, &key)| Some((at, self.queues[key].advance()?)))?;
        let key = self.busy.remove(at);
        self.ended += 1;
        match &self.queues[key] {
            // It goes behind the others, which it must not starve.
            queue if !queue.is_idle() => self.busy.push(key),
            queue if queue.is_retired => drop(self.queues.remove(key)),
            _ => {}
        }
        Some(ended)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: neither is used again, and the worker came from a box.
        unsafe {
            ManuallyDrop::drop(&mut self.queues);
            drop(Box::from_raw(self.worker.as_ptr()));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_create(
    library: Option<&Library>,
    params: Masked<ContextParams>,
    _config: Opaque,
    context: Place<*mut Handle>,
) -> Status {
    let (Some(library), Some(client), true) = (library, params.oob().get(), context.exists()) else {
        log::fault(&"libucc needs a library, and the client's own allgather");
        return UCC_ERR_INVALID_PARAM;
    };
    let function = client.allgather.map_or(std::ptr::null_mut(), |function| function as Opaque);
    let open_mpi = library.is_open_mpis.then(|| OpenMpi::find(function, client.coll_info)).flatten();
    let open = |is_on_one_host| {
        let worker = match library.is_open_mpis && open_mpi.is_none() {
            true => Err("Open MPI's own functions cannot be found".into()),
            false => roster::open_worker(is_on_one_host),
        };
        worker.unwrap_or_else(|cause| {
            log::fault(&format_args!("libucc leaves this rank's collectives to its client: {cause}"));
            None
        })
    };
    let (roster, worker) = match Roster::exchange(&client, open) {
        Ok(both) => both,
        Err(status) => return status,
    };
    laneway::log!(info, "libucc is Laneway {}", env!("CARGO_PKG_VERSION"));
    let state = worker.map(|worker| {
        let (queues, busy, generations, ended) = Default::default();
        State { queues, worker: Box::leak(Box::new(worker)).into(), busy, generations, ended }
    });
    let (lock, (is_busy, idle_calls)) = (library.is_shared.then(Mutex::default), Default::default());
    let may_spin = open_mpi.is_some() && !library.is_shared;
    let made = Context { roster, open_mpi, may_spin, lock, state: state.into(), is_busy, idle_calls };
    context.set(Box::into_raw(Box::new(Handle(Arc::new(made)))));
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_progress(context: Option<&Handle>) -> Status {
    context.map_or(UCC_ERR_INVALID_PARAM, |Handle(context)| (progress(context), UCC_OK).1)
}

#[inline]
pub fn progress(context: &Context) {
    if !context.is_busy.load(Relaxed) {
        let calls = context.idle_calls.load(Relaxed).wrapping_add(1);
        context.idle_calls.store(calls, Relaxed);
        if calls != 0 {
            return;
        }
    }
    context.report(context.with(State::advance).flatten());
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_destroy(handle: Option<Box<Handle>>) -> Status {
    let Some(Handle(context)) = handle.as_deref() else { return UCC_ERR_INVALID_PARAM };
    let ended = context.lend(|state| state.take().map_or(0, |state| state.ended));
    laneway::log!(info, "libucc ran {ended} collectives, and left any others to its client");
    UCC_OK
}
