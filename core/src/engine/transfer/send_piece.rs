//! One piece, at the sender: stage it if the route says so, then push it, or expose it to be pulled.

use laneway_plugin_api::{self as plugin, Class, Key, Operation, Posted};

use super::Stalled;
use super::hops::{Exposure, Refusal, Staged, plugin_key};
use crate::Error;
use crate::engine::link::{Owner, Packet};
use crate::engine::ports::{Called, Purpose};
use crate::engine::{CallKey, Engine, LinkKey, SendKey, SendPieceKey, id_of};
use crate::planner::{End, Hop};
use crate::wire::{Bytes, Control, Kind, Locator, Scope, Want};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// These three are ready to be tried.
    Stage,
    Cross,
    Flush,
    /// These wait for an event.
    Copying,
    InPacket,
    Offered(CallKey),
    Readable,
    Lent,
    Putting,
    Flushing,
}

pub(super) struct SendPiece {
    send: SendKey,
    link: LinkKey,
    /// Absent if nobody asked: for an early offer, or a synchronous eager message.
    want: Option<Want>,
    landing: Class,
    step: Step,
    /// Its registration ends before its staging memory is used again.
    exposure: Option<Exposure>,
    staged: Option<Staged>,
    /// Its link ended while it was being copied.
    is_orphan: bool,
}

impl SendPiece {
    pub fn in_packet(send: SendKey, link: LinkKey) -> SendPiece {
        SendPiece {
            send,
            link,
            want: None,
            landing: Class::HOST,
            step: Step::InPacket,
            exposure: None,
            staged: None,
            is_orphan: false,
        }
    }

    pub fn wanted(send: SendKey, link: LinkKey, want: Want) -> SendPiece {
        let step = if want.stage.is_some() { Step::Stage } else { Step::Cross };
        SendPiece { landing: want.landing, want: Some(want), step, ..SendPiece::in_packet(send, link) }
    }

    pub fn is_early(&self) -> bool {
        self.want.is_none() && matches!(self.step, Step::Offered(_))
    }

    pub fn is_called(&self, id: u64) -> bool {
        self.want.as_ref().is_some_and(|want| want.piece == id)
    }
}

impl Engine {
    pub(super) fn add_send_piece(&mut self, piece: SendPiece) -> SendPieceKey {
        let send = piece.send;
        let key = self.transfers.send_pieces.insert(piece);
        self.transfers.sends[send].pieces.push(key);
        key
    }

    /// Puts a whole payload on offer before it is asked for, and returns the ticket.
    pub(super) fn offer_early(&mut self, send_key: SendKey, link: LinkKey, landing: Class) -> Option<Bytes> {
        let key = self.add_send_piece(SendPiece { landing, step: Step::Cross, ..SendPiece::in_packet(send_key, link) });
        let send = &self.transfers.sends[send_key];
        let (connection, classes, spans) =
            (send.connection, (send.class, landing), send.data.spans(0, send.data.length));
        let ticket = self.expose(key, Operation::OFFER, classes, spans).and_then(|()| self.offer(key, classes.0));
        match ticket {
            Ok(Some(ticket)) => {
                self.connections[connection].early_offers += 1;
                return Some(Bytes::from_slice(ticket.as_bytes()));
            }
            Ok(None) => self.end_send_piece(key),
            Err(refusal) => self.refuse_piece(key, refusal),
        }
        None
    }

    fn expose(
        &mut self,
        key: SendPieceKey,
        operation: Operation,
        classes: (Class, Class),
        spans: crate::memory::Spans,
    ) -> Result<(), Refusal> {
        let piece = &mut self.transfers.send_pieces[key];
        if piece.exposure.is_none() {
            let port = self.links[piece.link].port;
            // SAFETY: the spans are the send's buffer or the piece's block, which both outlive the exposure.
            piece.exposure = Some(unsafe { Exposure::new(&self.ports, port, operation, classes, End::Sender, spans) }?);
        }
        Ok(())
    }

