//! Short messages that leave before their endpoint is open, so that a first send need not wait for the peer to poll.
//!
//! That is possible on a link within the host, which is up without the peer's help. Nobody knows yet which link will be
//! the control lane, so every candidate carries every early message, and the receiver takes each the first time it comes.
//! The receiver acknowledges them before it can reply, so that a send completes before its reply's callback runs.

use std::collections::VecDeque;

use laneway_plugin_api::DeviceFlags;
use serde::{Deserialize, Serialize};

use super::{Pair, Wiring};
use crate::endpoint::{Message, Operation};
use crate::key::{EndpointKey, LinkKey};
use crate::message::{Envelope, cost_of};
use crate::request::State;
use crate::transport::{Packet, Phase};
use crate::wire::{self, Bytes, Control, Kind, Place, Violation};

/// The most bytes of one early message, and the most that those of one endpoint cost.
const LONGEST: usize = 16 << 10;
const BUDGET: u64 = 256 << 10;
/// How many series a worker remembers beyond its endpoints, for a link that is accepted late.
const REMEMBERED: usize = 1024;

/// What leads an early message's header and payload, which are all in the packet's prefix.
#[derive(Serialize, Deserialize)]
struct Lead {
    kind: u8,
    header: u32,
    place: Place,
    /// How far its sender has taken the receiver's own.
    taken: Place,
}

/// The sender's side, until the endpoint opens.
#[derive(Default)]
pub(super) struct Early {
    series: u64,
    /// Each with its word.
    packets: Vec<(u64, Bytes)>,
    spent: u64,
    /// The links that have been given them all.
    carriers: Vec<LinkKey>,
}

/// How far the newest series had come.
pub(super) type Series = VecDeque<Place>;

fn is_early_kind(kind: Kind) -> bool {
    matches!(kind, Kind::TAGGED | Kind::ACTIVE | Kind::STREAM)
}

impl Early {
    fn can_take(&self, Message { kind, header, data, .. }: &Message) -> bool {
        let length = header.len().saturating_add(data.length);
        is_early_kind(*kind) && data.is_host() && length <= LONGEST && self.spent + cost_of(length) <= BUDGET
    }

    /// Adds a message, and returns its packet's prefix.
    fn take(&mut self, Message { kind, word, header, data, .. }: &Message, taken: Place) -> crate::Result<Bytes> {
        let place = Place { series: self.series, count: self.packets.len() as u32 };
        let mut prefix = wire::encode(&Lead { kind: kind.0, header: header.len() as u32, place, taken });
        prefix.extend_from_slice(header);
        prefix.extend_from_slice(&data.to_vec(0, data.length)?);
        self.spent += cost_of(header.len() + data.length);
        self.packets.push((*word, prefix.clone()));
        Ok(prefix)
    }
}

/// With its header and its payload.
type EarlyMessage<'p> = (Envelope, &'p [u8], &'p [u8]);

