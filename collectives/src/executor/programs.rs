//! Schedules that are ready to run, and remembering the last few.

use std::rc::Rc;

use super::arithmetic::{self, Kernel};
use crate::call::Call;
use crate::schedule::{Policy, Schedule};

/// How many a group remembers.
const REMEMBERED: usize = 32;

pub(super) struct Program {
    pub schedule: Schedule,
    /// The tag of its messages, less what tells runs and senders apart.
    pub tag: u64,
    pub combine: Kernel,
}

pub(super) struct Programs {
    id: u64,
    pub policy: Policy,
    /// The most recently used first.
    recent: Vec<Rc<Program>>,
}

impl Programs {
    pub fn new(id: u64, policy: Policy) -> Programs {
        Programs { id, policy, recent: Vec::new() }
    }

    pub fn forget(&mut self) {
        self.recent.clear();
    }

    /// A call's program, or what is wrong with the call.
    #[inline(always)]
    pub fn get(&mut self, call: Call) -> Result<Rc<Program>, String> {
        match self.recent.first() {
            Some(last) if last.schedule.call == call => Ok(last.clone()),
            _ => self.put_first(call),
        }
    }

    #[inline(never)]
    fn put_first(&mut self, call: Call) -> Result<Rc<Program>, String> {
        if let Some(at) = self.recent.iter().position(|program| program.schedule.call == call) {
            self.recent[..=at].rotate_right(1);
        } else {
            let (reduce, element) = (call.reduce(), call.element);
            let combine =
                arithmetic::kernel(reduce, element).ok_or_else(|| format!("{reduce:?} is only for integers"))?;
            let schedule = Schedule::new(call, &self.policy)?;
            let tag = crate::hash(self.id, schedule.title.bytes());
            self.recent.truncate(REMEMBERED - 1);
            self.recent.insert(0, Rc::new(Program { schedule, tag, combine }));
        }
        Ok(self.recent[0].clone())
    }
}
