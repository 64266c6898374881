//! One piece, at the receiver: asked for, across the lane, for which see `fetch_lane`, and then out of staging.

use std::ops::Range;

use laneway_plugin_api::{self as plugin, Operation};

use super::Transfers;
use super::exposure::{Exposure, fitting};
use super::fetch::Source;
use super::hops::Hops;
use super::refusal::Refusal;
use super::staged::Staged;
use super::{Resource, Stalled};
use crate::clock::{self, Time};
use crate::key::{CallKey, FetchKey, FetchPieceKey, LinkKey, id_of};
use crate::memory::Data;
use crate::planner::End;
use crate::transport::{Called, Purpose};
use crate::transport::{Owner, Packet};
use crate::wire::{Control, Locator, Rtr};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// These two are ready to be tried.
    Pull,
    Unstage,
    /// These wait for an event.
    Wanted,
    Landing,
    Pulling(CallKey),
    Copying,
    /// Its lane has failed. It is asked for again only once the link is quiet.
    LaneFailed,
}

pub(super) struct FetchPiece {
    pub fetch: FetchKey,
    pub range: Range<usize>,
    pub hops: Hops,
    pub link: LinkKey,
    pub step: Step,
    /// Where to pull it from. The sender keeps that ready until it hears that the piece was taken.
    pub remote: Option<Locator>,
    pub exposure: Option<Exposure>,
    pub staged: Option<Staged>,
    pub asked_at: Time,
    /// Only one of full length says how wide the window should be.
    pub is_full: bool,
    /// It gets its staging memory only once it has come.
    pub lands_in_heap: bool,
    /// Where it lands then, or if the sink has to unpack it.
    heap: Vec<u8>,
}

impl Transfers {
    pub(super) fn add_fetch_piece(
        &mut self,
        fetch: FetchKey,
        range: Range<usize>,
        hops: Hops,
        link: LinkKey,
        staged: Option<Staged>,
    ) -> FetchPieceKey {
        let (step, (remote, exposure, asked_at, is_full, lands_in_heap, heap)) = (Step::Wanted, Default::default());
        let piece = FetchPiece {
            fetch,
            range,
            hops,
            link,
            step,
            remote,
            exposure,
            staged,
            asked_at,
            is_full,
            lands_in_heap,
            heap,
        };
        let key = self.fetch_pieces.insert(link, piece);
        self.fetches[fetch].schedule().pieces.push(key);
        key
    }

    /// The buffer and offset at which a piece leaves its lane.
    pub(super) fn landing_place(&mut self, key: FetchPieceKey) -> (Data, usize) {
        let piece = &mut self.fetch_pieces[key];
        let (fetch, length) = (&self.fetches[piece.fetch], piece.range.len());
        if let Some(staged) = &piece.staged {
            (staged.data(length), 0)
        } else if fetch.sink.is_packed() || piece.lands_in_heap {
            piece.heap.resize(length, 0);
            // SAFETY: the piece holds the vector until it has landed.
            (unsafe { Data::host(piece.heap.as_mut_ptr(), length) }, 0)
        } else {
            (fetch.sink, fetch.at + piece.range.start)
        }
    }

    /// Asks for a piece over the link called `link`, or takes it from a payload that is here.
    pub(super) fn ask_for_piece(&mut self, key: FetchPieceKey, link: u32) {
        let piece = &mut self.fetch_pieces[key];
        let (fetch, range, hops) = (&self.fetches[piece.fetch], piece.range.clone(), piece.hops);
        let send = match &fetch.source {
            &Source::Peer(send) => send,
            Source::Held(bytes) => {
                // Staging memory is plain, so filling it cannot fail.
                let _ = piece.staged.as_ref().map(|staged| staged.data(range.len()).fill(0, &bytes[range]));
                piece.step = Step::Unstage;
                return self.run_fetch_piece(key);
            }
        };
        let (endpoint, offset, length) = (fetch.endpoint, (fetch.from + range.start) as u64, range.len() as u64);
        match self.open_landing(key) {
            Ok(locator) => {
                let (piece, stage, operation, landing) = (id_of(key), hops.stage_out, hops.operation, hops.on_lane().1);
                let rtr = Rtr { send, piece, offset, length, stage, link, operation, landing, locator };
                let packet = Packet::control(&Control::Rtr(rtr)).owned_by(Owner::Rtr(key));
                self.endpoints.transport.send(self.endpoints.control(endpoint), packet);
            }
            Err(refusal) => self.on_refusal_at_receiver(key, End::Receiver, refusal),
        }
    }

