//! The end of a worker.

use super::Engine;
use crate::Error;

impl Engine {
    /// Whether any operation that this side began, or has matched, is still under way.
    pub fn has_work(&self) -> bool {
        self.connections.values().any(|connection| !connection.is_idle())
            || self.links.values().any(|link| link.has_output())
            || self.jobs.hold_memory()
    }

    /// Gives up every request, and closes every link so that what was reported as sent still arrives.
    pub fn leave(&mut self) {
        self.close_listeners();
        self.settle();
        for connection in self.connections.keys().collect::<Vec<_>>() {
            self.say_goodbye(connection);
        }
        for request in self.requests.select(|_| true) {
            self.cancel(request, Error::Closed);
        }
        for link in self.links.keys().collect::<Vec<_>>() {
            self.close_link_now(link);
        }
        // Whoever still has the address is turned away.
        self.contact.worker = 0;
    }

    /// Ends the links that are still delivering.
    pub fn abort_links(&mut self) {
        for link in self.links.keys().collect::<Vec<_>>() {
            self.break_link(link, "the worker was closed");
        }
    }

    /// Whether every link has ended, and every buffer is back.
    pub fn is_quiet(&self) -> bool {
        self.links.is_empty() && self.transfers.is_empty() && !self.jobs.hold_memory()
    }

    pub fn is_leaving(&self) -> bool {
        self.contact.worker == 0
    }
}
