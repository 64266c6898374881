//! A peer that computes for longer than every time limit is not dead.

use std::thread::sleep;
use std::time::Duration;

use laneway::{Endpoint, Worker};
use laneway_testing::pair::{pattern, step_until, worker};
use laneway_testing::sandbox::{Child, Host, alone, as_root_of_a_namespace};

use crate::rig::*;

const LIMITS: Changes = &[("handshake_timeout", "1s"), ("tcp.connect_timeout", "1s"), ("tcp.keepalive", "3s")];
const COMPUTATION: Duration = Duration::from_secs(4);

/// What a process does, in place of polling steadily, at some point of a case.
type Pause<'a> = &'a dyn Fn(&Worker);

/// More than any ring or socket holds, in short messages and long ones.
fn flood() -> impl Iterator<Item = (u64, usize)> {
    (0..1000).map(|tag| (tag, if tag % 250 == 0 { 4 * MIB } else { 8000 }))
}

/// Sends a flood and receives the peer's, with `meanwhile` run before anything is awaited.
fn exchange(worker: &Worker, endpoint: Endpoint, meanwhile: impl FnOnce()) {
    let bytes = pattern(1, 5 * MIB);
    let part = |tag, length| &bytes[tag as usize..][..length];
    let sends: Vec<_> = flood().map(|(tag, length)| endpoint.send(tag, part(tag, length).to_vec())).collect();
    meanwhile();
    for (tag, length) in flood() {
        assert!(end(endpoint.receive(tag, vec![0; length])).unwrap().buffer == part(tag, length));
    }
    sends.into_iter().for_each(|send| drop(end(send).unwrap()));
    assert!(worker.probe(0).is_none(), "a message arrived twice");
}

/// Runs a case on each transport, with the computation starting after each number of polls, all at once.
fn at_every_point(case: fn(Changes, Pause)) {
    alone(|| {
        let mut children = Vec::new();
        for (transport, polls) in [MM, TCP, &[]].into_iter().flat_map(|it| (0..3).map(move |polls| (it, polls))) {
            let compute = |worker: &Worker| {
                for _ in 0..polls {
                    sleep(Duration::from_millis(50));
                    worker.progress();
                }
                sleep(COMPUTATION);
            };
            children.push((transport, polls, Child::fork(|_| case(&[transport, LIMITS].concat(), &compute))));
        }
        for (transport, polls, child) in children {
            println!("{transport:?} after {polls} polls");
            child.join();
        }
    });
}

#[test]
fn a_connected_peer_may_compute_with_full_buffers() {
    at_every_point(|changes, compute| {
        let ours = worker(changes);
        let (peer, endpoint) =
            connected_peer(&ours, changes, |worker, endpoint, _| exchange(worker, endpoint, || compute(worker)));
        exchange(&ours, endpoint, || {});
        drop(ours);
        peer.join();
    });
}

#[test]
fn either_side_of_a_connect_may_compute() {
    at_every_point(|changes, compute| {
        let connect = |initiator: Pause, acceptor: Pause| {
            let (peer, address) = spawn(changes, |worker, _| {
                acceptor(worker);
                exchange(worker, receive_pattern(worker, u64::MAX, 8), || {});
            });
            let ours = worker(changes);
            let endpoint = ours.connect(&address).unwrap();
            endpoint.send(u64::MAX, pattern(u64::MAX, 8)).detach();
            exchange(&ours, endpoint, || initiator(&ours));
            drop(ours);
            peer.join();
        };
        let other = Child::fork(|_| connect(compute, &|_| {}));
        connect(&|_| {}, compute);
        other.join();
    });
}

#[test]
fn either_side_of_a_dial_may_compute() {
    at_every_point(|changes, compute| {
        let dial = |client: Pause, server: Pause| {
            let (mut peer, _) = spawn(changes, |worker, line| {
                let listener = worker.listen("127.0.0.1:0").unwrap();
                line.say(listener.address().to_string().as_bytes());
                server(worker);
                end(listener.ready()).unwrap();
                listener.wait().unwrap().accept(&[]).unwrap();
                echo(worker);
            });
            let ours = worker(changes);
            let endpoint = ours.dial(&String::from_utf8(peer.line.hear()).unwrap(), &[]).unwrap();
            client(&ours);
            try_out(&ours, endpoint);
            peer.join();
        };
        let other = Child::fork(|_| dial(compute, &|_| {}));
        dial(&|_| {}, compute);
        other.join();
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_server_may_compute_while_more_clients_come_than_its_backlog_holds() {
    const CLIENTS: u64 = 16;
    as_root_of_a_namespace(|| {
        let _host = Host::make();
        std::fs::write("/proc/sys/net/core/somaxconn", "4").unwrap();
        let case = |transport: Changes| {
            let changes = [transport, LIMITS].concat();
            let (mut server, address) = spawn(&changes, |worker, line| {
                let listener = worker.listen("127.0.0.1:0").unwrap();
                line.say(listener.address().to_string().as_bytes());
                sleep(COMPUTATION);
                for _ in 0..CLIENTS / 2 {
                    end(listener.ready()).unwrap();
                    listener.wait().unwrap().accept(&[]).unwrap();
                }
                (0..CLIENTS).for_each(|tag| _ = receive_pattern(worker, tag, 8));
                line.say(b"all here");
            });
            let listener = String::from_utf8(server.line.hear()).unwrap();
            let clients: Vec<_> = (0..CLIENTS).map(|_| worker(&changes)).collect();
            let send = |(tag, client): (u64, _)| {
                let endpoint =
                    if tag % 2 == 0 { Worker::connect(client, &address) } else { client.dial(&listener, &[]) };
                endpoint.unwrap().send(tag, pattern(tag, 8))
            };
            let sends: Vec<_> = (0..).zip(&clients).map(send).collect();
            step_until(&Vec::from_iter(&clients), || {
                sleep(Duration::from_millis(1));
                sends.iter().all(|send| send.is_done())
            });
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
            server.line.hear();
            server.join();
        };
        [MM, TCP, &[]].map(|transport| Child::fork(|_| case(transport))).into_iter().for_each(Child::join);
    });
}
