//! Rails that do not reach each other, and rails that fail.

use laneway::Access;
use laneway_testing::pair::pattern;
use mlx5_stand_in::{Control, RAILS};

use crate::rig::{Backing, Pair, assert_same, contents, end};
use crate::setup::*;
use crate::topology::*;

fn queue_pairs_made(control: &Control) -> usize {
    RAILS.iter().map(|&rail| control.usage(rail).queue_pairs_made).sum()
}

#[test]
#[ignore = "needs libmlx5"]
fn the_first_link_on_isolated_rails_is_a_live_one() {
    on_machine("dgx-rails", || {
        let control = Control::take();
        for sockets in [[0, 0], [0, 1], [1, 0]] {
            control.forget_usage();
            let _pair = pair_in(sockets);
            assert_eq!(queue_pairs_made(&control), 2, "between the sockets {sockets:?}");
        }
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn a_silent_lane_does_not_hold_the_next_one_up() {
    on_machine("dgx-rails", || {
        let control = Control::take();
        // The one lane that works is dearer than the four that do not, since its far end is the management port's.
        let [ours, theirs] =
            ["lo,mlx5_0,mlx5_1,mlx5_8", "lo,mlx5_2,mlx5_3,mlx5_8"].map(|it| worker_in(0, &[("devices", it)]));
        let pair = Pair::join(ours, Some(theirs));
        pair.assert_works();
        // Each of the others is tried once. To wait for their retries would pass the tests' deadline.
        assert!((8..=16).contains(&queue_pairs_made(&control)), "{}", queue_pairs_made(&control));
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn one_silent_link_shows_that_the_rails_are_apart() {
    on_machine("dgx-rails", || {
        let (control, pair) = (Control::take(), pair_in([0, 1]));
        control.forget_usage();
        let buffers = on_gpus([1, 6]);
        send(&pair, buffers);
        assert_arrived(buffers[1]);
        // One link is dead, and the rails of both GPUs have up to two each.
        assert!(queue_pairs_made(&control) <= 10, "{}", queue_pairs_made(&control));
        let [ours, theirs] = carried(&control, &pair, || send(&pair, buffers));
        assert_eq!((ours[1] + ours[6], &ours), (LONG >> 20, &theirs));
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn puts_and_gets_go_on_when_a_rail_fails() {
    on_machine("dgx", || {
        let (control, pair) = (Control::take(), pair_in([0, 0]));
        let (region, remote) = pair.region(Backing::Registered, LONG, Access::ALL);
        let get = || drop(end!(pair, pair.out().get(&remote, 0, vec![0; LONG])).unwrap());
        assert_eq!(carried(&control, &pair, get)[0], evenly(0..4));
        let lane = pair.out().explain(laneway::Class::HOST, laneway::Class::HOST).unwrap().control_lane;
        let rail = *RAILS.iter().find(|rail| !lane.contains(&rail.name())).unwrap();
        control.unplug(rail, true);
        end!(pair, pair.out().put(&remote, 0, pattern(1, LONG))).unwrap();
        assert_same(&end!(pair, pair.out().get(&remote, 0, vec![0; LONG])).unwrap().buffer, &pattern(1, LONG));
        assert_same(&contents(&region), &pattern(1, LONG));
    });
}
