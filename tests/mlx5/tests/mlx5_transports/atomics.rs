//! Atomics of 4 bytes, which the plugins make of the adapter's of 8. The target never polls for one.

use laneway::{Access, AtomicOp, Error};
use laneway_testing::finish;
use mlx5_stand_in::{Control, INFINIBAND};

use crate::rig::{Backing, contents, error};
use crate::setup::*;

#[test]
#[ignore = "needs libmlx5"]
fn each_operation_changes_only_its_half_of_a_word() {
    let _control = Control::take();
    for transport in [VERBS, RC, DC] {
        let pair = pair_on(INFINIBAND, transport, &[]);
        pair.assert_works();
        for offset in [0, 4] {
            let (region, remote) = pair.region(Backing::Registered, 8, Access::ADAPTER_ATOMIC);
            let (mut expected, mut old) = ([0xa5; 8], 0xa5a5_a5a5_u32);
            region.write(0, &expected).unwrap();
            for (operation, new) in [
                (AtomicOp::Swap(u32::MAX), u32::MAX),
                (AtomicOp::Add(7), 6),
                (AtomicOp::Or(0x8000_0001), 0x8000_0007),
                (AtomicOp::And(0x8000_0005), 0x8000_0005),
                (AtomicOp::Xor(0x8000_0005), 0),
                (AtomicOp::CompareSwap { expected: 1, new: 2 }, 0),
                (AtomicOp::CompareSwap { expected: 0, new: 3 }, 3),
                (AtomicOp::Add(0), 3),
            ] {
                let found = finish!([&pair.sender], pair.out().fetch_atomic(&remote, offset, operation)).unwrap().value;
                expected[offset as usize..][..4].copy_from_slice(&new.to_ne_bytes());
                assert_eq!((found, contents(&region)), (old.into(), expected.to_vec()), "{operation:?} at {offset}");
                old = new;
            }
        }
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn rivals_on_each_half_and_on_the_whole_word_lose_no_update() {
    const ROUNDS: u32 = 200;
    let _control = Control::take();
    for transport in [VERBS, RC, DC] {
        let (owner, rivals) = (worker_on(NEAR, transport, &[]), crowd(4, transport));
        let region = owner.context().register(vec![0; 8], Access::ADAPTER_ATOMIC).unwrap();
        let remote = rivals[0].context().open_remote(&region.key()).unwrap();
        let endpoints: Vec<_> = rivals.iter().map(|rival| meet(rival, &owner)).collect();
        let (mut halves, mut wholes) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            for (endpoint, offset) in endpoints.iter().zip([0, 0, 4]) {
                halves.push((offset, endpoint.fetch_atomic(&remote, offset, AtomicOp::Add(1_u32))));
            }
            wholes.push(endpoints[3].fetch_atomic(&remote, 0, AtomicOp::Add(1_u64 << 32 | 1)));
        }
        let (rivals, mut found): (Vec<_>, Vec<_>) = (rivals.iter().collect(), Vec::new());
        for (offset, request) in halves {
            found.push((offset, u32::try_from(finish!(rivals, request).unwrap().value).unwrap()));
        }
        for request in wholes {
            let bytes = finish!(rivals, request).unwrap().value.to_ne_bytes();
            found.extend([0, 4].into_iter().zip(bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes)));
        }
        found.sort();
        let each_once = (0..3 * ROUNDS).map(|count| (0, count)).chain((0..2 * ROUNDS).map(|count| (4, count)));
        assert_eq!(found, each_once.collect::<Vec<_>>());
        assert_eq!(contents(&region), [3 * ROUNDS, 2 * ROUNDS].map(u32::to_ne_bytes).concat());
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_half_at_the_edge_of_a_region_works_and_what_lies_outside_stays() {
    let _control = Control::take();
    for transport in [VERBS, RC, DC] {
        let pair = pair_on(INFINIBAND, transport, &[]);
        pair.assert_works();
        let mut words = [u64::from_ne_bytes([7; 8]); 2];
        let (start, context) = (words.as_mut_ptr().cast::<u8>().wrapping_add(4), pair.receiver().context());
        // SAFETY: the words outlive the region, and are read only once every atomic has ended.
        let region = unsafe { context.register_raw(start, 8, Access::ADAPTER_ATOMIC) }.unwrap();
        let remote = pair.sender.context().open_remote(&region.key()).unwrap();
        let fill = |offset| finish!([&pair.sender], pair.out().fetch_atomic(&remote, offset, AtomicOp::Swap(u32::MAX)));
        assert!(matches!(error(fill(8)), Error::Denied(_)));
        assert_eq!([0, 4].map(|offset| fill(offset).unwrap().value), [0x0707_0707; 2]);
        drop(region);
        assert_eq!(words.map(u64::to_ne_bytes).concat(), [[7; 4], [0xff; 4], [0xff; 4], [7; 4]].concat());
    }
}
