//! Matches messages against a queue of a steady length, for callgrind to count the instructions in `counted_*`.
//!
//! Sending and refilling the queue are not counted, since their fixed cost would hide growth in the matching.

use anyhow::{Result, bail, ensure};
use laneway::{Request, Settings, Worker};

const USAGE: &str = "usage: matching posted|unexpected random|reverse plain|high|middle QUEUED MATCHES";

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [queue, order, tags, queued, matches] = &arguments[..] else { bail!(USAGE) };
    let (queued, matches): (usize, usize) = (queued.parse()?, matches.parse()?);
    ensure!((1..=1 << 17).contains(&queued), "QUEUED must be from 1 to 131072");
    // An MPI library packs its tag, a rank and a communicator into the one word, and a program varies one of them.
    let tag: fn(usize) -> u64 = match tags.as_str() {
        "plain" => |index| index as u64,
        "high" => |index| (index as u64) << 47 | 0x0030_0005,
        "middle" => |index| 42 << 40 | (index as u64) << 20 | 5,
        _ => bail!(USAGE),
    };
    let mut random = fastrand::Rng::with_seed(1);
    let indices: Vec<_> = match order.as_str() {
        "random" => (0..matches).map(|_| random.usize(..queued)).collect(),
        "reverse" => (0..queued).rev().cycle().take(matches).collect(),
        _ => bail!(USAGE),
    };

    let mut settings = Settings::default();
    settings.set("transports", "self")?;
    let worker = laneway::open_with(settings)?.worker()?;
    let myself = worker.connect(&worker.address())?;
    let send = |index| myself.send(tag(index), ()).wait().map(drop);
    let settle = || while worker.progress() {};
    myself.connected().wait()?;

    match queue.as_str() {
        "posted" => {
            let mut receives: Vec<_> = (0..queued).map(|index| worker.receive(tag(index), ())).collect();
            for index in indices {
                send(index)?;
                ensure!(!receives[index].is_done(), "the message was matched outside the count");
                ensure!(counted_arrival(&worker, &receives[index]), "the message did not match");
                std::mem::replace(&mut receives[index], worker.receive(tag(index), ())).wait()?;
            }
        }
        "unexpected" => {
            (0..queued).try_for_each(|index| send(index).map(|()| settle()))?;
            for index in indices {
                let receive = counted_receive(&worker, tag(index));
                ensure!(receive.is_done() && receive.wait()?.value == tag(index), "the receive did not match");
                send(index)?;
                settle();
            }
        }
        _ => bail!(USAGE),
    }
    Ok(())
}

#[inline(never)]
fn counted_arrival(worker: &Worker, receive: &Request<()>) -> bool {
    (0..100).any(|_| worker.progress() && receive.is_done())
}

#[inline(never)]
fn counted_receive(worker: &Worker, tag: u64) -> Request<'_, ()> {
    worker.receive(tag, ())
}
