//! Telling the operator of connections that did not greet, which no request on this side would report.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

/// The least time between two lines of one port.
const PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Strangers {
    last_told: Option<Instant>,
    /// How many have come since.
    untold: u64,
}

impl Strangers {
    /// Counts one, and answers with the line to log if one is due.
    pub fn note(&mut self, now: Instant, what: Arguments) -> Option<String> {
        if self.last_told.is_some_and(|told| now - told < PAUSE) {
            self.untold += 1;
            return None;
        }
        self.last_told = Some(now);
        Some(match std::mem::take(&mut self.untold) {
            0 => what.to_string(),
            untold => format!("{what} ({untold} more since the last such line)"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_line_in_each_pause_counts_those_between() {
        let (mut strangers, start) = (Strangers::default(), Instant::now());
        let lines = (0..5).filter_map(|at| strangers.note(start + PAUSE * at / 3, format_args!("{at}")));
        assert_eq!(Vec::from_iter(lines), ["0", "3 (2 more since the last such line)"]);
    }
}
