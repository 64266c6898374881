//! When a port looks again at links that it has stopped watching.
//!
//! A sender publishes a frame and then reads whether the link is watched, with no fence between. So as a port stops
//! watching, each side may miss the other's store, and no doorbell rings. The memory model promises only that the frame
//! becomes visible after a finite time. The port therefore never takes a last look: it looks at the link soon, and then
//! at all its links at ever longer intervals. A frame is found however late it shows.
//!
//! `membarrier` could end the looks, but it interrupts every core that runs any peer, and a process with threads waits
//! for several milliseconds to register for it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use laneway_plugin_api::LinkId;

/// Real processors show a store far sooner, so this is the longest that a missed frame waits on them.
const FIRST_LOOK: Duration = Duration::from_micros(500);
const FIRST_SWEEP: Duration = Duration::from_secs(4);
/// Each pause between sweeps is this many times the last, so an idle port wakes four times in its first hour.
const GROWTH: u32 = 8;
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub struct Rechecks {
    /// Links that await their first look, and when it is due.
    first_looks: VecDeque<(Instant, LinkId)>,
    /// When to look at all links. It is set for good once any has been unwatched.
    sweep_at: Option<Instant>,
    /// The time from that sweep to the next.
    pause: Duration,
}

impl Rechecks {
    /// Notes that a link is no longer watched.
    pub fn add(&mut self, link: LinkId, now: Instant) {
        self.first_looks.push_back((now + FIRST_LOOK, link));
        let latest = now + FIRST_SWEEP;
        (self.sweep_at, self.pause) = (Some(self.sweep_at.map_or(latest, |at| at.min(latest))), GROWTH * FIRST_SWEEP);
    }

    /// Takes a link whose first look is due.
    pub fn next_link(&mut self, now: Instant) -> Option<LinkId> {
        self.first_looks.front().filter(|(at, _)| *at <= now)?;
        self.first_looks.pop_front().map(|(_, link)| link)
    }

    /// Whether a look at all links is due. If so, the next one is planned.
    pub fn start_sweep(&mut self, now: Instant) -> bool {
        let is_due = self.sweep_at.is_some_and(|at| at <= now);
        if is_due {
            (self.sweep_at, self.pause) = (Some(now + self.pause), LONGEST_PAUSE.min(GROWTH * self.pause));
        }
        is_due
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.first_looks.front().map(|&(at, _)| at).into_iter().chain(self.sweep_at).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_become_rare_and_never_end() {
        let (mut rechecks, start) = (Rechecks::default(), Instant::now());
        rechecks.add(7, start);
        assert_eq!((rechecks.next_link(start), rechecks.deadline()), (None, Some(start + FIRST_LOOK)));
        assert_eq!(rechecks.next_link(start + FIRST_LOOK), Some(7));
        let sweep = |_| rechecks.deadline().filter(|&at| rechecks.start_sweep(at)).unwrap() - start;
        let times: Vec<_> = (0..1000).map(sweep).collect();
        assert_eq!(times.iter().filter(|time| time.as_secs() < 3600).count(), 4);
    }

    #[test]
    fn other_links_do_not_put_a_sweep_off() {
        let (mut rechecks, start) = (Rechecks::default(), Instant::now());
        (0..4).for_each(|link| rechecks.add(link, start + FIRST_SWEEP * link / 4));
        assert!(rechecks.start_sweep(start + FIRST_SWEEP));
    }
}
