//! How a plugin's call fails.

use std::borrow::Cow;
use std::{fmt, io};

use crate::abi::Status;

/// The result of a plugin's call.
pub type Result<T> = std::result::Result<T, Error>;

/// The kind of a failure, which tells the host what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Code {
    /// Something unforeseen, such as a panic. The host gives up the link, or the copy.
    Failed = -1,
    /// The plugin lacks this operation.
    Unsupported = -2,
    /// The call broke its contract, or bytes from the peer make no sense.
    Invalid = -3,
    /// The system is out of something that will not return by polling, such as descriptors.
    Exhausted = -4,
    /// This port cannot reach that address.
    Unreachable = -5,
    /// The link has ended, as an event has reported or will.
    LinkDown = -6,
    /// This operation cannot serve this buffer. The host moves it another way.
    RefusedBuffer = -7,
    /// This operation cannot serve this pair of classes on this link. The host stops asking.
    RefusedClasses = -8,
    /// One side recalled the operation.
    Recalled = -9,
    /// The key is revoked, or does not grant this access.
    Denied = -10,
}

impl Code {
    /// The code that a negative `status` stands for. One from a later version reads as [`Code::Failed`].
    #[doc(hidden)]
    pub fn from_status(status: Status) -> Code {
        use Code::*;
        [Unsupported, Invalid, Exhausted, Unreachable, LinkDown, RefusedBuffer, RefusedClasses, Recalled, Denied]
            .into_iter()
            .find(|&code| code as Status == status)
            .unwrap_or(Failed)
    }

    /// An error of this kind. `text` names the cause and, where there is one, the remedy.
    #[cold]
    pub fn because(self, text: impl Into<Cow<'static, str>>) -> Error {
        Error { code: self, text: text.into() }
    }

    /// An error of this kind for a system call that failed while `doing` something.
    #[cold]
    pub fn while_doing(self, doing: impl fmt::Display, cause: impl Into<io::Error>) -> Error {
        self.because(format!("cannot {doing}: {}", cause.into()))
    }
}

/// A failure: its kind, and words for a person.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    code: Code,
    text: Cow<'static, str>,
}

impl Error {
    /// The failure's kind.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The cause, in words.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn unsupported() -> Error {
        Code::Unsupported.because("the plugin lacks this operation")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.text)
    }
}

impl std::error::Error for Error {}
