//! One worker's copies and reductions, and its waits for the caller's own work.

use laneway_gpu::{Event, Path, Reducers, Work, find_or_make, nap};
use laneway_plugin_api::{Armed, Class, Code, Events, MemoryEngine, Piece, Port, Posted, Reduction, Result, Token};

use crate::batch::Batch;
use crate::domain::Gpus;
use crate::queue::{Direction, Queue};

const MAX_PENDING: usize = 1024;

pub struct CopyPort {
    gpus: Gpus,
    /// Opened on first use, so that a worker that sends only host memory creates no context.
    queues: Vec<Queue>,
    reducers: Reducers<Token>,
    waits: Vec<Batch>,
    pending: usize,
}

impl CopyPort {
    pub fn new(gpus: Gpus) -> CopyPort {
        CopyPort { gpus, queues: Vec::new(), reducers: Reducers::default(), waits: Vec::new(), pending: 0 }
    }

    /// Lets `push` add one operation, if there is room.
    fn post(&mut self, push: impl FnOnce(&mut CopyPort) -> Result<()>) -> Result<Posted> {
        if self.pending == MAX_PENDING {
            return Ok(Posted::Busy);
        }
        self.gpus.driver.vendor().await_plain_copies();
        push(self)?;
        self.pending += 1;
        Ok(Posted::Pending)
    }

    fn queue(&mut self, gpu: u32, direction: Direction) -> Result<&mut Queue> {
        let make = || Queue::new(self.gpus.driver.gpu(gpu)?, direction);
        find_or_make(&mut self.queues, |queue| queue.serves(gpu, direction), make).map(|at| &mut self.queues[at])
    }
}

impl Port for CopyPort {
    fn poll(&mut self, events: &mut Events<'_>, _: bool) {
        if self.pending > 0 {
            let room = events.room();
            self.queues.iter_mut().for_each(|queue| queue.poll(events));
            while events.room() > 0
                && let Some((token, outcome)) = self.reducers.take_ended()
            {
                events.completion(token, outcome.map(|()| 0));
            }
            self.waits.retain_mut(|wait| !wait.report(events));
            self.pending -= room - events.room();
        }
    }

    fn arm(&mut self) -> Armed {
        self.queues.iter_mut().for_each(Queue::advance);
        let queues = || self.queues.iter();
        let awaited = || queues().flat_map(Queue::oldest).chain(&self.waits);
        if awaited().any(Batch::has_ended) || self.reducers.has_ended() {
            return Armed::Busy;
        }
        let others = queues().filter_map(Queue::launched).chain(self.reducers.busy_since());
        Armed::Asleep(awaited().map(|batch| batch.started).chain(others).map(nap).min())
    }
}

impl MemoryEngine for CopyPort {
    unsafe fn copy(&mut self, pieces: &[Piece], source: &Class, destination: &Class, token: Token) -> Result<Posted> {
        let driver = self.gpus.driver;
        let through = |host: &Class| if host.flags & Class::PINNED != 0 { Path::Mapped } else { Path::Unmapped };
        let (gpu, direction, path) = match [source, destination].map(|class| class.kind == driver.memory().kind) {
            [true, true] if source.device == destination.device => {
                (source.device, Direction::BetweenDevices, Path::WithinGpu)
            }
            // The source's GPU copies, since writes cross PCIe far faster than reads.
            [true, true] => {
                (source.device, Direction::BetweenDevices, driver.path_to_peers(driver.gpu(source.device)?, pieces))
            }
            [false, true] if source.is_host() => (destination.device, Direction::ToDevice, through(source)),
            [true, false] if destination.is_host() => (source.device, Direction::ToHost, through(destination)),
            _ => {
                let text = format!("{driver:?}_copy does not copy from {source} to {destination}");
                return Err(Code::RefusedClasses.because(text));
            }
        };
        // SAFETY: the caller vouches for the memory and its classes.
        self.post(|port| port.queue(gpu, direction).map(|queue| unsafe { queue.push(pieces, path, token) }))
    }

    unsafe fn reduce(&mut self, work: &[Reduction], class: &Class, token: Token) -> Result<Posted> {
        let driver = self.gpus.driver;
        if class.kind != driver.memory().kind {
            let text = format!("{driver:?}_copy does not reduce memory of the class {class}");
            return Err(Code::RefusedClasses.because(text));
        }
        let work = work.iter().map(Work::of).collect::<Result<_>>()?;
        // SAFETY: the caller vouches for its memory and class.
        self.post(|port| unsafe { port.reducers.push(driver.gpu(class.device)?, work, token) })
    }

    unsafe fn wait_for(&mut self, object: u64, is_event: bool, token: Token) -> Result<Posted> {
        // Waits last as long as the caller likes, so they leave room for the copies that its work may depend on.
        if self.pending == MAX_PENDING || self.waits.len() == MAX_PENDING / 2 {
            return Ok(Posted::Busy);
        }
        let gpu = self.gpus.any_gpu()?;
        // SAFETY: the caller vouches for the object.
        let end = unsafe { if is_event { Event::after_event(gpu, object) } else { Event::after_stream(gpu, object) } }?;
        self.waits.push(Batch::new(Ok(end), vec![token]));
        self.pending += 1;
        Ok(Posted::Pending)
    }
}
