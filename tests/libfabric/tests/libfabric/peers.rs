//! Peers in other processes, which die, stop or compute.

use std::time::Duration;

use laneway::{Access, Address, Error};
use laneway_testing::pair::{pattern, worker};
use laneway_testing::sandbox::{Child, PATIENCE};

use crate::processes::*;
use crate::rig::{assert_matches, error};
use crate::setup::on_each;

const WARY: Changes = &[("libfabric.keepalive", "1500ms")];
const BEYOND_KEEPALIVE: Duration = Duration::from_millis(2500);

on_each!(a_killed_peer_fails_each_request_and_spares_other_peers);
on_each!(a_peer_that_computes_is_alive_and_what_it_sent_arrives);
on_each!(a_peer_that_queues_long_puts_or_gets_is_alive: tcp);
on_each!(a_stopped_peer_keeps_a_get_until_it_goes_on: tcp, shm, efa);
on_each!(a_peer_that_was_given_up_and_goes_on_is_reached_again: efa);
on_each!(a_long_registration_does_not_look_like_death: efa, cxi);
on_each!(a_forked_child_that_drops_the_worker_harms_nobody: tcp, shm, efa);
on_each!(threads_of_one_context_share_a_device: shm, efa);

/// shm leaves a killed process's file behind.
fn remove_files_of(process: &[u8]) {
    let start = format!("{}:", String::from_utf8_lossy(process));
    let files = std::fs::read_dir("/dev/shm").unwrap().flatten();
    files.filter(|file| file.file_name().to_string_lossy().starts_with(&start)).for_each(|file| {
        std::fs::remove_file(file.path()).unwrap();
    });
}

/// A peer that opens a patterned region, says its process and its key, and then serves.
fn holder(worker: &laneway::Worker, _: laneway::Endpoint, line: &mut laneway_testing::sandbox::Line) {
    let region = worker.context().register(pattern(5, 4 * MIB), Access::READ).unwrap();
    line.say(std::process::id().to_string().as_bytes());
    line.say(&region.key());
    serve_for(worker, PATIENCE);
}

fn a_killed_peer_fails_each_request_and_spares_other_peers(changes: Changes) {
    let changes = &[changes, WARY].concat();
    let ours = worker(changes);
    let (bystander, spared) = connected_peer(&ours, changes, |worker, _, _| echo(worker));
    let (mut victim, endpoint) = connected_peer(&ours, changes, holder);
    let [process, key] = [(); 2].map(|()| serve_and_hear(&ours, &mut victim.line));
    let remote = ours.context().open_remote(&key).unwrap();
    end(endpoint.get(&remote, 0, vec![0; MIB])).unwrap();

    victim.stop();
    let mut requests: Vec<_> = (0..8).map(|_| endpoint.get(&remote, 0, vec![0; MIB])).collect();
    requests.extend((0..8).map(|tag| endpoint.send(tag, vec![1; 4 * MIB])));
    requests.extend((0..400).map(|tag| endpoint.send_synchronous(tag, vec![1; 8])));
    requests.push(endpoint.receive(1, vec![0; 8]));
    serve_for(&ours, Duration::from_millis(50));
    victim.kill();
    remove_files_of(&process);
    for request in requests {
        assert_matches!(error(end(request)), Error::PeerLost(_));
    }
    // By now the provider has been told to forget the peer.
    serve_for(&ours, BEYOND_KEEPALIVE);
    try_out(&ours, spared);
    drop(ours);
    bystander.join();
}

fn a_peer_that_computes_is_alive_and_what_it_sent_arrives(changes: Changes) {
    const SIZES: [usize; 3] = [8, 1000, 4000];
    let changes = &[changes, WARY].concat();
    let ours = worker(changes);
    let (mut peer, endpoint) = connected_peer(&ours, changes, |worker, endpoint, line| {
        (0..60).for_each(|tag| send_pattern(endpoint, tag, SIZES[tag as usize % 3]));
        line.hear();
        (0..600).for_each(|tag| _ = receive_pattern(worker, tag, 1000));
        echo(worker);
    });
    (0..60).for_each(|tag| _ = receive_pattern(&ours, tag, SIZES[tag as usize % 3]));
    // More than a window.
    let sends: Vec<_> = (0..600).map(|tag| endpoint.send(tag, pattern(tag, 1000))).collect();
    serve_for(&ours, BEYOND_KEEPALIVE);
    peer.line.say(b"go on");
    sends.into_iter().for_each(|send| drop(end(send).unwrap()));
    try_out(&ours, endpoint);
    drop(ours);
    peer.join();
}

