//! Buffers of each layout, at odd addresses and between guard bytes.

use std::ops::Range;
use std::sync::Arc;

use laneway::{Access, Context, List, Pack, Packed, Region, RegionSlice, Sink, Source, Unpack, Unpacked};

use crate::rig::{assert_same, contents};

pub const GUARD: u8 = 0xa5;

/// Memory that holds a payload in pieces, with guard bytes round each.
#[derive(Clone)]
pub struct Guarded {
    pub region: Arc<Region>,
    pub pieces: Vec<Range<usize>>,
}

impl Guarded {
    /// Room for `length` bytes, cut at each of `cuts` that is within them.
    pub fn new(length: usize, cuts: &[usize], make: impl FnOnce(usize) -> Region) -> Guarded {
        let (mut pieces, mut from, mut gaps) = (Vec::new(), 0, 33 + length % 7);
        for to in cuts.iter().copied().filter(|&cut| cut <= length).chain([length]) {
            pieces.push(from + gaps..to + gaps);
            (from, gaps) = (to, gaps + 3);
        }
        let region = make(length + gaps + 32);
        region.write(0, &vec![GUARD; region.length()]).unwrap();
        Guarded { region: Arc::new(region), pieces }
    }

    pub fn laid_out<L: Layout>(context: &Context, length: usize) -> Guarded {
        Guarded::new(length, &L::cuts(length), |size| context.register(vec![0; size], Access::ALL).unwrap())
    }

    /// Each piece's offset in the region, and the part of a payload of this length that it holds.
    fn places(&self, length: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.pieces.iter().scan(0, move |from, piece| {
            let part = *from..length.min(*from + piece.len());
            *from = part.end;
            Some((piece.start, part))
        })
    }

    pub fn holding(self, payload: &[u8]) -> Guarded {
        self.places(payload.len()).for_each(|(at, part)| self.region.write(at, &payload[part]).unwrap());
        self
    }

    /// Checks that it starts with `payload`, and that nothing else was touched.
    #[track_caller]
    pub fn assert_holds(&self, payload: &[u8]) {
        let mut expected = vec![GUARD; self.region.length()];
        self.places(payload.len()).for_each(|(at, part)| expected[at..][..part.len()].copy_from_slice(&payload[part]));
        assert_same(&contents(&self.region), &expected);
    }

    pub fn ranges(&self) -> Vec<Range<u64>> {
        self.pieces.iter().map(|piece| piece.start as u64..piece.end as u64).collect()
    }

    fn slices(&self) -> impl Iterator<Item = RegionSlice> {
        self.pieces.iter().map(|piece| self.region.slice(piece.clone()).unwrap())
    }
}

pub trait Layout {
    type Source: Source;
    type Sink: Sink;

    fn cuts(_length: usize) -> Vec<usize> {
        Vec::new()
    }

    fn source(memory: &Guarded) -> Self::Source;
    fn sink(memory: &Guarded) -> Self::Sink;
}

pub struct Flat;

impl Layout for Flat {
    type Source = RegionSlice;
    type Sink = RegionSlice;

    fn source(memory: &Guarded) -> RegionSlice {
        memory.slices().next().unwrap()
    }

    fn sink(memory: &Guarded) -> RegionSlice {
        Flat::source(memory)
    }
}

/// A list of about `PIECES` pieces, after an empty one and one of a single byte.
pub struct Scattered<const PIECES: usize>;

impl<const PIECES: usize> Layout for Scattered<PIECES> {
    type Source = List<RegionSlice>;
    type Sink = List<RegionSlice>;

    fn cuts(length: usize) -> Vec<usize> {
        [0].into_iter().chain((1..length).step_by(length / PIECES + 1)).collect()
    }

    fn source(memory: &Guarded) -> List<RegionSlice> {
        List::new(memory.slices())
    }

    fn sink(memory: &Guarded) -> List<RegionSlice> {
        List::new(memory.slices())
    }
}

pub struct Datatype;

impl Layout for Datatype {
    type Source = Packed<Guarded>;
    type Sink = Unpacked<Guarded>;

    fn source(memory: &Guarded) -> Packed<Guarded> {
        Packed::new(memory.clone())
    }

    fn sink(memory: &Guarded) -> Unpacked<Guarded> {
        Unpacked::new(memory.clone())
    }
}

impl Pack for Guarded {
    fn packed_length(&self) -> usize {
        self.pieces[0].len()
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<(), Box<dyn std::error::Error>> {
        assert!(offset + into.len() <= self.pieces[0].len());
        Ok(self.region.read(self.pieces[0].start + offset, into)?)
    }
}

impl Unpack for Guarded {
    fn packed_length(&self) -> usize {
        self.pieces[0].len()
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<(), Box<dyn std::error::Error>> {
        Ok(self.region.write(self.pieces[0].start + offset, from)?)
    }
}
