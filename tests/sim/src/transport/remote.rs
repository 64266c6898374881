//! Puts, gets, atomics and flushes, which a link runs in order at its own polls.
//!
//! A put completes once its source has been read, and lands some polls later. Only a flush, a get or an atomic waits
//! for that: a frame may overtake it.

use std::collections::VecDeque;

use laneway_plugin_api::{
    Atomic, Class, Code, Key, LinkId, Operation, Piece, Posted, Registration, Result, Span, Token,
};

use super::At;
use crate::Call;
use crate::domain::serial_in;
use crate::faults::Doom;
use crate::limits::{Side, classes, split};
use crate::memory::{Registered, covers, span, total};
use crate::state::{Delay, Site, State};

#[derive(Default)]
pub(super) struct Queues {
    posted: VecDeque<Access>,
    landing: VecDeque<(Delay, Target, Vec<u8>)>,
}

impl Queues {
    pub(super) fn is_empty(&self) -> bool {
        self.posted.is_empty() && self.landing.is_empty()
    }
}

struct Access {
    token: Token,
    work: Work,
    delay: Delay,
    doom: Doom,
}

enum Work {
    Put(Local, Target),
    Get(Local, Target),
    Atomic(Atomic, Target),
    Flush,
}

struct Local {
    spans: Vec<Span>,
    /// The registrations that the call named, which must outlast it.
    handles: Vec<u64>,
}

/// The peer's memory, and the right that its key must grant.
struct Target {
    key: u64,
    spans: Vec<Span>,
    right: u32,
}

impl State {
    /// Posts a put or a get.
    pub(super) fn access(
        &mut self,
        port: u64,
        link: LinkId,
        call: Call,
        (pieces, key): (&[Piece], &Key),
        token: Token,
    ) -> Result<Posted> {
        let ((at, peer), site, is_put) = (self.usable(port, link)?, self.site(port), call == Call::Put);
        let (sources, destinations) = split(pieces);
        let (local, remote) = if is_put { (sources, destinations) } else { (destinations, sources) };
        let right = if is_put { Registration::WRITE } else { Registration::READ };
        let target = Target { key: serial_in(key), spans: remote, right };

        let may_write = |known: &Registered| known.access & (Registration::WRITE | Registration::LOCAL_WRITE) != 0;
        if !is_put
            && pieces.iter().filter_map(|it| self.memory.registrations.get(&it.registration)).any(|it| !may_write(it))
        {
            return Err(self.violation(site, "a get was given memory that it may not write"));
        }
        let named = pieces.iter().zip(&local).filter(|&(piece, &span)| {
            let known = self.memory.registrations.get(&piece.registration);
            known.is_some_and(|known| known.site == site && covers(known.span, span))
        });
        let handles: Vec<u64> = named.map(|(piece, _)| piece.registration).collect();
        let near = Side { unregistered: handles.len() < pieces.len(), ..self.side(site, &local, None)? };
        let far = self.far_side(site, peer, &target)?;
        let (operation, from, to) = if is_put { (Operation::PUT, near, far) } else { (Operation::GET, far, near) };
        self.admit(site, operation, from, to)?;

        let (tally, local) = ((classes(from, to), total(&local)), Local { spans: local, handles });
        let work = if is_put { Work::Put(local, target) } else { Work::Get(local, target) };
        self.enqueue(port, at, call, tally, work, token)
    }

    pub(super) fn atomic(
        &mut self,
        port: u64,
        link: LinkId,
        atomic: Atomic,
        key: &Key,
        token: Token,
    ) -> Result<Posted> {
        let ((at, peer), site) = (self.usable(port, link)?, self.site(port));
        let word = span(atomic.address, atomic.width.into());
        let target = Target { key: serial_in(key), spans: vec![word], right: Registration::ATOMIC };
        let to = self.far_side(site, peer, &target)?;
        self.admit(site, Operation::ATOMIC, Side::default(), to)?;
        let is_word = matches!(atomic.width, 4 | 8) && atomic.address.is_multiple_of(atomic.width.into());
        if !is_word || !(Atomic::ADD..=Atomic::COMPARE_SWAP).contains(&atomic.operation) {
            return Err(self.violation(site, format!("{atomic:?} is no operation on an aligned word")));
        }
        let tally = (classes(Side::default(), to), word.length);
        self.enqueue(port, at, Call::Atomic, tally, Work::Atomic(atomic, target), token)
    }

    pub(super) fn flush(&mut self, port: u64, link: LinkId, token: Token) -> Result<Posted> {
        let (at, _) = self.usable(port, link)?;
        self.enqueue(port, at, Call::Flush, ((Class::HOST, Class::HOST), 0), Work::Flush, token)
    }

