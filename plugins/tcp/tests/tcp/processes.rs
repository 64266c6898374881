//! What concerns a whole process: forks, descriptors, signals and the heap. Each test runs in a process of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::File;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::{Code, Head, Posted};
use laneway_sandbox::{Child, alone};

use crate::support::{PATIENCE, Side, assert_says, deliver, drive, join, pair, span};

#[test]
fn a_killed_peer_is_down_though_its_child_lives() {
    alone(|| {
        let mut survivor = Side::new();
        let mut peer = Child::fork(|line| {
            let mut side = Side::new();
            let link = side.port.connect(survivor.port.address()).unwrap();
            side.sleep_until(|side| !side.up.is_empty());
            let _orphan = Child::fork(|_| drop(line.hear()));
            side.port.send(link, Head(0, 0), b"forked", false);
            std::thread::sleep(PATIENCE);
        });
        survivor.sleep_until(|side| !side.frames.is_empty());
        peer.kill();
        survivor.sleep_until(|side| !side.down.is_empty());
        assert_says(&survivor.down[0].1, "has exited");
        peer.line.say(b"leave");
    });
}

#[test]
fn a_child_that_uses_and_drops_its_copy_harms_nothing() {
    alone(|| {
        let (mut a, ab, mut b, ba) = pair();
        a.port.send(ab, Head(0, 0), b"for the parent", false);
        let child = Child::fork(|_| {
            b.poll();
            assert!(b.frames.is_empty());
            assert_eq!(a.port.send(ab, Head(0, 0), b"from the child", false), Posted::Busy);
            b.port.close(ba, false);
            b.poll();
            (a, b) = (Side::new(), Side::new());
            let (link, _) = join(&mut a, &mut b);
            deliver(&mut a, link, &mut b);
        });
        child.join();
        b.sleep_until(|b| b.frames.pop_front().is_some_and(|frame| frame.data == b"for the parent"));
        deliver(&mut a, ab, &mut b);
        deliver(&mut b, ba, &mut a);
        join(&mut a, &mut b);
    });
}

#[test]
fn descriptors_are_close_on_exec_and_none_is_leaked() {
    // SAFETY: asking for a descriptor's flags changes nothing.
    let flags = || (0..256).map(|number| unsafe { libc::fcntl(number, libc::F_GETFD) }).collect::<Vec<_>>();
    alone(|| {
        let before = flags();
        let (mut a, _, mut b, _) = pair();
        let during = flags();
        assert!(before.iter().zip(&during).all(|(before, &now)| now == *before || now == libc::FD_CLOEXEC));
        for cycle in 1..=100 {
            let (link, _) = join(&mut a, &mut b);
            assert!(link <= 2, "numbers are not used again");
            a.port.close(link, cycle % 2 == 0);
            drive(&mut a, &mut b, |a, b| a.down.len() == cycle && b.down.len() == cycle);
        }
        assert_eq!(flags(), during);
        drop((a, b));
        assert_eq!(flags(), before);
    });
}

#[test]
fn writing_to_a_closed_link_raises_no_signal() {
    alone(|| {
        // SAFETY: this restores the default, under which the signal would end the test.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (mut a, ab, b, _) = pair();
        drop(b);
        while a.port.send(ab, Head(0, 0), b"", false) != Posted::Busy {}
        let (mut a, ab, b, _) = pair();
        drop(b);
        let mut body = [0; 8];
        // SAFETY: the body outlives the port.
        while unsafe { a.port.send_bulk(ab, Head(0, 0), b"", &[span(&mut body)], 0) }.is_ok() {}
        a.sleep_until(|a| !a.down.is_empty());
    });
}

