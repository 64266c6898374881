//! Capturing a stream into a graph, in the default mode. No graph is made: this is only what a capture forbids.

use std::cell::Cell;

use crate::state::{Driver, INVALID_VALUE, Result, require};

const RELAXED: u32 = 2;
const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;
/// These reach every stream, so no mode allows them.
const ALWAYS_FORBIDDEN: [&str; 3] = ["cuCtxRecordEvent", "cuCtxSetFlags", "cuCtxSynchronize"];
const FORBIDDEN: [&str; 8] = [
    "cuEventQuery",
    "cuIpcOpenMemHandle_v2",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemHostRegister_v2",
    "cuPointerSetAttribute",
    "cuStreamQuery",
    "cuStreamSynchronize",
];

thread_local!(static MODE: Cell<u32> = const { Cell::new(0) });

pub struct Capture {
    stream: u64,
    is_spoilt: bool,
}

impl Driver {
    /// Fails a call that a capture forbids this thread, and the capture with it.
    pub fn guard_capture(&mut self, function: &str) -> Result {
        let is_forbidden =
            ALWAYS_FORBIDDEN.contains(&function) || (MODE.get() != RELAXED && FORBIDDEN.contains(&function));
        let capture = self.capture.as_mut().filter(|_| is_forbidden);
        require(capture.map(|capture| capture.is_spoilt = true).is_none(), CAPTURE_UNSUPPORTED)
    }

    /// The driver spoils a capture only once an event in it is queried. Here, recording one is enough.
    pub fn spoil_capture_of(&mut self, stream: u64) {
        self.capture.iter_mut().for_each(|capture| capture.is_spoilt |= capture.stream == stream);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> u32 {
    *mode = MODE.replace(*mode);
    0
}

functions! {
    fn cuStreamBeginCapture_v2(driver, stream: u64, _mode: u32) {
        driver.capture = Some(Capture { stream, is_spoilt: false });
    }

    fn cuStreamIsCapturing(driver, stream: u64, status: &mut u32) {
        *status = driver.capture.as_ref().is_some_and(|capture| capture.stream == stream).into();
    }

    fn cuStreamEndCapture(driver, stream: u64, _graph: u64) {
        let capture = driver.capture.take_if(|capture| capture.stream == stream).ok_or(INVALID_VALUE)?;
        require(!capture.is_spoilt, CAPTURE_INVALIDATED)?;
    }
}