    /// Makes sure that a lane which writes by itself can write to the landing place, and says where a put finds that.
    fn open_landing(&mut self, key: FetchPieceKey) -> Result<Option<Locator>, Refusal> {
        let operation = self.fetch_pieces[key].hops.operation;
        if !matches!(operation, Operation::OFFER | Operation::GET | Operation::PUT) {
            return Ok(None);
        }
        let ((data, offset), piece) = (self.landing_place(key), &mut self.fetch_pieces[key]);
        let (port, length) = (self.endpoints.transport.port_of(piece.link), piece.range.len());
        if operation == Operation::OFFER {
            let fits = data.with_spans(offset, length, |spans| fitting(port, operation, piece.hops.on_lane(), spans));
            return fits.map(|_| None);
        }
        let (fetch, is_in_sink) = (&mut self.fetches[piece.fetch], piece.staged.is_none() && piece.heap.is_empty());
        let transfer = is_in_sink.then_some((fetch.at..fetch.at + fetch.length, &mut fetch.schedule().held));
        // SAFETY: the memory is the fetch's buffer or the piece's own, which both outlive the exposure.
        let exposure = unsafe { Exposure::new((port, &piece.hops, End::Receiver), (&data, offset, length), transfer) }?;
        Ok(Some(piece.exposure.insert(exposure)).filter(|_| operation == Operation::PUT).map(|it| it.locator()))
    }

    /// Takes a piece's next steps, and then its fetch's.
    pub(super) fn advance_fetch_piece(&mut self, key: FetchPieceKey) {
        if let Some(fetch) = self.fetch_pieces.get(key).map(|piece| piece.fetch) {
            self.run_fetch_piece(key);
            self.schedule(fetch);
        }
    }

    /// Each step says whether it went on, or found something busy.
    fn run_fetch_piece(&mut self, key: FetchPieceKey) {
        while let Some(piece) = self.fetch_pieces.get(key) {
            let went_on = match piece.step {
                Step::Pull => self.pull(key),
                Step::Unstage => self.unstage(key),
                _ => return,
            };
            match went_on {
                Ok(true) => {}
                Ok(false) => {
                    let piece = &self.fetch_pieces[key];
                    let lacking = match piece.hops.stage_in.filter(|_| piece.step == Step::Unstage) {
                        Some(stage) if piece.staged.is_some() => Resource::Engine(stage.device),
                        Some(stage) => {
                            Resource::Staging(self.fetches[piece.fetch].endpoint, End::Receiver, stage.class)
                        }
                        None => Resource::Link(piece.link, End::Receiver),
                    };
                    return self.stall(Stalled::FetchPiece(key), lacking);
                }
                Err(refusal) => return self.on_refusal_at_receiver(key, End::Receiver, refusal),
            }
        }
    }

    fn unstage(&mut self, key: FetchPieceKey) -> Result<bool, Refusal> {
        let piece = &mut self.fetch_pieces[key];
        let (fetch_key, fetch) = (piece.fetch, &self.fetches[piece.fetch]);
        let (offset, length) = (fetch.at + piece.range.start, piece.range.len());
        if let (Some(stage), None) = (piece.hops.stage_in, &piece.staged) {
            let engine = self.endpoints.transport.ports[stage.device.into()].plugin.domain();
            let block = self.staging.take(engine, stage, End::Receiver, id_of(fetch.endpoint), length);
            let Some(block) = block.map_err(|error| Refusal::of_buffer(true, error))? else { return Ok(false) };
            // Staging memory is plain, so filling it cannot fail.
            let _ = piece.staged.insert(Staged::new(block)).data(length).fill(0, &std::mem::take(&mut piece.heap));
        }
        if let Some(staged) = &mut piece.staged {
            let part = (&fetch.sink, offset, length);
            match staged.copy(
                &mut self.endpoints.transport.ports,
                Purpose::Fetch(key),
                piece.hops.copy(End::Receiver),
                part,
            )? {
                Called::Busy => return Ok(false),
                Called::Pending(_) => piece.step = Step::Copying,
                Called::Done if staged.block.is_revoked() => return Err(Refusal::of_revoked_loan()),
                Called::Done => self.end_fetch_piece(key, true),
            }
            return Ok(true);
        }
        let unpacked = if fetch.sink.is_packed() { fetch.sink.fill(offset, &piece.heap) } else { Ok(()) };
        self.end_fetch_piece(key, unpacked.is_ok());
        if let Err(error) = unpacked {
            self.abort_fetch(fetch_key, error);
        }
        Ok(true)
    }

