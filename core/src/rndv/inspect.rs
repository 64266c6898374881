//! The rendezvous transfers under way, for an operator.

use super::Transfers;
use crate::inspect::{Census, Entry, Via};

impl Transfers {
    pub fn list_waits(&self, census: &mut Census) {
        for (_, send) in self.sends.iter() {
            let Some(request) = self.requests.get(send.request) else { continue };
            let stage = match send.outcome {
                Some(_) => "it has ended, and the peer or a device has not let go of its buffer",
                None if send.is_unmatched => "no receive has taken it",
                None => "the receiver fetches it, as both sides poll",
            };
            let piece = send.pieces.first().and_then(|&piece| self.send_pieces.get(piece)).map(|piece| piece.link);
            let link = send.early.map(|(link, _)| link).or(piece).unwrap_or(self.endpoints.control(send.endpoint));
            census
                .add_request(Entry::send(&request, send.what, send.endpoint, stage).via(Via::Link("rendezvous", link)));
        }
        for (_, fetch) in self.fetches.iter() {
            let Some(request) = self.requests.get(fetch.request) else { continue };
            let schedule = fetch.schedule.as_deref();
            let stage = match schedule {
                Some(it) if it.error.is_some() => "it has ended, and the peer or a device has not let go of its buffer",
                Some(it) if it.pieces.is_empty() => "it has matched, and waits for a link or for staging memory",
                _ => "it has matched, and its payload is on its way, for which the sender may have to poll",
            };
            let piece = schedule.and_then(|it| self.fetch_pieces.get(*it.pieces.first()?)).map(|piece| piece.link);
            let via = match schedule.and_then(|it| it.route.clone()) {
                Some((table, length)) => Via::Table(fetch.query(), table, length),
                None => Via::Link("rendezvous", fetch.early.map(|(link, _)| link).or(piece).unwrap_or_default()),
            };
            census.add_request(Entry {
                bytes: fetch.length,
                via,
                ..Entry::receive(&request, fetch.kind, fetch.endpoint, stage)
            });
        }
        for (request, message) in self.parked.iter().filter_map(|(it, to)| Some((self.requests.get(*it)?, to.envelope)))
        {
            let stage = "it has matched, and waits for the program's work on a device";
            census.add_request(Entry::receive(&request, message.kind, message.source.key, stage));
        }
    }
}
