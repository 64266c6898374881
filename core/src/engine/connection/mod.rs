//! A connection: what stands behind the endpoints of two workers, whichever of them connected.
//!
//! Two workers have at most one connection by address on each channel, and one more for each that goes through a
//! listener. Only libucp uses a channel other than the first.
//!
//! | Stage | Files |
//! |---|---|
//! | Meeting | `attempt`, `race`, `handshake`, `admission`, `relay`, `early`; by socket address, `listener`, `dial` and `shared_key` |
//! | In use | `queue`, `credit`, `control`, `lanes`, `adapters`, `planning`, `strikes`, `counters` |
//! | Ending | `close`, `failure`, `bygones` |

mod adapters;
mod admission;
mod attempt;
mod bygones;
mod close;
mod control;
mod counters;
mod credit;
mod dial;
mod early;
mod failure;
mod fast;
mod handshake;
mod haste;
mod lanes;
mod listener;
mod planning;
mod queue;
mod race;
mod relay;
mod shared_key;
mod strikes;

use std::collections::VecDeque;
use std::sync::Arc;

pub(super) use admission::Strangers;
use attempt::Attempt;
pub(super) use bygones::Bygones;
use counters::Tally;
pub use counters::{Counters, LaneCounters};
use credit::{Allowance, Credit};
pub(super) use credit::{Room, cost_of};
use early::Early;
pub(super) use early::EarlySeries;
use laneway_plugin_api::host::Sender;
pub(crate) use listener::Knock;
pub(super) use listener::Listeners;
use planning::Plans;
pub(super) use planning::{Planning, Query};
pub(super) use queue::{Message, Operation, Way};
pub(super) use shared_key::Proving;
use slotmap::Key;
use smallvec::SmallVec;

use super::operations::{Order, Question, Stream};
use super::transfer::Announced;
use super::{EndpointKey, Engine, LinkKey, RequestKey};
use crate::address::Contact;
use crate::planner::{Lane, Side};
use crate::{Error, Map, Result};

use crate::key::EndpointId;

/// All that a small send needs.
#[derive(Default)]
pub(super) struct Fast {
    /// Shorter payloads go straight to the plugin. Zero while anything must go first.
    pub below: usize,
    pub port: usize,
    pub sender: Sender,
}

pub(super) enum Phase {
    Connecting(Box<Attempt>),
    Open,
    /// This side has asked to close, and sends nothing new until it hears the answer.
    Closing,
    Failed(Error),
}

#[derive(Default)]
struct Peer {
    contact: Contact,
    /// These two come with its hello or welcome.
    side: Option<Arc<Side>>,
    number: Option<u64>,
    /// From its listener's user.
    private_data: Vec<u8>,
}

pub(super) struct Connection {
    pub fast: Fast,
    pub id: EndpointId,
    pub phase: Phase,
    credit: Credit,
    pub allowance: Allowance,
    pub sent: Tally,
    pub received: Tally,
    /// Bytes of pieces sent and received on each lane, this side being the sender.
    lane_bytes: Vec<(Lane, [u64; 2])>,

    number: u64,
    peer: Peer,
    /// It came through a listener.
    is_private: bool,
    /// It leads from this worker to itself, so that both ends of each link are here.
    is_loop: bool,
    /// This side chooses the control lane.
    leads: bool,
    links: SmallVec<[LinkKey; 2]>,
    /// The control lane's link, out and in. They differ only in a loop.
    pub control: LinkKey,
    inbound: LinkKey,
    /// The control lane, this side being the sender.
    lane: Option<Lane>,
    links_named: u32,
    plans: Plans,
    closure: close::Closure,
    /// Present while messages may go early. The other is how far the peer's have been taken.
    early: Option<Box<Early>>,
    early_taken: early::Place,
    /// Requests that fail once nothing more can be sent.
    watchers: Vec<RequestKey>,

