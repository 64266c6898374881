//! Choosing the control lane: candidates race, cheapest first, and the leading side picks one.

use laneway_plugin_api::{DeviceFlags, Operation};

use crate::clock::{MILLISECOND, Time};
use crate::engine::{EndpointKey, Engine, LinkKey, link};
use crate::planner::Lane;

/// How long a candidate has to itself before the next one starts.
const HEAD_START: Time = 50 * MILLISECOND;
/// How long a lane that has not answered keeps a worse one that has waiting.
pub(super) const PATIENCE: Time = 250 * MILLISECOND;

/// What a pass over the candidates found.
pub(super) enum Verdict {
    Start(LinkKey),
    /// Wait for an event, or until this time.
    Wait(Option<Time>),
    Hopeless,
}

impl Engine {
    pub(super) fn race(&mut self, key: EndpointKey, now: Time) -> Verdict {
        let has_answer = self.has_ready_link(key);
        let Some(attempt) = self.attempt(key) else { return Verdict::Wait(None) };
        let (dialed, mut next_start) = (attempt.dialed, attempt.next_start);
        let patience_ends = has_answer.then(|| *attempt.first_answer.get_or_insert(now) + PATIENCE);
        let mut verdict = Verdict::Hopeless;
        let mut answered = None;

        for lane in self.candidates(key) {
            if has_answer && !self.carries_data(key, lane) {
                continue;
            }
            let connection = &self.connections[key];
            let model = &self.ports[lane.sender.into()].model;
            // In a loop, the accepted ends are only the far side of this side's own candidates.
            let on_lane = |&link: &LinkKey| {
                let it = &self.links[link];
                link != dialed && it.lane() == Some(lane) && it.is_open() && (it.opened_here || !connection.is_loop)
            };
            let furthest = connection
                .links
                .iter()
                .copied()
                .filter(on_lane)
                .max_by_key(|&link| self.links[link].phase == link::Phase::Ready);
            let is_pending = matches!(verdict, Verdict::Wait(_));
            match furthest.map(|link| (link, self.links[link].phase)) {
                Some((link, link::Phase::Ready)) => {
                    answered = Some(link);
                    break;
                }
                // It has reached the very peer, which will answer whenever it polls.
                Some((_, link::Phase::Greeting)) if model.has(DeviceFlags::SAME_HOST) && !is_pending => {
                    return Verdict::Wait(None);
                }
                // So will one that is being set up, or else its plugin will give up.
                Some(_) if model.has(DeviceFlags::RELAYED) && !is_pending => return Verdict::Wait(None),
                Some(_) if is_pending => {}
                Some(_) => verdict = Verdict::Wait(None),
                None if model.has(DeviceFlags::RELAYED) && !has_answer => {}
                None if is_pending && now < next_start => verdict = Verdict::Wait(Some(next_start)),
                None => {
                    let is_relayed = model.has(DeviceFlags::RELAYED);
                    if self.open_link(key, lane, false).is_some() {
                        if is_relayed && !is_pending {
                            return Verdict::Wait(None);
                        }
                        next_start = now + HEAD_START;
                        verdict = Verdict::Wait(None);
                    }
                }
            }
        }
        if let Some(attempt) = self.attempt(key) {
            attempt.next_start = next_start;
        }

        let last_resort =
            self.links.get(dialed).filter(|link| link.lane().is_some_and(|lane| self.carries_data(key, lane)));
        match (answered.or(last_resort.map(|_| dialed)), verdict, patience_ends) {
            (Some(_), Verdict::Wait(until), Some(ends)) if now < ends => {
                Verdict::Wait(Some(until.map_or(ends, |it| it.min(ends))))
            }
            (Some(link), ..) => Verdict::Start(link),
            (None, verdict, _) => verdict,
        }
    }

    /// The lanes that are not struck out, cheapest first.
    pub(super) fn candidates(&self, key: EndpointKey) -> Vec<Lane> {
        let cost = |lane: &Lane| {
            let frames = self.ports[lane.sender.into()].model.on_host(Operation::FRAMES);
            frames.map_or((f64::MAX, 0.0), |it| {
                (it.latency_ns + it.overhead_ns + it.per_peer_ns * self.connections.len() as f64, -it.bandwidth_gbs)
            })
        };
        let mut lanes = self.lanes(key);
        lanes.retain(|&lane| !self.connections[key].plans.is_struck(lane));
        lanes.sort_by(|a, b| cost(a).partial_cmp(&cost(b)).unwrap_or(std::cmp::Ordering::Equal));
        lanes
    }
}
