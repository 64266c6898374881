//! Regions: rights, bounds, keys and atomics.

use std::thread;

use laneway::{Access, AtomicOp, Error, List, Raw, Word};
use laneway_testing::finish;
use laneway_testing::pair::{DEADLINE, pattern, worker};

use crate::rig::*;

#[test]
fn each_access_needs_its_right() {
    for pair in pairs(TRANSPORTS) {
        for backing in BACKINGS {
            for (granted, access) in [Access::READ, Access::WRITE, Access::ATOMIC].into_iter().enumerate() {
                let (region, remote) = pair.region(backing, 16, access);
                let failures = [
                    end!(pair, pair.out().get(&remote, 0, vec![0; 8])).err().map(Error::from),
                    end!(pair, pair.out().put(&remote, 0, vec![1; 1])).err().map(Error::from),
                    end!(pair, pair.out().atomic(&remote, 8, AtomicOp::Add(1_u32))).err().map(Error::from),
                ];
                for (needed, failure) in failures.into_iter().enumerate() {
                    assert_eq!(failure.map(|it| matches!(it, Error::Denied(_))), (needed != granted).then_some(true));
                }
                end!(pair, pair.out().flush()).unwrap();
                assert_eq!(contents(&region).iter().sum::<u8>(), u8::from(access != Access::READ));
            }
        }
    }
}

#[test]
fn an_access_out_of_bounds_fails_at_the_initiator() {
    let pair = Pair::new(MM);
    for backing in BACKINGS {
        let (out, (region, remote)) = (pair.out(), pair.region(backing, 100, Access::ALL));
        let alone = [&pair.sender];
        for (offset, length) in [(0, 101), (100, 1), (101, 0), (u64::MAX, 2), (u64::MAX - 3, 4)] {
            assert_matches!(error(finish!(alone, out.put(&remote, offset, vec![1; length]))), Error::Denied(_));
            assert_matches!(error(finish!(alone, out.get(&remote, offset, vec![1; length]))), Error::Denied(_));
            assert_matches!(
                error(finish!(alone, out.put_notify(&remote, offset, vec![1; length], 1))),
                Error::Denied(_)
            );
        }
        assert_matches!(error(finish!(alone, out.atomic(&remote, 96, AtomicOp::Swap(1_u64)))), Error::Denied(_));
        assert_matches!(error(finish!(alone, out.atomic(&remote, 4, AtomicOp::Swap(1_u64)))), Error::Invalid(_));
        assert_matches!(error(finish!(alone, out.put_list(&remote, &[0..4, 98..102], vec![1; 8]))), Error::Denied(_));
        end!(pair, out.put(&remote, 100, ())).unwrap();
        end!(pair, out.flush()).unwrap();
        assert_eq!((contents(&region), pair.receiver().probe(1)), (vec![0; 100], None));
        assert!(region.read(99, &mut [0; 2]).is_err() && region.write(usize::MAX, &[0; 2]).is_err());
        assert!(region.slice(std::ops::Range { start: 5, end: 2 }).is_err());
        assert!(region.slice(0..101).is_err() && region.atomic(2, AtomicOp::Add(1_u32)).is_err());
    }
}

#[test]
fn a_list_that_overflows_or_does_not_add_up_sends_nothing() {
    let pair = Pair::new(TCP);
    let (out, (_region, remote)) = (pair.out(), pair.region(Backing::Registered, 100, Access::ALL));
    let (start, end) = (5, 3);
    for ranges in [vec![0..u64::MAX, 0..9], vec![0..3, 4..8], vec![start..end, 0..8], vec![0..0; 65_537]] {
        assert_matches!(error(end!(pair, out.put_list(&remote, &ranges, vec![0; 8]))), Error::Invalid(_));
        assert_matches!(error(end!(pair, out.get_list(&remote, &ranges, vec![0; 8]))), Error::Invalid(_));
    }
    // SAFETY: the list is refused before any of it is read.
    let vast = unsafe { Raw::host(b"x".as_ptr(), isize::MAX as usize) };
    assert_matches!(error(end!(pair, out.put(&remote, 0, List::new([vast; 3])))), Error::Invalid(_));
    assert_matches!(error(end!(pair, out.send(1, List::new([vast; 3])))), Error::Invalid(_));
    assert_eq!(out.counters().unwrap().sent_messages, 0);
}

