//! The ranks, and the endpoints to those that have been used.

use laneway::{Endpoint, EndpointId, Worker};

use crate::Member;

pub(crate) struct Peers {
    pub members: Vec<Member>,
    endpoints: Vec<Option<EndpointId>>,
}

impl Peers {
    pub(super) fn new(members: Vec<Member>) -> Peers {
        Peers { endpoints: vec![None; members.len()], members }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    #[inline(always)]
    pub fn endpoint<'w>(&mut self, worker: &'w Worker, rank: usize) -> laneway::Result<Endpoint<'w>> {
        match self.endpoints[rank] {
            Some(id) => Ok(worker.endpoint(id)),
            None => self.connect(worker, rank),
        }
    }

    #[cold]
    fn connect<'w>(&mut self, worker: &'w Worker, rank: usize) -> laneway::Result<Endpoint<'w>> {
        worker.connect(self.members[rank].address()).inspect(|it| self.endpoints[rank] = Some(it.id()))
    }

    pub(super) fn in_use<'w>(&self, worker: &'w Worker) -> impl Iterator<Item = (usize, Endpoint<'w>)> {
        self.endpoints.iter().enumerate().filter_map(|(rank, id)| Some((rank, worker.endpoint((*id)?))))
    }
}
