//! Regions that their owner revokes and frees while the peer's accesses are under way.

use laneway_core::{Access, Region};

use crate::memory::{Memory, Shape, noise};
use crate::requests::Kind;
use crate::run::Run;

/// Gets read a region's first half, and puts fill the second.
const HALF: usize = 4000;

pub struct Raided {
    region: Region,
    memory: Memory,
    steps_until_revoked: usize,
    /// The first of its accesses.
    first: usize,
}

impl Run<'_> {
    /// A side posts accesses to a new region of its peer's.
    pub fn raid(&mut self, side: usize) {
        let worker = self.sides[side].worker.clone();
        let Some(endpoint) = self.endpoint(side).map(|id| worker.endpoint(id)) else { return };
        let (place, _) = self.form();
        let memory = Memory::holding(self.world, place, Shape::Flat(0), noise(0, 2 * HALF));
        // SAFETY: the memory is kept until the region is revoked and quiet.
        let region =
            unsafe { self.sides[1 - side].worker.context().register_raw(memory.address(), 2 * HALF, Access::ALL) };
        let Ok(region) = region.inspect_err(|error| assert!(self.done.refusals, "{error}")) else { return };
        let (remote, first) = (worker.context().open_remote(&region.key()).unwrap(), self.ops.len());
        self.done.denials = true;
        for _ in 0..self.rng.usize(1..25) {
            let (offset, length) = (self.rng.usize(..HALF / 2), self.rng.usize(..HALF / 2));
            self.is_plain = self.rng.u8(..4) > 0;
            if self.rng.bool() {
                let put = self.giving(side, Kind::Raid { get: None }, length);
                submit!(self, put, Packed, it => endpoint.put(&remote, (HALF + offset) as u64, it));
            } else {
                let get = self.taking(side, Kind::Raid { get: Some(offset) }, length);
                submit!(self, get, Unpacked, it => endpoint.get(&remote, offset as u64, it));
            }
        }
        self.is_plain = false;
        self.raided.push(Raided { region, memory, steps_until_revoked: self.rng.usize(..12), first });
    }

    /// Revokes the regions that are due, and takes back the memory of those that are quiet. Says whether any is counting.
    pub fn close_raided(&mut self) -> bool {
        let is_free = |it: &mut Raided| {
            it.steps_until_revoked = it.steps_until_revoked.saturating_sub(1);
            it.steps_until_revoked == 0 && (it.region.revoke(), it.region.is_quiet()).1
        };
        for Raided { region, memory, first, .. } in self.raided.extract_if(.., is_free).collect::<Vec<_>>() {
            tell!(self, "the region of {first} is quiet");
            drop(region);
            self.retired.extend(memory.retire().map(|memory| (first, memory)));
        }
        self.raided.iter().any(|it| it.steps_until_revoked > 0)
    }
}
