//! Agreeing whether a collective's buffers stay on their devices.
//!
//! MPI lets each rank choose its kind of memory alone, but a group needs all to have the same. To ask before every collective
//! would double the time of the host's short ones. So the ranks ask only now and then, and otherwise all stage through the
//! host. When to ask follows from the count of collectives and from earlier answers, so all ranks ask together.

use laneway::Reduce;
use laneway_collectives::Group;

use crate::call::Call;

/// The ranks ask before each collective with this many bytes in a block, and before one in so many others.
const LONG: usize = 256 << 10;
const PERIOD: u64 = 256;

#[derive(Default)]
pub struct Devices {
    /// This rank has had device memory since the last answer.
    has_had: bool,
    /// They ask before so many more collectives, since all have had.
    asks_left: u64,
}

impl Devices {
    /// Whether they ask before the collective with this number.
    #[inline]
    pub fn must_ask(&self, number: u64, call: &Call) -> bool {
        call.block >= LONG || self.asks_left > 0 || number % PERIOD == PERIOD - 1
    }

    #[inline]
    pub fn note(&mut self, is_on_device: bool) {
        self.has_had |= is_on_device;
    }

    pub fn answer(&self, is_on_device: bool) -> [bool; 2] {
        [is_on_device, is_on_device || self.has_had]
    }

    /// Returns what holds on all ranks.
    pub async fn ask(group: &Group<'_>, own: [bool; 2]) -> [bool; 2] {
        let all = group.allreduce(Reduce::Minimum, own.map(u8::from).to_vec());
        // Awaiting it at once would have the ranks wake each other by messages.
        std::future::poll_fn(|_| if all.progress() { std::task::Poll::Ready(()) } else { std::task::Poll::Pending })
            .await;
        all.wait().map_or([false; 2], |all| [all[0] == 1, all[1] == 1])
    }

    pub fn hear(&mut self, now: bool, lately: bool) {
        let is_worth_asking = now || (lately && self.asks_left == 0);
        (self.has_had, self.asks_left) =
            (false, if is_worth_asking { PERIOD } else { self.asks_left.saturating_sub(1) });
    }
}
