//! Executing a request.

use std::time::Instant;

use super::memory::{Checked, scatter};
use super::request::{Action, Request};
use super::{Kind, Progress, QueuePair, State, access, syndrome};
use crate::fabric::{Fabric, Handle};
use crate::kernel::event;

/// Why a request has not succeeded.
pub enum Setback {
    /// The peer does not answer.
    Silence,
    /// The peer has no receive posted.
    NotReady,
    Syndrome(u8),
}

impl Fabric {
    /// Tries a busy queue pair's next request, and tells whether it has ended.
    pub(super) fn advance(&mut self, handle: Handle) -> bool {
        let pair = self.queue_pairs[&handle];
        let request = Request::decode(&pair, handle);
        let since = pair.progress.since.unwrap_or_else(Instant::now);
        let is_overtaken = self.let_write_overtake(handle, &pair, &request);
        let outcome = if pair.progress.has_overtaken { Ok(()) } else { self.attempt(handle, &pair, &request) };
        let failure = match outcome {
            Ok(()) => None,
            Err(Setback::Syndrome(syndrome)) => Some(syndrome),
            Err(Setback::Silence) if since.elapsed() > pair.attributes.patience => Some(syndrome::RETRIES_EXCEEDED),
            Err(Setback::NotReady) if !pair.attributes.waits_for_receives => Some(syndrome::NOT_READY),
            Err(setback) => {
                // To say "not ready" is to answer.
                let since = if matches!(setback, Setback::NotReady) { Instant::now() } else { since };
                self.queue_pairs.entry(handle).and_modify(|pair| pair.progress.since = Some(since));
                return false;
            }
        };
        match (failure, pair.kind, pair.state) {
            (None, ..) | (_, _, State::SendFailed) => {}
            (_, Kind::Datagram, State::Sending) => {
                self.queue_pairs.entry(handle).and_modify(|pair| pair.state = State::SendFailed);
            }
            _ => self.fail(handle),
        }
        if failure.is_some() || request.is_signalled {
            self.complete_request(handle, &request, failure);
        }
        self.queue_pairs.entry(handle).and_modify(|QueuePair { progress, .. }| {
            let (next, has_overtaken) = (progress.next.wrapping_add(request.blocks), is_overtaken && failure.is_none());
            *progress = Progress { next, since: None, has_overtaken, ..*progress };
            if progress.next == progress.rung {
                self.busy.remove(&handle);
            }
        });
        true
    }

    /// A write with no fence need not wait for the read before it. Tells whether one has gone first. Requests that
    /// may fail keep their order.
    fn let_write_overtake(&mut self, handle: Handle, pair: &QueuePair, read: &Request) -> bool {
        let next = pair.progress.next.wrapping_add(read.blocks);
        let is_followed = read.action == Action::Read && next != pair.progress.rung;
        if !is_followed || self.interference.watcher.is_some() || !self.is_answered(handle, pair, read) {
            return false;
        }
        let ahead = QueuePair { progress: Progress { next, since: None, ..pair.progress }, ..*pair };
        let (write, domain) = (Request::decode(&ahead, handle), self.queue_pairs[&read.to].domain);
        (write.action, write.to, write.is_fenced) == (Action::Write, read.to, false)
            && self.check(&[read.remote], domain, access::READ).is_some()
            && self.check(&[write.remote], domain, access::WRITE).is_some()
            && self.attempt(handle, &ahead, &write).is_ok()
    }

