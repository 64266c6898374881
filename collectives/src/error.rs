//! Why a group cannot be formed, or has failed.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a group cannot be formed, or has failed. Its text names the ranks and the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Arc<Facts>);

#[derive(Debug, PartialEq, Eq)]
struct Facts {
    kind: ErrorKind,
    ranks: Vec<usize>,
    text: String,
}

/// What went wrong, and so what [`Error::ranks`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or a launcher's variable is wrong. The rank is the one that called a collective so.
    Invalid,
    /// The ranks did not join in time. Start them, or raise `join_timeout`.
    Absent,
    /// The rank died, cannot be reached, or left the group while the others still used it.
    Lost,
    /// The rank aborted, or its worker or its device failed.
    Failed,
    /// The two ranks made different calls. If just one differs from the rest, it is among them.
    Mismatch,
    /// A collective's deadline passed while it waited for the ranks, which may be waiting for others themselves.
    TimedOut,
}

/// An error on its way to another rank.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    /// Its place in [`KINDS`].
    kind: usize,
    ranks: Vec<usize>,
    text: String,
}

/// It grows only at the end. A kind that is not known here is taken for the first.
const KINDS: [ErrorKind; 6] = {
    use ErrorKind::*;
    [Failed, Invalid, Absent, Lost, Mismatch, TimedOut]
};

impl Report {
    pub fn of(error: &Error) -> Report {
        let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
        Report { kind, ranks: error.ranks().into(), text: error.to_string() }
    }

    pub fn into_error(self) -> Error {
        Error::new(*KINDS.get(self.kind).unwrap_or(&KINDS[0]), self.ranks, self.text)
    }
}

impl Error {
    /// With the text cut short, so that it fits a notice, and made fit to print, since a peer may have written it.
    pub(crate) fn new(kind: ErrorKind, ranks: impl Into<Vec<usize>>, text: impl Display) -> Error {
        const LONGEST: usize = 1500;
        let text = text.to_string();
        let letters = text.char_indices().take_while(|&(at, _)| at < LONGEST);
        let text = letters.map(|(_, letter)| if letter.is_control() { ' ' } else { letter }).collect();
        Error(Arc::new(Facts { kind, ranks: ranks.into(), text }))
    }

    pub(crate) fn invalid(text: impl Display) -> Error {
        Error::new(ErrorKind::Invalid, [], text)
    }

    pub(crate) fn lost(rank: usize, cause: impl Display) -> Error {
        Error::new(ErrorKind::Lost, [rank], format_args!("rank {rank} is gone: {cause}"))
    }

    pub(crate) fn failed(rank: usize, cause: impl Display) -> Error {
        Error::new(ErrorKind::Failed, [rank], format_args!("rank {rank} failed: {cause}"))
    }

    /// Each rank comes with what it did.
    pub(crate) fn mismatch(mut sides: [(usize, &dyn Display); 2]) -> Error {
        sides.sort_by_key(|&(rank, _)| rank);
        let [(first, did), (second, but)] = sides;
        Error::new(ErrorKind::Mismatch, [first, second], format_args!("rank {first} {did}, but rank {second} {but}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks that it is about, in order. There are none if it arose outside a group.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.text)
    }
}

impl std::error::Error for Error {}

impl From<laneway::Error> for Error {
    fn from(error: laneway::Error) -> Error {
        let is_invalid = matches!(error, laneway::Error::Invalid(_) | laneway::Error::Settings(_));
        Error::new(if is_invalid { ErrorKind::Invalid } else { ErrorKind::Failed }, [], error)
    }
}

/// Such as `rank 3`, or `ranks 1, 4, 5`.
pub(crate) fn list(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let shown: Vec<_> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    match ranks.len() {
        0 => "no rank".into(),
        1 => format!("rank {}", shown[0]),
        2..=SHOWN => format!("ranks {}", shown.join(", ")),
        count => format!("ranks {} and {} more", shown.join(", "), count - SHOWN),
    }
}
