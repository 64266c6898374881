//! Rails that do not reach each other, and rails that fail.

use laneway::{Access, Error, Region, RemoteRegion};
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

/// Runs `test` with a region full of a pattern, once four rails have put that there unflushed and one of them is cut.
fn with_a_rail_cut(test: impl FnOnce(&Pair, &Region, &RemoteRegion)) {
    on_machine("dgx", || {
        let (control, pair) = (Control::take(), pair_in([0, 0]));
        let (region, remote) = pair.region(Backing::Registered, LONG, Access::ALL);
        let put = || drop(end!(pair, pair.out().put(&remote, 0, pattern(1, LONG))).unwrap());
        assert_eq!(carried(&control, &pair, put)[0], evenly(0..4));
        let lane = pair.out().explain(laneway::Class::HOST, laneway::Class::HOST).unwrap().control_lane;
        control.unplug(*RAILS.iter().find(|rail| !lane.contains(&rail.name())).unwrap(), true);
        test(&pair, &region, &remote);
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn a_get_outlives_its_rail_and_a_flush_reports_the_puts_that_were_on_it() {
    with_a_rail_cut(|pair, region, remote| {
        assert_same(&end!(pair, pair.out().get(remote, 0, vec![0; LONG])).unwrap().buffer, &pattern(1, LONG));
        assert!(matches!(end!(pair, pair.out().flush()).unwrap_err().error, Error::PeerLost(_)));
        end!(pair, pair.out().put(remote, 0, pattern(2, LONG))).unwrap();
        end!(pair, pair.out().flush()).unwrap();
        assert_same(&contents(region), &pattern(2, LONG));
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn nothing_passes_a_fence_behind_puts_that_have_lost_their_rail() {
    with_a_rail_cut(|pair, region, remote| {
        pair.out().fence().unwrap();
        let error = end!(pair, pair.out().put(remote, 0, vec![0; 8])).unwrap_err().error;
        assert!(error.to_string().contains("before a fence"), "{error}");
        assert_same(&contents(region), &pattern(1, LONG));
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn two_sides_that_send_at_once_both_give_a_dead_lane_up() {
    on_machine("dgx-rails", || {
        let (_control, pair) = (Control::take(), pair_in([0, 1]));
        let (there, back) = (on_gpus([1, 6]), on_gpus([6, 1]));
        let first = pair.back().receive(1, raw(there[1]));
        pair.out().send(1, raw(there[0])).detach();
        pair.back().send(1, raw(back[0])).detach();
        let start = std::time::Instant::now();
        laneway_testing::pair::step_until(&[&pair.sender, pair.receiver()], || start.elapsed().as_millis() > 50);
        end!(pair, pair.out().receive(1, raw(back[1]))).unwrap();
        end!(pair, first).unwrap();
        // Neither has waited for the adapters' retries, whose end would be the reason.
        let rejected = pair.out().explain(laneway::Class::HOST, laneway::Class::HOST).unwrap().rejected;
        assert!(rejected.iter().any(|it| it.reason.contains("do not seem to reach")), "{rejected:?}");
        [there[1], back[1]].into_iter().for_each(assert_arrived);
    });
}
