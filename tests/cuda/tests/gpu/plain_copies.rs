//! Transfers that follow a `cuMemcpy` or a `cuMemset`, which may have returned before its work was done.

use std::time::Duration;
use std::{ptr, thread};

use laneway::Access;
use laneway_cuda_rig::cuda::{Buffer, Gate, Kind, calls, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::log;
use laneway_cuda_rig::party::{Party, STAGED_MM, STAGED_TCP, WITH_IPC, finish};
use laneway_cuda_rig::resident::{Resident, Size};
use laneway_testing::pair::pattern;

on_both!(2:
    a_context_from_before_the_worker_is_followed,
    a_context_from_after_the_worker_is_followed,
    a_context_that_is_never_idle_is_followed,
    a_context_of_the_programs_own_is_followed,
    a_region_is_followed_without_being_named_again,
    other_work_on_the_default_stream_is_not_waited_for,
);
on_stand_in!(2:
    gdr_copy_follows,
    a_copy_that_another_gpu_issued_is_followed,
    a_default_stream_that_never_drains_delays_only_once,
);

const LENGTH: usize = 1000;
const KINDS: [Kind; 4] =
    [Kind::Plain, Kind::Pooled, Kind::Virtual { is_exportable: true }, Kind::Virtual { is_exportable: false }];

/// Holds up the default stream for longer than a transfer takes.
fn delay() {
    let gate = Gate::on(ptr::null_mut());
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(40));
        gate.open();
    });
}

/// A buffer that plain copies fill with one pattern after another.
struct Target {
    buffer: Buffer,
    source: Buffer,
}

impl Target {
    fn new(kind: Kind) -> Target {
        Target { buffer: Buffer::holding(kind, &[0; LENGTH]), source: Buffer::new(kind, LENGTH) }
    }

    fn start_filling(&self, seed: u64) {
        self.source.write(&pattern(seed, LENGTH));
        delay();
        cu!(cuMemcpyDtoD_v2(self.buffer.address, self.source.address, LENGTH));
    }

    /// The first rank sends what it is still copying, and then receives it back into what it is still clearing.
    #[track_caller]
    fn exchange(&self, party: &Party, seed: u64) {
        let (peer, whole) = (party.peer(), || self.buffer.whole());
        if party.is_first() {
            self.start_filling(seed);
            finish(peer.send(1, whole()));
            delay();
            cu!(cuMemsetD8_v2(self.buffer.address, 0, LENGTH));
            finish(peer.receive(1, whole()));
        } else {
            finish(peer.receive(1, whole()));
            finish(peer.send(1, whole()));
        }
        assert!(self.buffer.read() == pattern(seed, LENGTH), "a transfer has overtaken a plain copy");
    }
}

fn exchange_every_kind(party: &Party) {
    for target in KINDS.map(Target::new) {
        (1..3).for_each(|seed| target.exchange(party, seed));
        party.meet(&[]);
    }
}

fn a_context_from_before_the_worker_is_followed(rank: &Rank) {
    use_gpu(0);
    [STAGED_MM, STAGED_TCP, WITH_IPC].into_iter().for_each(|it| exchange_every_kind(&Party::join(rank, it)));
}

fn a_context_from_after_the_worker_is_followed(rank: &Rank) {
    let party = Party::join(rank, WITH_IPC);
    use_gpu(0);
    exchange_every_kind(&party);
}

/// Such a context cannot be given the flag that makes its copies synchronous.
fn a_context_that_is_never_idle_is_followed(rank: &Rank) {
    let parties = [STAGED_MM, WITH_IPC].map(|transports| Party::join(rank, transports));
    use_gpu(0);
    let targets = parties.each_ref().map(|_| KINDS.map(Target::new));
    let kernel = Resident::start(Size::OneBlock);
    for (party, targets) in parties.iter().zip(&targets) {
        targets.iter().for_each(|target| (1..3).for_each(|seed| target.exchange(party, seed)));
        party.meet(&[]);
    }
    kernel.stop();
}

