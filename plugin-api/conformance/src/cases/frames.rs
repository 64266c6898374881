//! Ordered frames.

use laneway_plugin_api::Operation;
use laneway_plugin_api::abi::MIN_FRAME;

use super::size_near;
use crate::report::Check;
use crate::rig::Rig;

pub(super) fn frames_of_every_size_arrive_in_order(rig: &mut Rig) -> Check {
    let largest = size_near(&rig.claim(Operation::FRAMES)?, 1 << 20);
    let (near, far) = rig.connect()?;
    let larger = (9..=20).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    for length in (0..=MIN_FRAME + 1).chain(larger).filter(|&length| length < largest).chain([largest; 4]) {
        rig.send(near, length, false)?;
        rig.send(far, length, false)?;
    }
    rig.drain()
}

pub(super) fn a_commit_may_be_shorter_than_its_room(rig: &mut Rig) -> Check {
    let largest = size_near(&rig.claim(Operation::FRAMES)?, 1 << 20);
    let (near, _) = rig.connect()?;
    for (wanted, length) in
        [(0, 0), (8, 8), (MIN_FRAME, 0), (MIN_FRAME, 57), (largest, 1), (largest, largest)].repeat(20)
    {
        // Room that is never committed sends nothing.
        let (port, link) = rig.port_of(near)?;
        port.reserve(link, 100)?;
        rig.retry(rig[near].side, |rig| rig.try_commit(near, wanted, length, false))?;
    }
    rig.drain()
}

pub(super) fn a_full_link_is_busy_and_recovers(rig: &mut Rig) -> Check {
    let largest = size_near(&rig.claim(Operation::FRAMES)?, 1 << 20);
    let (near, _) = rig.connect()?;
    for length in [MIN_FRAME - 1, largest] {
        rig.flood(near, length)?;
        rig.send(near, length, false)?;
        rig.drain()?;
    }
    Ok(())
}

pub(super) fn a_frame_that_has_left_needs_no_sender(rig: &mut Rig) -> Check {
    rig.needs_two_sides()?;
    rig.claim(Operation::FRAMES)?;
    let (near, far) = rig.connect()?;
    for may_hold in [false, true] {
        rig.poll_only(None);
        (0..200).try_for_each(|_| rig.send(near, 8, may_hold))?;
        rig.until("pending frames to be reported sent", |rig| Ok(rig[near].pending_frames == 0))?;
        rig.poll_only(Some(far));
        rig.drain()?;
    }
    Ok(())
}

pub(super) fn held_frames_leave_and_are_counted(rig: &mut Rig) -> Check {
    rig.claim(Operation::FRAMES)?;
    let (near, _) = rig.connect()?;
    for burst in [1, 2000, 3, 500] {
        (0..burst).try_for_each(|at| rig.send(near, at % 40, at % 700 != 699))?;
        rig.drain()?;
    }
    Ok(())
}

/// The rig compares each frame again just before its port's next poll.
pub(super) fn a_frame_stays_put_until_the_next_poll(rig: &mut Rig) -> Check {
    rig.claim(Operation::FRAMES)?;
    let (near, far) = rig.connect()?;
    for closing in [false, true] {
        rig.drain()?;
        rig.send(near, 200, false)?;
        rig.until("a frame to arrive", |rig| Ok(rig[far].expected.is_empty()))?;
        rig.flood(near, MIN_FRAME)?;
        rig.flood(far, MIN_FRAME)?;
        rig.port_of(far)?.0.arm()?;
        if closing {
            rig.close(far, false)?;
        }
    }
    rig.until_down(far)
}

pub(super) fn many_links_share_a_small_event_array(rig: &mut Rig) -> Check {
    rig.claim(Operation::FRAMES)?;
    let links = (0..20).map(|_| rig.connect()).collect::<Check<Vec<_>>>()?;
    for length in 0..12 {
        for &(near, far) in &links {
            rig.send(near, length, true)?;
            rig.send(far, length, false)?;
        }
    }
    rig.drain()?;
    links.iter().try_for_each(|&(near, _)| rig.close(near, true))?;
    links.iter().flat_map(|&(near, far)| [near, far]).try_for_each(|end| rig.until_down(end))
}
