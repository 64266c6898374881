//! What operations read from and write to.

use std::fmt;
use std::sync::Arc;

use super::Worker;
use crate::memory::{self, Data};
use crate::{Error, Result};

pub(super) mod sealed {
    use super::{Data, Result, Worker};
    use crate::device::Work;

    /// # Safety
    /// The described memory must stay valid, and in place, for as long as the buffer or what [`Buffer::outlast`]
    /// returns exists, wherever it moves, even if it is forgotten. A lent buffer's must stay so until its scope ends.
    pub unsafe trait Buffer: Sized {
        /// Describes the memory if that is one run of host memory, writably if the buffer is a sink.
        /// This is the fast path: with no error to carry, the description stays in registers.
        #[inline(always)]
        fn flat(&mut self) -> Option<Data> {
            None
        }

        /// The same for one run of memory whose class the memory engines have to be asked for, as if it were the host's.
        #[inline(always)]
        fn flat_if_host(&mut self) -> Option<Data> {
            None
        }

        /// Describes memory of any shape.
        fn describe(&mut self) -> Result<Data> {
            self.flat().ok_or_else(|| crate::Error::invalid("the buffer has no memory"))
        }

        /// Describes it as an operation's whole buffer, with the work that must end before it is touched.
        #[inline(always)]
        fn describe_after(&mut self) -> Result<(Data, Option<Work>)> {
            Ok((self.describe()?, None))
        }

        /// The id of the region that all of it lies in, or zero.
        #[inline(always)]
        fn region(&self) -> u64 {
            0
        }

        /// What has to live on when the request is dropped before it is done.
        fn outlast(self) -> Box<dyn Send>;

        /// The worker and the scope that it is lent to.
        #[inline(always)]
        fn loan(&self) -> Option<(&Worker, u64)> {
            None
        }
    }
}

/// What a [`Request`](crate::Request) can hold: a [`Source`], a [`Sink`], or the several of a copy or a reduction.
pub trait Buffer: sealed::Buffer {}

impl<B: sealed::Buffer> Buffer for B {}

/// A buffer that can be sent: `Vec<u8>`, `String`, `Arc<[u8]>`, `&'static [u8]`, `&'static str`, `()` for nothing,
/// [`Raw`], [`List`], [`Packed`](crate::Packed), [`Lent`](crate::Lent), [`After`](crate::After) or [`RegionSlice`](crate::RegionSlice).
pub trait Source: Buffer {}

/// A buffer that can be received into: `Vec<u8>` up to its length, `()` for nothing, [`Raw`], [`List`],
/// [`Unpacked`](crate::Unpacked), [`LentMut`](crate::LentMut), [`After`](crate::After) or [`RegionSlice`](crate::RegionSlice).
pub trait Sink: Buffer {}

macro_rules! owned_bytes {
    ($($(const $size:ident:)? $owner:ty => $pointer:ident),*) => {$(
        // SAFETY: the bytes are on the heap or static, and the owner holds them.
        unsafe impl$(<const $size: usize>)? sealed::Buffer for $owner {
            #[inline(always)]
            fn flat(&mut self) -> Option<Data> {
                // SAFETY: as above.
                Some(unsafe { Data::host(self.$pointer(), self.len()) })
            }

            fn outlast(self) -> Box<dyn Send> {
                Box::new(self)
            }
        }

        impl$(<const $size: usize>)? Source for $owner {}
    )*};
}

