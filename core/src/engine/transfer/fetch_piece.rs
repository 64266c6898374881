//! One piece, at the receiver: ask for it, let it cross the lane, then copy it out of staging if the route says so.

use std::ops::Range;

use laneway_plugin_api::{self as plugin, Class, Operation};

use super::Stalled;
use super::fetch::{Receipt, Source};
use super::hops::{Exposure, Refusal, Staged, plugin_key};
use crate::engine::link::Target;
use crate::engine::ports::{Called, Purpose};
use crate::engine::{CallKey, ConnectionKey, Engine, FetchKey, FetchPieceKey, LinkKey, id_of, key_of};
use crate::error::printable;
use crate::memory::Data;
use crate::planner::{End, Hop, Lane, Route, Stage};
use crate::wire::{Bytes, Control, Header, Locator, Scope, Violation, Want};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// These two are ready to be tried.
    Pull,
    Unstage,
    /// These wait for an event.
    Wanted,
    Landing,
    Pulling(CallKey),
    Copying,
    /// Its lane has failed. It is asked for again only once the link is quiet.
    Doomed,
}

pub(super) struct FetchPiece {
    fetch: FetchKey,
    range: Range<usize>,
    pub link: LinkKey,
    lane: Option<Lane>,
    operation: Operation,
    stage_out: Option<Stage>,
    stage_in: Option<Stage>,
    step: Step,
    /// Where to pull it from.
    remote: Option<Locator>,
    /// Its registration ends before its staging memory is used again.
    exposure: Option<Exposure>,
    staged: Option<Staged>,
    /// Where it lands if the sink has to unpack it.
    packed: Vec<u8>,
    is_early: bool,
}

impl FetchPiece {
    pub fn new(
        fetch: FetchKey,
        range: Range<usize>,
        route: &Route,
        lane: Option<Lane>,
        link: LinkKey,
        staged: Option<Staged>,
    ) -> FetchPiece {
        let (operation, stage_out, stage_in) = (route.operation, route.stage_out, route.stage_in);
        let (remote, exposure, packed, is_early) = Default::default();
        FetchPiece {
            fetch,
            range,
            link,
            lane,
            operation,
            stage_out,
            stage_in,
            step: Step::Wanted,
            remote,
            exposure,
            staged,
            packed,
            is_early,
        }
    }

    pub fn length(&self) -> usize {
        self.range.len()
    }

    fn is_by_cpu(&self) -> bool {
        matches!(self.operation, Operation::FRAMES | Operation::BULK)
    }
}

impl Engine {
    /// The classes that a piece's lane reads and writes.
    fn lane_classes(&self, key: FetchPieceKey) -> (Class, Class) {
        let piece = &self.transfers.fetch_pieces[key];
        let (source, sink) = self.transfers.fetches[piece.fetch].buffers;
        (
            piece.stage_out.map_or(source.class, |stage| stage.class),
            piece.stage_in.map_or(sink.class, |stage| stage.class),
        )
    }

    /// The buffer and offset at which a piece leaves its lane.
    fn landing_place(&mut self, key: FetchPieceKey) -> (Data, usize) {
        let piece = &mut self.transfers.fetch_pieces[key];
        let (fetch, length) = (&self.transfers.fetches[piece.fetch], piece.range.len());
        if let Some(staged) = &piece.staged {
            (staged.data(length), 0)
        } else if fetch.sink.is_packed() {
            piece.packed = vec![0; length];
            // SAFETY: the piece holds the vector until it has landed.
            (unsafe { Data::host(piece.packed.as_mut_ptr(), length) }, 0)
        } else {
            (fetch.sink, fetch.at + piece.range.start)
        }
    }

