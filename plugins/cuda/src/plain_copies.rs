//! Ordering transfers after the program's plain copies.
//!
//! `cudaMemcpy` and `cudaMemset` may return while their work is still on the default stream, unless their context or
//! their allocation has `SYNC_MEMOPS`. A context gets it once it is idle. An allocation gets it at once, but only
//! one from `cudaMalloc` can. What was issued before either is waited for, with all else on the default stream.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
use laneway_gpu::api::{CONTEXT, NO_CAPTURE, NOT_READY, Object};
use laneway_gpu::{Allocation, Context, MAX_GPUS, Sharing, wait_until};
use laneway_plugin_api::{Level, log};

use crate::api::own;
use crate::driver;

/// `CU_CTX_SYNC_MEMOPS`.
const SYNC_MEMOPS: u32 = 0x80;
/// `CU_STREAM_LEGACY`, which is busy while any thread's default stream is.
const DEFAULT_STREAM: Object = ptr::without_provenance_mut(1);
/// Work that holds the default stream for longer is taken for a kernel that waits for the transfer.
const PATIENCE: Duration = Duration::from_secs(10);

/// Memory has been seen that only a context's flag can cover, and some context lacked that.
static IS_UNCOVERED: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn await_all() {
    if IS_UNCOVERED.load(SeqCst) {
        IS_UNCOVERED.store(!drain_contexts(None), SeqCst);
    }
}

pub fn may_be_late(allocation: &Allocation) -> bool {
    allocation.sharing != Sharing::Plain && IS_UNCOVERED.load(SeqCst)
}

/// Waits for the plain copies of an allocation that has been seen before.
pub fn order_known(allocation: &Allocation) {
    if allocation.sharing != Sharing::Plain && !drain_contexts(None) {
        IS_UNCOVERED.store(true, SeqCst);
    }
}

/// Waits for the plain copies of an allocation that may not have been seen before.
pub fn order_new(allocation: &Allocation) {
    let (name, is_on) = (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 1_u32);
    let [owner, has_attribute] = driver().attributes(allocation.base, [CONTEXT, name as u32]).unwrap_or_default();
    let owner = (owner != 0).then_some(Context(owner as usize));
    // SAFETY: a live allocation keeps its context live, and the call only reads the switch.
    let set = |owner| unsafe {
        let set = || own().cuPointerSetAttribute((&raw const is_on).cast(), name, allocation.base).check();
        driver().within(owner, set).is_ok()
    };
    let is_covered = allocation.sharing == Sharing::Plain && (has_attribute != 0 || owner.is_some_and(set));
    if !drain_contexts(owner) && !is_covered {
        IS_UNCOVERED.store(true, SeqCst);
    }
}

/// Gives the flag to the contexts that are idle.
pub fn make_synchronous() {
    cover_contexts(None, || true);
}

fn drain_contexts(owner: Option<Context>) -> bool {
    cover_contexts(owner, drain_default_stream)
}

/// Goes through the contexts that can be known: the thread's, `owner`, and the primary ones. Each that lacks the flag
/// is made current, and gets it if it `may_be_idle` and is. Says whether all have it now.
fn cover_contexts(owner: Option<Context>, may_be_idle: fn() -> bool) -> bool {
    let (driver, can_set_flags) = (driver(), own().cuCtxSetFlags.exists());
    let cover = || {
        let mut flags = 0;
        // SAFETY: the first call writes only the flags. The second acts on the same context, the current one.
        unsafe {
            !own().cuCtxGetFlags(&mut flags).is_ok()
                || flags & SYNC_MEMOPS != 0
                || driver.beside_captures(|| {
                    may_be_idle()
                        && can_set_flags
                        && driver.is_idle()
                        && own().cuCtxSetFlags(flags | SYNC_MEMOPS).is_ok()
                })
        }
    };
    // SAFETY: an allocation keeps its owner live, and a primary context is retained meanwhile.
    let cover_other = |context| unsafe { driver.within(context, || Ok(cover())) }.unwrap_or(true);
    let mut are_covered = cover() & owner.is_none_or(cover_other);
    for device in 0..driver.gpu_count() {
        let (mut flags, mut is_active, mut context) = (0, 0, Context::default());
        // SAFETY: the calls write only those variables. Only a context that exists is retained, so none is created.
        unsafe {
            if !driver.api().context_state(device, &mut flags, &mut is_active).is_ok() || flags & SYNC_MEMOPS != 0 {
                continue;
            } else if is_active == 0 && can_set_flags {
                own().cuDevicePrimaryCtxSetFlags_v2(device, flags | SYNC_MEMOPS);
            } else if is_active != 0 && own().cuDevicePrimaryCtxRetain(&mut context, device).is_ok() {
                are_covered &= cover_other(context);
                own().cuDevicePrimaryCtxRelease_v2(device);
            }
        }
    }
    are_covered
}

/// Waits until the current context's default stream is idle, and says whether it is.
///
/// It polls, since an event there would make the program's other blocking streams wait for each other.
fn drain_default_stream() -> bool {
    /// By GPU: a wait has run out, and the stream has not been seen idle since.
    static IS_HELD: [AtomicBool; MAX_GPUS] = [const { AtomicBool::new(false) }; MAX_GPUS];
    let (api, mut capture) = (driver().api(), NO_CAPTURE);
    // SAFETY: the call writes only its variable. It fails while a blocking stream is being captured, when any other use
    // of the default stream would spoil that.
    let is_usable = |_: &u32| unsafe { api.capture_status(DEFAULT_STREAM, &mut capture) }.is_ok();
    let Some(device) = driver().current_gpu().filter(is_usable) else { return false };
    let is_held = &IS_HELD[device as usize % MAX_GPUS];
    let patience = if is_held.load(SeqCst) { Duration::ZERO } else { PATIENCE };
    // SAFETY: every context has that stream.
    let is_idle = wait_until(patience, || unsafe { api.query_stream(DEFAULT_STREAM) }.status != NOT_READY);
    if !is_held.swap(!is_idle, SeqCst) && !is_idle {
        let text = format!(
            "the default stream of GPU {device} has been busy for {PATIENCE:?}, so transfers no longer wait for a \
             cudaMemcpy or cudaMemset on it; create the CUDA context before the worker, which then need not wait"
        );
        log(Level::WARN, &text);
    }
    is_idle
}
