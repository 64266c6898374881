//! The program of `peers/driver.h` in safe Rust. It takes the same arguments and `DRIVER_WINDOW`.
//!
//! `DRIVER_INTERFACE` is `rust`, `async` or `handle`. For the last, `DRIVER_POLLERS` has the CPUs of the two workers.

mod loops;
mod ways;
mod work;

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use laneway::{Access, Address, Worker};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::loops::Player;
use crate::ways::{Direct, Remote, Way};
use crate::work::{Partner, SLOTS};

/// Set in the process that follows.
const FOLLOWS: &str = "DRIVER_FOLLOWS";

struct Test {
    operation: &'static str,
    is_latency: bool,
    leads: bool,
    window: usize,
    iterations: u64,
    /// What every message holds.
    pattern: Vec<u8>,
}

/// Pins this thread to the leader's or the follower's CPU in a list.
fn pin(cpus: &str, leads: bool) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpus.split(',').nth(usize::from(!leads)).context("two CPUs are needed")?.parse()?);
    Ok(sched_setaffinity(None, &set)?)
}

fn swap(line: &mut UnixStream, ours: &[u8]) -> Result<Vec<u8>> {
    line.write_all(&[&ours.len().to_ne_bytes(), ours].concat())?;
    let mut length = [0; size_of::<usize>()];
    line.read_exact(&mut length)?;
    let mut theirs = vec![0; usize::from_ne_bytes(length)];
    line.read_exact(&mut theirs)?;
    Ok(theirs)
}

/// Warms up, runs the test, checks what the requests have received, and returns its times.
fn play(way: impl Way, test: &Test) -> Result<(f64, f64)> {
    let &Test { operation, is_latency, leads, window, iterations, ref pattern } = test;
    let (outgoing, incoming) = (vec![pattern.clone(); window], vec![vec![1; pattern.len()]; window]);
    let mut player = Player { way, operation, leads, is_latency, window, outgoing, incoming, fetched: 0 };
    let times = tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        player.run(iterations.div_ceil(10)).await?;
        player.run(iterations).await
    })?;
    if !leads && ["tag", "stream", "get"].contains(&operation) {
        ensure!(player.incoming.last() == Some(pattern), "the wrong bytes arrived");
    }
    ensure!(leads || operation != "fadd" || player.fetched.to_ne_bytes() == pattern[..], "the wrong word was fetched");
    Ok(times)
}

/// Plays on another thread, while this one polls.
fn play_remotely(worker: &Worker, partner: &'static Partner, test: &Test) -> Result<(f64, f64)> {
    let way = Remote(worker.handle(), partner);
    std::thread::scope(|scope| {
        let player = scope.spawn(|| play(way, test));
        pin(&std::env::var("DRIVER_POLLERS")?, test.leads)?;
        while !player.is_finished() {
            worker.progress();
        }
        player.join().map_err(|_| anyhow!("the player has panicked"))?
    })
}

fn run(test: &Test, line: &mut UnixStream) -> Result<(f64, f64)> {
    let (context, size) = (laneway::open()?, test.pattern.len());
    let worker = context.worker()?;
    let endpoint = worker.connect(&Address::from_bytes(&swap(line, &worker.address().to_bytes())?)?)?.id();
    let slot = if test.leads { test.pattern.clone() } else { vec![1; size] };
    let own = context.register(slot.repeat(test.window), Access::ALL)?;
    let region = context.open_remote(&swap(line, &own.key())?)?;
    let partner = Box::leak(Box::new(Partner { endpoint, region, size: size as u64, window: test.window as u64 }));
    SLOTS.set(vec![vec![1; size]; test.window]);
    work::serve_active_messages(&worker);
    let times = match &*std::env::var("DRIVER_INTERFACE")? {
        "rust" => play(Direct::<false>(&worker, partner), test),
        "async" => play(Direct::<true>(&worker, partner), test),
        "handle" => play_remotely(&worker, partner, test),
        other => bail!("{other:?} is none of rust, async and handle"),
    }?;
    let mut landed = SLOTS.take().swap_remove(0);
    if test.operation == "put" {
        own.read(0, &mut landed)?;
    }
    ensure!(test.leads || !["am", "put"].contains(&test.operation) || landed == test.pattern, "the wrong bytes landed");
    worker.close()?;
    Ok(times)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, size, iterations, _, _, cpus] = &arguments[..] else {
        bail!("expected the arguments of peers/driver.h")
    };
    let (operation, measure) = name.clone().leak().split_once('_').context("a test is named like tag_lat")?;
    let test = Test {
        operation,
        is_latency: measure == "lat",
        leads: std::env::var_os(FOLLOWS).is_none(),
        window: std::env::var("DRIVER_WINDOW")?.parse()?,
        iterations: iterations.parse()?,
        pattern: (0..size.parse()?).map(|at: u32| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8 | 2).collect(),
    };
    pin(cpus, test.leads)?;
    if !test.leads {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        return run(&test, &mut std::io::stdin().as_fd().try_clone_to_owned()?.into()).map(drop);
    }
    let (mut line, theirs) = UnixStream::pair()?;
    let mut follower = Command::new(std::env::current_exe()?)
        .args(&arguments)
        .env(FOLLOWS, "")
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    let (seconds, round_trip) = run(&test, &mut line)?;
    ensure!(follower.wait()?.success(), "the follower has failed");
    let ways = if test.is_latency { 2.0 } else { 1.0 };
    let (latency_us, rate_mps) = (round_trip / ways * 1e6, test.iterations as f64 * ways / seconds / 1e6);
    println!("{}", serde_json::json!({ "latency_us": latency_us, "rate_mps": rate_mps }));
    Ok(())
}
