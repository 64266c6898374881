//! What ranks tell each other beside their collectives: that they stall, that the group has failed, or that they leave.

use std::time::Duration;

use laneway::{Endpoint, RequestId};
use serde::{Deserialize, Serialize};

use super::{Site, State};
use crate::Error;
use crate::error::Report;

/// Longer than any notice.
const NOTICE_ROOM: usize = 2048;
/// How long a notice waits for a connection to a rank that does not poll. Its neighbours tell it too.
const NOTICE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    /// To the next rank: the oldest collective has this number and this title, and does not move.
    Stalled(u64, String),
    /// To the next rank, as the last word: the sender has left after this many collectives.
    Left(u64),
    Failed(Report),
}

#[derive(Default)]
pub(super) struct Notices {
    /// The receive for the next one.
    listener: RequestId,
    /// What the previous rank has said.
    pub stall: Option<(u64, String)>,
    pub left_after: Option<u64>,
    /// The user has dropped the group, and the next rank has been told.
    is_dropped: bool,
    has_left: bool,
}

impl State {
    fn tell(&self, peer: Endpoint, notice: &Notice) {
        if let Ok(bytes) = postcard::to_allocvec(notice) {
            peer.send_in_group(self.id, self.id, bytes).timeout(NOTICE_PATIENCE).detach();
        }
    }

    pub(super) fn tell_next(&mut self, site: Site, notice: &Notice) {
        let next = (self.rank + 1) % self.peers.len();
        if let Some(Ok(peer)) = (next != self.rank).then(|| self.peers.endpoint(site.worker, next)) {
            self.tell(peer, notice);
        }
    }

    pub(super) fn listen(&mut self, site: Site) {
        let (receive, executor) = (site.worker.receive_library(self.id, vec![0; NOTICE_ROOM]), site.executor.clone());
        self.notices.listener = receive.id();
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
            Notice::Stalled(number, title) => self.notices.stall = Some((number, title)),
            Notice::Left(count) => self.notices.left_after = Some(count),
            Notice::Failed(report) => self.spread(site, &report.into_error(), false),
        }
    }

    /// Fails without a new connection, which a worker that is closing would have to wait for.
    pub(super) fn close(&mut self, site: Site, cause: &str) {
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
        let notice = Notice::Failed(Report::of(error));
        self.peers
            .in_use(site.worker)
            .filter(|&(rank, _)| rank != self.rank)
            .for_each(|(_, peer)| self.tell(peer, &notice));
        for at in 0..self.runs.len() {
            // A flag that was raised before the failure counts, as a message that came before it does.
            self.advance(site, at);
            self.runs[at].halt();
            self.runs[at].under_way().for_each(|(_, request)| site.worker.cancel(request));
            self.advance(site, at);
        }
        site.worker.retire_group(self.id);
        // A subscriber that panics must not unwind through a step.
        laneway::log!(error, "a group has failed on rank {}: {error}", self.rank);
    }

    /// The user has dropped the group. Its collectives go on.
    pub fn let_go(&mut self, site: Site) {
        self.notices.is_dropped = true;
        self.leave_if_due(site);
    }

    /// Listens until the previous rank has left too, so that no notice is left unmatched in the worker.
    pub(super) fn leave_if_due(&mut self, site: Site) {
        if !self.notices.is_dropped || self.active > 0 {
            return;
        }
        if self.failure.is_none() && !std::mem::replace(&mut self.notices.has_left, true) {
            self.tell_next(site, &Notice::Left(self.started));
        }
        self.programs.forget();
        (self.segment, self.mapping) = Default::default();
        self.runs.iter_mut().for_each(|run| run.scratch.free());
        if self.failure.is_some() || self.notices.left_after.is_some() || self.peers.len() == 1 {
            site.worker.cancel(self.notices.listener);
            site.worker.retire_group(self.id);
        }
    }
}