    /// Offers an exposed piece, unless the link is busy.
    fn offer(&mut self, key: SendPieceKey, class: Class) -> Result<Option<Key>, Refusal> {
        let piece = &mut self.transfers.send_pieces[key];
        let (link, spans, mut ticket) =
            (&self.links[piece.link], piece.exposure.as_ref().map_or(&[][..], |it| &it.spans), None);
        let called = self.ports.call(link.port, piece.link, Purpose::Send(key), |plugin, token| {
            // SAFETY: the piece keeps its memory valid until the call ends.
            ticket = unsafe { plugin.offer(link.id, spans, &class, token) }?;
            Ok(if ticket.is_some() { Posted::Pending } else { Posted::Busy })
        });
        if let Called::Pending(call) = called.map_err(Refusal::by_lane)? {
            piece.step = Step::Offered(call);
        }
        Ok(ticket)
    }

    /// Takes a piece's next steps, until it has to wait.
    pub(super) fn advance_send_piece(&mut self, key: SendPieceKey) {
        while let Some(piece) = self.transfers.send_pieces.get(key) {
            let Some(want) = piece.want.clone() else { return };
            let went_on = match piece.step {
                Step::Stage => self.stage_out(key, &want),
                Step::Cross => self.cross(key, &want),
                Step::Flush => self.flush_put(key, &want),
                _ => return,
            };
            match went_on {
                Ok(true) => {}
                Ok(false) => return self.transfers.stalled.push_back(Stalled::SendPiece(key)),
                Err(refusal) => return self.refuse_piece(key, refusal),
            }
        }
    }

    fn stage_out(&mut self, key: SendPieceKey, want: &Want) -> Result<bool, Refusal> {
        let piece = &mut self.transfers.send_pieces[key];
        let (send, length) = (&self.transfers.sends[piece.send], want.length as usize);
        if let (None, Some(stage)) = (&piece.staged, want.stage) {
            let (engine, user) = (self.ports[stage.device.into()].plugin.domain(), id_of(send.connection));
            let (staging, port) = (&mut self.transfers.staging, self.links[piece.link].port);
            let block = if want.operation == Operation::MAP {
                let lender = (port, self.ports[port].plugin.domain());
                staging.take_to_lend(engine, lender, stage, user, length).map_err(Refusal::of_sharing)?
            } else {
                staging.take(engine, stage, End::Sender, user, length).map_err(|it| Refusal::of_buffer(true, it))?
            };
            piece.staged = block.map(|block| Staged::new(block, stage));
        }
        let Some(staged) = &mut piece.staged else { return Ok(false) };
        let called = staged.copy(
            &mut self.ports,
            Purpose::Send(key),
            End::Sender,
            (send.data, send.class),
            want.offset as usize,
            length,
        )?;
        Ok(piece.follow(called, Step::Cross, Step::Copying))
    }

    fn cross(&mut self, key: SendPieceKey, want: &Want) -> Result<bool, Refusal> {
        let piece = &mut self.transfers.send_pieces[key];
        let (send_key, link, length) = (piece.send, piece.link, want.length as usize);
        let send = &self.transfers.sends[send_key];
        let (data, offset) =
            piece.staged.as_ref().map_or((send.data, want.offset as usize), |staged| (staged.data(length), 0));
        let (connection, classes) =
            (send.connection, (want.stage.map_or(send.class, |stage| stage.class), want.landing));
        let ready = |locator| Control::Ready { send: want.send, piece: want.piece, locator };

        if matches!(want.operation, Operation::FRAMES | Operation::BULK) {
            match Packet::new(Kind::PIECE, want.piece, Bytes::new()).carrying(data, offset, length) {
                Ok(mut packet) => {
                    (piece.step, packet.owner) = (Step::InPacket, Owner::Piece(key));
                    self.count_sent(key, length);
                    self.push(link, packet.bulk_if(want.operation == Operation::BULK));
                }
                Err(error) => self.withdraw(send_key, error),
            }
            return Ok(true);
        }
        if let Some(loan) = piece.staged.as_ref().and_then(|staged| staged.block.locator()) {
            piece.step = Step::Lent;
            self.count_sent(key, length);
            self.tell(connection, &ready(loan));
            return Ok(true);
        }
        self.expose(key, want.operation, classes, data.spans(offset, length))?;
        let piece = &mut self.transfers.send_pieces[key];
        let Some(exposure) = &piece.exposure else { return Ok(false) };
        match (want.operation, &want.locator) {
            (Operation::PUT, Some(remote)) => {
                let (list, remote_key, it) =
                    ([exposure.piece(End::Sender, remote)], plugin_key(&remote.key)?, &self.links[link]);
                // SAFETY: the piece keeps its memory valid, and registered, until the call ends.
                let put =
                    |plugin: &mut plugin::host::Port, token| unsafe { plugin.put(it.id, &list, &remote_key, token) };
                let called = self.ports.call(it.port, link, Purpose::Send(key), put).map_err(Refusal::by_lane)?;
                Ok(piece.follow(called, Step::Flush, Step::Putting))
            }
            (Operation::GET, _) => {
                let locator = exposure.locator();
                piece.step = Step::Readable;
                self.count_sent(key, length);
                self.tell(connection, &ready(locator));
                Ok(true)
            }
            _ => {
                let ticket = self.offer(key, classes.0)?;
                Ok(ticket
                    .inspect(|ticket| {
                        self.tell(connection, &ready(Locator { key: ticket.as_bytes().into(), address: 0 }))
                    })
                    .is_some())
            }
        }
    }

