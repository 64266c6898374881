//! The promises of links, under faults.

mod network;

use std::time::Duration;

use fastrand::Rng;
use laneway_plugin_api::{Code, Head, LinkId, Posted};
use network::{Activity, Faults, KEEPALIVE, World};

use super::wire::HEADER;
use super::{Event, MAX_FRAME, WINDOW};

const SECOND: Duration = Duration::from_secs(1);
const BAD: Faults = Faults { loss: 0.15, duplicates: 0.1, delays: 0.1, no_room: 0.1 };

/// The frames from one end of a link to the other.
struct Flow {
    from: (usize, LinkId),
    to: (usize, LinkId),
    sent: u64,
    received: u64,
    longest: usize,
}

impl Flow {
    fn both_ways(world: &mut World, from: usize, to: usize, longest: usize) -> [Flow; 2] {
        let (near, far) = world.link(from, to);
        let (from, to) = ((from, near), (to, far));
        [(from, to), (to, from)].map(|(from, to)| Flow { from, to, sent: 0, received: 0, longest })
    }

    fn frame(&self, serial: u64) -> (Head, Vec<u8>) {
        let mut rng = Rng::with_seed(serial << 16 | (self.from.0 as u64) << 8 | u64::from(self.from.1));
        let mut data = vec![0; [0, self.longest, rng.usize(..=self.longest), 8][rng.usize(..4)]];
        rng.fill(&mut data);
        (Head(serial, rng.u64(..)), data)
    }

    /// Sends until the link is busy or that many frames were taken.
    fn send_up_to(&mut self, world: &mut World, count: u64) {
        while self.sent < count {
            let ((head, data), now) = (self.frame(self.sent), world.now());
            match world.nodes[self.from.0].links.send(self.from.1, head, &data, now).unwrap() {
                Posted::Done => self.sent += 1,
                _ => return,
            }
        }
    }

    /// Checks the frames that have arrived, and returns their count so far.
    fn receive(&mut self, world: &mut World) -> u64 {
        world.nodes[self.to.0].events.retain(|(id, event)| match event {
            Event::Frame(frame) if *id == self.to.1 => {
                assert_eq!((frame.head, frame.data().to_vec()), self.frame(self.received));
                self.received += 1;
                false
            }
            event => !matches!(event, Event::Room),
        });
        self.received
    }

    #[track_caller]
    fn carry(&mut self, world: &mut World, count: u64) {
        world.until(KEEPALIVE, |world| {
            self.send_up_to(world, count);
            self.receive(world) == count
        });
    }
}

fn pair(longest: usize) -> (World, Flow) {
    let mut world = World::new(1, 2, 4096);
    let [flow, _] = Flow::both_ways(&mut world, 0, 1, longest);
    (world, flow)
}

/// An old datagram again, or one whose sender knows no key.
fn mischief(world: &mut World, rng: &mut Rng) {
    let network = &mut *world.network.borrow_mut();
    let (to, mut datagram) = network.history[rng.usize(..network.history.len())].clone();
    match rng.u8(..4) {
        0 => datagram[rng.usize(..8)] ^= 1 << rng.u8(..8),
        1 => datagram.truncate(rng.usize(..HEADER)),
        2 => rng.fill(&mut datagram),
        _ => {}
    }
    network.inject(to, datagram);
}

fn downs(world: &World) -> usize {
    world.nodes.iter().flat_map(|node| &node.events).filter(|(_, event)| matches!(event, Event::Down(_))).count()
}

#[test]
fn frames_arrive_once_and_in_order_whatever_the_network_does() {
    const FRAMES: u64 = 100;
    for seed in 0..60 {
        println!("seed {seed}");
        let (mut world, mut rng) = (World::new(seed, 3, 256 << (seed % 5)), Rng::with_seed(seed));
        world.network.borrow_mut().faults = BAD;
        let links = [(0, 1), (0, 1), (2, 1), (2, 2)].map(|(from, to)| Flow::both_ways(&mut world, from, to, MAX_FRAME));
        let mut flows: Vec<_> = links.into_iter().flatten().collect();
        world.until(60 * SECOND, |world| {
            if rng.u8(..4) == 0 {
                world.nodes[rng.usize(..3)].activity =
                    if rng.u8(..4) > 0 { Activity::Polls } else { Activity::Computes };
                mischief(world, &mut rng);
            }
            flows.iter_mut().for_each(|flow| flow.send_up_to(world, FRAMES.min(flow.sent + rng.u64(1..40))));
            flows.iter().all(|flow| flow.sent == FRAMES)
        });
        world.nodes.iter_mut().for_each(|node| node.activity = Activity::Polls);
        flows.iter_mut().skip(1).step_by(2).for_each(|back| back.carry(&mut world, FRAMES));

        // What is still under way must outlast a graceful close.
        for Flow { from: (node, id), .. } in flows.iter().step_by(2) {
            let now = world.now();
            world.nodes[*node].links.close(*id, true, now);
        }
        world.until(2 * KEEPALIVE, |world| downs(world) == flows.len());
        assert!(flows.iter_mut().all(|flow| flow.receive(&mut world) == FRAMES));
        world.pass(2 * KEEPALIVE);
        assert_eq!(world.nodes.iter().map(|node| node.events.len()).sum::<usize>(), flows.len());
        assert!(world.nodes.iter().all(|node| node.links.count() == 0 && node.links.deadline(world.now()).is_none()));
    }
}

