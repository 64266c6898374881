//! A description of a user's buffer, and the CPU's copies into and out of it.

mod classes;
mod codec;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

pub(crate) use classes::Classes;
pub(crate) use codec::Codec;
use codec::run;
pub use codec::{Pack, Unpack};
use laneway_plugin_api::Span;
use smallvec::{SmallVec, smallvec};

use super::{copy, copy_shared};
use crate::{Error, Result};

pub(crate) type Spans = SmallVec<[Span; 2]>;

/// What a list's description points to.
pub(crate) struct List {
    /// None is empty.
    spans: Vec<Span>,
    /// The list's length up to the end of each span.
    ends: Vec<usize>,
    class: u32,
    /// The shape of its span, if it has only one.
    shape_of_one: Shape,
}

impl List {
    pub fn new(spans: impl IntoIterator<Item = Span>) -> Result<List> {
        let mut spans: Vec<_> = spans.into_iter().collect();
        // These two loops have no branches, which is several times faster.
        if spans.iter().fold(0, |all, span| all | span.length.wrapping_sub(1)) > isize::MAX as usize {
            spans.retain(|span| span.length > 0);
        }
        let (mut total, mut all) = (0_usize, 0);
        let end = |span: &Span| {
            total = total.wrapping_add(span.length);
            all |= total | span.length;
            total
        };
        let ends = spans.iter().map(end).collect();
        if all > isize::MAX as usize {
            return Err(Error::invalid("the lengths in a list overflow when added up"));
        }
        Ok(List { spans, ends, class: HOST, shape_of_one: Shape::Shared })
    }

