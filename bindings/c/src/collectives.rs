//! Collectives.

use std::ffi::c_void;

use laneway::Result;
use laneway_collectives::RawBuffers;

use crate::arguments::{array, null};
use crate::elements::{Element, Reduction, element_of, reduction_of};
use crate::group::{Group, Inner, abort_after_refusal, share};
use crate::options::{FLAG_HOST_MEMORY, Kind, Options, Post};
use crate::request::Request;
use crate::running::Started;
use crate::status::{OK, Status};
use crate::worker::Worker;

/// A collective that is being posted.
struct Call {
    group: &'static Inner,
    is_on_host: bool,
}

impl Call {
    /// Runs the body of a collective.
    ///
    /// # Safety
    /// As for [`Post::run`], and `start` must keep the group nowhere but in what it returns.
    #[inline(always)]
    unsafe fn run(
        worker: *mut Worker,
        group: Group,
        options: *const Options,
        request: *mut Request,
        start: impl FnOnce(Call) -> Result<Started>,
    ) -> Status {
        // SAFETY: the caller vouches for the pointers, and for `start`.
        unsafe {
            let status = Post::run(worker, options, request, Kind::Input(FLAG_HOST_MEMORY), |post| {
                let start = |group| start(Call { group, is_on_host: post.has(FLAG_HOST_MEMORY) });
                post.worker.running.start(post, share(post.worker, group)?, start)
            });
            if status != OK {
                abort_after_refusal(worker, group);
            }
            status
        }
    }

    /// The elements in a block for each rank. A length that saturates is refused as the collective starts.
    #[inline(always)]
    fn blocks(&self, count: usize) -> usize {
        count.saturating_mul(self.group.size())
    }

    /// The length of something that only the root has.
    #[inline(always)]
    fn at_root(&self, root: usize, length: usize) -> usize {
        if self.group.rank() == root { length } else { 0 }
    }

    /// Describes an input and an output, each with the elements that this rank uses of it.
    ///
    /// # Safety
    /// The memory must stay valid, and be left alone, until the request ends.
    #[inline(always)]
    unsafe fn buffers(
        &self,
        element: Element,
        (input, mut read): (*const c_void, usize),
        (output, mut written): (*mut c_void, usize),
    ) -> Result<RawBuffers> {
        if input.is_null() && read > 0 {
            return Err(null("input"));
        }
        if output.is_null() && written > 0 {
            return Err(null("output"));
        }
        // In place, the shorter is a block of the longer. An empty one may begin where the other does by chance.
        if input == output && read > 0 && written > 0 {
            read = read.max(written);
            written = read;
        }
        let describe = if self.is_on_host { RawBuffers::host } else { RawBuffers::new };
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { describe(element_of(element)?, (input.cast_mut().cast(), read), (output.cast(), written)) })
    }
}

/// The elements in blocks of these lengths.
fn total(counts: &[usize]) -> usize {
    counts.iter().copied().fold(0, usize::saturating_add)
}

/// Ends once every rank has called it. So does any other collective, at the earliest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_barrier(
    worker: *mut Worker,
    group: Group,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Call::run(worker, group, options, request, |call| Ok(Started::Barrier(call.group.barrier()))) }
}

/// Copies `count` elements from the input of `root` to every rank's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_broadcast(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: Element,
    root: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let buffers = call.buffers(element, (input, call.at_root(root, count)), (output, count))?;
            Ok(Started::Data(call.group.broadcast(root, buffers)))
        })
    }
}

/// Combines all inputs of `count` elements, element by element, into the output of `root`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_reduce(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: Element,
    reduction: Reduction,
    root: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let buffers = call.buffers(element, (input, count), (output, call.at_root(root, count)))?;
            Ok(Started::Data(call.group.reduce(root, reduction_of(reduction)?, buffers)))
        })
    }
}

/// Like [`laneway_reduce`], into every output. All ranks get the same bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_allreduce(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: Element,
    reduction: Reduction,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let buffers = call.buffers(element, (input, count), (output, count))?;
            Ok(Started::Data(call.group.allreduce(reduction_of(reduction)?, buffers)))
        })
    }
}

