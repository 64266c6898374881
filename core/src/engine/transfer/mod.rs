//! The transfer engine: it moves an announced payload along any route, for any operation.
//!
//! The receiver drives, since only it knows both buffers. A staged piece meets the files in this order:
//!
//! | At the sender | At the receiver | |
//! |---|---|---|
//! | `send` | `announced`, `fetch` | The message is announced, and matched. |
//! | | `schedule`, `fetch_piece` | What is missing is routed and cut. Each piece gets a place to land, and is wanted. |
//! | `send_piece`, `staged` | | It is copied into staging memory. |
//! | `send_lane` | `fetch_lane` | It crosses: in a packet, by a put, a get or an offer, or as a block that is lent. |
//! | | `fetch_piece`, `staged` | It is copied out of staging memory. |
//! | `send` | `fetch` | The last piece is in place, and both requests end. |
//!
//! A payload that goes as one offer needs no piece (`offer`). A hop that refuses is struck out for as far as the refusal
//! reaches, and the receiver routes again what is missing (`refusal`).

mod announced;
mod exposure;
mod fetch;
mod fetch_lane;
mod fetch_piece;
mod hops;
mod offer;
mod refusal;
mod schedule;
mod send;
mod send_lane;
mod send_piece;
mod staged;

use std::collections::VecDeque;

pub(super) use announced::Announced;
use exposure::Exposure;
use fetch::Fetch;
pub(super) use fetch::Source;
use fetch_piece::FetchPiece;
use send::Send;
use send_piece::SendPiece;
use staged::Staged;

use super::ports::Purpose;
use super::{EndpointKey, Engine, FetchKey, FetchPieceKey, Grouped, LinkKey, SendKey, SendPieceKey, id_of};
use crate::Error;
use crate::memory::Staging;
use crate::wire::Control;

/// A step of progress gives up retrying after this many are still stalled, so that a long queue costs it little.
const RETRIES_PER_STEP: usize = 8;

/// Something that found a plugin busy or the staging pool empty.
#[derive(Clone, Copy)]
enum Stalled {
    Fetch(FetchKey),
    FetchPiece(FetchPieceKey),
    SendPiece(SendPieceKey),
}

pub(super) struct Transfers {
    sends: Grouped<EndpointKey, SendKey, Send>,
    send_pieces: Grouped<LinkKey, SendPieceKey, SendPiece>,
    fetches: Grouped<EndpointKey, FetchKey, Fetch>,
    fetch_pieces: Grouped<LinkKey, FetchPieceKey, FetchPiece>,
    stalled: VecDeque<Stalled>,
    /// Sends whose offers were fetched in this step of progress. Their senders are told together, at its end.
    receipts: Vec<(EndpointKey, u64)>,
    staging: Staging,
}

impl Transfers {
    pub fn new(staging_limit: u64) -> Transfers {
        let (sends, send_pieces, fetches, fetch_pieces, stalled, receipts) = Default::default();
        Transfers { sends, send_pieces, fetches, fetch_pieces, stalled, receipts, staging: Staging::new(staging_limit) }
    }

    pub fn staging_piece(&self) -> u64 {
        self.staging.piece() as u64
    }

    #[inline]
    pub fn stalled(&self) -> usize {
        self.stalled.len() + self.receipts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.fetches.is_empty()
    }

    /// Lets go of a piece's memory. Its registration ends before its block can be used again.
    fn release(&mut self, exposure: Option<Exposure>, staged: Option<Staged>) {
        drop(exposure);
        staged.into_iter().for_each(|staged| self.staging.give(staged.block));
    }
}

impl Engine {
    /// Tries stalled work again, all of it if `thorough`, and returns how much went on.
    pub(super) fn retry_stalled(&mut self, thorough: bool) -> usize {
        self.send_receipts();
        let (mut moved, mut still_stalled) = (0, 0);
        for _ in 0..self.transfers.stalled.len() {
            let Some(stalled) = self.transfers.stalled.pop_front() else { break };
            let others = self.transfers.stalled.len();
            match stalled {
                Stalled::Fetch(fetch) => self.resume_fetch(fetch),
                Stalled::FetchPiece(piece) => self.advance_fetch_piece(piece),
                Stalled::SendPiece(piece) => self.advance_send_piece(piece),
            }
            *(if self.transfers.stalled.len() > others { &mut still_stalled } else { &mut moved }) += 1;
            if still_stalled == RETRIES_PER_STEP && !thorough {
                break;
            }
        }
        moved
    }

    fn send_receipts(&mut self) {
        let mut receipts = std::mem::take(&mut self.transfers.receipts);
        for run in receipts.chunk_by(|a, b| a.0 == b.0) {
            self.tell(run[0].0, &Control::Fetched(run.iter().map(|&(_, send)| send).collect()));
        }
        receipts.clear();
        self.transfers.receipts = receipts;
    }

    /// A link has ended with these `calls` pending, and is quiet. What was on it can be let go, and asked for again.
    pub(super) fn transfers_lose_link(&mut self, link: LinkKey, connection: EndpointKey, calls: Vec<Purpose>) {
        self.send_pieces_lose_link(link);
        let mut fetches = self.fetch_pieces_lose_link(link);
        for call in calls {
            match call {
                Purpose::EarlyOffer(send) => self.end_early_offer(send, false),
                Purpose::EarlyFetch(fetch) => {
                    self.lose_early_fetch(fetch);
                    fetches.push(fetch);
                }
                _ => {}
            }
        }
        fetches.into_iter().for_each(|fetch| self.schedule(fetch));
        self.reschedule_fetches(connection);
    }

    /// Fails every transfer of a connection. Each ends once its buffer is quiet.
    pub(super) fn end_transfers(&mut self, key: EndpointKey, error: &Error) {
        self.withdraw_sends(key, error);
        for fetch in self.fetches_of(key) {
            self.abort_fetch(fetch, error.clone());
        }
        self.connections[key].announced.clear();
        self.transfers.staging.forget(id_of(key));
    }
}
