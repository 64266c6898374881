//! What the two ends of a piece share: refusals, registrations, and the copy to or from staging memory.

use std::sync::Arc;

use laneway_plugin_api::{self as plugin, Capability, Class, Code, Key, Operation, Piece, Registration, Span};
use slotmap::Key as _;
use smallvec::SmallVec;

use crate::engine::LinkKey;
use crate::engine::ports::{Called, Ports, Purpose};
use crate::memory::{Block, Data, Registered};
use crate::planner::{End, Stage};
use crate::wire::{Locator, Scope};

/// A hop's no.
pub(super) struct Refusal {
    /// It is the staging copy's, and not the lane's.
    pub staging: bool,
    pub scope: Scope,
    pub reason: String,
    /// The plugin has ended the link itself.
    pub link_is_down: bool,
    /// One side took the piece back, which says nothing against the hop.
    pub is_recall: bool,
}

impl Refusal {
    pub fn of_buffer(staging: bool, reason: impl ToString) -> Refusal {
        Refusal { staging, scope: Scope::Buffer, reason: reason.to_string(), link_is_down: false, is_recall: false }
    }

    /// Staging memory that cannot be shared now will hardly be later, and each try costs a copy.
    pub fn of_sharing(cause: crate::Error) -> Refusal {
        Refusal { scope: Scope::Classes, ..Refusal::of_buffer(false, cause) }
    }

    pub fn by_lane(cause: plugin::Error) -> Refusal {
        let scope = match cause.code() {
            Code::LinkDown | Code::Failed => Scope::Lane,
            Code::RefusedClasses | Code::Unsupported => Scope::Classes,
            _ => Scope::Buffer,
        };
        Refusal {
            scope,
            link_is_down: cause.code() == Code::LinkDown,
            is_recall: cause.code() == Code::Recalled,
            ..Refusal::of_buffer(false, cause)
        }
    }

    /// A copy or a registration involves no link, so it cannot rule one out.
    pub fn by_memory(staging: bool, cause: plugin::Error) -> Refusal {
        let scope = if matches!(cause.code(), Code::RefusedClasses | Code::Unsupported) {
            Scope::Classes
        } else {
            Scope::Buffer
        };
        Refusal { scope, ..Refusal::of_buffer(staging, cause) }
    }
}

/// The memory at this end of a piece's lane, checked against the lane's limits.
pub(super) struct Exposure {
    pub spans: crate::memory::Spans,
    registered: Option<Arc<Registered>>,
}

impl Exposure {
    /// `classes` are the hop's source and destination, of which the spans are at `end`.
    ///
    /// # Safety
    /// The spans must outlive the result.
    pub unsafe fn new(
        ports: &Ports,
        port: usize,
        operation: Operation,
        classes: (Class, Class),
        end: End,
        spans: crate::memory::Spans,
    ) -> Result<Exposure, Refusal> {
        let port = &ports[port];
        let is_addressed = operation != Operation::OFFER;
        let fits =
            port.model.fitting(operation, classes.0, classes.1, &spans).filter(|_| !is_addressed || spans.len() == 1);
        let capability = fits
            .ok_or_else(|| Refusal::of_buffer(false, "this buffer's size, alignment or shape is outside its limits"))?;
        if capability.flags & Capability::REGISTERED == 0 || !is_addressed {
            return Ok(Exposure { spans, registered: None });
        }
        let (class, access) =
            if end == End::Sender { (classes.0, Registration::READ) } else { (classes.1, Registration::WRITE) };
        // SAFETY: the caller keeps the spans valid as long as the registration is held.
        let registered = unsafe { port.register(spans[0], class, access) };
        Ok(Exposure { spans, registered: Some(registered.map_err(|cause| Refusal::by_memory(false, cause))?) })
    }

    /// How the peer's put or get finds this memory.
    pub fn locator(&self) -> Locator {
        let key = self.registered.as_ref().map(|it| it.made.key.as_bytes().into()).unwrap_or_default();
        Locator { key, address: self.spans[0].address.expose_provenance() as u64 }
    }

    /// A put from this memory, at the sender, or a get into it.
    pub fn piece(&self, end: End, remote: &Locator) -> Piece {
        let local = self.spans[0].address.expose_provenance() as u64;
        let (source, destination) = if end == End::Sender { (local, remote.address) } else { (remote.address, local) };
        let registration = self.registered.as_ref().map_or(0, |it| it.made.handle);
        Piece { source, destination, length: self.spans[0].length as u64, registration }
    }
}

pub(super) fn plugin_key(bytes: &[u8]) -> Result<Key, Refusal> {
    Key::new(bytes).ok_or_else(|| Refusal::of_buffer(false, "the peer's key is too long"))
}

/// A piece's staging memory, and how far the copy between that and the user's buffer has come.
pub(super) struct Staged {
    pub block: Block,
    stage: Stage,
    copied: usize,
}

impl Staged {
    pub fn new(block: Block, stage: Stage) -> Staged {
        Staged { block, stage, copied: 0 }
    }

    /// The block's first `length` bytes as a buffer. The CPU may touch it only if the stage is host memory.
    pub fn data(&self, length: usize) -> Data {
        // SAFETY: the block is at least as long as its piece, which holds it while the description is used.
        unsafe { Data::host(self.block.span().address, length) }
    }

    /// Goes on copying a range of `user`, of `class`, out at the sender or in at the receiver. Done means all of it.
    pub fn copy(
        &mut self,
        ports: &mut Ports,
        purpose: Purpose,
        end: End,
        (user, class): (Data, Class),
        offset: usize,
        length: usize,
    ) -> Result<Called, Refusal> {
        let port = usize::from(self.stage.device);
        let (from, to) = if end == End::Sender { (class, self.stage.class) } else { (self.stage.class, class) };
        while self.copied < length {
            let model = &ports[port].model;
            let longest_list =
                model.serving(Operation::COPY, from, to).map(|it| it.max_list as usize).max().unwrap_or(1);
            let spans = user.first_spans(offset + self.copied, length - self.copied, longest_list);
            let mut staged = self.block.span().address.wrapping_add(self.copied);
            let mirror = spans.iter().map(|span| {
                let address = staged;
                staged = staged.wrapping_add(span.length);
                Span { address, length: span.length }
            });
            let mirror: SmallVec<[Span; 2]> = mirror.collect();
            if [&spans, &mirror].iter().any(|spans| model.fitting(Operation::COPY, from, to, spans).is_none()) {
                return Err(Refusal::of_buffer(true, "this buffer's size or alignment is outside its limits"));
            }
            let pieces = spans.iter().zip(&mirror).map(|(user, staged)| {
                let [source, destination] = if end == End::Sender { [user, staged] } else { [staged, user] }
                    .map(|it| it.address.expose_provenance() as u64);
                Piece { source, destination, length: user.length as u64, registration: 0 }
            });
            let pieces: SmallVec<[Piece; 2]> = pieces.collect();
            // SAFETY: the piece holds its block, and its transfer the user's buffer, until the call ends.
            let copy = |plugin: &mut plugin::host::Port, token| unsafe { plugin.copy(&pieces, &from, &to, token) };
            let called =
                ports.call(port, LinkKey::null(), purpose, copy).map_err(|cause| Refusal::by_memory(true, cause))?;
            if called != Called::Busy {
                self.copied += spans.iter().map(|span| span.length).sum::<usize>();
            }
            if called != Called::Done {
                return Ok(called);
            }
        }
        Ok(Called::Done)
    }
}
