//! Finding out that a collective cannot end, and telling every rank why.
//!
//! A message's tag holds a hash of its call, so ranks that differ match nothing, and all stall. A rank that stalls
//! tells the next in the ring what it is doing, and somewhere round the ring two neighbours see that they differ.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use laneway::{Endpoint, Request, RequestId, Worker};
use serde::{Deserialize, Serialize};

use super::{Site, State};
use crate::schedule::Action;
use crate::{Error, ErrorKind, error};

/// How often a group with collectives under way looks at them.
const TICK: Duration = Duration::from_millis(100);
/// The ticks for which a peer that is gone is not blamed, since it may have left on hearing of another's failure.
const GRACE: u32 = 2;
/// The ticks without a step after which any dead peer fails the group, though nothing waits for that very peer.
const LONG_STALL: u32 = 5;
/// Longer than any notice.
const NOTICE_ROOM: usize = 2048;
/// How long a notice waits for a connection to a rank that does not poll. Its neighbours tell it too.
const NOTICE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
enum Notice {
    /// To the next rank: the oldest collective has this number and this title, and does not move.
    Stalled(u64, String),
    /// To the next rank, as the last word: the sender has left after this many collectives.
    Left(u64),
    Failed(Error),
}

#[derive(Default)]
pub(super) struct Watch {
    /// The receive for the next notice.
    listener: RequestId,
    is_ticking: bool,
    /// The oldest run's number and its next step, and for how many ticks they have stayed so.
    position: (u64, usize),
    stalled_for: u32,
    /// The collective that the next rank was last told of.
    told: Option<u64>,
    /// What the previous rank has said.
    heard: Option<(u64, String)>,
    left_after: Option<u64>,
    /// The failure that stands unless a notice explains better, and the ticks until then.
    suspicion: Option<(Error, u32)>,
    /// The user has dropped the group, and the next rank has been told.
    is_dropped: bool,
    has_left: bool,
}

impl State {
    fn previous(&self) -> usize {
        (self.rank + self.peers.len() - 1) % self.peers.len()
    }

    fn tell(&self, peer: Endpoint, notice: &Notice) {
        if let Ok(bytes) = postcard::to_allocvec(notice) {
            peer.send_library(self.id, bytes).timeout(NOTICE_PATIENCE).detach();
        }
    }

    fn tell_next(&mut self, site: Site, notice: &Notice) {
        let next = (self.rank + 1) % self.peers.len();
        if let Some(Ok(peer)) = (next != self.rank).then(|| self.peers.endpoint(site.worker, next)) {
            self.tell(peer, notice);
        }
    }

