//! Every operation between one pair, at sizes round each threshold.
//!
//! The suites of transports that need a device include this file too, with `layouts.rs` and `rig.rs`.

use std::any::type_name;
use std::collections::BTreeSet;

use laneway::{Access, AtomicOp, Class, RemoteRegion};
use laneway_testing::pair::pattern;

use crate::layouts::{Datatype, Flat, Guarded, Layout, Scattered};
use crate::rig::{BACKINGS, Backing, Pair, assert_same, end};

const TAG: u64 = 0xfeed_0000_0000_0001;
/// Where the plugins' frames and pieces end.
const EDGES: [usize; 9] = [40, 256, 1 << 10, 4 << 10, 16 << 10, 32 << 10, 64 << 10, 512 << 10, 1 << 20];
/// No setting makes a longer message eager under the default cap on unexpected ones.
const LONGEST_EAGER: usize = 1 << 20;

/// Runs the whole matrix. The routes must name each word of `route`.
pub fn run(pair: &Pair, route: &str) {
    run_up_to(pair, route, 4 << 20);
    Case::<Datatype, Datatype>::run(pair, &pattern(1, 300_001));
    Case::<Scattered<1100>, Scattered<1300>>::run(pair, &pattern(2, 700_001));
    Case::<Flat, Flat>::run(pair, &pattern(3, (4 << 20) + 3));
}

/// Runs the part of the matrix whose thresholds are at most `longest`.
pub fn run_up_to(pair: &Pair, route: &str, longest: usize) {
    let table = pair.out().explain(Class::HOST, Class::HOST).unwrap().thresholds;
    let thresholds = table.iter().map(|row| row.first as usize);
    let round = |edge: usize| edge.saturating_sub(1)..=edge + 1;
    let sizes: BTreeSet<_> = thresholds.chain(EDGES).filter(|&edge| edge <= longest).flat_map(round).collect();
    for (turn, &size) in sizes.iter().enumerate() {
        let payload = pattern(size as u64, size);
        route_is_followed(pair, route, &payload);
        Case::<Flat, Flat>::run(pair, &payload);
        // The other layouts take turns, so that each meets every edge or a size next to it.
        match turn % 3 {
            0 => Case::<Scattered<3>, Scattered<5>>::run(pair, &payload),
            1 if turn % 2 == 0 => Case::<Datatype, Flat>::run(pair, &payload),
            1 => Case::<Flat, Scattered<2>>::run(pair, &payload),
            _ => Case::<Scattered<2>, Datatype>::run(pair, &payload),
        }
    }
    atomics(pair);
}

/// The table names each word of `expected`, and a message is seen to go as the table says.
fn route_is_followed(pair: &Pair, expected: &str, payload: &[u8]) {
    if payload.is_empty() {
        return;
    }
    let route = pair.out().route(payload.len() as u64).unwrap();
    println!("{} bytes go by {route}", payload.len());
    for word in expected.split(' ').filter(|&word| word != "eager" || payload.len() <= LONGEST_EAGER) {
        assert!(route.contains(word), "{route} is not {expected}");
    }
    let carried = || -> u64 {
        let lanes = pair.back().counters().unwrap().lanes;
        lanes.iter().filter(|it| route.contains(&turned_round(&it.lane))).map(|it| it.received_bytes).sum()
    };
    let before = carried();
    let send = pair.out().send(TAG, payload.to_vec());
    let message = pair.find(|| pair.receiver().claim(TAG));
    assert_eq!(message.payload().is_some(), route.starts_with("eager"));
    assert_same(&end!(pair, message.receive(vec![0; payload.len()])).unwrap().buffer, payload);
    end!(pair, send).unwrap();
    assert_eq!(carried() - before, payload.len() as u64);
}

/// What the peer calls a lane, whose name has this side's device first if the two differ.
fn turned_round(lane: &str) -> String {
    let (plugin, devices) = lane.split_once('/').unwrap();
    format!("{plugin}/{}", devices.rsplit("->").collect::<Vec<_>>().join("->"))
}

/// One payload, from a buffer of one layout to a buffer of another.
struct Case<'a, From, To> {
    pair: &'a Pair,
    payload: &'a [u8],
    source: Guarded,
    layouts: std::marker::PhantomData<(From, To)>,
}

