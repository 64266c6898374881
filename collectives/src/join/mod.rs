//! Forming a group from one address. Each rank dials rank 0 and says who it is; rank 0 answers with the roster.

mod cpus;
mod host;
mod launcher;

use std::time::{Duration, Instant};

use cpus::Cpus;
use laneway::{Address, Endpoint, Listener, Worker};
use launcher::Launch;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Group, Result};

/// The most ranks in a group.
const MOST_RANKS: usize = 1 << 16;
/// Begins a hello. Its last byte is the version of all that ranks say to each other, schedules included.
const MAGIC: [u8; 4] = *b"LWg\x01";
/// How long after the last rank's time is up rank 0's answer may take.
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// A rank's private data as it dials.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// Tells apart two launches that were given the same port.
    job: u64,
    rank: usize,
    size: usize,
    /// How much longer it will wait.
    patience: Duration,
    member: Member,
}

#[derive(Serialize, Deserialize)]
struct Member {
    address: Vec<u8>,
    cpus: Cpus,
}

/// It goes on the stream of each connection to the listener, in a `Result`, after that's length in eight bytes.
#[derive(Serialize, Deserialize)]
struct Roster {
    id: u64,
    members: Vec<Member>,
}

impl Member {
    fn of(worker: &Worker) -> Member {
        Member { address: worker.address().to_bytes(), cpus: Cpus::of_this_thread() }
    }
}

impl<'w> Group<'w> {
    /// Joins the `size` ranks that meet at `address`, a `host:port` on which rank 0 listens.
    ///
    /// They may start in any order. It blocks until all have come, or fails after the setting `join_timeout` and names
    /// those that have not.
    pub fn join(worker: &'w Worker, address: &str, rank: usize, size: usize) -> Result<Group<'w>> {
        Group::launch(worker, &Launch { address: address.into(), rank, size, job: 0 })
    }

    /// Joins as rank 0 with a listener of `worker`'s, whose port can so be picked by the system and then made known.
    pub fn host(worker: &'w Worker, listener: Listener<'w>, size: usize) -> Result<Group<'w>> {
        check(0, size)?;
        Group::from_roster(worker, 0, host::gather(worker, listener, size, 0)?)
    }

    /// Joins the processes that torchrun, Open MPI's or MPICH's `mpiexec`, or Slurm's `srun` started with this one.
    ///
    /// They meet at the setting `join_address`, or else at one that follows from the launcher's variables.
    pub fn from_env(worker: &'w Worker) -> Result<Group<'w>> {
        let address = worker.context().settings().join_address();
        Group::launch(worker, &Launch::read(address, &|name| std::env::var(name).ok()).map_err(Error::invalid)?)
    }

    fn launch(worker: &'w Worker, launch: &Launch) -> Result<Group<'w>> {
        check(launch.rank, launch.size)?;
        let roster = match launch.rank {
            0 if launch.size == 1 => Roster { id: host::draw_id(), members: vec![Member::of(worker)] },
            0 => host::gather(worker, worker.listen(&launch.address)?, launch.size, launch.job)?,
            _ => ask(worker, launch)?,
        };
        Group::from_roster(worker, launch.rank, roster)
    }

    fn from_roster(worker: &'w Worker, rank: usize, Roster { id, members }: Roster) -> Result<Group<'w>> {
        let is_crowded = members[rank].cpus.is_crowded(members.iter().map(|member| &member.cpus));
        let addresses = members.iter().map(|member| Address::from_bytes(&member.address)).collect::<Result<_, _>>()?;
        Group::form(worker, id, rank, addresses, is_crowded)
    }
}

fn check(rank: usize, size: usize) -> Result<()> {
    if !(1..=MOST_RANKS).contains(&size) {
        return Err(Error::invalid(format_args!("a group has 1 to {MOST_RANKS} ranks, not {size}")));
    }
    if rank >= size {
        return Err(Error::invalid(format_args!("there is no rank {rank} in a group of {size}; ranks count from 0")));
    }
    Ok(())
}

/// The end of a wait, which for no limit is some years away.
fn after(limit: Duration) -> Instant {
    Instant::now() + limit.min(Duration::from_secs(1 << 28))
}

fn until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_allocvec(value).map_err(Error::invalid)
}

/// The part of every rank but the first.
fn ask(worker: &Worker, launch: &Launch) -> Result<Roster> {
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
        let answer: Result<Roster> =
            postcard::from_bytes(&read(length.ok_or_else(damaged)? as usize)?).map_err(|_| damaged())?;
        Some(answer.map_err(|error| error.cleaned())?).filter(|it| it.members.len() == launch.size).ok_or_else(damaged)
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
