//! Rank 0's part in forming a group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway::{Endpoint, Listener, Worker};

use super::admission::Admission;
use super::{ANSWER_TIME, HELLO_ROOM, Hello, Invitation, Member, Roster, after, draw_id, encode, until};
use crate::error::Report;
use crate::{Error, ErrorKind, Result, error};

/// How long a join that has gone wrong stays open, so that ranks which are still on their way hear why.
const LAST_CALL: Duration = Duration::from_secs(1);

/// Listens at the first of the addresses that is free, or says why not at the very first.
pub(super) fn listen<'w>(worker: &'w Worker, addresses: &[String]) -> laneway::Result<Listener<'w>> {
    let elsewhere = || addresses[1..].iter().find_map(|address| worker.listen(address).ok());
    worker.listen(&addresses[0]).or_else(|cause| elsewhere().ok_or(cause))
}

struct Gathering<'w> {
    members: Vec<Option<Vec<u8>>>,
    joiners: Vec<Endpoint<'w>>,
    /// When the first rank's time is up.
    deadline: Instant,
    fault: Option<Error>,
}

/// Waits for the other ranks, and gives each the roster or the reason that there is none.
pub(super) fn gather<'w>(worker: &'w Worker, listener: Listener<'w>, size: usize, job: u64) -> Result<Roster> {
    let deadline = after(worker.context().settings().join_timeout());
    let members = (0..size).map(|rank| (rank == 0).then(|| Member::of(worker).to_bytes())).collect();
    let mut gathering = Gathering { members, joiners: Vec::new(), deadline, fault: None };
    let invitation = Invitation { address: worker.address().to_bytes(), tag: draw_id()? };
    let mut admission = Admission::new(worker.context().settings(), job, listener.address().port(), &invitation)?;
    let receive = || worker.receive_library(invitation.tag, vec![0; HELLO_ROOM]);
    let mut hello = receive();
    while gathering.joiners.len() + 1 < size && !until(gathering.deadline).is_zero() {
        if hello.is_done() {
            // A rank that died as it sent its hello counts as absent.
            if let Ok(came) = std::mem::replace(&mut hello, receive()).wait() {
                gathering.admit(worker.endpoint(came.source), &came.buffer[..came.length]);
            }
        } else if let Some(incoming) = listener.try_next() {
            admission.answer(incoming);
        } else {
            worker.wait(Some(until(gathering.deadline)));
        }
    }
    hello.cancel();
    let Gathering { members, joiners, fault, .. } = gathering;
    let absent: Vec<_> = (0..size).filter(|&rank| members[rank].is_none()).collect();
    let roster = match fault {
        Some(fault) => Err(fault),
        None if absent.is_empty() => Ok(Roster { id: draw_id()?, members: members.into_iter().flatten().collect() }),
        None => {
            let text = format!(
                "{} of {size} did not join at {} within `join_timeout`{}",
                error::list(&absent),
                listener.address(),
                admission.advice().map(|advice| format!("; {advice}")).unwrap_or_default()
            );
            Err(Error::new(ErrorKind::Absent, absent, text))
        }
    };
    drop(listener);
    let answer = encode(&roster.as_ref().map_err(Report::of))?;
    let answer: Arc<[u8]> = [&(answer.len() as u64).to_le_bytes()[..], &answer].concat().into();
    let limit = ANSWER_TIME.max(until(deadline));
    let writes: Vec<_> = joiners.iter().map(|joiner| joiner.write(answer.clone()).timeout(limit)).collect();
    for (joiner, write) in joiners.into_iter().zip(writes) {
        // A rank that has died since it came is found by the group's first collective.
        match write.wait() {
            Ok(_) => joiner.close().detach(),
            Err(_) => joiner.abort(),
        }
    }
    roster
}

impl<'w> Gathering<'w> {
    fn admit(&mut self, joiner: Endpoint<'w>, hello: &[u8]) {
        let Ok(hello) = postcard::from_bytes::<Hello>(hello) else { return joiner.abort() };
        let (rank, size) = (hello.rank, self.members.len());
        self.joiners.push(joiner);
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
}
