//! Requests that carry no message: a collective's deadline, and what a task that awaits it sleeps on.

use std::time::Duration;

use laneway::{Request, Worker};

use super::run::Stage;
use super::{Site, State};
use crate::{Error, ErrorKind, error};

impl State {
    /// A request that ends when the run does.
    pub fn await_end<'w>(&mut self, worker: &'w Worker, run: usize) -> Request<'w, ()> {
        let end = worker.timer(None);
        self.runs[run].timers[1] = Some(end.id());
        end
    }

    /// Fails the group unless a run ends within `limit`.
    pub fn set_deadline(&mut self, site: Site, at: usize, limit: Duration) {
        if self.test(site, at) {
            return;
        }
        let (timer, executor) = (site.worker.timer(Some(limit)), site.executor.clone());
        let id = timer.id();
        self.runs[at].timers[0].replace(id).inspect(|&earlier| site.worker.cancel(earlier));
        timer.then(move |worker, outcome| {
            executor.react(worker, |state, site| {
                if state.runs[at].timers[0] == Some(id) && outcome.is_err_and(|it| it.error == laneway::Error::TimedOut)
                {
                    state.time_out(site, at, limit);
                }
            });
        });
    }

    fn time_out(&mut self, site: Site, at: usize, limit: Duration) {
        let holder = self.segment.as_ref().and_then(|segment| segment.queue.front().copied());
        let at = holder.filter(|_| self.runs[at].stage == Stage::Queued).unwrap_or(at);
        let awaited = self.runs[at].awaited();
        let text = format!("rank {} gave up after {limit:?}, waiting for {}", self.rank, error::list(&awaited));
        let suspected = self.watch.suspicion.take().map(|(error, _)| error);
        self.fail(site, &suspected.unwrap_or_else(|| Error::new(ErrorKind::TimedOut, awaited, text)));
    }
}
