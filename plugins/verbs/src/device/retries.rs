//! How long a queue pair tries to reach a silent peer.
//!
//! A flap and a dead peer are the same silence. So the last retry comes after the keepalive, and with the wait for an
//! idle link's probe, a death is noticed within twice that.

use std::time::Duration;

use crate::Settings;

/// How many times an idle link is probed in each keepalive.
pub(crate) const PROBES: u32 = 4;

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
    /// The time from the first try to the last.
    outage: Duration,
}

impl Retries {
    /// The shortest that outlast an outage as long as the keepalive.
    pub fn outlasting(keepalive: Duration, timer: Timer) -> Retries {
        let least = if timer == Timer::ConnectX { 16 } else { 1 };
        let all = (least..32).flat_map(|timeout| (2..=Settings::RETRIES + 1).map(move |it| timer.waits(timeout, it)));
        all.filter(|retries| retries.outage > keepalive)
            .min_by_key(|retries| retries.total)
            .unwrap_or(timer.waits(31, Settings::RETRIES + 1))
    }

    /// The longest that an idle link takes to notice a dead peer.
    pub fn time_to_notice(self, keepalive: Duration) -> Duration {
        keepalive / PROBES + self.total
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
    fn a_silence_is_outlasted_for_the_keepalive_and_noticed_within_twice_that() {
        for (timer, least) in [(Timer::Standard, 100), (Timer::ConnectX, 1250)] {
            for keepalive in (least..3_600_000).step_by(97).map(Duration::from_millis) {
                let retries = Retries::outlasting(keepalive, timer);
                assert!(retries.time_to_notice(keepalive) < 2 * keepalive, "{keepalive:?}: {retries:?}");
                assert!(retries.outage > keepalive, "{keepalive:?}: {retries:?}");
            }
            let usual = Retries::outlasting(Duration::from_secs(10), timer);
            assert_eq!((usual.outage.as_millis(), usual.total.as_millis()), (10_737, 12_884));
        }
        assert_eq!(Retries::outlasting(Duration::from_millis(100), Timer::ConnectX).total.as_millis(), 1073);
    }
}