    /// A request that nothing but a deadline or a cancel ends, since nobody sends its tag.
    pub fn alarm<'w>(&self, worker: &'w Worker) -> Request<'w, ()> {
        worker.receive_library(!self.id, ())
    }

    /// A request that ends when the run does.
    pub fn bell<'w>(&mut self, worker: &'w Worker, run: usize) -> Request<'w, ()> {
        let bell = self.alarm(worker);
        self.runs[run].alarms[1] = Some(bell.id());
        bell
    }

    /// Fails the group unless a run ends within `limit`.
    pub fn set_deadline(&mut self, site: Site, at: usize, limit: Duration) {
        if self.is_done(at) {
            return;
        }
        let (alarm, executor) = (self.alarm(site.worker).timeout(limit), site.executor.clone());
        let id = alarm.id();
        self.runs[at].alarms[0].replace(id).inspect(|&earlier| site.worker.cancel(earlier));
        alarm.then(move |worker, outcome| {
            executor.react(worker, |state, site| {
                if state.runs[at].alarms[0] == Some(id) && outcome.is_err_and(|it| it.error == laneway::Error::TimedOut)
                {
                    state.time_out(site, at, limit);
                }
            });
        });
    }

    fn time_out(&mut self, site: Site, at: usize, limit: Duration) {
        let peer = |(action, _)| match action {
            Action::Send { to: peer, .. } | Action::Receive { from: peer, .. } => Some(peer),
            _ => None,
        };
        let mut awaited: Vec<_> = self.runs[at].under_way().filter_map(peer).collect();
        awaited.sort_unstable();
        awaited.dedup();
        let text = format!("rank {} gave up after {limit:?}, waiting for {}", self.rank, error::list(&awaited));
        let suspected = self.watch.suspicion.take().map(|(error, _)| error);
        self.fail(site, &suspected.unwrap_or_else(|| Error::new(ErrorKind::TimedOut, awaited, text)));
    }

    pub(super) fn listen(&mut self, site: Site) {
        let (receive, executor) = (site.worker.receive_library(self.id, vec![0; NOTICE_ROOM]), site.executor.clone());
        self.watch.listener = receive.id();
        receive.then(move |worker, outcome| {
            executor.react(worker, |state, site| match outcome {
                Ok(received) => {
                    state.listen(site);
                    if let Ok(notice) = postcard::from_bytes(&received.buffer[..received.length]) {
                        state.hear(site, notice);
                    }
                    state.leave_if_due(site);
                }
                Err(failed) if matches!(failed.error, laneway::Error::Closed | laneway::Error::Cancelled) => {}
                Err(_) => state.listen(site),
            });
        });
    }

    fn hear(&mut self, site: Site, notice: Notice) {
        match notice {
            Notice::Stalled(number, title) => self.watch.heard = Some((number, title)),
            Notice::Left(count) => self.watch.left_after = Some(count),
            Notice::Failed(error) => self.spread(site, &error.cleaned(), false),
        }
    }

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
        self.alarm(site.worker).timeout(TICK).then(move |worker, outcome| {
            executor.react(worker, |state, site| match outcome {
                Err(failed) if failed.error != laneway::Error::Closed => state.tick(site),
                _ if state.active > 0 => state.close(site, "its worker was closed"),
                _ => {}
            });
        });
    }

    fn tick(&mut self, site: Site) {
        self.watch.is_ticking = false;
        if self.failure.is_none()
            && let Some(error) = self.diagnose(site)
        {
            self.fail(site, &error);
        }
        if self.active > 0 || (self.watch.suspicion.is_some() && self.failure.is_none()) {
            self.keep_watch(site);
        }
        self.leave_if_due(site);
    }

    fn diagnose(&mut self, site: Site) -> Option<Error> {
        if let Some((error, ticks)) = &mut self.watch.suspicion {
            *ticks -= 1;
            return (*ticks == 0).then(|| error.clone());
        }
        let running = self
            .runs
            .iter()
            .filter_map(|run| Some((run.number, run.cursor.next, run.schedule.clone().filter(|_| run.is_active())?)));
        let (number, next, schedule) = running.min_by_key(|&(number, ..)| number)?;
        let previous = self.previous();
        if self.watch.left_after.is_some_and(|count| count <= number) {
            return Some(Error::lost(previous, format_args!("it left the group before {}", schedule.call)));
        }
        if let Some((_, theirs)) = self.watch.heard.as_ref().filter(|it| it.0 == number && it.1 != schedule.title) {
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

    /// Fails without a new connection, which a worker that is closing would have to wait for.
    fn close(&mut self, site: Site, cause: &str) {
        self.spread(site, &Error::failed(self.rank, cause), false);
    }

    /// Fails the group for a reason that this rank has found, and tells all others.
    #[cold]
    pub fn fail(&mut self, site: Site, error: &Error) {
        self.spread(site, error, true);
    }

    /// Whoever hears tells the ranks that it is connected to, so the word gets round even if the first exits at once.
    fn spread(&mut self, site: Site, error: &Error, to_all: bool) {
        if self.failure.is_some() {
            return;
        }
        self.failure = Some(error.clone());
        for rank in (0..self.peers.len()).filter(|&rank| to_all && rank != self.rank) {
            // A rank that cannot be reached cannot be told.
            let _ = self.peers.endpoint(site.worker, rank);
        }
        let notice = Notice::Failed(error.clone());
        self.peers
            .in_use(site.worker)
            .filter(|&(rank, _)| rank != self.rank)
            .for_each(|(_, peer)| self.tell(peer, &notice));
        for at in 0..self.runs.len() {
            self.runs[at].halt();
            self.runs[at].under_way().for_each(|(_, request)| site.worker.cancel(request));
            self.advance(site, at);
        }
        // A subscriber that panics must not unwind through a step.
        drop(catch_unwind(AssertUnwindSafe(|| tracing::error!("a group has failed on rank {}: {error}", self.rank))));
    }

    /// The user has dropped the group. Its collectives go on.
    pub fn let_go(&mut self, site: Site) {
        self.watch.is_dropped = true;
        self.leave_if_due(site);
    }

    /// Listens until the previous rank has left too, so that no notice is left unmatched in the worker.
    fn leave_if_due(&mut self, site: Site) {
        if !self.watch.is_dropped || self.active > 0 {
            return;
        }
        if self.failure.is_none() && !std::mem::replace(&mut self.watch.has_left, true) {
            self.tell_next(site, &Notice::Left(self.started));
        }
        self.schedules.clear();
        self.runs.iter_mut().for_each(|run| run.scratch = Default::default());
        if self.failure.is_some() || self.watch.left_after.is_some() || self.peers.len() == 1 {
            site.worker.cancel(self.watch.listener);
        }
    }
}
