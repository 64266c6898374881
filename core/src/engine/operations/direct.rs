//! Puts, gets and atomics that an adapter carries out, with no help from the target's worker.
//!
//! Puts and gets use the control lane, if it can. A link runs its accesses in the order in which they were posted, so a
//! flush on it vouches for all before.

use std::collections::VecDeque;
use std::sync::Arc;

use laneway_plugin_api::{self as plugin, Atomic, Capability, Code, Operation, Piece, Registration, Span};

use super::copy_on_host;
use crate::engine::connection::{Operation as Served, Way};
use crate::engine::ports::{Called, Purpose};
use crate::engine::{AccessKey, EndpointKey, Engine, Grouped, LinkKey, RequestKey};
use crate::memory::{Adapters, Bounce, Data, Registered, Slot};
use crate::request::State;
use crate::wire::AtomicRequest;
use crate::{Error, Map, Result};

/// One call on a link.
enum Step {
    Put(Vec<Piece>),
    Get(Vec<Piece>),
    Atomic(Atomic),
    Flush,
}

/// The memory at this end.
enum Local {
    None,
    Registered(#[expect(dead_code, reason = "they are held, never read")] Vec<Arc<Registered>>),
    /// A short buffer passes through a slot, once one is free. Until then its pieces count from zero.
    Bounced(Data, Option<Slot>),
}

struct Access {
    request: RequestKey,
    link: LinkKey,
    key: plugin::Key,
    local: Local,
    is_get: bool,
    steps: VecDeque<Step>,
    pending: usize,
    result: Result<()>,
    /// The adapter has turned a call down, which harms nothing.
    is_refused: bool,
    /// How the target's worker would do it.
    served: Option<Served>,
    /// It is only the flush that a close waits for.
    is_close: bool,
}

impl Access {
    fn new(request: RequestKey, link: LinkKey, key: plugin::Key, steps: VecDeque<Step>) -> Access {
        let (local, result) = (Local::None, Ok(()));
        Access {
            request,
            link,
            key,
            local,
            is_get: false,
            steps,
            pending: 0,
            result,
            is_refused: false,
            served: None,
            is_close: false,
        }
    }

    /// Notes a call's failure, and says whether the link has to be given up.
    fn fail(&mut self, cause: &plugin::Error) -> bool {
        let is_refused =
            matches!(cause.code(), Code::RefusedBuffer | Code::RefusedClasses | Code::Unsupported | Code::Exhausted);
        let error = match cause.code() {
            Code::Denied => Error::Denied(cause.text().into()),
            _ if is_refused => Error::failed(cause),
            _ => Error::PeerLost(cause.text().into()),
        };
        let is_fatal = matches!(error, Error::PeerLost(_));
        self.is_refused = is_refused && (self.is_refused || self.result.is_ok());
        self.result = self.result.clone().and(Err(error));
        is_fatal
    }
}

#[derive(Default)]
pub(in crate::engine) struct Accesses {
    all: Grouped<LinkKey, AccessKey, Access>,
    /// For each link that was busy, the accesses that have calls left to make.
    backlogs: Map<LinkKey, VecDeque<AccessKey>>,
    /// By port; absent if its memory could not be registered.
    bounces: Map<usize, Option<Bounce>>,
}

impl Accesses {
    #[inline]
    pub fn stalled(&self) -> usize {
        self.backlogs.len()
    }
}

/// Cuts an access into calls within a capability's limits. `local` has each run's address and registration.
fn cut(it: &Capability, local: &[(Span, u64)], remote: impl Iterator<Item = (u64, u64)>) -> Option<VecDeque<Step>> {
    let is_put = it.operation == Operation::PUT;
    let mut local =
        local.iter().map(|&(span, handle)| (span.address.expose_provenance() as u64, span.length as u64, handle));
    let (mut calls, mut room) = (Vec::<Vec<Piece>>::new(), 0);
    let (mut near, mut near_left, mut registration) = (0, 0, 0);
    for (mut far, mut far_left) in remote {
        while far_left > 0 {
            if near_left == 0 {
                (near, near_left, registration) = local.next()?;
            }
            if room == 0 || calls.last()?.len() == it.max_list as usize {
                room = it.max_size;
                calls.push(Vec::new());
            }
            let length = near_left.min(far_left).min(room);
            let (source, destination) = if is_put { (near, far) } else { (far, near) };
            calls.last_mut()?.push(Piece { source, destination, length, registration });
            (near, far) = (near.wrapping_add(length), far.wrapping_add(length));
            (near_left, far_left, room) = (near_left - length, far_left - length, room - length);
        }
    }
    let fits = |pieces: &Vec<Piece>| {
        pieces.iter().map(|piece| piece.length).sum::<u64>() >= it.min_size
            && pieces.iter().all(|piece| (piece.source | piece.destination).is_multiple_of(it.alignment.into()))
    };
    calls.iter().all(fits).then(|| calls.into_iter().map(if is_put { Step::Put } else { Step::Get }).collect())
}

impl Engine {
    /// Starts a put or a get on the control lane, or hands it back for the target to serve.
    pub(super) fn start_direct(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        target: (&Adapters, &[(u64, u64)]),
        mut served: Served,
    ) -> Option<Served> {
        let operation = if matches!(served, Served::Message(_)) { Operation::PUT } else { Operation::GET };
        let Some(&mut data) = served.buffer() else { return Some(served) };
        let Some(access) = self.prepare_access(key, request, operation, target, data) else { return Some(served) };
        self.connections[key].count_direct(access.is_get, data.length);
        self.connections[key].order.has_unflushed_puts |= !access.is_get;
        self.add_access(key, Access { served: Some(served), ..access });
        None
    }

