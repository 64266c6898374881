//! One worker's copies, and its waits for the caller's own work.

use laneway_cuda::{CUDA, Event, nap};
use laneway_plugin_api::{Armed, Class, Code, Events, MemoryEngine, Piece, Port, Posted, Result, Token};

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

    fn queue(&mut self, gpu: u32, direction: Direction) -> Result<&mut Queue> {
        let at = self.queues.iter().position(|queue| queue.serves(gpu, direction)).unwrap_or(self.queues.len());
        if at == self.queues.len() {
            self.queues.push(Queue::new(self.engine.driver.gpu(gpu)?, direction)?);
        }
        Ok(&mut self.queues[at])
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
        let (host, device, direction) = if source.is_host() {
            (source, destination, Direction::ToDevice)
        } else {
            (destination, source, Direction::ToHost)
        };
        if !host.is_host() || device.kind != CUDA.kind {
            return Err(Code::RefusedClasses.because(format!("cuda_copy does not copy from {source} to {destination}")));
        }
        if self.pending == MAX_PENDING {
            return Ok(Posted::Busy);
        }
        let queue = self.queue(device.device, direction)?;
        // SAFETY: the caller vouches for the memory and its classes.
        unsafe { queue.push(pieces, host.flags & Class::PINNED != 0, token) };
        self.pending += 1;
        Ok(Posted::Pending)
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
