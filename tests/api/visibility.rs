//! When remote accesses are seen: flushes, fences and notifications, across lanes.

use laneway::{Access, AtomicOp};
use laneway_testing::finish;

use crate::rig::*;

#[test]
fn fenced_accesses_take_effect_in_order_whatever_their_routes() {
    const SIZE: usize = 300_000;
    for pair in pairs(EVERY_WAY) {
        let mut random = fastrand::Rng::with_seed(1);
        let (out, regions) = (pair.out(), BACKINGS.map(|backing| pair.region(backing, SIZE, Access::ALL)));
        let (mut models, mut gets, mut fetches) = ([vec![0; SIZE], vec![0; SIZE]], Vec::new(), Vec::new());
        for turn in 0..=255 {
            let (which, length) = (usize::from(random.u8(..4) > 0), SIZE >> random.u32(..16));
            let (remote, model) = (&regions[which].1, &mut models[which]);
            match random.u8(..4) {
                0 => gets.push((out.get(remote, 0, vec![0; length]), model[..length].to_vec())),
                1 => {
                    let old = u32::from_ne_bytes(*model.first_chunk().unwrap());
                    fetches.push((out.fetch_atomic(remote, 0, AtomicOp::Xor(u32::MAX)), old));
                    model[..4].copy_from_slice(&(!old).to_ne_bytes());
                }
                _ => {
                    out.put(remote, 0, vec![turn; length]).detach();
                    model[..length].fill(turn);
                }
            }
            out.fence().unwrap();
            (0..random.usize(..3)).for_each(|_| _ = pair.workers()[random.usize(..2)].progress());
        }
        end!(pair, out.flush()).unwrap();
        regions.iter().zip(&models).for_each(|((region, _), model)| assert_same(&contents(region), model));
        gets.into_iter().for_each(|(get, expected)| assert_same(&bytes(end!(pair, get)), &expected));
        fetches.into_iter().for_each(|(fetch, old)| assert_eq!(end!(pair, fetch).unwrap().value, old.into()));
    }
}

#[test]
fn a_mapped_flag_behind_a_fence_shows_only_after_the_data() {
    for pair in pairs([MM, MM_TWO_COPIES, MM_AND_TCP]) {
        for length in [8, LARGE] {
            let (data, remote_data) = pair.region(Backing::Registered, length, Access::ALL);
            let (flag, remote_flag) = pair.region(Backing::Allocated, 1, Access::ALL);
            pair.out().put(&remote_data, 0, vec![1; length]).detach();
            pair.out().fence().unwrap();
            pair.out().put(&remote_flag, 0, &[1]).detach();
            pair.until(|| contents(&flag) == [1]);
            assert_same(&contents(&data), &vec![1; length]);
        }
    }
}

#[test]
fn each_notification_follows_its_own_data() {
    let lengths = [LARGE, 8, 70_000, 0, 2000, LARGE];
    for pair in pairs(EVERY_WAY) {
        let regions = lengths.map(|length| pair.region(Backing::Registered, length, Access::WRITE));
        for (tag, (region, remote)) in (0..).zip(&regions) {
            pair.out().put_notify(remote, 0, vec![1; region.length()], tag).detach();
        }
        for _ in lengths {
            let (region, _) = &regions[pair.find(|| pair.receiver().claim(laneway::Selector::ANY)).tag() as usize];
            assert_same(&contents(region), &vec![1; region.length()]);
        }
    }
}

#[test]
fn a_workers_flush_covers_every_endpoint_even_while_connecting() {
    let origin = laneway_testing::pair::worker(&[]);
    let targets = [MM, TCP, MM_TWO_COPIES].map(laneway_testing::pair::worker);
    let regions = targets.each_ref().map(|target| {
        let region = target.context().register(vec![0; 2 * LARGE], Access::ALL).unwrap();
        let (remote, out) =
            (origin.context().open_remote(&region.key()).unwrap(), origin.connect(&target.address()).unwrap());
        out.put(&remote, 8, vec![1; 2 * LARGE - 8]).detach();
        out.put(&remote, 0, vec![1; 8]).detach();
        region
    });
    finish!([&origin, &targets[0], &targets[1], &targets[2]], origin.flush()).unwrap();
    regions.iter().for_each(|region| assert_same(&contents(region), &vec![1; 2 * LARGE]));
}

#[test]
fn a_flush_covers_gets_and_a_close_covers_puts() {
    for pair in pairs(BETWEEN_TWO) {
        let (region, remote) = pair.region(Backing::Registered, LARGE, Access::ALL);
        let get = pair.out().get(&remote, 0, vec![1; LARGE]);
        end!(pair, pair.out().flush()).unwrap();
        assert!(get.is_done());
        pair.out().put(&remote, 0, vec![1; LARGE - 1]).detach();
        pair.out().put(&remote, LARGE as u64 - 1, &[1]).detach();
        end!(pair, pair.out().close()).unwrap();
        assert_same(&contents(&region), &vec![1; LARGE]);
    }
}
