//! Working with device memory: ordering with the caller's work, copies and reductions.

use laneway_plugin_api::{Class, Combination, Reduction};

use super::buffer::sealed::Buffer;
use super::{RemoteRegion, Request, Sink, Source, Worker};
use crate::device::{Devices, Work};
use crate::memory::Data;
use crate::request::Started;
use crate::transport::Transport;
use crate::{Access, Context, Error, Result};

/// A buffer that an operation leaves alone until the caller's work on a device has ended.
///
/// Posting does not block, and the operation keeps its place: what is sent later on the same endpoint waits behind a
/// send, and a receive is matched in its turn. If the work fails, so does the operation.
#[derive(Debug)]
pub struct After<B> {
    buffer: B,
    work: Work,
}

impl<B> After<B> {
    /// Waits for all that has been put on a stream when the operation is posted. `kind` names the driver: `"cuda"`
    /// for a `CUstream` or a `cudaStream_t`.
    ///
    /// # Safety
    /// `stream` must be a stream of that driver, and live until the request has completed.
    pub unsafe fn stream(kind: &str, stream: u64, buffer: B) -> After<B> {
        After { buffer, work: Work { kind: Class::named(kind), object: stream, is_event: false } }
    }

    /// Waits for an event that has been recorded.
    ///
    /// # Safety
    /// `event` must be an event of that driver, and live until the request has completed.
    pub unsafe fn event(kind: &str, event: u64, buffer: B) -> After<B> {
        After { buffer, work: Work { kind: Class::named(kind), object: event, is_event: true } }
    }

    /// Takes the buffer back.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

// SAFETY: it holds the buffer, which answers for the memory.
unsafe impl<B: Buffer> Buffer for After<B> {
    fn describe(&mut self) -> Result<Data> {
        Err(Error::invalid("`After` must wrap the whole buffer of an operation with a peer, and only once"))
    }

    fn describe_after(&mut self) -> Result<(Data, Option<Work>)> {
        Ok((self.buffer.describe()?, Some(self.work)))
    }

    fn region(&self) -> u64 {
        self.buffer.region()
    }

    fn outlast(self) -> Box<dyn Send> {
        self.buffer.outlast()
    }

    fn loan(&self) -> Option<(&Worker, u64)> {
        self.buffer.loan()
    }
}

impl<B: Source> Source for After<B> {}
impl<B: Sink> Sink for After<B> {}

/// How a reduction combines two elements.
///
/// Integers wrap. 16-bit floats are combined as `f32` and rounded to nearest even. The minimum and the maximum are the
/// left operand unless the right compares strictly less, or greater.
///
/// The bitwise and logical ones are for integers. A logical one gives 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// `left + right`.
    Sum = 1,
    /// `left * right`.
    Product = 2,
    /// The lesser.
    Minimum = 3,
    /// The greater.
    Maximum = 4,
    /// `left & right`.
    BitAnd = 5,
    /// `left | right`.
    BitOr = 6,
    /// `left ^ right`.
    BitXor = 7,
    /// Whether neither is zero.
    And = 8,
    /// Whether either is not zero.
    Or = 9,
    /// Whether just one is zero.
    Xor = 10,
}

/// The type of a reduction's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// IEEE 754's 16-bit float.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
}

impl Element {
    /// Its size in bytes.
    pub const fn width(self) -> usize {
        use Element::*;
        match self {
            U8 | I8 => 1,
            U16 | I16 | F16 | Bf16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 => 8,
        }
    }

    /// As [`Reduction::element`] has it.
    fn family(self) -> u16 {
        use Element::*;
        match self {
            U8 | U16 | U32 | U64 => 1,
            I8 | I16 | I32 | I64 => 2,
            F16 | F32 | F64 => 3,
            Bf16 => 4,
        }
    }
}

/// The buffers of one request.
macro_rules! several {
    ($($part:ident $at:tt),*) => {
        // SAFETY: it holds the buffers, and `Worker::start_local` sees to it that one scope lent all that are lent.
        unsafe impl<$($part: Buffer),*> Buffer for ($($part,)*) {
            fn outlast(self) -> Box<dyn Send> {
                Box::new([$(self.$at.outlast()),*])
            }

            fn loan(&self) -> Option<(&Worker, u64)> {
                None$(.or(self.$at.loan()))*
            }
        }
    };
}

several!(A 0, B 1);
several!(A 0, B 1, C 2);

impl Context {
    /// The class of the memory at `address`, which is not read: [`Class::HOST`] unless a memory engine knows it.
    pub fn class_of(&self, address: *const u8) -> Class {
        self.0.engines.class_of(address).anywhere()
    }
}

