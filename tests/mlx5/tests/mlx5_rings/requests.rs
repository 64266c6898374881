//! Laneway's work requests and doorbells against libmlx5's, written in turn to the same places of the same ring.

use std::ops::Range;
use std::slice;

use laneway_mlx5::sys::{MLX5_SND_DBR, MLX5DV_OBJ_QP, describe, mlx5dv_qp};
use laneway_mlx5::{AddressVector, SendQueue, Turn};
use laneway_plugin_api::Head;
use laneway_verbs::sys::IBV_WC_SUCCESS;
use laneway_verbs::{Action, MAX_CHAIN, Name, Request};
use mlx5_stand_in::{Control, INFINIBAND};

use crate::client::{Data, Link, Work, every_link, number, signalled};

/// What fills the ring beforehand, to show which bytes are written.
const STALE: u8 = 0xc5;
const BLOCK: usize = 64;
const TO: Name = Name(0x0a0b_0c0d);
const HEAD: Head = Head(0x1011_1213_1415_1617, 0x2021_2223_2425_2627);

/// The only fields that differ, by their offsets in a request whose segments for the opcode start at `start`. libmlx5
/// leaves stale bytes in them, since the adapter ignores them, and Laneway writes whole segments with zeros there.
fn unused_fields(action: Action, start: usize) -> impl Iterator<Item = Range<usize>> {
    // The immediate, on an initiator, of a request that has none.
    let immediate = (start == BLOCK && !matches!(action, Action::Send(_))).then_some(12..16);
    // The value to compare with, in a fetch-and-add.
    let compare = matches!(action, Action::Add(..)).then_some(start + 24..start + 32);
    immediate.into_iter().chain(compare)
}

/// All that posting writes.
#[derive(PartialEq)]
struct Trace {
    ring: Vec<u8>,
    register: Vec<u8>,
    record: u32,
}

struct Bench {
    ours: SendQueue,
    turn: Turn,
    vector: Option<AddressVector>,
    found: mlx5dv_qp,
    /// The block at which the next request starts.
    end: usize,
    link: Link,
}

impl Bench {
    fn new(link: Link) -> Bench {
        let (pair, target) = (link.sender.as_ptr(), number(&link.receiver));
        // SAFETY: the link is kept, and its sender is alone on a thread domain.
        unsafe {
            let vector = link.address.as_ref().map(|to| AddressVector::new(to.as_ptr(), target, link.key).unwrap());
            let (ours, found) = (SendQueue::new(pair, true).unwrap(), describe(MLX5DV_OBJ_QP, pair).unwrap());
            Bench { ours, turn: Turn::default(), vector, found, end: 0, link }
        }
    }

    fn blocks(&self) -> usize {
        self.found.sq.wqe_cnt as usize
    }

    fn trace(&mut self, post: impl FnOnce(&mut Bench)) -> Trace {
        let (found, length) = (self.found, self.blocks() * BLOCK);
        // SAFETY: the adapter is held and has nothing to do. The stand-in's registers are plain memory.
        unsafe {
            found.sq.buf.write_bytes(STALE, length);
            found.bf.reg.write_bytes(0, 2 * found.bf.size as usize);
            found.dbrec.add(MLX5_SND_DBR).write(!0);
            post(self);
            let register = slice::from_raw_parts(found.bf.reg, 2 * found.bf.size as usize).to_vec();
            Trace {
                ring: slice::from_raw_parts(found.sq.buf, length).to_vec(),
                register,
                record: *found.dbrec.add(MLX5_SND_DBR),
            }
        }
    }

    /// Posts `list` both ways and compares. Then the adapter executes Laneway's bytes.
    fn compare(&mut self, control: &Control, list: &[Work]) {
        let ours = self.trace(|bench| bench.post(list));
        let mut theirs = self.trace(|bench| bench.link.post(list));
        let start = if self.vector.is_some() { BLOCK } else { 16 };
        let buffers = theirs.register.chunks_mut(self.found.bf.size as usize);
        // A plain doorbell is only eight bytes.
        let mut blueflame = buffers.into_iter().find(|buffer| buffer[8..].iter().any(|&byte| byte != 0));
        for work in list {
            let (first, length) = (self.end * BLOCK, theirs.ring.len());
            for offset in unused_fields(work.action, start).flatten() {
                assert_eq!(std::mem::take(&mut theirs.ring[(first + offset) % length]), STALE, "libmlx5 writes it");
                blueflame.iter_mut().for_each(|buffer| buffer[offset] = 0);
            }
            self.end += usize::from(theirs.ring[(first + 7) % length]).div_ceil(4);
        }
        if ours != theirs {
            let at = |ours: &[u8], theirs: &[u8]| ours.iter().zip(theirs).position(|(ours, theirs)| ours != theirs);
            let (ring, register) = (at(&ours.ring, &theirs.ring), at(&ours.register, &theirs.register));
            let (action, end, records) = (list[0].action, self.end, [ours.record, theirs.record]);
            panic!(
                "{action:?} before block {end} differs: ring at {ring:?}, register at {register:?}, records {records:x?}"
            );
        }

        let Link { near, far, .. } = &self.link;
        // SAFETY: the adapter is still held, and the trace is as long as the ring.
        unsafe { self.found.sq.buf.copy_from(ours.ring.as_ptr(), ours.ring.len()) };
        for work in list {
            let is_send = matches!(work.action, Action::Send(_));
            if is_send {
                far.expect(0, 8192);
            }
            control.run();
            assert!(!is_send || far.poll(&far.received).is_some_and(|got| got.imm_data == TO.0));
        }
        let status = near.poll(&near.sent).map(|completion| completion.status);
        assert_eq!(status, list[list.len() - 1].is_signalled.then_some(IBV_WC_SUCCESS));
    }

