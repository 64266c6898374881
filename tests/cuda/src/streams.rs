//! Streams and events. Work runs in order on each stream, some time after it was issued.

use std::collections::VecDeque;
use std::sync::Condvar;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use crate::kernels::Reduction;
use crate::state::{Driver, ILLEGAL_ADDRESS, INVALID_HANDLE, NOT_READY, Result, lock, require};

const DELAY: Duration = Duration::from_micros(100);

static ISSUED: Condvar = Condvar::new();

pub enum Work {
    /// A source, a destination and a length.
    Copy([u64; 3]),
    Gather(Vec<[u64; 3]>),
    /// The address of a table of pieces, and how many it has.
    GatherTable(u64, u32),
    Reduce(Reduction),
    Store(u64, u32),
    AwaitValue(u64, u32),
    AwaitMark(Mark),
}

/// A stream that is destroyed still finishes its work, so it is kept.
pub struct Stream {
    context: u64,
    queue: VecDeque<(Instant, Work)>,
    finished: usize,
}

/// A point in a stream: how much work comes before it.
#[derive(Clone, Copy)]
pub struct Mark {
    context: u64,
    after: Option<(u64, usize)>,
}

pub fn run_for_ever() {
    loop {
        drop(ISSUED.wait_while(lock(), |driver| driver.streams.values().all(|stream| stream.queue.is_empty())));
        thread::sleep(DELAY);
        lock().run(Instant::now() - DELAY);
    }
}

impl Driver {
    /// Runs what was issued before `horizon`, and is not waiting.
    fn run(&mut self, horizon: Instant) {
        let busy = self.streams.iter().filter(|(_, stream)| !stream.queue.is_empty());
        for (handle, context) in busy.map(|(&handle, stream)| (handle, stream.context)).collect::<Vec<_>>() {
            while self.streams[&handle].queue.front().is_some_and(|&(issued, _)| issued <= horizon) {
                let mut outcome = self.is_alive(context).and_then(|()| self.admit("run"));
                if matches!(self.streams[&handle].queue[0].1, Work::Reduce(_)) {
                    outcome = outcome.and_then(|()| self.admit("run reduce"));
                }
                match outcome.and_then(|()| self.perform(&self.streams[&handle].queue[0].1, context)) {
                    Err(NOT_READY) => break,
                    outcome => self.contexts.get_mut(&context).unwrap().fault = outcome.err(),
                }
                let stream = self.streams.get_mut(&handle).unwrap();
                stream.queue.pop_front();
                stream.finished += 1;
            }
        }
    }

    fn perform(&self, work: &Work, context: u64) -> Result {
        // SAFETY: the word is in pinned memory, which stays valid while it is registered.
        let word =
            |at| self.range_at(at).map(|_| unsafe { AtomicU32::from_ptr(at as *mut u32) }).ok_or(ILLEGAL_ADDRESS);
        match *work {
            Work::Copy(piece) => self.copy(piece, None),
            Work::Gather(ref pieces) => {
                pieces.iter().try_for_each(|&it| self.copy(it, Some(self.contexts[&context].ordinal)))
            }
            Work::GatherTable(address, count) => self.gather_table(address, count, self.contexts[&context].ordinal),
            Work::Reduce(ref work) => self.reduce(work, self.contexts[&context].ordinal),
            Work::Store(address, value) => word(address).map(|word| word.store(value, SeqCst)),
            Work::AwaitValue(address, value) => require(word(address)?.load(SeqCst) >= value, NOT_READY),
            Work::AwaitMark(mark) => self.has_reached(mark),
        }
    }

    fn has_reached(&self, mark: Mark) -> Result {
        self.is_alive(mark.context)?;
        require(mark.after.is_none_or(|(stream, count)| self.streams[&stream].finished >= count), NOT_READY)
    }

    /// A context's default stream has the context's handle.
    fn stream(&mut self, handle: u64) -> Result<(u64, &mut Stream)> {
        if handle > 2 {
            return self.streams.get_mut(&handle).map(|stream| (handle, stream)).ok_or(INVALID_HANDLE);
        }
        let (context, _) = self.current()?;
        Ok((context, self.streams.entry(context).or_insert(Stream { context, queue: VecDeque::new(), finished: 0 })))
    }

    fn end_of(&mut self, handle: u64) -> Result<Mark> {
        let (handle, stream) = self.stream(handle)?;
        Ok(Mark { context: stream.context, after: Some((handle, stream.finished + stream.queue.len())) })
    }

    pub fn issue(&mut self, stream: u64, work: Work) -> Result {
        let ((context, _), (_, stream)) = (self.current()?, self.stream(stream)?);
        require(stream.context == context, INVALID_HANDLE)?;
        stream.queue.push_back((Instant::now(), work));
        ISSUED.notify_one();
        Ok(())
    }
}

functions! {
    fn cuStreamCreateWithPriority(driver, stream: &mut u64, _flags: u32, _priority: i32) {
        let (context, _) = driver.current()?;
        *stream = driver.new_handle();
        driver.streams.insert(*stream, Stream { context, queue: VecDeque::new(), finished: 0 });
    }

    fn cuStreamDestroy_v2(driver, stream: u64) {
        driver.stream(stream)?;
    }

    fn cuStreamGetCtx(driver, stream: u64, context: &mut u64) {
        *context = driver.stream(stream)?.1.context;
    }

    fn cuStreamQuery(driver, stream: u64) {
        driver.end_of(stream).and_then(|end| driver.has_reached(end))?;
    }

    fn cuStreamSynchronize(driver, stream: u64) {
        let end = driver.end_of(stream)?;
        while driver.has_reached(end) == Err(NOT_READY) {
            driver.run(Instant::now());
        }
        driver.has_reached(end)?;
    }

    fn cuMemcpyAsync(driver, destination: u64, source: u64, length: usize, stream: u64) {
        driver.issue(stream, Work::Copy([source, destination, length as u64]))?;
    }

    fn cuStreamWriteValue32_v2(driver, stream: u64, address: u64, value: u32, _flags: u32) {
        driver.issue(stream, Work::Store(address, value))?;
    }

    fn cuStreamWaitValue32_v2(driver, stream: u64, address: u64, value: u32, _flags: u32) {
        driver.issue(stream, Work::AwaitValue(address, value))?;
    }

    fn cuStreamWaitEvent(driver, stream: u64, event: u64, _flags: u32) {
        driver.issue(stream, Work::AwaitMark(*driver.events.get(&event).ok_or(INVALID_HANDLE)?))?;
    }

    fn cuEventCreate(driver, event: &mut u64, _flags: u32) {
        let (context, _) = driver.current()?;
        *event = driver.new_handle();
        driver.events.insert(*event, Mark { context, after: None });
    }

    fn cuEventRecord(driver, event: u64, stream: u64) {
        driver.spoil_capture_of(stream);
        let end = driver.end_of(stream)?;
        *driver.events.get_mut(&event).filter(|it| it.context == end.context).ok_or(INVALID_HANDLE)? = end;
    }

    fn cuEventQuery(driver, event: u64) {
        driver.has_reached(*driver.events.get(&event).ok_or(INVALID_HANDLE)?)?;
    }

    fn cuEventDestroy_v2(driver, event: u64) {
        driver.events.remove(&event).ok_or(INVALID_HANDLE)?;
    }
}