#[test]
fn a_peer_that_computes_for_an_hour_is_not_dead_and_holds_one_window() {
    let (mut world, mut flow) = pair(8);
    world.network.borrow_mut().faults = BAD;
    world.nodes[1].activity = Activity::Computes;
    let (start, unread) = (world.now(), world.start_link(0, 1));
    world.until(3700 * SECOND, |world| {
        flow.send_up_to(world, 1000);
        world.now() - start > 3600 * SECOND
    });
    assert_eq!(flow.sent, WINDOW);
    assert!(matches!(world.nodes[0].events[..], [(id, Event::Up)] if id == unread));
    world.nodes[1].activity = Activity::Polls;
    flow.carry(&mut world, 1000);
}

#[test]
fn a_dead_peer_is_noticed_within_twice_the_keepalive_in_every_state() {
    for state in ["idle", "sending", "out of credit", "closing", "connecting"] {
        let (mut world, mut flow) = pair(8);
        if state == "out of credit" {
            world.nodes[1].activity = Activity::Computes;
            flow.send_up_to(&mut world, 1000);
        }
        world.pass(SECOND / 100);
        world.nodes[1].activity = Activity::Dead;
        let now = world.now();
        match state {
            "sending" | "closing" => flow.send_up_to(&mut world, 10),
            "connecting" => _ = world.start_link(0, 1),
            _ => {}
        }
        if state == "closing" {
            world.nodes[0].links.close(flow.from.1, true, now);
        }
        world.until(2 * KEEPALIVE, |world| world.nodes[0].links.count() == 0);
        let is_silence = |event: &Event| matches!(event, Event::Down(why) if why.text().contains("does not answer"));
        assert!(world.nodes[0].events.iter().all(|(_, event)| is_silence(event)), "{state}");
        assert_eq!(downs(&world), 1 + usize::from(state == "connecting"));
        let refusal = world.nodes[0].links.send(flow.from.1, Head(0, 0), &[], now).unwrap_err();
        assert_eq!(refusal.code(), Code::LinkDown);
    }
}

#[test]
fn a_cut_for_the_whole_keepalive_loses_nothing_whenever_it_begins() {
    for tenths in [0, 1, 12, 13, 24, 25, 26, 27] {
        let (mut world, mut flow) = pair(8);
        world.pass(SECOND * tenths / 10);
        world.network.borrow_mut().faults.loss = 1.0;
        flow.send_up_to(&mut world, u64::from(tenths % 2) * 100);
        world.pass(KEEPALIVE);
        world.network.borrow_mut().faults.loss = 0.0;
        world.pass(KEEPALIVE);
        flow.carry(&mut world, 200);
    }
}

#[test]
fn a_pause_of_both_ends_loses_nothing() {
    let (mut world, mut flow) = pair(MAX_FRAME);
    flow.carry(&mut world, 100);
    world.pass(SECOND);
    world.network.borrow_mut().now += 100 * KEEPALIVE;
    world.pass(KEEPALIVE);
    flow.carry(&mut world, 200);
}

#[test]
fn one_loss_is_mended_by_one_datagram_with_no_timeout() {
    let (mut world, mut flow) = pair(8);
    world.network.borrow_mut().history.clear();
    world.network.borrow_mut().faults.loss = 1.0;
    flow.send_up_to(&mut world, 1);
    world.network.borrow_mut().faults.loss = 0.0;
    let start = world.now();
    flow.carry(&mut world, 20);
    assert!(world.now() - start < Duration::from_micros(100));
    world.pass(SECOND);
    assert_eq!(world.network.borrow().history.iter().filter(|(to, _)| *to == 1).count(), 21);
}

