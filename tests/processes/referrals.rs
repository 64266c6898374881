//! A dialler that a listener has referred to another worker, which has no link to it until it polls.

use std::time::Duration;

use laneway::{Endpoint, Error, Worker};
use laneway_testing::pair::{step_until, worker};
use laneway_testing::sandbox::{Child, alone};

use crate::rig::*;

const IMPATIENT: Changes = &[("handshake_timeout", "100ms")];

/// Forks a dialler, which stops polling once it is accepted, until it is told to go on and send.
fn refer<'w>(front: &Worker, server: &'w Worker) -> (Child, Endpoint<'w>) {
    let listener = front.listen("127.0.0.1:0").unwrap();
    let (mut child, _) = spawn(IMPATIENT, |worker, line| {
        let endpoint = worker.dial(&listener.address().to_string(), &[]).unwrap();
        serve_and_hear(worker, line);
        line.say(b"computing");
        line.hear();
        send_pattern(endpoint, 1, MIB);
    });
    end(listener.ready()).unwrap();
    child.line.say(b"stop");
    child.line.hear();
    (child, listener.try_next().unwrap().accept_on(server).unwrap())
}

#[test]
fn a_referred_dialler_that_computes_is_waited_for() {
    alone(|| {
        let (front, server) = (worker(IMPATIENT), worker(IMPATIENT));
        let (mut child, endpoint) = refer(&front, &server);
        serve_for(&server, Duration::from_secs(1));
        assert_eq!(endpoint.error(), None);
        child.line.say(b"go on");
        let receive = endpoint.receive(1, vec![0; MIB]);
        step_until(&[&front, &server], || receive.is_done());
        assert_eq!(receive.wait().unwrap().buffer.len(), MIB);
    });
}

#[test]
fn a_referred_dialler_that_dies_is_noticed() {
    alone(|| {
        let (front, server) = (worker(IMPATIENT), worker(IMPATIENT));
        let (child, endpoint) = refer(&front, &server);
        drop(child);
        assert!(matches!(end(endpoint.connected()).unwrap_err().error, Error::PeerLost(_)));
    });
}
