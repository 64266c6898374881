//! A link's turn in a poll.

use std::time::Instant;

use laneway_plugin_api::{Code, Error, Events, Level, LinkId, log};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::attempt::Outcome;
use super::input::Intake;
use super::{Link, Phase, Shared, closed, cut};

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
        // The input may answer the output, whose end must be known first.
        let half = turn.room() / 2;
        self.report_output(turn, shared);
        let is_crowded = turn.room() <= half;
        let intake = if turn.room() == 0 { Intake::Backlog } else { self.take_in(turn, shared) };
        self.is_input_waiting = is_crowded && matches!(intake, Intake::Backlog);
        if self.flushes.is_some() {
            self.advance_flushes(turn);
        }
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

    /// Reports what has left, as far as the turn has room.
    #[inline]
    fn report_output(&mut self, turn: &mut Turn, shared: &mut Shared) {
        let Some(outbox) = &mut self.outbox else { return };
        if outbox.sent > 0 && turn.room() > 0 {
            turn.events.sent(turn.link, std::mem::take(&mut outbox.sent));
        }
        while turn.room() > 0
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
            (Err(error), _) => {
                self.tell_if_stranger(&error, shared);
                error.code().because(format!("cannot receive from {peer}: {error}"))
            }
        };
        self.phase = Phase::Ended(why);
        Intake::Nothing
    }

    /// Logs an error in the greeting of a peer that made the connection.
    #[cold]
    fn tell_if_stranger(&self, error: &Error, shared: &mut Shared) {
        if !self.is_accepted || self.input.greeting.is_some() || error.code() != Code::Invalid {
            return;
        }
        let (peer, own) = (self.peer, self.local_address().map_or("this worker".into(), |own| own.to_string()));
        if let Some(line) =
            shared.strangers.note(Instant::now(), format_args!("dropped a connection from {peer} to {own}: {error}"))
        {
            log(Level::WARN, &line);
        }
    }
}
