//! Routing the events that modules raise for each other.

use super::Core;
use crate::event::{Event, Interceptor};
use crate::key::EndpointKey;
use crate::message::Incoming;
use crate::request::State;
use crate::{Error, rma};

impl Core {
    #[inline(never)]
    pub(super) fn dispatch_events(&mut self) {
        self.endpoints().grant_if_low();
        while let Some(event) = self.events.pop() {
            self.on_event(event);
        }
    }

    #[inline(never)]
    fn on_event(&mut self, event: Event) {
        let Core { transfers, tags, streams, target, requests, .. } = self;
        let endpoints = &mut transfers.endpoints;
        match event {
            Event::Finished(Interceptor::Stream(key), request, result) => {
                streams.on_moved(transfers, key, request, result)
            }
            Event::Finished(Interceptor::Batch(batch), _, result) => self.batches.on_sent(transfers, batch, result),
            Event::Finished(Interceptor::Staged, step, result) => {
                requests.finish(step, Ok(()));
                self.batches.on_staged(transfers, &mut self.devices, result);
            }
            Event::Finished(Interceptor::Target, request, result) => {
                target.on_finished(transfers, tags, request, result)
            }
            Event::Finished(Interceptor::Relay, request, result) => self.relays.on_finished(transfers, request, result),
            Event::Finished(Interceptor::Flush(key, flush), request, result) => {
                requests.finish(request, Ok(()));
                endpoints.on_member_flushed(flush, key, result);
            }
            Event::AccessEnded(key, flush) => endpoints.on_access_ended(key, flush),
            Event::Unobserved { endpoint, flush, is_access, error } => {
                endpoints.record_error(endpoint, flush, is_access, error)
            }
            Event::Cancel(request, why) => self.cancel(request, why),
            Event::WorkEnded(request, result) => match (requests.state(request), result) {
                (State::Parked, result) => transfers.unpark(request, result),
                (_, Err(error)) => self.cancel(request, error),
                (State::Queued(key), _) => self.run_queue(key, false),
                (State::Reading(key), _) => streams.advance(transfers, key),
                _ => {}
            },
            Event::Landed(arrival, None) => self.on_any_message(Incoming::held(arrival)),
            Event::Landed(arrival, Some(request)) => {
                transfers.acknowledge(&arrival.envelope);
                transfers.store.give(arrival);
                requests.finish(request, Ok(()));
            }
            Event::PieceLanded(piece) => transfers.piece_has_crossed(piece),
            Event::PieceSent(piece) => transfers.end_send_piece(piece),
            Event::AccessRefused(key, request, access) => rma::on_refused(transfers, key, request, &access),
            Event::Withdrawn(key, send, set, error) => tags.on_withdrawn(transfers, set, (key, send), &error),
            Event::Queued(key) => {
                self.batches.send_held(transfers);
                self.run_queue(key, true);
            }
            Event::Resumed(key) => self.run_queue(key, false),
            Event::LanesChanged(key) => transfers.reschedule_fetches(key),
            Event::SendsGivenUp(key, error) => transfers.withdraw_sends(key, &error),
            Event::Released(key) => self.end_input(key, &Error::Closed, true),
            Event::PeerClosed(key) if endpoints.get(key).is_some_and(|endpoint| !endpoint.has_failed()) => {
                if endpoints[key].is_private {
                    transfers.withdraw_sends(key, &Error::PeerClosed);
                }
                self.end_input(key, &Error::PeerClosed, false);
                self.endpoints().answer_close(key);
            }
            Event::Reconnect(key) => {
                transfers.fail(key, &Error::PeerClosed);
                self.wireup().restart(key);
            }
            Event::Failed { endpoint: key, error, was_idle } if endpoints.get(key).is_some() => {
                let is_abandoned = endpoints[key].is_abandoned();
                transfers.fail(key, &error);
                self.end_input(key, &error, is_abandoned);
                self.wireup().on_failed(key);
                self.endpoints().finish_failing(key, error, was_idle);
            }
            Event::Removed(key) => {
                self.discard_stream(key);
                self.wireup().forget(key);
                self.endpoints().free(key);
            }
            Event::StreamEnded(key) if endpoints.get(key).is_some_and(|it| it.has_failed() && !it.is_wanted()) => {
                endpoints.remove(key)
            }
            Event::PeerClosed(_) | Event::Failed { .. } | Event::StreamEnded(_) => {}
        }
    }

    /// Ends the receives and reads that wait for an endpoint's peer.
    fn end_input(&mut self, key: EndpointKey, error: &Error, discards_stream: bool) {
        let Some(id) = self.endpoints().get(key).map(|endpoint| endpoint.id) else { return };
        self.tags.fail_receives(&self.transfers, id, error);
        if discards_stream { self.discard_stream(key) } else { self.streams.advance(&mut self.transfers, key) }
    }

    fn discard_stream(&mut self, key: EndpointKey) {
        for read in self.streams.discard(&mut self.transfers, key) {
            self.cancel(read, Error::Closed);
        }
    }
}
