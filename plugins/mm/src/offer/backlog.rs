//! Transfers that wait their turn, so that a poll costs the same however many a link has.
//!
//! They start in order. The peer may fetch or end any of them, so after each of its changes they are swept, a few in each poll.

use std::collections::VecDeque;

use super::slot::Role;
use super::{Tables, Transfer};

/// How many of each role every poll looks at, and how many of the others one poll sweeps.
const AT_ONCE: usize = 64;

#[derive(Default)]
pub(super) struct Backlog {
    /// For each role, oldest first. The boxes make taking one out of the middle cheap.
    waiting: [VecDeque<Box<Transfer>>; 2],
    /// For each role, how many have started and not ended.
    started: [usize; 2],
    /// Where the sweep is, among those of both roles, and how many it has yet to see.
    cursor: usize,
    unswept: usize,
}

impl Backlog {
    pub fn iter(&self) -> impl Iterator<Item = &Transfer> {
        self.waiting.iter().flatten().map(|transfer| &**transfer)
    }

    fn len(&self) -> usize {
        self.waiting[0].len() + self.waiting[1].len()
    }

    /// Starts a new transfer, or keeps it.
    pub fn add(&mut self, transfer: Transfer, pending: &mut Vec<Transfer>) {
        let role = transfer.role as usize;
        if self.started[role] < AT_ONCE && self.waiting[role].is_empty() {
            self.start(transfer, pending);
        } else {
            self.waiting[role].push_back(Box::new(transfer));
            // It may lie in the sweep's way.
            self.unswept += usize::from(self.unswept > 0);
        }
    }

    fn start(&mut self, transfer: Transfer, pending: &mut Vec<Transfer>) {
        self.started[transfer.role as usize] += 1;
        pending.push(transfer);
    }

    /// One that had started has ended.
    pub fn end(&mut self, role: Role) {
        self.started[role as usize] -= 1;
    }

    /// Any of them may have changed.
    pub fn sweep_again(&mut self) {
        self.unswept = self.len();
    }

    /// Starts those whose turn has come or that the sweep finds changed. Says whether the next poll has work from this.
    pub fn advance(&mut self, tables: &Tables, can_push: bool, pending: &mut Vec<Transfer>) -> bool {
        let before = pending.len();
        for role in 0..2 {
            while self.started[role] < AT_ONCE
                && let Some(transfer) = self.waiting[role].pop_front()
            {
                // Those behind it move up, and the sweep must skip none of them.
                self.cursor -= usize::from(self.cursor > role * self.waiting[0].len());
                self.start(*transfer, pending);
            }
        }
        self.unswept = self.unswept.min(self.len());
        for _ in 0..self.unswept.min(AT_ONCE) {
            (self.cursor, self.unswept) = (self.cursor % self.len(), self.unswept - 1);
            let (role, at) = self.cursor.checked_sub(self.waiting[0].len()).map_or((0, self.cursor), |at| (1, at));
            let transfer = &self.waiting[role][at];
            let state = tables.of(transfer).state();
            let needs_help =
                can_push && transfer.role == Role::Push && state.next(transfer.serial, Role::Push).is_some();
            if state.outcome(transfer.serial).is_none() && !(needs_help && self.started[role] < 2 * AT_ONCE) {
                self.cursor += 1;
                // Its receiver may never poll.
                self.unswept = if needs_help { self.len() } else { self.unswept };
            } else if let Some(transfer) = self.waiting[role].remove(at) {
                self.start(*transfer, pending);
            }
        }
        self.unswept > 0 || pending.len() > before
    }
}
