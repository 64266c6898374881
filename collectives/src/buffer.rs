//! What collectives read from and write to.

use half::{bf16, f16};
use laneway::{Class, Context, Element};

pub(crate) mod sealed {
    use super::{Element, Memory};

    /// # Safety
    /// The type is as wide as its element, and every pattern of bits is one of its values.
    pub unsafe trait Number {
        const ELEMENT: Element;
    }

    /// # Safety
    /// The memory must stay valid, writable and in place for as long as the buffer exists, wherever it moves, even if
    /// it is forgotten.
    pub unsafe trait Buffer {
        fn memory(&mut self) -> Memory;
    }

    pub trait Buffers {
        fn element(&self) -> Element;

        /// The input and the output.
        fn memories(&mut self) -> [Memory; 2];
    }
}

/// A buffer's place, and its length in elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Memory {
    pub(crate) address: *mut u8,
    pub(crate) count: usize,
    is_known_as_host: bool,
}

// SAFETY: it is only a description; whoever holds the buffer answers for the memory.
unsafe impl Send for Memory {}

impl Memory {
    pub(crate) const EMPTY: Memory = Memory { address: std::ptr::null_mut(), count: 0, is_known_as_host: true };

    /// The class of the device that holds it, unless that is the host.
    #[inline(always)]
    fn device(self, context: &Context) -> Option<Class> {
        let class = (!self.is_known_as_host && self.count > 0).then(|| context.class_of(self.address))?;
        (!class.is_host()).then_some(Class { flags: 0, ..class })
    }

    /// Checks an input and an output, and returns their device.
    #[inline(always)]
    pub(crate) fn check(both: [Memory; 2], width: usize, context: &Context) -> Result<Option<Class>, &'static str> {
        let end = |memory: Memory| {
            let length = memory.count.checked_mul(width).filter(|&length| length <= isize::MAX as usize)?;
            let start = memory.address.addr();
            start.checked_add(length).filter(|_| length == 0 || (start != 0 && start & (width - 1) == 0))
        };
        let [input, output] = both;
        let (Some(input_end), Some(output_end)) = (end(input), end(output)) else {
            return Err("a buffer is null, misaligned or longer than memory can be");
        };
        if input == output || output.count == 0 {
            return Ok(input.device(context));
        }
        if input.count == 0 {
            return Ok(output.device(context));
        }
        if input.address.addr() < output_end && output.address.addr() < input_end {
            return Err("the input and the output overlap; pass one buffer to work in place");
        }
        let device = input.device(context);
        if device == output.device(context) {
            Ok(device)
        } else {
            Err("the input and the output are on different devices")
        }
    }
}

/// An element: an integer of 8 to 64 bits, [`f16`](struct@f16), [`bf16`], `f32` or `f64`.
pub trait Number: sealed::Number + Copy + Send + 'static {}

macro_rules! numbers {
    ($($number:ty => $element:expr),*) => {$(
        // SAFETY: it is plain bits, of the width that is checked below.
        unsafe impl sealed::Number for $number {
            const ELEMENT: Element = $element;
        }

        const _: () = assert!($element.width() == size_of::<$number>());

        impl Number for $number {}
    )*};
}

numbers!(u8 => Element::U8, u16 => Element::U16, u32 => Element::U32, u64 => Element::U64);
numbers!(i8 => Element::I8, i16 => Element::I16, i32 => Element::I32, i64 => Element::I64);
numbers!(f16 => Element::F16, bf16 => Element::Bf16, f32 => Element::F32, f64 => Element::F64);
numbers!(usize => if usize::BITS == 64 { Element::U64 } else { Element::U32 });
numbers!(isize => if isize::BITS == 64 { Element::I64 } else { Element::I32 });

/// A run of numbers: a `Vec`, up to its length, or a [`RawSlice`].
pub trait Buffer: sealed::Buffer + Send + 'static {
    /// Its elements.
    type Number: Number;
}

// SAFETY: the elements are on the heap, and the vector holds them.
unsafe impl<T: Number> sealed::Buffer for Vec<T> {
    #[inline]
    fn memory(&mut self) -> Memory {
        Memory { address: self.as_mut_ptr().cast(), count: self.len(), is_known_as_host: true }
    }
}

