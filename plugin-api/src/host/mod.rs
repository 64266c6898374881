//! The host's side of the ABI: load a [`Plugin`], discover its [`Domain`]s, and call their [`Port`]s.
//! It serves Laneway's own crates, and is not promised.
//!
//! The `unsafe` code here rests on the promise made when a plugin is loaded, that it keeps the ABI. The methods have
//! the contracts of the traits' methods of the same names.

mod domain;
mod plugin;
mod port;

pub use domain::Domain;
pub use plugin::{Logger, Plugin};
pub use port::{Poller, Port, Sender};

use crate::abi::{self, Event, Status, Table};
use crate::{Code, Error, Posted, Result};

/// Calls a function of a table, which answers "unsupported" if it is null.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),*)) => {
        match $table.$function {
            Some(function) => function($($argument),*),
            None => $crate::host::MISSING,
        }
    };
}
use call;

/// Stands for a null function, which leaves no error text.
const MISSING: Status = Status::MIN;

impl Table {
    #[inline]
    fn posted(&self, status: Status) -> Result<Posted> {
        match status {
            abi::DONE => Ok(Posted::Done),
            abi::PENDING => Ok(Posted::Pending),
            abi::BUSY => Ok(Posted::Busy),
            _ => Err(self.error(status)),
        }
    }

    fn done(&self, status: Status) -> Result<()> {
        self.posted(status).map(drop)
    }

    #[cold]
    fn error(&self, status: Status) -> Error {
        if status == MISSING {
            return Error::unsupported();
        }
        // SAFETY: the plugin keeps the ABI, so the text lasts until this thread's next call.
        let text = self.last_error.map(|last_error| unsafe { last_error().to_text() });
        described(status, text.unwrap_or_default())
    }
}

fn described(status: Status, text: String) -> Error {
    let code = Code::from_status(status);
    code.because(if text.is_empty() { format!("the plugin answered {code:?} ({status})") } else { text })
}

impl Event {
    /// The error that a completion or a link's end carries.
    ///
    /// # Safety
    /// The event's port must not have been polled since.
    #[cold]
    #[doc(hidden)]
    pub unsafe fn error(&self) -> Error {
        // SAFETY: an event's data lasts until the next poll.
        described(self.status(), unsafe { self.data.to_text() })
    }
}
