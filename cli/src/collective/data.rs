//! One rank's buffers, what goes into them, and what must come out.

use std::cell::Cell;

use anyhow::{Context as _, Result, bail};
use laneway::{Access, Raw, Region};
use laneway_collectives::{Group, RawSlice};

use super::Command;
use crate::perf::memory::ensure_available;

const WIDTH: usize = size_of::<f32>();

/// Every collective on it is waited for before anything else is done with it, on which all `unsafe` here rests.
pub struct Data<'a> {
    command: &'a Command,
    group: &'a Group<'a>,
    /// The elements in a block.
    block: usize,
    /// In place, the input is empty and the output is the whole.
    input: Memory,
    output: Memory,
    /// How often it has been filled. The elements differ each time, so that a stale result is a wrong one.
    fills: Cell<u64>,
}

struct Memory {
    address: *mut f32,
    count: usize,
    /// Host memory is from the heap, as a program's is.
    _heap: Vec<f32>,
    device: Option<Region>,
}

impl Memory {
    fn new(command: &Command, group: &Group, count: usize) -> Result<Memory> {
        let class = command.options().memory.0[group.rank() % 2];
        if class.is_host() {
            let mut heap = vec![0.0; count];
            return Ok(Memory { address: heap.as_mut_ptr(), count, _heap: heap, device: None });
        }
        let region = group.worker().context().allocate_on(class, count * WIDTH, Access::NONE)?;
        Ok(Memory { address: region.as_ptr().cast(), count, _heap: Vec::new(), device: Some(region) })
    }

    fn raw(&self) -> Raw {
        // SAFETY: see `Data`.
        unsafe { Raw::new(self.address.cast(), self.count * WIDTH) }
    }

    fn slice(&self) -> RawSlice<f32> {
        let describe = if self.device.is_some() { RawSlice::new } else { RawSlice::host };
        // SAFETY: see `Data`.
        unsafe { describe(self.address, self.count) }
    }
}

impl<'a> Data<'a> {
    pub fn new(command: &'a Command, group: &'a Group<'a>, block: usize) -> Result<Data<'a>> {
        let (options, all) = (command.options(), block.checked_mul(group.size()).context("the buffer is too large")?);
        let (input, output) = match command {
            Command::ReduceScatter(_) => (all, block),
            Command::Allgather(_) => (block, all),
            Command::AllToAll(_) => (all, all),
            Command::Gather(_) if group.rank() == 0 => (block, all),
            Command::Scatter(_) if group.rank() == 0 => (all, block),
            _ => (block, block),
        };
        let (input, output) = if options.in_place { (0, input.max(output)) } else { (input, output) };
        // Filling and checking take one more copy. All ranks look before any of them touches its pages.
        let neighbours = if options.launched { 1 } else { group.size() };
        ensure_available((input + output + input.max(output)).saturating_mul(WIDTH * neighbours))?;
        group.barrier().wait()?;
        Ok(Data {
            command,
            group,
            block,
            input: Memory::new(command, group, input)?,
            output: Memory::new(command, group, output)?,
            fills: Cell::new(0),
        })
    }

    pub fn buffers(&self) -> (RawSlice<f32>, RawSlice<f32>) {
        (self.input.slice(), self.output.slice())
    }

    fn is_in_place(&self) -> bool {
        self.command.options().in_place
    }

    /// A whole number so small that any sum of them is exact.
    fn element(&self, rank: usize, index: usize) -> f32 {
        let place = (index as u64 + self.fills.get()) ^ ((rank as u64) << 40);
        (place.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as f32
    }

    /// What is in the output before the collective.
    fn before(&self, index: usize) -> f32 {
        match self.command {
            _ if !self.is_in_place() => -1.0,
            Command::Allgather(_) => self.element(self.group.rank(), index % self.block),
            _ => self.element(self.group.rank(), index),
        }
    }

    fn after(&self, index: usize) -> f32 {
        let (rank, block, within) = (self.group.rank(), index / self.block, index % self.block);
        let sum = |index| (0..self.group.size()).map(|rank| self.element(rank, index)).sum();
        match self.command {
            Command::Broadcast(_) => self.element(0, index),
            Command::Reduce(_) | Command::Gather(_) if rank != 0 => self.before(index),
            Command::Scatter(_) => self.element(0, rank * self.block + index),
            Command::ReduceScatter(_) if self.is_in_place() && block != rank => self.before(index),
            Command::ReduceScatter(_) => sum(rank * self.block + within),
            Command::Allgather(_) | Command::Gather(_) => self.element(block, within),
            Command::AllToAll(_) => self.element(block, rank * self.block + within),
            _ => sum(index),
        }
    }

    pub fn fill(&self) -> Result<()> {
        self.fills.update(|fills| fills + 1);
        let fill = |memory: &Memory, value: &dyn Fn(usize) -> f32| {
            let bytes: Vec<_> = (0..memory.count).flat_map(|index| value(index).to_ne_bytes()).collect();
            self.group.worker().copy(bytes, memory.raw()).wait().map(drop).map_err(|failed| failed.error)
        };
        fill(&self.input, &|index| self.element(self.group.rank(), index))?;
        Ok(fill(&self.output, &|index| self.before(index))?)
    }

    pub fn check(&self) -> Result<()> {
        let read = self.group.worker().copy(self.output.raw(), vec![0; self.output.count * WIDTH]);
        let (_, bytes) = read.wait().map_err(|failed| failed.error)?.buffer;
        let mut values = bytes.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)).enumerate();
        match values.find(|&(index, value)| value != self.after(index)) {
            Some((index, value)) => bail!("element {index} of the result is {value}, not {}", self.after(index)),
            None => Ok(()),
        }
    }
}
