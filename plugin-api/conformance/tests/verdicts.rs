//! The suite notices plugins that are broken on purpose, and never passes a case that it did not try.

use std::sync::LazyLock;
use std::time::Duration;

use laneway_conformance::{CASES, Subject, Verdict};
use laneway_plugin_api::abi::{self, Array, Bytes, Handle, Host, RawDevice, RawValue, Status, Table};
use laneway_plugin_api::{Capability, Head, LinkId, Operation};

fn sound() -> Table {
    // SAFETY: an entry returns a static table.
    unsafe { *laneway_self::entry() }
}

/// The verdict of one case on the sound plugin with some of its functions replaced.
macro_rules! verdict {
    ($case:literal $(, $field:ident: $function:expr)*) => {{
        extern "C" fn entry() -> *const Table {
            static TABLE: LazyLock<Table> = LazyLock::new(|| Table { $($field: Some($function),)* ..sound() });
            &*TABLE
        }
        // SAFETY: the replacements break the contract, but touch no memory that the sound functions would not.
        let subject = unsafe { Subject::link(entry, "self") }.unwrap().with_patience(Duration::from_millis(200));
        CASES.iter().find(|(name, _)| *name == $case).unwrap().1(&subject)
    }};
}

#[track_caller]
fn assert_failed(verdict: Verdict, words: &str) {
    assert!(matches!(&verdict, Verdict::Failed(why) if why.contains(words)), "{verdict:?}");
}

#[test]
fn a_lost_frame_is_noticed() {
    unsafe extern "C" fn send(port: Handle, link: LinkId, head: Head, data: Bytes, may_hold: u32) -> Status {
        // SAFETY: the arguments are the host's own.
        if data.length == 99 { abi::DONE } else { unsafe { sound().send.unwrap()(port, link, head, data, may_hold) } }
    }
    assert_failed(verdict!("frames_of_every_size_arrive_in_order", send: send), "was due");
}

#[test]
fn a_pending_frame_that_is_never_counted_is_noticed() {
    unsafe extern "C" fn send(port: Handle, link: LinkId, head: Head, data: Bytes, may_hold: u32) -> Status {
        // SAFETY: the arguments are the host's own.
        unsafe { sound().send.unwrap()(port, link, head, data, may_hold) }.max(abi::PENDING)
    }
    assert_failed(verdict!("held_frames_leave_and_are_counted", send: send), "reported sent");
}

#[test]
fn a_link_that_never_goes_down_is_noticed() {
    extern "C" fn close(_: Handle, _: LinkId, _: u32) {}
    assert_failed(verdict!("link_numbers_are_used_again", close: close), "reported down");
}

#[test]
fn a_lost_wake_up_is_noticed() {
    extern "C" fn arm(_: Handle, _: *mut u64) -> Status {
        abi::DONE
    }
    assert_failed(verdict!("links_and_frames_wake_a_sleeper", arm: arm), "in vain");
}

#[test]
fn an_operation_that_is_not_claimed_does_not_pass() {
    assert!(matches!(verdict!("atomics_return_the_old_value"), Verdict::NotApplicable(why) if why.contains("atomic")));
}

static CLAIMS: [Capability; 3] = [
    Capability::new(Operation::REACH, 1.0, 0.0, 1.0),
    Capability::new(Operation(99), 1.0, 1.0, 1.0),
    Capability { alignment: 0, ..Capability::new(Operation::OFFER, 1.0, 1.0, 1.0) },
];

/// Finds the sound plugin's device, which then has only one of those claims.
unsafe extern "C" fn claiming<const AT: usize>(
    host: *const Host,
    values: Array<RawValue>,
    devices: *mut RawDevice,
    stride: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: the arguments are the host's own, and the sound function describes one device.
    unsafe {
        let status = sound().discover.unwrap()(host, values, devices, stride, count);
        (*devices).capabilities = Array::new(&CLAIMS[AT..=AT]);
        status
    }
}

#[test]
fn only_an_unknown_operation_is_said_to_be_unused() {
    assert_eq!(verdict!("every_claim_has_a_case", discover: claiming::<0>), Verdict::Passed);
    assert!(matches!(verdict!("every_claim_has_a_case", discover: claiming::<1>), Verdict::Untried(_)));
}

#[test]
fn a_senseless_claim_fails_one_case_and_crashes_no_other() {
    assert_failed(verdict!("claims_make_sense", discover: claiming::<2>), "make no sense");
    assert!(matches!(verdict!("offers_are_fetched", discover: claiming::<2>), Verdict::NotApplicable(_)));
}
