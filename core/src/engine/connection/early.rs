//! Short messages that leave before their connection is open, so that a first send need not wait for the peer to poll.
//!
//! That is possible on a link within the host, which is up without the peer's help. Nobody knows yet which link will be
//! the control lane, so every candidate carries every early message, and the receiver takes each the first time it comes.

use std::collections::VecDeque;

use laneway_plugin_api::DeviceFlags;
use serde::{Deserialize, Serialize};

use super::{Connection, Message, Operation, cost_of};
use crate::engine::link::{Owner, Packet, Phase};
use crate::engine::{Arrival, EndpointKey, Engine, LinkKey, RequestKey};
use crate::request::State;
use crate::wire::{self, Bytes, Kind, Violation};

/// The most bytes of one early message, and the most that those of one connection cost.
const LONGEST: usize = 16 << 10;
const BUDGET: u64 = 256 << 10;
/// How many series a worker remembers beyond its connections, for a link that is accepted late.
const REMEMBERED: usize = 1024;

/// What leads an early message's header and payload, which are all in the packet's prefix.
#[derive(Serialize, Deserialize)]
struct Lead {
    kind: u8,
    header: u32,
    place: Place,
}

/// A sender's series of early messages, and a count within it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::engine) struct Place {
    series: u64,
    count: u32,
}

/// The sender's side, until the connection opens.
#[derive(Default)]
pub(super) struct Early {
    series: u64,
    /// Each with its word.
    packets: Vec<(u64, Bytes)>,
    spent: u64,
    /// The links that have been given them all.
    carriers: Vec<LinkKey>,
    /// The send whose message is still queued on one of those.
    pub leaving: Option<RequestKey>,
}

/// How far the newest series had come.
#[derive(Default)]
pub(in crate::engine) struct EarlySeries(VecDeque<Place>);

impl EarlySeries {
    /// Notes that a series has come as far as `next`, if that `is_next` after the count known so far. Says whether it is.
    fn raise(&mut self, next: Place, is_next: impl Fn(u32) -> bool) -> bool {
        let at = self.0.iter().position(|known| known.series == next.series);
        if !is_next(at.map_or(0, |at| self.0[at].count)) {
            return false;
        }
        self.0.remove(at.unwrap_or(REMEMBERED - 1));
        self.0.push_front(next);
        true
    }
}

fn is_early_kind(kind: Kind) -> bool {
    matches!(kind, Kind::TAGGED | Kind::ACTIVE | Kind::STREAM)
}

fn can_go_early(Message { kind, header, data, .. }: &Message) -> bool {
    is_early_kind(*kind) && data.is_host() && header.len().saturating_add(data.length) <= LONGEST
}

impl Connection {
    /// The best link that has taken early messages, if any has.
    pub(super) fn early_carrier(&self) -> Option<LinkKey> {
        self.early.as_ref().filter(|early| !early.packets.is_empty())?.carriers.first().copied()
    }
}

impl Engine {
    /// The user has connected. If that is not over yet, messages may go early.
    pub(super) fn begin_early(&mut self, key: EndpointKey) {
        let connection = &self.connections[key];
        let is_new = connection.is_connecting() && !connection.is_loop && connection.early.is_none();
        // A peer turns links away while the two's last connection is still ending there.
        if !self.sends_early || !is_new || self.bygones.has_origin(connection.id.origin) {
            return;
        }
        let (links, series) = (connection.links.clone(), self.next_serial());
        self.connections[key].early = Some(Box::new(Early { series, ..Early::default() }));
        for link in links {
            if matches!(self.links[link].phase, Phase::Greeting | Phase::Ready) {
                self.carry_early(key, link);
            }
        }
    }

    /// This side's hello or welcome has been queued on a link.
    pub(super) fn carry_early(&mut self, key: EndpointKey, link: LinkKey) {
        let it = &self.links[link];
        let is_sure = it.phase == Phase::Ready || self.ports[it.port].model.has(DeviceFlags::SAME_HOST);
        let early = self.connections.get_mut(key).and_then(|connection| connection.early.as_mut());
        let Some(early) = early.filter(|early| is_sure && !it.is_bulk && !early.carriers.contains(&link)) else {
            return;
        };
        early.carriers.retain(|&carrier| self.links.contains_key(carrier));
        early.carriers.push(link);
        for (word, prefix) in early.packets.clone() {
            self.push(link, Packet::new(Kind::EARLY, word, prefix));
        }
    }

