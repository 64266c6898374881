//! Forming a group from one address. Each rank dials rank 0 for an invitation, which only the job can get. It then
//! connects to the worker that this names and says who it is, and rank 0 answers with the roster.

mod admission;
mod cpus;
mod form;
mod host;
mod joiner;
mod key;
mod launcher;
mod local;
mod member;

use std::time::{Duration, Instant};

use laneway::{Listener, Worker};
use launcher::Launch;
pub use member::{Member, this_host};
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Group, Result};

/// The most ranks in a group.
const MOST_RANKS: usize = 1 << 16;
/// Begins the private data of a dial, and of its answer. Its last byte is the version of all that ranks say to each
/// other, schedules included.
const MAGIC: [u8; 4] = *b"LWg\x02";
/// How long after the last rank's time is up rank 0's answer may take.
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// The most bytes in a hello.
const HELLO_ROOM: usize = 8192;

/// Where to send a hello. Rank 0's address holds its secret, so whoever has this is admitted.
#[derive(Serialize, Deserialize)]
struct Invitation {
    address: Vec<u8>,
    tag: u64,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    size: usize,
    /// How much longer it will wait.
    patience: Duration,
    /// The bytes of its [`Member`].
    member: Vec<u8>,
}

/// It goes on the stream of each connection that brought a hello, in a `Result`, after that's length in eight bytes.
#[derive(Serialize, Deserialize)]
struct Roster {
    id: u64,
    members: Vec<Vec<u8>>,
}

impl<'w> Group<'w> {
    /// Joins the `size` ranks that meet at `address`, a `host:port` on which rank 0 listens.
    ///
    /// They may start in any order. It blocks until all have come, or fails after the setting `join_timeout` and names
    /// those that have not. Only the same user on one host is admitted, and the holders of the job's key: the setting
    /// `shared_key`, or else a file that Laneway keeps in the user's config folder.
    pub fn join(worker: &'w Worker, address: &str, rank: usize, size: usize) -> Result<Group<'w>> {
        Group::launch(worker, &Launch { addresses: vec![address.into()], rank, size, job: 0 })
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
            0 if launch.size == 1 => Roster { id: draw_id()?, members: vec![Member::of(worker).to_bytes()] },
            0 => host::gather(worker, host::listen(worker, &launch.addresses)?, launch.size, launch.job)?,
            _ => joiner::ask(worker, launch)?,
        };
        Group::from_roster(worker, launch.rank, roster)
    }

    fn from_roster(worker: &'w Worker, rank: usize, Roster { id, members }: Roster) -> Result<Group<'w>> {
        let members = members.iter().map(|bytes| Member::from_bytes(bytes)).collect::<Result<Vec<_>>>()?;
        Group::among(worker, id, rank, &members.iter().collect::<Vec<_>>())?.formed()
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

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // So few bytes come whole.
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|cause| Error::new(ErrorKind::Failed, [], format_args!("cannot draw random bytes: {cause}")))?;
    Ok(bytes)
}

fn draw_id() -> Result<u64> {
    random().map(u64::from_le_bytes)
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_allocvec(value).map_err(Error::invalid)
}
