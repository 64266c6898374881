//! Requests: where each one is, and its one completion.

use std::num::NonZeroU64;

use slotmap::Key;

use super::progress::Timer;
use super::request_table::RequestTable;
use super::upcalls::Upcalls;
use super::{ConnectionKey, EndpointId, Engine, FetchKey, GroupKey, JobKey, LinkKey, RequestKey, SendKey, Tags};
use crate::clock::Time;
use crate::memory::{Data, Served};
use crate::{Error, Result};

/// How a post went. Both variants hold one word, so that it travels in two registers.
#[derive(Clone, Copy)]
pub(crate) enum Started {
    /// It succeeded at once, with an atomic's old value or zero.
    Done(u64),
    /// With the word of its key.
    Pending(u64),
}

impl From<RequestKey> for Started {
    #[inline(always)]
    fn from(key: RequestKey) -> Started {
        Started::Pending(key.word())
    }
}

/// What a request reports, whether or not it succeeded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Status {
    pub length: usize,
    /// A message's tag, or an atomic's old value.
    pub word: u64,
    pub peer: EndpointId,
}

/// Who holds a request, which is who must let go of it when it is cancelled.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Done,
    /// It has no buffer in use, so it can end at any time.
    Detached,
    /// Among the posted receives.
    Posted(Tags),
    /// In a connection's queue, with nothing sent.
    Waiting(ConnectionKey),
    /// In a packet on its way out.
    Leaving(LinkKey),
    /// An eager payload is arriving in its buffer.
    Landing(LinkKey),
    Sending(SendKey),
    Fetching(FetchKey),
    /// Among a stream's receives.
    Streaming(ConnectionKey),
    /// A get, an atomic or an eager synchronous send, until its answer.
    Asking(ConnectionKey),
    /// An adapter has it, and ends it within its own time limit.
    Accessing,
    /// A copy, a reduction or a wait.
    Working(JobKey),
    /// A receive that has its message, and waits for the caller's work on a device.
    Parked,
}

impl State {
    #[inline(always)]
    fn is_done(&self) -> bool {
        matches!(self, State::Done)
    }
}

#[derive(Default)]
pub(super) struct Request {
    pub state: State,
    pub status: Status,
    /// What the user is to be told once it has ended.
    token: Option<NonZeroU64>,
    /// The layer above wants to hear when it ends.
    is_watched: bool,
    /// It has a place among the upcalls already.
    is_reserved: bool,
    /// Nobody will look at its outcome.
    is_forsaken: bool,
    /// The connection that it sends on, if any, and whether it is a put, a get or an atomic there.
    pub connection: ConnectionKey,
    is_access: bool,
    extra: Option<Box<Extra>>,
}

/// What a request on the fast path does without.
#[derive(Default)]
pub(super) struct Extra {
    error: Option<Box<Error>>,
    deadline: Option<Time>,
    /// The scope that lent its buffer.
    scope: Option<u64>,
    /// A one-sided operation's place among its connection's flushes.
    pub epoch: Option<(ConnectionKey, u64)>,
    /// Its buffer, once the work that it waited for has ended.
    pub released: Option<Data>,
    /// Set if the engine made the request for itself.
    pub internal: Option<Internal>,
}

pub(super) enum Internal {
    /// Only its end matters.
    Plain,
    /// The reply to a get, which holds its region and its share of the connection's window.
    Reply {
        #[expect(dead_code, reason = "it is held, never read")]
        served: Served,
        connection: ConnectionKey,
        cost: u64,
    },
    /// One endpoint's part of a worker's flush.
    Member(GroupKey, ConnectionKey),
}

impl Request {
    pub fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    /// Drops all that is extra, and returns the error.
    #[cold]
    fn take_extra(&mut self) -> Option<Box<Error>> {
        self.extra.take()?.error
    }
}

pub(super) struct Requests {
    pub all: RequestTable,
    pub upcalls: Upcalls,
    /// Unfinished requests whose buffer a scope lent.
    loans: usize,
}

impl Requests {
    pub fn new(random: u32) -> Requests {
        Requests { all: RequestTable::new(random), upcalls: Upcalls::default(), loans: 0 }
    }

    #[inline(always)]
    pub fn add(&mut self, state: State, status: Status) -> RequestKey {
        self.all.add(state, status)
    }

    /// A request that was collected counts as done.
    #[inline]
    pub fn state(&self, key: RequestKey) -> State {
        self.all.get(key).map_or(State::Done, |request| request.state)
    }

