//! From a list of ranks to a group: what they agree on before it runs at full speed.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use laneway::{Class, Reduce, Worker};

use super::{Member, check, encode};
use crate::executor::Segment;
use crate::schedule::Costs;
use crate::{Group, Result};

/// A segment whose key is longer is not used.
const KEY_ROOM: usize = 512;

impl<'w> Group<'w> {
    /// Makes a group of `members`, which the caller has exchanged in its own way. This worker is the one at `rank`.
    ///
    /// All ranks must pass the same members and the same `id`, which no other group of theirs may ever have had. It sends
    /// nothing and waits for nobody. The group goes by messages until it is [tuned](Group::tune).
    pub fn among(worker: &'w Worker, id: u64, rank: usize, members: &[&Member]) -> Result<Group<'w>> {
        check(rank, members.len())?;
        let is_crowded = members[rank].cpus().is_crowded(members.iter().map(|member| member.cpus()));
        Ok(Group::new(worker, crate::hash(id, []), rank, members.iter().copied().cloned().collect(), is_crowded))
    }

    /// Agrees on the costs of the lanes, and on each host sets up shared memory. Only a group from [`Group::among`] needs it.
    ///
    /// It is a collective, and no other may be started until it has ended.
    pub async fn tune(&self) -> Result<()> {
        self.tune_within(Duration::MAX).await
    }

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
        let members = ranks.iter().map(|&rank| self.state().peers.members[rank].clone()).collect();
        let rank = ranks.iter().take_while(|&&rank| rank != self.rank()).count();
        Group::new(self.worker(), id, rank, members, self.is_crowded).formed()
    }

    /// Blocks until it is tuned.
    pub(super) fn formed(self) -> Result<Group<'w>> {
        {
            let mut tuning = pin!(self.tune_within(self.worker().context().settings().join_timeout()));
            loop {
                match tuning.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(result) => break result?,
                    Poll::Pending => self.site().wait_for_news(self.is_crowded),
                }
            }
        }
        Ok(self)
    }

    async fn tune_within(&self, limit: Duration) -> Result<()> {
        if self.size() > 1 {
            let own = self.meet_neighbours(limit).await.0.to_vec();
            let most = self.allreduce(Reduce::Maximum, own).timeout(limit).await?;
            let segment = self.share_segment(limit).await?;
            self.state().equip(Costs([most[0], most[1], most[2], most[3]]), segment);
        }
        Ok(())
    }

    /// Connects to both neighbours in the ring, and returns the costs of the lane to the next.
    async fn meet_neighbours(&self, limit: Duration) -> Costs {
        let [previous, next] = [self.size() - 1, 1].map(|step| (self.rank() + step) % self.size());
        let [_, to_next] = [previous, next].map(|peer| self.state().peers.endpoint(self.worker(), peer));
        let lane = async {
            let peer = to_next?;
            peer.connected().timeout(limit).await?;
            peer.explain(Class::HOST, Class::HOST)
        };
        lane.await
            .inspect_err(|cause| self.state().suspect(self.site(), next, cause))
            .map_or(Costs::default(), |lane| Costs::of(&lane))
    }

    /// The first rank of each host allocates a segment, which the ranks there keep only if all of them can map it.
    async fn share_segment(&self, limit: Duration) -> Result<Option<Segment>> {
        let (context, hosts) = (self.worker().context(), self.state().hosts());
        let near = hosts.beside(self.rank());
        let mut rooms = vec![0; self.size()];
        hosts
            .leaders(None)
            .into_iter()
            .filter(|&rank| hosts.beside(rank).len() > 1)
            .for_each(|rank| rooms[rank] = KEY_ROOM);
        let (own, host) = (rooms[self.rank()], rooms[..near[0]].iter().sum::<usize>() / KEY_ROOM);
        let region = (own > 0).then(|| Segment::allocate(context, near.len())).flatten();
        let mut key = encode(&region.as_ref().map(|region| region.key()))?;
        key.resize(own, 0);
        let (_, keys) = self.allgather_varying(&rooms, (key, vec![0; rooms.iter().sum()])).timeout(limit).await?;
        let key = keys.chunks(KEY_ROOM).nth(host).filter(|_| near.len() > 1);
        let key = key.and_then(|key| postcard::from_bytes::<Option<Vec<u8>>>(key).ok()?);
        let segment = key.and_then(|key| Segment::map(context, &key, near.len()));
        let lacks = |at| u8::from(at == host && near.len() > 1 && segment.is_none());
        let lacking = self.allreduce(Reduce::Maximum, Vec::from_iter((0..keys.len() / KEY_ROOM).map(lacks)));
        let lacking = lacking.timeout(limit).await?;
        Ok(segment.filter(|_| lacking[host] == 0))
    }
}
