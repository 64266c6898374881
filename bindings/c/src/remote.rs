//! Puts, gets and atomics.

use std::ffi::c_void;

use laneway::{Result, Word};

use crate::arguments::{array, input};
use crate::buffer::Way;
use crate::endpoint::Endpoint;
use crate::options::{Kind, OF_BUFFERS, Options, Post};
use crate::region::Remote;
use crate::request::Request;
use crate::status::{OK, Status, invalid};
use crate::worker::Worker;

/// A part of a peer's region.
#[repr(C)]
pub struct Range {
    /// Where it begins.
    pub offset: u64,
    /// How many bytes it has.
    pub length: u64,
}

/// What an atomic does to a word.
#[repr(C)]
pub struct AtomicOp {
    /// [`AtomicOp::ADD`] and so on.
    pub operation: u32,
    /// The word's size: 4 or 8. A word of 4 bytes takes the low halves of the two values.
    pub width: u16,
    /// If not zero, the outcome has the word's old value.
    pub fetches: u16,
    /// The value to add, combine or store.
    pub operand: u64,
    /// The value that a compare-and-swap expects.
    pub expected: u64,
}

impl AtomicOp {
    /// Adds, wrapping round.
    pub const ADD: u32 = 1;
    /// Bitwise and.
    pub const AND: u32 = 2;
    /// Bitwise or.
    pub const OR: u32 = 3;
    /// Bitwise exclusive or.
    pub const XOR: u32 = 4;
    /// Stores.
    pub const SWAP: u32 = 5;
    /// Stores if the word holds `expected`.
    pub const COMPARE_SWAP: u32 = 6;

    #[inline]
    fn on<W: Word>(&self, narrow: fn(u64) -> W) -> Result<laneway::AtomicOp<W>> {
        let operand = narrow(self.operand);
        Ok(match self.operation {
            AtomicOp::ADD => laneway::AtomicOp::Add(operand),
            AtomicOp::AND => laneway::AtomicOp::And(operand),
            AtomicOp::OR => laneway::AtomicOp::Or(operand),
            AtomicOp::XOR => laneway::AtomicOp::Xor(operand),
            AtomicOp::SWAP => laneway::AtomicOp::Swap(operand),
            AtomicOp::COMPARE_SWAP => laneway::AtomicOp::CompareSwap { expected: narrow(self.expected), new: operand },
            other => {
                return Err(invalid(format_args!("`atomic->operation` is {other}, which is no LANEWAY_ATOMIC_OP_*")));
            }
        })
    }
}

fn bounds(ranges: &[Range]) -> Result<Vec<std::ops::Range<u64>>> {
    let bounded = ranges.iter().map(|range| Some(range.offset..range.offset.checked_add(range.length)?));
    bounded.collect::<Option<_>>().ok_or_else(|| invalid("the end of one of `ranges` overflows 64 bits"))
}

/// Writes to a peer's region. It ends when the buffer is free; a flush says that the data is in place. Puts, gets and
/// atomics take effect in any order, until a fence or a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_put(
    worker: *mut Worker,
    endpoint: Endpoint,
    remote: *const Remote,
    offset: u64,
    data: *const c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Output(OF_BUFFERS), |post| {
            let (to, Remote(region)) = (endpoint.on(post.worker)?, input(remote, "remote")?);
            post.start(
                (Way::From, data, length),
                #[inline(always)]
                move |buffer| to.put(region, offset, buffer),
            )
        })
    }
}

/// Puts, and gives the peer an empty message with `tag` that it can receive only once the data is in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_put_notify(
    worker: *mut Worker,
    endpoint: Endpoint,
    remote: *const Remote,
    offset: u64,
    tag: u64,
    data: *const c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Output(OF_BUFFERS), |post| {
            let (to, Remote(region)) = (endpoint.on(post.worker)?, input(remote, "remote")?);
            post.start(
                (Way::From, data, length),
                #[inline(always)]
                move |buffer| to.put_notify(region, offset, buffer, tag),
            )
        })
    }
}

