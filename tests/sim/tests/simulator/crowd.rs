//! Many peers and one worker. `LANEWAY_TEST_PEERS` says how many.

use std::time::{Duration, Instant};

use laneway_core::simulation::Simulation;
use laneway_core::{Buffer, Error, Request, Worker};
use laneway_sim::{Heap, Spec, World};

use crate::memory::noise;
use crate::sides::context;

const LONG: usize = 3000;

struct Crowd<'w> {
    clock: &'w Simulation,
    hub: &'w Worker,
    peers: &'w [Worker],
}

impl Crowd<'_> {
    /// Steps everybody until the requests have ended, and prints how long that took.
    fn finish<B: Buffer>(&self, phase: &str, requests: &[Request<B>]) {
        let (start, mut left) = (Instant::now(), requests);
        for _ in 0..1000 {
            self.clock.advance(Duration::from_millis(1));
            self.peers.iter().for_each(|peer| _ = peer.progress());
            while self.hub.progress() {}
            left = &left[left.iter().take_while(|request| request.is_done()).count()..];
            if left.is_empty() {
                return println!("{phase}: {:?}", start.elapsed());
            }
        }
        panic!("{phase}: {} requests have not ended", left.len());
    }
}

/// All connect and send at once, get an answer, and then half close and half are killed with a send under way.
#[test]
fn a_worker_serves_a_crowd() {
    let count = std::env::var("LANEWAY_TEST_PEERS").map_or(300, |count| count.parse().unwrap());
    let (clock, world) = (Simulation::start(1), World::new(Spec { max_delay: 0, ..Spec::frames() }));
    let context = context(&world, &[("rendezvous_threshold", "1000".into())]);
    let hub = context.worker().unwrap();
    let (peers, processes): (Vec<_>, Vec<_>) = (0..count).map(|_| world.spawn(|| context.worker().unwrap())).unzip();
    let (crowd, address, before) = (Crowd { clock: &clock, hub: &hub, peers: &peers }, hub.address(), Heap::live());

    let there: Vec<_> = peers.iter().map(|peer| peer.connect(&address).unwrap()).collect();
    let sends: Vec<_> = (0..).zip(&there).map(|(at, it)| it.send(at, noise(at as usize, 100))).collect();
    crowd.finish("connect and send", &sends);
    let receives: Vec<_> = (0..count as u64).rev().map(|at| hub.receive(at, vec![0; 100])).collect();
    crowd.finish("receive", &receives);
    let received = receives.into_iter().rev().map(|request| request.wait().unwrap()).enumerate();
    let back: Vec<_> = received
        .inspect(|(at, it)| assert_eq!(it.buffer, noise(*at, 100)))
        .map(|(_, it)| hub.endpoint(it.source))
        .collect();
    sends.into_iter().for_each(|send| _ = send.wait().unwrap());
    let each = (Heap::live() - before) as usize / count;
    assert!(each < 32 << 10, "both ends of a connection, with the simulated link, take {each} bytes");

    let receives: Vec<_> = there.iter().map(|it| it.receive(0, vec![0; LONG])).collect();
    let sends: Vec<_> = (0..).zip(&back).map(|(at, it)| it.send(0, noise(at, LONG))).collect();
    crowd.finish("answer by rendezvous", &sends);
    sends.into_iter().for_each(|send| _ = send.wait().unwrap());
    (0..).zip(receives).for_each(|(at, receive)| assert_eq!(receive.wait().unwrap().buffer, noise(at, LONG)));

    let receives: Vec<_> = back.iter().map(|it| it.receive(1, vec![0; 8])).collect();
    let sends: Vec<_> = back[count / 2..].iter().map(|it| it.send(2, noise(0, LONG))).collect();
    let closes: Vec<_> = there[..count / 2].iter().map(|it| it.close()).collect();
    crowd.finish("half close", &receives[..count / 2]);
    processes[count / 2..].iter().for_each(|process| world.kill(process));
    crowd.finish("half die", &sends);
    for (at, receive) in receives.into_iter().enumerate() {
        let error = receive.wait().unwrap_err().error;
        assert!(if at < count / 2 { error == Error::PeerClosed } else { matches!(error, Error::PeerLost(_)) });
    }
    assert!(sends.into_iter().all(|send| matches!(send.wait().unwrap_err().error, Error::PeerLost(_))));
    crowd.finish("close", &closes);
    closes.into_iter().for_each(|close| _ = close.wait().unwrap());

    drop((peers, hub, context));
    assert_eq!((world.violations(), world.leaks()), Default::default());
}
