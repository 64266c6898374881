//! What is wrong with a setting, and where it was written.

use std::fmt;
use std::path::PathBuf;

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Default,
    /// A file as a whole, by its absolute path.
    File(PathBuf),
    /// A line of a file, counted from 1.
    Line(PathBuf, usize),
    Variable(String),
    Code,
    /// One of UCX's settings, which may name plugins and settings that are not here.
    Ucx(Box<Origin>),
}

impl Origin {
    pub(crate) fn is_ucx(&self) -> bool {
        matches!(self, Origin::Ucx(_))
    }

    pub(crate) fn error(&self, text: impl Into<String>) -> Error {
        Error { origin: self.clone(), text: text.into() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Origin::Default => out.write_str("built-in default"),
            Origin::File(file) => write!(out, "{}", file.display()),
            Origin::Line(file, line) => write!(out, "{}:{line}", file.display()),
            Origin::Variable(name) => write!(out, "{}", name.escape_debug()),
            Origin::Code => out.write_str("set by the program"),
            Origin::Ucx(origin) => origin.fmt(out),
        }
    }
}

/// A setting that cannot be used. Its text names the file and line or the variable, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    origin: Origin,
    text: String,
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.origin, self.text)
    }
}

impl std::error::Error for Error {}

/// Quotes what a person typed, cut short and with invisible characters spelt out.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