fn a_peer_that_queues_long_puts_or_gets_is_alive(changes: Changes) {
    const LENGTH: usize = 32 * MIB;
    let changes = &[changes, &[("libfabric.keepalive", "500ms")]].concat();
    let ours = worker(changes);
    let (mut peer, endpoint) = connected_peer(&ours, changes, |worker, _, line| {
        let region = open_buffer(worker, vec![0; LENGTH]);
        line.say(&region.key());
        line.say(&worker.address().to_bytes());
        (0..3).for_each(|_| echo(worker));
    });
    let remote = ours.context().open_remote(&serve_and_hear(&ours, &mut peer.line)).unwrap();
    // Its link shares the provider's connection.
    let bystander = ours.context().worker().unwrap();
    let idle = bystander.connect(&Address::from_bytes(&serve_and_hear(&ours, &mut peer.line)).unwrap()).unwrap();
    try_out(&bystander, idle);
    let region = open_buffer(&ours, vec![1; LENGTH]);
    let whole = || region.slice(0..LENGTH).unwrap();
    let puts: Vec<_> = (0..128).map(|_| endpoint.put(&remote, 0, whole())).collect();
    puts.into_iter().for_each(|put| drop(end(put).unwrap()));
    end(endpoint.flush()).unwrap();
    let gets: Vec<_> = (0..128).map(|_| endpoint.get(&remote, 0, whole())).collect();
    gets.into_iter().for_each(|get| drop(end(get).unwrap()));
    try_out(&bystander, idle);
    try_out(&ours, endpoint);
    drop(ours);
    peer.join();
}

fn a_stopped_peer_keeps_a_get_until_it_goes_on(changes: Changes) {
    const A_WHILE: Duration = Duration::from_millis(300);
    let changes = &[changes, WARY, &[("route", "get")]].concat();
    let ours = worker(changes);
    // It answers the request for its key only once this side has ceased to poll.
    let (mut peer, _) = connected_peer(&ours, changes, |worker, endpoint, line| {
        let _send = endpoint.send(1, pattern(5, MIB));
        worker.progress();
        line.say(std::process::id().to_string().as_bytes());
        line.hear();
        serve_for(worker, A_WHILE);
        line.say(b"answered");
        serve_for(worker, PATIENCE);
    });
    let process = serve_and_hear(&ours, &mut peer.line);
    let get = ours.receive(1, vec![0; MIB]);
    serve_for(&ours, A_WHILE);
    peer.line.say(b"answer");
    peer.line.hear();

    peer.stop();
    serve_for(&ours, BEYOND_KEEPALIVE);
    assert!(!get.is_done(), "the buffer came back while the peer could still fill it");
    peer.resume();
    assert_matches!(error(end(get)), Error::PeerLost(why) if why.contains("keepalive"));
    drop(peer);
    remove_files_of(&process);
}

fn a_peer_that_was_given_up_and_goes_on_is_reached_again(changes: Changes) {
    let changes = &[changes, WARY].concat();
    let ours = worker(changes);
    let (mut peer, endpoint) = connected_peer(&ours, changes, |worker, _, line| {
        line.say(&worker.address().to_bytes());
        serve_and_hear(worker, line);
        echo(worker);
    });
    let address = Address::from_bytes(&serve_and_hear(&ours, &mut peer.line)).unwrap();
    peer.stop();
    assert_matches!(error(end(endpoint.receive(1, vec![0; 8]))), Error::PeerLost(_));
    peer.resume();
    serve_for(&ours, BEYOND_KEEPALIVE);
    peer.line.say(b"go on");
    try_out(&ours, ours.connect(&address).unwrap());
    peer.join();
}

fn a_long_registration_does_not_look_like_death(changes: Changes) {
    let changes = &[changes, WARY].concat();
    let ours = worker(changes);
    let (peer, endpoint) = connected_peer(&ours, changes, |worker, _, _| echo(worker));
    drop(ours.context().register(vec![0; 1024 * MIB], Access::READ).unwrap());
    try_out(&ours, endpoint);
    drop(ours);
    peer.join();
}

fn a_forked_child_that_drops_the_worker_harms_nobody(changes: Changes) {
    let mut ours = Some(worker(changes));
    let (peer, endpoint) = connected_peer(ours.as_ref().unwrap(), changes, |worker, _, _| echo(worker));
    let endpoint = endpoint.id();
    Child::fork(|_| drop(ours.take())).join();
    let ours = ours.unwrap();
    try_out(&ours, ours.endpoint(endpoint));
    drop(ours);
    peer.join();
}

/// Each sleeps as it waits, and may take the others' messages from the provider.
fn threads_of_one_context_share_a_device(changes: Changes) {
    const ROUNDS: u64 = 200;
    let length = |tag: u64| if tag.is_multiple_of(50) { MIB } else { tag as usize };
    let (context, center) = (worker(changes).context().clone(), worker(changes));
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let (context, address) = (&context, center.address());
            scope.spawn(move || {
                let worker = context.worker().unwrap();
                let endpoint = worker.connect(&address).unwrap();
                for round in 0..ROUNDS {
                    send_pattern(endpoint, round * 3 + thread, length(round * 3 + thread));
                    receive_pattern(&worker, round, length(round));
                }
            });
        }
        for tag in 0..3 * ROUNDS {
            send_pattern(receive_pattern(&center, tag, length(tag)), tag / 3, length(tag / 3));
        }
    });
}
