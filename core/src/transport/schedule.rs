//! Which ports a step of progress polls, and how often it reads the clock.

use laneway_plugin_api::host::{self, Poller};

use super::Ports;
use crate::clock::{self, MICROSECOND, MILLISECOND, Time};

/// The least time between two full polls, in which every port is polled thoroughly and timers fire.
const FULL_POLL: Time = MILLISECOND;
/// Between those, one port in turn gets a thorough poll about this often.
const TURN: Time = 50 * MICROSECOND;
/// A port that has been quiet this long is no longer polled every time.
const COOLING: Time = 10 * MILLISECOND;
/// The most steps between two readings of the clock, and so until a program that has begun to poll rarely is noticed.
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
    /// It has reported something since the last full poll.
    pub has_moved: bool,
}

#[derive(Default)]
pub(super) struct Schedule {
    hot: Vec<Hot>,
    /// Steps before the next slow one.
    countdown: u64,
    /// Steps from the last measurement to the next slow one, and to the next turn.
    steps: u64,
    next_turn: u64,
    /// Steps between two turns.
    stride: u64,
    last_port: usize,
    measured: Time,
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
    #[inline(always)]
    pub fn is_slow_step(&mut self) -> bool {
        let (countdown, is_slow) = self.schedule.countdown.overflowing_sub(1);
        self.schedule.countdown = countdown;
        is_slow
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

    #[inline]
    pub fn round(&mut self) -> Round {
        let schedule = &mut self.schedule;
        let has_turn = schedule.steps >= schedule.next_turn;
        schedule.count_down();
        // A program that polls rarely has every port polled each time.
        if clock::coarse() >= schedule.next_full || (has_turn && (schedule.stride <= 1 || self.all.is_empty())) {
            return Round::Full;
        }
        if !has_turn {
            return Round::Nothing;
        }
        (schedule.next_turn, schedule.last_port) =
            (schedule.next_turn + schedule.stride, (schedule.last_port + 1) % self.all.len());
        Round::One(schedule.last_port)
    }

    /// Follows a full poll: learns how fast the program polls, and lets quiet ports cool.
    pub fn reschedule(&mut self, now: Time) {
        let schedule = &mut self.schedule;
        schedule.next_full = now + FULL_POLL;
        if let elapsed @ FULL_POLL.. = now - schedule.measured {
            let steps = schedule.steps - schedule.countdown;
            let stride = if schedule.measured == 0 { STEPS_PER_READING } else { steps.saturating_mul(TURN) / elapsed };
            (schedule.stride, schedule.next_turn, schedule.steps, schedule.measured) = (stride, stride, 0, now);
            schedule.count_down();
        }
        // The cheapest ports with lanes slow no other down, so they are always hot.
        let cheapest = self.all.iter().filter(|port| port.lanes > 0).map(|port| port.poll_ns).min().unwrap_or(0);
        schedule.hot.drain(..).for_each(|hot| self.all[hot.port].is_used |= hot.has_moved);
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

impl Schedule {
    #[inline]
    fn count_down(&mut self) {
        let steps = self.stride.clamp(1, STEPS_PER_READING);
        (self.countdown, self.steps) = (steps - 1, self.steps + steps);
    }
}
