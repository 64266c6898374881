//! The test suite that every Laneway plugin must pass.
//!
//! It drives one device through the ABI, with both ends of each link in this process, and holds it to each capability
//! that it claims. A transport listens only on the loopback address. `laneway conform` runs the same cases, each in a
//! process of its own, and also tries the claims on memory that another plugin provides.
//!
//! ```
//! laneway_conformance::suite!(laneway_self::entry, "self");
//! ```
//!
//! Run that test with `--nocapture` to see which cases passed and which did not apply.

mod cases;
mod report;
mod rig;
mod subject;

// For the macro and for `laneway conform`. None of them is promised.
#[doc(hidden)]
pub use cases::{CASES, Case};
#[doc(hidden)]
pub use report::{Report, Verdict};
#[doc(hidden)]
pub use subject::Subject;

/// Defines the test `conforms`, which runs every case on one device: `suite!(laneway_tcp::entry, "lo")`.
///
/// Settings may follow, as in `suite!(entry, "lo", "tcp.port_range" => "5000-5100")`.
#[macro_export]
macro_rules! suite {
    ($entry:expr, $device:expr $(, $name:expr => $value:expr)* $(,)?) => {
        #[test]
        fn conforms() {
            let entry = $entry;
            // SAFETY: the plugin is this test's own subject, and the tester vouches that it keeps the ABI.
            let subject = unsafe { $crate::Subject::link(entry, $device) }.expect("the plugin loads");
            let report = subject$(.with($name, $value))*.run();
            println!("{report}");
            assert!(report.conforms(), "the plugin does not conform");
        }
    };
}
