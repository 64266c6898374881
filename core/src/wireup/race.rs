//! Choosing the control lane: candidates race, cheapest first, and the leading side picks one.

use laneway_plugin_api::{DeviceFlags, Operation};

use super::Wiring;
use crate::Map;
use crate::clock::{MILLISECOND, Time};
use crate::endpoint::LANE_TIMEOUT;
use crate::key::{EndpointKey, LinkKey};
use crate::planner::{DeviceModel, Lane};
use crate::transport::{Link, Phase};

/// How long a candidate has to itself before the next one starts.
const HEAD_START: Time = 50 * MILLISECOND;

/// Lanes are compared by a frame of this many bytes.
const TYPICAL_FRAME: f64 = 4096.0;
/// Between adapters of different names, a packet passes more switches, if it arrives at all.
const ACROSS_RAILS_NS: f64 = 400.0;

/// What a pass over the candidates found.
pub(super) enum Verdict {
    Start(LinkKey),
    /// Wait for an event, or until this time.
    Wait(Option<Time>),
    Hopeless,
}

impl Wiring<'_> {
    pub(super) fn race(&mut self, key: EndpointKey, now: Time) -> Verdict {
        let has_answer = self.has_ready_link(key);
        let Some(attempt) = self.attempt(key) else { return Verdict::Wait(None) };
        let (dialled, mut next_start) = (attempt.dialled, attempt.next_start);
        let lane_deadline = has_answer.then(|| *attempt.first_answer.get_or_insert(now) + LANE_TIMEOUT);
        let mut verdict = Verdict::Hopeless;
        let mut answered = None;
        // When the last of the relayed links was set up that have stayed silent since.
        let mut silent_since = None;

        for lane in self.candidates(key) {
            if has_answer && !self.endpoints.carries_data(key, lane) {
                continue;
            }
            let (is_loop, model) =
                (self.endpoints[key].is_loop, &self.endpoints.transport.ports[lane.sender.into()].model);
            // In a loop, the accepted ends are only the far side of this side's own candidates.
            let on_lane = |it: &Link| it.lane() == Some(lane) && it.is_open() && (it.opened_here || !is_loop);
            let links = self.endpoints.links_of(key).filter(|&(link, it)| link != dialled && on_lane(it));
            let furthest = links.max_by_key(|(_, it)| it.is_ready()).map(|(link, it)| (link, it.phase));
            let is_pending = matches!(verdict, Verdict::Wait(_));
            let since = furthest.and_then(|(link, _)| self.silent_since(link)).filter(|_| !is_pending);
            if since.is_some() {
                silent_since = silent_since.max(since);
                continue;
            }
            // Only other relayed lanes race with a silent one, and the rest wait for its plugin to give up.
            match silent_since {
                Some(_) if !model.has(DeviceFlags::RELAYED) => return Verdict::Wait(None),
                Some(since) if furthest.is_none() && now < since + HEAD_START => {
                    return Verdict::Wait(Some(since + HEAD_START));
                }
                Some(since) if matches!(furthest, Some((_, Phase::Ready))) && now < since + LANE_TIMEOUT => {
                    return Verdict::Wait(Some(since + LANE_TIMEOUT));
                }
                _ => {}
            }
            match furthest {
                Some((link, Phase::Ready)) => {
                    answered = Some(link);
                    break;
                }
                // It has reached the very peer, which will answer whenever it polls.
                Some((link, Phase::Handshake))
                    if self.link(link).opened_here && model.has(DeviceFlags::SAME_HOST) && !is_pending =>
                {
                    return Verdict::Wait(None);
                }
                // A relayed link that is being set up either comes up, or is given up by its plugin.
                Some(_) if model.has(DeviceFlags::RELAYED) && !is_pending => return Verdict::Wait(None),
                Some(_) if is_pending => {}
                Some(_) => verdict = Verdict::Wait(None),
                None if model.has(DeviceFlags::RELAYED) && !has_answer => {}
                None if is_pending && now < next_start => verdict = Verdict::Wait(Some(next_start)),
                None => {
                    let is_relayed = model.has(DeviceFlags::RELAYED);
                    if self.endpoints.open_link(key, lane, false).is_some() {
                        if is_relayed && !is_pending {
                            return Verdict::Wait(None);
                        }
                        next_start = now + HEAD_START;
                        verdict = Verdict::Wait(None);
                    }
                }
            }
        }
        if silent_since.is_some() && answered.is_none() {
            return Verdict::Wait(None);
        }
        if let Some(attempt) = self.attempt(key) {
            attempt.next_start = next_start;
        }

        let last_resort = self
            .endpoints
            .transport
            .get(dialled)
            .filter(|link| link.lane().is_some_and(|lane| self.endpoints.carries_data(key, lane)));
        match (answered.or(last_resort.map(|_| dialled)), verdict, lane_deadline) {
            (Some(_), Verdict::Wait(until), Some(ends)) if now < ends => {
                Verdict::Wait(Some(until.map_or(ends, |it| it.min(ends))))
            }
            (Some(link), ..) => Verdict::Start(link),
            (None, verdict, _) => verdict,
        }
    }

    /// The lanes that are not disabled, cheapest first. Workers differ in which of equal adapters they put first.
    pub(super) fn candidates(&self, key: EndpointKey) -> Vec<Lane> {
        let (endpoints, peers) = (&*self.endpoints, self.endpoints.count() as f64);
        let ours = |lane: &Lane| &endpoints.transport.ports[lane.sender.into()].model;
        let price = |device: &DeviceModel| {
            let bytes = if device.has(DeviceFlags::NETWORK) { TYPICAL_FRAME } else { 0.0 };
            device.on_host(Operation::FRAMES).map_or((f64::MAX, 0.0), |it| {
                (it.latency_ns + it.overhead_ns + it.per_peer_ns * peers + bytes / it.bandwidth_gbs, -it.bandwidth_gbs)
            })
        };
        let cost = |lane: &Lane| {
            let (own, tie) = price(ours(lane));
            let theirs =
                endpoints[key].peer.side.as_ref().and_then(|side| side.devices.get(usize::from(lane.receiver)));
            let far_end = theirs.filter(|it| it.has(DeviceFlags::NETWORK)).map_or(own, |it| price(it).0);
            let port = endpoints[key].peer.contact.port(lane.receiver);
            let is_across =
                ours(lane).has(DeviceFlags::NETWORK) && port.is_some_and(|it| *it.device != *ours(lane).name);
            (own.max(far_end) + if is_across { ACROSS_RAILS_NS } else { 0.0 }, tie)
        };
        let mut lanes = endpoints.lanes(key);
        lanes.retain(|&lane| !endpoints[key].is_disabled(lane));
        lanes.sort_by(|a, b| cost(a).partial_cmp(&cost(b)).unwrap_or(std::cmp::Ordering::Equal));
        let are_equal = |a: &Lane, b: &Lane| {
            ours(a).has(DeviceFlags::RELAYED) && ours(a).plugin == ours(b).plugin && cost(a) == cost(b)
        };
        for equals in lanes.chunk_by_mut(are_equal) {
            equals.rotate_left((endpoints.contact().worker % equals.len() as u64) as usize);
        }
        // The networks that connect by address take turns, so that one that drops everything holds no other up for long.
        let takes_turns = |lane: &Lane| ours(lane).has(DeviceFlags::NETWORK) && !ours(lane).has(DeviceFlags::RELAYED);
        let (mut counts, mut in_turn) = (Map::<&str, usize>::default(), Vec::new());
        for lane in lanes.iter().filter(|lane| takes_turns(lane)) {
            in_turn.push((*counts.entry(&ours(lane).plugin).and_modify(|count| *count += 1).or_default(), *lane));
        }
        in_turn.sort_by_key(|&(turn, _)| turn);
        lanes.iter_mut().filter(|lane| takes_turns(lane)).zip(in_turn).for_each(|(place, (_, lane))| *place = lane);
        lanes
    }
}
