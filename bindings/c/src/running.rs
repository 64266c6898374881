//! The requests of collectives.
//!
//! They are not requests of the worker's with a callback behind them, since a collective watches shared memory only for
//! a caller that waits for it or polls it directly.

use std::rc::Rc;
use std::time::Duration;

use laneway::Result;
use laneway_collectives::{Collective, RawBuffers};

use crate::group::Inner;
use crate::options::Post;
use crate::request::{Manner, Outcome, Request, spoken_for};
use crate::status::status_of;
use crate::worker::{Table, Worker};

/// Set in a collective's request. The low half of any other is its place in the worker's pool, a far smaller number.
const MARK: Request = 1 << 31;

#[inline(always)]
pub(crate) fn is_collective(request: Request) -> bool {
    request & MARK != 0
}

/// A collective of either type.
pub(crate) enum Started {
    Barrier(Collective<'static, ()>),
    Data(Collective<'static, RawBuffers>),
}

/// Evaluates one expression for either type of collective.
macro_rules! either {
    ($started:expr, $collective:ident => $body:expr) => {
        match $started {
            Started::Barrier($collective) => $body,
            Started::Data($collective) => $body,
        }
    };
}

struct Entry {
    /// None if it has a callback, or while a call is using it. It borrows the group, and so is dropped first.
    started: Option<Started>,
    group: Rc<Inner>,
}

/// A worker's collectives whose end is yet to be reported. Each keeps its group, even if that has been closed.
#[derive(Default)]
pub(crate) struct Running(Table<Entry>);

#[inline(always)]
fn outcome_of<B>(ended: laneway_collectives::Outcome<B>) -> Outcome {
    Outcome { status: status_of(ended.map_err(Into::into)), ..Outcome::default() }
}

impl Running {
    /// Starts a collective, and gives it its time limit, its callback and its number.
    ///
    /// # Safety
    /// `start` must keep its reference to the group nowhere but in what it returns.
    #[inline(always)]
    pub unsafe fn start(
        &self,
        post: &Post,
        group: Rc<Inner>,
        start: impl FnOnce(&'static Inner) -> Result<Started>,
    ) -> Result<Request> {
        // SAFETY: the collective's entry holds the group, and is removed only with the collective or after it.
        let mut started = start(unsafe { &*Rc::as_ptr(&group) })?;
        if post.options.timeout_ns != 0 {
            let limit = Duration::from_nanos(post.options.timeout_ns);
            started = match started {
                Started::Barrier(it) => Started::Barrier(it.timeout(limit)),
                Started::Data(it) => Started::Data(it.timeout(limit)),
            };
        }
        let Some(reporter) = post.reporter() else {
            return Ok(self.0.insert(Entry { started: Some(started), group }) | MARK);
        };
        let number = self.0.insert(Entry { started: None, group });
        either!(started, it => it.then(move |_, ended| {
            let outcome = |worker: &Worker| {
                drop(worker.running.0.take(number));
                outcome_of(ended)
            };
            // SAFETY: callbacks run only within a call on the worker.
            unsafe { reporter.report(outcome) }
        }));
        Ok(number | MARK)
    }

    /// Takes a collective out of its entry, so that the callbacks which run meanwhile can use the table but not it.
    #[inline(always)]
    fn take(&self, number: u64) -> Result<Started> {
        self.0.with(number, "request", |entry| entry.started.take())?.ok_or_else(spoken_for)
    }

    /// A collective's outcome, unless it has not ended.
    #[inline(never)]
    pub fn collect(&self, request: Request, manner: Manner) -> Result<Option<Outcome>> {
        let number = request & !MARK;
        let started = self.take(number)?;
        let is_due = match manner {
            Manner::Wait => true,
            Manner::Poll => either!(&started, it => it.progress()),
            Manner::Test => either!(&started, it => it.is_done()),
        };
        if !is_due {
            return self.0.with(number, "request", |entry| entry.started = Some(started)).map(|()| None);
        }
        let outcome = either!(started, it => outcome_of(it.wait()));
        drop(self.0.take(number));
        Ok(Some(outcome))
    }

    /// The other ranks count on a collective, so it can only be given up with its group.
    pub fn cancel(&self, request: Request) -> Result<()> {
        self.0.with(request & !MARK, "request", |entry| entry.group.clone())?.abort("it cancelled a collective");
        Ok(())
    }

    pub fn detach(&self, request: Request) -> Result<()> {
        drop(self.take(request & !MARK)?);
        drop(self.0.take(request & !MARK));
        Ok(())
    }

    /// Lets all go on unobserved, but for their callbacks.
    pub fn clear(&self) {
        self.0.clear();
    }
}
