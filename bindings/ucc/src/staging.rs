//! Copies of the buffers that a group cannot use where they lie: those on a device, with gaps, misaligned or overlapping.
//!
//! MPI lets each rank choose these things alone, so what the group sees is always plain host memory.

use laneway::{Error, Raw, Result, Worker};
use laneway_collectives::RawBuffers;

use crate::call::{Buffer, Call};

#[derive(Default)]
pub struct Staged {
    /// Words, so that they are aligned. In place, only the output is used.
    input: Vec<u64>,
    output: Vec<u64>,
}

/// Allocates `room`, and returns it as a buffer.
fn replace(buffer: Buffer, room: &mut Vec<u64>) -> Result<Buffer> {
    let words = buffer.length.div_ceil(size_of::<u64>());
    room.try_reserve_exact(words).map_err(|cause| Error::Invalid(format!("cannot stage a buffer: {cause}").into()))?;
    Ok(Buffer { address: room.as_mut_ptr().cast(), ..buffer })
}

/// Copies between a client's buffer, which may be in `blocks`, and its stand-in.
fn copy(
    worker: &Worker,
    theirs: Buffer,
    blocks: Option<&[(isize, usize)]>,
    ours: *mut u8,
    is_outward: bool,
) -> Result<()> {
    let mut done = 0;
    for &(offset, length) in blocks.unwrap_or(&[(0, theirs.length)]).iter().filter(|block| block.1 > 0) {
        let ends = [theirs.address.wrapping_offset(offset), ours.wrapping_add(done)];
        let [from, to] = if is_outward { [ends[1], ends[0]] } else { ends };
        // SAFETY: the client's blocks are valid until its request ends, and the stand-in has room for them all.
        unsafe { worker.copy(Raw::new(from, length), Raw::new(to, length)) }.wait()?;
        done += length;
    }
    Ok(())
}

impl Staged {
    #[inline]
    pub fn prepare(&mut self, call: &Call, worker: &Worker) -> Result<RawBuffers> {
        let Call { mut input, mut output, element, .. } = *call;
        let blocks = call.scattered.as_deref();
        let is_plain = |it: Buffer| {
            it.length == 0
                || (it.address.addr().is_multiple_of(element.width())
                    && (it.is_known_as_host || worker.context().class_of(it.address).is_host()))
        };
        let is_in_place = input == output;
        if blocks.is_some() || !is_plain(output) {
            output = replace(call.output, &mut self.output)?;
            if is_in_place {
                copy(worker, input, blocks, output.address, false)?;
            }
        }
        let starts_in =
            |one: Buffer, other: Buffer| one.address.addr().wrapping_sub(other.address.addr()) < other.length;
        if is_in_place {
            input = output;
        } else if !is_plain(input) || starts_in(input, output) || starts_in(output, input) {
            input = replace(call.input, &mut self.input)?;
            copy(worker, call.input, None, input.address, false)?;
        }
        let [input, output] = [input, output].map(|it| (it.address, it.length / element.width()));
        // SAFETY: each is host memory, which the client or the request keeps until the collective has ended.
        Ok(unsafe { RawBuffers::host(element, input, output) })
    }

    /// Gives the client its output, if that was staged.
    #[inline]
    pub fn deliver(&self, call: &Call, worker: &Worker) -> Result<()> {
        if self.output.capacity() == 0 || !call.is_written {
            return Ok(());
        }
        copy(worker, call.output, call.scattered.as_deref(), self.output.as_ptr().cast_mut().cast(), true)
    }
}
