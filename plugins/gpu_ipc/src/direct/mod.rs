//! Puts and gets on a peer's granted memory, of which its owner knows nothing.
//!
//! A grant's note says how to map the memory. For plain memory it holds the IPC handle. Other handles are descriptors,
//! or too many for a note, so it holds the address of the owner's exporter, a thread that hands them out. The initiator
//! maps all of a region at its first access, into one range, so that a piece costs a bounds check and an addition.

mod accesses;
mod attachments;
mod exporter;
mod fetch;
mod owner;
mod queue;

pub use accesses::Accesses;
pub use attachments::Attachments;
use laneway_gpu::Opaque;
use laneway_local::NOTE;
use laneway_local::link::Address;
use laneway_plugin_api::{Code, Result};
pub use owner::Owner;

use crate::links::PROTOCOL;
use crate::remote::Identity;

const VERSION: u64 = PROTOCOL.version as u64;
const HANDLE: u8 = 1;
const EXPORTER: u8 = 2;

/// What a grant tells its peers.
struct Note {
    /// The allocation or the chunks that hold the region.
    memory: Identity,
    /// Their GPU's id.
    gpu: u32,
    source: Source,
}

/// Where the handles come from.
enum Source {
    Handle(Opaque),
    /// The address has the grant's own secret.
    Exporter(Address),
}

impl Note {
    fn encode(&self) -> [u64; NOTE] {
        let (kind, [a, b, c, d, e, f, g, h]) = match self.source {
            Source::Handle(bytes) => (HANDLE, std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]))),
            Source::Exporter(address) => {
                let [a, b, c, d] = address.to_words();
                (EXPORTER, [a, b, c, d, 0, 0, 0, 0])
            }
        };
        let Identity { owner, id, base, length } = self.memory;
        [u64::from(self.gpu) << 32 | VERSION << 8 | u64::from(kind), owner, id, base, length, a, b, c, d, e, f, g, h]
    }

    fn decode([head, owner, id, base, length, rest @ ..]: [u64; NOTE]) -> Result<Note> {
        let source = match (u64::from(head as u32 >> 8), head as u8, rest) {
            (VERSION, HANDLE, _) => Source::Handle(std::array::from_fn(|at| rest[at / 8].to_le_bytes()[at % 8])),
            (VERSION, EXPORTER, [a, b, c, d, ..]) => Source::Exporter(Address::from_words(&PROTOCOL, [a, b, c, d])),
            (version, ..) => {
                let text = format!("the key has version {version} of GPU IPC and this side {VERSION}; run one release");
                return Err(Code::Invalid.because(text));
            }
        };
        Ok(Note { memory: Identity { owner, id, base, length }, gpu: (head >> 32) as u32, source })
    }
}