    /// Ends a request with what `fill` returns, unless it has anything extra that [`Engine::finish`] would have to see to.
    #[inline(always)]
    pub fn finish_plainly(&mut self, key: RequestKey, fill: impl FnOnce() -> Status) -> bool {
        let Some(request) = self.all.get_mut(key).filter(|request| request.extra.is_none()) else { return false };
        (request.status, request.state) = (fill(), State::Done);
        let (token, is_watched) = (request.token, request.is_watched);
        if let Some(token) = token {
            request.token = None;
            self.upcalls.push_report(key, token);
        }
        if is_watched {
            self.tell_watcher(key);
        }
        true
    }

    #[cold]
    fn tell_watcher(&mut self, key: RequestKey) {
        self.all.get_mut(key).into_iter().for_each(|request| request.is_watched = false);
        self.upcalls.push_ended(key);
    }

    /// Marks a request as having a place among the upcalls, and says whether it needs one.
    pub fn reserve(&mut self, key: RequestKey) -> bool {
        let is_awaited = |it: &&mut Request| !it.state.is_done() && (it.is_watched || it.token.is_some());
        self.all.get_mut(key).filter(is_awaited).is_some_and(|it| !std::mem::replace(&mut it.is_reserved, true))
    }

    /// The turn has come of a request that had a place. Returns its token.
    pub fn unreserve(&mut self, key: RequestKey) -> Option<NonZeroU64> {
        self.all.get_mut(key)?.token.take()
    }

    /// Takes a request's place away unless it has ended, and says whether it did.
    pub fn give_up_place(&mut self, key: RequestKey) -> bool {
        self.all.get_mut(key).filter(|it| !it.state.is_done()).map(|it| it.is_reserved = false).is_some()
    }

    /// Says whether a request's buffer may be touched. One that waited for the caller's work is put in place first.
    #[inline]
    pub fn claim_buffer(&self, key: RequestKey, data: &mut Data) -> bool {
        let released = || self.all.get(key)?.extra.as_ref()?.released;
        !data.has_unknown_class() || released().map(|released| *data = released).is_some()
    }

    pub fn set_state(&mut self, key: RequestKey, state: State) {
        if let Some(request) = self.all.get_mut(key).filter(|request| request.state != State::Done) {
            request.state = state;
        }
    }

    pub fn update(&mut self, key: RequestKey, change: impl FnOnce(&mut Request)) {
        self.all.get_mut(key).filter(|request| request.state != State::Done).map(change);
    }
}

impl Engine {
    /// Ends a request. Only the first call for each has any effect.
    pub(super) fn finish(&mut self, key: RequestKey, result: Result<()>) {
        let Some(request) = self.requests.all.get_mut(key).filter(|request| request.state != State::Done) else {
            return;
        };
        request.state = State::Done;
        let is_watched = std::mem::take(&mut request.is_watched);
        let is_forsaken = std::mem::take(&mut request.is_forsaken);
        if !std::mem::take(&mut request.is_reserved) {
            if let Some(token) = request.token.take() {
                self.requests.upcalls.push_report(key, token);
            }
            if is_watched {
                self.requests.upcalls.push_ended(key);
            }
        }
        if result.is_ok() && request.extra.is_none() {
            return;
        }
        let Extra { deadline, scope, epoch, internal, .. } = std::mem::take(request.extra());
        request.extra().error = result.clone().err().map(Box::new);
        self.requests.loans -= usize::from(scope.is_some());
        if let Some(deadline) = deadline {
            self.timers.remove(&(deadline, Timer::Deadline(key)));
        }
        if is_forsaken {
            self.blame_forsaken(key, epoch);
        }
        if let Some(epoch) = epoch {
            self.leave_epoch(epoch);
        }
        if let Some(internal) = internal {
            self.collect(key);
            match internal {
                Internal::Plain => {}
                Internal::Reply { connection, cost, .. } => self.end_serving(connection, cost),
                Internal::Member(group, connection) => self.end_member(group, connection, result),
            }
        }
    }

    /// Notes which connection's flush is to report a request's failure, should nobody look at the request itself.
    #[inline]
    pub fn attribute(&mut self, key: RequestKey, connection: ConnectionKey, is_access: bool) {
        if let Some(request) = self.requests.all.get_mut(key) {
            (request.connection, request.is_access) = (connection, is_access);
        }
    }

