//! Buffers of every kind and shape, and requests whatever their buffer.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use laneway_core::{Buffer, Error, Pack, Raw, Request, Unpack};
use laneway_sim::{DeviceBuffer, World};

/// What lies round and between a buffer's parts, and in a buffer that is still to be filled.
pub const BLANK: u8 = 0xb7;
const MARGIN: usize = 256;

/// Up to 4 MiB of bytes that depend on their place and on `seed`.
pub fn noise(seed: usize, length: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut period = vec![0; 65_521];
        fastrand::Rng::with_seed(1).fill(&mut period);
        period.repeat((4 << 20) / period.len() + 2)
    });
    &NOISE[seed * 257 % 65_521..][..length]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Host,
    Device(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// One part, this far past an aligned address.
    Flat(usize),
    /// This many parts, with gaps between them.
    List(usize),
    /// Host memory behind pack and unpack.
    Packed,
}

enum Backing {
    Host(Vec<u8>),
    Device(DeviceBuffer),
}

/// A buffer with margins. Its user keeps it until its request has ended.
pub struct Memory {
    backing: Backing,
    parts: Vec<Range<usize>>,
    pub shape: Shape,
    pub length: usize,
}

impl Memory {
    pub fn blank(world: &World, place: Place, shape: Shape, length: usize) -> Memory {
        let (count, skew) = match shape {
            Shape::Flat(skew) => (1, skew),
            Shape::List(count) => (count, 0),
            Shape::Packed => (1, 0),
        };
        let blank = vec![BLANK; length + skew + count * 3 + 3 * MARGIN];
        let backing = match place {
            Place::Host => Backing::Host(blank),
            Place::Device(number) => {
                let buffer = world.device_buffer(number, blank.len());
                buffer.write(&blank);
                Backing::Device(buffer)
            }
        };
        let mut memory = Memory { backing, parts: Vec::new(), shape, length };
        let start = memory.base().align_offset(MARGIN) + MARGIN + skew;
        let part = |at| start + at * 3 + length * at / count..start + at * 3 + length * (at + 1) / count;
        memory.parts = (0..count).map(part).collect();
        memory
    }

    pub fn holding(world: &World, place: Place, shape: Shape, bytes: &[u8]) -> Memory {
        let mut memory = Memory::blank(world, place, shape, bytes.len());
        memory.fill(bytes);
        memory
    }

    pub fn fill(&mut self, mut bytes: &[u8]) {
        let mut fill = |image: &mut [u8]| {
            self.parts
                .iter()
                .for_each(|part| image[part.clone()].copy_from_slice(bytes.split_off(..part.len()).unwrap()))
        };
        match &mut self.backing {
            Backing::Host(image) => fill(image),
            Backing::Device(buffer) => buffer.with(fill),
        }
    }

    fn base(&self) -> *mut u8 {
        match &self.backing {
            Backing::Host(bytes) => bytes.as_ptr().cast_mut(),
            Backing::Device(buffer) => buffer.address(),
        }
    }

    fn view<T>(&self, visit: impl FnOnce(&[u8]) -> T) -> T {
        match &self.backing {
            Backing::Host(image) => visit(image),
            Backing::Device(buffer) => buffer.with(|image| visit(image)),
        }
    }

    /// Its first byte.
    pub fn address(&self) -> *mut u8 {
        self.base().wrapping_add(self.parts[0].start)
    }