    fn prepare_access(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        operation: Operation,
        (adapters, pieces): (&Adapters, &[(u64, u64)]),
        data: Data,
    ) -> Option<Access> {
        let link = self.connections[key].control;
        let (port, remote_key) = (self.links[link].port, self.adapter_key(key, self.links[link].lane()?, adapters)?);
        let (class, is_get) = (self.classes.buffer(&data).class, operation == Operation::GET);
        let (from, to) = if is_get { (adapters.class, class) } else { (class, adapters.class) };
        let is_allowed = data.length > 0 && self.context.0.policy.route.is_none();
        let capability = *self.ports[port].model.serving(operation, from, to).next().filter(|_| is_allowed)?;

        let is_bounced = data.is_host() && data.length <= Bounce::SLOT && self.bounce(port).is_some();
        let (local, runs) = if is_bounced {
            (Local::Bounced(data, None), vec![(Span { address: std::ptr::null_mut(), length: data.length }, 0)])
        } else {
            // Registering each crumb of a list would cost more than the target's help.
            let spans = (!self.classes.buffer(&data).scattered).then(|| data.spans(0, data.length))?;
            let access = if is_get { self.ports[port].model.right_to_get_into() } else { Registration::READ };
            // SAFETY: the request keeps its memory valid until the access ends, and with it the registrations.
            let register = |&span| unsafe { self.ports[port].register(span, class, access) }.ok();
            let registered = spans.iter().map(register).collect::<Option<Vec<_>>>()?;
            let runs = spans.iter().zip(&registered).map(|(&span, it)| (span, it.made.handle)).collect();
            (Local::Registered(registered), runs)
        };
        let remote = pieces.iter().map(|&(offset, length)| (adapters.base.wrapping_add(offset), length));
        Some(Access { local, is_get, ..Access::new(request, link, remote_key, cut(&capability, &runs, remote)?) })
    }

    fn bounce(&mut self, port: usize) -> Option<&mut Bounce> {
        let access = Registration::READ | self.ports[port].model.right_to_get_into();
        let make = || Bounce::new(&self.context.0, self.ports[port].plugin.domain(), access).ok();
        self.accesses.bounces.entry(port).or_insert_with(make).as_mut()
    }

