//! Streams and events. Work runs in order on each stream, some time after it was issued.

use std::collections::VecDeque;
use std::sync::Condvar;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use crate::kernels::{Launch, Reduction};
use crate::state::{Driver, INVALID_HANDLE, NOT_READY, Result, call, lock, require};

const DELAY: Duration = Duration::from_micros(100);

static ISSUED: Condvar = Condvar::new();

pub enum Work {
    /// A source, a destination and a length.
    Copy([u64; 3]),
    Fill(u64, Vec<u8>),
    Gather(Launch, Vec<[u64; 3]>),
    /// The address of a table of pieces, and how many it has.
    GatherTable(Launch, u64, u32),
    Reduce(Box<Reduction>),
    /// A test's kernel, which runs until a word is set or it gives up.
    Spin {
        word: u64,
        until: Instant,
        fills_gpu: bool,
    },
    Store(u64, u32),
    AwaitValue(u64, u32),
    AwaitMark(Mark),
    /// Until a kernel could start.
    AwaitRoom,
}

/// A stream that is destroyed still finishes its work, so it is kept.
pub struct Stream {
    context: u64,
    queue: VecDeque<(Instant, Work)>,
    finished: usize,
}

impl Stream {
    fn length(&self) -> usize {
        self.finished + self.queue.len()
    }
}

/// A point in some streams: how much work comes before it in each.
#[derive(Clone)]
pub struct Mark {
    context: u64,
    after: Vec<(u64, usize)>,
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

    fn is_full(&self, context: u64) -> bool {
        let fills = |stream: &Stream| matches!(stream.queue.front(), Some((_, Work::Spin { fills_gpu: true, .. })));
        self.streams.values().any(|stream| stream.context == context && fills(stream))
    }

    fn needs_kernel(&self, work: &Work) -> bool {
        match *work {
            Work::Copy([source, destination, _]) => {
                self.holder(source).is_some_and(|gpu| Some(gpu) == self.holder(destination))
            }
            Work::Fill(..) | Work::Gather(..) | Work::GatherTable(..) | Work::Reduce(_) | Work::AwaitRoom => true,
            _ => false,
        }
    }

    fn perform(&self, work: &Work, context: u64) -> Result {
        require(!(self.needs_kernel(work) && self.is_full(context)), NOT_READY)?;
        let ordinal = self.contexts[&context].ordinal;
        match *work {
            Work::Copy(piece) => self.copy(piece, None),
            Work::Fill(address, ref bytes) => self.copy([bytes.as_ptr() as u64, address, bytes.len() as u64], None),
            Work::Gather(launch, ref pieces) => {
                self.guarded(launch, ordinal, || pieces.iter().try_for_each(|&it| self.copy(it, Some(ordinal))))
            }
            Work::GatherTable(launch, table, count) => {
                self.guarded(launch, ordinal, || self.gather_table(table, count, ordinal))
            }
            Work::Reduce(ref work) => self.reduce(work, ordinal),
            Work::Spin { word, until, .. } => {
                require(self.word(word)?.load(SeqCst) != 0 || Instant::now() >= until, NOT_READY)
            }
            Work::Store(address, value) => self.word(address).map(|word| word.store(value, SeqCst)),
            Work::AwaitValue(address, value) => require(self.word(address)?.load(SeqCst) == value, NOT_READY),
            Work::AwaitMark(ref mark) => self.has_reached(mark),
            Work::AwaitRoom => Ok(()),
        }
    }

    fn has_reached(&self, mark: &Mark) -> Result {
        self.is_alive(mark.context)?;
        require(mark.after.iter().all(|(stream, count)| self.streams[stream].finished >= *count), NOT_READY)
    }

    /// Waits with the lock held, so that no other thread gets into the driver meanwhile.
    pub fn finish(&mut self, mark: &Mark) -> Result {
        loop {
            self.run(Instant::now());
            match self.has_reached(mark) {
                Err(NOT_READY) => thread::sleep(DELAY),
                outcome => return outcome,
            }
        }
    }

    /// A context's default stream has the context's handle.
    fn stream(&mut self, handle: u64) -> Result<(u64, &mut Stream)> {
        if handle > 2 {
            return self.streams.get_mut(&handle).map(|stream| (handle, stream)).ok_or(INVALID_HANDLE);
        }
        let (context, _) = self.current()?;
        Ok((context, self.streams.entry(context).or_insert(Stream { context, queue: VecDeque::new(), finished: 0 })))
    }

    pub fn end_of(&mut self, handle: u64) -> Result<Mark> {
        let (handle, stream) = self.stream(handle)?;
        Ok(Mark { context: stream.context, after: vec![(handle, stream.length())] })
    }

    pub fn end_of_context(&self, context: u64) -> Mark {
        let streams = self.streams.iter().filter(|(_, stream)| stream.context == context);
        Mark { context, after: streams.map(|(&handle, stream)| (handle, stream.length())).collect() }
    }

    fn record(&mut self, event: u64, end: Mark) -> Result {
        let event = self.events.get_mut(&event).filter(|it| it.context == end.context).ok_or(INVALID_HANDLE)?;
        *event = end;
        Ok(())
    }

    pub fn issue(&mut self, stream: u64, work: Work) -> Result {
        let ((context, _), (_, stream)) = (self.current()?, self.stream(stream)?);
        require(stream.context == context, INVALID_HANDLE)?;
        stream.queue.push_back((Instant::now(), work));
        ISSUED.notify_one();
        Ok(())
    }
}

/// Other threads get into the driver while this waits.
#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> u32 {
    let mut end = None;
    let status = call("cuCtxSynchronize", |driver| driver.current().map(|it| end = Some(driver.end_of_context(it.0))));
    while end.as_ref().is_some_and(|end| lock().has_reached(end) == Err(NOT_READY)) {
        thread::sleep(DELAY);
    }
    status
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
        driver.end_of(stream).and_then(|end| driver.has_reached(&end))?;
    }

    fn cuStreamSynchronize(driver, stream: u64) {
        driver.end_of(stream).and_then(|end| driver.finish(&end))?;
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
        driver.issue(stream, Work::AwaitMark(driver.events.get(&event).ok_or(INVALID_HANDLE)?.clone()))?;
    }

    fn cuEventCreate(driver, event: &mut u64, _flags: u32) {
        let (context, _) = driver.current()?;
        *event = driver.new_handle();
        driver.events.insert(*event, Mark { context, after: Vec::new() });
    }

    fn cuEventRecord(driver, event: u64, stream: u64) {
        driver.spoil_capture_of(stream);
        let end = driver.end_of(stream)?;
        driver.record(event, end)?;
    }

    fn cuCtxRecordEvent(driver, context: u64, event: u64) {
        driver.record(event, driver.end_of_context(context))?;
    }

    fn cuEventQuery(driver, event: u64) {
        driver.has_reached(driver.events.get(&event).ok_or(INVALID_HANDLE)?)?;
    }

    fn cuEventDestroy_v2(driver, event: u64) {
        driver.events.remove(&event).ok_or(INVALID_HANDLE)?;
    }
}
