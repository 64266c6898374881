//! Synchronous sends. An eager one leads its payload with its request's id, which the receiver sends back once it has
//! matched the message. An announced one needs no more, since it ends only once it has been received.

use super::Question;
use crate::engine::connection::{Message, Operation};
use crate::engine::link::Packet;
use crate::engine::requests::State;
use crate::engine::{ConnectionKey, EndpointId, Engine, RequestKey, Started, Status};
use crate::memory::Data;
use crate::wire::{Bytes, Kind};
use crate::{Error, Result};

/// The bytes of an id.
pub(in crate::engine) const ID: usize = size_of::<u64>();

impl Engine {
    pub fn send_synchronous(&mut self, id: EndpointId, tag: u64, data: Data) -> Started {
        let request =
            self.requests.add(State::Asking(id.connection), Status { length: data.length, ..Status::default() });
        if let Some(posted) = self.send_joined(id, Kind::SYNCHRONOUS, tag, &request.word().to_le_bytes(), data) {
            // The lane has its own copy, so only the match is waited for.
            self.disown_frame(id.connection, posted);
            self.connections[id.connection].questions.insert(request, Question::Match);
            return request.into();
        }
        self.collect(request);
        let message = Message::new(Kind::SYNCHRONOUS, tag, Bytes::from_slice(&[0; ID]), data);
        self.post(id, data.length, Operation::Message(message))
    }

    /// The packet of an eager one that had to queue. It has a copy of the payload, so the request can end at any time.
    pub(in crate::engine) fn ask_for_match(
        &mut self,
        key: ConnectionKey,
        request: RequestKey,
        message: &Message,
    ) -> Result<Packet> {
        let id = Bytes::from_slice(&request.word().to_le_bytes());
        let packet = Packet::new(Kind::SYNCHRONOUS, message.word, id).carrying_copy(message.data)?;
        self.connections[key].questions.insert(request, Question::Match);
        self.requests.set_state(request, State::Asking(key));
        Ok(packet)
    }

    pub(super) fn tell_of_matches(&mut self, key: ConnectionKey, ids: &[[u8; ID]]) {
        if !ids.is_empty() {
            self.send_prefix(key, Kind::MATCHED, 0, ids.as_flattened().into(), false);
        }
    }

    pub(in crate::engine) fn on_matched(&mut self, key: ConnectionKey, ids: &[u8]) {
        for &id in ids.as_chunks::<ID>().0 {
            let request = RequestKey::of(u64::from_le_bytes(id));
            match self.connections.get_mut(key).and_then(|connection| connection.questions.remove(&request)) {
                Some(Question::Match) => self.finish(request, Ok(())),
                Some(_) => {
                    self.finish(request, Err(Error::failed("the peer answered a get or an atomic with a match")))
                }
                None => {}
            }
        }
    }

    /// The peer will match nothing more.
    pub(in crate::engine) fn fail_matches(&mut self, key: ConnectionKey, error: &Error) {
        let unmatched = self.connections[key].questions.extract_if(|_, question| matches!(question, Question::Match));
        for (request, _) in unmatched.collect::<Vec<_>>() {
            self.finish(request, Err(error.clone()));
        }
    }
}