impl<From: Layout, To: Layout> Case<'_, From, To> {
    fn run(pair: &Pair, payload: &[u8]) {
        println!("{} bytes from {} to {}", payload.len(), type_name::<From>(), type_name::<To>());
        let source = Guarded::laid_out::<From>(pair.sender.context(), payload.len()).holding(payload);
        let case = Case::<From, To> { pair, payload, source, layouts: Default::default() };
        case.tagged();
        case.claimed();
        case.active();
        case.stream();
        BACKINGS.into_iter().for_each(|backing| case.remote(backing));
        case.source.assert_holds(payload);
    }

    /// Gives `receive` a buffer with `spare` bytes too many, and checks it and the length that `receive` returns.
    #[track_caller]
    fn deliver(&self, spare: usize, receive: impl FnOnce(From::Source, To::Sink) -> usize) {
        let sink = Guarded::laid_out::<To>(self.pair.receiver().context(), self.payload.len() + spare);
        assert_eq!(receive(From::source(&self.source), To::sink(&sink)), self.payload.len());
        sink.assert_holds(self.payload);
    }

    fn tagged(&self) {
        let (pair, out) = (self.pair, self.pair.out());
        for is_synchronous in [false, true] {
            let send = |source| if is_synchronous { out.send_synchronous(TAG, source) } else { out.send(TAG, source) };
            self.deliver(5, |source, sink| {
                let receive = pair.receiver().receive(TAG, sink);
                assert_eq!(end!(pair, send(source)).unwrap().length, self.payload.len());
                let received = end!(pair, receive).unwrap();
                assert_eq!((received.value, received.source), (TAG, pair.back().id()));
                received.length
            });
            self.deliver(0, |source, sink| {
                let send = send(source);
                assert_eq!(pair.find(|| pair.receiver().probe(TAG)).length, self.payload.len());
                assert!(!(is_synchronous && send.is_done()));
                let received = end!(pair, pair.back().receive(TAG, sink)).unwrap();
                end!(pair, send).unwrap();
                received.length
            });
        }
    }

    fn claimed(&self) {
        let pair = self.pair;
        self.deliver(1, |source, sink| {
            let send = pair.out().send(TAG, source);
            let received = end!(pair, pair.find(|| pair.back().claim(TAG)).receive(sink)).unwrap();
            end!(pair, send).unwrap();
            received.length
        });
    }

    fn active(&self) {
        let (pair, inbox) = (self.pair, self.pair.inbox(3));
        for header in [Vec::new(), pattern(9, 1 + self.payload.len() % 1500)] {
            self.deliver(0, |source, sink| {
                let send = pair.out().send_active(3, &header, source);
                let message = pair.find(|| inbox.try_recv().ok()).resume(pair.receiver()).unwrap();
                assert_same(message.header(), &header);
                let received = end!(pair, message.receive(sink)).unwrap();
                end!(pair, send).unwrap();
                received.length
            });
        }
    }

    fn stream(&self) {
        let pair = self.pair;
        self.deliver(0, |source, sink| {
            let read = pair.back().read_exact(sink);
            end!(pair, pair.out().write(source)).unwrap();
            end!(pair, read).unwrap().length
        });
        self.deliver(0, |source, sink| {
            let write = pair.out().write(source);
            pair.out().send(TAG, ()).detach();
            end!(pair, pair.back().receive(TAG, ())).unwrap();
            let read = end!(pair, pair.back().read_exact(sink)).unwrap();
            end!(pair, write).unwrap();
            read.length
        });
    }

    fn target(&self, backing: Backing, cuts: &[usize]) -> (Guarded, RemoteRegion) {
        let target = Guarded::new(self.payload.len(), cuts, |size| self.pair.region(backing, size, Access::ALL).0);
        let remote = self.pair.sender.context().open_remote(&target.region.key()).unwrap();
        (target, remote)
    }

    fn remote(&self, backing: Backing) {
        let (pair, out, source) = (self.pair, self.pair.out(), || From::source(&self.source));

        let (target, remote) = self.target(backing, &[]);
        let offset = target.ranges()[0].start;
        end!(pair, out.put(&remote, offset, source())).unwrap();
        end!(pair, out.flush()).unwrap();
        target.assert_holds(self.payload);
        self.deliver(0, |_, sink| end!(pair, out.get(&remote, offset, sink)).unwrap().length);

        let (target, remote) = self.target(backing, &[]);
        let put = out.put_notify(&remote, offset, source(), TAG);
        assert_eq!(end!(pair, pair.receiver().receive(TAG, ())).unwrap().length, 0);
        target.assert_holds(self.payload);
        end!(pair, put).unwrap();

        let (target, remote) = self.target(backing, &Scattered::<4>::cuts(self.payload.len()));
        end!(pair, out.put_list(&remote, &target.ranges(), source())).unwrap();
        end!(pair, pair.sender.flush()).unwrap();
        target.assert_holds(self.payload);
        self.deliver(0, |_, sink| end!(pair, out.get_list(&remote, &target.ranges(), sink)).unwrap().length);
    }
}

fn atomics(pair: &Pair) {
    for backing in BACKINGS {
        let (region, remote) = pair.region(backing, 16, Access::ALL);
        end!(pair, pair.out().atomic(&remote, 0, AtomicOp::Add(5_u64))).unwrap();
        end!(pair, pair.out().atomic(&remote, 12, AtomicOp::Or(6_u32))).unwrap();
        end!(pair, pair.out().flush()).unwrap();
        assert_eq!(end!(pair, pair.out().fetch_atomic(&remote, 0, AtomicOp::Swap(1_u64))).unwrap().value, 5);
        assert_eq!(region.atomic(12, AtomicOp::Add(0_u32)).unwrap(), 6);
    }
}
