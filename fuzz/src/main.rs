//! One target under libFuzzer, as `fuzz/run` starts it. Limits count CPU time, so they hold on a busy machine.

#![no_main]

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use laneway_fuzz::Target;
use rustix::time::{ClockId, clock_gettime};

/// The seconds after which one input counts as hung.
const PATIENCE: libc::time_t = 5;

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; start this through fuzz/run"))
}

static TARGET: LazyLock<&Target> = LazyLock::new(|| Target::named(&variable("LANEWAY_TEST_FUZZ")));
static SECONDS: LazyLock<i64> = LazyLock::new(|| variable("LANEWAY_TEST_SECONDS").parse().expect("whole seconds"));
static RUNS: AtomicU64 = AtomicU64::new(0);

fn start() {
    extern "C" fn hung(_: libc::c_int) {
        std::process::abort();
    }

    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(format!("{}/seed-{number}", variable("LANEWAY_TEST_CORPUS")), seed).unwrap();
    }
    // SAFETY: the handler only aborts, at which libFuzzer saves the input.
    unsafe { libc::signal(libc::SIGPROF, hung as *const () as libc::sighandler_t) };
}

fn run(input: &[u8]) {
    let runs = RUNS.fetch_add(1, Ordering::Relaxed);
    if runs.is_multiple_of(64) && clock_gettime(ClockId::ProcessCPUTime).tv_sec >= *SECONDS {
        eprintln!("{}: {runs} runs in {} s of CPU time, and no failure", TARGET.name, *SECONDS);
        // SAFETY: it only ends the process, which libFuzzer would take for a failure if it saw it.
        unsafe { libc::_exit(0) };
    }
    let time = |tv_sec| libc::timeval { tv_sec, tv_usec: 0 };
    let timer = libc::itimerval { it_interval: time(0), it_value: time(PATIENCE) };
    // SAFETY: the timer is valid, and its old value is not asked for.
    unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_PROF, &timer, std::ptr::null_mut::<libc::itimerval>()) };
    TARGET.check(input);
}

libfuzzer_sys::fuzz_target!(init: start(), |input: &[u8]| run(input));