    /// Starts an atomic on a region whose atomics all go through one adapter, or says that it has to wait for a link.
    pub(super) fn start_adapter_atomic(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        adapters: &Adapters,
        atomic: &AtomicRequest,
    ) -> bool {
        let &AtomicRequest { offset, width, operation, operand, expected } = atomic;
        let (link, remote_key) = match self.link_for_atomics(key, adapters, width) {
            Ok(Some(found)) => found,
            Ok(None) => return false,
            Err(error) => {
                self.requests.finish(request, Err(error));
                return true;
            }
        };
        let atomic =
            Atomic { operation, width: width.into(), address: adapters.base.wrapping_add(offset), operand, expected };
        self.add_access(key, Access::new(request, link, remote_key, [Step::Atomic(atomic)].into()));
        true
    }

    /// Has the open epoch last until the puts so far are visible.
    pub(super) fn flush_direct(&mut self, key: EndpointKey) {
        let request = self.requests.start_internal(None);
        self.add_access(
            key,
            Access::new(request, self.connections[key].control, plugin::Key::EMPTY, [Step::Flush].into()),
        );
    }

    /// Ends a close once what its link has taken no longer depends on this process, which may then exit. If the link
    /// ends first, there is nobody left to wait for.
    pub(in crate::engine) fn confirm_delivery(&mut self, link: LinkKey, close: RequestKey) {
        let Some(it) = self.links.get(link) else { return self.requests.finish(close, Ok(())) };
        let access = Access { is_close: true, ..Access::new(close, link, plugin::Key::EMPTY, [Step::Flush].into()) };
        if it.is_open() {
            self.run_access(access);
        } else {
            // It is ending, which takes until it has delivered what it can.
            self.accesses.all.insert(link, access);
        }
    }

    fn add_access(&mut self, connection: EndpointKey, access: Access) {
        self.note_one_sided(connection, Some(access.request), false);
        self.requests.set_state(access.request, State::Committed);
        self.run_access(access);
    }

    fn run_access(&mut self, access: Access) {
        let link = access.link;
        let key = self.accesses.all.insert(link, access);
        if self.accesses.backlogs.contains_key(&link) || !self.advance_access(key) {
            self.accesses.backlogs.entry(link).or_default().push_back(key);
        }
    }

    /// Tries the busy links again, and returns how many accesses have made their last call.
    pub(in crate::engine) fn retry_accesses(&mut self) -> usize {
        let mut moved = 0;
        for link in self.accesses.backlogs.keys().copied().collect::<Vec<_>>() {
            while let Some(&key) = self.accesses.backlogs.get(&link).and_then(VecDeque::front) {
                if !self.advance_access(key) {
                    break;
                }
                moved += 1;
                self.accesses.backlogs.get_mut(&link).and_then(VecDeque::pop_front);
            }
        }
        self.accesses.backlogs.retain(|_, backlog| !backlog.is_empty());
        moved
    }

