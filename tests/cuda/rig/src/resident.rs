//! A kernel that stays on the GPU, as one that waits for a message does.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::sys::{self, CUresult, CUstream};

use crate::cu;
use crate::cuda::{Buffer, Kind};

/// Spins until a word is set, or for so many nanoseconds.
const SPIN: &CStr = c"
.version 7.0
.target sm_60
.address_size 64
.visible .entry spin(.param .align 8 .b8 spin_param_0[16]) {
    .reg .u64 word, now, end;
    .reg .u32 value;
    .reg .pred waits;
    ld.param.u64 word, [spin_param_0];
    ld.param.u64 end, [spin_param_0+8];
    mov.u64 now, %globaltimer;
    add.u64 end, end, now;
again:
    ld.volatile.global.u32 value, [word];
    mov.u64 now, %globaltimer;
    setp.eq.u32 waits, value, 0;
    setp.lt.and.u64 waits, now, end, waits;
    @waits bra again;
    ret;
}";
const NANOSECONDS: u64 = 20_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    OneBlock,
    /// No other kernel can start.
    Full,
}

pub struct Resident {
    word: Buffer,
    stream: CUstream,
    /// The one that stops it.
    other: CUstream,
}

impl Resident {
    /// Starts it on a stream of its own. Freeing or unpinning memory blocks from now on.
    pub fn start(size: Size) -> Resident {
        let (word, mut streams) = (Buffer::holding(Kind::Plain, &[0; 4]), [ptr::null_mut(); 2]);
        let (mut module, mut kernel, mut multiprocessors) = (ptr::null_mut(), ptr::null_mut(), 0);
        streams.iter_mut().for_each(|stream| cu!(cuStreamCreateWithPriority(stream, 1, 0)));
        cu!(cuModuleLoadData(&mut module, SPIN.as_ptr().cast()));
        cu!(cuModuleGetFunction(&mut kernel, module, c"spin".as_ptr()));
        cu!(cuDeviceGetAttribute(&mut multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
        let (blocks, [stream, other]) = (if size == Size::Full { 2 * multiprocessors as u32 } else { 1 }, streams);
        let mut parameter = [word.address, NANOSECONDS];
        let mut parameters = [parameter.as_mut_ptr().cast()];
        cu!(cuLaunchKernel(kernel, blocks, 1, 1, 1024, 1, 1, 0, stream, parameters.as_mut_ptr(), ptr::null_mut()));
        Resident { word, stream, other }
    }

    /// Stops it, and waits for all that it has held up. It must not have given up by itself.
    #[track_caller]
    pub fn stop(self) {
        // SAFETY: the stream is live.
        let status = unsafe { sys::cuStreamQuery(self.stream) };
        assert_eq!(status, CUresult::CUDA_ERROR_NOT_READY, "something has waited until the kernel gave up");
        cu!(cuStreamWriteValue32_v2(self.other, self.word.address, 1, 0));
        cu!(cuCtxSynchronize());
    }
}
