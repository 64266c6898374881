//! A send that waits on its receiver, to which it was announced.

use laneway_plugin_api::{Class, Operation};
use smallvec::SmallVec;

use super::send_piece::SendPiece;
use crate::engine::connection::Message;
use crate::engine::link::Packet;
use crate::engine::requests::State;
use crate::engine::{ConnectionKey, Engine, RequestKey, SendKey, SendPieceKey, id_of, key_of};
use crate::memory::Data;
use crate::planner::{Buffer, End, Lane};
use crate::wire::{self, Announcement, Control, Fault, Kind, MAX_PAYLOAD, Scope, Violation, Want};
use crate::{Error, Result};

/// The most payloads on offer before they are matched. A link has room for as many again, for those that are asked for.
const EARLY_OFFERS: usize = 64;
/// The most pieces of one send that its receiver may want at once.
const MAX_PIECES: usize = 1024;

pub(super) struct Send {
    pub connection: ConnectionKey,
    request: RequestKey,
    pub data: Data,
    pub class: Class,
    is_put: bool,
    pub pieces: SmallVec<[SendPieceKey; 4]>,
    /// Once this is known, the send ends with its last piece.
    pub outcome: Option<Result<()>>,
    /// The receiver may have what it needs, so cancelling can no longer promise that nothing was delivered.
    pub is_committed: bool,
    /// The receiver reads none of it any more.
    pub is_released: bool,
}

impl Engine {
    fn add_send(&mut self, connection: ConnectionKey, request: RequestKey, message: &Message) -> SendKey {
        let send = self.transfers.sends.insert(Send {
            connection,
            request,
            data: message.data,
            class: self.classes.buffer(&message.data).class,
            is_put: message.kind == Kind::PUT,
            pieces: SmallVec::new(),
            outcome: None,
            is_committed: message.data.length == 0,
            is_released: false,
        });
        self.connections[connection].transfers += 1;
        self.requests.set_state(request, State::Sending(send));
        send
    }

    /// Starts a send, and returns its announcement. With a `lane`, the payload is put on offer there if it can be.
    pub(in crate::engine) fn announce(
        &mut self,
        key: ConnectionKey,
        request: RequestKey,
        message: Message,
        lane: Option<Lane>,
    ) -> Packet {
        let send = self.add_send(key, request, &message);
        let link = lane
            .filter(|_| self.connections[key].early_offers < EARLY_OFFERS)
            .and_then(|lane| self.link_on(key, lane, End::Sender));
        let buffer = self.classes.buffer(&message.data);
        let landing = message.destination.unwrap_or(buffer.class);
        let offer = link.and_then(|(link, name)| Some((name, self.offer_early(send, link, landing)?)));
        let buffer = Some(buffer).filter(|&buffer| buffer != Buffer::HOST);
        let mut prefix =
            wire::encode(&Announcement { send: id_of(send), length: message.data.length as u64, buffer, offer });
        prefix.extend_from_slice(&message.header);
        Packet::new(message.kind.with(Kind::ANNOUNCED), message.word, prefix)
    }

    fn live_send(&mut self, key: ConnectionKey, send: SendKey) -> Option<&mut Send> {
        self.transfers.sends.get_mut(send).filter(|send| send.connection == key)
    }

