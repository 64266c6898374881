//! Which way device memory goes, and who copies it.

use cudarc::driver::sys::CUuuid;
use laneway::{Access, List};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until, worker};

use laneway_cuda_rig::cuda::{Buffer, Kind, calls, set_variable, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::log;
use laneway_cuda_rig::party::{Party, WITH_IPC, by_ipc, finish, finish_all};

on_all!(1: workers_of_one_process_copy_directly, a_worker_sends_to_itself);
on_all!(2: either_side_finishes_alone, windows_of_every_size_arrive);
on_all!(3: gpus_are_known_however_they_were_chosen);
on_stand_ins!(1: workers_of_one_process_open_no_handle, gpus_of_one_process_copy_a_list_in_one_launch);
on_stand_ins!(2: one_side_copies_on_a_shared_gpu, peer_access_goes_by_pairs_of_gpus);
on_stand_ins!(2: the_sender_copies_where_there_is_no_nvlink);
on_stand_ins!(3: only_pairs_with_no_peer_access_are_staged);
on_stand_in!(2: windows_arrive_with_no_peer_access);

fn only_pairs_with_no_peer_access_are_staged(rank: &Rank) {
    // In a DGX-1, GPU 0 has a link to GPU 1, and none to GPU 5.
    use_gpu([0, 5, 1][rank.index]);
    let party = Party::join_with(rank, &[("transports", "tcp,cuda_copy,cuda_ipc"), ("staging_memory", "cuda")]);
    for seed in 0..3 {
        party.pass((0, 1), Kind::Plain, seed, &[1_000_000; 8]);
        party.pass((0, 2), Kind::Plain, seed, &[1_000_000; 8]);
    }
    if party.is_first() {
        assert_eq!([1, 2].map(|peer| by_ipc(party.to(peer))), [0, 24_000_000]);
    }
    if rank.index == 1 {
        assert_eq!(log::count("no peer access"), 1);
    }
}

fn peer_access_goes_by_pairs_of_gpus(rank: &Rank) {
    set_variable("LANEWAY_TEST_PEERS", "101,010,101");
    let party = Party::join(rank, WITH_IPC);
    for (gpus, is_direct) in [([0, 1], false), ([0, 2], true), ([1, 2], false), ([1, 1], true), ([2, 0], true)] {
        use_gpu(gpus[rank.index]);
        let before = by_ipc(party.peer());
        party.pass((0, 1), Kind::Plain, 1, &[5000]);
        assert_eq!(by_ipc(party.peer()) > before, is_direct, "{gpus:?}");
    }
}

/// Says how many bytes were sent, and how many of them by cuda_ipc.
fn windows(party: &Party) -> (usize, usize) {
    let lengths = (0..=22).map(|power| 1 << power);
    let window = |length: usize| {
        let (bytes, parts) = (pattern(length as u64, 64 * length), (0..64).map(|at| at * length..(at + 1) * length));
        let buffer = Buffer::new(Kind::Plain, bytes.len());
        if party.is_first() {
            buffer.write(&bytes);
            finish_all(parts.map(|part| party.peer().send(0, buffer.part(part))));
        } else {
            finish_all(parts.map(|part| party.peer().receive(0, buffer.part(part))));
            assert!(buffer.read() == bytes, "messages of {length} bytes arrived wrong");
        }
        bytes.len()
    };
    (lengths.map(window).sum(), by_ipc(party.peer()))
}

fn windows_of_every_size_arrive(rank: &Rank) {
    use_gpu(0);
    let (total, direct) = windows(&Party::join(rank, "mm,cuda_copy,cuda_ipc"));
    assert_eq!(direct, total);
}

fn windows_arrive_with_no_peer_access(rank: &Rank) {
    rank.install_gdrcopy();
    use_gpu([0, 5][rank.index]);
    assert_eq!(windows(&Party::join(rank, "mm,cuda_copy,cuda_ipc,gdr_copy")).1, 0);
    assert!(calls([c"gdr_copy_from_mapping", c"gdr_copy_to_mapping"][rank.index]) > 64);
}

fn gpus_are_known_however_they_were_chosen(rank: &Rank) {
    let mut uuid = CUuuid { bytes: [0; 16] };
    if rank.index == 0 {
        set_variable("CUDA_VISIBLE_DEVICES", "0");
        use_gpu(0);
        cu!(cuDeviceGetUuid_v2(&mut uuid, 0));
    }
    let digits = uuid.bytes.map(|byte| format!("{byte:02x}"));
    let name = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| digits[group].concat()).join("-");
    let name = String::from_utf8(rank.meet(name.as_bytes()).remove(0)).unwrap();
    match rank.index {
        1 => {
            set_variable("CUDA_VISIBLE_DEVICES", &format!("GPU-{name}"));
            use_gpu(0);
        }
        2 => set_variable("CUDA_VISIBLE_DEVICES", ""),
        _ => {}
    }
    let party = Party::join(rank, WITH_IPC);
    let kind = if rank.index == 2 { Kind::Host } else { Kind::Plain };
    for (seed, ends) in (0..).zip([(0, 1), (1, 0), (0, 2), (2, 1)]) {
        party.pass(ends, kind, seed, &[8, 1 << 20]);
    }
    if rank.index < 2 {
        assert_eq!((by_ipc(party.peer()), by_ipc(party.to(2))), (2 * (8 + (1 << 20)), 0));
    }
    assert_eq!(log::count(""), 0);
}

