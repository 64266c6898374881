//! The receiver's part in a piece's crossing: it hears that the piece was pushed, or pulls it once it is ready.

use laneway_plugin_api::{self as plugin, Operation};

use super::Transfers;
use super::exposure::plugin_key;
use super::fetch::Source;
use super::fetch_piece::{FetchPiece, Step};
use super::refusal::Refusal;
use super::staged::Staged;
use crate::key::{EndpointKey, FetchPieceKey, LinkKey, id_of, key_of};
use crate::memory::Data;
use crate::transport::Target;
use crate::transport::{Called, Purpose};
use crate::wire::{Control, Header, Locator, Violation};

impl Transfers {
    /// A piece of this endpoint that waits to hear from its sender.
    pub(super) fn wanted_piece(&mut self, endpoint: EndpointKey, key: FetchPieceKey) -> Option<&mut FetchPiece> {
        let (fetches, piece) = (&self.fetches, self.fetch_pieces.get_mut(key));
        piece.filter(|piece| piece.step == Step::Wanted && fetches[piece.fetch].endpoint == endpoint)
    }

    /// Says where the data of a piece that comes in a packet goes.
    pub fn on_piece(
        &mut self,
        link: LinkKey,
        header: Header,
        prefix: &[u8],
    ) -> Result<(Target, Option<(Data, usize)>), Violation> {
        let key = key_of(header.word);
        let Some(piece) = self.wanted_piece(self.endpoints.transport[link].endpoint, key) else {
            return Ok((Target::Nothing, None));
        };
        if piece.link != link || !piece.hops.is_in_packet() || piece.range.len() != header.payload {
            return Err(Violation("a piece is not what was wanted"));
        }
        piece.step = Step::Landing;
        let (fetch, boundary) = (piece.fetch, prefix.try_into().map(u64::from_le_bytes));
        let fetch = &self.fetches[fetch];
        if let Some(within) = boundary.ok().and_then(|at| (at as usize).checked_sub(fetch.from)) {
            fetch.sink.note_boundary(fetch.at + within.min(fetch.length));
        }
        Ok((Target::Piece(key), Some(self.landing_place(key))))
    }

    pub fn on_pushed(&mut self, endpoint: EndpointKey, key: FetchPieceKey) {
        if self.wanted_piece(endpoint, key).is_some_and(|piece| piece.hops.operation == Operation::PUT) {
            self.piece_has_crossed(key);
        }
    }

    pub fn on_ready(&mut self, endpoint: EndpointKey, send: u64, key: FetchPieceKey, at: &Locator) {
        match self.wanted_piece(endpoint, key) {
            Some(piece) if matches!(piece.hops.operation, Operation::GET | Operation::OFFER | Operation::MAP) => {
                (piece.remote, piece.step) = (Some(at.clone()), Step::Pull);
                self.advance_fetch_piece(key);
            }
            _ => self.endpoints.send_control(endpoint, &Control::Taken { send, piece: id_of(key) }),
        }
    }

    /// Says whether it went on, or found the link busy.
    pub(super) fn pull(&mut self, key: FetchPieceKey) -> Result<bool, Refusal> {
        let piece = &mut self.fetch_pieces[key];
        let Some(remote) = piece.remote.clone() else { return Ok(false) };
        let (link, length, purpose) = (piece.link, piece.range.len(), Purpose::Fetch(key));
        let port = self.endpoints.transport[link].port;
        let called = if let Some(exposure) = &piece.exposure {
            let (list, remote_key) = ([exposure.piece(&remote)], plugin_key(&remote.key)?);
            // SAFETY: the piece keeps its memory valid, and registered, until the call ends.
            let get = |plugin: &mut plugin::host::Port, id, token| unsafe { plugin.get(id, &list, &remote_key, token) };
            self.endpoints.transport.call(link, purpose, get).map_err(Refusal::by_lane)?
        } else if let (Operation::MAP, Some(stage)) = (piece.hops.operation, piece.hops.stage_in) {
            // The block that the sender has lent becomes the piece's staging memory.
            let [engine, lender] =
                [stage.device.into(), port].map(|port| self.endpoints.transport.ports[port].plugin.domain());
            let user = id_of(self.fetches[piece.fetch].endpoint);
            let block = self.staging.borrow(engine, lender, user, &remote, length);
            piece.staged = Some(Staged::new(block.map_err(Refusal::of_sharing)?));
            Called::Done
        } else {
            let ((from, to), (data, offset)) = (piece.hops.on_lane(), self.landing_place(key));
            self.take_offer((link, purpose), (&from, &to), (&data, offset, length), &remote.key)?
        };
        match called {
            Called::Busy => return Ok(false),
            Called::Pending(call) => self.fetch_pieces[key].step = Step::Pulling(call),
            Called::Done => self.mark_crossed(key),
        }
        Ok(true)
    }

    pub fn piece_has_crossed(&mut self, key: FetchPieceKey) {
        if self.fetch_pieces.get(key).is_some() {
            self.mark_crossed(key);
            self.advance_fetch_piece(key);
        }
    }

    pub(super) fn mark_crossed(&mut self, key: FetchPieceKey) {
        let piece = &mut self.fetch_pieces[key];
        (piece.step, piece.exposure) = (Step::Unstage, None);
        let lane = piece.hops.lane.map(|lane| lane.reversed());
        self.endpoints.count_piece(self.fetches[piece.fetch].endpoint, lane, true, piece.range.len());
        match piece.hops.operation {
            Operation::GET => self.say_taken(key),
            // Its sender learns of its end from the plugin.
            Operation::OFFER => piece.remote = None,
            // A lent block is in use until the piece ends.
            _ => {}
        }
    }

    /// Lets the sender reuse what it had made ready for this piece, if anything.
    pub(super) fn say_taken(&mut self, key: FetchPieceKey) {
        let piece = &mut self.fetch_pieces[key];
        let fetch = &self.fetches[piece.fetch];
        if let (Some(_), &Source::Peer(send)) = (piece.remote.take(), &fetch.source) {
            self.endpoints.send_control(fetch.endpoint, &Control::Taken { send, piece: id_of(key) });
        }
    }
}
