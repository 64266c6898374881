//! The part of every rank but the first in forming a group.

use std::time::{Duration, Instant};

use laneway::{Endpoint, Worker};

use super::{ANSWER_TIME, Hello, Launch, MAGIC, Member, Roster, after, encode, until};
use crate::error::Report;
use crate::{Error, ErrorKind, Result};

pub(super) fn ask(worker: &Worker, launch: &Launch) -> Result<Roster> {
    let deadline = after(worker.context().settings().join_timeout());
    let host = dial(worker, launch, deadline)?;
    let read = |length: usize| {
        let answer = host.read_exact(vec![0; length]).timeout(until(deadline + ANSWER_TIME)).wait();
        answer.map(|it| it.buffer).map_err(|cause| Error::lost(0, format_args!("it sent no list of ranks: {cause}")))
    };
    let damaged = || Error::failed(0, "its list of ranks is damaged");
    let roster = read(size_of::<u64>()).and_then(|length| {
        // No member is longer than the private data that it came in.
        let length = length.try_into().map(u64::from_le_bytes).ok().filter(|&it| it >> 13 <= launch.size as u64);
        let answer: Result<Roster, Report> =
            postcard::from_bytes(&read(length.ok_or_else(damaged)? as usize)?).map_err(|_| damaged())?;
        Some(answer.map_err(Report::into_error)?).filter(|it| it.members.len() == launch.size).ok_or_else(damaged)
    });
    host.close().detach();
    roster
}

/// Dials until rank 0, which may not have started, accepts.
fn dial<'w>(worker: &'w Worker, launch: &Launch, deadline: Instant) -> Result<Endpoint<'w>> {
    let (Launch { address, rank, size, job }, mut pause) = (launch, Duration::from_millis(1));
    loop {
        let hello =
            Hello { job: *job, rank: *rank, size: *size, patience: until(deadline), member: Member::of(worker) };
        let dialed = worker.dial(address, &[&MAGIC[..], &encode(&hello)?].concat());
        let cause = match dialed.map(|host| (host, host.connected().timeout(until(deadline)).wait())) {
            Ok((host, Ok(_))) => return Ok(host),
            Ok((host, Err(failed))) => {
                host.abort();
                failed.error
            }
            Err(cause) => cause,
        };
        match cause {
            laneway::Error::Unreachable(_) if pause < until(deadline) => {}
            laneway::Error::Unreachable(_) | laneway::Error::TimedOut => {
                let text = format!("rank 0 has not opened {address} within `join_timeout`: {cause}");
                return Err(Error::new(ErrorKind::Absent, [0], text));
            }
            laneway::Error::Invalid(_) => return Err(cause.into()),
            laneway::Error::Rejected(_) => {
                return Err(Error::invalid(format_args!("cannot join at {address}: {cause}")));
            }
            _ => return Err(Error::lost(0, cause)),
        }
        let again = after(pause);
        while !until(again).is_zero() {
            worker.wait(Some(until(again)));
        }
        pause = Duration::from_millis(100).min(2 * pause);
    }
}
