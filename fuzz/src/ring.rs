//! An mm link whose peer writes whatever it likes into the memory that they share.
//!
//! Both ports are in this process, so only the one under test copies offers, and only into its own buffer: pushing to
//! a corrupt address would harm the peer, which is to say the test.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::{Domain, Port};
use laneway_plugin_api::{Class, Head, Key, Posted, Span};
use serde::{Deserialize, Serialize};

use crate::{append, assert_printable, domain, records};

/// Where each side's notices, small ring, slots and large ring begin.
const AREAS: [usize; 8] = [0, 768, 4096, 4096 + 768, 64 << 10, 320 << 10, 576 << 10, 832 << 10];
const OFFERED: usize = 20_000;
const MARGIN: usize = 64;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Step {
    /// The peer, or else the port under test, sends a frame of this length several times.
    Send(bool, u16, u8),
    /// The peer offers its memory, as one span or as two.
    Offer(bool),
    Fetch,
    Recall,
    Poll(bool),
    Arm,
    /// The peer reads its frames, unless it has made an offer.
    Drain,
    /// The peer stores to a word of an area, or else flips bits in it.
    Write {
        area: u8,
        word: u16,
        bits: [u8; 8],
        flips: bool,
    },
}

pub fn seeds() -> Vec<Vec<u8>> {
    use Step::*;
    let stories: [&[Step]; 4] = [
        &[Send(false, 8, 1), Drain, Send(true, 8, 3), Poll(false), Send(true, 500, 9), Arm, Poll(true)],
        &[Send(true, 9000, 30), Poll(false), Poll(false), Send(true, 30_000, 5), Poll(true)],
        &[Send(false, 8, 80), Arm, Drain, Send(false, 20_000, 15), Arm, Drain, Send(false, 100, 3)],
        &[Offer(false), Fetch, Poll(true), Offer(true), Fetch, Recall, Poll(true)],
    ];
    let seed = |(story, area): (&[Step], u8)| {
        let (write, mut seed) = (Write { area, word: 0, bits: [0; 8], flips: true }, Vec::new());
        story.iter().flat_map(|&step| [step, write]).for_each(|step| append(&mut seed, &step, &[]));
        seed
    };
    stories.into_iter().flat_map(|story| (0..AREAS.len() as u8).map(move |area| (story, area))).map(seed).collect()
}

struct Side {
    port: Port,
    is_up: bool,
    is_down: bool,
    is_fetching: bool,
}

impl Side {
    fn open(domain: &Arc<Domain>) -> Side {
        Side { port: domain.open_port().unwrap(), is_up: false, is_down: false, is_fetching: false }
    }

    fn poll(&mut self, thorough: bool, views: &[Range<usize>]) {
        let mut events = [Event::NONE; 32];
        let count = self.port.poll(&mut events, thorough).unwrap();
        for event in &events[..count] {
            assert!(!self.is_down, "an event came after the link's end");
            match event.kind {
                // One that came in the reply line is a copy.
                Event::FRAME if event.data.length <= 40 => {}
                Event::FRAME => assert_within(views, event.data.data.addr(), event.data.length),
                Event::COMPLETION => assert!(std::mem::take(&mut self.is_fetching), "a fetch ended twice"),
                Event::LINK_DOWN => (self.is_down, self.is_fetching) = (true, false),
                _ => self.is_up = true,
            }
            if event.status != 0 {
                // SAFETY: the port has not been polled since.
                assert_printable(unsafe { event.error() });
            }
        }
    }

    fn send(&mut self, length: usize, views: &[Range<usize>]) {
        let Ok(Some(room)) = self.port.reserve(0, length) else { return };
        assert_within(views, room.address.addr(), room.length);
        // SAFETY: the room was just reserved, and whatever it holds will do.
        assert_eq!(unsafe { self.port.commit(0, Head(1, 2), room.length, false) }, Ok(Posted::Done));
        self.port.send(0, Head(3, 4), &[5; 40][..length % 41], false);
    }
}