    /// Makes an access's calls, and says whether none is left.
    fn advance_access(&mut self, key: AccessKey) -> bool {
        let Some(access) = self.accesses.all.get_mut(key) else { return true };
        let Some(link) = self.links.get(access.link) else {
            access.steps.clear();
            access.result = Err(Error::Closed);
            self.conclude_access(key);
            return true;
        };
        if let Local::Bounced(data, slot @ None) = &mut access.local {
            let free = self.accesses.bounces.get_mut(&link.port).and_then(|bounce| bounce.as_mut()?.take());
            let Some(free) = free else { return false };
            for step in &mut access.steps {
                let (Step::Put(pieces) | Step::Get(pieces)) = step else { continue };
                for piece in pieces {
                    *(if access.is_get { &mut piece.destination } else { &mut piece.source }) += free.address();
                    piece.registration = free.registration;
                }
            }
            if !access.is_get {
                access.result = copy_on_host(data, &free.data(data.length));
            }
            *slot = Some(free);
        }
        let mut fatal = None;
        while let Some(step) = access.steps.front().filter(|_| access.result.is_ok()) {
            // SAFETY: the access keeps its memory valid, and registered, until its calls have ended.
            let called = self.ports.call(link.port, access.link, Purpose::Access(key), |plugin, token| unsafe {
                match step {
                    Step::Put(pieces) => plugin.put(link.id, pieces, &access.key, token),
                    Step::Get(pieces) => plugin.get(link.id, pieces, &access.key, token),
                    Step::Atomic(atomic) => plugin.atomic(link.id, atomic, &access.key, token),
                    Step::Flush => plugin.flush(link.id, token),
                }
            });
            match called {
                Ok(Called::Busy) => return false,
                Ok(called) => access.pending += usize::from(called != Called::Done),
                Err(cause) => fatal = access.fail(&cause).then_some(cause),
            }
            access.steps.pop_front();
        }
        access.steps.clear();
        let link = access.link;
        fatal.inspect(|cause| self.link_failed(link, cause));
        self.conclude_access(key);
        true
    }

    pub(in crate::engine) fn on_access_call(&mut self, key: AccessKey, result: plugin::Result<u64>) {
        let Some(access) = self.accesses.all.get_mut(key) else { return };
        access.pending -= 1;
        match result {
            Ok(old) => self.requests.get(access.request).into_iter().for_each(|it| it.word.set(old)),
            Err(cause) if access.fail(&cause) => {
                let link = access.link;
                self.link_failed(link, &cause);
            }
            Err(_) => {}
        }
        self.conclude_access(key);
    }

    /// A link has ended and is quiet. Nothing is posted again: an atomic may have taken effect.
    pub(in crate::engine) fn accesses_lose_link(&mut self, link: LinkKey, port: usize, error: &Error) {
        for key in self.accesses.all.of(link) {
            (self.accesses.all[key].result, self.accesses.all[key].is_refused) = (Err(error.clone()), false);
            self.end_access(key, port);
        }
        self.accesses.backlogs.remove(&link);
    }

    fn conclude_access(&mut self, key: AccessKey) {
        let access = &self.accesses.all[key];
        if access.pending == 0 && access.steps.is_empty() {
            self.end_access(key, self.links.get(access.link).map_or(usize::MAX, |link| link.port));
        }
    }

    fn end_access(&mut self, key: AccessKey, port: usize) {
        let Some(access) = self.accesses.all.remove(key) else { return };
        let Access { request, link, local, is_get, mut result, is_refused, served, is_close, .. } = access;
        if is_close {
            return self.requests.finish(request, Ok(()));
        }
        if let Local::Bounced(data, Some(slot)) = local {
            if is_get {
                result = result.and_then(|()| copy_on_host(&slot.data(data.length), &data));
            }
            if let Some(Some(bounce)) = self.accesses.bounces.get_mut(&port) {
                bounce.give(slot);
            }
        }
        let connection = self.links.get(link).filter(|link| link.is_open()).map(|link| link.connection);
        if let Some((connection, served)) = connection.filter(|_| is_refused).zip(served) {
            if let Err(cause) = &result {
                self.context.0.warn_once("an adapter refused an access, so its target must poll", cause);
            }
            // A flush may have passed it by now, so a put must itself last until it is in place.
            return match served {
                Served::Message(put) => {
                    self.send_message(connection, request, put, Way::Announced(None), false);
                    // The adapter may have written some of it.
                    self.commit_send(request)
                }
                // It is under way already, so it cannot wait for the window.
                Served::Ask(get, question) => self.ask(connection, request, *get, question, false),
                _ => {}
            };
        }
        if let Some(ended) = self.links.get(link).filter(|link| is_refused && !link.is_open()) {
            result = Err(self.loss_of(ended.connection, link, "the link has ended"));
        }
        if is_get { self.requests.finish(request, result) } else { self.requests.finish_put(request, result) }
    }
}
