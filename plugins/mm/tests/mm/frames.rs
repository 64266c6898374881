//! Rings, the doorbell, and sleep.

use std::time::{Duration, Instant};

use laneway_plugin_api::{Code, Head, Posted};

use crate::rig::{PATIENCE, Side, is_long, isolated, link_mappings, linked, new_mappings, pattern, span};

fn mixed_length(index: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(index);
    let most = [40, 40, 40, 40, 300, 1000, 5000, 32 << 10][random.usize(..8)];
    random.usize(..=most)
}

#[test]
fn frames_of_mixed_sizes_cross_between_sleepy_processes() {
    const COUNT: u64 = 20_000;
    let (mut side, child) = linked(|side, _| {
        (0..COUNT).for_each(|index| side.send(0, Head(index, !index), &pattern(index, mixed_length(index))));
    });
    for index in 0..COUNT {
        assert!(side.receive() == (Head(index, !index), pattern(index, mixed_length(index))), "frame {index}");
    }
    child.join();
}

#[test]
fn no_wake_up_is_lost_in_a_ping_pong() {
    let (mut side, child) = linked(|side, _| {
        for _ in 0..20_000 {
            let (head, data) = side.receive();
            side.send(0, head, &data);
        }
    });
    for index in 0..20_000 {
        side.send(0, Head(index, 0), &[]);
        assert_eq!(side.receive().0, Head(index, 0));
    }
    child.join();
}

#[test]
fn old_data_never_passes_for_a_frame() {
    let (mut near, mut far) = Side::pair();
    const SMALL_RING: u64 = 2304;
    let (mut random, mut sent) = (fastrand::Rng::with_seed(7), 0);
    for index in 0..3000 {
        // Every word is the flag of an empty frame in one of the laps to come.
        let flag = (0xa5c3 << 48) + ((sent / SMALL_RING + random.u64(..3)) << 32);
        let mut data = flag.to_le_bytes().repeat(100);
        data.truncate(if random.bool() { 8 } else { random.usize(..800) });
        // A frame that runs past the ring's end takes only the rest of its lap.
        sent += ((24 + data.len() as u64).next_multiple_of(64)).min(SMALL_RING - sent % SMALL_RING);
        near.send(0, Head(index, 0), &data);
        far.poll(false);
        far.poll(false);
        assert_eq!(far.frames.drain(..).collect::<Vec<_>>(), [(0, Head(index, 0), data)]);
    }
}

#[test]
fn a_corrupt_ring_ends_the_link() {
    isolated(|| {
        let ((mut near, mut far), mappings) = new_mappings(Side::pair);
        // SAFETY: this is the flag of the first frame from `near`, in a live mapping.
        unsafe { ((mappings[0] + 768) as *mut u64).write_volatile(0xa5c3 << 48 | 1 << 20) };
        far.port.send(0, Head(0, 0), &[], false);
        far.until(|side| !side.down.is_empty());
        assert_eq!((far.down[&0].code(), far.frames.len()), (Code::Invalid, 0));
        near.until(|side| !side.down.is_empty());
    });
}

#[test]
fn an_idle_link_gives_its_memory_back_and_can_grow_again() {
    isolated(|| {
        let ((mut near, mut far), mappings) = new_mappings(Side::pair);
        let resident = || link_mappings().iter().filter(|(at, _)| mappings.contains(at)).map(|found| found.1).max();
        let idle = resident().unwrap();
        assert!(idle <= (12 << 10).max(rustix::param::page_size()), "{idle} bytes");
        for round in 0..2 {
            let (mut data, mut copy) = (pattern(round, 20_000), vec![0; 20_000]);
            near.send(0, Head(round, 0), &data);
            assert_eq!(far.receive().1, data);
            let ticket = near.offer(&[span(&mut data)], 1);
            far.fetch(&ticket, &[span(&mut copy)], 1).unwrap();
            assert_eq!((far.outcome(1), near.outcome(1)), (Ok(()), Ok(())));
            assert!(resident().unwrap() > idle);
            let deadline = Instant::now() + PATIENCE;
            while resident().unwrap() > idle {
                assert!(Instant::now() < deadline, "the link keeps {:?} bytes", resident());
                std::thread::sleep(Duration::from_millis(10));
                near.poll(true);
                far.poll(true);
            }
        }
        near.fall_asleep(is_long);
    });
}

#[test]
fn links_beyond_the_sixty_fourth_take_long_frames_in_less_memory() {
    isolated(|| {
        let (mut near, mut far) = (Side::new(), Side::new());
        let others: Vec<_> = (0..64).map(|_| near.connect(far.port.address())).collect();
        let (link, mappings) = new_mappings(|| near.connect(far.port.address()));
        // From here on the sender does not poll, which would give back the rings that have been idle for a second.
        for other in others {
            near.send(other, Head(0, 0), &[0; 2000]);
            far.receive();
        }
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..300 {
            // Every word is the flag of an empty frame in one of the laps to come.
            let frame = |random: &mut fastrand::Rng| {
                let flag: u64 = (0xa5c3 << 48) + (random.u64(..200) << 32);
                flag.to_le_bytes().repeat(random.usize(..=4096) >> random.u32(..4))
            };
            let frames: Vec<_> = (0..2).map(|_| frame(&mut random)).collect();
            for data in &frames {
                while near.try_send(link, Head(round, 0), data).is_none() {
                    far.poll(false);
                }
            }
            frames.into_iter().for_each(|data| assert!(far.receive() == (Head(round, 0), data)));
        }
        let resident = link_mappings().iter().filter(|(at, _)| mappings.contains(at)).map(|found| found.1).max();
        let most = [12 << 10, 68 << 10].map(|part: usize| part.next_multiple_of(rustix::param::page_size()));
        assert!(resident.unwrap() <= most.iter().sum(), "{resident:?} bytes");
    });
}

