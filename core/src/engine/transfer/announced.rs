//! What the receiver knows of a peer's send, from its announcement until it is finished.

use std::collections::hash_map::Entry;

use crate::Error;
use crate::engine::{EndpointKey, Engine, FetchKey, UnexpectedKey};
use crate::planner::Buffer;
use crate::wire::{Announcement, Bytes, Kind, Violation};

pub(in crate::engine) struct Announced {
    pub(super) length: usize,
    pub(super) buffer: Buffer,
    /// The name of a link, and the ticket of an early offer there.
    pub(super) offer: Option<(u32, Bytes)>,
    /// Why the sender has given it up.
    pub(super) withdrawn: Option<Box<Error>>,
    /// Its stream was closed, so what is under way is the last that will be taken of it.
    pub is_discarded: bool,
    /// Where it is, if it is in either place.
    pub(super) fetch: FetchKey,
    pub unexpected: UnexpectedKey,
    kind: Kind,
}

impl Engine {
    #[inline]
    pub(in crate::engine) fn on_announcement(
        &mut self,
        key: EndpointKey,
        kind: Kind,
        &Announcement { send, length, buffer, offer }: &Announcement,
    ) -> Result<(), Violation> {
        let connection = &mut self.connections[key];
        let Entry::Vacant(entry) = connection.announced.entry(send) else {
            return Err(Violation("a send was announced twice"));
        };
        let (offer, (fetch, unexpected)) = (offer.map(|(link, it)| (link, Bytes::from_slice(it))), Default::default());
        entry.insert(Announced {
            length,
            buffer,
            offer,
            withdrawn: None,
            is_discarded: false,
            fetch,
            unexpected,
            kind,
        });
        connection.received.announced_bytes = connection.received.announced_bytes.wrapping_add(length as u64);
        Ok(())
    }

    pub(in crate::engine) fn on_withdraw(&mut self, key: EndpointKey, send: u64, error: Error) {
        let Some(announced) = self.connections[key].announced.get_mut(&send) else { return };
        let (fetch, unexpected, kind) = (announced.fetch, announced.unexpected, announced.kind);
        announced.withdrawn = Some(Box::new(error.clone()));
        match self.queues(kind).1.remove(unexpected) {
            Some(arrival) => self.decline(arrival, Some(&error)),
            None => self.abort_fetch(fetch, error),
        }
    }
}