    /// Asks for a piece over the link called `link`, or fetches it at once if there is a `ticket` for it.
    pub(super) fn start_fetch_piece(&mut self, key: FetchPieceKey, link: u32, ticket: Option<Bytes>) {
        let classes = self.lane_classes(key);
        let piece = &self.transfers.fetch_pieces[key];
        let (fetch, range) = (&self.transfers.fetches[piece.fetch], piece.range.clone());
        let send = match (&fetch.source, &piece.staged) {
            (Source::Peer(send), _) => *send,
            (Source::Held(bytes), staged) => {
                // Staging memory is plain, so filling it cannot fail.
                let _ = staged.as_ref().map(|staged| staged.data(range.len()).fill(0, &bytes[range]));
                self.transfers.fetch_pieces[key].step = Step::Unstage;
                return self.run_fetch_piece(key);
            }
        };
        let (connection, offset) = (fetch.connection, (fetch.from + range.start) as u64);
        let (operation, stage) = (piece.operation, piece.stage_out);
        if !piece.is_by_cpu() && operation != Operation::MAP {
            let port = self.links[piece.link].port;
            let (data, offset) = self.landing_place(key);
            // SAFETY: the spans are the fetch's buffer or the piece's block, which both outlive the exposure.
            match unsafe {
                Exposure::new(&self.ports, port, operation, classes, End::Receiver, data.spans(offset, range.len()))
            } {
                Ok(exposure) => self.transfers.fetch_pieces[key].exposure = Some(exposure),
                Err(refusal) => return self.on_refusal(key, End::Receiver, refusal),
            }
        }
        let piece = &mut self.transfers.fetch_pieces[key];
        if let Some(ticket) = ticket {
            (piece.remote, piece.step, piece.is_early) = (Some(Locator { key: ticket, address: 0 }), Step::Pull, true);
            return self.run_fetch_piece(key);
        }
        let locator = piece.exposure.as_ref().filter(|_| operation == Operation::PUT).map(Exposure::locator);
        let want = Want {
            send,
            piece: id_of(key),
            offset,
            length: range.len() as u64,
            stage,
            link,
            operation,
            landing: classes.1,
            locator,
        };
        self.tell(connection, &Control::Want(want));
    }

    /// A piece of this connection that waits to hear from its sender.
    fn wanted_piece(&mut self, connection: ConnectionKey, key: FetchPieceKey) -> Option<&mut FetchPiece> {
        let fetches = &self.transfers.fetches;
        self.transfers
            .fetch_pieces
            .get_mut(key)
            .filter(|piece| piece.step == Step::Wanted && fetches[piece.fetch].connection == connection)
    }

    /// Says where the data of a piece goes.
    pub(in crate::engine) fn on_piece(
        &mut self,
        link: LinkKey,
        header: Header,
    ) -> Result<(Target, Data, usize), Violation> {
        let key = key_of(header.word);
        let Some(piece) = self.wanted_piece(self.links[link].connection, key) else {
            return Ok((Target::Void, Data::EMPTY, 0));
        };
        if piece.link != link || !piece.is_by_cpu() || piece.range.len() != header.payload {
            return Err(Violation("a piece is not what was wanted"));
        }
        piece.step = Step::Landing;
        let (sink, offset) = self.landing_place(key);
        Ok((Target::Piece(key), sink, offset))
    }

    pub(in crate::engine) fn on_ready(
        &mut self,
        connection: ConnectionKey,
        send: u64,
        key: FetchPieceKey,
        locator: &Locator,
    ) {
        match self
            .wanted_piece(connection, key)
            .filter(|piece| matches!(piece.operation, Operation::GET | Operation::OFFER | Operation::MAP))
        {
            Some(piece) => {
                (piece.remote, piece.step) = (Some(locator.clone()), Step::Pull);
                self.advance_fetch_piece(key);
            }
            None => self.tell(connection, &Control::Taken { send, piece: id_of(key) }),
        }
    }

    pub(in crate::engine) fn on_pushed(&mut self, connection: ConnectionKey, key: FetchPieceKey) {
        if self.wanted_piece(connection, key).is_some_and(|piece| piece.operation == Operation::PUT) {
            self.piece_has_crossed(key);
        }
    }

    pub(in crate::engine) fn on_refuse(
        &mut self,
        connection: ConnectionKey,
        key: FetchPieceKey,
        staging: bool,
        scope: Scope,
        reason: &str,
    ) {
        if let Some(fetch) = self.wanted_piece(connection, key).map(|piece| piece.fetch) {
            let reason = format!("at the sender: {}", printable(reason));
            self.on_refusal(key, End::Sender, Refusal { scope, ..Refusal::of_buffer(staging, reason) });
            self.schedule(fetch);
        }
    }

    /// Takes a piece's next steps, and then its fetch's.
    pub(super) fn advance_fetch_piece(&mut self, key: FetchPieceKey) {
        if let Some(fetch) = self.transfers.fetch_pieces.get(key).map(|piece| piece.fetch) {
            self.run_fetch_piece(key);
            self.schedule(fetch);
        }
    }

    fn run_fetch_piece(&mut self, key: FetchPieceKey) {
        while let Some(piece) = self.transfers.fetch_pieces.get(key) {
            let went_on = match piece.step {
                Step::Pull if piece.operation == Operation::MAP => self.borrow(key),
                Step::Pull => self.pull(key),
                Step::Unstage => self.unstage(key),
                _ => return,
            };
            match went_on {
                Ok(true) => {}
                Ok(false) => return self.transfers.stalled.push_back(Stalled::FetchPiece(key)),
                Err(refusal) => return self.on_refusal(key, End::Receiver, refusal),
            }
        }
    }

