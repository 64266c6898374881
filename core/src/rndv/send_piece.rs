//! One piece, at the sender: wanted, staged if the route says so, and across the lane, for which see `send_lane`.

use laneway_plugin_api::{self as plugin, Class, Operation};

use super::Transfers;
use super::exposure::Exposure;
use super::hops::Hops;
use super::refusal::Refusal;
use super::send::Send;
use super::staged::Staged;
use super::{Resource, Stalled};
use crate::Error;
use crate::key::{CallKey, EndpointKey, LinkKey, SendKey, SendPieceKey, id_of, key_of};
use crate::planner::{End, MAX_PAYLOAD, Side, Stage};
use crate::transport::Owner;
use crate::transport::{Called, Purpose};
use crate::wire::{Control, Locator, Rtr, Scope, Violation};

/// The most pieces of one send that its receiver may want at once.
const MAX_PIECES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// These three are ready to be tried.
    Stage(Stage),
    Cross,
    Flush,
    /// These wait for an event.
    Copying(Stage),
    InPacket,
    Offered(CallKey),
    Readable,
    Lent,
    Putting,
    Flushing,
}

pub(super) struct SendPiece {
    pub send: SendKey,
    pub endpoint: EndpointKey,
    /// What the receiver calls it.
    pub id: u64,
    pub offset: usize,
    pub length: usize,
    pub hops: Hops,
    pub link: LinkKey,
    /// Where to put it.
    pub remote: Option<Locator>,
    pub step: Step,
    pub exposure: Option<Exposure>,
    pub staged: Option<Staged>,
    /// Its link ended while it was being copied.
    is_orphan: bool,
}

impl Send {
    fn can_serve(&self, rtr: &Rtr, side: &Side) -> bool {
        let can_stage = |stage: Stage| {
            let engine = side.devices.get(usize::from(stage.device)).filter(|it| !it.is_transport);
            let is_offered = |offered: &Class| offered.beside(&self.class) == Some(stage.class);
            engine.is_some_and(|it| stage.class == Class::HOST || it.staging.iter().any(is_offered))
                && rtr.length <= side.staging_piece
                && !self.data.is_packed()
        };
        let is_from_host = rtr.stage.map_or(self.class, |stage| stage.class).is_host();
        let can_cross = match rtr.operation {
            Operation::FRAMES | Operation::BULK => is_from_host && rtr.length <= MAX_PAYLOAD,
            _ if self.data.is_packed() => false,
            Operation::OFFER | Operation::GET => true,
            Operation::PUT => rtr.locator.is_some(),
            Operation::MAP => is_from_host && rtr.stage.is_some(),
            _ => false,
        };
        let is_within = rtr.offset.checked_add(rtr.length).is_some_and(|end| end <= self.data.length as u64);
        rtr.length > 0 && is_within && rtr.stage.is_none_or(can_stage) && can_cross
    }
}

impl Transfers {
    pub fn on_rtr(&mut self, endpoint: EndpointKey, rtr: Rtr) -> Result<(), Violation> {
        let (send_key, id) = (key_of(rtr.send), rtr.piece);
        let refuse = |scope, reason: &str| Control::Refuse { piece: id, staging: false, scope, reason: reason.into() };
        self.matched_send(endpoint, send_key);
        let Some(send) = self.sends.get_mut(send_key).filter(|it| it.endpoint == endpoint && it.outcome.is_none())
        else {
            // The withdrawal went first, so the receiver only needs to hear that its memory will not be written.
            self.endpoints.send_control(endpoint, &refuse(Scope::Buffer, "the send has ended"));
            return Ok(());
        };
        if !send.can_serve(&rtr, self.endpoints.side()) {
            return Err(Violation("a wanted piece makes no sense"));
        }
        if send.pieces.len() >= MAX_PIECES {
            self.endpoints.send_control(endpoint, &refuse(Scope::Buffer, "too many pieces are under way"));
            return Ok(());
        }
        send.is_committed = true;
        let source = send.class;
        self.recall_early_offer(send_key);
        let Some(link) = self.endpoints.link_named(endpoint, rtr.link, End::Sender) else {
            self.endpoints.send_control(endpoint, &refuse(Scope::Lane, "the sender has lost the link"));
            return Ok(());
        };
        let (stage_out, operation, lane) = (rtr.stage, rtr.operation, self.endpoints.transport[link].lane());
        let piece = SendPiece {
            send: send_key,
            endpoint,
            id,
            offset: rtr.offset as usize,
            length: rtr.length as usize,
            hops: Hops { source, stage_out, operation, lane, stage_in: None, sink: rtr.landing },
            link,
            remote: rtr.locator,
            step: stage_out.map_or(Step::Cross, Step::Stage),
            exposure: None,
            staged: None,
            is_orphan: false,
        };
        let key = self.send_pieces.insert(link, piece);
        self.sends[send_key].pieces.push(key);
        self.advance_send_piece(key);
        Ok(())
    }

