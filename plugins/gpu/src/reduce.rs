//! Reductions on a stream.

use std::collections::VecDeque;
use std::time::Instant;

use laneway_plugin_api::{Code, Combination, Reduction, Result};

use crate::kernel::{Kernel, THREADS_PER_BLOCK};
use crate::stream::Stream;
use crate::{Event, Gpu, find_or_make};

/// Enough to fill any GPU. The threads loop over what is beyond.
const MAX_BLOCKS: u64 = 1 << 13;

/// The kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Work {
    combination: Combination,
    /// How many arrays there are: the inputs, and then the outputs.
    used: u64,
    arrays: [u64; Combination::MAX_OPERANDS as usize],
}

impl Work {
    /// Fails unless the kernel can run it. A misaligned address would kill the context, and the caller's work too.
    pub fn new(combination: Combination, addresses: &[u64]) -> Result<Work> {
        let Combination { operation, element, width, inputs, .. } = combination;
        if !matches!(
            (operation, element, width),
            (1..=10, 1 | 2, 1 | 2 | 4 | 8) | (1..=4, 3, 2 | 4 | 8) | (1..=4, 4, 2)
        ) {
            let text = format!("no kernel has operation {operation} for elements of type {element} and {width} bytes");
            return Err(Code::Unsupported.because(text));
        }
        if !addresses.iter().all(|address| address.is_multiple_of(width.into())) {
            let text = format!("a GPU reduces elements of {width} bytes only at multiples of that");
            return Err(Code::Invalid.because(text));
        }
        let mut work = Work { combination, used: addresses.len() as u64, arrays: Default::default() };
        match work.arrays.get_mut(..addresses.len()) {
            Some(arrays) if (1..work.used).contains(&inputs) => arrays.copy_from_slice(addresses),
            _ => return Err(Code::Invalid.because("a reduction has no input, no output, or too many")),
        }
        Ok(work)
    }

    /// The same for two inputs and one output.
    pub fn of(&Reduction { operation, element, width, left, right, destination, count }: &Reduction) -> Result<Work> {
        Work::new(Combination { operation, element, width, count, inputs: 2 }, &[left, right, destination])
    }
}

/// Reduces on any of one vendor's GPUs. Dropping it waits for its kernels.
///
/// Each job has a `T`, which comes back as the job ends. Those of one GPU end in order.
#[derive(Debug)]
pub struct Reducers<T>(Vec<Reducer<T>>);

impl<T> Default for Reducers<T> {
    fn default() -> Reducers<T> {
        Reducers(Vec::new())
    }
}

impl<T> Reducers<T> {
    /// Adds a job, whose reductions run one after the other.
    ///
    /// # Safety
    /// The GPU reaches their memory, which stays valid until the job ends.
    pub unsafe fn push(&mut self, gpu: &'static Gpu, work: Vec<Work>, job: T) -> Result<()> {
        let at = find_or_make(&mut self.0, |it| it.stream.gpu.ordinal() == gpu.ordinal(), || Reducer::new(gpu))?;
        self.0[at].waiting.push_back((work, job, Instant::now()));
        self.0[at].start();
        Ok(())
    }

    /// Whether a job has ended.
    pub fn has_ended(&self) -> bool {
        self.0.iter().any(|reducer| reducer.outcome().is_some())
    }

    /// Starts what can be started, and takes a job that has ended.
    pub fn take_ended(&mut self) -> Option<(T, Result<()>)> {
        self.0.iter_mut().find_map(Reducer::take_ended)
    }

    /// When each GPU's oldest job was posted.
    pub fn busy_since(&self) -> impl Iterator<Item = Instant> {
        self.0.iter().filter_map(|it| it.running.front().map(|job| job.2).or(it.waiting.front().map(|job| job.2)))
    }
}

/// One GPU's jobs, on a stream of their own so that no copy waits for them.
#[derive(Debug)]
struct Reducer<T> {
    stream: Stream,
    kernel: Option<Kernel>,
    /// Those that wait for the kernel to be loaded. Each has the time of its posting.
    waiting: VecDeque<(Vec<Work>, T, Instant)>,
    running: VecDeque<(Result<Event>, T, Instant)>,
}

impl<T> Reducer<T> {
    fn new(gpu: &'static Gpu) -> Result<Reducer<T>> {
        Ok(Reducer { stream: Stream::new(gpu)?, kernel: None, waiting: VecDeque::new(), running: VecDeque::new() })
    }

    fn start(&mut self) {
        while let Some((work, job, since)) = self.waiting.pop_front() {
            let Some(end) = self.launch(&work).transpose() else { return self.waiting.push_front((work, job, since)) };
            self.running.push_back((end, job, since));
        }
    }

    /// Returns the event of their end, or `None` if the kernel cannot be loaded yet. After an error, none is under way.
    fn launch(&mut self, work: &[Work]) -> Result<Option<Event>> {
        let (gpu, stream) = (self.stream.gpu, &self.stream);
        gpu.enter(|| {
            self.kernel = if self.kernel.is_some() { self.kernel } else { gpu.reduce_kernel()? };
            let Some(kernel) = self.kernel else { return Ok(None) };
            let started = work.iter().filter(|it| it.combination.count > 0).try_for_each(|work| {
                let blocks = work.combination.count.div_ceil(THREADS_PER_BLOCK.into()).min(MAX_BLOCKS);
                // SAFETY: it is the kernel's parameter, and `push` was promised its memory.
                unsafe { kernel.launch((blocks as u32, 1), stream, work) }
            });
            started.and_then(|()| stream.record()).map(Some).inspect_err(|_| stream.wait())
        })
    }

    /// How the oldest job has ended, if it has.
    fn outcome(&self) -> Option<Result<()>> {
        let has_happened = self.running.front()?.0.as_ref().map_err(Clone::clone).and_then(Event::has_happened);
        has_happened.map(|has_happened| has_happened.then_some(())).transpose()
    }

    fn take_ended(&mut self) -> Option<(T, Result<()>)> {
        self.start();
        let outcome = self.outcome()?;
        Some((self.running.pop_front()?.1, outcome))
    }
}

impl<T> Drop for Reducer<T> {
    fn drop(&mut self) {
        self.stream.wait();
    }
}