/// Puts a buffer across up to 65,536 ranges of a peer's region, which together are as long as it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_put_list(
    worker: *mut Worker,
    endpoint: Endpoint,
    remote: *const Remote,
    ranges: *const Range,
    count: usize,
    data: *const c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Output(OF_BUFFERS), |post| {
            let (to, Remote(region)) = (endpoint.on(post.worker)?, input(remote, "remote")?);
            let ranges = bounds(array(ranges, count, "ranges")?)?;
            post.start(
                (Way::From, data, length),
                #[inline(always)]
                move |buffer| to.put_list(region, &ranges, buffer),
            )
        })
    }
}

/// Fills a buffer from a peer's region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_get(
    worker: *mut Worker,
    endpoint: Endpoint,
    remote: *const Remote,
    offset: u64,
    data: *mut c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Input(OF_BUFFERS), |post| {
            let (from, Remote(region)) = (endpoint.on(post.worker)?, input(remote, "remote")?);
            post.start(
                (Way::Into, data, length),
                #[inline(always)]
                move |buffer| from.get(region, offset, buffer),
            )
        })
    }
}

/// Fills a buffer from up to 65,536 ranges of a peer's region, which together are as long as it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_get_list(
    worker: *mut Worker,
    endpoint: Endpoint,
    remote: *const Remote,
    ranges: *const Range,
    count: usize,
    data: *mut c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Input(OF_BUFFERS), |post| {
            let (from, Remote(region)) = (endpoint.on(post.worker)?, input(remote, "remote")?);
            let ranges = bounds(array(ranges, count, "ranges")?)?;
            post.start(
                (Way::Into, data, length),
                #[inline(always)]
                move |buffer| from.get_list(region, &ranges, buffer),
            )
        })
    }
}

/// Applies an atomic to an aligned word of a peer's region. Unless it fetches, it is known to be done after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_atomic(
    worker: *mut Worker,
    endpoint: Endpoint,
    remote: *const Remote,
    offset: u64,
    atomic: *const AtomicOp,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        let fetches = atomic.as_ref().is_some_and(|atomic| atomic.fetches != 0);
        Post::run(worker, options, request, if fetches { Kind::Input(0) } else { Kind::Output(0) }, |post| {
            let (to, Remote(region)) = (endpoint.on(post.worker)?, input(remote, "remote")?);
            let atomic = input(atomic, "atomic")?;
            let started = match (atomic.width, fetches) {
                (4, false) => to.atomic(region, offset, atomic.on(|value| value as u32)?),
                (8, false) => to.atomic(region, offset, atomic.on(|value| value)?),
                (4, true) => to.fetch_atomic(region, offset, atomic.on(|value| value as u32)?),
                (8, true) => to.fetch_atomic(region, offset, atomic.on(|value| value)?),
                (other, _) => return Err(invalid(format_args!("`atomic->width` is {other}, not 4 or 8"))),
            };
            Ok(post.keep(started, None))
        })
    }
}

/// Makes later puts, gets and atomics on an endpoint take effect after earlier ones, whatever lanes they use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_fence(worker: *mut Worker, endpoint: Endpoint) -> Status {
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| endpoint.on(worker)?.fence().map(|()| OK)) }
}

/// Ends once earlier puts, gets and atomics have taken effect, and earlier messages have reached the peer's worker: on
/// one endpoint, or on all for [`ANYONE`]. It reports the first put or atomic that failed at the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_flush(
    worker: *mut Worker,
    endpoint: Endpoint,
    options: *const Options,
    request: *mut Request,
) -> Status {
    let flush = |post: &Post| {
        let endpoint = endpoint.unless_anyone(post.worker)?;
        Ok(post.keep(endpoint.map_or_else(|| post.worker.inner().flush(), laneway::Endpoint::flush), None))
    };
    // SAFETY: the caller vouches for its pointers.
    unsafe { Post::run(worker, options, request, Kind::Input(0), flush) }
}