impl<T: Number> Buffer for Vec<T> {
    type Number = T;
}

/// Numbers that their user answers for, in memory of any kind.
#[derive(Clone, Copy, Debug)]
pub struct RawSlice<T> {
    address: *const T,
    count: usize,
    is_known_as_host: bool,
}

// SAFETY: it is only a description, and its maker answers for the memory on whichever thread uses it.
unsafe impl<T: Number> Send for RawSlice<T> {}
// SAFETY: as above.
unsafe impl<T: Number> Sync for RawSlice<T> {}

impl<T: Number> RawSlice<T> {
    /// `count` numbers in host or device memory; the memory engines are asked which.
    ///
    /// # Safety
    /// The memory must stay valid until every collective that uses it has ended, even one that is dropped. Until then
    /// nothing else may write it, nor read it if it is an output. Only an output need be writable.
    #[inline]
    pub unsafe fn new(address: *const T, count: usize) -> RawSlice<T> {
        RawSlice { address, count, is_known_as_host: false }
    }

    /// Numbers that the CPU can touch, which saves asking.
    ///
    /// # Safety
    /// As for [`RawSlice::new`].
    #[inline]
    pub unsafe fn host(address: *const T, count: usize) -> RawSlice<T> {
        RawSlice { address, count, is_known_as_host: true }
    }
}

// SAFETY: its maker has promised that the memory outlives the collective.
unsafe impl<T: Number> sealed::Buffer for RawSlice<T> {
    #[inline]
    fn memory(&mut self) -> Memory {
        Memory { address: self.address.cast_mut().cast(), count: self.count, is_known_as_host: self.is_known_as_host }
    }
}

impl<T: Number> Buffer for RawSlice<T> {
    type Number = T;
}

/// An input and an output whose type of element is known only as the program runs. If they are equal, it works in place.
#[derive(Clone, Copy)]
pub struct RawBuffers {
    element: Element,
    memories: [Memory; 2],
}

impl RawBuffers {
    /// No elements at all.
    pub const EMPTY: RawBuffers = RawBuffers { element: Element::U8, memories: [Memory::EMPTY; 2] };

    /// Each is the address of some elements, and their count. The memory engines are asked where they lie.
    ///
    /// # Safety
    /// As for [`RawSlice::new`].
    #[inline]
    pub unsafe fn new(element: Element, input: (*mut u8, usize), output: (*mut u8, usize)) -> RawBuffers {
        let memories = [input, output].map(|(address, count)| Memory { address, count, is_known_as_host: false });
        RawBuffers { element, memories }
    }

    /// The same for memory that the CPU can touch, which saves asking.
    ///
    /// # Safety
    /// As for [`RawSlice::new`].
    #[inline]
    pub unsafe fn host(element: Element, input: (*mut u8, usize), output: (*mut u8, usize)) -> RawBuffers {
        let memories = [input, output].map(|(address, count)| Memory { address, count, is_known_as_host: true });
        RawBuffers { element, memories }
    }
}

impl sealed::Buffers for RawBuffers {
    #[inline]
    fn element(&self) -> Element {
        self.element
    }

    #[inline]
    fn memories(&mut self) -> [Memory; 2] {
        self.memories
    }
}

/// A collective's memory: one [`Buffer`] to work in place, a pair `(input, output)` whose input stays as it is, or
/// [`RawBuffers`].
pub trait Buffers: sealed::Buffers + Send + 'static {}

impl<B: Buffer> sealed::Buffers for B {
    #[inline]
    fn element(&self) -> Element {
        <B::Number as sealed::Number>::ELEMENT
    }

    #[inline]
    fn memories(&mut self) -> [Memory; 2] {
        [self.memory(); 2]
    }
}

impl<I: Buffer, O: Buffer<Number = I::Number>> sealed::Buffers for (I, O) {
    #[inline]
    fn element(&self) -> Element {
        <I::Number as sealed::Number>::ELEMENT
    }

    #[inline]
    fn memories(&mut self) -> [Memory; 2] {
        [self.0.memory(), self.1.memory()]
    }
}

impl Buffers for RawBuffers {}
impl<B: Buffer> Buffers for B {}
impl<I: Buffer, O: Buffer<Number = I::Number>> Buffers for (I, O) {}