#[test]
fn a_list_put_is_routed_by_its_total_length() {
    // Only a put that goes by rendezvous needs its target to poll before it completes.
    for (threshold, is_eager) in [("8193", true), ("8192", false)] {
        for is_queued in [false, true] {
            let (a, b) = strangers(&[MM_TWO_COPIES, &[("rendezvous_threshold", threshold)]].concat());
            let region = b.context().register(vec![0; 16 << 10], Access::ALL).unwrap();
            let (remote, out) = (a.context().open_remote(&region.key()).unwrap(), a.connect(&b.address()).unwrap());
            if !is_queued {
                finish!([&a, &b], out.connected()).unwrap();
            }
            let ranges = [0, 1, 2, 3].map(|piece| piece * 4096..piece * 4096 + 2048);
            let put = out.put_list(&remote, &ranges, List::new(vec![vec![7; 2048]; 4]));
            finish!([&a, &b], out.connected()).unwrap();
            settle(&[&a]);
            assert_eq!(put.is_done(), is_eager);
            finish!([&a, &b], out.flush()).unwrap();
            assert_same(&contents(&region), &[[7; 2048], [0; 2048]].concat().repeat(4));
        }
    }
}

#[test]
fn the_longest_list_of_ranges_is_carried() {
    for pair in pairs(TRANSPORTS) {
        let (_region, remote) = pair.region(Backing::Registered, 4 << 16, Access::ALL);
        let ranges: Vec<_> = (0..1 << 16).rev().map(|piece| piece * 4..piece * 4 + 3).collect();
        pair.out().put_list(&remote, &ranges, pattern(1, 3 << 16)).detach();
        pair.out().fence().unwrap();
        assert_same(&bytes(end!(pair, pair.out().get_list(&remote, &ranges, vec![0; 3 << 16]))), &pattern(1, 3 << 16));
    }
}

#[test]
fn a_revoked_key_harms_nothing_and_is_reported() {
    for pair in pairs(EVERY_WAY) {
        let (out, (region, remote)) = (pair.out(), pair.region(Backing::Registered, LARGE, Access::ALL));
        let vector = region.into_vec().unwrap();
        for length in [8, 50_000, LARGE] {
            assert_matches!(error(end!(pair, out.get(&remote, 0, vec![0; length]))), Error::Denied(_));
            let put = end!(pair, out.put_notify(&remote, 0, vec![1; length], 1)).map(drop).map_err(Error::from);
            assert_matches!(put.and(end!(pair, out.flush()).map_err(Error::from)), Err(Error::Denied(_)));
        }
        assert_matches!(error(end!(pair, out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64)))), Error::Denied(_));
        out.atomic(&remote, 0, AtomicOp::Add(1_u64)).detach();
        assert_matches!(error(end!(pair, pair.sender.flush())), Error::Denied(_));
        end!(pair, out.flush()).unwrap();
        assert_same(&vector, &vec![0; LARGE]);
        assert_eq!(pair.receiver().probe(1), None);
        pair.assert_works();
    }
}

#[test]
fn a_vector_taken_back_in_mid_put_is_not_written_again() {
    for pair in pairs(EVERY_WAY) {
        for steps in 0..8 {
            let (region, remote) = pair.region(Backing::Registered, 4 * LARGE, Access::ALL);
            let put = pair.out().put(&remote, 0, vec![1; 4 * LARGE]);
            pair.workers().iter().cycle().take(steps).for_each(|worker| _ = worker.progress());
            region.revoke();
            pair.until(|| region.is_quiet());
            let mut vector = region.into_vec().unwrap();
            vector.fill(0xdd);
            drop((end!(pair, put), end!(pair, pair.out().flush())));
            assert_same(&vector, &vec![0xdd; 4 * LARGE]);
        }
    }
}

#[test]
fn a_mapped_target_need_never_poll() {
    let (a, b) = strangers(&[]);
    let region = b.context().allocate(LARGE, Access::ALL).unwrap();
    let (remote, out) = (a.context().open_remote(&region.key()).unwrap(), a.connect(&b.address()).unwrap());
    assert!(remote.mapped().is_some());
    finish!([&a], out.put(&remote, 8, pattern(1, LARGE - 8))).unwrap();
    out.fence().unwrap();
    finish!([&a], out.atomic(&remote, 0, AtomicOp::Add(3_u64))).unwrap();
    finish!([&a], out.flush()).and(finish!([&a], a.flush())).unwrap();
    let expected = [&3_u64.to_ne_bytes()[..], &pattern(1, LARGE - 8)].concat();
    assert_same(&contents(&region), &expected);
    assert_same(&bytes(finish!([&a], out.get(&remote, 0, vec![0; LARGE]))), &expected);
    drop(region);
    assert_matches!(error(finish!([&a], out.put(&remote, 0, vec![1; LARGE]))), Error::Denied(_));
}

