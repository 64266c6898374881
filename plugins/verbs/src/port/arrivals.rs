//! What arrives: frames, bundles of frames, and notices.

use std::collections::VecDeque;

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{Code, Events, Head, LinkId, Result};

use super::link::{Links, State};
use super::{GRANT, HEAD, RECEIVE_BATCH, WINDOW};
use crate::pool::Pool;
use crate::sys::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, ibv_sge};
use crate::wire::{Bundled, Notice};
use crate::{DataPath, Name, Receive, Received};

pub(super) struct Arrivals {
    /// Those that are free are the ones that the adapter does not have.
    pub buffers: Pool,
    /// A bundle, which may have more frames than a poll has events, and what was taken from the adapter behind it.
    backlog: VecDeque<Received>,
    /// How many bytes of that bundle have been reported.
    unpacked: usize,
    /// How many buffers the driver may have dropped with no completion.
    pub at_risk: usize,
}

impl Arrivals {
    pub fn new(buffers: Pool) -> Arrivals {
        Arrivals { buffers, backlog: VecDeque::new(), unpacked: 0, at_risk: 0 }
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Reports a completion, given room for one event, or adds it to the backlog.
    #[inline(always)]
    pub fn take<P: DataPath>(&mut self, received: Received, links: &mut Links<P::Queue>, events: &mut Events<'_>) {
        if P::BUNDLES && (received.to.is_of_bundle() || self.has_backlog()) {
            self.backlog.push_back(received);
        } else {
            self.report(received, links, events);
        }
    }

    #[inline(always)]
    fn report<Q>(&mut self, received: Received, links: &mut Links<Q>, events: &mut Events<'_>) {
        let Received { buffer, status, to, length } = received;
        self.buffers.free.push(buffer);
        if status != IBV_WC_SUCCESS {
            return on_failure(links, status);
        }
        // SAFETY: the adapter has finished with the buffer.
        let bytes = unsafe { self.buffers.bytes(buffer) };
        let (Some(link), Some(bytes)) = (links.named(to), bytes.get(..length as usize)) else { return };
        match bytes.split_first_chunk::<HEAD>() {
            None => on_notice(links, to.link(), bytes, events),
            Some((head, data)) if link.reports_frames => {
                // SAFETY: any 16 bytes are a head, and the buffer is not posted again before the next poll.
                unsafe { events.frame(to.link(), head.as_ptr().cast::<Head>().read_unaligned(), Bytes::new(data), 0) };
                owe_credit(links, to);
            }
            Some(_) => {}
        }
    }

    /// Reports the backlog until it is empty or the events are full, so no link's end can overtake its frames.
    #[inline(never)]
    pub fn work_off<Q>(&mut self, links: &mut Links<Q>, events: &mut Events<'_>) {
        while events.room() > 0
            && let Some(&first) = self.backlog.front()
        {
            if first.status != IBV_WC_SUCCESS || !first.to.is_of_bundle() {
                self.report(first, links, events);
            } else if self.unpack(first, links, events) {
                self.buffers.free.push(first.buffer);
                self.unpacked = 0;
            } else {
                return;
            }
            self.backlog.pop_front();
        }
    }

    /// Reports as many of a bundle's frames as fit, and says whether that has finished it.
    fn unpack<Q>(&mut self, bundle: Received, links: &mut Links<Q>, events: &mut Events<'_>) -> bool {
        let to = bundle.to.of_link();
        if !links.named(to).is_some_and(|link| link.reports_frames) {
            return true;
        }
        // SAFETY: the adapter has finished with the buffer.
        let bytes = unsafe { self.buffers.bytes(bundle.buffer) };
        let mut rest = bytes.get(self.unpacked..bundle.length as usize).unwrap_or_default();
        while !rest.is_empty() {
            if events.room() == 0 {
                self.unpacked = bundle.length as usize - rest.len();
                return false;
            }
            let Some(Bundled { head, data }) = Bundled::read(&mut rest) else {
                links.get(to.link()).into_iter().for_each(|link| link.reports_frames = false);
                links.stop(to.link(), Code::Invalid.because("the peer has sent a frame that is cut short"));
                return true;
            };
            // SAFETY: the buffer is not posted again before the next poll.
            unsafe { events.frame(to.link(), head, Bytes::new(data), 0) };
        }
        owe_credit(links, to);
        true
    }

    /// Gives the adapter the free buffers, none of which may still be lent as a frame.
    pub fn refill(&mut self, path: &mut impl DataPath) -> Result<()> {
        let mut batch = [Receive { buffer: 0, local: ibv_sge::default() }; RECEIVE_BATCH];
        let posted = self.buffers.free.chunks(RECEIVE_BATCH).try_for_each(|buffers| {
            for (receive, &buffer) in batch.iter_mut().zip(buffers) {
                *receive = Receive { buffer, local: self.buffers.entry(buffer) };
            }
            // SAFETY: the pool outlives the queues, and leaves a buffer alone until its completion.
            unsafe { path.post_receives(&batch[..buffers.len()]) }
        });
        self.buffers.free.clear();
        posted.map_err(|cause| Code::Failed.while_doing("post receive buffers", cause))
    }
}

#[inline(always)]
fn owe_credit<Q>(links: &mut Links<Q>, name: Name) {
    let Some(link) = links.get(name.link()) else { return };
    link.owed = link.owed.wrapping_add(1);
    if link.owed == GRANT {
        links.schedule(name.link());
    }
}

/// A failed receive does not say whose it was, but that link's next request will fail.
#[cold]
fn on_failure<Q>(links: &mut Links<Q>, status: u32) {
    if status != IBV_WC_WR_FLUSH_ERR {
        links.probe_idle();
    }
}

#[inline(never)]
fn on_notice<Q>(links: &mut Links<Q>, id: LinkId, bytes: &[u8], events: &mut Events<'_>) {
    let Some(link) = links.get(id) else { return };
    match Notice::parse(bytes) {
        Some(Notice::Credit(frames)) if frames <= WINDOW - link.credits - link.allowance => {
            link.credits += frames;
            if link.state == State::Answering {
                (link.state, link.reports_frames) = (State::Open, true);
                events.link_up(id);
            }
        }
        Some(Notice::Goodbye) => links.stop(id, Code::LinkDown.because("the peer has closed the link")),
        _ => links.stop(id, Code::Invalid.because("the peer has sent a notice that makes no sense")),
    }
}
