//! From a list of ranks to a group: what they agree on before its first collective.

use std::time::Duration;

use laneway::{Address, Class, Reduce, Worker};

use super::cpus::this_host;
use super::encode;
use crate::executor::Segment;
use crate::schedule::Costs;
use crate::{Group, Result};

/// A segment whose key is longer is not used.
const KEY_ROOM: usize = 1024;

impl<'w> Group<'w> {
    /// Makes a new group of the ranks that pass the same `color`, numbered by `key` and then by their rank here.
    ///
    /// It is a collective, and blocks.
    pub fn split(&self, color: u64, key: i64) -> Result<Group<'w>> {
        let id = self.state().child_id(color);
        let (_, wishes) = self.allgather((vec![color, key as u64], vec![0; 2 * self.size()])).wait()?;
        // Listing this rank by what it knows keeps it in, whatever the others have passed on.
        let is_member = |&rank: &usize| rank == self.rank() || wishes[2 * rank] == color;
        let mut ranks: Vec<_> = (0..self.size()).filter(is_member).collect();
        ranks.sort_by_key(|rank| wishes[2 * rank + 1] as i64);
        let members = ranks.iter().map(|&rank| self.state().peers.address(rank).clone()).collect();
        let rank = ranks.iter().take_while(|&&rank| rank != self.rank()).count();
        Group::form(self.worker(), id, rank, members, self.is_crowded)
    }

    pub(super) fn form(
        worker: &'w Worker,
        id: u64,
        rank: usize,
        members: Vec<Address>,
        is_crowded: bool,
    ) -> Result<Group<'w>> {
        let group = Group::new(worker, id, rank, members, is_crowded);
        if group.size() > 1 {
            let limit = worker.context().settings().join_timeout();
            // The greatest of a number and of its negative show whether all ranks have the same.
            let host = (this_host() >> 16) as f64;
            let own = [&group.meet_neighbours(limit).0[..], &[host, -host]].concat();
            let most = group.allreduce(Reduce::Maximum, own).timeout(limit).wait()?;
            let (costs, is_on_one_host) = (Costs([most[0], most[1], most[2], most[3]]), most[4] == -most[5]);
            let segment = if is_on_one_host { group.share_segment(limit)? } else { None };
            group.state().equip(costs, segment);
        }
        Ok(group)
    }

    /// Connects to both neighbours in the ring, and returns the costs of the lane to the next.
    fn meet_neighbours(&self, limit: Duration) -> Costs {
        let [previous, next] = [self.size() - 1, 1].map(|step| (self.rank() + step) % self.size());
        let [_, to_next] = [previous, next].map(|peer| self.state().peers.endpoint(self.worker(), peer));
        let lane = to_next.and_then(|peer| {
            peer.connected().timeout(limit).wait()?;
            peer.explain(Class::HOST, Class::HOST)
        });
        lane.inspect_err(|cause| self.state().suspect(self.site(), next, cause))
            .map_or(Costs::default(), |lane| Costs::of(&lane))
    }

    /// Rank 0 allocates a segment, which the group keeps only if every rank can map it.
    fn share_segment(&self, limit: Duration) -> Result<Option<Segment>> {
        let context = self.worker().context();
        let region = (self.rank() == 0).then(|| Segment::allocate(context, self.size())).flatten();
        let mut key = encode(&region.as_ref().map(|region| region.key()))?;
        key.resize(KEY_ROOM, 0);
        let key = self.broadcast(0, key).timeout(limit).wait()?;
        let key: Option<Vec<u8>> = postcard::from_bytes(&key).unwrap_or_default();
        let segment = key.and_then(|key| Segment::map(context, &key, self.size()));
        let all_have_it = self.allreduce(Reduce::Minimum, vec![u8::from(segment.is_some())]).timeout(limit).wait()?;
        Ok(segment.filter(|_| all_have_it == [1]))
    }
}