/// A buffer's memory, and the scope that lent it.
type Part = Result<(Data, Option<u64>)>;

impl Worker {
    fn part(&self, buffer: &mut impl Buffer) -> Part {
        let data = buffer.describe()?;
        let mut core = self.core();
        let (devices, transport) = core.devices();
        Ok((devices.classify(transport, data)?.0, self.scope_of(buffer)?))
    }

    fn start_local<B: Buffer, const N: usize>(
        &self,
        parts: [Part; N],
        buffers: B,
        post: impl FnOnce((&mut Devices, &mut Transport), [Data; N]) -> Started,
    ) -> Request<'_, B> {
        let described = parts.into_iter().collect::<Result<Vec<_>>>().and_then(|parts| {
            let mut scopes = parts.iter().filter_map(|&(_, scope)| scope);
            match scopes.next() {
                Some(first) if scopes.any(|other| other != first) => {
                    Err(Error::invalid("different scopes lent the buffers"))
                }
                _ => Ok(std::array::from_fn(|at| parts[at].0)),
            }
        });
        let (started, length) = match described {
            Ok(data) => (post(self.core().devices(), data), data[0].length),
            Err(error) => (self.requests.refuse(error), 0),
        };
        self.request(started, length, false, buffers)
    }

    /// Copies a buffer into another of the same length, between any two classes of memory that a memory engine joins.
    /// Device buffers must not overlap.
    pub fn copy<S: Source, D: Sink>(&self, mut from: S, mut to: D) -> Request<'_, (S, D)> {
        let parts = [self.part(&mut from), self.part(&mut to)];
        self.start_local(parts, (from, to), |(devices, transport), [from, to]| devices.copy(transport, from, to))
    }

    /// Has the device that holds three buffers compute `into[i] = left[i] OP right[i]`.
    ///
    /// They are contiguous, aligned and of one length. `into` may be the same memory as `left` or `right`.
    pub fn reduce<L: Source, R: Source, D: Sink>(
        &self,
        operation: Reduce,
        element: Element,
        mut left: L,
        mut right: R,
        mut into: D,
    ) -> Request<'_, (L, R, D)> {
        let (operation, element, width) = (operation as u32, element.family(), element.width() as u16);
        let work = Reduction { operation, element, width, left: 0, right: 0, destination: 0, count: 0 };
        let parts = [self.part(&mut left), self.part(&mut right), self.part(&mut into)];
        self.start_local(parts, (left, right, into), |(devices, transport), buffers| {
            devices.reduce(transport, work, buffers)
        })
    }

    /// Has the device that holds memory of the class `device` combine regions of this host where they lie.
    ///
    /// Each operand is `count` elements at an offset, and there are up to 32. The inputs are combined from the first to the
    /// last, and every output gets the result. An output is the same memory as an input, or apart from all. With no
    /// elements, it only finds out whether the device reaches the regions. Their owners need not poll.
    pub fn combine(
        &self,
        (operation, element, count): (Reduce, Element, usize),
        device: Class,
        inputs: &[(&RemoteRegion, u64)],
        outputs: &[(&RemoteRegion, u64)],
    ) -> Request<'_, ()> {
        let (length, width) = (count.saturating_mul(element.width()), element.width() as u16);
        let (operation, element, count) = (operation as u32, element.family(), count as u64);
        let work = Combination { operation, element, width, count, inputs: inputs.len() as u64 };
        let allow = |operands: &[(&RemoteRegion, u64)], right| {
            operands.iter().all(|(region, offset)| region.0.key.allows(right, *offset, length as u64))
        };
        let operands: Vec<_> =
            inputs.iter().chain(outputs).map(|(region, offset)| (region.0.clone(), *offset)).collect();
        let started = if inputs.is_empty() || outputs.is_empty() || operands.len() > Combination::MAX_OPERANDS as usize
        {
            self.requests
                .refuse(Error::invalid("combining takes at least one input and one output, and at most 32 in all"))
        } else if !allow(inputs, Access::READ) || !allow(outputs, Access::WRITE) {
            self.requests.refuse(Error::Denied("an operand lies outside its region, or its key lacks the right".into()))
        } else {
            let mut core = self.core();
            let (devices, transport) = core.devices();
            devices.combine(transport, work, device, operands)
        };
        self.request(started, length, false, ())
    }

    /// Completes once the work has ended.
    pub fn wait_for(&self, work: After<()>) -> Request<'_, ()> {
        self.start((), false, |core, _| {
            let (devices, transport) = core.devices();
            devices.wait_for(transport, work.work)
        })
    }
}
