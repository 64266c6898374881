//! The part of every rank but the first in forming a group.

use std::time::{Duration, Instant};

use laneway::{Address, Worker};
use rustix::event::{PollFd, PollFlags, poll};

use super::admission::{Answer, OTHER_JOB, Request};
use super::key::Key;
use super::local::Receiver;
use super::{ANSWER_TIME, HELLO_ROOM, Hello, Invitation, Launch, MAGIC, Member, Roster, after, encode, random, until};
use crate::error::Report;
use crate::{Error, ErrorKind, Result};

/// How long an address may stay silent, if rank 0 could also be at another.
const PATIENCE: Duration = Duration::from_secs(2);

struct Joiner<'a> {
    worker: &'a Worker,
    /// A dial gives the dialler's address, and so its secret, to whoever has the port. So the rank joins through a
    /// worker that serves nothing else.
    temporary: Worker,
    launch: &'a Launch,
    deadline: Instant,
}

/// Why a rank has no invitation.
enum Setback {
    /// Rank 0 may not have started, or be at another address.
    NotYet(laneway::Error),
    Final(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Setback {
        Setback::Final(error)
    }
}

fn refused(address: &str, why: impl std::fmt::Display) -> Setback {
    Error::invalid(format_args!("cannot join at {address}: {why}")).into()
}

pub(super) fn ask(worker: &Worker, launch: &Launch) -> Result<Roster> {
    let mut settings = worker.context().settings().clone();
    let deadline = after(settings.join_timeout());
    // Nobody connects to it, so it leaves the ports that a firewall allows to the ranks.
    settings.set("tcp.port_range", "any").map_err(laneway::Error::from)?;
    let joiner = Joiner { worker, temporary: laneway::open_with(settings)?.worker()?, launch, deadline };
    joiner.get_roster(&joiner.await_invitation()?)
}

impl Joiner<'_> {
    fn await_invitation(&self) -> Result<Invitation> {
        let (mut pause, mut key) = (Duration::from_millis(1), None);
        loop {
            let mut causes = Vec::new();
            for address in &self.launch.addresses {
                match self.get_invitation(address, &mut key) {
                    Ok(invitation) => return Ok(invitation),
                    Err(Setback::Final(error)) => return Err(error),
                    Err(Setback::NotYet(cause)) => causes.push(cause),
                }
            }
            if pause >= until(self.deadline) {
                let addresses = self.launch.addresses.join(" or ");
                let text = format!("rank 0 has not opened {addresses} within `join_timeout`: {}", causes[0]);
                return Err(Error::new(ErrorKind::Absent, [0], text));
            }
            self.progress_until(after(pause), || false)?;
            pause = Duration::from_millis(100).min(2 * pause);
        }
    }

    fn get_invitation(&self, address: &str, key: &mut Option<Key>) -> Result<Invitation, Setback> {
        let mut request = Request { job: self.launch.job, nonce: random()?, proof: None };
        let port = address.rsplit(':').next().and_then(|port| port.trim().parse().ok());
        // Without one, rank 0 takes this rank for one on another host.
        let receiver = port.and_then(|port| Receiver::open(&request.subject(), port).ok());
        let invitation = match self.dial(address, &request)? {
            Answer::Delivered => receiver.and_then(|receiver| receiver.take(self.deadline + ANSWER_TIME)),
            Answer::Again => return Err(Setback::NotYet(laneway::Error::Unreachable("it is too busy".into()))),
            Answer::Prove => {
                let key = match key {
                    Some(key) => key,
                    None => key.insert(Key::load(self.worker.context().settings())?),
                };
                request.proof = Some(key.prove(&request.subject()));
                match self.dial(address, &request)? {
                    Answer::Sealed(sealed) => key.open(&request.subject(), &sealed),
                    _ => None,
                }
            }
            Answer::Sealed(_) => None,
        };
        invitation.and_then(|bytes| postcard::from_bytes(&bytes).ok()).ok_or_else(|| self.impostor(address))
    }