owned_bytes!(Vec<u8> => as_mut_ptr, String => as_ptr, Arc<[u8]> => as_ptr, &'static [u8] => as_ptr, &'static str => as_ptr);
owned_bytes!(const N: &'static [u8; N] => as_ptr);

impl Sink for Vec<u8> {}

// SAFETY: there is no memory.
unsafe impl sealed::Buffer for () {
    #[inline(always)]
    fn flat(&mut self) -> Option<Data> {
        Some(Data::EMPTY)
    }

    fn outlast(self) -> Box<dyn Send> {
        Box::new(())
    }
}

impl Source for () {}
impl Sink for () {}

/// Memory that its user answers for, of any kind.
#[derive(Clone, Copy, Debug)]
pub struct Raw {
    address: *const u8,
    /// With [`Raw::UNKNOWN`] folded in, so that the whole travels in two registers.
    length: usize,
}

// SAFETY: it is only a description, and its maker answers for the memory on whichever thread uses it.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

impl Raw {
    /// The memory engines must be asked what kind it is.
    const UNKNOWN: usize = !(isize::MAX as usize);
    /// Stands for any length that memory cannot have.
    const TOO_LONG: Raw = Raw { address: std::ptr::null(), length: usize::MAX };

    /// Host or device memory; the memory engines are asked which.
    ///
    /// # Safety
    /// The memory must stay valid until every request that uses it has completed, even one that is dropped or
    /// cancelled. Until then nothing else may write it, nor read it if it is being received into.
    #[inline]
    pub unsafe fn new(address: *const u8, length: usize) -> Raw {
        if length < Raw::UNKNOWN { Raw { address, length: length | Raw::UNKNOWN } } else { Raw::TOO_LONG }
    }

    /// Memory that the CPU can touch, which saves asking.
    ///
    /// # Safety
    /// As for [`Raw::new`].
    #[inline]
    pub unsafe fn host(address: *const u8, length: usize) -> Raw {
        if length < Raw::UNKNOWN { Raw { address, length } } else { Raw::TOO_LONG }
    }
}

// SAFETY: its maker has promised that the memory outlives the request.
unsafe impl sealed::Buffer for Raw {
    #[inline(always)]
    fn flat(&mut self) -> Option<Data> {
        // SAFETY: as above.
        (!self.address.is_null() && self.length < Raw::UNKNOWN)
            .then(|| unsafe { Data::host(self.address, self.length) })
    }

    #[inline(always)]
    fn flat_if_host(&mut self) -> Option<Data> {
        Raw { length: self.length & !Raw::UNKNOWN, ..*self }.flat().filter(|_| self.length != Raw::TOO_LONG.length)
    }

    fn describe(&mut self) -> Result<Data> {
        let mut as_host = Raw { length: self.length & !Raw::UNKNOWN, ..*self };
        match as_host.flat() {
            Some(data) => Ok(if self.length < Raw::UNKNOWN { data } else { data.of_unknown_class() }),
            None if as_host.length == 0 => Ok(Data::EMPTY),
            None if self.length == Raw::TOO_LONG.length => Err(Error::invalid("a buffer's length overflows `isize`")),
            None => Err(Error::invalid(format_args!("there cannot be {} bytes at the null address", as_host.length))),
        }
    }

    fn outlast(self) -> Box<dyn Send> {
        Box::new(())
    }
}

impl Source for Raw {}
impl Sink for Raw {}

/// Buffers of one kind of memory, gathered on a send and scattered on a receive as if they were one.
pub struct List<B> {
    buffers: Vec<B>,
    /// On the heap, where the core finds it wherever this moves.
    spans: Option<Arc<memory::List>>,
}

impl<B> List<B> {
    /// Joins contiguous buffers, in order.
    pub fn new(buffers: impl IntoIterator<Item = B>) -> List<B> {
        List { buffers: buffers.into_iter().collect(), spans: None }
    }

    /// Takes the buffers back.
    pub fn into_inner(self) -> Vec<B> {
        self.buffers
    }
}

// SAFETY: it holds the buffers and the list of their spans.
unsafe impl<B: sealed::Buffer> sealed::Buffer for List<B> {
    fn describe(&mut self) -> Result<Data> {
        // The buffers cannot change, so a list that is used again is described once.
        let spans = match &self.spans {
            Some(spans) => spans,
            None => {
                let scope = |buffer: &B| buffer.loan().map(|(_, scope)| scope);
                if self.buffers.iter().any(|buffer| scope(buffer) != scope(&self.buffers[0])) {
                    return Err(Error::invalid("a list mixes buffers that different scopes lent"));
                }
                let parts = self.buffers.iter_mut().map(B::describe).collect::<Result<Vec<_>>>()?;
                self.spans.insert(Arc::new(memory::List::join(&parts)?))
            }
        };
        // SAFETY: as above.
        Ok(unsafe { Data::list(spans) })
    }

    fn region(&self) -> u64 {
        let first = self.buffers.first().map_or(0, B::region);
        if self.buffers.iter().all(|buffer| buffer.region() == first) { first } else { 0 }
    }

    fn outlast(self) -> Box<dyn Send> {
        Box::new((self.spans, self.buffers.into_iter().map(B::outlast).collect::<Vec<_>>()))
    }

    fn loan(&self) -> Option<(&Worker, u64)> {
        self.buffers.first()?.loan()
    }
}

impl<B: Source> Source for List<B> {}
impl<B: Sink> Sink for List<B> {}

impl<B: fmt::Debug> fmt::Debug for List<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("List").field(&self.buffers).finish()
    }
}
