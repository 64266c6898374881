//! The suite that every plugin must pass.

use laneway_conformance::Subject;
use laneway_testing::pair::DEADLINE;

use crate::guest::Guest;

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn rc_verbs_conforms() {
    let _guest = Guest::enter();
    // SAFETY: the plugin is built with this very ABI.
    let subject = unsafe { Subject::link(laneway_rc_verbs::entry, "rxe0:1") }.unwrap();
    let report = subject.with_patience(DEADLINE).run();
    println!("{report}");
    assert!(report.conforms());
}