fn a_context_of_the_programs_own_is_followed(rank: &Rank) {
    let party = Party::join(rank, WITH_IPC);
    use_gpu(0);
    party.pass((0, 1), Kind::Plain, 0, &[8]);
    let known = Target::new(Kind::Virtual { is_exportable: true });
    known.exchange(&party, 1);
    cu!(cuCtxCreate_v2(&mut ptr::null_mut(), 0, 0));
    known.exchange(&party, 2);
    cu!(cuCtxCreate_v2(&mut ptr::null_mut(), 0, 0));
    Target::new(Kind::Plain).exchange(&party, 3);
}

fn a_region_is_followed_without_being_named_again(rank: &Rank) {
    let party = Party::join(rank, WITH_IPC);
    use_gpu(0);
    let (context, targets, kernel) = (party.worker.context(), KINDS.map(Target::new), Resident::start(Size::OneBlock));
    let result = Buffer::new(Kind::Host, LENGTH);
    for target in &targets {
        // SAFETY: the buffer outlives the region and its accesses.
        let region = unsafe { context.register_raw(target.buffer.address as *mut u8, LENGTH, Access::ALL) }.unwrap();
        let remote = context.open_remote(&party.meet(&region.key())[0]).unwrap();
        if party.is_first() {
            target.start_filling(target.buffer.address);
        }
        let seed = party.meet(&target.buffer.address.to_le_bytes()).remove(0).try_into().unwrap();
        if !party.is_first() {
            finish(party.peer().get(&remote, 0, result.whole()));
            assert!(result.read() == pattern(u64::from_le_bytes(seed), LENGTH));
        }
        party.meet(&[]);
    }
    kernel.stop();
}

fn other_work_on_the_default_stream_is_not_waited_for(rank: &Rank) {
    use_gpu(0);
    let (party, buffers) = (Party::join(rank, WITH_IPC), KINDS.map(|kind| Buffer::holding(kind, &[1; LENGTH])));
    let (peer, gate) = (party.peer(), Gate::on(ptr::null_mut()));
    for whole in buffers.iter().map(Buffer::whole) {
        finish(if party.is_first() { peer.send(1, whole) } else { peer.receive(1, whole) });
    }
    gate.open();
    assert_eq!(log::count("the default stream"), 0);
    party.meet(&[]);
}

fn gdr_copy_follows(rank: &Rank) {
    rank.install_gdrcopy();
    let party = Party::join(rank, "mm,cuda_copy,gdr_copy");
    use_gpu(0);
    let (targets, kernel) = (KINDS.map(Target::new), Resident::start(Size::OneBlock));
    targets.iter().for_each(|target| (1..3).for_each(|seed| target.exchange(&party, seed)));
    assert!(calls(c"gdr_copy_from_mapping") > 0);
    kernel.stop();
}

fn a_copy_that_another_gpu_issued_is_followed(rank: &Rank) {
    let party = Party::join(rank, STAGED_MM);
    // The kernel keeps that GPU's context from getting its flag.
    use_gpu(1);
    let kernel = Resident::start(Size::OneBlock);
    use_gpu(0);
    party.pass((0, 1), Kind::Plain, 0, &[LENGTH]);
    let target = Target::new(Kind::Plain);
    if party.is_first() {
        use_gpu(1);
        target.start_filling(1);
        use_gpu(0);
        finish(party.peer().send(1, target.buffer.whole()));
    } else {
        finish(party.peer().receive(1, target.buffer.whole()));
        assert!(target.buffer.read() == pattern(1, LENGTH));
    }
    use_gpu(1);
    kernel.stop();
}

/// Nothing tells a kernel that waits for the message from one that a plain copy waits for.
fn a_default_stream_that_never_drains_delays_only_once(rank: &Rank) {
    let party = Party::join(rank, STAGED_MM);
    use_gpu(0);
    let (peer, buffers) = (party.peer(), KINDS.map(|kind| Buffer::holding(kind, &[1; LENGTH])));
    let gate = Gate::on(ptr::null_mut());
    for whole in buffers.iter().map(Buffer::whole) {
        finish(if party.is_first() { peer.send(1, whole) } else { peer.receive(1, whole) });
    }
    gate.open();
    assert_eq!(log::count("the default stream"), 1);
}
