//! One-sided calls on a link, which an adapter carries out with no help from the target's worker.
//!
//! A flush on a link vouches for the puts before it. Nothing else is ordered: a put may overtake a get or an atomic.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use laneway_plugin_api::{self as plugin, Atomic, Capability, Code, Operation, Piece, Registration, Span};

use super::{Called, Purpose, Transport};
use crate::collections::Grouped;
use crate::event::Event;
use crate::key::{AccessKey, EndpointKey, LinkKey, RequestKey};
use crate::memory::{Action, Adapters, Bounce, Data, OneSided, Registered, Slot, Use};
use crate::request::State;
use crate::{Error, Map, Result};

/// One call on a link.
enum Step {
    Put(Vec<Piece>),
    Get(Vec<Piece>),
    Atomic(Atomic),
    Flush,
}

#[derive(Default)]
pub(crate) struct Access {
    request: RequestKey,
    link: LinkKey,
    endpoint: EndpointKey,
    /// It is a get on a link other than the control lane, which the target may serve if that ends. A put could be overtaken
    /// by its own first copy, and an atomic may have taken effect.
    outlives_link: bool,
    key: Option<plugin::Key>,
    steps: VecDeque<Step>,
    /// The memory at this end is registered, or if it is short passes through a slot once one is free.
    #[expect(dead_code, reason = "they are held, never read")]
    registered: Vec<Arc<Registered>>,
    bounced: Option<(Data, Option<Slot>)>,
    is_get: bool,
    pending: usize,
    error: Option<Error>,
    /// The adapter has turned a call down, which harms nothing.
    is_refused: bool,
    /// The put or the get, should the target have to serve it after all.
    fallback: Option<Box<OneSided<'static>>>,
    /// It is only the flush that a close waits for.
    is_close: bool,
}

impl Access {
    /// Notes a call's failure, and says whether the link has to be given up.
    fn fail(&mut self, cause: &plugin::Error) -> bool {
        let is_refused =
            matches!(cause.code(), Code::RefusedBuffer | Code::RefusedClasses | Code::Unsupported | Code::Exhausted);
        let is_fatal = !is_refused && cause.code() != Code::Denied;
        self.is_refused = (is_refused || (is_fatal && self.outlives_link)) && (self.is_refused || self.error.is_none());
        self.error.get_or_insert(match cause.code() {
            Code::Denied => Error::Denied(cause.text().into()),
            _ if is_refused => Error::failed(cause),
            _ => Error::PeerLost(cause.text().into()),
        });
        is_fatal
    }
}

#[derive(Default)]
pub(super) struct Accesses {
    all: Grouped<LinkKey, AccessKey, Access>,
    /// For each link that was busy, the accesses that have calls left to make.
    backlogs: Map<LinkKey, VecDeque<AccessKey>>,
    /// The accesses that are shared among links: how many parts have yet to end, and the worst failure of the others, with
    /// whether the target may still serve the access.
    shared: Map<RequestKey, (usize, Option<(Error, bool)>)>,
    /// By port; absent if its memory could not be registered.
    bounces: Map<usize, Option<Bounce>>,
}

impl Accesses {
    #[inline]
    pub fn is_stalled(&self) -> bool {
        !self.backlogs.is_empty()
    }
}

