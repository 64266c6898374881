//! What two ports tell each other. Integers are little-endian.

mod key;
mod setup;
mod traffic;

pub(crate) use key::Window;
use laneway_plugin_api::{Code, Result};
pub(crate) use setup::{Address, Greeting, Network};
pub use traffic::Name;
pub(crate) use traffic::{Bundled, Notice};

use crate::Remote;

/// It covers all of this module, and the sizes of buffers and windows.
const VERSION: u8 = 2;

/// Takes fields from the front of a peer's bytes.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn remote(&mut self) -> Option<Remote> {
        Some(Remote { address: u64::from_le_bytes(self.bytes()?), key: u32::from_le_bytes(self.bytes()?) })
    }
}

fn remote_bytes(remote: Remote) -> Vec<u8> {
    [&remote.address.to_le_bytes()[..], &remote.key.to_le_bytes()].concat()
}

fn parse<T>(what: &str, bytes: &[u8], read: fn(&mut Reader) -> Option<T>) -> Result<T> {
    parse_versioned(what, VERSION, bytes, |rest| read(&mut Reader(rest)))
}

/// Checks the version in the first of a peer's bytes, and has `read` take the rest.
pub(crate) fn parse_versioned<'a, T>(
    what: &str,
    version: u8,
    bytes: &'a [u8],
    read: impl FnOnce(&'a [u8]) -> Option<T>,
) -> Result<T> {
    let why = match bytes {
        [] => "is empty".into(),
        [other, ..] if *other != version => format!("is of version {other}, and this side speaks {version}"),
        [_, rest @ ..] => match read(rest) {
            Some(parsed) => return Ok(parsed),
            None => "is damaged".into(),
        },
    };
    Err(Code::Invalid.because(format!("the peer's {what} {why}")))
}
