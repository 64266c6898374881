//! What a program does round the library, and what the library leaves alone.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use laneway::{Access, Error};
use laneway_testing::pair::worker;
use laneway_testing::sandbox::alone;

use crate::rig::*;

/// Signal handling, threads, affinity, the file mask and every limit.
fn state_of_the_process() -> Vec<String> {
    let [status, limits] =
        ["status", "limits"].map(|file| std::fs::read_to_string(format!("/proc/thread-self/{file}")).unwrap());
    let fields = ["SigBlk", "SigIgn", "SigCgt", "Threads", "Cpus_allowed", "Umask", "NoNewPrivs"];
    let status = status.lines().filter(|line| fields.iter().any(|field| line.starts_with(field)));
    status.chain(limits.lines()).map(String::from).collect()
}

#[test]
fn the_process_is_left_as_it_was() {
    alone(|| {
        // A Rust program ignores this signal, and one in C does not.
        // SAFETY: this only changes how the test's own process takes a signal.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let before = state_of_the_process();
        for way in [&[], TCP] {
            let ours = worker(way);
            let _region = ours.context().allocate(MIB, Access::ALL).unwrap();
            let (peer, endpoint) = connected_peer(&ours, way, |worker, _, _| echo(worker));
            try_out(&ours, endpoint);
            peer.join();
            (0..100).for_each(|_| endpoint.send(1, "to nobody").detach());
            assert_eq!(state_of_the_process(), before);
        }
    });
}

#[test]
fn a_storm_of_signals_interrupts_no_operation() {
    static SIGNALS: AtomicU64 = AtomicU64::new(0);
    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    /// Every call that can be interrupted then is, since the handler does not ask for a restart.
    fn storm() {
        let every = libc::timespec { tv_sec: 0, tv_nsec: 100_000 };
        // SAFETY: zeros are valid in each structure, and the handler only counts.
        unsafe {
            let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
            let (mut event, mut timer): (libc::sigevent, _) = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGUSR1);
            event.sigev_notify_thread_id = libc::gettid();
            assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
            let times = libc::itimerspec { it_interval: every, it_value: every };
            assert_eq!(libc::timer_settime(timer, 0, &times, std::ptr::null_mut()), 0);
        }
    }
    alone(|| {
        storm();
        for way in [MM, MM_BY_FRAMES, TCP].repeat(3) {
            let ours = worker(way);
            let (peer, endpoint) = connected_peer(&ours, way, |worker, _, _| {
                storm();
                echo(worker);
            });
            try_out(&ours, endpoint);
            ours.close().unwrap();
            peer.join();
        }
        assert!(SIGNALS.load(Relaxed) > 100);
    });
}

#[test]
fn a_worker_outlives_every_thread_that_has_used_it() {
    alone(|| {
        for way in [MM, TCP] {
            let (peer, address) = spawn(way, |worker, _| (0..3).for_each(|_| echo(worker)));
            let mut ours = std::thread::spawn(move || worker(way)).join().unwrap();
            for address in [&address; 3].map(Clone::clone) {
                let use_it = move || {
                    try_out(&ours, ours.connect(&address).unwrap());
                    ours
                };
                ours = std::thread::spawn(use_it).join().unwrap();
            }
            peer.join();
        }
    });
}

#[test]
fn a_program_that_is_started_inherits_no_descriptor_and_disturbs_no_link() {
    let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
    alone(|| {
        let before = inherited();
        for way in [MM, TCP] {
            let ours = worker(way);
            let _held = (ours.listen("127.0.0.1:0").unwrap(), ours.context().allocate(MIB, Access::ALL).unwrap());
            let (peer, endpoint) = connected_peer(&ours, way, |worker, _, _| (0..2).for_each(|_| echo(worker)));
            try_out(&ours, endpoint);
            assert_eq!(inherited(), before);
            try_out(&ours, endpoint);
            peer.join();
        }
    });
}

#[test]
fn however_a_peer_ends_it_is_noticed_and_what_it_had_sent_arrives() {
    let endings: [(&str, fn()); 5] = [
        ("exit", || std::process::exit(0)),
        ("abort", || std::process::abort()),
        // SAFETY: this only ends the child.
        ("a signal", || _ = unsafe { libc::raise(libc::SIGTERM) }),
        // SAFETY: as above.
        ("its last thread's exit", || _ = unsafe { libc::syscall(libc::SYS_exit, 0) }),
        ("exec", || _ = Command::new("sleep").arg("60").exec()),
    ];
    alone(|| {
        for (way, (how, ending)) in [MM, TCP].into_iter().flat_map(|way| endings.map(|ending| (way, ending))) {
            let ours = worker(way);
            let (mut peer, endpoint) = connected_peer(&ours, way, |_, endpoint, line| {
                line.hear();
                send_pattern(endpoint, 1, 100);
                endpoint.send(2, vec![0; 8 * MIB]).detach();
                with_limit(libc::RLIMIT_CORE, 0, ending);
            });

            let [first, never] = [1, 3].map(|tag| endpoint.receive(tag, vec![0; 100]));
            peer.line.say(b"end");
            assert!(matches!(end(never).unwrap_err().error, Error::PeerLost(_)), "after {how}");
            assert_eq!(end(first).unwrap().length, 100, "after {how}");
            assert!(end(ours.receive(2, vec![0; 8 * MIB])).is_err_and(|failed| failed.error != Error::TimedOut));
        }
    });
}
