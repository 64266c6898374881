//! The one place where the core reads the time.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on the monotonic clock.
pub(crate) type Time = u64;

pub(crate) const MICROSECOND: Time = 1_000;
pub(crate) const MILLISECOND: Time = 1_000_000;
pub(crate) const NEVER: Time = Time::MAX;

pub(crate) fn now() -> Time {
    #[cfg(feature = "simulation")]
    if let Some(time) = crate::simulation::now() {
        return time;
    }
    read(ClockId::Monotonic)
}

/// The time of the kernel's last tick, up to 10 ms ago. Reading it costs a few nanoseconds.
#[inline]
pub(crate) fn coarse() -> Time {
    #[cfg(feature = "simulation")]
    if let Some(time) = crate::simulation::coarse() {
        return time;
    }
    read(ClockId::MonotonicCoarse)
}

pub(crate) fn after(wait: Duration) -> Time {
    now().saturating_add(nanoseconds(wait))
}

#[inline]
pub(crate) fn nanoseconds(time: Duration) -> Time {
    time.as_secs().saturating_mul(1_000_000_000).saturating_add(time.subsec_nanos().into())
}

#[inline]
fn read(clock: ClockId) -> Time {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
