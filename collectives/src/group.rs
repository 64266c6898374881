//! The group.

use std::cell::RefMut;
use std::fmt;

use laneway::{Address, Class, Endpoint, Reduce, Worker};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, getpid};

use crate::executor::{Executor, Site, State};
use crate::schedule::Costs;
use crate::{Error, Result};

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
    is_crowded: bool,
    process: Pid,
}

impl<'w> Group<'w> {
    /// Connects each rank to its neighbours in the ring, and agrees on the costs of the slowest lane among them.
    pub(crate) fn form(
        worker: &'w Worker,
        id: u64,
        rank: usize,
        members: Vec<Address>,
        is_crowded: bool,
    ) -> Result<Self> {
        let (size, limit) = (members.len(), worker.context().settings().join_timeout());
        let executor = Executor::new(worker, id, rank, members);
        let group = Group { worker, executor, rank, size, is_crowded, process: getpid() };
        if size == 1 {
            return Ok(group);
        }
        let next = (rank + 1) % size;
        let [_, to_next] = [(rank + size - 1) % size, next].map(|peer| group.state().peers.endpoint(worker, peer));
        let lane = to_next.and_then(|peer| {
            peer.connected().timeout(limit).wait()?;
            peer.explain(Class::HOST, Class::HOST)
        });
        let own = lane.inspect_err(|cause| group.state().suspect(group.site(), next, cause));
        let own = own.map_or(Costs::default(), |lane| Costs::of(&lane));
        let worst = group.allreduce(Reduce::Maximum, own.0.to_vec()).timeout(limit).wait()?;
        group.state().set_costs(Costs(std::array::from_fn(|at| worst[at])));
        Ok(group)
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

    /// Makes a new group of the ranks that pass the same `color`, numbered by `key` and then by their rank here.
    ///
    /// It is a collective, and blocks.
    pub fn split(&self, color: u64, key: i64) -> Result<Group<'w>> {
        let id = self.state().child_id(color);
        let (_, wishes) = self.allgather((vec![color, key as u64], vec![0; 2 * self.size])).wait()?;
        // Listing this rank by what it knows keeps it in, whatever the others have passed on.
        let is_member = |&rank: &usize| rank == self.rank || wishes[2 * rank] == color;
        let mut ranks: Vec<_> = (0..self.size).filter(is_member).collect();
        ranks.sort_by_key(|rank| wishes[2 * rank + 1] as i64);
        let members = ranks.iter().map(|&rank| self.state().peers.address(rank).clone()).collect();
        let rank = ranks.iter().take_while(|&&rank| rank != self.rank).count();
        Group::form(self.worker, id, rank, members, self.is_crowded)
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

    /// Makes progress until anything happens.
    #[inline]
    pub(crate) fn wait_for_news(&self) {
        if self.is_crowded {
            self.take_turns();
        } else {
            self.worker.wait(None);
        }
    }

    /// The same without spinning, which would hold up the very ranks that it waits for.
    fn take_turns(&self) {
        const TURNS_BEFORE_SLEEP: usize = 64;
        for _ in 0..TURNS_BEFORE_SLEEP {
            if self.worker.progress() {
                return;
            }
            self.make_way();
        }
        if let (Ok(descriptor), Ok(true)) = (self.worker.descriptor(), self.worker.arm()) {
            // Waking early is harmless: the caller polls, and sleeps again.
            let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None);
        }
    }

    pub(crate) fn make_way(&self) {
        if self.is_crowded {
            std::thread::yield_now();
        }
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
