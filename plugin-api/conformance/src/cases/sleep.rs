//! Arming and waking: other cases again, with no poll that a sleeping worker would not make.

use laneway_plugin_api::Operation;

use super::{bulk, direct, engine, frames, offers, remote};
use crate::report::Check;
use crate::rig::{NEAR, Rig};

pub(super) fn an_idle_port_sleeps(rig: &mut Rig) -> Check {
    if rig.claim(Operation::FRAMES).is_ok() {
        let (_, far) = rig.connect()?;
        rig.send(far, 8, false)?;
        rig.drain()?;
    }
    rig.until("an idle port to sleep", |rig| Ok(!rig.sides[NEAR].is_roused()?))
}

pub(super) fn links_and_frames_wake_a_sleeper(rig: &mut Rig) -> Check {
    rig.claim(Operation::FRAMES)?;
    rig.sleeps = true;
    rig.idle()?;
    let (near, far) = rig.connect()?;
    for (end, burst) in [(near, 1), (far, 1), (near, 300), (near, 1)] {
        rig.idle()?;
        (0..burst).try_for_each(|_| rig.send(end, 8, true))?;
        rig.drain()?;
    }
    rig.idle()?;
    rig.close(near, true)?;
    rig.until_down(far)?;
    rig.until_down(near)
}

pub(super) fn room_wakes_a_busy_sender(rig: &mut Rig) -> Check {
    asleep(rig, frames::a_full_link_is_busy_and_recovers)
}

pub(super) fn bulk_data_wakes_a_sleeper(rig: &mut Rig) -> Check {
    asleep(rig, bulk::bulk_data_is_placed_in_order_among_frames)
}

pub(super) fn offers_wake_a_sleeper(rig: &mut Rig) -> Check {
    asleep(rig, offers::offers_are_fetched)
}

pub(super) fn puts_wake_a_sleeper(rig: &mut Rig) -> Check {
    asleep(rig, remote::puts_are_visible_after_a_flush)
}

pub(super) fn direct_accesses_wake_a_sleeper(rig: &mut Rig) -> Check {
    asleep(rig, direct::direct_lists_span_grants)
}

pub(super) fn copies_wake_a_sleeper(rig: &mut Rig) -> Check {
    asleep(rig, engine::copies_move_every_byte)
}

fn asleep(rig: &mut Rig, case: fn(&mut Rig) -> Check) -> Check {
    rig.sleeps = true;
    case(rig)
}
