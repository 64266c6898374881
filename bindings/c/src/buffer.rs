//! An operation's buffer, in the shape that its flags give it.

use std::ffi::c_void;

use laneway::raw::{Owner, Untyped};
use laneway::{After, Buffer, List, Pack, Packed, Raw, Result, Unpack, Unpacked};

use crate::arguments::{Span, Theirs, array, input, null, text};
use crate::options::{FLAG_AFTER_EVENT, FLAG_AFTER_STREAM, FLAG_DATATYPE, FLAG_HOST_MEMORY, FLAG_LIST, Post};
use crate::request::Request;
use crate::status::invalid;
use crate::worker::{Stage, Worker};

/// Data that turns itself into bytes and back, a part at a time. Its functions run within calls on the worker, which
/// they must not call. They answer zero, or else the request fails.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Datatype {
    /// Fills `into` with the bytes from `offset` on, for an operation that sends. Parts may come in any order, and
    /// more than once.
    pub pack: Option<unsafe extern "C" fn(state: *mut c_void, offset: usize, into: *mut c_void, length: usize) -> i32>,
    /// Takes the bytes from `offset` on, for an operation that receives. Parts may come in any order.
    pub unpack:
        Option<unsafe extern "C" fn(state: *mut c_void, offset: usize, from: *const c_void, length: usize) -> i32>,
    /// For the two functions, until the request ends.
    pub state: *mut c_void,
}

/// A datatype in one request.
pub(crate) struct Codec {
    datatype: Datatype,
    length: usize,
    worker: Theirs<Worker>,
}

// SAFETY: it moves only with its worker, and C answers for the state.
unsafe impl Send for Codec {}

type Coded = std::result::Result<(), Box<dyn std::error::Error>>;

impl Codec {
    fn run(&self, call: impl FnOnce(*mut c_void) -> Option<i32>) -> Coded {
        // SAFETY: a request is packed only within a call on its worker.
        let stage = unsafe { &(*self.worker.get()).stage };
        let before = stage.replace(Stage::Packing);
        let answer = call(self.datatype.state);
        stage.set(before);
        match answer.ok_or("the datatype lacks the function")? {
            0 => Ok(()),
            answer => Err(format!("the datatype's function answered {answer}").into()),
        }
    }
}

impl Pack for Codec {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Coded {
        // SAFETY: the caller vouched for the function and its state.
        self.run(|state| Some(unsafe { self.datatype.pack?(state, offset, into.as_mut_ptr().cast(), into.len()) }))
    }
}

impl Unpack for Codec {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Coded {
        // SAFETY: the caller vouched for the function and its state.
        self.run(|state| Some(unsafe { self.datatype.unpack?(state, offset, from.as_ptr().cast(), from.len()) }))
    }
}

/// Which way an operation's bytes go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Way {
    From,
    Into,
}

