//! A send's life: eager, or else an RTS and then a wait on its receiver.

use laneway_plugin_api::{Class, Key};
use smallvec::SmallVec;

use super::Transfers;
use crate::endpoint::{Message, Operation, Way};
use crate::key::{CallKey, EndpointId, EndpointKey, LinkKey, RequestKey, SendKey, SendPieceKey, id_of};
use crate::memory::Data;
use crate::request::{Started, State};
use crate::wire::{Control, Fault, Kind, Rts};
use crate::{Error, Result};

pub(super) struct Send {
    pub endpoint: EndpointKey,
    pub request: RequestKey,
    pub data: Data,
    pub class: Class,
    /// Its message's kind and word.
    pub what: (Kind, u64),
    /// Its early offer, until that ends.
    pub early: Option<(LinkKey, CallKey)>,
    pub pieces: SmallVec<[SendPieceKey; 4]>,
    pub held: super::exposure::Held,
    /// Once this is known, the send ends as soon as its memory is quiet.
    pub outcome: Option<Result<()>>,
    /// It needs a match, and nothing shows yet that it has one.
    pub is_unmatched: bool,
    /// The receiver may have what it needs, so cancelling can no longer promise that nothing was delivered.
    pub is_committed: bool,
    /// The receiver reads none of it any more.
    pub is_released: bool,
}

impl Transfers {
    /// Posts a message of any kind. It need not queue if nothing is before it.
    #[inline(never)]
    pub fn send(&mut self, id: EndpointId, kind: Kind, word: u64, header: &[u8], data: Data) -> Started {
        if kind != Kind::SYNCHRONOUS
            && let Some(started) = self.endpoints.send_joined(id, kind, word, header, &data)
        {
            return started;
        }
        let message = Message::new(kind, word, header.into(), data);
        let is_clear = self.endpoints.find(id).is_ok_and(|endpoint| endpoint.is_clear()) && !data.has_unknown_class();
        let Some(way) = is_clear.then(|| self.endpoints.choose_way(id.key, &message)).flatten() else {
            return self.endpoints.post(id, data.length, Operation::Message(message));
        };
        let request = self.requests.start(State::Detached, data.length);
        self.send_as(id.key, request.key(), message, way, true);
        Started::Pending(request)
    }

    /// Starts a message whose turn has come, or hands it back if it has to wait.
    pub fn start(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        mut message: Message,
        may_hold: bool,
    ) -> Option<Message> {
        let is_ready = self.requests.claim_buffer(request, &mut message.data);
        let Some(way) = is_ready.then(|| self.endpoints.choose_way(key, &message)).flatten() else {
            return Some(message);
        };
        self.send_as(key, request, message, way, may_hold);
        None
    }

    #[inline]
    pub fn send_as(&mut self, endpoint: EndpointKey, request: RequestKey, message: Message, way: Way, may_hold: bool) {
        let (lane, wish) = match way {
            Way::Eager { as_bulk } => return self.endpoints.send_eager(endpoint, request, message, as_bulk, may_hold),
            Way::Rendezvous { offer, wish } => (offer, wish),
        };
        self.endpoints.count_sent(endpoint, request, &message, way);
        let (data, buffer) = (message.data, self.endpoints.transport.classes.buffer(&message.data));
        let kind = if message.kind == Kind::SYNCHRONOUS { Kind::TAGGED } else { message.kind };
        // A put and a stream's write need only a peer that polls.
        let is_unmatched = !matches!(kind, Kind::PUT | Kind::STREAM);
        let key = self.sends.insert_with_key(endpoint, |_| Send {
            endpoint,
            request,
            data,
            class: buffer.class,
            what: (message.kind, message.word),
            early: None,
            pieces: SmallVec::new(),
            held: Vec::new(),
            outcome: None,
            is_unmatched,
            is_committed: data.length == 0,
            is_released: false,
        });
        if let Some(activity) = self.endpoints.activity(endpoint) {
            activity.transfers += 1;
            activity.unmatched += usize::from(is_unmatched);
        }
        self.requests.set_state(request, State::Sending(key));
        let (landing, mut ticket) = (message.destination.map_or(buffer.class, |(class, _)| class), Key::EMPTY);
        let link = lane.and_then(|lane| self.offer_early(key, lane, &landing, &mut ticket));
        let offer = link.map(|name| (name, ticket.as_bytes()));
        let rts = Rts { send: id_of(key), length: data.length, buffer, wish, offer };
        let control = self.endpoints.control(endpoint);
        rts.with_prefix(message.rts_header(), |prefix| {
            self.endpoints.transport.send_prefix(control, kind.with(Kind::RTS), message.word, &prefix, may_hold);
        });
    }

