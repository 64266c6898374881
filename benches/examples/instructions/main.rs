//! Steady 8-byte traffic between two workers over mm, for callgrind to count the instructions in `counted_*`.
//!
//! One thread drives both workers, so nobody waits and the counts repeat. Each `counted_*` does `BURST` operations.

use std::collections::VecDeque;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use laneway::{Access, Endpoint, Raw, RemoteRegion, Request, Settings, Source, Worker};

const BURST: usize = 32;
const ROUNDS: usize = 2000;
const SIZE: usize = 8;
const TAG: u64 = 7;
const HANDLER: u32 = 1;

/// The sender's endpoint to the receiver, and the way back.
struct Rig<'w> {
    sender: &'w Worker,
    receiver: &'w Worker,
    forth: Endpoint<'w>,
    back: Endpoint<'w>,
    region: RemoteRegion,
    buffer: *mut u8,
    posted: VecDeque<Request<'w, Raw>>,
    handled: Arc<AtomicUsize>,
}

/// One round of a case.
type Case = fn(&mut Rig);

const CASES: [(&str, Case); 9] = [
    ("tag", |rig| _ = (counted_tag_send(rig), counted_tag_receive(rig))),
    ("tag_exchange", counted_tag_exchange),
    ("deadline_exchange", counted_deadline_exchange),
    ("scope_exchange", counted_scope_exchange),
    ("callback_exchange", counted_callback_exchange),
    ("active", |rig| _ = (counted_active_send(rig), counted_active_receive(rig))),
    ("stream", |rig| _ = (counted_stream_write(rig), counted_stream_read(rig))),
    ("put", counted_put),
    ("empty_poll", counted_empty_poll),
];

fn main() -> laneway::Result<()> {
    let only = std::env::args().nth(1);
    let mut settings = Settings::default();
    settings.set("transports", "mm")?;
    let context = laneway::open_with(settings)?;
    let (sender, receiver) = (&context.worker()?, &context.worker()?);
    let (forth, back) = (sender.connect(&receiver.address())?, receiver.connect(&sender.address())?);
    let connected = [forth, back].map(|endpoint| endpoint.connected());
    while !connected.iter().all(Request::is_done) {
        _ = (sender.progress(), receiver.progress(), std::thread::yield_now());
    }
    connected.into_iter().try_for_each(|request| request.wait().map(drop))?;

    let handled = Arc::new(AtomicUsize::new(0));
    let count = handled.clone();
    receiver.set_handler(HANDLER, move |_, message| {
        count.store(count.load(Relaxed) + usize::from(message.payload().is_some()), Relaxed);
    });
    let target = context.allocate(SIZE, Access::ALL)?;
    let (region, buffer) = (context.open_remote(&target.key())?, Box::into_raw(Box::new([0_u8; SIZE])).cast());
    let posted = VecDeque::with_capacity(BURST);
    let mut rig = Rig { sender, receiver, forth, back, region, buffer, posted, handled };

    // A ring grows once its pair is busy, and until then a burst does not fit.
    for _ in 0..ROUNDS {
        let sends: Vec<_> = (0..BURST).map(|_| forth.send(TAG, rig.raw())).collect();
        let receives: Vec<_> = (0..BURST).map(|_| receiver.receive(TAG, rig.raw())).collect();
        while !sends.iter().chain(&receives).all(Request::is_done) {
            _ = (sender.progress(), receiver.progress(), std::thread::yield_now());
        }
    }
    let cases = CASES.iter().filter(|(name, _)| only.as_ref().is_none_or(|only| only == name));
    for (_, case) in cases {
        for _ in 0..ROUNDS {
            case(&mut rig);
            std::thread::yield_now();
            while sender.progress() | receiver.progress() {}
        }
    }
    Ok(())
}

impl<'w> Rig<'w> {
    #[inline(always)]
    fn raw(&self) -> Raw {
        // SAFETY: the buffer is never freed, and only this thread touches it.
        unsafe { Raw::host(self.buffer, black_box(SIZE)) }
    }

