//! The link to the one adapter that does a region's atomics.

use std::sync::Arc;

use laneway_plugin_api::{self as plugin, Class, Operation};

use super::{Endpoints, NoLink};
use crate::error::printable;
use crate::key::{EndpointKey, LinkKey};
use crate::memory::Adapters;
use crate::planner::Lane;
use crate::{Error, Rejection};

/// The channel of the endpoint by which a worker relays its peers' atomics to itself. Its user never sees that one.
pub(crate) const RELAYS: u32 = u32::MAX;

impl Endpoints {
    /// The key by which this lane's adapter at the peer reaches a region.
    pub fn key_on(&self, key: EndpointKey, lane: Lane, adapters: &Adapters) -> Option<plugin::Key> {
        let theirs = self.all[key].peer.contact.port(lane.receiver)?;
        adapters.key_on(&theirs.plugin, &theirs.device)
    }

    /// The link, and the region's key there.
    pub fn link_for_atomics(
        &mut self,
        key: EndpointKey,
        adapters: &Adapters,
        width: u8,
    ) -> Result<(LinkKey, plugin::Key), NoLink> {
        let mut lanes = self.lanes(key);
        lanes.sort_by_key(|&lane| self.all[key].lane != Some(lane));
        for lane in lanes {
            let (ours, theirs) =
                (&self.transport.ports[lane.sender.into()], self.all[key].peer.contact.port(lane.receiver));
            let takes = |it: &plugin::Capability| (it.min_size..=it.max_size).contains(&width.into());
            let suits = theirs.is_some_and(|port| Some(&*port.device) == adapters.atomics.as_deref())
                && ours.model.serving(Operation::ATOMIC, Class::HOST, adapters.class).any(takes);
            let Some(remote_key) = self.key_on(key, lane, adapters).filter(|_| suits) else { continue };
            match self.sole_link_on(key, lane) {
                Err(NoLink::Unreachable) => {}
                found => return found.map(|link| (link, remote_key)),
            }
        }
        Err(NoLink::Unreachable)
    }

    /// Starts the link now, or once the endpoint is open, so that the first atomic finds it up.
    pub fn prepare_for_atomics(&mut self, key: EndpointKey, adapters: Arc<Adapters>) {
        if self.all[key].is_connecting() {
            self.all[key].routes.wanted_atomics = Some(adapters);
        } else {
            let _ = self.link_for_atomics(key, &adapters, 8);
        }
    }

    pub fn note_relaying(&mut self, key: EndpointKey, adapters: &Adapters) {
        if !std::mem::replace(&mut self.all[key].routes.relays_atomics, true) {
            let what = format!("the adapter {} that does a peer's atomics", name(adapters));
            self.note_fallback(key, what, "no lane here reaches it, so the peer must poll to relay them");
        }
    }

    pub fn no_route_for_atomics(&self, key: EndpointKey, adapters: &Adapters) -> Error {
        let (adapter, lanes) = (name(adapters), Rejection::list(&self.unusable_lanes(key)));
        Error::NoRoute(format!("an atomic to the adapter {adapter}, which does all on this region:{lanes}").into())
    }
}

fn name(adapters: &Adapters) -> String {
    printable(adapters.atomics.as_deref().unwrap_or_default())
}
