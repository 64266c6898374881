//! Which ports a step of progress polls, and how often it reads the clock.

use laneway_plugin_api::host::{self, Poller};

use super::Ports;
use crate::clock::{self, MICROSECOND, MILLISECOND, Time};

/// The least time between two full polls, in which every port is polled thoroughly and timers fire.
const FULL_POLL: Time = MILLISECOND;
/// Between those, one port in turn gets a thorough poll this often, unless the worker is busy. A program with longer
/// between its steps polls rarely.
const TURN: Time = 50 * MICROSECOND;
/// A port that has been quiet this long is no longer polled every time.
const COOLING: Time = 10 * MILLISECOND;
/// The most steps between two readings of the precise clock.
const STEPS_PER_READING: u64 = 16;

/// What a step polls beyond the hot ports.
pub(crate) enum Round {
    Nothing,
    /// This port, thoroughly.
    One(usize),
    Full,
}

/// A port that every step polls.
pub(crate) struct Hot {
    pub port: usize,
    pub poller: Poller,
    /// It has reported something since the last turn.
    pub has_moved: bool,
}

#[derive(Default)]
pub(super) struct Schedule {
    hot: Vec<Hot>,
    /// Steps before the next slow one.
    countdown: u64,
    /// Steps between the last reading of the clock and the next.
    steps: u64,
    last_reading: Time,
    last_port: usize,
    next_turn: Time,
    next_full: Time,
}

impl Ports {
    #[inline(always)]
    pub fn hot(&mut self) -> &mut [Hot] {
        &mut self.schedule.hot
    }

    /// A port's plugin, to post to. The port is then polled every time, until it has been quiet for a while.
    #[inline]
    pub fn used(&mut self, index: usize) -> &mut host::Port {
        if !self.all[index].is_used {
            self.warm(index);
        }
        &mut self.all[index].plugin
    }

    #[cold]
    fn warm(&mut self, index: usize) {
        let port = &mut self.all[index];
        port.is_used = true;
        if !port.is_broken && self.schedule.hot.iter().all(|hot| hot.port != index) {
            self.schedule.hot.push(Hot { port: index, poller: port.plugin.poller(), has_moved: false });
        }
    }

    pub(super) fn cool(&mut self, index: usize) {
        self.schedule.hot.retain(|hot| hot.port != index);
    }

    /// A port has gained or lost a control lane.
    pub fn count_lane(&mut self, index: usize, change: isize) {
        self.all[index].lanes = self.all[index].lanes.wrapping_add_signed(change);
    }

    /// Counts a step, and says whether it is a slow one, which has to ask for its [round](Ports::round).
    ///
    /// A program may pause after any step, so none reports that nothing has `moved` without a look at the coarse clock.
    #[inline(always)]
    pub fn is_slow_step(&mut self, moved: bool) -> bool {
        let (countdown, is_slow) = self.schedule.countdown.overflowing_sub(1);
        self.schedule.countdown = countdown;
        is_slow || (!moved && clock::coarse() >= self.schedule.next_full)
    }

    /// Makes the next step a slow one.
    pub fn hurry(&mut self) {
        self.schedule.steps -= std::mem::take(&mut self.schedule.countdown);
    }

    /// The same, with a full poll, as it must be after sleeping.
    pub fn hurry_full_poll(&mut self) {
        self.schedule.next_full = 0;
        self.hurry();
    }

    pub fn round(&mut self) -> Round {
        let (schedule, now) = (&mut self.schedule, clock::now());
        // A program that polls rarely has every port polled each time.
        let is_rare = now - std::mem::replace(&mut schedule.last_reading, now) >= schedule.steps * TURN;
        schedule.steps = if is_rare { 1 } else { STEPS_PER_READING.min(2 * schedule.steps) };
        schedule.countdown = schedule.steps - 1;
        if is_rare || now >= schedule.next_full {
            return Round::Full;
        }
        if now < schedule.next_turn || self.all.is_empty() {
            return Round::Nothing;
        }
        (schedule.next_turn, schedule.last_port) = (now + TURN, (schedule.last_port + 1) % self.all.len());
        let port = schedule.last_port;
        // A system call holds up every peer that waits for a busy worker, so only a lane that is not polled is worth one.
        let is_cold_lane = self.all[port].lanes > 0 && schedule.hot.iter().all(|hot| hot.port != port);
        if self.note_traffic() && !is_cold_lane { Round::Nothing } else { Round::One(port) }
    }

    /// Says whether any hot port has reported something since the last call.
    fn note_traffic(&mut self) -> bool {
        let mut is_busy = false;
        for hot in self.schedule.hot.iter_mut().filter(|hot| hot.has_moved) {
            (self.all[hot.port].is_used, hot.has_moved, is_busy) = (true, false, true);
        }
        is_busy
    }

    /// Follows a full poll, and lets quiet ports cool.
    pub fn reschedule(&mut self, now: Time) {
        self.note_traffic();
        let schedule = &mut self.schedule;
        // The poll itself is no sign of a program that polls rarely.
        (schedule.next_full, schedule.next_turn, schedule.last_reading) = (now + FULL_POLL, now + TURN, now);
        // The cheapest ports with lanes slow no other down, so they are always hot.
        let cheapest = self.all.iter().filter(|port| port.lanes > 0).map(|port| port.poll_ns).min().unwrap_or(0);
        schedule.hot.clear();
        for (index, port) in self.all.iter_mut().enumerate() {
            if std::mem::take(&mut port.is_used) || port.pending > 0 {
                port.last_used = now;
            }
            let is_cheap = port.lanes > 0 && port.poll_ns <= cheapest.saturating_mul(4);
            if !port.is_broken && (is_cheap || now - port.last_used < COOLING) {
                schedule.hot.push(Hot { port: index, poller: port.plugin.poller(), has_moved: false });
            }
        }
    }
}
