//! Requests that end when the peer answers: gets, fetching atomics, and eager synchronous sends.

use super::Arrival;
use crate::engine::link::{Owner, Packet};
use crate::engine::{EndpointKey, Engine, RequestKey};
use crate::memory::Data;
use crate::request::State;
use crate::wire::{self, Control, Kind};
use crate::{Error, Result};

/// What awaits the peer's answer.
pub(in crate::engine) enum Question {
    Get(Data),
    Atomic,
    /// An eager synchronous send.
    Match,
}

impl Engine {
    /// Sends a get or an atomic to its target.
    pub(in crate::engine) fn ask(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        mut control: Control,
        question: Option<Question>,
        may_hold: bool,
    ) {
        match &mut control {
            Control::Get { id, .. } => *id = request.0,
            Control::Atomic { id, .. } => *id = question.is_some().then(|| request.0),
            _ => {}
        }
        let mut packet = Packet::new(Kind::CONTROL, 0, wire::encode(&control));
        packet.may_hold = may_hold;
        // The target applies an atomic as it arrives, but reads a get's bytes only as it sends them.
        self.note_one_sided(key, question.is_some().then_some(request), !matches!(question, Some(Question::Get(_))));
        let connection = &mut self.connections[key];
        let control = connection.control;
        connection.sent.messages += 1;
        match question {
            Some(question) => {
                connection.questions.insert(request, question);
                self.requests.set_state(request, State::Unanswered(key));
            }
            None => {
                packet.owner = Owner::Request(request);
                self.requests.set_state(request, State::Leaving(control));
            }
        }
        self.push(control, packet);
    }

    /// The buffer of the get that a reply is for, if it is still wanted and `suits`.
    pub(super) fn take_get(&mut self, reply: &Arrival, suits: impl FnOnce(&Data) -> bool) -> Option<Data> {
        let (questions, request) = (&mut self.connections.get_mut(reply.source.key)?.questions, RequestKey(reply.word));
        let &Question::Get(sink) = questions.get(&request)? else { return None };
        suits(&sink).then(|| questions.remove(&request)).map(|_| sink)
    }

    pub(in crate::engine) fn on_answer(&mut self, key: EndpointKey, request: RequestKey, result: Result<u64>) {
        let result = match (self.connections[key].questions.remove(&request), result) {
            (None, _) => return,
            (Some(Question::Get(_)), Ok(_)) => Err(Error::failed("the peer answered a get with no data")),
            (Some(Question::Match), Ok(_)) => Ok(()),
            (_, result) => result.map(|old| self.requests.get(request).into_iter().for_each(|it| it.word.set(old))),
        };
        self.requests.finish(request, result);
    }

    pub(in crate::engine) fn cancel_question(&mut self, key: EndpointKey, request: RequestKey, why: Error) {
        let question = self.connections.get_mut(key).and_then(|connection| connection.questions.remove(&request));
        self.requests.finish(
            request,
            Err(if matches!(question, Some(Question::Atomic | Question::Match)) { Error::Abandoned } else { why }),
        );
    }

    pub(in crate::engine) fn fail_questions(&mut self, key: EndpointKey, error: &Error) {
        for request in std::mem::take(&mut self.connections[key].questions).into_keys() {
            self.requests.finish(request, Err(error.clone()));
        }
    }
}
