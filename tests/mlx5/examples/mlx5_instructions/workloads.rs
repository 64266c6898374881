//! What is counted. Every way puts the same 24 bytes on the wire, inline: a frame's head and 8 bytes of data.

use std::hint::black_box;
use std::ptr::null_mut;

use laneway_mlx5::{CompletionQueue, SendQueue, Turn};
use laneway_plugin_api::Head;
use laneway_testing::finish;
use laneway_testing::pair::worker;
use laneway_verbs::sys::{IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_SUCCESS, ibv_wc};
use laneway_verbs::{Action, Name};
use mlx5_stand_in::{Control, Device, INFINIBAND};

use crate::client::{Data, Link, describe, signalled};

pub const SENDS: usize = 6400;
/// How many sends one completion retires on a connected link.
pub const BURST: usize = 32;
/// Long enough for a worker to learn how often it is polled, and to stop polling the port that carried its set-up.
const SETTLING_STEPS: usize = 40_000;

// Callgrind counts within these two, which is each closure and a jump.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted_post(post: &mut dyn FnMut()) {
    post();
    // This keeps the two functions from being merged.
    black_box(());
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_complete(complete: &mut dyn FnMut() -> bool) -> bool {
    black_box(complete())
}

pub fn run(workload: &str) {
    let control = Control::take();
    match workload {
        "library" => library(&control, BURST),
        "library_each" => library(&control, 1),
        "rings" => rings(&control, BURST),
        "rings_each" => rings(&control, 1),
        transport => tagged(&control, transport),
    }
}

/// Signals the last send of each run, and takes its completion.
fn on_link(control: &Control, link: &Link, run: usize, mut post: impl FnMut(bool), mut complete: impl FnMut() -> bool) {
    control.hold(true);
    for _ in 0..SENDS / run {
        counted_post(&mut || (1..run + 1).for_each(|send| post(send == run)));
        for _ in 0..run {
            link.far.expect(0, 64);
            control.run();
            assert_eq!(link.far.poll(&link.far.received).map(|got| got.byte_len), Some(24));
        }
        assert!(counted_complete(&mut complete));
    }
}

/// The library at its best: on a thread domain, where it takes no lock to post, and with its request made beforehand.
fn library(control: &Control, run: usize) {
    let link = Link::open(INFINIBAND, false);
    let (mut local, mut request) = describe(&signalled(Action::Send(Name(1)), Data::Inline(&[7; 24])));
    request.sg_list = &mut local;
    let (post_send, poll_cq) = (link.near.calls().post_send.unwrap(), link.near.calls().poll_cq.unwrap());
    let (pair, queue, mut completion) = (link.sender.as_ptr(), link.near.sent.as_ptr(), ibv_wc::default());
    let post = |is_signalled| {
        request.send_flags = IBV_SEND_INLINE | if is_signalled { IBV_SEND_SIGNALED } else { 0 };
        // SAFETY: the queue pair is live, and the request is whole.
        assert_eq!(unsafe { post_send(pair, &mut request, &mut null_mut()) }, 0);
    };
    // SAFETY: the queue is live.
    let complete = || unsafe { poll_cq(queue, 1, &mut completion) } == 1 && completion.status == IBV_WC_SUCCESS;
    on_link(control, &link, run, post, complete);
}

fn rings(control: &Control, run: usize) {
    let link = Link::open(INFINIBAND, false);
    // SAFETY: the link outlives both, its sender is alone on a thread domain, and the library leaves them alone.
    let (mut ring, mut queue) = unsafe {
        (SendQueue::new(link.sender.as_ptr(), true).unwrap(), CompletionQueue::new(link.near.sent.as_ptr()).unwrap())
    };
    // Nothing is known to the compiler that the library does not know either.
    let (mut turn, number, (to, head, data)) =
        (Turn::default(), ring.number(), black_box((Name(1), Head(1, 2), &[7_u8; 8][..])));
    // SAFETY: the ring holds a run of sends.
    let post = |is_signalled| unsafe { ring.send_inline(&mut turn, None, to, head, data, is_signalled) };
    let complete = || queue.take(|entry| (entry.number(), entry.status())) == Some((number, IBV_WC_SUCCESS));
    on_link(control, &link, run, post, complete);
}

/// Bursts of sends through the public API. The two steps of progress after each take in its completions and the
/// receiver's credits, and post receives again.
fn tagged(control: &Control, transport: &str) {
    let on = |device: Device| {
        // Valgrind lacks userfaultfd, and would say so.
        worker(&[("transports", transport), ("devices", &format!("lo,{}", device.name())), ("registration_cache", "0")])
    };
    let [sender, receiver] = INFINIBAND.map(on);
    let endpoint = sender.connect(&receiver.address()).unwrap();
    let take = || assert_eq!(finish!([&receiver], receiver.receive(1, vec![0; 8])).unwrap().buffer, [7; 8]);
    endpoint.send_copy(1, &[7; 8]).detach();
    finish!([&sender, &receiver], endpoint.flush()).unwrap();
    take();
    for _ in 0..SETTLING_STEPS {
        sender.progress();
        // This is what moves the clock on.
        std::thread::yield_now();
    }

    let (tag, data): (_, &'static [u8]) = black_box((1, &[7; 8]));
    control.hold(true);
    for _ in 0..SENDS / BURST {
        counted_post(&mut || (0..BURST).for_each(|_| assert!(endpoint.send(tag, data).is_done())));
        control.run();
        counted_complete(&mut || sender.progress() | sender.progress());
        (0..BURST).for_each(|_| take());
        receiver.progress();
    }
    control.hold(false);
}