    pub fn on_fetch_call(&mut self, key: FetchPieceKey, result: plugin::Result<()>) {
        let Some(piece) = self.fetch_pieces.get_mut(key) else { return };
        let fetch = piece.fetch;
        match (piece.step, result) {
            (Step::Copying, Ok(())) => piece.step = Step::Unstage,
            (Step::Copying, Err(cause)) => {
                self.on_refusal_at_receiver(key, End::Receiver, Refusal::by_memory(true, cause))
            }
            (_, Ok(())) => self.mark_crossed(key),
            (_, Err(cause)) => self.on_refusal_at_receiver(key, End::Receiver, Refusal::by_lane(cause)),
        }
        self.run_fetch_piece(key);
        self.schedule(fetch);
    }

    /// Ends a piece as soon as nothing can write to its memory.
    pub(super) fn stop_fetch_piece(&mut self, key: FetchPieceKey) {
        let Some(piece) = self.fetch_pieces.get(key) else { return };
        let is_quiet = match piece.step {
            Step::Pull => true,
            // The sender may be putting already, and will say when it is done.
            Step::Wanted if piece.hops.operation == Operation::PUT => false,
            Step::Wanted => {
                self.cancel_rtr(key);
                true
            }
            Step::Landing => self.endpoints.transport.stop_landing(piece.link),
            Step::Pulling(call) => self.recall(piece.link, call),
            // One that is still in the heap may wait long for its block.
            Step::Unstage => piece.lands_in_heap && piece.staged.is_none(),
            Step::Copying | Step::LaneFailed => false,
        };
        if is_quiet {
            self.end_fetch_piece(key, false);
        }
    }

    /// Takes back the request for a piece. A stream asks again for the same send, whose pieces must not pile up.
    fn cancel_rtr(&mut self, key: FetchPieceKey) {
        let fetch = &self.fetches[self.fetch_pieces[key].fetch];
        let (endpoint, &Source::Peer(send)) = (fetch.endpoint, &fetch.source) else { return };
        let control = self.endpoints.control(endpoint);
        if !self.endpoints.transport.unqueue(control, Owner::Rtr(key)) {
            self.endpoints.send_control(endpoint, &Control::Taken { send, piece: id_of(key) });
        }
    }

    /// Returns the fetches that have lost pieces, which the caller then schedules.
    pub(super) fn fetch_pieces_lose_link(&mut self, link: LinkKey) -> Vec<FetchKey> {
        let pieces = &self.fetch_pieces;
        let needs_link = |&key: &FetchPieceKey| !matches!(pieces[key].step, Step::Unstage | Step::Copying);
        let (lost, fetches): (Vec<_>, _) =
            pieces.of(link).into_iter().filter(needs_link).map(|key| (key, pieces[key].fetch)).unzip();
        for key in lost {
            self.end_fetch_piece(key, false);
        }
        fetches
    }

    /// Forgets a piece. The caller then schedules its fetch.
    pub(super) fn end_fetch_piece(&mut self, key: FetchPieceKey, is_in_place: bool) {
        self.say_taken(key);
        let Some(piece) = self.fetch_pieces.remove(key) else { return };
        let schedule = self.fetches[piece.fetch].schedule();
        schedule.pieces.retain(|other| *other != key);
        if let Some(it) = self.windows.get_mut(piece.link) {
            it.in_heap -= usize::from(piece.lands_in_heap);
        }
        self.heap_room += if piece.lands_in_heap { piece.range.len() } else { 0 };
        if !is_in_place {
            schedule.miss(piece.range);
        } else if let Some((window, watchdog)) = self.windows.entry(piece.link).zip(self.watchdogs.entry(piece.link)) {
            let took = clock::now() - piece.asked_at;
            watchdog.or_default().note(took);
            if piece.is_full {
                window.or_default().note(took);
            }
        }
        self.release_memory(piece.exposure, piece.staged);
    }
}
