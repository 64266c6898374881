//! Buffers that are packed as they are sent, and unpacked as they are received.

use std::fmt;

use super::buffer::sealed;
use super::{Sink, Source};
use crate::memory::{Codec, Data, Pack, Unpack};
use crate::{Error, Result};

/// A datatype and its codec on the heap, behind raw pointers, since the core uses them while this moves.
struct Pinned<T> {
    datatype: *mut T,
    codec: *mut Codec,
}

// SAFETY: it owns the datatype, as a box would.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T> Pinned<T> {
    fn new(datatype: T, codec: impl FnOnce(*mut T) -> Codec) -> Pinned<T> {
        let datatype = Box::into_raw(Box::new(datatype));
        Pinned { datatype, codec: Box::into_raw(Box::new(codec(datatype))) }
    }

    fn describe(&mut self, length: impl FnOnce(&T) -> usize) -> Result<Data> {
        // SAFETY: no request has the datatype while its owner does, and both live as long as this.
        unsafe {
            let length = Some(length(&*self.datatype)).filter(|&length| length <= isize::MAX as usize);
            Ok(Data::packed(
                &*self.codec,
                length.ok_or_else(|| Error::invalid("a datatype's packed length is too great"))?,
            ))
        }
    }

    fn into_inner(self) -> T {
        let parts = std::mem::ManuallyDrop::new(self);
        // SAFETY: both came from boxes, and are freed only here.
        unsafe {
            drop(Box::from_raw(parts.codec));
            *Box::from_raw(parts.datatype)
        }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: both came from boxes, and `into_inner` has not freed them.
        drop(unsafe { (Box::from_raw(self.codec), Box::from_raw(self.datatype)) });
    }
}

macro_rules! datatype {
    ($(#[$doc:meta])* $name:ident, $codec:ident, $role:ident) => {
        $(#[$doc])*
        pub struct $name<T>(Pinned<T>);

        impl<T: $codec> $name<T> {
            /// Wraps a datatype.
            pub fn new(datatype: T) -> $name<T> {
                $name(Pinned::new(datatype, |datatype| Codec::$codec(datatype)))
            }

            /// Takes it back.
            pub fn into_inner(self) -> T {
                self.0.into_inner()
            }
        }

        // SAFETY: it owns the datatype and the codec, which stay in place.
        unsafe impl<T: $codec> sealed::Buffer for $name<T> {
            fn describe(&mut self) -> Result<Data> {
                self.0.describe(T::packed_length)
            }

            fn outlast(self) -> Box<dyn Send> {
                Box::new(self)
            }
        }

        impl<T: $codec> $role for $name<T> {}

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.debug_tuple(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

datatype! {
    /// A datatype that is packed as it is sent, a piece at a time.
    Packed, Pack, Source
}
datatype! {
    /// A datatype that is unpacked as it is received, a piece at a time.
    Unpacked, Unpack, Sink
}
