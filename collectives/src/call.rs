//! A collective as the caller asked for it, and where its blocks lie in the buffers.

use std::fmt;

use laneway::{Element, Reduce};

/// Which collective. Counts are in elements, and absent where all blocks are equal.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Broadcast { root: usize },
    Reduce { reduce: Reduce, root: usize },
    Allreduce { reduce: Reduce },
    ReduceScatter { reduce: Reduce, counts: Option<Box<[usize]>> },
    Allgather { counts: Option<Box<[usize]>> },
    AllToAll { counts: Option<Box<[Vec<usize>; 2]>> },
}

/// All that a schedule depends on.
#[derive(PartialEq, Eq)]
pub(crate) struct Call {
    pub kind: Kind,
    pub element: Element,
    /// The elements in the input, and in the output.
    pub lengths: [usize; 2],
    pub is_in_place: bool,
    pub is_on_device: bool,
}

/// Where each rank's block of a buffer starts, in bytes, and then where the last ends.
pub(crate) type Bounds = Vec<usize>;

impl Call {
    /// Its reduction. Any will do for a collective that combines nothing.
    pub fn reduce(&self) -> Reduce {
        match self.kind {
            Kind::Reduce { reduce, .. } | Kind::Allreduce { reduce } | Kind::ReduceScatter { reduce, .. } => reduce,
            _ => Reduce::Sum,
        }
    }

    /// Cuts a buffer of `length` elements into a block for each of `size` ranks.
    fn cut(&self, length: usize, counts: Option<&[usize]>, size: usize) -> Result<Bounds, String> {
        let width = self.element.width();
        let Some(counts) = counts else {
            return match length % size {
                0 => Ok((0..=size).map(|rank| rank * (length / size) * width).collect()),
                _ => Err(format!("{length} elements do not make {size} equal blocks")),
            };
        };
        if counts.len() != size {
            return Err(format!("there are {} counts for {size} ranks", counts.len()));
        }
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        if total != length as u128 {
            return Err(format!("the counts add up to {total}, but their buffer has {length} elements"));
        }
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * width;
            Some(*end)
        });
        Ok([0].into_iter().chain(ends).collect())
    }

    /// Checks the arguments. Returns the bounds of the blocks in the input and the output, where there are blocks.
    pub fn check(&self, rank: usize, size: usize) -> Result<[Bounds; 2], String> {
        let [input, output] = self.lengths;
        let expect = |name: &str, length: usize, wanted: usize| match length == wanted || self.is_in_place {
            true => Ok(()),
            false => Err(format!("the {name} has {length} elements, and needs {wanted}")),
        };
        let own = |bounds: &Bounds| (bounds[rank + 1] - bounds[rank]) / self.element.width();
        match &self.kind {
            Kind::Broadcast { root } | Kind::Reduce { root, .. } if *root >= size => {
                Err(format!("the root is {root}, but the last rank is {}", size - 1))
            }
            Kind::Broadcast { root } | Kind::Reduce { root, .. } if *root != rank => Ok(Default::default()),
            Kind::Barrier | Kind::Broadcast { .. } | Kind::Reduce { .. } | Kind::Allreduce { .. } => {
                expect("output", output, input).map(|()| Default::default())
            }
            Kind::ReduceScatter { counts, .. } => {
                let bounds = self.cut(input, counts.as_deref(), size)?;
                expect("output", output, own(&bounds)).map(|()| [bounds, Vec::new()])
            }
            Kind::Allgather { counts } => {
                let bounds = self.cut(output, counts.as_deref(), size)?;
                expect("input", input, own(&bounds)).map(|()| [Vec::new(), bounds])
            }
            Kind::AllToAll { counts } => {
                let cut = |side: usize| self.cut(self.lengths[side], counts.as_ref().map(|it| &it[side][..]), size);
                let (sent, received) = (cut(0)?, cut(1)?);
                if own(&sent) != own(&received) {
                    Err(format!("it sends itself {} elements, and receives {}", own(&sent), own(&received)))
                } else if self.is_in_place && sent != received {
                    Err("in place, the counts to send and to receive must be the same".into())
                } else {
                    Ok([sent, received])
                }
            }
        }
    }

    /// The elements in the buffer whose length every rank must agree on.
    pub fn count(&self) -> usize {
        self.lengths[usize::from(matches!(self.kind, Kind::Broadcast { .. } | Kind::Allgather { .. }))]
    }
}

/// All that must be the same on every rank, and nothing else. Its hash is part of the messages' tags.
impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let lower = |name: &dyn fmt::Debug| format!("{name:?}").to_lowercase();
        let elements = format!("{} {}", self.count(), lower(&self.element));
        match &self.kind {
            Kind::Barrier => return out.write_str("barrier"),
            Kind::AllToAll { counts: Some(_) } => return write!(out, "all_to_all_varying of {}", lower(&self.element)),
            Kind::AllToAll { counts: None } => write!(out, "all_to_all of {elements}"),
            Kind::Broadcast { root } => write!(out, "broadcast of {elements} from root {root}"),
            Kind::Reduce { reduce, root } => write!(out, "reduce ({}) of {elements} to root {root}", lower(reduce)),
            Kind::Allreduce { reduce } => write!(out, "allreduce ({}) of {elements}", lower(reduce)),
            Kind::ReduceScatter { reduce, .. } => write!(out, "reduce_scatter ({}) of {elements}", lower(reduce)),
            Kind::Allgather { .. } => write!(out, "allgather of {elements}"),
        }?;
        if let Kind::ReduceScatter { counts: Some(counts), .. } | Kind::Allgather { counts: Some(counts) } = &self.kind
        {
            let digest = crate::hash(0, counts.iter().flat_map(|&count| (count as u64).to_le_bytes()));
            write!(out, " with counts whose hash is {digest:016x}")?;
        }
        out.write_str(if self.is_on_device { " on a device" } else { "" })
    }
}
