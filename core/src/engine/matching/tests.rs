//! Both queues against plain lists that are searched from the front.

use fastrand::Rng;
use slotmap::SlotMap;

use super::{Pattern, Posted, Receive, Selector, Unexpected};
use crate::engine::{Arrival, EndpointId, RequestKey, UnexpectedKey};
use crate::memory::Data;

const SEEDS: u64 = 200;
const STEPS: usize = 400;

/// Draws tags and patterns. Seeds differ in how often these meet, and so in how long the queues grow.
struct Draw {
    rng: Rng,
    tags: u64,
    masks: &'static [u64],
}

impl Draw {
    fn new(seed: u64) -> Draw {
        let mut rng = Rng::with_seed(seed);
        let masks = &[u64::MAX, u64::MAX, 0xf, !0xf, 1, 0][..rng.usize(1..=6)];
        Draw { tags: 1 << rng.u32(..7), masks, rng }
    }

    fn message(&mut self) -> (u64, u64) {
        (self.rng.u64(..self.tags).wrapping_mul(0x8000_0000_0000_0001), self.rng.u64(1..4))
    }

    fn pattern(&mut self) -> Pattern {
        let ((tag, origin), mask) = (self.message(), *self.rng.choice(self.masks).unwrap());
        Pattern {
            selector: Selector::masked(tag, mask),
            origin: if self.rng.bool() { origin } else { Pattern::ANYONE },
        }
    }

    /// Whether to add an entry: mostly so for a while, and then mostly not, so that queues fill and empty.
    fn grows(&mut self, step: usize) -> bool {
        self.rng.u8(..10) < if (step / 50).is_multiple_of(2) { 7 } else { 1 }
    }
}

fn takes(pattern: &Pattern, (tag, origin): (u64, u64)) -> bool {
    (tag ^ pattern.selector.tag) & pattern.selector.mask == 0 && [Pattern::ANYONE, origin].contains(&pattern.origin)
}

#[test]
fn a_message_takes_the_oldest_receive_that_matches() {
    for seed in 0..SEEDS {
        let (mut draw, mut posted) = (Draw::new(seed), Posted::default());
        // Keys are used again, as the engine's are.
        let mut keys = SlotMap::<RequestKey, ()>::default();
        let mut model: Vec<(RequestKey, Pattern)> = Vec::new();
        for step in 0..STEPS {
            let mut gone = Vec::new();
            match draw.rng.u8(..40) {
                _ if draw.grows(step) => {
                    let (request, pattern) = (keys.insert(()), draw.pattern());
                    posted.push(Receive { pattern, request, sink: Data::EMPTY });
                    model.push((request, pattern));
                }
                0 => {
                    let (_, origin) = draw.message();
                    gone.extend(model.iter().filter(|(_, it)| it.origin == origin).map(|&(request, _)| request));
                    let mut taken = posted.take_from(origin);
                    taken.sort();
                    gone.sort();
                    assert_eq!(taken, gone, "seed {seed}");
                }
                1..8 => {
                    gone.extend(draw.rng.choice(&model).map(|&(request, _)| request));
                    posted.remove(gone.first().copied().unwrap_or_default());
                }
                choice => {
                    let ((tag, origin), suits, mut asked) = (draw.message(), choice > 12, None);
                    let oldest = model.iter().find(|(_, it)| takes(it, (tag, origin))).map(|&(request, _)| request);
                    let taken = posted.take(tag, origin, |receive| asked.replace(receive.request).is_none() && suits);
                    assert_eq!((asked, taken.map(|it| it.request)), (oldest, oldest.filter(|_| suits)), "seed {seed}");
                    gone.extend(oldest.filter(|_| suits));
                }
            }
            model.retain(|(request, _)| !gone.contains(request));
            gone.into_iter().for_each(|request| keys.remove(request).unwrap());
        }
    }
}

#[test]
fn a_receive_takes_the_oldest_message_that_matches() {
    for seed in 0..SEEDS {
        let (mut draw, mut unexpected) = (Draw::new(seed), Unexpected::default());
        let mut model: Vec<(UnexpectedKey, (u64, u64))> = Vec::new();
        for step in 0..STEPS {
            if draw.grows(step) {
                let ((tag, origin), mut source) = (draw.message(), EndpointId::default());
                source.origin = origin;
                let arrival = Arrival::eager(source, crate::wire::Kind::TAGGED, tag, 0, Default::default());
                model.push((unexpected.push(arrival), (tag, origin)));
                continue;
            }
            let pattern = draw.pattern();
            let oldest = model.iter().position(|&(_, message)| takes(&pattern, message));
            assert_eq!(unexpected.find(&pattern), oldest.map(|at| model[at].0), "seed {seed}");
            // It was a probe, or some sender withdraws its message, or it was a receive.
            let gone = [None, draw.rng.choice(0..model.len()), oldest, oldest][draw.rng.usize(..4)];
            if let Some((key, message)) = gone.map(|at| model.remove(at)) {
                assert_eq!(unexpected.remove(key).map(|it| (it.word, it.source.origin)), Some(message), "seed {seed}");
                assert!(unexpected.get(key).is_none() && unexpected.remove(key).is_none());
            }
            assert_eq!(unexpected.is_empty(), model.is_empty());
        }
    }
}
