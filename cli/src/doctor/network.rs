//! Checking the way between two hosts, step by step, as a program would use it.

use std::time::{Duration, Instant};

use anyhow::Result;
use laneway::{Class, Error, Explanation, Settings, Worker};

use super::echo::{self, Identity, Peer, SIZES};
use super::finding::{Finding, Report};
use crate::output::{self, Usage};
use crate::perf::network::{PATIENCE, with_port};
use crate::setup;

const GREETING: &[u8] = b"laneway doctor";
const ANOTHER_WAY: &str = "Choose another transport or device, with `transports` and `devices`.";

fn usage_if_invalid(error: Error) -> anyhow::Error {
    if matches!(error, Error::Invalid(_)) { Usage(error.to_string()).into() } else { error.into() }
}

pub fn listen(report: &mut Report, settings: &Settings, address: &str, limit: Duration) -> Result<()> {
    let worker = setup::open(settings)?.worker()?;
    let listener = worker.listen(&with_port(address)).map_err(usage_if_invalid)?;
    output::note(format_args!("listening on {}", listener.address()));
    let incoming = loop {
        let incoming = listener.wait()?;
        if incoming.private_data() == GREETING {
            break incoming;
        }
    };
    report.add(Finding::ok("listener", format!("a doctor called from {}", incoming.peer())))?;
    let endpoint = incoming.accept(GREETING)?;
    drop(listener);
    report.add(match echo::serve(&worker, Some(endpoint), limit) {
        Ok(count) => Finding::ok("messages", format!("sent {count} back; the other doctor has the findings")),
        Err(error) => Finding::problem("messages", format!("{error:#}"), "See what the other doctor says."),
    })
}

pub fn connect(report: &mut Report, settings: &Settings, address: &str, limit: Duration) -> Result<()> {
    let (worker, address) = (setup::open(settings)?.worker()?, with_port(address));
    let peer = match dial(&worker, &address, limit)? {
        Ok(peer) => peer,
        Err(error) => {
            let remedy = "Run `laneway doctor --listen 0.0.0.0` on that host, and open its port in the firewall. Both hosts \
                          need the same shared_key, if any, and a transport and a network in common: see `laneway info`.";
            return report.add(Finding::problem("listener", format!("{address}: {error}"), remedy));
        }
    };
    report.add(Finding::ok("listener", format!("{address} answers")))?;

    let theirs = match peer.identity() {
        Ok(theirs) => theirs,
        Err(error) => return report.add(Finding::problem("messages", format!("{error:#}"), ANOTHER_WAY)),
    };
    report.add(likeness(&Identity::of(&worker), &theirs))?;
    report.add(by_address(&worker.context().worker()?, &theirs.address, limit))?;
    report.add(messages(peer))?;
    if let Ok(explanation) = peer.endpoint.explain(Class::HOST, Class::HOST) {
        report.add(lanes(&explanation))?;
    }
    peer.goodbye();
    Ok(())
}

/// A launcher hands addresses round, and those lead to the worker's own ports, not the listener's.
fn by_address(fresh: &Worker, address: &str, limit: Duration) -> Finding {
    const CHECK: &str = "worker's ports";
    let remedy = "Set tcp.port_range on both hosts, such as 5000-5100, and open that range in their firewalls. Workers \
                  need each other's own addresses, with no NAT between them.";
    let connect = || Peer { endpoint: fresh.connect(&address.parse()?)?, limit }.identity();
    match connect() {
        Ok(_) => Finding::ok(CHECK, "reached by the worker's address"),
        Err(error) => Finding::problem(CHECK, format!("{error:#}"), remedy),
    }
}

fn lanes(explanation: &Explanation) -> Finding {
    let bulk = explanation.thresholds.last().and_then(|row| row.route.as_deref()).unwrap_or("no route");
    let mut lines = vec![format!("control lane {}; large messages by {bulk}", explanation.control_lane)];
    // Nobody expects these to reach another host.
    let is_local = |lane: &str| lane.split(['/', '-', '>']).any(|part| matches!(part, "self" | "lo"));
    let is_lane = |name: &str| name.contains('/') && !name.contains(' ');
    let passed_over = explanation.rejected.iter().filter(|it| is_lane(&it.candidate) && !is_local(&it.candidate));
    lines.extend(passed_over.map(|it| format!("not {}: {}", it.candidate, it.reason)));
    Finding::ok("lanes", lines.join("\n"))
}

/// The outer error is the user's, and the inner one the network's.
fn dial<'w>(worker: &'w Worker, address: &str, limit: Duration) -> Result<Result<Peer<'w>, Error>> {
    let start = Instant::now();
    loop {
        let peer = Peer { endpoint: worker.dial(address, GREETING).map_err(usage_if_invalid)?, limit };
        match peer.connected() {
            Err(Error::Unreachable(_)) if start.elapsed() < PATIENCE.min(limit) => peer.endpoint.abort(),
            outcome => return Ok(outcome.map(|()| peer)),
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn likeness(ours: &Identity, theirs: &Identity) -> Finding {
    const CHECK: &str = "both hosts";
    let describe = |it: &Identity| format!("Laneway {} with {}", it.version, it.plugins.join(", "));
    if describe(ours) == describe(theirs) {
        return Finding::ok(CHECK, describe(ours));
    }
    let remedy = "Only what both have is used. Unless they differ on purpose, run `laneway doctor` alone on each.";
    Finding::warning(CHECK, format!("here: {}\nthere: {}", describe(ours), describe(theirs)), remedy)
}

fn messages(peer: Peer) -> Finding {
    const CHECK: &str = "messages";
    let (small, large) = SIZES.split_at(1);
    if let Err(error) = peer.exchange(small) {
        return Finding::problem(CHECK, format!("{error:#}"), ANOTHER_WAY);
    }
    let remedy = "Small messages pass, so large packets are probably being dropped. Give both hosts and every switch between \
                  them the same MTU; `ping -M do -s 1472 HOST` tries 1500.";
    match peer.exchange(large) {
        Ok(()) => Finding::ok(CHECK, "exchanged 8 B, 64 KiB and 4 MiB"),
        Err(error) => Finding::problem(CHECK, format!("{error:#}"), remedy),
    }
}