    /// Lands the puts and runs the accesses that are due.
    pub(super) fn move_remote(&mut self, at: At) {
        let site = self.network.links[at].site;
        while let Some((_, target, bytes)) = pop_if(&mut self.network.links[at].remote.landing, |put| put.0.is_over()) {
            // The put has completed, so if its key was revoked since, it is lost without a word.
            let _ = self.granted(&target).and_then(|()| self.write(site, &target.spans, &bytes));
        }
        loop {
            let Queues { posted, landing } = &mut self.network.links[at].remote;
            let is_due =
                |next: &mut Access| next.delay.is_over() && (landing.is_empty() || matches!(next.work, Work::Put(..)));
            let Some(Access { token, work, doom, .. }) = pop_if(posted, is_due) else { return };
            let result = doom.map_or_else(|| self.run(at, site, work), Err);
            self.network.complete(at, token, result);
        }
    }

    /// Describes a target, as far as its key is good. A bad key is the peer's business, and is denied later.
    fn far_side<'a>(&mut self, site: Site, peer: At, target: &'a Target) -> Result<Side<'a>> {
        let known = self.memory.registrations.get(&target.key);
        if known.is_some_and(|known| known.site != self.network.links[peer].site) {
            return Err(self.violation(site, "a key was used on a link to another domain than its own"));
        }
        if self.granted(target).is_err() {
            return Ok(Side { spans: &target.spans, ..Side::default() });
        }
        Ok(Side { unregistered: false, ..self.side(site, &target.spans, None)? })
    }

    fn enqueue(
        &mut self,
        port: u64,
        at: At,
        call: Call,
        (classes, bytes): ((Class, Class), usize),
        work: Work,
        token: Token,
    ) -> Result<Posted> {
        self.fresh(port, token)?;
        let (site, queues) = (self.site(port), &self.network.links[at].remote);
        if queues.posted.len() + queues.landing.len() >= self.spec.queue {
            return Ok(Posted::Busy);
        }
        let access = Access { token, work, doom: self.strike(site, call)?, delay: self.delay(site) };
        self.count(site, call, classes, bytes as u64);
        self.network.links[at].remote.posted.push_back(access);
        self.network.links[at].tokens.insert(token);
        Ok(Posted::Pending)
    }

    fn granted(&self, target: &Target) -> Result<()> {
        let known = self.memory.registrations.get(&target.key).filter(|known| known.access & target.right != 0);
        let within = known.is_some_and(|known| target.spans.iter().all(|&span| covers(known.span, span)));
        if within { Ok(()) } else { Err(Code::Denied.because("the key is revoked, or does not grant this access")) }
    }

    fn run(&mut self, at: At, site: Site, work: Work) -> Result<u64> {
        if let Work::Put(local, _) | Work::Get(local, _) = &work
            && !local.handles.iter().all(|handle| self.memory.registrations.contains_key(handle))
        {
            return Err(self.violation(site, "a registration was ended while an operation used it"));
        }
        if let Work::Put(_, target) | Work::Get(_, target) | Work::Atomic(_, target) = &work {
            self.granted(target)?;
        }
        match work {
            Work::Put(local, target) => {
                let put = (self.delay(site), target, self.read(site, &local.spans)?);
                self.network.links[at].remote.landing.push_back(put);
            }
            Work::Get(local, target) => {
                self.read(site, &target.spans).and_then(|bytes| self.write(site, &local.spans, &bytes))?
            }
            Work::Atomic(atomic, target) => {
                let old = self.read(site, &target.spans)?.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
                self.write(site, &target.spans, &apply(&atomic, old).to_le_bytes())?;
                return Ok(old);
            }
            Work::Flush => {
                if let Some(peer) = self.network.links[at].peer {
                    self.network.links[peer].frames.inbox.iter_mut().for_each(|frame| frame.is_safe = true);
                }
            }
        }
        Ok(0)
    }
}

fn apply(atomic: &Atomic, old: u64) -> u64 {
    match atomic.operation {
        Atomic::ADD => old.wrapping_add(atomic.operand),
        Atomic::AND => old & atomic.operand,
        Atomic::OR => old | atomic.operand,
        Atomic::XOR => old ^ atomic.operand,
        Atomic::COMPARE_SWAP if old != atomic.expected => old,
        _ => atomic.operand,
    }
}

pub(super) fn pop_if<T>(queue: &mut VecDeque<T>, is_due: impl FnOnce(&mut T) -> bool) -> Option<T> {
    if is_due(queue.front_mut()?) { queue.pop_front() } else { None }
}