#[test]
fn a_large_ring_takes_memory_only_as_it_is_written() {
    isolated(|| {
        let ((mut near, mut far), mappings) = new_mappings(Side::pair);
        let resident = || link_mappings().iter().filter(|(at, _)| mappings.contains(at)).map(|found| found.1).max();
        let idle = resident().unwrap();
        for sent in 1..=100 {
            let data = pattern(sent, 8192);
            near.send(0, Head(sent, 0), &data);
            assert_eq!(far.receive().1, data);
            let most = (2 * sent as usize * 8256).min(256 << 10).next_multiple_of(rustix::param::page_size());
            assert!(resident().unwrap() - idle <= most, "{:?} bytes after {sent} frames", resident());
        }
    });
}

#[test]
fn every_link_gets_a_large_ring_and_all_are_served_in_turn() {
    let (mut near, mut far) = (Side::new(), Side::new());
    let links: Vec<_> = (0..80).map(|_| near.connect(far.port.address())).collect();
    far.until(|side| side.up.len() == links.len());
    // Until this takes the doorbell, only a thorough poll finds a link that has been idle for a millisecond.
    near.poll(true);
    let lent = links.iter().map(|&link| near.try_send(link, Head(0, 0), &[1; 4096]).unwrap());
    assert_eq!(lent.filter(|&length| length == 4096).count(), links.len());
    far.until(|side| side.frames.len() == links.len());
    far.frames.clear();

    for _ in 0..3 * links.len() {
        links.iter().for_each(|&link| while near.try_send(link, Head(0, 0), &[]).is_some() {});
        far.poll(false);
    }
    assert!(far.up.iter().all(|link| far.frames.iter().any(|frame| frame.0 == *link)));
}

#[test]
fn a_frame_on_an_unwatched_link_is_found_without_a_thorough_poll() {
    let (mut near, mut far) = (Side::new(), Side::new());
    let links: Vec<_> = (0..70).map(|_| near.connect(far.port.address())).collect();
    far.until(|side| side.up.len() == links.len());
    far.fall_asleep(is_long);
    far.poll(true);
    near.poll(true);
    for link in links {
        near.send(link, Head(link.into(), 0), &[]);
        assert_eq!(far.poll(false), 1);
        assert_eq!(far.receive().0, Head(link.into(), 0));
    }
}

#[test]
fn a_frame_that_rang_no_doorbell_is_found_however_late_it_shows() {
    isolated(|| {
        let ((mut near, mut far), mappings) = new_mappings(Side::pair);
        far.fall_asleep(is_long);
        // SAFETY: this is the accepting side's flag `unwatched`, in a live mapping. The sender now misses it.
        unsafe { ((mappings[0] + 4096) as *mut u64).write_volatile(0) };
        near.send(0, Head(1, 0), b"late");
        assert_eq!(far.poll(true), 0);
        assert_eq!(far.receive().1, b"late");
    });
}

#[test]
fn a_blocked_sender_is_woken_by_room() {
    let (mut near, mut far) = Side::pair();
    while near.try_send(0, Head(0, 0), &[0; 100]).is_some() {}
    near.fall_asleep(|_| true);
    assert!(!near.wakes_within(Duration::from_millis(20)));
    while far.poll(false) + far.poll(false) > 0 {}
    assert!(near.wakes_within(PATIENCE));
    assert!(near.try_send(0, Head(0, 0), &[0; 100]).is_some());
}

#[test]
fn frames_in_the_reply_line_and_in_either_ring_keep_one_order() {
    let (near, far) = Side::pair();
    let (mut sides, mut random) = ([near, far], fastrand::Rng::with_seed(3));
    let mut sent = [Vec::new(), Vec::new()];
    for index in 0..20_000 {
        let side = random.usize(..2);
        let data = vec![index as u8; random.choice([0, 8, 40, 41, 2000]).unwrap().min(index as usize / 4)];
        if sides[side].port.send(0, Head(index, 1), &data, false) == Posted::Done {
            sent[side].push((0, Head(index, 1), data));
        }
        (0..random.usize(..2)).for_each(|_| _ = sides[random.usize(..2)].poll(false));
    }
    for (side, sent) in sides.iter_mut().rev().zip(sent) {
        side.until(|side| side.frames.len() >= sent.len());
        assert!(sent.len() > 5000 && side.frames.iter().eq(&sent));
    }
}

#[test]
fn a_reply_line_that_names_no_place_ends_the_link() {
    isolated(|| {
        let ((mut near, _far), mappings) = new_mappings(Side::pair);
        // SAFETY: this is the reply line's flag, in a live mapping.
        unsafe { ((mappings[0] + 4096 + 512) as *mut u64).write_volatile(1 << 62 | 1 << 30) };
        near.port.send(0, Head(0, 0), &[], false);
        near.until(|side| !side.down.is_empty());
        assert_eq!((near.down[&0].code(), near.frames.len()), (Code::Invalid, 0));
    });
}
