//! Timing one size of a collective, and checking its result.

use std::time::Instant;

use anyhow::Result;
use laneway_collectives::{Buffers, Collective, Group, Reduce};

use super::Command;
use super::data::Data;

pub struct Figures {
    pub iterations: u64,
    /// What the slowest rank took for them all.
    pub seconds: f64,
    pub algorithm: String,
}

pub fn measure(command: &Command, group: &Group, size: usize) -> Result<Figures> {
    let options = command.options();
    let data = Data::new(command, group, size / size_of::<f32>())?;
    let pair = data.buffers();
    let once = |explains| match options.in_place {
        true => play(command, group, pair.1, explains),
        false => play(command, group, pair, explains),
    };
    let burst = |iterations: u64| -> Result<f64> {
        group.barrier().wait()?;
        let start = Instant::now();
        (0..iterations).try_for_each(|_| once(false).map(drop))?;
        Ok(start.elapsed().as_secs_f64())
    };
    let checked = |_| -> Result<f64> {
        data.fill()?;
        let seconds = burst(1)?;
        data.check().map(|()| seconds)
    };
    // The slowest rank's seconds in the collective, and those with the checks, which must fit in `--time` too.
    let time = |iterations: u64| -> Result<(f64, f64)> {
        let start = Instant::now();
        let seconds = if options.check { (0..iterations).map(checked).sum() } else { burst(iterations) }?;
        let in_all = if options.check { start.elapsed().as_secs_f64() } else { seconds };
        let slowest = group.allreduce(Reduce::Maximum, vec![seconds, in_all]).wait()?;
        Ok((slowest[0], slowest[1]))
    };
    data.fill()?;
    let (wanted, mut warm_up) = (options.time.as_secs_f64(), options.iterations.unwrap_or(1).div_ceil(10));
    // The first pays for connections and page faults.
    time(1)?;
    let iterations = loop {
        match (time(warm_up)?.1, options.iterations) {
            (_, Some(iterations)) => break iterations,
            (seconds, None) if seconds >= wanted / 10.0 => break (warm_up as f64 * wanted / seconds).ceil() as u64,
            _ => warm_up *= 2,
        }
    };
    let (seconds, _) = time(iterations)?;
    data.fill()?;
    let algorithm = once(true)?.unwrap_or_default();
    data.check()?;
    // A rank that found wrong data aborts instead, so no figure is printed for it.
    group.barrier().wait()?;
    Ok(Figures { iterations, seconds, algorithm })
}

/// Runs the collective, and returns its algorithm if that is wanted.
#[inline(always)]
fn play(command: &Command, group: &Group, buffers: impl Buffers, explains: bool) -> Result<Option<String>> {
    let collective = match command {
        Command::Barrier(_) => return finish(group.barrier(), explains),
        Command::Broadcast(_) => group.broadcast(0, buffers),
        Command::Reduce(_) => group.reduce(0, Reduce::Sum, buffers),
        Command::Allreduce(_) => group.allreduce(Reduce::Sum, buffers),
        Command::ReduceScatter(_) => group.reduce_scatter(Reduce::Sum, buffers),
        Command::Allgather(_) => group.allgather(buffers),
        Command::AllToAll(_) => group.all_to_all(buffers),
        Command::Gather(_) => group.gather(0, buffers),
        Command::Scatter(_) => group.scatter(0, buffers),
    };
    finish(collective, explains)
}

#[inline(always)]
fn finish<B: Send>(collective: Collective<B>, explains: bool) -> Result<Option<String>> {
    let algorithm = if explains { collective.algorithm() } else { None };
    collective.wait().map(|_| algorithm).map_err(|failed| failed.error.into())
}