    /// The list of contiguous buffers.
    pub fn join(parts: &[Data]) -> Result<List> {
        if parts.iter().any(|part| !matches!(part.shape, Shape::Contiguous | Shape::Shared)) {
            return Err(Error::invalid("a list can hold only contiguous buffers"));
        }
        let class = if parts.iter().all(Data::is_host) { HOST } else { UNKNOWN };
        let is_shared = parts.iter().any(|part| part.shape == Shape::Shared);
        let shape_of_one = if is_shared { Shape::Shared } else { Shape::Contiguous };
        Ok(List {
            class,
            shape_of_one,
            ..List::new(parts.iter().map(|part| Span { address: part.address, length: part.length }))?
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
enum Shape {
    Contiguous,
    /// Contiguous, and part of a region. Others may write it at any time, so it never becomes a slice.
    Shared,
    List,
    Packed,
}

/// A buffer. Whoever makes one keeps what it points to valid, and to the core alone, until its request completes.
#[derive(Clone, Copy, Debug)]
pub struct Data {
    /// The bytes, a [`List`] or a [`Codec`].
    address: *mut u8,
    pub(crate) length: usize,
    shape: Shape,
    /// An index into the worker's [`Classes`].
    class: u32,
}

// SAFETY: the buffers behind it are `Send`, and only one worker touches them.
unsafe impl Send for Data {}

const HOST: u32 = 0;
const UNKNOWN: u32 = 1 << 16;

impl Data {
    pub(crate) const EMPTY: Data =
        Data { address: ptr::dangling_mut(), length: 0, shape: Shape::Contiguous, class: HOST };

    /// # Safety
    /// The memory must stay valid as long as the description is used.
    #[inline]
    pub(crate) unsafe fn host(address: *const u8, length: usize) -> Data {
        Data { address: address.cast_mut(), length, ..Data::EMPTY }
    }

    /// # Safety
    /// The memory must stay valid as long as the description is used.
    #[inline]
    pub(crate) unsafe fn shared(Span { address, length }: Span) -> Data {
        Data { address, length, shape: Shape::Shared, class: HOST }
    }

    /// # Safety
    /// The list and its memory must stay valid, and in place, as long as the description is used.
    pub(crate) unsafe fn list(list: &List) -> Data {
        let length = list.ends.last().copied().unwrap_or(0);
        match list.spans[..] {
            [] => Data::EMPTY,
            [only] => Data { address: only.address, length, shape: list.shape_of_one, class: list.class },
            _ => Data { address: ptr::from_ref(list).cast_mut().cast(), length, shape: Shape::List, class: list.class },
        }
    }

    /// # Safety
    /// The codec and its datatype must stay valid, and in place, as long as the description is used.
    pub(crate) unsafe fn packed(codec: &Codec, length: usize) -> Data {
        Data { address: ptr::from_ref(codec).cast_mut().cast(), length, shape: Shape::Packed, class: HOST }
    }

    /// A copy made field by field. Handing that to a call off the short path lets the original stay in registers.
    #[inline(always)]
    pub(crate) fn rebuilt(self) -> Data {
        Data { address: self.address, length: self.length, shape: self.shape, class: self.class }
    }

    /// The same memory, of a class that the memory engines must be asked for.
    #[inline]
    pub(crate) fn of_unknown_class(self) -> Data {
        Data { class: UNKNOWN, ..self }
    }

    #[inline]
    pub(crate) fn of_the_class_of(self, other: &Data) -> Data {
        Data { class: other.class, ..self }
    }

    /// The place of its class among the worker's [`Classes`].
    #[inline]
    pub(crate) fn class_index(&self) -> u32 {
        self.class
    }

    #[inline]
    pub(crate) fn of_class_index(self, class: u32) -> Data {
        Data { class, ..self }
    }

    /// The address, if it is one run of memory of any class.
    #[inline]
    pub(crate) fn run(&self) -> Option<*mut u8> {
        matches!(self.shape, Shape::Contiguous | Shape::Shared).then_some(self.address)
    }

    /// Whether it is one run of memory, not empty, that begins in `allocation`.
    #[inline]
    pub(crate) fn lies_in(&self, allocation: Span) -> bool {
        let offset = self.address.addr().wrapping_sub(allocation.address.addr());
        self.shape == Shape::Contiguous && self.length > 0 && offset < allocation.length
    }

    #[inline]
    pub(crate) fn has_unknown_class(&self) -> bool {
        self.class == UNKNOWN
    }

    #[inline]
    pub(crate) fn is_host(&self) -> bool {
        self.class == HOST
    }

    #[inline]
    pub(crate) fn is_packed(&self) -> bool {
        self.shape == Shape::Packed
    }

    /// Whether it is spans of host memory, which a link can read or write.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.is_host() && !self.is_packed()
    }

    /// Whether a payload of this length can land in it straight from a link.
    pub(crate) fn can_take(&self, length: usize) -> bool {
        self.is_plain() && self.length >= length
    }

    /// The address, if it is one run of host memory that nothing else changes.
    #[inline]
    pub(crate) fn flat(&self) -> Option<*mut u8> {
        (self.shape as u32 | self.class == 0).then_some(self.address)
    }

    /// The bytes, if they are one run of host memory.
    #[inline(always)]
    pub(crate) fn as_bytes(&self) -> Option<&[u8]> {
        // SAFETY: the maker keeps the memory valid, and never gives a null address.
        Some(unsafe { std::slice::from_raw_parts(self.flat()?, self.length) })
    }

    fn as_list(&self) -> Option<&List> {
        // SAFETY: the maker keeps the list valid.
        (self.shape == Shape::List).then(|| unsafe { &*self.address.cast::<List>() })
    }

    /// Calls `visit` with each run of memory in a range, and the run's offset within that range.
    #[inline]
    fn each_span(&self, offset: usize, length: usize, visit: impl FnMut(Span, usize)) {
        self.first_each_span(offset, length, usize::MAX, visit);
    }

    /// The same, for at most `count` runs.
    #[inline]
    fn first_each_span(&self, offset: usize, length: usize, count: usize, mut visit: impl FnMut(Span, usize)) {
        debug_assert!(!self.is_packed() && offset + length <= self.length);
        let Some(list) = self.as_list() else {
            return visit(Span { address: self.address.wrapping_add(offset), length }, 0);
        };
        let first = list.ends.partition_point(|&end| end <= offset);
        let mut done = 0;
        for (span, &end) in list.spans[first..].iter().zip(&list.ends[first..]).take(count) {
            if done == length {
                break;
            }
            let skip = offset + done - (end - span.length);
            let part = (span.length - skip).min(length - done);
            visit(Span { address: span.address.wrapping_add(skip), length: part }, done);
            done += part;
        }
    }

    /// Lays a buffer that is not packed beside ranges that are as long together, and calls `visit` with the address, the
    /// offset and the length of each part that is one run in both.
    #[inline]
    pub(crate) fn pair_with(&self, ranges: &[(u64, u64)], mut visit: impl FnMut(*mut u8, u64, u64)) {
        self.with_spans(0, self.length, |spans| {
            let (mut spans, mut address, mut room) = (spans.iter(), ptr::null_mut(), 0);
            for &(mut offset, mut left) in ranges {
                while left > 0 {
                    if room == 0 {
                        let Some(span) = spans.next() else { return };
                        (address, room) = (span.address, span.length as u64);
                    }
                    let length = left.min(room);
                    visit(address, offset, length);
                    (address, room) = (address.wrapping_add(length as usize), room - length);
                    (offset, left) = (offset + length, left - length);
                }
            }
        })
    }

    /// The runs of memory in a range of a buffer that is not packed.
    pub(crate) fn spans(&self, offset: usize, length: usize) -> Spans {
        self.first_spans(offset, length, usize::MAX)
    }

    /// Calls `read` with the same, which are not copied if they are all of a list.
    #[inline(always)]
    pub(crate) fn with_spans<R>(&self, offset: usize, length: usize, read: impl FnOnce(&[Span]) -> R) -> R {
        let (one, some);
        read(match self.as_list() {
            None => {
                one = [Span { address: self.address.wrapping_add(offset), length }];
                &one
            }
            Some(list) if length == self.length => &list.spans,
            Some(_) => {
                some = self.spans(offset, length);
                &some
            }
        })
    }

    pub(crate) fn first_spans(&self, offset: usize, length: usize, count: usize) -> Spans {
        if let Some(list) = self.as_list().filter(|list| length == self.length && list.spans.len() <= count) {
            return Spans::from_slice(&list.spans);
        }
        let mut spans = smallvec![];
        self.first_each_span(offset, length, count, |span, _| spans.push(span));
        spans
    }

    /// Copies a host buffer into another of the same length, packed or not.
    pub(crate) fn copy_to(&self, other: &Data) -> Result<()> {
        if self.is_packed() || other.is_packed() {
            return other.fill(0, &self.to_vec(0, self.length)?);
        }
        assert!(self.is_host() && other.is_host() && self.length == other.length);
        // SAFETY: the makers keep both valid, and each span of one lies within the length of the other.
        self.each_span(0, self.length, |span, at| unsafe { other.write(at, span) });
        Ok(())
    }

    /// Like [`Data::write`], for any buffer. Says whether it was a plain one.
    #[inline(always)]
    pub(crate) unsafe fn try_write(&self, offset: usize, from: Span) -> bool {
        // SAFETY: the caller vouches for the range and the source.
        unsafe {
            if let Some(first) = self.flat() {
                copy(from.address, first.add(offset), from.length);
                return true;
            }
            crate::cold();
            self.is_plain().then(|| self.rebuilt().write(offset, from)).is_some()
        }
    }

    /// Copies a range of a [plain](Data::is_plain) buffer out.
    ///
    /// # Safety
    /// The range must lie within the buffer, and `into` must be writable for its length.
    #[inline]
    pub(crate) unsafe fn read(&self, offset: usize, into: Span) {
        // SAFETY: the maker keeps the spans valid, and the caller vouches for the rest.
        self.each_span(offset, into.length, |span, at| unsafe {
            copy_shared(span.address, into.address.add(at), span.length)
        });
    }

    /// Copies into a range of a [plain](Data::is_plain) buffer.
    ///
    /// # Safety
    /// The range must lie within the buffer, and `from` must be readable for its length.
    #[inline(never)]
    pub(crate) unsafe fn write(&self, offset: usize, from: Span) {
        // SAFETY: the maker keeps the spans valid, and the caller vouches for the rest.
        self.each_span(offset, from.length, |span, at| unsafe {
            copy_shared(from.address.add(at), span.address, span.length)
        });
    }

    /// A copy of a range of a host buffer, packed or not.
    pub(crate) fn to_vec(self, offset: usize, length: usize) -> Result<Vec<u8>> {
        assert!(self.is_host() && offset + length <= self.length);
        let mut bytes = vec![0; length];
        match self.codec() {
            // SAFETY: the maker leaves the datatype to the core.
            Some(&Codec::Pack(datatype)) => run("pack", || unsafe { (*datatype).pack(offset, &mut bytes) })?,
            Some(Codec::Unpack(_)) => return Err(Error::invalid("this buffer can only be received into")),
            // SAFETY: the range was checked, and the vector has its length.
            None => unsafe { self.read(offset, Span { address: bytes.as_mut_ptr(), length }) },
        }
        Ok(bytes)
    }

    /// Fills a range of a host buffer, packed or not.
    #[inline]
    pub(crate) fn fill(&self, offset: usize, from: &[u8]) -> Result<()> {
        assert!(self.is_host() && offset + from.len() <= self.length);
        match self.codec() {
            // SAFETY: the maker leaves the datatype to the core.
            Some(&Codec::Unpack(datatype)) => run("unpack", || unsafe { (*datatype).unpack(offset, from) })?,
            Some(Codec::Pack(_)) => return Err(Error::invalid("this buffer can only be sent")),
            // SAFETY: the range was checked, and the slice is only read.
            None => unsafe { self.write(offset, Span { address: from.as_ptr().cast_mut(), length: from.len() }) },
        }
        Ok(())
    }

    /// After a range was packed: an offset in it at which the datatype has an element's end, if it says.
    pub(crate) fn boundary(&self) -> Option<usize> {
        let &Codec::Pack(datatype) = self.codec()? else { return None };
        // SAFETY: the maker leaves the datatype to the core.
        catch_unwind(AssertUnwindSafe(|| unsafe { (*datatype).boundary() })).ok()?
    }

    /// Before a range is unpacked: passes on the sender's [boundary](Data::boundary).
    pub(crate) fn note_boundary(&self, offset: usize) {
        if let Some(&Codec::Unpack(datatype)) = self.codec() {
            // SAFETY: the maker leaves the datatype to the core.
            drop(catch_unwind(AssertUnwindSafe(|| unsafe { (*datatype).note_boundary(offset) })));
        }
    }

    #[inline]
    fn codec(&self) -> Option<&Codec> {
        // SAFETY: the maker keeps the codec valid.
        self.is_packed().then(|| unsafe { &*self.address.cast::<Codec>() })
    }
}
