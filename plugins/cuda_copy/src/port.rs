//! One worker's copies and reductions, and its waits for the caller's own work.

use laneway_cuda::{CUDA, Event, Path, Reducer, Work, nap};
use laneway_plugin_api::{Armed, Class, Code, Events, MemoryEngine, Piece, Port, Posted, Reduction, Result, Token};

use crate::batch::Batch;
use crate::domain::Engine;
use crate::queue::{Direction, Queue};

const MAX_PENDING: usize = 1024;

pub struct CopyPort {
    engine: Engine,
    /// Opened on first use, so that a worker that sends only host memory creates no context.
    queues: Vec<Queue>,
    reducers: Vec<Reducer<Token>>,
    waits: Vec<Batch>,
    pending: usize,
}

impl CopyPort {
    pub fn new(engine: Engine) -> CopyPort {
        CopyPort { engine, queues: Vec::new(), reducers: Vec::new(), waits: Vec::new(), pending: 0 }
    }

    /// Lets `push` add one operation, if there is room.
    fn post(&mut self, push: impl FnOnce(&mut CopyPort) -> Result<()>) -> Result<Posted> {
        if self.pending == MAX_PENDING {
            return Ok(Posted::Busy);
        }
        self.engine.driver.await_plain_copies();
        push(self)?;
        self.pending += 1;
        Ok(Posted::Pending)
    }

    fn queue(&mut self, gpu: u32, direction: Direction) -> Result<&mut Queue> {
        let at = self.queues.iter().position(|queue| queue.serves(gpu, direction)).unwrap_or(self.queues.len());
        if at == self.queues.len() {
            self.queues.push(Queue::new(self.engine.driver.gpu(gpu)?, direction)?);
        }
        Ok(&mut self.queues[at])
    }

    fn reducer(&mut self, gpu: u32) -> Result<&mut Reducer<Token>> {
        let at = self.reducers.iter().position(|it| it.gpu().ordinal() == gpu).unwrap_or(self.reducers.len());
        if at == self.reducers.len() {
            self.reducers.push(Reducer::new(self.engine.driver.gpu(gpu)?)?);
        }
        Ok(&mut self.reducers[at])
    }
}

impl Port for CopyPort {
    fn poll(&mut self, events: &mut Events<'_>, _: bool) {
        if self.pending > 0 {
            let room = events.room();
            self.queues.iter_mut().for_each(|queue| queue.poll(events));
            for reducer in &mut self.reducers {
                while events.room() > 0
                    && let Some((token, outcome)) = reducer.take_ended()
                {
                    events.completion(token, outcome.map(|()| 0));
                }
            }
            self.waits.retain_mut(|wait| !wait.report(events));
            self.pending -= room - events.room();
        }
    }

    fn arm(&mut self) -> Armed {
        self.queues.iter_mut().for_each(Queue::advance);
        let (queues, reducers) = (|| self.queues.iter(), || self.reducers.iter());
        let awaited = || queues().flat_map(Queue::oldest).chain(&self.waits);
        if awaited().any(Batch::has_ended) || reducers().any(|reducer| reducer.outcome().is_some()) {
            return Armed::Busy;
        }
        let others = queues().filter_map(Queue::launched).chain(reducers().filter_map(Reducer::busy_since));
        Armed::Asleep(awaited().map(|batch| batch.started).chain(others).map(nap).min())
    }
}

impl MemoryEngine for CopyPort {
    unsafe fn copy(&mut self, pieces: &[Piece], source: &Class, destination: &Class, token: Token) -> Result<Posted> {
        let through = |host: &Class| if host.flags & Class::PINNED != 0 { Path::Mapped } else { Path::Unmapped };
        let (gpu, direction, path) = match [source, destination].map(|class| class.kind == CUDA.kind) {
            [true, true] if source.device == destination.device => {
                (source.device, Direction::BetweenDevices, Path::WithinGpu)
            }
            // The source's GPU copies, since writes cross PCIe far faster than reads.
            [true, true] => {
                let driver = self.engine.driver;
                (source.device, Direction::BetweenDevices, driver.path_to_peers(driver.gpu(source.device)?, pieces))
            }
            [false, true] if source.is_host() => (destination.device, Direction::ToDevice, through(source)),
            [true, false] if destination.is_host() => (source.device, Direction::ToHost, through(destination)),
            _ => {
                let text = format!("cuda_copy does not copy from {source} to {destination}");
                return Err(Code::RefusedClasses.because(text));
            }
        };
        // SAFETY: the caller vouches for the memory and its classes.
        self.post(|port| port.queue(gpu, direction).map(|queue| unsafe { queue.push(pieces, path, token) }))
    }

    unsafe fn reduce(&mut self, work: &[Reduction], class: &Class, token: Token) -> Result<Posted> {
        if class.kind != CUDA.kind {
            return Err(Code::RefusedClasses.because(format!("cuda_copy does not reduce memory of the class {class}")));
        }
        let work = work.iter().map(Work::of).collect::<Result<_>>()?;
        // SAFETY: the caller vouches for its memory and class.
        self.post(|port| port.reducer(class.device).map(|reducer| unsafe { reducer.push(work, token) }))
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