    /// Sends the first messages of a connection's queue, as far as they can go early.
    pub(super) fn send_early(&mut self, key: EndpointKey) {
        while let Some(connection) = self.connections.get_mut(key)
            && let Some(early) = &mut connection.early
        {
            early.carriers.retain(|&link| self.links.get(link).is_some_and(|it| it.is_open() && it.connection == key));
            let is_local = |&link: &LinkKey| self.ports[self.links[link].port].model.has(DeviceFlags::SAME_HOST);
            if !early.carriers.iter().any(is_local) || early.carriers.iter().any(|&link| self.links[link].has_output())
            {
                return;
            }
            if let Some(request) = early.leaving.take() {
                self.requests.finish(request, Ok(()));
                continue;
            }
            let Some((request, Operation::Message(message))) = connection.waiting.front() else { return };
            let (request, cost) = (*request, cost_of(message.header.len() + message.data.length));
            if self.requests.state(request) == State::Done {
                connection.waiting.pop_front();
                connection.cancelled -= 1;
                continue;
            }
            if !can_go_early(message) || early.spent + cost > BUDGET {
                return;
            }
            let place = Place { series: early.series, count: early.packets.len() as u32 };
            let mut prefix = wire::encode(&Lead { kind: message.kind.0, header: message.header.len() as u32, place });
            let (word, payload) = (message.word, message.data.to_vec(0, message.data.length));
            prefix.extend_from_slice(&message.header);
            connection.waiting.pop_front();
            let payload = match payload {
                Ok(payload) => payload,
                Err(error) => {
                    self.requests.finish(request, Err(error));
                    continue;
                }
            };
            prefix.extend_from_slice(&payload);
            connection.sent.messages += 1;
            connection.sent.eager_bytes += payload.len() as u64;
            (early.spent, early.leaving) = (early.spent + cost, Some(request));
            early.packets.push((word, prefix.clone()));
            // No link has its buffer, but it is past taking back.
            self.requests.set_state(request, State::Leaving(LinkKey::default()));
            for link in early.carriers.clone() {
                self.push(link, Packet::new(Kind::EARLY, word, prefix.clone()));
                self.pump(link);
            }
        }
    }

    /// The connection has opened, and its control lane has all the early messages.
    pub(super) fn end_early(&mut self, key: EndpointKey) {
        let connection = &mut self.connections[key];
        if let Some(request) = connection.early.take().and_then(|early| early.leaving) {
            let control = connection.control;
            self.requests.set_state(request, State::Leaving(control));
            self.push(control, Packet::marker(Owner::Request(request)));
        }
    }

    pub(in crate::engine) fn on_early(&mut self, key: EndpointKey, word: u64, prefix: &[u8]) -> Result<(), Violation> {
        let Some(connection) = self.connections.get_mut(key) else { return Ok(()) };
        let (Lead { kind, header, place }, bytes) = wire::decode(prefix)?;
        let length =
            bytes.len().checked_sub(header as usize).filter(|_| is_early_kind(Kind(kind)) && bytes.len() <= LONGEST);
        let length = length.ok_or(Violation("an early message makes no sense"))?;
        if header > 0 && Kind(kind) != Kind::ACTIVE {
            return Err(Violation("an early message makes no sense"));
        }
        // It needs no credit, so only this bounds what senders that connect again and again can leave here.
        if !self.room.is_within(3) {
            return Err(Violation("it sends early to a worker that is far beyond its `unexpected_limit`"));
        }
        let taken = Some(connection.early_taken).filter(|it| it.series == place.series).map_or(0, |it| it.count);
        let next = Place { count: place.count.saturating_add(1), ..place };
        if self.early_series.raise(next, |known| known.max(taken) == place.count) {
            connection.early_taken = next;
            connection.received.messages += 1;
            connection.received.eager_bytes += length as u64;
            let mut arrival = Arrival::eager(connection.id, Kind(kind), word, length, Bytes::from_slice(bytes));
            arrival.header = header;
            self.charge(&mut arrival);
            self.arrive(arrival);
        }
        Ok(())
    }
}
