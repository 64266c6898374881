//! An operation's buffer, in the shape that its flags give it.

use std::ffi::c_void;

use laneway::{After, List, Pack, Raw, Result, Unpack};

use crate::arguments::{Span, Theirs, array, input, null, text};
use crate::options::{FLAG_AFTER_EVENT, FLAG_AFTER_STREAM, FLAG_DATATYPE, FLAG_HOST_MEMORY, FLAG_LIST, Post};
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

/// A buffer whose arguments have been checked, so that nothing can fail from here to the post.
pub(crate) enum Shape {
    Raw(Raw),
    List(List<Raw>),
    Datatype(Codec),
}

/// Device work that an operation waits for.
pub(crate) struct Work<'a> {
    kind: &'a str,
    object: u64,
    is_event: bool,
}

impl Work<'_> {
    pub fn before<B>(&self, buffer: B) -> After<B> {
        let after = if self.is_event { After::event } else { After::stream };
        // SAFETY: the caller of the operation vouches for the stream or event.
        unsafe { after(self.kind, self.object, buffer) }
    }
}

impl Post<'_> {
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

    /// # Safety
    /// `data` must be what the flags say, and the memory that it names must stay valid until the request ends.
    #[inline(always)]
    pub unsafe fn shape(&self, data: *const c_void, length: usize, is_source: bool) -> Result<Shape> {
        // SAFETY: the caller vouches for `data`.
        unsafe {
            match self.options.flags & (FLAG_LIST | FLAG_DATATYPE) {
                0 => self.raw(data, length, "data").map(Shape::Raw),
                FLAG_LIST => self.list(array(data.cast(), length, "data")?),
                FLAG_DATATYPE => self.datatype(*input(data.cast(), "data")?, length, is_source),
                _ => Err(invalid("a buffer cannot be both a list and a datatype")),
            }
        }
    }

    unsafe fn list(&self, spans: &[Span]) -> Result<Shape> {
        // SAFETY: the caller vouches for the memory.
        let parts = spans.iter().map(|span| unsafe { self.raw(span.address, span.length, "data[i].address") });
        Ok(Shape::List(List::new(parts.collect::<Result<Vec<_>>>()?)))
    }

    fn datatype(&self, datatype: Datatype, length: usize, is_source: bool) -> Result<Shape> {
        let worker = Theirs::new(std::ptr::from_ref(self.worker).cast_mut());
        match is_source {
            true if datatype.pack.is_none() => Err(null("data->pack")),
            false if datatype.unpack.is_none() => Err(null("data->unpack")),
            _ => Ok(Shape::Datatype(Codec { datatype, length, worker })),
        }
    }

    /// # Safety
    /// The options' `work_kind` must be a string or null.
    #[inline(always)]
    pub unsafe fn work(&self) -> Result<Option<Work<'_>>> {
        let is_event = match self.options.flags & (FLAG_AFTER_STREAM | FLAG_AFTER_EVENT) {
            0 => return Ok(None),
            FLAG_AFTER_STREAM => false,
            FLAG_AFTER_EVENT if self.options.work.is_null() => return Err(null("options->work")),
            FLAG_AFTER_EVENT => true,
            _ => return Err(invalid("an operation cannot wait for both a stream and an event")),
        };
        // SAFETY: the caller vouches for the string.
        let kind = unsafe { text(self.options.work_kind, "options->work_kind") }?;
        Ok(Some(Work { kind, object: self.options.work.addr() as u64, is_event }))
    }
}

/// Starts an operation on whichever buffer the options describe: `start!(post, from data, length, |buffer| ...)` for
/// one that is read, and `into` for one that is written. Each type of buffer needs its own copy of the expression.
macro_rules! start {
    ($post:ident, from $($rest:tt)*) => { $crate::buffer::start!($post, true, Packed, $($rest)*) };
    ($post:ident, into $($rest:tt)*) => { $crate::buffer::start!($post, false, Unpacked, $($rest)*) };
    ($post:ident, $is_source:literal, $codec:ident, $data:ident, $length:ident, |$buffer:ident| $start:expr) => {{
        use $crate::buffer::Shape;
        use $crate::request::Held;
        macro_rules! on {
            ($given:expr, $hold:path) => {{
                let $buffer = $given;
                $post.keep($start, $hold)
            }};
        }
        Ok(match ($post.shape($data, $length, $is_source)?, $post.work()?) {
            (Shape::Raw(raw), None) => on!(raw, Held::Raw),
            (Shape::List(list), None) => on!(list, Held::other),
            (Shape::Datatype(codec), None) => on!(laneway::$codec::new(codec), Held::other),
            (Shape::Raw(raw), Some(work)) => on!(work.before(raw), Held::other),
            (Shape::List(list), Some(work)) => on!(work.before(list), Held::other),
            (Shape::Datatype(codec), Some(work)) => on!(work.before(laneway::$codec::new(codec)), Held::other),
        })
    }};
}
pub(crate) use start;
