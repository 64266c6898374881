//! What libucp needs to keep UCX's contract, and Laneway's own interfaces do not promise. All of it is hidden.

use std::net::SocketAddr;
use std::time::Duration;

use super::buffer::sealed::Buffer;
use super::{Endpoint, Outcome, Region, RemoteRegion, Request, Worker};
use crate::request::{State, Watcher};
use crate::{Address, EndpointId, Error, Result, clock};

#[doc(hidden)]
impl Worker {
    /// Whether a callback, a handler or a token waits for its turn.
    #[inline]
    pub fn has_upcalls(&self) -> bool {
        self.requests.upcalls() > 0
    }

    /// Like [`Worker::connect`], with a connection for each channel. It is paired with the peer's of the same channel.
    pub fn connect_channel(&self, address: &Address, channel: u32) -> Result<Endpoint<'_>> {
        let id = self.core().wireup().connect(&address.0, channel)?;
        Ok(self.endpoint(id))
    }

    /// Like [`Worker::dial`], from a local address if one is given. Also returns the one in use, if the transport tells.
    pub fn dial_from(
        &self,
        address: SocketAddr,
        from: Option<SocketAddr>,
        private_data: &[u8],
    ) -> Result<(Endpoint<'_>, Option<SocketAddr>)> {
        let id = self.core().wireup().dial(vec![address], from, private_data)?;
        Ok((self.endpoint(id), self.core().wireup().dialling_address(id)))
    }

    /// Has `unexpected_limit` hold no sender up. The worker warns once it holds more.
    pub fn soften_unexpected_limit(&self) {
        self.core().endpoints().soften_cap();
    }

    /// Has a long write to a stream end without waiting for a read, if it fits under `unexpected_limit`.
    pub fn prefetch_streams(&self) {
        self.core().streams.prefetches_writes = true;
    }

    /// Has a short send to a worker on this host end without waiting for that worker to poll for the first time. It may
    /// then succeed though the peer goes on to refuse the connection.
    pub fn send_early(&self) {
        self.core().wireup().allow_early();
    }

    /// Has a flush wait for earlier messages only until they have left, so that it needs the peer only for accesses.
    pub fn flush_messages_locally(&self) {
        self.core().endpoints().flush_messages_locally();
    }

    /// Starts the link by which atomics reach a region, if an adapter does them, so that none waits for it.
    pub fn prepare_for_atomics(&self, peer: EndpointId, region: &RemoteRegion) {
        let mut core = self.core();
        if let Some(adapters) = region.0.key.atomic_adapters(8).filter(|_| core.endpoints().has(peer)) {
            core.endpoints().prepare_for_atomics(peer.key, adapters.clone());
        }
    }

    /// Has `laneway why` list a wait that is no request, in place of the last with this id.
    pub fn show_wait(&self, id: u64, wait: Option<crate::inspect::Item>) {
        self.core().inspector.show(id, wait);
    }

    /// Whether a callback or a handler is running.
    pub fn is_in_upcall(&self) -> bool {
        self.is_in_upcall.get()
    }
}

#[doc(hidden)]
impl<'w> Endpoint<'w> {
    /// Like [`Endpoint::close`], but waits only this long for sends that the peer has not matched.
    pub fn close_within(self, patience: Duration) -> Request<'w, ()> {
        self.worker.start((), false, |core, _| core.after_burst().close(self.id, Some(clock::after(patience))))
    }

    /// Like [`Endpoint::abort`], but the peer's own endpoint goes on, unless the two met through a listener.
    pub fn abandon(self) {
        let watchers = {
            let core = &mut *self.worker.core();
            let is_open = core.after_burst().find(self.id).is_ok();
            if is_open { core.batches.give_up(&core.transfers, self.id.key) } else { Vec::new() }
        };
        // No later callback may run while the memory of a freed request is still in use.
        for watcher in watchers {
            self.worker.call_back(watcher, Watcher::Callback, |_, _| ());
            self.worker.requests.reserve_upcall(watcher.key());
        }
        self.worker.core().endpoints().abandon(self.id);
    }

    /// Whether the next bytes of the stream are still with their writer. They are then on their way.
    pub fn prefetch(self) -> bool {
        let core = &mut *self.worker.core();
        core.streams.prefetch_first(&mut core.transfers, self.id);
        core.finish_call();
        core.streams.is_prefetching_first(self.id)
    }
}

#[doc(hidden)]
impl<B: Buffer> Request<'_, B> {
    /// Like [`Request::wait`], running no callback or handler meanwhile.
    pub fn wait_quietly(self) -> Outcome<B> {
        self.worker.progress_quietly_until(clock::NEVER, || self.is_done());
        self.wait()
    }

    /// Whether it still waits for its turn on its endpoint, so that cancelling it leaves no trace.
    pub fn is_queued(&self) -> bool {
        match self.worker.requests.state(self.id().0) {
            State::Batched(batch, _) => {
                let core = &*self.worker.core();
                core.batches.is_waiting(&core.transfers, batch)
            }
            state => matches!(state, State::Queued(_)),
        }
    }
}

#[doc(hidden)]
impl Region {
    /// Revokes it, and waits for the copies that peers on this host have begun, for at most `close_timeout`.
    pub fn revoke_and_wait(&self) -> Result<()> {
        self.revoke();
        let deadline = clock::after(self.context.settings().close_timeout());
        while !self.exposed.end_grant() {
            if clock::now() >= deadline {
                log!(warn, "a region was closed while a peer was copying it; `close_timeout` sets the wait");
                return Err(Error::TimedOut);
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }
}