#[track_caller]
fn assert_within(views: &[Range<usize>], start: usize, length: usize) {
    let is_within = views.iter().any(|view| view.start <= start && start + length <= view.end);
    assert!(is_within && length <= 32 << 10, "{length} bytes lie outside the link's memory");
}

/// Both sides' mappings of the process's one link.
fn views() -> Vec<Range<usize>> {
    let (maps, number) = (std::fs::read_to_string("/proc/self/maps").unwrap(), |it| usize::from_str_radix(it, 16));
    let ranges = maps.lines().filter(|line| line.contains("laneway-link")).flat_map(|line| line.split_once(' '));
    let bounds = ranges.flat_map(|(range, _)| range.split_once('-'));
    bounds.map(|(start, end)| number(start).unwrap()..number(end).unwrap()).collect()
}

pub fn run(input: &[u8]) {
    static MM: LazyLock<Arc<Domain>> = LazyLock::new(|| domain(laneway_mm::entry, "memory"));
    let (mut offered, mut fetched) = (vec![1_u8; OFFERED], vec![0_u8; OFFERED + 2 * MARGIN]);
    let (mut ours, mut peer) = (Side::open(&MM), Side::open(&MM));
    peer.port.connect(ours.port.address()).unwrap();
    (0..3).for_each(|_| [&mut ours, &mut peer].into_iter().for_each(|side| side.poll(true, &[])));
    let views = views();
    assert!(ours.is_up && peer.is_up && views.len() == 2);

    let part = |bytes: &mut [u8]| Span { address: bytes.as_mut_ptr(), length: bytes.len() };
    let mut ticket: Option<Key> = None;
    for (step, _) in records(input).take(100) {
        match step {
            Step::Send(by_peer, length, times) => {
                let side = if by_peer { &mut peer } else { &mut ours };
                (0..times).for_each(|_| side.send(length.into(), &views));
            }
            Step::Offer(is_split) => {
                let spans: Vec<_> = offered.chunks_mut(OFFERED >> u8::from(is_split)).map(part).collect();
                // SAFETY: the memory outlives the ports.
                ticket = unsafe { peer.port.offer(0, &spans, &Class::HOST, 1) }.ok().flatten().or(ticket);
            }
            Step::Fetch => {
                let Some(ticket) = ticket.filter(|_| !ours.is_fetching) else { continue };
                let into = [part(&mut fetched[MARGIN..][..OFFERED])];
                // SAFETY: the memory outlives the ports.
                ours.is_fetching = unsafe { ours.port.fetch(0, &ticket, &into, &Class::HOST, 2) }.is_ok();
            }
            Step::Recall => drop(ours.port.recall(0, 2)),
            Step::Poll(thorough) => ours.poll(thorough, &views),
            Step::Arm => drop(ours.port.arm().unwrap()),
            Step::Drain if ticket.is_none() => peer.poll(false, &views),
            Step::Drain => {}
            // A side that is down has unmapped its view, or is about to.
            Step::Write { .. } if ours.is_down || peer.is_down => {}
            Step::Write { area, word, bits, flips } => {
                let offset = (AREAS[usize::from(area) % AREAS.len()] + 8 * usize::from(word)) % views[0].len();
                let word = std::ptr::with_exposed_provenance_mut::<u64>(views[0].start + offset);
                // SAFETY: the word lies in a live mapping, which mm must expect to change at any time.
                unsafe { word.write_volatile(u64::from_le_bytes(bits) ^ if flips { word.read_volatile() } else { 0 }) };
            }
        }
    }

    // Whatever the memory says, the link ends once the peer has hung up.
    peer.port.close(0, false);
    let has_ended = (0..2000).any(|_| ours.is_down || (ours.poll(true, &views), false).1);
    ours.port.close(0, false);
    assert!(has_ended, "the link outlives its peer");
    drop((ours, peer));
    assert!(fetched[..MARGIN].iter().chain(&fetched[MARGIN + OFFERED..]).all(|&byte| byte == 0));
}
