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
    // Only the root knows the counts of these two.
    Gather { root: usize, counts: Option<Box<[usize]>> },
    Scatter { root: usize, counts: Option<Box<[usize]>> },
}

impl Kind {
    pub fn is_reduction(&self) -> bool {
        matches!(self, Kind::Reduce { .. } | Kind::Allreduce { .. } | Kind::ReduceScatter { .. })
    }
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
    pub rank: usize,
    pub size: usize,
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

    /// Cuts a buffer of `length` elements into a block for each rank.
    fn cut(&self, length: usize, counts: Option<&[usize]>) -> Result<Bounds, String> {
        let (width, size) = (self.element.width(), self.size);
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
    pub fn check(&self) -> Result<[Bounds; 2], String> {
        let Call { lengths: [input, output], rank, size, .. } = *self;
        let expect = |name: &str, length: usize, wanted: usize| match length == wanted || self.is_in_place {
            true => Ok(()),
            false => Err(format!("the {name} has {length} elements, and needs {wanted}")),
        };
        let own = |bounds: &Bounds| (bounds[rank + 1] - bounds[rank]) / self.element.width();
        match self.root() {
            Some(root) if root >= size => return Err(format!("the root is {root}, but the last rank is {}", size - 1)),
            Some(root) if root != rank => return Ok(Default::default()),
            _ => {}
        }
        match &self.kind {
            Kind::Barrier | Kind::Broadcast { .. } | Kind::Reduce { .. } | Kind::Allreduce { .. } => {
                expect("output", output, input).map(|()| Default::default())
            }
            Kind::ReduceScatter { counts, .. } | Kind::Scatter { counts, .. } => {
                let bounds = self.cut(input, counts.as_deref())?;
                expect("output", output, own(&bounds)).map(|()| [bounds, Vec::new()])
            }
            Kind::Allgather { counts } | Kind::Gather { counts, .. } => {
                let bounds = self.cut(output, counts.as_deref())?;
                expect("input", input, own(&bounds)).map(|()| [Vec::new(), bounds])
            }
            Kind::AllToAll { counts } => {
                let cut = |side: usize| self.cut(self.lengths[side], counts.as_ref().map(|it| &it[side][..]));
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

    pub fn root(&self) -> Option<usize> {
        use Kind::*;
        match self.kind {
            Broadcast { root } | Reduce { root, .. } | Gather { root, .. } | Scatter { root, .. } => Some(root),
            _ => None,
        }
    }

    /// Whether no rank but perhaps the root knows all the blocks' lengths.
    pub fn has_private_counts(&self) -> bool {
        use Kind::*;
        matches!(
            self.kind,
            AllToAll { counts: Some(_) } | Gather { counts: Some(_), .. } | Scatter { counts: Some(_), .. }
        )
    }

    /// The elements in the buffer whose length every rank must agree on.
    pub fn count(&self) -> usize {
        let [input, output] = self.lengths;
        match self.kind {
            Kind::Gather { root, .. } if root != self.rank => input.saturating_mul(self.size),
            Kind::Scatter { root, .. } if root != self.rank => output.saturating_mul(self.size),
            Kind::Broadcast { .. } | Kind::Allgather { .. } | Kind::Gather { .. } => output,
            _ => input,
        }
    }

    /// The bytes in the longest block of that buffer, or in all of it if it has none.
    pub fn longest(&self) -> usize {
        let count = match &self.kind {
            Kind::Barrier | Kind::Broadcast { .. } | Kind::Reduce { .. } | Kind::Allreduce { .. } => self.count(),
            Kind::ReduceScatter { counts: Some(counts), .. } | Kind::Allgather { counts: Some(counts) } => {
                counts.iter().copied().fold(0, usize::max)
            }
            _ => self.count() / self.size,
        };
        count * self.element.width()
    }
}

/// All that must be the same on every rank, and nothing else. Its hash is part of the messages' tags.
impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let lower = |name: &dyn fmt::Debug| format!("{name:?}").to_lowercase();
        let element = lower(&self.element);
        let elements = format!("{} {element}", self.count());
        match &self.kind {
            Kind::Barrier => return out.write_str("barrier"),
            Kind::AllToAll { counts: Some(_) } => return write!(out, "all_to_all_varying of {element}"),
            Kind::Gather { root, counts: Some(_) } => return write!(out, "gather_varying of {element} to root {root}"),
            Kind::Scatter { root, counts: Some(_) } => {
                return write!(out, "scatter_varying of {element} from root {root}");
            }
            Kind::Gather { root, .. } => write!(out, "gather of {elements} to root {root}"),
            Kind::Scatter { root, .. } => write!(out, "scatter of {elements} from root {root}"),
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