    /// Nobody will look at a request's outcome, so a failure has to fail the next flush.
    pub fn forsake(&mut self, key: RequestKey) {
        if self.is_done(key) {
            self.blame_forsaken(key, None);
        } else {
            self.requests.update(key, |request| request.is_forsaken = !request.connection.is_null());
        }
    }

    fn blame_forsaken(&mut self, key: RequestKey, epoch: Option<(ConnectionKey, u64)>) {
        let Some(request) = self.requests.all.get_mut(key) else { return };
        let Some(error) = request.extra.as_ref().and_then(|extra| extra.error.as_deref()).cloned() else { return };
        let (connection, is_access) = (std::mem::take(&mut request.connection), request.is_access);
        let has_ended = self.connections.get(connection).is_none_or(|it| it.end_of_output().is_some());
        match error {
            // The user asked for these.
            Error::Cancelled | Error::Closed => {}
            // A message may yet arrive, and the endpoint tells of its own end. Only an access leaves memory wrong.
            Error::Abandoned if !is_access => {}
            Error::PeerClosed | Error::PeerLost(_) | Error::Unreachable(_) | Error::Rejected(_)
                if !is_access && has_ended => {}
            error => self.blame(connection, epoch.map(|(_, number)| number), &error),
        }
    }

    /// A request that has ended already.
    #[cold]
    pub fn ended(&mut self, status: Status, result: Result<()>) -> RequestKey {
        let key = self.requests.add(State::Detached, status);
        self.finish(key, result);
        key
    }

    #[cold]
    pub fn refuse(&mut self, error: Error) -> Started {
        Started::from(self.ended(Status::default(), Err(error)))
    }

    #[inline(always)]
    pub fn is_done(&self, key: RequestKey) -> bool {
        self.requests.all.get(key).is_none_or(|request| request.state.is_done())
    }

    pub fn is_queued(&self, key: RequestKey) -> bool {
        matches!(self.requests.state(key), State::Waiting(_))
    }

    /// Forgets a request that is done, and returns its outcome.
    #[inline(always)]
    pub fn collect(&mut self, key: RequestKey) -> (Status, Option<Error>) {
        let Some(request) = self.requests.all.remove(key) else { return (Status::default(), Some(Error::Closed)) };
        (request.status, if request.extra.is_some() { request.take_extra().map(|error| *error) } else { None })
    }

    /// Has an upcall tell of the request once it is done.
    pub fn watch(&mut self, key: RequestKey) {
        let Some(request) = self.requests.all.get_mut(key) else { return };
        if request.state.is_done() {
            self.requests.upcalls.push_ended(key);
        } else {
            request.is_watched = true;
        }
    }

    /// Has [`Engine::next_report`] return `token` once the request is done.
    #[inline(always)]
    pub fn report(&mut self, key: RequestKey, token: NonZeroU64) {
        match self.requests.all.get_mut(key) {
            Some(request) if !request.state.is_done() => request.token = Some(token),
            _ => self.requests.upcalls.push_report(key, token),
        }
    }

    /// Cancels a receive with no upcall if no message has matched it, and says whether that was so.
    pub fn retract(&mut self, key: RequestKey) -> bool {
        let Some(request) = self.requests.all.get_mut(key).filter(|it| it.state == State::Posted(Tags::Caller)) else {
            return false;
        };
        request.is_watched = false;
        let had_token = request.token.take().is_some();
        self.cancel(key, Error::Cancelled);
        if had_token {
            self.collect(key);
        }
        true
    }

    pub fn set_deadline(&mut self, key: RequestKey, deadline: Time) {
        let timers = &mut self.timers;
        self.requests.update(key, |request| {
            if let Some(old) = request.extra().deadline.replace(deadline) {
                timers.remove(&(old, Timer::Deadline(key)));
            }
            timers.insert((deadline, Timer::Deadline(key)));
        });
    }

    pub fn lend(&mut self, key: RequestKey, scope: u64) {
        self.requests.loans += usize::from(!self.is_done(key));
        self.requests.update(key, |request| request.extra().scope = Some(scope));
    }

    /// The unfinished requests whose buffer `scope` lent.
    pub fn loans(&self, scope: u64) -> Vec<RequestKey> {
        let is_loan = |request: &Request| request.extra.as_ref().is_some_and(|extra| extra.scope == Some(scope));
        self.requests
            .all
            .iter()
            .filter(|(_, request)| is_loan(request))
            .map(|(key, _)| key)
            .take(self.requests.loans)
            .collect()
    }
}
