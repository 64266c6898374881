//! Which links carry a put or a get that adapters do alone.

use std::ops::Range;

use laneway_plugin_api::{self as plugin, DeviceFlags};
use smallvec::{SmallVec, smallvec};

use crate::endpoint::Endpoints;
use crate::key::{EndpointKey, LinkKey};
use crate::memory::{Action, Adapters, OneSided};
use crate::planner::{Buffer, End, Goal, Route};

/// Between host memories, a shorter access gains nothing by leaving the control lane.
const SHORTEST_PLANNED: usize = 64 << 10;
/// Where an access is cut.
const ALIGNMENT: usize = 4096;

/// A link, the region's key at its far end, and its bytes of the access.
pub(super) type Share = (LinkKey, plugin::Key, Range<usize>);

/// The planner's rails, as far as their links are up, or else the control lane. No access waits for a link, since to set
/// one up needs the target to poll.
pub(super) fn shares(
    endpoints: &mut Endpoints,
    key: EndpointKey,
    adapters: &Adapters,
    access: &OneSided,
) -> SmallVec<[Share; 1]> {
    let (Some(lane), length) = (endpoints[key].lane, access.local().length) else { return smallvec![] };
    let on_control = endpoints.key_on(key, lane, adapters).map(|it| (endpoints[key].control, it, 0..length));
    let (local, remote) =
        (Buffer::of(endpoints.transport.classes.buffer(&access.local()).class), Buffer::of(adapters.class));
    let is_short = length < SHORTEST_PLANNED && local.class.is_host() && remote.class.is_host();
    let is_near = endpoints.transport.ports[lane.sender.into()].model.has(DeviceFlags::SAME_HOST);
    if (is_short && on_control.is_some()) || is_near || endpoints[key].is_loop {
        return on_control.into_iter().collect();
    }
    let (query, end) = match access.action {
        Action::Get(_) => ((Goal::Get, remote, local, true), End::Receiver),
        _ => ((Goal::Put, local, remote, true), End::Sender),
    };
    let table = endpoints.table(key, query, &[]);
    let mut ready = SmallVec::<[_; 8]>::new();
    for rail in table.route(length as u64).into_iter().flat_map(|route: &Route| &route.rails) {
        let outward = if end == End::Sender { rail.lane } else { rail.lane.reversed() };
        let Some(remote_key) = endpoints.key_on(key, outward, adapters) else { continue };
        ready.extend(endpoints.link_for(key, rail, end).map(|(link, _)| (link, remote_key, rail.share)));
    }
    let (mut start, mut left) = (0, ready.iter().map(|&(.., share)| share).sum::<f64>());
    let mut shares = SmallVec::new();
    for (at, &(link, remote_key, share)) in ready.iter().enumerate() {
        let part = ((length - start) as f64 * share / left) as usize / ALIGNMENT * ALIGNMENT;
        let end = if at + 1 == ready.len() { length } else { length.min(start + part) };
        shares.extend((start < end).then_some((link, remote_key, start..end)));
        (start, left) = (end, left - share);
    }
    if shares.is_empty() { on_control.into_iter().collect() } else { shares }
}
