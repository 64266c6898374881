//! Requests that end when the peer answers, and the acknowledgements that this side owes.

use super::Endpoints;
use crate::key::{EndpointKey, RequestKey};
use crate::memory::Data;
use crate::request::State;
use crate::transport::{Owner, Packet};
use crate::wire::{Control, Kind};
use crate::{Error, Result};

/// What a request waits for.
pub(crate) enum Answer {
    /// The bytes of a get, for this buffer.
    Data(Data),
    /// An atomic's old value.
    Word,
    /// The match of an eager synchronous send with this tag.
    Match(u64),
}

/// The peers' sends that were matched, and whose offers were fetched, in the current call. They are told at its end.
#[derive(Default)]
pub(super) struct Acks([Vec<(EndpointKey, u64)>; 2]);

impl Endpoints {
    pub fn await_answer(&mut self, key: EndpointKey, request: RequestKey, answer: Answer) {
        self.all[key].unanswered.insert(request, answer);
        self.requests.set_state(request, State::Unanswered(key));
    }

    /// Sends a get or an atomic to its target. With no answer to wait for, its request ends once it has left.
    pub fn ask(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        (kind, word, prefix): (Kind, u64, &[u8]),
        (answer, is_ordered): (Option<Answer>, bool),
        may_hold: bool,
    ) {
        // The answer to one that is in order comes before that to any later flush.
        self.note_access(key, (answer.is_some() && !is_ordered).then_some(request), is_ordered);
        self.all[key].outbound.sent.count(0);
        let link = self.all[key].control;
        if let Some(answer) = answer {
            self.await_answer(key, request, answer);
            return self.transport.send_prefix(link, kind, word, prefix, may_hold);
        }
        self.requests.set_state(request, State::Leaving(link));
        self.transport
            .send(link, Packet::new(kind, word, prefix.into()).held_if(may_hold).owned_by(Owner::Request(request)));
    }

    /// The buffer of the get that a reply is for, if it is still wanted and `suits`.
    pub fn take_get(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        suits: impl FnOnce(&Data) -> bool,
    ) -> Option<Data> {
        let unanswered = &mut self.all.get_mut(key)?.unanswered;
        let &Answer::Data(sink) = unanswered.get(&request)? else { return None };
        suits(&sink).then(|| unanswered.remove(&request)).map(|_| sink)
    }

    /// The peer has answered with an atomic's old value or an error, or else with a match.
    pub fn on_answer(&mut self, key: EndpointKey, request: RequestKey, result: Option<Result<u64>>) {
        let Some(answer) = self.all.get_mut(key).and_then(|it| it.unanswered.remove(&request)) else { return };
        self.touch(key);
        let result = match (answer, result) {
            (_, Some(Err(error))) => Err(error),
            (Answer::Match(_), _) => Ok(()),
            (Answer::Word, Some(Ok(old))) => {
                self.requests.set_word(request, old);
                Ok(())
            }
            (Answer::Data(_), Some(_)) => Err(Error::failed("the peer answered a get with no data")),
            (_, None) => Err(Error::failed("the peer answered a get or an atomic with a match")),
        };
        self.requests.finish(request, result);
    }

    pub fn on_matched(&mut self, key: EndpointKey, ids: &[u8]) {
        ids.as_chunks().0.iter().for_each(|&id| self.on_answer(key, RequestKey(u64::from_le_bytes(id)), None));
    }

    pub fn cancel_unanswered(&mut self, key: EndpointKey, request: RequestKey, why: Error) {
        let answer = self.all.get_mut(key).and_then(|endpoint| endpoint.unanswered.remove(&request));
        let may_take_effect = matches!(answer, Some(Answer::Word | Answer::Match(_)));
        self.requests.finish(request, Err(if may_take_effect { Error::Abandoned } else { why }));
    }

    /// Fails the synchronous sends, and unless `only_matches` the gets and atomics.
    pub(super) fn fail_unanswered(&mut self, key: EndpointKey, only_matches: bool, error: &Error) {
        for (request, _) in self.all[key].unanswered.extract_if(|_, it| !only_matches || matches!(it, Answer::Match(_)))
        {
            self.requests.finish(request, Err(error.clone()));
        }
    }

    /// Tells a synchronous sender that its message was matched.
    pub fn acknowledge_match(&mut self, key: EndpointKey, send: u64) {
        self.acks.0[0].push((key, send));
        self.events.set_due(true);
    }

    /// Tells a sender that its offer was fetched.
    pub fn acknowledge_fetch(&mut self, key: EndpointKey, send: u64) {
        self.acks.0[1].push((key, send));
        self.events.set_due(true);
    }

    /// Sends what is owed, before any user code can answer those messages.
    #[inline]
    pub fn send_acks(&mut self) {
        if self.acks.0.iter().all(Vec::is_empty) {
            return;
        }
        let Acks([mut matched, mut fetched]) = std::mem::take(&mut self.acks);
        for run in matched.chunk_by(|one, other| one.0 == other.0) {
            let ids: smallvec::SmallVec<[_; 32]> = run.iter().map(|(_, send)| send.to_le_bytes()).collect();
            self.transport.send_prefix(self.control(run[0].0), Kind::MATCHED, 0, ids.as_flattened(), false);
        }
        for run in fetched.chunk_by(|one, other| one.0 == other.0) {
            self.send_control(run[0].0, &Control::Fetched(run.iter().map(|&(_, send)| send).collect()));
        }
        matched.clear();
        fetched.clear();
        self.acks = Acks([matched, fetched]);
    }
}
