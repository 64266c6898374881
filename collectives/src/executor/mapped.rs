//! The steps by which devices [reduce from each other's buffers](crate::schedule::Mapped).

use laneway::{Access, Class, Context, Region, RemoteRegion, Request, Worker};
use serde::{Deserialize, Serialize};

use crate::call::Call;

/// After a reduction whose devices did not reach the buffers, this many do not try. A try can cost milliseconds.
const PAUSE: u32 = 63;

/// What a rank shows the others.
#[derive(Serialize, Deserialize)]
struct Card {
    device: u64,
    input: Vec<u8>,
    /// There is none if it gets nothing.
    output: Option<Vec<u8>>,
}

/// A rank's buffers, as another has them.
struct Buffers {
    input: RemoteRegion,
    output: Option<RemoteRegion>,
}

/// The state of the run that has the segment.
#[derive(Default)]
pub(super) struct Mapping {
    /// This rank's input, and its output unless that is empty.
    own: Vec<Region>,
    /// This rank's place among those of its host, by which the rest counts too.
    rank: usize,
    /// For each rank, the first on its device. Only those work.
    workers: Vec<usize>,
    /// At a worker, every rank's. They stay until the next ones have been reached, which then cost no system call.
    all: Vec<Buffers>,
    pause: u32,
}

impl Mapping {
    /// Writes this rank's card, which is empty if its buffers cannot be shared.
    ///
    /// # Safety
    /// The buffers must stay valid until this [is closed](Mapping::close), or is opened again after a meeting.
    pub unsafe fn open(&mut self, context: &Context, buffers: [(*mut u8, usize); 2], card: &mut [u8]) {
        let rights = [Access::READ, Access::WRITE].map(|right| right | Access::WITHIN_HOST);
        let wanted = buffers.into_iter().zip(rights).filter(|&((_, length), _)| length > 0 && self.pause == 0);
        // SAFETY: the caller vouches for the memory.
        let regions =
            wanted.map(|((address, length), rights)| unsafe { context.register_raw(address, length, rights) });
        self.own = regions.collect::<Result<_, _>>().unwrap_or_default();
        let own = self.own.first().and_then(|input| {
            Some(Card { device: input.device()?, input: input.key(), output: self.own.get(1).map(Region::key) })
        });
        if postcard::to_slice(&own, card).is_err() {
            card.fill(0);
        }
    }

    /// Says whether this rank can do its part, or gives the request whose success says so.
    pub fn reach<'w, 'c>(
        &mut self,
        worker: &'w Worker,
        call: &Call,
        rank: usize,
        cards: impl Iterator<Item = &'c [u8]>,
    ) -> Result<Request<'w, ()>, bool> {
        let cards = cards.map(|card| postcard::from_bytes::<Option<Card>>(card).ok()?).collect::<Option<Vec<_>>>();
        let cards = cards.ok_or(false)?;
        let first_beside = |card: &Card| cards.iter().take_while(|other| other.device != card.device).count();
        (self.rank, self.workers) = (rank, cards.iter().map(first_beside).collect());
        if self.workers[rank] != rank {
            return Err(true);
        }
        let open = |key: &Vec<u8>| worker.context().open_remote(key).map_err(|_| false);
        let open =
            |it: &Card| Ok(Buffers { input: open(&it.input)?, output: it.output.as_ref().map(open).transpose()? });
        let _earlier = std::mem::replace(&mut self.all, cards.iter().map(open).collect::<Result<_, bool>>()?);
        Ok(self.combine(worker, call, [0, 0, 0], None))
    }

    /// Takes note of whether all ranks can.
    pub fn decide(&mut self, is_possible: bool) {
        self.pause = if is_possible { 0 } else { self.pause.checked_sub(1).unwrap_or(PAUSE) };
    }

    /// Starts this rank's part of a reduction, if it has one, and also returns the bytes in that.
    pub fn reduce<'w>(
        &self,
        worker: &'w Worker,
        call: &Call,
        [start, length]: [usize; 2],
        to: Option<usize>,
    ) -> Option<(Request<'w, ()>, usize)> {
        let (rank, width, is_worker) = (self.rank, call.element.width(), |rank: &usize| self.workers[*rank] == *rank);
        let (offset, length) = match to {
            Some(to) => (self.workers[to] == rank).then_some((0, length))?,
            // Each device takes a share.
            None => {
                let workers = (0..self.workers.len()).filter(is_worker);
                let share = (length / width).div_ceil(workers.clone().count()).next_multiple_of(64) * width;
                let offset = workers.take_while(|&other| other != rank).count() * share;
                is_worker(&rank).then_some((offset, share.min(length.saturating_sub(offset))))?
            }
        };
        (length > 0).then(|| (self.combine(worker, call, [start + offset, offset, length], to), length))
    }

    fn combine<'w>(
        &self,
        worker: &'w Worker,
        call: &Call,
        [from, into, length]: [usize; 3],
        to: Option<usize>,
    ) -> Request<'w, ()> {
        let inputs = Vec::from_iter(self.all.iter().map(|it| (&it.input, from as u64)));
        let served = to.map_or(&self.all[..], |to| &self.all[to..=to]);
        let outputs = Vec::from_iter(served.iter().filter_map(|it| Some((it.output.as_ref()?, into as u64))));
        let work = (call.reduce(), call.element, length / call.element.width());
        worker.combine(work, self.own.first().map_or(Class::HOST, Region::class), &inputs, &outputs)
    }

    /// Takes this rank's buffers back. False means that a device is still working on them.
    #[inline]
    pub fn close(&mut self) -> bool {
        self.own.retain(|region| {
            region.revoke();
            !region.is_quiet()
        });
        self.own.is_empty()
    }
}
