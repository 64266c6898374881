//! How long a queue pair tries to reach a silent peer, and how often an idle link asks.
//!
//! A flap and a dead peer are the same silence, and only the adapter can tell silence from a peer that is not ready.
//! So its retries take as much of the keepalive as its timer allows, and the wait for a probe takes the rest.

use std::time::Duration;

use crate::Settings;

/// The most of the keepalive that retries may take, and that they and the wait for a probe may.
const RETRY_SHARE: f64 = 0.87;
const WHOLE_SHARE: f64 = 0.97;

/// How an adapter turns a queue pair's `timeout` and `retry_cnt` into time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timer {
    /// It waits 4.096 µs times two to the `timeout`, for the first try and for each retry.
    Standard,
    /// It raises a `timeout` below 16 to that and waits twice as long, once for each retry.
    ConnectX,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Retries {
    pub timeout: u8,
    pub count: u8,
    /// How long they take in all.
    pub total: Duration,
    /// The longest outage that the last of them comes after.
    outage: Duration,
}

impl Retries {
    /// Those that outlast the longest outage within the keepalive, or else the shortest that the adapter has.
    pub fn within(keepalive: Duration, timer: Timer) -> Retries {
        let least = if timer == Timer::ConnectX { 16 } else { 1 };
        let all = (least..32).flat_map(|timeout| (2..=Settings::RETRIES + 1).map(move |it| timer.waits(timeout, it)));
        all.filter(|retries| retries.fit(keepalive))
            .max_by_key(|retries| (retries.outage, retries.count))
            .unwrap_or(timer.waits(least, 2))
    }

    pub fn fit(self, keepalive: Duration) -> bool {
        self.total <= keepalive.mul_f64(RETRY_SHARE)
    }

    /// The shortest keepalive that they fit.
    pub fn least_keepalive(self) -> Duration {
        self.total.div_f64(RETRY_SHARE)
    }

    pub fn probe_interval(self, keepalive: Duration) -> Duration {
        keepalive.mul_f64(WHOLE_SHARE).saturating_sub(self.total).clamp(keepalive / 10, keepalive / 3)
    }
}

impl Timer {
    fn waits(self, timeout: u8, waits: u8) -> Retries {
        let (unit, count) = if self == Timer::ConnectX { (8192, waits) } else { (4096, waits - 1) };
        let each = Duration::from_nanos(unit << timeout);
        Retries { timeout, count, total: each * waits.into(), outage: each * (waits - 1).into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silence_is_noticed_within_the_keepalive_and_not_within_half_of_it() {
        for (timer, least) in [(Timer::Standard, 100), (Timer::ConnectX, 2500)] {
            for keepalive in (least..3_600_000).step_by(97).map(Duration::from_millis) {
                let retries = Retries::within(keepalive, timer);
                assert!(retries.total + retries.probe_interval(keepalive) < keepalive, "{keepalive:?}: {retries:?}");
                assert!(retries.outage > keepalive / 2, "{keepalive:?}: {retries:?}");
            }
            assert_eq!(Retries::within(Duration::from_secs(10), timer).outage.as_millis(), 6442);
        }
        let short = Duration::from_secs(1);
        assert!(!Retries::within(short, Timer::ConnectX).fit(short));
    }
}
