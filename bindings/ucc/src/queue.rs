//! The collectives of one group, from posting to their end. They end in order.

use std::collections::VecDeque;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Waker};

use laneway_collectives::{Collective, Group, RawBuffers, Result};

use crate::abi::*;
use crate::log;
use crate::request::{Ended, Posted};

/// A group is tuned after this many collectives, so that a communicator which is hardly used takes no shared memory.
const TUNED_AFTER: u64 = 8;
/// Well below what a group allows. Further ones wait their turn.
const MOST_RUNNING: usize = 256;

pub struct Queue {
    /// These two borrow the group.
    tuning: Option<Pin<Box<dyn Future<Output = Result<()>>>>>,
    running: VecDeque<(Posted, Collective<'static, RawBuffers>)>,
    waiting: VecDeque<Posted>,
    started: u64,
    group: NonNull<Group<'static>>,
    /// Its team has been destroyed.
    pub is_retired: bool,
}

impl Queue {
    pub fn new(group: Group<'static>) -> Queue {
        let (tuning, running, waiting, started, is_retired) = Default::default();
        Queue { tuning, running, waiting, started, group: Box::leak(Box::new(group)).into(), is_retired }
    }

    fn group(&self) -> &'static Group<'static> {
        // SAFETY: the group is freed only after all that this queue has made of it.
        unsafe { self.group.as_ref() }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    #[inline]
    pub fn post(&mut self, request: Posted) {
        self.waiting.push_back(request);
        self.start_waiting();
    }

    #[inline]
    fn start_waiting(&mut self) {
        while self.running.len() < MOST_RUNNING && !self.waiting.is_empty() && self.is_ready() {
            let Some(mut request) = self.waiting.pop_front() else { break };
            let collective = request.start(self.group());
            self.running.push_back((request, collective));
            self.started += 1;
        }
    }

    /// Says whether the next collective may start, and otherwise goes on tuning.
    #[inline]
    fn is_ready(&mut self) -> bool {
        if self.started != TUNED_AFTER {
            return true;
        }
        let group = self.group();
        // A failure shows in the collective that follows.
        let tuning = self.tuning.get_or_insert_with(|| Box::pin(group.tune()));
        tuning.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    /// Makes progress, and returns the oldest request if that has ended.
    #[inline]
    pub fn advance(&mut self) -> Option<Ended> {
        self.start_waiting();
        self.running.front().filter(|(_, collective)| collective.progress())?;
        let (request, collective) = self.running.pop_front()?;
        // The group has logged its own failure.
        let outcome = collective.wait().map(|_| request.unstage(self.group().worker()));
        let status = match outcome {
            Ok(Ok(())) => UCC_OK,
            Ok(Err(cause)) => (log::fault(&cause), UCC_ERR_NO_MESSAGE).1,
            Err(_) => UCC_ERR_NO_MESSAGE,
        };
        Some(request.end(status))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !self.running.is_empty() {
            // They use their requests' memory, so they must be over before those can go.
            self.group().abort("its context was destroyed with collectives under way");
            self.running.drain(..).for_each(|(_, collective)| drop(collective.wait()));
        }
        self.tuning = None;
        // SAFETY: the group came from a box, and nothing borrows it any more.
        drop(unsafe { Box::from_raw(self.group.as_ptr()) });
    }
}
