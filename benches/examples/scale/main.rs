//! What many peers cost one worker: to connect, to keep, and in the speed of the one that is active.

mod peers;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use laneway::{Endpoint, Error, Worker};
use peers::{ECHO, Peers, open};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const USAGE: &str = "usage: scale mm|tcp idle|connect|all-to-all [PEERS]";
const PATIENCE: Duration = Duration::from_secs(120);
const PAIRS: usize = 9;

fn main() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [transport, job, rest @ ..] = &arguments[..] else { bail!(USAGE) };
    let count = |default| rest.first().map_or(Ok(default), |count| count.parse());
    match job.as_str() {
        "idle" => idle(transport, count(1000)?),
        "connect" => connect(transport, count(1000)?),
        "all-to-all" => all_to_all(transport, count(256)?),
        "serve" | "spin" => peers::serve(transport, count(1)?, job == "spin"),
        _ => bail!(USAGE),
    }
}

/// Connects to each peer, and waits for each to answer a message.
fn greet<'w>(hub: &'w Worker, peers: &Peers) -> Result<Vec<Endpoint<'w>>> {
    let endpoints = peers.addresses.iter().map(|address| hub.connect(address)).collect::<Result<Vec<_>, _>>()?;
    let answers: Vec<_> =
        endpoints.iter().map(|peer| peer.receive(u64::from(ECHO), vec![0; 8]).timeout(PATIENCE)).collect();
    endpoints.iter().for_each(|peer| peer.send_active(ECHO, &[], b"greeting").detach());
    answers.into_iter().try_for_each(|answer| answer.wait().map(drop))?;
    Ok(endpoints)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Nanoseconds for each call, over 20 ms.
fn time(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let (start, mut calls) = (Instant::now(), 0.0);
    while start.elapsed() < Duration::from_millis(20) {
        (0..200).try_for_each(|_| call())?;
        calls += 200.0;
    }
    Ok(start.elapsed().as_nanos() as f64 / calls)
}

fn idle(transport: &str, count: usize) -> Result<()> {
    let context = open(transport)?;
    let hubs = [context.worker()?, context.worker()?];
    // What a worker makes once, for its first peer, is not a cost of each.
    let (first, idle) = (Peers::start(transport, 1)?, Peers::start(transport, count)?);
    greet(&hubs[1], &first)?;
    let before = peers::kibibytes(std::process::id(), "Rss:")?;
    greet(&hubs[1], &idle)?;
    let settled = Instant::now() + Duration::from_secs(3);
    while Instant::now() < settled {
        hubs[1].wait(Some(Duration::from_millis(100)));
    }
    let each = (peers::kibibytes(std::process::id(), "Rss:")? - before) / count as f64;
    println!("{transport}: an idle peer keeps {each:.2} KiB resident");

    let active = Peers::spin(transport)?;
    let endpoints = [greet(&hubs[0], &active)?[0], greet(&hubs[1], &active)?[0]];
    let poll = |side: usize| time(|| Ok(_ = hubs[side].progress()));
    let exchange = |side: usize| {
        let round_trip = time(|| {
            let answer = endpoints[side].receive(u64::from(ECHO), vec![0; 8]);
            endpoints[side].send_active(ECHO, &[], b"8 bytes.").detach();
            Ok(answer.wait().map(drop)?)
        });
        round_trip.map(|time| time / 2.0)
    };
    for (name, measure) in [("latency", &exchange as &dyn Fn(usize) -> Result<f64>), ("an empty poll", &poll)] {
        let pairs = (0..PAIRS).map(|_| Ok([measure(0)?, measure(1)?])).collect::<Result<Vec<_>>>()?;
        let [alone, crowded] = [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side]).collect()));
        let ratio = median(pairs.iter().map(|[alone, crowded]| crowded / alone).collect());
        println!("{transport}: {name} takes {alone:.0} ns, and {crowded:.0} ns with {count} idle peers: {ratio:.2}x");
    }
    Ok(())
}

/// The seconds that it takes to connect to peers, to close half of them, and to lose the rest.
fn lifetime(transport: &str, count: usize) -> Result<[f64; 3]> {
    let (hub, peers) = (open(transport)?.worker()?, Peers::start(transport, count)?);
    let start = Instant::now();
    let endpoints = greet(&hub, &peers)?;
    let connecting = start.elapsed();

    // Each peer has a receive and a synchronous send pending, which the end of every other must not look at.
    let (closed, lost) = endpoints.split_at(count / 2);
    let receives: Vec<_> = endpoints.iter().map(|peer| peer.receive(0, ())).collect();
    let sends: Vec<_> = lost.iter().map(|peer| peer.send_synchronous(0, ())).collect();
    hub.flush().timeout(PATIENCE).wait()?;
    let start = Instant::now();
    let closes: Vec<_> = closed.iter().map(|peer| peer.close().timeout(PATIENCE)).collect();
    closes.into_iter().try_for_each(|close| close.wait().map(drop))?;
    let closing = start.elapsed();

    drop(peers);
    let start = Instant::now();
    for request in sends.into_iter().chain(receives) {
        let error = request.timeout(PATIENCE).wait().err().map(Error::from);
        ensure!(matches!(error, Some(Error::Closed | Error::PeerLost(_))), "a request ended with {error:?}");
    }
    Ok([connecting, closing, start.elapsed()].map(|time| time.as_secs_f64()))
}

fn connect(transport: &str, count: usize) -> Result<()> {
    let pair = |_| Ok([lifetime(transport, count)?, lifetime(transport, 10 * count)?]);
    let pairs = (0..3).map(pair).collect::<Result<Vec<_>>>()?;
    for (stage, (name, count)) in
        [("connecting", count), ("closing", count / 2), ("losing", count / 2)].iter().enumerate()
    {
        let [few, many] = [0, 1].map(|size| median(pairs.iter().map(|pair| pair[size][stage]).collect()));
        println!("{transport}: {name} {count} takes {few:.4} s, and {} {many:.4} s: {:.1}x", 10 * count, many / few);
    }
    Ok(())
}

fn all_to_all(transport: &str, count: usize) -> Result<()> {
    ensure!(count > 1, "an all-to-all needs two workers");
    let mut peers = Peers::start_in_groups(transport, count, 16)?;
    for length in [8, 8192] {
        peers.exchange(length)?;
        let total = peers.proportional_kibibytes()? / 1024.0;
        println!("{transport}: {count} workers take {total:.0} MiB after an all-to-all of {length} bytes");
    }
    Ok(())
}
