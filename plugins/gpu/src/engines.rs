//! Copying by a GPU's copy engines, which work while its kernels cannot start.

use laneway_plugin_api::{Piece, Result, Span};

use crate::stream::Stream;
use crate::{Gpu, Path};

const BOUNCE_BUFFER: u64 = 2 << 20;

/// A stream that never holds a kernel. Dropping it waits for its copies.
#[derive(Debug)]
pub(crate) struct Engines {
    pub stream: Stream,
    bounce_buffer: Option<Span>,
}

impl Engines {
    pub fn new(gpu: &'static Gpu) -> Result<Engines> {
        Ok(Engines { stream: Stream::new(gpu)?, bounce_buffer: None })
    }

    /// Starts copies.
    ///
    /// # Safety
    /// The memory stays valid until they end, and the GPU's context is current.
    pub unsafe fn copy(&mut self, pieces: &[Piece], path: Path) -> Result<()> {
        // The driver copies within a GPU by a kernel of its own, so those copies go by way of the host, where that
        // helps.
        let driver = self.stream.gpu.driver();
        if path == Path::WithinGpu
            && driver.profile().works_when_full
            && self.bounce_buffer.is_none()
            && !pieces.is_empty()
        {
            self.bounce_buffer = self.stream.gpu.allocate_pinned(BOUNCE_BUFFER as usize).ok();
        }
        let bounce = self.bounce_buffer.filter(|_| path == Path::WithinGpu).map(|it| it.address.addr() as u64);
        // SAFETY: the caller vouches for the pieces, and the stream's order keeps the bounce buffer to one at a time.
        let copy = |destination, source, length| unsafe {
            driver.vendor().copy(Piece { source, destination, length, registration: 0 }, self.stream.raw())
        };
        pieces.iter().try_for_each(|piece| match bounce {
            None => copy(piece.destination, piece.source, piece.length),
            Some(bounce) => (0..piece.length).step_by(BOUNCE_BUFFER as usize).try_for_each(|at| {
                let length = (piece.length - at).min(BOUNCE_BUFFER);
                copy(bounce, piece.source + at, length).and_then(|()| copy(piece.destination + at, bounce, length))
            }),
        })
    }
}

impl Drop for Engines {
    fn drop(&mut self) {
        self.stream.wait();
        // SAFETY: the memory came from this GPU, and the stream's work has ended.
        self.bounce_buffer.inspect(|&memory| unsafe { self.stream.gpu.free_pinned(memory) });
    }
}
