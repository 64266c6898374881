//! One process of the soak: it finds its peers in a folder, and keeps traffic going with each.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::Path;
use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use laneway::{Access, Address, Endpoint};
use laneway_testing::pair::worker;

use crate::traffic::{self, Traffic};
use crate::{MEMBERS, PATIENCE, VETERANS};

/// What a member tells the others, and again and again the supervisor.
pub struct Card {
    pub checked: u64,
    address: Address,
    key: Vec<u8>,
}

impl Card {
    pub fn read(folder: &Path, place: usize) -> Option<Card> {
        let bytes = std::fs::read(folder.join(place.to_string())).ok()?;
        let (checked, rest) = bytes.split_first_chunk()?;
        let address = Address::from_bytes(rest).unwrap();
        Some(Card { checked: u64::from_le_bytes(*checked), key: rest[address.to_bytes().len()..].into(), address })
    }

    fn write(&self, folder: &Path, place: usize) {
        let draft = folder.join(format!("{place}.new"));
        std::fs::write(&draft, [&self.checked.to_le_bytes(), &self.address.to_bytes()[..], &self.key].concat())
            .unwrap();
        std::fs::rename(draft, folder.join(place.to_string())).unwrap();
    }
}

type Task<'w> = Pin<Box<dyn Future<Output = ()> + 'w>>;

struct Peer<'w> {
    address: Address,
    endpoint: Option<Endpoint<'w>>,
    /// It runs until the peer is lost, and this is when.
    traffic: Result<Task<'w>, Instant>,
}

/// `name` has the member's place, and how many have had that place before.
pub fn run(folder: &Path, name: &str, seed: u64) {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).unwrap();
    let [place, life] = [0, 1].map(|at| name.split(' ').nth(at).unwrap().parse::<usize>().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let ways: [&[_]; 3] = [&[], &[("transports", "tcp")], &[("mm.cross_memory", "off")]];
    let worker = worker(ways[if place < VETERANS { 0 } else { random.usize(..ways.len()) }]);
    let ends = (place >= VETERANS).then(|| Instant::now() + Duration::from_millis(random.u64(..15_000)));

    // A dead member's last put may land late, so its successor takes another window.
    let (window, length) = (place * 4 + life % 4, MEMBERS * 4 * traffic::WINDOW);
    let context = worker.context();
    let region = if random.bool() {
        context.allocate(length, Access::ALL)
    } else {
        context.register(vec![1; length], Access::ALL)
    };
    let (region, (keep, kept), checked) = (region.unwrap(), mpsc::channel(), Cell::new(0));
    worker.set_handler(traffic::QUESTION, move |_, message| _ = keep.send(message.keep()));
    let mut card = Card { checked: 0, address: worker.address(), key: region.key() };

    let order = traffic::Order::default();
    let (mut peers, mut answers, mut next_look) = (HashMap::<usize, Peer>::new(), Vec::<Task>::new(), Instant::now());

    while ends.is_none_or(|ends| Instant::now() < ends) {
        if Instant::now() >= next_look {
            (next_look, card.checked) = (Instant::now() + Duration::from_millis(100), checked.get());
            card.write(folder, place);
            for (other, Card { address, key, .. }) in (0..MEMBERS).filter_map(|it| Some((it, Card::read(folder, it)?)))
            {
                if let Some(known) = peers.get(&other).filter(|known| known.address == address) {
                    let lost = known.traffic.as_ref().err();
                    assert!(lost.is_none_or(|lost| lost.elapsed() < PATIENCE), "{place} has lost {other}, which lives");
                } else if peers.get(&other).is_none_or(|earlier| earlier.traffic.is_err()) {
                    let (endpoint, region) = (worker.connect(&address).ok(), context.open_remote(&key).unwrap());
                    let traffic =
                        endpoint.map(|peer| Traffic { peer, region, window, checked: &checked }.run(random.u64(..)));
                    let traffic = traffic.map(|it| Box::pin(it) as Task).ok_or_else(Instant::now);
                    let earlier = peers.insert(other, Peer { address, endpoint, traffic });
                    earlier.and_then(|earlier| earlier.endpoint).inspect(|endpoint| endpoint.abort());
                }
            }
        }
        for message in kept.try_iter() {
            answers.extend(order.tasks_for(message.resume(&worker).unwrap(), &checked));
        }
        let is_over = |task: &mut Task| task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        answers.retain_mut(|task| !is_over(task));
        for peer in peers.values_mut() {
            if peer.traffic.as_mut().is_ok_and(is_over) {
                peer.traffic = Err(Instant::now());
            }
        }
        worker.wait(Some(Duration::from_millis(1)));
    }
}
