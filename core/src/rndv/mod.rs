//! Moving a message's payload, for any protocol: eagerly, or by rendezvous along the route that the threshold table names.
//!
//! In a rendezvous the receiver drives, since only it knows both buffers. A staged piece meets the files in this order:
//!
//! | At the sender | At the receiver | |
//! |---|---|---|
//! | `send` | `arrival`, `fetch` | The RTS (ready to send) is sent, and matched. |
//! | | `schedule`, `fetch_piece` | What is missing is routed and cut. Each piece gets a place to land, and an RTR (ready to receive). |
//! | `send_piece`, `staged` | | It is copied into staging memory. |
//! | `send_lane` | `fetch_lane` | It crosses: in a packet, by a put, a get or an offer, or as a block that is lent. |
//! | | `fetch_piece`, `staged` | It is copied out of staging memory. |
//! | `send` | `fetch` | The last piece is in place, and the ATS (acknowledgement to the sender) ends the send. |
//!
//! A payload that goes as one offer needs no piece (`offer`). A hop that refuses is disabled for as far as the refusal
//! reaches, and the receiver routes again what is missing (`refusal`). So it does if a rail falls silent (`watchdog`).

mod arrival;
mod exposure;
mod fetch;
mod fetch_lane;
mod fetch_piece;
mod hops;
mod inspect;
mod offer;
mod refusal;
mod schedule;
mod send;
mod send_lane;
mod send_piece;
mod staged;
mod stalled;
mod watchdog;
mod window;

use std::rc::Rc;

use arrival::RemoteSend;
use exposure::Exposure;
use fetch::Fetch;
pub(crate) use fetch::{Part, Source};
use fetch_piece::FetchPiece;
use send::Send;
use send_piece::SendPiece;
use slotmap::SecondaryMap;
use staged::Staged;
use stalled::{Resource, Stalled, Stalls};

use crate::collections::Grouped;
use crate::endpoint::Endpoints;
use crate::event::{Events, Timer};
use crate::key::{EndpointKey, FetchKey, FetchPieceKey, LinkKey, RequestKey, SendKey, SendPieceKey, id_of};
use crate::memory::Staging;
use crate::message::{Arrival, Store};
use crate::request::Requests;
use crate::transport::Purpose;
use crate::{Context, Error, Map, Result};

#[derive(Default)]
struct Peer {
    /// Its sends, by its id, from their RTS until their ATS.
    sends: Map<u64, RemoteSend>,
    /// How many sends to it are on offer unasked.
    early_offers: usize,
}

pub(crate) struct Transfers {
    pub endpoints: Endpoints,
    peers: SecondaryMap<EndpointKey, Peer>,
    sends: Grouped<EndpointKey, SendKey, Send>,
    send_pieces: Grouped<LinkKey, SendPieceKey, SendPiece>,
    fetches: Grouped<EndpointKey, FetchKey, Fetch>,
    fetch_pieces: Grouped<LinkKey, FetchPieceKey, FetchPiece>,
    windows: SecondaryMap<LinkKey, window::Window>,
    watchdogs: SecondaryMap<LinkKey, watchdog::Watchdog>,
    stalls: Stalls,
    /// Matched messages whose receive waits for the caller's work on a device.
    parked: Map<RequestKey, Box<Arrival>>,
    staging: Staging,
    /// How many more bytes of staged pieces may land in the heap.
    heap_room: usize,
    pub requests: Rc<Requests>,
    pub store: Rc<Store>,
    events: Rc<Events>,
}

impl Transfers {
    pub fn new(context: &Context, requests: Rc<Requests>, events: Rc<Events>) -> Result<Transfers> {
        let (staging, store) = (Staging::new(context.settings().staging_limit()), Rc::new(Store::new()));
        let endpoints = Endpoints::new(context, &requests, &events, &store, staging.piece() as u64)?;
        let (peers, sends, send_pieces, fetches, fetch_pieces, windows, watchdogs, stalls, parked) = Default::default();
        Ok(Transfers {
            endpoints,
            peers,
            sends,
            send_pieces,
            fetches,
            fetch_pieces,
            windows,
            watchdogs,
            stalls,
            parked,
            staging,
            heap_room: window::MOST_IN_HEAP,
            requests,
            store,
            events,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.fetches.is_empty()
    }

    fn peer(&mut self, key: EndpointKey) -> Option<&mut Peer> {
        self.endpoints.get(key).and(self.peers.entry(key)).map(|entry| entry.or_default())
    }

    /// Lets go of a piece's memory. Its registration ends before its block can be used again.
    fn release_memory(&mut self, exposure: Option<Exposure>, staged: Option<Staged>) {
        drop(exposure);
        if let Some(staged) = staged {
            self.staging.give(staged.block);
        }
    }

    /// A link has ended with these `calls` pending, and is quiet. What was on it can be let go, and asked for again.
    pub fn on_link_down(&mut self, link: LinkKey, endpoint: EndpointKey, calls: &[Purpose]) {
        self.events.set_timer(Timer::Rail(link), None);
        self.send_pieces_lose_link(link);
        let mut fetches = self.fetch_pieces_lose_link(link);
        for &call in calls {
            match call {
                Purpose::EarlyOffer(send) => self.end_early_offer(send, false),
                Purpose::EarlyFetch(fetch) => {
                    self.lose_early_fetch(fetch);
                    fetches.push(fetch);
                }
                _ => {}
            }
        }
        for fetch in fetches {
            self.schedule(fetch);
        }
        self.reschedule_fetches(endpoint);
    }

    /// Fails every transfer of an endpoint. Each ends once its buffer is quiet.
    pub fn fail(&mut self, key: EndpointKey, error: &Error) {
        self.withdraw_sends(key, error);
        for fetch in self.fetches_of(key) {
            self.abort_fetch(fetch, error.clone());
        }
        if let Some(peer) = self.peers.get_mut(key) {
            peer.sends = Map::default();
        }
        self.count_remote_sends(key);
        self.staging.forget(id_of(key));
    }
}