    fn post(&mut self, list: &[Work]) {
        let request = |work: &Work| match work.data {
            Data::At(local) => Request { action: work.action, local },
            Data::Inline(_) => unreachable!("a chain has no inline data"),
        };
        let (turn, vector) = (&mut self.turn, self.vector.as_ref());
        // SAFETY: the ring is empty, and the memory is the link's.
        unsafe {
            match *list {
                [Work { data: Data::Inline(frame), is_signalled, .. }] => {
                    self.ours.send_inline(turn, vector, TO, HEAD, &frame[size_of::<Head>()..], is_signalled)
                }
                _ => self.ours.post(turn, vector, &list.iter().map(request).collect::<Vec<_>>()),
            }
        }
    }

    /// Posts until the next request starts `before` blocks from the ring's end.
    fn approach_end(&mut self, control: &Control, before: usize) {
        loop {
            let left = (2 * self.blocks() - before - self.end % self.blocks()) % self.blocks();
            // An initiator has no request of one block.
            let (least, start) = if self.vector.is_some() { (2, BLOCK) } else { (1, 16) };
            let blocks = match left {
                0 => return,
                _ if left < least => 2,
                1..=7 => left,
                _ => 6,
            };
            self.compare(control, &[signalled(Action::Send(TO), Data::Inline(&frame(blocks * BLOCK - start - 36)))]);
        }
    }

    fn actions(&self) -> [Action; 5] {
        let word = self.link.far.remote(0x4000);
        let (expected, new) = (0x3031_3233_3435_3637, 0x4041_4243_4445_4647);
        [
            Action::Send(TO),
            Action::Write(word),
            Action::Read(word),
            Action::Add(word, new),
            Action::CompareSwap { word, expected, new },
        ]
    }

    fn work(&self, action: Action, length: usize) -> Work<'static> {
        let length = if matches!(action, Action::Add(..) | Action::CompareSwap { .. }) { 8 } else { length };
        signalled(action, Data::At(self.link.near.local(0x100, length)))
    }
}

fn frame(length: usize) -> Vec<u8> {
    [HEAD.0, HEAD.1].into_iter().flat_map(u64::to_ne_bytes).chain((1..=length).map(|at| at as u8)).collect()
}

fn held() -> Control {
    let control = Control::take();
    control.hold(true);
    control
}

#[test]
#[ignore = "needs libmlx5"]
fn inline_sends_of_every_length_match_wherever_the_ring_wraps() {
    let control = held();
    for mut bench in every_link().map(Bench::new) {
        for length in 0..=300 {
            let frame = frame(length);
            let send = signalled(Action::Send(TO), Data::Inline(&frame));
            bench.compare(&control, &[Work { is_signalled: false, ..send }]);
            // Both sides of each segment's boundary, and every length that is copied without a call.
            if length < 48 || matches!(length % 16, 12 | 13) {
                for before in 0..=(length + 84) / BLOCK {
                    bench.approach_end(&control, before);
                    bench.compare(&control, &[send]);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn every_opcode_matches_wherever_the_ring_wraps() {
    let control = held();
    for mut bench in every_link().map(Bench::new) {
        for (action, length) in bench.actions().into_iter().flat_map(|action| [1, 300, 8192].map(|it| (action, it))) {
            for before in 0..3 {
                bench.approach_end(&control, before);
                bench.compare(&control, &[bench.work(action, length)]);
            }
        }
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn chains_match_wherever_the_ring_wraps() {
    let control = held();
    for mut bench in every_link().map(Bench::new) {
        for (count, before) in [2, 5, MAX_CHAIN].into_iter().flat_map(|count| (0..12).map(move |it| (count, it))) {
            let work = |(at, action)| Work { is_signalled: at == count, ..bench.work(action, at) };
            let chain: Vec<_> = (1..=count).zip(bench.actions().into_iter().cycle()).map(work).collect();
            bench.approach_end(&control, before);
            bench.compare(&control, &chain);
        }
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn requests_match_as_the_count_of_blocks_passes_sixteen_bits() {
    let control = held();
    let (mut bench, frame) = (Bench::new(Link::open(INFINIBAND, true)), frame(350));
    while bench.end < (1 << 16) + 100 {
        bench.compare(&control, &[signalled(Action::Send(TO), Data::Inline(&frame))]);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_register_that_others_may_share_gets_one_word() {
    let _control = held();
    let mut bench = Bench::new(Link::open(INFINIBAND, false));
    // SAFETY: the bench keeps the link.
    bench.ours = unsafe { SendQueue::new(bench.link.sender.as_ptr(), false) }.unwrap();
    for block in 0..2 {
        let trace = bench.trace(|bench| bench.post(&[signalled(Action::Send(TO), Data::Inline(&frame(8)))]));
        assert_eq!(trace.register[..8], trace.ring[block * BLOCK..][..8]);
        assert!(trace.register[8..].iter().all(|&byte| byte == 0));
    }
}