    /// Where its parts lie, counted from its first byte.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let start = self.parts[0].start;
        self.parts.iter().map(|part| (part.start - start) as u64..(part.end - start) as u64).collect()
    }

    /// Its bytes, once its margins are found whole.
    #[track_caller]
    pub fn read(&self) -> Vec<u8> {
        let (bytes, is_whole) = self.view(|image| {
            let (mut bytes, mut is_whole, mut end) = (Vec::with_capacity(self.length), true, 0);
            for part in &self.parts {
                bytes.extend_from_slice(&image[part.clone()]);
                is_whole &= is_blank(&image[std::mem::replace(&mut end, part.end)..part.start]);
            }
            (bytes, is_whole && is_blank(&image[end..]))
        });
        assert!(is_whole, "bytes outside a buffer were written");
        bytes
    }

    /// Some bytes of a flat buffer.
    #[allow(dead_code, reason = "only the simulator, which shares this file, calls it")]
    pub fn peek(&self, range: Range<usize>) -> Vec<u8> {
        self.view(|image| image[self.parts[0].clone()][range].to_vec())
    }

    /// Whether its first byte has been written.
    #[allow(dead_code, reason = "only the simulator, which shares this file, calls it")]
    pub fn is_begun(&self) -> bool {
        self.view(|image| image[self.parts[0].start] != BLANK)
    }

    /// Makes any later use show. The world notices it in device memory; host memory is blanked, and handed back to be
    /// looked at again.
    pub fn retire(mut self) -> Option<Memory> {
        let Backing::Host(image) = &mut self.backing else { return None };
        image.fill(BLANK);
        Some(self)
    }

    pub fn parts(&self) -> Vec<Raw> {
        // SAFETY: its user keeps the memory until its request has ended.
        self.parts.iter().map(|part| unsafe { Raw::new(self.base().wrapping_add(part.start), part.len()) }).collect()
    }

    pub fn datatype(&self) -> Datatype {
        Datatype { address: self.address().expose_provenance(), length: self.length }
    }
}

pub fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| chunk == &[BLANK; 4096][..chunk.len()])
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: impl std::fmt::Display) {
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{what}: found {} bytes and expected {}; the first wrong one is at {at:?}", found.len(), expected.len());
    }
}

/// A [`Memory`] that packs to its own bytes.
pub struct Datatype {
    address: usize,
    length: usize,
}

impl Datatype {
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it is host memory, which its user keeps and leaves alone until its request has ended.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.address), self.length) }
    }
}

impl Pack for Datatype {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<(), Box<dyn std::error::Error>> {
        into.copy_from_slice(&self.bytes()[offset..][..into.len()]);
        Ok(())
    }
}

impl Unpack for Datatype {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<(), Box<dyn std::error::Error>> {
        self.bytes()[offset..][..from.len()].copy_from_slice(from);
        Ok(())
    }
}

/// An outcome without its buffer.
#[derive(Clone, Debug)]
pub struct Ended {
    pub error: Option<Error>,
    pub length: usize,
    pub value: u64,
}

pub type Pending<'w> = Box<dyn AnyRequest<'w> + 'w>;

pub trait AnyRequest<'w> {
    fn is_done(&self) -> bool;
    fn cancel(&self);
    #[allow(dead_code, reason = "the simulator, which shares this file, uses it")]
    fn timeout(self: Box<Self>, limit: Duration) -> Pending<'w>;
    /// Takes the outcome of a request that is done.
    fn end(self: Box<Self>) -> Ended;
}

impl<'w, B: Buffer + 'w> AnyRequest<'w> for Request<'w, B> {
    fn is_done(&self) -> bool {
        Request::is_done(self)
    }

    fn cancel(&self) {
        Request::cancel(self)
    }

    fn timeout(self: Box<Self>, limit: Duration) -> Pending<'w> {
        Box::new(Request::timeout(*self, limit))
    }

    fn end(self: Box<Self>) -> Ended {
        assert!(Request::is_done(&self));
        match self.wait() {
            Ok(it) => Ended { error: None, length: it.length, value: it.value },
            Err(it) => Ended { error: Some(it.error), length: it.length, value: it.value },
        }
    }
}

/// Posts on a [`Memory`] in its own shape: `post!(from memory, |it| endpoint.send(1, it))`, or `into` for a sink.
macro_rules! post {
    (from $($rest:tt)*) => { post!(Packed $($rest)*) };
    (into $($rest:tt)*) => { post!(Unpacked $($rest)*) };
    ($codec:ident $memory:expr, |$buffer:ident| $post:expr) => {
        match $memory.shape {
            $crate::memory::Shape::Flat(_) => {
                let $buffer = $memory.parts()[0];
                Box::new($post) as $crate::memory::Pending
            }
            $crate::memory::Shape::List(_) => {
                let $buffer = laneway::List::new($memory.parts());
                Box::new($post)
            }
            $crate::memory::Shape::Packed => {
                let $buffer = laneway::$codec::new($memory.datatype());
                Box::new($post)
            }
        }
    };
}
