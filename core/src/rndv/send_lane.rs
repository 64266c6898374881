//! The sender's part in a piece's crossing: it pushes the piece, or makes it ready to be pulled.

use laneway_plugin_api::{self as plugin, Key, Operation};

use super::Transfers;
use super::exposure::{Exposure, plugin_key};
use super::refusal::Refusal;
use super::send_piece::Step;
use crate::key::{SendPieceKey, id_of};
use crate::memory::Data;
use crate::planner::End;
use crate::transport::{Called, Purpose};
use crate::transport::{Owner, Packet};
use crate::wire::{Bytes, Control, Kind, Locator, Scope};

/// A put may still be on its way when its flush fails, so only the link's end makes the receiver's memory safe.
fn doubt(cause: plugin::Error) -> Refusal {
    Refusal { scope: Scope::Lane, ..Refusal::by_lane(cause) }
}

impl Transfers {
    /// Says whether it went on, or found the link busy.
    pub(super) fn cross(&mut self, key: SendPieceKey) -> Result<bool, Refusal> {
        let piece = &mut self.send_pieces[key];
        let (link, length) = (piece.link, piece.length);
        let (data, offset) = match &piece.staged {
            Some(staged) => (staged.data(length), 0),
            None => (self.sends[piece.send].data, piece.offset),
        };
        if piece.hops.is_in_packet() {
            self.push_in_packet(key, data, offset);
        } else if let Some(loan) = piece.staged.as_ref().and_then(|staged| staged.block.locator()) {
            self.count_sent(key);
            self.say_ready(key, Step::Lent, loan);
        } else if piece.hops.operation == Operation::OFFER {
            let ((from, to), mut ticket) = (piece.hops.on_lane(), Key::EMPTY);
            let call = self.offer((link, Purpose::Send(key)), (&from, &to), (&data, offset, length), &mut ticket)?;
            let Some(call) = call else { return Ok(false) };
            self.say_ready(key, Step::Offered(call), Locator { key: ticket.as_bytes().into(), address: 0 });
        } else {
            let port = self.endpoints.transport.port_of(link);
            let transfer = piece.staged.is_none().then_some((0..data.length, &mut self.sends[piece.send].held));
            let (end, part) = ((port, &piece.hops, End::Sender), (&data, offset, length));
            let exposure = match &mut piece.exposure {
                Some(exposure) => exposure,
                // SAFETY: the memory is the send's buffer or the piece's block, which both outlive the exposure.
                none => none.insert(unsafe { Exposure::new(end, part, transfer) }?),
            };
            if let (Operation::PUT, Some(remote)) = (piece.hops.operation, &piece.remote) {
                let (list, remote_key) = ([exposure.piece(remote)], plugin_key(&remote.key)?);
                return self.put_piece(key, &list, &remote_key);
            }
            let locator = exposure.locator();
            self.count_sent(key);
            self.say_ready(key, Step::Readable, locator);
        }
        Ok(true)
    }

    fn push_in_packet(&mut self, key: SendPieceKey, data: Data, offset: usize) {
        let piece = &mut self.send_pieces[key];
        let (send, link, as_bulk) = (piece.send, piece.link, piece.hops.operation == Operation::BULK);
        match Packet::new(Kind::PIECE, piece.id, Bytes::new()).carrying(data, offset, piece.length) {
            Ok(mut packet) => {
                if let Some(boundary) = data.boundary() {
                    packet.set_prefix(Bytes::from_slice(&(boundary as u64).to_le_bytes()));
                }
                piece.step = Step::InPacket;
                self.count_sent(key);
                self.endpoints.transport.send(link, packet.owned_by(Owner::Piece(key)).bulk_if(as_bulk));
            }
            Err(error) => self.withdraw(send, error),
        }
    }

    fn say_ready(&mut self, key: SendPieceKey, step: Step, locator: Locator) {
        let piece = &mut self.send_pieces[key];
        piece.step = step;
        let (endpoint, ready) = (piece.endpoint, Control::Ready { send: id_of(piece.send), piece: piece.id, locator });
        self.endpoints.send_control(endpoint, &ready);
    }

    fn put_piece(&mut self, key: SendPieceKey, list: &[plugin::Piece], remote_key: &Key) -> Result<bool, Refusal> {
        let piece = &mut self.send_pieces[key];
        // SAFETY: the piece keeps its memory valid, and registered, until the call ends.
        let put = |plugin: &mut plugin::host::Port, id, token| unsafe { plugin.put(id, list, remote_key, token) };
        piece.step =
            match self.endpoints.transport.call(piece.link, Purpose::Send(key), put).map_err(Refusal::by_lane)? {
                Called::Busy => return Ok(false),
                Called::Pending(_) => Step::Putting,
                Called::Done => Step::Flush,
            };
        Ok(true)
    }

    /// The word that a put is done must not overtake its data.
    pub(super) fn flush_put(&mut self, key: SendPieceKey) -> Result<bool, Refusal> {
        let piece = &mut self.send_pieces[key];
        let flush = |plugin: &mut plugin::host::Port, id, token| plugin.flush(id, token);
        match self.endpoints.transport.call(piece.link, Purpose::Send(key), flush).map_err(doubt)? {
            Called::Busy => return Ok(false),
            Called::Pending(_) => piece.step = Step::Flushing,
            Called::Done => self.say_pushed(key),
        }
        Ok(true)
    }

    fn say_pushed(&mut self, key: SendPieceKey) {
        let piece = &self.send_pieces[key];
        self.endpoints.send_control(piece.endpoint, &Control::Pushed { piece: piece.id });
        self.count_sent(key);
        self.end_send_piece(key);
    }

    pub(super) fn on_lane_call(&mut self, key: SendPieceKey, result: plugin::Result<()>) {
        let piece = &mut self.send_pieces[key];
        match (piece.step, result) {
            // The receiver has had the same outcome and acts on a failure, since it alone knows both classes.
            (Step::Offered(_), result) => {
                if result.is_ok() {
                    self.count_sent(key);
                }
                self.end_send_piece(key);
            }
            (Step::Putting, Ok(())) => {
                piece.step = Step::Flush;
                self.advance_send_piece(key);
            }
            (Step::Putting, Err(cause)) => self.refuse_piece(key, Refusal::by_lane(cause)),
            (_, Ok(())) => self.say_pushed(key),
            (_, Err(cause)) => self.refuse_piece(key, doubt(cause)),
        }
    }

    fn count_sent(&mut self, key: SendPieceKey) {
        let piece = &self.send_pieces[key];
        self.endpoints.count_piece(piece.endpoint, piece.hops.lane, false, piece.length);
    }
}
