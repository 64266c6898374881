//! Synchronous sends. An eager one leads its payload with its request's id, which the receiver sends back once it has
//! matched the message. An announced one needs no more, since it ends only once it has been received.

use super::Question;
use crate::engine::connection::{Message, Operation};
use crate::engine::link::Packet;
use crate::engine::{EndpointId, EndpointKey, Engine, RequestKey, Started};
use crate::memory::Data;
use crate::request::State;
use crate::wire::{Bytes, Kind};
use crate::{Error, Result};

/// The bytes of an id.
pub(in crate::engine) const ID: usize = size_of::<u64>();

impl Engine {
    pub fn send_synchronous(&mut self, id: EndpointId, tag: u64, data: Data) -> Started {
        let request = self.requests.start(State::Unanswered(id.key), data.length).key();
        if let Some(posted) = self.send_joined(id, Kind::SYNCHRONOUS, tag, &request.0.to_le_bytes(), data) {
            // The lane has its own copy, so only the match is waited for.
            self.disown_frame(id.key, posted);
            self.connections[id.key].questions.insert(request, Question::Match);
            return self.started(request);
        }
        self.requests.find(request).map(|slot| self.requests.collect(slot));
        let message = Message::new(Kind::SYNCHRONOUS, tag, Bytes::from_slice(&[0; ID]), data);
        self.post(id, data.length, Operation::Message(message))
    }

    /// The packet of an eager one that had to queue. It has a copy of the payload, so the request can end at any time.
    pub(in crate::engine) fn ask_for_match(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        message: &Message,
    ) -> Result<Packet> {
        let id = Bytes::from_slice(&request.0.to_le_bytes());
        let packet = Packet::new(Kind::SYNCHRONOUS, message.word, id).carrying_copy(message.data)?;
        self.connections[key].questions.insert(request, Question::Match);
        self.requests.set_state(request, State::Unanswered(key));
        Ok(packet)
    }

    pub(super) fn tell_of_matches(&mut self, key: EndpointKey, ids: &[[u8; ID]]) {
        if !ids.is_empty() {
            self.send_prefix(key, Kind::MATCHED, 0, ids.as_flattened().into(), false);
        }
    }

    pub(in crate::engine) fn on_matched(&mut self, key: EndpointKey, ids: &[u8]) {
        for &id in ids.as_chunks::<ID>().0 {
            let request = RequestKey(u64::from_le_bytes(id));
            match self.connections.get_mut(key).and_then(|connection| connection.questions.remove(&request)) {
                Some(Question::Match) => self.requests.finish(request, Ok(())),
                Some(_) => self
                    .requests
                    .finish(request, Err(Error::failed("the peer answered a get or an atomic with a match"))),
                None => {}
            }
        }
    }

    /// The peer will match nothing more.
    pub(in crate::engine) fn fail_matches(&mut self, key: EndpointKey, error: &Error) {
        let unmatched = self.connections[key].questions.extract_if(|_, question| matches!(question, Question::Match));
        for (request, _) in unmatched.collect::<Vec<_>>() {
            self.requests.finish(request, Err(error.clone()));
        }
    }
}