impl Wiring<'_> {
    pub fn allow_early(&mut self) {
        self.state.sends_early = true;
    }

    /// The user has connected. If that is not over yet, messages may go early.
    pub(super) fn begin_early(&mut self, key: EndpointKey) {
        let endpoint = &self.endpoints[key];
        let is_new = endpoint.is_connecting() && !endpoint.is_loop && self.state.pairs[key].early.is_none();
        // A peer turns links away while the two's last pair of endpoints is still ending there.
        if self.state.sends_early && is_new && !self.endpoints.has_ended_with(endpoint.id.origin) {
            self.state.pairs[key].early =
                Some(Box::new(Early { series: self.state.next_serial(), ..Early::default() }));
            for link in endpoint.links.clone() {
                if self.link(link).is_ready()
                    || (self.link(link).opened_here && self.link(link).phase == Phase::Handshake)
                {
                    self.carry_early(key, link);
                }
            }
        }
    }

    /// This side's hello or welcome has been queued on a link.
    pub(super) fn carry_early(&mut self, key: EndpointKey, link: LinkKey) {
        let is_sure =
            !self.link(link).is_bulk && (self.link(link).is_ready() || self.link_has(link, DeviceFlags::SAME_HOST));
        if let Some(early) = self.state.pairs[key].early.as_mut().filter(|it| is_sure && !it.carriers.contains(&link)) {
            early.carriers.retain(|&carrier| self.endpoints.transport.get(carrier).is_some());
            early.carriers.push(link);
            for (word, prefix) in early.packets.clone() {
                self.endpoints.transport.send(link, Packet::new(Kind::EARLY, word, prefix));
            }
        }
    }

    /// Sends the first messages of an endpoint's queue, as far as they can go early.
    ///
    /// One that has gone stays in the queue as a marker, until it has left on every link or on the control lane.
    pub fn send_early(&mut self, key: EndpointKey) {
        let (requests, endpoints) = (&self.state.requests, &mut *self.endpoints);
        let Some(Pair { early: Some(early), early_taken, early_sent, .. }) = self.state.pairs.get_mut(key) else {
            return;
        };
        loop {
            early
                .carriers
                .retain(|&link| endpoints.transport.get(link).is_some_and(|it| it.is_open() && it.endpoint == key));
            if let Some(&first) = early.carriers.first().filter(|_| !early.packets.is_empty()) {
                endpoints.set_early_link(key, first);
            }
            let is_local = |&link: &LinkKey| endpoints.transport.port_of(link).model.has(DeviceFlags::SAME_HOST);
            if !early.carriers.iter().any(is_local)
                || early.carriers.iter().any(|&link| endpoints.transport[link].has_output())
            {
                return;
            }
            match endpoints.dequeue(key) {
                Some((request, Operation::Marker)) => requests.finish(request, Ok(())),
                Some((request, Operation::Message(message))) if early.can_take(&message) => {
                    match early.take(&message, *early_taken) {
                        Ok(prefix) => {
                            *early_sent = (Place { series: early.series, count: early.packets.len() as u32 }, request);
                            endpoints.count_message(key, false, message.data.length);
                            requests.set_state(request, State::SentEarly(key));
                            endpoints.put_back(key, request, Operation::Marker);
                            for &link in &early.carriers {
                                endpoints.transport.send(link, Packet::new(Kind::EARLY, message.word, prefix.clone()));
                                endpoints.transport.write(link);
                            }
                        }
                        Err(error) => requests.finish(request, Err(error)),
                    }
                }
                Some((request, operation)) => return endpoints.put_back(key, request, operation),
                None => return,
            }
        }
    }

    /// Tells the peer how far its early messages have been taken, if any has and the endpoint is open.
    pub(super) fn acknowledge_early(&mut self, key: EndpointKey) {
        if let Some(pair) = self.state.pairs.get(key).filter(|pair| pair.early_taken.count > 0) {
            self.endpoints.send_control(key, &Control::TookEarly(pair.early_taken));
        }
    }

    /// A message that the peer has taken need not wait to leave on the other links.
    pub fn on_early_taken(&mut self, key: EndpointKey, taken: Place) {
        let Some((_, request)) = self.state.pairs.get(key).map(|pair| pair.early_sent).filter(|it| it.0 == taken)
        else {
            return;
        };
        match self.state.requests.state(request) {
            State::SentEarly(_) => self.endpoints.end_queued(key, request, Ok(())),
            _ => self.state.requests.finish(request, Ok(())),
        }
    }

    /// Returns an early message with its header and payload, unless another link has brought it already.
    pub fn on_early<'p>(
        &mut self,
        key: EndpointKey,
        word: u64,
        prefix: &'p [u8],
    ) -> Result<Option<EarlyMessage<'p>>, Violation> {
        let (Lead { kind, header, place, taken }, bytes) = wire::decode(prefix)?;
        self.on_early_taken(key, taken);
        let Some(pair) = self.state.pairs.get_mut(key) else { return Ok(None) };
        let is_sane =
            is_early_kind(Kind(kind)) && bytes.len() <= LONGEST && (header == 0 || Kind(kind) == Kind::ACTIVE);
        let parts = bytes.split_at_checked(header as usize).filter(|_| is_sane);
        let (header, payload) = parts.ok_or(Violation("an early message makes no sense"))?;
        // It needs no credit, so only this bounds what senders that connect again and again can leave here.
        if !self.endpoints.is_within_cap(3) {
            return Err(Violation("it sends early to a worker that is far beyond its `unexpected_limit`"));
        }
        let at = self.state.series.iter().position(|known| known.series == place.series);
        let known = at.map(|at| self.state.series[at]).into_iter().chain([pair.early_taken]);
        if known.filter(|it| it.series == place.series).map(|it| it.count).max().unwrap_or(0) != place.count {
            return Ok(None);
        }
        pair.early_taken = Place { count: place.count.saturating_add(1), ..place };
        self.state.series.remove(at.unwrap_or(REMEMBERED - 1));
        self.state.series.push_front(pair.early_taken);
        self.endpoints.count_message(key, true, payload.len());
        self.acknowledge_early(key);
        Ok(Some((Envelope::eager(self.endpoints[key].id, Kind(kind), word, payload.len()), header, payload)))
    }
}
