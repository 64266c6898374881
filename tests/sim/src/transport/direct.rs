//! Grants, and the direct accesses that a port runs on them with no link.
//!
//! An access that was taken holds its grants. Its pieces move in any order, over several polls of its own port.

use std::collections::BTreeMap;

use laneway_plugin_api::{Class, Code, Events, Key, Operation, Piece, Posted, Registration, Result, Span, Token};

use crate::Call;
use crate::domain::{key_of, serial_in};
use crate::faults::Doom;
use crate::limits::Side;
use crate::memory::{span, total};
use crate::state::{Delay, Site, State};

struct Grant {
    site: Site,
    memory: Span,
    class: Class,
    access: u32,
    is_revoked: bool,
}

struct Job {
    port: u64,
    token: Token,
    /// The sources and destinations that are still to be copied.
    left: Vec<(Span, Span)>,
    attachments: Vec<u64>,
    delay: Delay,
    doom: Doom,
}

#[derive(Default)]
pub(crate) struct Direct {
    grants: BTreeMap<u64, Grant>,
    /// Each with its grant.
    attachments: BTreeMap<u64, (Site, u64)>,
    jobs: Vec<Job>,
}

impl Direct {
    pub(crate) fn held(&self) -> impl Iterator<Item = (Site, String)> {
        let grants = self.grants.values().map(|it| (it.site, format!("a grant of {} bytes", it.memory.length)));
        grants.chain(self.attachments.values().map(|&(site, _)| (site, "an attachment".into())))
    }

    pub(super) fn is_still(&self) -> bool {
        self.jobs.is_empty()
    }

    pub(super) fn is_busy(&self, port: u64) -> bool {
        self.jobs.iter().any(|job| job.port == port)
    }

    /// The accesses of a dead process touch nothing more, and hold nothing.
    pub(super) fn kill(&mut self, is_dead: impl Fn(u64) -> bool) {
        for job in self.jobs.iter_mut().filter(|job| is_dead(job.port)) {
            (job.left, job.attachments) = Default::default();
            job.doom = Some(Code::Failed.because("the process was killed"));
        }
    }

    pub(super) fn forget(&mut self, port: u64) {
        self.jobs.retain(|job| job.port != port);
    }
}

impl State {
    pub(crate) fn grant(&mut self, site: Site, memory: Span, class: Class, access: u32) -> Result<Registration> {
        let theirs = self.side(site, std::slice::from_ref(&memory), Some(class))?;
        self.admit(site, Operation::DIRECT, Side { spans: &[], ..theirs }, Side::default())?;
        self.strike(site, Call::Grant)?;
        let handle = self.next_serial();
        self.network.direct.grants.insert(handle, Grant { site, memory, class, access, is_revoked: false });
        Ok(Registration { handle, key: key_of(handle) })
    }

    pub(crate) fn revoke(&mut self, site: Site, handle: u64) -> bool {
        let Direct { grants, attachments, jobs } = &mut self.network.direct;
        let Some(grant) = grants.get_mut(&handle).filter(|grant| grant.site == site) else {
            return (self.violation(site, "a grant was revoked that is no live one of this domain"), true).1;
        };
        grant.is_revoked = true;
        let mut held = jobs.iter().flat_map(|job| &job.attachments).filter_map(|it| attachments.get(it));
        !held.any(|&(_, grant)| grant == handle) && grants.remove(&handle).is_some()
    }

    pub(crate) fn attach(&mut self, site: Site, key: &Key) -> Result<u64> {
        self.strike(site, Call::Attach)?;
        let (grant, attachment) = (serial_in(key), self.next_serial());
        let live = self.network.direct.grants.get(&grant).filter(|grant| !grant.is_revoked);
        live.ok_or_else(|| Code::Denied.because("the key is revoked"))?;
        self.network.direct.attachments.insert(attachment, (site, grant));
        Ok(attachment)
    }

    pub(crate) fn detach(&mut self, site: Site, attachment: u64) {
        let Direct { attachments, jobs, .. } = &mut self.network.direct;
        let is_in_use = jobs.iter().any(|job| job.attachments.contains(&attachment));
        if attachments.remove(&attachment).is_none_or(|(owner, _)| owner != site) || is_in_use {
            self.violation(site, "an attachment was ended that is in use, or is no live one of this domain");
        }
    }

