//! Teams. Making one sends nothing, and it has no group until its first collective.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ptr;
use std::sync::{Arc, OnceLock};

use laneway_collectives::{Group, Member};

use crate::abi::*;
use crate::call::Call;
use crate::context::{Context, Handle, State};
use crate::open_mpi;
use crate::roster::hash;

/// A group costs as much as several short collectives save. So a new communicator leaves this many to Open MPI, unless they
/// have this many bytes.
const LEFT_AT_FIRST: u8 = 4;
const WORTH_A_GROUP: usize = 64 << 10;

/// Where a team's ranks are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spread {
    /// On one host.
    Together,
    /// On several, of which some are shared.
    Clustered,
    /// Each on its own.
    Apart,
}

pub struct Team {
    pub context: Arc<Context>,
    pub rank: usize,
    /// Each member's rank in the context. There are none if the team is left to the client.
    pub members: Vec<usize>,
    pub spread: Spread,
    /// Open MPI's, if it is the client and the team has members.
    communicator: Option<Opaque>,
    /// How many more short collectives that block are left to Open MPI.
    to_leave: Cell<u8>,
    /// Found out at the first collective that would be served.
    is_within_job: OnceLock<bool>,
    id: u64,
    /// For blocking calls and for the others. Open MPI makes calls of its own without blocking, as a communicator is
    /// duplicated, and ranks may differ in how those fall between the program's. Both change only with the state lent.
    queues: [Cell<Option<usize>>; 2],
}

/// Whether a collective has a root, and blocks so short that Open MPI lets their senders run ahead. Programs come to rely on
/// that, and Laneway waits for every rank.
#[inline]
pub fn runs_ahead(kind: u32, block: usize) -> bool {
    const ROOTED: u32 = UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_SCATTER;
    kind & ROOTED != 0 && block < 32 << 10
}

impl Team {
    /// `block` is as in a [`Call`].
    #[inline]
    pub fn is_faster(&self, kind: u32, block: usize, is_blocking: bool) -> bool {
        const IN_PAIRS: u32 = UCC_COLL_TYPE_ALLTOALL | UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_SCATTER;
        const BOTH_COMBINE: u32 =
            UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_REDUCE_SCATTERV;
        match self.spread {
            _ if runs_ahead(kind, block) => false,
            // New counts need a new schedule, which takes longer than a short collective.
            _ if kind == UCC_COLL_TYPE_ALLGATHERV && block < 8 << 10 => false,
            // Two ranks need one exchange, which Open MPI makes with less ado.
            Spread::Together if self.members.len() == 2 && is_blocking => kind & BOTH_COMBINE != 0 && block >= 4 << 10,
            Spread::Together => true,
            Spread::Clustered => kind & IN_PAIRS == 0,
            Spread::Apart => false,
        }
    }

    /// Whether this call is Laneway's. All ranks answer alike, since they make the same calls in the same order.
    #[inline]
    pub fn serves(&self, call: &Call, is_blocking: bool) -> bool {
        if !self.is_faster(call.number, call.block, is_blocking) {
            return false;
        }
        let Some((open_mpi, communicator)) = self.context.open_mpi.zip(self.communicator) else { return true };
        if is_blocking && self.to_leave.get() > 0 && call.block < WORTH_A_GROUP {
            self.to_leave.set(self.to_leave.get() - 1);
            return false;
        }
        // SAFETY: the communicator is in a call, and has the team's members.
        *self.is_within_job.get_or_init(|| unsafe { open_mpi.is_within_job(communicator, self.members.len()) })
    }

    /// The key of one of its queues.
    #[inline]
    pub fn queue(&self, state: &mut State, is_blocking: bool) -> Option<usize> {
        let known = &self.queues[usize::from(is_blocking)];
        if known.get().is_none() {
            let members = self.members.iter().map(|&rank| self.context.roster.members[rank].as_ref());
            let (members, id) = (members.collect::<Option<Vec<_>>>()?, hash((self.id, is_blocking)));
            known.set(state.add_queue(|worker| Group::among(worker, id, self.rank, &members).ok()));
        }
        known.get()
    }
}

/// The members, if all are ranks of the context that have a worker.
fn members(context: &Context, map: RankMap, own: usize) -> Option<Vec<usize>> {
    let ([first, second], all) = (map.strided, &context.roster.members);
    // SAFETY: in a map of that type, the first word is such a function or null.
    let callback = || unsafe { std::mem::transmute::<usize, Option<RankCallback>>(first as usize) };
    let argument = ptr::with_exposed_provenance_mut(second as usize);
    let member = |rank: u64| {
        let member = match map.r#type {
            UCC_EP_MAP_FULL => rank,
            UCC_EP_MAP_CB => callback()?(rank, argument),
            _ => return None,
        };
        all.get(member as usize)?.as_ref().map(|_| member as usize)
    };
    let members: Vec<_> =
        (0..Some(map.ep_num).filter(|&size| size <= all.len() as u64)?).map(member).collect::<Option<_>>()?;
    (members.get(own) == Some(&context.roster.rank)).then_some(members)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_create_post(
    contexts: Option<&&Handle>,
    count: u32,
    params: Masked<TeamParams>,
    team: Place<*mut Team>,
) -> Status {
    let (Some(Handle(context)), true) = (contexts, team.exists()) else { return UCC_ERR_INVALID_PARAM };
    let (Some(map), Some(rank), 1) = (params.ep_map().get(), params.ep().get(), count) else {
        return UCC_ERR_NOT_SUPPORTED;
    };
    let members = members(context, map, rank as usize).unwrap_or_default();
    let name = |state: &mut State| state.name_team(&members, params.id().get());
    let id = if members.is_empty() { 0 } else { context.with(name).unwrap_or(0) };
    let hosts = BTreeSet::from_iter(members.iter().flat_map(|&rank| &context.roster.members[rank]).map(Member::host));
    let spread = match hosts.len() {
        1 => Spread::Together,
        count if count < members.len() => Spread::Clustered,
        _ => Spread::Apart,
    };
    let communicator = context.open_mpi.filter(|_| !members.is_empty()).map(|open_mpi| match map.r#type {
        UCC_EP_MAP_CB => ptr::with_exposed_provenance_mut(map.strided[1] as usize),
        _ => open_mpi.world,
    });
    let (context, rank, queues) = (context.clone(), rank as usize, Default::default());
    let to_leave = Cell::new(if map.r#type == UCC_EP_MAP_FULL { 0 } else { LEFT_AT_FIRST });
    let is_within_job = OnceLock::new();
    let made = Team { context, rank, members, spread, communicator, to_leave, is_within_job, id, queues };
    let made = Box::leak(Box::new(made));
    communicator.inspect(|&communicator| open_mpi::link(communicator, Some(made)));
    team.set(made);
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_create_test(team: Option<&Team>) -> Status {
    team.map_or(UCC_ERR_INVALID_PARAM, |_| UCC_OK)
}

/// Its collectives go on.
#[unsafe(no_mangle)]
extern "C" fn ucc_team_destroy(team: Option<Box<Team>>) -> Status {
    let Some(team) = team else { return UCC_ERR_INVALID_PARAM };
    team.communicator.inspect(|&communicator| open_mpi::link(communicator, None));
    team.context.with(|state| team.queues.iter().filter_map(Cell::get).for_each(|key| state.retire(key)));
    UCC_OK
}
