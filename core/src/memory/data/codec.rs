//! Datatypes that pack and unpack themselves.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result};

/// A datatype that turns itself into bytes, a part at a time. See [`Packed`](crate::Packed).
pub trait Pack: Send + 'static {
    /// How many bytes it packs to.
    fn packed_length(&self) -> usize;

    /// Fills `into` with the bytes from `offset` on. Parts may come in any order, and more than once.
    ///
    /// It runs inside the worker, which it must not call. An error fails the request.
    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<(), Box<dyn std::error::Error>>;

    /// For a receiver that unpacks only whole elements: the last offset, up to the end of the part just packed, at which
    /// one ends.
    #[doc(hidden)]
    fn boundary(&self) -> Option<usize> {
        None
    }
}

/// A datatype that fills itself from bytes, a part at a time. See [`Unpacked`](crate::Unpacked).
pub trait Unpack: Send + 'static {
    /// The most bytes that it takes.
    fn packed_length(&self) -> usize;

    /// Takes the bytes from `offset` on. Parts may come in any order.
    ///
    /// It runs inside the worker, which it must not call. An error fails the request.
    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<(), Box<dyn std::error::Error>>;

    /// Learns the sender's [`Pack::boundary`], before the part that it came with.
    #[doc(hidden)]
    fn note_boundary(&mut self, _offset: usize) {}
}

/// What a packed buffer's description points to.
pub(crate) enum Codec {
    Pack(*mut dyn Pack),
    Unpack(*mut dyn Unpack),
}

/// Runs a user's function in the middle of a protocol step, which must finish whatever the function does.
pub(super) fn run(name: &str, function: impl FnOnce() -> Result<(), Box<dyn std::error::Error>>) -> Result<()> {
    let outcome = catch_unwind(AssertUnwindSafe(|| function().map_err(|error| error.to_string())));
    outcome
        .unwrap_or_else(|_| Err("it panicked".into()))
        .map_err(|cause| Error::failed(format_args!("{name} failed: {cause}")))
}
