//! A rank's worker, connected to every other rank's.

use std::time::Duration;

use laneway::{Address, Endpoint, EndpointId, Request, Source, Worker};
use laneway_testing::pair::{DEADLINE, pattern, worker};

use crate::cuda::{Buffer, Kind};
use crate::job::Rank;
use crate::log;
use crate::vendor::named;

/// A [`Party`] takes the vendor's plugins for those that these name.
pub const STAGED_MM: &str = "mm,cuda_copy";
pub const STAGED_TCP: &str = "tcp,cuda_copy";
/// GDRCopy, where it is installed, would carry the short messages.
pub const WITH_IPC: &str = "^gdr_copy";

pub struct Party<'r> {
    pub rank: &'r Rank,
    pub worker: Worker,
    peers: Vec<Option<EndpointId>>,
}

impl Party<'_> {
    pub fn join<'r>(rank: &'r Rank, transports: &str) -> Party<'r> {
        Party::join_with(rank, &[("transports", transports)])
    }

    pub fn join_with<'r>(rank: &'r Rank, settings: &[(&str, &str)]) -> Party<'r> {
        log::record();
        let values: Vec<_> = settings.iter().map(|(_, value)| named(value)).collect();
        let worker = worker(&Vec::from_iter(settings.iter().zip(&values).map(|(it, value)| (it.0, &value[..]))));
        let connect = |(index, address): (usize, &Vec<u8>)| {
            (index != rank.index).then(|| worker.connect(&Address::from_bytes(address).unwrap()).unwrap().id())
        };
        let peers = rank.meet(&worker.address().to_bytes()).iter().enumerate().map(connect).collect();
        Party { rank, worker, peers }
    }

    pub fn to(&self, index: usize) -> Endpoint<'_> {
        self.worker.endpoint(self.peers[index].unwrap())
    }

    /// The other of two ranks.
    pub fn peer(&self) -> Endpoint<'_> {
        self.to(1 - self.rank.index)
    }

    pub fn is_first(&self) -> bool {
        self.rank.index == 0
    }

    /// Waits for every rank, serving them meanwhile, and returns what each has brought.
    #[track_caller]
    pub fn meet(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        self.rank.gather(bytes, || _ = self.worker.wait(Some(Duration::from_micros(200))))
    }

    /// Sends messages at once from one rank to another, each in a fresh buffer of `kind`, and checks them.
    #[track_caller]
    pub fn pass(&self, (from, to): (usize, usize), kind: Kind, seed: u64, lengths: &[usize]) {
        let contents = || (seed..).zip(lengths).map(|(seed, &length)| pattern(seed, length));
        if self.rank.index == from {
            let buffers: Vec<_> = contents().map(|bytes| Buffer::holding(kind, &bytes)).collect();
            finish_all(buffers.iter().map(|buffer| self.to(to).send(seed, buffer.whole())));
        } else if self.rank.index == to {
            let buffers: Vec<_> = lengths.iter().map(|&length| Buffer::new(kind, length)).collect();
            finish_all(buffers.iter().map(|buffer| self.to(from).receive(seed, buffer.whole())));
            for (buffer, bytes) in buffers.iter().zip(contents()) {
                assert!(buffer.read() == bytes, "{} bytes of {kind:?} memory arrived wrong", bytes.len());
            }
        }
    }
}

impl Drop for Party<'_> {
    fn drop(&mut self) {
        let has_lost_a_peer = self.peers.iter().flatten().any(|&id| self.worker.endpoint(id).error().is_some());
        if !std::thread::panicking() && !has_lost_a_peer {
            self.meet(&[]);
        }
    }
}

/// Waits for a request to succeed, asleep if it takes long.
#[track_caller]
pub fn finish<B: Source>(request: Request<'_, B>) {
    if let Err(failed) = request.timeout(DEADLINE).wait() {
        panic!("{}", failed.error);
    }
}

/// Posts all the requests, and then waits for each.
#[track_caller]
pub fn finish_all<'w, B: Source>(requests: impl Iterator<Item = Request<'w, B>>) {
    requests.collect::<Vec<_>>().into_iter().for_each(finish);
}

/// The bytes that cuda_ipc or rocm_ipc has carried for an endpoint, in both directions.
pub fn by_ipc(endpoint: Endpoint<'_>) -> usize {
    let lanes = endpoint.counters().unwrap().lanes.into_iter().filter(|it| it.lane.contains("_ipc/"));
    lanes.map(|it| (it.sent_bytes + it.received_bytes) as usize).sum()
}
