//! What Laneway takes from its process: allocations and descriptors.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use laneway::{Endpoint, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{step_until, worker};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static BYTES_HELD: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES_HELD.set(BYTES_HELD.get() + layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        BYTES_HELD.set(BYTES_HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Descriptors belong to the whole process, so the tests take turns.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Repeats `exchange`, which sends a payload and hands back the buffer that it received into.
fn assert_allocates_nothing(exchange: impl Fn([&Worker; 2], [Endpoint; 2], &'static [u8], Vec<u8>) -> Vec<u8>) {
    static PAYLOAD: [u8; 512] = [7; 512];
    let _turn = take_turn();
    for transport in ["mm", "tcp"] {
        let [a, b] = [(); 2].map(|()| worker(&[("transports", transport)]));
        let ends = [a.connect(&b.address()).unwrap(), b.connect(&a.address()).unwrap()];
        for length in [8, PAYLOAD.len()] {
            let repeat = |buffer| (0..1000).fold(buffer, |it, _| exchange([&a, &b], ends, &PAYLOAD[..length], it));
            let mut buffer = repeat(vec![0; length]);
            buffer.fill(0);
            let before = ALLOCATIONS.get();
            let buffer = repeat(buffer);
            assert_eq!(ALLOCATIONS.get() - before, 0, "with {length} bytes on {transport}");
            assert_eq!(buffer, PAYLOAD[..length]);
        }
    }
}

#[test]
fn expected_tagged_messages_allocate_nothing() {
    assert_allocates_nothing(|workers, [out, _], payload, buffer| {
        let receive = workers[1].receive(1, buffer);
        finish!(workers, out.send(1, payload)).unwrap();
        finish!(workers, receive).unwrap().buffer
    });
}

#[test]
fn bursts_of_unexpected_tagged_messages_allocate_nothing() {
    assert_allocates_nothing(|workers, [out, back], payload, buffer| {
        let sends: [_; 10] = std::array::from_fn(|tag| out.send(tag as u64, payload));
        step_until(&workers, || back.probe(9).is_some());
        sends.into_iter().for_each(|send| _ = finish!(workers, send).unwrap());
        (0..10).rev().fold(buffer, |buffer, tag| finish!(workers, back.receive(tag, buffer)).unwrap().buffer)
    });
}

#[test]
fn active_messages_allocate_nothing() {
    let (handled, handling) = (Arc::new(AtomicUsize::new(0)), Cell::new(None));
    assert_allocates_nothing(|workers, [out, back], payload, mut buffer| {
        if handling.replace(Some(back.id())) != Some(back.id()) {
            let handled = handled.clone();
            workers[1]
                .set_handler(1, move |_, it| _ = handled.fetch_add(it.payload().unwrap().len(), Ordering::Relaxed));
        }
        for header in [&b""[..], b"header"] {
            finish!(workers, out.send_active(1, header, payload)).unwrap();
            step_until(&workers, || handled.swap(0, Ordering::Relaxed) == payload.len());
        }
        buffer.copy_from_slice(payload);
        buffer
    });
}

#[test]
fn streams_allocate_nothing() {
    assert_allocates_nothing(|workers, [out, back], payload, buffer| {
        let early = back.read_exact(buffer);
        finish!(workers, out.write(payload)).and(finish!(workers, out.write(payload))).unwrap();
        let buffer = finish!(workers, early).unwrap().buffer;
        finish!(workers, back.read_exact(buffer)).unwrap().buffer
    });
}

/// Repeats `cycle` between two workers, whose descriptors must return to what they were and whose memory must not grow.
fn assert_stays_flat(cycles: usize, cycle: impl Fn([&Worker; 2], &laneway::Listener)) {
    let _turn = take_turn();
    for transports in ["mm,tcp", "tcp"] {
        let [a, b] = [(); 2].map(|()| worker(&[("transports", transports)]));
        let listener = b.listen("127.0.0.1:0").unwrap();
        let unconnected = descriptors();
        let repeat = |cycles| {
            for _ in 0..cycles {
                cycle([&a, &b], &listener);
                // Were the links of several cycles closing at once, timing would decide how far the tables grow.
                step_until(&[&a, &b], || descriptors() <= unconnected);
            }
            BYTES_HELD.get()
        };
        let (warm, after) = (repeat(100), repeat(cycles));
        assert!(after - warm < 16 * cycles as isize, "{} bytes more are held on {transports}", after - warm);
    }
}

fn greet(workers: [&Worker; 2], out: Endpoint) {
    out.send(1, ()).detach();
    finish!(workers, workers[1].receive(1, ())).unwrap();
}

fn connect_and_close(workers: [&Worker; 2], _: &laneway::Listener) {
    let out = workers[0].connect(&workers[1].address()).unwrap();
    greet(workers, out);
    finish!(workers, out.close()).unwrap();
}

#[test]
fn connecting_and_closing_leaves_nothing_behind() {
    assert_stays_flat(1000, connect_and_close);
}

#[test]
#[ignore = "needs a minute"]
fn a_hundred_thousand_connections_leave_nothing_behind() {
    assert_stays_flat(50_000, connect_and_close);
}

#[test]
fn connecting_and_aborting_leaves_nothing_behind() {
    assert_stays_flat(400, |workers, _| {
        let out = workers[0].connect(&workers[1].address()).unwrap();
        greet(workers, out);
        out.abort();
    });
}

#[test]
fn dialing_and_closing_leaves_nothing_behind() {
    assert_stays_flat(300, |workers, listener| {
        let out = workers[0].dial(&listener.address().to_string(), &[]).unwrap();
        finish!(workers, listener.ready()).unwrap();
        let back = listener.wait().unwrap().accept(&[]).unwrap();
        greet(workers, out);
        finish!(workers, out.close()).and(finish!(workers, back.close())).unwrap();
    });
}

#[test]
fn two_sides_that_connect_at_once_keep_no_more_links_than_one() {
    let _turn = take_turn();
    for transport in ["mm", "tcp"] {
        let meet = |most_descriptors: usize, at_once: bool| {
            let [a, b] = [(); 2].map(|()| worker(&[("transports", transport)]));
            let out = a.connect(&b.address()).unwrap();
            let _back = at_once.then(|| b.connect(&a.address()).unwrap());
            greet([&a, &b], out);
            step_until(&[&a, &b], || descriptors() <= most_descriptors);
            descriptors()
        };
        let none = descriptors();
        meet(meet(usize::MAX, false), true);
        assert_eq!(descriptors(), none);
    }
}

#[test]
fn handlers_that_were_removed_leave_nothing_behind() {
    let (_turn, worker) = (take_turn(), worker(&[]));
    let (own, calls) = (worker.connect(&worker.address()).unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter =
        |calls: Arc<AtomicUsize>| move |_: &Worker, _: laneway::Message| _ = calls.fetch_add(1, Ordering::Relaxed);
    worker.set_handler(0, counter(calls.clone()));
    finish!([&worker], own.send_active(1, &[], ())).unwrap();
    (0..100).for_each(|_| _ = worker.progress());
    let before = BYTES_HELD.get();
    for id in 2..100_000 {
        worker.set_handler(id, |_, _| ());
        worker.remove_handler(id);
    }
    assert!(BYTES_HELD.get() - before < 64 << 10, "{} bytes are held", BYTES_HELD.get() - before);

    // The handler that stayed, and the message that waited for one, are both still there.
    own.send_active(0, &[], ()).detach();
    worker.set_handler(1, counter(calls.clone()));
    step_until(&[&worker], || calls.load(Ordering::Relaxed) == 2);
}
