//! The ranks' addresses, and the endpoints to those that have been used.

use std::sync::Arc;

use laneway::{Address, Endpoint, EndpointId, Worker};

pub(crate) struct Peers {
    addresses: Vec<Arc<Address>>,
    endpoints: Vec<Option<EndpointId>>,
}

impl Peers {
    pub(super) fn new(addresses: Vec<Arc<Address>>) -> Peers {
        Peers { endpoints: vec![None; addresses.len()], addresses }
    }

    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    pub fn address(&self, rank: usize) -> &Arc<Address> {
        &self.addresses[rank]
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
        worker.connect(&self.addresses[rank]).inspect(|it| self.endpoints[rank] = Some(it.id()))
    }

    pub(super) fn in_use<'w>(&self, worker: &'w Worker) -> impl Iterator<Item = (usize, Endpoint<'w>)> {
        self.endpoints.iter().enumerate().filter_map(|(rank, id)| Some((rank, worker.endpoint((*id)?))))
    }
}
