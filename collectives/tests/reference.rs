//! Each collective as plain sequential code, and the comparison with it.

use std::fmt::Debug;

use laneway_collectives::{Buffers, Collective, Group, Number, Reduce, bf16, f16};

pub const REDUCTIONS: [Reduce; 4] = [Reduce::Sum, Reduce::Product, Reduce::Minimum, Reduce::Maximum];

pub trait Plain: Number + PartialOrd + Debug + Default {
    /// A value whose sums and products among nine ranks do not depend on their order.
    fn tame(bits: u64) -> Self;
    fn wild(bits: u64) -> Self;
    fn bits(self) -> u64;
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;

    fn combine(self, reduce: Reduce, right: Self) -> Self {
        match reduce {
            Reduce::Sum => self.add(right),
            Reduce::Product => self.multiply(right),
            Reduce::Minimum if right < self => right,
            Reduce::Maximum if right > self => right,
            _ => self,
        }
    }
}

macro_rules! plain {
    ($($number:ty),*: $tame:expr, $wild:expr, $bits:expr, $add:expr, $multiply:expr) => {$(
        #[allow(clippy::unnecessary_cast, reason = "it is needless for only some of the types")]
        impl Plain for $number {
            fn tame(bits: u64) -> Self { ($tame as fn(u64) -> Self)(bits) }
            fn wild(bits: u64) -> Self { ($wild as fn(u64) -> Self)(bits) }
            fn bits(self) -> u64 { ($bits as fn(Self) -> u64)(self) }
            fn add(self, other: Self) -> Self { ($add as fn(Self, Self) -> Self)(self, other) }
            fn multiply(self, other: Self) -> Self { ($multiply as fn(Self, Self) -> Self)(self, other) }
        }
    )*};
}

fn power_of_two(bits: u64) -> f32 {
    [-2.0, -1.0, -0.5, 0.5, 1.0, 2.0][(bits % 6) as usize]
}

plain!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize:
    |it| it as _, |it| it as _, |it| it as _, Self::wrapping_add, Self::wrapping_mul);
plain!(f32, f64: |it| power_of_two(it) as _, |it| Self::from_bits(it as _), |it| it.to_bits() as _,
    |a, b| a + b, |a, b| a * b);
plain!(f16, bf16: |it| Self::from_f32(power_of_two(it)), |it| Self::from_bits(it as _), |it| it.to_bits() as _,
    |a, b| Self::from_f32(a.to_f32() + b.to_f32()), |a, b| Self::from_f32(a.to_f32() * b.to_f32()));

/// Calls a generic function for every type of element.
macro_rules! for_every_number {
    ($function:ident $arguments:tt) => {
        for_every_number!($function $arguments: u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64);
        for_every_number!($function $arguments: laneway_collectives::f16, laneway_collectives::bf16);
    };
    ($function:ident $arguments:tt: $($number:ty),*) => { $($function::<$number> $arguments;)* };
}
pub(crate) use for_every_number;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Which {
    Broadcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    Allgather,
    AllToAll,
    Gather,
    Scatter,
}

/// A collective, which every rank can work out alone.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub which: Which,
    pub reduce: Reduce,
    /// The elements in a block, or with `is_varying` the most.
    pub count: usize,
    pub is_varying: bool,
    pub is_in_place: bool,
    pub seed: u64,
}

impl Case {
    pub fn allreduce(reduce: Reduce, count: usize) -> Case {
        Case { which: Which::Allreduce, reduce, count, is_varying: false, is_in_place: false, seed: count as u64 }
    }

    /// Every collective in every form. Odd ranks work in place where even ones do not.
    pub fn all(count: usize, rank: usize) -> impl Iterator<Item = Case> {
        use Which::*;
        let of_blocks = [ReduceScatter, Allgather, AllToAll, Gather, Scatter];
        let plain = [Broadcast, Reduce, Allreduce].into_iter().chain(of_blocks).map(|which| (which, false));
        let forms = plain.chain(of_blocks.map(|which| (which, true)));
        forms.flat_map(|form| [form; 2]).enumerate().map(move |(at, (which, is_varying))| {
            let (reduce, is_in_place) = (REDUCTIONS[(at + count) % 4], (at + rank) % 2 == 1);
            Case { which, reduce, count, is_varying, is_in_place, seed: (at + count) as u64 }
        })
    }

    fn root(self, size: usize) -> usize {
        self.seed as usize % size
    }

    /// The length of the block that goes from one rank to another. It is symmetric, so that it suits working in place.
    fn length(self, from: usize, to: usize) -> usize {
        let key = match self.which {
            _ if !self.is_varying => return self.count,
            Which::ReduceScatter | Which::Scatter => to,
            Which::Allgather | Which::Gather => from,
            _ => from * to + from + to,
        };
        [self.count, 0, self.count / 2, self.count.min(1)][(key + self.seed as usize) % 4]
    }

    fn block<T: Plain>(self, from: usize, to: usize) -> Vec<T> {
        let to = if matches!(self.which, Which::ReduceScatter | Which::AllToAll | Which::Scatter) { to } else { 0 };
        let mut random = fastrand::Rng::with_seed((self.seed << 32) + (from << 16) as u64 + to as u64);
        (0..self.length(from, to)).map(|_| T::tame(random.u64(..))).collect()
    }