    /// Takes a piece's next steps, until it has to wait. Each step says whether it went on, or found something busy.
    pub(super) fn advance_send_piece(&mut self, key: SendPieceKey) {
        while let Some(piece) = self.send_pieces.get(key) {
            let went_on = match piece.step {
                Step::Stage(stage) => self.stage_out(key, stage),
                Step::Cross => self.cross(key),
                Step::Flush => self.flush_put(key),
                _ => return,
            };
            match went_on {
                Ok(true) => {}
                Ok(false) => {
                    let piece = &self.send_pieces[key];
                    let lacking = match (piece.step, &piece.staged) {
                        (Step::Stage(stage), None) => Resource::Staging(piece.endpoint, End::Sender, stage.class),
                        (Step::Stage(stage), Some(_)) => Resource::Engine(stage.device),
                        _ => Resource::Link(piece.link, End::Sender),
                    };
                    return self.stall(Stalled::SendPiece(key), lacking);
                }
                Err(refusal) => return self.refuse_piece(key, refusal),
            }
        }
    }

    fn stage_out(&mut self, key: SendPieceKey, stage: Stage) -> Result<bool, Refusal> {
        let piece = &mut self.send_pieces[key];
        if piece.staged.is_none() {
            let (engine, user) =
                (self.endpoints.transport.ports[stage.device.into()].plugin.domain(), id_of(piece.endpoint));
            let (staging, port, length) = (&mut self.staging, self.endpoints.transport[piece.link].port, piece.length);
            let block = if piece.hops.operation == Operation::MAP {
                let lender = (port, self.endpoints.transport.ports[port].plugin.domain());
                staging.take_to_lend(engine, lender, stage, user, length).map_err(Refusal::of_sharing)?
            } else {
                staging.take(engine, stage, End::Sender, user, length).map_err(|it| Refusal::of_buffer(true, it))?
            };
            piece.staged = block.map(Staged::new);
        }
        let Some(staged) = &mut piece.staged else { return Ok(false) };
        let part = (&self.sends[piece.send].data, piece.offset, piece.length);
        piece.step = match staged.copy(
            &mut self.endpoints.transport.ports,
            Purpose::Send(key),
            piece.hops.copy(End::Sender),
            part,
        )? {
            Called::Busy => return Ok(false),
            Called::Pending(_) => Step::Copying(stage),
            Called::Done => Step::Cross,
        };
        Ok(true)
    }

    pub fn on_send_call(&mut self, key: SendPieceKey, result: plugin::Result<()>) {
        let Some(piece) = self.send_pieces.get_mut(key) else { return };
        match (piece.step, result) {
            (Step::Copying(_), _) if piece.is_orphan => self.end_send_piece(key),
            (Step::Copying(_), Err(cause)) => self.refuse_piece(key, Refusal::by_memory(true, cause)),
            (Step::Copying(stage), Ok(())) => {
                piece.step = Step::Stage(stage);
                match self.sends[piece.send].outcome {
                    Some(_) => self.stop_send_piece(key),
                    None => self.advance_send_piece(key),
                }
            }
            (_, result) => self.on_lane_call(key, result),
        }
    }

    /// The receiver no longer reads, or wants, the piece that it calls `id`.
    pub fn on_taken(&mut self, endpoint: EndpointKey, send: SendKey, id: u64) {
        let pieces = self.matched_send(endpoint, send).map(|send| send.pieces.clone()).unwrap_or_default();
        match pieces.into_iter().find(|&piece| self.send_pieces[piece].id == id) {
            Some(key) if self.send_pieces[key].step == Step::Readable => self.end_send_piece(key),
            Some(key) => self.stop_send_piece(key),
            None => {}
        }
    }

    /// Ends a piece as soon as its memory is quiet.
    pub(super) fn stop_send_piece(&mut self, key: SendPieceKey) {
        let Some(piece) = self.send_pieces.get(key) else { return };
        let is_quiet = match piece.step {
            // A receiver that has opened its memory to a put waits to hear that none will come.
            Step::Stage(_) | Step::Cross => return self.refuse_piece(key, Refusal::of_buffer(false, Error::Cancelled)),
            Step::InPacket => self.endpoints.transport.take_back(piece.link, Owner::Piece(key)),
            Step::Offered(call) => self.recall(piece.link, call),
            Step::Readable => self.sends[piece.send].is_released,
            // The receiver finds out for itself if it was too late.
            Step::Lent => true,
            Step::Copying(_) | Step::Putting | Step::Flush | Step::Flushing => false,
        };
        if is_quiet {
            self.end_send_piece(key);
        }
    }

    pub(super) fn send_pieces_lose_link(&mut self, link: LinkKey) {
        for key in self.send_pieces.of(link) {
            match self.send_pieces.get_mut(key) {
                Some(piece) if matches!(piece.step, Step::Copying(_)) => piece.is_orphan = true,
                _ => self.end_send_piece(key),
            }
        }
    }

    pub fn end_send_piece(&mut self, key: SendPieceKey) {
        let Some(piece) = self.send_pieces.remove(key) else { return };
        self.sends[piece.send].pieces.retain(|other| *other != key);
        self.release_memory(piece.exposure, piece.staged);
        self.conclude_send(piece.send);
    }
}
