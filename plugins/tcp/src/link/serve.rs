//! A link's turn in a poll.

use std::time::{Duration, Instant};

use laneway_plugin_api::{Code, Events, LinkId};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::attempt::Outcome;
use super::input::Intake;
use super::{Link, Phase, Shared, closed, cut};

/// The bounds on the wait before a closing link asks again whether its output is acknowledged.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// One link's share of a poll's events.
pub struct Turn<'a, 'b> {
    pub link: LinkId,
    pub events: &'a mut Events<'b>,
    /// The room that is kept for other links.
    pub others: usize,
}

impl Turn<'_, '_> {
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.events.room().saturating_sub(self.others)
    }
}

/// How a turn ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Served {
    /// Nothing had arrived.
    Idle,
    /// Something had.
    Active,
    /// The link needs another turn.
    Unfinished,
    /// The link was reported down.
    Down,
}

impl Link {
    /// Does all that the link can, and reports it. Call it at most once a poll, with room for an event.
    #[inline]
    pub fn serve(&mut self, turn: &mut Turn, shared: &mut Shared) -> Served {
        if let Phase::Connecting(_) = self.phase {
            self.advance_attempt(turn, shared);
        }
        // Neither direction can starve the other: the output has half of the turn, and whatever the input leaves.
        self.report_output(turn, turn.room() / 2, shared);
        if turn.room() == 0 {
            return Served::Unfinished;
        }
        let intake = self.take_in(turn, shared);
        self.report_output(turn, 0, shared);
        if let Phase::Closing(_) = self.phase {
            self.advance_closing();
        }
        if let (Phase::Ended(why), 1..) = (&self.phase, turn.room()) {
            turn.events.link_down(turn.link, why);
            self.phase = Phase::Gone;
            self.input.abandon(shared);
            return Served::Down;
        }
        match intake {
            Intake::Backlog => Served::Unfinished,
            Intake::Progress => Served::Active,
            Intake::Nothing | Intake::End(_) => Served::Idle,
        }
    }

    #[cold]
    fn advance_attempt(&mut self, turn: &mut Turn, shared: &Shared) {
        let Phase::Connecting(attempt) = &mut self.phase else { return };
        match attempt.outcome(&self.socket, self.peer) {
            Outcome::Waiting => {}
            Outcome::Connected => {
                self.open(shared);
                turn.events.link_up(turn.link);
            }
            Outcome::Spent => match attempt.start_next() {
                Ok(next) => {
                    self.watch_for(EventFlags::empty(), 0, &shared.epoll);
                    (self.socket, self.peer) = next;
                }
                Err(why) => self.phase = Phase::Ended(why),
            },
        }
    }

    /// Reports what has left, until the turn has only `kept` room.
    #[inline]
    fn report_output(&mut self, turn: &mut Turn, kept: usize, shared: &mut Shared) {
        let Some(outbox) = &mut self.outbox else { return };
        if outbox.sent > 0 && turn.room() > kept {
            turn.events.sent(turn.link, std::mem::take(&mut outbox.sent));
        }
        while turn.room() > kept
            && let Some(token) = outbox.completed.pop_front()
        {
            turn.events.completion(token, Ok(0));
        }
        self.release_outbox(shared);
    }

    /// Takes in what has arrived, and ends the link if no more will.
    #[inline]
    fn take_in(&mut self, turn: &mut Turn, shared: &mut Shared) -> Intake {
        let intake = match self.phase {
            Phase::Open | Phase::Failing(_) => self.input.receive(&self.socket, turn, shared),
            Phase::Closing(_) => self.input.discard(&self.socket, shared),
            Phase::Connecting(_) | Phase::Ended(_) | Phase::Gone => return Intake::Nothing,
        };
        let peer = self.peer;
        let why = match (intake, &self.phase) {
            // The read was interrupted or short of memory, and what has arrived must still be reported.
            (Ok(Intake::Nothing), Phase::Failing(_)) if self.socket.has_unread() => return Intake::Nothing,
            (Ok(Intake::Nothing | Intake::End(_)), Phase::Failing(why)) => why.clone(),
            (Ok(Intake::End(None)), Phase::Closing(_)) => closed(),
            (Ok(Intake::End(None)), _) => Code::LinkDown.because(format!("{peer} has closed the link, or has exited")),
            (Ok(Intake::End(Some(Errno::TIMEDOUT))), _) => cut(peer),
            (Ok(Intake::End(Some(cause))), _) => Code::LinkDown.while_doing(format_args!("receive from {peer}"), cause),
            (Ok(intake), _) => return intake,
            (Err(error), _) => error.code().because(format!("cannot receive from {peer}: {error}")),
        };
        self.phase = Phase::Ended(why);
        Intake::Nothing
    }

    /// Closing a socket that has unread input, or gets more, discards its output. So that must be acknowledged first.
    #[cold]
    fn advance_closing(&mut self) {
        let (0, Phase::Closing(closing)) = (self.unsent(), &mut self.phase) else { return };
        if closing.due.is_none() {
            self.socket.finish();
        }
        if self.socket.unacknowledged().is_ok_and(|bytes| bytes > 1) {
            let now = Instant::now();
            closing.due = Some(now + ((now - closing.began) / 4).clamp(SHORTEST_WAIT, LONGEST_WAIT));
        } else {
            self.phase = Phase::Ended(closed());
        }
    }
}