impl Post<'_> {
    /// Starts an operation on whichever buffer the options describe.
    ///
    /// # Safety
    /// `data` must be what the flags say, and the memory that it names must stay valid until the request ends.
    #[inline(always)]
    pub unsafe fn start(
        &self,
        (way, data, length): (Way, *const c_void, usize),
        start: impl FnOnce(Untyped) -> laneway::Request<'static, Untyped>,
    ) -> Result<Request> {
        let is_plain = !self.has(FLAG_LIST | FLAG_DATATYPE | FLAG_AFTER_STREAM | FLAG_AFTER_EVENT)
            && self.options.region.is_null()
            && !data.is_null()
            && length <= isize::MAX as usize;
        // The two ways share no value. One that they did would go through memory, and reading it back in wider words
        // would wait for the stores of the last send to reach the peer's cache lines.
        if is_plain && (self.has(FLAG_HOST_MEMORY) || self.worker.inner().is_host(data.cast())) {
            // SAFETY: the caller vouches for `data`.
            return Ok(self.keep(start(unsafe { Untyped::host(data.cast(), length) }), None));
        }
        // SAFETY: as above.
        unsafe { self.start_described((way, data, length), start) }
    }

    /// # Safety
    /// As for [`Post::start`].
    #[inline(never)]
    unsafe fn start_described(
        self,
        (way, data, length): (Way, *const c_void, usize),
        start: impl FnOnce(Untyped) -> laneway::Request<'static, Untyped>,
    ) -> Result<Request> {
        // SAFETY: the caller vouches for `data`.
        let (buffer, owner) = unsafe { self.describe(way, data, length) }?;
        Ok(self.keep(start(buffer), owner))
    }

    /// # Safety
    /// The memory must stay valid until the request ends.
    #[inline(always)]
    unsafe fn raw(&self, data: *const c_void, length: usize, name: &str) -> Result<Raw> {
        if data.is_null() && length > 0 {
            return Err(null(name));
        }
        let raw = if self.has(FLAG_HOST_MEMORY) { Raw::host } else { Raw::new };
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { raw(data.cast(), length) })
    }

    /// The buffer that the options describe.
    ///
    /// # Safety
    /// As for [`Post::start`].
    pub unsafe fn describe(&self, way: Way, data: *const c_void, length: usize) -> Result<(Untyped, Owner)> {
        // SAFETY: the caller vouches for `data`, and for the options.
        unsafe {
            if let Some(region) = self.options.region.as_ref() {
                if self.has(FLAG_LIST | FLAG_DATATYPE | FLAG_AFTER_STREAM | FLAG_AFTER_EVENT) {
                    return Err(invalid("`options->region` goes only with one run of memory that waits for no work"));
                }
                let within = self.worker.inner().within(&region.inner, data.cast(), length);
                return Ok((within.ok_or_else(|| invalid("`data` does not lie within `options->region`"))?, None));
            }
            match self.options.flags & (FLAG_LIST | FLAG_DATATYPE) {
                0 => self.erase(self.raw(data, length, "data")?),
                FLAG_LIST => {
                    let spans: &[Span] = array(data.cast(), length, "data")?;
                    let parts = spans.iter().map(|span| self.raw(span.address, span.length, "data[i].address"));
                    self.erase(List::new(parts.collect::<Result<Vec<_>>>()?))
                }
                FLAG_DATATYPE => {
                    let datatype: Datatype = *input(data.cast(), "data")?;
                    let codec =
                        Codec { datatype, length, worker: Theirs::new(std::ptr::from_ref(self.worker).cast_mut()) };
                    match way {
                        Way::From => {
                            datatype.pack.ok_or_else(|| null("data->pack")).and_then(|_| self.erase(Packed::new(codec)))
                        }
                        Way::Into => datatype
                            .unpack
                            .ok_or_else(|| null("data->unpack"))
                            .and_then(|_| self.erase(Unpacked::new(codec))),
                    }
                }
                _ => Err(invalid("a buffer cannot be both a list and a datatype")),
            }
        }
    }

    /// Describes a buffer, with the work that it waits for.
    ///
    /// # Safety
    /// The options' `work_kind` must be a string or null, and their `work` what the flags say.
    unsafe fn erase<B: Buffer + Send + 'static>(&self, mut buffer: B) -> Result<(Untyped, Owner)> {
        let after = match self.options.flags & (FLAG_AFTER_STREAM | FLAG_AFTER_EVENT) {
            0 => None,
            FLAG_AFTER_STREAM => Some(After::stream as unsafe fn(&str, u64, B) -> After<B>),
            FLAG_AFTER_EVENT if self.options.work.is_null() => return Err(null("options->work")),
            FLAG_AFTER_EVENT => Some(After::event as _),
            _ => return Err(invalid("an operation cannot wait for both a stream and an event")),
        };
        // SAFETY: the caller vouches for the options, and the request holds the buffer.
        let untyped = unsafe {
            let Some(after) = after else { return Ok((Untyped::of(&mut buffer)?, owner_of(buffer))) };
            let mut after =
                after(text(self.options.work_kind, "options->work_kind")?, self.options.work.addr() as u64, buffer);
            let untyped = Untyped::of(&mut after)?;
            buffer = after.into_inner();
            untyped
        };
        Ok((untyped, owner_of(buffer)))
    }
}

fn owner_of<B: Send + 'static>(buffer: B) -> Owner {
    std::mem::needs_drop::<B>().then(|| Box::new(buffer) as _)
}
