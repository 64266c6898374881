//! Waiting until the peer's kernel has the output.
//!
//! A socket that is closed with unread input, or that gets more afterwards, discards what has not been acknowledged. So
//! a flush and a graceful close both wait for that. There is no event for it, so they ask, ever more rarely.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use laneway_plugin_api::{Posted, Result, Token};

use super::{Link, Phase, Turn, closed};

const SHORTEST_WAIT: Duration = Duration::from_millis(1);
const LONGEST_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Wait {
    began: Instant,
    /// When to ask again. Unset while output remains, for which there is an event.
    pub due: Option<Instant>,
}

impl Wait {
    pub fn new() -> Wait {
        Wait { began: Instant::now(), due: None }
    }

    fn ask_later(&mut self) {
        let now = Instant::now();
        self.due = Some(now + ((now - self.began) / 4).clamp(SHORTEST_WAIT, LONGEST_WAIT));
    }
}

pub(super) struct Flushes {
    /// Each with how many bytes the link had taken by then.
    waiting: VecDeque<(u64, Token)>,
    pub wait: Wait,
}

impl Link {
    /// How many bytes the peer's kernel has. A socket that cannot tell is broken, and has nothing left to wait for.
    fn acknowledged(&self) -> u64 {
        self.written.saturating_sub(self.socket.unacknowledged().unwrap_or(0) as u64)
    }

    pub fn flush(&mut self, token: Token) -> Result<Posted> {
        self.check_open()?;
        let taken = self.written + self.unsent();
        if self.acknowledged() == taken {
            return Ok(Posted::Done);
        }
        let flushes = self.flushes.get_or_insert_with(|| Box::new(Flushes { waiting: [].into(), wait: Wait::new() }));
        flushes.waiting.push_back((taken, token));
        flushes.wait.ask_later();
        Ok(Posted::Pending)
    }

    #[cold]
    pub(super) fn advance_flushes(&mut self, turn: &mut Turn) {
        let acknowledged = self.acknowledged();
        let Some(flushes) = &mut self.flushes else { return };
        while let Some(&(_, token)) = flushes.waiting.front().filter(|it| it.0 <= acknowledged && turn.room() > 0) {
            flushes.waiting.pop_front();
            turn.events.completion(token, Ok(0));
        }
        flushes.wait.ask_later();
        self.flushes.take_if(|flushes| flushes.waiting.is_empty());
    }

    #[cold]
    pub(super) fn advance_closing(&mut self) {
        let (0, Phase::Closing(wait)) = (self.unsent(), &mut self.phase) else { return };
        if wait.due.is_none() {
            self.socket.finish();
        }
        if self.socket.unacknowledged().is_ok_and(|bytes| bytes > 1) {
            wait.ask_later();
        } else {
            self.phase = Phase::Ended(closed());
        }
    }
}
