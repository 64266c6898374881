//! What the cache keeps, and what a key is good for after its transfer.

use laneway::Raw;
use laneway_testing::pair::pattern;
use mlx5_stand_in::{Control, INFINIBAND};

use crate::pretend_gpu;
use crate::rig::{Pair, assert_same, end};
use crate::setup::*;

fn pair_with_gpus(changes: Changes) -> Pair {
    let [sender, receiver] = INFINIBAND.map(|device| {
        let usual = [("transports", "rc_verbs,pretend_gpu"), ("devices", &format!("lo,{}", device.name()))];
        pretend_gpu::worker(&[&usual, changes].concat())
    });
    Pair::join(sender, Some(receiver))
}

/// Sends `length` bytes from each of some offsets, and returns how many registrations the sender made.
fn registrations_for(
    (control, pair): (&Control, &Pair),
    (source, sink): (*mut u8, *mut u8),
    offsets: impl Iterator<Item = usize>,
    length: usize,
) -> usize {
    control.forget_usage();
    for offset in offsets {
        // SAFETY: both buffers last for the test.
        let [source, sink] = [source.wrapping_add(offset), sink].map(|start| unsafe { Raw::new(start, length) });
        let send = pair.out().send(1, source);
        end!(pair, pair.back().receive(1, sink)).unwrap();
        end!(pair, send).unwrap();
    }
    control.usage(NEAR).registrations
}

#[test]
#[ignore = "needs libmlx5"]
fn a_second_pass_over_much_host_memory_registers_nothing() {
    const ALL: usize = 3 << 29;
    // Only root's cache is not bounded by `ulimit -l`.
    laneway_testing::sandbox::as_root_of_a_namespace(|| {
        let _host = laneway_testing::sandbox::Host::make();
        let (control, pair) = (Control::take(), pair_with_gpus(&[("route", "get")]));
        pair.assert_works();
        let (mut source, mut sink) = (vec![0_u8; ALL], vec![0_u8; 96 << 20]);
        let buffers = (source.as_mut_ptr(), sink.as_mut_ptr());
        for length in [1 << 20, sink.len()] {
            let pass = || registrations_for((&control, &pair), buffers, (0..ALL).step_by(length), length);
            assert_eq!([pass(), pass()], [ALL / length, 0]);
        }
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn a_device_allocation_of_any_size_is_registered_once() {
    const ALL: usize = 60 << 30;
    let (control, pair) = (Control::take(), pair_with_gpus(&[]));
    pair.assert_works();
    let buffers = (pretend_gpu::allocate_in(0, &[], ALL), pretend_gpu::allocate(&vec![0; 3 << 20]));
    let pass = || registrations_for((&control, &pair), buffers, (0..ALL).step_by(ALL / 8), 3 << 20);
    assert_eq!([pass(), pass()], [1, 0]);
}

#[test]
#[ignore = "needs libmlx5"]
fn the_planner_counts_the_misses_of_what_is_too_long_to_keep() {
    let (_control, pair) = (Control::take(), pair_with_gpus(&[("registration_cache", "2MiB")]));
    pair.assert_works();
    let rows = pair.out().explain(laneway::Class::HOST, laneway::Class::HOST).unwrap().thresholds;
    let at = |size| rows.iter().find(|row| (row.first..=row.last).contains(&size)).unwrap().bandwidth_gbs;
    assert!(at(2 << 20) > 11.0 && at((2 << 20) + 1) < 8.5, "{rows:#?}");
}

#[test]
#[ignore = "needs libmlx5"]
fn no_key_outlasts_its_transfer_that_could_write_or_reach_later_memory() {
    const LENGTH: usize = 3 << 20;
    let control = Control::take();
    control.offer_paging();
    for (route, paging) in [("put", "off"), ("put", "on"), ("get", "on")] {
        let pair = pair_with_gpus(&[("route", route), ("rc_verbs.on_demand_paging", paging)]);
        let (mut source, mut sink) = (pattern(1, LENGTH), vec![0; LENGTH]);
        let buffers = (source.as_mut_ptr(), sink.as_mut_ptr());
        assert!(registrations_for((&control, &pair), buffers, 0..1, LENGTH) > 0);
        assert_same(&sink, &source);
        let (shown, device) = if route == "put" { (buffers.1, FAR) } else { (buffers.0, NEAR) };
        let open = control.registrations(device).into_iter().filter(|it| it.remote_read || it.remote_write);
        assert_eq!(open.filter(|it| it.range.contains(&(shown.addr() + 5000))).count(), 0, "{route}, paging {paging}");
    }
}