    /// The word that a put is done must not overtake its data.
    fn flush_put(&mut self, key: SendPieceKey, want: &Want) -> Result<bool, Refusal> {
        let piece = &mut self.transfers.send_pieces[key];
        let link = &self.links[piece.link];
        // The put may still be on its way, so only the link's end makes the receiver's memory safe.
        let doubt = |cause| Refusal { scope: Scope::Lane, ..Refusal::by_lane(cause) };
        let called = self
            .ports
            .call(link.port, piece.link, Purpose::Send(key), |plugin, token| plugin.flush(link.id, token))
            .map_err(doubt)?;
        let went_on = piece.follow(called, Step::Flushing, Step::Flushing);
        if called == Called::Done {
            self.piece_is_pushed(key, want.piece, want.length as usize);
        }
        Ok(went_on)
    }

    fn piece_is_pushed(&mut self, key: SendPieceKey, piece: u64, length: usize) {
        self.count_sent(key, length);
        self.tell(self.transfers.sends[self.transfers.send_pieces[key].send].connection, &Control::Pushed { piece });
        self.end_send_piece(key);
    }

    fn count_sent(&mut self, key: SendPieceKey, length: usize) {
        let piece = &self.transfers.send_pieces[key];
        let connection = self.connections.get_mut(self.transfers.sends[piece.send].connection);
        if let Some((connection, lane)) = connection.zip(self.links.get(piece.link).and_then(|link| link.lane())) {
            connection.count_piece(lane, false, length);
        }
    }

    pub(in crate::engine) fn on_send_call(&mut self, key: SendPieceKey, result: plugin::Result<()>) {
        let Some(piece) = self.transfers.send_pieces.get_mut(key) else { return };
        let send_key = piece.send;
        let send = &mut self.transfers.sends[send_key];
        let wanted = piece.want.as_ref().map(|want| (want.piece, want.length as usize));
        match (piece.step, result) {
            (Step::Copying, _) if piece.is_orphan => self.end_send_piece(key),
            (Step::Copying, Ok(())) => {
                piece.step = Step::Stage;
                if send.outcome.is_some() { self.stop_send_piece(key) } else { self.advance_send_piece(key) }
            }
            (Step::Copying, Err(cause)) => self.refuse_piece(key, Refusal::by_memory(true, cause)),
            (Step::Offered(_), Ok(())) => {
                let length = wanted.map_or(send.data.length, |(_, length)| length);
                if wanted.is_none() {
                    // The whole payload has been fetched, so there is no need to hear from the receiver.
                    send.outcome = Some(Ok(()));
                }
                self.count_sent(key, length);
                self.end_send_piece(key);
            }
            // The receiver has had the same outcome and acts on it, since it alone knows both classes.
            (Step::Offered(_), Err(_)) => self.end_send_piece(key),
            (Step::Putting, Ok(())) => {
                piece.step = Step::Flush;
                self.advance_send_piece(key);
            }
            (Step::Putting, Err(cause)) => self.refuse_piece(key, Refusal::by_lane(cause)),
            (_, Ok(())) => drop(wanted.map(|(piece, length)| self.piece_is_pushed(key, piece, length))),
            (_, Err(cause)) => self.refuse_piece(key, Refusal { scope: Scope::Lane, ..Refusal::by_lane(cause) }),
        }
    }