#[test]
fn out_of_descriptors_a_port_and_a_listener_refuse_links_until_some_are_free() {
    // More than one poll refuses.
    const CLIENTS: usize = 70;
    alone(|| {
        let mut server = Child::fork(|line| {
            let mut side = Side::new();
            let address = side.listen();
            let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
            // SAFETY: the limit is a whole structure, and this process is the test's own.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
            let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            let refusal = side.port.dial(address).unwrap_err();
            assert_eq!(refusal.code(), Code::Exhausted);
            assert_says(&refusal, "ulimit -n");
            line.say(side.port.address());
            line.say(address.to_string().as_bytes());

            line.hear();
            side.sleep_until(|side| !side.is_readable_within(Duration::ZERO));
            assert!(side.accepted.is_empty());
            drop(hoard);
            line.say(b"there is room");
            side.sleep_until(|side| side.accepted.len() == 2);
        });
        let (own, mut client) = (server.line.hear(), Side::new());
        let listener = String::from_utf8(server.line.hear()).unwrap().parse().unwrap();
        let open_both = |client: &mut Side| [client.port.connect(&own), client.port.dial(listener)].map(Result::unwrap);
        let links: Vec<_> = (0..CLIENTS).flat_map(|_| open_both(&mut client)).collect();
        client.sleep_until(|client| client.up.len() == links.len());
        // Unread input makes the server's close a reset, so that the second write fails before the refusal is read.
        links.iter().for_each(|&link| _ = client.port.send(link, Head(0, 0), b"hello", false));
        server.line.say(b"serve");
        server.line.hear();
        links.iter().step_by(3).for_each(|&link| _ = client.port.send(link, Head(0, 0), b"hello?", false));
        client.sleep_until(|client| client.down.len() == links.len());
        for (_, why) in &client.down {
            assert_says(why, "refuses links, since it is out of descriptors; raise its limit with `ulimit -n`");
        }
        open_both(&mut client);
        server.join();
    });
}

#[test]
fn a_port_that_cannot_even_refuse_backs_off() {
    alone(|| {
        let mut side = Side::new();
        let _waiting = TcpStream::connect(side.listen()).unwrap();
        let set_limit = |rlim_cur| {
            // SAFETY: the limit is a whole structure, and this process is the test's own.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur, rlim_max: 64 }) }, 0);
        };
        // The descriptor in reserve lies beyond this limit too.
        set_limit(1);
        let began = Instant::now();
        assert!(side.sleep_until(|_| began.elapsed() > Duration::from_millis(300)) < 30);
        assert!(side.accepted.is_empty());
        set_limit(64);
        side.sleep_until(|side| side.accepted.len() == 1);
    });
}

struct Counting;

thread_local! {
    /// This thread's count of allocations, and the bytes that it holds.
    static HEAP: Cell<(usize, isize)> = const { Cell::new((0, 0)) };
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.set((HEAP.get().0 + 1, HEAP.get().1 + layout.size() as isize));
        // SAFETY: the caller makes the same promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP.set((HEAP.get().0, HEAP.get().1 - layout.size() as isize));
        // SAFETY: the caller makes the same promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn steady_traffic_allocates_nothing() {
    alone(|| {
        let (mut a, ab, mut b, _) = pair();
        let (mut events, mut body) = ([Event::NONE; 32], [0; 500]);
        let mut window = || {
            for token in 0..16 {
                a.port.send(ab, Head(0, 0), b"12345678", true);
                // SAFETY: the body outlives the traffic.
                unsafe { a.port.send_bulk(ab, Head(0, 0), b"", &[span(&mut body)], token) }.unwrap();
            }
            let mut arrived = 0;
            while arrived < 32 {
                a.port.poll(&mut events, true).unwrap();
                arrived += b.port.poll(&mut events, true).unwrap();
            }
        };
        (0..100).for_each(|_| window());
        let (before, _) = HEAP.get();
        (0..1000).for_each(|_| window());
        assert_eq!(HEAP.get().0, before);
    });
}

#[test]
fn an_idle_link_holds_under_a_kilobyte() {
    alone(|| {
        let (mut a, _, mut b, _) = pair();
        let (_, before) = HEAP.get();
        for _ in 0..200 {
            let (ab, ba) = join(&mut a, &mut b);
            deliver(&mut a, ab, &mut b);
            deliver(&mut b, ba, &mut a);
        }
        let each = (HEAP.get().1 - before) / 400;
        assert!(each < 1024, "{each} bytes");
    });
}
