//! Writing to the terminal: text, tables, errors and the progress line.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Error, Result};

static SHOWS_PROGRESS: AtomicBool = AtomicBool::new(false);

/// A mistake in the command line.
#[derive(Debug)]
pub struct Usage(pub String);

impl Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Whoever read the output has gone, as `head` does.
#[derive(Debug)]
struct ReaderLeft;

impl Display for ReaderLeft {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("nobody reads its output")
    }
}

/// Writes a line to standard output.
pub fn line(text: impl Display) -> Result<()> {
    clear_progress();
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Error::msg(ReaderLeft)),
        written => written.context("cannot write the output"),
    }
}

/// Writes a line to standard error.
pub fn note(text: impl Display) {
    clear_progress();
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Shows what is under way, on a terminal only, until the next line is written.
pub fn progress(text: impl Display) {
    if io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb") {
        SHOWS_PROGRESS.store(true, Relaxed);
        let _ = io::stderr().write_all(format!("\r\x1b[K{text}").as_bytes());
    }
}

fn clear_progress() {
    if SHOWS_PROGRESS.swap(false, Relaxed) {
        let _ = io::stderr().write_all(b"\r\x1b[K");
    }
}

/// Prints an error, and returns the exit status for it.
pub fn report(error: &Error) -> u8 {
    if error.is::<ReaderLeft>() {
        return 0;
    }
    let lines: Vec<_> = format!("{error:#}").lines().map(printable).collect();
    note(format_args!("error: {}", lines.join("\n")));
    if error.is::<Usage>() || matches!(error.downcast_ref(), Some(laneway::Error::Settings(_))) { 2 } else { 1 }
}

/// Text from elsewhere, such as a file's name, with escapes for whatever could steer a terminal.
pub fn printable(text: impl Display) -> String {
    let escape = |letter: char| if steers(letter) { letter.escape_default().to_string() } else { letter.into() };
    text.to_string().chars().map(escape).collect()
}

/// Writes a value on one line, with the same letters escaped in a way that reads back as they were.
pub fn json(value: serde_json::Value) -> Result<()> {
    let escape = |letter: char| if steers(letter) { format!("\\u{:04x}", u32::from(letter)) } else { letter.into() };
    line(value.to_string().chars().map(escape).collect::<String>())
}

/// Whether a letter is a control, breaks the line, or changes the direction of the text.
fn steers(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes rows in aligned columns. `alignment` has a `<` or a `>` for each column.
pub fn table<const N: usize>(indent: usize, alignment: &str, rows: &[[String; N]]) -> Result<()> {
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(printable)).collect();
    let widths: [usize; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).fold(0, Ord::max));
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).zip(alignment.chars()).map(|((cell, width), side)| match side {
            '>' => format!("{cell:>width$}"),
            _ => format!("{cell:<width$}"),
        });
        line(format_args!("{:indent$}{}", "", cells.collect::<Vec<_>>().join("   ").trim_end()))
    })
}
