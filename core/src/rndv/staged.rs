//! A piece's staging memory, and the copy between that and the user's buffer.

use laneway_plugin_api::{self as plugin, Operation, Piece, Span};
use slotmap::Key as _;
use smallvec::SmallVec;

use super::offer::Slice;
use super::refusal::Refusal;
use crate::key::LinkKey;
use crate::memory::{Block, Data, Spans};
use crate::planner::{End, Hop};
use crate::transport::{Called, Ports, Purpose};

pub(super) struct Staged {
    pub block: Block,
    /// How much of the piece the calls so far cover.
    copied: usize,
}

impl Staged {
    pub fn new(block: Block) -> Staged {
        Staged { block, copied: 0 }
    }

    /// The block's first `length` bytes as a buffer. The CPU may touch it only if the stage is host memory.
    pub fn data(&self, length: usize) -> Data {
        // SAFETY: the block is at least as long as its piece, which holds it while the description is used.
        unsafe { Data::host(self.block.span().address, length) }
    }

    /// Goes on with a hop that copies part of the user's buffer out or in. Done means all of it.
    pub fn copy(
        &mut self,
        ports: &mut Ports,
        purpose: Purpose,
        hop: Option<Hop>,
        (user, offset, length): Slice,
    ) -> Result<Called, Refusal> {
        let Some(Hop::Copy { end, device, from, to }) = hop else { return Ok(Called::Done) };
        let port = usize::from(device);
        while self.copied < length {
            let model = &ports[port].model;
            let longest_list = model.serving(Operation::COPY, from, to).map(|it| it.max_list as usize).max();
            let spans = user.first_spans(offset + self.copied, length - self.copied, longest_list.unwrap_or(1));
            let mut copied = self.copied;
            let mirror = |span: &Span| {
                let address = self.block.span().address.wrapping_add(copied);
                copied += span.length;
                Span { address, ..*span }
            };
            let staged: Spans = spans.iter().map(mirror).collect();
            if [&spans, &staged].iter().any(|spans| model.fitting(Operation::COPY, from, to, spans).is_none()) {
                return Err(Refusal::of_buffer(true, "this buffer's size or alignment is outside its limits"));
            }
            let (sources, destinations) = if end == End::Sender { (&spans, &staged) } else { (&staged, &spans) };
            let pieces: SmallVec<[Piece; 2]> = sources.iter().zip(destinations).map(piece).collect();
            // SAFETY: the piece holds its block, and its transfer the user's buffer, until the call ends.
            let copy = |plugin: &mut plugin::host::Port, token| unsafe { plugin.copy(&pieces, &from, &to, token) };
            match ports.call(port, LinkKey::null(), purpose, copy).map_err(|cause| Refusal::by_memory(true, cause))? {
                Called::Busy => return Ok(Called::Busy),
                Called::Done => self.copied = copied,
                pending => {
                    self.copied = copied;
                    return Ok(pending);
                }
            }
        }
        Ok(Called::Done)
    }
}

fn piece((from, to): (&Span, &Span)) -> Piece {
    let [source, destination] = [from, to].map(|span| span.address.expose_provenance() as u64);
    Piece { source, destination, length: from.length as u64, registration: 0 }
}
