//! A plugin's refusal of a piece. Its scope, which is a buffer, a pair of classes or a lane, says what is disabled.

use laneway_plugin_api::{self as plugin, Code};

use super::Transfers;
use super::fetch_piece::Step;
use super::hops::Hops;
use crate::error::printable;
use crate::key::{EndpointKey, FetchPieceKey, LinkKey, SendPieceKey};
use crate::planner::End;
use crate::wire::{Control, Scope};

pub(super) struct Refusal {
    /// It is the staging copy's, and not the lane's.
    pub staging: bool,
    pub scope: Scope,
    pub reason: String,
    /// The plugin has ended the link itself.
    pub link_is_down: bool,
    /// One side took the piece back, which says nothing against the hop.
    pub is_recall: bool,
}

impl Refusal {
    pub fn of_buffer(staging: bool, reason: impl ToString) -> Refusal {
        Refusal { staging, scope: Scope::Buffer, reason: reason.to_string(), link_is_down: false, is_recall: false }
    }

    /// Staging memory that cannot be shared now will hardly be later, and each try costs a copy.
    pub fn of_sharing(cause: crate::Error) -> Refusal {
        Refusal { scope: Scope::Classes, ..Refusal::of_buffer(false, cause) }
    }

    pub fn of_revoked_loan() -> Refusal {
        Refusal { is_recall: true, ..Refusal::of_buffer(false, "the sender took a piece back") }
    }

    pub fn by_lane(cause: plugin::Error) -> Refusal {
        let scope = match cause.code() {
            Code::LinkDown | Code::Failed => Scope::Lane,
            Code::RefusedClasses | Code::Unsupported => Scope::Classes,
            _ => Scope::Buffer,
        };
        Refusal {
            scope,
            link_is_down: cause.code() == Code::LinkDown,
            is_recall: cause.code() == Code::Recalled,
            ..Refusal::of_buffer(false, cause)
        }
    }

    /// A copy or a registration involves no link, so it cannot rule one out.
    pub fn by_memory(staging: bool, cause: plugin::Error) -> Refusal {
        let scope = if matches!(cause.code(), Code::RefusedClasses | Code::Unsupported) {
            Scope::Classes
        } else {
            Scope::Buffer
        };
        Refusal { scope, ..Refusal::of_buffer(staging, cause) }
    }
}

impl Transfers {
    /// A refusal of one buffer is the receiver's to remember.
    pub(super) fn on_refusal_at_sender(
        &mut self,
        endpoint: EndpointKey,
        link: LinkKey,
        hops: &Hops,
        refusal: &Refusal,
    ) {
        match (refusal.scope, hops.refuser(End::Sender, refusal.staging)) {
            (Scope::Classes, Some(hop)) => self.endpoints.disable_hop(endpoint, End::Sender, hop, &refusal.reason),
            (Scope::Lane, _) if !refusal.link_is_down => self.endpoints.transport.abort(link, &refusal.reason),
            _ => {}
        }
    }

    /// Ends a piece that the sender cannot serve, and tells the receiver.
    pub(super) fn refuse_piece(&mut self, key: SendPieceKey, refusal: Refusal) {
        let piece = &self.send_pieces[key];
        let (endpoint, link, hops, piece) = (piece.endpoint, piece.link, piece.hops, piece.id);
        self.on_refusal_at_sender(endpoint, link, &hops, &refusal);
        let Refusal { staging, scope, reason, .. } = refusal;
        self.endpoints.send_control(endpoint, &Control::Refuse { piece, staging, scope, reason });
        self.end_send_piece(key);
    }

    pub fn on_refuse(&mut self, endpoint: EndpointKey, key: FetchPieceKey, staging: bool, scope: Scope, reason: &str) {
        if let Some(fetch) = self.wanted_piece(endpoint, key).map(|piece| piece.fetch) {
            let reason = format!("at the sender: {}", printable(reason));
            self.on_refusal_at_receiver(key, End::Sender, Refusal { scope, ..Refusal::of_buffer(staging, reason) });
            self.schedule(fetch);
        }
    }

    /// Disables the hop that refused, at the end `by`, so that the piece goes another way once it is scheduled.
    pub(super) fn on_refusal_at_receiver(&mut self, key: FetchPieceKey, by: End, refusal: Refusal) {
        let piece = &mut self.fetch_pieces[key];
        if refusal.scope == Scope::Lane && self.endpoints.transport.get(piece.link).is_some() {
            piece.step = Step::LaneFailed;
            if let Some(link) = Some(piece.link).filter(|_| !refusal.link_is_down) {
                self.endpoints.transport.abort(link, &refusal.reason);
            }
            return;
        }
        if let Some(hop) = piece.hops.refuser(by, refusal.staging) {
            let fetch = &mut self.fetches[piece.fetch];
            let (endpoint, schedule) = (fetch.endpoint, fetch.schedule());
            schedule.disable(hop, &refusal.reason);
            if refusal.scope == Scope::Classes {
                self.endpoints.disable_hop(endpoint, End::Receiver, hop, &refusal.reason);
            } else if schedule.error.is_none() && !refusal.is_recall {
                self.endpoints.warn_of_refusal(endpoint, hop, &refusal.reason);
            }
        }
        self.end_fetch_piece(key, false);
    }
}
