//! Learning whether the rails of a fabric are joined.
//!
//! On many clusters each adapter reaches only those of the same name on other hosts. Nothing tells so but a link that stays
//! silent, and to wait for each pair of ports in turn would take many seconds.

use laneway_plugin_api::DeviceFlags;

use super::Endpoints;
use crate::event::Event;
use crate::key::EndpointKey;
use crate::planner::Lane;

const APART: &str = "ports of different names do not seem to reach each other";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Rails {
    #[default]
    Unknown,
    /// A link across them has been set up and stayed silent, and none has ever come up.
    Apart,
    Joined,
}

impl Endpoints {
    /// Whether a lane joins adapters of different names.
    pub fn crosses_rails(&self, key: EndpointKey, lane: Lane) -> bool {
        let ours = &self.transport.ports[lane.sender.into()].model;
        ours.has(DeviceFlags::RELAYED)
            && self.all[key].peer.contact.port(lane.receiver).is_some_and(|theirs| *theirs.device != *ours.name)
    }

    /// Both ends have set a link up on this lane, and nothing has come of it.
    pub fn on_silent_lane(&mut self, key: EndpointKey, lane: Lane) {
        if self.rails != Rails::Joined && self.crosses_rails(key, lane) {
            self.rails = Rails::Apart;
            self.keep_to_rails(key);
        }
    }

    /// Disables the lanes that cross rails, if those seem to be apart and this peer is reached along one.
    pub(super) fn keep_to_rails(&mut self, key: EndpointKey) {
        let is_along = |lane: Lane| {
            self.transport.ports[lane.sender.into()].model.has(DeviceFlags::NETWORK) && !self.crosses_rails(key, lane)
        };
        if self.rails == Rails::Apart && self.all[key].lane.is_some_and(is_along) {
            let mut lanes = self.lanes(key);
            let is_named_alike = |lane: &Lane| {
                self.transport.ports[lane.sender.into()].model.has(DeviceFlags::RELAYED)
                    && !self.crosses_rails(key, *lane)
            };
            if lanes.iter().any(is_named_alike) {
                lanes.retain(|&lane| self.crosses_rails(key, lane));
                for lane in lanes {
                    self.disable_lane(key, lane, APART, false);
                }
            }
        }
    }

    /// A link has come up on this lane.
    pub(super) fn on_working_lane(&mut self, key: EndpointKey, lane: Lane) {
        if !self.crosses_rails(key, lane) || std::mem::replace(&mut self.rails, Rails::Joined) != Rails::Apart {
            return;
        }
        for (key, endpoint) in self.all.iter_mut() {
            let doubted = endpoint.routes.lanes.iter().filter(|(_, why)| &**why == APART).map(|&(lane, _)| lane);
            for lane in doubted.collect::<Vec<_>>() {
                _ = endpoint.routes.enable(lane);
            }
            self.events.push(Event::LanesChanged(key));
        }
    }
}
