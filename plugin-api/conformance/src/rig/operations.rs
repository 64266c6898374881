//! Posting operations that end with a completion.

use laneway_plugin_api::host::Port;
use laneway_plugin_api::{
    Atomic, Capability, Class, Key, LinkId, Operation, Piece, Posted, Reduction, Result, Span, Token,
};

use super::frames::Frame;
use super::{End, Memory, NEAR, Rig};
use crate::Verdict;
use crate::report::{Check, require};

impl Rig {
    /// Waits for an operation to end, in any way.
    pub(crate) fn outcome(&mut self, token: Token) -> Check<Result<u64>> {
        self.until("an operation to complete", |rig| Ok(!rig.pending.contains_key(&token)))?;
        self.outcomes.get(&token).cloned().ok_or_else(|| Verdict::Failed("the operation was recalled".into()))
    }

    /// Waits for an operation to succeed.
    pub(crate) fn succeed(&mut self, token: Token) -> Check<u64> {
        self.outcome(token)?.map_err(|error| self.judge(error))
    }

    pub(crate) fn is_pending(&self, token: Token) -> bool {
        self.pending.contains_key(&token)
    }

    pub(crate) fn send_bulk(&mut self, end: End, claim: &Capability, prefix: usize, body: &Memory) -> Check<Token> {
        self.send_holding(end, claim, prefix, body, &body.read())
    }

    /// As [`Rig::send_bulk`], for a body that the CPU may not be able to read.
    pub(crate) fn send_holding(
        &mut self,
        end: End,
        claim: &Capability,
        prefix: usize,
        body: &Memory,
        bytes: &[u8],
    ) -> Check<Token> {
        let ((head, data), list) = (self.next_frame(prefix), body.cut(claim));
        // SAFETY: the rig keeps its memory until the ports are closed.
        let token =
            self.post(Some(end), |port, link, token| unsafe { port.send_bulk(link, head, &data, &list, token) })?;
        if !self.is_pending(token) {
            self.succeed(token)?;
        }
        self.expect(end, Frame { head, data: [&data, bytes].concat(), prefix });
        Ok(token)
    }

    pub(crate) fn place(&mut self, end: End, into: &[Span]) -> Check<Token> {
        // SAFETY: the rig keeps its memory until the ports are closed.
        let place = |port: &mut Port, link, token| unsafe { port.place(link, into, token) }.map(|()| Posted::Pending);
        let token = self.post(Some(end), place)?;
        self[end].placement = Some(token);
        Ok(token)
    }

    pub(crate) fn offer(&mut self, end: End, claim: &Capability, from: &Memory) -> Check<(Token, Key)> {
        let mut ticket = None;
        let token = self.post(Some(end), |port, link, token| {
            // SAFETY: the rig keeps its memory until the ports are closed.
            ticket = unsafe { port.offer(link, &from.cut(claim), &from.class, token) }?;
            Ok(ticket.map_or(Posted::Busy, |_| Posted::Pending))
        })?;
        if !self.is_pending(token) {
            self.succeed(token)?;
        }
        Ok((token, ticket.unwrap_or(Key::EMPTY)))
    }

    pub(crate) fn fetch(&mut self, end: End, claim: &Capability, ticket: &Key, into: &Memory) -> Check<Token> {
        let mut was_busy = false;
        let token = self.post(Some(end), |port, link, token| {
            // SAFETY: the rig keeps its memory until the ports are closed.
            let posted = unsafe { port.fetch(link, ticket, &into.cut(claim), &into.class, token) };
            was_busy |= posted == Ok(Posted::Busy);
            posted
        })?;
        require!(!was_busy, "a fetch answered busy");
        Ok(token)
    }

    /// Recalls an operation if it is pending. `Some` means that no completion may follow.
    pub(crate) fn recall(&mut self, end: End, token: Token) -> Check<Option<u64>> {
        if !self.is_pending(token) {
            return Ok(None);
        }
        let (port, link) = self.port_of(end)?;
        Ok(port.recall(link, token).inspect(|_| _ = self.pending.remove(&token)))
    }

    /// Posts the put or the get that `claim` describes.
    pub(crate) fn access(&mut self, end: End, claim: &Capability, local: &Memory, remote: &Memory) -> Check<Token> {
        let (key, handle) = (&remote.registration.key, local.registration.handle);
        // SAFETY: the rig keeps its memory until the ports are closed.
        self.post(Some(end), |port, link, token| unsafe {
            match claim.operation {
                Operation::PUT => port.put(link, &pieces(claim, local, remote, handle), key, token),
                _ => port.get(link, &pieces(claim, remote, local, handle), key, token),
            }
        })
    }

    /// Posts a direct access on the near side.
    pub(crate) fn direct(&mut self, pieces: &[Piece], local: &Class, is_put: bool) -> Check<Token> {
        // SAFETY: the rig keeps its memory and its attachments until the ports are closed.
        self.post(None, |port, _, token| unsafe { port.access(pieces, local, is_put, token) })
    }

    pub(crate) fn atomic(&mut self, end: End, atomic: &Atomic, key: &Key) -> Check<Token> {
        let token = self.post(Some(end), |port, link, token| port.atomic(link, atomic, key, token))?;
        require!(self.outcomes.get(&token).is_none_or(Result::is_err), "an atomic was done at once");
        Ok(token)
    }

    pub(crate) fn flush(&mut self, end: End) -> Check<Token> {
        self.post(Some(end), |port, link, token| port.flush(link, token))
    }

    pub(crate) fn copy(&mut self, claim: &Capability, from: &Memory, to: &Memory) -> Check<Token> {
        let host = if from.class.is_host() { from } else { to };
        let pieces = pieces(claim, from, to, host.registration.handle);
        // SAFETY: the rig keeps its memory until the ports are closed.
        self.post(None, |port, _, token| unsafe { port.copy(&pieces, &from.class, &to.class, token) })
    }

    pub(crate) fn reduce(&mut self, work: &[Reduction], class: &Class) -> Check<Token> {
        // SAFETY: the rig keeps its memory until the ports are closed.
        self.post(None, |port, _, token| unsafe { port.reduce(work, class, token) })
    }

    /// Posts on a link, or else on the near side, waiting while it is busy. An error becomes the operation's outcome.
    fn post(
        &mut self,
        end: Option<End>,
        mut call: impl FnMut(&mut Port, LinkId, Token) -> Result<Posted>,
    ) -> Check<Token> {
        let (side, link) = end.map_or((NEAR, 0), |end| (self[end].side, self[end].id));
        let token = self.next_serial();
        let posted = self.retry(side, |rig| {
            Ok(Some(call(rig.sides[side].port()?, link, token)).filter(|posted| *posted != Ok(Posted::Busy)))
        })?;
        if posted == Ok(Posted::Pending) {
            self.pending.insert(token, (side, end));
        } else {
            self.outcomes.insert(token, posted.map(|_| 0));
        }
        Ok(token)
    }
}

/// The list that copies all of `from` to the start of `to`, last piece first.
fn pieces(claim: &Capability, from: &Memory, to: &Memory, registration: u64) -> Vec<Piece> {
    let (from_start, to_start) = (from.span.address as u64, to.span.address as u64);
    let piece = |span: &Span| {
        let source = span.address as u64;
        Piece { source, destination: to_start + (source - from_start), length: span.length as u64, registration }
    };
    from.cut(claim).iter().rev().map(piece).collect()
}