#[test]
fn every_access_to_a_region_that_was_dropped_fails_however_it_was_backed() {
    for (pair, backing) in BACKINGS.into_iter().flat_map(|it| pairs(TRANSPORTS).map(move |pair| (pair, it))) {
        let (out, (region, remote)) = (pair.out(), pair.region(backing, 4096, Access::ALL));
        region.write(0, b"stale").unwrap();
        drop(region);
        assert_matches!(error(end!(pair, out.get(&remote, 0, vec![0; 8]))), Error::Denied(_));
        assert_matches!(error(end!(pair, out.get_list(&remote, &[0..1, 2..3], vec![0; 2]))), Error::Denied(_));
        assert_matches!(error(end!(pair, out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64)))), Error::Denied(_));
        end!(pair, out.flush()).unwrap();

        // Nobody looks at these, so the flush has to tell.
        let unobserved: [&dyn Fn(); 6] = [
            &|| out.put(&remote, 8, "8 bytes.").detach(),
            &|| out.put_notify(&remote, 8, "new", 5).detach(),
            &|| out.atomic(&remote, 0, AtomicOp::Add(1_u64)).detach(),
            &|| out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64)).detach(),
            &|| out.get(&remote, 0, vec![0; 8]).detach(),
            &|| out.get(&remote, 4096, vec![0; 8]).detach(),
        ];
        for (start, is_by_worker) in unobserved.into_iter().flat_map(|start| [(start, false), (start, true)]) {
            start();
            let flush = if is_by_worker { pair.sender.flush() } else { out.flush() };
            assert_matches!(error(end!(pair, flush)), Error::Denied(_));
            end!(pair, out.flush()).unwrap();
        }
    }
}

#[test]
fn threads_may_read_and_write_a_region_while_it_is_sent() {
    let pair = Pair::new(MM);
    let (region, _) = pair.region(Backing::Registered, 64, Access::NONE);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..10_000).for_each(|round| region.write(0, &[round as u8 % 2; 64]).unwrap()));
        for _ in 0..1000 {
            pair.out().send(1, region.slice(0..64).unwrap()).detach();
            let received = bytes(end!(pair, pair.back().receive(1, vec![9; 64])));
            assert!(received.into_iter().chain(contents(&region)).all(|byte| byte < 2));
        }
    });
}

#[test]
fn every_atomic_works_at_both_widths_and_spares_its_neighbours() {
    fn check<W: Word + Copy>(pair: &Pair, backing: Backing, word: fn(u64) -> W) {
        let (old, operand) = (0xf0f0_1234_ff00_8001, 0x9876_0ff0_8421_7fff_u64);
        let (width, out) = (size_of::<W>(), pair.out());
        for (operation, new) in [
            (AtomicOp::Add(word(operand)), operand.wrapping_add(old)),
            (AtomicOp::And(word(operand)), old & operand),
            (AtomicOp::Or(word(operand)), old | operand),
            (AtomicOp::Xor(word(operand)), old ^ operand),
            (AtomicOp::Swap(word(operand)), operand),
            (AtomicOp::CompareSwap { expected: word(old), new: word(operand) }, operand),
            (AtomicOp::CompareSwap { expected: word(old + 1), new: word(operand) }, old),
        ] {
            let (region, remote) = pair.region(backing, 4 * width, Access::ATOMIC);
            for at in [1, 2] {
                region.atomic(at * width, AtomicOp::Swap(word(old))).unwrap();
            }
            assert_eq!(end!(pair, out.fetch_atomic(&remote, width as u64, operation)).unwrap().value, word(old).into());
            out.atomic(&remote, 2 * width as u64, operation).detach();
            end!(pair, out.flush()).unwrap();
            let words = [0, 1, 2, 3].map(|at| region.atomic(at * width, AtomicOp::Or(word(0))).unwrap());
            assert_eq!(words, [0, word(new).into(), word(new).into(), 0]);
        }
    }
    for pair in pairs([SELF, MM, TCP]) {
        for backing in BACKINGS {
            check(&pair, backing, |bits| bits as u32);
            check(&pair, backing, |bits| bits);
        }
    }
}

