//! Every operation, with host and device memory in every mix, over every transport.

use std::ops::Range;
use std::sync::mpsc;

use laneway::{Access, List, Raw};
use laneway_testing::pair::{pattern, step_until};

use laneway_cuda_rig::cuda::{Buffer, Kind, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::party::{Party, STAGED_MM, STAGED_TCP, WITH_IPC, by_ipc, finish, finish_all};

on_all!(2:
    tagged_messages_arrive,
    active_messages_arrive,
    streams_arrive,
    puts_and_gets_arrive,
    a_target_that_never_polls_is_read_and_written,
    lists_arrive,
);

/// The last needs more pieces than are under way at once.
const LENGTHS: [usize; 5] = [1, 8, 4097, 300_001, (9 << 20) + 3];

/// Runs a case with each kind of memory on each side. It is told this side's.
fn in_every_mix(rank: &Rank, case: impl Fn(&Party, Kind)) {
    use_gpu(0);
    for transports in [STAGED_MM, STAGED_TCP, WITH_IPC] {
        let party = Party::join(rank, transports);
        for kinds in [[Kind::Host, Kind::Plain], [Kind::Plain, Kind::Host], [Kind::Plain, Kind::Plain]] {
            println!("{kinds:?} over {transports}");
            case(&party, kinds[rank.index]);
            party.meet(&[]);
        }
        // The target of a put or a get may know nothing of it.
        assert!(!party.is_first() || (by_ipc(party.peer()) > 0) == (transports == WITH_IPC));
    }
}

fn tagged_messages_arrive(rank: &Rank) {
    in_every_mix(rank, |party, kind| party.pass((0, 1), kind, 1, &LENGTHS));
}

fn active_messages_arrive(rank: &Rank) {
    in_every_mix(rank, |party, kind| {
        let (arrived, arrivals) = mpsc::channel();
        party.worker.set_handler(3, move |_, message| {
            assert_eq!(message.header(), b"header");
            arrived.send(message.keep()).unwrap();
        });
        party.meet(&[]);
        for length in LENGTHS {
            let (bytes, buffer) = (pattern(2, length), Buffer::new(kind, length));
            if party.is_first() {
                buffer.write(&bytes);
                finish(party.peer().send_active(3, b"header", buffer.whole()));
            } else {
                let mut kept = None;
                step_until(&[&party.worker], || arrivals.try_recv().map(|message| kept = Some(message)).is_ok());
                finish(kept.unwrap().resume(&party.worker).unwrap().receive(buffer.whole()));
                assert!(buffer.read() == bytes);
            }
        }
    });
}

fn streams_arrive(rank: &Rank) {
    let cuts = |at: &'static [usize]| at.windows(2).map(|ends| ends[0]..ends[1]);
    in_every_mix(rank, |party, kind| {
        let (bytes, buffer) = (pattern(3, 5_000_000), Buffer::new(kind, 5_000_000));
        if party.is_first() {
            buffer.write(&bytes);
            finish_all(cuts(&[0, 7, 5000, 3_000_001, 5_000_000]).map(|cut| party.peer().write(buffer.part(cut))));
        } else {
            finish_all(cuts(&[0, 3, 70_000, 70_001, 5_000_000]).map(|cut| party.peer().read_exact(buffer.part(cut))));
            assert!(buffer.read() == bytes);
        }
    });
}

/// The second rank opens a buffer, and the first is given its key. Returns what the buffer holds afterwards.
fn with_region(party: &Party, buffer: &Buffer, access: impl FnOnce(&laneway::RemoteRegion)) -> Vec<u8> {
    let context = party.worker.context();
    // SAFETY: the buffer outlives the region, and the peer has finished with it before it is read.
    let region = unsafe { context.register_raw(buffer.address as *mut u8, buffer.length, Access::ALL) }.unwrap();
    let keys = party.meet(&region.key());
    if party.is_first() {
        access(&context.open_remote(&keys[1]).unwrap());
    }
    party.meet(&[]);
    buffer.read()
}

fn puts_and_gets_arrive(rank: &Rank) {
    in_every_mix(rank, |party, kind| {
        for length in LENGTHS {
            let (bytes, buffer) = (pattern(4, length), Buffer::holding(kind, &vec![9; length + 10]));
            let held = with_region(party, &buffer, |region| {
                let source = Buffer::holding(kind, &bytes);
                finish(party.peer().put(region, 5, source.whole()));
                finish(party.peer().flush());
                finish(party.peer().get(region, 5, buffer.part(5..5 + length)));
            });
            assert!(held == [&[9; 5], &bytes[..], &[9; 5]].concat(), "{length} bytes");
        }
    });
}

fn a_target_that_never_polls_is_read_and_written(rank: &Rank) {
    const BLOCK: usize = 2048;
    const LENGTH: usize = 1500 * BLOCK;
    use_gpu(0);
    let (party, bytes) = (Party::join(rank, WITH_IPC), pattern(6, LENGTH));
    let (context, kinds) = (party.worker.context(), [Kind::Plain, Kind::Virtual { is_exportable: true }, Kind::Host]);
    let mixes = kinds.into_iter().flat_map(|ours| kinds.map(|theirs| (ours, theirs)));
    for (ours, theirs) in mixes.filter(|&(_, theirs)| theirs == Kind::Host || theirs.is_exportable()) {
        let (source, sink) =
            (Buffer::holding(ours, &bytes), Buffer::new(if party.is_first() { ours } else { theirs }, LENGTH));
        // SAFETY: the buffer outlives the region, and the peer has finished with it before it is read.
        let region = unsafe { context.register_raw(sink.address as *mut u8, LENGTH, Access::ALL) }.unwrap();
        let remote = context.open_remote(&rank.meet(&region.key())[1]).unwrap();
        let blocks = || (0..LENGTH).step_by(BLOCK).rev().map(|at| (at as u64, at..at + BLOCK));
        if party.is_first() {
            finish_all(blocks().map(|(offset, block)| party.peer().put(&remote, offset, source.part(block))));
            finish(party.peer().flush());
            finish_all(blocks().map(|(offset, block)| party.peer().get(&remote, offset, sink.part(block))));
        }
        rank.meet(&[]);
        assert!(sink.read() == bytes, "{ours:?} memory, to and from {theirs:?}");
    }
}

fn lists_arrive(rank: &Rank) {
    in_every_mix(rank, |party, kind| {
        // With odd strides, the pieces have every alignment.
        for (count, length, stride) in [(1, 5000, 5000), (4, 100_000, 100_003), (1000, 2048, 2053), (500, 3, 7)] {
            let ranges = || (0..count).map(move |at| at * stride..at * stride + length);
            let list = |buffer: &Buffer| List::<Raw>::new(ranges().map(|range| buffer.part(range)));
            let (bytes, blank) = (pattern(5, count * stride), vec![0; count * stride]);
            let (source, mut expected) = (Buffer::holding(kind, &bytes), blank.clone());
            ranges().for_each(|range| expected[range.clone()].copy_from_slice(&bytes[range]));

            let sink = Buffer::holding(kind, &blank);
            if party.is_first() {
                finish(party.peer().send(5, list(&source)));
            } else {
                finish(party.peer().receive(5, list(&sink)));
                assert!(sink.read() == expected, "{count} pieces were received wrong");
                sink.write(&blank);
            }
            let remote: Vec<Range<u64>> = ranges().map(|range| range.start as u64..range.end as u64).collect();
            let held = with_region(party, &sink, |region| {
                finish(party.peer().put_list(region, &remote, list(&source)));
                finish(party.peer().flush());
                finish(party.peer().get_list(region, &remote, list(&sink)));
            });
            assert!(held == expected, "{count} pieces were put or got wrong");
        }
    });
}