    /// A piece's remote memory with its class, if its grant allows it.
    fn granted_part(&mut self, site: Site, piece: &Piece, is_put: bool) -> Result<(Span, Class)> {
        let Some(&(_, grant)) = self.network.direct.attachments.get(&piece.registration).filter(|it| it.0 == site)
        else {
            return Err(self.violation(site, "a piece names no live attachment of this domain"));
        };
        let (offset, right) =
            if is_put { (piece.destination, Registration::WRITE) } else { (piece.source, Registration::READ) };
        let allows = |it: &&Grant| {
            !it.is_revoked && it.access & right != 0 && offset.saturating_add(piece.length) <= it.memory.length as u64
        };
        let grant = self.network.direct.grants.get(&grant).filter(allows);
        let grant = grant.ok_or_else(|| Code::Denied.because("the key is revoked, or does not grant this access"))?;
        Ok((span(grant.memory.address.addr() as u64 + offset, piece.length), grant.class))
    }

    pub(super) fn post_direct(
        &mut self,
        port: u64,
        (pieces, class): (&[Piece], Class),
        is_put: bool,
        token: Token,
    ) -> Result<Posted> {
        let site = self.site(port);
        let local = |it: &Piece| span(if is_put { it.source } else { it.destination }, it.length);
        let local: Vec<Span> = pieces.iter().map(local).collect();
        let (near, mut left, mut theirs) = (self.side(site, &local, Some(class))?, Vec::new(), Class::HOST);
        for (piece, &here) in pieces.iter().zip(&local) {
            let (there, class) = self.granted_part(site, piece, is_put)?;
            left.push(if is_put { (here, there) } else { (there, here) });
            theirs = class;
        }
        self.admit(site, Operation::DIRECT, Side { class: Some(theirs), ..Side::default() }, near)?;
        self.fresh(port, token)?;
        if self.network.ports[&port].is_dead {
            return Err(Code::Failed.because("the process was killed"));
        }
        if self.network.direct.jobs.iter().filter(|job| job.port == port).count() >= self.spec.queue {
            return Ok(Posted::Busy);
        }
        let (doom, delay) = (self.strike(site, Call::Direct)?, self.delay(site));
        self.count(site, Call::Direct, (theirs, class), total(&local) as u64);
        self.random.shuffle(&mut left);
        // One that is going to fail copies some of its pieces first.
        left.truncate(if doom.is_some() { self.random.usize(..=left.len()) } else { left.len() });
        let attachments = pieces.iter().map(|piece| piece.registration).collect();
        let mut job = Job { port, token, left, attachments, delay, doom };
        if delay.0 == 0 && !self.devices[site.device].paused {
            self.copy_some(&mut job, usize::MAX);
            return job.doom.map_or(Ok(Posted::Done), Err);
        }
        self.network.direct.jobs.push(job);
        Ok(Posted::Pending)
    }

    fn copy_some(&mut self, job: &mut Job, most: usize) {
        let site = self.site(job.port);
        for (from, to) in job.left.split_off(job.left.len().saturating_sub(most)) {
            let copied = self.read(site, &[from]).and_then(|bytes| self.write(site, &[to], &bytes));
            job.doom = job.doom.take().or(copied.err());
        }
    }

    /// Advances a port's accesses, and reports those that have ended.
    pub(super) fn poll_direct(&mut self, port: u64, events: &mut Events<'_>) {
        if !self.network.direct.is_busy(port) || self.devices[self.site(port).device].paused {
            return;
        }
        for mut job in self.network.direct.jobs.extract_if(.., |job| job.port == port).collect::<Vec<_>>() {
            let is_due = job.delay.is_over() && events.room() > 0;
            self.copy_some(&mut job, if is_due { usize::MAX } else { 1 });
            if is_due {
                events.completion(job.token, job.doom.map_or(Ok(0), Err));
            } else {
                self.network.direct.jobs.push(job);
            }
        }
    }
}
