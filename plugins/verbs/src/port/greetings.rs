//! The steps of a link's set-up, which wait while the port is down for a moment.

use laneway_plugin_api::{Code, LinkId, Result};

use super::link::State;
use super::{News, Port};
use crate::wire::Greeting;
use crate::{DataPath, random};

/// A step of set-up. Its link is [`State::Calling`] until it is done.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Call { ours: Greeting },
    Answer { ours: Greeting, theirs: Greeting },
    Finish { theirs: Greeting },
}

impl<P: DataPath> Port<P> {
    /// Takes the answer to this side's greeting.
    pub(super) fn take_answer(&mut self, id: LinkId, theirs: Greeting) -> Result<()> {
        match self.links.get(id).map(|link| link.state) {
            Some(State::Calling) if !self.delayed.contains_key(&id) => {}
            Some(State::Calling | State::Answering | State::Open) => {
                return Err(Code::Invalid.because("the peer has greeted twice"));
            }
            _ => return Err(Code::LinkDown.because("the link has ended")),
        }
        self.queues.site.address.reaches(&theirs.address)?;
        self.take_step(id, Step::Finish { theirs })
    }

    /// Takes a step now, or keeps it until the port is back. A greeting waits too, since on RoCE the peer would find no
    /// path to a port that is down.
    pub(super) fn take_step(&mut self, id: LinkId, step: Step) -> Result<()> {
        if self.queues.site.outage()?.is_none() {
            let outcome = self.try_step(id, step);
            // The port may have gone down meanwhile.
            if outcome.is_ok() || self.queues.site.fresh_outage()?.is_none() {
                return outcome;
            }
        }
        self.delayed.insert(id, step);
        Ok(())
    }

    pub(super) fn retry_steps(&mut self) {
        if self.delayed.is_empty() || matches!(self.queues.site.outage(), Ok(Some(_))) {
            return;
        }
        for (id, step) in std::mem::take(&mut self.delayed) {
            if self.links.get(id).is_some_and(|link| link.state == State::Calling)
                && let Err(why) = self.take_step(id, step)
            {
                self.links.stop(id, why);
            }
        }
    }

    fn try_step(&mut self, id: LinkId, step: Step) -> Result<()> {
        let Some(link) = self.links.get(id) else { return Ok(()) };
        if let Step::Answer { theirs, .. } | Step::Finish { theirs } = step {
            (link.to, link.presence, link.sink) = (theirs.name, theirs.presence, theirs.sink);
            let path = self.queues.site.path_to(&theirs.address, random()? as u32);
            self.path.connect(&mut link.queue, &path, &theirs.introduction)?;
        }
        match step {
            Step::Call { ours } => self.tell(id, News::Setup(ours.to_bytes())),
            Step::Answer { ours, .. } => {
                link.state = State::Answering;
                self.tell(id, News::Setup(ours.to_bytes()));
            }
            Step::Finish { .. } => {
                (link.state, link.reports_frames, link.owes_ready) = (State::Open, true, true);
                self.tell(id, News::Up);
                self.do_chores_of(id);
            }
        }
        Ok(())
    }
}
