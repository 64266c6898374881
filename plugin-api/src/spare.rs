//! A descriptor in reserve, with which a process that has none left can still accept a connection to refuse it.

use std::os::unix::net::UnixDatagram;
use std::sync::Mutex;

/// It serves Laneway's own plugins, and is not promised.
///
/// No call waits for its lock, which another thread may have held as the process forked.
#[derive(Default)]
pub struct SpareDescriptor(Mutex<Option<UnixDatagram>>);

impl SpareDescriptor {
    /// Takes a descriptor, unless it has one or there is none.
    pub fn restock(&self) {
        if let Ok(mut spare) = self.0.try_lock() {
            *spare = spare.take().or_else(|| UnixDatagram::unbound().ok());
        }
    }

    /// Frees the descriptor for `work`, which must close what it opens. Another thread may be quicker to take it.
    pub fn lend<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let mut spare = self.0.try_lock().ok()?;
        drop(spare.take()?);
        let outcome = work();
        *spare = UnixDatagram::unbound().ok();
        Some(outcome)
    }
}
