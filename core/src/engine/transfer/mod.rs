//! The transfer engine: it moves an announced payload along any route, for any operation.
//!
//! The receiver drives. It looks the route up, cuts the payload into pieces, finds each a place to land, and asks for
//! it (`fetch`, `fetch_piece`). The sender serves each request (`send`, `send_piece`). A hop that refuses is struck
//! out for as far as the refusal reaches, and the receiver routes again what is missing.
//!
//! On a route that crosses by `map`, the sender lends the receiver its staging block, and nobody copies it.

mod fetch;
mod fetch_piece;
mod hops;
mod send;
mod send_piece;

use std::collections::VecDeque;

use fetch::Fetch;
pub(super) use fetch::Source;
use fetch_piece::FetchPiece;
use send::Send;
use send_piece::SendPiece;
use slotmap::SlotMap;

use super::{ConnectionKey, Engine, FetchKey, FetchPieceKey, LinkKey, SendKey, SendPieceKey, id_of};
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
    sends: SlotMap<SendKey, Send>,
    send_pieces: SlotMap<SendPieceKey, SendPiece>,
    fetches: SlotMap<FetchKey, Fetch>,
    fetch_pieces: SlotMap<FetchPieceKey, FetchPiece>,
    stalled: VecDeque<Stalled>,
    /// Sends whose offers were fetched in this step of progress. Their senders are told together, at its end.
    receipts: Vec<(ConnectionKey, u64)>,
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
            self.tell(run[0].0, &Control::Finished(run.iter().map(|&(_, send)| send).collect()));
        }
        receipts.clear();
        self.transfers.receipts = receipts;
    }

    /// A link has ended and is quiet, so its pieces can be let go, and asked for again.
    pub(super) fn transfers_lose_link(&mut self, link: LinkKey, connection: ConnectionKey) {
        self.send_pieces_lose_link(link);
        self.fetch_pieces_lose_link(link);
        self.reschedule_fetches(connection);
    }

    /// Fails every transfer of a connection. Each ends once its buffer is quiet.
    pub(super) fn end_transfers(&mut self, key: ConnectionKey, error: &Error) {
        self.withdraw_sends(key, error);
        for fetch in self.fetches_of(key) {
            self.abort_fetch(fetch, error.clone());
        }
        self.connections[key].announced.clear();
        self.transfers.staging.forget(id_of(key));
    }
}
