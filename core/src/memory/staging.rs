//! The bounded pools that staged pieces pass through.

use std::sync::Arc;

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{Class, Span};

use super::Backing;
use crate::Result;
use crate::planner::{End, Stage};

/// Staging memory for one piece.
pub(crate) struct Block {
    backing: Backing,
    pool: usize,
    /// The connection that uses it.
    user: u64,
}

impl Block {
    pub fn span(&self) -> Span {
        self.backing.span()
    }
}

struct Pool {
    stage: Stage,
    end: End,
    idle: Vec<Backing>,
    /// The user and length of each block that is out.
    out: Vec<(u64, usize)>,
}

/// A pool for each class and direction. With one for both directions, two workers could each fill theirs with places to
/// receive into, and wait for ever for the other to stage what it sends.
pub(crate) struct Staging {
    pools: Vec<Pool>,
    /// The most bytes in one pool.
    limit: usize,
}

impl Staging {
    /// Blocks come in powers of two from this size up, so that they can be reused.
    const LEAST_BLOCK: usize = 4096;

    pub fn new(limit_for_both_directions: u64) -> Staging {
        Staging { pools: Vec::new(), limit: usize::try_from(limit_for_both_directions / 2).unwrap_or(usize::MAX) }
    }

    /// The longest piece: one connection's half of a pool holds four, which keeps three hops busy.
    pub fn piece(&self) -> usize {
        1 << (self.limit / 8).clamp(Staging::LEAST_BLOCK, 1 << 30).ilog2()
    }

    /// A block of at least `length` bytes, or `None` until another is given back.
    pub fn take(
        &mut self,
        domain: &Arc<Domain>,
        stage: Stage,
        end: End,
        user: u64,
        length: usize,
    ) -> Result<Option<Block>> {
        let index = self.pools.iter().position(|pool| pool.stage == stage && pool.end == end).unwrap_or_else(|| {
            self.pools.push(Pool { stage, end, idle: Vec::new(), out: Vec::new() });
            self.pools.len() - 1
        });
        let pool = &mut self.pools[index];
        let length = length.max(Staging::LEAST_BLOCK).next_power_of_two();
        let out: usize = pool.out.iter().map(|&(_, length)| length).sum();
        let own: usize = pool.out.iter().filter(|&&(other, _)| other == user).map(|&(_, length)| length).sum();
        // No connection takes more than half, so a peer that has stopped polling does not stall the others.
        if out + length > self.limit || own + length > self.limit / 2 {
            return Ok(None);
        }
        let backing = match pool.idle.iter().position(|idle| idle.span().length == length) {
            Some(at) => pool.idle.swap_remove(at),
            None => {
                while out + length + pool.idle.iter().map(|idle| idle.span().length).sum::<usize>() > self.limit {
                    pool.idle.pop();
                }
                if stage.class == Class::HOST {
                    Backing::heap(length)?
                } else {
                    Backing::allocate(domain, &stage.class, length)?
                }
            }
        };
        pool.out.push((user, length));
        Ok(Some(Block { backing, pool: index, user }))
    }

    pub fn give(&mut self, block: Block) {
        let pool = &mut self.pools[block.pool];
        if let Some(at) = pool.out.iter().position(|&out| out == (block.user, block.span().length)) {
            pool.out.swap_remove(at);
        }
        pool.idle.push(block.backing);
    }
}
