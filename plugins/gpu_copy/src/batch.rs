//! Operations that end together.

use std::collections::VecDeque;
use std::time::Instant;

use laneway_gpu::Event;
use laneway_plugin_api::{Events, Result, Token};

pub struct Batch {
    /// The event to wait for, if it has not ended yet.
    end: Result<Option<Event>>,
    tokens: Vec<Token>,
    pub started: Instant,
}

impl Batch {
    pub fn new(end: Result<Event>, tokens: Vec<Token>) -> Batch {
        Batch { end: end.map(Some), tokens, started: Instant::now() }
    }

    pub fn ended(outcome: Result<()>, tokens: Vec<Token>) -> Batch {
        Batch { end: outcome.map(|()| None), tokens, started: Instant::now() }
    }

    fn outcome(&self) -> Option<Result<u64>> {
        let has_happened = |end: &Option<Event>| end.as_ref().map_or(Ok(true), Event::has_happened);
        match self.end.as_ref().map_err(Clone::clone).and_then(has_happened) {
            Ok(has_happened) => has_happened.then_some(Ok(0)),
            Err(error) => Some(Err(error)),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome().is_some()
    }

    /// Reports its operations if it has ended, and says whether all have been reported.
    pub fn report(&mut self, events: &mut Events<'_>) -> bool {
        if let Some(outcome) = self.outcome() {
            let fitting = self.tokens.len().min(events.room());
            self.tokens.drain(..fitting).for_each(|token| events.completion(token, outcome.clone()));
        }
        self.tokens.is_empty()
    }

    /// Reports batches up to the first that has not ended.
    pub fn report_in_order(batches: &mut VecDeque<Batch>, events: &mut Events<'_>) {
        while batches.front_mut().is_some_and(|batch| batch.report(events)) {
            batches.pop_front();
        }
    }
}
