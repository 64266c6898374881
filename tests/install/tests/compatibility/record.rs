//! The two kinds of record: a list, which only grows, and a sample, which never changes. `tools/record` writes both.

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
pub fn missing(old: &Lines, new: &Lines) -> String {
    old.difference(new).map(|line| format!("  {line}\n")).collect()
}

/// A sample as it was first made.
#[track_caller]
pub fn sample(name: &str, make: impl FnOnce() -> String) -> String {
    if is_recording() && !path(name).exists() {
        fs::write(path(name), make()).unwrap();
    }
    fs::read_to_string(path(name)).unwrap_or_else(|cause| panic!("cannot read the sample {name}: {cause}"))
}

/// Named runs of bytes, such as the turns of a conversation.
#[derive(Clone, Default)]
pub struct Parts(pub Vec<(String, Vec<u8>)>);

impl Parts {
    /// A sample that has a name and hexadecimal digits on each line.
    #[track_caller]
    pub fn sample(name: &str, make: impl FnOnce() -> Parts) -> Parts {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let text = sample(name, || make().0.iter().map(|(name, bytes)| format!("{name} {}\n", hex(bytes))).collect());
        let part = |line: &str| {
            let (name, hex) = line.rsplit_once(' ').unwrap();
            let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
            (name.into(), bytes.collect())
        };
        Parts(text.lines().map(part).collect())
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.iter().find(|part| part.0 == name).map(|part| &part.1[..])
    }
}

/// Shows which edits of a source break the list that is read from it, and which only add to it or leave it.
#[track_caller]
pub fn assert_judges(read: fn(&str) -> Lines, source: &str, breaking: &[(&str, &str)], harmless: &[(&str, &str)]) {
    let judged = breaking.iter().map(|edit| (edit, true)).chain(harmless.iter().map(|edit| (edit, false)));
    for ((was, is), breaks) in judged {
        assert!(source.contains(was), "{was:?} is not there");
        let gone = missing(&read(source), &read(&source.replace(was, is)));
        assert_eq!(!gone.is_empty(), breaks, "{was:?} as {is:?}:\n{gone}");
    }
}
