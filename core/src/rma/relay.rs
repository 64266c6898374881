//! Atomics from peers that have no link to the adapter that does them all. The target posts each to itself through that adapter.

use std::borrow::Cow;
use std::sync::{Arc, PoisonError};

use super::target::answer_atomic;
use crate::endpoint::{Endpoints, Operation, WINDOW};
use crate::event::Interceptor;
use crate::key::{EndpointId, EndpointKey, RequestKey};
use crate::memory::{Action, Exposed, OneSided, Registered, Remote};
use crate::message::cost_of;
use crate::request::{Requests, State};
use crate::rndv::Transfers;
use crate::wire::AtomicRequest;
use crate::{Error, Map, Result};

/// The most that a peer which follows the protocol has under way is half of this.
const MOST_FOR_A_PEER: u64 = 2 * WINDOW / cost_of(0);

/// The peer, and its id for the atomic if that fetches.
type Asker = (EndpointKey, Option<u64>);

struct Relay {
    asker: Asker,
    /// The peer's flush that waits for it.
    delayed: Option<u64>,
    /// They outlast revoking, since an atomic that the adapter denied would end the link that all relays share.
    _registrations: Vec<Arc<Registered>>,
    _region: Arc<Exposed>,
}

#[derive(Default)]
pub(crate) struct Relays {
    /// The worker's endpoint to itself.
    own: EndpointId,
    under_way: Map<RequestKey, Relay>,
    counts: Map<EndpointKey, u64>,
}

impl Relays {
    /// `own` is the worker's endpoint to itself on the [channel for relays](crate::endpoint::RELAYS).
    pub fn start(
        &mut self,
        Transfers { endpoints, requests, .. }: &mut Transfers,
        asker: Asker,
        own: Result<EndpointId>,
        region: Arc<Exposed>,
        atomic: AtomicRequest,
    ) {
        let registrations = region.registrations.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let own = match own {
            Ok(_) if registrations.is_empty() => Err(crate::memory::revoked()),
            Ok(_) if self.counts.get(&asker.0) >= Some(&MOST_FOR_A_PEER) => {
                Err(Error::failed("too many atomics are under way at once"))
            }
            own => own,
        };
        let own = match own {
            Ok(own) => own,
            Err(error) => return answer_atomic(endpoints, asker, None, Err(error)),
        };
        // A new one takes the place of one that has failed.
        if own != self.own {
            self.close_own(endpoints, requests);
        }
        self.own = own;
        let remote = Cow::Owned(Arc::new(Remote { key: region.key.clone(), mapping: None, attachment: None }));
        let pieces = vec![(atomic.offset, atomic.width.into())].into();
        let access = OneSided { remote, pieces, action: Action::Atomic(atomic, true), local_region: 0 };
        let (request, delayed) =
            (requests.start_internal(Some(Interceptor::Relay)), endpoints.delay_peers_flush(asker.0));
        self.under_way.insert(request, Relay { asker, delayed, _registrations: registrations, _region: region });
        *self.counts.entry(asker.0).or_default() += 1;
        requests.set_state(request, State::Queued(own.key));
        endpoints.enqueue(own.key, request, Operation::Access(Box::new(access)));
    }

    fn close_own(&self, endpoints: &mut Endpoints, requests: &Requests) {
        if endpoints.has(self.own) {
            requests.disown(endpoints.close(self.own, None));
        }
    }

    pub fn on_finished(&mut self, transfers: &mut Transfers, request: RequestKey, result: Result<()>) {
        let Transfers { endpoints, requests, .. } = transfers;
        let old = requests.get(request).map_or(0, |it| it.word.get());
        requests.finish(request, Ok(()));
        let Some(Relay { asker, delayed, .. }) = self.under_way.remove(&request) else { return };
        self.counts.entry(asker.0).and_modify(|count| *count -= 1);
        if self.under_way.is_empty() {
            self.counts.clear();
        }
        // A lane that has lost its link stays disabled until its endpoint ends.
        if matches!(result, Err(Error::PeerLost(_) | Error::NoRoute(_))) {
            self.close_own(endpoints, requests);
        }
        let failed =
            |error| Error::failed(format_args!("the target could not pass the atomic to its adapter: {error}"));
        answer_atomic(endpoints, asker, delayed, result.map(|()| old).map_err(failed));
    }
}
