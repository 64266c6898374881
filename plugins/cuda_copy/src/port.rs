//! One worker's copies and reductions, and its waits for the caller's own work.

use laneway_cuda::{CUDA, Event, check_reduction, nap};
use laneway_plugin_api::{Armed, Class, Code, Events, MemoryEngine, Piece, Port, Posted, Reduction, Result, Token};

use crate::domain::Engine;
use crate::queue::{Batch, Direction, Queue};

const MAX_PENDING: usize = 1024;

pub struct CopyPort {
    engine: Engine,
    /// Opened on first use, so that a worker that sends only host memory touches no GPU.
    queues: Vec<Queue>,
    waits: Vec<Batch>,
    pending: usize,
}

impl CopyPort {
    pub fn new(engine: Engine) -> CopyPort {
        CopyPort { engine, queues: Vec::new(), waits: Vec::new(), pending: 0 }
    }

    /// Lets `push` add one operation to a queue, if there is room.
    fn post(&mut self, gpu: u32, direction: Direction, push: impl FnOnce(&mut Queue)) -> Result<Posted> {
        if self.pending == MAX_PENDING {
            return Ok(Posted::Busy);
        }
        let at = self.queues.iter().position(|queue| queue.serves(gpu, direction)).unwrap_or(self.queues.len());
        if at == self.queues.len() {
            self.queues.push(Queue::new(self.engine.driver.gpu(gpu)?, direction)?);
        }
        push(&mut self.queues[at]);
        self.pending += 1;
        Ok(Posted::Pending)
    }
}

impl Port for CopyPort {
    fn poll(&mut self, events: &mut Events<'_>, _: bool) {
        if self.pending > 0 {
            let room = events.room();
            self.queues.iter_mut().for_each(|queue| queue.poll(events));
            self.waits.retain_mut(|wait| !wait.report(events));
            self.pending -= room - events.room();
        }
    }

    fn arm(&mut self) -> Armed {
        self.queues.iter_mut().for_each(Queue::start_gathered);
        let awaited = || self.queues.iter().filter_map(Queue::oldest).chain(&self.waits);
        if awaited().any(Batch::has_ended) {
            return Armed::Busy;
        }
        Armed::Asleep(awaited().map(|batch| nap(batch.started)).min())
    }
}

impl MemoryEngine for CopyPort {
    unsafe fn copy(&mut self, pieces: &[Piece], source: &Class, destination: &Class, token: Token) -> Result<Posted> {
        let is_pinned = |host: &Class| host.flags & Class::PINNED != 0;
        let (gpu, direction, may_gather) = match [source, destination].map(|class| class.kind == CUDA.kind) {
            [true, true] => (destination.device, Direction::Within, source.device == destination.device),
            [false, true] if source.is_host() => (destination.device, Direction::ToDevice, is_pinned(source)),
            [true, false] if destination.is_host() => (source.device, Direction::ToHost, is_pinned(destination)),
            _ => {
                let text = format!("cuda_copy does not copy from {source} to {destination}");
                return Err(Code::RefusedClasses.because(text));
            }
        };
        // SAFETY: the caller vouches for the memory and its classes.
        self.post(gpu, direction, |queue| unsafe { queue.push(pieces, may_gather, token) })
    }

    unsafe fn reduce(&mut self, work: &[Reduction], class: &Class, token: Token) -> Result<Posted> {
        if class.kind != CUDA.kind {
            return Err(Code::RefusedClasses.because(format!("cuda_copy does not reduce memory of the class {class}")));
        }
        work.iter().try_for_each(check_reduction)?;
        // SAFETY: the work has been checked, and the caller vouches for its memory and class.
        self.post(class.device, Direction::Within, |queue| unsafe { queue.reduce(work, token) })
    }

    unsafe fn wait_for(&mut self, object: u64, is_event: bool, token: Token) -> Result<Posted> {
        // Waits last as long as the caller likes, so they leave room for the copies that its work may depend on.
        if self.pending == MAX_PENDING || self.waits.len() == MAX_PENDING / 2 {
            return Ok(Posted::Busy);
        }
        let gpu = self.engine.any_gpu()?;
        // SAFETY: the caller vouches for the object.
        let end = unsafe { if is_event { Event::after_event(gpu, object) } else { Event::after_stream(gpu, object) } }?;
        self.waits.push(Batch::new(Ok(end), vec![token]));
        self.pending += 1;
        Ok(Posted::Pending)
    }
}