    fn pull(&mut self, key: FetchPieceKey) -> Result<bool, Refusal> {
        let (_, class) = self.lane_classes(key);
        let piece = &mut self.transfers.fetch_pieces[key];
        let (Some(exposure), Some(remote)) = (&piece.exposure, &piece.remote) else { return Ok(false) };
        let (link, remote_key) = (&self.links[piece.link], plugin_key(&remote.key)?);
        // SAFETY: the piece keeps its memory valid, and registered, until the call ends.
        let pull = |plugin: &mut plugin::host::Port, token| unsafe {
            match piece.operation {
                Operation::GET => plugin.get(link.id, &[exposure.piece(End::Receiver, remote)], &remote_key, token),
                _ => plugin.fetch(link.id, &remote_key, &exposure.spans, &class, token),
            }
        };
        match self.ports.call(link.port, piece.link, Purpose::Fetch(key), pull).map_err(Refusal::by_lane)? {
            Called::Busy => return Ok(false),
            Called::Pending(call) => piece.step = Step::Pulling(call),
            Called::Done => self.mark_crossed(key),
        }
        Ok(true)
    }

    /// Makes the block that the sender has lent the piece's staging memory. The sender hears when the piece ends.
    fn borrow(&mut self, key: FetchPieceKey) -> Result<bool, Refusal> {
        let piece = &mut self.transfers.fetch_pieces[key];
        let (Some(stage), Some(loan)) = (piece.stage_in, &piece.remote) else { return Ok(false) };
        let [engine, lender] =
            [stage.device.into(), self.links[piece.link].port].map(|it| self.ports[it].plugin.domain());
        let user = id_of(self.transfers.fetches[piece.fetch].connection);
        let block = self.transfers.staging.borrow(engine, lender, user, loan, piece.range.len());
        (piece.staged, piece.step) = (Some(Staged::new(block.map_err(Refusal::of_sharing)?, stage)), Step::Unstage);
        self.count_received(key);
        Ok(true)
    }

    fn mark_crossed(&mut self, key: FetchPieceKey) {
        // An offer's sender learns of its end from the plugin.
        if self.transfers.fetch_pieces[key].operation == Operation::GET {
            self.say_taken(key);
        }
        let piece = &mut self.transfers.fetch_pieces[key];
        let fetch = &mut self.transfers.fetches[piece.fetch];
        let is_by_completion = matches!(piece.step, Step::Pulling(_));
        (piece.step, piece.remote, piece.exposure) = (Step::Unstage, None, None);
        if piece.is_early {
            fetch.receipt = match self.links.get(piece.link) {
                Some(link) if link.is_inbound => Receipt::Never,
                _ if is_by_completion => Receipt::WithOthers,
                _ => Receipt::AtOnce,
            };
        }
        self.count_received(key);
    }

    fn count_received(&mut self, key: FetchPieceKey) {
        let piece = &self.transfers.fetch_pieces[key];
        let connection = self.connections.get_mut(self.transfers.fetches[piece.fetch].connection);
        if let Some((connection, lane)) = connection.zip(piece.lane) {
            connection.count_piece(lane.reversed(), true, piece.range.len());
        }
    }

    /// Lets the sender reuse what it had made ready for this piece, if anything.
    fn say_taken(&mut self, key: FetchPieceKey) {
        let piece = &mut self.transfers.fetch_pieces[key];
        let fetch = &self.transfers.fetches[piece.fetch];
        if let (Some(_), false, &Source::Peer(send)) = (piece.remote.take(), piece.is_early, &fetch.source) {
            self.tell(fetch.connection, &Control::Taken { send, piece: id_of(key) });
        }
    }

    pub(in crate::engine) fn piece_has_crossed(&mut self, key: FetchPieceKey) {
        if self.transfers.fetch_pieces.contains_key(key) {
            self.mark_crossed(key);
            self.advance_fetch_piece(key);
        }
    }

    fn unstage(&mut self, key: FetchPieceKey) -> Result<bool, Refusal> {
        let piece = &mut self.transfers.fetch_pieces[key];
        let (fetch_key, fetch) = (piece.fetch, &self.transfers.fetches[piece.fetch]);
        let offset = fetch.at + piece.range.start;
        if let Some(staged) = &mut piece.staged {
            let sink = (fetch.sink, fetch.buffers.1.class);
            match staged.copy(&mut self.ports, Purpose::Fetch(key), End::Receiver, sink, offset, piece.range.len())? {
                Called::Busy => return Ok(false),
                Called::Pending(_) => piece.step = Step::Copying,
                Called::Done if staged.block.is_revoked() => {
                    return Err(Refusal {
                        is_recall: true,
                        ..Refusal::of_buffer(false, "the sender took a piece back")
                    });
                }
                Called::Done => self.end_fetch_piece(key, true),
            }
            return Ok(true);
        }
        let unpacked = if fetch.sink.is_packed() { fetch.sink.fill(offset, &piece.packed) } else { Ok(()) };
        self.end_fetch_piece(key, unpacked.is_ok());
        if let Err(error) = unpacked {
            self.abort_fetch(fetch_key, error);
        }
        Ok(true)
    }

