//! The bounded pools that staged pieces pass through.

mod arena;

use std::sync::Arc;

pub(crate) use arena::Block;
use arena::{Arena, Loan, PAGE};
use laneway_plugin_api::Class;
use laneway_plugin_api::host::Domain;

use super::Backing;
use crate::planner::{End, Stage};
use crate::wire::Locator;
use crate::{Map, Result};

/// A block that is out.
struct Lease {
    offset: usize,
    length: usize,
    /// The endpoint that uses it.
    user: u64,
}

struct Pool {
    stage: Stage,
    end: End,
    /// The port through which peers map it, if they can.
    lender: Option<usize>,
    /// Allocated whole on first use and then kept, since pinning memory takes far longer than copying to it.
    arena: Arc<Arena>,
    /// By offset.
    out: Vec<Lease>,
}

/// A pool for each class and direction. With one for both directions, two workers could each fill theirs with places to
/// receive into, and wait for ever for the other to stage what it sends.
pub(crate) struct Staging {
    pools: Vec<Pool>,
    /// The pool that each endpoint's peer has lent from last.
    borrowed: Map<u64, Arc<Arena>>,
    /// The bytes in one pool.
    limit: usize,
    loans: u64,
}

impl Staging {
    pub fn new(limit_for_both_directions: u64) -> Staging {
        let limit = usize::try_from(limit_for_both_directions / 2).unwrap_or(usize::MAX / 2);
        Staging { pools: Vec::new(), borrowed: Map::default(), limit: limit - limit % PAGE, loans: 0 }
    }

    /// The longest piece: one endpoint's half of a pool holds four, which keeps three hops busy.
    pub fn piece(&self) -> usize {
        1 << (self.limit / 8).clamp(PAGE, 1 << 30).ilog2()
    }

    /// A block of at least `length` bytes, or `None` until another is given back.
    pub fn take(
        &mut self,
        engine: &Arc<Domain>,
        stage: Stage,
        end: End,
        user: u64,
        length: usize,
    ) -> Result<Option<Block>> {
        let allocate = |limit| match stage.class {
            Class::HOST => Backing::heap(limit),
            class => Backing::allocate(engine, &class, limit),
        };
        let pool = self.pool(stage, end, None, |limit| allocate(limit).map(Arena::private))?;
        Ok(self.carve(pool, user, length))
    }

    /// The same, for a sender, in memory that `engine` has pinned and that peers can map through a `lender`'s port.
    pub fn take_to_lend(
        &mut self,
        engine: &Arc<Domain>,
        (port, lender): (usize, &Arc<Domain>),
        stage: Stage,
        user: u64,
        length: usize,
    ) -> Result<Option<Block>> {
        let pool = self.pool(stage, End::Sender, Some(port), |limit| Arena::lendable(lender, engine, limit))?;
        self.loans += 1;
        Ok(self.carve(pool, user, length).map(|block| block.stamped(self.loans)))
    }

    /// A block that a peer has lent, mapped by `lender` and pinned by `engine`.
    pub fn borrow(
        &mut self,
        engine: &Arc<Domain>,
        lender: &Arc<Domain>,
        user: u64,
        locator: &Locator,
        length: usize,
    ) -> Result<Block> {
        let loan = Loan::read(locator)?;
        let arena = match self.borrowed.get(&user).filter(|arena| arena.serves(&loan, engine)) {
            Some(known) => known.clone(),
            None => {
                let arena = Arc::new(Arena::borrowed(lender, engine, &loan)?);
                self.borrowed.insert(user, arena.clone());
                arena
            }
        };
        Block::borrowed(arena, &loan, length)
    }

    /// Lets go of what an endpoint's peer has lent, once no piece uses it.
    pub fn forget(&mut self, user: u64) {
        self.borrowed.remove(&user);
    }

    pub fn give(&mut self, block: Block) {
        let Some(pool) = self.pools.iter_mut().find(|pool| block.is_in(&pool.arena)) else { return };
        block.revoke();
        if let Ok(at) = pool.out.binary_search_by_key(&block.offset, |lease| lease.offset) {
            pool.out.remove(at);
        }
    }

    fn pool(
        &mut self,
        stage: Stage,
        end: End,
        lender: Option<usize>,
        allocate: impl FnOnce(usize) -> Result<Arena>,
    ) -> Result<usize> {
        let known = self.pools.iter().position(|pool| (pool.stage, pool.end, pool.lender) == (stage, end, lender));
        known.map_or_else(
            || {
                self.pools.push(Pool { stage, end, lender, arena: Arc::new(allocate(self.limit)?), out: Vec::new() });
                Ok(self.pools.len() - 1)
            },
            Ok,
        )
    }

    /// Takes the first gap that is long enough, which keeps the same few blocks in the caches.
    fn carve(&mut self, pool: usize, user: u64, length: usize) -> Option<Block> {
        let (Pool { arena, out, .. }, length) = (&mut self.pools[pool], length.max(1).next_multiple_of(PAGE));
        let own: usize = out.iter().filter(|lease| lease.user == user).map(|lease| lease.length).sum();
        // No endpoint takes more than half, so a peer that has stopped polling does not stall the others.
        if own + length > self.limit / 2 {
            return None;
        }
        let starts = [0].into_iter().chain(out.iter().map(|lease| lease.offset + lease.length));
        let ends = out.iter().map(|lease| lease.offset).chain([self.limit]);
        let (at, (offset, _)) = starts.zip(ends).enumerate().find(|(_, (start, end))| end - start >= length)?;
        out.insert(at, Lease { offset, length, user });
        Some(Block::new(arena.clone(), offset, length))
    }
}
