//! Calls that a test makes fail.

use laneway_plugin_api::{Code, Error};

/// A kind of call, for counting and for faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    /// `connect` and `dial`.
    Connect,
    /// `send`, or `reserve` and `commit`.
    Frame,
    /// `send_bulk`.
    Bulk,
    /// `place`.
    Place,
    /// `offer`.
    Offer,
    /// `fetch`. Its offer ends with the same fault.
    Fetch,
    /// `put`.
    Put,
    /// `get`.
    Get,
    /// `atomic`.
    Atomic,
    /// `flush`.
    Flush,
    /// `access`.
    Direct,
    /// `grant`.
    Grant,
    /// `attach`.
    Attach,
    /// `register`, of either plugin.
    Register,
    /// `allocate`, of either plugin.
    Allocate,
    /// The engine's `copy`.
    Copy,
}

/// Calls to refuse. A refused call moves no byte, except for a direct access.
#[derive(Clone, Debug)]
pub struct Fault {
    call: Call,
    code: Code,
    device: Option<String>,
    spared: u64,
    repeats: bool,
    by_completion: bool,
}

impl Fault {
    /// Refuses the next call of a kind, at once, on whichever device.
    pub fn next(call: Call, code: Code) -> Fault {
        Fault { call, code, device: None, spared: 0, repeats: false, by_completion: false }
    }

    /// Refuses every call of a kind.
    pub fn all(call: Call, code: Code) -> Fault {
        Fault { repeats: true, ..Fault::next(call, code) }
    }

    /// Only on this device.
    pub fn on(self, device: &str) -> Fault {
        Fault { device: Some(device.into()), ..self }
    }

    /// Only once this many such calls have gone through.
    pub fn after(self, calls: u64) -> Fault {
        Fault { spared: calls, ..self }
    }

    /// Takes the call and fails its completion, or for a connect its link. A call that has neither fails at once.
    pub fn by_completion(self) -> Fault {
        let completes =
            !matches!(self.call, Call::Frame | Call::Grant | Call::Attach | Call::Register | Call::Allocate);
        Fault { by_completion: completes, ..self }
    }

    fn covers(&self, call: Call, device: &str) -> bool {
        self.call == call && self.device.as_deref().is_none_or(|name| name == device)
    }
}

/// The error with which an operation that was taken is going to end, if any.
pub(crate) type Doom = Option<Error>;

#[derive(Default)]
pub(crate) struct Faults(pub(crate) Vec<Fault>);

impl Faults {
    pub(crate) fn waits_for(&self, call: Call, device: &str) -> bool {
        self.0.iter().any(|fault| fault.covers(call, device))
    }

    /// Decides one call's fate.
    pub(crate) fn strike(&mut self, call: Call, device: &str) -> Result<Doom, Error> {
        let Some(at) = self.0.iter().position(|fault| fault.covers(call, device) && fault.spared == 0) else {
            self.0.iter_mut().filter(|fault| fault.covers(call, device)).for_each(|fault| fault.spared -= 1);
            return Ok(None);
        };
        let fault = if self.0[at].repeats { self.0[at].clone() } else { self.0.remove(at) };
        let error = fault.code.because(format!("the test refused {call:?} on {device}"));
        if fault.by_completion { Ok(Some(error)) } else { Err(error) }
    }
}