    pub(in crate::engine) fn on_fetch_call(&mut self, key: FetchPieceKey, result: plugin::Result<()>) {
        let Some(piece) = self.transfers.fetch_pieces.get_mut(key) else { return };
        let fetch = piece.fetch;
        match (piece.step, result) {
            (Step::Copying, Ok(())) => piece.step = Step::Unstage,
            (Step::Copying, Err(cause)) => self.on_refusal(key, End::Receiver, Refusal::by_memory(true, cause)),
            (_, Ok(())) => self.mark_crossed(key),
            (_, Err(cause)) => self.on_refusal(key, End::Receiver, Refusal::by_lane(cause)),
        }
        self.run_fetch_piece(key);
        self.schedule(fetch);
    }

    /// Strikes out the hop that refused, at the end `by`, so that the piece goes another way.
    fn on_refusal(&mut self, key: FetchPieceKey, by: End, refusal: Refusal) {
        let (from, to) = self.lane_classes(key);
        let piece = &mut self.transfers.fetch_pieces[key];
        let fetch = &mut self.transfers.fetches[piece.fetch];
        let (source, sink) = fetch.buffers;
        let hop = match (refusal.staging, by, piece.lane) {
            (true, End::Sender, _) if piece.stage_out.is_some() => {
                piece.stage_out.map(|it| Hop::Copy { end: by, device: it.device, from: source.class, to: from })
            }
            (true, End::Receiver, _) | (_, _, None) => {
                piece.stage_in.map(|it| Hop::Copy { end: by, device: it.device, from: to, to: sink.class })
            }
            (.., Some(lane)) => Some(Hop::Cross { lane, operation: piece.operation, from, to }),
        };
        if refusal.scope == Scope::Lane && self.links.contains_key(piece.link) {
            piece.step = Step::Doomed;
            let link = piece.link;
            return if !refusal.link_is_down {
                self.break_link(link, &refusal.reason)
            };
        }
        let (connection, is_news) = (fetch.connection, fetch.error.is_none() && !refusal.is_recall);
        if let Some(hop) = hop {
            fetch.strike(hop, &refusal.reason);
            if refusal.scope == Scope::Classes {
                self.strike_hop(connection, End::Receiver, hop, &refusal.reason);
            } else if is_news {
                self.warn_of_refusal(connection, hop, &refusal.reason);
            }
        }
        self.end_fetch_piece(key, false);
    }

    /// Ends a piece as soon as nothing can write to its memory.
    pub(super) fn stop_fetch_piece(&mut self, key: FetchPieceKey) {
        let Some(piece) = self.transfers.fetch_pieces.get(key) else { return };
        let link = piece.link;
        let is_quiet = match piece.step {
            Step::Pull => true,
            // The sender may be putting already, and will say when it is done.
            Step::Wanted => piece.operation != Operation::PUT,
            Step::Landing => self.void_landing(link),
            Step::Pulling(call) => self.links.get(link).is_some_and(|link| self.ports.recall(call, link.id).is_some()),
            Step::Unstage | Step::Copying | Step::Doomed => false,
        };
        if is_quiet {
            self.end_fetch_piece(key, false);
        }
    }

    pub(super) fn fetch_pieces_lose_link(&mut self, link: LinkKey) {
        let needs_link =
            |piece: &FetchPiece| piece.link == link && !matches!(piece.step, Step::Unstage | Step::Copying);
        let lost: Vec<_> = self
            .transfers
            .fetch_pieces
            .iter()
            .filter(|(_, piece)| needs_link(piece))
            .map(|(key, piece)| (key, piece.fetch))
            .collect();
        lost.iter().for_each(|&(key, _)| self.end_fetch_piece(key, false));
        lost.iter().for_each(|&(_, fetch)| self.schedule(fetch));
    }

    /// Forgets a piece. The caller then schedules its fetch.
    fn end_fetch_piece(&mut self, key: FetchPieceKey, is_in_place: bool) {
        self.say_taken(key);
        let Some(piece) = self.transfers.fetch_pieces.remove(key) else { return };
        let fetch = &mut self.transfers.fetches[piece.fetch];
        fetch.pieces.retain(|other| *other != key);
        if !is_in_place {
            fetch.miss(piece.range);
        }
        drop(piece.exposure);
        if let Some(staged) = piece.staged {
            self.transfers.staging.give(staged.block);
        }
    }
}
