//! Memory that a lane reads or writes by itself: checking it against the lane's limits, and registering it.

use std::ops::Range;
use std::sync::Arc;

use laneway_plugin_api::{Capability, Class, Key, Operation, Piece, Registration, Span};

use super::hops::Hops;
use super::offer::Slice;
use super::refusal::Refusal;
use crate::memory::{Registered, Use};
use crate::planner::End;
use crate::transport::Port;
use crate::wire::Locator;

fn misfit() -> Refusal {
    Refusal::of_buffer(false, "this buffer's size, alignment or shape is outside its limits")
}

#[inline]
pub(super) fn fitting<'p>(
    port: &'p Port,
    operation: Operation,
    (from, to): (Class, Class),
    spans: &[Span],
) -> Result<&'p Capability, Refusal> {
    port.model.fitting(operation, from, to, spans).ok_or_else(misfit)
}

#[inline]
pub(super) fn plugin_key(bytes: &[u8]) -> Result<Key, Refusal> {
    Key::new(bytes).ok_or_else(|| Refusal::of_buffer(false, "the peer's key is too long"))
}

/// The registrations of all of a transfer's memory. It holds them, so that each is made once whatever the cache drops.
pub(super) type Held = Vec<Arc<Registered>>;

/// The memory at one end of a put or a get.
pub(super) struct Exposure {
    span: Span,
    end: End,
    registered: Option<Arc<Registered>>,
}

impl Exposure {
    /// `transfer` is the range of the same buffer that all pieces cover, unless this one is staged.
    ///
    /// # Safety
    /// The memory must outlive the result, and the transfer's what it holds.
    pub unsafe fn new(
        (port, hops, end): (&Port, &Hops, End),
        (data, offset, length): Slice,
        transfer: Option<(Range<usize>, &mut Held)>,
    ) -> Result<Exposure, Refusal> {
        let [span] = data.first_spans(offset, length, 2)[..] else { return Err(misfit()) };
        let (from, to) = hops.on_lane();
        let needs_registration =
            fitting(port, hops.operation, (from, to), &[span])?.flags & Capability::REGISTERED != 0;
        let (class, access) = match (end, hops.operation) {
            (End::Sender, _) => (from, Registration::READ),
            (End::Receiver, Operation::GET) => (to, port.model.right_to_get_into()),
            (End::Receiver, _) => (to, Registration::WRITE),
        };
        if !needs_registration {
            return Ok(Exposure { span, end, registered: None });
        }
        let (whole, held) = transfer
            .filter(|_| data.run().is_some())
            .and_then(|(range, held)| Some((*data.first_spans(range.start, range.len(), 1).first()?, held)))
            .unzip();
        let known = held.iter().flat_map(|held| held.iter()).find(|it| it.serves(port.plugin.domain(), access));
        let is_shown = (end == End::Sender) == (hops.operation == Operation::GET);
        if let Some(known) = known.filter(|_| port.may_keep(class, is_shown, access == Registration::WRITE)) {
            return Ok(Exposure { span, end, registered: Some(known.clone()) });
        }
        let what = Use { span, whole: whole.unwrap_or(span), class, access, is_shown };
        // SAFETY: the caller keeps the memory valid as long as the registration is held.
        let registered = unsafe { port.register(what) }.map_err(|cause| Refusal::by_memory(false, cause))?;
        if let Some(held) = held.filter(|_| length < what.whole.length && registered.covers(what.whole)) {
            held.push(registered.clone());
        }
        Ok(Exposure { span, end, registered: Some(registered) })
    }

    /// How the peer's put or get finds this memory.
    pub fn locator(&self) -> Locator {
        let key = self.registered.as_ref().map(|it| it.made.key.as_bytes().into()).unwrap_or_default();
        Locator { key, address: self.span.address.expose_provenance() as u64 }
    }

    /// A put from this memory, at the sender, or a get into it.
    pub fn piece(&self, remote: &Locator) -> Piece {
        let (local, remote) = (self.span.address.expose_provenance() as u64, remote.address);
        let (source, destination) = if self.end == End::Sender { (local, remote) } else { (remote, local) };
        let registration = self.registered.as_ref().map_or(0, |it| it.made.handle);
        Piece { source, destination, length: self.span.length as u64, registration }
    }
}
