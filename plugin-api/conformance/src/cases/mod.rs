//! The cases. Each adds its own checks to those that the rig makes of every event.

mod bulk;
mod direct;
mod engine;
mod frames;
mod limits;
mod links;
mod offers;
mod reductions;
mod remote;
mod sleep;

use laneway_plugin_api::Capability;

use crate::rig::Rig;
use crate::{Subject, Verdict};

/// A case's name, and the function that runs it on fresh ports.
pub type Case = (&'static str, fn(&Subject) -> Verdict);

macro_rules! cases {
    ($($module:ident::$name:ident,)*) => {
        &[$((stringify!($name), |subject| Rig::run(subject, $module::$name)),)*]
    };
}

/// Every case, for transports and memory engines alike.
pub const CASES: &[Case] = cases![
    links::claims_make_sense,
    limits::every_claim_has_a_case,
    links::a_damaged_address_is_refused,
    links::a_graceful_close_delivers_every_frame,
    links::a_forced_close_needs_no_help_from_the_peer,
    links::a_link_closed_while_connecting_goes_down,
    links::a_closed_port_takes_its_links_down,
    links::link_numbers_are_used_again,
    links::a_listener_accepts_dialled_links,
    links::a_link_is_dialled_from_the_chosen_address,
    frames::frames_of_every_size_arrive_in_order,
    frames::a_commit_may_be_shorter_than_its_room,
    frames::a_full_link_is_busy_and_recovers,
    frames::a_frame_that_has_left_needs_no_sender,
    frames::held_frames_leave_and_are_counted,
    frames::a_frame_stays_put_until_the_next_poll,
    frames::many_links_share_a_small_event_array,
    sleep::an_idle_port_sleeps,
    sleep::links_and_frames_wake_a_sleeper,
    sleep::room_wakes_a_busy_sender,
    sleep::bulk_data_wakes_a_sleeper,
    sleep::offers_wake_a_sleeper,
    sleep::puts_wake_a_sleeper,
    sleep::direct_accesses_wake_a_sleeper,
    sleep::copies_wake_a_sleeper,
    bulk::bulk_data_is_placed_in_order_among_frames,
    bulk::bulk_data_with_no_place_is_dropped,
    bulk::a_recalled_bulk_send_arrives_whole,
    bulk::a_recalled_placement_leaves_the_rest_unplaced,
    bulk::a_link_that_is_down_places_nothing,
    offers::offers_are_fetched,
    offers::either_side_finishes_an_offer_alone,
    offers::a_link_holds_its_offers_each_way,
    offers::a_recalled_offer_cannot_be_fetched,
    offers::a_recall_ends_both_sides_alike,
    offers::a_link_that_is_down_offers_nothing,
    remote::puts_are_visible_after_a_flush,
    remote::gets_read_the_peer,
    remote::a_put_without_the_right_fails,
    remote::memory_for_gets_is_closed_to_puts,
    remote::atomics_return_the_old_value,
    remote::allocated_memory_is_mapped,
    direct::direct_lists_span_grants,
    direct::direct_accesses_keep_their_limits,
    direct::a_grant_has_bounds_and_rights,
    direct::a_revoked_grant_is_never_touched,
    direct::a_damaged_key_of_a_grant_is_refused,
    engine::staging_memory_is_allocated_and_recognised,
    engine::copies_move_every_byte,
    limits::frames_reach_their_limit,
    limits::bulk_data_keeps_its_limits,
    limits::offers_keep_their_limits,
    limits::puts_keep_their_limits,
    limits::gets_keep_their_limits,
    limits::copies_keep_their_limits,
    reductions::reductions_are_right_within_their_limits,
];

/// A size within a capability's limits, as near to `wanted` as they allow.
fn size_near(claim: &Capability, wanted: u64) -> usize {
    wanted.min(claim.max_size).max(claim.min_size) as usize
}

/// Sizes from a capability's least up to its greatest, or to a few MiB.
fn sizes(claim: &Capability) -> Vec<usize> {
    let mut sizes = [1, 255, 4097, 65536, (3 << 20) + 1].map(|wanted| size_near(claim, wanted)).to_vec();
    sizes.dedup();
    sizes
}
