//! Links that come up only through set-up messages, which travel over a link that is up already.

use laneway_plugin_api::DeviceFlags;

use crate::engine::link::{self, Link};
use crate::engine::{EndpointKey, Engine, LinkKey};
use crate::error::printable;
use crate::planner::Lane;
use crate::wire::{Control, Setup, SetupStep, Violation};

impl Engine {
    /// Sends a plugin's set-up message to the other end of its link.
    pub(in crate::engine) fn relay_setup(&mut self, key: LinkKey, message: &[u8]) {
        let Some(link) = self.links.get_mut(key) else { return };
        let is_first = !std::mem::replace(&mut link.was_relayed, true);
        let step = if is_first { SetupStep::First(message.into()) } else { SetupStep::Next(message.into()) };
        let Some((connection, setup)) = link.setup(step) else { return };
        if !self.relay(connection, setup) {
            self.break_link(key, "no link is left to set it up");
        }
    }

    /// Tells the peer that a link has ended before it was ready. Its adapter may never notice.
    pub(super) fn relay_loss(&mut self, link: &Link, reason: &str) {
        if let Some((connection, setup)) = link.setup(SetupStep::Failed(reason.into())).filter(|_| link.was_relayed) {
            self.relay(connection, setup);
        }
    }

    /// A link that may have had set-up messages on it is lost. Those that this side was setting up have to start again.
    pub(super) fn give_up_setups(&mut self, key: EndpointKey) {
        const REASON: &str = "a message that set it up may be lost";
        for link in self.connections[key].links.clone() {
            let it = &self.links[link];
            let is_unfinished = it.opened_here && it.was_relayed && it.is_open() && it.phase != link::Phase::Ready;
            if let Some((_, setup)) = it.setup(SetupStep::Failed(REASON.into())).filter(|_| is_unfinished) {
                self.relay(key, setup);
                self.discard_link(link, REASON);
            }
        }
    }

    fn relay(&mut self, key: EndpointKey, setup: Setup) -> bool {
        let Some(connection) = self.connections.get(key) else { return true };
        let mut carriers = [connection.control].into_iter().chain(connection.links.iter().copied());
        let carrier = carriers.find(|&link| self.links.get(link).is_some_and(|link| link.phase == link::Phase::Ready));
        carrier.map(|carrier| self.tell_on(carrier, &Control::Setup(setup))).is_some()
    }

    pub(super) fn on_setup(&mut self, key: EndpointKey, setup: Setup) -> Result<(), Violation> {
        let Setup { name, lane, from_opener, step } = setup;
        let (lane, port): (Lane, usize) = (lane.reversed(), lane.receiver.into());
        if !self.is_lane(key, lane) || !self.ports[port].model.has(DeviceFlags::RELAYED) {
            return Err(Violation("a set-up message is for no relayed lane"));
        }
        let is_it = |link: &Link| link.name == name && link.lane() == Some(lane) && link.opened_here != from_opener;
        let known = self.connections[key].links.iter().copied().find(|&link| is_it(&self.links[link]));
        match (step, known) {
            (SetupStep::First(message), _) => match self.ports.make_link(port, |plugin| plugin.setup(None, &message)) {
                Ok(id) => {
                    let link = self.add_link(port, id, false);
                    (self.links[link].name, self.links[link].was_relayed) = (name, true);
                    self.attach(key, link, Some(lane.receiver));
                }
                Err(cause) => {
                    self.strike_lane(key, lane, cause.text(), true);
                    self.relay(
                        key,
                        Setup { name, lane, from_opener: false, step: SetupStep::Failed(cause.text().into()) },
                    );
                }
            },
            (SetupStep::Next(message), Some(link)) => {
                if let Err(cause) = self.ports.used(port).setup(Some(self.links[link].id), &message) {
                    self.link_failed(link, &cause);
                }
            }
            (SetupStep::Failed(reason), Some(link)) => {
                self.break_link(link, &format!("at the peer: {}", printable(reason)))
            }
            (_, None) => {}
        }
        Ok(())
    }
}

impl Link {
    fn setup(&self, step: SetupStep) -> Option<(EndpointKey, Setup)> {
        Some((self.connection, Setup { name: self.name, lane: self.lane()?, from_opener: self.opened_here, step }))
    }
}
