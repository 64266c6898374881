//! Streams and events.

use super::{DEVICE, status};
use crate::capture::*;
use crate::state::lock;
use crate::streams::*;

hip_aliases! {
    hipDeviceSynchronize = cuCtxSynchronize();
    hipEventCreateWithFlags = cuEventCreate(event: &mut u64, flags: u32);
    hipEventDestroy = cuEventDestroy_v2(event: u64);
    hipEventQuery = cuEventQuery(event: u64);
    hipEventRecord = cuEventRecord(event: u64, stream: u64);
    hipStreamIsCapturing = cuStreamIsCapturing(stream: u64, status: &mut u32);
    hipStreamQuery = cuStreamQuery(stream: u64);
    hipStreamSynchronize = cuStreamSynchronize(stream: u64);
    hipStreamWaitEvent = cuStreamWaitEvent(stream: u64, event: u64, flags: u32);
    hipThreadExchangeStreamCaptureMode = cuThreadExchangeStreamCaptureMode(mode: &mut u32);
}

hip_functions! {
    fn hipStreamCreateWithPriority(stream: &mut u64, flags: u32, priority: i32) {
        status(cuStreamCreateWithPriority(stream, flags, priority))?;
        lock().active.insert(DEVICE.get());
    }

    // It waits for the stream's work.
    fn hipStreamDestroy(stream: u64) {
        let mut driver = lock();
        driver.end_of(stream).and_then(|end| driver.finish(&end))?;
    }

    fn hipStreamGetDevice(stream: u64, device: &mut u32) {
        let mut context = 0;
        status(cuStreamGetCtx(stream, &mut context))?;
        *device = lock().contexts[&context].ordinal;
    }

    // A kernel stores the value.
    fn hipStreamWriteValue32(stream: u64, address: u64, value: u32, flags: u32) {
        lock().issue(stream, Work::AwaitRoom)?;
        status(cuStreamWriteValue32_v2(stream, address, value, flags))?;
    }
}
