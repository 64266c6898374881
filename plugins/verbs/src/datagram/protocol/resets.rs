//! Tells peers of links that have ended here.
//!
//! Nothing answers a reset, so each goes several times. A peer that misses all of them finds out by its keepalive.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::DataPath;
use super::wire::{HEADER, Header};

const REPEATS: u8 = 4;
const INTERVAL: Duration = Duration::from_millis(20);
const MOST: usize = 1024;

struct Reset<R> {
    route: R,
    header: [u8; HEADER],
    due: Instant,
    repeats: u8,
}

/// In the order in which they are due.
pub(super) struct Resets<R>(VecDeque<Reset<R>>);

impl<R> Resets<R> {
    pub fn new() -> Resets<R> {
        Resets(VecDeque::new())
    }

    pub fn add(&mut self, path: &mut impl DataPath<Route = R>, route: R, header: Header, now: Instant) {
        if self.0.len() == MOST {
            self.0.pop_front();
        }
        self.send(path, Reset { route, header: header.to_bytes(), due: now, repeats: REPEATS + 1 }, now);
    }

    fn send(&mut self, path: &mut impl DataPath<Route = R>, mut reset: Reset<R>, now: Instant) {
        reset.repeats -= u8::from(path.send(&reset.route, &reset.header, &[]));
        if reset.repeats > 0 {
            self.0.push_back(Reset { due: now + INTERVAL, ..reset });
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.front().map(|reset| reset.due)
    }

    pub fn keep_time(&mut self, path: &mut impl DataPath<Route = R>, now: Instant) {
        while self.deadline().is_some_and(|due| due <= now) {
            self.0.pop_front().into_iter().for_each(|reset| self.send(path, reset, now));
        }
    }
}