    /// A rank's input and output as they are before, and its output after. In place the input is empty.
    pub fn data<T: Plain>(self, rank: usize, size: usize) -> [Vec<T>; 3] {
        let (root, own) = (self.root(size), || self.block::<T>(rank, rank));
        let combine = |left: Vec<T>, right: Vec<T>| {
            left.iter().zip(right).map(|(left, right)| left.combine(self.reduce, right)).collect()
        };
        let total = || (0..size).map(|from| self.block(from, rank)).reduce(combine).unwrap();
        let row = |middle: Vec<T>| {
            (0..size).flat_map(|to| if to == rank { middle.clone() } else { self.block(rank, to) }).collect()
        };
        let column = || (0..size).flat_map(|from| self.block(from, rank)).collect();
        let blank = |from| if from == rank { own() } else { vec![T::default(); self.length(from, rank)] };
        let (input, output): (Vec<T>, Vec<T>) = match (self.which, self.is_in_place) {
            (Which::Broadcast, _) => (own(), self.block(root, root)),
            (Which::Reduce | Which::Gather, true) if rank != root => (own(), own()),
            (Which::Reduce | Which::Gather, false) if rank != root => (own(), Vec::new()),
            (Which::Scatter, _) if rank != root => {
                (vec![T::default(); self.length(root, rank)], self.block(root, rank))
            }
            (Which::Scatter, true) => (row(own()), row(own())),
            (Which::Scatter, false) => (row(own()), own()),
            (Which::Reduce | Which::Allreduce, _) => (own(), total()),
            (Which::ReduceScatter, true) => (row(own()), row(total())),
            (Which::ReduceScatter, false) => (row(own()), total()),
            (Which::Allgather | Which::Gather, true) => ((0..size).flat_map(blank).collect(), column()),
            (Which::Allgather | Which::Gather, false) => (own(), column()),
            (Which::AllToAll, _) => (row(own()), column()),
        };
        if self.is_in_place { [Vec::new(), input, output] } else { [input, vec![T::default(); output.len()], output] }
    }

    pub fn start<'g, B: Buffers>(self, group: &'g Group, buffers: B) -> Collective<'g, B> {
        let (rank, size) = (group.rank(), group.size());
        let sent: Vec<_> = (0..size).map(|to| self.length(rank, to)).collect();
        let received: Vec<_> = (0..size).map(|from| self.length(from, rank)).collect();
        match (self.which, self.is_varying) {
            (Which::Broadcast, _) => group.broadcast(self.root(size), buffers),
            (Which::Reduce, _) => group.reduce(self.root(size), self.reduce, buffers),
            (Which::Allreduce, _) => group.allreduce(self.reduce, buffers),
            (Which::ReduceScatter, false) => group.reduce_scatter(self.reduce, buffers),
            (Which::ReduceScatter, true) => group.reduce_scatter_varying(self.reduce, &sent, buffers),
            (Which::Allgather, false) => group.allgather(buffers),
            (Which::Allgather, true) => group.allgather_varying(&received, buffers),
            (Which::Gather, false) => group.gather(self.root(size), buffers),
            (Which::Gather, true) => group.gather_varying(self.root(size), &received, buffers),
            (Which::Scatter, false) => group.scatter(self.root(size), buffers),
            (Which::Scatter, true) => group.scatter_varying(self.root(size), &sent, buffers),
            (Which::AllToAll, false) => group.all_to_all(buffers),
            (Which::AllToAll, true) => group.all_to_all_varying(&sent, &received, buffers),
        }
    }

    /// Starts it on vectors, and returns what waits for it and compares.
    pub fn launch<'g, T: Plain>(self, group: &'g Group) -> Box<dyn FnOnce() + 'g> {
        let [input, output, expected] = self.data::<T>(group.rank(), group.size());
        if self.is_in_place {
            let collective = self.start(group, output);
            return Box::new(move || assert!(collective.wait().unwrap() == expected, "{self:?} on {group:?}"));
        }
        let collective = self.start(group, (input.clone(), output));
        Box::new(move || assert!(collective.wait().unwrap() == (input, expected), "{self:?} on {group:?}"))
    }
}

/// Random bits for two ranks, after every pair of some values that need care, and what combining them must give.
pub fn wild_operands<T: Plain>(reduce: Reduce) -> [Vec<T>; 3] {
    let (sign, mut random) = (1 << (8 * size_of::<T>() - 1), fastrand::Rng::with_seed(3));
    let edges = [0, sign, 1, sign - 1, u64::MAX, 0x7c00, 0x7c01, 0x7f80, 0x7f81, 0x7f80_0000, 0x7ff << 52];
    let pairs = edges.into_iter().flat_map(|left| edges.map(|right| (left, right)));
    let pairs = pairs.chain((0..1000).map(|_| (random.u64(..), random.u64(..))));
    let (left, right): (Vec<T>, Vec<T>) = pairs.map(|(left, right)| (T::wild(left), T::wild(right))).unzip();
    let expected = left.iter().zip(&right).map(|(left, &right)| left.combine(reduce, right)).collect();
    [left, right, expected]
}

/// Which NaN a sum or a product makes is the hardware's choice.
#[track_caller]
pub fn assert_same_bits<T: Plain>(reduce: Reduce, actual: &[T], expected: &[T]) {
    let is_new_nan = |it: &T| it.partial_cmp(it).is_none() && matches!(reduce, Reduce::Sum | Reduce::Product);
    let bits = |all: &[T]| all.iter().map(|it| (!is_new_nan(it)).then(|| it.bits())).collect::<Vec<_>>();
    assert!(bits(actual) == bits(expected), "{reduce:?} of {}", std::any::type_name::<T>());
}
