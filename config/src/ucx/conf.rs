//! `ucx.conf`: lines of `NAME=value`, in sections that may hold a condition on the host.

use std::path::Path;

use glob::Pattern;

use super::host;
use crate::assignment::{is_quote, unquoted};
use crate::error::{Error, Origin, quoted};
use crate::file;

/// The names and values in the sections that apply to this host.
pub(super) fn read(path: &Path) -> Result<Vec<(String, String, Origin)>, Error> {
    let text = file::read(path).map_err(|cause| Origin::File(path.into()).error(cause))?;
    let (mut found, mut section, mut applies) = (Vec::new(), Vec::new(), true);
    let host = host::Facts::default();
    for (at, line) in text.lines().map(without_comment).chain(["[end]"]).enumerate() {
        let origin = Origin::Line(path.into(), at + 1);
        if line.starts_with('[') {
            found.extend(section.drain(..).filter(|_| applies));
            applies = true;
        } else if let Some((name, value)) = line.split_once(['=', ':']) {
            let name = name.to_ascii_uppercase();
            let words: Vec<_> = name.split_whitespace().skip_while(|&word| word == "EXPORT").collect();
            let (name, value) = (words.join(" "), unquoted(value));
            match host.get(&name) {
                Some(facts) => applies &= facts.iter().any(|fact| matches(value, fact)),
                None if value.is_empty() => {}
                None => section.push((name, value.into(), origin)),
            }
        } else if line.to_ascii_uppercase().contains("UCX_") {
            return Err(origin.error(format!("cannot read {}; lines are UCX_NAME=value or [section]", quoted(line))));
        }
    }
    Ok(found)
}

/// A comment starts the line, or follows a space or a closing quote.
fn without_comment(line: &str) -> &str {
    let (mut in_quotes, mut may_start) = (false, true);
    for (at, letter) in line.char_indices() {
        if matches!(letter, '#' | ';') && may_start && !in_quotes {
            return line[..at].trim();
        }
        in_quotes ^= is_quote(letter);
        may_start = letter.is_whitespace() || is_quote(letter);
    }
    line.trim().trim_end_matches(';')
}

fn matches(pattern: &str, fact: &str) -> bool {
    Pattern::new(&pattern.to_lowercase()).is_ok_and(|pattern| pattern.matches(&fact.to_lowercase()))
}
