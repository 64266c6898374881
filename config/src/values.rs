//! Reading the values of the core's settings. A function that fails answers with the forms that it accepts.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::assignment::{Assignment, Raw, unquoted};
use crate::error::{Error, Origin};
use crate::forms;

/// Reads a search path. No entry is left for the working directory to complete.
pub(crate) fn folders(given: &Assignment) -> Result<Vec<PathBuf>, Error> {
    let entries: Vec<&str> = match &given.value {
        Raw::One(text) => unquoted(text).split(':').collect(),
        Raw::List(items) => items.iter().map(String::as_str).collect(),
    };
    let folder = |entry: &str| match &given.origin {
        _ if Path::new(entry).is_absolute() => Ok(entry.into()),
        _ if entry.starts_with(['~', '$']) => Err(given.refuse(entry, "an absolute path; ~ and $ are not expanded")),
        Origin::Line(file, _) => Ok(file.parent().unwrap_or(file).join(entry)),
        _ => Err(given.refuse(entry, "absolute paths with colons between them")),
    };
    entries.into_iter().map(unquoted).filter(|entry| !entry.is_empty()).map(folder).collect()
}

pub(crate) fn log_level(text: &str) -> Result<&'static str, &'static str> {
    let text = if text.eq_ignore_ascii_case("warning") { "warn" } else { text };
    let mut levels = ["off", "error", "warn", "info", "debug", "trace"].into_iter();
    levels.find(|level| text.eq_ignore_ascii_case(level)).ok_or("off, error, warn, info, debug or trace")
}

pub(crate) fn threshold(text: &str) -> Result<Option<u64>, &'static str> {
    let size = (!text.eq_ignore_ascii_case("auto")).then(|| forms::size(text));
    size.transpose().or(Err("auto, inf, or a size such as 8192, 8k, 8KiB or 1.5M"))
}

/// `None` leaves it to the general threshold.
pub(crate) fn local_threshold(text: &str) -> Result<Option<Option<u64>>, &'static str> {
    let size = (!text.eq_ignore_ascii_case("same")).then(|| threshold(text));
    size.transpose().or(Err("same, auto, inf, or a size such as 8192, 8k, 8KiB or 1.5M"))
}

pub(crate) fn memory_kind(text: &str) -> Result<Option<String>, &'static str> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if !plain || !(1..=16).contains(&text.len()) {
        return Err("auto, or the name of one kind of memory, such as host or cuda");
    }
    Ok(Some(text.to_ascii_lowercase()).filter(|kind| kind != "auto"))
}

pub(crate) fn staging_limit(text: &str) -> Result<u64, &'static str> {
    let size = forms::size(text).ok().filter(|size| (64 << 10..u64::MAX).contains(size));
    size.ok_or("a size of at least 64KiB, such as 65536, 512k, 32MiB or 1.5G")
}

pub(crate) fn rails(text: &str) -> Result<usize, &'static str> {
    let count = forms::count(text).ok().and_then(|count| count.try_into().ok());
    count.filter(|&count| count > 0).ok_or("a whole number of at least 1")
}

pub(crate) fn positive_time(text: &str) -> Result<Duration, &'static str> {
    let time = forms::duration(text)?;
    if time.is_zero() { Err("a time above zero, or inf for no limit") } else { Ok(time) }
}

/// Text that no error or output shows.
#[derive(Clone)]
pub(crate) struct Secret(pub String);

impl Secret {
    pub const KIND: &str = "secret";
    pub const HIDDEN: &str = "(hidden)";
    const SHORTEST: usize = 16;

    pub fn read(given: &Assignment) -> Result<Option<Secret>, Error> {
        match given.read(|text| Ok(text.to_owned()))? {
            text if text.eq_ignore_ascii_case("none") => Ok(None),
            text if text.len() >= Secret::SHORTEST => Ok(Some(Secret(text))),
            _ => Err(given.origin.error(format!(
                "{} is shorter than {} bytes; make one with `openssl rand -hex 16`, or write none",
                given.name,
                Secret::SHORTEST
            ))),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(Secret::HIDDEN)
    }
}
