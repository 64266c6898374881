//! Operations that wait for the caller's streams and events.

use std::ptr;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUstream;
use laneway::{Access, After};
use laneway_cuda_rig::cuda::{Buffer, Gate, Kind, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::party::{Party, STAGED_MM, STAGED_TCP, WITH_IPC, finish};
use laneway_cuda_rig::vendor::kind;
use laneway_testing::pair::{pattern, step_until};

on_all!(2:
    a_send_waits_for_the_work_that_fills_it,
    a_receive_waits_for_the_work_that_reads_it,
    a_put_waits_for_the_work_that_fills_it,
    a_waiting_send_can_be_cancelled,
);

const LENGTH: usize = 300_000;

/// The caller's own work: a copy, behind a gate.
struct Work {
    gate: Gate,
    object: u64,
    is_event: bool,
}

impl Work {
    fn start(from: &Buffer, to: &Buffer, is_event: bool) -> Work {
        let (mut stream, mut event): (CUstream, _) = (ptr::null_mut(), ptr::null_mut());
        cu!(cuStreamCreateWithPriority(&mut stream, 1, 0));
        cu!(cuEventCreate(&mut event, 2));
        let gate = Gate::on(stream);
        cu!(cuMemcpyAsync(to.address, from.address, LENGTH, stream));
        cu!(cuEventRecord(event, stream));
        Work { gate, object: if is_event { event as u64 } else { stream as u64 }, is_event }
    }

    fn after<B>(&self, buffer: B) -> After<B> {
        let after = if self.is_event { After::event } else { After::stream };
        // SAFETY: neither the stream nor the event is ever destroyed.
        unsafe { after(kind(), self.object, buffer) }
    }
}

/// Runs a case over each route, by stream and by event. It gets two buffers, which hold the patterns 1 and 2.
fn in_every_way(rank: &Rank, case: impl Fn(&Party, [Buffer; 2], bool)) {
    use_gpu(0);
    for transports in [STAGED_MM, STAGED_TCP, WITH_IPC] {
        let party = Party::join(rank, transports);
        for is_event in [false, true] {
            case(&party, [1, 2].map(|seed| Buffer::holding(Kind::Plain, &pattern(seed, LENGTH))), is_event);
            party.meet(&[]);
        }
    }
}

/// Gives both sides time to do what they must not, and shows that the host is not blocked.
fn linger(party: &Party) {
    party.meet(&[]);
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(10) {
        party.worker.wait(Some(Duration::from_millis(1)));
    }
    party.meet(&[]);
}

fn a_send_waits_for_the_work_that_fills_it(rank: &Rank) {
    in_every_way(rank, |party, [buffer, result], is_event| {
        if party.is_first() {
            let work = Work::start(&result, &buffer, is_event);
            let (send, later) = (party.peer().send(1, work.after(buffer.whole())), party.peer().send(1, ()));
            linger(party);
            party.meet(&[]);
            work.gate.open();
            finish(send);
            finish(later);
        } else {
            linger(party);
            assert!(party.peer().probe(1).is_none(), "a send has not waited, or a later one has passed it");
            party.meet(&[]);
            finish(party.peer().receive(1, buffer.whole()));
            finish(party.peer().receive(1, ()));
            assert!(buffer.read() == pattern(2, LENGTH));
        }
    });
}

fn a_receive_waits_for_the_work_that_reads_it(rank: &Rank) {
    in_every_way(rank, |party, [buffer, other], is_event| {
        if party.is_first() {
            let send = party.peer().send(1, other.whole());
            linger(party);
            finish(send);
        } else {
            let work = Work::start(&buffer, &other, is_event);
            let receive = party.peer().receive(1, work.after(buffer.whole()));
            linger(party);
            assert!(!receive.is_done());
            work.gate.open();
            finish(receive);
            assert!(other.read() == pattern(1, LENGTH) && buffer.read() == pattern(2, LENGTH));
        }
    });
}

fn a_put_waits_for_the_work_that_fills_it(rank: &Rank) {
    in_every_way(rank, |party, [buffer, result], is_event| {
        let context = party.worker.context();
        // SAFETY: the buffer outlives the region and its accesses.
        let region = unsafe { context.register_raw(buffer.address as *mut u8, LENGTH, Access::ALL) }.unwrap();
        let remote = context.open_remote(&party.meet(&region.key())[1]).unwrap();
        if party.is_first() {
            let work = Work::start(&result, &buffer, is_event);
            let (put, flush) = (party.peer().put(&remote, 0, work.after(buffer.whole())), party.peer().flush());
            linger(party);
            assert!(!flush.is_done());
            work.gate.open();
            finish(flush);
            finish(put);
        } else {
            linger(party);
        }
        party.meet(&[]);
        assert!(buffer.read() == pattern(2, LENGTH));
    });
}

fn a_waiting_send_can_be_cancelled(rank: &Rank) {
    in_every_way(rank, |party, [buffer, result], is_event| {
        if party.is_first() {
            let work = Work::start(&result, &buffer, is_event);
            let send = party.peer().send(1, work.after(buffer.whole()));
            send.cancel();
            step_until(&[&party.worker], || send.is_done());
            assert!(matches!(send.wait().map(drop).map_err(|it| it.error), Err(laneway::Error::Cancelled)));
            finish(party.peer().send(2, ()));
            let end = party.worker.wait_for(work.after(()));
            assert!(!end.is_done());
            work.gate.open();
            finish(end);
        } else {
            finish(party.peer().receive(2, ()));
            assert!(party.peer().probe(1).is_none());
        }
    });
}
