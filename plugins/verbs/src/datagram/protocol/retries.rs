//! When a link asks its peer again, and when it gives the peer up.

use std::time::{Duration, Instant};

/// The first wait for an answer. It need not follow the round trip: asking too early costs one datagram.
const FIRST_WAIT: Duration = Duration::from_millis(3);
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// How many probes a dead peer has left unanswered, so that a pause of this process alone condemns nobody.
const PROBES: u32 = 4;

/// What is due on a link.
#[derive(PartialEq, Eq)]
pub(super) enum Verdict {
    Wait,
    Ask,
    Dead,
}

pub(super) struct Retries {
    /// After this much silence the peer is probed, and after this much it is dead.
    suspect_after: Duration,
    dead_after: Duration,
    longest_wait: Duration,
    heard_at: Instant,
    ask_at: Instant,
    wait: Duration,
    probes: u32,
}

impl Retries {
    pub fn new(keepalive: Duration, now: Instant) -> Retries {
        Retries {
            suspect_after: keepalive / 4,
            // An outage may begin just before a probe, and last for the whole keepalive.
            dead_after: keepalive * 3 / 2,
            longest_wait: (keepalive / 32).min(LONGEST_WAIT),
            heard_at: now,
            ask_at: now + FIRST_WAIT,
            wait: FIRST_WAIT,
            probes: 0,
        }
    }

    /// The peer is alive.
    pub fn hear(&mut self, now: Instant) {
        (self.heard_at, self.probes) = (now, 0);
    }

    /// A wait for the peer begins, or has made progress.
    pub fn restart(&mut self, now: Instant) {
        (self.ask_at, self.wait) = (now + FIRST_WAIT, FIRST_WAIT);
    }

    /// When to [`check`](Retries::check) next. A link that waits for nothing only probes.
    pub fn deadline(&self, is_waiting: bool) -> Instant {
        let ask_at = if is_waiting { self.ask_at } else { self.ask_at.max(self.heard_at + self.suspect_after) };
        if self.probes < PROBES { ask_at } else { ask_at.min(self.heard_at + self.dead_after) }
    }

    pub fn check(&mut self, is_waiting: bool, now: Instant) -> Verdict {
        let silence = now.saturating_duration_since(self.heard_at);
        if now < self.deadline(is_waiting) {
            return Verdict::Wait;
        } else if self.probes >= PROBES && silence >= self.dead_after {
            return Verdict::Dead;
        } else if silence >= self.suspect_after {
            (self.wait, self.probes) = (self.longest_wait, self.probes + 1);
        } else {
            self.wait = (self.wait * 2).min(self.longest_wait);
        }
        self.ask_at = now + self.wait;
        Verdict::Ask
    }
}
