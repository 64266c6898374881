//! Links that come up only through set-up messages, which travel over a link that is up already.

use laneway_plugin_api::DeviceFlags;

use super::Wiring;
use crate::clock::{self, Time};
use crate::endpoint::LANE_TIMEOUT;
use crate::error::printable;
use crate::event::Timer;
use crate::key::{EndpointKey, LinkKey};
use crate::transport::{Link, Packet, Phase};
use crate::wire::{Control, Setup, SetupStep, Violation};

fn setup_for(link: &Link, step: SetupStep) -> Option<(EndpointKey, Setup)> {
    Some((link.endpoint, Setup { name: link.name, lane: link.lane()?, from_opener: link.opened_here, step }))
}

impl Wiring<'_> {
    /// Sends a plugin's set-up message to the other end of its link.
    pub fn relay_setup(&mut self, link: LinkKey, message: &[u8]) {
        if self.endpoints.transport.get(link).is_some() {
            let is_first = !std::mem::replace(&mut self.handshake(link).was_relayed, true);
            let step = if is_first { SetupStep::First(message.into()) } else { SetupStep::Next(message.into()) };
            if !self.relay(setup_for(self.link(link), step)) {
                self.abort(link, "no link is left to set it up");
            }
        }
    }

    /// Tells the peer that a link has ended before it was ready. Its adapter may never notice.
    pub(super) fn relay_loss(&mut self, link: &Link, reason: &str) {
        self.relay(setup_for(link, SetupStep::Failed(reason.into())));
    }

    /// A link that may have had set-up messages on it is lost. Those that this side was setting up have to start again.
    pub(super) fn give_up_setups(&mut self, key: EndpointKey) {
        const REASON: &str = "a message that set it up may be lost";
        for link in self.endpoints[key].links.clone() {
            if self.link(link).opened_here && self.was_relayed(link) && self.link(link).phase < Phase::Ready {
                self.relay(setup_for(self.link(link), SetupStep::Failed(REASON.into())));
                self.endpoints.discard_link(link, REASON);
            }
        }
    }

    /// The peer has done its part for a link, which should now come up soon.
    fn on_answer(&mut self, key: EndpointKey, link: LinkKey) {
        let is_awaited = self.endpoints.transport.get(link).is_some_and(|it| it.opened_here && it.phase < Phase::Ready);
        if is_awaited && self.handshake(link).answered.is_none() {
            let now = clock::now();
            self.handshake(link).answered = Some(now);
            match self.link(link).is_bulk {
                true => self.state.events.set_timer(Timer::Link(link), Some(now + LANE_TIMEOUT)),
                false => self.advance(key),
            }
        }
    }

    /// When the peer answered the set-up of a link that is not ready yet.
    pub(super) fn silent_since(&self, link: LinkKey) -> Option<Time> {
        self.state.handshakes.get(link)?.answered.filter(|_| self.link(link).phase < Phase::Ready)
    }

    /// Says whether that could be done, or was needless.
    fn relay(&mut self, setup: Option<(EndpointKey, Setup)>) -> bool {
        let Some((endpoint, setup)) = setup.and_then(|(key, setup)| Some((self.endpoints.get(key)?, setup))) else {
            return true;
        };
        let mut carriers = [endpoint.control].into_iter().chain(endpoint.links.clone());
        let carrier = carriers.find(|&link| self.endpoints.transport.get(link).is_some_and(Link::is_ready));
        carrier.map(|carrier| self.endpoints.transport.send(carrier, Packet::control(&Control::Setup(setup)))).is_some()
    }

    pub fn on_setup(
        &mut self,
        key: EndpointKey,
        Setup { name, lane, from_opener, step }: Setup,
    ) -> Result<(), Violation> {
        let (port, lane) = (usize::from(lane.receiver), lane.reversed());
        if !self.endpoints.is_lane(key, lane) || !self.port_has(lane.sender, DeviceFlags::RELAYED) {
            return Err(Violation("a set-up message is for no relayed lane"));
        }
        let is_it = |link: &Link| link.name == name && link.lane() == Some(lane) && link.opened_here != from_opener;
        let known = self.endpoints.links_of(key).find(|(_, link)| is_it(link)).map(|(key, link)| (key, link.id));
        let transport = &mut self.endpoints.transport;
        match (step, known) {
            (SetupStep::First(message), _) => {
                match transport.add_link(port, false, |plugin| plugin.setup(None, &message)) {
                    Ok(link) => {
                        transport.set_name(link, name, false);
                        self.handshake(link).was_relayed = true;
                        self.endpoints.attach(key, link, Some(lane.receiver));
                    }
                    Err(cause) => {
                        self.endpoints.disable_lane(key, lane, cause.text(), true);
                        self.relay(Some((
                            key,
                            Setup { name, lane, from_opener: false, step: SetupStep::Failed(cause.text().into()) },
                        )));
                    }
                }
            }
            (SetupStep::Next(message), Some((link, id))) => {
                if let Err(cause) = transport.ports.used(port).setup(Some(id), &message) {
                    transport.fail(link, &cause);
                }
                self.on_answer(key, link);
            }
            (SetupStep::Failed(reason), Some((link, _))) => {
                self.abort(link, &format!("at the peer: {}", printable(reason)))
            }
            (_, None) => {}
        }
        Ok(())
    }
}