    /// Both ends of messages that travel alone, as in a test of latency. `exchange` is given a receiver and what sends to it.
    #[inline(always)]
    fn exchange(&self, mut exchange: impl FnMut(&'w Worker, Sender)) {
        let ways = [(self.receiver, Sender(self.sender, self.forth)), (self.sender, Sender(self.receiver, self.back))];
        for message in 0..BURST {
            let (receiver, sender) = ways[message % 2];
            exchange(receiver, sender);
        }
    }

    /// Posts a burst of receives, and completes each in turn.
    #[inline(always)]
    fn receive_burst(&mut self, post: impl Fn(&Rig<'w>) -> Request<'w, Raw>) {
        for _ in 0..BURST {
            let request = post(self);
            self.posted.push_back(request);
        }
        while let Some(request) = self.posted.pop_front() {
            assert!(finish(self.receiver, request) == SIZE);
        }
    }
}

#[derive(Clone, Copy)]
struct Sender<'w>(&'w Worker, Endpoint<'w>);

impl Sender<'_> {
    #[inline(always)]
    fn send(self, rig: &Rig) {
        finish(self.0, self.1.send(TAG, rig.raw()));
    }
}

/// Polls until a request is done, and returns its length.
#[inline(always)]
fn finish<B: Source>(worker: &Worker, request: Request<B>) -> usize {
    while !request.is_done() {
        worker.progress();
    }
    request.wait().map_or_else(|failed| panic!("{}", failed.error), |completed| completed.length)
}

#[inline(never)]
fn counted_tag_send(rig: &mut Rig) {
    (0..BURST).for_each(|_| _ = finish(rig.sender, rig.forth.send(TAG, rig.raw())));
}

#[inline(never)]
fn counted_tag_receive(rig: &mut Rig) {
    rig.receive_burst(|rig| rig.receiver.receive(TAG, rig.raw()));
}

#[inline(never)]
fn counted_tag_exchange(rig: &mut Rig) {
    rig.exchange(
        #[inline(always)]
        |receiver, sender| {
            let posted = receiver.receive(TAG, rig.raw());
            sender.send(rig);
            assert!(finish(receiver, posted) == SIZE);
        },
    );
}

#[inline(never)]
fn counted_deadline_exchange(rig: &mut Rig) {
    rig.exchange(
        #[inline(always)]
        |receiver, sender| {
            let posted = receiver.receive(TAG, rig.raw()).timeout(Duration::from_secs(1));
            sender.send(rig);
            assert!(finish(receiver, posted) == SIZE);
        },
    );
}

/// Each message has a scope of its own.
#[inline(never)]
fn counted_scope_exchange(rig: &mut Rig) {
    let mut bytes = [0; SIZE];
    rig.exchange(
        #[inline(always)]
        |receiver, sender| {
            receiver.scope(
                #[inline(always)]
                |scope| {
                    let posted = receiver.receive(TAG, scope.lend_mut(&mut bytes));
                    sender.send(rig);
                    assert!(finish(receiver, posted) == SIZE);
                },
            );
        },
    );
}

#[inline(never)]
fn counted_callback_exchange(rig: &mut Rig) {
    static RECEIVED: AtomicUsize = AtomicUsize::new(0);
    rig.exchange(
        #[inline(always)]
        |receiver, sender| {
            RECEIVED.store(0, Relaxed);
            receiver
                .receive(TAG, rig.raw())
                .then(|_, outcome| RECEIVED.store(outcome.map_or(0, |it| it.length), Relaxed));
            sender.send(rig);
            while RECEIVED.load(Relaxed) != SIZE {
                receiver.progress();
            }
        },
    );
}

#[inline(never)]
fn counted_active_send(rig: &mut Rig) {
    (0..BURST).for_each(|_| _ = finish(rig.sender, rig.forth.send_active(HANDLER, &[], rig.raw())));
}

#[inline(never)]
fn counted_active_receive(rig: &mut Rig) {
    rig.handled.store(0, Relaxed);
    while rig.handled.load(Relaxed) < BURST {
        rig.receiver.progress();
    }
}

#[inline(never)]
fn counted_stream_write(rig: &mut Rig) {
    (0..BURST).for_each(|_| _ = finish(rig.sender, rig.forth.write(rig.raw())));
}

#[inline(never)]
fn counted_stream_read(rig: &mut Rig) {
    (0..BURST).for_each(|_| assert!(finish(rig.receiver, rig.back.read_exact(rig.raw())) == SIZE));
}

#[inline(never)]
fn counted_put(rig: &mut Rig) {
    (0..BURST).for_each(|_| _ = finish(rig.sender, rig.forth.put(&rig.region, 0, rig.raw())));
}

#[inline(never)]
fn counted_empty_poll(rig: &mut Rig) {
    (0..BURST).for_each(|_| _ = black_box(rig.receiver.progress()));
}
