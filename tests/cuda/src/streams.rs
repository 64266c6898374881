//! Streams, events and the one kernel. Work runs in order on each stream, some time after it was issued.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char};
use std::sync::Condvar;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{slice, thread};

use crate::state::{Driver, ILLEGAL_ADDRESS, INVALID_HANDLE, INVALID_VALUE, NOT_READY, Result, lock, require};

const DELAY: Duration = Duration::from_micros(100);
const PIECES_PER_LAUNCH: u32 = 170;

static ISSUED: Condvar = Condvar::new();

enum Work {
    /// A source, a destination and a length.
    Copy([u64; 3]),
    Kernel(Vec<[u64; 3]>),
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
                let outcome = self.is_alive(context).and_then(|()| self.admit("run"));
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
            Work::Kernel(ref pieces) => {
                pieces.iter().try_for_each(|&it| self.copy(it, Some(self.contexts[&context].ordinal)))
            }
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

    fn issue(&mut self, stream: u64, work: Work) -> Result {
        let ((context, _), (_, stream)) = (self.current()?, self.stream(stream)?);
        require(stream.context == context, INVALID_HANDLE)?;
        stream.queue.push_back((Instant::now(), work));
        ISSUED.notify_one();
        Ok(())
    }
}

functions! {
    fn cuStreamCreate(driver, stream: &mut u64, _flags: u32) {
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
        let end = driver.end_of(stream)?;
        *driver.events.get_mut(&event).filter(|it| it.context == end.context).ok_or(INVALID_HANDLE)? = end;
    }

    fn cuEventQuery(driver, event: u64) {
        driver.has_reached(*driver.events.get(&event).ok_or(INVALID_HANDLE)?)?;
    }

    fn cuEventDestroy_v2(driver, event: u64) {
        driver.events.remove(&event).ok_or(INVALID_HANDLE)?;
    }

    // A module and its function have their context's handle.
    fn cuModuleLoadData(driver, module: &mut u64, text: *const c_char) {
        // SAFETY: PTX is a C string.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        require(text.contains(&format!("copy_pieces_param_0[{}]", PIECES_PER_LAUNCH * 24)), INVALID_VALUE)?;
        *module = driver.current()?.0;
    }

    fn cuModuleGetFunction(_, function: &mut u64, module: u64, _name: *const c_char) {
        *function = module;
    }

    fn cuLaunchKernel(
        driver, function: u64, columns: u32, rows: u32, _layers: u32, _width: u32, _height: u32, _depth: u32,
        _shared: u32, stream: u64, list: &*const [u64; 3], _extra: u64,
    ) {
        require(function == driver.current()?.0, INVALID_HANDLE)?;
        require((1..=PIECES_PER_LAUNCH).contains(&columns) && rows > 0, INVALID_VALUE)?;
        // SAFETY: the kernel's one parameter is a list with room for that many pieces.
        driver.issue(stream, Work::Kernel(unsafe { slice::from_raw_parts(*list, columns as usize) }.to_vec()))?;
    }
}
