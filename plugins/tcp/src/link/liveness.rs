//! Telling a cut link from a peer that is alive but does not read.
//!
//! Only the peer's kernel is asked, never its process. The kernel's keepalive covers a link with nothing to send.
//! With output waiting it is off, and the kernel would persist for many minutes, so such links are examined here.

use std::time::Duration;

use rustix::io::Result;

use crate::sys::{Socket, TcpInfo};

/// How often within the bound a link is examined.
const LOOKS: u32 = 16;
/// The looks' worth of silence that condemns a link. The others are slack for timers and for the looks' phase.
const SILENT_LOOKS: u32 = 11;

/// The timers that together notice a cut link within a bound.
#[derive(Clone, Copy, Debug)]
pub struct Keepalive {
    /// The time between two looks.
    pub period: Duration,
    /// The kernel's keepalive, in seconds.
    idle: u16,
    interval: u16,
    count: u16,
}

impl Keepalive {
    /// The kernel counts in whole seconds, and needs one to probe and one to give up.
    pub const SHORTEST: Duration = Duration::from_secs(3);
    pub const LONGEST: Duration = Duration::from_secs(3600);

    /// `bound` lies between the two above.
    pub fn within(bound: Duration) -> Keepalive {
        let seconds = bound.as_secs() as u16;
        let (idle, interval) = (seconds / 3, (seconds / 10).max(1));
        Keepalive { period: bound / LOOKS, idle, interval, count: ((seconds * 7 / 10 - idle) / interval).max(1) }
    }

    pub fn apply(&self, socket: &Socket) -> Result<()> {
        let [idle, interval] = [self.idle, self.interval].map(|seconds| Duration::from_secs(seconds.into()));
        socket.keep_alive(idle, interval, self.count.into())
    }

    /// The idle seconds after which this side's kernel probes.
    pub fn beat(&self) -> u16 {
        self.idle
    }
}

/// What the looks at one link have shown.
#[derive(Default)]
pub struct Pulse {
    has_output: bool,
    /// The count of segments at the last look, if there was one since output began to wait.
    segments: Option<u32>,
    /// Looks since a segment was seen to arrive, if one was.
    since_heard: Option<u32>,
    /// Looks in a row at which the peer was silent though free to send.
    quiet: u32,
    was_asking: bool,
}

impl Pulse {
    #[inline]
    pub fn note_output(&mut self) {
        self.has_output = true;
    }

    /// Takes a look, which is due once a period. `beat` is what the peer's greeting promised.
    pub fn is_cut(&mut self, socket: &Socket, keepalive: &Keepalive, beat: u16) -> bool {
        if !self.has_output {
            return false;
        }
        match (socket.unacknowledged(), socket.info()) {
            (Ok(1..), Ok(info)) => self.judge(info, socket.has_unread(), keepalive.period, beat),
            _ => {
                *self = Pulse::default();
                false
            }
        }
    }

    /// Counts looks, not time, so that this process's own absence never weighs against the peer.
    fn judge(&mut self, info: TcpInfo, has_unread: bool, period: Duration, beat: u16) -> bool {
        let is_heard = self.segments.replace(info.segments).is_some_and(|before| before != info.segments);
        self.since_heard = if is_heard { Some(0) } else { self.since_heard.map(|looks| looks.saturating_add(1)) };
        self.quiet = if is_heard || has_unread { 0 } else { self.quiet.saturating_add(1) };
        let is_unanswered = std::mem::replace(&mut self.was_asking, info.is_asking) && info.is_asking;
        // Before Linux 6.15, probes of a closed window back off to two minutes. The peer's keepalives do not.
        let missed_beats = beat > 0 && period.saturating_mul(self.quiet) > Duration::from_secs(2 * u64::from(beat));

        let is_silent =
            info.silence >= period * SILENT_LOOKS && self.since_heard.is_none_or(|looks| looks >= SILENT_LOOKS);
        is_silent && (is_unanswered || missed_beats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOUND: Duration = Duration::from_secs(32);

    /// The first look that condemns a link whose window closed long ago, on a kernel whose probes are minutes apart.
    fn verdict(beat: u16, has_unread: bool, segments_at: impl Fn(u32) -> u32) -> Option<u32> {
        let (mut pulse, period) = (Pulse::default(), Keepalive::within(BOUND).period);
        (0..1000).find(|&look| {
            let info = TcpInfo { is_asking: false, silence: BOUND + period * look, segments: segments_at(look) };
            pulse.judge(info, has_unread, period, beat)
        })
    }

    #[test]
    fn missed_keepalives_condemn_a_link_within_the_bound() {
        let beat = Keepalive::within(BOUND).beat();
        assert_eq!(verdict(beat, false, |look| look / 6), None);
        let look = verdict(beat, false, |look| look.min(600) / 6).unwrap();
        assert!((600..600 + LOOKS).contains(&look));
    }

    #[test]
    fn silence_is_no_proof_if_the_peer_promised_nothing_or_cannot_send() {
        assert_eq!(verdict(0, false, |_| 0), None);
        assert_eq!(verdict(10, true, |_| 0), None);
        assert_eq!(verdict(100, false, |look| look / 51), None);
    }

    #[test]
    fn the_kernel_gives_up_an_idle_link_within_every_bound() {
        for seconds in Keepalive::SHORTEST.as_secs()..=Keepalive::LONGEST.as_secs() {
            let Keepalive { idle, interval, count, .. } = Keepalive::within(Duration::from_secs(seconds));
            assert!(idle > 0 && interval > 0 && (1..=127).contains(&count));
            assert!(u64::from(idle + interval * count) * 4 <= seconds * 3, "{seconds} s");
        }
    }
}
