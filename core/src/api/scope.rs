//! Borrowed buffers.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use super::buffer::sealed::Buffer;
use super::{RequestId, Sink, Source, Worker};
use crate::clock;
use crate::memory::Data;

/// Lends slices to a worker's operations. See [`Worker::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    pub(super) worker: &'env Worker,
    pub(super) id: u64,
    /// Neither lifetime may shrink or grow, as in `std::thread::Scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl Worker {
    /// Runs `body`, whose operations can use borrowed slices.
    ///
    /// When it returns or panics, those still under way are cancelled, and this waits until their slices are free.
    pub fn scope<'env, R>(&'env self, body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> R) -> R {
        struct Exit<'w>(&'w Worker, u64);

        impl Drop for Exit<'_> {
            fn drop(&mut self) {
                let Exit(worker, scope) = *self;
                let mut loans = worker.requests.loans(scope);
                loans.iter().for_each(|&loan| worker.cancel(RequestId(loan)));
                // A handler that panicked here would skip the wait, so none runs.
                worker.progress_quietly_until(clock::NEVER, || {
                    loans.retain(|&loan| !worker.requests.is_done(loan));
                    loans.is_empty()
                });
            }
        }

        static SCOPES: AtomicU64 = AtomicU64::new(1);
        let scope = Scope { worker: self, id: SCOPES.fetch_add(1, Ordering::Relaxed), lifetimes: PhantomData };
        let _exit = Exit(self, scope.id);
        body(&scope)
    }
}

impl<'scope, 'env> Scope<'scope, 'env> {
    /// Lends a slice to send from.
    pub fn lend(&'scope self, bytes: &'env [u8]) -> Lent<'scope, 'env> {
        Lent { scope: self, bytes }
    }

    /// Lends a slice to receive into.
    pub fn lend_mut(&'scope self, bytes: &'env mut [u8]) -> LentMut<'scope, 'env> {
        LentMut { scope: self, bytes, borrow: PhantomData }
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Scope").finish_non_exhaustive()
    }
}

/// A slice that a [`Scope`] has lent, to send from.
#[derive(Clone, Copy)]
pub struct Lent<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    bytes: &'env [u8],
}

/// A slice that a [`Scope`] has lent, to receive into or send from.
pub struct LentMut<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    /// Not a reference, since the core writes to it while this moves.
    bytes: *mut [u8],
    borrow: PhantomData<&'env mut [u8]>,
}

impl<'env> LentMut<'_, 'env> {
    /// Takes the slice back.
    pub fn into_inner(self) -> &'env mut [u8] {
        // SAFETY: it came from this borrow, and no request has it while its owner does.
        unsafe { &mut *self.bytes }
    }
}

macro_rules! lent {
    ($name:ident) => {
        // SAFETY: the slice is borrowed for longer than the scope, whose end waits for every request that has it.
        unsafe impl Buffer for $name<'_, '_> {
            #[inline]
            fn flat(&mut self) -> Option<Data> {
                let bytes: *const [u8] = self.bytes;
                // SAFETY: as above.
                Some(unsafe { Data::host(bytes.cast(), bytes.len()) })
            }

            fn outlast(self) -> Box<dyn Send> {
                Box::new(())
            }

            #[inline]
            fn loan(&self) -> Option<(&Worker, u64)> {
                Some((self.scope.worker, self.scope.id))
            }
        }

        impl Source for $name<'_, '_> {}

        impl fmt::Debug for $name<'_, '_> {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.debug_struct(stringify!($name)).field("length", &self.bytes.len()).finish()
            }
        }
    };
}

lent!(Lent);
lent!(LentMut);

impl Sink for LentMut<'_, '_> {}
