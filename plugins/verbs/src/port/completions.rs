//! Reading the two completion queues, and what follows from a request's end.

use std::ffi::CStr;

use laneway_plugin_api::{Code, Error, Events, LinkId, Result, Token};

use super::link::Links;
use super::stock::{Stock, Then};
use super::{Port, RECEIVE_BATCH};
use crate::sys::*;
use crate::{DataPath, Queues, Sent};

/// How far each completion queue has been read. Finding one empty counts as reading a whole queue's worth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    sent: u64,
    received: u64,
}

impl Tally {
    const WHOLE_QUEUE: u64 = (Queues::SEND_DEPTH + Queues::RECEIVE_DEPTH) as u64;

    /// Whether every completion that was waiting at the time of `earlier` has been taken.
    pub fn has_passed(self, earlier: Tally) -> bool {
        self.sent.wrapping_sub(earlier.sent).min(self.received.wrapping_sub(earlier.received)) >= Tally::WHOLE_QUEUE
    }

    #[inline(always)]
    fn count(tally: &mut u64, taken: usize, most: usize) {
        *tally = tally.wrapping_add(if taken < most { Tally::WHOLE_QUEUE } else { taken as u64 });
    }
}

impl<P: DataPath> Port<P> {
    /// A poll that finds frames hands them over without delay, and the next starts with the send completions.
    #[inline(always)]
    pub(super) fn take_completions(&mut self, events: &mut Events<'_>) {
        if self.sends_go_first {
            self.sends_go_first = false;
            self.take_sent(events);
            self.take_received(events);
        } else if self.take_received(events) {
            self.sends_go_first = true;
        } else {
            self.take_sent(events);
        }
    }

    /// Each completion makes at most one event.
    #[inline(always)]
    fn take_sent(&mut self, events: &mut Events<'_>) {
        let (most, mut taken) = (events.room(), 0);
        self.path.poll_sent(most, |sent| {
            taken += 1;
            if let Some((token, outcome)) = on_sent(&mut self.links, &mut self.stock, sent) {
                events.completion(token, outcome);
            }
        });
        Tally::count(&mut self.tally.sent, taken, most);
    }

    /// Says whether anything had arrived.
    #[inline(always)]
    fn take_received(&mut self, events: &mut Events<'_>) -> bool {
        let had_backlog = self.work_off_backlog(events);
        let (most, mut taken) = (events.room().min(RECEIVE_BATCH), 0);
        self.path.poll_received(most, |received| {
            taken += 1;
            self.arrivals.take::<P>(received, &mut self.links, events);
        });
        Tally::count(&mut self.tally.received, taken, most);
        self.work_off_backlog(events);
        had_backlog || taken > 0
    }

    /// Says whether there was any.
    #[inline(always)]
    fn work_off_backlog(&mut self, events: &mut Events<'_>) -> bool {
        let has_backlog = P::BUNDLES && self.arrivals.has_backlog();
        if has_backlog {
            self.arrivals.work_off(&mut self.links, events);
        }
        has_backlog
    }
}

/// Retires a request, and returns the operation that this ends, if any.
#[inline]
pub(super) fn on_sent<Q>(links: &mut Links<Q>, stock: &mut Stock, sent: Sent) -> Option<(Token, Result<u64>)> {
    let (id, link) = (sent.name.link(), links.named(sent.name).filter(|link| !link.is_broken)?);
    if sent.status != IBV_WC_SUCCESS {
        return on_failed_request(links, id, sent.status);
    }
    match stock.retire(link)? {
        (Then::Nothing | Then::AwaitProof(_), _) => None,
        (Then::Complete(token), value) => Some((token, Ok(value))),
        (then, value) => follow_up(links, id, then, value).map(|(token, value)| (token, Ok(value))),
    }
}

#[inline(never)]
fn follow_up<Q>(links: &mut Links<Q>, id: LinkId, then: Then, value: u64) -> Option<(Token, u64)> {
    let link = links.get(id)?;
    match then {
        Then::CheckPresence(flush) if value.to_ne_bytes()[..2] == link.to.generation().to_le_bytes() => {
            return flush.map(|token| (token, 0));
        }
        Then::CheckPresence(_) => {
            link.is_broken = true;
            links.stop(id, Code::LinkDown.because("the peer has ended the link"));
        }
        Then::Land(_) => {
            link.landings.arrive();
            links.schedule(id);
        }
        Then::CheckSwap => match link.swap.take_if(|swap| swap.is_settled_by(value)) {
            Some(swap) => return Some((swap.token, swap.part_of(value))),
            None => links.schedule(id),
        },
        _ => links.stop(id, Code::LinkDown.because("the link was closed")),
    }
    None
}

/// Any failure ends its link. An access that the peer's adapter denied is told so first.
#[cold]
fn on_failed_request<Q>(links: &mut Links<Q>, id: LinkId, status: u32) -> Option<(Token, Result<u64>)> {
    let link = links.get(id)?;
    link.is_broken = true;
    let token = match link.awaited.front().map(|awaited| awaited.then) {
        Some(Then::Complete(token) | Then::AwaitProof(token) | Then::Land(token)) => Some(token),
        Some(Then::CheckSwap) => link.swap.as_ref().map(|swap| swap.token),
        _ => None,
    };
    let why = explain(status);
    let denial = token.filter(|_| status == IBV_WC_REM_ACCESS_ERR);
    let denial = denial.map(|token| (token, Err(Code::Denied.because(why.text().to_owned()))));
    links.stop(id, why);
    denial
}

fn explain(status: u32) -> Error {
    Code::LinkDown.because(match status {
        IBV_WC_RETRY_EXC_ERR => "the peer does not answer: it has exited, or the way to it is cut".into(),
        IBV_WC_REM_ACCESS_ERR => "the peer's adapter denied an access: its memory is no longer registered".into(),
        IBV_WC_WR_FLUSH_ERR => "the adapter has stopped the link's queue, after a bad request from the peer".into(),
        _ => {
            // SAFETY: the library has a static text for any number.
            let text = Library::get().map(|library| unsafe { CStr::from_ptr((library.ibv_wc_status_str)(status)) });
            format!("a request failed with status {status}: {}", text.unwrap_or_default().to_string_lossy())
        }
    })
}
