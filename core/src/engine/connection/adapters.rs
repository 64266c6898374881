//! The lanes that lead to the adapters on which a peer has registered a region.

use laneway_plugin_api::{self as plugin, Class, Operation};

use crate::engine::{EndpointKey, Engine, LinkKey};
use crate::error::printable;
use crate::memory::Adapters;
use crate::planner::{End, Lane};
use crate::{Error, Rejection};

impl Engine {
    /// The key by which this lane's adapter at the peer reaches a region.
    pub(in crate::engine) fn adapter_key(
        &self,
        key: EndpointKey,
        lane: Lane,
        adapters: &Adapters,
    ) -> Option<plugin::Key> {
        let theirs = self.connections[key].peer.contact.port(lane.receiver)?;
        adapters.key_on(&theirs.plugin, &theirs.device)
    }

    /// A link to the adapter that does a region's atomics, and the key there. `None` means that one is coming up.
    pub(in crate::engine) fn link_for_atomics(
        &mut self,
        key: EndpointKey,
        adapters: &Adapters,
        width: u8,
    ) -> crate::Result<Option<(LinkKey, plugin::Key)>> {
        let mut lanes = self.lanes(key);
        lanes.sort_by_key(|&lane| self.connections[key].lane != Some(lane));
        for lane in lanes {
            let connection = &self.connections[key];
            let theirs = connection.peer.contact.port(lane.receiver);
            let mut able = self.ports[lane.sender.into()].model.serving(Operation::ATOMIC, Class::HOST, adapters.class);
            let suits = theirs.is_some_and(|port| Some(&*port.device) == adapters.atomics.as_deref())
                && able.any(|it| (it.min_size..=it.max_size).contains(&width.into()));
            drop(able);
            let Some(remote_key) = self.adapter_key(key, lane, adapters).filter(|_| suits) else { continue };
            // A lane is also struck out while its link is only slow to come up.
            let is_alive = |engine: &Engine| {
                let connection = &engine.connections[key];
                !connection.plans.is_struck(lane)
                    || connection.links.iter().any(|&link| engine.links[link].lane() == Some(lane))
            };
            // No other lane can stand in for this one, so the race does not have the last word.
            let outrun = &mut self.connections[key].plans.retries().outrun;
            let is_retried = outrun.iter().position(|&it| it == lane).map(|at| outrun.swap_remove(at)).is_some();
            match (is_retried || is_alive(self)).then(|| self.link_on(key, lane, End::Sender)) {
                Some(Some((link, _))) => return Ok(Some((link, remote_key))),
                Some(None) if is_alive(self) => return Ok(None),
                _ => {}
            }
        }
        let (adapter, lanes) =
            (printable(adapters.atomics.as_deref().unwrap_or("")), Rejection::list(&self.unusable_lanes(key)));
        Err(Error::NoRoute(
            format!("a {width}-byte atomic to the adapter {adapter}, which does all on this region:{lanes}").into(),
        ))
    }
}
