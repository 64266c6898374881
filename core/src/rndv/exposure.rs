//! Memory that a lane reads or writes by itself: checking it against the lane's limits, and registering it.

use std::sync::Arc;

use laneway_plugin_api::{Capability, Class, Key, Operation, Piece, Registration, Span};

use super::hops::Hops;
use super::offer::Slice;
use super::refusal::Refusal;
use crate::memory::Registered;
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

/// The memory at one end of a put or a get.
pub(super) struct Exposure {
    span: Span,
    end: End,
    registered: Option<Arc<Registered>>,
}

impl Exposure {
    /// # Safety
    /// The memory must outlive the result.
    pub unsafe fn new(port: &Port, hops: &Hops, end: End, (data, offset, length): Slice) -> Result<Exposure, Refusal> {
        let [span] = data.first_spans(offset, length, 2)[..] else { return Err(misfit()) };
        let (from, to) = hops.on_lane();
        let needs_registration =
            fitting(port, hops.operation, (from, to), &[span])?.flags & Capability::REGISTERED != 0;
        let (class, access) = match (end, hops.operation) {
            (End::Sender, _) => (from, Registration::READ),
            (End::Receiver, Operation::GET) => (to, port.model.right_to_get_into()),
            (End::Receiver, _) => (to, Registration::WRITE),
        };
        // SAFETY: the caller keeps the memory valid as long as the registration is held.
        let registered = needs_registration.then(|| unsafe { port.register(span, class, access) }).transpose();
        Ok(Exposure { span, end, registered: registered.map_err(|cause| Refusal::by_memory(false, cause))? })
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