/// Combines all inputs, which have a block of `count` elements for each rank, and gives each rank its block of the
/// result. In place, that replaces the rank's own block, and the others stay as they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_reduce_scatter(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: Element,
    reduction: Reduction,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let buffers = call.buffers(element, (input, call.blocks(count)), (output, count))?;
            Ok(Started::Data(call.group.reduce_scatter(reduction_of(reduction)?, buffers)))
        })
    }
}

/// Like [`laneway_reduce_scatter`], with a count for each rank's block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_reduce_scatter_varying(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    element: Element,
    reduction: Reduction,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let counts = array(counts, call.group.size(), "counts")?;
            let buffers = call.buffers(element, (input, total(counts)), (output, counts[call.group.rank()]))?;
            Ok(Started::Data(call.group.reduce_scatter_varying(reduction_of(reduction)?, counts, buffers)))
        })
    }
}

/// Copies each rank's input of `count` elements to its block in every output. In place, the input is the rank's own
/// block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_allgather(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: Element,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let buffers = call.buffers(element, (input, count), (output, call.blocks(count)))?;
            Ok(Started::Data(call.group.allgather(buffers)))
        })
    }
}

/// Like [`laneway_allgather`], with a count for each rank's block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_allgather_varying(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    element: Element,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let counts = array(counts, call.group.size(), "counts")?;
            let buffers = call.buffers(element, (input, counts[call.group.rank()]), (output, total(counts)))?;
            Ok(Started::Data(call.group.allgather_varying(counts, buffers)))
        })
    }
}

/// Copies block j of rank i's input to block i of rank j's output. Each block has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_all_to_all(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: Element,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let buffers = call.buffers(element, (input, call.blocks(count)), (output, call.blocks(count)))?;
            Ok(Started::Data(call.group.all_to_all(buffers)))
        })
    }
}

/// Like [`laneway_all_to_all`], with a count for each block of this rank's input and of its output. In place, the two
/// lists must be the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_all_to_all_varying(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    input_counts: *const usize,
    output: *mut c_void,
    output_counts: *const usize,
    element: Element,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let sent = array(input_counts, call.group.size(), "input_counts")?;
            let received = array(output_counts, call.group.size(), "output_counts")?;
            let buffers = call.buffers(element, (input, total(sent)), (output, total(received)))?;
            Ok(Started::Data(call.group.all_to_all_varying(sent, received, buffers)))
        })
    }
}

/// Copies each rank's input of `count` elements to its block in the output of `root`. In place, the root's input is
/// its own block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_gather(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: Element,
    root: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let buffers = call.buffers(element, (input, count), (output, call.at_root(root, call.blocks(count))))?;
            Ok(Started::Data(call.group.gather(root, buffers)))
        })
    }
}

/// Like [`laneway_gather`], where `count` is this rank's own, and the root has `counts` for all blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_gather_varying(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    count: usize,
    output: *mut c_void,
    counts: *const usize,
    element: Element,
    root: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let counts = array(counts, call.at_root(root, call.group.size()), "counts")?;
            let buffers = call.buffers(element, (input, count), (output, total(counts)))?;
            Ok(Started::Data(call.group.gather_varying(root, counts, buffers)))
        })
    }
}

/// Copies each block of `count` elements in the input of `root` to its rank's output. In place, the root's buffer
/// stays as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_scatter(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: Element,
    root: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let buffers = call.buffers(element, (input, call.at_root(root, call.blocks(count))), (output, count))?;
            Ok(Started::Data(call.group.scatter(root, buffers)))
        })
    }
}

/// Like [`laneway_scatter`], where the root has `counts` for all blocks, and `count` is this rank's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_scatter_varying(
    worker: *mut Worker,
    group: Group,
    input: *const c_void,
    counts: *const usize,
    output: *mut c_void,
    count: usize,
    element: Element,
    root: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Call::run(worker, group, options, request, |call| {
            let counts = array(counts, call.at_root(root, call.group.size()), "counts")?;
            let buffers = call.buffers(element, (input, total(counts)), (output, count))?;
            Ok(Started::Data(call.group.scatter_varying(root, counts, buffers)))
        })
    }
}