fn workers_of_one_process_copy_directly(_: &Rank) {
    put_and_get_within_the_process([0, 0]);
}

fn workers_of_one_process_open_no_handle(_: &Rank) {
    put_and_get_within_the_process([0, 0]);
    put_and_get_within_the_process([0, 5]);
    assert_eq!([c"cuIpcOpenMemHandle_v2", c"cuEventRecord"].map(calls), [0; 2], "staging records events");
}

fn put_and_get_within_the_process(gpus: [i32; 2]) {
    let (near, far, bytes) = (worker(&[]), worker(&[]), pattern(1, 100_000));
    use_gpu(gpus[0]);
    let (source, sink) = (Buffer::holding(Kind::Plain, &bytes), Buffer::new(Kind::Plain, bytes.len()));
    use_gpu(gpus[1]);
    let target = Buffer::new(Kind::Plain, bytes.len());
    // SAFETY: the buffer outlives the region and its accesses.
    let region = unsafe { far.context().register_raw(target.address as *mut u8, target.length, Access::ALL) }.unwrap();
    let (peer, remote) = (near.connect(&far.address()).unwrap(), near.context().open_remote(&region.key()).unwrap());
    finish!([&near, &far], peer.put(&remote, 0, source.whole())).unwrap();
    finish!([&near, &far], peer.flush()).unwrap();
    finish!([&near, &far], peer.get(&remote, 0, sink.whole())).unwrap();
    assert!(target.read() == bytes && sink.read() == bytes);
    assert_eq!(by_ipc(peer), 2 * bytes.len());
}

fn gpus_of_one_process_copy_a_list_in_one_launch(_: &Rank) {
    let (near, far, bytes) = (worker(&[]), worker(&[]), pattern(1, 10_000));
    let peer = near.connect(&far.address()).unwrap();
    // Peer access does not cover virtual memory, and GPU 0 has none to GPU 5.
    let chunks = Kind::Virtual { is_exportable: true };
    for (kind, gpu, launches) in [(Kind::Plain, 1, 1), (chunks, 1, 0), (Kind::Plain, 5, 0)] {
        if !kind.is_exportable() {
            continue;
        }
        use_gpu(0);
        let source = Buffer::holding(kind, &bytes);
        use_gpu(gpu);
        let (sink, before) = (Buffer::new(Kind::Plain, bytes.len()), calls(c"cuLaunchKernel"));
        let list = |buffer: &Buffer| List::new((0..100).rev().map(|at| buffer.part(at * 100..at * 100 + 100)));
        let (sent, received) = (peer.send(1, list(&source)), far.receive(1, list(&sink)));
        step_until(&[&far, &near], || sent.is_done() && received.is_done());
        assert!(sink.read() == bytes);
        assert_eq!(calls(c"cuLaunchKernel") - before, launches, "{kind:?} to GPU {gpu}");
    }
}