    fn attempt(&mut self, handle: Handle, pair: &QueuePair, request: &Request) -> Result<(), Setback> {
        if matches!(pair.state, State::SendFailed | State::Failed) {
            return Err(Setback::Syndrome(syndrome::FLUSHED));
        }
        if let Some(watcher) = self.interference.watcher.as_mut().filter(|_| pair.progress.since.is_none()) {
            watcher(&request.packet(handle, pair.device))
                .map_or(Ok(()), |syndrome| Err(Setback::Syndrome(syndrome)))?;
        }
        let right = match request.action {
            Action::Nothing => return Ok(()),
            Action::Send { .. } | Action::Write => access::LOCAL_READ,
            _ => access::LOCAL_WRITE,
        };
        let local =
            self.check(&request.list, pair.domain, right).ok_or(Setback::Syndrome(syndrome::LOCAL_PROTECTION))?;
        let outgoing = || local.iter().fold(request.inline.clone(), |bytes, part| [bytes, part.read()].concat());
        if pair.kind == Kind::Datagram {
            return self.send_datagram(handle, request, outgoing());
        }
        if !self.is_answered(handle, pair, request) {
            return Err(Setback::Silence);
        }
        let peer = self.queue_pairs[&request.to].device;
        match request.action {
            Action::Nothing => {}
            Action::Send { immediate } => self.receive(request.to, immediate, outgoing)?,
            Action::Write if local.is_empty() => scatter(&request.inline, &self.reach(request, access::WRITE)?),
            Action::Write => {
                let remote = self.reach(request, access::WRITE)?;
                self.transfer((pair.device, &local), (peer, &remote));
            }
            Action::Read => {
                let remote = self.reach(request, access::READ)?;
                self.transfer((peer, &remote), (pair.device, &local));
            }
            Action::CompareSwap { expected, new } => {
                scatter(&self.update(request, |old| if old == expected { new } else { old })?, &local)
            }
            Action::Add(operand) => scatter(&self.update(request, |old| old.wrapping_add(operand))?, &local),
        }
        self.count_payload(handle, peer, request.remote.length);
        Ok(())
    }

    /// Whether the request reaches a receiver that takes it for its own.
    fn is_answered(&self, handle: Handle, from: &QueuePair, request: &Request) -> bool {
        let Some(to) = self.queue_pairs.get(&request.to) else { return false };
        let is_cut = [from, to].iter().any(|end| self.interference.is_unplugged[usize::from(end.device.0)]);
        let is_known = match to.kind {
            Kind::Target { key } => request.key == Some(key),
            Kind::Initiator | Kind::Datagram => false,
            Kind::Connected => {
                (to.attributes.peer, to.attributes.peer_device) == (handle, Some(from.device))
                    && to.attributes.receive_sequence == from.attributes.send_sequence
            }
        };
        is_known
            && !is_cut
            && request.to_device == Some(to.device)
            && matches!(to.state, State::Receiving | State::Sending)
    }

    /// The peer's memory that a request names.
    fn reach(&mut self, request: &Request, right: u32) -> Result<Vec<Checked>, Setback> {
        let to = self.queue_pairs[&request.to];
        let memory = self.check(&[request.remote], to.domain, right).filter(|_| to.attributes.rights & right != 0);
        memory.ok_or_else(|| self.reject(request.to, syndrome::REMOTE_ACCESS, event::ACCESS_ERROR))
    }

    /// Applies an atomic to a word in the host's byte order, and gives the old one.
    fn update(&mut self, request: &Request, change: impl FnOnce(u64) -> u64) -> Result<Vec<u8>, Setback> {
        if request.remote.length != 8 || !request.remote.start.is_multiple_of(8) {
            return Err(self.reject(request.to, syndrome::INVALID_REQUEST, event::INVALID_REQUEST));
        }
        let word = self.reach(request, access::ATOMIC)?[0];
        let old = word.read();
        word.write(&change(u64::from_ne_bytes(std::array::from_fn(|at| old[at]))).to_ne_bytes());
        Ok(old)
    }

    /// A connected receiver fails along with its peer. A target serves others as before.
    fn reject(&mut self, receiver: Handle, syndrome: u8, event: u32) -> Setback {
        if self.queue_pairs[&receiver].kind == Kind::Connected {
            self.raise(receiver, event);
            self.fail(receiver);
        }
        Setback::Syndrome(syndrome)
    }
}
