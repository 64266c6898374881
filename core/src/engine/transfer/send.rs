//! A send's life: announced, and then waiting on its receiver.

use laneway_plugin_api::{Class, Key};
use smallvec::SmallVec;

use crate::engine::connection::Message;
use crate::engine::{CallKey, EndpointKey, Engine, LinkKey, RequestKey, SendKey, SendPieceKey, id_of};
use crate::memory::Data;
use crate::planner::Lane;
use crate::request::State;
use crate::wire::{Announcement, Control, Fault, Kind};
use crate::{Error, Result};

pub(super) struct Send {
    pub connection: EndpointKey,
    request: RequestKey,
    pub data: Data,
    pub class: Class,
    kind: Kind,
    /// Its early offer, until that ends.
    pub early: Option<(LinkKey, CallKey)>,
    pub pieces: SmallVec<[SendPieceKey; 4]>,
    /// Once this is known, the send ends as soon as its memory is quiet.
    pub outcome: Option<Result<()>>,
    /// The receiver may have what it needs, so cancelling can no longer promise that nothing was delivered.
    pub is_committed: bool,
    /// The receiver reads none of it any more.
    pub is_released: bool,
}

impl Engine {
    /// Starts a send. With a `lane`, the payload is put on offer there if it can be.
    pub(in crate::engine) fn announce(
        &mut self,
        connection: EndpointKey,
        request: RequestKey,
        message: &Message,
        lane: Option<Lane>,
        may_hold: bool,
    ) {
        let (data, buffer) = (message.data, self.classes.buffer(&message.data));
        let kind = if message.kind == Kind::SYNCHRONOUS { Kind::TAGGED } else { message.kind };
        let key = self.transfers.sends.insert_with_key(connection, |_| Send {
            connection,
            request,
            data,
            class: buffer.class,
            kind,
            early: None,
            pieces: SmallVec::new(),
            outcome: None,
            is_committed: data.length == 0,
            is_released: false,
        });
        self.connections[connection].transfers += 1;
        self.requests.set_state(request, State::Sending(key));

        let (landing, mut ticket) = (message.destination.as_ref().unwrap_or(&buffer.class), Key::EMPTY);
        let link = lane.and_then(|lane| self.offer_early(key, lane, landing, &mut ticket));
        let offer = link.map(|name| (name, ticket.as_bytes()));
        Announcement { send: id_of(key), length: data.length, buffer, offer }
            .with_prefix(message.announced_header(), |prefix| {
                self.send_prefix(connection, kind.with(Kind::ANNOUNCED), message.word, prefix, may_hold)
            });
    }

    pub(super) fn live_send(&mut self, key: EndpointKey, send: SendKey) -> Option<&mut Send> {
        self.transfers.sends.get_mut(send).filter(|send| send.connection == key)
    }

    pub(in crate::engine) fn on_finish(&mut self, key: EndpointKey, send_key: SendKey, fault: Option<Fault>) {
        let Some(send) = self.live_send(key, send_key) else { return };
        // A send that was received whole has succeeded, even if it was cancelled meanwhile.
        send.outcome = fault.map_or(Some(Ok(())), |fault| send.outcome.take().or(Some(Err(fault.into()))));
        send.is_released = true;
        self.wind_down(send_key);
        self.expect_end(send_key);
    }

    /// The receiver may answer a send that it has taken before the plugin here reports the buffer free.
    fn expect_end(&mut self, key: SendKey) {
        if let Some(send) = self.transfers.sends.get(key) {
            self.requests.reserve_upcall(send.request);
        }
    }

    /// The receiver has fetched an early offer. That ends by itself. This gives the end its place among the peer's
    /// messages, and tells the outcome if the offer's link ends first.
    pub(in crate::engine) fn on_fetched(&mut self, key: EndpointKey, send_key: SendKey) {
        match self.live_send(key, send_key) {
            Some(send) if send.early.is_some() && send.pieces.is_empty() => {
                send.outcome = Some(Ok(()));
                self.expect_end(send_key);
            }
            Some(_) => self.on_finish(key, send_key, None),
            None => {}
        }
    }

    /// Keeps a cancel from promising that a send has had no effect.
    pub(in crate::engine) fn commit_send(&mut self, request: RequestKey) {
        if let State::Sending(send) = self.requests.state(request) {
            self.transfers.sends[send].is_committed = true;
        }
    }

    /// Gives a send up, and tells its receiver unless that knows the outcome.
    pub(in crate::engine) fn withdraw(&mut self, key: SendKey, why: Error) {
        if let Some(send) = self.transfers.sends.get_mut(key).filter(|send| send.outcome.is_none()) {
            let (connection, fault) = (send.connection, Fault::from(&why));
            let is_too_late = send.is_committed && matches!(why, Error::Cancelled | Error::TimedOut);
            send.outcome = Some(Err(if is_too_late { Error::Abandoned } else { why }));
            self.tell(connection, &Control::Withdraw { send: id_of(key), fault });
        }
        self.wind_down(key);
    }

    pub(in crate::engine) fn withdraw_sends(&mut self, key: EndpointKey, error: &Error) {
        for send in self.transfers.sends.of(key) {
            self.withdraw(send, error.clone());
        }
    }

    /// Whether all of a connection's transfers are sends of which the receiver has asked for nothing.
    pub(in crate::engine) fn are_transfers_unmatched(&self, key: EndpointKey) -> bool {
        let is_unmatched = |send: &Send| {
            // These need no match, only a peer that polls.
            !matches!(send.kind, Kind::PUT | Kind::STREAM)
                && send.outcome.is_none()
                && send.pieces.is_empty()
                && (!send.is_committed || send.data.length == 0)
        };
        let sends = self.transfers.sends.of(key);
        sends.len() == self.connections[key].transfers
            && sends.into_iter().all(|send| is_unmatched(&self.transfers.sends[send]))
    }

    /// Stops all that uses the memory of a send whose outcome is known.
    fn wind_down(&mut self, key: SendKey) {
        self.recall_early_offer(key);
        for piece in self.transfers.sends.get(key).map(|send| send.pieces.clone()).unwrap_or_default() {
            self.stop_send_piece(piece);
        }
        self.conclude_send(key);
    }

    /// Ends a send, if its outcome is known and its memory is quiet.
    pub(super) fn conclude_send(&mut self, key: SendKey) {
        let is_quiet = |send: &&mut Send| send.early.is_none() && send.pieces.is_empty();
        let Some(send) = self.transfers.sends.get_mut(key).filter(is_quiet) else { return };
        let Some(outcome) = send.outcome.take() else { return };
        let (request, is_put) = (send.request, send.kind == Kind::PUT);
        if let Some(connection) = self.connections.get_mut(send.connection) {
            connection.transfers -= 1;
        }
        self.transfers.sends.remove(key);
        if let (true, Err(Error::Denied(_) | Error::NoRoute(_) | Error::Failed(_))) = (is_put, &outcome) {
            return self.requests.finish_put(request, outcome);
        }
        self.requests.finish(request, outcome);
    }
}
