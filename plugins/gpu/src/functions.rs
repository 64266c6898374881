//! Tables of a library's functions, and what those answer.

use std::ffi::{CStr, c_char};
use std::mem;

use laneway_plugin_api::{Code, Error, Result};

use crate::Library;
use crate::api::{INVALID_DEVICE, NOT_READY, NOT_SUPPORTED, OUT_OF_MEMORY, PEER_ACCESS_UNSUPPORTED, TOO_MANY_PEERS};

/// How a table's functions are found in a library.
#[derive(Clone, Copy)]
pub struct Symbols {
    /// The symbol for the function of this name, or `None` if the vendor has no such function.
    pub name: fn(&'static str) -> Option<&'static str>,
    /// The symbols that older releases lack.
    pub optional: &'static [&'static str],
    /// The oldest release that has all the others, such as `CUDA 12.0`.
    pub oldest: &'static str,
    /// Follows each failure that is checked. It gives the name of the status as a static string, or null.
    pub explain: fn(u32) -> *const c_char,
}

/// One entry of a table that [`functions!`](crate::functions) makes.
pub struct Function<F> {
    symbol: &'static str,
    pointer: Option<F>,
    explain: fn(u32) -> *const c_char,
}

impl<F: Copy> Function<F> {
    /// One that answers [`NOT_SUPPORTED`].
    pub const fn absent(symbol: &'static str) -> Function<F> {
        Function { symbol, pointer: None, explain: |_| c"a function that the library lacks".as_ptr() }
    }

    /// # Safety
    /// `F` is a pointer to a function with the symbol's signature.
    pub unsafe fn find(library: Library, name: &'static str, symbols: &Symbols) -> Result<Function<F>> {
        let Some(symbol) = (symbols.name)(name) else { return Ok(Function::absent(name)) };
        // SAFETY: the caller vouches for the type.
        match library.symbol(symbol).map(|address| unsafe { mem::transmute_copy(&address) }) {
            pointer @ Some(_) => Ok(Function { symbol, pointer, explain: symbols.explain }),
            None if symbols.optional.contains(&symbol) => Ok(Function::absent(symbol)),
            None => {
                let text = format!("the GPU's library lacks {symbol}; update it to {} or later", symbols.oldest);
                Err(Code::Unsupported.because(text))
            }
        }
    }

    /// Whether the library has it.
    pub fn exists(&self) -> bool {
        self.pointer.is_some()
    }

    /// Lets `call` call it.
    #[inline(always)]
    pub fn call(&self, call: impl FnOnce(F) -> u32) -> Reply {
        Reply { status: self.pointer.map_or(NOT_SUPPORTED, call), symbol: self.symbol, explain: self.explain }
    }
}

/// Defines a table of functions that answer a status. Each becomes a method that gives a [`Reply`].
#[macro_export]
macro_rules! functions {
    (
        $(#[$about:meta])*
        $visibility:vis struct $table:ident { $($name:ident($($argument:ident: $type:ty),* $(,)?);)* }
    ) => {
        $(#[$about])*
        #[allow(missing_docs, non_snake_case, reason = "the functions are the library's")]
        $visibility struct $table {
            $(pub $name: $crate::Function<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        #[allow(dead_code, reason = "not every table's constants are used")]
        #[allow(non_snake_case, clippy::too_many_arguments, reason = "the functions are the library's")]
        impl $table {
            /// The table while there is no library.
            pub const ABSENT: $table = $table { $($name: $crate::Function::absent(stringify!($name)),)* };
            /// Each function's name, and the sizes of its arguments.
            pub const SIGNATURES: &[(&str, &[usize])] = &[$((stringify!($name), &[$(size_of::<$type>()),*]),)*];

            /// # Safety
            /// The library's functions have the signatures that the table gives them.
            pub unsafe fn find(
                library: $crate::Library,
                symbols: &$crate::Symbols,
            ) -> laneway_plugin_api::Result<$table> {
                // SAFETY: the caller vouches for it.
                unsafe { Ok($table { $($name: $crate::Function::find(library, stringify!($name), symbols)?,)* }) }
            }

            $(
                /// # Safety
                /// As for the library's function.
                #[inline(always)]
                pub unsafe fn $name(&self, $($argument: $type),*) -> $crate::Reply {
                    // SAFETY: the caller vouches for the arguments.
                    self.$name.call(|function| unsafe { function($($argument),*) })
                }
            )*
        }
    };
}

/// What a function has answered.
#[derive(Clone, Copy)]
pub struct Reply {
    /// Zero for success.
    pub status: u32,
    symbol: &'static str,
    explain: fn(u32) -> *const c_char,
}

impl Reply {
    /// Whether it has succeeded.
    #[inline]
    pub fn is_ok(self) -> bool {
        self.status == 0
    }

    /// Makes an error of a failure, which names the function.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_ok() { Ok(()) } else { Err(self.failure()) }
    }

    /// Reads the answer to a query: whether the work has finished.
    #[inline]
    pub fn is_finished(self) -> Result<bool> {
        if self.status == NOT_READY { Ok(false) } else { self.check().map(|()| true) }
    }

    #[cold]
    fn failure(self) -> Error {
        let (Reply { status, symbol, .. }, name) = (self, (self.explain)(self.status));
        // SAFETY: the library gives a static string, or null.
        let name = if name.is_null() { c"an unknown error" } else { unsafe { CStr::from_ptr(name) } };
        let code = match status {
            OUT_OF_MEMORY => Code::Exhausted,
            INVALID_DEVICE | PEER_ACCESS_UNSUPPORTED | TOO_MANY_PEERS => Code::RefusedClasses,
            _ => Code::Failed,
        };
        code.because(format!("{symbol} failed with {} ({status})", name.to_string_lossy()))
    }
}