    fn dial(&self, address: &str, request: &Request) -> Result<Answer, Setback> {
        let deadline = if self.has_other_addresses() { self.deadline.min(after(PATIENCE)) } else { self.deadline };
        let cause = match self.temporary.dial(address, &[&MAGIC[..], &encode(request)?].concat()) {
            Ok(listener) => {
                let connected = listener.connected().timeout(until(deadline));
                self.progress_until(deadline, || connected.is_done())?;
                let outcome = connected.wait();
                listener.abort();
                outcome.err().ok_or_else(|| self.impostor(address))?.error
            }
            Err(cause) => cause,
        };
        match &cause {
            laneway::Error::Rejected(data) => match data.strip_prefix(&MAGIC) {
                Some(answer) => postcard::from_bytes(answer).map_err(|_| self.impostor(address)),
                None if **data == *OTHER_JOB.as_bytes() => Err(self.taken(address, OTHER_JOB)),
                None => Err(refused(address, cause)),
            },
            // The listener's own check of the key has no error of its own.
            laneway::Error::Unreachable(why) if why.contains("shared_key") => {
                Err(refused(address, format_args!("{cause}; give every rank the same setting `shared_key`")))
            }
            laneway::Error::Invalid(_) => Err(Error::from(cause).into()),
            // A listener that strangers crowd may drop a link, too.
            _ => Err(Setback::NotYet(cause)),
        }
    }

    fn has_other_addresses(&self) -> bool {
        self.launch.addresses.len() > 1
    }

    /// Another program has the port.
    fn taken(&self, address: &str, why: &str) -> Setback {
        if self.has_other_addresses() {
            Setback::NotYet(laneway::Error::Unreachable(why.into()))
        } else {
            refused(address, why)
        }
    }

    fn impostor(&self, address: &str) -> Setback {
        self.taken(address, "what listens there is not this job's rank 0; set `join_address` to a free port")
    }

    fn get_roster(&self, invitation: &Invitation) -> Result<Roster> {
        let Launch { rank, size, .. } = *self.launch;
        let hello =
            encode(&Hello { rank, size, patience: until(self.deadline), member: Member::of(self.worker).to_bytes() })?;
        if hello.len() > HELLO_ROOM {
            return Err(Error::invalid("this worker's address is too long for a group; name fewer `devices`"));
        }
        let host = self.temporary.connect(&Address::from_bytes(&invitation.address)?);
        let (host, deadline) = (host.map_err(|cause| Error::lost(0, cause))?, self.deadline + ANSWER_TIME);
        // If it fails, so does the read.
        host.send_library(invitation.tag, hello).timeout(until(deadline)).detach();
        let read = |length: usize| {
            let answer = host.read_exact(vec![0; length]).timeout(until(deadline));
            self.progress_until(deadline, || answer.is_done())?;
            let lost = |cause| Error::lost(0, format_args!("it sent no list of ranks: {cause}"));
            answer.wait().map(|it| it.buffer).map_err(lost)
        };
        let damaged = || Error::failed(0, "its list of ranks is damaged");
        let roster = read(size_of::<u64>()).and_then(|length| {
            // No member is longer than the hello that it came in.
            let length = length.try_into().map(u64::from_le_bytes).ok();
            let length = length.filter(|&it| it / HELLO_ROOM as u64 <= size as u64).ok_or_else(damaged)?;
            let answer: Result<Roster, Report> =
                postcard::from_bytes(&read(length as usize)?).map_err(|_| damaged())?;
            Some(answer.map_err(Report::into_error)?).filter(|it| it.members.len() == size).ok_or_else(damaged)
        });
        host.close().detach();
        roster
    }

    /// Moves both workers, since rank 0 may be waiting for the caller's before it joins.
    fn progress_until(&self, deadline: Instant, is_over: impl Fn() -> bool) -> Result<()> {
        let (worker, temporary) = (self.worker, &self.temporary);
        while !is_over() && !until(deadline).is_zero() {
            if !(worker.progress() | temporary.progress()) && worker.arm()? && temporary.arm()? && !is_over() {
                let both = [worker.descriptor()?, temporary.descriptor()?];
                let limit = until(deadline).try_into().ok();
                // Waking early is harmless.
                let _ = poll(&mut both.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)), limit.as_ref());
            }
        }
        Ok(())
    }
}
