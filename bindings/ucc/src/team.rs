//! Teams. Making one sends nothing, and it has no group until its first collective.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ptr;
use std::sync::Arc;

use laneway_collectives::{Group, Member};

use crate::abi::*;
use crate::context::{Context, Handle, State};
use crate::open_mpi;
use crate::queue::Queue;
use crate::roster::hash;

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
    id: u64,
    /// For blocking calls and for the others. Open MPI makes calls of its own without blocking, as a communicator is
    /// duplicated, and ranks may differ in how those fall between the program's. Both change only with the state lent.
    queues: [Cell<Option<usize>>; 2],
}

impl Team {
    pub fn queue<'s>(&self, state: &'s mut State, is_blocking: bool) -> Option<&'s mut Queue> {
        let known = &self.queues[usize::from(is_blocking)];
        if known.get().is_none() {
            let members = self.members.iter().map(|&rank| self.context.roster.members[rank].as_ref());
            let (members, id) = (members.collect::<Option<Vec<_>>>()?, hash((self.id, is_blocking)));
            known.set(state.add_queue(|worker| Group::among(worker, id, self.rank, &members).ok()));
        }
        Some(state.wake(known.get()?))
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
            UCC_EP_MAP_STRIDED => first.wrapping_add(rank.wrapping_mul(second)),
            UCC_EP_MAP_CB => callback()?(rank, argument),
            _ => return None,
        };
        all.get(member as usize)?.as_ref().map(|_| member as usize)
    };
    let members: Vec<_> =
        (0..Some(map.ep_num).filter(|&size| size <= all.len() as u64)?).map(member).collect::<Option<_>>()?;
    let open_mpi = context.open_mpi.as_ref().filter(|_| map.r#type == UCC_EP_MAP_CB);
    // SAFETY: the argument of Open MPI's callback is the communicator.
    let is_within_job = open_mpi.is_none_or(|it| unsafe { it.is_within_job(argument, members.len()) });
    (is_within_job && members.get(own) == Some(&context.roster.rank)).then_some(members)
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
    let made = Box::leak(Box::new(Team { context, rank, members, spread, communicator, id, queues }));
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
