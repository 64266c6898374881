//! What all operations share: their options, and what becomes of their requests.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;
use std::time::Duration;

use laneway::raw::Owner;
use laneway::{Buffer, RequestId, Result};

use crate::arguments::{Theirs, bytes, null};
use crate::region::Region;
use crate::request::{Callback, NO_REQUEST, Outcome, Request};
use crate::status::{OK, Status, invalid};
use crate::worker::Worker;

/// The options of an operation, which are read during the call. Zeros are the defaults, as is a null pointer to them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Options {
    /// `sizeof(laneway_options)`, so that a later version can add fields.
    pub size: u32,
    /// Any of the LANEWAY_FLAG_* that suit the operation.
    pub flags: u32,
    /// If not zero, the request is cancelled with [`ERROR_TIMED_OUT`] unless it has ended after so long.
    pub timeout_ns: u64,
    /// If not null, this gets the outcome, and the request serves only to cancel until then.
    pub callback: Callback,
    /// For the callback.
    pub user: *mut c_void,
    /// The kind of memory whose driver made `work`, such as "cuda".
    pub work_kind: *const c_char,
    /// The stream or event of [`FLAG_AFTER_STREAM`] or [`FLAG_AFTER_EVENT`], which must live until the request ends.
    pub work: *mut c_void,
    /// If not null, a region that holds the buffer, which is then one run of memory. Puts and gets use the region's
    /// registrations, and no memory engine is asked about the buffer. The region must stay open until the request ends.
    pub region: *const Region,
}

/// The CPU can touch the buffer. Without this it may be of any kind, and the memory engines are asked.
pub const FLAG_HOST_MEMORY: u32 = 1;
/// `data` is an array of [`Span`] of one kind of memory, and `length` counts them. The array is read during the call.
pub const FLAG_LIST: u32 = 2;
/// `data` is a [`Datatype`], which is read during the call, and `length` is the size that it packs to.
pub const FLAG_DATATYPE: u32 = 4;
/// The buffer is left alone until the work that is now on the device stream `work` has ended. The call does not block.
pub const FLAG_AFTER_STREAM: u32 = 8;
/// The same for the device event `work`, which has been recorded.
pub const FLAG_AFTER_EVENT: u32 = 16;
/// [`laneway_send`] ends only once a receive or a claim has matched the message.
pub const FLAG_SYNCHRONOUS: u32 = 32;
/// [`laneway_read`] ends only once the buffer is full.
pub const FLAG_EXACT: u32 = 64;

/// The flags that suit every operation with a buffer.
pub(crate) const OF_BUFFERS: u32 = FLAG_HOST_MEMORY | FLAG_LIST | FLAG_DATATYPE | FLAG_AFTER_STREAM | FLAG_AFTER_EVENT;

impl Options {
    // SAFETY: zeros are valid in every field.
    const DEFAULT: Options = unsafe { std::mem::zeroed() };

    /// # Safety
    /// Unless it is null, `options` must have the size that it states.
    #[inline(always)]
    unsafe fn read(options: *const Options, suitable: u32) -> Result<Options> {
        if options.is_null() {
            return Ok(Options::DEFAULT);
        }
        // SAFETY: the size comes first in every version, and the rest is read only once that is known to cover it.
        let options = unsafe {
            if (*options).size as usize == size_of::<Options>() {
                options.read()
            } else {
                Options::read_other_size(options)?
            }
        };
        match options.flags & !suitable {
            0 => Ok(options),
            others => {
                Err(invalid(format_args!("`options->flags` has {others:#x}, which this operation does not take")))
            }
        }
    }

    /// The fields that an earlier version lacks are zeros. Those of a later version must be.
    #[cold]
    unsafe fn read_other_size(options: *const Options) -> Result<Options> {
        const LARGEST: usize = 1024;
        // SAFETY: the caller vouches for the size, and for so many bytes.
        let size = unsafe { (*options).size } as usize;
        if !(offset_of!(Options, region)..=LARGEST).contains(&size) || !size.is_multiple_of(align_of::<Options>()) {
            return Err(invalid(format_args!("`options->size` is {size}; set it to sizeof(laneway_options)")));
        }
        // SAFETY: as above.
        let (known, later) =
            unsafe { bytes(options.cast(), size, "options") }?.split_at(size.min(size_of::<Options>()));
        if later.iter().any(|&byte| byte != 0) {
            return Err(invalid("`options` sets a field that needs a later version of liblaneway"));
        }
        let mut read = Options::DEFAULT;
        // SAFETY: these are whole fields, and no more than there are.
        unsafe { known.as_ptr().copy_to_nonoverlapping((&raw mut read).cast(), known.len()) };
        Ok(read)
    }
}

