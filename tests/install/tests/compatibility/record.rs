//! The two kinds of record: a list, which `tools/record` adds to, and a sample, which the first release made.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use laneway_install_tests::checkout;

/// A fact on each line.
pub type Lines = BTreeSet<String>;

fn path(name: &str) -> PathBuf {
    checkout("tests/install/frozen/recorded").join(name)
}

fn is_recording() -> bool {
    std::env::var_os("LANEWAY_TEST_RECORD").is_some()
}

/// Requires that a list has every recorded line, and none that is not recorded yet.
#[track_caller]
pub fn hold(name: &str, current: &Lines) {
    assert!(!current.is_empty(), "nothing was found for {name}");
    let mut recorded: Lines = fs::read_to_string(path(name)).unwrap_or_default().lines().map(String::from).collect();
    let gone = missing(&recorded, current);
    let new = missing(current, &recorded);
    assert!(gone.is_empty(), "this breaks what {name} promises. Gone or changed:\n{gone}\nNew:\n{new}");
    if is_recording() {
        recorded.extend(current.iter().cloned());
        fs::write(path(name), recorded.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    } else {
        assert!(new.is_empty(), "{name} lacks these. If they are to be kept for good, run tools/record:\n{new}");
    }
}

/// The lines of `old` that `new` lacks.
fn missing(old: &Lines, new: &Lines) -> String {
    old.difference(new).map(|line| format!("  {line}\n")).collect()
}

pub fn sample(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

/// The bytes of one line of a sample that has a name and hexadecimal digits on each.
pub fn part(file: &str, name: &str) -> Vec<u8> {
    let text = sample(file);
    let hex = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}
