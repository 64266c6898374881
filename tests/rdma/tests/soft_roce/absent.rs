//! A machine with no RDMA.

use laneway_testing::pair::worker;
use laneway_testing::sandbox::alone;

use crate::log::take_warnings;

#[test]
fn without_rdma_in_the_kernel_there_is_no_device_no_warning_and_no_library() {
    alone(|| {
        // SAFETY: this test is alone in its process.
        unsafe { std::env::set_var("SYSFS_PATH", "/dev/null") };
        take_warnings();
        let worker = worker(&[]);
        let plugin = worker.context().plugins().iter().find(|plugin| plugin.name == "rc_verbs").unwrap();
        assert_eq!((plugin.problem.as_deref(), plugin.devices.len()), (Some("it has no device here"), 0));
        assert_eq!(take_warnings(), [""; 0]);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs"));
    });
}
