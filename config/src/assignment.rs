//! One name and value from any source, before the value is read.

use std::fmt;

use crate::error::{Error, Origin, quoted};

/// A value as typed.
#[derive(Clone)]
pub(crate) enum Raw {
    One(String),
    List(Vec<String>),
}

/// It may be a secret under a misspelt name.
impl fmt::Debug for Raw {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("..")
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    /// The plugin's table, if the source marks one off. Most variables do not: theirs is the start of `name`.
    pub(crate) table: Option<String>,
    pub(crate) name: String,
    pub(crate) value: Raw,
    pub(crate) origin: Origin,
}

impl Assignment {
    pub(crate) fn new(table: Option<&str>, name: &str, value: Raw, origin: Origin) -> Assignment {
        Assignment { table: table.map(canonical), name: canonical(name), value, origin }
    }

    /// From a name such as `transports` or `tcp.port_range`.
    pub(crate) fn dotted(name: &str, value: Raw, origin: Origin) -> Assignment {
        let (table, name) = name.split_once('.').map_or((None, name), |(table, name)| (Some(table), name));
        Assignment::new(table, name, value, origin)
    }

    /// Reads the value, with a list's items joined by commas. `parse` fails with the forms that it accepts.
    pub(crate) fn read<T>(&self, parse: impl FnOnce(&str) -> Result<T, &'static str>) -> Result<T, Error> {
        let text = match &self.value {
            Raw::One(text) => text.clone(),
            Raw::List(items) => items.join(","),
        };
        parse(unquoted(&text)).map_err(|expected| self.refuse(&text, expected))
    }

    pub(crate) fn refuse(&self, value: &str, expected: &str) -> Error {
        let table = self.table.as_ref().map(|table| format!("{table}.")).unwrap_or_default();
        self.origin.error(format!("{table}{} cannot be {}; expected {expected}", self.name, quoted(value)))
    }
}

/// A name in lower case, with underscores for hyphens.
pub(crate) fn canonical(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('-', "_")
}

/// Whether this is a quotation mark, from a keyboard or a word processor.
pub(crate) fn is_quote(letter: char) -> bool {
    matches!(letter, '"' | '\'' | '“' | '”' | '„' | '‘' | '’')
}

/// Text without the spaces and the pair of quotes round it, which job scripts and container files often leave in.
pub(crate) fn unquoted(text: &str) -> &str {
    let text = text.trim();
    text.strip_prefix(is_quote).and_then(|rest| rest.strip_suffix(is_quote)).map_or(text, str::trim)
}