    /// A send of this endpoint's, which its receiver has just named or which is being given up.
    pub(super) fn matched_send(&mut self, key: EndpointKey, send: SendKey) -> Option<&mut Send> {
        let send = self.sends.get_mut(send).filter(|send| send.endpoint == key)?;
        if let Some(activity) = self.endpoints.activity(key) {
            activity.unmatched -= usize::from(std::mem::take(&mut send.is_unmatched));
        }
        Some(send)
    }

    pub fn on_ats(&mut self, key: EndpointKey, send_key: SendKey, fault: Option<Fault>) {
        let Some(send) = self.matched_send(key, send_key) else { return };
        // A send that was received whole has succeeded, even if it was cancelled meanwhile.
        send.outcome = fault.map_or(Some(Ok(())), |fault| send.outcome.take().or(Some(Err(fault.into()))));
        send.is_released = true;
        self.wind_down(send_key);
        // The receiver may answer the message before the plugin here reports the buffer free.
        if let Some(send) = self.sends.get(send_key) {
            self.requests.reserve_upcall(send.request);
        }
    }

    /// The receiver has fetched an early offer. That ends by itself. This gives the end its place among the peer's
    /// messages, and tells the outcome if the offer's link ends first.
    pub fn on_fetched(&mut self, key: EndpointKey, send_key: SendKey) {
        match self.matched_send(key, send_key) {
            Some(send) if send.early.is_some() && send.pieces.is_empty() => {
                send.outcome = Some(Ok(()));
                self.requests.reserve_upcall(self.sends[send_key].request);
            }
            Some(_) => self.on_ats(key, send_key, None),
            None => {}
        }
    }

    /// Keeps a cancel from promising that a send has had no effect.
    pub fn commit(&mut self, request: RequestKey) {
        if let State::Sending(send) = self.requests.state(request) {
            self.sends[send].is_committed = true;
        }
    }

    /// Gives a send up, and tells its receiver unless that knows the outcome.
    pub fn withdraw(&mut self, key: SendKey, why: Error) {
        let endpoint = self.sends.get(key).map(|send| send.endpoint).unwrap_or_default();
        if let Some(send) = self.matched_send(endpoint, key).filter(|send| send.outcome.is_none()) {
            let (fault, is_too_late) =
                (Fault::from(&why), send.is_committed && matches!(why, Error::Cancelled | Error::TimedOut));
            send.outcome = Some(Err(if is_too_late { Error::Abandoned } else { why }));
            self.endpoints.send_control(endpoint, &Control::Withdraw { send: id_of(key), fault });
        }
        self.wind_down(key);
    }

    pub fn withdraw_sends(&mut self, key: EndpointKey, error: &Error) {
        for send in self.sends.of(key) {
            self.withdraw(send, error.clone());
        }
    }

    /// Stops all that uses the memory of a send whose outcome is known.
    fn wind_down(&mut self, key: SendKey) {
        self.recall_early_offer(key);
        for piece in self.sends.get(key).map(|send| send.pieces.clone()).unwrap_or_default() {
            self.stop_send_piece(piece);
        }
        self.conclude_send(key);
    }

    /// Ends a send, if its outcome is known and its memory is quiet.
    pub(super) fn conclude_send(&mut self, key: SendKey) {
        let Some(send) = self.sends.get_mut(key).filter(|it| it.early.is_none() && it.pieces.is_empty()) else {
            return;
        };
        let (Some(outcome), request, is_put) = (send.outcome.take(), send.request, send.what.0 == Kind::PUT) else {
            return;
        };
        if let Some(activity) = self.endpoints.activity(send.endpoint) {
            activity.transfers -= 1;
            activity.unmatched -= usize::from(send.is_unmatched);
        }
        self.sends.remove(key);
        match outcome {
            Err(Error::Denied(_) | Error::NoRoute(_) | Error::Failed(_)) if is_put => {
                self.requests.finish_put(request, outcome)
            }
            _ => self.requests.finish(request, outcome),
        }
    }
}
