//! The settings of groups and their collectives.

use std::time::Duration;

use crate::{Settings, forms};

#[derive(Clone, Debug)]
pub(crate) struct Groups {
    pub address: Option<String>,
    pub timeout: Duration,
    pub algorithm: Option<&'static str>,
    pub radix: Option<usize>,
    pub piece: Option<u64>,
}

impl Default for Groups {
    fn default() -> Groups {
        Groups { address: None, timeout: Duration::from_secs(120), algorithm: None, radix: None, piece: None }
    }
}

#[doc(hidden)]
impl Settings {
    /// The `host:port` at which a launcher's ranks meet, or `None` to work it out from the launcher's variables.
    pub fn join_address(&self) -> Option<&str> {
        self.groups.address.as_deref()
    }

    /// How long a rank waits for the others to join.
    pub fn join_timeout(&self) -> Duration {
        self.groups.timeout
    }

    /// The algorithm of collectives: `knomial`, `scatter`, `ring` or `shared`, or `None` for the cheapest.
    pub fn collective_algorithm(&self) -> Option<&str> {
        self.groups.algorithm
    }

    /// How many ranks meet in each round of a collective: 2 to 16, or `None` for the cheapest.
    pub fn collective_radix(&self) -> Option<usize> {
        self.groups.radix
    }

    /// The bytes in each piece of a pipelined collective: at least 1, or `None` to choose by the lanes' costs.
    pub fn collective_piece(&self) -> Option<u64> {
        self.groups.piece
    }
}

fn unless_auto<T>(text: &str, value: Option<T>, expected: &'static str) -> Result<Option<T>, &'static str> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { value.map(Some).ok_or(expected) }
}

pub(crate) fn address(text: &str) -> Result<Option<String>, &'static str> {
    let parts =
        text.rsplit_once(':').filter(|(host, port)| !host.is_empty() && port.parse().is_ok_and(|it: u16| it > 0));
    unless_auto(text, parts.map(|_| text.into()), "auto, or a host and a port such as node1:7477")
}

pub(crate) fn algorithm(text: &str) -> Result<Option<&'static str>, &'static str> {
    let name = ["knomial", "scatter", "ring", "shared"].into_iter().find(|name| text.eq_ignore_ascii_case(name));
    unless_auto(text, name, "auto, knomial, scatter, ring or shared")
}

pub(crate) fn radix(text: &str) -> Result<Option<usize>, &'static str> {
    let radix = forms::count(text).ok().filter(|radix| (2..=16).contains(radix));
    unless_auto(text, radix.map(|radix| radix as usize), "auto, or a whole number from 2 to 16")
}

pub(crate) fn piece(text: &str) -> Result<Option<u64>, &'static str> {
    unless_auto(text, forms::size(text).ok().filter(|&size| size > 0), "auto, or a size above zero such as 256KiB")
}
