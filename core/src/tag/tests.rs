//! Both queues against plain lists that are searched from the front.

use fastrand::Rng;

use super::{Pattern, Posted, Selector, Unexpected};
use crate::key::EndpointId;
use crate::message::{Body, Envelope, Incoming, Store, span_of};
use crate::request::{Op, Requests};
use crate::wire::Kind;

const SEEDS: u64 = 200;
const STEPS: usize = 800;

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
        self.rng.u8(..10) < if (step / 200).is_multiple_of(2) { 7 } else { 1 }
    }
}

fn takes(pattern: &Pattern, (tag, origin): (u64, u64)) -> bool {
    (tag ^ pattern.selector.tag) & pattern.selector.mask == 0 && [Pattern::ANYONE, origin].contains(&pattern.origin)
}

fn take_first<T>(model: &mut Vec<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    model.iter().position(wanted).map(|at| model.remove(at))
}

#[test]
fn a_message_takes_the_oldest_receive_that_matches() {
    for seed in 0..SEEDS {
        let (requests, mut draw) = (Requests::new(1, Default::default()), Draw::new(seed));
        let (mut posted, mut model) = (Posted::default(), Vec::<(Op, Pattern)>::new());
        for step in 0..STEPS {
            match draw.rng.u8(..80) {
                _ if draw.grows(step) => {
                    let (op, pattern) = (requests.take().op(), draw.pattern());
                    let from = EndpointId { origin: pattern.origin, ..EndpointId::default() };
                    pattern.selector.ask(&op, from, crate::memory::Data::EMPTY);
                    posted.push(op);
                    model.push((op, pattern));
                }
                0 => {
                    let origin = draw.message().1;
                    let named = model.extract_if(.., |(_, pattern)| pattern.origin == origin).map(|(op, _)| op);
                    assert!(named.eq(posted.take_from(origin, |_| true)), "seed {seed}");
                }
                1..10 if !model.is_empty() => posted.remove(model.remove(draw.rng.usize(..model.len())).0),
                choice => {
                    let (message, suits) = (draw.message(), choice > 20);
                    let oldest = take_first(&mut model, |(_, pattern)| suits && takes(pattern, message));
                    assert!(
                        posted.take_far(message.0, message.1, |_| suits) == oldest.map(|(op, _)| op),
                        "seed {seed}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_receive_takes_the_oldest_message_that_matches() {
    for seed in 0..SEEDS {
        let (store, mut draw) = (Store::new(), Draw::new(seed));
        // Each message's length is its number, and so is the id of its send.
        let (mut unexpected, mut model) = (Unexpected::default(), Vec::<(usize, (u64, u64))>::new());
        for step in 0..STEPS {
            match draw.rng.u8(..80) {
                _ if draw.grows(step) => {
                    let (word, origin) = draw.message();
                    let (source, body) =
                        (EndpointId { origin, ..EndpointId::default() }, Body::Rendezvous(step as u64));
                    let envelope = Envelope { source, word, length: step, body, kind: Kind::TAGGED };
                    // SAFETY: both spans are empty.
                    unexpected.push(unsafe { Incoming::new(envelope, span_of(&[]), span_of(&[])) }.hold(&store, 0), 0);
                    model.push((step, (word, origin)));
                }
                0 if !model.is_empty() => {
                    let (number, _) = model.remove(draw.rng.usize(..model.len()));
                    let taken = unexpected.take_send((Default::default(), number as u64));
                    assert_eq!(taken.map(|it| it.envelope.length), Some(number), "seed {seed}");
                }
                _ => {
                    let pattern = draw.pattern();
                    let oldest = take_first(&mut model, |&(_, message)| takes(&pattern, message)).map(|it| it.0);
                    assert_eq!(unexpected.peek(pattern).map(|it| it.length), oldest, "seed {seed}");
                    assert_eq!(unexpected.take(pattern).map(|it| it.envelope.length), oldest, "seed {seed}");
                }
            }
            assert_eq!(unexpected.is_empty(), model.is_empty());
        }
    }
}