    fn strike_send_hop(&mut self, key: SendPieceKey, staging: bool, reason: &str) {
        let piece = &self.transfers.send_pieces[key];
        let send = &self.transfers.sends[piece.send];
        let (stage, operation) =
            piece.want.as_ref().map_or((None, Operation::OFFER), |want| (want.stage, want.operation));
        let hop = match stage {
            Some(stage) if staging => {
                Some(Hop::Copy { end: End::Sender, device: stage.device, from: send.class, to: stage.class })
            }
            _ => self.links.get(piece.link).and_then(|link| link.lane()).map(|lane| Hop::Cross {
                lane,
                operation,
                from: stage.map_or(send.class, |it| it.class),
                to: piece.landing,
            }),
        };
        let connection = send.connection;
        hop.inspect(|&hop| self.strike_hop(connection, End::Sender, hop, reason));
    }

    fn refuse_piece(&mut self, key: SendPieceKey, refusal: Refusal) {
        let Refusal { staging, scope, reason, link_is_down, .. } = refusal;
        let piece = &self.transfers.send_pieces[key];
        let (link, connection, id) =
            (piece.link, self.transfers.sends[piece.send].connection, piece.want.as_ref().map(|want| want.piece));
        match scope {
            Scope::Classes => self.strike_send_hop(key, staging, &reason),
            Scope::Lane if !link_is_down => self.break_link(link, &reason),
            _ => {}
        }
        id.inspect(|&piece| self.tell(connection, &Control::Refuse { piece, staging, scope, reason }));
        self.end_send_piece(key);
    }

    /// Ends a piece as soon as its memory is quiet.
    pub(super) fn stop_send_piece(&mut self, key: SendPieceKey) {
        let Some(piece) = self.transfers.send_pieces.get(key) else { return };
        let link = piece.link;
        let is_quiet = match piece.step {
            // A receiver that has opened its memory to a put waits to hear that none will come.
            Step::Stage | Step::Cross => return self.refuse_piece(key, Refusal::of_buffer(false, Error::Cancelled)),
            Step::InPacket => self.take_back(link, Owner::Piece(key)),
            Step::Offered(call) => self.links.get(link).is_some_and(|link| self.ports.recall(call, link.id).is_some()),
            Step::Readable => self.transfers.sends[piece.send].is_released,
            // The receiver finds out for itself if it was too late.
            Step::Lent => true,
            Step::Copying | Step::Putting | Step::Flush | Step::Flushing => false,
        };
        if is_quiet {
            self.end_send_piece(key);
        }
    }

    /// The receiver no longer reads this piece.
    pub(super) fn release_send_piece(&mut self, key: SendPieceKey) {
        if self.transfers.send_pieces[key].step == Step::Readable {
            self.end_send_piece(key)
        } else {
            self.stop_send_piece(key)
        }
    }

    pub(super) fn send_pieces_lose_link(&mut self, link: LinkKey) {
        let on_link = self.transfers.send_pieces.iter_mut().filter(|(_, piece)| piece.link == link);
        let quiet = on_link.filter_map(|(key, piece)| {
            piece.is_orphan = true;
            (piece.step != Step::Copying).then_some(key)
        });
        quiet.collect::<Vec<_>>().into_iter().for_each(|key| self.end_send_piece(key));
    }

    pub(in crate::engine) fn end_send_piece(&mut self, key: SendPieceKey) {
        let Some(piece) = self.transfers.send_pieces.remove(key) else { return };
        let send = &mut self.transfers.sends[piece.send];
        send.pieces.retain(|other| *other != key);
        if let Some(connection) = self.connections.get_mut(send.connection).filter(|_| piece.is_early()) {
            connection.early_offers -= 1;
        }
        drop(piece.exposure);
        if let Some(staged) = piece.staged {
            self.transfers.staging.give(staged.block);
        }
        self.conclude_send(piece.send);
    }
}

impl SendPiece {
    /// Moves on after a call, and says whether the call was taken.
    fn follow(&mut self, called: Called, if_done: Step, if_pending: Step) -> bool {
        match called {
            Called::Done => self.step = if_done,
            Called::Pending(_) => self.step = if_pending,
            Called::Busy => return false,
        }
        true
    }
}
