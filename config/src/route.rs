//! A route that the operator forces.

use std::fmt;

use crate::assignment::canonical;

pub(crate) const OPERATIONS: [&str; 6] = ["frames", "bulk", "offer", "get", "put", "map"];
/// Each stands for its operation, and for those that copy as directly within a host.
pub(crate) const FAMILIES: [&str; 2] = ["pull", "push"];

/// What a route must use: a transport (`tcp`), an operation (`offer`) or both (`mm/frames`).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ForcedRoute {
    /// The plugin's name, in lower case.
    pub transport: Option<String>,
    /// One of `frames`, `bulk`, `offer`, `get`, `put`, `map`, `pull` and `push`.
    pub operation: Option<String>,
}

impl ForcedRoute {
    /// Whether a lane's operation is one that it asks for.
    pub fn admits(&self, operation: &str) -> bool {
        match self.operation.as_deref() {
            Some("pull") => matches!(operation, "get" | "offer" | "map"),
            Some("push") => matches!(operation, "put" | "offer" | "map"),
            wanted => wanted.is_none_or(|wanted| wanted == operation),
        }
    }

    /// Reads a route, which is `None` if it forces nothing.
    pub(crate) fn parse(text: &str) -> Result<Option<ForcedRoute>, &'static str> {
        let (text, is_operation) = (canonical(text), |name| OPERATIONS.contains(&name) || FAMILIES.contains(&name));
        let (transport, operation) = match text.split_once('/') {
            Some((transport, operation)) => (transport.trim(), operation.trim()),
            None if is_operation(text.as_str()) => ("auto", text.as_str()),
            None => (text.as_str(), "auto"),
        };
        let is_name =
            !transport.is_empty() && transport.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_name || !(operation == "auto" || is_operation(operation)) {
            return Err(
                "auto, a transport, an operation (frames, bulk, offer, get, put, map, pull or push), or both, as in mm/frames",
            );
        }
        let [transport, operation] = [transport, operation].map(|part| (part != "auto").then(|| part.to_owned()));
        Ok((transport.is_some() || operation.is_some()).then_some(ForcedRoute { transport, operation }))
    }
}

impl fmt::Display for ForcedRoute {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (&self.transport, &self.operation) {
            (Some(transport), Some(operation)) => write!(out, "{transport}/{operation}"),
            (Some(part), None) | (None, Some(part)) => out.write_str(part),
            (None, None) => out.write_str("auto"),
        }
    }
}
