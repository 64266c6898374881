//! Atomics from peers that cannot reach the adapter that does them all. The target posts each to itself through that adapter.

use std::borrow::Cow;
use std::sync::Arc;

use super::target::answer_atomic;
use crate::endpoint::{Operation, WINDOW};
use crate::event::Interceptor;
use crate::key::{EndpointId, EndpointKey, RequestKey};
use crate::memory::{Action, Exposed, OneSided, Remote};
use crate::message::cost_of;
use crate::request::State;
use crate::rndv::Transfers;
use crate::wire::AtomicRequest;
use crate::{Error, Map, Result};

/// The most that a peer which follows the protocol has under way is half of this.
const MOST_FOR_A_PEER: u64 = 2 * WINDOW / cost_of(0);

/// The peer, and its id for the atomic.
type Asker = (EndpointKey, Option<u64>);

#[derive(Default)]
pub(crate) struct Relays {
    /// Each with the worker's endpoint to itself.
    under_way: Map<RequestKey, (Asker, EndpointId)>,
    counts: Map<EndpointKey, u64>,
}

impl Relays {
    /// Keeps the worker's endpoint to itself apart from any that its user has.
    pub const CHANNEL: u32 = u32::MAX;

    pub fn start(
        &mut self,
        Transfers { endpoints, requests, .. }: &mut Transfers,
        asker: Asker,
        own: Result<EndpointId>,
        region: &Exposed,
        atomic: AtomicRequest,
    ) {
        let own = match own {
            Ok(_) if self.counts.get(&asker.0) >= Some(&MOST_FOR_A_PEER) => {
                return answer_atomic(endpoints, asker, Err(Error::failed("too many atomics are under way at once")));
            }
            Ok(own) => own,
            Err(error) => return answer_atomic(endpoints, asker, Err(error)),
        };
        let request = requests.start_internal(Some(Interceptor::Relay));
        self.under_way.insert(request, (asker, own));
        *self.counts.entry(asker.0).or_default() += 1;
        let remote = Cow::Owned(Arc::new(Remote { key: region.key.clone(), mapping: None, attachment: None }));
        let pieces = vec![(atomic.offset, atomic.width.into())].into();
        let access = OneSided { remote, pieces, action: Action::Atomic(atomic, true), local_region: 0 };
        requests.set_state(request, State::Queued(own.key));
        endpoints.enqueue(own.key, request, Operation::Access(Box::new(access)));
    }

    pub fn on_finished(&mut self, transfers: &mut Transfers, request: RequestKey, result: Result<()>) {
        let Transfers { endpoints, requests, .. } = transfers;
        let old = requests.get(request).map_or(0, |it| it.word.get());
        requests.finish(request, Ok(()));
        let Some((asker, own)) = self.under_way.remove(&request) else { return };
        self.counts.entry(asker.0).and_modify(|count| *count -= 1);
        if self.under_way.is_empty() {
            self.counts.clear();
        }
        // An endpoint does not get over a lost link, so the next atomic makes a new one.
        if matches!(result, Err(Error::PeerLost(_) | Error::NoRoute(_) | Error::Unreachable(_))) {
            requests.disown(endpoints.close(own, None));
        }
        let failed =
            |error| Error::failed(format_args!("the target could not pass the atomic to its adapter: {error}"));
        answer_atomic(endpoints, asker, result.map(|()| old).map_err(failed));
    }
}
