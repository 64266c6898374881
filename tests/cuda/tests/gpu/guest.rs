//! What the plugins leave alone.

use std::{fs, ptr, thread};

use cudarc::driver::sys::{self, CUresult};
use laneway::{After, Context};
use laneway_testing::pair::{DEADLINE, pattern, settings, step_until, worker};

use laneway_cuda_rig::cuda::{Buffer, Kind, calls, current_context, fail, is_active, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::party::{Party, STAGED_MM, WITH_IPC, by_ipc, finish, finish_all};
use laneway_cuda_rig::resident::{Resident, Size};
use laneway_cuda_rig::vendor::{kind, named};

on_all!(2:
    host_memory_initialises_nothing,
    a_thread_keeps_the_context_that_it_has,
    messages_pass_while_a_graph_is_captured,
    a_stream_that_is_being_captured_is_not_waited_for,
);
on_stand_ins!(2: no_other_gpu_gets_a_context);
on_stand_in!(2: host_memory_opens_no_gdrcopy);
on_stand_in!(1: the_thread_that_waits_for_an_idle_context_takes_no_signal);

fn problems(context: &Context, kind: &str) -> Vec<Option<String>> {
    context.plugins().iter().filter(|it| it.name.starts_with(kind)).map(|it| it.problem.clone()).collect()
}

#[test]
fn a_host_with_no_driver_has_no_device() {
    // SAFETY: the library is only loaded.
    let has_driver = unsafe { sys::is_culib_present() };
    let problem = (!has_driver).then(|| "it has no device here: libcuda.so.1 cannot be loaded".into());
    assert_eq!(problems(&laneway::open_with(settings(&[])).unwrap(), "cuda"), [problem.clone(), problem]);
}

fn host_memory_initialises_nothing(rank: &Rank) {
    let party = Party::join(rank, WITH_IPC);
    assert_eq!(problems(party.worker.context(), kind()), [None, None]);
    party.pass((0, 1), Kind::Host, 1, &[8, 4 << 20]);
    party.pass((1, 0), Kind::Host, 2, &[8, 4 << 20]);
    drop(party);
    // SAFETY: there is room for the device.
    assert_eq!(unsafe { sys::cuDeviceGet(&mut 0, 0) }, CUresult::CUDA_ERROR_NOT_INITIALIZED);
}

fn host_memory_opens_no_gdrcopy(rank: &Rank) {
    rank.install_gdrcopy();
    let party = Party::join(rank, "all");
    assert!(party.worker.context().plugins().iter().any(|it| it.name == "gdr_copy" && it.problem.is_none()));
    party.pass((0, 1), Kind::Host, 1, &[8, 4 << 20]);
    assert_eq!([c"gdr_open", c"cuInit"].map(calls), [0; 2]);
}

fn a_thread_keeps_the_context_that_it_has(rank: &Rank) {
    use_gpu(0);
    let own = current_context();
    for transports in [STAGED_MM, WITH_IPC] {
        let (worker, bytes) = (worker(&[("transports", &named(transports))]), pattern(1, 40_000));
        let addresses = rank.meet(&worker.address().to_bytes());
        let peer = worker.connect(&laneway::Address::from_bytes(&addresses[1 - rank.index]).unwrap()).unwrap().id();
        let is_sender = rank.index == 0;
        let buffer = Buffer::holding(Kind::Plain, &if is_sender { bytes.clone() } else { vec![0; bytes.len()] });
        let parts = [0, 1, 2, 3].map(|at| buffer.part(at * 10_000..(at + 1) * 10_000));
        let fresh = thread::spawn(move || {
            let peer = worker.endpoint(peer);
            finish_all(
                parts.into_iter().map(|part| if is_sender { peer.send(1, part) } else { peer.receive(1, part) }),
            );
            assert_eq!(by_ipc(peer) > 0, transports == WITH_IPC);
            [peer.send(2, ()), peer.receive(2, ())].into_iter().for_each(finish);
            drop(worker);
            assert!(current_context().is_null());
        });
        fresh.join().unwrap();
        assert!(buffer.read() == bytes);
        Party::join(rank, transports).pass((0, 1), Kind::Plain, 1, &[8, 8]);
        assert_eq!(current_context(), own);
    }
}

fn the_thread_that_waits_for_an_idle_context_takes_no_signal(_: &Rank) {
    use_gpu(0);
    fail(c"cuCtxRecordEvent", CUresult::CUDA_ERROR_NOT_SUPPORTED, u64::MAX);
    let (kernel, worker) = (Resident::start(Size::OneBlock), worker(&[]));
    let status = || {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut all = threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
        all.find(|status| status.starts_with("Name:\tlaneway-gpu\n"))
    };
    step_until(&[&worker], || status().is_some());
    let status = status().unwrap();
    kernel.stop();
    let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
    let blocked = u64::from_str_radix(blocked, 16).unwrap();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGALRM] {
        assert_eq!(blocked >> (signal - 1) & 1, 1, "it takes signal {signal}");
    }
}

/// Runs `body` while a stream is being captured, in the strictest mode. The capture must come through unspoilt.
fn capturing(body: impl FnOnce(u64)) {
    let (mut stream, strictest) = (ptr::null_mut(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
    cu!(cuStreamCreateWithPriority(&mut stream, 1, 0));
    cu!(cuStreamBeginCapture_v2(stream, strictest));
    body(stream as u64);
    let mut mode = strictest;
    cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
    assert_eq!(mode, strictest);
    cu!(cuStreamEndCapture(stream, &mut ptr::null_mut()));
}

fn messages_pass_while_a_graph_is_captured(rank: &Rank) {
    const LENGTH: usize = 3 << 20;
    use_gpu(0);
    for transports in [STAGED_MM, WITH_IPC] {
        let party = Party::join(rank, transports);
        let (peer, buffer) = (party.peer(), Buffer::holding(Kind::Plain, &pattern(rank.index as u64, LENGTH)));
        let parts = [0..8, 8..5000, 5000..LENGTH].map(|range| buffer.part(range));
        let post = |part| if party.is_first() { peer.send(1, part) } else { peer.receive(1, part) };
        capturing(|_| finish_all(parts.into_iter().map(post)));
        assert!(buffer.read() == pattern(0, LENGTH));
        assert_eq!(by_ipc(peer), if transports == WITH_IPC { LENGTH } else { 0 });
    }
}

fn a_stream_that_is_being_captured_is_not_waited_for(rank: &Rank) {
    use_gpu(0);
    let (party, buffer) = (Party::join(rank, WITH_IPC), Buffer::new(Kind::Plain, 8));
    capturing(|stream| {
        // SAFETY: the stream is never destroyed.
        let request = party.peer().send(1, unsafe { After::stream(kind(), stream, buffer.whole()) });
        let error = request.timeout(DEADLINE).wait().map(drop).unwrap_err().error;
        assert!(error.to_string().contains("being captured"), "{error}");
    });
}

fn no_other_gpu_gets_a_context(rank: &Rank) {
    let own = 2 + rank.index as i32;
    use_gpu(own);
    for transports in [STAGED_MM, WITH_IPC] {
        Party::join(rank, transports).pass((0, 1), Kind::Plain, 1, &[8, 8, 3 << 20]);
    }
    (0..8).for_each(|gpu| assert_eq!(is_active(gpu), gpu == own));
}
