//! Which sends are held back, and what lets them go.

use laneway_plugin_api::{Head, LinkId, Posted};

use crate::support::{Side, drive, join, noise, pair, span};

fn burst(side: &mut Side, link: LinkId, sends: usize) -> Vec<Posted> {
    (0..sends).map(|_| side.port.send(link, Head(0, 0), b"12345678", true)).collect()
}

#[test]
fn a_few_sends_leave_at_once_every_time() {
    let (mut a, ab, mut b, _) = pair();
    for round in 1..=10 {
        assert_eq!(burst(&mut a, ab, 6), [Posted::Done; 6]);
        b.sleep_until(|b| b.frames.len() == 6 * round);
        a.poll();
    }
    assert_eq!(a.sent, 0);
}

#[test]
fn windows_settle_to_being_held_whole_until_a_burst_is_short() {
    let (mut a, ab, mut b, _) = pair();
    let held = burst(&mut a, ab, 32).iter().filter(|&&posted| posted == Posted::Pending).count() as u64;
    assert!((16..32).contains(&held));
    drive(&mut a, &mut b, |a, b| a.sent == held && b.frames.len() == 32);

    assert_eq!(burst(&mut a, ab, 32), [Posted::Pending; 32]);
    b.poll();
    assert_eq!(b.frames.len(), 32);
    a.poll();
    assert_eq!(a.sent, held + 32);

    assert_eq!(burst(&mut a, ab, 1), [Posted::Pending]);
    a.poll();
    assert_eq!(burst(&mut a, ab, 1), [Posted::Done]);
}

#[test]
fn middling_bodies_are_held_like_frames() {
    let (mut a, ab, mut b, _) = pair();
    let mut body = noise(1, 1000);
    burst(&mut a, ab, 32);
    drive(&mut a, &mut b, |_, b| b.frames.len() == 32);
    for token in 0..24 {
        // SAFETY: the body outlives the traffic.
        let posted = unsafe { a.port.send_bulk(ab, Head(0, 0), b"", &[span(&mut body)], token) };
        assert_eq!(posted, Ok(Posted::Pending));
    }
    drive(&mut a, &mut b, |a, _| a.completed.len() == 24);
    assert!(a.completed.iter().copied().eq(0..24));
}

#[test]
fn an_urgent_send_a_poll_an_arm_and_a_close_each_release_all() {
    let releases: [fn(&mut Side, LinkId); 4] = [
        |a, other| assert_eq!(a.port.send(other, Head(0, 0), b"", false), Posted::Done),
        |a, _| a.poll_with(false),
        |a, _| _ = a.port.arm(),
        |a, other| a.port.close(other, true),
    ];
    for release in releases {
        let (mut a, ab, mut b, ba) = pair();
        let (other, _) = join(&mut a, &mut b);
        assert_eq!(burst(&mut a, ab, 32)[31], Posted::Pending);
        release(&mut a, other);
        b.sleep_until(|b| b.frames.iter().filter(|frame| frame.link == ba).count() == 32);
    }
}

#[test]
fn a_full_link_is_busy_and_wakes_its_sender_when_it_has_room() {
    let (mut a, ab, mut b, _) = pair();
    let taken = a.fill(ab) as usize;
    std::thread::scope(|scope| {
        scope.spawn(|| b.sleep_until(|b| b.frames.len() >= taken));
        a.sleep_until(|a| a.port.send(ab, Head(0, 0), &[0; 60_000], false) == Posted::Done);
    });
}
