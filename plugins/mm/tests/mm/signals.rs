//! A program that takes signals all the time, as one under a profiler does.

use std::ptr::null_mut;

use laneway_plugin_api::Class;
use laneway_sandbox::{Child, alone};

use crate::rig::domain;

/// Some kernels let only a fatal signal interrupt this. Linux 6.1 is one of those that let any.
#[test]
fn an_allocation_that_takes_longer_than_a_timers_period_succeeds() {
    const LENGTH: usize = 32 << 20;
    extern "C" fn ignore(_: libc::c_int) {}
    alone(|| {
        // Its one thread gets every signal.
        let child = Child::fork(|_| {
            let period = libc::timeval { tv_sec: 0, tv_usec: 1000 };
            let timer = libc::itimerval { it_interval: period, it_value: period };
            // SAFETY: the handler does nothing, and the timer is a whole structure.
            unsafe {
                libc::signal(libc::SIGALRM, ignore as extern "C" fn(_) as libc::sighandler_t);
                assert_eq!(libc::setitimer(libc::ITIMER_REAL, &timer, null_mut()), 0);
            }
            let domain = domain();
            let (memory, page) = (domain.allocate(&Class::HOST, LENGTH).unwrap(), rustix::param::page_size());
            // SAFETY: the bytes are within the allocation.
            assert!((0..LENGTH).step_by(page).all(|at| unsafe { memory.address.add(at).read_volatile() } == 0));
        });
        child.join();
    });
}