#[test]
fn a_flush_ends_only_once_the_peer_has_the_frames() {
    let (mut world, mut flow) = pair(8);
    world.nodes[1].activity = Activity::Computes;
    world.network.borrow_mut().faults.loss = 1.0;
    flow.send_up_to(&mut world, 10);
    let now = world.now();
    assert_eq!(world.nodes[0].links.flush(flow.from.1, 7, now), Ok(Posted::Pending));
    world.pass(SECOND);
    assert!(world.nodes[0].events.is_empty());
    world.network.borrow_mut().faults.loss = 0.0;
    world.until(SECOND, |world| matches!(world.nodes[0].events[..], [(_, Event::Flushed(7))]));
    (world.nodes[0].activity, world.nodes[1].activity) = (Activity::Dead, Activity::Polls);
    flow.carry(&mut world, 10);
}

#[test]
fn a_replay_of_a_whole_link_opens_nothing_and_leaves_nothing() {
    let (mut world, mut flow) = pair(8);
    flow.carry(&mut world, 10);
    let now = world.now();
    world.nodes[0].links.close(flow.from.1, false, now);
    world.until(SECOND, |world| downs(world) == 2);
    world.nodes.iter_mut().for_each(|node| node.events.clear());

    let history = world.network.borrow().history.clone();
    history.into_iter().for_each(|(to, datagram)| world.network.borrow_mut().inject(to, datagram));
    world.pass(SECOND);
    assert_eq!(world.nodes[1].links.count(), 1, "the stale request was not even taken up");
    world.pass(2 * KEEPALIVE);
    assert!(world.nodes.iter().all(|node| node.events.is_empty() && node.links.count() == 0));
}

#[test]
fn a_peer_that_sends_nonsense_under_its_key_harms_no_other_link() {
    for seed in 0..200 {
        println!("seed {seed}");
        let (mut world, mut rng) = (World::new(seed, 3, 1024), Rng::with_seed(seed));
        let mut spoilt = Flow::both_ways(&mut world, 0, 1, 3000);
        let samples = world.network.borrow().history.len();
        let [mut spared, _] = Flow::both_ways(&mut world, 2, 1, 8);
        let others = samples..world.network.borrow().history.len();
        spoilt.iter_mut().for_each(|flow| flow.send_up_to(&mut world, 20));
        let mut samples = world.network.borrow().history.clone();
        samples.drain(others);
        for _ in 0..200 {
            let (to, mut datagram) = samples[rng.usize(..samples.len())].clone();
            datagram[rng.usize(8..HEADER)] = [rng.u8(..), rng.u8(..70), u8::MAX][rng.usize(..3)];
            datagram.resize([datagram.len(), rng.usize(HEADER..4096)][rng.usize(..2)], 0);
            world.network.borrow_mut().inject(to, datagram);
            world.pass(Duration::from_micros(rng.u64(1..20)));
        }
        spared.carry(&mut world, 100);
        let fits = |event: &Event| !matches!(event, Event::Frame(frame) if frame.data().len() > MAX_FRAME);
        assert!(world.nodes.iter().flat_map(|node| &node.events).all(|(_, event)| fits(event)));
    }
}

#[test]
fn a_peer_with_no_route_back_is_seldom_searched_for_and_connects_once_there_is_one() {
    let mut world = World::new(1, 3, 4096);
    let [mut flow, _] = Flow::both_ways(&mut world, 0, 1, 8);
    world.network.borrow_mut().unroutable = vec![2];
    for _ in 0..20 {
        world.start_link(2, 1);
    }
    let end = world.now() + KEEPALIVE;
    world.until(2 * KEEPALIVE, |world| world.now() >= end);
    assert!(world.network.borrow().vain_searches <= 4);
    world.network.borrow_mut().unroutable.clear();
    world.until(KEEPALIVE, |world| world.nodes[2].events.len() == 20);
    flow.carry(&mut world, 100);
    assert_eq!(downs(&world), 0);
}

#[test]
fn a_port_sends_what_it_owes_between_two_searches_for_a_route() {
    let mut world = World::new(1, 22, 4096);
    let [mut flow, _] = Flow::both_ways(&mut world, 0, 1, 8);
    world.network.borrow_mut().unroutable = (2..22).collect();
    flow.send_up_to(&mut world, 1);
    let now = world.now();
    assert_eq!(world.nodes[0].links.flush(flow.from.1, 7, now), Ok(Posted::Pending));
    for stranger in 2..22 {
        world.start_link(stranger, 1);
    }
    world.network.borrow_mut().history.clear();
    world.until(KEEPALIVE, |world| world.network.borrow().history.iter().any(|(to, _)| *to == 0));
    assert_eq!(world.network.borrow().vain_searches, 1);
}
