//! Copies of the buffers that a group cannot use where they lie: those with gaps, misaligned or overlapping, and those on a
//! device unless all ranks' are. MPI lets each rank choose these things alone.

use std::ops::Range;

use laneway::{Context, Error, Raw, Result, Worker};
use laneway_collectives::RawBuffers;

use crate::call::{Buffer, Call};

/// Where a call's buffers are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// The group can use both as they are.
    Host,
    /// It could, if all ranks' were on devices.
    Device,
    Staged,
}

/// Host memory in words, so that it is aligned. In place, only the output is used.
#[derive(Default)]
pub struct Staged {
    input: Vec<u64>,
    output: Vec<u64>,
}

/// Allocates `room` for a buffer's blocks, and returns its address and length.
fn replace(buffer: &Buffer, room: &mut Vec<u64>) -> Result<(*mut u8, usize)> {
    let length = buffer.packed().last().map_or(0, |last| last.end);
    let words = length.div_ceil(size_of::<u64>());
    room.try_reserve_exact(words).map_err(|cause| Error::Invalid(format!("cannot stage a buffer: {cause}").into()))?;
    Ok((room.as_mut_ptr().cast(), length))
}

/// Copies between a client's buffer and its stand-in.
fn copy(worker: &Worker, theirs: &Buffer, ours: *mut u8, is_outward: bool) -> Result<()> {
    let mut copies = Vec::new();
    for (block, Range { start, end }) in theirs.places().zip(theirs.packed()).filter(|(block, _)| !block.is_empty()) {
        let ends = [theirs.address.wrapping_add(block.start), ours.wrapping_add(start)];
        let [from, to] = if is_outward { [ends[1], ends[0]] } else { ends };
        // SAFETY: the client's blocks are valid until its request ends, and the stand-in has room for them all.
        copies.push(unsafe { worker.copy(Raw::new(from, end - start), Raw::new(to, end - start)) });
    }
    // Each is waited for, whatever becomes of the others.
    Vec::from_iter(copies.into_iter().map(|copy| copy.wait()))
        .into_iter()
        .try_for_each(|outcome| Ok(outcome.map(drop)?))
}

impl Placement {
    #[inline]
    pub fn of(call: &Call, context: &Context) -> Placement {
        let Call { input, output, element, .. } = call;
        let class =
            |it: &Buffer| (!it.is_known_as_host).then(|| context.class_of(it.address)).filter(|it| !it.is_host());
        let device = |it: &Buffer| (it.length > 0).then(|| class(it).map(|class| (class.kind, class.device)));
        let starts_in = |one: &Buffer, other: &Buffer| {
            one.length > 0 && one.address.addr().wrapping_sub(other.address.addr()) < other.length
        };
        let is_in_place = input == output;
        let is_awkward = !(input.address.addr() | output.address.addr()).is_multiple_of(element.width())
            || (!is_in_place && (starts_in(input, output) || starts_in(output, input)))
            || !output.is_dense();
        match (device(input), if is_in_place { None } else { device(output) }) {
            _ if is_awkward => Placement::Staged,
            (Some(one), Some(other)) if one != other => Placement::Staged,
            (one, other) => one.or(other).flatten().map_or(Placement::Host, |_| Placement::Device),
        }
    }
}

impl Staged {
    /// Stands in for both of a call's buffers.
    #[inline(never)]
    pub fn prepare(&mut self, call: &Call, worker: &Worker) -> Result<RawBuffers> {
        let output = replace(&call.output, &mut self.output)?;
        let input = if call.input == call.output { output } else { replace(&call.input, &mut self.input)? };
        if call.is_read {
            copy(worker, &call.input, input.0, false)?;
        }
        let [input, output] = [input, output].map(|(address, length)| (address, length / call.element.width()));
        // SAFETY: each is host memory, which the request keeps until the collective has ended.
        Ok(unsafe { RawBuffers::host(call.element, input, output) })
    }

    /// Gives the client its output, if that was staged.
    #[inline]
    pub fn deliver(&self, call: &Call, worker: &Worker) -> Result<()> {
        if self.output.capacity() == 0 || !call.is_written {
            return Ok(());
        }
        copy(worker, &call.output, self.output.as_ptr().cast_mut().cast(), true)
    }
}
