//! Ordering transfers after the program's plain copies.
//!
//! `cudaMemcpy` and `cudaMemset` may return while their work is still on the default stream, unless their context or
//! their allocation has `SYNC_MEMOPS`. A context gets it once it is idle. An allocation gets it at once, but only
//! one from `cudaMalloc` can. What was issued before either is waited for, with all else on the default stream.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cudarc::driver::sys::CUpointer_attribute::{CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS};
use cudarc::driver::sys::{CUcontext, CUstream, CUstreamCaptureStatus};
use laneway_plugin_api::{Level, log};

use crate::api::{self, NOT_READY, SUCCESS};
use crate::driver::{beside_captures, call};
use crate::gpu::{MAX_GPUS, within};
use crate::idle::{Activity, activity, wait_until};
use crate::{Allocation, Driver, Sharing};

/// `CU_CTX_SYNC_MEMOPS`.
const SYNC_MEMOPS: u32 = 0x80;
/// `CU_STREAM_LEGACY`, which is busy while any thread's default stream is.
const DEFAULT_STREAM: CUstream = ptr::without_provenance_mut(1);
/// Work that holds the default stream for longer is taken for a kernel that waits for the transfer.
const PATIENCE: Duration = Duration::from_secs(10);

/// Memory has been seen that only a context's flag can cover, and some context lacked that.
static IS_UNCOVERED: AtomicBool = AtomicBool::new(false);

impl Driver {
    /// Waits for plain copies that may involve memory which [`Driver::find`] has found earlier. As a rule there are
    /// none, and this costs one load.
    #[inline]
    pub fn await_plain_copies(self) {
        if IS_UNCOVERED.load(SeqCst) {
            IS_UNCOVERED.store(!self.drain_contexts(ptr::null_mut()), SeqCst);
        }
    }

    /// Whether plain copies of an allocation that has been found may outlast their calls, from now on too.
    pub fn may_copy_late(self, allocation: &Allocation) -> bool {
        allocation.sharing != Sharing::Plain && IS_UNCOVERED.load(SeqCst)
    }

    /// Waits for the plain copies of an allocation that has been seen before.
    pub(crate) fn order_known(self, allocation: &Allocation) {
        if allocation.sharing != Sharing::Plain && !self.drain_contexts(ptr::null_mut()) {
            IS_UNCOVERED.store(true, SeqCst);
        }
    }

    /// Waits for the plain copies of an allocation that may not have been seen before.
    pub(crate) fn order_new(self, allocation: &Allocation) {
        let (wanted, is_on) = ([CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS], 1_u32);
        let [owner, has_attribute] = self.attributes(allocation.base, wanted).unwrap_or_default();
        let owner: CUcontext = ptr::with_exposed_provenance_mut(owner as usize);
        // SAFETY: a live allocation keeps its context live, and the call only reads the switch.
        let set = || unsafe {
            within(owner, || call!(cuPointerSetAttribute((&raw const is_on).cast(), wanted[1], allocation.base)))
        };
        let is_covered = allocation.sharing == Sharing::Plain && (has_attribute != 0 || set().is_ok());
        if !self.drain_contexts(owner) && !is_covered {
            IS_UNCOVERED.store(true, SeqCst);
        }
    }

    /// Gives the flag to the contexts that are idle.
    pub(crate) fn make_copies_synchronous(self) {
        self.cover_contexts(ptr::null_mut(), || true);
    }

    fn drain_contexts(self, owner: CUcontext) -> bool {
        self.cover_contexts(owner, drain_default_stream)
    }

    /// Goes through the contexts that can be known: the thread's, `owner` unless it is null, and the primary ones.
    /// Each that lacks the flag is made current, and gets it if it `may_be_idle` and is. Says whether all have it now.
    fn cover_contexts(self, owner: CUcontext, may_be_idle: fn() -> bool) -> bool {
        let cover = || {
            let mut flags = 0;
            // SAFETY: the first call writes only the flags. The second acts on the same context, the current one.
            unsafe {
                api::cuCtxGetFlags(&mut flags) != SUCCESS
                    || flags & SYNC_MEMOPS != 0
                    || beside_captures(|| {
                        may_be_idle()
                            && api::can_set_flags()
                            && activity() == Ok(Activity::Idle)
                            && api::cuCtxSetFlags(flags | SYNC_MEMOPS) == SUCCESS
                    })
            }
        };
        // SAFETY: an allocation keeps its owner live, and a primary context is retained meanwhile.
        let cover_other = |context| unsafe { within(context, || Ok(cover())) }.unwrap_or(true);
        let mut are_covered = cover() & (owner.is_null() || cover_other(owner));
        for device in 0..self.gpu_count() {
            let Ok((flags, is_active)) = self.primary_context(device) else { continue };
            let mut context = ptr::null_mut();
            // SAFETY: the calls write only the handle. Only a context that exists is retained, so none is created.
            unsafe {
                if flags & SYNC_MEMOPS != 0 {
                    continue;
                } else if !is_active && api::can_set_flags() {
                    api::cuDevicePrimaryCtxSetFlags_v2(device, flags | SYNC_MEMOPS);
                } else if is_active && api::cuDevicePrimaryCtxRetain(&mut context, device) == SUCCESS {
                    are_covered &= cover_other(context);
                    api::cuDevicePrimaryCtxRelease_v2(device);
                }
            }
        }
        are_covered
    }
}

/// Waits until the current context's default stream is idle, and says whether it is.
///
/// It polls, since an event there would make the program's other blocking streams wait for each other.
fn drain_default_stream() -> bool {
    /// By GPU: a wait has run out, and the stream has not been seen idle since.
    static IS_HELD: [AtomicBool; MAX_GPUS] = [const { AtomicBool::new(false) }; MAX_GPUS];
    let (mut device, mut capture) = (0, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
    // SAFETY: each call writes only its variable. The second fails while a blocking stream is being captured, when
    // any other use of the default stream would spoil that.
    if unsafe { call!(cuCtxGetDevice(&mut device)).and(call!(cuStreamIsCapturing(DEFAULT_STREAM, &mut capture))) }
        .is_err()
    {
        return false;
    }
    let is_held = &IS_HELD[device as usize % MAX_GPUS];
    let patience = if is_held.load(SeqCst) { Duration::ZERO } else { PATIENCE };
    // SAFETY: every context has that stream.
    let is_idle = wait_until(patience, || unsafe { api::cuStreamQuery(DEFAULT_STREAM) } != NOT_READY);
    if !is_held.swap(!is_idle, SeqCst) && !is_idle {
        let text = format!(
            "the default stream of GPU {device} has been busy for {PATIENCE:?}, so transfers no longer wait for a \
             cudaMemcpy or cudaMemset on it; create the CUDA context before the worker, which then need not wait"
        );
        log(Level::WARN, &text);
    }
    is_idle
}
