//! Frames and bodies arrive whole and in order.

use std::collections::HashSet;

use fastrand::Rng;
use laneway_plugin_api::{Armed, Code, Head, LinkId, Posted, Span};

use crate::support::{PATIENCE, Side, deliver, drive, join, noise, pair, span};

/// Cuts `bytes` into up to `most` spans, some of them empty.
fn cut(rng: &mut Rng, mut bytes: &mut [u8], most: usize) -> Vec<Span> {
    let mut spans = Vec::new();
    for left in (1..rng.usize(1..=most)).rev() {
        let (first, rest) = bytes.split_at_mut(rng.usize(..=bytes.len() / left));
        spans.push(span(first));
        bytes = rest;
    }
    spans.push(span(bytes));
    spans
}

/// The receiving half of the random test: places, drops and recalls bodies, and checks what it keeps.
struct Receiver<'a> {
    link: LinkId,
    messages: &'a [Vec<u8>],
    next: usize,
    /// The message being placed, and how much of it came with its frame or before a recall.
    placing: Option<(Vec<u8>, usize)>,
}

impl Receiver<'_> {
    fn step(&mut self, side: &mut Side, rng: &mut Rng) {
        if side.completed.pop().is_some() {
            let (bytes, _) = self.placing.take().unwrap();
            assert!(self.messages[self.next - 1].starts_with(&bytes), "message {} differs", self.next - 1);
        } else if let Some((_, filled)) = self.placing.as_mut().filter(|_| rng.u8(..4) == 0) {
            *filled += side.port.recall(self.link, 9).unwrap() as usize;
            self.place(side, rng);
        }
        while let Some(mut frame) = side.frames.pop_front() {
            let expected = &self.messages[self.next];
            assert!(self.placing.is_none(), "a frame came before the last one's placement had ended");
            assert_eq!(frame.head, Head(self.next as u64, !0));
            assert_eq!(frame.data.len() + frame.unplaced as usize, expected.len());
            assert!(expected.starts_with(&frame.data));
            self.next += 1;
            if frame.unplaced > 0 && rng.u8(..5) > 0 {
                let filled = frame.data.len();
                frame.data.resize(if rng.bool() { expected.len() } else { rng.usize(filled..expected.len()) }, 0);
                self.placing = Some((frame.data, filled));
                self.place(side, rng);
            }
        }
    }

    fn place(&mut self, side: &mut Side, rng: &mut Rng) {
        let (bytes, filled) = self.placing.as_mut().unwrap();
        // SAFETY: the bytes are kept until the placement has ended.
        unsafe { side.port.place(self.link, &cut(rng, &mut bytes[*filled..], 1024), 9) }.unwrap();
    }
}

#[test]
fn a_random_mix_of_frames_bodies_and_recalls_arrives_in_order() {
    for seed in 0..6 {
        let mut rng = Rng::with_seed(seed);
        let mut message = |at| {
            let most = [40, 40, 3000, 70_000, 1 << 20][rng.usize(..5)];
            noise(seed << 32 | at, rng.usize(..most))
        };
        let messages: Vec<_> = (0..300).map(&mut message).collect();
        let mut sources = messages.clone();
        let (mut a, ab, mut b, ba) = pair();
        let mut receiver = Receiver { link: ba, messages: &messages, next: 0, placing: None };
        let (mut next, mut pending_frames, mut pending_bulks) = (0, 0, HashSet::new());

        drive(&mut a, &mut b, |a, b| {
            a.completed.drain(..).for_each(|token| assert!(pending_bulks.remove(&token)));
            for _ in 0..rng.usize(..60) {
                let Some(source) = sources.get_mut(next) else { break };
                let (head, token) = (Head(next as u64, !0), next as u64);
                let is_bulk = source.len() > 65_536 || rng.bool();
                let posted = if is_bulk {
                    let length = rng.usize(..=source.len().min(256));
                    let (prefix, body) = source.split_at_mut(length);
                    // SAFETY: the sources outlive the traffic, and change only once recalled.
                    unsafe { a.port.send_bulk(ab, head, prefix, &cut(&mut rng, body, 1024), token) }.unwrap()
                } else {
                    a.port.send(ab, head, source, rng.u8(..10) > 0)
                };
                match posted {
                    Posted::Busy => break,
                    Posted::Pending if is_bulk => assert!(pending_bulks.insert(token)),
                    Posted::Pending => pending_frames += 1,
                    Posted::Done => {}
                }
                next += 1;
            }
            for token in (0..next as u64).filter(|_| rng.u8(..8) == 0) {
                if a.port.recall(ab, token).is_some() {
                    assert!(pending_bulks.remove(&token));
                    sources[token as usize].fill(0xEE);
                    pending_frames += 1;
                }
            }
            receiver.step(b, &mut rng);
            let is_received = receiver.next == messages.len() && receiver.placing.is_none();
            is_received && pending_bulks.is_empty() && a.sent >= pending_frames
        });
        assert_eq!(a.sent, pending_frames, "seed {seed}");
    }
}