    /// Operations that have yet to start, in order, and how many of them were cancelled.
    waiting: VecDeque<(RequestKey, Operation)>,
    cancelled: usize,
    /// Sends and fetches under way, and how many of the sends are on offer unasked.
    pub transfers: usize,
    pub early_offers: usize,
    /// The peer's sends, by its id, from their announcement until they are finished.
    pub announced: Map<u64, Announced>,
    /// Gets, atomics and synchronous sends that await an answer.
    pub questions: Map<RequestKey, Question>,
    pub order: Order,
    pub stream: Stream,
    /// A receive has named this peer at some time.
    pub was_named: bool,
}

impl Connection {
    /// Whether nothing that this side began, or has matched, is under way.
    pub fn is_idle(&self) -> bool {
        self.waiting.len() == self.cancelled
            && self.transfers == 0
            && self.questions.is_empty()
            && self.order.is_idle()
            && self.early.as_ref().is_none_or(|early| early.leaving.is_none())
    }

    /// Whether nothing is under way but transfers, and synchronous sends that wait to be matched.
    fn only_awaits_matches(&self) -> bool {
        self.waiting.len() == self.cancelled
            && self.order.is_idle()
            && self.questions.values().all(|question| matches!(question, Question::Match))
    }

    /// Which of the two workers' connections by address it is.
    fn channel(&self) -> u32 {
        if self.is_private { 0 } else { self.id.origin.wrapping_sub(self.peer.contact.worker) as u32 }
    }

    fn is_connecting(&self) -> bool {
        matches!(self.phase, Phase::Connecting(_))
    }

    pub fn has_queue(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl Engine {
    /// One that comes through a listener has no channel.
    fn add_connection(&mut self, contact: Contact, channel: Option<u32>, attempt: Attempt) -> Result<EndpointKey> {
        let is_private = channel.is_none();
        let origin = channel.map_or_else(crate::secret, |channel| Ok(contact.origin(channel)))?;
        let (number, allowance) = (self.next_serial(), self.room.admit());
        let is_loop = !is_private && contact.worker == self.contact.worker;
        let key = self.connections.insert_with_key(|key| Connection {
            fast: Fast::default(),
            id: EndpointId { key, handle: number, origin },
            leads: false,
            phase: Phase::Connecting(Box::new(attempt)),
            credit: Credit::default(),
            allowance,
            sent: Tally::default(),
            received: Tally::default(),
            lane_bytes: Vec::new(),
            number,
            peer: Peer { contact, ..Peer::default() },
            is_private,
            is_loop,
            links: SmallVec::new(),
            control: LinkKey::null(),
            inbound: LinkKey::null(),
            lane: None,
            links_named: 0,
            plans: Plans::default(),
            closure: close::Closure::default(),
            early: None,
            early_taken: early::Place::default(),
            watchers: Vec::new(),
            // A queue's first growth is to four, which most of many peers never need.
            waiting: VecDeque::with_capacity(1),
            cancelled: 0,
            transfers: 0,
            early_offers: 0,
            announced: Map::default(),
            questions: Map::default(),
            order: Order::default(),
            stream: Stream::default(),
            was_named: false,
        });
        self.by_number.insert(number, key);
        if !is_private {
            self.by_peer.insert(origin, key);
        }
        Ok(key)
    }

    /// The connection behind an endpoint that the user has not closed.
    #[inline(always)]
    pub(super) fn connection(&mut self, id: EndpointId) -> Result<&mut Connection> {
        match self.connections.get_mut(id.key) {
            Some(connection) if connection.id.handle == id.handle => Ok(connection),
            _ => Err(Error::Closed),
        }
    }

    pub fn private_data(&mut self, id: EndpointId) -> Vec<u8> {
        self.connection(id).map(|connection| connection.peer.private_data.clone()).unwrap_or_default()
    }

    /// Forgets a connection that has failed.
    pub(in crate::engine) fn remove_connection(&mut self, key: EndpointKey) {
        let Some(connection) = self.connections.remove(key) else { return };
        self.by_number.remove(&connection.number);
        if self.by_peer.get(&connection.id.origin) == Some(&key) {
            self.by_peer.remove(&connection.id.origin);
        }
    }
}