fn the_sender_copies_where_there_is_no_nvlink(rank: &Rank) {
    set_variable("LANEWAY_TEST_PEERS", "11p,11p,pp1");
    for (gpus, copier) in [([0, 1], 1), ([0, 2], 0)] {
        use_gpu(gpus[rank.index]);
        let party = Party::join(rank, WITH_IPC);
        let (bytes, buffer) = (pattern(1, 5000), Buffer::new(Kind::Plain, 5000));
        party.pass((0, 1), Kind::Plain, 0, &[8]);
        let mut turns = 0;
        // A side steps in only at its second look, and each side looks once.
        for _ in 0..5 {
            buffer.write(&if party.is_first() { bytes.clone() } else { vec![0; 5000] });
            party.meet(&[]);
            let send = party.is_first().then(|| party.peer().send(1, buffer.whole()));
            rank.meet(&[]);
            step_until(&[&party.worker], || send.is_some() || party.peer().probe(1).is_some());
            let earlier = calls(c"cuStreamWriteValue32_v2");
            let request = send.unwrap_or_else(|| party.peer().receive(1, buffer.whole()));
            for looker in [1 - copier, copier] {
                rank.meet(&[]);
                (0..usize::from(rank.index == looker)).for_each(|_| _ = party.worker.progress());
            }
            turns += calls(c"cuStreamWriteValue32_v2") - earlier;
            rank.meet(&[]);
            finish(request);
            assert!(buffer.read() == bytes);
        }
        assert_eq!(turns > 2, rank.index == copier, "{gpus:?}: {turns}");
    }
}

fn a_worker_sends_to_itself(_: &Rank) {
    use_gpu(0);
    let (worker, bytes) = (worker(&[]), pattern(1, 100_000));
    let myself = worker.connect(&worker.address()).unwrap();
    for (from, to) in [(Kind::Plain, Kind::Plain), (Kind::Host, Kind::Plain), (Kind::Managed, Kind::Host)] {
        let (source, sink) = (Buffer::holding(from, &bytes), Buffer::new(to, bytes.len()));
        [myself.send(1, source.whole()), worker.receive(1, sink.whole())].into_iter().for_each(finish);
        assert!(sink.read() == bytes, "{from:?} to {to:?}");
    }
}

fn one_side_copies_on_a_shared_gpu(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    party.pass((0, 1), Kind::Plain, 0, &[8]);
    let batches = || calls(c"cuLaunchKernel") + calls(c"cuStreamWriteValue32_v2");
    // The other side steps in after a while, so only a side's first look shows whose turn it is, unless that is slow.
    let mut turns = 0;
    for sender in [0, 1].repeat(9) {
        let buffer = Buffer::new(Kind::Plain, 8);
        party.meet(&[]);
        let send = (rank.index == sender).then(|| party.peer().send(1, buffer.whole()));
        rank.meet(&[]);
        step_until(&[&party.worker], || send.is_some() || party.peer().probe(1).is_some());
        let before = batches();
        let request = send.unwrap_or_else(|| party.peer().receive(1, buffer.whole()));
        if rank.index != sender {
            party.worker.progress();
            turns += u8::from(batches() > before);
        }
        rank.meet(&[]);
        finish(request);
    }
    assert_eq!(
        party.meet(&[(turns > 4).into()]).concat().iter().sum::<u8>(),
        1,
        "exactly one side copies what it receives"
    );
}

fn either_side_finishes_alone(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    party.pass((0, 1), Kind::Plain, 0, &[8]);
    for (seed, (sender, poller)) in (1..).zip([(0, 0), (0, 1), (1, 0), (1, 1)]) {
        let (bytes, buffer) = (pattern(seed, 100_000), Buffer::new(Kind::Plain, 100_000));
        party.meet(&[]);
        let request = if rank.index == sender {
            buffer.write(&bytes);
            party.peer().send(seed, buffer.whole())
        } else {
            step_until(&[&party.worker], || party.peer().probe(seed).is_some());
            party.peer().receive(seed, buffer.whole())
        };
        rank.meet(&[]);
        if rank.index == poller {
            step_until(&[&party.worker], || request.is_done());
        }
        rank.meet(&[]);
        assert!(buffer.read() == bytes);
        finish(request);
    }
}