    pub(in crate::engine) fn on_want(&mut self, key: ConnectionKey, want: Want) -> Result<(), Violation> {
        let send_key = key_of(want.send);
        let (longest_staged, link) = (self.side.staging_piece, self.link_named(key, want.link, End::Sender));
        let engine = want.stage.map(|stage| {
            self.side
                .devices
                .get(usize::from(stage.device))
                .filter(|it| !it.is_transport && (stage.class == Class::HOST || it.staging.contains(&stage.class)))
                .is_some()
        });
        let refuse =
            |scope, reason: &str| Control::Refuse { piece: want.piece, staging: false, scope, reason: reason.into() };
        let Some(send) = self.live_send(key, send_key).filter(|send| send.outcome.is_none()) else {
            // The withdrawal went first, so the receiver only needs to hear that its memory will not be written.
            self.tell(key, &refuse(Scope::Buffer, "the send has ended"));
            return Ok(());
        };
        let by_cpu = matches!(want.operation, Operation::FRAMES | Operation::BULK);
        let is_sound = want.length > 0
            && want.offset.checked_add(want.length).is_some_and(|end| end <= send.data.length as u64)
            && send.pieces.len() < MAX_PIECES
            && engine.is_none_or(|is_ours| is_ours && want.length <= longest_staged && !send.data.is_packed())
            && if by_cpu {
                want.length <= MAX_PAYLOAD && want.stage.map_or(send.class, |stage| stage.class).is_host()
            } else {
                !send.data.is_packed()
                    && match want.operation {
                        Operation::OFFER | Operation::GET => true,
                        Operation::PUT => want.locator.is_some(),
                        Operation::MAP => want.stage.is_some_and(|stage| stage.class.is_host()),
                        _ => false,
                    }
            };
        if !is_sound {
            return Err(Violation("a wanted piece makes no sense"));
        }
        send.is_committed = true;
        let early_offer = send.pieces.first().copied().filter(|&piece| self.transfers.send_pieces[piece].is_early());
        early_offer.inspect(|&piece| self.stop_send_piece(piece));
        match link {
            Some(link) => {
                let piece = self.add_send_piece(SendPiece::wanted(send_key, link, want));
                self.advance_send_piece(piece);
            }
            None => self.tell(key, &refuse(Scope::Lane, "the sender has lost the link")),
        }
        Ok(())
    }

    pub(in crate::engine) fn on_taken(&mut self, key: ConnectionKey, send: SendKey, id: u64) {
        let pieces = self.live_send(key, send).map(|send| send.pieces.clone()).unwrap_or_default();
        if let Some(piece) = pieces.into_iter().find(|&piece| self.transfers.send_pieces[piece].is_called(id)) {
            self.release_send_piece(piece);
        }
    }

    pub(in crate::engine) fn on_finish(&mut self, key: ConnectionKey, send_key: SendKey, fault: Option<Fault>) {
        let Some(send) = self.live_send(key, send_key) else { return };
        // A send that was received whole has succeeded, even if it was cancelled meanwhile.
        send.outcome = fault.map_or(Some(Ok(())), |fault| send.outcome.take().or(Some(Err(fault.into()))));
        send.is_released = true;
        self.wind_down(send_key);
    }

    /// Gives a send up, and tells its receiver.
    pub(in crate::engine) fn withdraw(&mut self, key: SendKey, why: Error) {
        let Some(send) = self.transfers.sends.get_mut(key).filter(|send| send.outcome.is_none()) else { return };
        let (connection, fault) = (send.connection, Fault::from(&why));
        let is_too_late = send.is_committed && matches!(why, Error::Cancelled | Error::TimedOut);
        send.outcome = Some(Err(if is_too_late { Error::Abandoned } else { why }));
        self.tell(connection, &Control::Withdraw { send: id_of(key), fault });
        self.wind_down(key);
    }

    pub(in crate::engine) fn withdraw_sends(&mut self, key: ConnectionKey, error: &Error) {
        let all = self.transfers.sends.iter().filter(|(_, send)| send.connection == key);
        for send in all.map(|(send, _)| send).take(self.connections[key].transfers).collect::<Vec<_>>() {
            self.withdraw(send, error.clone());
        }
    }

    /// Stops the pieces of a send whose outcome is known.
    pub(super) fn wind_down(&mut self, key: SendKey) {
        for piece in self.transfers.sends.get(key).map(|send| send.pieces.clone()).unwrap_or_default() {
            self.stop_send_piece(piece);
        }
        self.conclude_send(key);
    }

    pub(super) fn conclude_send(&mut self, key: SendKey) {
        if !self.transfers.sends.get(key).is_some_and(|send| send.outcome.is_some() && send.pieces.is_empty()) {
            return;
        }
        let Some(Send { connection, request, is_put, outcome: Some(outcome), .. }) = self.transfers.sends.remove(key)
        else {
            return;
        };
        if let Some(connection) = self.connections.get_mut(connection) {
            connection.transfers -= 1;
        }
        if let (true, Err(error @ (Error::Denied(_) | Error::NoRoute(_) | Error::Failed(_)))) = (is_put, &outcome) {
            self.blame_put(request, error);
        }
        self.finish(request, outcome);
    }
}
