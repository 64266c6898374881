//! Reductions on a stream.

use laneway_plugin_api::{Code, Reduction, Result};

use crate::kernel::{Kernel, THREADS_PER_BLOCK};
use crate::stream::Stream;
use crate::{Event, Gpu};

/// Enough to fill any GPU. The threads loop over what is beyond.
const MAX_BLOCKS: u64 = 1 << 13;

/// Fails unless the kernel can run a reduction. A misaligned address would kill the context, and the caller's work too.
pub fn check_reduction(work: &Reduction) -> Result<()> {
    let &Reduction { operation, element, width, left, right, destination, .. } = work;
    if !matches!((operation, element, width), (1..=4, 1 | 2, 1 | 2 | 4 | 8) | (1..=4, 3, 2 | 4 | 8) | (1..=4, 4, 2)) {
        let text = format!("no kernel has operation {operation} for elements of type {element} and {width} bytes");
        return Err(Code::Unsupported.because(text));
    }
    if !(left | right | destination).is_multiple_of(width.into()) {
        return Err(Code::Invalid.because(format!("a GPU reduces elements of {width} bytes only at multiples of that")));
    }
    Ok(())
}

/// Reduces on a stream of its own, so that no copy waits for its kernels. Dropping it waits for them.
#[derive(Debug)]
pub struct Reducer {
    stream: Stream,
    kernel: Option<Kernel>,
}

impl Reducer {
    /// Opens a stream on `gpu`.
    pub fn new(gpu: &'static Gpu) -> Result<Reducer> {
        Ok(Reducer { stream: Stream::new(gpu)?, kernel: None })
    }

    /// Starts reductions, one after the other, and returns the event of their end, or `None` if the kernel cannot be
    /// loaded yet. After an error, none is under way.
    ///
    /// # Safety
    /// Each has passed [`check_reduction`]. Their memory is this GPU's, and stays valid until they end.
    pub unsafe fn reduce(&mut self, work: &[Reduction]) -> Result<Option<Event>> {
        let (gpu, stream) = (self.stream.gpu, &self.stream);
        gpu.enter(|| {
            self.kernel = if self.kernel.is_some() { self.kernel } else { gpu.reduce_kernel()? };
            let Some(kernel) = self.kernel else { return Ok(None) };
            let started = work.iter().filter(|it| it.count > 0).try_for_each(|reduction| {
                let blocks = reduction.count.div_ceil(THREADS_PER_BLOCK.into()).min(MAX_BLOCKS);
                // SAFETY: a reduction is the kernel's parameter, and the caller vouches for its memory.
                unsafe { kernel.launch((blocks as u32, 1), stream, reduction) }
            });
            started.and_then(|()| stream.record()).map(Some).inspect_err(|_| stream.wait())
        })
    }
}

impl Drop for Reducer {
    fn drop(&mut self) {
        self.stream.wait();
    }
}
