//! A long transfer is given up while the other process is stopped in the middle of it.

use std::time::Duration;

use laneway::{Error, Region, Worker};
use laneway_testing::pair::{pattern, step_until, worker};
use laneway_testing::sandbox::{Child, alone};

use crate::rig::*;

const LENGTH: usize = 10_000_000;
const POISON: u8 = 0xdb;
const ROUNDS: usize = 8;
const MESSAGE: u64 = 1;
const VERDICT: u64 = 2;

/// Waits for a buffer to come back, poisons it, and has the peer go on.
///
/// Only a peer that can be in the middle of copying the buffer may hold it up.
fn take_back(worker: &Worker, peer: &Child, transport: Changes, buffer: &Region, is_back: impl Fn() -> bool) {
    let poison = vec![POISON; LENGTH];
    if transport == MM && !is_back() {
        serve_for(worker, Duration::from_millis(10));
        if !is_back() {
            peer.resume();
        }
    }
    step_until(&[worker], is_back);
    buffer.write(0, &poison).unwrap();
    peer.resume();
}

fn give_up_receives(transport: Changes) {
    let (ours, message) = (worker(transport), pattern(MESSAGE, LENGTH));
    let (mut sender, endpoint) = connected_peer(&ours, transport, |worker, endpoint, line| {
        for _ in 0..ROUNDS {
            serve_and_hear(worker, line);
            let send = endpoint.send(MESSAGE, message.clone());
            step_until(&[worker], || send.is_done());
            let error = send.wait().err().map(Error::from);
            assert!(matches!(error, None | Some(Error::CancelledByPeer)), "{error:?}");
            end(endpoint.send(VERDICT, vec![u8::from(error.is_none())])).unwrap();
        }
        serve_and_hear(worker, line);
    });
    for round in 0..ROUNDS {
        println!("{transport:?}, round {round}");
        let buffer = open_buffer(&ours, vec![0; LENGTH]);
        let receive = endpoint.receive(MESSAGE, buffer.slice(0..LENGTH).unwrap());
        sender.line.say(b"send");
        // On mm the sender writes from the back.
        let marks = [round / 2 * MIB, LENGTH - 8 - round / 2 * MIB];
        step_until(&[&ours], || marks.into_iter().any(|mark| is_written(&buffer, mark)));
        sender.stop();

        let was_received = if round.is_multiple_of(2) {
            receive.cancel();
            let was_whole = receive.is_done() && contents(&buffer) == message;
            take_back(&ours, &sender, transport, &buffer, || receive.is_done());
            let error = receive.wait().err().map(Error::from);
            assert!(matches!(error, None | Some(Error::Cancelled | Error::Abandoned)), "{error:?}");
            assert!(error.is_some() || was_whole || transport == MM);
            Some(error.is_none())
        } else {
            drop(receive);
            take_back(&ours, &sender, transport, &buffer, || buffer.is_quiet());
            None
        };

        let mut verdict = None;
        let told = endpoint.receive(VERDICT, vec![0]);
        serve_until(&ours, || told.is_done() || endpoint.probe(MESSAGE).is_some());
        if endpoint.probe(MESSAGE).is_some() {
            assert_ne!(was_received, Some(true), "the message arrived twice");
            receive_pattern(&ours, MESSAGE, LENGTH);
            verdict = Some(true);
        }
        let was_sent = end(told).unwrap().buffer == [1];
        assert_eq!(verdict.or(was_received).unwrap_or(was_sent), was_sent, "the two sides disagree");
        assert!(contents(&buffer) == vec![POISON; LENGTH], "the buffer was written after it came back");
    }
    sender.line.say(b"exit");
    sender.join();
}

#[test]
fn a_receive_given_up_while_its_sender_is_stopped_is_left_alone() {
    alone(|| [MM, MM_BY_FRAMES, TCP].into_iter().for_each(give_up_receives));
}

fn give_up_sends(transport: Changes) {
    let (ours, message) = (worker(transport), pattern(MESSAGE, LENGTH));
    let (mut receiver, endpoint) = connected_peer(&ours, transport, |worker, endpoint, line| {
        for round in 0..ROUNDS {
            let buffer = open_buffer(worker, vec![0; LENGTH]);
            let receive = endpoint.receive(MESSAGE, buffer.slice(0..LENGTH).unwrap());
            step_until(&[worker], || is_written(&buffer, round * MIB / 2));
            line.say(b"under way");
            step_until(&[worker], || receive.is_done());
            let error = receive.wait().err().map(Error::from);
            match error {
                None => assert!(contents(&buffer) == message, "a send was read after its buffer came back"),
                Some(ref error) => assert_eq!(*error, Error::CancelledByPeer),
            }
            end(endpoint.send(VERDICT, vec![u8::from(error.is_none())])).unwrap();
        }
        serve_and_hear(worker, line);
    });
    for round in 0..ROUNDS {
        println!("{transport:?}, round {round}");
        let buffer = open_buffer(&ours, message.clone());
        let send = endpoint.send(MESSAGE, buffer.slice(0..LENGTH).unwrap());
        step_until(&[&ours], || receiver.line.has_news());
        receiver.stop();
        receiver.line.hear();
        send.cancel();
        take_back(&ours, &receiver, transport, &buffer, || send.is_done());
        let was_received = end(endpoint.receive(VERDICT, vec![0])).unwrap().buffer == [1];
        match send.wait().map_err(Error::from) {
            Ok(_) => assert!(was_received),
            Err(Error::Cancelled) => assert!(!was_received),
            Err(error) => assert_eq!(error, Error::Abandoned),
        }
    }
    receiver.line.say(b"exit");
    receiver.join();
}

#[test]
fn a_send_cancelled_while_its_receiver_is_stopped_arrives_whole_or_fails() {
    alone(|| [MM, MM_BY_FRAMES, TCP].into_iter().for_each(give_up_sends));
}
