//! When a send is worth holding back, to share a system call with those that follow.

/// The most sends between two polls that are not a long burst. Ping-pong and halo exchanges stay within it.
const FEW: u32 = 8;

/// A link's sends since the last poll.
#[derive(Default)]
pub struct Burst {
    poll: u64,
    sends: u32,
    last_was_long: bool,
}

impl Burst {
    /// Counts a send made after the poll numbered `poll`, and says whether more are likely to follow it.
    #[inline]
    pub fn continues(&mut self, poll: u64) -> bool {
        if self.poll != poll {
            *self = Burst { poll, sends: 0, last_was_long: self.sends > FEW };
        }
        self.sends = self.sends.saturating_add(1);
        self.last_was_long || self.sends > FEW
    }
}
