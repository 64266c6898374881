//! Following the manual as a new user would: in an empty folder, with nothing from the checkout.

mod archive;

use std::fs;
use std::io::{Read, Seek};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub use archive::{installed, unpacked};
use tempfile::TempDir;

const NOBODY: u32 = 65534;
/// Allows for a release build on a busy machine.
const LIMIT_IN_SECONDS: &str = "1500";

/// A path in the checkout.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// A file of the checkout.
pub fn read(path: &str) -> String {
    fs::read_to_string(checkout(path)).unwrap()
}

/// The blocks of code in `language` under one heading of a page.
pub fn quoted(page: &str, heading: &str, language: &str) -> String {
    let text = read(page);
    let section = text.split_once(&format!("# {heading}\n")).expect("the page has the heading").1;
    let section = section.split("\n## ").next().unwrap();
    let code: String = section.split("```").filter_map(|block| block.strip_prefix(&format!("{language}\n"))).collect();
    assert!(!code.is_empty(), "{page} has no {language} under {heading}");
    code
}

/// An empty folder, and a shell that starts there.
pub struct Folder {
    folder: TempDir,
    /// Runs before each script.
    prelude: String,
    user: Option<u32>,
}

impl Default for Folder {
    fn default() -> Folder {
        Folder { folder: TempDir::new().unwrap(), prelude: String::new(), user: None }
    }
}

impl Folder {
    /// Has scripts run without root's rights.
    pub fn of_ordinary_user(mut self) -> Folder {
        if self.folder.path().metadata().unwrap().uid() == 0 {
            chown(self.folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
            self.user = Some(NOBODY);
        }
        self.with("export HOME=$PWD PATH=/usr/local/bin:/usr/bin:/bin")
    }

    /// Has every later script begin with these lines.
    pub fn with(mut self, lines: &str) -> Folder {
        self.prelude += &format!("{lines}\n");
        self
    }

    /// A path in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file in it.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Runs a script, on loopback alone and with a deadline, and returns all that it printed. Each line must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        // Bash goes on after a failure in the middle of an && list.
        let script = format!("{}{}", self.prelude, script.replace(" && ", "\n"));
        let mut output = tempfile::tempfile().unwrap();
        let mut shell = Command::new("timeout");
        shell.args([LIMIT_IN_SECONDS, "bash", "-euo", "pipefail", "-c", &script]).current_dir(self.folder.path());
        // What cargo sets for a test would change another build, and hide a library that is not found.
        let is_passed_on = |name: &str| match name {
            "CARGO_HOME" => true,
            "LD_LIBRARY_PATH" | "CARGO" | "OUT_DIR" => false,
            _ => {
                !["LANEWAY_", "CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_TARGET_DIR"].iter().any(|it| name.starts_with(it))
            }
        };
        shell.env_clear().envs(std::env::vars_os().filter(|(name, _)| is_passed_on(&name.to_string_lossy())));
        shell.env("LANEWAY_DEVICES", "lo").stdin(Stdio::null());
        if let Some(user) = self.user {
            shell.uid(user).gid(user);
        }
        let status = shell.stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap()).status().unwrap();
        let mut text = String::new();
        output.rewind().and_then(|()| output.read_to_string(&mut text)).unwrap();
        assert!(status.success(), "{status}:\n{script}\n{text}");
        text
    }
}

/// Requires each of `words` in `text`.
#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "not all of {words:?} are in:\n{text}");
}
