//! The group.

use std::cell::RefMut;
use std::fmt;

use laneway::{Endpoint, Worker};
use rustix::process::{Pid, getpid};

use crate::executor::{Executor, Site, State};
use crate::{Error, Member, Result};

/// Workers that run collectives together, each known by its rank.
///
/// Every rank must start the same collectives in the same order, with the same counts, types and roots. None completes
/// on any rank before all have started it. Their messages are invisible to the worker's receives and handlers.
///
/// The first failure ends the group on every rank: each collective under way, and each later one, gets that error.
/// The worker and other groups are unharmed. Dropping a group leaves it, and closes no endpoint.
pub struct Group<'w> {
    worker: &'w Worker,
    executor: Executor,
    rank: usize,
    size: usize,
    /// More ranks may run on this rank's CPUs than there are of those.
    pub(crate) is_crowded: bool,
    process: Pid,
}

impl<'w> Group<'w> {
    pub(crate) fn new(worker: &'w Worker, id: u64, rank: usize, members: Vec<Member>, is_crowded: bool) -> Self {
        let (size, executor) = (members.len(), Executor::new(worker, id, rank, members));
        Group { worker, executor, rank, size, is_crowded, process: getpid() }
    }

    /// This worker's number in the group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The worker that it runs on.
    #[inline]
    pub fn worker(&self) -> &'w Worker {
        self.worker
    }

    /// The endpoint to a rank, which is made on first use. Use it for anything, but leave it open: the group shares it.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint<'w>> {
        if rank >= self.size {
            return Err(Error::invalid(format_args!("there is no rank {rank} in a group of {}", self.size)));
        }
        self.state().peers.endpoint(self.worker, rank).map_err(|cause| Error::lost(rank, cause))
    }

    /// Fails the group on every rank, with an error that names this one and gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        let error = Error::failed(self.rank, reason);
        self.state().fail(self.site(), &error);
    }

    /// Why the group has failed, if this rank has heard that it has.
    pub fn error(&self) -> Option<Error> {
        self.state().failure.clone()
    }

    #[inline]
    pub(crate) fn state(&self) -> RefMut<'_, State> {
        self.executor.state()
    }

    #[inline]
    pub(crate) fn site(&self) -> Site<'_> {
        self.executor.on(self.worker)
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        // A forked child must leave its parent's links alone.
        if self.process == getpid() {
            self.state().let_go(self.site());
        }
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Group").field("rank", &self.rank).field("size", &self.size).finish_non_exhaustive()
    }
}