#[test]
fn one_word_stays_atomic_when_reached_by_every_transport_at_once() {
    let target = worker(&[]);
    let (region, address) = (target.context().allocate(8, Access::ALL).unwrap(), target.address());
    let _served = Served::new(target);
    let deadline = std::time::Instant::now() + DEADLINE;
    let add_one = |way: Changes, rounds: usize, is_over: &dyn Fn() -> bool| {
        let worker = worker(way);
        let (remote, out) = (worker.context().open_remote(&region.key()).unwrap(), worker.connect(&address).unwrap());
        assert_eq!(remote.mapped().is_some(), way == MM);
        let mut added = 0;
        while (added < rounds as u64 || !is_over()) && std::time::Instant::now() < deadline {
            (0..19).for_each(|_| out.atomic(&remote, 0, AtomicOp::Add(1_u64)).detach());
            out.fetch_atomic(&remote, 0, AtomicOp::Add(1_u64)).timeout(DEADLINE).wait().unwrap();
            added += 20;
        }
        out.flush().timeout(DEADLINE).wait().unwrap();
        added
    };
    let added = thread::scope(|scope| {
        let by_frames = [(); 2].map(|()| scope.spawn(|| add_one(TCP, 2000, &|| true)));
        let mapped = add_one(MM, 2000, &|| by_frames.iter().all(|thread| thread.is_finished()));
        mapped + by_frames.map(|thread| thread.join().unwrap()).iter().sum::<u64>()
    });
    assert_eq!(region.atomic(0, AtomicOp::Add(0_u64)).unwrap(), added);
}

#[test]
fn a_flush_reports_an_access_that_fails_as_both_leave_the_queue() {
    let pair = Pair::new(MM);
    let (_counter, counter) = pair.region(Backing::Registered, 8, Access::ATOMIC);
    let (region, mapped) = pair.region(Backing::Allocated, 8, Access::READ);
    end!(pair, pair.out().get(&mapped, 0, vec![0; 8])).unwrap();
    region.revoke();
    pair.out().atomic(&counter, 0, AtomicOp::Add(1_u64)).detach();
    pair.out().fence().unwrap();
    pair.out().get(&mapped, 0, vec![0; 8]).detach();
    assert!(matches!(error(end!(pair, pair.out().flush())), Error::Denied(_)));
    end!(pair, pair.out().flush()).unwrap();
}

#[test]
fn registered_memory_on_one_host_needs_nothing_of_its_owner_from_the_first_access() {
    let (a, b) = strangers(MM);
    let region = b.context().register(vec![0; LARGE], Access::ALL).unwrap();
    let (remote, out) = (a.context().open_remote(&region.key()).unwrap(), a.connect(&b.address()).unwrap());
    out.put(&remote, 0, pattern(1, LARGE)).detach();
    out.fence().unwrap();
    assert_same(&bytes(finish!([&a], out.get(&remote, 0, vec![0; LARGE]))), &pattern(1, LARGE));
    finish!([&a], out.flush()).unwrap();
    assert_same(&contents(&region), &pattern(1, LARGE));
}

/// Time that grew with the square of the count would pass the deadline many times over.
#[test]
fn a_quarter_million_gets_end_in_a_thread_that_arms_at_every_step() {
    const COUNT: usize = 1 << 18;
    for pair in pairs([MM, MM_TWO_COPIES, TCP]) {
        let (region, remote) = pair.region(Backing::Registered, 4 * COUNT, Access::ALL);
        region.write(0, &pattern(1, 4 * COUNT)).unwrap();
        let sink = pair.sender.context().register(vec![0; 4 * COUNT], Access::NONE).unwrap();
        for start in (0..COUNT).map(|at| at * 7 % COUNT * 4) {
            pair.out().get(&remote, start as u64, sink.slice(start..start + 4).unwrap()).detach();
        }
        let flush = pair.out().flush();
        pair.until(|| (pair.sender.arm().unwrap(), flush.is_done()).1);
        flush.wait().unwrap();
        assert_same(&contents(&sink), &pattern(1, 4 * COUNT));
    }
}

#[test]
fn the_route_of_an_access_follows_its_region() {
    for (transport, backing, expected) in [
        (MM, Backing::Allocated, "mapped"),
        (MM, Backing::Registered, "direct mm/memory"),
        (TCP, Backing::Registered, "target's worker, eager tcp/lo frames"),
    ] {
        let pair = Pair::new(transport);
        let (out, (_region, remote)) = (pair.out(), pair.region(backing, 100, Access::ALL));
        end!(pair, out.connected()).unwrap();
        assert_eq!(
            [out.route_of_put(&remote, 8), out.route_of_get(&remote, 8)],
            [Ok(expected.into()), Ok(expected.into())]
        );
        assert_matches!(out.route_of_put(&remote, 101), Err(Error::Denied(_)));
    }
}