/// An operation that is being posted.
#[derive(Clone, Copy)]
pub(crate) struct Post<'w> {
    pub worker: &'w Worker,
    pub options: Options,
    /// Whether success is all that there is to report.
    is_output: bool,
}

/// What kind of operation it is: the flags that suit it, and whether success is all that it reports.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Output(u32),
    Input(u32),
}

impl Post<'_> {
    /// Runs the body of an operation. If that fails, `*request` names nothing.
    ///
    /// # Safety
    /// As for [`Worker::call`], and the other pointers must be valid or null.
    #[inline(always)]
    pub unsafe fn run(
        worker: *mut Worker,
        options: *const Options,
        request: *mut Request,
        kind: Kind,
        start: impl FnOnce(&Post) -> Result<Request>,
    ) -> Status {
        let (Kind::Output(suitable) | Kind::Input(suitable)) = kind;
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            if !request.is_null() {
                request.write(Request::MAX);
            }
            Worker::call(worker, |worker| {
                if request.is_null() {
                    return Err(null("request"));
                }
                let options = Options::read(options, suitable)?;
                request.write(start(&Post { worker, options, is_output: matches!(kind, Kind::Output(_)) })?);
                Ok(OK)
            })
        }
    }

    #[inline(always)]
    pub fn has(&self, flags: u32) -> bool {
        self.options.flags & flags != 0
    }

    /// Gives a request its time limit, its callback and its number.
    #[inline(always)]
    pub fn keep(
        &self,
        request: laneway::Request<'static, impl Buffer + Copy + Send + 'static>,
        owner: Owner,
    ) -> Request {
        self.keep_and_amend(request, owner, |outcome| outcome)
    }

    /// The same, with a change to the outcome that a callback gets.
    #[inline(always)]
    pub fn keep_and_amend(
        &self,
        mut request: laneway::Request<'static, impl Buffer + Copy + Send + 'static>,
        owner: Owner,
        amend: impl FnOnce(Outcome) -> Outcome + Send + 'static,
    ) -> Request {
        let Options { timeout_ns, callback, .. } = self.options;
        if self.is_output && callback.is_none() && request.id() == RequestId::default() {
            return NO_REQUEST;
        }
        if timeout_ns != 0 {
            request = request.timeout(Duration::from_nanos(timeout_ns));
        }
        let Some(reporter) = self.reporter() else { return request.suspend(owner) };
        let request = request.with_id();
        let number = request.id().word();
        request.then(move |_, ended| {
            drop(owner);
            // SAFETY: callbacks run only within a call on the worker.
            unsafe { reporter.report(|worker| amend(Outcome::of(worker, ended))) };
        });
        number
    }

    /// The operation's callback, if it has one.
    #[inline(always)]
    pub fn reporter(&self) -> Option<Reporter> {
        let (worker, user) = (Theirs::new(std::ptr::from_ref(self.worker).cast_mut()), Theirs::new(self.options.user));
        Some(Reporter { callback: self.options.callback?, worker, user })
    }
}

/// A callback, with its arguments but for the outcome.
pub(crate) struct Reporter {
    callback: unsafe extern "C" fn(*mut Worker, *const Outcome, *mut c_void),
    worker: Theirs<Worker>,
    user: Theirs<c_void>,
}

impl Reporter {
    /// # Safety
    /// This must be within a call on the worker.
    #[inline(always)]
    pub unsafe fn report(self, outcome: impl FnOnce(&Worker) -> Outcome) {
        // SAFETY: a worker outlives the calls on it, and the operation's caller vouched for the function.
        unsafe { (self.callback)(self.worker.get(), &outcome(&*self.worker.get()), self.user.get()) }
    }
}