/// The parts of a list of starts and lengths that lie in a range of its bytes.
fn within(runs: &[(u64, u64)], range: &Range<usize>) -> impl Iterator<Item = (u64, u64)> {
    let (first, last, mut end) = (range.start as u64, range.end as u64, 0);
    runs.iter().filter_map(move |&(start, length)| {
        let begin = end;
        end += length;
        let (from, to) = (begin.max(first), end.min(last));
        (from < to).then(|| (start + (from - begin), to - from))
    })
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

impl Transport {
    /// The calls that carry a range of an access out on a link, unless its adapter cannot.
    pub fn prepare_access(
        &mut self,
        (link, key, range): (LinkKey, plugin::Key, Range<usize>),
        adapters: &Adapters,
        access: &OneSided,
    ) -> Option<Access> {
        let (data, is_get) = match access.action {
            Action::Put(data, _) => (data, false),
            Action::Get(data) => (data, true),
            Action::Atomic(it, _) => {
                let (width, address) = (it.width.into(), adapters.base.wrapping_add(it.offset));
                let atomic =
                    Atomic { operation: it.operation, width, address, operand: it.operand, expected: it.expected };
                return Some(Access {
                    link,
                    key: Some(key),
                    steps: [Step::Atomic(atomic)].into(),
                    ..Access::default()
                });
            }
        };
        let (index, buffer) = (self.links[link].port, self.classes.buffer(&data));
        let (port, class) = (&self.ports[index], buffer.class);
        let mut able = match is_get {
            true => port.model.serving(Operation::GET, adapters.class, class),
            false => port.model.serving(Operation::PUT, class, adapters.class),
        };
        let capability = able.next().filter(|_| data.length > 0 && self.context.0.access_policy.route.is_none())?;
        let into = port.model.right_to_get_into();
        let make_bounce = || Bounce::new(&self.context.0.engines, port.plugin.domain(), Registration::READ | into).ok();
        let named = (access.local_region != 0).then(|| self.context.0.regions.get(access.local_region)).flatten();
        let rights = if is_get { into | Registration::WRITE } else { 0 };
        let named = named.and_then(|it| it.registration(&self.context.0.engines, port.plugin.domain(), rights));
        let is_short = named.is_none() && data.is_host() && data.length <= Bounce::SLOT && range.len() == data.length;
        let is_bounced = is_short && self.accesses.bounces.entry(index).or_insert_with(make_bounce).is_some();
        let (registered, runs) = if is_bounced {
            // Its pieces count from zero until it has a slot.
            (Vec::new(), vec![(Span { address: std::ptr::null_mut(), length: data.length }, 0)])
        } else if let Some(named) = named {
            let runs = data.spans(range.start, range.len()).iter().map(|&span| (span, named.made.handle)).collect();
            (vec![named], runs)
        } else {
            // Registering each short run of a list would cost more than the target's help.
            let spans = (!buffer.scattered).then(|| data.spans(range.start, range.len()))?;
            let whole = |span| data.run().and(data.first_spans(0, data.length, 1).first().copied()).unwrap_or(span);
            let access = if is_get { into } else { Registration::READ };
            // SAFETY: the request keeps its memory valid until the access ends, and with it the registrations.
            let register =
                |&span| unsafe { port.register(Use { span, whole: whole(span), class, access, is_shown: false }) }.ok();
            let registered = spans.iter().map(register).collect::<Option<Vec<_>>>()?;
            let runs = spans.iter().zip(&registered).map(|(&span, it)| (span, it.made.handle)).collect();
            (registered, runs)
        };
        let remote =
            within(&access.pieces, &range).map(|(offset, length)| (adapters.base.wrapping_add(offset), length));
        let (steps, bounced) = (cut(capability, &runs, remote)?, is_bounced.then_some((data, None)));
        let fallback = Some(access.to_kept());
        let (endpoint, outlives_link) = (self.links[link].endpoint, is_get && self.links[link].is_bulk);
        let access = Access { link, endpoint, outlives_link, key: Some(key), steps, ..Access::default() };
        Some(Access { registered, bounced, is_get, fallback, ..access })
    }

    pub fn start_access(&mut self, request: RequestKey, parts: impl ExactSizeIterator<Item = Access>) {
        self.requests.set_state(request, State::Committed);
        if parts.len() > 1 {
            self.accesses.shared.insert(request, (parts.len(), None));
        }
        parts.for_each(|part| self.run_access(Access { request, ..part }));
    }

    /// Ends a request once the puts on a link so far are visible.
    pub fn flush_accesses(&mut self, link: LinkKey, request: RequestKey) {
        self.start_access(request, [Access { link, steps: [Step::Flush].into(), ..Access::default() }].into_iter());
    }

    /// Ends a close once what its link has taken no longer depends on this process, which may then exit. If the link
    /// ends first, there is nobody left to wait for.
    pub fn confirm_delivery(&mut self, link: LinkKey, request: RequestKey) {
        let access = Access { request, link, steps: [Step::Flush].into(), is_close: true, ..Access::default() };
        match self.links.get(link) {
            Some(it) if it.is_open() => self.run_access(access),
            // It is ending, which takes until it has delivered what it can.
            Some(_) => drop(self.accesses.all.insert(link, access)),
            None => self.requests.finish(request, Ok(())),
        }
    }

    fn run_access(&mut self, access: Access) {
        let link = access.link;
        let key = self.accesses.all.insert(link, access);
        if self.accesses.backlogs.contains_key(&link) || !self.advance_access(key) {
            self.accesses.backlogs.entry(link).or_default().push_back(key);
            self.events.set_due(true);
        }
    }

    /// Tries the busy links again, and returns how many accesses have made their last call.
    pub fn retry_accesses(&mut self) -> usize {
        let (mut backlogs, mut moved) = (std::mem::take(&mut self.accesses.backlogs), 0);
        backlogs.retain(|_, backlog| {
            while backlog.front().is_some_and(|&key| self.advance_access(key)) {
                moved += backlog.drain(..1).count();
            }
            !backlog.is_empty()
        });
        self.accesses.backlogs = backlogs;
        moved
    }

    /// Makes an access's calls, and says whether none is left.
    fn advance_access(&mut self, key: AccessKey) -> bool {
        let Some(access) = self.accesses.all.get_mut(key) else { return true };
        let Some(link) = self.links.get(access.link) else {
            access.error = Some(Error::Closed);
            self.end_access(key, usize::MAX);
            return true;
        };
        if let Some((data, slot @ None)) = &mut access.bounced {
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
                access.error = data.copy_to(&free.data(data.length)).err();
            }
            *slot = Some(free);
        }
        let (mut fatal, remote) = (None, access.key.unwrap_or(plugin::Key::EMPTY));
        while let Some(step) = access.steps.front().filter(|_| access.error.is_none()) {
            // SAFETY: the access keeps its memory valid, and registered, until its calls have ended.
            let called = self.ports.call(link.port, access.link, Purpose::Access(key), |plugin, token| unsafe {
                match step {
                    Step::Put(pieces) => plugin.put(link.id, pieces, &remote, token),
                    Step::Get(pieces) => plugin.get(link.id, pieces, &remote, token),
                    Step::Atomic(atomic) => plugin.atomic(link.id, atomic, &remote, token),
                    Step::Flush => plugin.flush(link.id, token),
                }
            });
            match called {
                Ok(Called::Busy) => return false,
                Ok(Called::Done) if matches!(step, Step::Atomic(_)) => {
                    access.error =
                        Some(Error::failed("the plugin ended an atomic with no completion, so its old value is lost"));
                }
                Ok(called) => access.pending += usize::from(called != Called::Done),
                Err(cause) => fatal = access.fail(&cause).then_some(cause),
            }
            access.steps.pop_front();
        }
        access.steps.clear();
        self.conclude_access(key, fatal);
        true
    }

    pub fn on_access_call(&mut self, key: AccessKey, result: plugin::Result<u64>) {
        let Some(access) = self.accesses.all.get_mut(key) else { return };
        access.pending -= 1;
        self.requests.set_word(access.request, *result.as_ref().unwrap_or(&0));
        let fatal = result.err().filter(|cause| access.fail(cause));
        self.conclude_access(key, fatal);
    }

    fn conclude_access(&mut self, key: AccessKey, fatal: Option<plugin::Error>) {
        let link = self.accesses.all[key].link;
        if let Some(cause) = fatal {
            self.fail(link, &cause);
        }
        let (access, link) = (&self.accesses.all[key], &self.links[link]);
        // Nothing can serve one that was refused on a link that is ending, and that end says why.
        if access.pending == 0 && access.steps.is_empty() && (link.is_open() || !access.is_refused) {
            self.end_access(key, link.port);
        }
    }

    /// A link has ended and is quiet.
    pub(super) fn fail_accesses(&mut self, link: LinkKey, port: usize, error: &Error) {
        for key in self.accesses.all.of(link) {
            let access = &mut self.accesses.all[key];
            (access.error, access.is_refused) = (Some(error.clone()), access.outlives_link);
            self.end_access(key, port);
        }
        self.accesses.backlogs.remove(&link);
    }

    fn end_access(&mut self, key: AccessKey, port: usize) {
        let Some(access) = self.accesses.all.remove(key) else { return };
        let (request, mut result): (_, Result<()>) = (access.request, access.error.map_or(Ok(()), Err));
        if let Some((data, Some(slot))) = access.bounced {
            if access.is_get {
                result = result.and_then(|()| slot.data(data.length).copy_to(&data));
            }
            if let Some(Some(bounce)) = self.accesses.bounces.get_mut(&port) {
                bounce.give(slot);
            }
        }
        let mut is_refused = access.is_refused;
        if let Some((left, worst)) = self.accesses.shared.get_mut(&request) {
            if let (Err(error), true) = (result, worst.as_ref().is_none_or(|&(_, is_refused)| is_refused)) {
                *worst = Some((error, is_refused));
            }
            *left -= 1;
            if *left > 0 {
                return;
            }
            let worst = self.accesses.shared.remove(&request).and_then(|(_, worst)| worst);
            (result, is_refused) = worst.map_or((Ok(()), false), |(error, is_refused)| (Err(error), is_refused));
        }
        match (access.fallback, &result) {
            (Some(fallback), Err(cause)) if is_refused => {
                if let Error::Failed(_) = cause {
                    self.context.0.warn_once("an adapter refused an access, so its target must poll", cause);
                }
                self.events.push(Event::AccessRefused(access.endpoint, request, fallback));
            }
            _ if access.is_close => self.requests.finish(request, Ok(())),
            _ if access.is_get => self.requests.finish(request, result),
            _ => self.requests.finish_put(request, result),
        }
    }
}
