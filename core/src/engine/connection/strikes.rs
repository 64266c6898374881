//! Striking out a lane or a hop, and logging the fall to a slower route.

use super::planning::REMEMBERED;
use crate::engine::{EndpointKey, Engine};
use crate::error::printable;
use crate::planner::{Buffer, End, Goal, Hop, Lane, Strike, Struck};
use crate::wire::Control;

impl Engine {
    /// Strikes out a lane, given with this side as the sender. It is logged if it `is_a_fall` from what should work.
    pub(in crate::engine) fn strike_lane(&mut self, key: EndpointKey, lane: Lane, reason: &str, is_a_fall: bool) {
        let Some(connection) = self.connections.get_mut(key).filter(|it| !it.plans.is_struck(lane)) else { return };
        connection.plans.lanes.push((lane, reason.into()));
        connection.plans.revise();
        if is_a_fall {
            self.warn_of_fall(&self.lane_name(&self.connections[key], lane), reason);
        }
    }

    /// Strikes out a lane that has lost the race. Its link may only have been slow, or closed by a peer that chose another.
    pub(super) fn strike_candidate(&mut self, key: EndpointKey, lane: Lane, reason: &str, is_a_fall: bool) {
        let outrun = &mut self.connections[key].plans.retries().outrun;
        outrun.extend((!outrun.contains(&lane)).then_some(lane));
        self.strike_lane(key, lane, reason, is_a_fall);
    }

    /// Strikes out, on both sides, a hop of the transfers in which this side is `end`.
    pub(in crate::engine) fn strike_hop(&mut self, key: EndpointKey, end: End, hop: Hop, reason: &str) {
        if self.note_strike(key, end, hop, reason) {
            self.tell(key, &Control::Struck { inbound: end == End::Receiver, hop, reason: reason.into() });
        }
    }

    pub(super) fn on_struck(&mut self, key: EndpointKey, is_peers_inbound: bool, hop: Hop, reason: &str) {
        let (end, peer) = if is_peers_inbound { (End::Sender, "receiver") } else { (End::Receiver, "sender") };
        self.note_strike(key, end, hop, &format!("at the {peer}: {}", printable(reason)));
    }

    /// Says whether the strike is new.
    fn note_strike(&mut self, key: EndpointKey, end: End, hop: Hop, reason: &str) -> bool {
        let what = Struck::Hop(hop);
        let Some(plans) = self.connections.get_mut(key).map(|it| &mut it.plans) else { return false };
        let is_new =
            plans.hops.len() < REMEMBERED && !plans.hops.iter().any(|(at, strike)| (*at, strike.what) == (end, what));
        if is_new {
            plans.hops.push((end, Strike { what, reason: reason.into() }));
            plans.revise();
            self.warn_of_fall(&self.hop_name(key, end, hop), reason);
        }
        is_new
    }

    /// Logs, once, that a hop has turned one buffer down.
    pub(in crate::engine) fn warn_of_refusal(&self, key: EndpointKey, hop: Hop, reason: &str) {
        let name = self.hop_name(key, End::Receiver, hop);
        self.context.0.warn_once(&format!("{name} refused a buffer, and a slower route may serve"), &reason);
    }

    fn hop_name(&self, key: EndpointKey, end: End, hop: Hop) -> String {
        let goal = if end == End::Sender { Goal::Send } else { Goal::Fetch };
        self.pose(key, (goal, Buffer::HOST, Buffer::HOST), &[], |problem, _| problem.name(Struck::Hop(hop)))
    }

    fn warn_of_fall(&self, what: &str, reason: &str) {
        self.context.0.warn_once(&format!("{what} is out of use, and a slower route may serve"), &reason);
    }
}
