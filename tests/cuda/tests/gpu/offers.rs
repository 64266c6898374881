//! The transport's offers, through the plugin ABI.

use std::os::fd::AsRawFd;

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::host::Port;
use laneway_plugin_api::{Armed, Code, Key, LinkId, Posted, Result, Span, Token};
use laneway_testing::pair::pattern;

use crate::engine::{completions, ipc_entry, open};
use crate::links::await_event;
use laneway_cuda_rig::cuda::{Buffer, Kind, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::vendor::gpu;

on_all!(1:
    a_full_link_is_busy_until_offers_end,
    a_recall_ends_both_sides_alike,
    a_link_that_is_down_offers_nothing,
    bad_tickets_and_buffers_are_refused,
    a_fetch_wakes_the_sleeping_sender,
);

const LENGTH: usize = 100_000;
const LINK: LinkId = 0;

/// Two linked ports, which are dropped before their buffers.
struct Rig {
    sender: Port,
    receiver: Port,
    source: Buffer,
    sink: Buffer,
}

fn span(buffer: &Buffer) -> [Span; 1] {
    [Span { address: buffer.address as *mut u8, length: buffer.length }]
}

impl Rig {
    fn new() -> Rig {
        use_gpu(0);
        let (mut sender, mut receiver) = (open(ipc_entry()), open(ipc_entry()));
        assert_eq!(sender.connect(receiver.address()), Ok(LINK));
        await_event(&mut sender, Event::LINK_UP);
        await_event(&mut receiver, Event::ACCEPTED);
        let [source, sink] = [pattern(1, LENGTH), vec![0; LENGTH]].map(|bytes| Buffer::holding(Kind::Plain, &bytes));
        Rig { sender, receiver, source, sink }
    }

    fn offer(&mut self, token: Token) -> Option<Key> {
        // SAFETY: the buffer outlives the port.
        unsafe { self.sender.offer(LINK, &span(&self.source), &gpu(), token) }.unwrap()
    }

    fn fetch(&mut self, ticket: &Key, token: Token) -> Result<Posted> {
        // SAFETY: the buffer outlives the port.
        unsafe { self.receiver.fetch(LINK, ticket, &span(&self.sink), &gpu(), token) }
    }

    fn is_copied(&self) -> bool {
        let held = self.sink.read();
        assert!(held == pattern(1, LENGTH) || held == [0; LENGTH]);
        held != [0; LENGTH]
    }
}

fn a_full_link_is_busy_until_offers_end(_: &Rank) {
    let mut rig = Rig::new();
    for _ in 0..2 {
        let tickets: Vec<_> = (0..1000).map_while(|token| rig.offer(token)).collect();
        assert!((128..1000).contains(&tickets.len()));
        (0..).zip(&tickets).for_each(|(token, ticket)| assert_eq!(rig.fetch(ticket, token), Ok(Posted::Pending)));
        for port in [&mut rig.receiver, &mut rig.sender] {
            assert!(completions(port, tickets.len()).iter().all(|(_, error)| error.is_none()));
        }
        assert!(rig.is_copied());
    }
}

fn a_recall_ends_both_sides_alike(_: &Rank) {
    for (by_sender, is_claimed) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut rig = Rig::new();
        let ticket = rig.offer(1).unwrap();
        rig.fetch(&ticket, 1).unwrap();
        if is_claimed {
            rig.receiver.arm().unwrap();
        }
        let mut ports = [&mut rig.receiver, &mut rig.sender];
        ports.rotate_left(by_sender.into());
        assert_eq!(ports[0].recall(LINK, 1), None);
        for port in ports {
            assert_eq!(completions(port, 1), [(1, (!is_claimed).then_some(Code::Recalled))]);
        }
        assert_eq!(rig.is_copied(), is_claimed);
    }
}

fn a_link_that_is_down_offers_nothing(_: &Rank) {
    let mut rig = Rig::new();
    let tickets = [1, 2].map(|token| rig.offer(token).unwrap());
    rig.fetch(&tickets[0], 1).unwrap();
    rig.sender.close(LINK, false);
    await_event(&mut rig.sender, Event::LINK_DOWN);
    assert!(rig.fetch(&tickets[1], 2).is_err());
    await_event(&mut rig.receiver, Event::LINK_DOWN);
    assert!(!rig.is_copied());
}

fn bad_tickets_and_buffers_are_refused(_: &Rank) {
    let mut rig = Rig::new();
    let recalled = rig.offer(1).unwrap();
    rig.sender.recall(LINK, 1);
    assert_eq!(completions(&mut rig.sender, 1), [(1, Some(Code::Recalled))]);
    let current = rig.offer(2).unwrap();
    let damaged = Key::new(&[0xff; 16]).unwrap();
    for (ticket, code) in [(recalled, Code::Recalled), (Key::EMPTY, Code::Invalid), (damaged, Code::Invalid)] {
        assert_eq!(rig.fetch(&ticket, 1).unwrap_err().code(), code);
    }
    let (host, [whole]) = (Buffer::new(Kind::Host, LENGTH), span(&rig.sink));
    for (into, code) in [
        (span(&host), Code::RefusedBuffer),
        ([Span { length: usize::MAX, ..whole }], Code::RefusedBuffer),
        ([Span { length: 8, ..whole }], Code::Invalid),
    ] {
        // SAFETY: the call is refused, and so touches nothing.
        assert_eq!(unsafe { rig.receiver.fetch(LINK, &current, &into, &gpu(), 1) }.unwrap_err().code(), code);
    }
    assert!(!rig.is_copied());
}

fn a_fetch_wakes_the_sleeping_sender(_: &Rank) {
    let mut rig = Rig::new();
    let ticket = rig.offer(1).unwrap();
    assert_eq!(rig.sender.arm(), Ok(Armed::Asleep(None)));
    let descriptor = rig.sender.descriptor().unwrap().as_raw_fd();
    // SAFETY: there is one entry.
    let is_readable =
        || unsafe { libc::poll(&mut libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 }, 1, 0) } == 1;
    assert!(!is_readable());
    rig.fetch(&ticket, 1).unwrap();
    assert!(is_readable());
    assert_eq!(completions(&mut rig.sender, 1), [(1, None)]);
    assert!(rig.is_copied());
}
