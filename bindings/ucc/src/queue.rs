//! The collectives of one group, from posting to their end. They end in order.

use std::collections::VecDeque;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};

use laneway_collectives::{Collective, Group, RawBuffers};

use crate::abi::*;
use crate::devices::Devices;
use crate::log;
use crate::request::{Ended, Posted};

/// A group is tuned after this many collectives, so that a communicator which is hardly used takes no shared memory.
const TUNED_AFTER: u64 = 8;
/// Well below what a group allows. Further ones wait their turn.
const MOST_RUNNING: usize = 256;

/// What the ranks do before a collective. It ends with whether they all have device memory now, and have had of late.
type Prelude = Pin<Box<dyn Future<Output = [bool; 2]>>>;

pub struct Queue {
    /// These two borrow the group.
    prelude: Option<Prelude>,
    running: VecDeque<(Posted, Collective<'static, RawBuffers>)>,
    waiting: VecDeque<Posted>,
    started: u64,
    devices: Devices,
    group: NonNull<Group<'static>>,
    /// Its team has been destroyed.
    pub is_retired: bool,
}

impl Queue {
    pub fn new(group: Group<'static>) -> Queue {
        let (prelude, running, waiting, started, devices, is_retired) = Default::default();
        Queue { prelude, running, waiting, started, devices, group: Box::leak(Box::new(group)).into(), is_retired }
    }

    fn group(&self) -> &'static Group<'static> {
        // SAFETY: the group is freed only after all that this queue has made of it.
        unsafe { self.group.as_ref() }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// If nothing is before it, it looks at the request this often, and returns it if it has ended.
    #[inline]
    pub fn post(&mut self, mut request: Posted, looks: usize) -> Option<Ended> {
        if !self.is_idle() || self.needs_prelude(&request) {
            self.waiting.push_back(request);
            self.start_waiting();
            return None;
        }
        let collective = self.start(&mut request, false);
        if (0..looks).any(|_| collective.progress()) {
            return Some(self.end(request, collective));
        }
        self.running.push_back((request, collective));
        None
    }

    #[inline]
    fn needs_prelude(&self, request: &Posted) -> bool {
        self.started == TUNED_AFTER || self.devices.must_ask(self.started, request.call())
    }

    #[inline]
    fn start(&mut self, request: &mut Posted, stays_on_device: bool) -> Collective<'static, RawBuffers> {
        self.devices.note(request.is_on_device());
        self.started += 1;
        request.start(self.group(), stays_on_device)
    }

    #[inline]
    fn start_waiting(&mut self) {
        while self.running.len() < MOST_RUNNING
            && let Some(next) = self.waiting.front()
        {
            let stays = if self.needs_prelude(next) { self.agree(next.is_on_device()) } else { Some(false) };
            let Some((stays, mut request)) = stays.and_then(|stays| Some((stays, self.waiting.pop_front()?))) else {
                return;
            };
            let collective = self.start(&mut request, stays);
            self.running.push_back((request, collective));
        }
    }

    /// Goes on with the next collective's prelude, and once that is over says whether its buffers stay on their devices.
    #[inline(never)]
    fn agree(&mut self, is_on_device: bool) -> Option<bool> {
        let (group, is_tuning, own) = (self.group(), self.started == TUNED_AFTER, self.devices.answer(is_on_device));
        let prelude = self.prelude.get_or_insert_with(|| {
            // A failure shows in the collective that follows.
            Box::pin(async move {
                let _ = is_tuning && group.tune().await.is_ok();
                Devices::ask(group, own).await
            })
        });
        let Poll::Ready([now, lately]) = prelude.as_mut().poll(&mut Context::from_waker(Waker::noop())) else {
            return None;
        };
        self.prelude = None;
        self.devices.hear(now, lately);
        Some(now)
    }

    /// Makes progress, and returns the oldest request if that has ended.
    #[inline]
    pub fn advance(&mut self) -> Option<Ended> {
        self.start_waiting();
        self.running.front().filter(|(_, collective)| collective.progress())?;
        let (request, collective) = self.running.pop_front()?;
        Some(self.end(request, collective))
    }

    #[inline]
    fn end(&self, request: Posted, collective: Collective<'static, RawBuffers>) -> Ended {
        // The group has logged its own failure.
        let outcome = collective.wait().map(|_| request.unstage(self.group().worker()));
        let status = match outcome {
            Ok(Ok(())) => UCC_OK,
            Ok(Err(cause)) => (log::fault(&cause), UCC_ERR_NO_MESSAGE).1,
            Err(_) => UCC_ERR_NO_MESSAGE,
        };
        request.end(status)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !self.running.is_empty() {
            // They use their requests' memory, so they must be over before those can go.
            self.group().abort("its context was destroyed with collectives under way");
            self.running.drain(..).for_each(|(_, collective)| drop(collective.wait()));
        }
        self.prelude = None;
        // SAFETY: the group came from a box, and nothing borrows it any more.
        drop(unsafe { Box::from_raw(self.group.as_ptr()) });
    }
}
