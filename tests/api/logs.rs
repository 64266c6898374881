//! What a worker warns of, and what it does not.

use laneway::Error;
use laneway_testing::finish;
use laneway_testing::pair::{step_until, worker};
use laneway_testing::sandbox::log::take_warnings;

use crate::rig::*;

#[test]
fn a_worker_that_closes_warns_once_of_the_messages_that_it_never_received() {
    let ([sender, receiver], _) = ([[("transports", "mm")]; 2].map(|it| worker(&it)), take_warnings());
    let out = sender.connect(&receiver.address()).unwrap();
    [0x2a, 7].into_iter().for_each(|tag| out.send(tag, "abc").detach());
    step_until(&[&sender, &receiver], || receiver.probe(7).is_some());
    let name = out.peer_name();
    assert!(name.starts_with(&format!("pid {} on ", std::process::id())), "{name}");
    drop((receiver, sender));
    let oldest = format!("2 in all; the oldest has the tag 0x2a and 3 bytes, and is from {name}");
    assert_eq!(take_warnings(), [format!("{name}: a worker closes with messages that it has not received, {oldest}")]);
}

#[test]
fn the_lanes_to_a_peer_that_has_gone_are_no_fall() {
    let ([ours, gone], _) = ([[("transports", "mm,tcp")]; 2].map(|it| worker(&it)), take_warnings());
    let address = gone.address();
    drop(gone);
    let failure = ours.connect(&address).and_then(|out| Ok(finish!([&ours], out.send(1, "x"))?));
    assert_matches!(failure.map(drop), Err(Error::Unreachable(_)));
    assert_eq!(take_warnings(), [""; 0]);
}

#[test]
fn a_refused_dial_gives_its_cause_alone() {
    let (worker, closed) = (worker(&[]), std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let failure = worker.dial(&closed.to_string(), &[]).and_then(|out| Ok(finish!([&worker], out.connected())?));
    let text = failure.map(drop).unwrap_err().to_string();
    assert!(text.starts_with(&format!("cannot reach the peer: {closed}: ")), "{text}");
    assert!(text.contains("refused") && !text.contains('\n'), "{text}");
}