#[test]
fn a_body_cannot_be_placed_after_the_next_poll() {
    let (mut a, ab, mut b, ba) = pair();
    let (mut body, mut into) = (noise(1, 4 << 20), vec![0; 4 << 20]);
    // SAFETY: the body outlives the traffic.
    unsafe { a.port.send_bulk(ab, Head(0, 0), b"", &[span(&mut body)], 1) }.unwrap();
    b.sleep_until(|b| b.frames.pop_front().is_some());
    b.poll();
    // SAFETY: so does the destination.
    assert_eq!(unsafe { b.port.place(ba, &[span(&mut into)], 2) }.unwrap_err().code(), Code::Invalid);

    drive(&mut a, &mut b, |a, _| a.port.send(ab, Head(5, 0), b"next", false) != Posted::Busy);
    drive(&mut a, &mut b, |_, b| !b.frames.is_empty());
    assert_eq!(b.frames[0].data, b"next");
    assert!(into.iter().all(|&byte| byte == 0));
}

#[test]
fn flooded_links_share_the_events() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let links: Vec<_> = (0..40).map(|_| join(&mut a, &mut b)).collect();
    for &(link, _) in &links {
        (0..500).for_each(|_| assert_ne!(a.port.send(link, Head(0, 0), b"x", true), Posted::Busy));
    }
    drive(&mut a, &mut b, |_, b| b.frames.len() >= 40 * 100);
    for (_, link) in links {
        assert!(b.frames.iter().filter(|frame| frame.link == link).count() >= 50);
    }
}

#[test]
fn an_idle_link_is_noticed_beside_a_hot_one_and_a_hot_one_wakes_a_sleeper() {
    let (mut a, hot, mut b, _) = pair();
    let (idle, _) = join(&mut a, &mut b);
    (0..100).for_each(|_| deliver(&mut a, hot, &mut b));

    a.port.send(idle, Head(0, 0), b"idle", false);
    assert!(b.is_readable_within(PATIENCE));
    (0..16).for_each(|_| b.poll_with(false));
    assert_eq!(b.frames.pop_front().unwrap().data, b"idle");

    assert!(matches!(b.port.arm(), Ok(Armed::Asleep(_))));
    a.port.send(hot, Head(0, 0), b"hot", false);
    assert!(b.is_readable_within(PATIENCE));
}

#[test]
fn an_answer_is_reported_after_the_ends_of_the_sends_before_it() {
    const SENDS: u64 = 300;
    let (mut a, ab, mut b, ba) = pair();
    let mut pending = 0;
    for token in 0..SENDS {
        // SAFETY: there is no body.
        pending +=
            usize::from(unsafe { a.port.send_bulk(ab, Head(0, 0), b"ask", &[], token) }.unwrap() == Posted::Pending);
    }
    a.poll();
    b.sleep_until(|b| b.frames.len() as u64 == SENDS);
    b.port.send(ba, Head(0, 0), b"answer", false);
    assert!(a.completed.len() + 100 < pending);
    a.sleep_until(|a| !a.frames.is_empty());
    assert_eq!(a.completed.len(), pending);
}
