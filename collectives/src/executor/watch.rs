//! Finding out that a collective cannot end.
//!
//! A message's tag holds a hash of its call, so ranks that differ match nothing, and all stall. A rank that stalls
//! tells the next in the ring what it is doing, and somewhere round the ring two neighbours see that they differ.

use std::time::Duration;

use laneway::inspect::Item;

use super::notices::Notice;
use super::{Site, State};
use crate::{Error, ErrorKind, error};

/// How often a group with collectives under way looks at them.
const TICK: Duration = Duration::from_millis(100);
/// The ticks for which a peer that is gone is not blamed, since it may have left on hearing of another's failure.
const GRACE: u32 = 2;
/// The ticks without a step after which any dead peer fails the group, though nothing waits for that very peer.
const LONG_STALL: u32 = 5;

#[derive(Default)]
pub(super) struct Watch {
    is_ticking: bool,
    /// The oldest run's number and its next step, and for how many ticks they have stayed so.
    position: (u64, usize),
    stalled_for: u32,
    /// The collective that the next rank was last told of.
    told: Option<u64>,
    /// The failure that stands unless a notice explains better, and the ticks until then.
    pub suspicion: Option<(Error, u32)>,
}

impl State {
    #[inline]
    pub(super) fn keep_watch(&mut self, site: Site) {
        if !self.watch.is_ticking {
            self.wind(site);
        }
    }

    #[cold]
    fn wind(&mut self, site: Site) {
        let executor = site.executor.clone();
        self.watch.is_ticking = true;
        site.worker.timer(Some(TICK)).then(move |worker, outcome| {
            executor.react(worker, |state, site| match outcome {
                Err(failed) if failed.error != laneway::Error::Closed => state.tick(site),
                _ if state.active > 0 => state.close(site, "its worker was closed"),
                _ => {}
            });
        });
    }

    fn tick(&mut self, site: Site) {
        self.watch.is_ticking = false;
        for at in 0..self.runs.len() {
            self.release(site, at);
            self.advance(site, at);
        }
        if self.failure.is_none()
            && let Some(error) = self.diagnose(site)
        {
            self.fail(site, &error);
        }
        site.worker.show_wait(self.id, self.describe_stall());
        if self.active > 0 || (self.watch.suspicion.is_some() && self.failure.is_none()) {
            self.keep_watch(site);
        }
        self.leave_if_due(site);
    }

    /// The collective that has stalled, for `laneway why`.
    fn describe_stall(&self) -> Option<Item> {
        let run = self.runs.iter().find(|run| run.is_active() && run.number == self.watch.position.0)?;
        Some(Item {
            operation: run.program.as_ref()?.schedule.call.to_string(),
            age_seconds: (TICK * self.watch.stalled_for).as_secs_f64(),
            stage: format!("it waits for {} of its group of {}", error::list(&run.awaited()), self.peers.len()),
            ..Item::default()
        })
        .filter(|_| self.watch.stalled_for > 0)
    }

    fn diagnose(&mut self, site: Site) -> Option<Error> {
        if let Some((error, ticks)) = &mut self.watch.suspicion {
            *ticks -= 1;
            return (*ticks == 0).then(|| error.clone());
        }
        let oldest = self.runs.iter().filter(|run| run.is_active()).min_by_key(|run| run.number)?;
        let (number, next, program) = (oldest.number, oldest.cursor.next, oldest.program.clone()?);
        let (schedule, previous) = (&program.schedule, (self.rank + self.peers.len() - 1) % self.peers.len());
        if self.notices.left_after.is_some_and(|count| count <= number) {
            return Some(Error::lost(previous, format_args!("it left the group before {}", schedule.call)));
        }
        if let Some((_, theirs)) = self.notices.stall.as_ref().filter(|it| it.0 == number && it.1 != schedule.title) {
            let (theirs, ours) = (format!("called {theirs}"), format!("called {}", schedule.title));
            return Some(Error::mismatch([(previous, &theirs), (self.rank, &ours)]));
        }
        let has_moved = std::mem::replace(&mut self.watch.position, (number, next)) != (number, next);
        self.watch.stalled_for = if has_moved { 0 } else { self.watch.stalled_for.saturating_add(1) };
        if !has_moved && self.watch.told.replace(number) != Some(number) {
            self.tell_next(site, &Notice::Stalled(number, schedule.title.clone()));
        }
        if self.watch.stalled_for >= LONG_STALL {
            let mut errors = self.peers.in_use(site.worker).filter_map(|(rank, peer)| Some((rank, peer.error()?)));
            let dead = errors.find(|(_, cause)| matches!(cause, laneway::Error::PeerLost(_)));
            drop(errors);
            dead.inspect(|(rank, cause)| self.suspect(site, *rank, cause));
        }
        None
    }

    /// Some rank has taken its buffer back or died, which it or its neighbours will tell in more words.
    pub(super) fn miss_buffer(&mut self, site: Site, cause: &laneway::Error) {
        let error = Error::failed(self.rank, format_args!("cannot reduce from another rank's buffer: {cause}"));
        self.watch.suspicion.get_or_insert((error, 2 * LONG_STALL));
        self.keep_watch(site);
    }

    /// Something has gone wrong between this rank and `peer`.
    pub fn suspect(&mut self, site: Site, peer: usize, cause: &laneway::Error) {
        use laneway::Error::*;
        let error = match cause {
            _ if self.failure.is_some() || self.watch.suspicion.is_some() => return,
            Closed => return self.close(site, &format!("its worker, or its endpoint to rank {peer}, was closed")),
            PeerLost(_) | PeerClosed | Unreachable(_) | CancelledByPeer => Error::lost(peer, cause),
            _ => {
                let ranks = [self.rank.min(peer), self.rank.max(peer)];
                Error::new(
                    ErrorKind::Failed,
                    ranks,
                    format!("a transfer between {} failed: {cause}", error::list(&ranks)),
                )
            }
        };
        self.watch.suspicion = Some((error, GRACE));
        self.keep_watch(site);
    }
}
