//! The made-up machines, and what the stand-in counts.

use std::time::{Duration, Instant};

use laneway::Access;
use laneway_testing::pair::{pattern, step_until};
use mlx5_stand_in::{Control, GPUS, MANAGEMENT, RAILS, Usage};

use crate::rig::{Backing, end};
use crate::setup::*;

#[test]
#[ignore = "needs libmlx5"]
fn the_dgx_has_a_gpu_beside_each_adapter_and_counts_what_each_carries() {
    const LENGTH: usize = 1 << 20;
    on_machine("dgx", || {
        let sysfs = std::path::PathBuf::from(std::env::var_os("SYSFS_PATH").unwrap());
        for (rail, gpu) in RAILS.into_iter().zip(GPUS) {
            let switch = |path: String| sysfs.join(path).canonicalize().unwrap().ancestors().nth(2).unwrap().to_owned();
            assert_eq!(
                switch(format!("class/infiniband/{}/device", rail.name())),
                switch(format!("bus/pci/devices/{gpu}"))
            );
        }
        let control = Control::take();
        let pair = pair_on([RAILS[7], MANAGEMENT], RC, &[]);
        let (_region, remote) = pair.region(Backing::Registered, LENGTH, Access::ALL);
        assert!(control.registrations(MANAGEMENT).iter().any(|it| it.remote_write && it.range.len() >= LENGTH));
        end!(pair, pair.out().put(&remote, 0, pattern(1, LENGTH))).unwrap();
        end!(pair, pair.out().flush()).unwrap();
        let [ours, theirs, idle] = [RAILS[7], MANAGEMENT, RAILS[0]].map(|device| control.usage(device));
        assert_eq!((ours.bytes / LENGTH, ours.loaded_queue_pairs, theirs.served_bytes / LENGTH), (1, 1, 1));
        assert_eq!((theirs.bytes / LENGTH, theirs.loaded_queue_pairs, idle), (0, 0, Usage::default()));
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn an_isolated_rail_reaches_only_itself_and_takes_seconds_to_find_that_out() {
    on_machine("dgx-rails", || {
        let _control = Control::take();
        pair_on([RAILS[4]; 2], RC, &[]).assert_works();
        let [ours, theirs] = [RAILS[0], RAILS[4]].map(|rail| worker_on(rail, RC, &[]));
        let (endpoint, start) = (ours.connect(&theirs.address()).unwrap(), Instant::now());
        endpoint.send(1, ()).detach();
        let receive = theirs.receive(1, ());
        step_until(&[&ours, &theirs], || start.elapsed() > Duration::from_secs(3) || receive.is_done());
        assert!(!receive.is_done() && endpoint.error().is_none());
    });
}
