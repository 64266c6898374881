//! Rank 0's part in forming a group.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway::{Endpoint, Incoming, Listener, Worker};

use super::{ANSWER_TIME, Hello, MAGIC, Member, Roster, after, encode, until};
use crate::error::Report;
use crate::{Error, ErrorKind, Result, error};

/// How long a join that has gone wrong stays open, so that ranks which are still on their way hear why.
const LAST_CALL: Duration = Duration::from_secs(1);

pub(super) fn draw_id() -> u64 {
    RandomState::new().hash_one(Instant::now())
}

struct Gathering<'w> {
    members: Vec<Option<Member>>,
    guests: Vec<Endpoint<'w>>,
    job: u64,
    /// When the first rank's time is up.
    deadline: Instant,
    fault: Option<Error>,
}

/// Waits for the other ranks, and gives each the roster or the reason that there is none.
pub(super) fn gather<'w>(worker: &'w Worker, listener: Listener<'w>, size: usize, job: u64) -> Result<Roster> {
    let deadline = after(worker.context().settings().join_timeout());
    let members = (0..size).map(|rank| (rank == 0).then(|| Member::of(worker))).collect();
    let mut gathering = Gathering { members, guests: Vec::new(), job, deadline, fault: None };
    while gathering.guests.len() + 1 < size && !until(gathering.deadline).is_zero() {
        match listener.try_next() {
            Some(incoming) => gathering.admit(incoming),
            None => drop(listener.ready().timeout(until(gathering.deadline)).wait()),
        }
    }
    let Gathering { members, guests, fault, .. } = gathering;
    let absent: Vec<_> = (0..size).filter(|&rank| members[rank].is_none()).collect();
    let roster = match fault {
        Some(fault) => Err(fault),
        None if absent.is_empty() => Ok(Roster { id: draw_id(), members: members.into_iter().flatten().collect() }),
        None => {
            let text = format!(
                "{} of {size} did not join at {} within `join_timeout`",
                error::list(&absent),
                listener.address()
            );
            Err(Error::new(ErrorKind::Absent, absent, text))
        }
    };
    drop(listener);
    let answer = encode(&roster.as_ref().map_err(Report::of))?;
    let answer: Arc<[u8]> = [&(answer.len() as u64).to_le_bytes()[..], &answer].concat().into();
    let limit = ANSWER_TIME.max(until(deadline));
    let writes: Vec<_> = guests.iter().map(|guest| guest.write(answer.clone()).timeout(limit)).collect();
    for (guest, write) in guests.into_iter().zip(writes) {
        // A rank that has died since it came is found by the group's first collective.
        match write.wait() {
            Ok(_) => guest.close().detach(),
            Err(_) => guest.abort(),
        }
    }
    roster
}

impl<'w> Gathering<'w> {
    fn admit(&mut self, incoming: Incoming<'w>) {
        let hello = match self.read(incoming.private_data()) {
            Ok(hello) => hello,
            Err(why) => return drop(incoming.reject(why.as_bytes())),
        };
        let Ok(guest) = incoming.accept(&[]) else { return };
        let (rank, size) = (hello.rank, self.members.len());
        self.guests.push(guest);
        self.deadline = self.deadline.min(after(hello.patience));
        let fault = match self.members.get_mut(rank).filter(|_| hello.size == size) {
            Some(place @ None) => return *place = Some(hello.member),
            Some(Some(_)) => Error::new(ErrorKind::Invalid, [rank], format_args!("two workers joined as rank {rank}")),
            None => Error::mismatch([
                (0, &format_args!("joined a group of {size}")),
                (rank, &format_args!("joined one of {}", hello.size)),
            ]),
        };
        self.fault.get_or_insert(fault);
        self.deadline = self.deadline.min(after(LAST_CALL));
    }

    /// A stranger is turned away, and does the others no harm.
    fn read(&self, bytes: &[u8]) -> Result<Hello, String> {
        let ([magic @ .., ours], stranger) = (MAGIC, || "this address is for the ranks of a group".to_string());
        let (theirs, body) = bytes.strip_prefix(&magic).and_then(<[u8]>::split_first).ok_or_else(stranger)?;
        if *theirs != ours {
            return Err(format!(
                "rank 0 has version {ours} of the collectives' protocol, and this rank version {theirs}"
            ));
        }
        let hello: Hello = postcard::from_bytes(body).map_err(|_| stranger())?;
        if hello.job != self.job {
            return Err("another job meets at this address; set `join_address` to a free one".into());
        }
        Ok(hello)
    }
}
